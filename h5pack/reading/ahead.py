"""Reading the rows of an epoch before they are used, from disks and servers alike.

What is in memory needs no plan. For the rest, several threads each take one of the coming reads, and ask for
all of its ranges at once.
"""

from __future__ import annotations

import os
import sys
from collections import Counter, deque
from collections.abc import Container, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from math import prod
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from h5pack.reading import remote
from h5pack.reading.indexing import Choice, read_fields
from h5pack.reading.scanning import row_bytes
from h5pack.reading.view import View
from h5pack.storage.read.chunks import count_threads
from h5pack.storage.read.handle import RemoteFile
from h5pack.storage.read.planned import Ahead, Kind, choose_uncached
from h5pack.units import KIB, MIB

if TYPE_CHECKING:
    from h5pack.files.remote.ranges import Lane

T = TypeVar("T")

# The bytes being read behind the read that the caller waits for. At least one such read is under way.
_WINDOW_BYTES = 48 * MIB
_THREADS = 8
# Smaller rows, taken at random, come from a server sooner if everything is fetched in file order.
_SWEPT_ROW_BYTES = 128 * KIB
# Reading one small row fetches about this much from a server, or brings it into the page cache.
_CHUNK_BYTES = 64 * KIB
# Reading one small row with direct I/O takes this much.
_PAGE_BYTES = 4 * KIB
_SAMPLE_ROWS = 1024


class Threads(ThreadPoolExecutor):
    """A pool for the ``with`` block of a generator, which may be closed at exit or in a forked child."""

    def __init__(self, *arguments: Any, wait: bool = True) -> None:
        super().__init__(*arguments)
        self._wait = wait
        #: The process that has the threads. A fork leaves them behind.
        self.process = os.getpid()
        self._is_exiting = sys.is_finalizing  # by then the threads have ended, and `sys` may be gone

    def __exit__(self, *error: object) -> None:
        if not self._is_exiting() and self.process == os.getpid():
            with suppress(RuntimeError):  # the garbage collector may run this in one of the threads
                self.shutdown(self._wait, cancel_futures=True)


class Plan:
    """How one pass over a view is read. Fetching in the background lasts as long as this object does.

    ``scattered`` says that its rows come one by one from all over the view, and ``every_row`` that this
    process reads them all. The fields in ``but`` are not read.
    """

    def __init__(self, view: View, *, scattered: bool, every_row: bool, but: Container[str] = ()) -> None:
        files = view.files
        self._but = but
        self._view = view
        # The stored rows in one row of the view, and the size of each, even if only some columns are taken.
        self._width = max((prod(view.frame(name)) for name in view.fields), default=1)
        self._stored_row_bytes = sum(map(files.row_bytes, files.schema))
        opened = {each.file for each in files.members}
        # Whether each read is spread over many files, with few rows from each.
        self._is_spread = scattered and len(opened) > _THREADS
        #: The datasets that are read round the page cache.
        self.uncached = choose_uncached(opened, self._list_kinds)
        self._lane: Lane | None = None
        if files.is_remote and view.rows and files.schema:
            self._plan_fetching(scattered, every_row)
        least = _CHUNK_BYTES if self._lane else _PAGE_BYTES if self.uncached else 0
        whole_bytes = sum(files.row_bytes(name) for name in files.schema if name not in view.cut)
        # What a row takes in memory, or from the disk or server if that is more.
        self._row_cost_bytes = max(row_bytes(view), whole_bytes, least * scattered)

    def rows_in(self, nbytes: int) -> int:
        """How many rows make a read of about this size. One that is spread over many files takes more."""
        return (3 if self.uncached and self._is_spread else 1) * nbytes // self._row_cost_bytes

    @property
    def places_rows(self) -> bool:
        """Whether neighbouring rows that are asked for in any order come as fast as a run of them does.

        Reads round the cache are joined in the file's order, which takes some work for each piece of a row.
        """
        view, files = self._view, self._view.files
        if not self.uncached or files.is_remote or row_bytes(view) < _PAGE_BYTES * len(view.fields):
            return False
        return not any(each.axis for name in files.schema for each in files.stored(name))

    def _list_kinds(self) -> list[tuple[Kind, float]]:
        """Each field's datasets by kind, with the share of them that the view brings into memory."""
        view, files = self._view, self._view.files
        gaps = np.ones(1)
        if view.rows > 1:
            rows = np.random.default_rng(0).integers(view.rows - 1, size=_SAMPLE_ROWS)
            gaps = abs(view.stored_rows(rows + 1) - view.stored_rows(rows))
        kinds: list[tuple[Kind, float]] = []
        for name in files.schema:
            reach = self._width + _CHUNK_BYTES // max(files.row_bytes(name), 1)
            share = min(view.rows * float(np.minimum(gaps, reach).mean()) / max(files.rows, 1), 1)
            stored = files.stored(name)
            kinds += [
                ([(info, each.axis) for each in stored for info in each.datasets[part]], share)
                for part in (slice(1), slice(1, None))  # the values, and any offsets
            ]
        return kinds

    def _plan_fetching(self, scattered: bool, every_row: bool) -> None:
        """Choose between fetching whole columns in the background and fetching each read's ranges."""
        view, files = self._view, self._view.files
        firsts, sizes = np.unique(files.bounds)[:-1], Counter[RemoteFile]()
        if remote.is_cached(files.columns.values(), firsts):
            return
        for info in (info for name in files.schema for each in files.stored(name) for info in each.datasets):
            if isinstance(info.file, RemoteFile):
                sizes[info.file] += info.nbytes
        covered = view.rows * self._width / files.rows
        is_small = self._stored_row_bytes < _SWEPT_ROW_BYTES
        if scattered and covered >= 0.25 and is_small and all(file.ranges.entry for file in sizes):
            self._sweep = remote.Sweep(files.columns.values(), firsts, sizes)
        elif every_row and covered >= 1 and all(remote.fills(*each) for each in sizes.items()):
            self._lane = "wide"
        else:
            self._lane = "ahead"

    def read(self, choices: Iterable[tuple[T, Choice]]) -> Iterator[tuple[T, Choice, dict[str, Any]]]:
        """Each choice in turn, with the label that it came with and its `read_fields`."""
        if self.uncached or self._lane or (self._view.cut and count_threads() > 1):
            return self._read_on_threads(iter(choices))
        return ((label, choice, read_fields(self._view, choice, but=self._but)) for label, choice in choices)

    def _read_on_threads(
        self, choices: Iterator[tuple[T, Choice]]
    ) -> Iterator[tuple[T, Choice, dict[str, Any]]]:
        def read(label: T, choice: Choice) -> tuple[T, Choice, dict[str, Any]]:
            return label, choice, read_fields(self._view, choice, self._lane or "now", self._but)

        waiting: deque[Future[tuple[T, Choice, dict[str, Any]]]] = deque()
        sizes: deque[int] = deque()
        # Patches that are in memory wait for nothing, so a read for each core is enough.
        window = _WINDOW_BYTES if self.uncached or self._lane else count_threads() * _WINDOW_BYTES // _THREADS
        with Threads(self._count_threads(), "h5pack-ahead", Ahead(self.uncached).begin) as threads:
            for number, (label, choice) in enumerate(choices):
                waiting.append(threads.submit(read, label, choice))
                sizes.append(self._count_bytes(choice))
                # The first read runs alone, as the caller waits for it and all would load the same indexes.
                while sizes and (not number or sum(sizes) - sizes[0] >= window):
                    sizes.popleft()
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()

    def _count_threads(self) -> int:
        """All threads for servers and many files. One disk needs few, and more would only cost CPU."""
        if self._view.files.is_remote or self._is_spread:
            return _THREADS
        return min(count_threads() + 1, _THREADS)

    def _count_bytes(self, choice: Choice) -> int:
        """The bytes that a read counts against the window, which is at least one thread's share."""
        rows = len(choice.starts) if choice.lengths is None else int(choice.lengths.sum())
        return max(rows * self._row_cost_bytes, _WINDOW_BYTES // _THREADS)
