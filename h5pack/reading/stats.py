"""Statistics of each column of a field, in one pass and bounded memory."""

from __future__ import annotations

from dataclasses import dataclass, fields
from math import prod
from typing import Any

import numpy as np

from h5pack.errors import UsageError, quote
from h5pack.reading.indexing import Choice
from h5pack.reading.scanning import scan_view
from h5pack.reading.view import View
from h5pack.schema import Array, Ragged, Text
from h5pack.units import MIB

_BLOCK_BYTES = 8 * MIB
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
    """Running figures, merged block by block as Chan, Golub and LeVeque do, which loses no precision."""

    def __init__(self, width: int, dtype: np.dtype[Any]) -> None:
        self.total = 0
        self.count = np.zeros(width, np.int64)
        self.mean = np.zeros(width, np.promote_types(dtype, np.float64))
        self.squares = np.zeros(width, self.mean.real.dtype)
        self.infinite = np.zeros_like(self.mean)
        self.low, self.high = np.zeros(width, dtype), np.zeros(width, dtype)

    def add(self, values: Array, missing: Array | None) -> None:
        """Take in a block of shape (rows, width), leaving out the values that are ``missing``."""
        # NumPy reduces fastest along the last axis, unless that is short.
        flip = values.shape[1] < 64
        values, axis = (np.ascontiguousarray(values.T), 1) if flip else (values, 0)
        wide = values.astype(self.mean.dtype)
        count = np.full(len(self.count), values.shape[axis])
        if missing is not None and missing.any():
            missing = np.ascontiguousarray(missing.T) if flip else missing
            count -= missing.sum(axis)
            wide[missing] = 0
            some = np.take_along_axis(values, missing.argmin(axis, keepdims=True), axis)
            values = np.where(missing, some, values)
        else:
            missing = None
        low, high = values.min(axis), values.max(axis)
        new, seen = self.count == 0, count > 0
        self.low = np.where(seen & (new | (low < self.low)), low, self.low)
        self.high = np.where(seen & (new | (high > self.high)), high, self.high)

        mean = wide.sum(axis) / np.maximum(count, 1)
        self.infinite += np.where(np.isfinite(mean), 0, mean)
        wide -= np.expand_dims(mean, axis)
        if missing is not None:
            wide[missing] = 0
        wide = np.abs(wide) if wide.dtype.kind == "c" else wide
        shift, weight = mean - self.mean, count / np.maximum(self.count + count, 1)
        self.squares += np.square(wide, out=wide).sum(axis) + np.abs(shift) ** 2 * (self.count * weight)
        self.mean += shift * weight
        self.count += count
        self.total += values.shape[axis]


def compute_stats(view: View, name: str, *, pooled: bool = False) -> Stats:
    """The `Stats` of one field over a view's rows: of each column or, if ``pooled``, of all together."""
    field = view.fields[name]
    if field.dtype.kind not in "biufcMm":
        raise UsageError(f"field {quote(name)} holds {field.dtype}, which has no statistics")
    shape = () if pooled or field.kind == "text" else field.shape
    timed = field.dtype.kind in "Mm"
    width = prod(shape)
    moments = _Moments(width, np.dtype(np.int64) if timed or field.kind == "text" else field.dtype)
    step = max(_STEP_VALUES // max(width, 1), 16)
    with np.errstate(all="ignore"):
        for rows in scan_view(view, _BLOCK_BYTES, [name]) if width else ():
            choice = Choice.run(rows.start, rows.stop)
            block = view.read(name, choice.starts, choice.lengths, True)
            if isinstance(block, Ragged):
                block = block.lengths if isinstance(block, Text) else block.values
            block = block.reshape(-1, width)
            for start in range(0, len(block), step):
                values = block[start : start + step]
                missing = np.isnan(values) if values.dtype.kind in "fcMm" else None
                if field.kind in ("text", "category"):
                    missing = values == (0 if field.kind == "text" else -1)
                moments.add(values.view(np.int64) if timed else values, missing)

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
    figures = (moments.count, moments.total - moments.count, low, high, mean, std)
    return Stats(*(each.reshape(shape)[()] for each in figures))


def _as_time(values: Array, empty: Array, dtype: np.dtype[Any]) -> Array:
    return np.where(empty, np.iinfo(np.int64).min, values.astype(np.int64)).view(dtype)
