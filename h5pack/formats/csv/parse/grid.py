"""The optional C++ parser of plain numbers. It declines all else, and the general path then takes over."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from h5pack.formats.csv.dialect import Dialect
from h5pack.formats.csv.parse.decimals import Missing
from h5pack.formats.csv.parse.tokens import Bytes
from h5pack.native import BUILT, extension
from h5pack.schema import Array, Text


def describe_parser() -> str:
    if extension():
        return "C++ number parser"
    return f"Python number parser (the C++ one is {'turned off' if BUILT else 'not built'})"


def feed_counter() -> Callable[[Bytes | memoryview], int]:
    """The quickest function at hand that counts line feeds."""
    module = extension()
    return module.count_feeds if module else lambda data: bytes(data).count(b"\n")


def _spell(missing: Missing) -> tuple[bytes, bytes]:
    return "\n".join(missing.words).encode(errors="replace"), np.array(missing.numbers, np.float64).tobytes()


def parse_grid(body: memoryview, dialect: Dialect, mark: str, missing: Missing) -> tuple[Array, Array] | None:
    """Lines, the last without its line end, as float64 rows, with each column's traits."""
    module, delimiter = extension(), dialect.delimiter.encode()
    if module is None or len(delimiter) > 1:
        return None
    rows = module.count_feeds(body) + 1
    if rows * dialect.width > len(body) + 1:
        return None
    grid, traits = np.empty((rows, dialect.width)), np.zeros(dialect.width, np.uint32)
    done = module.parse_lines(
        body, grid, traits, delimiter, dialect.trailing > 0, mark.encode(), *_spell(missing)
    )
    return (grid, traits) if done else None


def parse_cells(cells: Text, width: int, mark: str, missing: Missing) -> tuple[Array, Array] | None:
    """Cells that are already apart, column after column, as float64 of shape (width, rows), with traits."""
    module = extension()
    assert module is not None
    values, traits = np.empty((width, len(cells) // width)), np.zeros(width, np.uint32)
    done = module.parse_cells(cells.values, values, traits, cells.offsets, mark.encode(), *_spell(missing))
    return (values, traits) if done else None
