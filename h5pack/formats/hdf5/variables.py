"""A dataset, or a group that stands for one array, as columns with the values that its writer meant."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from h5pack.errors import DataError
from h5pack.formats.hdf5.rows import DatasetRows, Reading, once
from h5pack.formats.objects.lazy import Sparse
from h5pack.formats.objects.values import look_up, unmask
from h5pack.formats.variables import Columns, Variable, plain_columns, unreadable, with_enum
from h5pack.reading.readers import plain_parts, to_text
from h5pack.schema import Array, Coded, Values
from h5pack.storage.read.conventions import MatlabArray
from h5pack.storage.read.datasets import enum_names
from h5pack.storage.read.nodes import Node

_SPARSE_PARTS = ("data", "indices", "indptr")


def _same(values: Any) -> Any:
    return values


def is_encoded(group: Node) -> bool:
    """Whether a group's datasets are the parts of one array."""
    return _sparse_format(group) is not None or bool(
        re.fullmatch("categorical|nullable-.*", group.text_attr("encoding-type") or "")
    )


def read_variable(node: Node, name: str, reading: Reading, *, alone: bool) -> Variable | None:
    """A dataset or an encoded group, if not empty. With ``alone``, compound members do not get its name."""
    if node.is_dangling:
        raise unreadable(name, "a link to something that is missing")
    if node.is_group:
        return (_sparse if _sparse_format(node) else _categorical_or_nullable)(node, name, reading)
    prefix = "" if alone else f"{name}_"
    if not node.has_rows:
        return None if node.is_empty else _scalar(node, name, prefix, reading)
    rows = reading.rows_of(node, name, reading.axis)
    stored = rows.stored
    if stored.refusal:
        raise unreadable(name, stored.refusal)
    if isinstance(stored.decode, MatlabArray):
        return replace(_of_rows(rows, {name: stored.decode}), shape=stored.field.shape)
    plain = partial(plain_columns, name, rows.dtype, rows.shape, prefix, reading.options)
    variable = _of_rows(rows, {name: stored.decode} if stored.decode else plain())
    variable = replace(variable, axis=stored.axis, attrs=stored.field.attrs)
    for part in plain_parts(name, rows.dtype, rows.shape, prefix) if rows.dtype.kind in "iuV" else ():
        if (names := enum_names(part.stored)) is not None:
            variable = with_enum(variable, part.field.name, names, reading.options)
    if node.text_attr("CLASS") == "DIMENSION_SCALE":
        users, axis = node.attr("REFERENCE_LIST"), reading.axis or 0
        across = users is not None and axis >= 0 and all(user[1] != axis for user in users)
        return replace(variable, role="constant" if across else "optional")
    return variable


def _of_rows(rows: DatasetRows, columns: Columns) -> Variable:
    return Variable(rows.count, rows.shape, rows.read, columns, rows.row_bytes, rows.chunk_rows)


def _scalar(node: Node, name: str, prefix: str, reading: Reading) -> Variable:
    row = node.read()[None]
    decode, attrs = node.interpret(name, row.dtype)
    plain = partial(plain_columns, name, row.dtype, row.shape[1:], prefix, reading.options)
    columns: Columns = {name: decode} if decode else plain()
    return replace(Variable.of(name, row), columns=columns, attrs=attrs).as_scalar()


def other_parts(group: Node) -> Iterator[tuple[str, Node]]:
    """What an encoded group holds beside its array, such as the names of a matrix's rows and columns."""
    found = _sparse_format(group)
    own = (*found[2], "shape") if found else ("codes", "categories", "values", "mask")
    return ((name, leaf) for name, leaf in group.leaves(is_encoded) if name.partition(".")[0] not in own)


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
    if reading.axis in ((0, -2) if group.has_attr("MATLAB_sparse") else (1, -1)):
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

    return Variable(shape[0], shape[1:], read, {name: _same}, lambda: shape[1] * dtype.itemsize)


def read_words(node: Node, reading: Reading) -> list[str]:
    """All of a list of names, be they strings, numbers or nullable strings."""
    values = reading.rows_of(node["values"] if node.is_group else node, node.name).read_all()
    return to_text(values).tolist() if values.dtype.kind in "SO" else list(map(str, values.tolist()))


def _categorical_or_nullable(group: Node, name: str, reading: Reading) -> Variable:
    if group.text_attr("encoding-type") == "categorical":
        words = Coded.of(read_words(group["categories"], reading))
        rows = reading.rows_of(group["codes"], name)
        return _of_rows(rows, {name: partial(_decode_category, name, words)})
    values, mask = (reading.rows_of(group[part], name) for part in ("values", "mask"))

    def read(rows: slice) -> Values:
        stored, missing = values.read(rows), mask.read(rows).astype(bool)
        if stored.dtype.kind in "SO":
            return to_text(np.where(missing, b"", stored))
        return unmask(stored, missing, name) if missing.any() else stored

    return replace(_of_rows(values, {name: _same}), read=read)


def _decode_category(name: str, words: Coded, codes: Array) -> Coded:
    if len(codes) and not -1 <= codes.min() <= codes.max() < len(words):
        raise DataError("a category's code has no name", column=name)
    return look_up(words, codes)
