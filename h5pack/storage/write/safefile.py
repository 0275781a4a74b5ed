"""The file object through which HDF5 writes, so that a crash at any point leaves a consistent file."""

from __future__ import annotations

import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from h5pack import system
from h5pack.files.disks import open_direct
from h5pack.native.chunks import write_chunks
from h5pack.storage.journal import (
    PAGE_BYTES,
    Journal,
    read_superblock,
    remove_journal,
    save_journal,
    write_all,
)
from h5pack.storage.write import tail
from h5pack.storage.write.encoding import StoredChunks, Stretch
from h5pack.units import MIB

# This much goes through the page cache before direct writes begin, so a small store is there for its reader.
CACHED_BYTES = 32 * MIB
# Start an fsync after this many bytes. The kernel's own limit on dirty pages can freeze a small machine.
_FLUSH_BYTES = 64 * MIB
_MAX_QUEUED_BYTES = 16 * MIB
# How a stand-in for a chunk begins. Nothing else that HDF5 writes does.
_STAND_IN_MARK = b"\xe7h5pack\x9d"


class SafeFile:
    """New bytes go to disk. Changes to bytes of the last checkpoint wait in memory for the next one.

    HDF5 cannot cope with an exception from its file, so a failed write is kept in memory too, and `check`
    raises the error later. ``state`` must have been applied to the file.

    Chunks do not pass through HDF5. It is given a stand-in of the same size, for which it finds a place and
    updates its index, and any thread may then `fill` that place. The end of a large file is written by a
    `Tail`, where the file system has direct I/O.
    """

    def __init__(self, path: str, descriptor: int, state: Journal) -> None:
        self._path = path
        self._descriptor = descriptor
        self._floor = state.floor
        self._size = self._safe_end = state.end
        self._pages = {n: bytearray(page) for n, page in state.pages.items() if n * PAGE_BYTES < state.floor}
        self._pages_at_checkpoint = len(self._pages)
        self._position = 0
        self._stand_in = memoryview(_STAND_IN_MARK)
        self._reserved: list[int] = []
        self._chunk_writes = _WriteQueue()
        self._lock = threading.RLock()
        self._error: OSError | None = None
        self._dirty_bytes = 0
        self._flusher: threading.Thread | None = None
        self._tail: tail.Tail | None = None
        self._cached_end = os.fstat(descriptor).st_size + CACHED_BYTES
        self._place_tail()

    @property
    def size(self) -> int:
        return self._size

    @property
    def held_bytes(self) -> int:
        """Memory that the next checkpoint would free."""
        return (len(self._pages) - self._pages_at_checkpoint) * PAGE_BYTES

    def check(self) -> None:
        if error := self._error or (self._tail and self._tail.error):
            raise error

    def checkpoint(self, *, publish: bool) -> None:
        """Make the present state the one that survives a crash. HDF5 must have closed the file.

        Unless ``publish`` is set, readers go on seeing the file as it was before the first write.
        """
        if self._tail is not None:
            self._tail.flush()
        self.stop()
        self.check()
        if os.fstat(self._descriptor).st_size < self._size:
            system.resize(self._descriptor, self._size)
        os.fsync(self._descriptor)
        floor = 0 if publish else self._floor
        pages = {number: bytes(page) for number, page in self._pages.items()}
        journal = Journal(floor, max(self._size, floor), read_superblock(self._descriptor)[1], pages)
        # Even without pages, a journal tells `Output.resume` that the file reached a checkpoint.
        if pages or not publish:
            save_journal(self._path, journal)
        journal.apply(self._descriptor)
        if publish:
            remove_journal(self._path)
        self._floor, self._safe_end = floor, journal.end
        self._pages = {n: page for n, page in self._pages.items() if n * PAGE_BYTES < floor}
        self._pages_at_checkpoint = len(self._pages)
        self._place_tail()

    def stop(self) -> None:
        """Wait for the work in the background, and drop the tail with all that it has not written."""
        self._join_flusher()
        if (ended := self._tail) is not None:
            self._tail, self._tail_start = None, sys.maxsize
            ended.close()
            self._error = self._error or ended.error

    def reserve(self, write_chunk: Callable[[Any, memoryview], None], chunks: StoredChunks) -> list[Stretch]:
        """The chunks with their addresses, once ``write_chunk`` has given HDF5 a stand-in for each."""
        sizes = (chunks.offsets[1:] - chunks.offsets[:-1]).tolist()
        if max(sizes) > len(self._stand_in):
            self._stand_in = memoryview(_STAND_IN_MARK.ljust(2 * max(sizes)))
        self._reserved = []
        for position, size in zip(chunks.positions, sizes, strict=True):
            write_chunk(position, self._stand_in[:size])
        assert len(self._reserved) == len(sizes)
        placed = []
        for stretch in chunks.placed(np.array(self._reserved)):
            if (end := self._tail_for(stretch.address + stretch.nbytes)) is not None:
                if (before := self._tail_start - stretch.address) > 0:
                    stored = stretch.stored()
                    placed.append(Stretch(stretch.address, stored[:before]))
                    stretch = Stretch(self._tail_start, stored[before:])
                end.reserve(stretch.address)
            placed.append(stretch)
        return placed

    def fill(self, placed: list[Stretch]) -> None:
        """Write chunks to the places reserved for them."""
        for stretch in placed:
            if self._tail is not None and stretch.address >= self._tail_start:
                self._tail.fill(stretch)
            elif stretch.address >= self._held_end:
                self._chunk_writes.add(partial(self._write_chunks, stretch), stretch.nbytes)
            else:
                self._put(stretch.stored().data, stretch.address)
        self._chunk_writes.run()

    def _write_chunks(self, stretch: Stretch) -> None:
        try:
            write_chunks(self._descriptor, *stretch)
        except OSError as error:
            self._error = self._error or error
        self._flush_behind(stretch.nbytes)

    def _place_tail(self) -> None:
        start = max(self._size, self._cached_end)
        self._tail_start = start + -start % tail.WINDOW_BYTES

    def _tail_for(self, end: int) -> tail.Tail | None:
        """The tail, if bytes that end here reach into it. The first that do open it."""
        if end > self._tail_start and self._tail is None:
            direct = open_direct(self._descriptor, os.O_WRONLY)
            if direct is None:
                self._tail_start = sys.maxsize
            else:
                self._tail = tail.Tail(direct, self._descriptor, self._tail_start)
        return self._tail if end > self._tail_start else None

    @property
    def _held_end(self) -> int:
        """Writes below this offset are held: the last checkpoint's end, rounded up to a whole page."""
        return self._safe_end + -self._safe_end % PAGE_BYTES

    # What h5py calls.

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (self._size if whence == os.SEEK_END else 0)
        return self._position

    def tell(self) -> int:
        return self._position

    def truncate(self, size: int) -> int:
        self._size = size
        return size

    def flush(self) -> None:
        """Only a checkpoint makes anything durable."""

    def read(self, size: int) -> bytes:
        buffer = bytearray(size)
        self.readinto(buffer)
        return bytes(buffer)

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        start, size = self._position, len(view)
        pending = self._tail.pending(start, size) if self._tail else []  # before they can reach the disk
        with self._lock:
            view[:] = self._read_disk(start, size)
            for base, inside, outside in tail.aligned_parts(start, size, PAGE_BYTES):
                if page := self._pages.get(base // PAGE_BYTES):
                    view[outside] = page[inside]
        for address, data in pending:
            view[address - start :][: len(data)] = data
        self._position += len(view)
        return len(view)

    def write(self, buffer: Any) -> int:
        data, start = memoryview(buffer), self._position
        self._position = end = start + data.nbytes
        if end > self._size:
            self._size = end
        if data[: len(_STAND_IN_MARK)].tobytes() == _STAND_IN_MARK:
            self._reserved.append(start)
        else:
            self._put(data.cast("B"), start)
        return end - start

    def _put(self, data: memoryview, start: int) -> None:
        if (end := self._tail_for(start + len(data))) is not None:
            before = max(0, self._tail_start - start)
            end.write(data[before:], start + before)
            data = data[:before]
        if start < self._held_end:
            self._hold(data[: self._held_end - start], start)
        self._send(data[max(0, self._safe_end - start) :], max(start, self._safe_end))

    def _send(self, data: memoryview, start: int) -> None:
        if self._error is None:
            try:
                write_all(self._descriptor, data, start)
                self._flush_behind(len(data))
                return
            except OSError as error:
                self._error = error
        self._hold(data, start)

    def _hold(self, data: memoryview, start: int) -> None:
        with self._lock:
            for base, inside, outside in tail.aligned_parts(start, len(data), PAGE_BYTES):
                if (number := base // PAGE_BYTES) not in self._pages:
                    self._pages[number] = bytearray(self._read_disk(base, PAGE_BYTES))
                self._pages[number][inside] = data[outside]

    def _read_disk(self, start: int, size: int) -> bytes:
        data = b""
        try:
            while len(data) < size and (
                more := system.read_at(self._descriptor, size - len(data), start + len(data))
            ):
                data += more
        except OSError as error:
            self._error = self._error or error
        return data.ljust(size, b"\0")

    def _flush_behind(self, nbytes: int) -> None:
        with self._lock:
            self._dirty_bytes += nbytes
            if self._dirty_bytes >= _FLUSH_BYTES:
                self._join_flusher()
                self._dirty_bytes = 0
                self._flusher = threading.Thread(target=self._sync, name="h5pack-flush")
                self._flusher.start()

    def _join_flusher(self) -> None:
        if self._flusher is not None:
            self._flusher.join()

    def _sync(self) -> None:
        try:
            os.fsync(self._descriptor)
        except OSError as error:
            self._error = self._error or error


class _WriteQueue:
    """Writes that one thread at a time makes, for all. The others go back to their work.

    Linux lets one thread at a time write to a file, and a second one would only spin.
    """

    def __init__(self) -> None:
        self._writes: deque[tuple[Callable[[], None], int]] = deque()
        self._nbytes = 0
        self._running = False
        self._changed = threading.Condition()

    def add(self, write: Callable[[], None], nbytes: int) -> None:
        with self._changed:
            self._writes.append((write, nbytes))
            self._nbytes += nbytes

    def run(self) -> None:
        """Make the waiting writes, unless another thread is doing so and is not far behind."""
        with self._changed:
            self._changed.wait_for(lambda: not self._running or self._nbytes <= _MAX_QUEUED_BYTES)
            while self._writes and not self._running:
                self._running, (write, nbytes) = True, self._writes.popleft()
                self._changed.release()
                try:
                    write()
                finally:
                    self._changed.acquire()
                    self._running = False
                    self._nbytes -= nbytes
                    self._changed.notify_all()
