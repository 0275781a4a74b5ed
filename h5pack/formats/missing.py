"""Missing values in every format: the words that mean one, and the values that ``--na`` adds."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from functools import lru_cache

import numpy as np

from h5pack.formats.objects.values import look_up, unmask
from h5pack.formats.options import ReadOptions
from h5pack.formats.rules import Rules, Trait
from h5pack.formats.table import Table
from h5pack.schema import Array, Coded, DType, Ragged, Text, Values

_GAPS = ("", "na", "n/a", "nan", "-nan", "+nan", "null", "none", "<na>", "nat", "?")
#: What a spreadsheet shows for a formula without a result: in English, German, French, Spanish and Italian.
_SPREADSHEET_ERRORS = (
    "#n/a #div/0! #value! #ref! #name? #num! #null! #spill! #calc! #error! #nv #wert! #bezug! #zahl! "
    "#valeur! #nom? #nombre! #n/d #¡div/0! #¡valor! #¡ref! #¡num! #valore! #rif! #nome?"
)


@lru_cache(maxsize=8)
def missing_words(na: tuple[str, ...] = ()) -> frozenset[str]:
    """The words that mean a missing value among numbers and dates, in lower case, with those of ``--na``."""
    return frozenset((*_GAPS, *_SPREADSHEET_ERRORS.split(), *(word.strip().lower() for word in na)))


def means_missing(word: str, na: tuple[str, ...] = ()) -> bool:
    """Whether a word is one of `missing_words`, whatever its case and the blanks around it."""
    return word.strip().lower() in missing_words(na)


def apply_na(table: Table, format: str, options: ReadOptions, rules: Rules | None) -> Table:
    """The table without the values of ``--na``. Text keeps them, unless it will become something else."""
    if not options.na or not table.rows:
        return table
    words_only = format == "csv"  # its parser has seen to the rest, by the file's own decimal mark
    return _blank_columns(table if words_only else _blank_grid(table, options.na), words_only, options, rules)


def _blank_grid(table: Table, na: tuple[str, ...]) -> Table:
    if table.grid is None or table.traits is None or (hits := _find(table.grid, na)) is None:
        return table
    hit, traits = hits.any(axis=0), table.traits.copy()
    if table.grid.dtype.kind in "iu" and (traits[table.grid_columns] & Trait.BIG).any():
        # float64 would round some, so the columns leave the grid and get types of their own.
        columns = dict(zip(table.grid_columns.tolist(), table.grid.T, strict=True))
        return replace(table, others=table.others | columns, grid=None, grid_columns=table.grid_columns[:0])
    traits[table.grid_columns[hit]] |= Trait.GAP
    dtype = table.grid.dtype if table.grid.dtype.kind in "fc" else np.float64
    return replace(
        table, grid=np.where(hits, np.array(np.nan, dtype), table.grid.astype(dtype)), traits=traits
    )


def _blank_columns(table: Table, words_only: bool, options: ReadOptions, rules: Rules | None) -> Table:
    declared = options.declared(table.names)
    changed: dict[int, Values] = {}
    for position, values in table.others.items():
        name = table.names[position]
        if isinstance(values, Text):
            known = rules.find(name) if rules and not words_only else None
            spells_numbers = rules is not None and known is not None and rules.traits[known] & Trait.BIG
            target = str(declared.get(position, "category" if options.categorize else "text"))
            blanked = _blank_words(values, options.na) if target != "text" or spells_numbers else values
        elif isinstance(values, Coded):
            blanked = _blank_words(values, options.na)
        else:
            blanked = values if words_only else _blank_numbers(values, options.na, name)
        if blanked is not values:
            changed[position] = blanked
    if not changed:
        return table
    traits = None if table.traits is None else table.traits.copy()
    if traits is not None:
        for position, values in changed.items():
            if isinstance(table.others[position], np.ndarray):
                traits[position] |= Trait.TEXT if isinstance(values, Text) else Trait.GAP
    return replace(table, others=table.others | changed, traits=traits)


def _blank_words(values: Text | Coded, na: tuple[str, ...]) -> Values:
    missing = {word.strip().lower() for word in na}
    words = values.tolist() if isinstance(values, Text) else values.names
    kept = ["" if word.strip().lower() in missing else word for word in words]
    if kept == list(words):
        return values
    if isinstance(values, Text):
        return Text.of(kept)
    return look_up(Coded.of(kept, ordered=values.ordered), values.codes, values.offsets)


def _blank_numbers(values: Array | Ragged, na: tuple[str, ...], name: str) -> Values:
    array = values.values if isinstance(values, Ragged) else values
    is_bytes = isinstance(values, Ragged) and array.dtype == np.uint8
    if is_bytes or (hits := _find(array, na)) is None:
        return values
    if isinstance(values, Ragged):
        # With a second axis, integers that would round are refused, and not turned into text.
        return replace(values, values=np.asarray(unmask(array[None], hits[None], name))[0])
    return unmask(array, hits, name)


def _find(array: Array, na: tuple[str, ...]) -> Array | None:
    """A mask of the values that ``--na`` names, if there are any."""
    hits = np.isin(array, _sentinels(na, array.dtype))
    return hits if hits.any() else None


@lru_cache(maxsize=32)
def _sentinels(na: tuple[str, ...], dtype: DType) -> Array:
    """The words as values of a type. -999.9 means the float32 nearest to it, and no integer."""
    found: list[object] = []
    for word in na:
        with suppress(ValueError, ArithmeticError), np.errstate(over="raise"):
            if dtype.kind in "fc":
                found.append(dtype.type(float(word)))
            elif dtype.kind in "iu":
                number, limits = Decimal(word), np.iinfo(dtype)
                if limits.min <= number <= limits.max and number == int(number):
                    found.append(int(number))
            elif dtype.kind == "M" and re.fullmatch(r"\d{4}-\d\d-\d\d([T ][\d:.]+)?", word):
                time = np.datetime64(word)
                if time.astype(dtype).astype(time.dtype) == time:
                    found.append(time)
    return np.array(found, dtype)
