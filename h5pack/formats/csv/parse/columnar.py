"""pyarrow's part: cutting regular blocks into columns of strings, and converting such columns in bulk.

pyarrow never infers a type here, since it would read ``007`` as 7. Each function returns None on any doubt.
Arrays cross over as buffers, because `pa.array` and `to_numpy` import pandas.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from h5pack.formats.csv.dialect import Dialect
from h5pack.formats.csv.marks import Mark, time_unit
from h5pack.formats.csv.parse.decimals import EXACT_LIMIT, Missing
from h5pack.formats.csv.parse.tokens import Bytes
from h5pack.formats.rules import Trait
from h5pack.schema import Array, Text

_POINT, _EXPONENT, _OTHER = 1, 2, 4
_CLASSES = np.full(256, _OTHER, np.uint8)
_CLASSES[list(b"0123456789+-")] = 0
_CLASSES[list(b".eE")] = _POINT, _EXPONENT, _EXPONENT
_ZERO, _NINE = ord("0"), ord("9")


def split_columns(body: memoryview, dialect: Dialect, *, quoted: bool) -> list[Text] | None:
    """The columns of lines whose quotes are regular, if every row has the right number of cells."""
    names = [str(position) for position in range(dialect.width + dialect.trailing)]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(body)),
            # All in one of pyarrow's blocks: at their edges it drops the LF of a quoted CRLF.
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(body) + 16),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.delimiter,
                quote_char='"' if quoted else False,
                newlines_in_values=quoted,
                ignore_empty_lines=False,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_binary()), null_values=[]),
        )
    except pa.ArrowInvalid:
        return None
    columns = [_text(c.chunk(0) if c.num_chunks == 1 else pa.concat_arrays(c.chunks)) for c in table.columns]
    return None if any(len(extra.values) for extra in columns[dialect.width :]) else columns[: dialect.width]


def _text(array: Any) -> Text:
    _, offsets, data = array.buffers()
    edges = np.frombuffer(offsets, np.int64, len(array) + 1)
    return Text(np.frombuffer(data or b"", np.uint8, edges[-1]), edges)


def _strings(cells: Text) -> Any:
    buffers = [None, pa.py_buffer(cells.offsets), pa.py_buffer(cells.values)]
    return pa.Array.from_buffers(pa.large_string(), len(cells), buffers)


def _numbers(array: Any, dtype: Any) -> Array:
    return np.frombuffer(array.buffers()[1], dtype, len(array))


def _cast(cells: Text, target: Any, dtype: Any) -> Array | None:
    if not len(cells):
        return np.empty(0, dtype)
    try:
        return _numbers(pc.cast(_strings(cells), target), dtype)
    except pa.ArrowInvalid:
        return None


def is_utf8(data: Bytes) -> bool:
    """Unlike decoding, this makes no copy and leaves the GIL free."""
    try:
        _strings(Text(np.frombuffer(data, np.uint8), np.array([0, len(data)], np.int64))).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def find_distinct(cells: Text) -> tuple[list[str], Array]:
    coded = pc.dictionary_encode(_strings(cells))
    return _text(coded.dictionary).tolist(), _numbers(coded.indices, np.int32)


def _without_missing(cells: Text, missing: Missing) -> tuple[Text, Array]:
    """The cells that hold a value, and a mask of them."""
    present = cells.lengths > 0
    if present.all():
        # Most columns have no cell that even ends like a missing value.
        endings = "".join(word[-1:] for word in missing.words)
        last = cells.values[cells.offsets[1:] - 1].tobytes()
        if len(last.translate(None, (endings + endings.upper()).encode())) == len(last):
            return cells, present
    found = pc.is_in(pc.ascii_lower(_strings(cells)), value_set=_strings(Text.of(missing.words)))
    present = _numbers(pc.cast(found, pa.uint8()), np.uint8) == 0
    if present.all():
        return cells, present
    return Text.from_lengths(cells.values[np.repeat(present, cells.lengths)], cells.lengths[present]), present


def _scan_numbers(cells: Text) -> tuple[Array, Array] | None:
    """The classes of bytes in each cell and where its digits start, unless one is a word or a code."""
    if not len(cells):
        return np.empty(0, np.uint8), np.empty(0, np.int64)
    data, starts = cells.values, cells.offsets[:-1]
    classes = np.bitwise_or.reduceat(
        np.frombuffer(data.tobytes().translate(_CLASSES.tobytes()), np.uint8), starts
    )
    first = starts + ((data[starts] == ord("-")) | (data[starts] == ord("+")))
    second = data.take(first + 1, mode="clip")
    zeros = (data.take(first, mode="clip") == _ZERO) & (first + 1 < cells.offsets[1:])
    if (classes & _OTHER).any() or (zeros & (second >= _ZERO) & (second <= _NINE)).any():
        return None
    return classes, first


def parse_cells(cells: Text, width: int, mark: str, missing: Missing) -> tuple[Array, Array] | None:
    """As `grid.parse_cells`, for when the extension is not there."""
    cells, present = _without_missing(cells, missing)
    if mark == ",":
        cells = Text(
            np.frombuffer(cells.values.tobytes().translate(bytes.maketrans(b",.", b".,")), np.uint8),
            cells.offsets,
        )
    scan = _scan_numbers(cells)
    found = _cast(cells, pa.float64(), np.float64) if scan else None
    if scan is None or found is None:
        return None
    classes, first = scan
    if ((classes == 0) & (np.abs(found) >= EXACT_LIMIT)).any():
        return None

    bits = np.where(classes == 0, Trait.INT, Trait.FLOAT).astype(np.uint32)
    if mark == "." and len(cells):
        stops = cells.offsets[1:]
        thousands = (classes == _POINT) & (cells.values.take(stops - 4, mode="clip") == ord("."))
        thousands &= (stops - first >= 5) & (stops - first <= 7) & (cells.values[first] != _ZERO)
        bits[(classes & _POINT != 0) & ~thousands] |= Mark.POINT
    values, traits = np.full(len(present), np.nan), np.full(len(present), Trait.GAP, np.uint32)
    values[present], traits[present] = found, bits
    if missing.numbers:
        gone = np.isin(values, missing.numbers)
        values[gone], traits[gone] = np.nan, Trait.GAP
    return values.reshape(width, -1), np.bitwise_or.reduce(traits.reshape(width, -1), axis=1)


def parse_big_integers(cells: Text, known: int, missing: Missing) -> tuple[Array, int] | None:
    """A column that is known to need int64 or uint64."""
    if missing.numbers or known & (Trait.GAP | Trait.FLOAT) or not cells.lengths.all():
        return None
    dtype = np.dtype(np.uint64 if known & Mark.UNSIGNED else np.int64)
    values = _cast(cells, pa.from_numpy_dtype(dtype), dtype) if _scan_numbers(cells) else None
    return None if values is None else (values, Trait.INT)


def parse_iso_times(cells: Text, known: int, missing: Missing) -> tuple[Array, int] | None:
    """A column of times that need no finer unit than before, and all have an offset or all have none."""
    unit, zoned = time_unit(known), known & (Mark.ZONED | Mark.UNZONED)
    if zoned not in (Mark.ZONED, Mark.UNZONED):
        return None
    cells, present = _without_missing(cells, missing)
    if unit == "D":
        found = _cast(cells, pa.date32(), np.int32)
    else:
        found = _cast(cells, pa.timestamp(unit, "UTC" if zoned == Mark.ZONED else None), np.int64)
    if found is None:
        return None
    # pyarrow takes the year 0, and lets nanoseconds overflow.
    starts = cells.offsets[:-1]
    centuries = (cells.values[starts] - _ZERO) * 10 + (cells.values[starts + 1] - _ZERO)
    if ((centuries < 17) | (centuries > 21) if unit == "ns" else centuries == 0).any():
        return None
    values = np.full(len(present), np.iinfo(np.int64).min)
    values[present] = found
    return values.view(f"datetime64[{unit}]"), 0 if len(found) == len(present) else Trait.GAP
