"""From rows to stored chunks: cut, padded, compressed and checksummed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import prod
from operator import itemgetter

import h5py
import numpy as np

from h5pack.native.chunks import fletcher32
from h5pack.schema import Array, DType
from h5pack.storage.codecs import FLETCHER32, Codec

Chunk = tuple[tuple[int, ...], bytes | memoryview]


@dataclass(frozen=True)
class Encoding:
    """Everything a worker needs to turn rows into stored chunks."""

    dtype: DType
    row_shape: tuple[int, ...]
    chunk_shape: tuple[int, ...]
    codec: Codec
    checksum: bool

    @property
    def chunk_bytes(self) -> int:
        return self.dtype.itemsize * prod(self.chunk_shape)

    def create(self, group: h5py.Group, path: str) -> h5py.Dataset:
        """An empty dataset with these chunks and filters. No filter plugin is needed, as HDF5 runs none."""
        properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        properties.set_chunk(self.chunk_shape)
        for number, settings in self.codec.filters(self.dtype.itemsize, self.chunk_bytes):
            properties.set_filter(number, h5py.h5z.FLAG_OPTIONAL, settings)
        if self.checksum:
            properties.set_fletcher32()
        shape = self.row_shape
        return group.create_dataset(
            path, (0, *shape), self.dtype, maxshape=(None, *shape), chunks=self.chunk_shape, dcpl=properties
        )

    def matches(self, dataset: h5py.Dataset) -> bool:
        """Whether chunks encoded this way are right for the dataset. HDF5 would take wrong ones."""
        properties = dataset.id.get_create_plist()
        filters = [properties.get_filter(n)[0] for n in range(properties.get_nfilters())]
        wanted = [number for number, _ in self.codec.filters(self.dtype.itemsize, self.chunk_bytes)]
        found = (dataset.dtype, dataset.maxshape, dataset.chunks, filters)
        return found == (
            self.dtype,
            (None, *self.row_shape),
            self.chunk_shape,
            wanted + [FLETCHER32] * self.checksum,
        )

    def encode(self, pieces: list[Array], first_row: int) -> list[Chunk]:
        """The position and stored bytes of each chunk in a slab, in the order of the rows."""
        chunk_rows, *sides = self.chunk_shape
        corners = list(product(*(range(0, n, side) for n, side in zip(self.row_shape, sides, strict=True))))
        chunks: list[Chunk] = []
        for rows in _regroup(pieces, chunk_rows):
            starts = range(first_row, first_row + len(rows), chunk_rows)
            for corner in corners:
                cut = (slice(at, at + side) for at, side in zip(corner, sides, strict=True))
                stored = self._seal(self._as_chunks(rows[(slice(None), *cut)], len(starts)))
                chunks += zip([(start, *corner) for start in starts], stored, strict=True)
            first_row += len(rows)
        return sorted(chunks, key=itemgetter(0))

    def _as_chunks(self, part: Array, count: int) -> Array:
        """A row of bytes for each chunk."""
        shape = (count * self.chunk_shape[0], *self.chunk_shape[1:])
        if part.shape != shape:
            # HDF5 accepts a short chunk, then shows garbage once the dataset grows.
            padded = np.zeros(shape, self.dtype)
            padded[tuple(map(slice, part.shape))] = part
            part = padded
        return np.ascontiguousarray(part, self.dtype).reshape(count, -1).view(np.uint8)

    def _seal(self, raw: Array) -> list[bytes | memoryview]:
        encoded = [self.codec.encode(chunk, self.dtype.itemsize) for chunk in raw]
        if not self.checksum:
            return encoded
        checksums = np.array([[fletcher32(data)] for data in encoded], "<u4").view(np.uint8)
        if self.codec.compresses:
            return [b"".join((data, tail.data)) for data, tail in zip(encoded, checksums, strict=True)]
        return [chunk.data for chunk in np.concatenate([raw, checksums], axis=1)]  # one copy, without the GIL


def _regroup(pieces: list[Array], size: int) -> Iterator[Array]:
    """The same rows in runs of a multiple of ``size``, but for the last. Only runs that span pieces copy."""
    held: list[Array] = []
    missing = 0
    for piece in pieces:
        if held:
            held.append(piece[:missing])
            piece, missing = piece[missing:], missing - len(held[-1])
            if missing:
                continue
            yield np.concatenate(held)
        rest = len(piece) % size
        if len(piece) > rest:
            yield piece[: len(piece) - rest]
        held, missing = [piece[-rest:]] if rest else [], size - rest
    if held:
        yield np.concatenate(held)
