"""Arrow's own files, also called Feather, and its streams, a block of rows at a time."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import chain, pairwise
from typing import Any

import pyarrow as pa

from h5pack.files.seeking import random_access
from h5pack.files.source import Source, Stream
from h5pack.formats.options import ReadOptions
from h5pack.formats.parquet import batches_table, find_index
from h5pack.formats.rules import Rules
from h5pack.formats.table import Job, block_bytes_for


def read_feather(source: Source, stream: Stream, options: ReadOptions, rules: Rules | None) -> Iterator[Job]:
    """A batch is read whole, as its writer made it, and then cut into blocks."""
    with random_access(source, stream) as file:
        schema, batches = _open(file)
        total = -1
        if schema.pandas_metadata:  # only its index needs the number of rows, which takes a pass of its own
            total, (_, batches) = sum(map(len, batches)), _open(file)
        index, start = find_index(source.path, schema, total, rules), 0
        blocks: Iterator[Any] = chain(chain.from_iterable(map(_blocks, batches)), [None])
        for block, following in pairwise(blocks):
            rows = slice(start, start + len(block))
            last = rows.stop if following is None else -1
            yield Job(partial(batches_table, [block], index, rows, last, options, rules), 2 * block.nbytes)
            start = rows.stop


def _open(file: Any) -> tuple[Any, Iterator[Any]]:
    """The schema of a file or a stream, and its batches from the first on."""
    file.seek(0)
    is_file = file.read(6) == b"ARROW1"
    file.seek(0)
    reader = pa.ipc.open_file(file) if is_file else pa.ipc.open_stream(file)
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader


def _blocks(batch: Any) -> Iterator[Any]:
    batch.validate(full=True)  # Arrow trusts the offsets in the file
    row_bytes = max(batch.get_total_buffer_size() // max(len(batch), 1), 1)
    step = max(block_bytes_for(batch.num_columns) // row_bytes, 1)
    return (batch.slice(start, step) for start in range(0, len(batch), step))
