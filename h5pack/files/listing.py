"""The sources of a run, in order, kept compactly enough for millions of them."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from isal import isal_zlib

from h5pack.errors import Note
from h5pack.files.natural import join_names, split_names
from h5pack.files.source import Origin, Pipe, Source
from h5pack.schema import Array

_PAGE = 256
_OPEN_PAGES = 256


@dataclass(eq=False, frozen=True)
class Home:
    """What many sources share: how they were found, and where their bytes are."""

    named: bool = False
    #: None for local files. A function gives the origin from a source's slot, such as its place in a zip.
    origin: Origin | Callable[[int], Origin] | None = None

    def source(self, path: str, size: int, mtime_ns: int, slot: int) -> Source:
        origin = self.origin(slot) if callable(self.origin) else self.origin
        return Source(path, size, mtime_ns, None, self.named, origin)


class _Paths:
    """Paths in deflated pages. Neighbours differ little, so each takes a few bytes."""

    def __init__(self, pages: list[bytes]) -> None:
        self._pages = pages
        self._open: dict[int, list[str]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Paths, (self._pages,)

    def __getitem__(self, index: int) -> str:
        number = index // _PAGE
        page = self._open.get(number)
        if page is None:
            if len(self._open) >= _OPEN_PAGES:
                self._open = {}
            page = self._open[number] = split_names(isal_zlib.decompress(self._pages[number]))
        return page[index % _PAGE]


@dataclass(eq=False, repr=False)
class Listing:
    """A sequence of sources, each made when it is asked for. It can be pickled, and shared by threads."""

    sizes: Array
    mtimes: Array
    _path_numbers: Array
    _home_numbers: Array
    _slots: Array
    _paths: _Paths
    _homes: list[Home]
    notes: list[Note] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> Source:
        home: Home = self._homes[self._home_numbers.item(index)]
        path = self._paths[self._path_numbers.item(index)]
        return home.source(path, self.sizes.item(index), self.mtimes.item(index), self._slots.item(index))

    def __iter__(self) -> Iterator[Source]:
        columns = (self._path_numbers, self._home_numbers, self.sizes, self.mtimes, self._slots)
        for start in range(0, len(self), _PAGE):
            page = (column[start : start + _PAGE].tolist() for column in columns)
            for path, home, size, mtime_ns, slot in zip(*page, strict=True):
                yield self._homes[home].source(self._paths[path], size, mtime_ns, slot)

    def path(self, index: int) -> str:
        return self._paths[self._path_numbers.item(index)]

    def paths(self) -> Iterator[str]:
        for start in range(0, len(self), _PAGE):
            yield from map(self._paths.__getitem__, self._path_numbers[start : start + _PAGE].tolist())

    def take(self, indices: Array) -> Listing:
        """The sources at those positions, in that order."""
        names = ("sizes", "mtimes", "_path_numbers", "_home_numbers", "_slots")
        return replace(self, **{name: getattr(self, name)[indices] for name in names})

    @property
    def has_pipe(self) -> bool:
        return self._any(lambda home: isinstance(home.origin, Pipe))

    @property
    def all_local(self) -> bool:
        return not self._any(lambda home: home.origin is not None)

    def _any(self, test: Callable[[Home], bool]) -> bool:
        passed = np.array([test(home) for home in self._homes], bool)
        return bool(passed.any() and passed[self._home_numbers].any())


class ListingBuilder:
    """Collects sources one by one, without ever holding many as objects."""

    def __init__(self) -> None:
        self._pages: list[bytes] = []
        self._page: list[str] = []
        self._homes: dict[Home, int] = {}
        self._numbers = array("q")

    def __len__(self) -> int:
        return len(self._numbers) // 4

    def add(self, home: Home, path: str, size: int, mtime_ns: int, slot: int = 0) -> None:
        self._numbers.extend((size, mtime_ns, self._homes.setdefault(home, len(self._homes)), slot))
        self._page.append(path)
        if len(self._page) == _PAGE:
            self._close_page()

    def add_many(self, home: Home, paths: list[str], sizes: list[int], mtimes: list[int]) -> None:
        numbers = np.zeros((len(paths), 4), np.int64)
        numbers[:, 0], numbers[:, 1] = sizes, mtimes
        numbers[:, 2] = self._homes.setdefault(home, len(self._homes))
        self._numbers.frombytes(numbers.tobytes())
        self._page += paths
        while len(self._page) >= _PAGE:
            self._close_page()

    def _close_page(self) -> None:
        page, self._page = self._page[:_PAGE], self._page[_PAGE:]
        # A copy, since the codec's result is a large buffer cut down, which would leave a hole in the heap.
        self._pages.append(bytes(memoryview(isal_zlib.compress(join_names(page), 1))))

    def finish(self, notes: list[Note]) -> Listing:
        self._close_page()
        sizes, mtimes, homes, slots = np.frombuffer(self._numbers, np.int64).reshape(-1, 4).T
        order = np.arange(len(self), dtype=np.uint32)
        return Listing(sizes, mtimes, order, homes, slots, _Paths(self._pages), list(self._homes), notes)
