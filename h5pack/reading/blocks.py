"""A store's rows in the form that writers take, for the layers above. Not public."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from h5pack.errors import StoreError, quote
from h5pack.reading.columns import to_text
from h5pack.reading.files import Files
from h5pack.reading.indexing import choose
from h5pack.reading.scanning import scan_view
from h5pack.reading.store import Store
from h5pack.reading.view import View
from h5pack.schema import Array, Block, Coded, Field, Schema, Text, Values
from h5pack.storage.read.memory import Memory


def schema_of(store: Store) -> Schema:
    """The fields. Rows that are records, or several strings, give one for each member or string."""
    view = store._view
    return tuple(part for name in view.fields for part, _ in _parts(view, name))


def read_block(store: Store, rows: slice | Array, fields: Iterable[str] | None = None) -> Block:
    """Rows of the fields of `schema_of`. Thread-safe. A slice is not mapped, so memory stays flat."""
    view = store._view
    choice = choose(rows, view.rows)
    parts = {part.name: (name, part, key) for name in view.fields for part, key in _parts(view, name)}
    stored: dict[str, Any] = {}
    block: Block = {}
    for wanted in parts if fields is None else fields:
        name, part, key = parts[wanted]
        if name not in stored:
            stored[name] = view.read(name, choice.starts, choice.lengths, choice.stream)
        block[wanted] = _extract(view, name, part, key, stored[name])
    return block


def scan(store: Store, block_bytes: int) -> Iterator[slice]:
    """Slices of about ``block_bytes`` that cover the store, cut on chunk edges where memory allows."""
    return scan_view(store._view, block_bytes)


def members(store: Store) -> list[tuple[str, str, Store]]:
    """Each match: its file, its path in the file (``/`` for the root), and a store of it alone.

    They share the open files of ``store``, so closing any closes all.
    """
    files = store._view.files
    if len(files.members) == 1:
        return [(files.members[0].file.path, files.members[0].path, Store(files))]
    names = list(files.schema)
    return [
        (
            each.file.path,
            each.path,
            Store(Files([each], names, verify=files.verify, memory=Memory(files.memory))),
        )
        for each in files.members
    ]


def _parts(view: View, name: str) -> Iterator[tuple[Field, str | int | None]]:
    """The fields that one gives, each with the record member or string position that it takes."""
    field, frame = view.fields[name], view.frame(name)
    if field.kind == "text" and frame:
        for position in range(prod(frame)):
            yield replace(field, name=name if prod(frame) == 1 else f"{name}_{position}", shape=()), position
    elif field.dtype.names:
        for key in field.dtype.names:
            dtype, own = field.dtype[key], key if len(view.fields) == 1 else f"{name}_{key}"
            shape = (*frame, *field.shape, *dtype.shape)
            if dtype.kind in "SO" and not shape:
                yield Field(own, "text", np.dtype(np.uint8)), key
            else:
                yield _checked(view, Field(own, "array", np.dtype(dtype.base.str), shape)), key
    else:
        yield _checked(view, replace(field, shape=frame + field.shape) if frame else field), None


def _checked(view: View, field: Field) -> Field:
    if field.dtype.kind not in "biufcMm":
        raise StoreError(
            f"{view.describe()}: {quote(field.name)} holds {field.dtype}, which no field can hold"
        )
    return field


def _extract(view: View, name: str, part: Field, key: str | int | None, values: Any) -> Values:
    if isinstance(key, int):
        text: Text = values
        return text[key :: prod(view.frame(name))]
    if key is not None:
        values = values[key]
        if part.kind == "text":
            if not all(isinstance(value, bytes) for value in values[:1].tolist()):
                raise StoreError(f"{view.describe()}: {quote(part.name)} holds neither numbers nor text")
            return to_text(values)
        values = np.ascontiguousarray(values, part.dtype)
    if part.kind == "category":
        return Coded(values, view.files.categories[name])
    result: Values = values.reshape(-1, *part.shape) if view.frame(name) else values
    return result
