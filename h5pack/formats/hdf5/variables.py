"""A dataset, or a group that stands for one array, as columns with the values that its writer meant."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from h5pack.errors import DataError, Note, quote
from h5pack.formats.hdf5.rows import DatasetRows, Reading, once
from h5pack.formats.objects.lazy import Sparse
from h5pack.formats.objects.values import look_up, unmask
from h5pack.reading.readers import plain_parts, to_text
from h5pack.schema import Array, Coded, Text, Values
from h5pack.storage.read.conventions import MatlabArray
from h5pack.storage.read.datasets import enum_names
from h5pack.storage.read.nodes import Node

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
    notes: tuple[Note, ...] = ()


class NotRows(Exception):
    """A part of a file that has no rows, with the reason. Without a reason it holds nothing at all."""


def unreadable(name: str, what: object) -> DataError:
    return DataError(f"{quote(name)} holds {what}; leave it out with --drop {shlex.quote(name)}")


def is_encoded(group: Node) -> bool:
    """Whether a group's datasets are the parts of one array."""
    return _sparse_format(group) is not None or bool(
        re.fullmatch("categorical|nullable-.*", group.text_attr("encoding-type") or "")
    )


def read_variable(node: Node, name: str, reading: Reading, *, alone: bool) -> Variable:
    """Describe a dataset or an encoded group. With ``alone``, compound members do not get its name."""
    if node.is_dangling:
        raise unreadable(name, "a link to something that is missing")
    if node.is_group:
        return (_sparse if _sparse_format(node) else _categorical_or_nullable)(node, name, reading)
    if not node.has_rows:
        raise NotRows("an empty array has no rows" if node.shape else "a single value has no rows")
    rows = reading.rows_of(node, name, reading.options.axis)
    field, decode = rows.stored.field, rows.stored.decode
    if rows.stored.refusal:
        raise unreadable(name, rows.stored.refusal)
    variable = _of_rows(rows, {name: decode}) if decode else _stored(rows, name, reading, alone=alone)
    if isinstance(decode, MatlabArray):
        return replace(variable, optional=rows.count == 1 and field.shape in ((), (1,)))
    return _netcdf(node, name, rows, variable, reading) if node.attr_names() else variable


def _of_rows(rows: DatasetRows, columns: dict[str, Callable[[Any], Values]], **more: Any) -> Variable:
    return Variable(rows.count, rows.shape, rows.read, columns, rows.row_bytes, rows.chunk_rows, **more)


def _stored(rows: DatasetRows, name: str, reading: Reading, *, alone: bool) -> Variable:
    """The values as HDF5's own types give them."""
    columns, notes = {}, []
    for part in plain_parts(name, rows.dtype, rows.shape, "" if alone else f"{name}_"):
        own = part.field.name
        columns[own] = part.take
        if reading.dropped((own,)):
            continue
        if not part.is_storable:
            raise unreadable(own, "references" if part.stored.hasobject else f"the type {part.stored}")
        if (names := enum_names(part.stored)) is not None:
            wanted = str(reading.options.declared((own,)).get(0)) in ("category", "text")
            can_name = not part.field.shape
            if wanted and can_name:
                columns[own] = partial(_name_enum, names, part.take)
            else:
                advice = f"; --dtype {own}=category keeps the names" if can_name else ""
                text = f"{quote(own)} is an enum, and is stored as its numbers{advice}"
                notes.append(Note(f"enum:{own}", text))
    return _of_rows(rows, columns, notes=tuple(notes))


def _name_enum(names: dict[int, str], take: Callable[[Array], Any], stored: Array) -> Coded:
    numbers, codes = np.unique(take(stored), return_inverse=True)
    return Coded.of(names.get(number, str(number)) for number in numbers.tolist())[codes]


# netCDF


def _netcdf(node: Node, name: str, rows: DatasetRows, variable: Variable, reading: Reading) -> Variable:
    """Apply netCDF's attributes for strings and coordinates to a variable."""
    if re.match(r"\s*\w+\s+since\s+-?\d", units := node.text_attr("units") or ""):
        why = f"the field holds plain numbers, which count {units}"
        variable = replace(variable, attributes={f"{name}@units": why})
    if rows.dtype == "S1" and len(rows.shape) == 1 and node.has_attr("DIMENSION_LIST"):
        variable = replace(variable, columns={name: _join_letters})
    if node.text_attr("CLASS") == "DIMENSION_SCALE":
        if (node.text_attr("NAME") or "").startswith("This is a netCDF dimension but not"):
            raise NotRows
        users, axis = node.attr("REFERENCE_LIST"), reading.options.axis or 0
        if users is not None and axis >= 0 and all(user[1] != axis for user in users):
            raise NotRows("a coordinate of another axis than that of rows is no field")
        variable = replace(variable, optional=True)
    return variable


def _join_letters(letters: Array) -> Text:
    return to_text(np.ascontiguousarray(letters).view(f"S{letters.shape[1]}"))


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
    shape = next((tuple(np.ravel(each).tolist()) for each in shapes if each is not None), ())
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
    if reading.options.axis in ((0, -2) if group.has_attr("MATLAB_sparse") else (1, -1)):
        format, shape = "csr" if format == "csc" else "csc", shape[::-1]
    # MATLAB saves a matrix of zeros as its pointers alone, which say that nothing else is to be read.
    nodes = [group.child(part) or group[parts[-1]] for part in parts]
    data, indices, indptr = (reading.rows_of(node, f"{name}.{node.name}") for node in nodes)
    if data.dtype.kind not in "biufc" or not {indices.dtype.kind, indptr.dtype.kind} <= set("iu"):
        raise unreadable(name, f"a sparse matrix of {data.dtype}")
    classes = {"logical": np.dtype(bool), "double": np.result_type(data.dtype, np.float64)}
    dtype = classes.get(group.text_attr("MATLAB_class") or "", data.dtype.newbyteorder("="))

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
