"""Walking local folders, whole or by a glob, in natural order."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from itertools import groupby
from operator import itemgetter

from h5pack.errors import DataError
from h5pack.files.natural import batched, natural_order
from h5pack.files.patterns import is_hidden, split_glob, translate


class Glob:
    """Matches a path part by part, so that a search enters only the folders that can hold a match.

    A state is the set of positions in the pattern that the folders so far can have led to. Whatever lies in
    a folder that matches is matched too.
    """

    def __init__(self, pattern: str) -> None:
        self._parts = [part for part in pattern.split("/") if part]
        self._tests = [re.compile(translate(part)).fullmatch for part in self._parts]
        self._folders_only = pattern.endswith("/")
        self._end = len(self._parts)
        self.start = self._spread({0})

    def _spread(self, positions: set[int]) -> frozenset[int]:
        for position, part in enumerate(self._parts):
            if part == "**" and position in positions:
                positions.add(position + 1)
        return frozenset(positions)

    def _accepts(self, position: int, name: str, hidden: bool) -> bool:
        part = self._parts[position]
        if part == name:
            return True
        if hidden and part[0] != name[0]:  # as in a shell, only a pattern that spells the dot finds it
            return False
        return bool(self._tests[position](name))

    def enter(self, state: frozenset[int], name: str) -> frozenset[int]:
        """The state inside a folder. It is empty if nothing there can match."""
        hidden = is_hidden(name)
        reached = {self._end} if self._end in state and not hidden else set()
        for position in state - {self._end}:
            if self._accepts(position, name, hidden):
                reached.add(position if self._parts[position] == "**" else position + 1)
        return self._spread(reached)

    def takes(self, state: frozenset[int], name: str) -> bool:
        """Whether a file in the folder with that state matches."""
        hidden = is_hidden(name)
        if self._end in state and not hidden:
            return True
        last = self._end - 1
        return last in state and not self._folders_only and self._accepts(last, name, hidden)

    def select(self, state: frozenset[int], names: list[str]) -> list[str]:
        """The names that `takes` would accept."""
        if {".", "_"}.isdisjoint(map(itemgetter(0), names)):  # none is hidden
            if self._end in state:
                return names
            if self._end - 1 in state and not self._folders_only and self._parts[-1] not in names:
                return list(filter(self._tests[-1], names))
        return [name for name in names if self.takes(state, name)]

    def matches(self, path: str) -> bool:
        """The same for a whole relative path, from a flat list such as an archive's."""
        *folders, name = path.split("/")
        state = self.start
        for folder in folders:
            state = self.enter(state, folder)
        return self.takes(state, name)


def split_search(argument: str, *, is_folder: bool) -> tuple[str, Glob]:
    """Where a search starts, as the prefix of all its paths, and what it looks for."""
    if is_folder:
        return argument if argument.endswith("/") else argument + "/", Glob("")
    root, pattern = split_glob(argument)
    return root, Glob(pattern)


def walk(root: str, glob: Glob, skip_folder: Callable[[str], bool]) -> Iterator[list[str]]:
    """The paths of the files that match, many at a time. Links are followed, except in a circle."""
    return _walk(root, glob, glob.start, skip_folder, set())


def _walk(
    folder: str,
    glob: Glob,
    state: frozenset[int],
    skip_folder: Callable[[str], bool],
    above: set[tuple[int, int]],
) -> Iterator[list[str]]:
    try:
        status = os.stat(folder or ".")
        identity = status.st_dev, status.st_ino
        if identity in above:
            return
        with os.scandir(folder or ".") as entries:
            names = natural_order(_names_of(entries))
    except OSError as error:
        raise DataError(
            f"the folder cannot be listed: {error.strerror}; --exclude passes over it", path=folder
        ) from error
    for is_folder, run in groupby(names, lambda name: name[-1] == "/"):
        if is_folder:
            for name in run:
                if (inside := glob.enter(state, name[:-1])) and not skip_folder(folder + name[:-1]):
                    yield from _walk(folder + name, glob, inside, skip_folder, above | {identity})
        else:
            for batch in batched(run, 1024):
                yield [folder + name for name in glob.select(state, batch)]


def _names_of(entries: Iterator[os.DirEntry[str]]) -> Iterator[str]:
    """Those of folders end in a slash."""
    for entry in entries:
        try:
            yield entry.name + "/" if entry.is_dir() else entry.name
        except OSError:  # a link that leads to itself
            yield entry.name
