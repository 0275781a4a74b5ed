"""NumPy's ways of choosing rows, and the arrays that callers get back."""

from __future__ import annotations

import operator
from collections.abc import Collection, Container, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from h5pack.errors import UsageError, quote, quote_some
from h5pack.reading import remote
from h5pack.reading.media import decode_rows
from h5pack.reading.rowmaps import rows_of
from h5pack.reading.view import View
from h5pack.schema import Array, Media, Ragged, Text

if TYPE_CHECKING:
    from h5pack.files.remote.ranges import Lane


class Choice(NamedTuple):
    """Runs of rows, or single rows if ``lengths`` is None, and the shape that the index gives them."""

    starts: Array
    lengths: Array | None
    shape: tuple[int, ...]
    stream: bool = False

    @classmethod
    def run(cls, start: int, stop: int) -> Choice:
        if stop <= start:
            return cls(np.empty(0, np.int64), None, (0,))
        return cls(np.array([start]), np.array([stop - start]), (stop - start,), True)

    @property
    def rows(self) -> Array:
        return rows_of(self.starts, self.lengths)


def choose(index: Any, rows: int) -> Choice:
    """The rows that ``array[index]`` would give, or NumPy's `IndexError`."""
    if type(index) is np.ndarray and index.dtype == np.int64 and index.ndim == 1 and _all_below(index, rows):
        return Choice(index, None, index.shape)
    if index is Ellipsis:
        index = slice(None)
    if isinstance(index, slice):
        start, stop, step = index.indices(rows)
        if step == 1:
            return Choice.run(start, stop)
        index = np.arange(start, stop, step)
    if isinstance(index, int) and not -rows <= index < rows:
        raise IndexError(f"row {index} is out of range for {rows:,} rows")
    array = np.asarray(index)
    kind = array.dtype.kind
    if kind == "b" and array.ndim:
        if array.shape != (rows,):
            raise IndexError(
                f"a mask needs one value for each of the {rows:,} rows, not the shape {array.shape}"
            )
        array = np.flatnonzero(array)
    elif isinstance(index, tuple):
        raise IndexError(
            "rows are chosen by one index; give several as a list, and columns as store[field][rows, columns]"
        )
    elif kind not in "iu" and (array.size or isinstance(index, np.ndarray)):
        raise IndexError(f"rows are chosen by integers, a slice or a mask, not by {array.dtype}")
    flat = array.astype(np.int64, copy=False).reshape(-1)
    if not _all_below(flat, rows):
        for extreme in (int(array.min()), int(array.max())):
            if not -rows <= extreme < rows:
                raise IndexError(f"row {extreme} is out of range for {rows:,} rows")
        flat = np.where(flat < 0, flat + rows, flat)
    return Choice(flat, None, array.shape)


def _all_below(index: Array, rows: int) -> bool:
    """Whether all are in ``range(rows)``. As unsigned, negative rows are huge, so one pass does it."""
    unsigned = index.view(np.uint64)
    return not len(index) or bool(unsigned.item(unsigned.argmax()) < rows)


def fetch(view: View, name: str, choice: Choice) -> Any:
    """The chosen rows of one field, as callers see them."""
    values = view.read(name, choice.starts, choice.lengths, choice.stream)
    return to_public(values, choice.shape + view.frame(name))


def to_public(values: Array | Ragged, shape: tuple[int, ...]) -> Any:
    """Values as callers see them: numbers as an array, text as an array of str, ragged rows as a list."""
    if isinstance(values, Ragged):
        rows = decode_rows(values) if isinstance(values, Media) else values.tolist()
        items = np.fromiter(rows, object, len(values)).reshape(shape)
        return items[()] if isinstance(values, Text) else items.tolist()
    return values if shape == values.shape[:1] else values.reshape(shape + values.shape[1:])[()]


def fetch_all(view: View, choice: Choice) -> dict[str, Any]:
    """`fetch` of every field."""
    stored = read_fields(view, choice)
    return {name: to_public(values, choice.shape + view.frame(name)) for name, values in stored.items()}


def read_fields(view: View, choice: Choice, lane: Lane = "now", but: Container[str] = ()) -> dict[str, Any]:
    """`View.read` of the fields that are not in ``but``. A server is asked for all of them at once."""
    stored = dict.fromkeys(name for name in view.fields if name not in but)
    reads = list(view.resolve(list(stored), choice.starts, choice.lengths, choice.stream))
    if view.files.is_remote:
        asked = [each for read in reads for each in read[0].requests(*read[1:4])]
        _kept = remote.request(asked, lane)
    for reader, names, starts, lengths, stream in reads:
        for name in names:
            stored[name] = reader.read(name, starts, lengths, stream)
    return stored


def check_names(keyword: str, given: Iterable[str], known: Collection[str], noun: str = "fields") -> None:
    """Refuse an argument that names any but the ``known`` fields."""
    if unknown := [name for name in given if name not in known]:
        there = quote_some(known, 20) or "none"
        raise UsageError(f"{keyword}= names {quote_some(unknown)}; the {noun} are {there}")


def as_names(value: Any, keyword: str) -> list[str]:
    """An argument that must be one name or several, as a list without repeats."""
    names = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f"{keyword} takes the name of a field, or a list of them, not {quote(value)}")
    return list(dict.fromkeys(names))


def whole_number(value: Any, name: str, least: int | None = None) -> int:
    """An argument that must be an integer."""
    try:
        number = operator.index(value)
    except TypeError:
        raise UsageError(f"{name} takes a whole number, not {value!r}") from None
    if least is not None and number < least:
        raise UsageError(f"{name} must be at least {least}, not {number}")
    return number
