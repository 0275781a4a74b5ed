"""The values of a field as CSV cells. Arrow does the work, a whole block at a time and outside the GIL.

Arrays are handed over as buffers, since Arrow's friendlier constructors import pandas.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from h5pack.schema import Array, Coded, Ragged, Text, Values

# Besides what CSV demands: what a reader might trim, or take for a comment or for the delimiter.
_NEEDS_QUOTES = r'[",;|\t\r\n]|^[ #]| $'
_FORMULA = r"^[\t\r]|^[\x00-\x20]*[-=+@]"
# The one float32 whose shortest digits give its neighbour when they are read by way of float64.
_ROUNDS_TWICE = np.array(0x15AE43FD, np.uint32).view(np.float32)


def to_cells(values: Values, *, spreadsheet: bool, missing_time: str) -> Any:
    """One string for each row: its cells, with commas between them. A ragged row is one cell."""
    if isinstance(values, Coded):
        values = Text.of(values.tolist())
    if isinstance(values, Text):
        return _text(values, spreadsheet)
    if isinstance(values, Ragged):
        cells = _spell(values.values.reshape(-1), missing_time, alone=False)
        for side in reversed(values.values.shape[1:]):
            cells = join("[", _runs(cells, np.arange(0, len(cells) + 1, side)), "]")
        return join('"[', _runs(cells, values.offsets), ']"')
    cells = _spell(values.reshape(-1), missing_time, alone=values.ndim == 1)
    return cells if values.ndim == 1 else _runs(cells, np.arange(len(values) + 1) * values[0].size)


def join(*parts: Any, separator: str = "") -> Any:
    """Strings and arrays of strings, side by side."""
    return pc.binary_join_element_wise(
        *(_scalar(p) if isinstance(p, str) else p for p in (*parts, separator))
    )


def fill_empty(cells: Any, filler: str) -> Any:
    return pc.if_else(pc.equal(cells, _scalar("")), _scalar(filler), cells)


def as_bytes(cells: Any) -> bytes:
    """The strings, end to end."""
    _, offsets, data = cells.buffers()
    return bytes(memoryview(data)[: np.frombuffer(offsets, np.int64)[len(cells)]])


def _text(text: Text, spreadsheet: bool) -> Any:
    cells = _from_text(text)
    if spreadsheet:
        cells = pc.if_else(pc.match_substring_regex(cells, _FORMULA), join("'", cells), cells)
    quoted = pc.match_substring_regex(cells, _NEEDS_QUOTES)
    if not quoted.true_count:
        return cells
    return pc.if_else(quoted, join('"', pc.replace_substring(cells, '"', '""'), '"'), cells)


def _spell(values: Array, missing_time: str, *, alone: bool) -> Any:
    """The fewest digits that give each value back.

    Whole floats end in ``.0`` only when ``alone`` in their field, which would otherwise be read as integers.
    """
    kind = values.dtype.kind
    if kind in "iu":
        return _by_arrow(values)
    if kind == "b":
        return pc.if_else(_mask(values), _scalar("true"), _scalar("false"))
    if kind in "Mm":
        missing = np.isnat(values)
        if kind == "m":
            cells = _by_arrow(values.view(np.int64))
        else:
            cells = pc.replace_substring(_by_numpy(values), "T", " ")
        return pc.if_else(_mask(missing), _scalar(missing_time), cells) if missing.any() else cells
    if values.dtype not in (np.float32, np.float64):
        return _by_numpy(values)

    # Integers are quicker to spell, and Arrow would give large ones an exponent.
    with np.errstate(invalid="ignore"):
        integers = values.astype(np.int64)
        whole = (integers == values) & (np.abs(values) < 2.0 ** np.finfo(values.dtype).nmant)
    whole &= (integers != 0) | ~np.signbit(values)
    cells = None if whole.all() else _by_arrow(values)
    if cells is None or whole.any():
        plain = join(_by_arrow(integers), ".0") if alone else _by_arrow(integers)
        cells = plain if cells is None else pc.if_else(_mask(whole), plain, cells)
    if (zero := (values == 0) & ~whole).any():
        cells = pc.if_else(_mask(zero), _scalar("-0.0"), cells)
    if values.dtype == np.float32 and (odd := np.abs(values) == _ROUNDS_TWICE).any():
        cells = pc.if_else(_mask(odd), _by_arrow(values.astype(np.float64)), cells)
    return cells


def _by_arrow(values: Array) -> Any:
    buffers = [None, pa.py_buffer(np.ascontiguousarray(values))]
    numbers = pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)
    return numbers.cast(pa.large_string()).view(pa.large_binary())


def _by_numpy(values: Array) -> Any:
    strings = values.astype("S")
    letters = strings.view(np.uint8).reshape(len(strings), strings.itemsize)
    return _from_text(Text.from_lengths(letters[letters > 0], np.count_nonzero(letters, axis=1)))


def _runs(cells: Any, offsets: Array) -> Any:
    """The cells between each two offsets, with commas."""
    buffers = [None, pa.py_buffer(np.ascontiguousarray(offsets, np.int64))]
    lists = pa.Array.from_buffers(pa.large_list(cells.type), len(offsets) - 1, buffers, children=[cells])
    return pc.binary_join(lists, _scalar(","))


def _from_text(text: Text) -> Any:
    buffers = [pa.py_buffer(np.ascontiguousarray(array)) for array in (text.offsets, text.values)]
    return pa.Array.from_buffers(pa.large_binary(), len(text), [None, *buffers])


def _mask(mask: Array) -> Any:
    bits = pa.py_buffer(np.packbits(mask, bitorder="little"))
    return pa.Array.from_buffers(pa.bool_(), len(mask), [None, bits])


@cache
def _scalar(string: str) -> Any:
    return _from_text(Text.of([string]))[0]
