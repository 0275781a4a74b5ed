"""Histograms and counts of a field's values, for `info --stats` and the page, in bounded memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import prod
from typing import Any

import numpy as np

from h5pack.reading.media import decode_flat
from h5pack.reading.stats import Stats, as_lines, in_steps, measure
from h5pack.schema import Array, Coded, Field, Media, Text, Values

#: Gives the same values of a field at each call: those of all rows, or of a sample.
Blocks = Callable[[], Iterable[Values]]

_MAX_DISTINCT = 1000
#: Longer text is no name of a class.
MAX_NAME_BYTES = 200


class Summary:
    """The `Stats` of each column, flat. The axes ``kept``, counted from the end, tell the columns apart."""

    def __init__(self, field: Field, blocks: Blocks, kept: Sequence[int]) -> None:
        self.field, self._blocks, self._kept = field.decoded, blocks, kept
        self.width = prod(self.field.shape[axis] for axis in kept)
        self._floats = self.field.dtype.kind == "f"
        #: Each column's least and greatest finite value, and whether all its finite values are whole.
        self.low, self.high = np.full(self.width, np.inf), np.full(self.width, -np.inf)
        self.whole = np.ones(self.width, bool)
        lines = ((self._note_range(each), None) for each in self._lines())
        self.stats = Stats(*(each[0] for each in measure(self.field, self.width, lines)))
        if not self._floats:
            self.low, self.high = self.stats.min, self.stats.max

    def _lines(self) -> Iterator[Array]:
        for block in self._blocks() if prod(self.field.shape) or self.field.kind == "text" else ():
            assert not isinstance(block, Coded)
            lines = as_lines(
                decode_flat(block) if isinstance(block, Media) else block, self._kept, self.width
            )
            yield from (lines[step] for step in in_steps(lines))

    def _note_range(self, lines: Array) -> Array:
        if self._floats:
            finite = np.where(np.isfinite(lines), lines, np.nan)
            finite = np.asarray(finite, order="F" if self.width < 64 else "C")
            self.low = np.fmin(self.low, np.fmin.reduce(finite), dtype=np.float64)
            self.high = np.fmax(self.high, np.fmax.reduce(finite), dtype=np.float64)
            if self.whole.any():
                self.whole &= ~(np.floor(finite) < finite).any(axis=0)
        return lines

    def histograms(self, columns: Array, bins: int, *, snap: bool = False) -> list[Array]:
        """For each of these columns, counts in equal bins from its least finite value to its greatest.

        With ``snap``, the bins of whole numbers each hold equally many of those, and so may be fewer.
        """
        counts = np.zeros(len(columns) * bins, np.int64)
        low, high = self.low[columns], self.high[columns]
        with np.errstate(all="ignore"):
            span = self._above(high, low)  # halved, as it could overflow
            size, used = np.where(span > 0, span / bins, 1), np.where(span > 0, bins, 1 if snap else bins)
            if snap:
                whole = self.whole[columns] & (span > 0) & (span < 1 << 30)
                size = np.where(whole, np.ceil((2 * span + 1) / bins) / 2, size)
                used = np.where(whole, span // size + 1, used).astype(int)
            for lines in self._lines() if self.field.dtype.kind != "c" else ():
                values = lines[:, columns]
                places = (self._above(values, low) / size).clip(0, bins - 1).astype(np.int64)
                there = values > 0 if self.field.kind == "text" else np.isfinite(values)
                counts += np.bincount((places + np.arange(len(columns)) * bins)[there], minlength=len(counts))
        return [each[:length] for each, length in zip(counts.reshape(-1, bins), used, strict=True)]

    def _above(self, values: Array, low: Array) -> Array:
        """Half of each value's distance from ``low``. Integers and times are subtracted exactly."""
        if values.dtype.kind in "fc" or low.dtype.kind in "fc":
            return np.asarray(values.real.astype(np.float64) / 2 - low.real / 2, np.float64)
        return np.asarray((values.astype(np.uint64) - low.astype(np.uint64)) / 2)


def count_values(blocks: Iterable[Values]) -> tuple[dict[Any, int], int] | None:
    """How often each name, text or number comes, the commonest first, and how many are missing.

    None if there are too many different texts or numbers for them to be classes.
    """
    counts, missing = Counter[Any](), 0
    names: Sequence[str] = ()
    coded: Any = 0
    for block in blocks:
        if isinstance(block, Coded):
            names = block.names
            coded = coded + np.bincount(block.codes + 1, minlength=len(names) + 1)
            continue
        if isinstance(block, Text):
            if block.lengths.max(initial=0) > MAX_NAME_BYTES:
                return None
            counts.update(block.tolist())
            missing += counts.pop("", 0)
        else:
            assert isinstance(block, np.ndarray)
            values, numbers = np.unique(block[block == block], return_counts=True)
            missing += block.size - int(numbers.sum())
            counts.update(dict(zip(values[: _MAX_DISTINCT + 1].tolist(), numbers.tolist(), strict=False)))
        if len(counts) > _MAX_DISTINCT:
            return None
    if np.ndim(coded):
        missing, counts = int(coded[0]), Counter(dict(zip(names, coded[1:].tolist(), strict=True)))
    return dict(counts.most_common()), missing
