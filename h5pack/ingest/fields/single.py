"""The one field that attached files give."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from h5pack.errors import DataError, quote_some
from h5pack.formats.rules import Rules
from h5pack.ingest.fields.cast import cast_fields
from h5pack.ingest.fields.choose import in_own_type
from h5pack.ingest.recipe import Recipe
from h5pack.ingest.rows import Heading, Rows
from h5pack.schema import Field


@dataclass(frozen=True)
class SingleField:
    """Takes the only field of some rows, or the one called ``name``, in the type that ``recipe`` gives it."""

    name: str
    recipe: Recipe = Recipe()  # noqa: RUF009
    #: Under ``--unmatched missing``, what the field holds, for the rows of files that have no partner.
    like: Field | None = None

    def of(self, rows: Rows, rules: Rules | None) -> Rows:
        names = [name for name in rows.block if name != "index"] or ["index"]
        if self.name not in names and len(names) > 1:
            problem = f"--attach {self.name} needs one field, or one of its name, but has {quote_some(names)}"
            raise rows.locate(DataError(problem))
        name = self.name if self.name in names else names[0]
        values, old = rows.block[name], rows.headings.get(name, Heading())
        heading = Heading(old.columns, loose=old.loose, attrs=old.attrs, integers=old.integers)
        if rules and old.columns and len(old.columns) == 1 and isinstance(values, np.ndarray):
            # A table of one column is that column, in its own type.
            traits = rules.traits[rules.find(old.columns[0]) or 0]
            values, heading = in_own_type(values[..., 0].copy(), traits), Heading()
        return cast_fields(
            replace(rows, block={self.name: values}, headings={self.name: heading}), self.recipe
        )
