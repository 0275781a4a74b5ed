"""Python objects as the values of one field. A value that would change is an error, or becomes text."""

from __future__ import annotations

import datetime
import sys
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import PurePath
from typing import Any

import numpy as np

from h5pack.bfloat16 import BFLOAT16, concatenate, is_bfloat16, unmarked
from h5pack.casting import as_rectangle, cast, join_arrays, same_family
from h5pack.errors import DataError, quote, quote_some
from h5pack.formats.objects.lazy import Lazy, as_lazy
from h5pack.schema import Array, Coded, Ragged, Text, Values

MAX_NESTING = 30

_COMMON = frozenset([np.ndarray, dict, list, tuple, int, float, str])
_LISTS = (list, tuple, range)
_WHOLE = (int, np.integer, np.bool_)
_NUMBERS = (*_WHOLE, float, complex, np.number)
_TIMES = (datetime.date, datetime.timedelta, np.datetime64, np.timedelta64)
# Units that the format lacks, and the unit that holds them exactly.
_COARSE_UNITS = {"Y": "D", "M": "D", "W": "D", "generic": "s"}


def is_pandas(value: Any, *classes: str) -> bool:
    if type(value) in _COMMON:
        return False
    # Another thread may be importing pandas now, and then the value cannot be a pandas object.
    pandas = sys.modules.get("pandas")
    return pandas is not None and any(isinstance(value, getattr(pandas, name, ())) for name in classes)


def as_array(value: Any) -> Array | None:
    """The NumPy array that a tensor, sparse matrix or other array stands for. None for anything else."""
    if isinstance(value, np.ndarray):
        return value
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        tensor = value.detach().cpu().to_dense().resolve_conj()
        if tensor.dtype == torch.bfloat16:
            return np.asarray(tensor.float().numpy()).view(BFLOAT16)
        if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float64):
            tensor = tensor.float()  # holds float8, which NumPy lacks
        return np.asarray(tensor.numpy())
    if (lazy := as_lazy(value)) is not None:
        return lazy.whole()
    if is_pandas(value, "Series", "Index"):
        return np.asarray(value if isinstance(value.dtype, np.dtype) else value.astype(object))
    if is_pandas(value, "DataFrame"):
        grid = as_grid(value)
        return np.asarray(value.astype(object)) if grid is None else grid
    if hasattr(value, "__array__") and not isinstance(value, np.generic):
        return np.asarray(value)
    return None


def as_grid(frame: Any) -> Array | None:
    """A DataFrame as one array, if it has only numbers and one type holds them all exactly."""
    dtypes = set(frame.dtypes)
    if not dtypes or not all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes):
        return None
    if len(dtypes) > 1 and (np.abs(frame.select_dtypes(["int64", "uint64"]).to_numpy(float)) >= 2**53).any():
        return None
    return np.asarray(frame.to_numpy(np.result_type(*dtypes)))


def is_array(value: Any) -> bool:
    """Whether `as_array` would give an array."""
    return (hasattr(value, "__array__") and not isinstance(value, np.generic)) or as_lazy(value) is not None


def first_length(value: Any) -> int | None:
    """The first length of an array or list. None for a scalar."""
    if isinstance(value, np.ndarray):
        return len(value) if value.ndim else None
    sized = isinstance(value, (*_LISTS, Lazy, Ragged, Coded))
    return len(value) if sized or is_pandas(value, "DataFrame", "Series", "Index") else None


def is_scalar(value: Any) -> bool:
    """Whether a value is no list, dict or array of any kind."""
    return type(value) in (int, float, str) or not (isinstance(value, (*_LISTS, Mapping)) or is_array(value))


def check_nesting(value: Any, name: str) -> None:
    """Refuse a list that holds itself, or is as deep, before any of it is unfolded."""
    for _ in range(MAX_NESTING + 1):
        if not isinstance(value, list | tuple) or not value:
            return
        value = value[0]
    raise _too_deep(name)


def _too_deep(name: str) -> DataError:
    return DataError(f"lists are nested more than {MAX_NESTING} deep", column=name)


def as_values(rows: Any, name: str, depth: int = 0) -> Values:
    """Rows, given along the first axis of an array or as a sequence. ``name`` is for errors.

    An array may come back as it is. The values of a list never share memory with its items.
    """
    if isinstance(rows, Ragged | Coded):
        return rows
    if depth > MAX_NESTING:
        raise _too_deep(name)
    if isinstance(rows, _LISTS):
        check_nesting(rows, name)
        return _from_cells(rows, name, depth)
    array = as_array(rows)
    if array is None or not array.ndim:
        raise DataError(f"expected an array or a list of rows, not {quote(rows)}", column=name)
    if type(array) is not np.ndarray and np.any(getattr(array, "mask", False)):
        if array.dtype.kind in "OUS":
            return _from_cells(array.tolist(), name, depth)
        return unmask(np.asarray(array), np.ma.getmaskarray(array), name)
    array = np.asarray(array)
    if array.dtype.kind in "biufc":
        return array
    if array.dtype.name == "bfloat16":  # of ml_dtypes, which JAX uses
        return array.astype(np.float32).view(BFLOAT16)
    if array.dtype.kind in "Mm":
        return _in_known_unit(array, name)
    if array.dtype.kind in "OUST":
        return _from_cells(array.tolist(), name, depth)
    raise DataError(f"values of type {array.dtype} cannot be stored; --drop leaves them out", column=name)


def in_c_order(array: Array) -> Array:
    """The array in C order and this machine's byte order, copied only if it is not."""
    return array.astype(array.dtype.newbyteorder("="), order="C", copy=False)


def look_up(words: Coded, positions: Array, offsets: Array | None = None) -> Coded:
    """The words at those positions, where -1 stands for a missing one. With ``offsets``, rows are lists."""
    return Coded(np.append(words.codes, -1)[positions], words.names, words.ordered, offsets)


def unmask(array: Array, missing: Array, name: str) -> Values:
    """Missing values become NaN or NaT. A column of integers that float64 would round becomes text."""
    if array.dtype.kind in "Mm":
        return _in_known_unit(np.where(missing, np.array("NaT", array.dtype), array), name)
    if array.dtype.kind not in "fc":
        array = np.where(missing, array.dtype.type(0), array)
        if array.ndim == 1 and len(array) and max(int(array.max()), -int(array.min())) > 2**53:
            return Text.of("" if gap else str(n) for n, gap in zip(array.tolist(), missing, strict=True))
        array = _exactly(array, np.dtype(np.float64), name, "beside missing values")
    return np.where(missing, array.dtype.type(np.nan), array)


def _in_known_unit(array: Array, name: str) -> Array:
    """Times in one of the units that a store has, from days to nanoseconds."""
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
    """A Python object for each row: all numbers, times, strings, decimals or arrays, or else missing."""
    types = set(map(type, cells))
    if types <= {float}:
        return np.array(cells, np.float64)
    if are_alike_arrays(cells, types):
        return _in_rows(concatenate([np.asarray(cell) for cell in cells]), cells)
    gaps = [is_missing(cell) for cell in cells] if not types <= {bool, int, str, list, np.ndarray} else []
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
    if all_are(_NUMBERS) and not any(issubclass(kind, np.timedelta64) for kind in types):
        return _from_numbers(filled(np.nan), name)
    if all_are((str, bytes, bytearray)):
        return _from_strings(filled(""), name)
    if all_are((str, PurePath)):
        return _from_strings(list(map(str, filled(""))), name)
    if all_are((Decimal, int)):
        return _from_decimals(filled(None))
    if all_are(_LISTS) or all(isinstance(cell, _LISTS) or is_array(cell) for cell in present):
        return _from_arrays(filled([]), name, depth)
    kinds = ", ".join(sorted({"array" if issubclass(kind, np.ndarray) else kind.__name__ for kind in types}))
    raise DataError(
        f"values of type {kinds} make no field, which holds numbers, text, times or arrays of one kind; "
        "--drop leaves them out",
        column=name,
    )


def are_alike_arrays(cells: Sequence[Any], types: set[type]) -> bool:
    """Whether the cells, of these types, are unmasked arrays of numbers that differ at most in length."""
    if not all(issubclass(kind, np.ndarray) and not hasattr(kind, "mask") for kind in types):
        return False
    kinds = {(cell.dtype, cell.ndim, cell.shape[1:]) for cell in cells}
    return len(kinds) == 1 and cells[0].ndim > 0 and cells[0].dtype.kind in "biufc"


def is_missing(cell: Any) -> bool:
    if isinstance(cell, float):
        return cell != cell
    return cell is None or type(cell).__name__ in ("NAType", "NaTType", "MaskedConstant")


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

    if len({cell.tzinfo is None for cell in cells if isinstance(cell, datetime.datetime)}) > 1:
        raise DataError("only some of its times name their zone; --drop leaves them out", column=name)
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
    if all(isinstance(cell, _LISTS) for cell in cells):
        values = as_values([item for cell in cells for item in cell], name, depth + 1)
    else:
        cells = [cell if (array := as_array(cell)) is None else array for cell in _by_name(cells, name)]
        if all(isinstance(cell, np.ndarray) and not cell.ndim for cell in cells):
            return as_values([cell[()] for cell in cells], name, depth + 1)
        rows: list[Any] = [as_values(cell, name, depth + 1) for cell in cells]
        if _differ_within(rows):
            dtype = np.result_type(*{row.dtype for row in rows})
            return join_arrays([_exactly(row, dtype, name, "beside the other rows") for row in rows])
        values = join_exactly(rows, name)
    if not isinstance(values, np.ndarray):
        what = (
            "lists of text" if isinstance(values, Text) else "rows that differ beyond their first dimension"
        )
        if any(isinstance(item, bytes) for cell in cells for item in cell):
            what = "lists of byte strings"
        raise DataError(f"{what} cannot be stored; --drop leaves them out", column=name)
    return _in_rows(values, cells)


def _differ_within(rows: Sequence[Any]) -> bool:
    """Whether all are arrays of numbers with as many axes, and differ on another than the first."""
    if not all(isinstance(row, np.ndarray) and row.dtype.kind in "biufc" for row in rows):
        return False
    shapes = {row.shape[1:] for row in rows}
    return len(shapes) > 1 and len(set(map(len, shapes))) == 1


def named_axis(cell: Any) -> Any:
    """The labels of a row's last axis, if they are names: a DataFrame's columns or a Series' words."""
    if is_pandas(cell, "DataFrame"):
        return None if is_pandas(cell.columns, "RangeIndex") else cell.columns
    return cell.index if is_pandas(cell, "Series") and cell.index.inferred_type == "string" else None


def _by_name(cells: Sequence[Any], name: str) -> Iterator[Any]:
    """The cells, with the named columns of each in the order of the first that has any."""
    first = None
    for row, cell in enumerate(cells):
        names = named_axis(cell)
        first = names if first is None else first
        if names is None or names.equals(first):
            yield cell
        elif is_reordering(names, first):
            yield cell[first]
        else:
            problem = f"it has the labels {quote_some(names)} here, but {quote_some(first)} before"
            raise DataError(f"{problem}; --drop leaves it out", column=name, row=row)


def is_reordering(index: Any, other: Any) -> bool:
    """Whether two of pandas' indexes hold the same labels, each once."""
    return len(index) == len(other) and index.is_unique and bool(index.isin(other).all())


def _in_rows(elements: Array, cells: Sequence[Any]) -> Values:
    ragged = Ragged.from_lengths(elements, map(len, cells))
    rectangle = as_rectangle(ragged)
    return ragged if rectangle is None else rectangle


def join_exactly(parts: Sequence[Values], name: str) -> Values:
    """Arrays end to end, in a new array that holds them all. Any other part is returned as it is."""
    arrays = []
    for part in parts:
        if not isinstance(part, np.ndarray):
            return part
        arrays.append(part)
    arrays = [array for array in arrays if len(array)] or arrays[:1]
    for array in arrays:
        if array.shape[1:] != arrays[0].shape[1:] or not same_family(array.dtype, arrays[0].dtype):
            raise DataError(
                f"rows of {arrays[0].dtype} {arrays[0].shape} and {array.dtype} {array.shape} differ in more "
                "than their first dimension",
                column=name,
            )
    if all(is_bfloat16(array.dtype) for array in arrays):
        return concatenate(arrays)
    dtype = unmarked(np.result_type(*{array.dtype for array in arrays}))
    return np.concatenate([_exactly(array, dtype, name, "beside the other rows") for array in arrays])
