"""What `origins` takes from `readers`."""

from h5pack.reading.readers import Column, Varying, open_dataset, read_all

__all__ = ["Column", "Varying", "open_dataset", "read_all"]
