"""Windows: each row is a run of another view's rows. Only a few numbers for each segment are kept."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from h5pack.errors import UsageError, quote, quote_some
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
        pad_end: bool,
    ) -> None:
        firsts = parent.segments(at_sources=not across_sources)
        sizes = np.diff(firsts, append=parent.rows)
        counts = np.maximum((sizes - (1 if pad_end else length)) // stride + 1, 0)
        if len(sizes) and not counts.any():
            raise UsageError(_none_fits(parent, length, int(sizes.max())))
        self._starts = Runs(firsts, counts, stride)
        super().__init__(parent, len(self._starts))
        self.overlaps = parent.overlaps or stride < length
        self.row_mixes_sources = parent.row_mixes_sources or parent.segment_mixes_sources or across_sources
        self._length = length
        self._stride = stride
        self._pad_end = pad_end
        self._last_rows = (firsts + sizes - 1)[counts > 0]
        if pad_end and PADDING in parent.fields:
            raise UsageError(f"pad_end=True adds the field {quote(PADDING)}, but there is one already")
        if pad_end:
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
        firsts, lasts = self._starts[rows], self._lasts(rows)
        alike: dict[range | int, list[str]] = {}
        for name in names:
            if self._pad_end and name == PADDING:
                yield _Padding(self._steps[name]), [name], lasts - firsts, None, False
            else:
                alike.setdefault(self._steps[name], []).append(name)
        padded = self._pad_end and bool((lasts - firsts < self._length - 1).any())
        for steps, group in alike.items():
            if isinstance(steps, range) and steps.step == 1 and not padded:
                yield from self.parent.resolve(
                    group, firsts + steps[0], np.full(len(rows), len(steps)), False
                )
            else:
                single = np.minimum(firsts[:, None] + _step_numbers(steps), lasts[:, None])
                yield from self.parent.resolve(group, single.reshape(-1), None, False)

    def _lasts(self, rows: Array) -> Array:
        """The parent's row with which each window ends, before any padding."""
        lasts = self._starts[rows] + (self._length - 1)
        if self._pad_end:
            np.minimum(lasts, self._last_rows[self._starts.pieces.find(rows)], out=lasts)
        return lasts

    def stored_rows(self, rows: Array) -> Array:
        return self.parent.stored_rows(self._starts[rows])

    def span(self, rows: Array) -> tuple[Array, Array]:
        if not self.overlaps:
            return rows, rows
        firsts, lasts = self._starts[rows], self._lasts(rows)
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
        windows = np.unique(self._starts.count_before(firsts))
        return np.asarray(windows[windows < self.rows])

    def describe(self) -> str:
        return f"windows of {self._length:,} every {self._stride:,} in {self.parent.describe()}"


class _Padding:
    """Reads the field `padding`. In place of rows it is given each window's last step that is not padding."""

    def __init__(self, steps: range | int) -> None:
        self._steps = _step_numbers(steps)

    def read(self, name: str, starts: Array, lengths: Array | None, stream: bool) -> Any:
        return (self._steps > starts[:, None]).reshape(-1)


def _step_numbers(steps: range | int) -> Array:
    return np.arange(steps.start, steps.stop, steps.step) if isinstance(steps, range) else np.array([steps])


def _choose_steps(
    names: list[str], length: int, last: Sequence[str], take: Mapping[str, slice | int]
) -> dict[str, range | int]:
    """For each field, the steps that it gives: all, unless ``last=`` or ``take=`` names it."""
    if not isinstance(take, Mapping):
        raise UsageError(f'take= takes a dict such as {{"x": slice(0, 96)}}, not {take!r}')
    for keyword, given in (("last", last), ("take", take)):
        if unknown := [name for name in given if name not in names]:
            raise UsageError(
                f"{keyword}= names {quote_some(unknown)}; the fields are {quote_some(names, 20)}"
            )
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
        return f"{problem}; series joins rows that have gaps between them, and pad_end=True pads windows"
    return f"{problem}; pad_end=True pads them"
