"""MATLAB's files of versions 4 and 5 (up to ``-v7``), through SciPy. Version 7.3 is HDF5."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

import numpy as np

from h5pack.errors import DataError, quote
from h5pack.extras import need
from h5pack.files.seeking import random_access
from h5pack.files.source import Source, Stream
from h5pack.formats.objects.lazy import as_lazy
from h5pack.formats.objects.values import as_values, in_c_order
from h5pack.formats.options import ReadOptions
from h5pack.formats.rules import Rules
from h5pack.formats.table import Job
from h5pack.formats.trees import match_groups
from h5pack.formats.variables import Columns, Group, Variable, unreadable
from h5pack.schema import Array, Values


def read_matlab(source: Source, stream: Stream, options: ReadOptions, rules: Rules | None) -> Iterator[Job]:
    with random_access(source, stream) as file:
        contents = _load(file)
    for path, leaves in match_groups(contents, options.from_group).items():
        group = Group(path, dict.fromkeys(leaves))
        for name, value in options.undropped(leaves).items():
            if 0 in np.shape(value):
                del group.variables[name]
            else:
                group.variables[name] = _variable(name, value, options)
                group.shapes[name] = (max(value.shape),) if _is_vector(value) else value.shape
        fit_vectors(group, options)
        plan = group.plan(options)
        yield from map(plan.job, plan.runs())


def _load(file: IO[bytes]) -> dict[str, Any]:
    """Each variable, with a dict for each single struct."""
    load = need("scipy.io", "science", "MATLAB files older than version 7.3").loadmat
    contents = {name: value for name, value in load(file).items() if not name.startswith("__")}
    # MATLAB saves whole doubles and logicals as small integers. SciPy restores their classes only by dropping
    # imaginary parts, so they are loaded a second time.
    kinds = {name: set(_kinds(value)) for name, value in contents.items()}
    if narrowed := [name for name, own in kinds.items() if own & set("iu") and "c" not in own]:
        contents |= dict.fromkeys(narrowed)
        file.seek(0)
        typed = load(file, mat_dtype=True, variable_names=narrowed)
        contents |= {name: typed[name] for name in narrowed}
    return {name: _open_structs(value) for name, value in contents.items()}


def _kinds(value: Any) -> Iterator[str]:
    if not hasattr(value, "dtype"):
        return
    yield value.dtype.kind
    if value.dtype.hasobject:
        cells = [value[name] for name in value.dtype.names] if value.dtype.names else value.flat
        yield from (kind for cell in cells for kind in _kinds(cell))


def _open_structs(value: Any) -> Any:
    """A struct as a dict. The members of an array of structs are cell arrays."""
    if type(value) is not np.ndarray or not value.dtype.names:
        return value
    if value.size == 1:
        return {name: _open_structs(value[name].item()) for name in value.dtype.names}
    return {name: value[name] for name in value.dtype.names}


def _is_vector(value: Any) -> bool:
    return bool(value.ndim < 2 or (value.ndim == 2 and 1 in value.shape))


def _variable(name: str, value: Any, options: ReadOptions) -> Variable:
    axis = options.axis if isinstance(options.axis, int) else 0
    if not -value.ndim <= axis < value.ndim:
        if not _is_vector(value):
            raise DataError(f"{quote(name)} has the shape {value.shape}, and so no axis {axis}")
        axis = 0  # so labels can go with images of (height, width, colours, N)
    if type(value) is not np.ndarray:
        if not hasattr(value, "nnz"):
            raise unreadable(name, "a MATLAB object, such as a table, a string or a function")
        if value.dtype.kind in "iu":  # a sparse matrix holds doubles or logicals, however they were saved
            value = value.astype(np.float64)
        sparse = as_lazy(value.T if axis % 2 else value)
        assert sparse is not None
        size = sparse.nbytes // len(sparse)
        take: Columns = {name: lambda rows: sparse.take(rows.start, rows.stop)}
        return Variable(len(sparse), sparse.shape[1:], lambda rows: rows, take, lambda: size)
    if value.dtype.hasobject:
        return Variable.of(name, _cell_rows(name, value))
    if value.dtype.kind == "U":
        return Variable.of(name, as_values(value, name))
    rows = np.moveaxis(value, axis, 0)
    return replace(Variable.of(name, rows), columns={name: in_c_order}, axis=axis % value.ndim)


def _cell_rows(name: str, cells: Array) -> Values:
    """A row for each cell of a vector of cells, which hold all strings or all numbers."""
    is_plain = all(type(cell) is np.ndarray and not cell.dtype.hasobject for cell in cells.flat)
    has_text = is_plain and any(cell.dtype.kind == "U" for cell in cells.flat)
    # Beside text, a cell may hold one line or nothing.
    is_mixed = has_text and any(cell.size > (1 if cell.dtype.kind == "U" else 0) for cell in cells.flat)
    if max(cells.shape) != cells.size or not is_plain or is_mixed:
        raise unreadable(name, "cells that are no vector of strings or of numbers")
    if has_text:
        return as_values([cell.item() if cell.size else "" for cell in cells.flat], name)
    # MATLAB has no arrays of fewer than two axes.
    if all(cell.size <= 1 for cell in cells.flat):
        return as_values([cell.flat[0] if cell.size else None for cell in cells.flat], name)
    vectors = all(max(cell.shape) >= cell.size for cell in cells.flat)
    return as_values([cell.ravel() if vectors else cell for cell in cells.flat], name)


def fit_vectors(group: Group, options: ReadOptions) -> None:
    """Beside arrays with rows, take 1 x 1 arrays as scalars, and 1 x N ones as columns if N fits.

    MATLAB has neither scalars nor plain vectors, and its programs write a vector either way.
    """
    arrays = {name: each for name, each in group.kept.items() if each.role == "rows"}
    flat = {name: each for name, each in arrays.items() if each.rows == 1 and len(each.shape) <= 1}
    lengths = {each.rows for name, each in arrays.items() if name not in flat}
    if options.rows_like in arrays:
        like = arrays[options.rows_like]
        rows = like.shape[0] if options.rows_like in flat and like.shape else like.rows
        lengths = {rows, rows + 1}
    for name, each in flat.items():
        if each.shape in ((), (1,)) and lengths - {1}:
            group.variables[name] = _changed(name, each, ()).as_scalar()
        elif each.shape and each.shape[0] in lengths - {1} and name not in options.repeat:
            group.variables[name] = _changed(name, each, (1,))


def _changed(name: str, vector: Variable, shape: tuple[int, ...]) -> Variable:
    """A variable of one row, as a row of this shape for each of its values."""
    if not vector.shape:
        return vector
    values = np.asarray(vector.columns[name](vector.read(slice(0, 1))))
    return Variable.of(name, values.reshape(-1, *shape))
