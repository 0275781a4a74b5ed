"""Which datasets are read round the page cache, by the threads that read ahead of an epoch.

Filling the cache costs a whole core and gives a third of a disk's speed. That pays only for what stays there.
"""

from __future__ import annotations

import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from math import prod

import numpy as np

from h5pack.files import disks, pagecache
from h5pack.schema import Array, DType
from h5pack.storage.read.datasets import DatasetInfo
from h5pack.storage.read.handle import OpenFile
from h5pack.units import MIB

#: A field's datasets of one kind, such as its offsets, each with its axis of rows.
Kind = Sequence[tuple[DatasetInfo, int]]

# All data stays in the page cache if it fits the first share of its room. Otherwise the smallest datasets
# stay, up to the second share.
_ALL_SHARE, _SOME_SHARE = 0.9, 0.5
# Larger chunks that must be read whole are left to the cache, as several reads in turn want each.
_MAX_CHUNK_BYTES = 2 * MIB
_MAX_SHARED_BYTES = 8 * MIB
_MIN_BUFFER_BYTES = MIB
_MAX_FREE_BUFFERS = 8


class Ahead:
    """What the threads of one plan share: the datasets to read round the cache, and memory to read into."""

    def __init__(self, uncached: frozenset[DatasetInfo]) -> None:
        self.uncached = uncached
        self._free: deque[Array] = deque(maxlen=_MAX_FREE_BUFFERS)
        self._lock = threading.Lock()

    def begin(self) -> None:
        """From now on, this thread reads for the plan."""
        _thread.ahead = self

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Within the block, this thread reads for the plan."""
        before, _thread.ahead = _thread.ahead, self
        try:
            yield
        finally:
            _thread.ahead = before

    def take_buffer(self, nbytes: int) -> Array:
        """Bytes that are used again once nothing refers to them. Fresh pages cost as much as reading does."""
        if nbytes < _MIN_BUFFER_BYTES:
            return np.empty(nbytes, np.uint8)
        with self._lock:
            for _ in range(len(self._free)):
                if nbytes <= len(room := self._free.popleft()) <= 2 * nbytes:
                    break
                self._free.append(room)
            else:
                if self._free:  # so that those of other sizes do not pile up
                    self._free.popleft()
                room = np.empty(nbytes + nbytes // 16, np.uint8)
        buffer = np.frombuffer(room.data, np.uint8, nbytes)  # which every view of it keeps alive
        weakref.finalize(buffer, _give_back, weakref.ref(self._free), room).atexit = False
        return buffer


def _give_back(reference: weakref.ref[deque[Array]], room: Array) -> None:
    """The reference is weak, so that a batch that outlives its epoch keeps no other buffers."""
    if (free := reference()) is not None:
        free.append(room)


class _Thread(threading.local):
    ahead: Ahead | None = None


_thread = _Thread()


def reading_ahead() -> Ahead | None:
    """The plan that this thread reads for, if any."""
    return _thread.ahead


def new_array(shape: tuple[int, ...], dtype: DType) -> Array:
    """`np.empty`, in memory that is used again if this thread reads for a plan."""
    if _thread.ahead is None:
        return np.empty(shape, dtype)
    return _thread.ahead.take_buffer(prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


def choose_uncached(
    files: Iterable[OpenFile], list_kinds: Callable[[], list[tuple[Kind, float]]]
) -> frozenset[DatasetInfo]:
    """The datasets that cannot stay in memory. Each kind comes with the share of it that will be read."""
    room, local = pagecache.room_bytes(), [file for file in files if not file.is_remote]
    if sum(file.size for file in local) <= _ALL_SHARE * room:
        return frozenset()
    on_disk = {file for file in local if not disks.is_in_memory(file.descriptor)}
    kinds = [([each for each in kind if each[0].file in on_disk], share) for kind, share in list_kinds()]
    kinds += [([(info.page_sums, 0) for info, _ in kind if info.page_sums], share) for kind, share in kinds]
    decoded = Counter[OpenFile]()
    for info, _ in (each for kind, _ in kinds for each in kind):
        decoded[info.file] += info.nbytes
    # Only the whole index tells the size of compressed data, but that is no more than the file's.
    shrinking = {file: min(file.size / max(nbytes, 1), 1) for file, nbytes in decoded.items()}
    needs = [share * sum(info.nbytes * shrinking[info.file] for info, _ in kind) for kind, share in kinds]
    if sum(needs) <= _ALL_SHARE * room:
        return frozenset()
    left, uncached = _SOME_SHARE * room, set[DatasetInfo]()
    for number in sorted(range(len(kinds)), key=needs.__getitem__):
        if (left := left - needs[number]) < 0:
            uncached.update(info for info, axis in kinds[number][0] if _suits(info, axis))
    return frozenset(uncached)


def _suits(info: DatasetInfo, axis: int) -> bool:
    """Whether a dataset can be read round the cache without reading much of it again and again."""
    if info.placement is None or info.chunks is None or not info.filters:
        return info.placement is not None
    other_rows_bytes = info.nbytes // info.shape[axis] * (info.chunks[axis] - 1)
    chunk_bytes = prod(info.chunks) * info.dtype.itemsize
    return chunk_bytes <= _MAX_CHUNK_BYTES and other_rows_bytes <= _MAX_SHARED_BYTES
