"""Moved."""

from h5pack.formats.csv.cells import read_time  # noqa: F401
