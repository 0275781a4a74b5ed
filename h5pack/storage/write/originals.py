"""Compressed chunks that are copied from one store to another as they are, which saves compressing them."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

import numpy as np

from h5pack.schema import Array
from h5pack.storage.codecs import Codec
from h5pack.storage.read.datasets import DatasetInfo
from h5pack.storage.read.index import ChunkIndex
from h5pack.storage.read.memory import Memory
from h5pack.storage.write.encoding import Encoding, StoredChunks


class Original:
    """A compressed dataset of a local store whose rows are being copied. It must stay open until they are."""

    def __init__(self, info: DatasetInfo, name: str, codec: Codec, memory: Memory) -> None:
        self._info = info
        self._codec = codec
        self._index = ChunkIndex([info], name, 0, memory)

    def has_chunks_of(self, encoding: Encoding) -> bool:
        """Whether its chunks are what that encoding makes of their rows."""
        info = self._info
        wanted = encoding.codec, encoding.dtype, encoding.row_shape, encoding.chunk_shape, encoding.filters
        return wanted == (self._codec, info.dtype, info.shape[1:], info.chunks, info.filters)

    def read(self, rows: range, encoding: Encoding, first_row: int) -> list[StoredChunks] | None:
        """The whole chunks of these rows, placed from ``first_row`` on. None if one has skipped a filter."""
        chunk_rows, per_row = encoding.chunk_shape[0], prod(self._info.grid[1:])
        numbers = np.arange(rows.start // chunk_rows * per_row, rows.stop // chunk_rows * per_row)
        addresses, sizes, masks = self._index.look_up(numbers)
        if masks.any() or (addresses <= 0).any():
            return None
        data, offsets = self._info.file.read_ranges(addresses, sizes)
        self._info.file.check()
        return [StoredChunks(encoding.positions(first_row, len(rows)), offsets, data)]


class Copied(NamedTuple):
    """Says that ``values``, the very object, are the rows of an original from ``first_row`` on."""

    values: Array
    original: Original
    first_row: int
