"""``info --stats``: figures and a small histogram for each column."""

from __future__ import annotations

import glob
from math import isfinite, prod
from typing import Any

import numpy as np

from h5pack.reading.blocks import read_block, scan, schema_of
from h5pack.reading.media import decode_flat
from h5pack.reading.opening import open as open_store
from h5pack.reading.scanning import scan_decoded
from h5pack.reading.stats import Stats, compute_stats
from h5pack.reading.store import Store
from h5pack.reports.cat import names_of
from h5pack.schema import Array, Coded, Field, Media, Ragged, Text, Values
from h5pack.text_tables import one_line, some, table
from h5pack.units import MIB

Record = dict[str, Any]

_BINS = 12
_BARS = " ▁▂▃▄▅▆▇█"
#: A field with more columns than this, such as an image, is summed up as one.
_MAX_COLUMNS = 256
_TOP_CATEGORIES = 5
_FIGURES = ("min", "max", "mean", "std")


def gather(path: str, group: str) -> list[Record]:
    """A record for each column. Histograms have equal bins from the least finite value to the greatest."""
    with open_store(path, group=None if group == "/" else glob.escape(group)) as store:
        return [
            record
            for field in schema_of(store)
            for record in ([_categories(store, field)] if field.has_categories else _numbers(store, field))
        ]


def _categories(store: Store, field: Field) -> Record:
    names = list(store[field.name].categories or ())
    counts = np.zeros(len(names) + 1, np.int64)
    for rows in scan(store, 8 * MIB):
        values = read_block(store, rows, [field.name])[field.name]
        assert isinstance(values, Coded)
        counts += np.bincount(values.codes + 1, minlength=len(counts))
    order = np.argsort(-counts[1:], kind="stable").tolist()
    return {
        "field": field.name,
        "column": field.name,
        "count": int(counts[1:].sum()),
        "missing": int(counts[0]),
        "counts": {names[n]: int(counts[n + 1]) for n in order},
    }


def _numbers(store: Store, field: Field) -> list[Record]:
    apart = not field.varies and prod(field.shape) <= _MAX_COLUMNS
    together = f"{field.name} ({'bytes' if field.kind == 'text' else 'all values'})"
    names = names_of(field) if apart else [together]
    figures = compute_stats(store._view, field.name, None if apart else ())
    stats = Stats(*(np.reshape(figure, -1) for figure in vars(figures).values()))
    histograms = _histograms(store, field, stats) if field.dtype.kind != "c" else [None] * len(names)
    return [
        {
            "field": field.name,
            "column": name,
            **{key: _plain(stats[key][n]) for key in ("count", "missing", *_FIGURES)},
            "histogram": histograms[n],
        }
        for n, name in enumerate(names)
    ]


def _histograms(store: Store, field: Field, stats: Stats) -> list[Any]:
    width = len(stats.count)

    def blocks() -> Any:
        for rows in scan_decoded(store._view, 2 * MIB):
            yield _as_floats(read_block(store, rows, [field.name])[field.name]).reshape(-1, width)

    low, high = _as_floats(stats.min), _as_floats(stats.max)
    if np.isinf([low, high]).any():
        low, high = np.full(width, np.inf), np.full(width, -np.inf)
        for values in blocks():
            low = np.minimum(low, values.min(0, initial=np.inf, where=np.isfinite(values)))
            high = np.maximum(high, values.max(0, initial=-np.inf, where=np.isfinite(values)))
    counts = np.zeros(width * _BINS, np.int64)
    with np.errstate(all="ignore"):
        bin_width = np.where(high > low, high / _BINS - low / _BINS, 1)  # their difference could overflow
        for values in blocks():
            bins = (values / bin_width - low / bin_width).clip(0, _BINS - 1).astype(np.int64)
            bins += np.arange(width) * _BINS
            counts += np.bincount(bins[np.isfinite(values)], minlength=len(counts))
    return list(counts.reshape(width, _BINS).tolist())


def _as_floats(values: Values) -> Array:
    """What `Stats` measures, with NaN for missing."""
    assert not isinstance(values, Coded)
    if isinstance(values, Text):
        return np.where(values.lengths > 0, values.lengths, np.nan)
    values = decode_flat(values) if isinstance(values, Media) else values
    array = values.values if isinstance(values, Ragged) else values
    with np.errstate(over="ignore"):
        floats = array.astype(np.float64)
    return np.where(np.isnat(array), np.nan, floats) if array.dtype.kind in "Mm" else floats


def _plain(value: Any) -> Any:
    """A number, or a string for what JSON has no number for. Missing is None."""
    if value != value:
        return None
    if value.dtype.kind in "biu":
        return int(value)
    return float(value) if value.dtype.kind == "f" and isfinite(value) else str(value)


def stats_lines(records: list[Record]) -> list[str]:
    rows = [
        [
            record["column"],
            f"{record['missing']:,}",
            *(_short(record[key]) for key in _FIGURES),
            _bars(record["histogram"] or []),
        ]
        for record in records
        if "counts" not in record
    ]
    titles = ["column", "missing", *_FIGURES, "histogram"]
    text = ["", *table([titles, *rows], right=range(1, 6))] if rows else []
    for record in (record for record in records if "counts" in record):
        counts = list(record["counts"].items())
        top = some([f"{name} {number:,}" for name, number in counts[:_TOP_CATEGORIES]], len(counts))
        text += ["", f"  {one_line(record['column'])}: {top}; {record['missing']:,} missing"]
    return text


def _short(figure: Any) -> str:
    return f"{figure:.5g}" if isinstance(figure, float) else "-" if figure is None else str(figure)


def _bars(counts: list[int]) -> str:
    most = max(counts, default=0)
    return "".join(_BARS[-(-number * (len(_BARS) - 1) // most)] for number in counts) if most else ""
