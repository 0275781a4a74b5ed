"""The disk cache of remote stores: one sparse file for each version of an object, shared by all processes.

An entry holds the object's pages at their own addresses, then a checksum for each page, then a byte for
each that says whether it is *trusted*: written or checked since the entry was last without a reader. So a
kill, a power cut or damage costs only the pages that it touched. Pages are never removed from an entry, as
a reader would see zeros.
"""

from __future__ import annotations

import errno
import hashlib
import os
import shutil
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import numpy as np

from h5pack import system
from h5pack.errors import StoreError, UsageError
from h5pack.files.remote.clients import File
from h5pack.files.urls import unsigned_parameters
from h5pack.native.chunks import fletcher32_rows
from h5pack.schema import Array, spans
from h5pack.units import KIB, parse_size

PAGE_BYTES = 16 * KIB

_SUFFIX = ".pages"
_POLL_SECONDS = 0.01


@dataclass(frozen=True)
class DiskCache:
    """A folder of cached objects. Without ``limit_bytes`` they may fill half of its disk's room."""

    folder: str
    limit_bytes: int | None
    #: Whether the user named the folder, and so wants to hear if it cannot be used.
    chosen: bool

    @classmethod
    def choose(cls, cache: str | os.PathLike[str] | bool | None, size: str | int | None) -> DiskCache | None:
        """The cache that the arguments of `h5pack.open` ask for."""
        limit_bytes = None if size is None else parse_size(size, "cache_size=")
        if cache is False:
            return None
        if cache is None or cache is True:
            named = os.environ.get("H5PACK_CACHE")
        elif isinstance(cache, str | os.PathLike):
            named = os.fspath(cache)
        else:
            raise UsageError(f"cache= takes a folder or False, not {cache!r}")
        folder = named or os.path.join(system.cache_folder(), "h5pack")
        return cls(os.path.abspath(os.path.expanduser(folder)), limit_bytes, bool(named))

    def open(self, file: File, query: str) -> Entry | None:
        """The entry of this version of an object. None if it does not fit, or has no version to go by."""
        if file.version == -1:
            return None
        digest = hashlib.sha256(repr((*file, unsigned_parameters(query))).encode()).hexdigest()[:32]
        try:
            with self._own_folder() as folder:
                return self._open(os.path.join(folder, digest + _SUFFIX), file.size)
        except OSError as error:
            if self.chosen and error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise StoreError(
                    f"the cache {self.folder} cannot be used: {error.strerror}; "
                    "name another folder with cache=, or give cache=False"
                ) from error
            return None

    @contextmanager
    def _own_folder(self) -> Iterator[str]:
        """This user's part of the cache, with the sole right to add and remove entries."""
        os.makedirs(self.folder, 0o700, exist_ok=True)
        folder = system.private_folder(self.folder)
        descriptor = _open_private(os.path.join(folder, "lock"))
        try:
            system.lock(descriptor, exclusive=True, wait=True)
            yield folder
        finally:
            system.unlock(descriptor)
            os.close(descriptor)

    def _open(self, path: str, size: int) -> Entry | None:
        pages = -(-size // PAGE_BYTES)
        entry_bytes = pages * (PAGE_BYTES + 9)
        with suppress(FileNotFoundError):
            if os.path.getsize(path) != entry_bytes:
                os.unlink(path)
        is_idle = _is_idle(path)
        if is_idle and not self._make_room(path, entry_bytes):
            return None
        with ExitStack() as on_error:
            descriptor = _open_private(path)
            on_error.callback(os.close, descriptor)
            system.lock(descriptor, exclusive=False, wait=True)
            if is_idle:
                system.allow_holes(descriptor)
                # Zeros are written out, as storing to a hole through the map is fatal on a full disk.
                with open(descriptor, "r+b", closefd=False) as file:
                    start = entry_bytes - pages if os.path.getsize(path) else pages * PAGE_BYTES
                    file.seek(start)
                    file.write(bytes(entry_bytes - start))
            with suppress(PermissionError):  # Windows may refuse while another process maps it
                os.utime(path)
            entry = Entry(descriptor, path, size)
            on_error.pop_all()
        return entry

    def _make_room(self, path: str, entry_bytes: int) -> bool:
        """Remove the oldest idle entries until this one can be filled. If it cannot, remove none."""
        folder = os.path.dirname(path)
        found = {each.path: each.stat() for each in os.scandir(folder) if each.name.endswith(_SUFFIX)}
        used = {each: system.allocated_bytes(each) for each in found}
        disk_bytes = shutil.disk_usage(folder).free + sum(used.values())
        room = disk_bytes // 2 if self.limit_bytes is None else min(self.limit_bytes, disk_bytes)
        found.pop(path, None)
        if entry_bytes + sum(each.st_size for each in found.values()) <= room:
            return True
        # An entry that is being read may yet be filled.
        idle = sorted(filter(_is_idle, found), key=lambda each: -found[each].st_mtime_ns)
        room -= entry_bytes + sum(found[each].st_size for each in found.keys() - idle)
        if room < 0:
            return False
        for each in idle:
            room -= used[each]
            if room < 0:
                with suppress(PermissionError):  # Windows keeps a file that is still mapped
                    os.unlink(each)
        return True


class Entry:
    """The pages of one object. While it is open, it is not evicted."""

    def __init__(self, descriptor: int, path: str, size: int) -> None:
        pages = -(-size // PAGE_BYTES)
        self._map = system.map_file(descriptor, pages * (PAGE_BYTES + 9))
        #: The whole object, of which only trusted pages may be touched.
        self.view = memoryview(self._map)[:size].toreadonly()
        # One more than the checksum, so that 0 is a page that is not there.
        self._sums = np.frombuffer(self._map, "<u8", pages, pages * PAGE_BYTES)
        self._trusted = np.frombuffer(self._map, np.uint8, pages, pages * (PAGE_BYTES + 8))
        self._unchecked = np.zeros(pages, bool)
        # On NFS and macOS a lock on a range of the entry itself would clash with its readers' locks.
        self._claims = _open_private(os.path.join(os.path.dirname(path), "claims"))
        self._claims_start = int(os.path.basename(path)[:7], 16) << 32
        self.descriptor = descriptor
        self._owner = os.getpid()
        for each in (descriptor, self._claims):
            weakref.finalize(self, os.close, each).atexit = False

    def release(self) -> None:
        """Let it be evicted now. Threads and forked children that still use it come to no harm by that."""
        if self._owner == os.getpid():
            system.unlock(self.descriptor)

    def is_whole(self) -> bool:
        """False if someone has cut the file short: touching its map would then kill the process."""
        return os.lseek(self.descriptor, 0, os.SEEK_END) == len(self._map)

    def trusts(self, span: range) -> bool:
        return bool(self._trusted[_pages_of(span)].all())

    def untrusted(self, starts: Array, stops: Array) -> Array:
        """The addresses of the pages under these ranges that cannot be read as they are."""
        pages = _pages_under(starts, stops)
        return np.asarray(pages[self._trusted[pages] == 0] * PAGE_BYTES)

    def lacking(self, span: range, buffer: memoryview) -> Array:
        """The addresses of the pages of a range that must be fetched. Those of earlier runs are checked."""
        pages = _pages_of(span)
        sums, trusted = self._sums[pages], self._trusted[pages]
        if sums[trusted == 0].any():
            expected = sums.copy()  # before the pages are read, as another process may be writing both
            data = buffer[: len(sums) * PAGE_BYTES]
            system.read_into(self.descriptor, data, span.start)
            trusted[_checksums(data) == expected] = 1
        return span.start + PAGE_BYTES * np.flatnonzero(trusted == 0)

    def write(self, span: range, buffer: memoryview) -> None:
        """Store a range from the start of a buffer, which has room for whole pages."""
        data = buffer[: len(span) + -len(span) % PAGE_BYTES]
        data[len(span) :] = bytes(len(data) - len(span))
        if not self.is_whole() or system.write_at(self.descriptor, data, span.start) < len(data):
            raise OSError("the cache entry cannot be written")
        self._sums[_pages_of(span)] = _checksums(data)
        self._trusted[_pages_of(span)] = 1

    def note_unchecked(self, span: range) -> None:
        """Note that a range is read with no checksum of its own, as HDF5's headers and indexes are."""
        self._unchecked[_pages_of(span)] = True

    def doubt(self) -> None:
        """Have the ranges of `note_unchecked` fetched again, and all other pages checked again."""
        self._sums[self._unchecked] = self._trusted[:] = 0

    def discard(self, starts: Array, stops: Array) -> None:
        """Have the pages under these ranges fetched again. Their bytes stay, for whoever is reading them."""
        pages = _pages_under(starts, stops)
        self._sums[pages] = self._trusted[pages] = 0

    @contextmanager
    def claim(self, span: range, give_up: Callable[[], bool]) -> Iterator[None]:
        """Wait until no other process claims these pages. It saves fetching twice, and nothing needs it."""
        pages = _pages_of(span)
        place = range(self._claims_start + pages.start, self._claims_start + pages.stop)
        with suppress(OSError):  # a file system without locks
            while not system.lock_range(self._claims, place) and not give_up():
                time.sleep(_POLL_SECONDS)
        try:
            yield
        finally:
            system.unlock_range(self._claims, place)


def _pages_of(span: range) -> slice:
    return slice(span.start // PAGE_BYTES, -(-span.stop // PAGE_BYTES))


def _pages_under(starts: Array, stops: Array) -> Array:
    firsts = starts // PAGE_BYTES
    return spans(firsts, -(-stops // PAGE_BYTES) - firsts)


def _checksums(pages: memoryview) -> Array:
    sums = fletcher32_rows(np.frombuffer(pages, np.uint8).reshape(-1, PAGE_BYTES))
    return np.asarray(sums.astype("<u8") + np.uint64(1))


def _open_private(path: str) -> int:
    return system.open_descriptor(path, os.O_RDWR | os.O_CREAT, 0o600)


def _is_idle(path: str) -> bool:
    """Whether no process has this entry open."""
    with suppress(FileNotFoundError), open(path, "r+b") as file:
        if not system.lock(file.fileno(), exclusive=True):
            return False
        system.unlock(file.fileno())
    return True
