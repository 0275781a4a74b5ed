"""Exact casts, and the widening that makes two fields one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from h5pack.axes import join_attrs
from h5pack.bfloat16 import BFLOAT16, concatenate, fits, is_bfloat16, nearest, type_name, unmarked
from h5pack.errors import DataError, quote, quote_some
from h5pack.schema import Array, Coded, DType, Field, Media, Ragged, Text, Values, differs, join_values


class CastError(DataError):
    """Some values would change. ``bad_rows`` marks their rows, and the message names the first."""

    bad_rows: Array
    #: What is wrong with each, where they have reasons of their own.
    problems: Mapping[int, str] = {}

    @classmethod
    def of_rows(cls, problems: Mapping[int, str], rows: int) -> CastError:
        error = cls(problems[min(problems)], row=min(problems))
        error.problems, error.bad_rows = problems, np.isin(np.arange(rows), list(problems))
        return error


def cast(array: Array, dtype: DType, *, rounding: bool = False) -> tuple[Array, Array | None]:
    """The array as ``dtype``, and a mask of the values that changed, if any did.

    With ``rounding``, moving to the nearest finite float is no change.
    """
    if is_bfloat16(dtype):
        return _to_bfloat16(array, rounding)
    if is_bfloat16(array.dtype):
        array = array.view(unmarked(array.dtype))
    source = array.dtype.newbyteorder("=")
    if source == dtype:
        return array, None
    # NumPy calls int64 to float64 safe, and days to nanoseconds too. Neither is.
    doubtful = source.kind in "Mm" or (source.kind in "iu" and source.itemsize == 8 and dtype.kind in "fc")
    if np.can_cast(source, dtype) and not doubtful:
        return array.astype(dtype), None
    with np.errstate(all="ignore"):
        result = _convert(array, dtype)
        if rounding and dtype.kind in "fc" and (source.kind != "c" or dtype.kind == "c"):
            changed = ~np.isfinite(result)
            if changed.any():
                changed &= np.isfinite(array)
        else:
            changed = differs(_convert(result, source), array)
            changed |= _out_of_range(array, dtype) | _out_of_range(result, source)
    return result, changed if changed.any() else None


def _to_bfloat16(array: Array, rounding: bool) -> tuple[Array, Array | None]:
    """`cast` to bfloat16. It goes by way of float32, as PyTorch does."""
    floats, lost = cast(array, np.dtype(np.float32), rounding=rounding)
    floats = floats.astype(np.float32, copy=False)
    if fits(floats):
        return floats.view(BFLOAT16), lost
    result = nearest(floats)
    changed = np.isinf(result) & np.isfinite(floats) if rounding else (result != floats) & (floats == floats)
    changed = changed if lost is None else changed | lost
    return result, changed if changed.any() else None


def _convert(array: Array, dtype: DType) -> Array:
    """`astype`, but times that overflow become missing. NumPy 2.5 would refuse the whole array for them."""
    if array.dtype.kind == "c" and dtype.kind != "c":
        array = array.real  # avoids NumPy's warning; `cast` still finds a lost imaginary part
    try:
        return array.astype(dtype)
    except OverflowError:
        if array.size <= 1:
            return np.full(array.shape, "NaT", dtype)
        halves = np.array_split(array.reshape(-1), 2)
        return np.concatenate([_convert(half, dtype) for half in halves]).reshape(array.shape)


def _out_of_range(array: Array, dtype: DType) -> Array | bool:
    """Values that an integer type cannot hold. A round trip misses those that wrap or saturate both ways."""
    if dtype.kind not in "iu" or array.dtype.kind == "b":
        return False
    limits = np.iinfo(dtype)
    if array.dtype.kind in "iu":
        own = np.iinfo(array.dtype)
        low, high = (array.dtype.type(n) for n in (max(limits.min, own.min), min(limits.max, own.max)))
        return np.asarray((array < low) | (array > high))
    real = array.real.astype(np.promote_types(array.real.dtype, np.float64), copy=False)
    return np.asarray((real < float(limits.min)) | (real >= float(limits.max + 1)))


def cast_values(values: Array | Ragged, field: Field, *, rounding: bool, remedy: str) -> Array | Ragged:
    """Values in the field's dtype, or a `CastError` that ends with ``remedy``."""
    array = values.values if isinstance(values, Ragged) else values
    name = type_name(field.dtype)
    if not same_family(array.dtype, field.dtype):
        raise DataError(f"field {quote(field.name)} holds {array.dtype}, which cannot become {name}")
    result, changed = cast(array, field.dtype, rounding=rounding)
    if changed is None:
        return replace(values, values=result) if isinstance(values, Ragged) else result

    place = np.unravel_index(changed.argmax(), changed.shape)
    value = array[place]
    bad_rows = np.asarray(changed.reshape(len(changed), -1).any(axis=1))
    if isinstance(values, Ragged):
        bad_rows = np.diff(np.concatenate([[0], np.cumsum(bad_rows)])[values.offsets]) > 0
    named = field.columns is not None and array.ndim > 1 and len(field.columns) == array.shape[-1]
    error = CastError(
        f"{'a missing value' if value != value else value} does not fit {name}; {remedy}",
        row=int(bad_rows.argmax()),
        column=field.columns[place[-1]] if field.columns and named else field.name,
    )
    error.bad_rows = bad_rows
    raise error


def same_family(one: DType, other: DType) -> bool:
    """Whether both types are numbers, or both are of one other kind, such as dates."""
    return one.kind == other.kind or {one.kind, other.kind} <= set("biufc")


def widen(field: Field, other: Field) -> Field:
    """The narrowest field that holds rows of both, or a `DataError` that says how they differ."""
    if other.attrs and other.attrs != field.attrs:
        field = replace(field, attrs=join_attrs(field.name, field.attrs, other.attrs))
    if field.encoding and other.encoding:
        return replace(field, encoding=field.encoding.joined(other.encoding))
    if field.encoding or other.encoding:
        raise _mismatch(field, other, "")
    kinds = {field.kind, other.kind}
    if kinds <= {"text", "category"}:
        return field
    if field.coded or other.coded:
        if not (field.has_categories and other.has_categories):
            raise _mismatch(field, other, "")
        return replace(field, kind="ragged", coded=True)  # names that are all missing may be lists too
    if kinds == {"text", "ragged"} and (field.dtype, field.shape) == (other.dtype, other.shape):
        return replace(field, kind="ragged")  # bytes, of which only some are UTF-8

    varying = _count_varying(field, other) if "ragged" in kinds else 0
    ours, theirs = (each.row_shape[varying:] for each in (field, other))
    if kinds & {"text", "category"} or not same_family(field.dtype, other.dtype):
        calendar = field.attrs.get("calendar") or other.attrs.get("calendar")
        apart = f"; convert the files of the calendar {quote(calendar)} apart from the others"
        raise _mismatch(field, other, apart if calendar else "")
    if ours != theirs or len(field.row_shape) != len(other.row_shape):
        raise _mismatch(field, other, _shape_remedy(field, other))
    if field.columns and other.columns and field.columns != other.columns:
        raise DataError(
            f"field {quote(field.name)} has the columns {quote_some(other.columns)} here, "
            f"but {quote_some(field.columns)} before; rename them in the file, or leave it out"
        )
    kind, shape = "ragged" if "ragged" in kinds else field.kind, tuple(side or 0 for side in ours)
    dtype = field.dtype if field.dtype == other.dtype else np.promote_types(field.dtype, other.dtype)
    dtype = dtype if field.bfloat16 and other.bfloat16 else unmarked(dtype)
    return replace(field, kind=kind, dtype=dtype, shape=shape, varying=varying or 1)


def _count_varying(field: Field, other: Field) -> int:
    """The fewest leading axes that must vary to hold the rows of both. Named columns never vary."""
    sides = list(zip(field.row_shape, other.row_shape, strict=False))
    sides = sides[:-1] if field.columns or other.columns else sides
    return max((axis for axis, (one, two) in enumerate(sides, 1) if one is None or one != two), default=1)


def _shape_remedy(field: Field, other: Field) -> str:
    if field.varies or other.varies:
        return ""
    if field.shape and other.shape and field.shape[1:] == other.shape[1:]:
        return "; if each such row is a whole file, --ragged lets lengths differ and --concat joins them"
    if len(field.shape) == len(other.shape) and not field.columns:
        return "; if each such row is a whole file, --ragged lets shapes differ"
    return ""


def _mismatch(field: Field, other: Field, remedy: str) -> DataError:
    here, before = other.describe(), field.describe()
    return DataError(f"field {quote(field.name)} has rows of {here} here, but {before} before{remedy}")


def as_rectangle(values: Ragged) -> Array | None:
    """Ragged rows as one array, if all have the same shape."""
    sides = values.sides
    if type(values) is not Ragged or not len(sides) or not sides[0].all() or (sides != sides[0]).any():
        return None
    return values.values.reshape(len(values), *sides[0].tolist(), *values.values.shape[1:])


def as_ragged(array: Array) -> Ragged:
    """The rows of an array as ragged rows that all have one length."""
    rows, length = array.shape[:2]
    return Ragged(array.reshape(rows * length, *array.shape[2:]), np.arange(rows + 1) * length)


def join_arrays(rows: Sequence[Array]) -> Array | Ragged:
    """Rows with one type and number of axes: one array if their shapes agree, and else ragged."""
    shapes = np.array([row.shape for row in rows], np.int64)
    differing = np.flatnonzero((shapes != shapes[0]).any(axis=0))
    if not len(differing):
        return np.array(rows)
    varying = int(differing[-1]) + 1
    lengths, inner = shapes[:, :varying].prod(axis=1), rows[0].shape[varying:]
    values = concatenate([row.reshape(n, *inner) for row, n in zip(rows, lengths.tolist(), strict=True)])
    return Ragged.from_lengths(values, lengths, shapes[:, :varying].copy() if varying > 1 else None)


def conform(values: Values, field: Field, *, remedy: str) -> Values:
    """The same values as ``field`` stores them, or a `DataError`. Nothing is rounded."""
    own = Field.of(field.name, values)
    if field.encoding or own.encoding:
        richer = widen(field, own).encoding
        assert isinstance(values, Media) and field.encoding and richer
        if not field.encoding.holds(richer):
            remedy = "; the field can no longer change, so convert all the files together"
            if (richer.mode, richer.dtype) == ("RGB", field.encoding.dtype):
                remedy += ", or give it the dtype rgb when the store is made"
            raise _mismatch(field, own, remedy)
        return replace(values, encoding=field.encoding)
    is_alike = (own.kind, own.row_shape, own.coded) == (field.kind, field.row_shape, field.coded)
    if is_alike and (own.dtype, own.bfloat16) == (field.dtype, field.bfloat16):
        return values
    if field.coded:
        if not isinstance(values, Coded) or (values.codes >= 0).any():
            raise _mismatch(field, own, "")
        return Coded(values.codes[:0], (), offsets=np.zeros(len(values) + 1, np.int64))
    if isinstance(values, Ragged) and not field.varies and (rectangle := as_rectangle(values)) is not None:
        return conform(rectangle, field, remedy=remedy)
    wider = widen(field, own)
    if wider.kind != field.kind:
        raise _mismatch(field, own, "")
    if wider.varying != field.varying:
        raise _mismatch(
            field, own, "; the store's first rows fixed which axes vary, so convert all sources anew"
        )
    if isinstance(values, Coded):
        return Text.of(values.tolist())
    if field.kind == "category":
        return Coded.of(values.tolist())
    if field.kind == "ragged" and not isinstance(values, Ragged):
        values = as_ragged(values)
    if isinstance(values, Ragged):
        values = values.varying_on(field.varying)
    return cast_values(values, field, rounding=False, remedy=remedy)


def missing_row(field: Field) -> Values:
    """One missing value of a field. Integers and booleans, which have none, give a float that holds them."""
    if field.has_categories:
        return conform(Coded(np.array([-1]), ()), field, remedy="")
    if field.encoding:
        sides = np.zeros((1, field.shape_axes), np.int64)
        return Media(np.empty(0, np.uint8), np.zeros(2, np.int64), sides, field.encoding)
    if field.varies:
        kind = Text if field.kind == "text" else Ragged
        shapes = np.zeros((1, field.shape_axes), np.int64) if field.shape_axes else None
        return kind(np.empty((0, *field.shape), field.dtype), np.zeros(2, np.int64), shapes)
    if field.kind == "datetime":
        return np.full((1, *field.shape), "NaT", field.dtype)
    dtype = field.dtype if field.dtype.kind in "fc" else np.promote_types(field.dtype, np.float32)
    return np.full((1, *field.shape), np.nan, dtype)


def with_gaps(field: Field, values: Values | None, present: Array) -> Values:
    """The ``values`` of a field in the rows that are ``present``, and missing ones in the others."""
    values = missing_row(field) if values is None else with_missing_row(field.name, values)
    return values[np.where(present, np.cumsum(present) - 1, len(values) - 1)]


def with_missing_row(name: str, values: Values) -> Values:
    """The values and then a missing one."""
    missing = missing_row(Field.of(name, values))
    if isinstance(values, Coded) and isinstance(missing, Coded):
        missing = replace(missing, names=values.names)
    remedy = f"only floats can be missing, and --dtype {name}=text keeps every digit"
    return join_values([conform(values, Field.of(name, missing), remedy=remedy), missing])
