"""Moved."""

from h5pack.formats.csv.kernels import describe_parser  # noqa: F401
