"""Reading local sources that are not in the page cache: round it, and ahead of their readers.

Filling the cache takes ten times the processor time of a direct read, for bytes that are wanted once.
"""

from __future__ import annotations

import os
import weakref
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from h5pack import system
from h5pack.files.disks import ALIGNMENT, Lanes, aligned_buffer, is_cached, may_seek, open_direct
from h5pack.schema import Array
from h5pack.units import MIB

#: Shorter runs of reads are left to the system.
MIN_RUN_BYTES = MIB
BLOCK_BYTES = 2 * MIB
_MAX_AHEAD_BYTES = 16 * MIB
# All files together read no further ahead once they hold this many blocks.
_MAX_BLOCKS = 24
_PROBE_BYTES = 64 * MIB

# The reads of each disk, by its device number, and the buffers of all.
_disks: dict[int, Lanes] = {}
_spare: deque[Array] = deque(maxlen=_MAX_BLOCKS)
_held: set[int] = set()
system.after_fork(_disks.clear)


class _Block(NamedTuple):
    start: int
    buffer: Array
    #: How many bytes the read gave.
    filled: Future[int]

    def drop(self) -> None:
        """Give the buffer back, as soon as no read is filling it."""
        buffer = self.buffer
        _held.discard(id(buffer))
        self.filled.cancel()
        self.filled.add_done_callback(lambda _: _spare.append(buffer))


class ColdReader:
    """Reads ahead in an open file, while it is read in order and is not cached. For one thread at a time.

    All readers of a disk share one queue. So a disk that seeks serves one stretch of one file at a time.
    """

    def __init__(self, descriptor: int, size: int) -> None:
        self._descriptor = descriptor
        self._size = size
        self._direct = -1
        self._lanes: Lanes | None = None
        self._blocks: deque[_Block] = deque()
        # The bytes that have been read in order so far, and those that `_cold` was found out for.
        self._run = self._probed = range(0)
        self._cold = False

    def read(self, position: int, limit: int) -> Array | None:
        """Some of these bytes, which last until the next call. None if they are to be read the plain way."""
        start = self._run.start if self._run.start <= position <= self._run.stop else position
        self._run = range(start, min(position + limit, self._size))
        while self._blocks and not 0 <= position - self._blocks[0].start < BLOCK_BYTES:
            self._blocks.popleft().drop()
        if not limit or position >= self._size or not (self._blocks or self._is_worth_it(position)):
            return None
        ahead = min(2 * len(self._run), _MAX_AHEAD_BYTES)
        if not self._blocks or len(self._blocks) * BLOCK_BYTES <= ahead // 2:  # in bursts, to save seeks
            self.request(position, position + ahead)
        with suppress(IndexError, OSError):  # a plain read then succeeds, or gives the error
            first, buffer, filled = self._blocks[0]
            if len(data := buffer[position - first : filled.result()][:limit]):
                return data
        self.close()
        return None

    def read_into(self, position: int, buffer: Any) -> int:
        """Like `read`, but into a buffer. Returns the number of bytes, or 0 where `read` gives None."""
        room = np.frombuffer(buffer, np.uint8)
        if (data := self.read(position, len(room))) is None:
            return 0
        room[: len(data)] = data
        return len(data)

    def request(self, position: int, stop: int) -> None:
        """Start reading from ``position``, or from the end of what is under way, to ``stop``."""
        if not self._size or not (lanes := self._lanes or self._open()):
            return
        first = self._blocks[-1].start + BLOCK_BYTES if self._blocks else position - position % ALIGNMENT
        for start in range(first, min(stop, self._size), BLOCK_BYTES):
            if self._blocks and len(_held) >= _MAX_BLOCKS:
                break
            try:
                buffer = _spare.pop()
            except IndexError:
                buffer = aligned_buffer(BLOCK_BYTES)
            _held.add(id(buffer))
            self._blocks.append(_Block(start, buffer, lanes.submit(partial(self._fill, buffer, start))))

    def close(self) -> None:
        """Leave all further reads to the plain way."""
        self._size = 0
        while self._blocks:
            self._blocks.pop().drop()

    def _open(self) -> Lanes | None:
        if (direct := open_direct(self._descriptor)) is None:
            self._size = 0
            return None
        self._direct, device = direct, os.fstat(direct).st_dev
        weakref.finalize(self, os.close, direct)  # a read under way keeps this object, and so the file
        # A second read keeps a disk that seeks from waiting for Python. It is the next one in order.
        self._lanes = _disks.get(device) or _disks.setdefault(device, Lanes(2 if may_seek(direct) else 8))
        return self._lanes

    def _fill(self, buffer: Array, start: int) -> int:
        return system.read_into(self._direct, buffer.data[:BLOCK_BYTES], start)

    def _is_worth_it(self, position: int) -> bool:
        if len(self._run) < MIN_RUN_BYTES:
            return False
        if position not in self._probed:
            self._probed = range(position, min(position + _PROBE_BYTES, self._size))
            # Only the far half tells, as the system has read ahead into the near one.
            self._cold = not is_cached(self._descriptor, self._probed[len(self._probed) // 2 :])
        return self._cold
