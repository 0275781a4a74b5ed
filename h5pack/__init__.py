"""Convert CSV, pickle and NumPy shards into a tuned HDF5 store, and train from it.

The names in ``__all__``, ``h5pack.torch`` and the command line are the public interface.
Every other module is internal and may change.
"""

# `h5pack --help` runs this file, so it imports nothing (not even `typing`) until a name is used.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from h5pack.errors import DataError, H5packError, H5packWarning, StoreError, UsageError
    from h5pack.ingest.attach import attach
    from h5pack.ingest.convert import convert
    from h5pack.ingest.merge import merge
    from h5pack.ingest.writer import Writer
    from h5pack.reading.opening import open
    from h5pack.reading.store import Store, mix
    from h5pack.reports.export import export

__version__ = "2.0.0"

__all__ = [
    "DataError",
    "H5packError",
    "H5packWarning",
    "Store",
    "StoreError",
    "UsageError",
    "Writer",
    "attach",
    "convert",
    "export",
    "merge",
    "mix",
    "open",
]

_HOMES = {
    "Store": "reading.store",
    "Writer": "ingest.writer",
    "attach": "ingest.attach",
    "convert": "ingest.convert",
    "export": "reports.export",
    "merge": "ingest.merge",
    "mix": "reading.store",
    "open": "reading.opening",
}


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name == "torch":
        return import_module("h5pack.torch")
    if name in __all__:
        return getattr(import_module(f"h5pack.{_HOMES.get(name, 'errors')}"), name)
    raise AttributeError(f"module 'h5pack' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
