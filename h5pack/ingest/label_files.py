"""Reading the table of ``--labels``, and finding its keys."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

from isal import isal_zlib

from h5pack.casting import with_missing_row
from h5pack.errors import DataError, UsageError, quote, quote_some
from h5pack.files.listing import Home, Listing, ListingBuilder
from h5pack.files.source import Held
from h5pack.formats.objects.values import as_values
from h5pack.formats.options import MEDIA_TARGETS
from h5pack.formats.rules import Rules
from h5pack.ingest.fields.cast import retype
from h5pack.ingest.fields.selector import declared_columns, is_declared_text, is_key
from h5pack.ingest.first_rows import first_columns, with_rules
from h5pack.ingest.identity import crc32_of
from h5pack.ingest.joins.labels import FileLabels, Labels, RowLabels, as_keys
from h5pack.ingest.joins.pairs import label_key
from h5pack.ingest.joins.paths import key_of
from h5pack.ingest.loop import Sink, read_rows
from h5pack.ingest.plan import Plan
from h5pack.ingest.recipe import Pairs, Recipe
from h5pack.ingest.rows import Result
from h5pack.ingest.search import find_readable
from h5pack.ingest.summary import Collector
from h5pack.native.keys import KeyIndex
from h5pack.scheduler import Scheduler
from h5pack.schema import Block, Field, Schema, Text, Values, field_names, join_values
from h5pack.units import count


def read_labels(plan: Plan, recipe: Recipe) -> Labels:
    """The labels of a plan's rows or files. ``recipe`` gives their types."""
    listing = _find(str(recipe.labels))
    own = Plan(replace(plan.options, on_error="stop"), Recipe(na=recipe.na), listing, columns_apart=True)
    crc32 = crc32_of(listing[0])
    try:
        if recipe.on is not None:
            labels: Labels = _for_rows(own, recipe, crc32)
        else:
            labels = _for_files(own, recipe, crc32, plan.unit_paths())
        for name, values in labels.block.items() if recipe.unmatched == "missing" else ():
            labels.block[name] = with_missing_row(name, values)
    except DataError as error:
        raise error.within(listing.path(0)) from None
    return labels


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


def _for_rows(own: Plan, recipe: Recipe, crc32: int) -> RowLabels:
    own = own.with_recipe(header=True)
    names, counter = _column_names(own)
    key = recipe.on if recipe.on in names else next((name for name in names if is_key(name, recipe)), None)
    if key is None:
        raise DataError(f"it has no column {quote(recipe.on)} for --on, but {quote_some(names, 12)}")
    others = [name for name in names if name not in (key, counter)]
    if not others:
        raise DataError(f"it has no column beside {quote(key)}, so it holds no labels")
    as_text = [(key, "text")] if is_declared_text(recipe, str(recipe.on)) else []
    columns = _read_columns(own, (*as_text, *_types(others, field_names(others), recipe)))
    field, values = Field.of(key, columns[key]), columns.pop(key)
    index = KeyIndex(as_keys(values, field))
    if (row := index.repeated) >= 0:
        repeated = retype(values[row : row + 1], field, "text").tolist()[0]
        raise DataError(f"the key {quote(repeated)} has more than one label; keep one", row=row)
    return RowLabels(_as_block(columns, others, field_names(others)), crc32, field, index)


def _for_files(own: Plan, recipe: Recipe, crc32: int, paths: list[str]) -> FileLabels:
    """Labels of files, with their keys down the first column or along the header: whichever fits more."""
    # A key in the first row looks like a header, and a header of numbers like a row. pandas puts a counter
    # in the first column, which may look like keys too.
    headers = (True, None, False) if _column_names(own)[1] else (None, False, True)
    readings = []
    for header in headers:
        try:
            keys, block = (_by_header if header else _by_first_column)(own.with_recipe(header=header), recipe)
        except DataError:
            if header is None:
                raise
            continue  # it is no table of this kind
        known = set(keys)
        found = [label_key(path, known, recipe.sample_key) for path in paths]
        readings.append((found, keys, block))
        if None not in found:
            break
    found, keys, block = min(readings, key=lambda reading: reading[0].count(None))
    key_of_path = dict(zip(paths, found, strict=True))
    _check(key_of_path, keys, recipe)
    rows = {key: row for row, key in enumerate(keys)}
    return FileLabels(block, crc32, {path: rows[key] if key else -1 for path, key in key_of_path.items()})


def _check(found: dict[str, str | None], keys: list[str], recipe: Recipe) -> None:
    """Refuse files that have no key, two lines for one key, and one line for two files."""
    missing = [key_of(path, recipe.sample_key) for path, key in found.items() if key is None]
    if missing and (recipe.needs_partners or (len(missing) == len(found) and recipe.unmatched == "drop")):
        remedy = "" if recipe.unmatched else "--unmatched says what to do with such files, and "
        raise DataError(
            f"no label for {count(len(missing), 'key')}: {quote_some(missing)}. Keys are compared as text, "
            f"and this file has {quote_some(keys)}; add the labels. {remedy}--on COLUMN joins labels to rows"
        )
    times, owners = Counter(keys), dict[str, str]()
    for path, key in found.items():
        if key is not None and times[key] > 1:
            raise DataError(f"the key {quote(key)} has {times[key]} labels; keep one")
        if key is not None and owners.setdefault(key, path) != path:
            raise DataError(
                f"the key {quote(key)} names both {owners[key]} and {path}; write their folders into the "
                "keys, or make them one sample with --sample-key"
            )


def _by_first_column(own: Plan, recipe: Recipe) -> tuple[list[str], Block]:
    (key, *others), _ = _column_names(own)
    if not others:
        return [], {}
    fields = ["label"] if others == ["c1"] else field_names(others)
    columns = _read_columns(own, ((key, "text"), *_types(others, fields, recipe)))
    keys = [key.strip() for key in columns[key].tolist()]
    keys = keys if recipe.sample_key else [key.replace("\\", "/").removeprefix("./") for key in keys]
    return keys, _as_block(columns, others, fields)


def _by_header(own: Plan, recipe: Recipe) -> tuple[list[str], Block]:
    names, counter = _column_names(own)
    keys, columns = [name for name in names if name != counter], _read_columns(own)
    # The columns are one field, so text in one of them makes text of all.
    if is_declared_text(recipe, "label") or any(isinstance(columns[key], Text) for key in keys):
        columns = _read_columns(own, (("*", "text"),))
    cells: list[Any] = [columns[key] for key in keys]
    cells = [column.tolist() if isinstance(column, Text) else column for column in cells]
    if all(len(column) == 1 for column in cells):
        cells = [column[0] for column in cells]
    written = rules.originals if (rules := with_rules(own).rules) else {}
    return [written.get(key) or key for key in keys], {"label": as_values(cells, "label")}


def _as_block(columns: Block, names: list[str], fields: list[str]) -> Block:
    return {field: columns[name] for name, field in zip(names, fields, strict=True)}


def _types(columns: list[str], fields: list[str], recipe: Recipe) -> Pairs:
    """The recipe's types for these fields, by column. Categories and media are first read as text."""
    declared = declared_columns(replace(recipe, drop=(), field=()), tuple(fields))
    later = ("category", *MEDIA_TARGETS)
    return tuple((columns[n], "text" if str(to) in later else str(to)) for n, to in declared.items())


def _column_names(own: Plan) -> tuple[tuple[str, ...], str | None]:
    """As `first_columns`. If there are none, reading the whole file tells what is wrong with it."""
    names, counter = first_columns(own)
    return names or tuple(_read_columns(own)), counter


def _read_columns(own: Plan, types: Pairs = ()) -> dict[str, Values]:
    """The whole table, with each column in its own type."""
    table, options = _Columns(), own.options
    own = with_rules(own.with_recipe(dtype=types))
    with Scheduler(options.workers, options.memory) as scheduler:
        read_rows(own, table, scheduler, Collector())
    if not table.schema:
        raise DataError("it holds no labels; leave out --labels, --on and --unmatched until it has some")
    names = table.rules.names if table.rules else [field.original or field.name for field in table.schema]
    fields = zip(names, field_names(names), strict=True)
    return {name: join_values(table.blocks.pop(field)) for name, field in fields}


class _Columns(Sink):
    """Keeps the blocks of each column."""

    def __init__(self) -> None:
        self.schema: Schema = ()
        self.rules: Rules | None = None
        self.blocks: dict[str, list[Values]] = {}

    def take(self, result: Result) -> None:
        self.schema, self.rules = result.schema, result.rules
        for name, values in result.rows.block.items():
            self.blocks.setdefault(name, []).append(values)

    def restart(self, plan: Plan) -> None:
        self.blocks.clear()
