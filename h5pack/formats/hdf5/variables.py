"""A dataset, or a group that stands for one array, as columns with the values that its writer meant."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from h5pack.errors import DataError, Note, quote
from h5pack.formats.hdf5.rows import Reading, Rows, once
from h5pack.formats.objects.lazy import Sparse
from h5pack.formats.objects.values import look_up, unmask
from h5pack.reading.readers import plain_parts, to_text
from h5pack.schema import Array, Coded, DType, Text, Values
from h5pack.storage.read.catalog import packing_of
from h5pack.storage.read.datasets import enum_names
from h5pack.storage.read.nodes import Node

_MATLAB_NUMBERS = re.compile(r"double|single|u?int\d+|logical|char")
_SPARSE_PARTS = ("data", "indices", "indptr")


def _same(values: Any) -> Any:
    return values


@dataclass(frozen=True)
class Variable:
    """A dataset, or a group that encodes one array: how to read its rows, and to take columns from them."""

    rows: int
    #: The shape of a row.
    shape: tuple[int, ...]
    read: Callable[[slice], Any]
    columns: dict[str, Callable[[Any], Values]]
    row_bytes: Callable[[], int]
    chunk_rows: int = 1
    #: It describes the file, and not its rows, unless it happens to have as many: a coordinate, a title.
    optional: bool = False
    #: The datasets and attributes that went into it.
    used: tuple[str, ...] = ()
    #: The attributes that change its meaning, each with the reason to give if it was not applied.
    attributes: dict[str, str] = field(default_factory=dict)
    #: Columns that cannot be stored, and what they hold.
    refused: dict[str, str] = field(default_factory=dict)
    notes: tuple[Note, ...] = ()


class NotRows(Exception):
    """A part of a file that has no rows, with the reason. Without a reason it holds nothing at all."""


class Unreadable(NotRows):
    """A part that may hold rows, which cannot be stored."""


def is_encoded(group: Node) -> bool:
    """Whether a group's datasets are the parts of one array."""
    return _sparse_format(group) is not None or bool(
        re.fullmatch("categorical|nullable-.*", group.text_attr("encoding-type") or "")
    )


def read_variable(node: Node, name: str, reading: Reading, *, alone: bool) -> Variable:
    """Describe a dataset or an encoded group. With ``alone``, compound members do not get its name."""
    if node.is_dangling:
        raise Unreadable("it is a link to something that is missing")
    if node.is_group:
        return (
            _sparse(node, name, reading)
            if _sparse_format(node)
            else _categorical_or_nullable(node, name, reading)
        )
    if not node.has_rows:
        raise NotRows("a single value has no rows")
    marks = set(node.attr_names())
    if "MATLAB_class" in marks and reading.options.axis is None:
        return _matlab(node, name, reading)
    rows = reading.rows_of(node, name, reading.options.axis or 0)
    variable = _stored(rows, name, reading, alone=alone)
    return _netcdf(node, name, rows, variable, reading) if marks else variable


def _of_rows(rows: Rows, columns: dict[str, Callable[[Any], Values]], **more: Any) -> Variable:
    return Variable(rows.count, rows.shape, rows.read, columns, rows.row_bytes, rows.chunk_rows, **more)


def _stored(rows: Rows, name: str, reading: Reading, *, alone: bool) -> Variable:
    """The values as HDF5's own types give them."""
    columns, refused, notes = {}, {}, []
    for part in plain_parts(name, rows.dtype, rows.shape, "" if alone else f"{name}_"):
        own = part.field.name
        columns[own] = part.take
        if not part.is_storable:
            what = "references or another type that is not data" if part.stored.hasobject else part.stored
            refused[own] = f"it holds {what}, which no field can hold"
        elif (names := enum_names(part.stored)) is not None:
            wanted = str(reading.options.declared((own,)).get(0)) in ("category", "text")
            can_name = not part.field.shape
            if wanted and can_name:
                columns[own] = partial(_name_enum, names, part.take)
            else:
                advice = f"; --dtype {own}=category keeps the names" if can_name else ""
                text = f"{quote(own)} is an enum, and is stored as its numbers{advice}"
                notes.append((own, Note(f"enum:{own}", text)))
    kept = tuple(note for own, note in notes if not reading.dropped((own,)))
    return _of_rows(rows, columns, refused=refused, notes=kept)


def _name_enum(names: dict[int, str], take: Callable[[Array], Any], stored: Array) -> Coded:
    numbers, codes = np.unique(take(stored), return_inverse=True)
    return Coded.of(names.get(number, str(number)) for number in numbers.tolist())[codes]


# netCDF


def _netcdf(node: Node, name: str, rows: Rows, variable: Variable, reading: Reading) -> Variable:
    """Apply netCDF's attributes to a variable: packing, missing values, strings and coordinates."""
    options, packing = reading.options, packing_of(node)
    attributes = {f"{name}@{key}": "only numbers are decoded, and only by numbers" for key in packing}
    if re.match(r"\s*\w+\s+since\s+-?\d", units := node.text_attr("units") or ""):
        attributes[f"{name}@units"] = f"the field holds plain numbers, which count {units}"
    variable = replace(variable, attributes=attributes)
    if packing and rows.dtype.kind in "iuf":
        found = {
            key: node.text_attr(key) if key == "_Unsigned" else _numbers(node.attr(key)) for key in packing
        }
        usable = {key: value for key, value in found.items() if value is not None}
        unpack = partial(_unpack, name, usable, variable.columns[name])
        variable = replace(variable, columns={name: unpack}, used=tuple(f"{name}@{key}" for key in usable))
    elif packing and rows.dtype.kind in "SO" and not any(map(node.text_attr, packing)):
        variable = replace(variable, used=tuple(attributes))  # the empty string is missing already
    if rows.dtype == "S1" and len(rows.shape) == 1 and node.has_attr("DIMENSION_LIST"):
        variable = replace(variable, columns={name: _join_letters})
    if node.text_attr("CLASS") == "DIMENSION_SCALE":
        if (node.text_attr("NAME") or "").startswith("This is a netCDF dimension but not"):
            raise NotRows
        users, axis = node.attr("REFERENCE_LIST"), options.axis or 0
        if users is not None and axis >= 0 and all(user[1] != axis for user in users):
            raise NotRows("a coordinate of another axis than that of rows is no field")
        variable = replace(variable, optional=True)
    return variable


def _numbers(value: Any) -> Array | None:
    array = np.asarray(value).reshape(-1)
    return array if array.dtype.kind in "iuf" and len(array) else None


def _unpack(name: str, packing: dict[str, Any], take: Callable[[Array], Any], stored: Array) -> Values:
    """Mask and then scale, in the type that xarray chooses."""
    values = take(stored)
    missing = np.zeros(values.shape, bool)
    fills = [packing[key] for key in ("_FillValue", "missing_value") if key in packing]
    for fill in fills:
        with np.errstate(over="ignore"):
            missing |= np.isin(values, fill.astype(values.dtype) if values.dtype.kind == "f" else fill)
    if "_Unsigned" in packing and values.dtype.kind in "iu":
        values = values.view(f"{'u' if packing['_Unsigned'].lower() == 'true' else 'i'}{values.itemsize}")
    scale, offset = packing.get("scale_factor"), packing.get("add_offset")
    if scale is None and offset is None:
        if not fills:
            return np.asarray(values)
        if values.dtype.kind != "f" and values.itemsize == 8:  # float64 may round these
            return unmask(values, missing, name)
    values = values.astype(_unpacked_dtype(values.dtype, scale, offset))
    values[missing] = np.nan
    if scale is not None:
        values *= scale if len(scale) > 1 else scale[0]
    if offset is not None:
        values += offset if len(offset) > 1 else offset[0]
    return np.asarray(values)


def _unpacked_dtype(stored: DType, scale: Array | None, offset: Array | None) -> DType:
    exact = np.promote_types(stored, np.float32)
    if scale is None and offset is None:
        return exact
    single = (
        scale is not None and scale.dtype == np.float32 and (offset is None or offset.dtype == np.float32)
    )
    return exact if single else np.dtype(np.float64)


def _join_letters(letters: Array) -> Text:
    return to_text(np.ascontiguousarray(letters).view(f"S{letters.shape[1]}"))


# MATLAB 7.3


def _matlab(node: Node, name: str, reading: Reading) -> Variable:
    """MATLAB writes column by column, so HDF5 shows its axes in reverse."""
    kind = node.text_attr("MATLAB_class") or ""
    if node.attr("MATLAB_empty"):
        raise NotRows("an empty array has no rows")
    if not _MATLAB_NUMBERS.fullmatch(kind) or node.has_attr("MATLAB_object_decode"):
        raise Unreadable(f"it is a MATLAB {kind}, and no array of numbers or characters")
    rows = reading.rows_of(node, name, -1)
    variable = _of_rows(rows, {name: partial(_from_matlab, kind)})
    single = rows.count == 1 and (kind == "char" or rows.shape == (1,))
    return replace(variable, shape=() if kind == "char" else rows.shape[::-1], optional=single)


def _from_matlab(kind: str, stored: Array) -> Values:
    values = stored.transpose(0, *range(stored.ndim - 1, 0, -1))
    if values.dtype.names:
        return np.ascontiguousarray(values["real"] + 1j * values["imag"])
    if kind == "char":
        lines = values.reshape(len(values), -1).astype("<u2" if values.itemsize <= 2 else "<u4")
        return Text.of(line.tobytes().decode(f"utf-{8 * lines.itemsize}-le", "replace") for line in lines)
    return np.ascontiguousarray(values, bool if kind == "logical" else values.dtype.newbyteorder("="))


# Arrays in several parts, as AnnData, h5sparse, 10x Genomics and MATLAB write them


def _sparse_format(group: Node) -> tuple[str, tuple[int, int], tuple[str, ...]] | None:
    """For a sparse matrix: csr or csc, its shape, and the datasets of its values, indices and pointers."""

    def length(name: str) -> int | None:
        child = group.child(name)
        return child.shape[0] if child and child.has_rows else None

    if group.has_attr("MATLAB_sparse") and (pointers := length("jc")):
        return "csc", (int(group.attr("MATLAB_sparse")), pointers - 1), ("data", "ir", "jc")
    if not (pointers := length("indptr")) or length("indices") is None or length("data") is None:
        return None
    shapes = [group.attr("shape"), group.attr("h5sparse_shape"), group.read_small("shape")]
    shape = next((tuple(each.tolist()) for each in map(_numbers, shapes) if each is not None), ())
    if len(shape) != 2:
        return None
    named = (
        group.text_attr("encoding-type") or group.text_attr("h5sparse_format") or group.text_attr("format")
    )
    formats = [each for each, side in zip(("csr", "csc"), shape, strict=True) if side + 1 == pointers]
    formats = [each for each in formats if not named or named.startswith(each)]
    return (formats[0], (int(shape[0]), int(shape[1])), _SPARSE_PARTS) if len(formats) == 1 else None


def _sparse(group: Node, name: str, reading: Reading) -> Variable:
    found = _sparse_format(group)
    assert found is not None
    format, shape, parts = found
    if not all(group.child(part) for part in parts):
        raise NotRows("a sparse matrix of nothing but zeros has no type")
    data, indices, indptr = (reading.rows_of(group[part], f"{name}.{part}") for part in parts)
    if data.dtype.kind not in "biufc" or not {indices.dtype.kind, indptr.dtype.kind} <= set("iu"):
        raise Unreadable(f"it is a sparse matrix of {data.dtype}, which no field can hold")
    dtype = np.dtype(bool) if group.text_attr("MATLAB_class") == "logical" else data.dtype.newbyteorder("=")

    def load(lines: slice, own_shape: tuple[int, int]) -> Sparse:
        pointers = indptr.read(slice(lines.start, lines.stop + 1)).astype(np.int64)
        held = slice(int(pointers[0]), int(pointers[-1]))
        if not 0 <= held.start <= held.stop <= min(data.count, indices.count):
            raise DataError("this sparse matrix is damaged: its pointers do not fit its values", column=name)
        own = {"data": data.read(held).astype(dtype), "indices": indices.read(held).astype(np.int64)}
        return Sparse.from_parts(format, {**own, "indptr": pointers - held.start, "shape": own_shape})

    whole = once(lambda: load(slice(0, shape[1]), shape))

    def read(rows: slice) -> Array:
        if format == "csr":
            return load(rows, (rows.stop - rows.start, shape[1])).whole()
        return whole().take(rows.start, rows.stop)  # any column may have a value in these rows

    used = tuple(f"{name}.{part}" for part in (*parts, "shape"))
    return Variable(shape[0], shape[1:], read, {name: _same}, lambda: shape[1] * dtype.itemsize, used=used)


def read_words(node: Node, reading: Reading) -> list[str]:
    """All of a list of names, be they strings, numbers or nullable strings."""
    values = reading.rows_of(node["values"] if node.is_group else node, node.name).read_all()
    return to_text(values).tolist() if values.dtype.kind in "SO" else list(map(str, values.tolist()))


def _categorical_or_nullable(group: Node, name: str, reading: Reading) -> Variable:
    if group.text_attr("encoding-type") == "categorical":
        words = Coded.of(read_words(group["categories"], reading))
        rows = reading.rows_of(group["codes"], name)
        decode = partial(_decode_category, name, words)
        return _of_rows(rows, {name: decode}, used=(f"{name}.codes", f"{name}.categories"))
    values, mask = (reading.rows_of(group[part], name) for part in ("values", "mask"))

    def read(rows: slice) -> Values:
        stored, missing = values.read(rows), mask.read(rows).astype(bool)
        if stored.dtype.kind in "SO":
            return to_text(np.where(missing, b"", stored))
        return unmask(stored, missing, name) if missing.any() else stored

    return replace(_of_rows(values, {name: _same}, used=(f"{name}.values", f"{name}.mask")), read=read)


def _decode_category(name: str, words: Coded, codes: Array) -> Coded:
    if len(codes) and not -1 <= codes.min() <= codes.max() < len(words):
        raise DataError("a category's code has no name", column=name)
    return look_up(words, codes)
