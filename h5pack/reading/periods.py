"""Splits in time: cutting at given times, and refusing a cut that would train on the future."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from h5pack.errors import UsageError, quote, quote_some
from h5pack.reading.indexing import Choice, fetch
from h5pack.reading.keys import Key
from h5pack.reading.rowmaps import row_numbers, row_slices, row_type
from h5pack.reading.scanning import scan_view
from h5pack.reading.selections import Selection
from h5pack.reading.series import Series, is_series
from h5pack.reading.times import as_datetimes, as_durations, compare_values
from h5pack.reading.view import Derived, View, lineage
from h5pack.reading.windows import Windows
from h5pack.schema import Array
from h5pack.units import MIB

_NEVER = np.iinfo(np.int64).max


def label_periods(view: View, key: Any, cuts: Array) -> Array:
    """How many of the cuts each row has reached. A window that spans one gets ``len(cuts) + 1``."""
    key = _default_key(view) if key is None else key
    labels = np.empty(view.rows, row_type(len(cuts) + 1))
    if isinstance(key, str) and any(isinstance(each, Windows) for each in lineage(view)):
        # All steps count, even those that last= or take= leaves out of the key.
        assert isinstance(view, Derived)
        inner = label_periods(view.parent, key, cuts)
        changes = np.flatnonzero(inner[1:] != inner[:-1])
        for step in row_slices(view.rows):
            firsts, lasts = view.parent_rows(row_numbers(step))
            is_whole = changes.searchsorted(firsts) == changes.searchsorted(lasts)
            labels[step] = np.where(is_whole, inner[firsts], len(cuts) + 1)
        return labels
    times = Key(view, key, "key=")
    names = None if times.names is None else np.array([*times.names, ""])
    for rows, values in times.blocks():
        values = values if names is None else names[values]
        values = values if times.is_measured else _read_dates(values, times.label)
        if (missing := values != values).any():
            raise UsageError(
                f"{times.label} is missing in row {rows.start + missing.argmax():,}, which then has no part; "
                "leave out such rows with select"
            )
        labels[rows] = compare_values(operator.ge, values[:, None], _like(values, cuts, times.label)).sum(
            axis=1
        )
    return labels


def _default_key(view: View) -> str:
    """The key that orders a series, or else the only field of datetimes."""
    sorts = [each.sort for each in lineage(view) if isinstance(each, Series) and each.sort]
    if len(found := sorts[:1] or _time_fields(view)) != 1:
        raise UsageError(
            f"at= needs key=, the field or column to cut in, such as {quote_some(found or view.fields)}"
        )
    return found[0]


def _time_fields(view: View) -> list[str]:
    return [name for name, field in view.fields.items() if field.dtype.kind == "M" and not field.varies]


def _read_dates(texts: Array, label: str) -> Array:
    """Dates that are kept as text or categories, as those in paths are."""
    distinct, places = np.unique(texts.astype(str), return_inverse=True)
    try:
        if not np.char.isdigit(distinct).any():  # NumPy would take 20240601 for a year
            return np.asarray(as_datetimes(distinct)[places])
    except UsageError:
        pass
    raise UsageError(f"{label} holds names that are not dates such as '2024-06-01'; give numbers or times")


def _like(values: Array, cuts: Array, label: str) -> Array:
    """The cuts in a type that compares with the values."""
    if values.dtype.kind == "M":
        cuts = as_datetimes(cuts)
    elif values.dtype.kind == "m" and cuts.dtype.kind in "Om":
        cuts = as_durations(cuts)
    elif values.dtype.kind == "m" or cuts.dtype.kind not in "iuf":
        raise UsageError(f"{label} holds {values.dtype}, unlike at={quote(cuts.tolist()[0])}")
    if not (cuts[1:] > cuts[:-1]).all():
        raise UsageError(f"the cuts in at= must ascend, unlike {quote_some(cuts.astype(str).tolist())}")
    return cuts


def check_not_future(view: View, firsts: Array, parts: Sequence[Selection]) -> None:
    """Refuse parts of the segments at ``firsts`` if every field of datetimes shows them out of order.

    Segments may cover one period side by side, but none may begin after a later part of another has.
    """
    names = [] if is_series(view) else _time_fields(view)
    for name in names:
        lows, highs = np.stack([_time_ranges(part, name, firsts) for part in parts], axis=1)
        falls = (highs[:-1] > np.minimum.accumulate(lows[::-1])[::-1][1:]).any()
        follows = lows[0].max(initial=-_NEVER, where=lows[0] < _NEVER) > lows[1:].min()
        if not falls and not follows:
            return
    if names:
        raise UsageError(
            f'by="time" cuts each source on its own, so by {quote(names[0])} it would train on the future; '
            f'cut at a time with split(at=..., key="{names[0]}"), or order the rows first with '
            f'series(None, sort="{names[0]}"), or with series(key) for each value of a key'
        )


def _time_ranges(part: Selection, name: str, firsts: Array) -> Array:
    """The earliest and the latest time that a part has of each segment, as int64."""
    lows, highs = ranges = np.full((2, len(firsts)), [[_NEVER], [-_NEVER]])
    for rows in scan_view(part, 8 * MIB, [name]):
        times = fetch(part, name, Choice.run(rows.start, rows.stop)).reshape(rows.stop - rows.start, -1)
        segments = firsts.searchsorted(part.parent_rows(row_numbers(rows))[0], side="right") - 1
        numbers = times.view(np.int64)  # in which NaT is the least
        np.minimum.at(lows, segments, np.where(np.isnat(times), _NEVER, numbers).min(axis=1))
        np.maximum.at(highs, segments, numbers.max(axis=1))
    return ranges
