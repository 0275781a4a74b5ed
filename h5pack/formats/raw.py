"""``--format bytes``: each file, whatever it holds, as one ragged row of uint8."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from h5pack.files.bundle import Bundle
from h5pack.files.source import Source, Stream
from h5pack.formats.options import ReadOptions
from h5pack.formats.rules import Rules
from h5pack.formats.table import Job, Table
from h5pack.schema import Array, Ragged


def read_bytes(source: Source, stream: Stream, options: ReadOptions, rules: Rules | None) -> Iterator[Job]:
    data = source.read_bytes() if stream.compressed else stream.read()
    yield Job(partial(_table, np.frombuffer(data, np.uint8), np.array([0, len(data)])), len(data))


def read_many(files: Bundle, options: ReadOptions, rules: Rules | None) -> tuple[Table, Array]:
    table = _table(files.data[files.offsets[0] : files.offsets[-1]], files.offsets - files.offsets[0])
    return table, np.ones(table.rows, np.int64)


def _table(data: Array, offsets: Array) -> Table:
    return Table(("data",), len(offsets) - 1, {0: Ragged(data, offsets.astype(np.int64))}, one_row=True)
