"""The disk under a file, and going round the page cache to it with direct I/O."""

from __future__ import annotations

import mmap
import os
import random
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from h5pack import system
from h5pack.schema import Array
from h5pack.signals import uninterrupted
from h5pack.units import MIB

T = TypeVar("T")

#: Direct reads and writes start and end at multiples of this, in the file and in memory.
ALIGNMENT = 4096

_MOUNTS = "/proc/self/mountinfo"
# These accept direct I/O, but have no disk to go to.
_IN_MEMORY = {"tmpfs", "ramfs"}
_HUGE_PAGE_BYTES = 2 * MIB
_IDLE_SECONDS = 0.05
_RANDOM = random.SystemRandom()


class Mount(NamedTuple):
    """The type of a file system, such as ``ext4``, and its options. Both are empty if unknown."""

    type: str = ""
    options: frozenset[str] = frozenset()


def find_mount(descriptor: int) -> Mount:
    """The file system that an open file is on."""
    return _read_mount(system.device(descriptor), _MOUNTS)


@cache
def _read_mount(device: str, table: str) -> Mount:
    with suppress(OSError), open(table, errors="replace") as mounts:
        for words in map(str.split, mounts):
            if words[2] == device:
                return Mount(words[words.index("-") + 1], frozenset(words[-1].split(",")))
    return Mount()


def is_in_memory(descriptor: int) -> bool:
    """Whether a file has no disk under it, as in /dev/shm."""
    return find_mount(descriptor).type in _IN_MEMORY


def may_seek(descriptor: int) -> bool:
    """Whether the file's disk says that it has heads to move. Many virtual disks say so too."""
    for disk in (".", ".."):  # a partition has no queue of its own
        with suppress(OSError):
            queue = Path("/sys/dev/block", system.device(descriptor), disk, "queue")
            return (queue / "rotational").read_text() == "1\n"
    return False


def open_direct(descriptor: int, flags: int = os.O_RDONLY) -> int | None:
    """A second descriptor of an open file, for direct I/O. None where that is refused or gains nothing.

    Some file systems refuse only the reads and writes themselves, with ``EINVAL``.
    """
    return None if is_in_memory(descriptor) else system.reopen_direct(descriptor, flags)


def aligned_buffer(nbytes: int) -> Array:
    """Zeroed bytes for direct I/O. They are in huge pages if possible, which a disk takes in one piece."""
    memory = mmap.mmap(-1, nbytes + _HUGE_PAGE_BYTES, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(memory, np.uint8)
    return whole[-whole.ctypes.data % _HUGE_PAGE_BYTES :][:nbytes]


def is_cached(descriptor: int, addresses: range) -> bool:
    """Whether these bytes of a file seem to be in the page cache. True also where that cannot be found out.

    One page stands for all. Asking makes the system fetch it, so it is another one each time.
    """
    return system.is_page_cached(descriptor, _RANDOM.choice(addresses))


class Lanes:
    """Threads that wait for a disk. Calls start in order, up to ``width`` at once.

    A thread ends a moment after the work does, so nothing needs closing.
    """

    def __init__(self, width: int) -> None:
        self._width = width
        self._threads = 0
        self._waiting: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._work_waits = threading.Condition()

    def submit(self, call: Callable[[], T]) -> Future[T]:
        result: Future[T] = Future()
        with self._work_waits:
            self._waiting.append((call, result))
            self._work_waits.notify()
            if self._threads < min(self._width, len(self._waiting)):
                with uninterrupted():
                    threading.Thread(target=self._serve, name="h5pack-disk", daemon=True).start()
                    self._threads += 1
        return result

    def _serve(self) -> None:
        while True:
            with self._work_waits:
                if not self._work_waits.wait_for(lambda: self._waiting, _IDLE_SECONDS):
                    self._threads -= 1
                    return
                call, result = self._waiting.popleft()
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(call())
                except BaseException as error:
                    result.set_exception(error)
            del call, result  # they may hold a file open
