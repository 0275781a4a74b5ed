"""Reading many small files at once, when they differ in nothing but the bytes of their values.

One file of each size is read in the usual way, and is the model for the rest. NumPy checks that they have
the model's bytes everywhere outside its values, and slices the values out of all of them together.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain
from math import prod
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from h5pack.files.bundle import Bundle
from h5pack.formats.objects.rows import named_values, object_table
from h5pack.formats.options import ReadOptions
from h5pack.formats.table import Table
from h5pack.schema import Array, DType, Field, Text, Values, join_values, spans

# Reading a model costs as much as reading this many files in the usual way.
_FILES_A_MODEL = 4
# Larger values stay where they were read. Each is then written by itself, which costs less than a copy.
_VIEW_BYTES = 512 << 10


@dataclass(frozen=True, eq=False)
class Place:
    """Where in a file the bytes of an array or a scalar lie."""

    offset: int
    shape: tuple[int, ...]
    dtype: DType
    fortran: bool = False
    #: The value, if it is one of Python's own. A `str` lies there as UTF-8, and a `bool` as pickle's opcode.
    scalar: Any = None

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class Doubt(Exception):
    """A fast path does not apply, so the file must be read in the usual way."""


def read_alike(
    files: Bundle, options: ReadOptions, read_model: Callable[[bytes], tuple[Any, Any]]
) -> tuple[Table, Array] | None:
    """All the files as one table, with the number of rows in each. None on any doubt or fault.

    ``read_model`` gives a file's only object, and the same object with a `Place` instead of each value
    whose bytes can change without changing anything else.
    """
    sizes, groups = np.unique(np.diff(files.offsets), return_inverse=True)
    if options.keyed or not 0 < len(sizes) <= max(1, len(groups) // _FILES_A_MODEL):
        return None
    members = [np.flatnonzero(groups == group) for group in range(len(sizes))]
    try:
        tables = [
            _read_group(files.data, files.offsets[numbers], size, options, read_model)
            for numbers, size in zip(members, sizes.tolist(), strict=True)
        ]
    except Exception:  # a damaged file raises anything, and the usual path words the error
        return None
    counts = np.array([table.rows // len(numbers) for table, numbers in zip(tables, members, strict=True)])
    if len(tables) == 1:
        return tables[0], counts[groups]
    if len(set(map(_describe, tables))) > 1:
        return None
    return _interleave(tables, np.concatenate(members), counts[groups]), counts[groups]


class _Model(NamedTuple):
    """One file that was read in the usual way, against which others of its size are checked."""

    size: int
    table: Table
    places: tuple[Any, ...]
    #: The positions outside its values, and its bytes there.
    fixed: Array
    fixed_bytes: Array

    def fits(self, data: Array, starts: Array, size: int) -> bool:
        return size == self.size and bool((data[starts[:, None] + self.fixed] == self.fixed_bytes).all())


# For each conversion that is under way, the model that was used last. It usually fits the next bundle too.
_last_models: WeakKeyDictionary[ReadOptions, _Model] = WeakKeyDictionary()


def _make_model(file: Array, options: ReadOptions, read_model: Callable[[bytes], tuple[Any, Any]]) -> _Model:
    obj, outline = read_model(file.tobytes())
    table = object_table(obj, options)
    names, places = zip(*named_values(outline), strict=True)
    if names != table.names or not table.rows or table.notes or table.contents:
        raise Doubt
    edges = sorted((each.offset, each.offset + each.nbytes) for each in places if isinstance(each, Place))
    gaps = np.array([0, *chain(*edges), len(file)]).reshape(-1, 2)
    fixed = spans(gaps[:, 0], gaps[:, 1] - gaps[:, 0])
    return _Model(len(file), table, places, fixed, file[fixed])


def _read_group(
    data: Array,
    starts: Array,
    size: int,
    options: ReadOptions,
    read_model: Callable[[bytes], tuple[Any, Any]],
) -> Table:
    """The table of files that all have one size."""
    model = _last_models.get(options)
    if model is None or not model.fits(data, starts, size):
        model = _last_models[options] = _make_model(data[starts[0] : starts[0] + size], options, read_model)
        if not model.fits(data, starts, size):
            raise Doubt
    table, places = model.table, model.places
    # Dropped values are sliced too, since slicing also checks the bytes of text and booleans.
    sliced = [_slice(data, starts, place) if isinstance(place, Place) else None for place in places]
    others = {
        position: _as_rows(sliced[position], like, len(starts)) for position, like in table.others.items()
    }
    return replace(table, rows=table.rows * len(starts), others=others)


def _slice(data: Array, starts: Array, place: Place) -> Array:
    """The value at that place in each file, along a new first axis."""
    windows, steps = sliding_window_view(data, place.nbytes), set(np.diff(starts).tolist())
    if place.nbytes >= _VIEW_BYTES and len(steps) == 1:
        cells: Array = windows[starts[0] + place.offset : starts[-1] + place.offset + 1 : steps.pop()]
    else:
        cells = windows[starts + place.offset]
    if isinstance(place.scalar, bool):
        flags: Array = cells[:, 0] == ord(pickle.NEWTRUE)
        if not (flags | (cells[:, 0] == ord(pickle.NEWFALSE))).all():
            raise Doubt
        return flags
    if isinstance(place.scalar, str) and cells.max(initial=0) > 127:
        np.pad(cells, ((0, 0), (0, 1))).tobytes().decode()  # raises unless each is UTF-8 by itself
    if place.dtype.kind == "b" and cells.max(initial=0) > 1:
        raise Doubt
    values = cells.view(place.dtype)
    if place.fortran:
        return np.moveaxis(values.reshape(len(starts), *place.shape[::-1]).T, -1, 0)
    return values.reshape(len(starts), *place.shape)


def _as_rows(values: Array | None, like: Values, files: int) -> Values:
    """The files' values, shaped into rows as the model's were (``like``). With None, repeat the model's."""
    rows = len(like)
    if values is None:
        return like[np.tile(np.arange(rows), files)]
    if isinstance(like, Text):
        return Text.from_lengths(values.repeat(rows, axis=0).ravel(), np.full(files * rows, values.shape[1]))
    assert isinstance(like, np.ndarray)
    values = values.astype(like.dtype, order="K" if values[0].flags.c_contiguous else "C", copy=False)
    return values.repeat(rows) if values.ndim == 1 else values.reshape(files * rows, *like.shape[1:])


def _describe(table: Table) -> tuple[Any, ...]:
    fields = (Field.of(table.names[position], values) for position, values in table.others.items())
    return table.names, table.one_row, *fields


def _interleave(tables: list[Table], numbers: Array, counts: Array) -> Table:
    """The rows in the order of their files. The tables hold the files ``numbers``, end to end."""
    firsts = np.empty_like(counts)
    firsts[numbers] = np.cumsum(counts[numbers]) - counts[numbers]
    order = spans(firsts, counts)
    others = {
        position: join_values([table.others[position] for table in tables])[order]
        for position in tables[0].others
    }
    return replace(tables[0], rows=len(order), others=others)
