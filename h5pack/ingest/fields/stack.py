"""Giving rows their shape: ``--stack``, ``--ragged`` and ``--shape``."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from math import prod

import numpy as np

from h5pack.casting import as_ragged, as_rectangle, conform, widen
from h5pack.errors import DataError, quote, quote_some
from h5pack.formats.objects.values import join_exactly
from h5pack.ingest.recipe import Recipe
from h5pack.ingest.rows import Rows
from h5pack.schema import Block, Field, Media, Ragged, Text, Values, join_values


def stack(block: Block, groups: int = 1) -> Block:
    """Make one row of all rows, or of each of ``groups`` equal runs."""
    stacked: Block = {}
    for name, values in block.items():
        if isinstance(values, Ragged) and (rectangle := as_rectangle(values)) is not None:
            values = rectangle
        if not isinstance(values, np.ndarray):
            kind = Field.of(name, values).kind
            raise DataError(
                f"a {kind} column cannot be stacked into one row; --drop leaves it out", column=name
            )
        stacked[name] = values.reshape(groups, len(values) // groups, *values.shape[1:])
    return stacked


def make_ragged(block: Block, but: Collection[str] = ()) -> Block:
    """Turn each field whose rows are arrays into a ragged one."""
    return block | {
        name: as_ragged(values)
        for name, values in block.items()
        if isinstance(values, np.ndarray) and values.ndim > 1 and name not in but
    }


def reshape_fields(rows: Rows, recipe: Recipe, *, only: Sequence[str] = ()) -> Rows:
    """The rows as ``--shape`` wants them. Of a ragged row, each element is reshaped."""
    for name, shape in recipe.shapes.items():
        if name not in (only or rows.block):
            continue
        values = rows.block[name]
        if isinstance(values, Ragged) and not isinstance(values, Text | Media):
            values = replace(values, values=_reshape(values.values, name, shape))
        else:
            values = _reshape(values, name, shape)
        rows = rows.with_fields({name: values}).changed([name])
    return rows


def _reshape(values: Values, name: str, shape: tuple[int, ...]) -> np.ndarray:
    if isinstance(values, np.ndarray):
        size, known = prod(values.shape[1:]), abs(prod(shape))
        if size == known or (-1 in shape and not size % known):
            return values.reshape(len(values), *(size // known if side < 0 else side for side in shape))
    rows = Field.of(name, values).describe()
    raise DataError(f"field {quote(name)} has rows of {rows}, which --shape {shape} does not fit")


def join_rows(parts: list[Rows]) -> Block:
    """Blocks end to end. An error names the one that differs from those before."""
    first = parts[0]
    if len(parts) == 1:
        return first.block
    fields = {name: first.describe(name) for name in first.block}
    for rows in parts[1:]:
        try:
            if rows.block.keys() != first.block.keys():
                raise DataError(f"it has the fields {quote_some(rows.block)}, not {quote_some(first.block)}")
            fields = {name: widen(field, rows.describe(name)) for name, field in fields.items()}
        except DataError as error:
            raise rows.locate(error) from None
    block: Block = {}
    for name, values in first.block.items():
        runs = [rows.block[name] for rows in parts]
        if fields[name].varying > 1:
            runs = [conform(run, fields[name], remedy="--dtype names a type to round to") for run in runs]
            values = runs[0]
        block[name] = join_exactly(runs, name) if isinstance(values, np.ndarray) else join_values(runs)
    return block
