"""Rows of varying length: their lengths, and padding a batch of them into one array."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, pairwise, repeat
from math import prod
from typing import Any

import numpy as np

from h5pack.bfloat16 import unmarked
from h5pack.errors import UsageError, quote
from h5pack.native.chunks import gather
from h5pack.reading.boxes import read_shapes
from h5pack.reading.indexing import check_names
from h5pack.reading.readers import open_dataset
from h5pack.reading.rowmaps import as_run, row_slices, rows_of
from h5pack.reading.scanning import scan_view
from h5pack.reading.view import AllRows, View
from h5pack.schema import Array, Ragged
from h5pack.storage.read.memory import Memory
from h5pack.units import MIB


def length_name(name: str) -> str:
    """The entry of a padded batch that has the lengths of a field's rows."""
    return f"{name}.length"


def choose_fills(view: View, pad: Any) -> dict[str, Array]:
    """The value that pads each field, in its type, from ``pad=``: one for all ragged fields, or a dict."""
    ragged = [name for name, field in view.fields.items() if field.kind == "ragged"]
    if pad is None:
        return {}
    fills = {}
    for name, value in (pad if isinstance(pad, Mapping) else dict.fromkeys(ragged, pad)).items():
        check_names("pad", [name], ragged, "ragged fields")
        if length_name(name) in view.fields:
            raise UsageError(
                f"pad= would hide the field {quote(length_name(name))}; leave it out with fields="
            )
        fills[name] = as_fill(name, value, view.fields[name].decoded.dtype)
    return fills


def as_fill(name: str, value: Any, dtype: np.dtype[Any]) -> Array:
    """The value of ``pad=`` in a field's type, which must be able to hold it."""
    given = np.asarray(value)
    if given.dtype.kind == "b" and dtype.kind != "b":
        raise UsageError(f"pad= takes the value to pad with, such as 0, not {value!r}")
    if not given.ndim and given.dtype.kind in "biuf" + dtype.kind:
        with np.errstate(all="ignore"):
            fill = given.astype(unmarked(dtype))
        if dtype.kind in "fcMm" or fill.item() == given.item():
            return fill
    raise UsageError(
        f"pad={value!r} is no value of {quote(name)}, which holds {dtype}; choose one that is, "
        "or give a dict with a value for each field"
    )


def pad_batches(rows: Ragged, fill: Array, shape: tuple[int, ...]) -> tuple[Iterator[Array], Array]:
    """Rows that make ``shape[0]`` batches: each as ``shape[1:] + (its longest, ...)``, and their lengths.

    The first, which is the only one if batches are large, is padded now. The others are padded as they are
    taken: together they can be many times the size of the rows, and fresh memory costs more than copying.
    """
    if rows.shapes is not None:
        size = prod(shape[1:])
        each = (rows[start : start + size].tolist() for start in range(0, len(rows), size))
        padded = (pad_rows(batch, fill, shape[1:]) for batch in each)
        return chain([next(padded)], padded), rows.shapes.reshape(*shape, -1)
    lengths, inner = rows.lengths.reshape(shape[0], -1), rows.values.shape[1:]
    longest = lengths.max(axis=1)
    # A gather copies each row, and after it a run of the fill that has been put behind the values.
    values = np.concatenate([rows.values, np.full((longest.max(), *inner), fill)])
    source, unit = values.reshape(-1).view(np.uint8).data, fill.itemsize * prod(inner)
    starts = np.column_stack([rows.offsets[:-1], np.full(len(rows), len(rows.values))]) * unit
    sizes = np.stack([lengths, longest[:, None] - lengths], axis=-1).reshape(shape[0], -1) * unit
    used = sizes > 0
    edges = [0, *np.cumsum(used.sum(axis=1)).tolist()]
    starts, sizes = starts.reshape(used.shape)[used], sizes[used]
    batches: Iterator[Array] = (
        np.ndarray((*shape[1:], width, *inner), fill.dtype, gather(source, starts[a:b], sizes[a:b]))
        for width, (a, b) in zip(longest.tolist(), pairwise(edges), strict=True)
    )
    return chain([next(batches)], batches), lengths.reshape(shape)


def pad_rows(rows: list[Array], fill: Array, shape: tuple[int, ...], sizes: Sequence[Any] = ()) -> Array:
    """Rows as one array of ``shape`` rows. Each axis is as long as ``sizes`` says, or else as the longest."""
    largest = map(max, zip(*(row.shape for row in rows), strict=True))
    sides = [size or side for side, size in zip(largest, chain(sizes, repeat(None)), strict=False)]
    out = np.full((len(rows), *sides), fill, np.result_type(*{row.dtype for row in rows}))
    for target, row in zip(out, rows, strict=True):
        target[tuple(map(slice, row.shape))] = row
    return out.reshape(*shape, *sides)


def read_lengths(view: View, name: str, dtype: type[np.integer[Any]] = np.int64) -> Array:
    """The length of each row of a ragged field, or its bytes for text. It saturates a small ``dtype``."""
    if not view.fields[name].varies:
        raise UsageError(f"{quote(name)} is {view.fields[name].describe()}, so all its rows have one length")
    if view.parts:
        return np.concatenate([read_lengths(part, name, dtype) for part in view.parts])
    if view.fields[name].shape_axes or any(each.stacked for each in view.files.stored(name)):
        firsts = read_shapes(view, name, np.arange(view.rows))[:, 0]
        return firsts.clip(0, np.iinfo(dtype).max).astype(dtype).reshape(view.rows, *view.frame(name))
    stored = _stored_lengths(AllRows(view.files), name, dtype)
    if isinstance(view, AllRows):
        return stored
    lengths = np.empty((view.rows, *view.frame(name)), dtype)
    for step in row_slices(view.rows, prod(view.frame(name))):
        [(_, _, starts, sizes, _)] = view.resolve([name], *as_run(step), False)
        lengths[step] = stored[rows_of(starts, sizes)].reshape(-1, *view.frame(name))
    return lengths


def _stored_lengths(view: AllRows, name: str, dtype: type[np.integer[Any]]) -> Array:
    """`read_lengths` for all rows of the files."""
    files = view.files
    lengths, most = np.empty((files.rows, *view.frame(name)), dtype), np.iinfo(dtype).max
    stored = [member.fields[name].datasets for member in files.members if name in member.fields]
    if all(len(datasets) == 2 for datasets in stored):
        for first, (_, info) in zip(files.bounds.tolist(), stored, strict=False):
            offsets = open_dataset(info, name, 0, Memory(files.memory), verify=files.verify)
            for step in row_slices(offsets.rows - 1):
                run = offsets.read(*as_run(slice(step.start, step.stop + 1)), True)
                lengths[first:][step] = np.diff(run.astype(np.int64, copy=False)).clip(-1, most)
        if lengths.min(initial=0) >= 0:
            return lengths
    # HDF5's own sequences have no offsets. Damaged offsets come here too, where reading reports them.
    for rows in scan_view(view, 8 * MIB, [name]):
        values = files.read(name, *as_run(rows), True)
        lengths[rows] = np.minimum(values.lengths, most).reshape(-1, *view.frame(name))
    return lengths
