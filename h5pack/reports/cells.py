"""The values of a field as CSV cells. Arrow does the work, a whole block at a time and outside the GIL."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from h5pack.buffers import arrow_array, arrow_bytes, arrow_lists
from h5pack.schema import Array, Coded, Media, Ragged, Text, Values

# Besides what CSV demands: what a reader might trim, or take for a comment or for the delimiter.
_NEEDS_QUOTES = r'[",;|\t\r\n]|^[ #]| $'
_FORMULA = r"^[\t\r]|^[\x00-\x20]*[-=+@]"
# The one float32 whose shortest digits give its neighbour when they are read by way of float64.
_ROUNDS_TWICE = np.array(0x15AE43FD, np.uint32).view(np.float32)


def to_line(names: list[str], *, spreadsheet: bool) -> bytes:
    """The header."""
    return b",".join(_cells(Text.of(names), spreadsheet).to_pylist()) + b"\n"


def to_lines(block: list[Values], width: int, *, spreadsheet: bool) -> bytes:
    """The rows of these fields, which have ``width`` cells in all."""
    lines = _join(*(_cells(values, spreadsheet) for values in block), separator=",")
    # Readers pass over a line with nothing in it, so a row whose values are all missing quotes its first.
    empty = "," * (width - 1)
    lines = _join(_where(pc.equal(lines, _scalar(empty)), f'""{empty}', lines), "\n")
    _, offsets, data = lines.buffers()
    return bytes(memoryview(data)[: np.frombuffer(offsets, np.int64)[len(lines)]])


def _cells(values: Values, spreadsheet: bool) -> Any:
    """One string for each row: its cells, with commas between them. A ragged row is one cell."""
    if isinstance(values, Coded):
        values = Text.of(values.tolist())
    if isinstance(values, Media):
        kind, channels = values.encoding.kind, values.encoding.channels
        shapes = (
            "x".join(map(str, [*sides, channels])) if len(file) else "" for file, sides in values.files()
        )
        values = Text.of(shape and f"<{kind} {shape}>" for shape in shapes)
    if isinstance(values, Text):
        cells = arrow_bytes(values)
        if spreadsheet:
            cells = pc.if_else(pc.match_substring_regex(cells, _FORMULA), _join("'", cells), cells)
        return _quoted(cells)
    if isinstance(values, Ragged):
        cells = _spell(values.values.reshape(-1), missing="nan", alone=False)
        for side in reversed(values.values.shape[1:]):
            cells = _join("[", _runs(cells, np.arange(0, len(cells) + 1, side)), "]")
        for offsets in values.nesting():
            cells = _join("[", _runs(cells, offsets), "]")
        return _join('"', cells, '"')
    cells = _spell(values.reshape(-1), missing="", alone=values.ndim == 1)
    return cells if values.ndim == 1 else _runs(cells, np.arange(len(values) + 1) * values[0].size)


def _quoted(cells: Any) -> Any:
    needed = pc.match_substring_regex(cells, _NEEDS_QUOTES)
    if not needed.true_count:
        return cells
    return pc.if_else(needed, _join('"', pc.replace_substring(cells, '"', '""'), '"'), cells)


def _spell(values: Array, *, missing: str, alone: bool) -> Any:
    """The fewest digits that give each value back."""
    kind = values.dtype.kind
    if kind in "biu":
        return _by_arrow(values)
    if kind == "m":
        cells = _by_arrow(values.view(np.int64))
    elif kind == "M":
        cells = pc.replace_substring(_by_numpy(values), "T", " ")
    else:
        cells = _floats(values, alone) if values.dtype in (np.float32, np.float64) else _by_numpy(values)
    gaps = np.isnan(values.real) & ~(np.abs(values.imag) > 0) if kind == "c" else np.isnan(values)
    return _where(arrow_array(gaps), missing, cells)


def _floats(values: Array, alone: bool) -> Any:
    """Floats as text. With ``alone``, whole ones end in ``.0``, or that column would read as integers."""
    # Integers are quicker to spell, and Arrow would give large ones an exponent.
    with np.errstate(invalid="ignore"):
        integers = values.astype(np.int64)
        whole = (integers == values) & (np.abs(values) < 2.0 ** np.finfo(values.dtype).nmant)
    cells = None if whole.all() else _by_arrow(values)
    if cells is None or whole.any():
        plain = _join(_by_arrow(integers), ".0") if alone else _by_arrow(integers)
        cells = plain if cells is None else pc.if_else(arrow_array(whole), plain, cells)
    if values.dtype == np.float32 and (odd := np.abs(values) == _ROUNDS_TWICE).any():
        cells = pc.if_else(arrow_array(odd), _by_arrow(values.astype(np.float64)), cells)
    return _where(arrow_array((values == 0) & np.signbit(values)), "-0.0", cells)


def _by_arrow(values: Array) -> Any:
    return arrow_array(values).cast(pa.large_string()).view(pa.large_binary())


def _by_numpy(values: Array) -> Any:
    strings = values.astype("S")
    letters = strings.view(np.uint8).reshape(len(strings), strings.itemsize)
    return arrow_bytes(Text.from_lengths(letters[letters > 0], np.count_nonzero(letters, axis=1)))


def _runs(cells: Any, offsets: Array) -> Any:
    """The cells between each two offsets, with commas."""
    return pc.binary_join(arrow_lists(cells, offsets), _scalar(","))


def _join(*parts: Any, separator: str = "") -> Any:
    """Strings and arrays of strings, side by side."""
    strings = (_scalar(part) if isinstance(part, str) else part for part in (*parts, separator))
    return pc.binary_join_element_wise(*strings)


def _where(mask: Any, string: str, cells: Any) -> Any:
    return pc.if_else(mask, _scalar(string), cells) if mask.true_count else cells


@cache
def _scalar(string: str) -> Any:
    return arrow_bytes(Text.of([string]))[0]
