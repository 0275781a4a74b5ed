"""The batches of one epoch: reading any of them by number, and all of them ahead of their use."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from math import prod
from typing import Any, Literal

import numpy as np

from h5pack.errors import UsageError
from h5pack.reading.indexing import Choice, fetch_all, present, whole_number
from h5pack.reading.order import Permutation, RunOrder, Share
from h5pack.reading.scanning import row_bytes
from h5pack.reading.view import View
from h5pack.schema import Array, spans
from h5pack.units import KIB, MIB

Shuffle = bool | Literal["blocks"]
Batch = dict[str, Any]

# With shuffle="blocks": how much is read in one piece, and how much is mixed at a time.
RUN_BYTES = 256 * KIB
BUFFER_BYTES = 64 * MIB
_MIN_RUNS = 16
# Besides its values, a row in the buffer has its number and its place in the order.
_ROW_OVERHEAD_BYTES = 16

# Small batches are read several at a time, as each hand-over between threads costs as much as one of them.
_TASK_BYTES = 2 * MIB
_TASK_ROWS = 1 << 14
_TASKS_AHEAD = 2


def plan_share(
    view: View, batch_size: int, shuffle: Shuffle, rank: int, world_size: int, drop_last: bool
) -> Share:
    if shuffle not in (True, False, "blocks"):
        raise UsageError(f'shuffle= takes True, False or "blocks", not {shuffle!r}')
    return Share(
        view.rows,
        whole_number(batch_size, "batch_size", 1),
        whole_number(rank, "rank"),
        whole_number(world_size, "world_size", 1),
        bool(drop_last),
    )


class Epoch:
    """One rank's batches in one epoch. What a batch holds does not depend on which were read before."""

    def __init__(self, view: View, share: Share, shuffle: Shuffle, seed: int, number: int) -> None:
        self.share = share
        self.number = number
        self.row_bytes = row_bytes(view)
        self._view = view
        self._order = Permutation(view.rows, seed, number) if shuffle and shuffle != "blocks" else None
        self._mixer = _Mixer(view, share, seed, number) if shuffle == "blocks" and view.rows else None

    def read(self, first: int, last: int) -> list[tuple[Batch, Array]]:
        """The batches from ``first`` to before ``last``, each with the numbers of its rows."""
        edges = [self.share.edge(batch) for batch in range(first, last + 1)]
        if self._mixer is not None:
            return [self._mixer.read(start, stop) for start, stop in pairwise(edges)]
        rows = np.arange(edges[0], edges[-1])
        if self._order is None:
            values = fetch_all(self._view, Choice.run(edges[0], edges[-1]))
        else:
            rows = self._order[rows]
            values = fetch_all(self._view, Choice(rows, None, rows.shape))
        cuts = (slice(start - edges[0], stop - edges[0]) for start, stop in pairwise(edges))
        return [({name: each[cut] for name, each in values.items()}, rows[cut]) for cut in cuts]


class _Mixer:
    """Reads random runs of chunks into a buffer, and deals its rows out in random order."""

    def __init__(self, view: View, share: Share, seed: int, epoch: int) -> None:
        self._view = view
        self._share = share
        self._seeds = seed, epoch, share.rank
        size = row_bytes(view) + _ROW_OVERHEAD_BYTES
        chunk_rows = view.files.chunk_around(0)[1] if view is view.files else 1
        if chunk_rows * size * _MIN_RUNS > BUFFER_BYTES:
            chunk_rows = 1
        self._runs = RunOrder(view.rows, max(RUN_BYTES // size // chunk_rows, 1) * chunk_rows, seed, epoch)
        # Buffers of equal size, so that the last is mixed as well as the others.
        buffers = max(-(-share.batches // max(BUFFER_BYTES // size // share.batch_size, 1)), 1)
        self._buffer_rows = max(-(-share.batches // buffers), 1) * share.batch_size
        self._held: tuple[int, dict[str, Any], Array, Array] | None = None

    def read(self, start: int, stop: int) -> tuple[Batch, Array]:
        number, offset = divmod(start - self._share.first, self._buffer_rows)
        if self._held is None or self._held[0] != number:
            self._held = None  # or two buffers would be alive at once
            self._held = self._fill(number)
        _, stored, rows, order = self._held
        picks = order[offset : offset + stop - start]
        batch = {}
        for name, values in stored.items():
            frame = self._view.frame(name)
            width = prod(frame)
            items = picks if width == 1 else spans(picks * width, np.full(len(picks), width))
            taken = values.take(items, axis=0) if isinstance(values, np.ndarray) else values[items]
            batch[name] = present(taken, picks.shape + frame)
        return batch, rows[picks]

    def _fill(self, number: int) -> tuple[int, dict[str, Any], Array, Array]:
        start = self._share.first + number * self._buffer_rows
        stop = min(start + self._buffer_rows, self._share.stop)
        starts, lengths = self._runs.runs(start, stop)
        stored = {name: self._view.read(name, starts, lengths, True) for name in self._view.fields}
        order = Permutation(stop - start, *self._seeds, number)[np.arange(stop - start)]
        return number, stored, spans(starts, lengths), order


class Batches(Iterator[Any]):
    """An iterator over batches, which a thread reads ahead. ``len`` is the number that it gives in all."""

    def __init__(self, epoch: Epoch, start_batch: int, with_index: bool) -> None:
        if start_batch > epoch.share.batches:
            raise UsageError(f"start_batch is {start_batch}, but the epoch has {epoch.share.batches} batches")
        self._length = epoch.share.batches - start_batch
        self._batches = _read_ahead(epoch, start_batch, with_index)

    def __len__(self) -> int:
        return self._length

    def __next__(self) -> Any:
        return next(self._batches)

    def close(self) -> None:
        """Stop reading ahead. Dropping the iterator does the same."""
        self._batches.close()


def _read_ahead(epoch: Epoch, first: int, with_index: bool) -> Generator[Any, None, None]:
    total = epoch.share.batches
    most = max(min(_TASK_BYTES // epoch.row_bytes, _TASK_ROWS) // epoch.share.batch_size, 1)
    process, pool = os.getpid(), ThreadPoolExecutor(1, "h5pack-prefetch")
    tasks: deque[tuple[int, Future[list[tuple[Batch, Array]]]]] = deque()
    size = 1  # the first batch should not wait for many others
    try:
        while tasks or first < total:
            if process != os.getpid():  # the thread stayed behind in the parent
                process, pool = os.getpid(), ThreadPoolExecutor(1, "h5pack-prefetch")
                first, tasks = tasks[0][0] if tasks else first, deque()
            while len(tasks) <= _TASKS_AHEAD and first < total:
                last = min(first + size, total)
                tasks.append((first, pool.submit(epoch.read, first, last)))
                first, size = last, min(2 * size, most)
            for batch, rows in tasks.popleft()[1].result():
                yield (batch, rows) if with_index else batch
    finally:
        if process == os.getpid():
            with suppress(RuntimeError):  # the garbage collector may run this in the pool's own thread
                pool.shutdown(cancel_futures=True)
