"""The one way in which fields from elsewhere join the rows of the sources."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from h5pack.errors import UsageError, quote
from h5pack.ingest.fields.cast import cast_fields
from h5pack.ingest.fields.stack import reshape_fields
from h5pack.ingest.recipe import Recipe
from h5pack.ingest.rows import Rows
from h5pack.schema import Block


def join(rows: Rows, added: Rows, recipe: Recipe, flag: str, *, skip_bad_rows: bool = False) -> Rows:
    """The rows with the fields of ``added``, which ``flag`` gave, in the recipe's types and shapes."""
    if not added.block:
        return rows
    for name in added.block.keys() & rows.block.keys():
        raise UsageError(
            f"{flag} gives a field {quote(name)}, which the rows have already; if the sources give it, "
            f"--drop {name} leaves theirs out, and --field renames it"
        )
    rows = replace(rows.with_fields(added.block), headings={**rows.headings, **added.headings})
    rows = cast_fields(rows, recipe, skip_bad_rows=skip_bad_rows, only=list(added.block))
    return reshape_fields(rows, recipe, only=list(added.block))


def for_each_row(rows: Rows, block: Block) -> Rows:
    """Fields that have a value for each segment of the rows, with that value repeated for each row."""
    starts = rows.segments.table[:, 0]
    segment_of_row = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(rows)))
    return Rows({name: values[segment_of_row] for name, values in block.items()})


def for_each_segment(rows: Rows, by_source: Sequence[str]) -> list[str]:
    """From a list with an item for each source of the rows, the item of each segment."""
    return [by_source[number] for number in rows.segments.table[:, 1].tolist()]
