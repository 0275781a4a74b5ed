"""What pandas' ``HDFStore`` writes, in its fixed and table formats, as DataFrames of a run of rows each.

`pandas.read_hdf` would unpickle whatever the file says, so the layout is read here, under the allow-list.
"""

from __future__ import annotations

import io
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from h5pack.errors import DataError, H5packError, quote
from h5pack.formats.hdf5.rows import DatasetRows, Reading, once
from h5pack.formats.objects.frames import frame_table
from h5pack.formats.table import Table, block_bytes_for
from h5pack.formats.table_builder import INDEX_NAME
from h5pack.formats.variables import GroupPlan, cut_rows
from h5pack.schema import Array
from h5pack.storage.read.nodes import Node

# The ordinal of 1970-01-01 among Python's dates.
_EPOCH_ORDINAL = 719163


@dataclass(frozen=True)
class _Block:
    """Columns of one type: their labels, and a function that gives rows of them as a pandas array or 2-D."""

    labels: list[Any]
    read: Callable[[Any], Any]


@dataclass(frozen=True)
class _Layout:
    """Where the columns and the index of one DataFrame are."""

    rows: int
    #: Every column's label, in order.
    labels: list[Any]
    blocks: list[_Block]
    #: The levels of the index, with a single label each.
    index: list[_Block]
    #: What the blocks take a run of rows from: the run itself, or the records of the table format.
    fetch: Callable[[slice], Any] = lambda run: run


def plan_frame(group: Node, reading: Reading) -> GroupPlan:
    kind = group.text_attr("pandas_type") or ""
    reader = _Reader(group, reading)
    if kind in ("frame", "series"):
        layout = reader.fixed(kind == "series")
    elif kind in ("frame_table", "series_table"):
        layout = reader.table(kind == "series_table")
    else:
        raise DataError(f"{group.path} holds a pandas {quote(kind)}; save it as a DataFrame")
    size = max(1, sum(8 + rows.row_bytes() for rows in reader.long))
    runs = partial(cut_rows, layout.rows, size, 1, block_bytes_for(len(layout.labels)))
    plain = _is_plain_range(layout)
    for name, child in group.children():
        if name not in reader.used:
            reading.pass_over(child)
    return GroupPlan(
        group.path, layout.rows, size, lambda rows: partial(_table, layout, plain, reading, rows), runs
    )


def _is_plain_range(layout: _Layout) -> bool:
    """Whether the index only counts the rows, which no single run of them can tell."""
    if len(layout.index) > 1 or layout.index[0].labels != [None]:
        return False
    return all(
        (labels := layout.index[0].read(layout.fetch(rows))).dtype.kind in "iu"
        and np.array_equal(labels, np.arange(rows.start, rows.stop))
        for rows in cut_rows(layout.rows, 256, 1)
        if rows.stop
    )


def _table(layout: _Layout, plain: bool, reading: Reading, rows: slice) -> Table:
    if not rows.stop:
        return Table((), 0)
    run = layout.fetch(rows)
    frame = pd.concat([pd.DataFrame(block.read(run)) for block in layout.blocks], axis=1)
    places: dict[Any, list[int]] = defaultdict(list)
    for position, label in enumerate(label for block in layout.blocks for label in block.labels):
        places[repr(label)].append(position)
    frame = frame.iloc[:, [places[repr(label)].pop(0) for label in layout.labels]]
    frame.columns = pd.Index(layout.labels, dtype=object, tupleize_cols=False)
    levels = [pd.DataFrame(level.read(run))[0] for level in layout.index] if not plain else []
    names = [level.labels[0] for level in layout.index]
    if plain:
        frame.index = pd.RangeIndex(rows.start, rows.stop)
    elif len(levels) == 1:
        frame.index = pd.Index(levels[0], name=INDEX_NAME if names == [None] else names[0])
    else:
        frame.index = pd.MultiIndex.from_arrays(levels, names=names)
    return frame_table(frame, reading.options, reading.rules)


class _Reader:
    """Finds the `_Layout` of a DataFrame or Series from the attributes that pandas gave its group."""

    def __init__(self, group: Node, reading: Reading) -> None:
        self._group = group
        self._reading = reading
        self._codec = self._attr(group, "encoding") or "utf-8", self._attr(group, "errors") or "strict"
        #: The datasets that have a row for each of the frame's, and the names of all that were read.
        self.long: list[DatasetRows] = []
        self.used: set[str] = set()

    def _attr(self, node: Node, name: str) -> Any:
        """PyTables pickles an attribute unless it is a string or a number."""
        value = node.attr(name)
        if not isinstance(value, bytes):
            return value.item() if isinstance(value, np.generic) else value
        if value.endswith(b".") and (b"\n" in value or value == b"N."):
            return _decoded(_unpickle(self._reading, node.path, bytes(value)))
        return value.decode(errors="replace")

    def _rows(self, name: str) -> DatasetRows:
        self.used.add(name)
        return self._reading.rows_of(self._group[name], name)

    def _decoder(
        self, kind: str | None, missing: str | None = None, freq: Any = None
    ) -> Callable[[Array], Any]:
        return partial(_decode, kind or "", self._codec, missing, freq)

    # The fixed format: an array for the labels of each axis, and one for the columns of each type.

    def fixed(self, is_series: bool) -> _Layout:
        index, rows = self._index("index" if is_series else "axis1")
        if is_series:
            name = self._attr(self._group, "name")
            labels = ["data" if name is None else name]
            return _Layout(rows, labels, [_Block(labels, self._values("values"))], index)
        blocks = [
            _Block(self._labels(f"block{number}_items"), self._values(f"block{number}_values"))
            for number in range(self._attr(self._group, "nblocks"))
        ]
        return _Layout(rows if blocks else 0, self._labels("axis0"), blocks, index)

    def _labels(self, key: str) -> list[Any]:
        levels, count = self._index(key)
        parts = [list(level.read(slice(0, count))) for level in levels]
        return parts[0] if len(parts) == 1 else list(zip(*parts, strict=True))

    def _index(self, key: str) -> tuple[list[_Block], int]:
        """The levels of an index, and its length."""
        if self._attr(self._group, f"{key}_variety") != "multi":
            level, count = self._level(key)
            return [level], count
        levels = []
        for number in range(self._attr(self._group, f"{key}_nlevels")):
            level, distinct = self._level(f"{key}_level{number}")
            codes, count = self._level(f"{key}_label{number}")
            levels.append(_Block(level.labels, partial(_look_up, level.read(slice(0, distinct)), codes.read)))
        return levels, count

    def _level(self, key: str) -> tuple[_Block, int]:
        node, rows = self._group[key], self._rows(key)
        name, kind = self._attr(node, "name"), self._attr(node, "kind")
        if node.has_attr("shape"):  # it stands for an empty array
            return _Block([name], lambda _: np.empty(0, np.int64)), 0
        if rows.dtype.hasobject:
            labels = _load_objects(self._reading, node.path, rows)
            return _Block([name], labels.__getitem__), len(labels)
        if kind == "category":
            words = self._labels(f"{key}_categories")
            return _Block([name], lambda run: _categorical(words, rows.read(run))), rows.count
        freq = self._attr(node, "freq") if self._attr(node, "index_class") == "period" else None
        decode = self._decoder(kind, self._attr(node, "nan_rep"), freq)
        return _Block([name], lambda run: decode(rows.read(run))), rows.count

    def _values(self, key: str) -> Callable[[slice], Any]:
        node, rows = self._group[key], self._rows(key)
        if rows.dtype.hasobject:
            whole = once(partial(_load_objects, self._reading, node.path, rows))
            return lambda run: whole()[run]
        if not self._attr(node, "transposed") and rows.shape:
            rows = self._reading.rows_of(node, key, -1)
        self.long.append(rows)
        decode = self._decoder("bool" if node.holds_bits else self._attr(node, "value_type"))
        return lambda run: decode(rows.read(run))

    # The table format: one compound dataset, with a member for the index and for each block of columns.

    def table(self, is_series: bool) -> _Layout:
        group, node, rows = self._group, self._group["table"], self._rows("table")
        self.long.append(rows)
        self.used |= {"_i_table", "meta"}
        [(axis, labels)] = self._attr(group, "non_index_axes")
        if axis != 1:
            raise DataError(f"{group.path} was saved with axes=[1]; save it with a row for each row")
        facts = (self._attr(group, "info") or {}).get("index", {})
        index = [self._member(node, "index", [facts.get("index_name")], facts.get("freq"))]
        blocks = [
            self._member(node, key, self._attr(node, f"{key}_kind"))
            for key in self._attr(group, "values_cols")
        ]
        levels = self._attr(group, "levels")
        if isinstance(levels, list):  # the levels of a MultiIndex are stored as columns
            index = [next(block for block in blocks if block.labels == [level]) for level in levels]
            labels = [label for label in labels if label not in levels]
        if is_series and labels == ["values"]:
            labels, blocks = (
                ["data"],
                [_Block(["data"], each.read) for each in blocks if each.labels == ["values"]],
            )
        return _Layout(rows.count, labels, blocks, index, rows.read)

    def _member(self, node: Node, key: str, labels: list[Any], freq: Any = None) -> _Block:
        if self._attr(node, f"{key}_meta") == "category":
            words: list[Any] = []
            if saved := self._group.child(f"meta/{key}/meta"):
                series = _Reader(saved, self._reading).table(is_series=True)
                words = list(series.blocks[0].read(series.fetch(slice(0, series.rows))).reshape(-1))
            return _Block(labels, lambda records: _categorical(words, records[key].reshape(-1)))
        kind = self._attr(node, f"{key}_kind" if key == "index" else f"{key}_dtype")
        missing = self._attr(node, f"{key}_nan_rep")
        if missing is None and key != "index" and not self._attr(self._group, "data_col_nan_rep"):
            missing = self._attr(self._group, "nan_rep") or "nan"
        decode = self._decoder(kind, missing, freq if kind == "integer" else None)
        return _Block(labels, lambda records: decode(records[key]))


def _unpickle(reading: Reading, path: str, data: bytes) -> Any:
    from h5pack.formats.pickles.loading import load_object

    try:
        return load_object(io.BytesIO(data), trust=reading.options.trust_pickle)
    except H5packError as error:
        raise DataError(f"{path} holds a pickle: {error}") from error


def _decoded(value: Any) -> Any:
    """An attribute without the byte strings of Python 2."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, dict):
        return {_decoded(key): _decoded(each) for key, each in value.items()}
    return type(value)(map(_decoded, value)) if type(value) in (list, tuple) else value


def _load_objects(reading: Reading, path: str, rows: DatasetRows) -> Array:
    """Python objects are saved as one pickled array."""
    return np.asarray(_unpickle(reading, path, rows.read_all()[0].tobytes()))


def _decode(kind: str, codec: tuple[str, str], missing: str | None, freq: Any, values: Array) -> Any:
    if values.dtype.kind == "S":
        words = [word.decode(*codec) for word in values.reshape(-1).tolist()]
        return np.array([None if word == missing else word for word in words], object).reshape(values.shape)
    values = values.astype(values.dtype.newbyteorder("="))
    if kind.startswith(("datetime64", "timedelta64")):
        name, _, unit = kind.partition("[")
        return values.view(f"{name}[{unit.rstrip(']').partition(',')[0] or 'ns'}]")
    if kind.startswith("period") or freq is not None:
        dtype = pd.PeriodDtype(freq or kind)
        return pd.arrays.PeriodArray(values.reshape(-1), dtype=dtype)
    if kind == "date":
        return (values.astype(np.int64) - _EPOCH_ORDINAL).view("M8[D]")
    return values.astype(bool) if kind == "bool" else values


def _categorical(words: list[Any], codes: Array) -> Any:
    return pd.Categorical(words).take(codes, allow_fill=True)


def _look_up(level: Any, codes: Callable[[slice], Array], rows: slice) -> Any:
    return pd.api.extensions.take(level, codes(rows).astype(np.intp), allow_fill=True)
