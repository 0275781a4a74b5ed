"""The rows of the members of one or more files, end to end, under one schema."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from h5pack.axes import Constant, new_constants
from h5pack.casting import conform, widen
from h5pack.errors import DataError, StoreError, UsageError, quote, quote_some
from h5pack.reading import readers, remote
from h5pack.reading.origins import Origins
from h5pack.reading.readers import Column, Joined, Mapped, Request, Varying, open_dataset, read_all
from h5pack.schema import Array, Coded, Field, Ragged, Text
from h5pack.storage.read.catalog import Member, Stored
from h5pack.storage.read.direct import likeness
from h5pack.storage.read.lazy import lazy
from h5pack.storage.read.memory import Memory
from h5pack.storage.read.planned import reading_ahead
from h5pack.storage.read.remote import open_reader
from h5pack.units import count

# HDF5 does not say how long its own strings and sequences are without reading them.
_GUESSED_ROW_BYTES = 1024


class Files:
    """Types are widened to hold every member's values exactly, and categories are renumbered."""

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
        self._varying: dict[tuple[str, int], Varying] = {}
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
        united = self._filled[0].fields[name].field
        for member in self._filled[1:]:
            own = member.fields[name].field
            try:
                if own != united:
                    if own.kind == united.kind == "text" and own.shape != united.shape:
                        raise DataError(
                            f"field {quote(name)} has rows of {own.shape} here, but {united.shape} before"
                        )
                    united = own if (united.kind, own.kind) == ("category", "text") else widen(united, own)
            except (DataError, TypeError) as error:
                problem = str(error).partition("; ")[0]
                raise StoreError(
                    f"{member.place}: {problem}; choose others with fields=, group= or axis="
                ) from error
        return united

    def _join(self, field: Field) -> Column:
        """One reader for all members whose datasets are alike, so that a batch costs one gather."""
        families: dict[Any, list[int]] = {}
        for number, member in enumerate(self._filled):
            stored = member.fields[field.name]
            info = stored.datasets[0]
            alone = info.placement is None or len(stored.datasets) > 1 or stored.names is not None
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
        member = self._filled[numbers[0]]
        stored, name = member.fields[field.name], field.name
        own, info = stored.field, stored.datasets[0]
        column: Column
        if len(stored.datasets) > 1:
            kind = Text if own.kind == "text" else Ragged
            column = Varying(stored.datasets, name, kind, self.memory, verify=self.verify)
            self._varying[name, numbers[0]] = column
        elif len(numbers) > 1:
            datasets = [self._filled[number].fields[name].datasets[0] for number in numbers]
            column = open_reader(datasets, name, stored.axis, self.memory, verify=self.verify)
        else:
            column = open_dataset(info, name, stored.axis, self.memory, verify=self.verify)

        if stored.decode:  # only the values tell whether they fit the field
            return Mapped(Mapped(column, stored.decode), partial(widen_values, field, member.place))
        if len(stored.datasets) == 1 and own.varies:
            column = Mapped(
                column, readers.to_text if own.kind == "text" else partial(readers.to_ragged, own.dtype)
            )
        elif own.dtype.kind in "Mm" and own.varies:
            column = Mapped(column, partial(_as_times, own))
        elif not own.varies and (own.dtype != info.dtype or info.dtype.metadata):
            column = Mapped(column, partial(readers.to_native, own.dtype))

        if own.has_categories:
            names = self._read_names(stored)
            shared = codes if field.has_categories else {}
            table = np.array([*(shared.setdefault(each, len(shared)) for each in names), -1], np.int64)
            column = Mapped(column, partial(readers.recode, table, member.place, name))
            return column if field.has_categories else Mapped(column, partial(_spell, list(shared)))
        if (own.kind, own.dtype) != (field.kind, field.dtype):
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

    def requests(self, names: Sequence[str], starts: Array, lengths: Array | None) -> list[Request]:
        return [(self.columns[name], starts, lengths) for name in names]

    def values_of(self, name: str) -> Column | None:
        """The values of all rows of a ragged field, end to end, if they are stored just as they are read."""
        pieces = []
        for number, stored in enumerate(self.stored(name) if name in self.schema else ()):
            rows, dtype = self._varying.get((name, number)), self.schema[name].dtype
            if rows is None or stored.field.has_categories or stored.datasets[0].dtype != dtype:
                return None
            pieces.append((rows.values, 0, rows.values.rows))
        return Joined(pieces) if len(pieces) > 1 else pieces[0][0] if pieces else None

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
        first, last = self.bounds.searchsorted([start, stop - 1], side="right").tolist()
        for number, (begin, end) in enumerate(
            pairwise(self.bounds[first - 1 : last + 1].tolist()), first - 1
        ):
            low, high = max(start, begin) - begin, min(stop, end) - begin
            if column := self._varying.get((name, number)):
                total += column.count_values(low, high) * field.item_bytes
            else:
                own = self._filled[number].fields[name]
                total += (high - low) * max(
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


def _as_times(field: Field, values: Ragged) -> Ragged:
    return replace(values, values=values.values.view(field.dtype))


def _spell(names: list[str], codes: Array) -> Text:
    return Text.of(Coded(codes, names).tolist())


def widen_values(field: Field, place: str, values: Any) -> Any:
    if isinstance(values, Text) and field.kind == "ragged":
        values = Ragged(values.values, values.offsets)
    try:
        return conform(values, field, remedy="open it apart from the others, or convert it")
    except DataError as error:
        raise StoreError(f"{place}: field {quote(field.name)}: {error.problem}") from error
