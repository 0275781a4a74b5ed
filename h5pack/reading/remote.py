"""Asking a server for the rows of columns, without waiting for them."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from h5pack.errors import H5packError, StoreError
from h5pack.files.fetching import concurrently
from h5pack.reading.readers import Column, Request
from h5pack.schema import Array
from h5pack.storage.read.handle import RemoteFile
from h5pack.storage.read.remote import RemoteReader
from h5pack.units import MIB

if TYPE_CHECKING:
    from h5pack.files.remote.ranges import Fetch, Lane

# Finding chunks can take a round trip, so a sweep does it for about this much at a time.
_STEP_BYTES = 256 * MIB


def request(requests: Sequence[Request], lane: Lane = "ahead") -> list[Fetch]:
    """Start fetching runs of columns. Their chunk indexes are read side by side."""
    requests = [each for each in requests if not all(reader.is_cached for reader in _readers(each))]
    if not requests:
        return []
    if len(requests) > 1:
        found = concurrently(((partial(request, [each], lane), 0) for each in requests), 0)
        return [fetch for fetches in found for fetch in fetches]
    [(column, starts, lengths)] = requests
    with suppress(StoreError):  # the read itself will raise it, in its turn
        if isinstance(column, RemoteReader):
            return column.request(starts, lengths, lane)
        return request(list(_below((column, starts, lengths))), lane)
    return []


def is_cached(columns: Iterable[Column], firsts: Array) -> bool:
    """Whether columns will need no more fetching. ``firsts`` has a row of each member."""
    return all(reader.is_cached for column in columns for reader in _readers((column, firsts, None)))


def _below(request: Request) -> Iterator[Request]:
    column, starts, lengths = request
    return iter(column.reads(starts, lengths) if hasattr(column, "reads") else ())


def _readers(request: Request) -> Iterator[RemoteReader]:
    if isinstance(request[0], RemoteReader):
        yield request[0]
    for each in _below(request):
        yield from _readers(each)


class Sweep:
    """A thread that fills the cache with whole columns, for as long as this object is kept."""

    def __init__(self, columns: Iterable[Column], firsts: Array, files: dict[RemoteFile, int]) -> None:
        """``files`` gives the decoded bytes that the columns have in each."""
        alive = weakref.ref(self)
        work = partial(_sweep, list(columns), firsts, files, lambda: alive() is None)
        if first := next((file for file, nbytes in files.items() if fills(file, nbytes)), None):
            first.ranges.expect_sweep()
        threading.Thread(target=work, name="h5pack-sweep", daemon=True).start()


def fills(file: RemoteFile, nbytes: int) -> bool:
    """Whether columns of this size are most of a file, so that its other bytes may be fetched with them."""
    return 2 * nbytes >= file.size


def _sweep(
    columns: list[Column], firsts: Array, files: dict[RemoteFile, int], give_up: Callable[[], bool]
) -> None:
    # These are fetched from end to end, which spares reading their index.
    whole = [file for file, nbytes in files.items() if fills(file, nbytes)]
    with suppress(H5packError):  # the reads will meet it too, or the store has been closed
        for file in whole:
            file.ranges.sweep([(np.array([0]), np.array([file.size]))], give_up)
        for column in columns if len(whole) < len(files) else ():
            for reader in _readers((column, firsts, None)):
                if reader.file not in whole and not reader.is_cached:
                    step = reader.rows_in(_STEP_BYTES)
                    runs = (reader.locate_run(start, start + step) for start in range(0, reader.rows, step))
                    reader.file.ranges.sweep(runs, give_up)
