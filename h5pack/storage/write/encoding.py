"""From rows to stored chunks: cut, padded, compressed and checksummed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise, product
from math import prod
from typing import NamedTuple

import h5py
import numpy as np

from h5pack.bfloat16 import is_bfloat16
from h5pack.native.chunks import fletcher32_pages, fletcher32_rows
from h5pack.schema import Array, DType
from h5pack.storage.chunking import page_bytes
from h5pack.storage.codecs import FLETCHER32, Codec
from h5pack.storage.format import dtype_in_file, hdf5_bfloat16
from h5pack.units import KIB

#: The first element of a chunk.
Position = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class StoredChunks:
    """Chunks as the file stores them. Laid end to end, chunk ``i`` would begin at ``offsets[i]``."""

    positions: list[Position]
    offsets: Array
    #: The bytes of compressed chunks end to end, or a row of bytes for each uncompressed one.
    data: Array
    #: The checksum of each uncompressed chunk. It is kept apart, so that the rows need not be copied.
    checksums: Array | None = None
    #: A row for each of those chunks, with the checksums of its pages if it has several.
    page_sums: Array | None = None

    def placed(self, addresses: Array) -> Iterator[Stretch]:
        """The chunks at these addresses, with neighbours together."""
        shifts = addresses - self.offsets[:-1]
        gaps = (shifts[1:] != shifts[:-1]).nonzero()[0] + 1
        for first, last in pairwise([0, *gaps.tolist(), len(addresses)]):
            part = slice(*self.offsets[[first, last]]) if self.data.ndim == 1 else slice(first, last)
            checksums = None if self.checksums is None else self.checksums[part]
            yield Stretch(addresses.item(first), self.data[part], checksums)


class Stretch(NamedTuple):
    """Chunks that lie end to end in the file. If there are checksums, each follows its row of ``data``."""

    address: int
    data: Array
    checksums: Array | None = None

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + (0 if self.checksums is None else self.checksums.nbytes)

    def stored(self) -> Array:
        """The bytes as the file has them."""
        out = np.empty(self.nbytes, np.uint8)
        self.copy_to(out, 0)
        return out

    def copy_to(self, out: Array, skip: int) -> None:
        """Fill ``out`` with the bytes as the file has them, leaving out the first ``skip``."""
        if self.checksums is None:
            out[:] = self.data.reshape(-1)[skip : skip + len(out)]
            return
        size, sums = self.data.shape[1], self.checksums.view(np.uint8).reshape(-1, 4)
        step = size + 4
        first, last = -(-skip // step), (skip + len(out)) // step
        if first < last:
            whole = out[first * step - skip : last * step - skip].reshape(-1, step)
            whole[:, :size], whole[:, size:] = self.data[first:last], sums[first:last]
        for cut in {first - 1, last} - {-1, len(sums)}:
            for part, at in ((self.data[cut], cut * step - skip), (sums[cut], cut * step + size - skip)):
                shared = part[max(0, -at) : max(0, len(out) - at)]
                out[max(0, at) :][: len(shared)] = shared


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

    @property
    def pages_per_chunk(self) -> int:
        """How many parts of a chunk can be read and checked on their own."""
        if self.codec.compresses or not self.checksum:
            return 1
        return -(-self.chunk_bytes // page_bytes(self.chunk_shape, self.dtype.itemsize))

    @property
    def filters(self) -> tuple[int, ...]:
        """The numbers of the HDF5 filters, in order."""
        numbers = tuple(number for number, _ in self.codec.filters(self.dtype.itemsize, self.chunk_bytes))
        return (*numbers, FLETCHER32) if self.checksum else numbers

    def positions(self, first_row: int, rows: int) -> list[Position]:
        """The chunks of so many rows from a chunk's edge, in order."""
        ends = first_row + rows, *self.row_shape
        return list(product(*map(range, (first_row, *(0 for _ in self.row_shape)), ends, self.chunk_shape)))

    @property
    def _cuts_rows_evenly(self) -> bool:
        """Whether each chunk is a contiguous piece of one row, with no padding."""
        axis = next((axis for axis, side in enumerate(self.chunk_shape[1:]) if side > 1), 0)
        whole_beyond = self.chunk_shape[axis + 2 :] == self.row_shape[axis + 1 :]
        return (
            self.chunk_shape[0] == 1
            and whole_beyond
            and not self.row_shape[axis] % self.chunk_shape[axis + 1]
        )

    def create(self, group: h5py.Group, path: str) -> h5py.Dataset:
        """An empty dataset with these chunks and filters. No filter plugin is needed, as HDF5 runs none."""
        properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        properties.set_chunk(self.chunk_shape)
        for number, settings in self.codec.filters(self.dtype.itemsize, self.chunk_bytes):
            properties.set_filter(number, h5py.h5z.FLAG_OPTIONAL, settings)
        if self.checksum:
            properties.set_fletcher32()
        dtype = h5py.Datatype(hdf5_bfloat16()) if is_bfloat16(self.dtype) else self.dtype
        shape = self.row_shape
        dataset = group.create_dataset(
            path, (0, *shape), dtype, maxshape=(None, *shape), chunks=self.chunk_shape, dcpl=properties
        )
        if self.codec.name == "blosc":
            # HDF5 leaves no room for the filter's name, yet writes it if the plugin loads before a flush.
            dataset.flush()
        return dataset

    def matches(self, dataset: h5py.Dataset) -> bool:
        """Whether chunks encoded this way are right for the dataset. HDF5 would take wrong ones."""
        properties = dataset.id.get_create_plist()
        filters = tuple(properties.get_filter(n)[0] for n in range(properties.get_nfilters()))
        found = (dtype_in_file(dataset), dataset.maxshape, dataset.chunks, filters)
        return found == (self.dtype, (None, *self.row_shape), self.chunk_shape, self.filters)

    def encode(self, pieces: list[Array], first_row: int) -> list[StoredChunks]:
        """The chunks of rows that begin at a chunk's edge, in the order of the rows."""
        chunk_rows, encoded = self.chunk_shape[0], []
        for rows in _regroup(pieces if chunk_rows > 1 else _without_gaps(pieces), chunk_rows):
            positions = self.positions(first_row, len(rows))
            if self.chunk_shape[1:] == self.row_shape or self._cuts_rows_evenly:
                encoded.append(self._pad_and_encode(rows, positions))
            else:
                for position in positions:
                    spans = zip((position[0] - first_row, *position[1:]), self.chunk_shape, strict=True)
                    part = rows[tuple(slice(at, at + side) for at, side in spans)]
                    encoded.append(self._pad_and_encode(part, [position]))
            first_row += len(rows)
        return encoded

    def _pad_and_encode(self, values: Array, positions: list[Position]) -> StoredChunks:
        shape = (len(positions) * self.chunk_shape[0], *self.chunk_shape[1:])
        if values.size != prod(shape):
            # HDF5 accepts a short chunk, then shows garbage once the dataset grows.
            padded = np.zeros(shape, self.dtype)
            padded[tuple(map(slice, values.shape))] = values
            values = padded
        raw = np.ascontiguousarray(values, self.dtype).reshape(len(positions), -1).view(np.uint8)
        if self.codec.compresses:
            stored, offsets = self.codec.encode_chunks(raw, self.dtype.itemsize, self.checksum)
            return StoredChunks(positions, offsets, stored)
        offsets = np.arange(len(raw) + 1) * (self.chunk_bytes + (4 if self.checksum else 0))
        if self.pages_per_chunk > 1:
            sums = fletcher32_pages(raw, page_bytes(self.chunk_shape, self.dtype.itemsize))
            return StoredChunks(positions, offsets, raw, *sums)
        return StoredChunks(positions, offsets, raw, fletcher32_rows(raw) if self.checksum else None)


def _without_gaps(pieces: list[Array]) -> Iterator[Array]:
    """Split pieces of large rows with gaps between them, as from a bundle, into rows. That saves a copy."""
    for piece in pieces:
        has_gaps = len(piece) and piece[0].flags.c_contiguous and not piece.flags.c_contiguous
        if has_gaps and piece[0].nbytes >= 256 * KIB:
            yield from piece[:, None]
        else:
            yield piece


def _regroup(pieces: Iterable[Array], size: int) -> Iterator[Array]:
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
