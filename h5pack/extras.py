"""Importing a library that comes with one of h5pack's extras."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from h5pack.errors import H5packError


def need(module: str, extra: str, purpose: str) -> Any:
    """The module, or an error with the line that installs it. The h5pack on PyPI is another project."""
    try:
        return import_module(module)
    except ImportError as error:
        raise H5packError(
            f"reading {purpose} needs {module.partition('.')[0]}; "
            f"in h5pack's checkout, run: pip install '.[{extra}]'"
        ) from error
