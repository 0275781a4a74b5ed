"""The labels of Series and DataFrames that lie inside other objects, where they serve as arrays.

Each function takes the rows of one field: a pandas object, or a list with one for each row.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from h5pack.formats.objects.values import is_pandas, named_axis
from h5pack.formats.table_builder import level_names, name_of


def pandas_objects(rows: Any) -> list[Any]:
    """The Series and DataFrames among the rows, or the one that they are."""
    cells = rows if isinstance(rows, list | tuple) else [rows]
    if not any(kind.__module__.startswith("pandas") for kind in set(map(type, cells))):
        return []
    return [cell for cell in cells if is_pandas(cell, "DataFrame", "Series")]


def column_names(rows: Any) -> tuple[str, ...] | None:
    """The names that the last axis of the rows has, if any."""
    first = next(iter(pandas_objects(rows)), None)
    if first is rows and is_pandas(rows, "Series"):
        return None
    names = rows.columns if first is not None and first is rows else named_axis(first)
    return None if names is None else tuple(map(name_of, names))


def index_levels(rows: Any) -> Iterator[tuple[str, Any]]:
    """The levels of an index that holds data, such as times, each with its name. Row numbers are no data."""
    first = next(iter(pandas_objects(rows)), None)
    if first is None or _only_counts(first.index) or (first is not rows and named_axis(first) is first.index):
        return
    for level, name in enumerate(level_names(first.index.names)):
        if first is rows:
            yield name, rows.index.get_level_values(level)
        else:
            yield name, [c.index.get_level_values(level) if pandas_objects(c) else None for c in rows]


def _only_counts(index: Any) -> bool:
    return index.name is None and (index.dtype.kind in "iu" or not len(index))


def is_plain_range(index: Any) -> bool:
    """Whether an index has no name and rises by one, from 0 unless it is a slice of a longer range."""
    if is_pandas(index, "RangeIndex"):
        return index.name is None and (index.step == 1 or len(index) < 2)
    return _only_counts(index) and np.array_equal(index, np.arange(len(index)))


def left_out(name: str, rows: Any) -> dict[str, str]:
    """For `Table.contents`: the attrs, and row numbers that were shuffled or thinned."""
    parts: dict[str, str] = {}
    for each in pandas_objects(rows):
        parts |= pandas_attrs(each.attrs, f"{name}.")
        if _only_counts(each.index) and not is_plain_range(each.index):
            parts[f"{name}.index"] = "an index of whole numbers is kept only if it has a name"
    return parts


def pandas_attrs(attrs: Iterable[Any], prefix: str = "") -> dict[str, str]:
    """The keys of ``DataFrame.attrs`` as entries of `Table.contents`."""
    why = "a store has no place for the attrs of pandas; copy them into columns to keep them"
    return {f"{prefix}attrs[{name_of(key)}]": why for key in attrs}
