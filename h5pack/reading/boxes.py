"""The shapes of a view's rows, and parts of those rows, read without the rest."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from h5pack.errors import UsageError, quote
from h5pack.reading.indexing import choose, fetch
from h5pack.reading.media import decode_flat
from h5pack.reading.rowmaps import rows_of
from h5pack.reading.scanning import row_bytes
from h5pack.reading.view import View
from h5pack.schema import Array, Media, Ragged
from h5pack.storage.read.boxes import Box
from h5pack.units import KIB

# Smaller rows come sooner whole, as finding the pieces of a box costs more than copying them.
_MIN_ROW_BYTES = 64 * KIB


def read_shapes(view: View, name: str, rows: Array) -> Array:
    """The shape of each of these rows, or of each in their `View.frame`. As a rule no values are read."""
    field = view.fields[name]
    if field.kind == "text":
        raise UsageError(f"{quote(name)} is text, so its rows have lengths() and no shapes")
    if None not in field.row_shape or not len(rows):
        shape = np.array([side or 0 for side in field.row_shape], np.int64)
        return np.tile(shape, (len(rows) * prod(view.frame(name)), 1))
    [(reader, _, starts, lengths, _)] = view.resolve([name], rows, None, False)
    if hasattr(reader, "read_shapes") and not (view.parts and view.frame(name)):
        shapes = np.asarray(reader.read_shapes(name, rows_of(starts, lengths)))
        if own := field.encoding:
            return np.column_stack([shapes[:, : own.axes], np.full(len(shapes), own.channels)])
        return shapes
    return shapes_of(reader.read(name, starts, lengths, False))


def shapes_of(values: Array | Ragged) -> Array:
    """The shape of each of some rows that have been read, or that it decodes to."""
    if not isinstance(values, Ragged):
        return np.tile(np.array(values.shape[1:], np.int64), (len(values), 1))
    inner = (values.encoding.channels,) if isinstance(values, Media) else values.values.shape[1:]
    return np.hstack([values.sides, np.tile(np.array(inner, np.int64), (len(values), 1))])


def read_boxes(view: View, name: str, box: Box) -> Array:
    """The boxes, as one array. They must name every axis that varies. A window has one for each step."""
    field = view.fields[name]
    if not len(box.rows) or 0 in box.sizes:
        further: Any = field.row_shape[len(box.sizes) :]
        return np.empty((len(box.rows) * prod(view.frame(name)), *box.sizes, *further), field.decoded.dtype)
    [(reader, _, starts, lengths, _)] = view.resolve([name], box.rows, None, False)
    box = Box(rows_of(starts, lengths), box.starts.repeat(prod(view.frame(name)), axis=0), box.sizes)
    if hasattr(reader, "read_box") and _is_large(view, name):
        return np.asarray(reader.read_box(name, box))
    values = reader.read(name, starts, lengths, False)
    return box.cut_from(decode_flat(values) if isinstance(values, Media) else values)


def _is_large(view: View, name: str) -> bool:
    """Whether to read boxes without the rest of their rows. Not for categories, media or mixed windows."""
    if view.fields[name].has_categories or view.fields[name].encoding or (view.parts and view.frame(name)):
        return False
    return row_bytes(view, [name]) >= _MIN_ROW_BYTES * prod(view.frame(name))


def read_part(view: View, name: str, index: tuple[Any, ...]) -> Any:
    """``field[rows, ...]`` as NumPy would give it. Of ragged rows, each is indexed on its own."""
    field, first, within = view.fields[name], index[0], index[1:]
    if first is None or first is Ellipsis:
        whole = _spelled_out(index, 1 + len(view.frame(name)) + len(field.row_shape))
        if whole is not None:
            return read_part(view, name, whole)
        if field.kind == "ragged":
            raise IndexError("ragged rows are chosen by the first index")
        return fetch(view, name, choose(slice(None), view.rows))[index]
    choice = choose(first, view.rows)
    if field.kind == "ragged" and view.frame(name):
        raise IndexError("windows of ragged rows are chosen by one index; index each of them afterwards")
    parts = _spelled_out(within, len(field.row_shape))
    if field.kind == "text" or view.frame(name) or not _is_large(view, name) or not field.row_shape:
        parts = None
    if field.kind == "ragged":
        if parts is None:
            rows = [
                row[within].copy() for row in fetch(view, name, choice._replace(shape=(prod(choice.shape),)))
            ]
        else:
            shapes = zip(choice.rows[:, None], read_shapes(view, name, choice.rows).tolist(), strict=True)
            rows = [
                box[0][rest] for box, rest in (_read_around(view, name, *each, within) for each in shapes)
            ]
        return np.fromiter(rows, object, len(rows)).reshape(choice.shape).tolist()
    if parts is None:
        values = fetch(view, name, choice._replace(shape=(prod(choice.shape),)))
    else:
        values, within = _read_around(view, name, choice.rows, list(field.shape), within)
    chosen = slice(None) if isinstance(first, slice) else np.arange(len(values)).reshape(choice.shape)[()]
    return values[(chosen, *within)]


def _spelled_out(index: tuple[Any, ...], axes: int) -> tuple[Any, ...] | None:
    """The index with one entry for each axis. None if it adds axes, or has a mask or too many entries."""
    given = [each for each in index if each is not Ellipsis]
    if len(given) > axes or len(given) < len(index) - 1:
        return None
    if any(each is None or np.asarray(each).dtype == bool for each in given):
        return None
    at = next((place for place, each in enumerate(index) if each is Ellipsis), len(index))
    if at < len(index) and len(given) == axes and any(map(np.ndim, given)):
        return None  # even an empty ... between two arrays moves their axis to the front
    return (*given[:at], *[slice(None)] * (axes - len(given)), *given[at:])


def _read_around(
    view: View, name: str, rows: Array, shape: list[int], index: tuple[Any, ...]
) -> tuple[Array, tuple[Any, ...]]:
    """The least box of these rows that holds what an index chooses, and the index within that box."""
    starts, sizes, within = [], [], []
    for each, length in zip(_spelled_out(index, len(shape)) or (), shape, strict=True):
        if isinstance(each, slice):
            chosen = range(length)[each]
            low, high = sorted((chosen[0], chosen[-1])) if chosen else (0, -1)
            within.append(slice(None, None, each.step))
        else:
            places = np.asarray(np.arange(length)[each])
            low, high = (int(places.min()), int(places.max())) if places.size else (0, -1)
            within.append((places - low)[()])
        starts.append(low)
        sizes.append(high + 1 - low)
    return read_boxes(view, name, Box(rows, np.tile(starts, (len(rows), 1)), tuple(sizes))), tuple(within)
