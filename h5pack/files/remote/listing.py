"""The files that a URL stands for: itself, those in its folder, or those that match its glob."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import partial
from html import unescape
from typing import NamedTuple
from urllib.parse import unquote, urljoin

from h5pack.errors import DataError
from h5pack.files.fetching import concurrently
from h5pack.files.names import TAG, Glob, is_glob, natural_order, split_glob, table_log
from h5pack.files.remote.clients import Client, File, connect
from h5pack.files.remote.download import Remote
from h5pack.files.remote.retries import Missing
from h5pack.files.urls import Access, split_url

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
        return partial(_look_up, connect(path, access), origins.setdefault(access, Remote(access)), path), 0

    return concurrently(map(plan, urls), 0)


def _look_up(client: Client, origin: Remote, path: str) -> Found:
    rest = path.partition("://")[2].partition("/")[2]
    is_folder = False
    if not path.endswith("/"):
        try:
            file = client.describe(path)
            if file and not _marks_folder(client, file):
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
    files = (
        _list_site(client, root, pattern) if client.access.is_http else _list_bucket(client, root, pattern)
    )
    return Found(origin, root, pattern, files)


def _marks_folder(client: Client, file: File) -> bool:
    """Some tools write an empty object with the name of each folder."""
    return not file.size and not client.access.is_http and any(client.files_under(f"{file.path}/", ""))


def _list_bucket(client: Client, root: str, pattern: str) -> Iterator[File]:
    glob = Glob(pattern)
    files = client.files_under(root, lead=re.split(r"[*?\[/]", pattern)[0])
    # The log of a Delta, Iceberg or Hudi table is let through, as the sign that this is one.
    wanted = (file for file in files if glob.matches(file.path) or table_log(file.path))
    tagged = (f"{name}{TAG}{size} {version}" for name, size, version in wanted)
    for line in natural_order(tagged):
        name, _, numbers = line.partition(TAG)
        yield File(root + name, *map(int, numbers.split()))


def _list_site(client: Client, root: str, pattern: str) -> Iterator[File]:
    """A web server's index pages give names only, so each file is then asked about."""
    glob = Glob(pattern)

    def ask(path: str) -> File | None:
        try:
            return client.describe(path)
        except Missing:  # a dead link is reported when it is read, under --on-error
            return File(path, -1, -1)

    requests = ((partial(ask, path), 0) for path in _follow_links(client, root, glob, glob.start, 0))
    yield from filter(None, concurrently(requests, 0))


def _follow_links(
    client: Client, folder: str, glob: Glob, state: frozenset[int], depth: int
) -> Iterator[str]:
    if depth > _DEEPEST_INDEX:
        raise DataError("the server's folders lead in a circle", path=folder)
    page = client.read(File(folder, -1, -1)).decode("utf-8", "replace")
    base = unquote(folder)
    names: dict[str, str] = {}
    for link in _LINK.findall(page):
        target = urljoin(folder, unescape(link))
        name = unquote(target)[len(base) :]
        is_child = unquote(target).startswith(base) and name.rstrip("/") and "/" not in name[:-1]
        if is_child and "\0" not in name:
            names[name] = target.rstrip("/").rpartition("/")[2]
    for name in natural_order(names):
        if name[-1] != "/":
            if glob.takes(state, name):
                yield folder + names[name]
        elif inside := glob.enter(state, name[:-1]):
            yield from _follow_links(client, f"{folder}{names[name]}/", glob, inside, depth + 1)
