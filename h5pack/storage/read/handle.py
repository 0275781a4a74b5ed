"""One open file, local or remote, as every thread and process that reads it sees it."""

from __future__ import annotations

import io
import mmap
import os
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np

from h5pack import system
from h5pack.errors import DataError, StoreError, UsageError
from h5pack.files.pagecache import DirectFile
from h5pack.files.urls import is_url, split_url
from h5pack.schema import Array
from h5pack.storage.access import is_folder, is_pattern, not_hdf5, open_h5py, open_shared
from h5pack.storage.chunking import Cache
from h5pack.storage.journal import published_end
from h5pack.units import KIB, MIB

if TYPE_CHECKING:
    from h5pack.files.remote.ranges import Fetch, Ranges

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
# HDF5 reads its own structures a few bytes at a time, and most are at the two ends of a file.
_ENDS_BYTES = 64 * KIB
_LEAST_REQUEST_BYTES = 16 * KIB
_AHEAD_BYTES = 32 * MIB

CacheChoice = str | os.PathLike[str] | bool | None


def open_file(path: str, cache: CacheChoice = False, cache_size: str | int | None = None) -> OpenFile:
    """A path or a URL. The other arguments are those of `h5pack.open`."""
    return RemoteFile(path, cache, cache_size) if is_url(path) else OpenFile(path)


class OpenFile:
    """A descriptor that pins one version of a file, with a memory map and an h5py handle made on demand.

    Reads use no file position, so threads and forked children share it freely. A pickled copy opens the
    path again on first use, and refuses anything but the very same file.
    """

    is_remote = False

    def __init__(self, path: str) -> None:
        self.path = path
        self.cache: Cache | None = None
        self._full_path = system.real_path(path)
        self._start()
        self._identity = _identify(os.fstat(self._attach(path)))
        self.size = self._identity[1]

    def _start(self) -> None:
        self._descriptor: int | None = None
        self._closed = False
        self._mapped: memoryview | None = None
        self._mappable = True
        self._direct: DirectFile | None = None
        self._h5py: tuple[int, h5py.File, dict[str, h5py.Dataset]] | None = None

    def _attach(self, path: str) -> int:
        descriptor = open_shared(path)
        self._close_descriptor = weakref.finalize(self, os.close, descriptor)
        self._owner = os.getpid()
        self._descriptor = descriptor
        system.allow_more_files(descriptor)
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

    def doubting_cache(self) -> AbstractContextManager[None]:
        """If the block fails, what `read` took from a cache is fetched anew, as it may have come damaged."""
        return nullcontext()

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
                self._mapped = memoryview(system.map_file(self.descriptor, self.size, mmap.ACCESS_READ))
            except (OSError, ValueError):
                self._mappable = False
        return self._mapped

    def direct(self) -> DirectFile:
        """The file for reads that go round the page cache. It is open for as long as the result is kept."""
        if (direct := self._direct) is None:
            direct = self._direct = DirectFile(self.descriptor)
        return direct

    def read(self, address: int, size: int) -> bytes:
        """Bytes from the file: fewer than ``size`` only at its end."""
        out = memoryview(bytearray(max(min(size, self.size - address), 0) if address >= 0 else 0))
        if len(out):
            self._read_structure(address, out)
        return bytes(out)

    def _read_structure(self, address: int, out: memoryview) -> None:
        self.read_into(address, out)

    def read_into(self, address: int, out: memoryview) -> None:
        while len(out):
            try:
                done = system.read_into(self.descriptor, out, address)
            except OSError as error:
                raise StoreError(f"{self.path}: {error.strerror}") from error
            if not done:
                raise self._changed()
            address, out = address + done, out[done:]

    def read_ranges(self, addresses: Array, sizes: Array) -> tuple[Array, Array]:
        """The bytes of these ranges end to end, and the offsets of their edges. Neighbours take one read."""
        offsets = np.append(0, sizes.cumsum())
        data = np.empty(offsets[-1], np.uint8)
        gaps = np.flatnonzero(np.diff(addresses - offsets[:-1])) + 1
        for first, last in pairwise([0, *gaps.tolist(), len(addresses)]):
            self.read_into(addresses.item(first), data.data[offsets[first] : offsets[last]])
        return data, offsets

    def request(self, addresses: Array, sizes: Array) -> None:
        """Start reading all these ranges from disk at once, without waiting for any."""
        _advise(self.descriptor, addresses, sizes)

    def open_h5py(self) -> h5py.File:
        """A new h5py handle on the same file, for the caller to close."""
        self.check()
        self._check_identity(self._stat_path())
        if self.size < (end := published_end(self.descriptor)):
            problem = f"it has {self.size:,} of its {end:,} bytes"
            raise StoreError(f"{self.path} is cut short: {problem}; copy it again")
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
        self.release()
        self._closed = True

    def release(self) -> None:
        """Let go of the file until it is next read, so that it can be changed. No thread may be reading."""
        descriptor, kept, closed = self._descriptor, self._h5py, self._closed
        self._start()
        self._closed = closed
        if kept is not None and kept[0] == os.getpid():
            kept[1].close()
        if descriptor is not None:
            if self._owner == os.getpid():
                system.unlock(descriptor)
            self._close_descriptor()


class RemoteFile(OpenFile):
    """One version of an object behind a URL. Reads wait for their bytes, and `request` fetches ahead.

    With a cache, `mapped` gives its sparse file, in which only what has been fetched may be touched.
    """

    is_remote = True

    def __init__(self, url: str, cache: CacheChoice, cache_size: str | int | None) -> None:
        from h5pack.files.remote.cache import DiskCache
        from h5pack.files.remote.clients import connect
        from h5pack.files.remote.retries import Missing

        self.path, self._access = split_url(url)
        self.cache = None
        self._disk_cache = DiskCache.choose(cache, cache_size)
        try:
            found, has_ranges = connect(self.path, self._access).probe(self.path)
        except DataError as error:
            is_glob = isinstance(error, Missing) and "*" in self.path
            raise (is_pattern(self.path) if is_glob else StoreError(str(error))) from None
        if found is None:
            raise is_folder(self.path)
        if found.size and not has_ranges:
            raise StoreError(f"{self.path}: the server does not send ranges of a file; download it first")
        self._object, self.size = found, found.size
        self._start()
        try:
            self.request(np.array([0, self.size - _ENDS_BYTES]), np.full(2, _ENDS_BYTES))
            starts = [0, *(1 << n for n in range(9, self.size.bit_length()))]  # after a user block
            with self.doubting_cache():
                if not any(self.read(start, len(_SIGNATURE)) == _SIGNATURE for start in starts):
                    raise not_hdf5(self.path)
        except BaseException:
            self.close()
            raise

    def _start(self) -> None:
        from h5pack.files.remote.ranges import ReadAhead

        super()._start()
        self._ranges: Ranges | None = None
        self._requested: list[Fetch] = []
        self._ahead = ReadAhead(_AHEAD_BYTES, _LEAST_REQUEST_BYTES)

    def __getstate__(self) -> dict[str, Any]:
        names = "path", "cache", "size", "_access", "_disk_cache", "_object"
        return {name: vars(self)[name] for name in names}

    @property
    def ranges(self) -> Ranges:
        """This process's way to the bytes. A forked child shares only the cache entry with its parent."""
        ranges = self._ranges
        if ranges is not None and ranges.process == os.getpid():
            return ranges
        if self._closed:
            raise UsageError(f"{self.path} has been closed")
        from h5pack.files.remote.clients import connect
        from h5pack.files.remote.ranges import Ranges

        entry = None if ranges is None else ranges.entry
        if ranges is None and self._disk_cache is not None and self.size:
            entry = self._disk_cache.open(self._object, self._access.query)
        if entry is not None:
            system.allow_more_files(entry.descriptor)
        fresh = Ranges(connect(self.path, self._access), self._object, entry)
        if self._ranges is ranges:  # unless another thread was quicker
            self._ranges = fresh
        return self.ranges

    def check(self) -> None:
        """Each request names the version that it wants, so there is nothing to check beforehand."""

    @contextmanager
    def doubting_cache(self) -> Iterator[None]:
        try:
            yield
        except StoreError:
            if self._ranges is not None and (entry := self._ranges.entry) is not None:
                entry.doubt()
            raise

    def mapped(self) -> memoryview | None:
        entry = self.ranges.entry
        return None if entry is None else entry.view

    def _read_structure(self, address: int, out: memoryview) -> None:
        """Reads that had not been requested, and that follow one another, are fetched ahead."""
        if (entry := self.ranges.entry) is not None:
            entry.note_unchecked(range(address, address + len(out)))
        requested = self.ranges.copy(address, out)
        if not requested:
            self.read_into(address, out)
        if not requested or self._ahead.follows(address):
            self._ahead.note(address, address + len(out), self._request_range)

    def read_into(self, address: int, out: memoryview) -> None:
        ranges, stop = self.ranges, address + len(out)
        if len(out) and not 0 <= address < stop <= self.size:
            raise StoreError(f"{self.path} is damaged or cut short: it has no byte {stop - 1:,}")
        while len(out) and not ranges.copy(address, out):
            stop = max(stop, address + _LEAST_REQUEST_BYTES)
            fetches = ranges.request(np.array([address]), np.array([stop]))  # kept until they are copied
            ranges.wait(fetches)

    def read_for_h5py(self, address: int, size: int) -> bytes:
        """As `read`, without waiting for a thread that may be waiting for h5py's lock."""
        from h5pack.files.remote import collector_paused
        from h5pack.files.remote.clients import connect

        with collector_paused() as loop:
            if loop is None:
                return self.read(address, size)
            span = range(self.size)[address : address + size]
            try:
                return bytes(
                    connect(self.path, self._access, loop).read_range(self._object, span) if span else b""
                )
            except DataError as error:
                raise StoreError(str(error)) from None

    def _request_range(self, start: int, stop: int) -> list[Fetch]:
        return self.ranges.request(np.array([start]), np.array([stop]), "ahead")

    def request(self, addresses: Array, sizes: Array) -> None:
        ranges = self.ranges
        self._requested = ranges.request(addresses, addresses + sizes)
        ranges.keep(self._requested)
        if (entry := ranges.entry) is not None and not self._requested:
            _advise(entry.descriptor, addresses, sizes)

    def open_h5py(self) -> h5py.File:
        return open_h5py(self.path, self.cache, through=_FileObject(self))

    def dataset(self, path: str) -> h5py.Dataset:
        dataset = super().dataset(path)
        # HDF5 would look for the other file on this machine, or take this one for it.
        others = {source.file_name for source in dataset.virtual_sources()} if dataset.is_virtual else set()
        if (
            others - {"."}
            or dataset.external
            or (self._h5py and dataset.id.fileno != self._h5py[1].id.fileno)
        ):
            raise StoreError(
                f"{self.path}: the values of {path} are in another file, which a URL does not lead to; "
                "download both, or leave it out with fields="
            )
        return dataset

    def release(self) -> None:
        ranges = self._ranges
        super().release()
        if ranges is not None and ranges.process == os.getpid():
            ranges.close()


class _FileObject(io.RawIOBase):
    """A remote file as h5py wants it."""

    def __init__(self, file: RemoteFile) -> None:
        self._file = weakref.proxy(file)  # which keeps an h5py handle, and so this object
        self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        data = self._file.read_for_h5py(self._position, len(buffer))
        buffer[:] = data.ljust(len(buffer), b"\0")
        self._position += len(data)
        return len(data)


def _advise(descriptor: int, addresses: Array, sizes: Array) -> None:
    for address, size in zip(addresses.tolist(), sizes.tolist(), strict=True):
        system.request(descriptor, address, size)


def _identify(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
