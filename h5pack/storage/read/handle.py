"""One open file, as every thread and process that reads it sees it."""

from __future__ import annotations

import fcntl
import mmap
import os
import resource
import weakref
from contextlib import suppress
from typing import Any

import h5py

from h5pack.errors import StoreError, UsageError
from h5pack.schema import Array
from h5pack.storage.access import open_h5py, open_shared
from h5pack.storage.chunking import Cache
from h5pack.units import KIB

# Linux cuts one piece of advice down to the device's readahead window, which is at least this.
_ADVICE_BYTES = 128 * KIB
_THIS_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


class OpenFile:
    """A descriptor that pins one version of a file, with a memory map and an h5py handle made on demand.

    Reads use no file position, so threads and forked children share it freely. A pickled copy opens the
    path again on first use, and refuses anything but the very same file.
    """

    is_remote = False

    def __init__(self, path: str) -> None:
        self.path = path
        self.cache: Cache | None = None
        self._full_path = os.path.realpath(path)
        self._start()
        self._identity = _identify(os.fstat(self._attach(path)))
        self.size = self._identity[1]

    def _start(self) -> None:
        self._descriptor: int | None = None
        self._closed = False
        self._mapped: memoryview | None = None
        self._mappable = True
        self._h5py: tuple[int, h5py.File, dict[str, h5py.Dataset]] | None = None

    def _attach(self, path: str) -> int:
        descriptor = open_shared(path)
        self._release = weakref.finalize(self, os.close, descriptor)
        self._owner = os.getpid()
        self._descriptor = descriptor
        _make_room(descriptor)
        return descriptor

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("path", "cache", "size", "_full_path", "_identity")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    @property
    def descriptor(self) -> int:
        if self._descriptor is not None:
            return self._descriptor
        if self._closed:
            raise UsageError(f"{self.path} has been closed")
        self._check_identity(self._stat_path())
        descriptor = self._attach(self._full_path)
        if _identify(os.fstat(descriptor)) != self._identity:
            self.close()
            raise self._changed()
        return descriptor

    def check(self) -> None:
        """To be called before each read: touching a map past the end of its file would kill the process."""
        self._check_identity(os.fstat(self.descriptor))  # `cp` and the like take no notice of the lock

    def _check_identity(self, status: os.stat_result) -> None:
        if _identify(status) != self._identity:
            raise self._changed()

    def _stat_path(self) -> os.stat_result:
        try:
            return os.stat(self._full_path)
        except OSError as error:
            raise self._changed() from error

    def _changed(self) -> StoreError:
        return StoreError(
            f"{self.path} has been changed, replaced or cut short since it was opened; open it again"
        )

    def mapped(self) -> memoryview | None:
        """The whole file, or None where it cannot be mapped. Touching it reads no more than the page."""
        if self._mapped is None and self._mappable:
            try:
                mapping = mmap.mmap(self.descriptor, self.size, access=mmap.ACCESS_READ)
                mapping.madvise(mmap.MADV_RANDOM)
                self._mapped = memoryview(mapping)
            except (OSError, ValueError):
                self._mappable = False
        return self._mapped

    def read(self, address: int, size: int) -> bytes:
        """Bytes from the file: fewer than ``size`` only at its end."""
        size = min(size, self.size - address)
        if address < 0 or size <= 0:
            return b""
        try:
            data = os.pread(self.descriptor, size, address)
        except OSError as error:
            raise StoreError(f"{self.path}: {error.strerror}") from error
        if len(data) == size:
            return data
        if not data:
            raise self._changed()
        return data + self.read(address + len(data), size - len(data))

    def read_into(self, address: int, out: memoryview) -> None:
        while len(out):
            try:
                done = os.preadv(self.descriptor, [out], address)
            except OSError as error:
                raise StoreError(f"{self.path}: {error.strerror}") from error
            if not done:
                raise self._changed()
            address, out = address + done, out[done:]

    def request(self, addresses: Array, sizes: Array) -> None:
        """Start reading all these ranges from disk at once, without waiting for any."""
        if not hasattr(os, "posix_fadvise"):
            return
        descriptor = self.descriptor
        with suppress(OSError):  # it is only advice
            for address, size in zip(addresses.tolist(), sizes.tolist(), strict=True):
                for start in range(0, size, _ADVICE_BYTES):
                    length = min(_ADVICE_BYTES, size - start)
                    os.posix_fadvise(descriptor, address + start, length, os.POSIX_FADV_WILLNEED)

    def open_h5py(self) -> h5py.File:
        """A new h5py handle on the same file, for the caller to close."""
        self.check()
        self._check_identity(self._stat_path())
        file = open_h5py(self._full_path, self.cache)
        try:
            self._check_identity(self._stat_path())
        except StoreError:
            file.close()
            raise
        return file

    def dataset(self, path: str) -> h5py.Dataset:
        """A dataset, from an h5py handle that this process keeps."""
        kept = self._h5py
        if kept is None or kept[0] != os.getpid():
            kept = self._h5py = os.getpid(), self.open_h5py(), {}
        _, file, datasets = kept
        dataset = datasets.get(path)
        if dataset is None:
            if len(datasets) >= 256:  # each has a chunk cache of its own
                datasets.clear()
            dataset = datasets[path] = file[path]
        return dataset

    def close(self) -> None:
        """Let go of the file, so that it can be appended to. No thread may be reading."""
        descriptor, kept = self._descriptor, self._h5py
        self._start()
        self._closed = True
        if kept is not None and kept[0] == os.getpid():
            kept[1].close()
        if descriptor is not None:
            if self._owner == os.getpid():  # a map that a traceback still holds would keep the lock
                with suppress(OSError):
                    fcntl.flock(descriptor, fcntl.LOCK_UN)
            self._release()


def disk_reads() -> int:
    """A number that grows whenever this thread makes the system read from disk."""
    usage = resource.getrusage(_THIS_THREAD)
    return usage.ru_inblock + usage.ru_majflt


def _identify(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _make_room(descriptor: int) -> None:
    """Raise the soft limit on open files in good time: each file may come to need three descriptors."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and 4 * descriptor > soft:
        wanted = 8 * descriptor if hard == resource.RLIM_INFINITY else min(8 * descriptor, hard)
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
