"""``--shuffle``: an external sort of the rows by a hash of seed and row number.

The first pass writes sorted runs that fit in memory to ``OUT.rows``, and all records to the store
``OUT.runs``. The second takes one range of hashes at a time from every run. The order depends on the seed
alone, and the size of the data need not be known first.
"""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from h5pack import system
from h5pack.errors import StoreError
from h5pack.hashing import hash_rows
from h5pack.ingest.summary import Observer
from h5pack.scheduler import Scheduler, Step, Task
from h5pack.schema import Array, Block, Ragged, Schema, Text, count_bytes, count_rows, join_blocks, take_rows
from h5pack.storage.existing import Existing, inspect
from h5pack.storage.format import Manifest
from h5pack.storage.journal import write_all
from h5pack.storage.ledger import Segments
from h5pack.storage.locks import open_side_file
from h5pack.storage.write.output import Output
from h5pack.storage.write.store_writer import Mark, StoreWriter
from h5pack.units import MIB

# Shuffled rows with their origins or, after the last of a range, the least hash that is still to come.
_Shuffled: TypeAlias = "tuple[Block, Segments] | int"

_SORTING_BYTES_PER_ROW = 32
_SLICE_BYTES = 2 * MIB
_HASHES = 1 << 64


class _SortedRun(NamedTuple):
    """Sorted rows in the file: their numbers, and then each field's offsets, shapes and values."""

    address: int
    rows: int
    #: Rows with this number or a higher one are dropped, as the file that they came from was skipped.
    limit: int
    #: The values of each field: one a row, unless it varies.
    counts: list[int]

    def places(self, schema: Schema) -> list[int]:
        """Where each field begins, and where the run ends."""
        places = [self.address + 8 * self.rows]
        for field, count in zip(schema, self.counts, strict=True):
            numbers = self.rows + 1 + self.rows * field.shape_axes if field.varies else 0
            places.append(places[-1] + 8 * numbers + count * field.item_bytes)
        return places


class _RowsFile:
    """``OUT.rows``, which any thread may read or write."""

    def __init__(self, output_path: str) -> None:
        self.path = f"{output_path}.rows"
        self.descriptor = open_side_file(self.path)
        weakref.finalize(self, os.close, self.descriptor)

    def write(self, array: Array, address: int) -> None:
        write_all(self.descriptor, _as_bytes(np.ascontiguousarray(array)), address)

    def read(self, out: Array, address: int) -> Array:
        missing = _as_bytes(out)
        while len(missing):
            if not (done := system.read_into(self.descriptor, missing, address)):
                raise StoreError(f"{self.path} has been cut short; run again without --resume")
            missing, address = missing[done:], address + done
        return out


def shuffled_positions(rows: int, seed: int) -> Array:
    """Where the shuffle puts each row."""
    return np.argsort(np.argsort(hash_rows(np.arange(rows), seed)))


class RunWriter(StoreWriter):
    """The first pass. Its store has the records of the rows before shuffling, and no fields."""

    def __init__(self, output: Output, manifest: Manifest, scheduler: Scheduler, seed: int) -> None:
        self._seed = seed
        self._file = _RowsFile(output.path)
        self._held: list[Block] = []
        self._held_rows = self._held_bytes = 0
        self._runs = [_SortedRun(*run) for run in manifest.sorted_runs]
        super().__init__(output, manifest, scheduler)

    def _open_fields(self, stored_rows: int) -> None:
        """The rows are in a file of their own."""

    def _put(self, block: Block, copied: object) -> None:
        # A view would keep all that it was cut from, such as the columns that were dropped.
        self._held.append({name: _compact(values) for name, values in block.items()})
        self._held_rows += count_rows(block)
        self._held_bytes += count_bytes(block) + _SORTING_BYTES_PER_ROW * count_rows(block)
        if self._held_bytes > self._scheduler.memory_bytes // 5:
            self._end_run(self.manifest.rows + count_rows(block))

    def rewind(self, mark: Mark) -> None:
        self._end_run(self.manifest.rows)
        self._runs = [run._replace(limit=min(run.limit, mark.rows)) for run in self._runs]
        super().rewind(mark)

    def _close(self) -> None:
        self._end_run(self.manifest.rows)
        self.manifest.sorted_runs = [list(run) for run in self._runs]
        super()._close()
        os.fsync(self._file.descriptor)

    def _end_run(self, end: int) -> None:
        if not self._held:
            return
        self._scheduler.finish_chores()  # one run is sorted while the next fills
        schema, blocks = self.manifest.schema, self._held
        counts = [sum(len(_values(block[field.name])) for block in blocks) for field in schema]
        run = _SortedRun(self._runs[-1].places(schema)[-1] if self._runs else 0, self._held_rows, end, counts)
        self._runs.append(run)
        self._held, self._held_rows, self._held_bytes = [], 0, 0
        self._scheduler.defer(partial(self._sort, blocks, run))

    def _sort(self, blocks: list[Block], run: _SortedRun) -> None:
        block, schema = join_blocks(blocks), self.manifest.schema
        blocks.clear()
        first = run.limit - run.rows
        order = np.argsort(hash_rows(np.arange(first, run.limit), self._seed))
        self._file.write(order + first, run.address)
        for field, address in zip(schema, run.places(schema), strict=False):
            values, offsets = block[field.name], None
            if isinstance(values, Ragged):
                offsets = np.append(0, np.cumsum(values.lengths[order]))
                self._file.write(offsets, address)
                address += offsets.nbytes
                if values.shapes is not None:
                    self._file.write(values.shapes[order], address)
                    address += values.shapes.nbytes
            for start, stop in _slices(run.rows, values.nbytes):
                at = address + (start if offsets is None else offsets.item(start)) * field.item_bytes
                self._scheduler.defer(partial(self._gather, {field.name: values}, order[start:stop], at))

    def _gather(self, block: Block, rows: Array, address: int) -> None:
        (values,) = take_rows(block, rows).values()
        self._file.write(_values(values), address)


def interleave(
    output: Output,
    saved: Existing | None,
    seed: int,
    scheduler: Scheduler,
    observer: Observer,
    checkpoint_seconds: float,
) -> StoreWriter:
    """The second pass: write the shuffled rows, going on from the checkpoint ``saved`` if it is of use."""
    records = inspect(f"{output.path}.runs", "/", with_ledger=True)
    assert records.manifest is not None
    ranges = _Ranges(_RowsFile(output.path), records, seed)
    begun = saved.manifest if saved and saved.entries == records.entries else None
    if begun and begun.cursor and begun.runs == records.manifest.runs:
        writer, low = StoreWriter(output, begun, scheduler), begun.cursor["hash"]
    else:
        output.start()
        blank = replace(records.manifest, schema=(), constants=(), rows=0, shuffle_seed=seed, sorted_runs=[])
        writer, low = StoreWriter(output, blank, scheduler), 0
        writer.define(records.schema)
        for name, categories in records.categories.items():
            writer.categories(name).add(categories)
        writer.add_constants(records.constants)
        writer.add_sources(records.entries)
        writer.add_skipped(records.skipped)
    due, total = time.monotonic() + checkpoint_seconds, records.manifest.rows
    with closing(scheduler.results(ranges.tasks(low, scheduler.memory_bytes // 5))) as results:
        for result in results:
            scheduler.check_chores()
            if not isinstance(result, int):
                writer.write(*result)
                observer.progress("shuffling", ranges.nbytes * writer.manifest.rows // total, ranges.nbytes)
            elif time.monotonic() >= due or writer.needs_checkpoint:
                writer.manifest.cursor = {"hash": result}
                writer.checkpoint()
                due = time.monotonic() + checkpoint_seconds
    return writer


class _Ranges:
    """Reads the sorted runs, one range of hashes at a time."""

    def __init__(self, file: _RowsFile, records: Existing, seed: int) -> None:
        assert records.manifest is not None and records.segments is not None
        self._file = file
        self._seed = seed
        self._schema = records.schema
        self._segments = records.segments
        self._runs = [_SortedRun(*run) for run in records.manifest.sorted_runs]
        self._places = [run.places(self._schema) for run in self._runs]
        self.nbytes = self._places[-1][-1] + _SORTING_BYTES_PER_ROW * sum(run.rows for run in self._runs)

    def tasks(self, low: int, range_bytes: int) -> Iterator[Task[_Shuffled]]:
        width = _HASHES // (1 + self.nbytes // range_bytes) + 1
        starts = [len(self._numbers_below(run, 0, low, low / _HASHES)) for run in self._runs]
        while low < _HASHES:
            low += width
            numbers = [
                self._numbers_below(run, start, low, width / _HASHES)
                for run, start in zip(self._runs, starts, strict=True)
            ]
            yield Task(self._steps(starts, numbers, low), range_bytes, slow=True)
            starts = [start + len(own) for start, own in zip(starts, numbers, strict=True)]

    def _numbers_below(self, run: _SortedRun, start: int, limit: int, fraction: float) -> Array:
        """The numbers of a run's rows from ``start`` on, for as long as their hashes are below ``limit``."""
        found, step = [np.empty(0, np.int64)], int(1.1 * fraction * run.rows) + 64
        while limit and start < run.rows:
            numbers = self._file.read(
                np.empty(min(step, run.rows - start), np.int64), run.address + 8 * start
            )
            below = len(numbers)
            if limit < _HASHES:
                below = int(np.searchsorted(hash_rows(numbers, self._seed), np.uint64(limit)))
            found.append(numbers[:below])
            start += below
            if below < len(numbers):
                break
        return np.concatenate(found)

    def _steps(self, starts: list[int], by_run: list[Array], end: int) -> Generator[Step[_Shuffled]]:
        counts, numbers = list(map(len, by_run)), np.concatenate(by_run)
        block: Block = {
            field.name: self._read(position, starts, counts) for position, field in enumerate(self._schema)
        }
        order = np.argsort(hash_rows(numbers, self._seed))
        certain = numbers < np.repeat([run.limit for run in self._runs], counts)
        order = order if certain.all() else order[certain[order]]
        for start, stop in _slices(len(order), count_bytes(block)):
            yield Step(partial(self._gather, block, numbers, order[start:stop]), _SLICE_BYTES)
        yield Step.done(end)

    def _read(self, position: int, starts: list[int], counts: list[int]) -> Array | Ragged:
        """One field's rows from every run, end to end."""
        field, addresses = self._schema[position], [places[position] for places in self._places]
        if field.varies:
            offsets = [
                self._file.read(np.empty(count + 1, np.int64), address + 8 * start)
                for address, start, count in zip(addresses, starts, counts, strict=True)
            ]
            axes, rows = field.shape_axes, np.array([run.rows for run in self._runs])
            shapes = [
                self._file.read(np.empty((count, axes), np.int64), address + 8 * start * axes)
                for address, start, count in zip(addresses + 8 * (rows + 1), starts, counts, strict=True)
            ]
            addresses = (addresses + 8 * (rows + 1 + rows * axes)).tolist()
            starts, counts = [own.item(0) for own in offsets], [own.item(-1) - own.item(0) for own in offsets]
        values = np.empty((sum(counts), *field.shape), field.dtype)
        for part, address, start in zip(np.split(values, np.cumsum(counts)), addresses, starts, strict=False):
            self._file.read(part, address + start * field.item_bytes)
        if not field.varies:
            return values
        kind = Text if field.kind == "text" else Ragged
        lengths = np.concatenate([np.diff(own) for own in offsets])
        return kind.from_lengths(values, lengths, np.concatenate(shapes) if axes else None)

    def _gather(self, block: Block, numbers: Array, rows: Array) -> _Shuffled:
        origins = self._segments.origins(numbers[rows])
        return take_rows(block, rows), Segments(np.column_stack([np.arange(len(rows)), origins]))


def _slices(rows: int, nbytes: int) -> Iterator[tuple[int, int]]:
    """That many rows of that many bytes, cut into slices that stay in the CPU's cache."""
    return pairwise([*range(0, rows, max(1, _SLICE_BYTES * rows // max(1, nbytes))), rows] if rows else [])


def _values(values: Any) -> Array:
    return np.asarray(values.values if isinstance(values, Ragged) else values)


def _compact(values: Any) -> Any:
    """Values in the machine's byte order, with no gaps between them."""
    array = _values(values)
    array = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
    return replace(values, values=array) if isinstance(values, Ragged) else array


def _as_bytes(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
