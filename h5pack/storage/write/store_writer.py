"""Writing a store: blocks of rows, and the records that say where they came from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from h5pack.axes import Constant
from h5pack.errors import DataError, StoreError, quote
from h5pack.scheduler import Scheduler
from h5pack.schema import Block, Coded, Field, Schema, Text, Values, count_rows
from h5pack.signals import uninterrupted
from h5pack.storage import format as layout
from h5pack.storage.format import Manifest
from h5pack.storage.history import Addition
from h5pack.storage.ledger import UNKNOWN, Entry, Segments
from h5pack.storage.write.arrays import Slabs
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

if TYPE_CHECKING:
    from h5pack.storage.write.originals import Copied

MAX_FIELDS = 10_000

_ENTRIES_PER_WRITE = 4096
_SOURCE_RECORDS = (layout.SOURCE_PATHS, layout.SOURCE_FACTS, layout.SOURCE_STAMPS)


@dataclass(frozen=True)
class Mark:
    """A point that a writer can go back to: the rows so far, and the length of each record."""

    rows: int
    records: dict[str, int]
    skipped_rows: int
    constants: int = 0


class StoreWriter:
    """Adds rows to the store in an `Output`, which is created from ``manifest`` if it is not there.

    A checkpoint closes the store and opens it again, so carrying on, resuming and appending are one path.
    """

    def __init__(self, output: Output, manifest: Manifest, scheduler: Scheduler) -> None:
        self.output = output
        self.manifest = manifest
        self._scheduler = scheduler
        self._growing: str | None = None
        self._open(None)

    def _open(self, mark: Mark | None) -> None:
        with uninterrupted():
            self._group = self.output.group
            self._slabs = Slabs(self.output.file, self._scheduler)
            self._lengths = mark.records if mark else None
            self._fields: dict[str, FieldWriter] = {}
            self._records: dict[str, FieldWriter] = {}
            self._categories: dict[str, Categories] = {}
            self._next_origin: list[int] | None = None
            self._entries: list[Entry] = []
            stored_rows = self.manifest.rows
            if mark is not None:
                self.manifest = replace(self.manifest, rows=mark.rows, skipped_rows=mark.skipped_rows)
                for each in self.manifest.constants[mark.constants :]:
                    del self._group[layout.CONSTANTS.format(each.name)]
                self.manifest.constants = self.manifest.constants[: mark.constants]
            if not layout.is_store(self._group):
                self._group.attrs[layout.FORMAT_ATTRIBUTE] = layout.format_needed(self.manifest.schema)
            self._open_ledger()
            self._open_fields(stored_rows)
            self._open_categories(self.manifest.schema)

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
            Field(layout.SOURCE_STAMPS, "array", np.dtype(np.int64)),
            text_record(layout.SKIPPED),
            segments if self.manifest.shuffle_seed is None else origins,
        ):
            self._records[field.name] = open_record(self._group, field, self._slabs, self._length(field.name))
        stamps = self._records[layout.SOURCE_STAMPS]
        if len(stamps) < self.sources:  # h5pack 1 recorded none
            stamps.write(np.full(self.sources - len(stamps), UNKNOWN))

    def _open_fields(self, stored_rows: int) -> None:
        for field in self.manifest.schema:
            self._open_field(field, stored_rows)

    def _open_field(self, field: Field, stored_rows: int) -> None:
        exists = field.name in self._group
        writer = self._fields[field.name] = FieldWriter(self._group, field, self.manifest, self._slabs)
        if len(writer) != stored_rows and field.name != self._growing:
            raise StoreError(
                f"{self.output.path}: field {quote(field.name)} has {len(writer):,} rows, but the store "
                f"has {stored_rows:,}; another program has changed it"
            )
        if exists:
            writer.reopen(min(len(writer), self.manifest.rows))

    def _open_categories(self, fields: Schema) -> None:
        for field in fields:
            if field.has_categories:
                path = layout.CATEGORIES.format(field.name)
                exists = path in self._group
                names = layout.read_text(self._group, path)[: self._length(path)].tolist() if exists else []
                self._records[path] = open_record(self._group, text_record(path), self._slabs, len(names))
                sharers = [
                    name for name in self.manifest.sharing_codes(field.name) if name in self._categories
                ]
                categories = self._categories[sharers[0]] if sharers else Categories(names)
                self._categories[field.name] = categories
                categories.keep_in(field.name, self._records[path], len(names))

    def _length(self, record: str) -> int | None:
        return None if self._lengths is None else self._lengths.get(record, 0)

    @property
    def sources(self) -> int:
        """How many sources are recorded, which is the number that the next one gets."""
        return len(self._records[layout.SOURCE_FACTS]) + len(self._entries)

    @property
    def needs_checkpoint(self) -> bool:
        """Whether too many writes wait in memory, as they do when HDF5 reuses space that it has freed."""
        return self.output.file.held_bytes > max(self._scheduler.memory_bytes // 8, 4 * MIB)

    def define(self, schema: Schema) -> None:
        """Give a new store its fields."""
        check_fields(schema)
        with uninterrupted():
            self._slabs.finish()
            self.manifest = self.manifest.with_schema(schema)
            self._open_fields(0)
            self._open_categories(schema)

    def add_field(self, field: Field, addition: Addition) -> None:
        """Begin a field for the rows that the store has. `write_field` must then give it a value for each.

        A field that it replaces is deleted last. Writes into that field's space would all wait in memory.
        Beginning the same field again, as with a wider type, drops the values that it was given.
        """
        check_fields((field,))
        manifest, name = self.manifest, field.name
        if name not in self._fields and len(self._fields) >= MAX_FIELDS:
            raise DataError(f"a store has at most {MAX_FIELDS:,} fields; put {quote(name)} in another")
        with uninterrupted():
            if self._growing is not None:
                self._fields[self._growing].flush()
            self._slabs.finish()
            if name in self._fields:
                self._set_aside(manifest.field(name))
                manifest.schema = tuple(field if each.name == name else each for each in manifest.schema)
            else:
                manifest.schema += (field,)
            manifest.plan_field(field)
            manifest.added[name] = addition
            self._growing = name
            self._open_field(field, 0)
            self._open_categories((field,))

    def vary(self, field: Field) -> None:
        """Write a ragged field again, now that more of its axes vary."""
        with uninterrupted():
            manifest, old = self.manifest, self._fields[field.name]
            old.flush()
            self._slabs.finish()
            self._set_aside(manifest.field(field.name))
            manifest.schema = tuple(field if each.name == field.name else each for each in manifest.schema)
            manifest.plan_field(field)
            new = self._fields[field.name] = FieldWriter(self._group, field, manifest, self._slabs)
        for rows in old.read_back():
            with uninterrupted():
                new.write(rows.varying_on(field.varying))
                self._slabs.finish()
        del self._group[layout.REPLACED]

    def _set_aside(self, field: Field) -> None:
        if field.name in self._categories:
            self._categories.pop(field.name).forget(field.name)
        for path in layout.paths_of(field.name):
            self._records.pop(path, None)
            if path in self._group and field.name == self._growing:
                del self._group[path]
            elif path in self._group:
                self._group.move(path, f"{layout.REPLACED}/{path}")
        for path, *_ in layout.datasets_of(field):
            del self.manifest.chunks[path]
        self.manifest.tiles.pop(field.name, None)

    def write_field(self, name: str, values: Values) -> None:
        """Add values to the field that `add_field` began."""
        with uninterrupted():
            self._fields[name].write(self._recode({name: values})[name])

    def _recode(self, block: Block) -> Block:
        """The block with the store's codes in place of each category's own."""
        together: dict[Categories, dict[str, Coded]] = {}
        for name, values in block.items():
            if isinstance(values, Coded):
                together.setdefault(self._categories[name], {})[name] = values
        return block | {
            name: codes for each, own in together.items() for name, codes in each.recode(own).items()
        }

    def categories(self, name: str) -> Categories:
        return self._categories[name]

    def write(self, block: Block, segments: Segments, copied: Mapping[str, Copied] | None = None) -> None:
        """Add rows that already have the schema's types. The writer keeps the arrays."""
        rows = count_rows(block)
        if not rows:
            return
        if self.manifest.shuffle_seed is not None:
            apart = len(segments.table) == rows
            origins = segments.table[:, 1:] if apart else segments.origins(np.arange(rows))
            self._records[layout.ORIGINS].write(origins)
        else:
            last, table = segments.table[-1].tolist(), segments.lines_after(self._next_origin)
            if len(table):
                self._records[layout.SEGMENTS].write(Segments(table).shifted(rows=self.manifest.rows).table)
            self._next_origin = [last[1], last[2] + rows - last[0]]
        self._put(self._recode(block), copied or {})
        self.manifest.rows += rows

    def _put(self, block: Block, copied: Mapping[str, Copied]) -> None:
        for name, values in block.items():
            self._fields[name].write(values, copied.get(name))

    def add_constants(self, constants: Mapping[str, Constant]) -> None:
        """Store those of the constants that the store does not have yet."""
        known = {each.name for each in self.manifest.constants}
        for name, constant in constants.items():
            if name in known:
                continue
            whole = constant.values
            values = Text.of(whole.flat) if whole.dtype.hasobject else np.ascontiguousarray(whole)
            field = constant.describe(name)
            record = layout.constant_record(field)
            self._group.pop(record.name, None)  # an append by h5pack 1 keeps it, but not its manifest entry
            writer = open_record(self._group, record, self._slabs)
            writer.write(values)
            writer.flush()
            self.manifest.constants += (field,)

    def add_sources(self, entries: Sequence[Entry]) -> None:
        self._entries += entries
        if len(self._entries) >= _ENTRIES_PER_WRITE:
            self._write_entries()

    def _write_entries(self) -> None:
        if self._entries:
            paths, *facts, stamps = zip(*self._entries, strict=True)
            self._records[layout.SOURCE_PATHS].write(Text.of(paths))
            self._records[layout.SOURCE_FACTS].write(np.array(facts, np.int64).T)
            self._records[layout.SOURCE_STAMPS].write(np.array(stamps, np.int64))
            self._entries = []

    def replace_sources(self, entries: Sequence[Entry]) -> None:
        """Record the store's sources anew, as they have been moved or touched."""
        for path in _SOURCE_RECORDS:
            self._records[path].flush()
            self._slabs.finish()
            self._records[path].reopen(0)
        self._entries = list(entries)

    def add_attributes(self, attributes: Mapping[str, Mapping[str, Any]]) -> None:
        """Give fields and their datasets, by path, those of these attributes that they lack."""
        for path, given in attributes.items():
            if path in self._group:
                own = self._group[path].attrs
                own.update({name: value for name, value in given.items() if name not in own})

    def add_skipped(self, messages: Sequence[str]) -> None:
        if messages:
            self._records[layout.SKIPPED].write(Text.of(messages))

    def measure(self) -> int:
        """The size of the file, once the slabs that are under way are in it."""
        self._slabs.finish()
        return self.output.size

    def mark(self) -> Mark:
        """Where the writer stands now."""
        lengths = {path: len(record) for path, record in self._records.items()}
        lengths |= dict.fromkeys(_SOURCE_RECORDS, self.sources)
        return Mark(self.manifest.rows, lengths, self.manifest.skipped_rows, len(self.manifest.constants))

    def rewind(self, mark: Mark) -> None:
        """Drop everything written since the mark."""
        with uninterrupted():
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
            if self._growing is not None:
                self.manifest.cache = self.manifest.with_schema(self.manifest.schema).cache
            self._close()
            if layout.REPLACED in self._group:
                del self._group[layout.REPLACED]
            self.output.commit()

    def _close(self) -> None:
        with uninterrupted():
            self._write_entries()
            for writer in (*self._fields.values(), *self._records.values()):
                writer.flush()
            self._slabs.finish()
            for writer in self._fields.values():
                writer.write_records()
            needed = layout.format_needed(self.manifest.schema)
            if self._group.attrs[layout.FORMAT_ATTRIBUTE] != needed:
                self._group.attrs.modify(layout.FORMAT_ATTRIBUTE, needed)
            manifest = np.frombuffer(self.manifest.to_json(), np.uint8)
            replace_record(self._group, layout.MANIFEST, manifest, self._slabs)
            self._slabs.finish()


def check_fields(schema: Schema) -> None:
    """Refuse fields that no store can hold."""
    if len(schema) > MAX_FIELDS:
        raise DataError(f"{len(schema):,} fields are more than the limit of {MAX_FIELDS:,}; use --drop")
    for field in schema:
        if 0 in field.shape:
            raise DataError(f"field {quote(field.name)} has empty rows, of {field.describe()}; use --drop")
