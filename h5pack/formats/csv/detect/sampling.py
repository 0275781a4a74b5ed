"""Moved."""

from h5pack.formats.csv.dialect import describe_dialect  # noqa: F401
from h5pack.formats.csv.reader import learn_rules  # noqa: F401
