"""Keys: one value for each row, by which rows are grouped, sorted or weighted."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from h5pack.errors import UsageError, quote, quote_some
from h5pack.reading.indexing import Choice, fetch
from h5pack.reading.named_columns import with_columns
from h5pack.reading.rowmaps import row_numbers, row_slices, row_type
from h5pack.reading.scanning import scan_view
from h5pack.reading.view import View
from h5pack.schema import Array, differs, spans
from h5pack.units import MIB

_BLOCK_BYTES = 2 * MIB


class Key:
    """A field's name, a column's name or an array, given as the argument ``role``. It is read in blocks."""

    def __init__(self, view: View, key: Any, role: str) -> None:
        self.rows = view.rows
        self.label = (
            f"{role}{'' if role.endswith('=') else ' '}{quote(key)}" if isinstance(key, str) else role
        )
        #: The name of each code, if the key is a category.
        self.names: tuple[str, ...] | None = None
        self._view = view
        self._array: Array | None = None
        if isinstance(key, str):
            self._view, self._field = _find(view, key, self.label), key
            self.names = view.files.categories.get(self._field)
        else:
            self._array = np.asarray(key)
            if self._array.shape != (view.rows,):
                found = f"an array of shape {self._array.shape}" if self._array.ndim else repr(key)
                raise UsageError(
                    f"{role} takes the name of a field or column, or one value for each of the "
                    f"{view.rows:,} rows, not {found}"
                )

    @property
    def is_measured(self) -> bool:
        """Whether it holds numbers or times, and not names."""
        if self._array is not None:
            return self._array.dtype.kind in "biufMm"
        return self._view.fields[self._field].kind not in ("text", "category")

    def blocks(self) -> Iterator[tuple[slice, Array]]:
        """Each block of rows, and its values."""
        if self._array is not None:
            yield from ((step, self._array[step]) for step in row_slices(self.rows))
            return
        for rows in scan_view(self._view, _BLOCK_BYTES, [self._field]):
            values = fetch(self._view, self._field, Choice.run(rows.start, rows.stop))
            values = values.reshape(len(values), -1)
            if values.shape[1] > 1 and differs(values, values[:, :1]).any():
                raise UsageError(
                    f"{self.label} changes within a window; name it in last=, or make the windows afterwards"
                )
            yield rows, values[:, 0]

    def sortable(self, *, strict: bool = True) -> Array:
        """Numbers that sort as the values do. Categories sort by name. ``strict`` refuses a missing value."""
        result = np.empty(0)
        for rows, values in self.blocks():
            missing = values == -1 if self.names is not None else _missing(values)
            if strict and missing.any():
                raise UsageError(
                    f"{self.label} is missing in row {rows.start + missing.argmax():,}, which then has no "
                    "place in the order; leave out such rows with select"
                )
            if values.dtype.kind in "biufMm" and self.is_measured:
                if not rows.start:
                    result = np.empty(self.rows, values.dtype)
                result[rows] = values
        if len(result) == self.rows:
            return result
        classes = Classes.of(self)
        places = np.array(classes.values()).argsort().argsort()
        return np.asarray(places.astype(classes.codes.dtype)[classes.codes])


@dataclass(frozen=True, eq=False)
class Classes:
    """The rows of each value of a key. All missing values are one class."""

    #: The distinct values, ascending, and the names that they stand for if they are a category's codes.
    distinct: Array
    names: tuple[str, ...] | None
    #: For each row, a position in ``distinct``.
    codes: Array
    counts: Array

    @classmethod
    def of(cls, key: Key) -> Classes:
        distinct = _distinct(key)
        number = _numbering(distinct, key.rows)
        codes, counts = np.empty(key.rows, row_type(len(distinct))), np.zeros(len(distinct), np.int64)
        for rows, values in key.blocks():
            codes[rows] = found = number(values)
            np.add.at(counts, found, 1)
        return cls(distinct, key.names, codes, counts)

    def values(self) -> list[Any]:
        """The distinct values as a user would write them."""
        if self.names is not None:
            return [self.names[code] if code >= 0 else "" for code in self.distinct.tolist()]
        return list(self.distinct.astype(str) if self.distinct.dtype.kind in "Mm" else self.distinct.tolist())

    def group(self, order: Callable[[Array], Array] | None = None) -> Array:
        """All rows, class after class. Within a class they come as in ``order``, or else as stored."""
        grouped = np.empty(len(self.codes), row_type(len(self.codes)))
        free = np.cumsum(self.counts) - self.counts
        for step in row_slices(len(self.codes)):
            rows = row_numbers(step) if order is None else order(row_numbers(step))
            codes = self.codes.take(rows)
            ascending = _stable_order(codes)
            codes = codes.take(ascending)
            firsts = np.flatnonzero(np.append(True, codes[1:] != codes[:-1]))
            present, sizes = codes[firsts], np.diff(firsts, append=len(rows))
            grouped[spans(free[present], sizes)] = rows.take(ascending)
            free[present] += sizes
        return grouped


def _stable_order(codes: Array) -> Array:
    """``codes.argsort(kind="stable")``, which NumPy does quickly only for types of one or two bytes."""
    if codes.itemsize <= 2:
        return codes.argsort(kind="stable")
    bits = len(codes).bit_length()  # with its place in the low bits, no two codes tie
    return np.sort(codes.astype(np.int64) << bits | np.arange(len(codes))) & (1 << bits) - 1


def _find(view: View, name: str, label: str) -> View:
    """A view that has this field or column as a field, with one value a row."""
    view = with_columns(view, [name])
    if (field := view.fields.get(name)) is None:
        raise UsageError(f"{label} is no field or column; the fields are {quote_some(view.fields, 20)}")
    if field.kind == "ragged" or prod(field.shape) != 1:
        raise UsageError(f"{label} needs one value a row, but {quote(field.name)} is {field.describe()}")
    return view


def _missing(values: Array) -> Array:
    return np.asarray(values == "" if values.dtype.kind in "OU" else values != values)


def _distinct(key: Key) -> Array:
    """The distinct values of a key, ascending."""
    found: list[Array] = []
    for _, values in key.blocks():
        try:
            found.append(_unique(values))
            if sum(map(len, found)) > 2 * len(found[0]):  # so that each value is sorted only a few times
                found = [_unique(np.concatenate(found))]
        except TypeError:
            raise UsageError(f"{key.label} mixes values that have no order, such as text and None") from None
    return _unique(np.concatenate(found)) if found else np.empty(0)


def _unique(values: Array) -> Array:
    if values.dtype.kind == "O":
        values = np.fromiter(set(values.tolist()), object)
    ordered = np.sort(values, kind="stable" if values.itemsize == 1 else None)  # that one is a radix sort
    return np.concatenate([ordered[:1], ordered[1:][differs(ordered[1:], ordered[:-1])]])


def _numbering(distinct: Array, rows: int) -> Callable[[Array], Array]:
    """A function that gives the position of each value in ``distinct``."""
    if distinct.dtype.kind == "O":
        known = {value: code for code, value in enumerate(distinct.tolist())}
        return lambda values: np.fromiter(map(known.__getitem__, values.tolist()), np.int64, len(values))
    if np.can_cast(distinct.dtype, np.int64):
        low, high = int(distinct[0]), int(distinct[-1])
        if high - low <= rows:
            table = np.zeros(high - low + 1, row_type(len(distinct)))
            table[distinct.astype(np.int64) - low] = np.arange(len(distinct))
            return lambda values: table.take(values.astype(np.int64, copy=False) - low)
    return distinct.searchsorted
