"""The sources that the rows of a view come from."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from h5pack.errors import UsageError
from h5pack.reading.rowmaps import as_run, row_numbers, row_slices
from h5pack.reading.scanning import scan_view
from h5pack.reading.view import View
from h5pack.schema import Array, spans
from h5pack.units import MIB


def list_sources(view: View) -> list[str]:
    """The sources that give values to a view, each once, in stored order."""
    if view.parts:
        return list(dict.fromkeys(name for part in view.parts for name in list_sources(part)))
    origins = view.files.origins
    if view.row_mixes_sources:
        found = (origins.find(rows)[0] for rows in _rows_under(view))
    else:
        found = (sources for _, sources in find_sources(view, single_source_runs(view)))
    distinct = np.unique(np.concatenate([np.empty(0, np.int64), *map(np.unique, found)]))
    return list(dict.fromkeys(origins.names(distinct)))


def single_source_runs(view: View) -> Array | None:
    """The first row of each run of rows from one source, or None if each row must be looked up."""
    if view.segment_mixes_sources:
        return None
    try:
        return view.segments()
    except UsageError:
        return None


def find_sources(view: View, rows: Array | None) -> Iterator[tuple[slice, Array]]:
    """The number of the source of each of these rows, or of all rows, a step at a time."""
    for step in row_slices(view.rows if rows is None else len(rows)):
        stored = view.stored_rows(row_numbers(step) if rows is None else rows[step])
        yield step, view.files.origins.find(stored)[0]


def _rows_under(view: View) -> Iterator[Array]:
    """All stored rows that a view reads, in blocks. Runs of one read that overlap are joined."""
    for block in scan_view(view, 8 * MIB):
        for _, _, starts, lengths, _ in view.resolve(list(view.fields), *as_run(block), True):
            if lengths is not None:
                order = starts.argsort()
                stops = np.maximum.accumulate((starts + lengths)[order])
                starts = np.maximum(starts[order], np.append(0, stops[:-1]))
                starts = spans(starts, stops - starts)
            yield starts
