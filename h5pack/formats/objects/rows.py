"""What counts as a row in an array, list, tuple, dict or table, and the cutting of large ones."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from h5pack.errors import DataError, quote
from h5pack.formats.columns import check_width, name_of
from h5pack.formats.objects.frames import frame_table, is_pandas, named_parts, pandas_values, structured_table
from h5pack.formats.objects.lazy import Lazy, Stacked, as_lazy
from h5pack.formats.objects.records import (
    MAX_UNNAMED_KEYS,
    flatten,
    is_records,
    named_items,
    records_table,
    transpose,
)
from h5pack.formats.objects.values import are_alike_arrays, as_array, as_values
from h5pack.formats.options import Layout, ReadOptions
from h5pack.formats.rules import Rules
from h5pack.formats.table import BLOCK_BYTES, Job, Table
from h5pack.schema import Coded, Ragged, Text, Values, unique_names

# A list this long takes more time in Python than its file takes to read.
_MANY_OBJECTS = 256


@dataclass(frozen=True)
class _Repeated:
    """A scalar that goes with every row."""

    row: Values
    nbytes: int


def as_table(obj: Any, layout: Layout = "auto") -> Table:
    """One object as one table. Real tables are left for the pipeline to stack."""
    table = _plan(obj, ReadOptions(layout=layout), None)
    return _piece(table, 0, table.rows, copy=False)


def object_jobs(obj: Any, options: ReadOptions, rules: Rules | None) -> Iterator[Job]:
    """One object as jobs. Pieces of a large one are copies, so that it can go once the last is made."""
    if isinstance(obj, Lazy) and obj.dtype.names:
        for start, stop in _runs(len(obj), obj.nbytes):
            table = structured_table(obj.take(start, stop), options, rules)
            table.ends_object = stop == len(obj)
            yield ready_job(table)
        return
    table = _plan(obj, options, rules)
    del obj
    stacks = options.layout in ("stack", "ragged")  # the object will be one row, which must come whole
    for start, stop in [(0, table.rows)] if stacks else _runs(table.rows, _count_bytes(table)):
        yield ready_job(_piece(table, start, stop, copy=stop - start < table.rows))


def ready_job(table: Table) -> Job:
    return Job(partial(_same, table), _count_bytes(table))


def _same(table: Table) -> Table:
    return table


def _count_bytes(table: Table) -> int:
    return sum(values.nbytes for values in (*table.others.values(), table.grid) if values is not None)


def _runs(rows: int, nbytes: int) -> Iterator[tuple[int, int]]:
    step = max(1, rows if nbytes <= 2 * BLOCK_BYTES else rows * BLOCK_BYTES // nbytes)
    return ((start, min(start + step, rows)) for start in range(0, max(rows, 1), step))


def _piece(table: Table, start: int, stop: int, *, copy: bool) -> Table:
    def take(values: Any, name: str) -> Any:
        if isinstance(values, _Repeated):
            return values.row[np.zeros(stop - start, np.intp)]
        if isinstance(values, Lazy):
            return _tidy(as_values(values.take(start, stop), name), copy=False)
        return _tidy(values[start:stop], copy=copy)

    return replace(
        table,
        rows=stop - start,
        others={position: take(values, table.names[position]) for position, values in table.others.items()},
        grid=None if table.grid is None else take(table.grid, ""),
        ends_object=stop == table.rows,
        notes=[] if start else table.notes,
    )


def _tidy(values: Values, *, copy: bool) -> Values:
    if isinstance(values, Coded):
        return Coded(values.codes.copy(), values.names) if copy else values
    array = values.values if isinstance(values, Ragged) else values
    array = array.astype(array.dtype.newbyteorder("="), order="C", copy=copy)
    return replace(values, values=array) if isinstance(values, Ragged) else array


def _plan(obj: Any, options: ReadOptions, rules: Rules | None) -> Table:
    """The object's table, in which a `Lazy` or `_Repeated` may still stand for values."""
    if is_pandas(obj, "DataFrame", "Series"):
        return frame_table(obj, options, rules)
    obj = _unwrap(obj)
    if isinstance(obj, np.ndarray) and obj.dtype.names:
        return structured_table(obj, options, rules)
    if isinstance(obj, Mapping):
        return _dict_table(named_items(obj), options)
    if is_records(obj):
        return records_table([flatten(record) for record in obj], options, rules)
    if _is_tuples(obj):
        return _dict_table(zip(_keys(obj[0]), map(list, zip(*obj, strict=True)), strict=True), options)
    if isinstance(obj, tuple) and 1 < len(obj) <= MAX_UNNAMED_KEYS:
        return _dict_table(named_items(dict(zip(_keys(obj), obj, strict=True))), options)
    try:
        return _bare_table(obj, options.layout)
    except DataError as error:
        reason = error.problem.removesuffix("; --drop leaves them out")
        if error.column is None:
            raise
        raise DataError(f"this {type(obj).__name__} holds no rows of data: {reason}") from None


def _unwrap(value: Any) -> Any:
    """Arrays of Python objects as lists, and every other kind of array as an `Array` or `Lazy`."""
    if isinstance(value, np.void) and value.dtype.names:
        return np.asarray(value)
    if (lazy := as_lazy(value)) is not None:
        return lazy
    array = None if is_pandas(value, "DataFrame", "Series", "Index") else as_array(value)
    if array is None:
        return value
    if array.dtype.kind != "O":
        return array
    return array.tolist() if array.ndim else _unwrap(array.item())


def _is_tuples(obj: Any) -> bool:
    if not isinstance(obj, list) or not obj or not isinstance(obj[0], tuple):
        return False
    width = len(obj[0])
    return 1 < width <= MAX_UNNAMED_KEYS and all(isinstance(row, tuple) and len(row) == width for row in obj)


def _keys(row: tuple[Any, ...]) -> list[str]:
    return list(getattr(row, "_fields", ("x", "y") if len(row) == 2 else (f"f{n}" for n in range(len(row)))))


def _length(value: Any) -> int | None:
    """The first length of an array or list. None for a scalar."""
    if isinstance(value, np.ndarray):
        return len(value) if value.ndim else None
    sized = isinstance(value, list | tuple | range | Lazy) or is_pandas(value, "Series", "Index")
    return len(value) if sized else None


def _rows(value: Any, name: str) -> Any:
    if isinstance(value, Lazy):
        return value
    alike = isinstance(value, list) and are_alike_arrays(value, set(map(type, value)))
    if alike and len(set(map(len, value))) == 1 and len(value[0]):
        return Stacked(value)
    if is_pandas(value, "Series", "Index"):
        typed = pandas_values(value, name)
        return as_values(value.tolist(), name) if typed is None else typed
    return as_values(value, name)


def _one_row(value: Any, name: str) -> Values:
    if _length(value) is None:
        return as_values(value.reshape(1) if isinstance(value, np.ndarray) else [value], name)
    values = _rows(value, name)
    if isinstance(values, Lazy):
        values = as_values(values.whole(), name)
    if isinstance(values, np.ndarray):
        return values[None]
    what = "a list of text" if isinstance(values, Text | Coded) else "a list of unequal arrays"
    raise DataError(f"{what} cannot be stored as one row; --drop leaves them out", column=name)


def _is_many(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) >= _MANY_OBJECTS


def _bare_table(obj: Any, layout: Layout) -> Table:
    table = Table(("data",), 1, holds_gil=_is_many(obj))
    if _length(obj) is None or layout in ("stack", "ragged"):
        if obj is None:
            raise DataError("it is only None", column="data")
        return replace(table, others={0: _one_row(obj, "data")}, one_row=True)
    values = _rows(obj, "data")
    flat = isinstance(values, np.ndarray | Lazy) and len(values.shape) == 1 and values.dtype.kind in "biufcMm"
    if flat and layout == "auto" and len(values):
        return replace(table, others={0: _one_row(values, "data")}, one_row=True)
    return replace(table, rows=len(values), others={0: values})


def _leaves(
    items: Iterable[tuple[str, Any]], labels: dict[str, tuple[str, ...]]
) -> Iterator[tuple[str, Any]]:
    """Open up the tables inside a dict. A DataFrame of numbers stays one array, and gets ``labels``."""
    for name, value in items:
        value = _unwrap(value)
        if isinstance(value, Lazy) and value.dtype.names:
            value = value.whole()
        if isinstance(value, Mapping):
            yield from _leaves(named_items(value, f"{name}."), labels)
        elif isinstance(value, np.ndarray) and value.dtype.names:
            yield from named_parts(value, f"{name}.")
        elif is_records(value):
            columns = transpose([flatten(record) for record in value])
            yield from ((f"{name}.{key}", cells) for key, cells in columns.items())
        elif not is_pandas(value, "DataFrame"):
            yield name, value
        elif _is_grid(value):
            labels[name] = tuple(map(name_of, value.columns))
            yield name, value.to_numpy(np.result_type(*set(value.dtypes)))
        else:
            yield from ((f"{name}.{name_of(key)}", series) for key, series in value.items())


def _is_grid(frame: Any) -> bool:
    dtypes = set(frame.dtypes)
    if not dtypes or not all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes):
        return False
    wide = frame.select_dtypes(["int64", "uint64"]).to_numpy(np.float64)
    return len(dtypes) == 1 or not (np.abs(wide) >= 2**53).any()


def _dict_table(items: Iterable[tuple[str, Any]], options: ReadOptions) -> Table:
    labels: dict[str, tuple[str, ...]] = {}
    leaves = []
    for leaf in _leaves(items, labels):
        leaves.append(leaf)
        check_width(len(leaves))
    names = tuple(unique_names(name for name, _ in leaves))
    dropped = {position for position, target in options.declared(names).items() if target is None}
    kept = {position: value for position, (_, value) in enumerate(leaves) if position not in dropped}
    lengths = [_length(value) for _, value in leaves]
    rows = _count_rows(names, lengths, dropped, options.layout) if leaves else 0

    others: dict[int, Any] = {}
    for position, value in kept.items():
        if rows is None:
            others[position] = _one_row(value, names[position])
        elif lengths[position] is None:
            row = _one_row(value, names[position])
            others[position] = _Repeated(row, rows * row.nbytes)
        else:
            others[position] = _rows(value, names[position])
    holds_gil = len(kept) >= _MANY_OBJECTS or any(map(_is_many, kept.values()))
    return Table(
        names, 1 if rows is None else rows, others, labels=labels, one_row=rows is None, holds_gil=holds_gil
    )


def _count_rows(
    names: tuple[str, ...], lengths: list[int | None], dropped: set[int], layout: Layout
) -> int | None:
    """The rows of a dict whose values have these first lengths, or None if it is one row."""
    arrays = {position: length for position, length in enumerate(lengths) if length is not None}
    kept = {position: length for position, length in arrays.items() if position not in dropped}
    if layout in ("stack", "ragged") or not arrays:
        return None
    if layout == "concat":
        if len(set(kept.values())) > 1:
            by_length = {length: names[position] for position, length in kept.items()}
            listed = ", ".join(f"{quote(name)} has {length}" for length, name in list(by_length.items())[:6])
            raise DataError(f"--concat needs arrays of one length, but {listed}; --drop leaves some out")
        return next(iter(kept.values()), None)
    # Dropping a key may bring the rest into line, but never turns rows into one row.
    for group in (arrays, kept):
        if len(set(group.values())) == 1 and (len(group) > 1 or len(lengths) == 1):
            return next(iter(group.values()))
    return None
