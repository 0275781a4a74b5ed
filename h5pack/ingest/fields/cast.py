"""``--dtype`` and ``--categories``: giving fields the types that were asked for."""

from __future__ import annotations

import ast
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from h5pack.bfloat16 import is_bfloat16, type_name
from h5pack.casting import CastError, as_ragged, cast, cast_values
from h5pack.errors import DataError, quote, quote_some
from h5pack.formats.options import MEDIA_TARGETS, Target
from h5pack.ingest.fields.selector import Selector
from h5pack.ingest.recipe import Recipe
from h5pack.ingest.rows import UNSTORED, Heading, Rows
from h5pack.schema import Coded, DType, Field, Media, Ragged, Text, Values
from h5pack.system import shell_word


def cast_fields(
    rows: Rows,
    recipe: Recipe,
    *,
    skip_bad_rows: bool = False,
    will_stack: bool = False,
    only: Sequence[str] = (),
) -> Rows:
    """The rows in the types that the recipe names."""
    for field, chosen, named in list(chosen_types(rows, recipe, will_stack=will_stack, only=only)):
        if str(chosen) in MEDIA_TARGETS and rows.paths and _has_paths(rows.block[field.name]):
            heading = replace(rows.headings.get(field.name, Heading()), target=chosen)
            rows = replace(rows, headings={**rows.headings, field.name: heading})
            continue  # `with_named_files` reads them, a few at a time
        change = partial(retype, field=field, target=chosen, allowed=dict(recipe.categories).get(field.name))
        try:
            if not named and isinstance(chosen, np.dtype) and chosen.kind in "fc":
                _check_integers(rows, field, chosen)
            rows = change_field(rows, field.name, change, skip_bad_rows=skip_bad_rows)
        except DataError as error:
            raise rows.locate(error) from None
    return rows


def _check_integers(rows: Rows, field: Field, dtype: DType) -> None:
    """Refuse a float type that would change an integer. That is no fault of a row, so none is skipped."""
    values, heading = rows.block[field.name], rows.headings.get(field.name, Heading())
    array = values.values if isinstance(values, Ragged) else values
    assert isinstance(array, np.ndarray)
    integers = heading.integers if heading.integers is not None else np.array(field.dtype.kind in "iu")
    if not array.size or array.dtype.kind in "bc" or not integers.any():
        return
    exact = 256 if is_bfloat16(dtype) else 2 ** (np.finfo(dtype).nmant + 1)
    if not float(np.fmin.reduce(array, None)) < -exact and not float(np.fmax.reduce(array, None)) > exact:
        return
    if (changed := cast(array, dtype)[1]) is None:
        return
    if array.dtype.kind == "f":
        changed &= np.floor(array) == array  # a transform may have made fractions of them
    if field.columns and integers.shape == array.shape[-1:]:
        changed &= integers
    if not changed.any():
        return
    place = np.unravel_index(changed.argmax(), changed.shape)
    name = field.columns[place[-1]] if field.columns else field.name
    keep = (
        f"--field {shell_word(f'{name}={name}')}"
        if field.columns
        else f"--dtype {shell_word(f'{name}=int64')}"
    )
    raise DataError(
        f"{type_name(dtype)} would change the integer {int(array[place])}; {keep} keeps it exact, "
        f"--drop leaves it out, and adding --dtype {shell_word(f'{name}={type_name(dtype)}')} lets it round",
        row=int(
            np.searchsorted(values.offsets, place[0], "right") - 1 if isinstance(values, Ragged) else place[0]
        ),
        column=name,
    )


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
) -> Iterator[tuple[Field, Target, bool]]:
    """The fields that the recipe gives a type, each with that type and whether a flag names it."""
    if not (recipe.targets or recipe.categorize):
        return
    names = [name for name in only or rows.block if name != UNSTORED]
    selector = Selector(names)
    targets: dict[str, Target | None] = {name: heading.target for name, heading in rows.headings.items()}
    for spec, target in recipe.targets:
        targets.update({names[position]: target for position in (selector.select(spec) if spec else ())})
    for name in names:
        field = rows.describe(name)
        chosen = targets.get(name)
        several = name == "data" or will_stack or field.kind == "ragged" or prod(field.shape) > 1
        if (
            chosen is None
            and field.kind in ("array", "ragged")
            and field.dtype.kind in "biufc"
            and not (field.coded or field.encoding)
        ):
            chosen = recipe.default_target if several or field.columns else None
        if chosen is None and field.kind == "text" and recipe.categorize:
            chosen = "category"
        if chosen is not None:
            yield field, chosen, targets.get(name) is not None


def retype(values: Values, field: Field, target: Target, allowed: Sequence[str] | None = None) -> Values:
    """Cast to ``target``. Floats may round; any other change, or a name not ``allowed``, is a `CastError`."""
    if allowed is not None:
        return _among(retype(values, field, "category"), allowed, field.name)
    if str(target) in MEDIA_TARGETS:
        return as_media(values, field.name, str(target))
    if field.encoding:
        raise DataError(
            f"field {quote(field.name)} holds {field.encoding.kind} files, which cannot be {target}"
        )
    if isinstance(target, str) and target != "datetime":
        if target == "category":
            return as_category(values, field.name)
        if isinstance(values, Text):
            return values
        if isinstance(values, Ragged) or (isinstance(values, np.ndarray) and values.ndim > 1):
            raise DataError(
                f"field {quote(field.name)} has rows of {field.describe()}, but text is one column"
            )
        return Text.of(values.tolist() if isinstance(values, Coded) else map(_name_of, values))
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


def _has_paths(values: Values) -> bool:
    return isinstance(values, Text | Coded) and any(values.tolist())


def is_path_field(rows: Rows, name: str) -> bool:
    """Whether a field holds the paths of the images or sounds that it is meant to hold."""
    return str(rows.headings.get(name, Heading()).target) in MEDIA_TARGETS and _has_paths(rows.block[name])


def as_media(values: Values, name: str, target: str) -> Media:
    """Images or sound from the bytes of their files, or from paths that the caller gave in Python."""
    from h5pack.formats.media import as_target

    if _has_paths(values):
        return read_named_files(values, name, target, os.fspath)
    if isinstance(values, Coded) or (isinstance(values, np.ndarray) and (values != values).all()):
        values = Text.of([""] * len(values))  # all are missing
    elif isinstance(values, np.ndarray) and values.ndim == 2:
        values = as_ragged(values)
    if not isinstance(values, Ragged) or (len(values.values) and values.values[0].nbytes != 1):
        held = Field.of(name, values).describe()
        raise DataError(
            f"--dtype {target} takes the bytes or the paths of files, not {held}; "
            "arrays are stored without it",
            column=name,
        )
    try:
        return as_target(values, target)
    except DataError as error:
        error.column = name
        raise


def read_named_files(values: Values, name: str, target: str, find: Callable[[str], str]) -> Media:
    """Images or sound from paths, which ``find`` follows. An empty one is a missing row."""
    paths, files, problems = values.tolist(), [], {}
    for row, path in enumerate(paths):
        try:
            files.append(Path(find(path)).read_bytes() if path else b"")
            if path and not files[-1]:
                raise DataError("this file is empty")
        except (OSError, ValueError) as error:
            problems[row] = getattr(error, "strerror", None) or str(error)
    if not problems:
        try:
            found = Ragged.from_lengths(np.frombuffer(b"".join(files), np.uint8), map(len, files))
            media = as_media(found, name, target)
            return replace(media, encoding=replace(media.encoding, named=True))
        except CastError as error:
            problems = dict(error.problems)
    refusal = CastError.of_rows(
        {n: f"{quote(paths[n], 300)}: {why}" for n, why in problems.items()}, len(paths)
    )
    refusal.column = name
    raise refusal


def _among(values: Values, allowed: Sequence[str], name: str) -> Coded:
    assert isinstance(values, Coded)
    known = set(allowed)
    bad = np.array([*(each not in known for each in values.names), False])[values.codes]
    if not bad.any():
        return values
    bad_rows = bad if values.offsets is None else np.diff(np.append(0, np.cumsum(bad))[values.offsets]) > 0
    row, found = int(bad_rows.argmax()), quote(values.names[values.codes[bad.argmax()]])
    error = CastError(
        f"{found} is none of {quote_some(allowed)}; add it to --categories", row=row, column=name
    )
    error.bad_rows = bad_rows
    raise error


def as_category(values: Values, name: str) -> Coded:
    """Names or numbers as codes. Lists of them, also as text such as ``["a", "b"]``, give lists of codes."""
    if isinstance(values, Coded):
        return values
    if isinstance(values, Text):
        coded = _code(values)
        lists = list(takewhile(lambda items: items is not None, map(_parse_list, coded.names)))
        if not lists or len(lists) < len(coded.names):
            return coded
        items = Coded.of(item for each in lists for item in each or ())
        distinct = Ragged.from_lengths(items.codes, [*(len(each or ()) for each in lists), 0])
        return Coded.naming(distinct[coded.codes], items.names)
    if isinstance(values, np.ndarray) and values.ndim == 2:
        values = as_ragged(values)
    numbers = values.values if isinstance(values, Ragged) else values
    if numbers.ndim > 1:
        raise DataError("a category is one column or a flat list, but these rows have more axes", column=name)
    unique, codes = np.unique(numbers, return_inverse=True)
    coded = Coded.of(map(_name_of, unique))[codes]
    return replace(coded, offsets=values.offsets) if isinstance(values, Ragged) else coded


def _parse_list(cell: str) -> list[str] | None:
    """The items of a flat list, as JSON or Python prints it. None for any other text."""
    if not cell.startswith("["):
        return None
    try:
        # Python would take the items of NumPy's ['a' 'b'] for one string.
        is_python = cell.startswith("['") and not re.search(r"'\s+'", cell)
        items = ast.literal_eval(cell) if is_python else json.loads(cell)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    if not isinstance(items, list) or not all(isinstance(item, str | int | float | None) for item in items):
        return None
    return [item if isinstance(item, str) else _name_of(item) for item in items]


def _name_of(number: Any) -> str:
    """A value as text. 3 and 3.0 are spelled alike, since a gap in a shard turns one into the other."""
    if number is None or number != number:
        return ""
    # NumPy would give a float32 an exponent long before a float64 gets one.
    is_whole = isinstance(number, float | np.floating) and number.is_integer() and abs(float(number)) < 2**53
    return f"{number:.0f}" if is_whole else str(number).removesuffix(".0")


def _code(text: Text) -> Coded:
    if len(text) < 1000:
        return Coded.of(text.tolist())
    from h5pack.formats.arrow import code_text

    return code_text(text)
