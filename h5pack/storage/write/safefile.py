"""The file object through which HDF5 writes, so that a crash at any point leaves a consistent file."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from typing import Any

from h5pack.storage.journal import (
    PAGE_BYTES,
    Journal,
    read_superblock,
    remove_journal,
    save_journal,
    write_all,
)
from h5pack.units import MIB

# Dirty pages beyond twice this are never left to the kernel, whose own limit can freeze a small machine.
_FLUSH_BYTES = 64 * MIB
# Each system call hands the GIL to a worker and waits to get it back, which costs more than copying a chunk.
_RUN_BYTES = 2 * MIB


class SafeFile:
    """Writes past the last checkpoint go to disk. Writes before it wait in memory for the next one.

    HDF5 cannot cope with an exception from its file, so a failed write is kept in memory too, and `check`
    raises the error later. ``state`` must have been applied to the file.
    """

    def __init__(self, path: str, descriptor: int, state: Journal) -> None:
        self._path = path
        self._descriptor = descriptor
        self._floor = state.floor
        self._size = self._safe_end = state.end
        self._pages = {n: bytearray(page) for n, page in state.pages.items() if n * PAGE_BYTES < state.floor}
        self._pages_at_checkpoint = len(self._pages)
        self._position = 0
        # Adjacent writes that have yet to go to disk: their bytes, how many, and where they belong.
        self._run, self._run_size, self._run_start = memoryview(bytearray(_RUN_BYTES)), 0, 0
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
        self._send_run()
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
        self._send_run()
        view = memoryview(buffer).cast("B")
        view[:] = self._read_disk(self._position, len(view))
        for number, inside, outside in _page_spans(self._position, len(view)):
            if number in self._pages:
                view[outside] = self._pages[number][inside]
        self._position += len(view)
        return len(view)

    def write(self, buffer: Any) -> int:
        data, start = memoryview(buffer).cast("B"), self._position
        self._position += len(data)
        self._size = max(self._size, self._position)
        # The page that straddles the boundary is held whole, so its later bytes go both ways.
        if start < (held_end := self._safe_end + -self._safe_end % PAGE_BYTES):
            self._send_run()
            self._hold(data[: held_end - start], start)
            self._send(data[max(0, self._safe_end - start) :], max(start, self._safe_end))
        elif len(data) > _RUN_BYTES // 8:
            self._send_run()
            self._send(data, start)
        else:
            if start != self._run_start + self._run_size or self._run_size + len(data) > _RUN_BYTES:
                self._send_run()
                self._run_start = start
            self._run[self._run_size : self._run_size + len(data)] = data
            self._run_size += len(data)
        return len(data)

    def _send_run(self) -> None:
        size, self._run_size = self._run_size, 0
        self._send(self._run[:size], self._run_start)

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


def _page_spans(start: int, size: int) -> Iterator[tuple[int, slice, slice]]:
    """Each page that a range touches: its number, and the shared bytes within the page and the range."""
    for number in range(start // PAGE_BYTES, -(-(start + size) // PAGE_BYTES)):
        base = number * PAGE_BYTES
        low, high = max(start, base), min(start + size, base + PAGE_BYTES)
        yield number, slice(low - base, high - base), slice(low - start, high - start)
