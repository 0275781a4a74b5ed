"""Checking a store as it lies in the file: its structure, every chunk, and what its records say."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import prod

import h5py
import numpy as np

from h5pack.bfloat16 import type_name
from h5pack.files.names import batched
from h5pack.scheduler import Scheduler
from h5pack.schema import Array, Field
from h5pack.storage import format as layout
from h5pack.storage.codecs import FLETCHER32
from h5pack.storage.read.decoding import ChunkError, can_decode, check, decoded
from h5pack.storage.read.handle import OpenFile
from h5pack.storage.read.survey import HDF5_ERRORS, Dataset, remote_reader
from h5pack.storage.write.fields import table_record, text_record
from h5pack.units import MIB

_JOB_BYTES = 4 * MIB
_SLAB_ROWS = 1 << 19
# The chunks of a remote store are asked for this many jobs at a time.
_FETCHED_JOBS = 8

Position = tuple[int, ...]
# Counts of chunks and of bytes, and each problem with the rows that it spoils.
_Checked = tuple[int, int, list[tuple[str, int, int]]]


@dataclass
class Fault:
    """What is wrong with a field or record, and in which runs of rows. With no runs, it is all of it."""

    field: str
    problem: str
    rows: list[tuple[int, int]]


class Audit:
    """The check of one store. `run` gives its faults, and counts the chunks and stored bytes checked."""

    def __init__(
        self, file: OpenFile, group: h5py.Group, manifest: layout.Manifest, scheduler: Scheduler
    ) -> None:
        self._file = file
        self._group = group
        self._manifest = manifest
        self._scheduler = scheduler
        self._faults: dict[tuple[str, str], Fault] = {}
        self._advance: Callable[[int], object] = int
        self.chunks = self.nbytes = 0

    def run(self, advance: Callable[[int], object]) -> list[Fault]:
        """``advance`` is told the stored bytes of each piece that has been checked."""
        self._advance = advance
        manifest = self._manifest
        self._check(Field(layout.MANIFEST, "array", np.dtype(np.uint8)))
        self._check(text_record(layout.SKIPPED))
        sources = self._check(text_record(layout.SOURCE_PATHS))
        self._check(table_record(layout.SOURCE_FACTS, layout.FACT_COLUMNS), sources)
        if manifest.shuffle_seed is None:
            origins = table_record(layout.SEGMENTS, layout.SEGMENT_COLUMNS)
            if self._check(origins) is not None:
                self._check_segments(sources)
        elif self._check(table_record(layout.ORIGINS, layout.ORIGIN_COLUMNS), manifest.rows) and sources:
            for rows in self._find(layout.ORIGINS, lambda origins: _outside(origins[:, 0], 0, sources)):
                self._report(layout.ORIGINS, "unknown sources", *rows)
        for each in manifest.constants:
            self._check(layout.constant_record(each))
        for each in manifest.schema:
            whole = self._check(each, manifest.rows) is not None
            if each.has_categories:
                names = self._check(text_record(layout.CATEGORIES.format(each.name)))
                if whole and names is not None:
                    self._check_codes(each, names)
        return list(self._faults.values())

    def _report(self, name: str, problem: str, start: int | None = None, stop: int = 0) -> None:
        runs = self._faults.setdefault((name, problem), Fault(name, problem, [])).rows
        if start is not None:
            if runs and runs[-1][0] <= start <= runs[-1][1]:
                start, stop = runs[-1][0], max(stop, runs.pop()[1])
            runs.append((start, stop))

    def _check(self, each: Field, rows: int | None = None) -> int | None:
        """Check a field or record. If nothing is wrong with it, the number of its rows."""
        faults = len(self._faults)
        try:
            found = self._check_structure(each, rows)
            if found is not None:
                self._check_contents(each, found)
        except HDF5_ERRORS as error:
            self._report(each.name, f"cannot be read ({error})")
            return None
        return found if len(self._faults) == faults else None

    def _check_structure(self, each: Field, rows: int | None) -> int | None:
        for path, dtype, shape, _ in layout.datasets_of(each):
            dataset = self._group[path] if path in self._group else None  # noqa: SIM401  (get hides damage)
            if not isinstance(dataset, h5py.Dataset) or not dataset.shape:
                self._report(each.name, f"the dataset {path} is missing")
                return None
            held, wanted = type_name(layout.dtype_in_file(dataset)), type_name(dtype)
            if (held, dataset.shape[1:]) != (wanted, shape):
                self._report(each.name, f"holds {held} {dataset.shape[1:]}, not {wanted} {shape}")
                return None
            list(dataset.attrs.values())
        found = len(self._group[f"{each.name}/offsets" if each.varies else path]) - each.varies
        if each.shape_axes and len(self._group[path]) != found:
            self._report(each.name, f"has {len(self._group[path]):,} shapes for {found:,} rows")
            return None
        if found < 0 or (rows is not None and found != rows):
            self._report(each.name, f"has {found:,} rows" + ("" if rows is None else f", not {rows:,}"))
            return None
        return found

    def _check_contents(self, each: Field, rows: int) -> None:
        if not each.varies:
            for problem, start, stop in self._bad_chunks(each.name):
                self._report(each.name, problem, start, stop)
            return
        offsets, values = (f"{each.name}/{name}" for name in ("offsets", "values"))
        faults = len(self._faults)
        for problem, start, stop in self._bad_chunks(offsets):
            self._report(each.name, problem, max(0, start - 1), min(stop, rows))
        if len(self._faults) == faults:
            self._check_offsets(each.name)
        located = len(self._faults) == faults
        for problem, start, stop in self._bad_chunks(f"{each.name}/shapes") if each.shape_axes else ():
            self._report(each.name, problem, start, stop)
        if each.varying > 1 and len(self._faults) == faults:
            for wrong in self._find(offsets, _shapes_differ, f"{each.name}/shapes", overlap=1):
                self._report(each.name, "shapes that do not fit their values", *wrong)
        for problem, start, stop in self._bad_chunks(values):
            if located:
                self._report(each.name, problem, *self._rows_holding(each.name, start, stop))
            else:
                self._report(each.name, f"{problem} (in rows that cannot be told)")

    def _rows_holding(self, name: str, start: int, stop: int) -> tuple[int, int]:
        """The run of a ragged field's rows that holds this run of its values."""
        offsets = self._group[f"{name}/offsets"]
        return bisect_left(offsets, start + 1) - 1, bisect_left(offsets, stop)

    def _check_offsets(self, name: str) -> None:
        offsets, values = self._group[f"{name}/offsets"], len(self._group[f"{name}/values"])
        if (offsets[0], offsets[-1]) != (0, values):
            self._report(name, f"its offsets do not span its {values:,} values")
        for rows in self._find(f"{name}/offsets", lambda some: np.diff(some) < 0, overlap=1):
            self._report(name, "offsets out of order", *rows)

    def _check_codes(self, each: Field, names: int) -> None:
        path = f"{each.name}/values" if each.varies else each.name
        for run in self._find(path, partial(_outside, low=-1, high=names)):
            rows = self._rows_holding(each.name, *run) if each.varies else run
            self._report(each.name, "codes without a name", *rows)

    def _check_segments(self, sources: int | None) -> None:
        first, source, _ = self._group[layout.SEGMENTS][:].T
        edges = np.append(first, self._manifest.rows)
        if edges[0] != 0 or (np.diff(edges) <= 0).any():
            self._report(layout.SEGMENTS, "the segments do not cover the rows")
        if sources is not None and _outside(source, 0, sources).any():
            self._report(layout.SEGMENTS, "unknown sources")

    def _find(
        self, path: str, is_bad: Callable[..., Array], *others: str, overlap: int = 0
    ) -> Iterator[tuple[int, int]]:
        """The runs of a dataset's rows that ``is_bad`` marks, given a slab of it and of each of ``others``.

        A slab of the first dataset also has ``overlap`` rows of the next, as offsets need.
        """
        for start in range(0, len(self._group[path]) - overlap, _SLAB_ROWS):
            stop = start + _SLAB_ROWS
            slabs = [self._read(self._group[other], start, stop) for other in others]
            marked = is_bad(self._read(self._group[path], start, stop + overlap), *slabs)
            edges = start + np.flatnonzero(np.diff(marked, prepend=False, append=False))
            yield from map(tuple, edges.reshape(-1, 2).tolist())

    def _read(self, dataset: h5py.Dataset, start: int, stop: int) -> Array:
        reader = remote_reader(self._file, dataset)
        _kept = reader and reader.request_run(start, stop)
        return np.asarray(dataset[start:stop])

    def _bad_chunks(self, path: str) -> Iterator[tuple[str, int, int]]:
        """Each problem, with the stretch of the dataset's first axis that it spoils."""
        record = layout.BLANK_CHUNKS.format(path)
        blanks: set[Position] | None = set()
        if record in self._group:
            shape = (self._group[path].ndim,)
            whole = self._check(Field(record, "array", np.dtype(np.int64), shape)) is not None
            blanks = set(layout.read_blank_chunks(self._group, path)) if whole else None
        checker = _ChunkChecker(self._group[path], blanks, self._manifest.chunks.get(path))
        reader = remote_reader(self._file, self._group[path])

        def jobs() -> Iterator[tuple[Callable[[], _Checked], int]]:
            for batches in batched(checker.batches(), _FETCHED_JOBS):
                fetched = reader and reader.request_run(batches[0][0][0], batches[-1][-1][0] + 1)
                yield from ((partial(checker.check, batch, fetched), _JOB_BYTES) for batch in batches)

        for chunks, nbytes, problems in self._scheduler.in_order(jobs()):
            self.chunks += chunks
            self.nbytes += nbytes
            self._advance(nbytes)
            yield from problems


class _ChunkChecker:
    """Finds chunks by HDF5's own look-up, so that a damaged index shows as it would in plain h5py.

    ``blanks`` are the chunks that were written as zeros, or None if that is not known.
    """

    def __init__(
        self, dataset: h5py.Dataset, blanks: set[Position] | None, written: list[int] | None
    ) -> None:
        self._dataset = dataset
        self._about = about = Dataset.of("", dataset)
        if missing := [each.name for each in about.filters if not each.available]:
            raise OSError(f"no plugin has the filter {missing[0]}")
        row_bytes = about.dtype.itemsize * prod(about.shape[1:])
        self._sides = about.chunks or (max(1, MIB // row_bytes), *about.shape[1:])
        self._numbers = tuple(each.number for each in about.filters)
        self._blanks = blanks if written is None or tuple(written) == about.chunks else None

    def batches(self) -> Iterator[list[Position]]:
        length, *rest = (range(0, n, side) for n, side in zip(self._about.shape, self._sides, strict=True))
        positions = ((row, *corner) for row in length for corner in product(*rest))
        return batched(positions, max(1, _JOB_BYTES // (prod(self._sides) * self._about.dtype.itemsize)))

    def check(self, positions: list[Position], fetched: object) -> _Checked:
        """``fetched`` keeps the bytes of remote chunks in memory until they have been checked."""
        nbytes, problems = 0, []
        for position in positions:
            problem: str | None = "missing chunks"
            with suppress(*HDF5_ERRORS, ChunkError, MemoryError):
                mask, data = self._read(position)
                nbytes += len(data)
                problem = "damaged chunks"
                problem = self._judge(position, mask, data)
            if problem:
                problems.append(
                    (problem, position[0], min(position[0] + self._sides[0], self._about.shape[0]))
                )
        return len(positions), nbytes, problems

    def _read(self, position: Position) -> tuple[int, bytes]:
        return self._dataset.id.read_direct_chunk(position) if self._about.chunks else (0, b"")

    def _judge(self, position: Position, mask: int, data: bytes) -> str | None:
        """What is wrong with a chunk, if anything. Damage may also raise `ChunkError`, or h5py's errors."""
        checksummed = self._numbers[-1:] == (FLETCHER32,)
        if checksummed:
            checksum = check(memoryview(data))
            # Only zeros have the checksum 0, and no compressor writes those.
            plain = len(self._numbers) == 1
            if not checksum and not (plain and (self._blanks is None or position in self._blanks)):
                return "zeroed chunks"
        if not mask and self._about.chunks and can_decode(self._numbers):
            if not checksummed:
                decoded(memoryview(data), self._numbers, self._about.dtype.itemsize, self._about.chunk_bytes)
        else:  # h5pack does not write such chunks, so HDF5 must be able to read it
            box = tuple(slice(at, at + side) for at, side in zip(position, self._sides, strict=True))
            self._dataset[box]
        return None


def _shapes_differ(offsets: Array, shapes: Array) -> Array:
    return np.asarray(shapes.prod(axis=1) != np.diff(offsets))


def _outside(values: Array, low: int, high: int) -> Array:
    return np.asarray((values < low) | (values >= high))
