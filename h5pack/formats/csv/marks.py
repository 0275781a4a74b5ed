"""Moved."""

from h5pack.formats.csv.cells import contradicted  # noqa: F401
