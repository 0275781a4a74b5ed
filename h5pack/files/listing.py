"""The sources of a run, in order, kept compactly enough for millions of them."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, overload

import numpy as np
from isal import isal_zlib

from h5pack.errors import Note
from h5pack.files.names import join_names, split_names
from h5pack.files.source import Origin, Pipe, Source
from h5pack.schema import Array

_PAGE = 256
_OPEN_PAGES = 256


@dataclass(eq=False, frozen=True)
class Home:
    """What the sources of one folder, archive or server share: how they were found, and their origin."""

    named: bool = False
    #: None for local files. A function gives the origin from a source's slot, such as its place in a zip.
    #: The slot of a local file is its `Source.stamp`.
    origin: Origin | Callable[[int], Origin] | None = None

    def source(self, path: str, size: int, mtime_ns: int, slot: int) -> Source:
        origin = self.origin(slot) if callable(self.origin) else self.origin
        return Source(path, size, mtime_ns, None, self.named, origin, -1 if origin else slot)


class _Paths:
    """Paths in deflated pages. Neighbours differ little, so each takes a few bytes."""

    def __init__(self, pages: dict[int, bytes]) -> None:
        self._pages = pages
        self._open: dict[int, list[str]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Paths, (self._pages,)

    def __getitem__(self, number: int) -> str:
        return self._page(number // _PAGE)[number % _PAGE]

    def many(self, numbers: Array) -> list[str]:
        if not len(numbers) or (np.diff(numbers) != 1).any():
            return list(map(self.__getitem__, numbers.tolist()))
        first, last = numbers.item(0), numbers.item(-1)
        paths: list[str] = []
        for page in range(first // _PAGE, last // _PAGE + 1):
            paths += self._page(page)[max(first - page * _PAGE, 0) : last + 1 - page * _PAGE]
        return paths

    def only(self, numbers: Array) -> _Paths:
        """Without the pages that hold none of these paths."""
        return _Paths({page: self._pages[page] for page in np.unique(numbers // _PAGE).tolist()})

    def _page(self, page: int) -> list[str]:
        paths = self._open.get(page)
        if paths is None:
            if len(self._open) >= _OPEN_PAGES:
                self._open = {}
            paths = self._open[page] = split_names(isal_zlib.decompress(self._pages[page]))
        return paths


@dataclass(eq=False, repr=False)
class Listing:
    """A sequence of sources, each made when it is asked for. It can be pickled, and shared by threads."""

    sizes: Array
    mtimes: Array
    _path_numbers: Array
    _home_numbers: Array
    _slots: Array
    _paths: _Paths
    _homes: dict[int, Home]
    notes: list[Note] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.sizes)

    @overload
    def __getitem__(self, index: int) -> Source: ...

    @overload
    def __getitem__(self, index: slice) -> Listing: ...

    def __getitem__(self, index: int | slice) -> Source | Listing:
        if isinstance(index, slice):
            return self.take(index)
        home = self._homes[self._home_numbers.item(index)]
        size, mtime_ns, slot = self.sizes.item(index), self.mtimes.item(index), self._slots.item(index)
        return home.source(self.path(index), size, mtime_ns, slot)

    def __iter__(self) -> Iterator[Source]:
        columns = (self._home_numbers, self.sizes, self.mtimes, self._slots)
        for start in range(0, len(self), _PAGE):
            paths = self._paths.many(self._path_numbers[start : start + _PAGE])
            page = (column[start : start + _PAGE].tolist() for column in columns)
            for path, home, size, mtime_ns, slot in zip(paths, *page, strict=True):
                yield self._homes[home].source(path, size, mtime_ns, slot)

    def __getstate__(self) -> dict[str, Any]:
        """A slice that is sent to a worker takes along only what its own sources need."""
        return {**vars(self), "_paths": self._paths.only(self._path_numbers), "_homes": self._used_homes()}

    @property
    def stamps(self) -> Array:
        """The `Source.stamp` of each."""
        local = [number for number, home in self._homes.items() if home.origin is None]
        return np.where(np.isin(self._home_numbers, local), self._slots, -1)

    def path(self, index: int) -> str:
        return self._paths[self._path_numbers.item(index)]

    def paths(self) -> Iterator[str]:
        """Every path, without holding them all."""
        starts = range(0, len(self), _OPEN_PAGES * _PAGE)
        return chain.from_iterable(self[start : start + starts.step].path_list() for start in starts)

    def path_list(self) -> list[str]:
        return self._paths.many(self._path_numbers)

    def take(self, indices: Array | slice) -> Listing:
        """The sources at those positions, in that order. A slice copies nothing."""
        names = ("sizes", "mtimes", "_path_numbers", "_home_numbers", "_slots")
        return replace(self, **{name: getattr(self, name)[indices] for name in names})

    @property
    def has_pipe(self) -> bool:
        return any(isinstance(home.origin, Pipe) for home in self._used_homes().values())

    @property
    def all_local(self) -> bool:
        return all(home.origin is None for home in self._used_homes().values())

    def _used_homes(self) -> dict[int, Home]:
        used = np.flatnonzero(np.bincount(self._home_numbers))
        return {number: self._homes[number] for number in used.tolist()}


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

    def add_many(self, home: Home, paths: list[str], sizes: Array, mtimes: Array, slots: Array) -> None:
        numbers = np.zeros((len(paths), 4), np.int64)
        numbers[:, 0], numbers[:, 1], numbers[:, 3] = sizes, mtimes, slots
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
        order = np.arange(len(self), dtype=np.int32)
        paths = _Paths(dict(enumerate(self._pages)))
        return Listing(sizes, mtimes, order, homes, slots, paths, dict(enumerate(self._homes)), notes)
