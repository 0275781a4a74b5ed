"""A fast path for pickled DataFrames of plain numbers, which avoids the slow import of pandas."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from h5pack.formats.columns import Columns, name_of
from h5pack.formats.objects.alike import Doubt
from h5pack.formats.options import ReadOptions
from h5pack.formats.pickles.allowed import find_allowed
from h5pack.formats.rules import Rules
from h5pack.formats.table import Table
from h5pack.schema import Array

_RECORDED = {
    (module, name)
    for module, names in {
        "pandas": "DataFrame Index RangeIndex StringDtype",
        "pandas._libs.internals": "_unpickle_block",
        "pandas.arrays": "ArrowStringArray",
        "pandas.core.frame": "DataFrame",
        "pandas.core.indexes.base": "Index _new_Index",
        "pandas.core.indexes.range": "RangeIndex",
        "pandas.core.internals.managers": "BlockManager",
        "pyarrow.lib": "_restore_array py_buffer type_for_alias",
    }.items()
    for name in names.split()
}


@dataclass(init=False)
class _Call:
    """Stands in for a class or function of pandas or pyarrow, and only records what it is given."""

    name: str
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any) -> _Call:
        call = super().__new__(cls)
        call.arguments = arguments
        return call

    def __setstate__(self, state: Any) -> None:
        self.state = state


@cache
def _recorder(name: str) -> type:
    return type(name, (_Call,), {"name": name})


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _RECORDED:
            return _recorder(name)
        if module.startswith(("pandas", "pyarrow")):
            raise Doubt
        return find_allowed(module, name)


def read_plain_frame(file: Any, options: ReadOptions, rules: Rules | None) -> Table:
    """The table of the next object, if that is a DataFrame with only numbers and no row labels or attrs.

    Anything else raises `Doubt`, and leaves the file anywhere.
    """
    try:
        match _Unpickler(file, encoding="bytes").load():
            case _Call("DataFrame", (), {"_mgr": _Call("BlockManager", (blocks, [columns, index]))} as state):
                if not state.get("attrs"):
                    return _table(blocks, _labels(columns), _labels(index), options, rules)
    except Exception as error:  # a damaged file raises anything, and the usual path words the error
        raise Doubt from error
    raise Doubt


def _table(blocks: Any, labels: Any, index: Any, options: ReadOptions, rules: Rules | None) -> Table:
    if not isinstance(index, range) or index.step != 1:
        raise Doubt
    columns = Columns([name_of(label) for label in labels], len(index), options, rules)
    parts = [_block(block, len(labels), len(index)) for block in blocks]
    positions = np.concatenate([places for places, _ in parts])
    if not np.array_equal(np.sort(positions), np.arange(len(labels))):
        raise Doubt
    if len(parts) == 1 and (np.diff(positions) > 0).all():
        return columns.table(block=(positions, parts[0][1].T))
    for places, values in parts:
        for position, column in zip(places.tolist(), values, strict=True):
            columns.add(position, column)
    return columns.table()


def _block(block: Any, width: int, rows: int) -> tuple[Array, Array]:
    """The positions of a block's columns, and their values, with a column in each row."""
    match block:
        case _Call("_unpickle_block", (np.ndarray() as values, slice() | np.ndarray() as places, 2)):
            places = np.arange(width)[places]
            is_numbers = values.dtype.kind in "biufc" and not hasattr(values, "mask")
            if is_numbers and values.shape == (len(places), rows):
                return places, np.asarray(values)
    raise Doubt


def _labels(index: Any) -> Any:
    """The labels of an index that has no name, as a range or a list."""
    match index:
        case _Call("_new_Index", (_, {"name": None, "start": start, "stop": stop, "step": step})):
            return range(start, stop, step)
        case _Call("_new_Index", (_, {"name": None, "data": np.ndarray(ndim=1) as labels})):
            if labels.dtype.kind in "Oiu" and {str, int}.issuperset(map(type, labels.tolist())):
                return labels.tolist()
        case _Call("_new_Index", (_, {"name": None, "data": _Call("ArrowStringArray", (), state)})):
            return _arrow_strings(state["_pa_array"])
    raise Doubt


def _arrow_strings(array: Any) -> list[str]:
    """An Arrow array of strings without nulls, whose buffers are its offsets and its text."""
    match array:
        case _Call(
            "_restore_array", ((_Call(_, ("large_string",)), count, 0, 0, [_, bounds, data], [], None),)
        ):
            offsets = np.frombuffer(bounds.arguments[0], np.int64, count + 1)
            text = bytes(data.arguments[0])
            if (np.diff(offsets, prepend=0, append=len(text)) >= 0).all():
                return [text[start:stop].decode() for start, stop in pairwise(offsets.tolist())]
    raise Doubt
