"""Statistics of each column of a field, in one pass and bounded memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from math import prod
from typing import Any

import numpy as np

from h5pack.errors import UsageError, quote
from h5pack.reading.keys import Classes
from h5pack.reading.media import decode_flat
from h5pack.reading.rowmaps import as_run
from h5pack.reading.scanning import scan_decoded
from h5pack.reading.view import View
from h5pack.schema import Array, Field, Media, Ragged, Text
from h5pack.units import MIB

BLOCK_BYTES = 8 * MIB
# The values worked on at a time, as float64, stay in the CPU's cache.
_STEP_VALUES = 1 << 16


@dataclass(frozen=True)
class Stats:
    """Each has the shape of a stored row, so ``(batch - stats.mean) / stats.std`` works, for windows too.

    ``count`` is of the values that are not missing. NaN, NaT, empty text and the category -1 are missing.
    ``std`` divides by ``count``, as NumPy's does. Text is measured by its length in bytes, and categories
    by their codes. ``stats["mean"]`` is ``stats.mean``.
    """

    count: Any
    missing: Any
    min: Any
    max: Any
    mean: Any
    std: Any

    def keys(self) -> list[str]:
        return [each.name for each in fields(self)]

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


class _Moments:
    """Running figures of each class, merged as Chan, Golub and LeVeque do, which loses no precision."""

    def __init__(self, classes: int, width: int, dtype: np.dtype[Any]) -> None:
        shape = classes, width
        self.total, self.count = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        self.mean = np.zeros(shape, np.promote_types(dtype, np.float64))
        self.squares = np.zeros(shape, self.mean.real.dtype)
        self.infinite = np.zeros_like(self.mean)
        self.low, self.high = np.zeros(shape, dtype), np.zeros(shape, dtype)

    def add(self, values: Array, missing: Array | None, classes: Array | slice, sizes: Array) -> None:
        """Take in a block of shape (rows, width), leaving out the values that are ``missing``.

        Its rows come in a run for each of the ``classes``, of these ``sizes``.
        """
        # NumPy reduces fastest along the last axis, unless that is short.
        order: Any = "F" if values.shape[1] < 64 else "C"
        values, firsts = np.asarray(values, order=order), np.cumsum(sizes) - sizes

        def reduce(function: Any, block: Array, **options: Any) -> Any:
            if len(sizes) == 1:
                return function.reduce(block, keepdims=True, **options)
            return function.reduceat(block, firsts, **options)

        wide, lows, highs = values.astype(self.mean.dtype), values, values
        count = np.broadcast_to(sizes[:, None], (len(sizes), values.shape[1]))
        missing = np.asarray(missing, order=order) if missing is not None and missing.any() else None
        if missing is not None:
            count = count - reduce(np.add, missing, dtype=np.int64)
            wide[missing] = 0
            limits = (
                (np.inf, -np.inf) if values.dtype.kind in "fc" else (np.iinfo(values.dtype).max, values.min())
            )
            lows, highs = (np.where(missing, values.dtype.type(limit), values) for limit in limits)
        low, high, before = reduce(np.minimum, lows), reduce(np.maximum, highs), self.count[classes]
        new, seen = before == 0, count > 0
        self.low[classes] = np.where(seen & (new | (low < self.low[classes])), low, self.low[classes])
        self.high[classes] = np.where(seen & (new | (high > self.high[classes])), high, self.high[classes])

        mean = reduce(np.add, wide) / np.maximum(count, 1)
        self.infinite[classes] += np.where(np.isfinite(mean), 0, mean)
        wide -= mean if len(sizes) == 1 else mean.repeat(sizes, axis=0)
        if missing is not None:
            wide[missing] = 0
        wide = np.abs(wide) if wide.dtype.kind == "c" else wide
        shift, weight = mean - self.mean[classes], count / np.maximum(before + count, 1)
        within = reduce(np.add, np.square(wide, out=wide))
        self.squares[classes] += within + np.abs(shift) ** 2 * (before * weight)
        self.mean[classes] += shift * weight
        self.count[classes] += count
        self.total[classes] += sizes[:, None]


def compute_stats(view: View, name: str, axes: tuple[int, ...] | None, classes: Classes | None = None) -> Any:
    """The `Stats` of one field or, in one pass, a dict of those of each class.

    Of a stored row's axes they keep ``axes``, or all.
    """
    field = view.fields[name].decoded
    if field.dtype.kind not in "biufcMm":
        raise UsageError(f"field {quote(name)} holds {field.dtype}, which has no statistics")
    stored = () if field.kind == "text" else field.shape
    kept = [axis - len(stored) for axis in (range(len(stored)) if axes is None else axes)]
    shape, number = tuple(stored[axis] for axis in kept), 1 if classes is None else len(classes.counts)
    width = prod(shape)

    def blocks() -> Iterator[tuple[Array, Array | None]]:
        for rows in scan_decoded(view, BLOCK_BYTES, [name]) if prod(stored) else ():
            block = view.read(name, *as_run(rows), True)
            block = decode_flat(block) if isinstance(block, Media) else block
            items: Any = prod(view.frame(name))  # how many lines of the block each row gives
            if isinstance(block, Ragged) and not isinstance(block, Text):
                items = block.lengths.reshape(-1, items).sum(axis=1)
            codes = None if classes is None else classes.codes[rows].repeat(items * prod(stored) // width)
            yield as_lines(block, kept, width), codes

    figures = (each.reshape(number, *shape) for each in measure(field, width, blocks(), number))
    each = list(map(Stats, *figures))
    return each[0] if classes is None else dict(zip(classes.values(), each, strict=True))


def as_lines(block: Array | Ragged, kept: Sequence[int], width: int) -> Array:
    """The numbers that are measured, as ``(lines, width)``. ``kept`` are the axes of a line, from the end."""
    if isinstance(block, Ragged):
        block = block.lengths if isinstance(block, Text) else block.values
    return np.moveaxis(block, kept, range(-len(kept), 0)).reshape(-1, width)


def in_steps(lines: Array) -> Iterator[slice]:
    """Slices of as many lines as are best worked on at a time."""
    step = max(_STEP_VALUES // max(lines.shape[1], 1), 16)
    return (slice(start, start + step) for start in range(0, len(lines), step))


def measure(
    field: Field, width: int, blocks: Iterable[tuple[Array, Array | None]], classes: int = 1
) -> list[Array]:
    """The figures of `Stats`, each as ``(classes, width)``, from blocks of lines and any class of each."""
    timed = field.dtype.kind in "Mm"
    moments = _Moments(classes, width, np.dtype(np.int64) if timed or field.kind == "text" else field.dtype)
    with np.errstate(all="ignore"):
        for block, codes in blocks:
            for step in in_steps(block):
                values = block[step]
                present: Array | slice = slice(None)
                sizes = np.array([len(values)])
                if codes is not None:
                    values = values[codes[step].argsort(kind="stable")]
                    present, sizes = np.unique(codes[step], return_counts=True)
                missing = np.isnan(values) if values.dtype.kind in "fcMm" else None
                if field.kind == "text" or field.has_categories:
                    missing = values == (0 if field.kind == "text" else -1)
                moments.add(values.view(np.int64) if timed else values, missing, present, sizes)

        empty = moments.count == 0
        mean = np.where(empty, np.nan, np.where(moments.infinite == 0, moments.mean, moments.infinite))
        std = np.sqrt(moments.squares / moments.count)
        low, high = moments.low, moments.high
        if timed:
            unit = np.dtype(field.dtype.str.replace("M", "m"))
            low, high, mean = (_as_time(each, empty, field.dtype) for each in (low, high, mean.round()))
            std = _as_time(std.round(), empty, unit)
        elif empty.any():
            low, high = np.where(empty, np.nan, low), np.where(empty, np.nan, high)
    return [moments.count, moments.total - moments.count, low, high, mean, std]


def _as_time(values: Array, empty: Array, dtype: np.dtype[Any]) -> Array:
    return np.where(empty, np.iinfo(np.int64).min, values.astype(np.int64)).view(dtype)
