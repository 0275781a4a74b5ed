"""The batches of one epoch: which rows they hold, and reading them ahead of their use."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby, islice, pairwise, repeat, starmap
from math import prod
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import numpy as np

from h5pack.errors import UsageError, quote, quote_some
from h5pack.native.chunks import take_rows
from h5pack.reading.ahead import Plan, Threads
from h5pack.reading.augment import Augmentation
from h5pack.reading.indexing import Choice, read_fields, to_public, whole_number
from h5pack.reading.order import BatchEdges, Permutation, RunOrder, bucket_order
from h5pack.reading.padding import choose_fills, length_name, pad_batches, read_lengths
from h5pack.reading.rowmaps import Runs, rows_of
from h5pack.reading.scanning import row_bytes
from h5pack.reading.shares import MixedOrder
from h5pack.reading.view import AllRows, View
from h5pack.reading.weights import weigh_rows
from h5pack.scheduler import usable_cores
from h5pack.schema import Array, spans
from h5pack.units import KIB, MIB

Shuffle = bool | Literal["blocks"]
#: For each entry of some batches, its value in each of them.
Entries = dict[str, Iterable[Any]]
#: Batches read together: the number of the next batch, their pool, their starts in it, and their size.
_Task = tuple[int, int, Array, int]
#: A task once read: the number of the next batch, its stored values, its rows by batch, and their places.
_Read = tuple[int, dict[str, Any], Array, Array]

# With shuffle="blocks": how much is read in one piece, and how much is mixed at a time.
RUN_BYTES = 256 * KIB
BUFFER_BYTES = 64 * MIB
_MIN_RUNS = 16
# Besides its values, a row in the buffer has its number and its place in the order.
_ROW_OVERHEAD_BYTES = 16
# With bucket=: how many batches are sorted together. Padding falls as this grows, and so does the mixing.
BUCKET_BATCHES = 2048

# Small batches are read several at a time, as each hand-over between threads costs as much as many of them.
_TASK_BYTES = 6 * MIB
_TASK_ROWS = 1 << 15
_TASKS_AHEAD = 2
# Rows that are decoded or augmented are dealt out in this many shares a thread, so that all end together.
_SHARES = 4


class BlockSizes(NamedTuple):
    """The rows in a run and in the buffer of ``shuffle="blocks"``. Its order depends on them."""

    run_rows: int
    buffer_rows: int

    @classmethod
    def of(cls, view: View) -> BlockSizes:
        """A run is whole chunks, unless too few of those fit the buffer."""
        size = row_bytes(view) + _ROW_OVERHEAD_BYTES
        chunk_rows = view.files.chunk_around(0)[1] if isinstance(view, AllRows) else 1
        if chunk_rows * size * _MIN_RUNS > BUFFER_BYTES:
            chunk_rows = 1
        return cls(max(RUN_BYTES // size // chunk_rows, 1) * chunk_rows, BUFFER_BYTES // size)


@dataclass
class BatchOptions:
    """The arguments of `Store.batches` that hold for every epoch and rank, checked and prepared."""

    view: View
    batch_size: int
    shuffle: Shuffle
    seed: int
    drop_last: bool
    weights: Any
    balance: Any
    bucket: str | None
    pad: Any
    augmentation: Augmentation

    def __post_init__(self) -> None:
        view, shuffle, bucket = self.view, self.shuffle, self.bucket
        if shuffle not in (True, False, "blocks"):
            raise UsageError(f'shuffle= takes True, False or "blocks", not {shuffle!r}')
        weighted = self.weights is not None or self.balance is not None
        if weighted and (not shuffle or shuffle == "blocks"):
            raise UsageError("weights= and balance= draw single rows at random, so they need shuffle=True")
        if view.parts and (weighted or shuffle == "blocks"):
            raise UsageError(
                'a mix draws by its shares, so it takes no weights=, balance= or shuffle="blocks"'
            )
        if bucket is not None:
            varying = [name for name, field in view.fields.items() if field.varies]
            if not isinstance(bucket, str) or bucket not in varying:
                there = quote_some(varying) or "there is none"
                raise UsageError(f"bucket= names a ragged or text field ({there}), not {quote(bucket)}")
            if shuffle == "blocks":
                raise UsageError('bucket= does not go with shuffle="blocks"; use shuffle=True')
        self.batch_size = whole_number(self.batch_size, "batch_size", 1)
        self.seed = whole_number(self.seed, "seed")
        self.fills = choose_fills(view, self.pad)
        self.draws = weigh_rows(view, self.weights, self.balance) if weighted and view.rows else None
        self.weights = self.balance = None  # so that workers are not sent them as well
        self.lengths = None if bucket is None else read_lengths(view, bucket, np.int32)
        self.blocks = BlockSizes.of(view) if shuffle == "blocks" and view.rows else None


class Bookmark(NamedTuple):
    """A position in training: an epoch, and the batches that each rank has had of it."""

    epoch: int
    batch_size: int
    world_size: int
    batches: int = 0
    #: If the sizes changed within this epoch: the runs of its order, as (start, length), that were unread
    #: then. The ranks share only those, and ``batches`` counts from the change.
    left: tuple[tuple[int, int], ...] | None = None
    #: The sizes with which a resumed epoch of ``shuffle="blocks"`` began.
    blocks: BlockSizes | None = None

    def runs_left(self) -> Runs | None:
        return None if self.left is None else Runs(*np.array(self.left, np.int64).reshape(-1, 2).T)

    def edges(self, batching: BatchOptions, rank: int = 0, even: bool = False) -> BatchEdges:
        """Where a rank's batches start, among the rows that the ranks share. For ``even``, see `Epoch`."""
        rows = batching.view.rows if self.left is None else sum(length for _, length in self.left)
        return BatchEdges(rows, self.batch_size, rank, self.world_size, batching.drop_last, not even)


class Epoch:
    """One rank's batches in one epoch. What a batch holds does not depend on which were read before.

    The epoch's order gives a row for each position. A task is a few batches that are read together, and a
    pool is a stretch of the order that ``shuffle="blocks"`` or ``bucket=`` rearranges. With ``even``, a rank
    whose share is a row short gets a spare row, so that at each step all ranks' batches are of one size.
    """

    def __init__(self, batching: BatchOptions, mark: Bookmark, rank: int, even: bool = False) -> None:
        view = self._view = batching.view
        edges = self.edges = mark.edges(batching, rank, even)
        if edges.batch_size == 1 and edges.rows % edges.world_size and not (even or edges.drop_last):
            raise UsageError(
                f"{edges.world_size} ranks cannot share {edges.rows:,} rows in equally many batches of one; "
                "drop_last=True leaves out the odd rows, and a larger batch_size gives them all"
            )
        self._batching = batching
        self._left = mark.runs_left()
        self._seeds = batching.seed, mark.epoch
        self._of_rank = partial(Epoch, batching, mark, even=True)
        # A last batch that takes a spare row is read apart from the tasks.
        is_short = (edges.stop - edges.first) * edges.world_size < edges.rows and not edges.drop_last
        self._task_batches = edges.batches - (is_short and even)
        self._order: Permutation | RunOrder | MixedOrder | None = None
        self._pool_rows = max(edges.rows, 1)
        self._is_pooled = batching.blocks is not None or batching.bucket is not None
        if batching.blocks is not None:
            blocks = mark.blocks or batching.blocks
            self._order = RunOrder(edges.rows, blocks.run_rows, *self._seeds)
            self._size_pools(blocks.buffer_rows // edges.batch_size)
        elif view.parts:
            seed = batching.seed if batching.shuffle else None
            self._order = MixedOrder([part.rows for part in view.parts], view.shares, mark.epoch, seed)
        elif batching.shuffle and batching.draws is None:
            self._order = Permutation(view.rows, *self._seeds)
        if batching.bucket is not None:
            self._size_pools(BUCKET_BATCHES)
        # If rows have grown since the epoch began, a pool may not fit the buffer, and is read row by row.
        self._is_buffered = batching.blocks is not None and (
            blocks.buffer_rows <= 2 * batching.blocks.buffer_rows
        )

    def _size_pools(self, most_batches: int) -> None:
        """Pools are of equal size, so that the last is mixed as well as the others."""
        pools = max(-(-self.edges.batches // max(most_batches, 1)), 1)
        self._pool_rows = max(-(-self.edges.batches // pools), 1) * self.edges.batch_size

    def batches(
        self,
        first: int,
        step: int = 1,
        *,
        with_index: bool,
        convert: Callable[[str, Iterable[Any]], Iterable[Any]] | None = None,
    ) -> Generator[Any, None, None]:
        """Every ``step``-th batch from ``first`` on. ``convert`` maps each of the `Entries` of a task."""
        for entries, rows in _read_ahead(lambda start: self._read(start, step), first):
            values = entries.values() if convert is None else map(convert, entries, entries.values())
            batches = map(dict, map(zip, repeat(list(entries)), zip(*values, strict=True)))
            yield from zip(batches, rows, strict=True) if with_index else batches

    def _tasks(self, first: int, step: int, plan: Plan) -> Iterator[_Task]:
        """Batches to read together, which are of one size and from one pool."""
        edges = self.edges
        most = max(min(plan.rows_in(_TASK_BYTES), _TASK_ROWS) // edges.batch_size, 1)
        if self._batching.augmentation.is_slow:  # decoding can make rows a hundred times as large
            most = min(most, -(-_SHARES * usable_cores() // edges.batch_size))
        count = 1  # the first batch should not wait for many others
        while first < self._task_batches:
            pool, start = divmod(edges[first] - edges.first, self._pool_rows)
            # Only the last two batches of an epoch can be short.
            end = min((pool + 1) * self._pool_rows // edges.batch_size, edges.batches - 2)
            count = max(min(count, len(range(first, end, step))), 1)
            starts = start + np.arange(count) * (step * edges.batch_size)
            yield first + count * step, pool, starts, edges[first + 1] - edges[first]
            first, count = first + count * step, min(4 * count, most)

    def _pool(self, number: int) -> tuple[int, int]:
        """The positions in the epoch's order at which a pool starts and stops."""
        start = self.edges.first + number * self._pool_rows
        return start, min(start + self._pool_rows, self.edges.stop)

    def _places(self, positions: Array) -> Array:
        """The places of these positions in the whole epoch, which no rank or change of sizes alters."""
        return positions if self._left is None else self._left[positions]

    def _rows_at(self, positions: Array) -> Array:
        """The rows at these places. With ``shuffle="blocks"``, a row's place is its number."""
        if self._batching.draws is not None:
            return self._batching.draws.draw(positions, *self._seeds)
        return self._order[positions] if isinstance(self._order, Permutation | MixedOrder) else positions

    def _runs(self, pool: int) -> tuple[Array, Array]:
        """The runs of rows in a pool of ``shuffle="blocks"``."""
        assert isinstance(self._order, RunOrder)
        return self._order.runs(*self._pool(pool))

    def _mixing(self, pool: int) -> Array:
        """The order in which the rows of those runs are given."""
        start, stop = self._pool(pool)
        return Permutation(stop - start, *self._seeds, self.edges.rank, pool)[np.arange(stop - start)]

    def _pooled(self, pool: int) -> Array:
        """The places of a pool's rows, mixed or arranged so that each batch has similar lengths."""
        if self._batching.bucket is None:
            return np.asarray(spans(*self._runs(pool))[self._mixing(pool)])
        places, lengths = self._places(np.arange(*self._pool(pool))), self._batching.lengths
        assert lengths is not None
        # Ranks have the same seeds here, so that at each step their batches are about as long.
        seeds = (*self._seeds, pool) if self._batching.shuffle else None
        longest = lengths[self._rows_at(places)].reshape(len(places), -1).max(axis=1)
        return np.asarray(places[bucket_order(longest, self.edges.batch_size, seeds)])

    def _last_places(self) -> Array:
        """The places of the last batch, without a spare one."""
        start = self.edges[self.edges.batches - 1]
        if self._is_pooled and start < self.edges.stop:
            pool, within = divmod(start - self.edges.first, self._pool_rows)
            return self._pooled(pool)[within:]
        return self._places(np.arange(start, self.edges.stop))

    def _choices(self, first: int, step: int, plan: Plan) -> Iterator[tuple[tuple[int, Array], Choice]]:
        """For each task, the batch after it, its places, and its rows as (batches, batch size)."""
        held, pooled = -1, np.empty(0, np.int64)
        in_order = not self._batching.shuffle and self._left is None and not self._view.parts
        for after, pool, starts, size in self._tasks(first, step, plan):
            shape, lengths = (len(starts), size), np.full(len(starts), size)
            if self._is_pooled:
                if pool != held:
                    held, pooled = pool, self._pooled(pool)
                places = pooled[rows_of(starts, lengths)]
                yield (after, places), Choice(self._rows_at(places), None, shape)
                continue
            starts += self.edges.first
            if step == 1:
                starts, lengths = starts[:1], np.array([prod(shape)])
            places = self._places(rows_of(starts, lengths))
            if in_order:
                yield (after, places), Choice(starts, lengths, shape, True)
            else:
                yield (after, places), Choice(self._rows_at(places), None, shape)

    def _read(self, first: int, step: int) -> Iterator[tuple[int, tuple[Entries, Array]]]:
        """Reads a task at each step. Gives the batch after it, its batches' entries, and their rows."""
        if self._batching.augmentation.names:
            yield from self._augmented(self._read_stored(first, step), max(usable_cores() // step, 1))
            return
        for after, stored, rows, _ in self._read_stored(first, step):
            yield after, (self._collate(stored, rows.shape), rows)

    def _augmented(self, tasks: Iterator[_Read], threads: int) -> Iterator[tuple[int, tuple[Entries, Array]]]:
        """`_read` for rows that are decoded or augmented. Threads get the next task before one ends."""
        batching, augmentation = self._batching, self._batching.augmentation
        threads = threads if augmentation.is_slow else 1

        def begin(after: int, stored: dict[str, Any], rows: Array, places: Array) -> Any:
            work = augmentation.worker(
                stored,
                rows.ravel(),
                places.ravel(),
                self._seeds,
                batching.fills,
                random=bool(batching.shuffle),
            )
            size = -(-rows.size // (_SHARES * threads))
            shares = pool.map(work, (range(rows.size)[n : n + size] for n in range(0, rows.size, size)))
            return after, {n: own for n, own in stored.items() if n not in augmentation.names}, rows, shares

        def end(
            after: int, rest: dict[str, Any], rows: Array, shares: Any
        ) -> tuple[int, tuple[Entries, Array]]:
            done = chain.from_iterable(shares)
            batches = [augmentation.collate(list(islice(done, len(own))), batching.fills) for own in rows]
            entries = self._collate(rest, rows.shape) | {n: [each[n] for each in batches] for n in batches[0]}
            return after, ({n: entries[n] for n in self._view.fields if n in entries} | entries, rows)

        with Threads(threads, "h5pack-augment", wait=False) as pool:
            for begun, _ in pairwise(chain(starmap(begin, tasks), [None])):
                yield end(*begun)  # type: ignore[misc]

    def _read_stored(self, first: int, step: int) -> Iterator[_Read]:
        """Reads the stored values of a task at each step."""
        batching = self._batching
        scattered = not self._is_buffered and bool(batching.shuffle or batching.bucket)
        boxed = batching.augmentation.boxed
        plan = Plan(self._view, scattered=scattered, every_row=self.edges.world_size == 1, but=boxed)
        if self._is_buffered and plan.places_rows:
            yield from self._read_mixed(plan, first, step)
        elif self._is_buffered:
            if step > 1:  # each worker needs every pool, so they had better share it in the page cache
                plan.uncached = frozenset()
            yield from self._read_buffers(plan, first, step)
        else:
            for (after, places), choice, stored in plan.read(self._choices(first, step, plan)):
                yield after, stored, choice.rows.reshape(choice.shape), places
        if self._task_batches in range(first, self.edges.batches, step):
            rank, place = self.edges.spare_row()
            places = np.append(self._last_places(), self._of_rank(rank)._last_places()[place])
            choice = Choice(self._rows_at(places), None, (1, len(places)))
            yield self.edges.batches, read_fields(self._view, choice, but=boxed), choice.rows[None], places

    def _read_buffers(self, plan: Plan, first: int, step: int) -> Iterator[_Read]:
        """`_read_stored` for ``shuffle="blocks"``, which reads a pool at a time."""
        pools = groupby(self._tasks(first, step, plan), itemgetter(1))
        choices = (((pool, list(tasks)), Choice(*self._runs(pool), (), True)) for pool, tasks in pools)
        for (pool, tasks), choice, stored in plan.read(choices):
            rows, order = choice.rows, self._mixing(pool)
            for after, _, starts, size in tasks:
                picks = order.take(starts[:, None] + np.arange(size))
                picked = rows.take(picks)
                yield after, self._pick(stored, picks.reshape(-1)), picked, picked
            stored.clear()  # before the next buffer is filled

    def _read_mixed(self, plan: Plan, first: int, step: int) -> Iterator[_Read]:
        """As `_read_buffers`, but a pool's rows are read in their mixed order, so batches are slices."""

        def choose(pool: int, tasks: list[_Task]) -> tuple[list[_Task], Choice]:
            places = [rows_of(starts, np.full(len(starts), size)) for _, _, starts, size in tasks]
            return tasks, Choice(self._pooled(pool)[np.concatenate(places)], None, ())

        pools = groupby(self._tasks(first, step, plan), itemgetter(1))
        for tasks, choice, stored in plan.read(choose(pool, list(tasks)) for pool, tasks in pools):
            part = slice(0, 0)
            for after, _, starts, size in tasks:
                part, shape = slice(part.stop, part.stop + len(starts) * size), (len(starts), size)
                yield after, self._pick(stored, part), choice.rows[part].reshape(shape), choice.rows[part]
            stored.clear()

    def _pick(self, stored: dict[str, Any], rows: Array | slice) -> dict[str, Any]:
        """Some rows of each field from the buffer of ``shuffle="blocks"``."""
        picked = {}
        for name, values in stored.items():
            width = prod(self._view.frame(name))
            if isinstance(rows, slice):
                picked[name] = values[rows.start * width : rows.stop * width]
            else:
                items = rows if width == 1 else rows_of(rows * width, np.full(len(rows), width))
                picked[name] = take_rows(values, items) if isinstance(values, np.ndarray) else values[items]
        return picked

    def _collate(self, stored: dict[str, Any], shape: tuple[int, ...]) -> Entries:
        """Cut the values of a task into batches, of ``shape`` (batches, batch size), and pad them."""
        entries: Entries = {}
        for name, values in stored.items():
            framed, fill = shape + self._view.frame(name), self._batching.fills.get(name)
            if fill is not None:
                entries[name], entries[length_name(name)] = pad_batches(values, fill, framed)
            else:
                entries[name] = to_public(values, framed)
        return entries


def _read_ahead(read: Callable[[int], Iterator[tuple[int, Any]]], first: int) -> Iterator[Any]:
    """The items of ``read(first)``, read on a thread. ``read`` pairs each with the ``first`` after it."""
    while True:  # a forked child goes round again, with a thread of its own
        items, ahead = read(first), deque[Future[tuple[int, Any] | None]]()
        with Threads(1, "h5pack-prefetch") as pool:
            while pool.process == os.getpid():
                while len(ahead) <= _TASKS_AHEAD:
                    ahead.append(pool.submit(next, items, None))
                if (item := ahead.popleft().result()) is None:
                    return
                first = item[0]
                yield item[1]


class Batches(Iterator[Any]):
    """An iterator over batches, which a thread reads ahead. ``len`` is the number that it gives in all."""

    def __init__(self, epoch: Epoch, start_batch: int, with_index: bool) -> None:
        if start_batch > epoch.edges.batches:
            raise UsageError(f"start_batch is {start_batch}, but the epoch has {epoch.edges.batches} batches")
        self._length = epoch.edges.batches - start_batch
        self._batches = epoch.batches(start_batch, with_index=with_index)
        self._ended = False

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Batches:
        if self._ended and self._length:
            raise UsageError("these batches are used up; call batches() again for each epoch")
        return self

    def __next__(self) -> Any:
        try:
            return next(self._batches)
        except StopIteration:
            self._ended = True
            raise

    def close(self) -> None:
        """Stop reading ahead. Dropping the iterator does the same."""
        self._batches.close()
