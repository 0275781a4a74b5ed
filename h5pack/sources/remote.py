"""Sources and outputs behind a URL, through fsspec, which is imported only when one is used."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from h5pack.errors import DataError, StoreError
from h5pack.sources.fetching import concurrently
from h5pack.sources.folders import Glob, split_search
from h5pack.sources.natural import natural_order
from h5pack.sources.patterns import is_glob
from h5pack.sources.source import Origin, Source
from h5pack.sources.stream import PieceReader, RawFile
from h5pack.sources.urls import Access, Missing, ShortRead, is_url, redact, split_url
from h5pack.units import MIB

__all__ = ["exists", "is_url", "look_up", "redact", "upload"]

_VERSION_KEYS = ("ETag", "etag", "md5Hash", "crc32c", "Last-Modified", "LastModified", "mtime", "updated")
_LINK = re.compile(r"""<a\s[^>]*?href=["']([^"'#?]+)["']""", re.IGNORECASE)
_DEEPEST_INDEX = 32
_FIRST_BLOCK_BYTES = MIB // 4
_LARGEST_BLOCK_BYTES = 16 * MIB


class File(NamedTuple):
    path: str
    size: int
    version: int


class Found(NamedTuple):
    """What one URL stands for. Every path starts with ``root``."""

    origin: Remote
    root: str
    pattern: str
    files: Iterable[File]
    is_file: bool = False


def look_up(urls: Iterable[str]) -> Iterator[Found]:
    """The files at each URL, in natural order. Many URLs are asked about at once."""
    origins: dict[Access, Remote] = {}

    def plan(url: str) -> tuple[partial[Found], int]:
        path, access = split_url(url)
        access.connect(path)
        return partial(_look_up, origins.setdefault(access, Remote(access)), path), 0

    return concurrently(map(plan, urls), 0)


def _look_up(origin: Remote, path: str) -> Found:
    access = origin.access
    if not path.endswith("/"):
        try:
            if file := _describe(access, path):
                return Found(origin, path, "", [file], is_file=True)
            root, glob = split_search(path, is_folder=True)
        except DataError as error:
            if not is_glob(path.partition("://")[2].partition("/")[2]):
                raise error
            root, glob = split_search(path, is_folder=False)
    else:
        root, glob = split_search(path, is_folder=False)
    files = _list_site(access, root, glob) if access.is_http else _list_bucket(access, root, glob, path)
    return Found(origin, root, path[len(root) :], files)


def _describe(access: Access, path: str) -> File | None:
    """None for a folder."""
    details = access.call(path, lambda system, url: system.info(url))
    is_index = access.is_http and str(details.get("url", "")).partition("?")[0].endswith("/")
    return None if is_index or details["type"] == "directory" else _file(path, details)


def _file(path: str, details: dict[str, Any]) -> File:
    size = details.get("size")
    mark = next((str(details[key]) for key in _VERSION_KEYS if details.get(key)), None)
    version = int.from_bytes(hashlib.sha256(mark.encode()).digest()[:7], "big") if mark else -1
    return File(path, -1 if size is None else int(size), version)


def _list_bucket(access: Access, root: str, glob: Glob, argument: str) -> Iterator[File]:
    """One flat listing, which the back end fetches page by page."""

    def find(system: Any, url: str) -> dict[str, File]:
        base = system._strip_protocol(url).rstrip("/") + "/"
        # S3 can narrow the listing to names that start as the glob does.
        lead = re.split(r"[*?\[/]", argument[len(root) :])[0] if access.scheme in ("s3", "s3a") else ""
        entries = system.find(url, detail=True, **({"prefix": lead} if lead else {}))
        return {
            name: _file(root + name, details)
            for key, details in entries.items()
            if key.startswith(base) and details["type"] == "file" and not key.endswith("/")
            if glob.matches(name := key[len(base) :])
        }

    files = access.call(root, find)
    yield from (files.pop(name) for name in natural_order(files))


def _list_site(access: Access, root: str, glob: Glob) -> Iterator[File]:
    """A web server's index pages give names only, so each file is then asked about."""

    def describe(path: str) -> File | None:
        try:
            return _describe(access, path)
        except Missing:  # a dead link is reported when it is read, under --on-error
            return File(path, -1, -1)

    requests = ((partial(describe, path), 0) for path in _follow_links(access, root, glob, glob.start, 0))
    yield from filter(None, concurrently(requests, 0))


def _follow_links(
    access: Access, folder: str, glob: Glob, state: frozenset[int], depth: int
) -> Iterator[str]:
    from html import unescape
    from urllib.parse import unquote, urljoin

    if depth > _DEEPEST_INDEX:
        raise DataError("the server's folders lead in a circle", path=folder)
    page = access.call(folder, lambda system, url: system.cat_file(url)).decode("utf-8", "replace")
    base = unquote(folder)
    names: dict[str, str] = {}
    for link in _LINK.findall(page):
        target = urljoin(folder, unescape(link))
        name = unquote(target)[len(base) :]
        if (
            unquote(target).startswith(base)
            and name.rstrip("/")
            and "/" not in name[:-1]
            and "\0" not in name
        ):
            names[name] = target.rstrip("/").rpartition("/")[2]
    for name in natural_order(names):
        if name[-1] != "/":
            if glob.takes(state, name):
                yield folder + names[name]
        elif inside := glob.enter(state, name[:-1]):
            yield from _follow_links(access, f"{folder}{names[name]}/", glob, inside, depth + 1)


@dataclass
class Remote(Origin):
    access: Access = field(repr=False)
    is_remote = True

    def read(self, source: Source) -> bytes:
        def fetch(system: Any, url: str) -> bytes:
            data: bytes = system.cat_file(url, **self.access.single_request)
            if source.size not in (-1, len(data)):
                raise ShortRead(len(data), source.size)
            return data

        return self.access.call(source.path, fetch)

    def open(self, source: Source, *, peek_only: bool) -> RawFile:
        if source.size < 0 or (source.size > _FIRST_BLOCK_BYTES and not self._has_ranges(source)):
            return _Download(self.access, source)
        return _Ranges(self, source)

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
    """Reads in blocks, which grow while the reading is in order. A block that fails is asked for again."""

    def __init__(self, origin: Remote, source: Source) -> None:
        super().__init__(source.size)
        self._origin = origin
        self._source = source
        self._block = b""
        self._block_start = 0
        self._fetched = 0

    def seekable(self) -> bool:
        return True

    def read_piece(self, limit: int) -> bytes:
        if self.position >= self.size:
            return b""
        offset = self.position - self._block_start
        if not 0 <= offset < len(self._block):
            length = 4 * len(self._block) if offset == len(self._block) else 0
            self._load(min(max(length, limit, _FIRST_BLOCK_BYTES), _LARGEST_BLOCK_BYTES))
            offset = self.position - self._block_start
        return self._block[offset : offset + limit]

    def _load(self, length: int) -> None:
        if self.size <= _FIRST_BLOCK_BYTES:
            self._block = self._origin.read(self._source)
            return
        start, end = self.position, min(self.position + length, self.size)
        access, source = self._origin.access, self._source

        def fetch(system: Any, url: str) -> bytes:
            data: bytes = system.cat_file(url, start=start, end=end)
            if len(data) != end - start:
                raise ShortRead(len(data), end - start)
            return data

        self._block, self._block_start = access.call(source.path, fetch), start
        # Blocks of two versions must not be joined, and a file that has grown must not be cut off.
        if end == self.size and _describe(access, source.path) != (source.path, source.size, source.mtime_ns):
            raise DataError("the file changed while it was being read", path=source.path)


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


def exists(url: str) -> bool:
    """Whether there is a file at the URL. Any answer but yes or no is an error."""
    path, access = split_url(url)
    try:
        return _describe(access, path) is not None
    except Missing:
        return False
    except DataError as error:
        raise StoreError(str(error)) from None


def upload(local_path: str | os.PathLike[str], url: str) -> None:
    """Copy a finished file to the URL. Object stores show it only once it is complete."""
    path, access = split_url(url)
    options = {"method": "put"} if access.is_http else {}
    try:
        access.call(path, lambda system, target: system.put_file(os.fspath(local_path), target, **options))
    except DataError as error:
        raise StoreError(f"{path}: the upload failed: {error.problem}") from None
