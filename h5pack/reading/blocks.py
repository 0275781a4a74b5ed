"""A store's rows in the form that writers take, for the layers above. Not public."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from h5pack.casting import cast_values
from h5pack.errors import StoreError, UsageError, quote
from h5pack.reading.indexing import choose
from h5pack.reading.readers import plain_parts, text_names
from h5pack.reading.scanning import scan_view
from h5pack.reading.view import View
from h5pack.schema import Array, Block, Coded, Field, Schema, Values

if TYPE_CHECKING:
    from h5pack.reading.store import Store


def schema_of(store: Store) -> Schema:
    """The fields as a writer would store them.

    A compound type gives one for each member. Windows of text, categories or ragged rows give one a step.
    """
    view = store._view
    return tuple(part for name in view.fields for part, _ in _parts(view, name))


def categories_of(store: Store) -> dict[str, tuple[str, ...]]:
    """The names, by code, of each category among the fields of `schema_of`."""
    view = store._view
    named = [name for name, field in view.fields.items() if field.has_categories]
    return {part.name: view.files.categories[name] for name in named for part, _ in _parts(view, name)}


def read_block(store: Store, rows: slice | Array, fields: Iterable[str] | None = None) -> Block:
    """Rows of the fields of `schema_of`. Thread-safe. A slice is not mapped, so memory stays flat."""
    view = store._view
    choice = choose(rows, view.rows)
    parts = {part.name: (name, take) for name in view.fields for part, take in _parts(view, name)}
    stored: dict[str, Any] = {}
    block: Block = {}
    for wanted in parts if fields is None else fields:
        name, take = parts[wanted]
        if name not in stored:
            stored[name] = view.read(name, choice.starts, choice.lengths, choice.stream)
        block[wanted] = take(stored[name])
    return block


def find_breaks(store: Store) -> Callable[[slice], Array]:
    """A function that gives the rows of a slice, counted from its start, at which a segment begins.

    Shuffled rows each count as a segment, so that a copy of them refuses windows as they do.
    """
    try:
        firsts = store._view.segments() if len(store) else np.empty(0, np.int64)
    except UsageError:
        return lambda rows: np.arange(rows.stop - rows.start)
    return lambda rows: firsts[slice(*firsts.searchsorted([rows.start, rows.stop]))] - rows.start


def scan(store: Store, block_bytes: int) -> Iterator[slice]:
    """Slices of about ``block_bytes`` that cover the store, cut on chunk edges where memory allows."""
    return scan_view(store._view, block_bytes)


def _parts(view: View, name: str) -> Iterator[tuple[Field, Callable[[Any], Values]]]:
    """The fields that one gives, each with the function that takes its values from what the view reads."""
    field, frame = view.fields[name], view.frame(name)
    shape = (*frame, *field.shape)

    def take(values: Any, rows: slice = slice(None)) -> Any:
        if field.bfloat16:
            return cast_values(values[rows], field, rounding=False, remedy="run `h5pack verify`")
        return (
            Coded.naming(values[rows], view.files.categories[name]) if field.has_categories else values[rows]
        )

    def take_framed(take: Callable[[Any], Values], values: Any) -> Values:
        return take(values.reshape(-1, *shape))

    if frame and (
        field.varies or field.kind == "category"
    ):  # such fields cannot be stored with a further axis
        for position, own in enumerate(text_names(name, frame)):
            step = replace(field, name=own, original=None, shape=() if field.kind == "text" else field.shape)
            yield step, partial(take, rows=slice(position, None, prod(frame)))
    elif field.dtype.kind not in "biufcMm":
        for part in plain_parts(name, field.dtype, shape, "" if len(view.fields) == 1 else f"{name}_"):
            if not part.is_storable:
                problem = f"{quote(part.field.name)} holds {part.stored}, which no field can hold"
                raise StoreError(f"{view.describe()}: {problem}")
            yield part.field, partial(take_framed, part.take)
    else:
        yield (replace(field, shape=shape), partial(take_framed, take)) if frame else (field, take)
