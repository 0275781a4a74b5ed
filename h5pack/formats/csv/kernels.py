"""The C++ kernels for text. They decline all that is not regular, and plain Python then takes over.

``arrow`` has the same functions, from `split_rows` on, for where the extension is not built.
"""

from __future__ import annotations

import sys
from functools import lru_cache
from importlib import import_module
from typing import Any

import numpy as np

from h5pack.formats.csv.cells import Missing, time_unit
from h5pack.formats.csv.dialect import Dialect
from h5pack.formats.csv.grammar import count_line_ends
from h5pack.formats.csv.split import Cells, Split, Way
from h5pack.native import BUILT, extension
from h5pack.schema import Array, DType, Text

#: Plain Python reads fewer cells than this in less time than it takes to import pyarrow.
ARROW_CELLS = 20_000

_kernels: Any = BUILT


def describe_parser() -> str:
    """Which parser is in use, for ``--version``."""
    if extension():
        return "C++ number parser"
    return f"Python number parser (the C++ one is {'turned off' if BUILT else 'not built'})"


def fast_path(cells: int) -> Any:
    """This module, or ``arrow`` in its place, or None if plain Python is quickest for so many cells."""
    if extension():
        return sys.modules[__name__]
    return import_module("h5pack.formats.csv.arrow") if cells > ARROW_CELLS else None


@lru_cache(maxsize=8)
def _pack(missing: Missing) -> tuple[bytes, bytes]:
    words = sorted((word.encode(errors="replace") for word in missing.words), key=len)
    return b"\n".join(words), np.array(missing.numbers, np.float64).tobytes()


def split_rows(
    data: memoryview, parts: Array, dialect: Dialect, ways: Array, missing: Missing, limit: int | None = None
) -> Split | None:
    """The rows between each start and stop in ``parts``, or the first ``limit`` of them.

    None unless every line is part of a good row, and every cell of a number column is a plain number.
    """
    # A row takes a line, and a byte for each cell.
    room = min(count_line_ends(data) + len(parts), (len(data) + len(parts)) // dialect.width)
    sample = limit is not None and limit < room
    room = min(room, limit or room)
    cut = np.flatnonzero(ways == Way.CUT)
    counts, lines = np.zeros(len(parts), np.int64), np.empty(room, np.int64)
    grid, traits = np.empty((room, np.count_nonzero(ways) - len(cut))), np.zeros(dialect.width, np.uint32)
    values, offsets = (
        np.empty(len(data) if len(cut) else 0, np.uint8),
        np.empty(room * len(cut) + 1, np.int64),
    )
    found = _kernels.split_rows(
        *(data, parts, dialect.grammar.packed, ways, dialect.trailing > 0, sample, *_pack(missing)),
        *(counts, lines, grid, traits, values, offsets),
    )
    if found is None:
        return None
    rows, line_count, suspects = found

    def take(start: int, stop: int) -> Text:
        first = int(cut.searchsorted(start))
        return Text(values, offsets)[first * rows : (first + stop - start) * rows]

    suspects = np.frombuffer(suspects, np.uintp).reshape(-1, 3).tolist()
    return Split(Cells(rows, take), grid[:rows], traits, counts, lines[:rows], line_count, suspects)


def read_numbers(cells: Text, width: int, mark: str, missing: Missing) -> tuple[Array, Array] | None:
    """Plain numbers, column after column, as float64 of shape (width, rows), with each column's traits."""
    values, traits = np.empty((width, len(cells) // width)), np.zeros(width, np.uint32)
    done = _kernels.read_numbers(cells.values, cells.offsets, values, traits, mark.encode(), *_pack(missing))
    return (values, traits) if done else None


def read_integers(cells: Text, dtype: DType) -> Array | None:
    """Integers without gaps or leading zeros, as int64 or uint64."""
    values = np.empty(len(cells), dtype)
    return values if _kernels.read_integers(cells.values, cells.offsets, values, dtype.kind == "u") else None


def read_times(cells: Text, known: int, missing: Missing) -> tuple[Array, int] | None:
    """ISO times that are spelled as the traits ``known`` allow, in their unit, with their own traits."""
    values = np.empty(len(cells), np.int64)
    traits = _kernels.read_times(cells.values, cells.offsets, values, known, _pack(missing)[0])
    return (values.view(f"datetime64[{time_unit(known)}]"), traits) if traits else None


def find_distinct(cells: Text) -> tuple[list[str], Array]:
    """The distinct cells in first-seen order, and each cell's position among them."""
    codes, firsts = np.empty(len(cells), np.int64), np.empty(len(cells), np.int64)
    count = _kernels.code_cells(cells.values, cells.offsets, codes, firsts)
    data, starts = cells.values.tobytes(), firsts[:count]
    edges = zip(cells.offsets[starts].tolist(), cells.offsets[starts + 1].tolist(), strict=True)
    return [data[start:stop].decode(errors="surrogateescape") for start, stop in edges], codes
