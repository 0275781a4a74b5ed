"""Reading one remote file: whole, by ranges, or as one long response."""

from __future__ import annotations

import io
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from h5pack.errors import DataError
from h5pack.files.fetching import concurrently
from h5pack.files.source import Origin, Source
from h5pack.files.stream import PieceReader, RawFile
from h5pack.files.urls import Access, ShortRead
from h5pack.units import MIB

_VERSION_KEYS = ("ETag", "etag", "md5Hash", "crc32c", "Last-Modified", "LastModified", "mtime", "updated")
_FIRST_BLOCK_BYTES = MIB // 4
_LARGEST_BLOCK_BYTES = 4 * MIB
_AHEAD_BYTES = 16 * MIB


class File(NamedTuple):
    path: str
    size: int
    version: int


def describe(access: Access, path: str) -> File | None:
    """None for a folder."""
    details = access.call(path, lambda system, url: system.info(url))
    is_index = access.is_http and str(details.get("url", "")).partition("?")[0].endswith("/")
    return None if is_index or details["type"] == "directory" else file_from(path, details)


def file_from(path: str, details: dict[str, Any]) -> File:
    import hashlib

    size = details.get("size")
    mark = next((str(details[key]) for key in _VERSION_KEYS if details.get(key)), None)
    version = int.from_bytes(hashlib.sha256(mark.encode()).digest()[:7], "big") if mark else -1
    return File(path, -1 if size is None else int(size), version)


@dataclass
class Remote(Origin):
    access: Access
    is_remote = True

    def read(self, source: Source) -> bytes:
        def fetch(system: Any, url: str) -> bytes:
            data: bytes = system.cat_file(url, **self.access.single_request)
            if source.size not in (-1, len(data)):
                raise ShortRead(len(data), source.size)
            return data

        return self.access.call(source.path, fetch) if source.size else b""

    def open(self, source: Source, *, peek_only: bool) -> RawFile:
        if 0 <= source.size <= _FIRST_BLOCK_BYTES:
            return io.BytesIO(self.read(source))
        if source.size < 0 or not self._has_ranges(source):
            return _Download(self.access, source)
        return _Ranges(self.access, source)

    def _has_ranges(self, source: Source) -> bool:
        """Ask a web server for one byte. Its own word on the matter is optional, and not always true."""

        def probe(system: Any, url: str) -> bool:
            with _request(system, url, {"Range": "bytes=0-0"}) as file:
                return len(file.read(2)) == 1 and not file.read(1)

        return not self.access.is_http or self.access.call(source.path, probe)


def _request(system: Any, url: str, headers: dict[str, str]) -> Any:
    """An HTTP response's body, as a file."""
    from fsspec.asyn import sync
    from fsspec.implementations.http import HTTPStreamFile

    session = sync(system.loop, system.set_session)
    options = {**system.kwargs, "headers": {**system.kwargs.get("headers", {}), **headers}}
    return HTTPStreamFile(system, url, loop=system.loop, session=session, **options)


class _Ranges(PieceReader):
    """Reads in blocks. While the reading is in order they grow, and then several are fetched at once."""

    def __init__(self, access: Access, source: Source) -> None:
        super().__init__(source.size)
        self._access = access
        self._source = source
        self._block = b""
        self._block_start = 0
        self._ahead: Iterator[bytes] | None = None

    def seekable(self) -> bool:
        return True

    def read_piece(self, limit: int) -> bytes:
        if self.position >= self.size:
            return b""
        offset = self.position - self._block_start
        if not 0 <= offset < len(self._block):
            self._block = self._next_block(limit, in_order=offset == len(self._block))
            self._block_start, offset = self.position, 0
        return self._block[offset : offset + limit]

    def _next_block(self, limit: int, *, in_order: bool) -> bytes:
        ahead, self._ahead = self._ahead, None
        if not in_order or len(self._block) < _LARGEST_BLOCK_BYTES:
            length = max(limit, _FIRST_BLOCK_BYTES, 4 * len(self._block) * in_order)
            return _fetch_range(self._access, self._source, self.position, min(length, _LARGEST_BLOCK_BYTES))
        if ahead is None:
            fetch, length = partial(_fetch_range, self._access, self._source), _LARGEST_BLOCK_BYTES
            starts = range(self.position, self.size, length)
            ahead = concurrently(((partial(fetch, start, length), length) for start in starts), _AHEAD_BYTES)
        block = next(ahead)
        self._ahead = ahead
        return block

    def close(self) -> None:
        self._ahead = None
        super().close()


def _fetch_range(access: Access, source: Source, start: int, length: int) -> bytes:
    end = min(start + length, source.size)

    def fetch(system: Any, url: str) -> bytes:
        data: bytes = system.cat_file(url, start=start, end=end)
        if len(data) != end - start:
            raise ShortRead(len(data), end - start)
        return data

    data = access.call(source.path, fetch)
    # Blocks of two versions must not be joined, and a file that has grown must not be cut off.
    if end == source.size and describe(access, source.path) != (source.path, source.size, source.mtime_ns):
        raise DataError("the file changed while it was being read", path=source.path)
    return data


class _Download(PieceReader):
    """One response from start to end, from a server without ranges. After a break it is begun again."""

    def __init__(self, access: Access, source: Source) -> None:
        super().__init__(source.size)
        self._access = access
        self._path = source.path
        self._file: Any = None

    def read_piece(self, limit: int) -> bytes:
        return self._access.call(self._path, partial(self._read, limit))

    def _read(self, limit: int, system: Any, url: str) -> bytes:
        try:
            if self._file is None:
                self._file = _request(system, url, {}) if self._access.is_http else system.open(url)
                behind = self.position
                while behind and (piece := self._file.read(min(behind, MIB))):
                    behind -= len(piece)
                if behind:
                    raise ShortRead(self.position - behind, self.position)
            data: bytes = self._file.read(limit)
            if not data and self.size not in (-1, self.position):
                raise ShortRead(self.position, self.size)
            return data
        except Exception:
            self._hang_up()
            raise

    def _hang_up(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def close(self) -> None:
        self._hang_up()
        super().close()
