"""Mixes: the rows of several views, end to end, whose epochs draw from them in given shares."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from math import isfinite, prod
from numbers import Real
from typing import Any

import numpy as np

from h5pack.casting import widen
from h5pack.errors import DataError, UsageError, describe_difference, quote
from h5pack.reading.boxes import read_boxes, read_shapes
from h5pack.reading.files import Files, widen_values
from h5pack.reading.readers import Joined, Request, read_into, recode
from h5pack.reading.view import MIX_HAS_NO_VIEWS, Read, View
from h5pack.schema import Array, Field, Ragged
from h5pack.storage.read.boxes import Box
from h5pack.storage.read.memory import Memory
from h5pack.storage.read.runs import read_by_piece


class Mix(View):
    """The view that `h5pack.mix` gives. Each part reads its own rows, and `files` describes them all."""

    def __init__(self, parts: Sequence[View], shares: Sequence[float] | None) -> None:
        shares = _check_shares(parts, [part.rows for part in parts] if shares is None else shares)
        flat = [
            (inner, share * own / sum(part.shares or [1]))
            for part, share in zip(parts, shares, strict=True)
            for inner, own in zip(part.parts or [part], part.shares or [1], strict=True)
        ]
        self.parts, self.shares = zip(*flat, strict=True)
        self.fields = _unite_fields(parts)
        self.cut = frozenset.intersection(*(part.cut for part in parts))
        self._bounds = np.cumsum([0, *(part.rows for part in self.parts)])
        self.rows = int(self._bounds[-1])
        every = list(dict.fromkeys(part.files for part in self.parts))
        stored = [name for name, field in self.fields.items() if field.varies or _is_joinable(name, every)]
        members = [member for files in every for member in files.members]
        self.files = Files(members, stored, verify=every[0].verify, memory=Memory(every[0].memory))
        self._first_stored = [sum(each.rows for each in every[: every.index(p.files)]) for p in self.parts]
        self._columns = {
            name: Joined([(_PartColumn(part, field, self.files), 0, part.rows) for part in self.parts])
            for name, field in self.fields.items()
        }

    def frame(self, name: str) -> tuple[int, ...]:
        return self.parts[0].frame(name)

    def resolve(
        self, names: Sequence[str], starts: Array, lengths: Array | None, stream: bool
    ) -> Iterator[Read]:
        yield self, names, starts, lengths, stream

    def read(self, name: str, starts: Array, lengths: Array | None, stream: bool) -> Any:
        values = self._columns[name].read(starts, lengths, stream)
        return values if isinstance(values, Ragged) else values.reshape(-1, *self.fields[name].shape)

    def requests(self, names: Sequence[str], starts: Array, lengths: Array | None) -> list[Request]:
        return [(self._columns[name], starts, lengths) for name in names]

    def read_shapes(self, name: str, rows: Array) -> Array:
        return read_by_piece(self._bounds, rows, lambda n, _, own: read_shapes(self.parts[n], name, own))

    def read_box(self, name: str, box: Box) -> Array:
        def read(number: int, some: Array, own_rows: Array) -> Array:
            part = self.parts[number]
            values = read_boxes(part, name, Box(own_rows, box.starts[some], box.sizes))
            wanted = replace(Field.of(name, values), dtype=self.fields[name].dtype)
            return np.asarray(widen_values(wanted, part.describe(), values))

        return read_by_piece(self._bounds, box.rows, read)

    def stored_rows(self, rows: Array) -> Array:
        def stored(number: int, _: Array, own_rows: Array) -> Array:
            return self.parts[number].stored_rows(own_rows) + self._first_stored[number]

        return read_by_piece(self._bounds, rows, stored) if len(rows) else rows

    def segments(self, *, at_sources: bool = True, at_gaps: bool = True) -> Array:
        raise UsageError(MIX_HAS_NO_VIEWS)

    def describe(self) -> str:
        shares = [share / sum(self.shares) for share in self.shares]
        each = (f"{100 * share:.3g}% {p.describe()}" for p, share in zip(self.parts, shares, strict=True))
        return f"mix of {', '.join(each)}"


class _PartColumn:
    """One field of one part, with the types and codes of the mix. Arrays keep their `View.frame` as axes."""

    def __init__(self, view: View, field: Field, files: Files) -> None:
        self.view = view
        self.rows = view.rows
        self._field = field
        self._convert: Callable[[Any], Any] | None = None
        if names := view.files.categories.get(field.name):
            codes = {name: code for code, name in enumerate(files.categories[field.name])}
            table = np.array([*map(codes.get, names), -1])
            self._convert = partial(recode, table, view.describe(), field.name)
        elif (own := view.fields[field.name]).describe() != field.describe() and not own.has_categories:
            self._convert = partial(widen_values, field, view.describe())

    def read(self, starts: Array, lengths: Array | None, stream: bool) -> Any:
        name = self._field.name
        values = self.view.read(name, starts, lengths, stream)
        values = values if self._convert is None else self._convert(values)
        if isinstance(values, Ragged):
            return values
        return values.reshape(-1, prod(self.view.frame(name)), *self._field.shape)

    def read_into(self, out: Array, targets: Array, starts: Array, lengths: Array | None) -> bool:
        if self._convert:
            return False
        [(reader, _, starts, lengths, _)] = self.view.resolve([self._field.name], starts, lengths, False)
        read_into(reader, out, targets, self._field.name, starts, lengths)
        return True

    def reads(self, starts: Array, lengths: Array | None) -> Iterator[Request]:
        """As `Mapped.reads`."""
        for reader, names, *runs, _ in self.view.resolve([self._field.name], starts, lengths, False):
            yield from reader.requests(names, *runs)  # type: ignore[arg-type]


def _is_joinable(name: str, every: Sequence[Files]) -> bool:
    """Whether all have this field with like rows. Like patches and packed rows can come from unlike rows."""
    try:
        reduce(widen, (files.schema[name] for files in every))
    except (KeyError, DataError):
        return False
    return True


def _check_shares(parts: Sequence[View], given: Any) -> list[float]:
    shares = list(given) if isinstance(given, Sequence | np.ndarray) else []
    if len(shares) != len(parts) or not all(isinstance(each, Real) for each in shares):
        raise UsageError(f"shares= takes one number for each store, {len(parts)} in all, not {given!r}")
    for part, share in zip(parts, shares, strict=True):
        if not part.rows:
            raise UsageError(f"{part.describe()} has no rows to draw; leave it out of the mix")
        if not (share > 0 and isfinite(share)):
            raise UsageError(f"a share must be finite and above 0, not {share}; or leave that store out")
    return list(map(float, shares))


def _unite_fields(parts: Sequence[View]) -> dict[str, Field]:
    """The first part's fields, with types that hold the values of all."""
    first, fields = parts[0], dict(parts[0].fields)
    for number, part in enumerate(parts[1:], 2):
        try:
            if part.fields.keys() != fields.keys():
                missing, extra = (
                    [name for name in one if name not in other]
                    for one, other in ((fields, part.fields), (part.fields, fields))
                )
                raise DataError(f"it {describe_difference(missing, extra)}")
            for name, own in part.fields.items():
                is_named = [name in each.files.categories for each in (first, part)]
                if is_named[0] != is_named[1]:
                    raise DataError(f"field {quote(name)} is a category in only one of them")
                if first.frame(name) != part.frame(name):
                    raise DataError(f"field {quote(name)} has windows of another length")
                fields[name] = widen(fields[name], own)
        except DataError as error:
            raise UsageError(
                f"store {number} of the mix, {part.describe()}, is unlike those before: "
                f"{error.problem.partition('; ')[0]}; open them with fields= that they have alike"
            ) from None
    return fields
