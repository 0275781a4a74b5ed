"""Fetching the rows of a remote store before they are read, in the order that has been announced."""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from h5pack.errors import H5packError, StoreError
from h5pack.files.fetching import concurrently
from h5pack.reading.readers import Column, Request
from h5pack.schema import Array
from h5pack.storage.read.handle import RemoteFile
from h5pack.storage.read.remote import RemoteReader
from h5pack.units import KIB, MIB

if TYPE_CHECKING:
    from h5pack.files.remote.ranges import Fetch, Lane

#: The starts and lengths of runs of rows, or single rows if the lengths are None.
Runs = tuple[Array, Array | None]

#: Smaller rows, taken at random, come in sooner if everything is fetched in file order.
SWEPT_ROW_BYTES = 128 * KIB
# How much is fetched beyond what is being read.
_WINDOW_BYTES = 48 * MIB
# Finding chunks can take a round trip, so it is done for about this much at a time.
_STEP_BYTES = 16 * MIB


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


class _Step(NamedTuple):
    """Runs of rows that were requested together."""

    starts: Array
    stops: Array
    fetches: list[Fetch]
    nbytes: int


class Plan:
    """Fetches announced runs of rows a little ahead of their use. Reads move it on, so it needs no thread."""

    def __init__(
        self, columns: dict[str, Column], firsts: Array, runs: Iterable[Runs], row_bytes: int, lane: Lane
    ) -> None:
        self._columns = columns
        self._firsts = firsts
        self._runs = iter(runs)
        self._row_bytes = row_bytes
        self._lane = lane
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._steps: deque[_Step] = deque()
        self._items_per_step = 1
        self._add_step()

    def follow(self, name: str, row: int) -> bool:
        """Note a read that starts at this row. Gives whether it was announced."""
        if name not in self._columns or self._process != os.getpid():
            return False
        with self._lock:
            holds = (((step.starts <= row) & (row < step.stops)).any() for step in self._steps)
            position = next((n for n, found in enumerate(holds) if found), None)
            if position is not None and name == next(iter(self._columns)):
                for _ in range(position):
                    self._steps.popleft()
                if sum(step.nbytes for step in islice(self._steps, 1, None)) < _WINDOW_BYTES:
                    self._add_step()
        return position is not None

    def _add_step(self) -> None:
        items = list(islice(self._runs, self._items_per_step))
        if not items or is_cached(self._columns.values(), self._firsts):
            self._runs = iter(())
            return
        starts = np.concatenate([starts for starts, _ in items])
        lengths = np.concatenate([np.ones_like(starts) if each is None else each for starts, each in items])
        fetches = request([(column, starts, lengths) for column in self._columns.values()], self._lane)
        nbytes = max(sum(len(fetch.span) for fetch in fetches), int(lengths.sum()) * self._row_bytes, 1)
        self._steps.append(_Step(starts, starts + lengths, fetches, nbytes))
        self._items_per_step = min(max(len(items) * _STEP_BYTES // nbytes, 1), 2 * len(items))


class Sweep:
    """A thread that fills the cache with whole columns, for as long as this object is kept."""

    def __init__(self, columns: Iterable[Column], firsts: Array, files: dict[RemoteFile, int]) -> None:
        """``files`` gives the decoded bytes that the columns have in each."""
        alive = weakref.ref(self)
        work = partial(_sweep, list(columns), firsts, files, lambda: alive() is None)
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
                    step = reader.rows_in(16 * _STEP_BYTES)
                    runs = (reader.locate_run(start, start + step) for start in range(0, reader.rows, step))
                    reader.file.ranges.sweep(runs, give_up)
