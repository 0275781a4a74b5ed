"""Windows: each row is a run of another view's rows. Only a few numbers for each segment are kept."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from h5pack.errors import UsageError, quote_some
from h5pack.reading.view import View
from h5pack.schema import Array, spans


class Windows(View):
    def __init__(
        self, parent: View, length: int, stride: int, across_sources: bool, last: Collection[str]
    ) -> None:
        if unknown := [name for name in last if name not in parent.fields]:
            raise UsageError(
                f"last= names {quote_some(unknown)}; the fields are {quote_some(parent.fields, 20)}"
            )
        self.files = parent.files
        self.overlaps = parent.overlaps or stride < length
        self.crosses = parent.crosses or across_sources
        self._parent = parent
        self._length = length
        self._stride = stride
        self._last = frozenset(last)
        firsts = parent.joins() if across_sources else parent.segments()
        sizes = np.diff(firsts, append=parent.rows)
        if len(sizes) and sizes.max() < length:
            hint = "; across_sources=True lets them span sources" * (
                not across_sources and parent.rows >= length
            )
            raise UsageError(
                f"no window of {length:,} rows fits: the longest unbroken run has {sizes.max():,}{hint}"
            )
        self._firsts = firsts[sizes >= length]
        self._bounds = np.concatenate([[0], np.cumsum((sizes[sizes >= length] - length) // stride + 1)])
        self.rows = int(self._bounds[-1])

    def _starts(self, rows: Array) -> Array:
        segments = self._bounds.searchsorted(rows, side="right") - 1
        return np.asarray(self._firsts[segments] + (rows - self._bounds[segments]) * self._stride)

    def frame(self, name: str) -> tuple[int, ...]:
        inner = self._parent.frame(name)
        return inner if name in self._last else (self._length, *inner)

    def read(self, name: str, starts: Array, lengths: Array | None, stream: bool) -> Any:
        starts = self._starts(starts if lengths is None else spans(starts, lengths))
        if name in self._last:
            return self._parent.read(name, starts + (self._length - 1), None, False)
        return self._parent.read(name, starts, np.full(len(starts), self._length), False)

    def extent(self, rows: Array) -> tuple[Array, Array]:
        starts = self._starts(rows)
        return self._parent.extent(starts)[0], self._parent.extent(starts + (self._length - 1))[1]

    def segments(self) -> Array:
        return self._bounds[:-1]

    def joins(self) -> Array:
        runs = self._parent.joins().searchsorted(self._firsts, side="right")
        return np.asarray(self._bounds[:-1][np.diff(runs, prepend=0) > 0])

    def describe(self) -> str:
        return f"windows of {self._length:,} every {self._stride:,} in {self._parent.describe()}"
