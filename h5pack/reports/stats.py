"""``info --stats``: figures and a small histogram for each column."""

from __future__ import annotations

import glob
from collections.abc import Iterator
from math import isfinite, prod
from typing import Any

import numpy as np

from h5pack.reading.blocks import read_block, schema_of
from h5pack.reading.opening import open as open_store
from h5pack.reading.scanning import scan_decoded
from h5pack.reading.stats import BLOCK_BYTES
from h5pack.reading.summaries import Blocks, Summary, count_values
from h5pack.reports.cat import names_of
from h5pack.schema import Field, Values
from h5pack.text_tables import one_line, some, table

Record = dict[str, Any]

_BINS = 12
_BARS = " ▁▂▃▄▅▆▇█"
#: A field with more columns than this, such as an image, is summed up as one.
_MAX_COLUMNS = 256
_TOP_CATEGORIES = 5
_FIGURES = ("min", "max", "mean", "std")


def gather(path: str, group: str) -> list[Record]:
    """A record for each column. Histograms have equal bins from the least finite value to the greatest."""
    records = []
    with open_store(path, group=None if group == "/" else glob.escape(group)) as store:
        for field in schema_of(store):

            def blocks(name: str = field.name) -> Iterator[Values]:
                scan = scan_decoded(store._view, BLOCK_BYTES, [name])
                return (read_block(store, rows, [name])[name] for rows in scan)

            records += [_categories(field, blocks)] if field.has_categories else _numbers(field, blocks)
    return records


def _categories(field: Field, blocks: Blocks) -> Record:
    counts, missing = count_values(blocks()) or ({}, 0)
    name = field.name
    return {
        "field": name,
        "column": name,
        "count": sum(counts.values()),
        "missing": missing,
        "counts": counts,
    }


def _numbers(field: Field, blocks: Blocks) -> list[Record]:
    apart = not field.varies and prod(field.shape) <= _MAX_COLUMNS
    together = f"{field.name} ({'bytes' if field.kind == 'text' else 'all values'})"
    summary = Summary(field, blocks, range(-len(field.shape), 0) if apart else ())
    histograms = summary.histograms(np.arange(summary.width), _BINS)
    return [
        {
            "field": field.name,
            "column": name,
            **{key: _plain(summary.stats[key][n]) for key in ("count", "missing", *_FIGURES)},
            "histogram": None if field.dtype.kind == "c" else histograms[n].tolist(),
        }
        for n, name in enumerate(names_of(field) if apart else [together])
    ]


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
