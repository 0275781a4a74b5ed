"""The files that a URL stands for: itself, those in its folder, or those that match its glob."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from html.parser import HTMLParser
from typing import NamedTuple
from urllib.parse import urljoin

from h5pack.errors import DataError
from h5pack.files.fetching import concurrently
from h5pack.files.names import TAG, Glob, is_glob, natural_order, split_glob, table_log
from h5pack.files.remote.clients import Client, File, connect
from h5pack.files.remote.download import Remote
from h5pack.files.remote.retries import Missing
from h5pack.files.urls import Access, redact, split_url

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
    # Some web servers answer for any path, and a glob must not pass for a file there.
    if ("*" not in rest or client.access.query) if client.access.is_http else not path.endswith("/"):
        try:
            file = client.describe(path)
            if file and not _marks_folder(client, file):
                return Found(
                    origin, path, "", [file._replace(path=path + client.access.choice)], is_file=True
                )
            is_folder = True
        except DataError:
            if not is_glob(rest):
                raise
    if is_folder or not is_glob(rest):
        root, pattern = path.removesuffix("/") + "/", ""
    else:
        pattern = split_glob(rest)[1]
        root = path.removesuffix(pattern)
    glob = Glob(pattern)
    files = (
        _list_site(client, root, glob, glob.start)
        if client.access.is_http
        else _list_bucket(client, root, pattern)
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


def _list_site(
    client: Client, folder: str, glob: Glob, state: frozenset[int], depth: int = 0
) -> Iterator[File]:
    """A web server's index pages give names only, so each file is then asked about."""
    if depth > _DEEPEST_INDEX:
        raise DataError("the server's folders lead in a circle", path=folder)

    def ask(name: str) -> tuple[str, File | None]:
        """The file of that name, or None for a folder, which may be linked without its slash."""
        try:
            return name, None if name.endswith("/") else client.describe(folder + name)
        except Missing:  # a dead link is reported when it is read, under --on-error
            return name, File(folder + name, -1, -1)

    linked = _linked_names(client, folder)
    names = [
        name
        for name in natural_order(linked)
        if glob.takes(state, name)
        or (glob.enter(state, name.rstrip("/")) and (name[-1] == "/" or "." not in name))
    ]
    for name, file in concurrently(((partial(ask, name), 0) for name in names), 0):
        if file is not None:
            yield from [file] if glob.takes(state, name) else []
        elif (name[-1] == "/" or f"{name}/" not in linked) and (
            inside := glob.enter(state, name.rstrip("/"))
        ):
            yield from _list_site(client, f"{folder}{name.rstrip('/')}/", glob, inside, depth + 1)


def _linked_names(client: Client, folder: str) -> set[str]:
    """What an index page links to in its own folder."""
    page, base = _Page(), client.access.url(folder)
    page.feed(client.read(File(folder, -1, -1)).decode("utf-8", "replace"))
    targets = []
    for link in page.links:
        with suppress(ValueError):  # it is no URL
            targets.append(redact(urljoin(base, link)))
    names = {target.removeprefix(folder) for target in targets if target.startswith(folder)}
    return {name for name in names if name.rstrip("/") and "/" not in name[:-1]}


class _Page(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.links: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.links += [link for name, link in attrs if (tag, name) == ("a", "href") and link]
