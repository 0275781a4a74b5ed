"""The order in which ``--access patches`` stores the elements of rows that differ on several axes.

A row is cut into tiles, which are short at its far edges. They follow each other in C order, as do the
elements of each.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from h5pack.schema import Array, Ragged


def to_tiles(rows: Ragged, tile: tuple[int, ...]) -> Ragged:
    """The rows as they are stored."""
    stored = np.empty(rows.values.shape, rows.values.dtype)
    for part, run in _pairs(rows, stored, tile):
        run[...] = part
    return replace(rows, values=stored)


def from_tiles(stored: Ragged, tile: tuple[int, ...]) -> Ragged:
    """Undo `to_tiles`."""
    rows = replace(stored, values=np.empty(stored.values.shape, stored.values.dtype))
    for part, run in _pairs(rows, stored.values, tile):
        part[...] = run
    return rows


def _pairs(rows: Ragged, stored: Array, tile: tuple[int, ...]) -> Iterator[tuple[Array, Array]]:
    """Each tile as a view of its row, and as a view of ``stored``."""
    flat, start = stored.reshape(-1), 0
    for row in rows.tolist():
        cuts = (
            [slice(first, first + side) for first in range(0, length, side)]
            for length, side in zip(row.shape, tile, strict=False)
        )
        for region in product(*cuts):
            part = row[region]
            yield part, flat[start : start + part.size].reshape(part.shape)
            start += part.size
