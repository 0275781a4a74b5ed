"""The file object through which HDF5 writes, so that a crash at any point leaves a consistent file."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from h5pack.native.chunks import write_chunks
from h5pack.schema import Array
from h5pack.storage.journal import (
    PAGE_BYTES,
    Journal,
    read_superblock,
    remove_journal,
    save_journal,
    write_all,
)
from h5pack.storage.write.encoding import Encoded
from h5pack.units import MIB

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
    updates its index, and any thread may then `fill` that place.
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

    @property
    def held_bytes(self) -> int:
        """Memory that the next checkpoint would free."""
        return (len(self._pages) - self._pages_at_checkpoint) * PAGE_BYTES

    def check(self) -> None:
        if self._error is not None:
            raise self._error

    def checkpoint(self, *, publish: bool) -> None:
        """Make the present state the one that survives a crash. HDF5 must have closed the file.

        Unless ``publish`` is set, readers go on seeing the file as it was before the first write.
        """
        self.settle()
        self.check()
        if os.fstat(self._descriptor).st_size < self._size:
            os.ftruncate(self._descriptor, self._size)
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

    def settle(self) -> None:
        """Wait for the flush in the background, if there is one."""
        if self._flusher is not None:
            self._flusher.join()

    def reserve(self, write_chunk: Callable[[Any, memoryview], None], chunks: Encoded) -> Array:
        """The address of each chunk, once ``write_chunk`` has given HDF5 a stand-in for it."""
        sizes = (chunks.offsets[1:] - chunks.offsets[:-1]).tolist()
        if max(sizes) > len(self._stand_in):
            self._stand_in = memoryview(_STAND_IN_MARK.ljust(2 * max(sizes)))
        self._reserved = []
        for position, size in zip(chunks.positions, sizes, strict=True):
            write_chunk(position, self._stand_in[:size])
        assert len(self._reserved) == len(sizes)
        return np.array(self._reserved)

    def fill(self, addresses: Array, chunks: Encoded) -> None:
        """Write chunks to the places reserved for them, with one call for all that are neighbours."""
        shifts = addresses - chunks.offsets[:-1]
        gaps = (shifts[1:] != shifts[:-1]).nonzero()[0] + 1
        for first, last in pairwise([0, *gaps.tolist(), len(addresses)]):
            address, (data, checksums) = addresses.item(first), chunks.between(first, last)
            if address >= self._held_end:
                self._chunk_writes.add(partial(self._write_chunks, address, data, checksums), data.nbytes)
                continue
            if checksums is not None:
                data = np.hstack([data, checksums.view(np.uint8).reshape(-1, 4)])
            self._put(data.reshape(-1).data, address)
        self._chunk_writes.run()

    def _write_chunks(self, address: int, data: Array, checksums: Array | None) -> None:
        try:
            write_chunks(self._descriptor, address, data, checksums)
        except OSError as error:
            self._error = self._error or error
        self._flush_behind(data.nbytes)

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
        with self._lock:
            view[:] = self._read_disk(self._position, len(view))
            for number, inside, outside in _page_spans(self._position, len(view)):
                if number in self._pages:
                    view[outside] = self._pages[number][inside]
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
            for number, inside, outside in _page_spans(start, len(data)):
                if number not in self._pages:
                    self._pages[number] = bytearray(self._read_disk(number * PAGE_BYTES, PAGE_BYTES))
                self._pages[number][inside] = data[outside]

    def _read_disk(self, start: int, size: int) -> bytes:
        data = b""
        try:
            while len(data) < size and (
                more := os.pread(self._descriptor, size - len(data), start + len(data))
            ):
                data += more
        except OSError as error:
            self._error = self._error or error
        return data.ljust(size, b"\0")

    def _flush_behind(self, nbytes: int) -> None:
        with self._lock:
            self._dirty_bytes += nbytes
            if self._dirty_bytes >= _FLUSH_BYTES:
                self.settle()
                self._dirty_bytes = 0
                self._flusher = threading.Thread(target=self._sync, name="h5pack-flush")
                self._flusher.start()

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


def _page_spans(start: int, size: int) -> Iterator[tuple[int, slice, slice]]:
    """Each page that a range touches: its number, and the shared bytes within the page and the range."""
    for number in range(start // PAGE_BYTES, -(-(start + size) // PAGE_BYTES)):
        base = number * PAGE_BYTES
        low, high = max(start, base), min(start + size, base + PAGE_BYTES)
        yield number, slice(low - base, high - base), slice(low - start, high - start)
