"""``--dtype`` and ``--categories``: giving fields the types that were asked for."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np

from h5pack.casting import CastError, cast_values
from h5pack.errors import DataError, quote, quote_some
from h5pack.formats.options import Target
from h5pack.ingest.fields.selector import Selector
from h5pack.ingest.recipe import Recipe
from h5pack.ingest.rows import Rows
from h5pack.schema import Coded, Field, Ragged, Text, Values


def cast_fields(
    rows: Rows,
    recipe: Recipe,
    *,
    skip_bad_rows: bool = False,
    will_stack: bool = False,
    only: Sequence[str] = (),
) -> Rows:
    """The rows in the types that the recipe names."""
    for field, chosen in list(chosen_types(rows, recipe, will_stack=will_stack, only=only)):
        change = partial(retype, field=field, target=chosen, allowed=dict(recipe.categories).get(field.name))
        try:
            rows = change_field(rows, field.name, change, skip_bad_rows=skip_bad_rows)
        except DataError as error:
            raise rows.locate(error) from None
    return rows


def change_field(rows: Rows, name: str, change: Callable[[Values], Values], *, skip_bad_rows: bool) -> Rows:
    """The rows with one field changed and, with ``skip_bad_rows``, without those that the change refuses."""
    while True:
        try:
            values = change(rows.block[name])
        except CastError as error:
            if not skip_bad_rows:
                raise
            rows = rows.without(error)
        else:
            return rows if values is rows.block[name] else rows.with_fields({name: values})


def chosen_types(
    rows: Rows, recipe: Recipe, *, will_stack: bool = False, only: Sequence[str] = ()
) -> Iterator[tuple[Field, Target]]:
    """The fields that the recipe gives a type, each with that type."""
    if not (recipe.targets or recipe.categorize):
        return
    names = list(only or rows.block)
    selector = Selector(names)
    targets: dict[str, Target | None] = {name: heading.target for name, heading in rows.headings.items()}
    for spec, target in recipe.targets:
        targets.update({names[position]: target for position in (selector.select(spec) if spec else ())})
    for name in names:
        field = rows.describe(name)
        chosen = targets.get(name)
        several = name == "data" or will_stack or field.kind == "ragged" or prod(field.shape) > 1
        if chosen is None and field.kind in ("array", "ragged") and field.dtype.kind in "biufc":
            chosen = recipe.default_target if several or field.columns else None
        if chosen is None and field.kind == "text" and recipe.categorize:
            chosen = "category"
        if chosen is not None:
            yield field, chosen


def retype(values: Values, field: Field, target: Target, allowed: Sequence[str] | None = None) -> Values:
    """Cast to ``target``. Floats may round; any other change, or a name not ``allowed``, is a `CastError`."""
    if allowed is not None:
        return _among(retype(values, field, "category"), allowed, field.name)
    if isinstance(target, str) and target != "datetime":
        if isinstance(values, Text):
            return values if target == "text" else _code(values)
        if isinstance(values, Coded):
            return values if target == "category" else Text.of(values.tolist())
        strings = _spell(values, field, target)
        return Text.of(strings) if target == "text" else Coded.of(strings)
    if isinstance(values, Text | Coded):
        from h5pack.formats.csv.column_types import parse_strings

        times = isinstance(target, str) or target.kind == "M"
        values = parse_strings(values.tolist(), field.name, times=times)
    if isinstance(target, str):
        if Field.of(field.name, values).dtype.kind != "M":
            raise DataError(f"field {quote(field.name)} holds {field.describe()}, which is no datetime")
        return values
    assert not isinstance(values, Coded)
    return cast_values(values, replace(field, dtype=target), rounding=True, remedy="choose a wider --dtype")


def _among(values: Values, allowed: Sequence[str], name: str) -> Coded:
    assert isinstance(values, Coded)
    known = set(allowed)
    bad_rows = np.array([*(each not in known for each in values.names), False])[values.codes]
    if not bad_rows.any():
        return values
    row = int(bad_rows.argmax())
    found = quote(values.names[values.codes[row]])
    error = CastError(
        f"{found} is none of {quote_some(allowed)}; add it to --categories", row=row, column=name
    )
    error.bad_rows = bad_rows
    raise error


def _code(text: Text) -> Coded:
    if len(text) < 1000:
        return Coded.of(text.tolist())
    from h5pack.formats.arrow import code_text

    return code_text(text)


def _spell(values: Any, field: Field, target: str) -> list[str]:
    """Each value as text. 3 and 3.0 are spelled alike, since a gap in a shard turns one into the other."""
    if isinstance(values, Ragged) or values.ndim != 1:
        raise DataError(
            f"field {quote(field.name)} has rows of {field.describe()}, but {target} is one column"
        )
    return ["" if value != value else str(value).removesuffix(".0") for value in values]
