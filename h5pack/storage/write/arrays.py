"""Writing one chunked dataset: rows are buffered into slabs of whole chunks, which workers encode."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

import h5py
import numpy as np
from h5py._objects import phil

from h5pack.errors import StoreError
from h5pack.parallel import Queue, Workers
from h5pack.schema import Array
from h5pack.signals import uninterrupted
from h5pack.storage.write.encoding import Chunk, Encoding
from h5pack.units import MIB

# Large enough to hide the cost of a job, small enough to stay in the CPU's cache.
_SLAB_BYTES = 4 * MIB
_MAX_LOOSE_PIECES = 256


class ChunkQueue:
    """Slabs on their way through the workers to the file. They arrive in the order they were put."""

    def __init__(self, workers: Workers, check: Callable[[], None]) -> None:
        self._workers = workers
        self._check = check
        self._queue: Queue[tuple[ArrayWriter, int, list[Chunk]]] = Queue(
            workers.depth, workers.memory_bytes // 8
        )
        self.datasets = 0

    @property
    def slab_bytes(self) -> int:
        return min(_SLAB_BYTES, self._workers.memory_bytes // (8 * self.datasets))

    def put(self, writer: ArrayWriter, pieces: list[Array], start: int, stop: int) -> None:
        future = self._workers.submit(lambda: (writer, stop, writer.encoding.encode(pieces, start)))
        self._queue.put(future, 2 * (stop - start) * writer.row_bytes)
        self.write()

    def write(self, *, drain: bool = False) -> None:
        for writer, stop, chunks in self._queue.ready(drain=drain):
            with uninterrupted():
                writer.store(chunks, stop)
            self._check()


class ArrayWriter:
    """Appends rows to one dataset. It keeps the arrays it is given, so the caller must not change them."""

    def __init__(self, group: h5py.Group, path: str, encoding: Encoding, queue: ChunkQueue) -> None:
        self.encoding = encoding
        self.dataset = group[path] if path in group else encoding.create(group, path)
        if not encoding.matches(self.dataset):
            raise StoreError(
                f"dataset {path} has been changed or repacked by another program, so nothing can be added; "
                "convert the store to a new one, and append to that"
            )
        self.row_bytes = encoding.dtype.itemsize * prod(encoding.row_shape)
        #: Positions of the chunks written as all zeros, which a checksum cannot tell from zeroed ones.
        self.blank_chunks: list[tuple[int, ...]] = []
        self.length = self._sent = len(self.dataset)
        self._queue = queue
        self._pieces: list[Array] = []
        self._loose = 0
        queue.datasets += 1

    def read(self, start: int, stop: int) -> Array:
        """Rows that the file holds."""
        if self.encoding.codec.name == "blosc":
            import hdf5plugin  # noqa: F401
        try:
            return np.asarray(self.dataset[start:stop])
        except OSError as error:
            raise StoreError(
                f"the last rows of {self.dataset.name} are damaged; run `h5pack verify`"
            ) from error

    def reopen(self, length: int, blank_chunks: list[tuple[int, ...]] | None) -> None:
        """Go on from row ``length``, dropping later rows. ``blank_chunks`` is their record, if one is kept.

        The unfinished chunk is read back and deleted, so HDF5 never rewrites one through its own filters.
        """
        chunk_rows = self.encoding.chunk_shape[0]
        start = length - length % chunk_rows
        self._pieces = []
        if start < length:
            last = self.read(start, start + chunk_rows)
            if (
                blank_chunks is not None
                and not any(last.tobytes())
                and start not in {b[0] for b in blank_chunks}
            ):
                raise StoreError(
                    f"the last rows of {self.dataset.name} have been zeroed; run `h5pack verify`"
                )
            self._pieces = [last[: length - start]]
        self.dataset.resize(start, axis=0)
        self.blank_chunks = [position for position in blank_chunks or () if position[0] < start]
        self.length, self._sent = length, start

    def write(self, rows: Array) -> None:
        chunk_rows = self.encoding.chunk_shape[0]
        slab_rows = max(1, self._queue.slab_bytes // (self.row_bytes * chunk_rows)) * chunk_rows
        room = max(0, slab_rows - (self.length - self._sent))
        if len(rows) < room:
            self._hold(rows)
            return
        # Send every whole chunk now, so that only a small copy outlives the caller's array.
        start, whole = 0, len(rows) - (self.length + len(rows)) % chunk_rows
        room += -(self.length + room) % chunk_rows
        while start < whole:
            stop = whole if whole - start < room + slab_rows // 2 else start + room
            self._hold(rows[start:stop])
            self.flush()
            start, room = stop, slab_rows
        self._hold(rows[start:].copy())

    def _hold(self, rows: Array) -> None:
        self._pieces.append(rows)
        self.length += len(rows)
        self._loose += 1
        if self._loose == _MAX_LOOSE_PIECES:  # rows that come one by one would be mostly overhead
            self._pieces[-self._loose :] = [np.concatenate(self._pieces[-self._loose :])]
            self._loose = 0

    def flush(self) -> None:
        """Send the buffered rows on. Unless they fill their last chunk, nothing more can be written."""
        pieces, start = self._pieces, self._sent
        self._pieces, self._sent, self._loose = [], self.length, 0
        if start < self.length:
            self._queue.put(self, pieces, start, self.length)

    def store(self, chunks: list[Chunk], length: int) -> None:
        identifier = self.dataset.id
        identifier.set_extent((length, *self.encoding.row_shape))
        with phil:  # h5py's lock, which before 3.16 its direct chunk calls do not take
            for position, data in chunks:
                identifier.write_direct_chunk(position, data)
        if self.encoding.checksum:
            self.blank_chunks += [position for position, data in chunks if data[-4:] == b"\0\0\0\0"]
