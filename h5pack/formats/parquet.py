"""Parquet files, a batch of rows at a time."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from h5pack.files.seeking import random_access
from h5pack.files.source import Source, Stream
from h5pack.formats.arrow import from_arrow
from h5pack.formats.columns import INDEX_NAME, Columns, offer_index, wants_index
from h5pack.formats.objects.records import add_cells
from h5pack.formats.options import ReadOptions
from h5pack.formats.rules import Rules
from h5pack.formats.table import BLOCK_BYTES, Job, Table

# Each column of a batch costs some microseconds, which this many bytes of it outweigh.
_LEAST_COLUMN_BYTES = 4096
_MOST_BATCH_BYTES = 16 * BLOCK_BYTES


@dataclass(frozen=True)
class _Index:
    """The row labels that pandas noted: stored columns, or a range that is only described."""

    stored: tuple[str, ...] = ()
    range_name: str | None = None
    start: int = 0
    step: int = 1


def read_parquet(source: Source, stream: Stream, options: ReadOptions, rules: Rules | None) -> Iterator[Job]:
    with random_access(source, stream) as file:
        parquet = pq.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True)
        index, total, start = _find_index(parquet.schema_arrow, rules), parquet.metadata.num_rows, 0
        for group in range(parquet.num_row_groups):
            rows = _batch_rows(parquet.metadata.row_group(group))
            for batch in parquet.iter_batches(rows, row_groups=[group], use_threads=False):
                last = start + len(batch) == total
                yield Job(partial(_table, batch, index, start, last, options, rules), 2 * batch.nbytes)
                start += len(batch)
        if start != total:
            raise ValueError(f"it has {start} rows, but says {total}")


def _batch_rows(group: Any) -> int:
    values = sum(group.column(column).num_values for column in range(group.num_columns))
    wanted = min(max(BLOCK_BYTES, _LEAST_COLUMN_BYTES * group.num_columns), _MOST_BATCH_BYTES)
    return max(1, int(group.num_rows * wanted // max(group.total_byte_size, 8 * values, 1)))


def _find_index(schema: Any, rules: Rules | None) -> _Index:
    described = json.loads((schema.metadata or {}).get(b"pandas", b"{}")).get("index_columns", [])
    if stored := tuple(name for name in described if isinstance(name, str) and name in schema.names):
        return _Index(stored)
    for entry in described:
        if isinstance(entry, dict) and (
            entry["name"] is not None or entry["step"] != 1 or wants_index(rules)
        ):
            name = INDEX_NAME if entry["name"] is None else str(entry["name"])
            return _Index((), name, entry["start"], entry["step"])
    return _Index()


def _leaves(name: str, array: Any) -> Iterator[tuple[str, Any]]:
    if not pa.types.is_struct(array.type):
        yield name, array
        return
    for field, child in zip(array.type, array.flatten(), strict=True):
        yield from _leaves(f"{name}.{field.name}", child)


def _table(
    batch: Any, index: _Index, start: int, last: bool, options: ReadOptions, rules: Rules | None
) -> Table:
    batch.validate()
    labels: list[tuple[str, Any]] = []
    leaves: list[tuple[str, Any]] = []
    for name, array in zip(batch.schema.names, batch.columns, strict=True):
        if name not in index.stored:
            leaves.extend(_leaves(name, array))
            continue
        if unnamed := re.fullmatch(r"__index_level_(\d+)__", name):
            name = INDEX_NAME if len(index.stored) == 1 else f"level_{unnamed[1]}"
        labels.append((name, array))
    if index.range_name is not None:
        labels.append((index.range_name, index.start + index.step * np.arange(start, start + len(batch))))
    taken = {name for name, _ in leaves}
    leaves[:0] = [(f"{name}_" if name in taken else name, array) for name, array in labels]

    columns = Columns([name for name, _ in leaves], len(batch), options, rules)
    holds_gil = False
    for position, (name, array) in enumerate(leaves):
        if position in columns.dropped:
            continue
        values = array if isinstance(array, np.ndarray) else from_arrow(array, name)
        if values is None:
            holds_gil = True
            add_cells(columns, position, array.to_pylist(), options)
        else:
            columns.add(position, values)
    table = columns.table(index=range(len(labels)))
    table.ends_object, table.holds_gil = last, holds_gil
    return offer_index(table, rules)
