"""Cutting a view into runs of rows that can be read one after another in bounded memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from math import prod

from h5pack.reading.view import AllRows, View

# A run may exceed its size by this factor to take in whole chunks, which are then decoded only once.
_STRETCH = 4
_DECODED_ROWS = 4


def row_bytes(view: View, names: Iterable[str] | None = None) -> int:
    """The mean size of a row in memory."""
    total = 0
    for name in names or view.fields:
        field = view.fields[name]
        each = view.files.row_bytes(name) if field.varies else field.item_bytes
        total += each * prod(view.frame(name))
    return max(total, 1)


def scan_view(view: View, block_bytes: int, names: Iterable[str] | None = None) -> Iterator[slice]:
    """Slices that cover a view, each with about ``block_bytes`` of the named fields, or of all."""
    names = list(names or view.fields)
    step = max(block_bytes // row_bytes(view, names), 1)
    start = 0
    while start < view.rows:
        stop = min(start + step, view.rows)
        if isinstance(view, AllRows):
            if stop < view.rows:
                before, after = view.files.chunk_around(stop)
                stop = before if before > start else after if after - start <= _STRETCH * step else stop
            # Rows of varying length can be far above their mean.
            varying = [name for name in names if view.fields[name].varies]
            while (
                stop - start > 1
                and sum(view.files.count_bytes(name, start, stop) for name in varying) > 2 * block_bytes
            ):
                stop = (start + stop) // 2
        yield slice(start, stop)
        start = stop


def scan_decoded(view: View, block_bytes: int, names: Iterable[str] | None = None) -> Iterator[slice]:
    """`scan_view` for rows that will be decoded, whose size a file's own says little about."""
    names = list(names or view.fields)
    step = _DECODED_ROWS if any(view.fields[name].encoding for name in names) else view.rows
    for rows in scan_view(view, block_bytes, names):
        yield from (
            slice(start, min(start + step, rows.stop)) for start in range(rows.start, rows.stop, step)
        )
