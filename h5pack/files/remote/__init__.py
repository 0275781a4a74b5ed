"""Sources, outputs and stores behind a URL, through fsspec, which is imported only when one is used.

`clients` makes the requests and `retries` judges their failures. On them stand `listing` and `download`
for sources, and `ranges` and `cache` for stores.
"""

from __future__ import annotations

import os

from h5pack.errors import DataError, StoreError
from h5pack.files.remote.clients import connect
from h5pack.files.remote.collector import collector_paused
from h5pack.files.remote.listing import look_up
from h5pack.files.remote.retries import Missing
from h5pack.files.urls import split_url
from h5pack.units import MIB

__all__ = ["collector_paused", "exists", "look_up", "upload"]


def exists(url: str) -> bool:
    """Whether there is a file at the URL. Any answer but yes or no is an error."""
    path, access = split_url(url)
    try:
        return connect(path, access).describe(path) is not None
    except Missing:
        return False
    except DataError as error:
        raise StoreError(str(error)) from None


def upload(local_path: str | os.PathLike[str], url: str, memory_bytes: int = 128 * MIB) -> None:
    """Copy a finished file to the URL. Object stores show it only once it is complete."""
    path, access = split_url(url)
    try:
        connect(path, access).upload(os.fspath(local_path), path, memory_bytes)
    except DataError as error:
        raise StoreError(f"{path}: the upload failed: {error.problem}") from None
