"""Windows: each row is a run of another view's rows. Only a few numbers for each segment are kept."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from h5pack.errors import UsageError, quote, quote_some
from h5pack.reading.indexing import check_names
from h5pack.reading.named_columns import with_columns
from h5pack.reading.readers import Request
from h5pack.reading.rowmaps import Runs, rows_of
from h5pack.reading.view import Derived, Read, View
from h5pack.schema import Array, Field

PADDING = "padding"


class Windows(Derived):
    """The view that `Store.windows` gives. A step is a position within a window."""

    def __init__(
        self,
        parent: View,
        length: int,
        stride: int,
        *,
        across_sources: bool,
        last: Sequence[str],
        take: Mapping[str, slice | int],
        pad_start: int,
        pad_end: bool,
    ) -> None:
        if pad_start >= length:
            raise UsageError(f"pad_start= must be less than the length, {length:,}, or a window has no row")
        if not isinstance(take, Mapping):
            raise UsageError(f'take= takes a dict such as {{"x": slice(0, 96)}}, not {take!r}')
        parent = with_columns(parent, [*last, *take])
        firsts = parent.segments(at_sources=not across_sources)
        sizes = np.diff(firsts, append=parent.rows)
        counts = np.maximum((sizes + pad_start - (1 if pad_end else length)) // stride + 1, 0)
        if len(sizes) and not counts.any():
            raise UsageError(_none_fits(parent, length, int(sizes.max())))
        self._starts = Runs(firsts - pad_start, counts, stride)
        super().__init__(parent, len(self._starts))
        self.overlaps = parent.overlaps or stride < length
        self.row_mixes_sources = parent.row_mixes_sources or parent.segment_mixes_sources or across_sources
        self._length = length
        self._stride = stride
        self._is_padded = pad_end or pad_start > 0
        self._first_rows, self._last_rows = firsts[counts > 0], (firsts + sizes - 1)[counts > 0]
        if self._is_padded:
            if PADDING in parent.fields:
                raise UsageError(f"padding adds the field {quote(PADDING)}, but there is one already")
            self.fields = parent.fields | {PADDING: Field(PADDING, "array", np.dtype(bool))}
        #: For each field, the steps of a window that it gives. One step alone has no axis.
        self._steps = _choose_steps(list(self.fields), length, last, take)

    def frame(self, name: str) -> tuple[int, ...]:
        steps = self._steps[name]
        inner = self.parent.frame(name) if name in self.parent.fields else ()
        return (len(steps), *inner) if isinstance(steps, range) else inner

    def resolve(
        self, names: Sequence[str], starts: Array, lengths: Array | None, stream: bool
    ) -> Iterator[Read]:
        rows = rows_of(starts, lengths)
        firsts, lasts = self.parent_rows(rows)
        begins = self._starts[rows] if self._is_padded else firsts
        alike: dict[range | int, list[str]] = {}
        for name in names:
            if self._is_padded and name == PADDING:
                padding = _Padding(_step_numbers(self._steps[name]), firsts - begins, lasts - begins)
                yield padding, [name], rows[:0], None, False
            else:
                alike.setdefault(self._steps[name], []).append(name)
        padded = self._is_padded and bool((lasts - firsts < self._length - 1).any())
        for steps, group in alike.items():
            if isinstance(steps, range) and steps.step == 1 and not padded:
                yield from self.parent.resolve(
                    group, firsts + steps[0], np.full(len(rows), len(steps)), False
                )
            else:
                single = begins[:, None] + _step_numbers(steps)
                single = single.clip(firsts[:, None], lasts[:, None]) if padded else single
                yield from self.parent.resolve(group, single.reshape(-1), None, False)

    def parent_rows(self, rows: Array) -> tuple[Array, Array]:
        firsts = self._starts[rows]
        lasts = firsts + (self._length - 1)
        if not self._is_padded:
            return firsts, lasts
        segments = self._starts.pieces.find(rows)
        return np.maximum(firsts, self._first_rows[segments]), np.minimum(lasts, self._last_rows[segments])

    def span(self, rows: Array) -> tuple[Array, Array]:
        if not self.overlaps:
            return rows, rows
        firsts, lasts = self.parent_rows(rows)
        low, high = self.parent.span(firsts)[0], self.parent.span(lasts)[1]
        if not self.parent.ascending:
            for step in range(self._length):
                each_low, each_high = self.parent.span(np.minimum(firsts + step, lasts))
                low, high = np.minimum(low, each_low), np.maximum(high, each_high)
        return low, high

    def segments(self, *, at_sources: bool = True, at_gaps: bool = True) -> Array:
        if at_sources and at_gaps:
            return self._starts.bounds[:-1]
        firsts = self.parent.segments(at_sources=at_sources, at_gaps=at_gaps)
        if not self.rows:
            return firsts[:0]
        # Count the windows whose first row is before each. Padding can start them before their segment.
        starts, segments = self._starts, self._first_rows.searchsorted(firsts) - 1
        within = (-((starts.starts[segments] - firsts) // self._stride)).clip(0, starts.lengths[segments])
        windows = np.unique(np.where(segments < 0, 0, starts.bounds[segments] + within))
        return np.asarray(windows[windows < self.rows])

    def describe(self) -> str:
        return f"windows of {self._length:,} every {self._stride:,} in {self.parent.describe()}"


class _Padding(NamedTuple):
    """Reads the field `padding` of some windows, given the first and last step of each that has a row."""

    steps: Array
    firsts: Array
    lasts: Array

    def read(self, name: str, starts: Array, lengths: Array | None, stream: bool) -> Any:
        return ((self.steps < self.firsts[:, None]) | (self.steps > self.lasts[:, None])).reshape(-1)

    def requests(self, names: Sequence[str], starts: Array, lengths: Array | None) -> list[Request]:
        return []


def _step_numbers(steps: range | int) -> Array:
    return np.arange(steps.start, steps.stop, steps.step) if isinstance(steps, range) else np.array([steps])


def _choose_steps(
    names: list[str], length: int, last: Sequence[str], take: Mapping[str, slice | int]
) -> dict[str, range | int]:
    """For each field, the steps that it gives: all, unless ``last=`` or ``take=`` names it."""
    check_names("last", last, names)
    check_names("take", take, names)
    if both := [name for name in last if name in take]:
        raise UsageError(f"last= and take= both name {quote_some(both)}; keep one of them")
    steps: dict[str, range | int] = dict.fromkeys(names, range(length))
    steps.update(dict.fromkeys(last, length - 1))
    for name, index in take.items():
        try:
            steps[name] = range(length)[index]
        except (IndexError, TypeError, ValueError):
            steps[name] = range(0)
        if steps[name] == range(0):
            raise UsageError(
                f"take= needs a slice or a number that chooses some of a window's {length:,} steps, "
                f"but has {index!r} for {quote(name)}"
            )
    return steps


def _none_fits(parent: View, length: int, longest: int) -> str:
    """The message for windows that are too long, with the remedies that would work here."""
    problem = f"no window of {length:,} rows fits: the longest unbroken run has {longest:,}"
    if np.diff(parent.segments(at_sources=False), append=parent.rows).max() >= length:
        return f"{problem}; across_sources=True lets them span sources, and pad_end=True pads them"
    if parent.rows >= length:
        return f'{problem}; series joins rows across gaps with step="any", and pad_end=True pads windows'
    return f"{problem}; pad_end=True pads them"
