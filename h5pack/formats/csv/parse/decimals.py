"""Moved."""

from h5pack.formats.csv.cells import missing_values  # noqa: F401
