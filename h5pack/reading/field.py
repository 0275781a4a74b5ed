"""One field of a store, as ``store[name]`` gives it."""

from __future__ import annotations

import operator
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from datetime import date, timedelta
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from h5pack.bfloat16 import unmarked
from h5pack.casting import cast
from h5pack.errors import H5packWarning, UsageError, quote, quote_some
from h5pack.reading import display
from h5pack.reading.boxes import read_part, read_shapes
from h5pack.reading.indexing import choose, fetch, whole_number
from h5pack.reading.keys import Classes, Key
from h5pack.reading.padding import read_lengths
from h5pack.reading.scanning import scan_decoded, scan_view
from h5pack.reading.stats import compute_stats
from h5pack.reading.times import as_datetimes, as_durations, compare_values
from h5pack.reading.view import View
from h5pack.schema import Array, DType
from h5pack.units import MIB

_NAMED = ("text", "category")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)")


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[[FieldView, object], Any]:
    return lambda field, other: field._compare(compare, other)


class FieldView:
    """One field of a store, indexed like an array: ``field[rows]`` or ``field[rows, columns]``.

    A part of large rows, such as ``field[3, 10:74, 20:84]``, is read without the rest.

    It compares like an array too: ``field == 1`` is a mask. A category also compares with a name,
    and with a code unless its names are numbers.
    """

    def __init__(self, view: View, name: str) -> None:
        self.name = name
        self._view = view
        self._field = view.fields[name].decoded

    def __len__(self) -> int:
        return self._view.rows

    @property
    def shape(self) -> tuple[int | None, ...]:
        """None stands for each axis on which rows differ."""
        return (self._view.rows, *self._view.frame(self.name), *self._field.row_shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        """``object`` for text."""
        return np.dtype(object) if self._field.kind == "text" else unmarked(self._field.dtype)

    @property
    def columns(self) -> list[str] | None:
        """The names along the last axis, if it has any."""
        return None if self._field.columns is None else list(self._field.columns)

    @property
    def attrs(self) -> dict[str, Any]:
        """What the sources say of the field, such as its ``units`` and the ``dimensions`` of a row."""
        return deepcopy(dict(self._field.attrs))

    @property
    def categories(self) -> list[str] | None:
        """The name of each code, for a category."""
        names = self._view.files.categories.get(self.name)
        return None if names is None else list(names)

    @property
    def mode(self) -> str | None:
        """Of images: ``"L"``, ``"LA"``, ``"RGB"``, ``"RGBA"``, or ``"P"`` for the indices of a palette."""
        return own.mode if (own := self._view.fields[self.name].encoding) else None

    @property
    def rate(self) -> int | None:
        """Of sound: the frames in a second."""
        return own.rate if (own := self._view.fields[self.name].encoding) else None

    @property
    def encoded(self) -> EncodedView:
        """Of images and sound: their files, as bytes."""
        if not self._view.fields[self.name].encoding:
            raise AttributeError(f"{quote(self.name)} is {self._field.describe()}, and not stored as files")
        return EncodedView(self._view, self.name)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            if len(index) > 1:
                return read_part(self._view, self.name, index)
            index = index[0] if index else ...
        return fetch(self._view, self.name, choose(index, self._view.rows))

    def __iter__(self) -> Iterator[Any]:
        for rows in scan_decoded(self._view, MIB, [self.name]):
            yield from self[rows]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a field is on disk, so it cannot become an array without a copy")
        return np.asarray(self[:], dtype)

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __hash__ = object.__hash__
    __array_priority__ = 100  # so that ``array == field`` comes here as well

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """NumPy's functions get the field as an array, but `np.isin` knows the names of a category."""
        if function in (np.shape, np.ndim):
            return getattr(self, function.__name__)
        if function is np.isin:
            parameters = "element", "test_elements", "assume_unique", "invert"
            given = dict(zip(parameters, args, strict=False)) | kwargs
            field, values = given["element"], given["test_elements"]
            if isinstance(field, FieldView):
                return field.isin(values) != given.get("invert", False)
            if self._holds_names(np.asarray(field)):
                return np.isin(field, self._names(), invert=given.get("invert", False))
        return function(*_as_arrays(args), **{name: _as_arrays(each) for name, each in kwargs.items()})

    def isin(self, values: Any) -> Array:
        """A mask of the values that ``==`` would find equal to any of these."""
        if isinstance(values, Iterable) and not isinstance(values, str | np.ndarray | FieldView):
            values = list(values)
        wanted = self._as_stored(values, ordered=False, warn=not isinstance(values, FieldView))
        if self.dtype.kind in "Mm" and np.asarray(wanted).dtype.kind == self.dtype.kind:
            wanted, changed = cast(np.ravel(wanted), self.dtype)
            wanted = wanted if changed is None else wanted[~changed]
        if self.dtype.kind != "O":
            return self._scan(lambda block: np.isin(block, wanted))
        texts = set(np.ravel(wanted).tolist())  # NumPy would compare each text with each
        return self._scan(np.frompyfunc(texts.__contains__, 1, 1))

    def __invert__(self) -> Any:
        return ~self[:]

    def _compare(self, compare: Callable[[Any, Any], Any], other: Any) -> Any:
        """A mask from ``compare(field, other)``. Against one value, the field is read in blocks."""
        is_known = isinstance(other, FieldView | date | timedelta) or np.ndim(other)
        if not is_known and np.asarray(other).dtype == object:
            return NotImplemented
        if isinstance(other, FieldView) and other.categories is not None and self._field.kind not in _NAMED:
            other._holds_names(np.zeros(1))  # which refuses to take ids for codes
            other = other[:]
        ordered = compare not in (operator.eq, operator.ne)
        other = self._as_stored(other, ordered=ordered, warn=not np.ndim(other))
        if np.ndim(other):
            return compare_values(compare, self[:], other)
        return self._scan(lambda block: compare_values(compare, block, other))

    def _scan(self, test: Callable[[Array], Array]) -> Array:
        mask = np.empty([side or 0 for side in self.shape], bool)
        for rows in scan_view(self._view, 8 * MIB, [self.name]):
            mask[rows] = test(self[rows])
        return mask

    def _names(self) -> Array:
        """All values, with names in place of the codes of a category."""
        names = self.categories
        return self[:] if names is None else np.array([*names, ""], object)[self[:]]  # type: ignore[no-any-return]

    def _holds_names(self, given: Array) -> bool:
        """Whether values are a category's names, and not codes. Refuses numbers that could be either."""
        if (names := self.categories) is None:
            return False
        if given.dtype.kind in "OU":
            return True
        if number := next((name for name in names if _NUMBER.fullmatch(name)), None):
            raise UsageError(
                f"the category {quote(self.name)} has names that are numbers, so a number could mean a name "
                f"or a code; give names as text, such as {quote(number)}, or compare the codes in field[:]"
            )
        return False

    def _as_stored(self, other: Any, *, ordered: bool, warn: bool) -> Any:
        """Values to compare with, as this field holds them: names as codes, and dates as datetimes."""
        if self._field.kind == "ragged":
            raise UsageError(f"{quote(self.name)} is ragged, so it cannot be compared; compare its lengths()")
        given = other._names() if isinstance(other, FieldView) else np.asarray(other)
        if not given.size:
            return given.astype(self.dtype)
        if self.dtype.kind == "M":
            return as_datetimes(given)
        if self.dtype.kind == "m" and all(isinstance(each, timedelta) for each in given.flat):
            return as_durations(given)
        if given.dtype.kind == "O" and not all(isinstance(each, str) for each in given.flat):
            given = np.array(given.tolist())  # as pandas holds numbers beside None
        if not self._holds_names(given):
            if (given.dtype.kind in "OU") != (self.dtype.kind == "O"):
                found = quote(given.flat[:1].tolist()[0])
                raise UsageError(f"{quote(self.name)} is {self._field.describe()}, unlike {found}")
            return given if given.ndim else other  # a Python number takes the field's type
        if ordered:
            raise UsageError(f"the names of the category {quote(self.name)} have no order; use == or !=")
        names, wanted = self.categories or [], given.reshape(-1).tolist()
        codes = {name: code for code, name in enumerate(["", *names], -1)}
        if warn and (unknown := [name for name in wanted if name not in codes]):
            message = f"{quote(self.name)} has no name {quote_some(unknown)}, only {quote_some(names)}"
            warnings.warn(message, H5packWarning, stacklevel=4)
        return np.array([codes.get(name, -2) for name in wanted]).reshape(given.shape)

    def lengths(self) -> Array:
        """The length of each row of a ragged field, or its bytes for text. No values are read."""
        return read_lengths(self._view, self.name)

    def shapes(self) -> Array:
        """The shape of each row, as ``(rows, axes)``. No values are read."""
        shapes = read_shapes(self._view, self.name, np.arange(len(self)))
        return shapes.reshape(len(self), *self._view.frame(self.name), shapes.shape[1])

    def stats(self, *, by: Any = None, axis: int | tuple[int, ...] | None = None) -> Any:
        """The count, missing, min, max, mean and std of each column, streamed over the rows of this view.

        ``axis`` names the axes of `shape` to keep, such as that of channels; the others are pooled. With the
        key ``by``, it gives a dict of such `Stats`, with an entry for each value of the key.
        """
        axes = None if axis is None else self._own_axes(axis)
        classes = None if by is None else Classes.of(Key(self._view, by, "by="))
        return compute_stats(self._view, self.name, axes, classes)

    def _own_axes(self, axis: Any) -> tuple[int, ...]:
        """Axes of `shape` as axes of a stored row."""
        own = 0 if self._field.kind == "text" else len(self._field.shape)
        given = [whole_number(each, "axis") for each in (axis if isinstance(axis, tuple) else [axis])]
        axes = [(each if each < 0 else each - self.ndim) + own for each in given]
        if not all(0 <= each < own for each in axes):
            raise UsageError(
                f"axis= names the axes to keep, among the last {own} of {quote(self.name)}, whose shape is "
                f"{self.shape}, not {axis}; axis=() pools all values"
            )
        return tuple(sorted(set(axes)))

    def __repr__(self) -> str:
        return display.field_text(self._view, self.name)

    def _repr_html_(self) -> str | None:
        from h5pack.reading.page.render import notebook_html

        return notebook_html(self._view, [self.name])


class EncodedView:
    """The files of a field of images or sound. One row gives bytes, and several a list of them."""

    def __init__(self, view: View, name: str) -> None:
        self._view = view
        self._name = name

    def __len__(self) -> int:
        return self._view.rows

    def __getitem__(self, index: Any) -> Any:
        choice = choose(index, self._view.rows)
        files = self._view.read(self._name, choice.starts, choice.lengths, choice.stream).tolist()
        shape = choice.shape + self._view.frame(self._name)
        return np.fromiter(map(bytes, files), object, len(files)).reshape(shape).tolist()


def _as_arrays(value: Any) -> Any:
    """An argument of a NumPy function, with arrays in place of fields."""
    if type(value) in (list, tuple):
        return type(value)(map(_as_arrays, value))
    return np.asarray(value) if isinstance(value, FieldView) else value
