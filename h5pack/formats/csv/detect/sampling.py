"""Learning the columns' names and types from the first rows of the first files."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from h5pack.errors import DataError, Note, quote_some
from h5pack.files.fetching import fetch_ahead
from h5pack.formats.csv.detect.header import Row
from h5pack.formats.csv.dialect import Dialect
from h5pack.formats.csv.marks import Mark, is_unsure
from h5pack.formats.csv.opening import Block, TextFile
from h5pack.formats.csv.parse import columns, grid
from h5pack.formats.csv.parse.blocks import Parser, is_large
from h5pack.formats.csv.parse.columns import Cells, Converter
from h5pack.formats.csv.parse.plan import Plan
from h5pack.formats.csv.parse.tokens import Bytes, count_line_ends
from h5pack.formats.options import ReadOptions
from h5pack.formats.registry import detect_format
from h5pack.formats.rules import Rules, Trait
from h5pack.schema import Array, Text, join_values

if TYPE_CHECKING:
    from h5pack.files.source import Source

SAMPLE_ROWS = 10_000
SAMPLE_BYTES = 8 << 20
SAMPLE_FILES = 256


class Sample:
    """Blocks from the start of the input. Whatever is wrong in them is reported later, in its turn."""

    def __init__(self, first: TextFile, options: ReadOptions) -> None:
        assert first.layout is not None
        names, traits = first.layout.names, np.zeros(len(first.layout.names), np.uint32)
        traits[0] = Trait.INDEX if first.dialect.index else 0
        self.rules = Rules(names, traits, first.layout.originals, first.dialect.to_json())
        self._plan = Plan.of(self.rules, options)
        self._blocks: list[tuple[Parser, Array | None, Bytes]] = []
        self._rows = self._bytes = 0

    @property
    def is_full(self) -> bool:
        return self._rows >= SAMPLE_ROWS or self._bytes >= SAMPLE_BYTES

    def read(self, file: TextFile) -> None:
        """Take in as much of a file as is wanted."""
        assert file.layout is not None
        order = self.rules.match(file.layout.names)
        parser = Parser(file.dialect, self._plan if order is None else self._plan.reordered(order), file.top)
        while not self.is_full and not file.at_end:
            self.add(parser, order, file.next_block())

    def add(self, parser: Parser, order: Array | None, block: Block) -> None:
        try:
            data = block.as_utf8()
        except DataError:
            data = block.data.decode(errors="replace").encode()
        self._blocks.append((parser, order, data))
        self._bytes += len(data)
        # With quotes, lines need not be rows, and it does no harm to read more.
        self._rows += (grid.feed_counter()(data) or count_line_ends(data)) // (4 if b'"' in data else 1)

    def settle(self) -> tuple[Rules, list[Note]]:
        traits, notes = self._traits_of_grids(), list[Note]()
        if traits is None:
            cells = self._first_columns() or Cells.from_rows(self._split())
            bulk = cells.rows * len(self.rules.names) > columns.BULK_CELLS
            converter = Converter(cells, self._plan, bulk=bulk and not (cells.joined and grid.extension()))
            traits = converter.traits
            # Later rows may settle an unsure column, so its warning is left to the tables.
            notes = [
                note for position, note in converter.notes.items() if not is_unsure(int(traits[position]))
            ]
        dialect = dict(self.rules.dialect or {})
        if self._plan.options.decimal == "," or self._spread_comma(traits, notes):
            dialect["decimal"] = ","
        return replace(self.rules, traits=traits, dialect=dialect), notes

    def _traits_of_grids(self) -> Array | None:
        traits = self.rules.traits.copy()
        for parser, order, data in self._blocks:
            table = parser.as_grid(data)
            if table is not None:
                traits[slice(None) if order is None else order] |= table.traits
            elif data.strip():
                return None
        return traits if self._plan.grid_mark else None

    def _first_columns(self) -> Cells | None:
        """The sample by way of pyarrow, if its blocks are large and regular."""
        parts, wanted = [], SAMPLE_ROWS
        for parser, order, data in self._blocks:
            if wanted > 0:
                split = parser.split_columns(data) if is_large(data) and order is None else None
                if split is None:
                    return None
                parts.append([column[:wanted] for column in split[0]])
                wanted -= len(parts[-1][0])
        joined = [cast(Text, join_values(pieces)) for pieces in zip(*parts, strict=True)]
        return Cells.from_columns(joined) if joined else None

    def _split(self) -> list[Row]:
        rows: list[Row] = []
        for parser, order, data in self._blocks:
            if len(rows) < SAMPLE_ROWS:
                found = parser.split(data, SAMPLE_ROWS - len(rows)).cells
                places = [] if order is None else np.argsort(order).tolist()
                rows += [[row[place] for place in places] for row in found] if places else found
        return rows

    def _spread_comma(self, traits: Array, notes: list[Note]) -> bool:
        """Where some columns have decimal commas and none has points, ``1.234`` and ``1,234`` follow suit."""
        numbers = traits & (Trait.TEXT | Trait.TIME) == 0
        seen = int(np.bitwise_or.reduce(traits[numbers]))
        if seen & (Mark.COMMA | Mark.POINT) != Mark.COMMA:
            return False
        pointed = np.flatnonzero(numbers & (traits & (Trait.FLOAT | Mark.COMMA) == Trait.FLOAT))
        if len(pointed):
            names = quote_some(self.rules.names[position] for position in pointed)
            text = f"other columns have decimal commas, so points in {names} mark thousands; see --decimal"
            notes.append(Note("decimal", text))
        traits[pointed] ^= Trait.FLOAT | Trait.INT & ~traits[pointed]
        traits[numbers & (traits & Mark.COMMA_UNSURE != 0)] |= Trait.FLOAT
        traits[numbers] = traits[numbers] & ~np.uint32(Mark.COMMA_UNSURE) | Mark.COMMA
        return True


def learn_rules(
    sources: Iterable[Source], options: ReadOptions, model: Rules | None = None
) -> tuple[Rules | None, list[Note]]:
    """Rules from the first rows, or None if the first source that holds anything is not text.

    ``model`` is the rules of an existing store, which help to tell a header from data.
    """
    sample, notes = None, []
    for count, source in enumerate(fetch_ahead(sources, budget_bytes=SAMPLE_BYTES, small_bytes=1 << 20)):
        with suppress(DataError, OSError), source.open(peek_only=True) as stream:
            if not stream.peek(1):
                continue
            if detect_format(source, stream, options) != "csv":
                if sample is None:
                    return None, []
                break
            file = TextFile(source, stream, options, sample.rules if sample else model)
            if file.layout is None:
                continue
            if sample is None:
                sample, notes = Sample(file, options), list(file.layout.notes)
                sample.read(file)
                sample.rules = replace(sample.rules, dialect=file.dialect.to_json())
            elif sample.rules.dialect and file.dialect.delimiter == sample.rules.dialect["delimiter"]:
                sample.read(file)
        if sample is not None and (sample.is_full or count + 1 >= SAMPLE_FILES):
            break
    if sample is None:
        return None, []
    rules, found = sample.settle()
    return rules, notes + found


def describe_dialect(dialect: dict[str, Any]) -> str:
    return Dialect.from_json(dialect).describe()
