"""What the readers of one store remember: tables that loader workers share, and decoded chunks."""

from __future__ import annotations

import mmap
import os
import tempfile
import weakref
from collections import OrderedDict
from contextlib import suppress
from multiprocessing import context
from typing import Any

import numpy as np

from h5pack import system
from h5pack.schema import Array
from h5pack.units import MIB

_KEPT_BYTES = 32 * MIB
_RECENT_BYTES = 16 * MIB


class RecentChunks:
    """The decoded chunks that were last used in part, as the next read may want the rest."""

    def __init__(self) -> None:
        self._chunks: OrderedDict[tuple[object, int], memoryview] = OrderedDict()
        self._nbytes = 0

    def get(self, key: tuple[object, int]) -> memoryview | None:
        return self._chunks.get(key)

    def clear(self) -> None:
        self._chunks.clear()
        self._nbytes = 0

    def put(self, key: tuple[object, int], chunk: memoryview, wanted_bytes: int) -> None:
        """Keep a chunk, forgetting the oldest beyond ``wanted_bytes`` or a larger default."""
        if self._chunks.setdefault(key, chunk) is chunk:
            self._nbytes += len(chunk)
        try:
            while self._nbytes > max(wanted_bytes, _RECENT_BYTES):
                self._nbytes -= len(self._chunks.popitem(last=False)[1])
        except KeyError:  # threads raced, and the count drifted
            self._nbytes = 0


class Memory:
    """A store's tables of chunks, and its budget for decoded chunks.

    Readers `reserve` room while the store is opened, and then `share` lets child processes see the tables.
    The tables start as zeros and take memory only where they are written. Whoever writes a place writes
    the same value, so nothing here needs a lock, which a fork could leave held.
    """

    def __init__(self, parent: Memory | None = None) -> None:
        """With a ``parent``, decoded chunks stay within its budget."""
        self.recent: RecentChunks = RecentChunks() if parent is None else parent.recent
        self._words = 0
        self._keepable_bytes = _KEPT_BYTES if parent is None else 0
        self._descriptor: int | None = None
        self._table: Array | None = None
        self._columns: dict[int, tuple[Array, ...]] = {}

    def reserve(self, words: int) -> slice:
        """The place of a new table of this many int64, to be given to `columns`."""
        self._words += words
        return slice(self._words - words, self._words)

    def may_keep(self, nbytes: int) -> bool:
        """Whether there is room to keep a whole compressed field of this size decoded. If so it is taken."""
        granted = nbytes <= self._keepable_bytes
        if granted:
            self._keepable_bytes -= nbytes
        return granted

    def share(self) -> None:
        """Put the tables in a file without a name, which forked and spawned processes map too."""
        with suppress(OSError):  # each process then has tables of its own
            if hasattr(os, "memfd_create"):
                descriptor = os.memfd_create("h5pack")
            else:
                with tempfile.TemporaryFile() as file:
                    descriptor = os.dup(file.fileno())
            self._attach(descriptor)

    def _attach(self, descriptor: int) -> None:
        self._release = weakref.finalize(self, os.close, descriptor)
        size = 8 * max(self._words, 1)
        system.resize(descriptor, size)
        self._table = np.frombuffer(mmap.mmap(descriptor, size), np.int64)
        self._descriptor = descriptor

    def columns(self, place: slice, count: int) -> tuple[Array, ...]:
        """The room at a place, in columns. Callers must not hold on to them, or `close` frees nothing."""
        if (columns := self._columns.get(place.start)) is None:
            room = np.zeros(place.stop - place.start, np.int64) if self._table is None else self._table[place]
            columns = self._columns.setdefault(place.start, tuple(room.reshape(count, -1)))
        return columns

    def close(self) -> None:
        """Give back the descriptors and the decoded chunks."""
        self.recent.clear()
        self._columns.clear()
        if self._descriptor is not None:
            self._descriptor = self._table = None
            self._release()

    def __getstate__(self) -> dict[str, Any]:
        # A descriptor can be handed only to a process that is being started.
        handed = self._descriptor is not None and context.get_spawning_popen() is not None
        return {
            "words": self._words,
            "descriptor": system.hand_over(self._descriptor or 0) if handed else None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.recent, self._words, self._keepable_bytes = RecentChunks(), state["words"], 0
        self._descriptor, self._table, self._columns = None, None, {}
        if state["descriptor"] is None:
            self.share()
        else:
            self._attach(system.take_over(state["descriptor"]))
