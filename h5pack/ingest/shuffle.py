"""``--shuffle``: an external sort of the rows by a hash of seed and row number.

The first pass writes runs that fit in memory, each sorted. The second takes one range of hashes at a time
from every run. The order depends on the seed alone, and the size of the data need not be known first.
"""

from __future__ import annotations

import os
import time
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from h5pack.formats.table import BLOCK_BYTES
from h5pack.hashing import hash_rows
from h5pack.ingest import resume as checkpoints
from h5pack.ingest.observer import Observer
from h5pack.parallel import Workers
from h5pack.reading.blocks import read_block
from h5pack.reading.opening import open as open_store
from h5pack.reading.store import Store
from h5pack.schema import Array, Block, Field, Schema, count_bytes, count_rows, join_blocks, take_rows
from h5pack.storage.chunking import Tuning
from h5pack.storage.existing import Existing, inspect
from h5pack.storage.format import Manifest
from h5pack.storage.ledger import Segments
from h5pack.storage.write.output import Output
from h5pack.storage.write.writer import Mark, StoreWriter

#: The field of the scratch store that holds each row's number before shuffling.
ROW = "_h5pack_row"

_SORTING_BYTES_A_ROW = 32
_HASHES = 1 << 64


def shuffled_positions(rows: int, seed: int) -> Array:
    """Where the shuffle puts each row."""
    return np.argsort(np.argsort(hash_rows(np.arange(rows), seed)))


def _sorted_slices(block: Block, seed: int) -> list[tuple[partial[Block], int]]:
    """Jobs that give the block's rows in shuffled order, a few megabytes at a time."""
    order = np.argsort(hash_rows(np.asarray(block[ROW]), seed))
    step = max(1, BLOCK_BYTES * len(order) // max(1, count_bytes(block)))
    return [(partial(take_rows, block, order[n : n + step]), BLOCK_BYTES) for n in range(0, len(order), step)]


def _with_origins(job: partial[Block], segments: Segments) -> tuple[Block, Segments]:
    """The job's rows, and a segment for each in place of its number."""
    block = job()
    origins = segments.origins(np.asarray(block.pop(ROW)))
    return block, Segments(np.column_stack([np.arange(len(origins)), origins]))


class RunWriter(StoreWriter):
    """Writes the scratch store. Its sources and segments are those of the rows before shuffling."""

    def __init__(self, output: Output, manifest: Manifest, workers: Workers, seed: int) -> None:
        self._seed = seed
        self._held: list[Block] = []
        self._held_bytes = 0
        self._before_mark = 0
        super().__init__(output, manifest, workers)

    @property
    def _run_ends(self) -> list[int]:
        if not self.manifest.runs:  # a merge of stores that were written from Python
            self.manifest.runs.append({})
        ends: list[int] = self.manifest.runs[0].setdefault("sorted", [])
        return ends

    def define(self, schema: Schema) -> None:
        super().define((*schema, Field(ROW, "array", np.dtype(np.int64))))

    def mark(self) -> Mark:
        self._before_mark = len(self._held)
        return super().mark()

    def rewind(self, mark: Mark) -> None:
        super().rewind(mark)
        self._run_ends[:] = [end for end in self._run_ends if end <= mark.rows]

    def _put(self, block: Block) -> None:
        rows = count_rows(block)
        self._held.append({**block, ROW: np.arange(self.manifest.rows, self.manifest.rows + rows)})
        self._held_bytes += count_bytes(block) + _SORTING_BYTES_A_ROW * rows
        while self._held_bytes > self._workers.memory_bytes // 4:
            self._write_run()

    def _close(self) -> None:
        while self._held:
            self._write_run()
        super()._close()

    def _write_run(self) -> None:
        """A run never spans the last mark, so that going back to it drops whole runs."""
        size, self._before_mark = self._before_mark or len(self._held), 0
        block = join_blocks(self._held[:size])
        del self._held[:size]
        self._held_bytes = sum(
            count_bytes(each) + _SORTING_BYTES_A_ROW * count_rows(each) for each in self._held
        )
        self._run_ends.append(int(np.asarray(block[ROW])[-1]) + 1)
        for rows in self._workers.in_order(_sorted_slices(block, self._seed)):
            super()._put(rows)


class Interleaver:
    """Reads the scratch store, and writes the shuffled one."""

    def __init__(self, path: str, seed: int, workers: Workers, observer: Observer) -> None:
        self._path = path
        self._seed = seed
        self._workers = workers
        self._observer = observer
        self._scratch = inspect(path, "/", with_ledger=True)
        assert self._scratch.manifest is not None
        self._manifest = self._scratch.manifest
        self._runs = list(pairwise([0, *self._manifest.runs[0].pop("sorted")]))
        self._manifest.runs = [run for run in self._manifest.runs if run]

    def write(self, output: Output, tuning: Tuning, saved: Existing | None) -> StoreWriter:
        segments, total = self._scratch.segments, self._manifest.rows
        assert segments is not None
        writer, low = self._open(output, tuning, saved)
        nbytes = os.path.getsize(self._path)
        width = _HASHES // (1 + (nbytes + _SORTING_BYTES_A_ROW * total) // (self._workers.memory_bytes // 4))
        due = time.monotonic() + checkpoints.INTERVAL_SECONDS
        with open_store(self._path) as store:
            starts = [self._advance(store, start, stop, low, low / _HASHES) for start, stop in self._runs]
            while low < _HASHES:
                low += width
                stops = [
                    self._advance(store, at, stop, low, width / _HASHES)
                    for at, (_, stop) in zip(starts, self._runs, strict=True)
                ]
                reads = [
                    (partial(read_block, store, slice(a, b)), 0)
                    for a, b in zip(starts, stops, strict=True)
                    if a < b
                ]
                starts = stops
                if not reads:
                    continue
                jobs = _sorted_slices(join_blocks(list(self._workers.in_order(reads))), self._seed)
                traced = ((partial(_with_origins, job, segments), size) for job, size in jobs)
                for block, origins in self._workers.in_order(traced):
                    writer.write(block, origins)
                del jobs
                self._observer.progress("shuffling", nbytes * writer.manifest.rows // total, nbytes)
                if time.monotonic() >= due or writer.needs_checkpoint:
                    writer.manifest.cursor = {"hash": low}
                    writer.checkpoint()
                    due = time.monotonic() + checkpoints.INTERVAL_SECONDS
        writer.commit()
        return writer

    def _open(self, output: Output, tuning: Tuning, saved: Existing | None) -> tuple[StoreWriter, int]:
        """The writer, and the least hash that it still lacks."""
        begun = saved.manifest if saved and saved.entries == self._scratch.entries else None
        if begun and begun.cursor and begun.runs == self._manifest.runs:
            return StoreWriter(output, begun, self._workers), begun.cursor["hash"]
        output.start()
        blank = replace(self._manifest, schema=(), rows=0, tuning=tuning, shuffle_seed=self._seed)
        writer = StoreWriter(output, blank, self._workers)
        writer.define(self._manifest.schema[:-1])
        for name, categories in self._scratch.categories.items():
            writer.categories(name).add(categories)
        writer.add_sources(self._scratch.entries)
        writer.add_skipped(self._scratch.skipped)
        return writer, 0

    def _advance(self, store: Store, start: int, stop: int, limit: int, share: float) -> int:
        """The first row of a run, from ``start`` on, whose hash is at least ``limit``."""
        step = int(1.2 * share * (stop - start)) + 64
        while 0 < limit < _HASHES and start < stop:
            numbers: Array = np.asarray(read_block(store, slice(start, min(stop, start + step)), [ROW])[ROW])
            below = int(np.searchsorted(hash_rows(numbers, self._seed), np.uint64(limit)))
            start += below
            if below < len(numbers):
                break
        return stop if limit >= _HASHES else start
