"""Reading the table of ``--labels``, and finding its keys."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from isal import isal_zlib

from h5pack.errors import DataError, UsageError, quote, quote_some
from h5pack.files.listing import Home, Listing, ListingBuilder
from h5pack.files.source import Held
from h5pack.formats.objects.values import as_values
from h5pack.ingest.build import Builder
from h5pack.ingest.fields.selector import declared_columns, is_declared_text
from h5pack.ingest.identity import crc32_of
from h5pack.ingest.joins.labels import Labels
from h5pack.ingest.loop import Sink, read_rows
from h5pack.ingest.options import Options
from h5pack.ingest.plan import Plan
from h5pack.ingest.reader import first_tables, with_rules
from h5pack.ingest.recipe import Pairs, Recipe
from h5pack.ingest.rows import Result
from h5pack.ingest.search import find_readable
from h5pack.ingest.summary import Collector
from h5pack.scheduler import Scheduler
from h5pack.schema import Block, Schema, Text, Values, field_names, join_values
from h5pack.units import count


def read_labels(keys: Collection[str], recipe: Recipe, options: Options) -> Labels:
    """A label for every key, from a table that has the keys down its first column or along its header."""
    listing = _find(str(recipe.labels))
    own = Plan(replace(options, on_error="stop"), Recipe(na=recipe.na), listing, columns_apart=True)
    try:
        readings = []
        # A key in the first row looks like a header, and a header of numbers like a row.
        for header in (None, False, True):
            read = _by_header if header else _by_first_column
            readings.append(read(replace(own, recipe=replace(own.recipe, header=header)), recipe))
            if set(keys) <= set(readings[-1][0]):
                break
        found, block = max(readings, key=lambda reading: len(set(keys) & set(reading[0])))
        _check(keys, found)
    except DataError as error:
        raise error.within(listing.path(0)) from None
    return Labels({key: row for row, key in enumerate(found)}, block, crc32_of(listing[0]))


def _find(argument: str) -> Listing:
    """The one file of labels. A pipe is held in memory, as the table is read more than once."""
    listing = find_readable([argument])
    if len(listing) != 1:
        raise UsageError(f"--labels takes one file, but {argument} gives {len(listing)}")
    if not listing.has_pipe:
        return listing
    data, held = listing[0].read_bytes(), ListingBuilder()
    held.add(Home(named=True, origin=Held(data)), listing.path(0), len(data), isal_zlib.crc32(data))
    return held.finish([])


def _check(keys: Collection[str], found: list[str]) -> None:
    times = Counter(found)
    if missing := [key for key in keys if not times[key]]:
        raise DataError(
            f"no label for {count(len(missing), 'key')}: {quote_some(missing)}. Keys are compared as text, "
            f"and this file has {quote_some(found)}; add the labels, or --exclude those files"
        )
    if doubled := [key for key in keys if times[key] > 1]:
        raise DataError(f"the key {quote(doubled[0])} has {times[doubled[0]]} labels; keep one")


def _by_first_column(own: Plan, recipe: Recipe) -> tuple[list[str], Block]:
    key, *others = _column_names(own)
    if not others:
        return [], {}
    declared = declared_columns(replace(recipe, drop=(), field=()), tuple(_fields_of(others)))
    types = [(others[n], "text" if str(to) == "category" else str(to)) for n, to in declared.items()]
    names, (keys, *columns) = _read_columns(own, ((key, "text"), *types))
    return [key.strip() for key in keys.tolist()], dict(zip(_fields_of(names[1:]), columns, strict=True))


def _fields_of(columns: Sequence[str]) -> list[str]:
    return ["label"] if list(columns) == ["c1"] else field_names(columns)


def _by_header(own: Plan, recipe: Recipe) -> tuple[list[str], Block]:
    try:
        names, columns = _read_columns(own)
        # The columns are one field, so text in one of them makes text of all.
        if is_declared_text(recipe, "label") or any(isinstance(column, Text) for column in columns):
            names, columns = _read_columns(own, (("*", "text"),))
        cells: list[Any] = [column.tolist() if isinstance(column, Text) else column for column in columns]
        if all(len(column) == 1 for column in cells):
            cells = [column[0] for column in cells]
        return names, {"label": as_values(cells, "label")}
    except DataError:
        return [], {}  # not a table of this kind


def _column_names(own: Plan) -> tuple[str, ...]:
    own = with_rules(own)
    if own.rules:
        return own.rules.names
    with closing(first_tables(own, Builder(own), own.listing[0])) as tables:
        names = next((table.names for table in tables if table.rows), None)
    return names or tuple(_read_columns(own)[0])  # which tells what is wrong with the file


def _read_columns(own: Plan, types: Pairs = ()) -> tuple[list[str], list[Values]]:
    """The whole table: its names as the file spells them, and each column in its own type."""
    table, options = _Columns(), own.options
    with Scheduler(options.workers, options.memory) as scheduler:
        read_rows(
            with_rules(replace(own, recipe=replace(own.recipe, dtype=types))), table, scheduler, Collector()
        )
    if not table.schema:
        raise DataError("it holds no labels")
    columns = [join_values(table.blocks.pop(field.name)) for field in table.schema]
    return [field.original or field.name for field in table.schema], columns


class _Columns(Sink):
    """Keeps the blocks of each column."""

    def __init__(self) -> None:
        self.schema: Schema = ()
        self.blocks: dict[str, list[Values]] = {}

    def take(self, result: Result) -> None:
        self.schema = result.schema
        for name, values in result.rows.block.items():
            self.blocks.setdefault(name, []).append(values)

    def restart(self, plan: Plan) -> None:
        self.blocks.clear()
