"""A block once it is split into cells, in the form that ``kernels``, ``arrow`` and plain Python all give."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from h5pack.formats.csv.grammar import Row
from h5pack.schema import Array, Text


class Way:
    """What `split_rows` does with a column: drop it, read numbers with either mark, or cut it into cells."""

    DROP, POINT_NUMBER, COMMA_NUMBER, CUT = range(4)

    @staticmethod
    def numbers(ways: Array) -> Array:
        return np.asarray((ways == Way.POINT_NUMBER) | (ways == Way.COMMA_NUMBER))


class Cells(NamedTuple):
    """The cells of a block, as text."""

    rows: int
    #: The cells of the columns from ``start`` to ``stop``, column after column.
    take: Callable[[int, int], Text]
    #: Whether several columns can be taken at once, which is what keeps wide tables quick.
    joined: bool = True

    @classmethod
    def from_rows(cls, rows: Sequence[Row]) -> Cells:
        count = len(rows)
        flat = list(chain.from_iterable(zip(*rows, strict=True))) if count != 1 else rows[0]
        text = Text.from_lengths(np.frombuffer(b"".join(flat), np.uint8), map(len, flat))
        return cls(count, lambda start, stop: text[start * count : stop * count])


class Split(NamedTuple):
    """What `split_rows` gives: the rows of some parts of the data, as numbers and as cut cells."""

    #: The columns that were cut.
    cells: Cells
    #: The columns that were read as numbers, and the traits of those among all columns.
    grid: Array
    traits: Array
    #: The number of rows in each part.
    counts: Array
    #: The line of each row, from 1. Only for one part.
    lines: Array
    line_count: int
    #: The start, stop and line of rows whose quotes may have taken in other rows.
    suspects: list[list[int]]
