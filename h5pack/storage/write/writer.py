"""Writing a store: blocks of rows, and the records that say where they came from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from h5pack.errors import DataError, StoreError, quote
from h5pack.parallel import Workers
from h5pack.schema import Block, Coded, Schema, Text, count_rows
from h5pack.signals import uninterrupted
from h5pack.storage import format as layout
from h5pack.storage.format import Manifest
from h5pack.storage.ledger import Entry, Segments
from h5pack.storage.write.arrays import ChunkQueue
from h5pack.storage.write.fields import (
    Categories,
    FieldWriter,
    open_record,
    replace_record,
    table_record,
    text_record,
)
from h5pack.storage.write.output import Output
from h5pack.units import MIB

MAX_FIELDS = 10_000


@dataclass(frozen=True)
class Mark:
    """A point that a writer can go back to: the rows so far, and the length of each record."""

    rows: int
    records: dict[str, int]
    skipped_rows: int


class StoreWriter:
    """Adds rows to the store in an `Output`, which is created from ``manifest`` if it is not there.

    A checkpoint closes the store and opens it again, so carrying on, resuming and appending are one path.
    """

    def __init__(self, output: Output, manifest: Manifest, workers: Workers) -> None:
        self.output = output
        self.manifest = manifest
        self._workers = workers
        self._open(None)

    def _open(self, mark: Mark | None) -> None:
        with uninterrupted():
            self._group = self.output.group
            self._queue = ChunkQueue(self._workers, self.output.check)
            self._lengths = mark.records if mark else None
            self._fields: dict[str, FieldWriter] = {}
            self._records: dict[str, FieldWriter] = {}
            self._categories: dict[str, Categories] = {}
            self._next_origin: list[int] | None = None
            stored_rows = self.manifest.rows
            if mark is not None:
                self.manifest = replace(self.manifest, rows=mark.rows, skipped_rows=mark.skipped_rows)
            if not layout.is_store(self._group):
                self._group.attrs[layout.FORMAT_ATTRIBUTE] = layout.FORMAT
            self._open_ledger()
            self._open_fields(stored_rows)

    def _open_ledger(self) -> None:
        origins = table_record(layout.ORIGINS, layout.ORIGIN_COLUMNS)
        segments = table_record(layout.SEGMENTS, layout.SEGMENT_COLUMNS)
        if layout.SEGMENTS in self._group:
            kept = self._group[layout.SEGMENTS][: self._length(layout.SEGMENTS)][-1:]
            if len(kept):
                self._next_origin = Segments(kept).origins(np.array([self.manifest.rows]))[0].tolist()
        for field in (
            text_record(layout.SOURCE_PATHS),
            table_record(layout.SOURCE_FACTS, layout.FACT_COLUMNS),
            text_record(layout.SKIPPED),
            segments if self.manifest.shuffle_seed is None else origins,
        ):
            self._records[field.name] = open_record(self._group, field, self._queue, self._length(field.name))

    def _open_fields(self, stored_rows: int) -> None:
        for field in self.manifest.schema:
            exists = field.name in self._group
            writer = self._fields[field.name] = FieldWriter(self._group, field, self.manifest, self._queue)
            if len(writer) != stored_rows:
                raise StoreError(
                    f"{self.output.path}: field {quote(field.name)} has {len(writer):,} rows, but the store "
                    f"has {stored_rows:,}; another program has changed it"
                )
            if exists:
                writer.reopen(self.manifest.rows)
            if field.kind == "category":
                path = layout.CATEGORIES.format(field.name)
                names = layout.read_text(self._group, path)[: self._length(path)].tolist() if exists else []
                self._records[path] = open_record(self._group, text_record(path), self._queue, len(names))
                self._categories[field.name] = Categories(names, self._records[path].write)

    def _length(self, record: str) -> int | None:
        return None if self._lengths is None else self._lengths.get(record, 0)

    @property
    def sources(self) -> int:
        """How many sources are recorded, which is the number that the next one gets."""
        return len(self._records[layout.SOURCE_FACTS])

    @property
    def needs_checkpoint(self) -> bool:
        """HDF5 reuses space that it has freed, and such writes wait in memory until a checkpoint."""
        return self.output.held_bytes > max(self._workers.memory_bytes // 8, 4 * MIB)

    def define(self, schema: Schema) -> None:
        """Give a new store its fields."""
        if len(schema) > MAX_FIELDS:
            raise DataError(f"{len(schema):,} fields are more than the limit of {MAX_FIELDS:,}; use --drop")
        for field in schema:
            if 0 in field.shape:
                raise DataError(
                    f"field {quote(field.name)} has empty rows, of {field.describe()}; use --drop"
                )
        with uninterrupted():
            self.manifest = self.manifest.with_schema(schema)
            self._open_fields(0)

    def categories(self, name: str) -> Categories:
        return self._categories[name]

    def write(self, block: Block, segments: Segments) -> None:
        """Add rows that already have the schema's types. The writer keeps the arrays."""
        rows = count_rows(block)
        if not rows:
            return
        if self.manifest.shuffle_seed is not None:
            apart = len(segments.table) == rows
            origins = segments.table[:, 1:] if apart else segments.origins(np.arange(rows))
            self._records[layout.ORIGINS].write(origins)
        else:
            first, last = segments.table[0].tolist(), segments.table[-1].tolist()
            table = segments.table[1:] if first[1:] == self._next_origin else segments.table
            if len(table):
                self._records[layout.SEGMENTS].write(Segments(table).shifted(rows=self.manifest.rows).table)
            self._next_origin = [last[1], last[2] + rows - last[0]]
        coded: Block = {
            name: self._categories[name].recode(values) if isinstance(values, Coded) else values
            for name, values in block.items()
        }
        self._put(coded)
        self.manifest.rows += rows

    def _put(self, block: Block) -> None:
        for name, values in block.items():
            self._fields[name].write(values)

    def add_sources(self, entries: Sequence[Entry]) -> None:
        if entries:
            self._records[layout.SOURCE_PATHS].write(Text.of(entry.path for entry in entries))
            self._records[layout.SOURCE_FACTS].write(np.array([entry[1:] for entry in entries], np.int64))

    def add_skipped(self, messages: Sequence[str]) -> None:
        if messages:
            self._records[layout.SKIPPED].write(Text.of(messages))

    def measure(self) -> int:
        """The size of the file, once the slabs that are under way are in it."""
        self._queue.write(drain=True)
        return self.output.size

    def mark(self) -> Mark:
        lengths = {path: len(record) for path, record in self._records.items()}
        return Mark(self.manifest.rows, lengths, self.manifest.skipped_rows)

    def rewind(self, mark: Mark) -> None:
        """Drop everything written since the mark."""
        self._close()
        self._open(mark)

    def checkpoint(self) -> None:
        """Make everything written so far survive a crash."""
        with uninterrupted():
            self._close()
            self.output.checkpoint()
            self._open(None)

    def commit(self) -> None:
        with uninterrupted():
            self.manifest.cursor = None
            self._close()
            self.output.commit()

    def _close(self) -> None:
        with uninterrupted():
            for writer in (*self._fields.values(), *self._records.values()):
                writer.flush()
            self._queue.write(drain=True)
            for writer in self._fields.values():
                writer.record_blanks()
            manifest = np.frombuffer(self.manifest.to_json(), np.uint8)
            replace_record(self._group, layout.MANIFEST, manifest, self._queue)
            self._queue.write(drain=True)
