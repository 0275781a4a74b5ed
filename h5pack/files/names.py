"""Names of files, groups and columns: their endings, their natural order, and globs that match them."""

from __future__ import annotations

import heapq
import re
import string
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, reduce
from itertools import accumulate, islice
from operator import itemgetter
from typing import TypeVar

import numpy as np

T = TypeVar("T")

# Endings

#: Extensions that say how a file is packed and nothing about its format.
COMPRESSION_SUFFIXES = frozenset({".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".z", ".zlib"})
#: The endings of the files that `h5pack export` writes.
PARQUET_SUFFIXES, ARROW_SUFFIXES = (".parquet", ".parq", ".pq"), (".arrow", ".feather")
_QUERY = re.compile(r"\?(?:~|[^/?]*=)[^/]*")


def stem(path: str) -> str:
    """A file's name without its format and compression endings: ``A`` for ``d/A.CSV.gz``."""
    return _split_ending(path)[0]


def format_suffix(path: str) -> str:
    """The lower-case extension under any that stand for compression: ``.csv`` for ``d/A.CSV.gz``."""
    return _split_ending(path)[1]


def without_query(path: str) -> str:
    """``https://host/a.zip/in.csv`` for ``https://host/a.zip?id=1/in.csv``. Local paths have no query."""
    return _QUERY.sub("", path) if "?" in path and "://" in path else path


def _split_ending(path: str) -> tuple[str, str]:
    name = without_query(path).rpartition("/")[2]
    while (dot := name.rfind(".")) > 0:
        name, suffix = name[:dot], name[dot:].lower()
        if suffix not in COMPRESSION_SUFFIXES:
            return name, suffix
    return name, ""


# Natural order

#: What follows this in a name is carried along and not sorted by. No file system or server can produce it.
TAG = "\ud800"

# Sort keys take several times the memory of the names, so only one run of names has keys at a time.
_RUN = 1 << 17
_PAGE = 1 << 10
_FOLD = str.maketrans(string.ascii_uppercase + "/", string.ascii_lowercase + "\1")
_NUMBER = re.compile("0*([0-9]+)")
_TAGGED = re.compile(TAG.encode("utf-8", "surrogatepass") + rb"[^\0]*")
_LEADING_ZEROS = re.compile(rb"0(?<![0-9]0)0*(?=[0-9])")


def natural_key(name: str, *, fold_case: bool = True) -> tuple[str, str]:
    """The sort key of natural order, in which ``2.csv`` comes before ``10.csv``.

    Runs of digits compare as numbers, ASCII case only breaks ties, and paths sort folder by folder.
    Without ``fold_case`` it is the order inside HDF5 files, in which ``Z`` comes before ``a`` and ``a1``
    before ``a-1``.
    """
    text, mark = (name.translate(_FOLD), "0") if fold_case else (name, "\0")
    # Each number becomes a mark, its length and its digits, so that text compares as numbers do.
    return _NUMBER.sub(lambda number: f"{mark}{min(len(number[1]), 255):c}{number[1]}", text), name


def natural_order(names: Iterable[str]) -> Iterator[str]:
    """The names as `natural_key` sorts them, but faster and in little memory, for millions of them."""
    runs: list[list[bytes]] = []
    for run in batched(names, _RUN):
        if len(run) > 1:
            run.sort()  # settles ties, as the next sort is stable
            keys = _natural_keys(join_names(run))
            run = [run[i] for i in sorted(range(len(run)), key=keys.__getitem__)]
        if not runs and len(run) < _RUN:
            return iter(run)
        runs.append([join_names(page) for page in batched(run, _PAGE)])
    return (name for _, name in heapq.merge(*map(_drain, runs)))


def _drain(pages: list[bytes]) -> Iterator[tuple[bytes, str]]:
    while pages:
        page = pages.pop(0)
        yield from zip(_natural_keys(page), split_names(page), strict=True)


def _natural_keys(joined: bytes) -> list[bytes]:
    """The first half of `natural_key`, for many names at once."""
    folded = _TAGGED.sub(b"", joined).lower().replace(b"/", b"\1")
    text = np.frombuffer(_LEADING_ZEROS.sub(b"", folded), np.uint8)
    edges = np.flatnonzero(np.diff(text - np.uint8(ord("0")) < 10, prepend=False, append=False))
    starts = edges[::2]
    marks = np.full((len(starts), 2), ord("0"), np.uint8)
    marks[:, 1] = np.minimum(edges[1::2] - starts, 255)
    places = (starts + 2 * np.arange(len(starts)))[:, None] + (0, 1)
    keys = np.empty(len(text) + marks.size, np.uint8)
    is_text = np.ones(len(keys), bool)
    is_text[places] = False
    keys[places] = marks
    keys[is_text] = text
    return keys.tobytes().split(b"\0")


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    return iter(lambda: list(islice(iterator, size)), [])


def join_names(names: Iterable[str]) -> bytes:
    """Many names as one object. No path holds a NUL."""
    return "\0".join(names).encode("utf-8", "surrogatepass")


def split_names(joined: bytes) -> list[str]:
    return joined.decode("utf-8", "surrogatepass").split("\0")


# Globs

_WILDCARD = re.compile(r"[*?\[]")
# What macOS, Windows, Office, Python, Hadoop, Hive and Spark leave beside the data.
_HIDDEN = re.compile(
    r"\.|~\$|_(?:task_)?tmp\.(?:-ext-|\d)|(?i:\$RECYCLE\.BIN|System Volume Information)$"
    r"|(?:__MACOSX|__pycache__|_SUCCESS|_temporary|_delta_log|_(?:common_)?metadata|_(?:started|committed)_\d+)$"
)
# The files by which a folder is known as a table whose log says which of its rows still count.
_TABLE_LOG = re.compile(r"(?:^|(?<=/))(_delta_log|\.hoodie|metadata(?=/[^/]*\.metadata\.json))/")
#: The folders that hold such logs, and the kind of table that each belongs to.
TABLE_LOGS = {"_delta_log": "a Delta", ".hoodie": "a Hudi", "metadata": "an Iceberg"}


def is_glob(text: str) -> bool:
    return bool(_WILDCARD.search(text))


def is_hidden(name: str) -> bool:
    """Whether searches pass over a file or folder of this name unless they spell its start."""
    return name[:1] in "._~$S" and bool(_HIDDEN.match(name))


def table_log(path: str) -> str | None:
    """The folder, such as ``t/_delta_log``, if the path lies in the log of a Delta, Hudi or Iceberg table."""
    match = _TABLE_LOG.search(path)
    return path[: match.end(1)] if match else None


def glob_matcher(pattern: str, *, levels: bool = True, any_case: bool = False) -> Callable[[str], bool]:
    """A test of whether a whole name matches a glob. The glob's own text always does.

    ``*`` and ``?`` stay within a level, and ``**`` crosses any number of them. Without ``levels`` a slash is
    a character like any other, as in a column called ``km/h``. A backslash is never special.
    """
    if not is_glob(pattern):
        return (lambda name: name.lower() == pattern.lower()) if any_case else (lambda name: name == pattern)
    from wcmatch import fnmatch, glob

    escaped = pattern.replace("\\", "\\\\")
    if levels:
        [expression], _ = glob.translate(escaped, flags=glob.GLOBSTAR | glob.DOTMATCH | glob.FORCEUNIX)
    else:
        [expression], _ = fnmatch.translate(escaped, flags=fnmatch.DOTMATCH | fnmatch.FORCEUNIX)
    # Both, since [!a] matches A only while case counts.
    match = re.compile(f"{expression}|(?i:{expression})" if any_case else expression).fullmatch
    return lambda name: match(name) is not None or name == pattern


def split_glob(pattern: str) -> tuple[str, str]:
    """The plain folders that a glob starts with, ending in a slash if there are any, and the rest."""
    wildcard = _WILDCARD.search(pattern)
    cut = pattern.rfind("/", 0, wildcard.start() if wildcard else None) + 1
    return pattern[:cut], pattern[cut:]


class Glob:
    """A glob of sources, matched level by level so that a search enters only folders that can hold a match.

    Whatever lies in a folder that matches is matched too, and hidden names are not. A state is the set of
    positions in the pattern that the folders so far can have led to.
    """

    def __init__(self, pattern: str, *, any_case: bool = False) -> None:
        self._pattern = pattern
        self._parts = [part for part in pattern.split("/") if part]
        self._tests = [glob_matcher(part, any_case=any_case) for part in self._parts]
        self._folders_only = pattern.endswith("/")
        self._end = len(self._parts)
        self.start = self._spread({0})

    @cached_property
    def in_any_case(self) -> Glob:
        """The same glob as Windows would take it. The two share their states."""
        return Glob(self._pattern, any_case=True)

    def _spread(self, positions: set[int]) -> frozenset[int]:
        for position, part in enumerate(self._parts):
            if part == "**" and position in positions:
                positions.add(position + 1)
        return frozenset(positions)

    def _accepts(self, position: int, name: str) -> bool:
        # As in a shell, only a pattern that spells the dot finds a hidden name.
        return self._tests[position](name) and (self._parts[position][0] == name[:1] or not is_hidden(name))

    def enter(self, state: frozenset[int], name: str) -> frozenset[int]:
        """The state inside a folder. It is empty if nothing there can match."""
        reached = {self._end} if self._end in state and not is_hidden(name) else set()
        for position in state - {self._end}:
            if self._accepts(position, name):
                reached.add(position if self._parts[position] == "**" else position + 1)
        return self._spread(reached)

    def takes(self, state: frozenset[int], name: str) -> bool:
        """Whether a file in the folder with that state matches."""
        if self._end in state and not is_hidden(name):
            return True
        last = self._end - 1
        return last in state and not self._folders_only and self._accepts(last, name)

    def takes_all(self, state: frozenset[int]) -> bool:
        """Whether everything that is not hidden matches, in the folder with that state."""
        return self._end in state

    def select(self, state: frozenset[int], names: list[str]) -> list[str]:
        """The names that `takes` accepts."""
        if {".", "_", "~"}.isdisjoint(map(itemgetter(0), names)):  # no file is hidden
            if self._end in state:
                return names
            if self._end - 1 in state and not self._folders_only:
                return list(filter(self._tests[-1], names))
        return [name for name in names if self.takes(state, name)]

    def matches(self, path: str) -> bool:
        """Whether a whole relative path matches, from a flat list such as an archive's."""
        *folders, name = path.split("/")
        return self.takes(reduce(self.enter, folders, self.start), name)

    def hidden_part(self, path: str) -> str | None:
        """Of a path that does not match, the hidden file or folder that alone is the reason."""
        parts = path.split("/")
        for depth, state in enumerate(accumulate(parts[:-1], self.enter, initial=self.start)):
            if self.takes_all(state) and is_hidden(parts[depth]):
                return "/".join(parts[: depth + 1])
        return None
