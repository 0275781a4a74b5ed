"""Writing the growing end of a large file round the page cache, with direct I/O.

That takes a fraction of the processor time of buffered writes, and leaves no dirty pages. But direct writes
must be aligned, and HDF5's chunks are not. So the file is put together in memory, in aligned windows.
"""

from __future__ import annotations

import errno
import os
import threading
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from h5pack import system
from h5pack.files.disks import ALIGNMENT, Lanes, aligned_buffer
from h5pack.schema import Array
from h5pack.storage.journal import write_all
from h5pack.storage.write.encoding import Stretch
from h5pack.units import MIB

WINDOW_BYTES = 4 * MIB
_WRITERS = 4
_MAX_QUEUED_WINDOWS = 6
_MAX_LATE_BYTES = 4 * MIB


class Tail:
    """The bytes of a file from ``start`` on, which is the edge of a window. Any thread may use it.

    A window goes to the disk once the file has grown past it and every chunk reserved in it has come.
    Late bytes, mostly nodes of HDF5's indexes, are gathered and written through the ``plain`` descriptor
    while no direct write is under way. After an `error`, all that is not on the disk stays in memory.

    HDF5 calls `write` and `pending` while h5py holds its lock, which any thread may need in order to collect
    garbage. So those two wait for no other thread.
    """

    def __init__(self, direct: int, plain: int, start: int) -> None:
        self.error: OSError | None = None
        self._direct, self._plain = direct, plain
        self._changed = threading.Condition()
        # The windows that are not on the disk yet, by address. Those below `_sent` take no more bytes.
        self._windows: dict[int, Array] = {}
        # The parts of each that have been given out. The rest has the bytes of an earlier window.
        self._used: dict[int, list[tuple[int, int]]] = {}
        self._spare: list[Array] = []
        self._sent = self._end = start
        self._reserved: list[int] = []
        self._lanes = Lanes(_WRITERS)
        self._queued = 0
        self._unplaced: list[tuple[int, Array]] = []
        self._late: list[tuple[int, Array]] = []
        self._late_bytes = 0

    def reserve(self, address: int) -> None:
        """Keep the windows from this address on open for the chunks that `fill` will bring."""
        with self._changed:
            self._place()
            self._reserved.append(address)

    def fill(self, chunks: Stretch) -> None:
        """Copy chunks to the place reserved for them. This waits if the disk is behind."""
        for base, inside, outside in aligned_parts(chunks.address, chunks.nbytes, WINDOW_BYTES):
            with self._changed:
                late = base < self._sent  # HDF5 is using space again that it has freed
                room = np.empty(outside.stop - outside.start, np.uint8) if late else self._room(base, inside)
            chunks.copy_to(room, outside.start)
            with self._changed:
                self._reserved.remove(base + inside.start)
                if outside.stop < chunks.nbytes:
                    self._reserved.append(base + inside.stop)
                if late:
                    self._add_late(base + inside.start, room)
                complete = min([self._end, *self._reserved])
                self._send(complete - complete % WINDOW_BYTES)
                self._changed.wait_for(lambda: self._queued < _MAX_QUEUED_WINDOWS)

    def write(self, data: memoryview, address: int) -> None:
        """Take bytes for which nothing was reserved."""
        self._unplaced.append((address, np.array(data)))

    def pending(self, address: int, size: int) -> list[tuple[int, bytes]]:
        """The bytes of this range that the disk lacks now, by address. Later ones cover earlier ones."""

        def within(pieces: Iterable[tuple[int, Array]]) -> Iterator[tuple[int, bytes]]:
            for start, data in pieces:
                if start < address + size and address < start + len(data):
                    yield (
                        max(address, start),
                        bytes(data[max(0, address - start) : address + size - start].data),
                    )

        # Bytes move on meanwhile, so each place is looked at before the one that they go to.
        unplaced, late = self._unplaced.copy(), self._late.copy()
        copied = list(within(self._windows.copy().items()))
        unwritten = [each for each in copied if each[0] - each[0] % WINDOW_BYTES in self._windows]
        return [*unwritten, *within(late + unplaced)]

    def flush(self) -> None:
        """Write everything. The file may end up to a page too long, and nothing more may be added."""
        with self._changed:
            self._place()
            self._send(self._end + -self._end % ALIGNMENT)
            self._write_late()

    def close(self) -> None:
        """Wait for the windows that have been sent, and drop the rest."""
        with self._changed:
            self._changed.wait_for(lambda: not self._queued)
        os.close(self._direct)

    def _place(self) -> None:
        """Move what `write` has taken to its windows."""
        pieces = self._unplaced.copy()
        for address, data in pieces:
            for base, inside, outside in aligned_parts(address, len(data), WINDOW_BYTES):
                if base < self._sent:
                    self._add_late(base + inside.start, data[outside])
                else:
                    self._room(base, inside)[:] = data[outside]
        del self._unplaced[: len(pieces)]

    def _room(self, base: int, inside: slice) -> Array:
        """That part of a window that has not been sent."""
        if base not in self._windows:
            self._windows[base] = self._spare.pop() if self._spare else aligned_buffer(WINDOW_BYTES)
        self._used.setdefault(base, []).append((inside.start, inside.stop))
        self._end = max(self._end, base + inside.stop)
        return self._windows[base][inside]

    def _send(self, end: int) -> None:
        for base in range(self._sent, end, WINDOW_BYTES):
            self._sent = base + WINDOW_BYTES
            if base in self._windows and self.error is None:
                self._lanes.submit(partial(self._land, base, min(WINDOW_BYTES, end - base)))
                self._queued += 1

    def _land(self, base: int, size: int) -> None:
        """Write a window, with zeros in its gaps, and keep its memory for another."""
        try:
            window, filled = self._windows[base], 0
            for start, stop in (*sorted(self._used.pop(base)), (size, size)):
                window[filled:start], filled = 0, max(filled, stop)
            self._write_window(window.data[:size], base)
            self._spare.append(self._windows.pop(base))
        except OSError as error:
            self.error = self.error or error
        finally:
            with self._changed:
                self._queued -= 1
                self._changed.notify_all()

    def _write_window(self, data: memoryview, address: int) -> None:
        try:
            write_all(self._direct, data, address)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            write_all(self._plain, data, address)  # the file system wants another alignment, or no direct I/O
            os.fsync(self._plain)

    def _add_late(self, address: int, data: Array) -> None:
        self._late.append((address, data))
        self._late_bytes += max(len(data), ALIGNMENT)
        if self._late_bytes >= _MAX_LATE_BYTES:
            self._write_late()

    def _write_late(self) -> None:
        self._changed.wait_for(lambda: not self._queued)
        if self.error is not None:
            return
        try:
            for address, data in self._late:  # a write to part of a page reads it first: ask for all at once
                for edge in (address, address + len(data) - 1):
                    system.request(self._plain, edge, 1)
            for address, data in self._late:
                write_all(self._plain, data.data, address)
            os.fsync(self._plain)
        except OSError as error:
            self.error = error
        else:
            self._late, self._late_bytes = [], 0


def aligned_parts(address: int, size: int, unit: int) -> Iterator[tuple[int, slice, slice]]:
    """Each aligned unit that a range touches: its address, and the bytes they share within each of them."""
    for base in range(address - address % unit, address + size, unit) if size else ():
        low, high = max(address, base), min(address + size, base + unit)
        yield base, slice(low - base, high - base), slice(low - address, high - address)
