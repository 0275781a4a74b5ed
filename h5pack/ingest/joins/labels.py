"""``--labels``: a table joined to the rows by key."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from isal import isal_zlib

from h5pack.errors import DataError, quote, quote_some
from h5pack.files.source import Source
from h5pack.formats.objects.values import as_values
from h5pack.formats.options import ReadOptions, Target
from h5pack.formats.registry import detect_format, read_jobs
from h5pack.formats.rules import Rules, Trait
from h5pack.ingest.fields.cast import retype
from h5pack.ingest.fields.choose import FieldChoice
from h5pack.ingest.fields.columns import declared_columns, is_declared_text
from h5pack.ingest.recipe import Recipe
from h5pack.schema import Block, Field, Text, Values, field_names, join_blocks, take_rows
from h5pack.units import count


@dataclass(frozen=True, eq=False)
class Labels:
    """The fields of a table of labels, the row of each key, and the CRC of its file."""

    rows: dict[str, int]
    block: Block
    crc32: int

    def of(self, keys: list[str]) -> Block:
        return take_rows(self.block, np.array([self.rows[key] for key in keys], np.int64))


def read_labels(source: Source, keys: Collection[str], recipe: Recipe, trust_pickle: bool) -> Labels:
    """A label for every key, from a table that has the keys down its first column or along its header."""
    try:
        source = replace(source, data=source.read_bytes())
        options = ReadOptions(trust_pickle=trust_pickle, na=recipe.na)
        readings = []
        # A key in the first row looks like a header, and a header of numbers like a row.
        for header in (None, False, True):
            read = _by_header if header else _by_first_column
            readings.append(read(source, replace(options, header=header), recipe))
            if set(keys) <= set(readings[-1][0]):
                break
        found, block = max(readings, key=lambda reading: len(set(keys) & set(reading[0])))
        _check(keys, found)
    except DataError as error:
        raise error.within(source.path) from None
    return Labels({key: row for row, key in enumerate(found)}, block, isal_zlib.crc32(source.read_bytes()))


def _check(keys: Collection[str], found: list[str]) -> None:
    times = Counter(found)
    if missing := [key for key in keys if not times[key]]:
        raise DataError(
            f"no label for {count(len(missing), 'key')}: {quote_some(missing)}. Keys are compared as text, "
            f"and this file has {quote_some(found)}; add the labels, or --exclude those files"
        )
    if doubled := [key for key in keys if times[key] > 1]:
        raise DataError(f"the key {quote(doubled[0])} has {times[doubled[0]]} labels; keep one")


def _by_first_column(source: Source, options: ReadOptions, recipe: Recipe) -> tuple[list[str], Block]:
    def declared(names: tuple[str, ...]) -> dict[int, Target | None]:
        chosen = declared_columns(replace(recipe, drop=(), field=()), (*names[:1], *_fields_of(names[1:])))
        return {**chosen, 0: "text"}

    names, columns = _read_columns(source, replace(options, declared=declared))
    if len(columns) < 2:
        return [], {}
    keys = retype(columns[0], Field.of(names[0], columns[0]), "text").tolist()
    return [key.strip() for key in keys], dict(zip(_fields_of(names[1:]), columns[1:], strict=True))


def _fields_of(columns: Sequence[str]) -> list[str]:
    return ["label"] if list(columns) == ["c1"] else field_names(columns)


def _by_header(source: Source, options: ReadOptions, recipe: Recipe) -> tuple[list[str], Block]:
    def all_text(names: tuple[str, ...]) -> dict[int, Target | None]:
        return dict.fromkeys(range(len(names)), "text")

    try:
        names, columns = _read_columns(source, options)
        # The columns are one field, so text in one of them makes text of all.
        if is_declared_text(recipe, "label") or any(isinstance(column, Text) for column in columns):
            names, columns = _read_columns(source, replace(options, declared=all_text))
        cells: list[Any] = [column.tolist() if isinstance(column, Text) else column for column in columns]
        if all(len(column) == 1 for column in cells):
            cells = [column[0] for column in cells]
        return names, {"label": as_values(cells, "label")}
    except DataError:
        return [], {}  # not a table of this kind


def _read_columns(source: Source, options: ReadOptions) -> tuple[list[str], list[Values]]:
    """A whole small table: its names as the file spells them, and each column in its own type."""
    from h5pack.formats.csv.reader import learn_rules

    rules, _ = learn_rules([source], options)
    while True:
        with source.open() as stream:
            jobs = read_jobs(source, stream, detect_format(source, stream, options), options, rules)
            tables = [table for job in jobs if (table := job.run()).rows]
        if not tables:
            raise DataError("it holds no labels")
        if tables[0].traits is None:
            return list(tables[0].names), [tables[0].column(n) for n in range(len(tables[0].names))]
        seen = [
            Rules(table.names, table.traits, table.originals) for table in tables if table.traits is not None
        ]
        wider = rules = rules or seen[0]
        for each in seen:
            wider = wider.joined(each)
        if not rules.outgrown_by(wider):
            break
        rules = wider
    apart = FieldChoice(
        Recipe(), tables[0], wider.with_traits(np.array(Trait.INDEX, np.uint32)), lenient=False
    )
    block = join_blocks([apart(table, wider.traits) for table in tables])
    return [wider.originals.get(name) or name for name in wider.names], list(block.values())
