"""Finding the types of columns from the first rows of the input."""

from __future__ import annotations

import re
from dataclasses import replace

import numpy as np

from h5pack.errors import DataError, Note, quote_some
from h5pack.formats.csv.cells import Mark, is_unsure
from h5pack.formats.csv.converter import Converter
from h5pack.formats.csv.dialect import Dialect
from h5pack.formats.csv.grammar import Bytes, Row, count_line_ends, end_of_rows
from h5pack.formats.csv.parser import Parser, one_part
from h5pack.formats.csv.plan import ColumnPlan
from h5pack.formats.csv.split import Cells
from h5pack.formats.csv.textfile import Block, TextFile
from h5pack.formats.csv.totals import next_rows
from h5pack.formats.options import ReadOptions
from h5pack.formats.rules import Rules, Trait
from h5pack.schema import Array

SAMPLE_ROWS = 10_000
SAMPLE_BYTES = 8 << 20
SAMPLE_FILES = 256
_THOUSANDS = re.compile(rb"\d\.\d{3}\b")


class Sample:
    """Blocks from the start of the input. Bad rows are ignored here, and reported when they are read."""

    def __init__(self, first: TextFile, options: ReadOptions) -> None:
        assert first.layout is not None
        names, traits = first.layout.names, np.zeros(len(first.layout.names), np.uint32)
        traits[0] = Trait.INDEX if first.dialect.index else 0
        self.rules = Rules(names, traits, first.layout.originals, first.dialect.to_json())
        self._plan = ColumnPlan.of(self.rules, options)
        self._blocks: list[tuple[Parser, Array | None, Bytes]] = []
        self._rows = self._bytes = 0
        self._path = first.source.path

    @property
    def is_full(self) -> bool:
        return self._rows >= SAMPLE_ROWS or self._bytes >= SAMPLE_BYTES

    def read(self, file: TextFile) -> None:
        """Take in as much of a file as is wanted."""
        assert file.layout is not None
        order = self.rules.match(file.layout.names)
        while not self.is_full and not file.at_end:
            self.add(next_rows(file), file.top, order)

    def add(self, block: Block, top: bytes, order: Array | None = None) -> None:
        """Take in a block. ``top`` is its file's lines above the rows; ``order`` is from `Rules.match`."""
        try:
            data = block.as_utf8()
        except DataError:
            data = block.data.decode(errors="replace").encode()
        plan = self._plan if order is None else self._plan.reordered(order)
        self._blocks.append((Parser(block.dialect, plan, top), order, data))
        self._bytes += len(data)
        # With quotes, lines need not be rows, and it does no harm to read more.
        self._rows += count_line_ends(data) // (4 if b'"' in data else 1)

    def settle(self) -> tuple[Rules, list[Note]]:
        """The rules that the blocks give, with warnings about the guesses in them."""
        traits, notes = self._traits_of_numbers(), list[Note]()
        if traits is None:
            converter = Converter(self._split_quickly() or self._split_plainly(), self._plan)
            traits = converter.traits
            # Later rows may settle an unsure column, so its warning is left to the tables.
            notes = [
                note for position, note in converter.notes.items() if not is_unsure(int(traits[position]))
            ]
        dialect = dict(self.rules.dialect or {})
        if self._plan.options.decimal == "," or self._spread_comma(traits, notes):
            dialect["decimal"] = ","
        return replace(self.rules, traits=traits, dialect=dialect), notes

    def _traits_of_numbers(self) -> Array | None:
        """The traits, if all blocks hold nothing but plain numbers."""
        traits = self.rules.traits.copy()
        for parser, order, data in self._blocks:
            if split := parser.split_quickly(memoryview(data), one_part(data), parser.plan.as_numbers):
                traits[slice(None) if order is None else order] |= split.traits
            elif data.strip():
                return None
        return None if self._plan.other_columns else traits

    def _split_quickly(self) -> Cells | None:
        """The first rows, if all blocks are regular and written alike."""
        grammars = {
            (parser.dialect.grammar, parser.dialect.trailing, parser.top) for parser, _, _ in self._blocks
        }
        if len(grammars) != 1 or any(order is not None for _, order, _ in self._blocks):
            return None
        data = b"\n".join(
            memoryview(data)[: end_of_rows(data)] for _, _, data in self._blocks if end_of_rows(data)
        )
        split = self._blocks[0][0].split_quickly(
            memoryview(data), one_part(data), self._plan.as_cells, limit=SAMPLE_ROWS
        )
        return split.cells if split else None

    def _split_plainly(self) -> Cells:
        rows: list[Row] = []
        for parser, order, data in self._blocks:
            if len(rows) < SAMPLE_ROWS:
                found = parser.split(data, SAMPLE_ROWS - len(rows)).cells
                places = [] if order is None else np.argsort(order).tolist()
                rows += [[row[place] for place in places] for row in found] if places else found
        return Cells.from_rows(rows)

    def check_points(self, rules: Rules) -> None:
        """Refuse fractions that are all like ``1.234``, which among semicolons often means 1234."""
        traits, dialect = rules.traits, Dialect.from_json(rules.dialect or {})
        if dialect.delimiter != ";" or dialect.decimal == "," or self._plan.options.decimal:
            return
        pointed = self._plan.kept & (traits & (Trait.TEXT | Trait.TIME | Trait.FLOAT) == Trait.FLOAT)
        spelled = (_THOUSANDS.search(data) for _, _, data in self._blocks)
        if pointed.any() and not (traits & Mark.POINT).any() and any(spelled):
            names = quote_some(rules.names[position] for position in np.flatnonzero(pointed))
            advice = "--decimal . reads 1.234 as a fraction, and --decimal , as 1234"
            raise DataError(
                f"the points in {names} could mark decimals or thousands; {advice}", path=self._path
            )

    def _spread_comma(self, traits: Array, notes: list[Note]) -> bool:
        """If some columns have decimal commas and none has points, give all commas, and say whether so."""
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
