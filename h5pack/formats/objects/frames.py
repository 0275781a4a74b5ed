"""pandas objects and structured arrays as real tables. pandas is loaded already, if one is met."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from h5pack.formats.objects.inner import is_plain_range, pandas_attrs
from h5pack.formats.objects.records import add_cells, inner_indexes
from h5pack.formats.objects.values import as_values, is_pandas, look_up, unmask
from h5pack.formats.options import ReadOptions
from h5pack.formats.rules import Rules, Trait
from h5pack.formats.table import Table
from h5pack.formats.table_builder import (
    TableBuilder,
    label_names,
    level_names,
    name_of,
    offer_index,
    wants_index,
)
from h5pack.schema import Array, Coded, Text, Values


def frame_table(frame: Any, options: ReadOptions, rules: Rules | None) -> Table:
    """A DataFrame or Series. Its index comes first, unless that is a plain range."""
    attrs = frame.attrs
    if is_pandas(frame, "Series"):
        frame = frame.to_frame("data" if frame.name is None else frame.name)
    dtypes = frame.dtypes.tolist()
    if np.dtype(object) in set(dtypes):
        objects = frame.iloc[:, [dtype == np.dtype(object) for dtype in dtypes]].items()
        frame = frame.assign(**inner_indexes((name_of(label), cells.tolist()) for label, cells in objects))
        dtypes = frame.dtypes.tolist()
    index = frame.index
    labels = level_names(index.names) if wants_index(rules) or not is_plain_range(index) else []
    kept = len(labels)
    names = [name_of(label) for label in frame.columns.tolist()]
    columns = TableBuilder(label_names(labels, names) + names, len(frame), options, rules)

    by_dtype: dict[Any, list[int]] = {}
    singly = list(range(kept))
    doubtful = set() if rules is None else {rules.names[n] for n in np.flatnonzero(rules.traits & Trait.BIG)}
    for position, dtype in enumerate(dtypes, kept):
        together = (
            isinstance(dtype, np.dtype) and dtype.kind in "biufc" and columns.names[position] not in doubtful
        )
        (by_dtype.setdefault(dtype, []) if together else singly).append(position)

    block = None
    for places in sorted(by_dtype.values(), key=len, reverse=True):
        positions = np.array(places, np.int64)
        values = (frame if len(places) == len(names) else frame.iloc[:, positions - kept]).to_numpy()
        if block is None:
            block = positions, values
        else:
            for position, column in zip(places, values.T, strict=True):
                columns.add(position, column)

    for position in singly:
        if position not in columns.dropped:
            series = index.get_level_values(position) if position < kept else frame.iloc[:, position - kept]
            typed = pandas_values(series, columns.names[position])
            if typed is None:
                add_cells(columns, position, series.tolist())
            else:
                columns.add(position, typed, integers=series.dtype.kind in "iu")
    columns.contents |= pandas_attrs(attrs)
    return offer_index(columns.table(index=range(kept), block=block), rules)


def pandas_values(series: Any, name: str) -> Values | None:
    """The values of a Series or Index, or None if they are Python objects."""
    dtype, array = series.dtype, series.array
    if isinstance(dtype, np.dtype):
        return None if dtype.kind == "O" else as_values(np.asarray(series), name)
    if is_pandas(dtype, "CategoricalDtype"):
        names = Coded.of(map(name_of, dtype.categories.tolist()), ordered=bool(dtype.ordered))
        return look_up(names, np.asarray(array.codes))
    if is_pandas(dtype, "DatetimeTZDtype"):
        return np.asarray(array.tz_convert(None))
    if is_pandas(dtype, "PeriodDtype"):
        return np.asarray(array.to_timestamp())
    if is_pandas(dtype, "IntervalDtype"):
        return Text.of("" if cell != cell else str(cell) for cell in series.tolist())
    if is_pandas(dtype, "SparseDtype"):
        return as_values(np.asarray(array), name)
    if is_pandas(dtype, "ArrowDtype") or str(getattr(dtype, "storage", "")).startswith("pyarrow"):
        from h5pack.formats.arrow import from_arrow

        return from_arrow(array.__arrow_array__(), name)
    if (plain := getattr(dtype, "numpy_dtype", None)) is not None:
        missing = np.asarray(array.isna())
        values = np.asarray(array.to_numpy(plain, na_value=plain.type(0)))
        return unmask(values, missing, name) if missing.any() else values
    return None


def named_parts(array: Array, prefix: str = "") -> Iterator[tuple[str, Array]]:
    """The leaves of a structured array."""
    for name in array.dtype.names or ():
        if array[name].dtype.names:
            yield from named_parts(array[name], f"{prefix}{name}.")
        else:
            yield prefix + name, array[name]


def structured_table(array: Array, options: ReadOptions, rules: Rules | None) -> Table:
    array = array if array.ndim else array.reshape(1)
    parts = list(named_parts(array))
    columns = TableBuilder([name for name, _ in parts], len(array), options, rules)
    for position, (name, part) in enumerate(parts):
        if position in columns.dropped:
            continue
        if part.dtype.kind == "O":
            add_cells(columns, position, part.tolist())
        else:
            columns.add(position, as_values(part, name))
    return columns.table()
