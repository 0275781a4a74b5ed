"""Arrow arrays as field values. Buffers are read directly, since ``to_numpy`` imports pandas."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from h5pack.bfloat16 import BFLOAT16
from h5pack.buffers import arrow_bytes
from h5pack.casting import as_rectangle, cast
from h5pack.formats.objects.values import look_up, unmask
from h5pack.schema import Array, Coded, Exported, Ragged, Text, Values, spans

# The frequencies of periods, in the spellings of pandas before and after 2.2.
_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_DAYS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")
_MONTHS_IN = {"A": 12, "Y": 12, "Q": 3, "M": 1}
_UNITS = {"H": "h", "T": "m", "min": "m", "S": "s", "L": "ms", "U": "us", "N": "ns"}


def code_text(text: Text) -> Coded:
    """Code strings in first-seen order. The empty string is missing."""
    encoded = arrow_bytes(text).dictionary_encode()
    return Coded.of(_bytes(encoded.dictionary, Text).tolist())[_fixed(encoded.indices, np.int32)]


def from_arrow(array: Any, name: str) -> Values | None:
    """A column's values, or None for a type that has to go through Python objects."""
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    if isinstance(array, pa.ExtensionArray):
        return _from_extension(array, name)
    kind, types = array.type, pa.types
    if types.is_null(kind):
        return np.full(len(array), np.nan)
    if types.is_string(kind) or types.is_large_string(kind):
        return _bytes(array, Text)
    if types.is_binary(kind) or types.is_large_binary(kind):
        return _bytes(array, Ragged)
    if types.is_fixed_size_binary(kind) or types.is_binary_view(kind):
        return _bytes(array.cast(pa.large_binary()), Ragged)
    if types.is_string_view(kind):
        return _bytes(array.cast(pa.large_string()), Text)
    if types.is_dictionary(kind):
        return _from_dictionary(array, name)
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return _lists(array, name)
    values = _numbers(array)
    if values is None:
        return None
    return unmask(values, _missing(array), name) if array.null_count else values


def _from_dictionary(array: Any, name: str) -> Values | None:
    """Text stays coded, as a few long strings may stand for very many."""
    kind = array.type.value_type
    if not pa.types.is_string(kind) and not pa.types.is_large_string(kind):
        return from_arrow(array.dictionary_decode(), name)
    if array.type.ordered:
        codes = _fixed(array.indices.cast(pa.int64()), np.int64)
        names = Coded.of(_bytes(array.dictionary, Text).tolist(), ordered=True)
        return look_up(names, np.where(_missing(array), -1, codes) if array.null_count else codes)
    indices = array.indices.cast(pa.int64()).dictionary_encode(null_encoding="encode")
    words = _bytes(array.dictionary.take(indices.dictionary), Text)
    return Coded.of(words.tolist())[_fixed(indices.indices, np.int32)]


def from_nested(array: Any, varying: int, name: str) -> Ragged | None:
    """Lists of lists as rows that vary on so many axes. None if a row is no array."""
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    shapes, counts = np.zeros((len(array), varying), np.int64), np.ones(len(array), np.int64)
    for sides in shapes.T:
        if not (pa.types.is_list(array.type) or pa.types.is_large_list(array.type)):
            return None
        lengths = _extents(array)[1]
        sides[counts > 0] = lengths[(np.cumsum(counts) - counts)[counts > 0]]
        if (lengths != sides.repeat(counts)).any():
            return None
        array, counts = array.flatten(), counts * sides
    elements = from_arrow(array, name)
    elements = as_rectangle(elements) if isinstance(elements, Ragged) else elements
    return Ragged.from_lengths(elements, counts, shapes) if isinstance(elements, np.ndarray) else None


def as_exported(values: Values, array: Any, exported: Exported) -> Values:
    """A column's values with the codes that they had in a store, or the type if they still fit it."""
    dtype = BFLOAT16 if exported.dtype == "bfloat16" else np.dtype(exported.dtype)
    if isinstance(values, Coded):
        names = _bytes((array if values.offsets is None else array.values).dictionary, Text).tolist()
        words = Coded.of([*names, *values.names], ordered=True)[len(names) :]
        return look_up(words, values.codes, values.offsets)
    if isinstance(values, Text):
        return values
    if exported.media and isinstance(values, Ragged):
        from h5pack.formats.media import as_target

        return as_target(values, exported.media)
    if dtype.kind == "c" and not exported.ragged and isinstance(values, Ragged):
        values = values if (rectangle := as_rectangle(values)) is None else rectangle
    items = values.values if isinstance(values, Ragged) else values
    if dtype.kind == "c" and items.dtype.kind == "f" and items.shape[1:][-1:] == (2,):
        items = np.ascontiguousarray(items).view(f"c{2 * max(items.itemsize, 4)}")[..., 0]
    if items.dtype.kind == dtype.kind and (found := cast(items, dtype))[1] is None:
        items = found[0]
    return replace(values, values=items) if isinstance(values, Ragged) else items


def extension_of(field: Any) -> tuple[str | None, bytes]:
    """The name and settings of a field's extension type, whether or not its library has been imported."""
    if isinstance(field.type, pa.BaseExtensionType):
        serialize = getattr(field.type, "__arrow_ext_serialize__", bytes)
        return field.type.extension_name, serialize()
    metadata = field.metadata or {}
    name = metadata.get(b"ARROW:extension:name")
    return name and name.decode(), metadata.get(b"ARROW:extension:metadata", b"")


def period_starts(array: Any, frequency: str) -> Array:
    """When pandas' periods begin. They are stored as counts from the period that holds 1970-01-01."""
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    counts = _fixed(array, np.int64)
    unit, _, end = frequency.lstrip("0123456789").partition("-")
    if unit in _MONTHS_IN:
        months = counts * _MONTHS_IN[unit] + _MONTHS.index(end or "DEC") - 11
        starts = months.view("M8[M]").astype("M8[D]")
    elif unit == "W":
        starts = (7 * counts + _DAYS.index(end or "SUN") - 10).view("M8[D]")
    elif unit == "B":
        starts = ((counts + 3) // 5 * 7 + (counts + 3) % 5 - 3).view("M8[D]")
    else:
        starts = counts.view(f"M8[{_UNITS.get(unit, unit)}]")
    return np.where(_missing(array), np.array("NaT", starts.dtype), starts) if array.null_count else starts


def _from_extension(array: Any, name: str) -> Values | None:
    if array.type.extension_name == "arrow.bool8":
        return from_arrow(array.storage.cast(pa.bool_()), name)
    values = from_arrow(array.storage, name)
    if array.type.extension_name != "arrow.fixed_shape_tensor":
        return values
    if array.null_count or not isinstance(values, Ragged):
        return None
    # Logical axis i is physical axis permutation[i], which `to_numpy_ndarray` gets wrong for three axes.
    shape = array.type.shape
    axes = [axis + 1 for axis in array.type.permutation or range(len(shape))]
    tensors = values.values.reshape(len(array), *shape).transpose(0, *axes)
    return Ragged.from_lengths(tensors.reshape(-1, *tensors.shape[2:]), [tensors.shape[1]] * len(array))


def _numbers(array: Any) -> Array | None:
    kind, types = array.type, pa.types
    if types.is_boolean(kind):
        return _bits(array, 1)
    if types.is_integer(kind) or types.is_floating(kind):
        letter = "f" if types.is_floating(kind) else "i" if types.is_signed_integer(kind) else "u"
        return _fixed(array, f"{letter}{kind.bit_width // 8}")
    if types.is_timestamp(kind):
        return _fixed(array, f"M8[{kind.unit}]")
    if types.is_date(kind):
        return _fixed(array, np.int32).astype("M8[D]") if types.is_date32(kind) else _fixed(array, "M8[ms]")
    if types.is_duration(kind) or types.is_time(kind):
        return _fixed(array, f"i{kind.bit_width // 8}").astype(f"m8[{kind.unit}]")
    return None


def _fixed(array: Any, dtype: Any, extra: int = 0) -> Array:
    if not len(array):
        return np.zeros(extra, dtype)
    return np.frombuffer(array.buffers()[1], dtype, array.offset + len(array) + extra)[array.offset :]


def _bits(array: Any, buffer: int) -> Array:
    packed = np.frombuffer(array.buffers()[buffer] or b"", np.uint8)
    return np.unpackbits(packed, count=array.offset + len(array), bitorder="little")[array.offset :].view(
        bool
    )


def _missing(array: Any) -> Array:
    return ~_bits(array, 0)


def _extents(array: Any) -> tuple[Array, Array]:
    """Where each row starts among the elements, and its length. A null row may cover some, but has none."""
    kind, types = array.type, pa.types
    if types.is_fixed_size_list(kind):
        offsets = np.arange(array.offset, array.offset + len(array) + 1) * kind.list_size
    else:
        large = types.is_large_list(kind) or types.is_large_string(kind) or types.is_large_binary(kind)
        offsets = _fixed(array, np.int64 if large else np.int32, 1).astype(np.int64)
    lengths = np.diff(offsets)
    if array.null_count:
        lengths[_missing(array)] = 0
    return offsets, lengths


def _bytes(array: Any, kind: type[Ragged]) -> Ragged:
    offsets, lengths = _extents(array)
    data = np.frombuffer(array.buffers()[2] or b"", np.uint8)
    unbroken = lengths.sum() == offsets[-1] - offsets[0]
    return kind.from_lengths(
        data[offsets[0] : offsets[-1]] if unbroken else data[spans(offsets[:-1], lengths)], lengths
    )


def _lists(array: Any, name: str) -> Ragged | Coded | None:
    elements = from_arrow(array.flatten(), name)
    if isinstance(elements, Coded) and elements.offsets is None:
        return replace(elements, offsets=Ragged.from_lengths(elements.codes, _extents(array)[1]).offsets)
    if type(elements) is Ragged:
        inner = elements.lengths
        if len(inner) and (inner != inner[0]).any():
            return None
        width = int(inner[0]) if len(inner) else getattr(array.type.value_type, "list_size", 0)
        elements = elements.values.reshape(len(inner), width, *elements.values.shape[1:])
    if not isinstance(elements, np.ndarray):
        return None
    return Ragged.from_lengths(elements, _extents(array)[1])
