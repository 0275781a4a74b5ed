"""Python objects as the values of one field, exactly or not at all."""

from __future__ import annotations

import datetime
import sys
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from h5pack.casting import as_rectangle, cast
from h5pack.errors import DataError, quote
from h5pack.schema import Array, Coded, Ragged, Text, Values

MAX_NESTING = 30

_WHOLE = (int, np.integer, np.bool_)
_NUMBERS = (*_WHOLE, float, complex, np.number)
_TIMES = (datetime.date, datetime.timedelta, np.datetime64, np.timedelta64)
# Units that the format lacks, and the unit that holds them exactly.
_COARSE_UNITS = {"Y": "D", "M": "D", "W": "D", "generic": "s"}


def as_array(value: Any) -> Array | None:
    """The NumPy array that a tensor, sparse matrix or other array stands for. None for anything else."""
    if isinstance(value, np.ndarray):
        return value
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        tensor = value.detach().cpu().to_dense().resolve_conj()
        if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float64):
            tensor = tensor.float()  # holds bfloat16 and float8, which NumPy lacks
        return np.asarray(tensor.numpy())
    if is_sparse(value):
        return np.asarray(value.toarray())
    if (pandas := sys.modules.get("pandas")) and isinstance(value, pandas.Series | pandas.Index):
        return np.asarray(value if isinstance(value.dtype, np.dtype) else value.astype(object))
    if hasattr(value, "__array__") and not isinstance(value, np.generic):
        return np.asarray(value)
    return None


def is_sparse(value: Any) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and bool(sparse.issparse(value))


def as_values(rows: Any, name: str, depth: int = 0) -> Values:
    """Rows, given along the first axis of an array or as a sequence. ``name`` is for errors."""
    if isinstance(rows, Ragged | Coded):
        return rows
    if depth > MAX_NESTING:
        raise DataError(f"lists are nested more than {MAX_NESTING} deep", column=name)
    array = as_array(rows)
    if array is None and isinstance(rows, list | tuple | range):
        return _from_cells(rows, name, depth)
    if array is None or not array.ndim:
        raise DataError(f"expected an array or a list of rows, not {quote(rows)}", column=name)
    if np.ma.is_masked(array):
        return _from_cells(array.tolist(), name, depth) if array.dtype.kind in "OUS" else _unmask(array, name)
    array = np.asarray(array)
    if array.dtype.kind in "biufc":
        return array
    if array.dtype.kind in "Mm":
        return _in_known_unit(array, name)
    if array.dtype.kind in "OUST":
        return _from_cells(array.tolist(), name, depth)
    raise DataError(f"values of type {array.dtype} cannot be stored; --drop leaves them out", column=name)


def _unmask(array: Any, name: str) -> Values:
    """Masked values become NaN or NaT."""
    if array.dtype.kind in "Mm":
        return _in_known_unit(array.filled(array.dtype.type("NaT")), name)
    if array.dtype.kind not in "fc":
        floats = _exactly(array.filled(0), np.dtype(np.float64), name, "beside missing values")
        array = np.ma.array(floats, mask=array.mask)
    return np.asarray(array.filled(np.nan))


def _in_known_unit(array: Array, name: str) -> Array:
    unit, multiple = np.datetime_data(array.dtype)
    if unit in ("ps", "fs", "as"):
        unit = "ns"
    elif unit not in _COARSE_UNITS and multiple == 1:
        return array
    return _exactly(
        array, np.dtype(f"{array.dtype.kind}8[{_COARSE_UNITS.get(unit, unit)}]"), name, "as a time"
    )


def _exactly(array: Array, dtype: np.dtype[Any], name: str, where: str) -> Array:
    result, changed = cast(array, dtype)
    if changed is not None:
        raise DataError(f"{array[changed][0]} cannot be held exactly {where}, in {dtype}", column=name)
    return result


def _from_cells(cells: Sequence[Any], name: str, depth: int) -> Values:
    types = set(map(type, cells))
    if types <= {float}:
        return np.array(cells, np.float64)
    gaps = [_is_missing(cell) for cell in cells] if not types <= {int, str, list, np.ndarray} else []
    present = cells
    if any(gaps):
        present = [cell for cell, gap in zip(cells, gaps, strict=True) if not gap]
        types = set(map(type, present))

    def all_are(kinds: Any) -> bool:
        return all(issubclass(kind, kinds) for kind in types)

    def filled(filler: Any) -> Sequence[Any]:
        return (
            cells if present is cells else [filler if gap else c for c, gap in zip(cells, gaps, strict=True)]
        )

    if all_are(_TIMES) and types:
        return _from_times(filled(None), name)
    if all_are(_NUMBERS):
        return _from_numbers(filled(np.nan), name)
    if all_are((str, bytes, bytearray)):
        return _from_strings(filled(""), name)
    if all_are((Decimal, int)):
        return _from_decimals(filled(None))
    if all(isinstance(cell, list | tuple | range) or as_array(cell) is not None for cell in present):
        return _from_arrays(filled([]), name, depth)
    kinds = ", ".join(sorted(kind.__name__ for kind in types))
    raise DataError(
        f"values of type {kinds} make no field, which holds numbers, text, times or arrays of one kind",
        column=name,
    )


def _is_missing(cell: Any) -> bool:
    if isinstance(cell, float):
        return cell != cell
    return cell is None or cell is np.ma.masked or type(cell).__name__ in ("NAType", "NaTType")


def _from_numbers(cells: Sequence[Any], name: str) -> Values:
    """Integers that no number type holds exactly become text, as they do in a CSV file."""
    array = np.array(cells)
    if array.dtype.kind in "biu":
        return array
    if array.dtype.kind in "fc":
        large = np.flatnonzero(np.abs(array) >= 2**53).tolist()
        if not any(isinstance(cells[n], _WHOLE) and abs(int(cells[n])) > 2**53 for n in large):
            return array
    if all(isinstance(cell, _WHOLE) for cell in cells):
        whole = list(map(int, cells))
        for dtype in (np.int64, np.uint64):
            if np.iinfo(dtype).min <= min(whole) and max(whole) <= np.iinfo(dtype).max:
                return np.array(whole, dtype)
    return _from_strings(["" if cell != cell else str(cell) for cell in cells], name)


def _from_decimals(cells: Sequence[Any]) -> Values:
    """Floats if each gives its digits back, else text."""
    if all(cell is None or Decimal(repr(float(cell))) == cell for cell in cells):
        return np.array([np.nan if cell is None else float(cell) for cell in cells])
    return Text.of("" if cell is None else str(cell) for cell in cells)


def _from_strings(cells: Sequence[Any], name: str) -> Ragged:
    """Text or, for bytes that are not UTF-8, ragged rows of uint8."""
    try:
        encoded = [cell.encode() if isinstance(cell, str) else cell for cell in cells]
    except UnicodeEncodeError as error:
        raise DataError(f"the text {quote(error.object)} is not valid Unicode", column=name) from None
    kind: type[Ragged] = Text
    try:
        b"\n".join(encoded).decode()
    except UnicodeDecodeError:
        kind = Ragged
    return kind.from_lengths(np.frombuffer(b"".join(encoded), np.uint8), map(len, encoded))


def _from_times(cells: Sequence[Any], name: str) -> Array:
    def convert(cell: Any) -> Any:
        if hasattr(cell, "asm8"):  # pandas keeps nanoseconds there, in UTC
            return cell.asm8
        if isinstance(cell, datetime.datetime) and cell.tzinfo is not None:
            cell = cell.astimezone(datetime.timezone.utc).replace(tzinfo=None)
        return (
            np.timedelta64(cell)
            if isinstance(cell, datetime.timedelta | np.timedelta64)
            else np.datetime64(cell)
        )

    times = [None if cell is None else convert(cell) for cell in cells]
    dtypes = {time.dtype for time in times if time is not None}
    if len({dtype.kind for dtype in dtypes}) > 1:
        raise DataError("dates and durations cannot share a field", column=name)
    result = np.full(len(times), "NaT", np.result_type(*dtypes))
    for dtype in dtypes:
        rows = [row for row, time in enumerate(times) if time is not None and time.dtype == dtype]
        result[rows] = _exactly(
            np.array([times[row] for row in rows]), result.dtype, name, "beside finer times"
        )
    return _in_known_unit(result, name)


def _from_arrays(cells: Sequence[Any], name: str, depth: int) -> Values:
    """Rows that are arrays: one array if their lengths agree, else ragged."""
    if all(isinstance(cell, list | tuple | range) for cell in cells):
        values = as_values([item for cell in cells for item in cell], name, depth + 1)
    else:
        arrays = [as_array(cell) for cell in cells]
        if all(array is not None and not array.ndim for array in arrays):
            return as_values([array[()] for array in arrays if array is not None], name, depth + 1)
        values = join_exactly([as_values(cell, name, depth + 1) for cell in cells], name)
    if not isinstance(values, np.ndarray):
        what = (
            "lists of text" if isinstance(values, Text) else "rows that differ beyond their first dimension"
        )
        raise DataError(f"{what} cannot be stored; --drop leaves them out", column=name)
    ragged = Ragged.from_lengths(values, map(len, cells))
    rectangle = as_rectangle(ragged)
    return ragged if rectangle is None else rectangle


def join_exactly(parts: Sequence[Values], name: str) -> Values:
    """Arrays end to end, in a new array of a type that holds them all. Any other part is returned as it is."""
    arrays = []
    for part in parts:
        if not isinstance(part, np.ndarray):
            return part
        arrays.append(part)
    arrays = [array for array in arrays if len(array)] or arrays[:1]
    for array in arrays:
        if array.shape[1:] != arrays[0].shape[1:] or (array.dtype.kind in "Mm") != (
            arrays[0].dtype.kind in "Mm"
        ):
            raise DataError(
                f"rows of {arrays[0].dtype} {arrays[0].shape} and {array.dtype} {array.shape} differ in more "
                "than their first dimension",
                column=name,
            )
    dtype = np.result_type(*{array.dtype for array in arrays})
    return np.concatenate([_exactly(array, dtype, name, "beside the other rows") for array in arrays])
