"""The rows of the members of one or more files, end to end, under one schema."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from h5pack.axes import Constant, new_constants
from h5pack.bfloat16 import unmarked
from h5pack.casting import conform, widen
from h5pack.errors import DataError, StoreError, UsageError, quote, quote_some
from h5pack.reading import readers, remote
from h5pack.reading.origins import Origins
from h5pack.reading.readers import (
    Column,
    Dataset,
    Joined,
    Mapped,
    Request,
    Shaped,
    Stacked,
    Varying,
    open_dataset,
    read_all,
)
from h5pack.schema import Array, Coded, Encoded, Field, Media, Ragged, Text
from h5pack.storage.read.boxes import Box
from h5pack.storage.read.catalog import Member, Stored
from h5pack.storage.read.conventions import MatlabArray
from h5pack.storage.read.direct import DirectReader, likeness
from h5pack.storage.read.lazy import lazy
from h5pack.storage.read.memory import Memory
from h5pack.storage.read.planned import reading_ahead
from h5pack.storage.read.runs import cut_at, read_by_piece
from h5pack.units import count

# HDF5 does not say how long its own strings and sequences are without reading them.
_GUESSED_ROW_BYTES = 1024


class Files:
    """The members of open files as one table, with a column for each field.

    A member is a group or dataset that gives rows. Types are widened to hold every member's values exactly,
    and categories are renumbered.
    """

    def __init__(
        self, members: Sequence[Member], names: Sequence[str] | None, *, verify: bool, memory: Memory
    ) -> None:
        self.members = members
        self.is_remote = any(member.file.is_remote for member in members)
        self.verify = verify
        self.memory = memory
        # An empty part of a conversion has no fields.
        self._filled = [member for member in members if not member.manifest or member.manifest.schema]
        self.bounds = np.cumsum([0, *(member.rows for member in self._filled)])
        self.rows = int(self.bounds[-1])
        self.schema = {name: self._unite(name) for name in self._agree(names)}
        if len(self._filled) > 1:
            _agreed = self.constants  # rows on different grids must not be joined
        self.categories: dict[str, tuple[str, ...]] = {}
        #: For each field and member: its reader, before any change of type, and the member's first row there.
        self._readers: dict[tuple[str, int], tuple[Varying | Stacked | Dataset, int]] = {}
        # The smallest fields come first, as they gain the most from being kept decoded.
        by_size = sorted(self.schema.values(), key=lambda each: (each.varies, each.item_bytes))
        self.columns = {each.name: self._join(each) for each in by_size}

    def _agree(self, names: Sequence[str] | None) -> Sequence[str]:
        """The names of the fields, which every member must have."""
        if not self._filled:
            return ()
        if names is None:
            names = list(dict.fromkeys(name for member in self._filled for name in member.fields))
        for member in self._filled:
            if absent := [name for name in names if name not in member.fields]:
                there = member.others or member.fields
                raise StoreError(
                    f"{member.place} has no field {quote_some(absent)}"
                    + (f", only {quote_some(there, 20)}" if there else "")
                    + f"; {self._advise_fields(member, absent[0])}"
                )
        return names

    def _advise_fields(self, member: Member, absent: str) -> str:
        for name, stored in member.fields.items():
            if absent in (stored.field.columns or ()):
                return f"{quote(absent)} is a column of the field {quote(name)}"
        if len(self._filled) == 1:
            return "choose among those with fields= (--fields)"
        return "choose fields that every match has with fields= (--fields), or narrow group= (--group)"

    def _unite(self, name: str) -> Field:
        """The field that holds every member's values of this name."""
        united = self._filled[0].fields[name].field
        for member in self._filled[1:]:
            own = member.fields[name].field
            try:
                if own != united:
                    if own.kind == united.kind == "text" and own.shape != united.shape:
                        raise DataError(
                            f"field {quote(name)} has rows of {own.shape} here, but {united.shape} before"
                        )
                    if member.fields[name].stacked and not united.varies and own.shape != united.shape:
                        united = replace(united, kind="ragged", shape=united.shape[1:])
                    united = own if (united.kind, own.kind) == ("category", "text") else widen(united, own)
            except (DataError, TypeError) as error:
                problem = str(error).partition("; ")[0]
                remedy = "choose others with fields=, group= or axis="
                if not (member.manifest or member.fields[name].stacked) and own.shape != united.shape:
                    remedy += ", or make each group one row with stack=True"
                raise StoreError(f"{member.place}: {problem}; {remedy}") from error
        return united

    def _join(self, field: Field) -> Column:
        """One reader for all members whose datasets are alike, so that a batch costs one gather."""
        families: dict[Any, list[int]] = {}
        for number, member in enumerate(self._filled):
            stored = member.fields[field.name]
            info = stored.datasets[0]
            alone = info.placement is None or len(stored.datasets) > 1 or stored.names is not None
            alone = alone or stored.stacked
            key = (
                number if alone else (stored.field, stored.decode, stored.axis, *likeness(info, stored.axis))
            )
            families.setdefault(key, []).append(number)
        codes: dict[str, int] = {}
        pieces: dict[int, tuple[Column, int, int]] = {}
        for numbers in families.values():
            column, first = self._open(field, numbers, codes), 0
            for number in numbers:
                pieces[number] = column, first, self._filled[number].rows
                first += self._filled[number].rows
        if field.has_categories:
            self.categories[field.name] = tuple(codes)
        return pieces[0][0] if len(families) == 1 else Joined([pieces[number] for number in sorted(pieces)])

    def _open(self, field: Field, numbers: list[int], codes: dict[str, int]) -> Column:
        """The column of these like members, in the type of ``field``. New category names join ``codes``."""
        member = self._filled[numbers[0]]
        stored, name = member.fields[field.name], field.name
        own, info = stored.field, stored.datasets[0]
        reader: Varying | Stacked | Dataset
        if own.varying > 1:
            reader = Shaped(stored.datasets, name, stored.tile, self.memory, verify=self.verify)
        elif len(stored.datasets) > 1:
            kind = Text if own.kind == "text" else Ragged
            reader = Varying(stored.datasets, name, kind, self.memory, verify=self.verify)
        else:
            more = [self._filled[number].fields[name].datasets[0] for number in numbers[1:]]
            dataset = open_dataset(info, name, stored.axis, self.memory, verify=self.verify, more=more)
            reader = Stacked(dataset) if stored.stacked else dataset
        firsts = accumulate((self._filled[number].rows for number in numbers), initial=0)
        self._readers |= {
            (name, number): (reader, first) for number, first in zip(numbers, firsts, strict=False)
        }

        column: Column = reader
        if field.encoding:
            return Mapped(column, partial(_as_media, field.encoding))
        if stored.decode:  # only the values tell whether they fit the field
            return Mapped(Mapped(column, stored.decode), partial(widen_values, field, member.place))
        if len(stored.datasets) == 1 and own.varies:
            column = Mapped(
                column, readers.to_text if own.kind == "text" else partial(readers.to_ragged, own.dtype)
            )
        elif own.varies and (own.dtype.kind in "Mm" or own.bfloat16):
            column = Mapped(column, partial(_rows_to_native, own))
        elif not own.varies and (own.dtype != info.dtype or info.dtype.metadata):
            column = Mapped(column, partial(readers.to_native, own.dtype))

        if own.has_categories:
            names = self._read_names(stored)
            shared = codes if field.has_categories else {}
            table = np.array([*(shared.setdefault(each, len(shared)) for each in names), -1], np.int64)
            column = Mapped(column, partial(readers.recode, table, member.place, name))
            return column if field.has_categories else Mapped(column, partial(_spell, list(shared)))
        if (own.kind, own.dtype, own.varying) != (field.kind, field.dtype, field.varying):
            column = Mapped(column, partial(widen_values, field, member.place))
        return column

    def _read_names(self, stored: Stored) -> list[str]:
        assert stored.names is not None
        names: Text = read_all(
            Varying(stored.names, stored.field.name, Text, Memory(self.memory), verify=self.verify)
        )
        return names.tolist()

    @lazy
    def constants(self) -> dict[str, Constant]:
        """The constants of the members, which must agree."""
        known: dict[str, Constant] = {}
        for member in self._filled:
            try:
                known |= new_constants(known, member.read_constants())
            except DataError as error:
                raise StoreError(
                    f"{member.place}: {error.problem.rpartition('; ')[0]}; open it apart"
                ) from None
        return known

    @lazy
    def origins(self) -> Origins:
        return Origins(self._filled, self.bounds, verify=self.verify)

    def read(self, name: str, starts: Array, lengths: Array | None, stream: bool) -> Any:
        column = self.columns[name]
        if self.is_remote and isinstance(column, Joined) and not reading_ahead():
            _kept = remote.request([(column, starts, lengths)])  # so that its files are fetched side by side
        return column.read(starts, lengths, stream)

    def read_into(self, out: Array, targets: Array, name: str, starts: Array, lengths: Array | None) -> bool:
        column = self.columns[name]
        return isinstance(column, DirectReader) and column.read_into(out, targets, starts, lengths)

    def requests(self, names: Sequence[str], starts: Array, lengths: Array | None) -> list[Request]:
        return [(self.columns[name], starts, lengths) for name in names]

    def values_of(self, name: str) -> Column | None:
        """The values of all rows of a ragged field, end to end, if they are stored just as they are read."""
        pieces = []
        for number, stored in enumerate(self.stored(name) if name in self.schema else ()):
            rows, dtype = self._readers[name, number][0], self.schema[name].dtype
            if type(rows) is not Varying or stored.field.has_categories or stored.datasets[0].dtype != dtype:
                return None
            pieces.append((rows.values, 0, rows.values.rows))
        return Joined(pieces) if len(pieces) > 1 else pieces[0][0] if pieces else None

    def read_shapes(self, name: str, rows: Array) -> Array:
        """The shape of each of these rows of a ragged field."""

        def read(number: int, some: Array, own_rows: Array) -> Array:
            reader, own = self._readers[name, number][0], self._filled[number].fields[name].field
            if isinstance(reader, Varying):
                return reader.read_shapes(own_rows)
            if own.varies:  # HDF5's own sequences
                return np.asarray(self.read(name, rows[some], None, False).sides)
            return np.tile(own.shape, (len(some), 1))

        return read_by_piece(self.bounds, rows, read)

    def read_box(self, name: str, box: Box) -> Array:
        """Boxes of rows, as one array."""
        return read_by_piece(self.bounds, box.rows, partial(self._read_box, name, box))

    def _read_box(self, name: str, box: Box, number: int, some: Array, rows: Array) -> Array:
        member, (reader, first) = self._filled[number], self._readers[name, number]
        stored, box = member.fields[name], Box(rows, box.starts[some], box.sizes)
        own = stored.field
        if (
            own.has_categories
            or (own.varies and len(stored.datasets) == 1)
            or isinstance(stored.decode, MatlabArray)
        ):
            return box.cut_from(self.read(name, rows + self.bounds[number], None, False))
        if isinstance(reader, Varying | Stacked):
            values = reader.read_box(box)
        else:
            values = reader.read_box(box._replace(rows=rows + first), 1)[:, 0]
        values = np.asarray(stored.decode(values)) if stored.decode else readers.to_native(own.dtype, values)
        wanted = replace(Field.of(name, values), dtype=self.schema[name].dtype)
        return np.asarray(widen_values(wanted, member.place, values))

    def stored(self, name: str) -> list[Stored]:
        """A field as each member stores it."""
        return [member.fields[name] for member in self._filled]

    def segments(self, *, at_gaps: bool) -> Array:
        for member in self._filled:
            if member.manifest and member.manifest.shuffle_seed is not None:
                raise UsageError(
                    f"{member.place} was shuffled on disk, so its rows are not in sequence; "
                    "convert it without --shuffle to read windows"
                )
        return self.origins.segments(at_gaps=at_gaps)

    def describe(self) -> str:
        paths = {member.file.path for member in self.members}
        if len(self.members) == 1:
            return self.members[0].place
        if len(paths) == 1:
            return f"{count(len(self.members), 'group')} of {self.members[0].file.path}"
        return f"{self.members[0].file.path} and {count(len(paths) - 1, 'more file')}"

    def count_bytes(self, name: str, start: int, stop: int) -> int:
        """The size in memory of a run of one field's rows."""
        field = self.schema[name]
        if not field.varies or start >= stop:
            return max(stop - start, 0) * field.item_bytes
        total = 8 * (stop - start)
        pieces: Any = cut_at(self.bounds, np.array([start]), np.array([stop - start]))
        for number, low, length in np.transpose(pieces).tolist():
            if isinstance(column := self._readers[name, number][0], Varying):
                total += column.count_values(low, low + length) * field.item_bytes
            else:
                own = self._filled[number].fields[name]
                total += length * max(
                    _GUESSED_ROW_BYTES, own.field.item_bytes, own.datasets[0].dtype.itemsize
                )
        return total

    def row_bytes(self, name: str) -> int:
        """The mean size of one field in a row."""
        field = self.schema[name]
        if not field.varies:
            return field.item_bytes
        return 8 + sum(each.datasets[0].nbytes for each in self.stored(name)) // max(self.rows, 1)

    def chunk_around(self, row: int) -> tuple[int, int]:
        """The rows that share a chunk of the largest field with this one."""
        number = int(self.bounds.searchsorted(row, side="right")) - 1
        member, first = self._filled[number], int(self.bounds[number])
        stored = member.fields[self._largest]
        chunks = stored.datasets[0].chunks
        rows = chunks[stored.axis] if chunks and len(stored.datasets) == 1 else 1
        start = (row - first) // rows * rows
        return first + start, first + min(start + rows, member.rows)

    @lazy
    def _largest(self) -> str:
        return max(self.schema, key=self.row_bytes)

    def close(self) -> None:
        for file in {member.file for member in self.members}:
            file.close()
        self.memory.close()


def _rows_to_native(field: Field, values: Ragged) -> Ragged:
    return replace(values, values=readers.to_native(field.dtype, values.values))


def _as_media(encoding: Encoded, files: Ragged) -> Media:
    return Media(files.values, files.offsets, files.shapes, encoding)


def _spell(names: list[str], codes: Array) -> Text:
    return Text.of(Coded(codes, names).tolist())


def widen_values(field: Field, place: str, values: Any) -> Any:
    """Values from ``place`` in the type of a field that joins several stores."""
    if isinstance(values, Text) and field.kind == "ragged":
        values = Ragged(values.values, values.offsets)
    try:
        return conform(
            values,
            replace(field, dtype=unmarked(field.dtype)),
            remedy="open it apart from the others, or convert it",
        )
    except DataError as error:
        raise StoreError(f"{place}: field {quote(field.name)}: {error.problem}") from error
