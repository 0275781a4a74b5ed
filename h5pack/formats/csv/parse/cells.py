"""Moved."""

from h5pack.formats.csv.columns import Column, find_distinct, parse_strings  # noqa: F401
