"""Sources and outputs behind a URL, through fsspec, which is imported only when one is used."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from h5pack.errors import DataError, StoreError
from h5pack.files.download import File, Remote, describe, file_from
from h5pack.files.fetching import concurrently
from h5pack.files.folders import Glob
from h5pack.files.natural import TAG, natural_order
from h5pack.files.patterns import is_glob, split_glob
from h5pack.files.urls import Access, Missing, is_url, redact, split_url

__all__ = ["exists", "is_url", "look_up", "redact", "upload"]

_LINK = re.compile(r"""<a\s[^>]*?href=["']([^"'#?]+)["']""", re.IGNORECASE)
_DEEPEST_INDEX = 32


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
    rest = path.partition("://")[2].partition("/")[2]
    is_folder = False
    if not path.endswith("/"):
        try:
            if file := describe(access, path):
                return Found(origin, path, "", [file], is_file=True)
            is_folder = True
        except DataError:
            if not is_glob(rest):
                raise
    if is_folder or not is_glob(rest):
        root, pattern = path.removesuffix("/") + "/", ""
    else:
        pattern = split_glob(rest)[1]
        root = path.removesuffix(pattern)
    files = _list_site(access, root, pattern) if access.is_http else _list_bucket(access, root, pattern)
    return Found(origin, root, pattern, files)


def _list_bucket(access: Access, root: str, pattern: str) -> Iterator[File]:
    glob = Glob(pattern)
    lead = re.split(r"[*?\[/]", pattern)[0]
    files = _page_through_s3(access, root, lead) if access.is_s3 else _find(access, root)
    tagged = (f"{name}{TAG}{size} {version}" for name, size, version in files if glob.matches(name))
    for line in natural_order(tagged):
        name, _, numbers = line.partition(TAG)
        yield File(root + name, *map(int, numbers.split()))


def _page_through_s3(access: Access, root: str, lead: str) -> Iterator[File]:
    """The keys that start with ``lead``. s3fs would hold every page, and begin again when one fails."""
    bucket, _, prefix = root.partition("://")[2].partition("/")
    query = {"Bucket": bucket, "Prefix": prefix + lead}
    while True:
        page = access.call(
            root, lambda system, _: system.call_s3("list_objects_v2", **query, **system.req_kw)
        )
        for entry in page.get("Contents", ()):
            if not entry["Key"].endswith("/"):  # consoles make such keys to show empty folders
                yield file_from(entry["Key"][len(prefix) :], {**entry, "size": entry["Size"]})
        if not page.get("IsTruncated"):
            return
        query["ContinuationToken"] = page["NextContinuationToken"]


def _find(access: Access, root: str) -> Iterator[File]:
    base, entries = access.call(
        root,
        lambda system, url: (system._strip_protocol(url).rstrip("/") + "/", system.find(url, detail=True)),
    )
    for key, details in entries.items():
        if key.startswith(base) and details["type"] == "file" and not key.endswith("/"):
            yield file_from(key[len(base) :], details)


def _list_site(access: Access, root: str, pattern: str) -> Iterator[File]:
    """A web server's index pages give names only, so each file is then asked about."""
    glob = Glob(pattern)

    def ask(path: str) -> File | None:
        try:
            return describe(access, path)
        except Missing:  # a dead link is reported when it is read, under --on-error
            return File(path, -1, -1)

    requests = ((partial(ask, path), 0) for path in _follow_links(access, root, glob, glob.start, 0))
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


def exists(url: str) -> bool:
    """Whether there is a file at the URL. Any answer but yes or no is an error."""
    path, access = split_url(url)
    try:
        return describe(access, path) is not None
    except Missing:
        return False
    except DataError as error:
        raise StoreError(str(error)) from None


def upload(local_path: str | os.PathLike[str], url: str) -> None:
    """Copy a finished file to the URL. Object stores show it only once it is complete."""
    path, access = split_url(url)
    headers = {"Content-Length": str(os.path.getsize(local_path))}  # signed URLs refuse a chunked body
    options = {"method": "put", "headers": headers} if access.is_http else {}
    try:
        access.call(path, lambda system, target: system.put_file(os.fspath(local_path), target, **options))
    except DataError as error:
        raise StoreError(f"{path}: the upload failed: {error.problem}") from None
