"""What ``kernels`` does, by way of pyarrow, for large blocks where the extension is not built.

pyarrow never infers a type here, since it would read ``007`` as 7. Each function returns None on any doubt.
Arrays cross over as buffers, because `pa.array` and `to_numpy` import pandas.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from h5pack.buffers import arrow_bytes
from h5pack.formats.csv.cells import EXACT_LIMIT, Mark, Missing, time_unit
from h5pack.formats.csv.dialect import Dialect
from h5pack.formats.csv.grammar import BOM, count_line_ends
from h5pack.formats.csv.split import Cells, Split, Way
from h5pack.formats.rules import Trait
from h5pack.schema import Array, DType, Text

#: pyarrow spends so long on each column that plain Python splits wider tables sooner.
_MAX_WIDTH = 2000
_POINT, _EXPONENT, _OTHER = 1, 2, 4
_CLASSES = np.full(256, _OTHER, np.uint8)
_CLASSES[list(b"0123456789+-")] = 0
_CLASSES[list(b".eE")] = _POINT, _EXPONENT, _EXPONENT
_ZERO, _NINE = ord("0"), ord("9")


def split_rows(
    data: memoryview, parts: Array, dialect: Dialect, ways: Array, missing: Missing, limit: int | None = None
) -> Split | None:
    """`kernels.split_rows`, if all columns are to be cut into cells and the quotes are regular."""
    grammar = dialect.grammar
    simple = len(grammar.delimiter) == 1 and not grammar.runs and not dialect.padded
    if not simple or not 1 < dialect.width <= _MAX_WIDTH or Way.numbers(ways).any():
        return None
    texts = [data[start:stop].tobytes().rstrip(b"\r\n") for start, stop in parts.tolist()]
    body = b"\n".join(texts)
    quotes = grammar.find_regular_quotes(body)
    if quotes is None or len(quotes) % 2 or (BOM[:1] in body and BOM in body):
        return None
    columns = _split_columns(body, dialect, quoted=len(quotes) > 0)
    if columns is None or _has_blank_row(columns):
        return None

    rows, counts = len(columns[0]), np.array([count_line_ends(text) + 1 for text in texts])
    lines, line_count, suspects = np.arange(1, rows + 1), int(counts.sum()), []
    if line_count > rows:
        if len(parts) > 1:
            return None
        ends = _find_line_ends(body)
        outside = np.flatnonzero(np.searchsorted(quotes, ends) % 2 == 0)
        lines, counts = np.concatenate([[1], outside + 2]), np.array([rows])
        starts = np.concatenate([[0], ends[outside] + 1, [len(body)]]) + parts[0, 0]
        long = np.flatnonzero(np.diff(lines, append=line_count + 1) > 1)
        suspects = np.column_stack([starts[long], starts[long + 1], lines[long]]).tolist()
    cells = Cells(min(rows, limit or rows), lambda start, _: columns[start][:limit], joined=False)
    return Split(
        cells, np.empty((rows, 0)), np.zeros(dialect.width, np.uint32), counts, lines, line_count, suspects
    )


def _has_blank_row(columns: list[Text]) -> bool:
    """Whether some row may have nothing but blanks."""
    rows = np.arange(len(columns[0]))
    for column in columns:
        filled = column.offsets[rows + 1] > column.offsets[rows]
        filled[filled] = column.values[column.offsets[rows[filled]]] > ord(" ")
        rows = rows[~filled]
    return len(rows) > 0


def _find_line_ends(body: bytes) -> Array:
    array = np.frombuffer(body, np.uint8)
    controls = np.flatnonzero(array <= ord("\r"))
    found, following = array[controls], array.take(controls + 1, mode="clip")
    return np.asarray(controls[(found == ord("\n")) | ((found == ord("\r")) & (following != ord("\n")))])


def _split_columns(body: bytes, dialect: Dialect, *, quoted: bool) -> list[Text] | None:
    """The columns of lines whose quotes are regular, if every row has the right number of cells."""
    names = [str(position) for position in range(dialect.width + dialect.trailing)]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(body)),
            # All in one of pyarrow's blocks: at their edges it drops the LF of a quoted CRLF.
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(body) + 16),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.delimiter,
                quote_char=dialect.quote if quoted else False,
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
    return arrow_bytes(cells).view(pa.large_string())


def _numbers(array: Any, dtype: Any) -> Array:
    return np.frombuffer(array.buffers()[1], dtype, len(array))


def _cast(cells: Text, target: Any, dtype: Any) -> Array | None:
    if not len(cells):
        return np.empty(0, dtype)
    try:
        return _numbers(pc.cast(_strings(cells), target), dtype)
    except pa.ArrowInvalid:
        return None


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


def read_numbers(cells: Text, width: int, mark: str, missing: Missing) -> tuple[Array, Array] | None:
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
    if ((classes == 0) & (np.abs(found) >= EXACT_LIMIT)).any() or np.isinf(found).any():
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


def read_integers(cells: Text, dtype: DType) -> Array | None:
    plain = cells.lengths.all() and _scan_numbers(cells)
    return _cast(cells, pa.from_numpy_dtype(dtype), dtype) if plain else None


def read_times(cells: Text, known: int, missing: Missing) -> tuple[Array, int] | None:
    unit = time_unit(known)
    cells, present = _without_missing(cells, missing)
    if unit == "D":
        found = _cast(cells, pa.date32(), np.int32)
    else:
        found = _cast(cells, pa.timestamp(unit, "UTC" if known & Mark.ZONED else None), np.int64)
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
