"""One field of a store, as ``store[name]`` gives it."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Iterator
from datetime import date
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from h5pack.errors import H5packWarning, UsageError, quote, quote_some
from h5pack.reading import display
from h5pack.reading.indexing import choose, fetch
from h5pack.reading.padding import read_lengths
from h5pack.reading.scanning import scan_view
from h5pack.reading.stats import Stats, compute_stats
from h5pack.reading.view import View
from h5pack.schema import Array, DType
from h5pack.units import MIB

_NAMED = ("text", "category")


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[[FieldView, object], Any]:
    return lambda field, other: field._compare(compare, other)


class FieldView:
    """One field of a store, indexed like an array: ``field[rows]`` or ``field[rows, columns]``.

    It compares like an array too: ``field == 1`` is a mask. A category also compares with a name.
    """

    def __init__(self, view: View, name: str) -> None:
        self.name = name
        self._view = view
        self._field = view.fields[name]

    def __len__(self) -> int:
        return self._view.rows

    @property
    def shape(self) -> tuple[int | None, ...]:
        """None stands for the length of ragged rows."""
        field = self._field
        own = () if field.kind == "text" else (None, *field.shape) if field.varies else field.shape
        return (self._view.rows, *self._view.frame(self.name), *own)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        """``object`` for text."""
        return np.dtype(object) if self._field.kind == "text" else self._field.dtype

    @property
    def columns(self) -> list[str] | None:
        """The names along the last axis, if it has any."""
        return None if self._field.columns is None else list(self._field.columns)

    @property
    def categories(self) -> list[str] | None:
        """The name of each code, for a category."""
        names = self._view.files.categories.get(self.name)
        return None if names is None else list(names)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            return self._get_part(index)
        return fetch(self._view, self.name, choose(index, self._view.rows))

    def _get_part(self, index: tuple[Any, ...]) -> Any:
        """Read whole rows, and leave the other axes to NumPy."""
        if len(index) <= 1:
            return self[index[0] if index else ...]
        if self._field.kind == "ragged":
            raise IndexError("ragged rows are chosen by one index; index each of them afterwards")
        first = index[0]
        if first is Ellipsis or first is None:
            return self[:][index]
        if isinstance(first, slice):
            return self[first][(slice(None), *index[1:])]
        choice = choose(first, self._view.rows)
        rows = self[choice.starts]
        return rows[(np.arange(len(rows)).reshape(choice.shape)[()], *index[1:])]

    def __iter__(self) -> Iterator[Any]:
        for rows in scan_view(self._view, MIB, [self.name]):
            yield from self[rows]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a field is on disk, so it cannot become an array without a copy")
        return np.asarray(self[:], dtype)

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __hash__ = object.__hash__

    def __invert__(self) -> Any:
        return ~self[:]

    def _compare(self, compare: Callable[[Any, Any], Any], other: Any) -> Any:
        """A mask from ``compare(field, other)``. Against one value, the field is read in blocks."""
        given = np.asarray(np.datetime64(other) if isinstance(other, date) else other)
        if given.dtype.kind == "O" and not given.ndim:
            return NotImplemented
        if self._field.kind == "ragged":
            raise UsageError(f"{quote(self.name)} is ragged, so it cannot be compared; compare its lengths()")
        if isinstance(other, FieldView) and other.categories is not None and self._field.kind in _NAMED:
            given = np.array([*other.categories, ""], object)[given]  # codes differ from field to field
        if (given.dtype.kind in "OU") != (self.dtype.kind == "O") or isinstance(other, date):
            other = self._as_stored(given, ordered=compare not in (operator.eq, operator.ne))
        elif given.ndim:
            other = given
        if given.ndim:
            return compare(self[:], other)
        mask = np.empty([side or 0 for side in self.shape], bool)
        for rows in scan_view(self._view, 8 * MIB, [self.name]):
            mask[rows] = compare(self[rows], other)
        return mask

    def _as_stored(self, given: Array, *, ordered: bool) -> Array:
        """Names as the codes of a category, or dates as datetimes."""
        if self.dtype.kind == "M":
            try:
                return given.astype(np.datetime64)
            except ValueError:
                raise UsageError(f"{quote(given.tolist())} is not a date such as '2024-06-01'") from None
        names = self.categories
        if names is None or given.dtype.kind not in "OU":
            raise UsageError(
                f"{quote(self.name)} is {self._field.describe()}, unlike {quote(given.tolist())}"
            )
        if ordered:
            raise UsageError(f"the names of the category {quote(self.name)} have no order; use == or !=")
        codes = {name: code for code, name in enumerate(["", *names], -1)}
        if not given.ndim and given.item() not in codes:
            message = f"{quote(self.name)} has no name {quote(given.item())}, only {quote_some(names)}"
            warnings.warn(message, H5packWarning, stacklevel=4)
        return np.array([codes.get(name, -2) for name in given.reshape(-1).tolist()]).reshape(given.shape)

    def lengths(self) -> Array:
        """The length of each row of a ragged field, or its bytes for text. No values are read."""
        return read_lengths(self._view, self.name)

    def stats(self) -> Stats:
        """The count, missing, min, max, mean and std of each column, streamed over the rows of this view."""
        return compute_stats(self._view, self.name)

    def __repr__(self) -> str:
        return display.field_text(self._view, self.name)

    def _repr_html_(self) -> str:
        return display.as_html(self._view, [self.name])
