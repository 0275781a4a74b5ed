"""Writing one chunked dataset: rows are cut into slabs of whole chunks, which workers encode and write."""

from __future__ import annotations

import os
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import TYPE_CHECKING, NamedTuple

import h5py
import numpy as np

from h5pack.bfloat16 import is_bfloat16, to_bits
from h5pack.errors import StoreError
from h5pack.scheduler import Scheduler
from h5pack.schema import Array
from h5pack.storage.chunking import chunks_per_row
from h5pack.storage.codecs import load_plugins
from h5pack.storage.write.encoding import Encoding, Position, StoredChunks, Stretch
from h5pack.storage.write.pages import PageSumWriter
from h5pack.storage.write.safefile import SafeFile
from h5pack.units import KIB, MIB

if TYPE_CHECKING:
    from h5pack.storage.write.originals import Copied, Original

# A slab is large enough to hide the scheduler's overhead, and small enough for the CPU's last cache.
_MIN_SLAB_BYTES = 256 * KIB
_MAX_SLAB_BYTES = 8 * MIB
_MAX_LOOSE_PIECES = 256


class Slabs:
    """Slabs on their way to the file. They are encoded and written side by side, as the scheduler's chores.

    Only their file addresses are assigned in order, so the file's bytes do not depend on who was faster.
    """

    def __init__(self, file: SafeFile, scheduler: Scheduler) -> None:
        self.datasets = 0
        self._file = file
        self._scheduler = scheduler
        self._turn_changed = threading.Condition()
        self._count = self._turn = 0

    @property
    def min_bytes(self) -> int:
        """How much a dataset gathers before it makes a slab."""
        return min(_MIN_SLAB_BYTES, self._scheduler.memory_bytes // (8 * self.datasets))

    def put(self, writer: ArrayWriter, encode: Callable[[], list[StoredChunks]], stop: int) -> None:
        self._scheduler.defer(partial(self._write, self._count, writer, encode, stop))
        self._count += 1

    def finish(self) -> None:
        """Wait until all are in the file. Only then may anything else be asked of HDF5."""
        self._scheduler.finish_chores()
        self._file.check()

    def _write(
        self, number: int, writer: ArrayWriter, encode: Callable[[], list[StoredChunks]], stop: int
    ) -> None:
        encoded: list[StoredChunks] = []
        try:
            encoded = encode()
        finally:
            with self._in_turn(number):
                placed = writer.index(encoded, stop, self._file)
        self._file.fill(placed)
        self._file.check()

    @contextmanager
    def _in_turn(self, number: int) -> Iterator[None]:
        with self._turn_changed:
            self._turn_changed.wait_for(lambda: self._turn == number)
        try:
            yield
        finally:
            with self._turn_changed:
                self._turn += 1
                self._turn_changed.notify_all()


class _Copying(NamedTuple):
    """From ``start`` on, row ``n`` is the original's row ``n + shift``, in chunks that are encoded alike."""

    original: Original
    shift: int
    start: int


class ArrayWriter:
    """Appends rows to one dataset. It keeps the arrays it is given, so the caller must not change them."""

    def __init__(self, group: h5py.Group, path: str, encoding: Encoding, slabs: Slabs) -> None:
        if encoding.codec.name == "blosc" and "HDF5_PLUGIN_PATH" in os.environ:
            load_plugins()  # before HDF5 loads what is there
        self.encoding = encoding
        self.dataset = group[path] if path in group else encoding.create(group, path)
        if not encoding.matches(self.dataset):
            raise StoreError(
                f"dataset {path} has been changed or repacked by another program, so nothing can be added; "
                "convert the store to a new one, and append to that"
            )
        self.row_bytes = encoding.dtype.itemsize * prod(encoding.row_shape)
        #: Positions of the chunks written as all zeros, which a checksum cannot tell from zeroed ones.
        self.blank_chunks: list[Position] = []
        pages = encoding.pages_per_chunk
        self.page_sums = PageSumWriter(group, path, pages) if pages > 1 else None
        self.length = self._sent = len(self.dataset)
        self._slabs = slabs
        self._pieces: list[Array] = []
        self._loose = 0
        self._copying: _Copying | None = None
        slabs.datasets += 1

    def read(self, start: int, stop: int) -> Array:
        """Rows that the file holds."""
        if self.encoding.codec.name == "blosc":
            load_plugins()
        try:
            rows = np.asarray(self.dataset[start:stop])
        except OSError as error:
            raise StoreError(
                f"the last rows of {self.dataset.name} are damaged; run `h5pack verify`"
            ) from error
        return to_bits(rows) if is_bfloat16(self.encoding.dtype) else rows

    def reopen(self, length: int, blank_chunks: list[Position] | None) -> None:
        """Go on from row ``length``, dropping later rows. ``blank_chunks`` is their record, if one is kept.

        The unfinished chunk is read back and deleted, so HDF5 never rewrites one through its own filters.
        """
        chunk_rows = self.encoding.chunk_shape[0]
        start = length - length % chunk_rows
        self._pieces, self._copying = [], None
        if start < length:
            last = self.read(start, start + chunk_rows)
            may_be_blank = blank_chunks is None or any(position[0] == start for position in blank_chunks)
            if not (may_be_blank or any(last.tobytes())):
                raise StoreError(
                    f"the last rows of {self.dataset.name} have been zeroed; run `h5pack verify`"
                )
            self._pieces = [last[: length - start]]
        self.dataset.resize(start, axis=0)
        self.blank_chunks = [position for position in blank_chunks or () if position[0] < start]
        self.length, self._sent = length, start
        if self.page_sums is not None:
            tiles = chunks_per_row(self.encoding.row_shape, self.encoding.chunk_shape)
            self.page_sums.reopen(start // chunk_rows * tiles)

    def write(self, rows: Array, copied: Copied | None = None) -> None:
        """Queue the whole chunks for writing once they fill a slab, and buffer a copy of the other rows."""
        self._copying = copied and self._follow(copied)
        chunk_rows, first, end = self.encoding.chunk_shape[0], self.length, self.length + len(rows)
        whole = end - end % chunk_rows
        nbytes = (whole - self._sent) * self.row_bytes
        if nbytes and nbytes >= self._slabs.min_bytes:
            chunks = (whole - self._sent) // chunk_rows
            step = -(-chunks // min(chunks, -(-nbytes // _MAX_SLAB_BYTES))) * chunk_rows
            for stop in (*range(self._sent + step, whole, step), whole):
                self._hold(rows[self.length - first : stop - first])
                self.flush()
        if self.length < end:
            self._hold(rows[self.length - first :].copy())

    def _follow(self, copied: Copied) -> _Copying | None:
        """How the next rows lie in their original, unless they are cut or encoded differently there."""
        original, shift = copied.original, copied.first_row - self.length
        if self._copying and self._copying[:2] == (original, shift):
            return self._copying
        alike = shift % self.encoding.chunk_shape[0] == 0 and original.has_chunks_of(self.encoding)
        return _Copying(original, shift, self.length) if alike else None

    def _hold(self, rows: Array) -> None:
        self._pieces.append(rows)
        self.length += len(rows)
        self._loose += 1
        if self._loose == _MAX_LOOSE_PIECES:  # rows that come one by one would be mostly overhead
            self._pieces[-self._loose :] = [np.concatenate(self._pieces[-self._loose :])]
            self._loose = 0

    def flush(self) -> None:
        """Queue the buffered rows. Unless they fill their last chunk, nothing more can be written."""
        pieces, start = self._pieces, self._sent
        self._pieces, self._sent, self._loose = [], self.length, 0
        if start < self.length:
            rows = range(start, self.length)
            self._slabs.put(self, partial(self._encode, pieces, rows, self._copying), self.length)

    def _encode(self, pieces: list[Array], rows: range, copying: _Copying | None) -> list[StoredChunks]:
        """The chunks of a slab. They are taken from an original that has them all."""
        if copying and copying.start <= rows.start and rows.stop % self.encoding.chunk_shape[0] == 0:
            there = range(rows.start + copying.shift, rows.stop + copying.shift)
            if encoded := copying.original.read(there, self.encoding, rows.start):
                return encoded
        return self.encoding.encode(pieces, rows.start)

    def index(self, encoded: list[StoredChunks], length: int, file: SafeFile) -> list[Stretch]:
        """Grow the dataset to ``length``, enter these chunks in its index, and give their places."""
        identifier = self.dataset.id
        identifier.set_extent((length, *self.encoding.row_shape))
        for chunks in encoded:
            if chunks.checksums is not None and not chunks.checksums.all():
                self.blank_chunks += [chunks.positions[n] for n in np.flatnonzero(chunks.checksums == 0)]
            if self.page_sums is not None and chunks.page_sums is not None:
                # A chunk that is not full gets none, as releases before 2.0 fill it and leave the sums.
                full = bisect_left(chunks.positions, (length - length % self.encoding.chunk_shape[0],))
                self.page_sums.add(chunks.page_sums[:full])
        return [each for chunks in encoded for each in file.reserve(identifier.write_direct_chunk, chunks)]
