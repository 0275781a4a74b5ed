"""The rows of one HDF5 dataset, and the state that the groups of one file share while they are read."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, lru_cache, partial
from math import prod
from typing import Any, TypeVar

import numpy as np

from h5pack.errors import DataError, quote
from h5pack.formats.options import ReadOptions
from h5pack.formats.rules import Rules
from h5pack.formats.variables import GUESSED_VALUE_BYTES
from h5pack.reading.readers import Column, open_dataset
from h5pack.schema import Array
from h5pack.storage.read.catalog import Stored, describe_dataset
from h5pack.storage.read.datasets import DatasetInfo
from h5pack.storage.read.geometry import without_axis
from h5pack.storage.read.memory import Memory
from h5pack.storage.read.nodes import Node

T = TypeVar("T")

# HDF5 does not say how long its strings and sequences are, so this many rows are looked at.
_SAMPLED_ROWS = 8


def once(load: Callable[[], T]) -> Callable[[], T]:
    """A function that calls ``load`` on first use and keeps the result, however many threads ask."""
    lock, cached = threading.Lock(), cache(load)

    def get() -> T:
        with lock:
            return cached()

    return get


def is_frame(node: Node) -> bool:
    """Whether a group holds a DataFrame or Series of pandas."""
    return node.is_group and node.has_attr("pandas_type")


def stands_alone(node: Node) -> bool:
    """Whether a group is a source of its own kind, and never a part of the group around it."""
    return node.is_store or is_frame(node)


class Reading:
    """What the groups of one file share while they are read."""

    def __init__(self, options: ReadOptions, rules: Rules | None) -> None:
        # A file may have 100,000 groups with the same names.
        self.options = replace(options, declared=lru_cache(maxsize=16)(options.declared))
        self.rules = rules
        if isinstance(options.axis, str):
            raise DataError(
                f"it is no netCDF file, so it has no dimension {quote(options.axis)}, only numbered axes"
            )
        self.axis = options.axis
        self.memory = Memory()
        #: Every dataset that will be read, with its axis of rows.
        self.datasets: list[tuple[DatasetInfo, int]] = []

    def pass_over(self, node: Node) -> None:
        """Leave out a source that lies within a store or DataFrame, if the user has said which to read."""
        if self.options.from_group is None:
            raise DataError(
                f"{node.path} is a source of its own within {node.parent}; name one with --from-group"
            )

    def rows_of(self, node: Node, name: str, axis: int | None = 0) -> DatasetRows:
        stored = describe_dataset(node, name, axis)
        self.datasets.append((stored.datasets[0], stored.axis))
        return DatasetRows(stored, self.memory)


class DatasetRows:
    """The rows of one dataset, as they are stored. Any thread may read them."""

    def __init__(self, stored: Stored, memory: Memory) -> None:
        [info], axis = stored.datasets, stored.axis
        self.stored = stored
        self.dtype = info.dtype
        self.count = info.shape[axis]
        #: The shape of one row.
        self.shape = without_axis(info.shape, axis)
        self.chunk_rows = info.chunks[axis] if info.chunks else 1
        self._open = partial(open_dataset, info, stored.field.name, axis, Memory(memory), verify=True)

    @cached_property
    def _column(self) -> Column:
        return self._open()

    def read(self, rows: slice) -> Array:
        values: Array = self._column.read(np.array([rows.start]), np.array([rows.stop - rows.start]), True)
        return values

    def read_all(self) -> Array:
        return self.read(slice(0, self.count))

    def row_bytes(self) -> int:
        """The size of a row in memory: for strings and sequences, that of the largest in a sample."""
        size = prod(self.shape) * self.dtype.itemsize
        if not self.dtype.hasobject:
            return size
        size += prod(self.shape) * GUESSED_VALUE_BYTES
        if self.count <= 2 * _SAMPLED_ROWS:
            return size
        sample = self._column.read(np.linspace(0, self.count - 1, _SAMPLED_ROWS, dtype=np.int64), None, True)
        return size + max(map(_held_bytes, sample))


def _held_bytes(value: Any) -> int:
    if isinstance(value, bytes):
        return len(value)
    if isinstance(value, np.ndarray | np.void) and value.dtype.hasobject:
        members: Any = value if isinstance(value, np.void) else value.flat
        return sum(map(_held_bytes, members))
    return int(getattr(value, "nbytes", 0))
