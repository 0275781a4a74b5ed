"""Giving a piece's fields their final form: ``--dtype``, stacking and ``--shape``."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

import numpy as np

from h5pack.casting import CastError, as_ragged, widen
from h5pack.errors import DataError, quote, quote_some
from h5pack.formats.objects.values import join_exactly
from h5pack.formats.options import Target
from h5pack.ingest.fields.cast import retype
from h5pack.ingest.fields.columns import Selector
from h5pack.ingest.pieces import Piece
from h5pack.ingest.recipe import Recipe
from h5pack.schema import Block, Field, Ragged, Text, Values, join_values


def cast_fields(
    piece: Piece, recipe: Recipe, *, skip_bad_rows: bool, will_stack: bool = False, only: Sequence[str] = ()
) -> None:
    for field, chosen in chosen_types(piece, recipe, will_stack=will_stack, only=only):
        name = field.name
        try:
            piece.block[name] = retype(piece.block[name], field, chosen)
        except CastError as error:
            if not skip_bad_rows:
                raise piece.locate(error) from None
            piece.skip(error)
            piece.block[name] = retype(piece.block[name], field, chosen)
        except DataError as error:
            raise piece.locate(error) from None


def chosen_types(
    piece: Piece, recipe: Recipe, *, will_stack: bool = False, only: Sequence[str] = ()
) -> Iterator[tuple[Field, Target]]:
    """The fields that ``--dtype`` gives a type, each with that type."""
    if not recipe.dtype:
        return
    names = list(only or piece.block)
    selector = Selector(names)
    targets: dict[str, Target | None] = {name: heading.target for name, heading in piece.headings.items()}
    for spec, target in recipe.targets:
        targets.update({names[position]: target for position in (selector.select(spec) if spec else ())})
    for name in names:
        field = piece.describe(name)
        chosen = targets.get(name)
        several = name == "data" or will_stack or field.kind == "ragged" or prod(field.shape) > 1
        if chosen is None and field.kind in ("array", "ragged") and field.dtype.kind in "biufc":
            chosen = recipe.default_target if several or field.columns else None
        if chosen is not None:
            yield field, chosen


def stack(block: Block, groups: int = 1) -> Block:
    """Make one row of all rows, or of each of ``groups`` equal runs."""
    stacked: Block = {}
    for name, values in block.items():
        if not isinstance(values, np.ndarray):
            kind = Field.of(name, values).kind
            raise DataError(
                f"a {kind} column cannot be stacked into one row; --drop leaves it out", column=name
            )
        stacked[name] = values.reshape(groups, len(values) // groups, *values.shape[1:])
    return stacked


def loosen(block: Block) -> Block:
    """Let rows that are arrays vary in length."""
    return {
        name: as_ragged(values) if isinstance(values, np.ndarray) and values.ndim > 1 else values
        for name, values in block.items()
    }


def reshape_fields(piece: Piece, recipe: Recipe, *, only: Sequence[str] = ()) -> None:
    for name, shape in recipe.shapes.items():
        if name not in (only or piece.block):
            continue
        values = piece.block[name]
        if isinstance(values, Ragged) and not isinstance(values, Text):
            piece.block[name] = replace(values, values=_reshape(values.values, name, shape))
        else:
            piece.block[name] = _reshape(values, name, shape)


def _reshape(values: Values, name: str, shape: tuple[int, ...]) -> np.ndarray:
    if isinstance(values, np.ndarray):
        size, known = prod(values.shape[1:]), abs(prod(shape))
        if size == known or (-1 in shape and not size % known):
            return values.reshape(len(values), *(size // known if side < 0 else side for side in shape))
    rows = Field.of(name, values).describe()
    raise DataError(f"field {quote(name)} has rows of {rows}, which --shape {shape} does not fit")


def join_pieces(pieces: list[Piece]) -> Block:
    """The pieces' rows end to end. An error names the piece that differs from those before."""
    first = pieces[0]
    if len(pieces) == 1:
        return first.block
    for piece in pieces[1:]:
        try:
            if piece.block.keys() != first.block.keys():
                raise DataError(f"it has the fields {quote_some(piece.block)}, not {quote_some(first.block)}")
            for name in first.block:
                widen(first.describe(name), piece.describe(name))
        except DataError as error:
            raise piece.locate(error) from None
    block: Block = {}
    for name, values in first.block.items():
        parts = [piece.block[name] for piece in pieces]
        block[name] = join_exactly(parts, name) if isinstance(values, np.ndarray) else join_values(parts)
    return block
