"""Delimited text as tables: the rules that the first rows give, and jobs that each parse one block."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from h5pack.errors import DataError, Note, quote_some
from h5pack.files.fetching import fetch_ahead
from h5pack.formats.csv.cells import Mark, decimal_unsure, is_unsure
from h5pack.formats.csv.converter import Converter, Plan
from h5pack.formats.csv.detection import known_dialect, starts_like
from h5pack.formats.csv.dialect import Dialect, check_flags
from h5pack.formats.csv.grammar import Bytes, Row, count_line_ends, end_of_rows
from h5pack.formats.csv.kernels import Cells
from h5pack.formats.csv.parser import Parser, whole
from h5pack.formats.csv.textfile import UTF8, Block, TextFile, is_utf8
from h5pack.formats.options import ReadOptions
from h5pack.formats.registry import detect_format
from h5pack.formats.rules import Rules, Trait
from h5pack.formats.table import Job, Table
from h5pack.schema import Array, Text

if TYPE_CHECKING:
    from h5pack.files.bundle import Bundle
    from h5pack.files.source import Source, Stream

SAMPLE_ROWS = 10_000
SAMPLE_BYTES = 8 << 20
SAMPLE_FILES = 256

_TOTALS = re.compile(r"^(?:grand )?(?:totals?|sum):?$", re.IGNORECASE | re.MULTILINE)

#: A block, or the error that waits in its place, and the bookmark after it.
_Cut: TypeAlias = "tuple[Block | DataError, dict[str, Any] | None]"


def learn_rules(
    sources: Iterable[Source], options: ReadOptions, model: Rules | None = None
) -> tuple[Rules | None, list[Note]]:
    """Rules from the first rows, or None if the first source that holds anything is not text.

    ``model`` is the rules of an existing store, which help to tell a header from data.
    """
    check_flags(options)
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
                sample, notes = Sample(file, options), file.take_notes()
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
        while not self.is_full and not file.at_end:
            self.add(file.next_block(), file.top, order)

    def add(self, block: Block, top: bytes, order: Array | None = None) -> None:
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
        elif dialect["delimiter"] == ";" and not self._plan.options.decimal:
            notes += self._doubts_of_points(traits)
        return replace(self.rules, traits=traits, dialect=dialect), notes

    def _traits_of_numbers(self) -> Array | None:
        """The traits, if all blocks hold nothing but plain numbers."""
        traits = self.rules.traits.copy()
        for parser, order, data in self._blocks:
            if split := parser.split_quickly(memoryview(data), whole(data), parser.plan.as_numbers):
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
            memoryview(data), whole(data), self._plan.as_cells, limit=SAMPLE_ROWS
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

    def _doubts_of_points(self, traits: Array) -> list[Note]:
        """A warning if all fractions are like ``1.234``. Who writes semicolons often means 1234 by that."""
        pointed = traits & (Trait.TEXT | Trait.TIME | Trait.FLOAT) == Trait.FLOAT
        pointed &= self._plan.kept
        if not pointed.any() or (traits & Mark.POINT).any():
            return []
        names = quote_some(self.rules.names[position] for position in np.flatnonzero(pointed))
        text = f"points in {names} were read as decimal points; if they mark thousands, use --decimal ,"
        return [Note("decimal", text)]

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


def read_text(
    source: Source,
    stream: Stream,
    options: ReadOptions,
    rules: Rules | None,
    bookmark: dict[str, Any] | None = None,
) -> Iterator[Job]:
    """Jobs whose tables have the columns of ``rules``, or without rules those of the file itself."""
    file = TextFile(source, stream, options, rules)
    if file.layout is None:
        return
    names, dialect = file.layout.names, file.dialect
    foreign = rules is not None and (rules.dialect or {}).get("delimiter") != dialect.delimiter
    own, notes = None, list[Note]()
    ahead: list[_Cut] = []
    if rules is None:
        own, notes = _learn(file, options, ahead)
    elif foreign:
        own, _ = _learn(file, options, ahead)
    rules = rules or own
    assert rules is not None
    order = rules.match(names)
    plan = Plan.of(rules, options) if order is None else Plan.of(rules, options).reordered(order)
    if foreign and own is not None:
        plan = _with_own_decimal(plan, own)
    parser = Parser(dialect, plan, file.top)

    top_lines = dialect.top_lines
    if bookmark is not None:
        file.go_to(bookmark)
        ahead, top_lines = [], 0
    pending = bookmark is None
    while pending or ahead or not file.at_end:
        block, mark = ahead.pop(0) if ahead else _next_cut(file)
        notes = file.take_notes() + notes
        if isinstance(block, Block) and block.dialect.quoting != parser.dialect.quoting:
            parser = replace(parser, dialect=block.dialect)
        yield Job(
            partial(_make_table, parser, rules, order, block, top_lines, notes), _memory_of(block, plan), mark
        )
        if isinstance(block, DataError):
            return
        pending, top_lines, notes = False, 0, []


def _next_cut(file: TextFile) -> _Cut:
    """An error waits in its job, so that it is reported in order and with the lines before it counted."""
    try:
        return file.next_block(), file.bookmark()
    except DataError as error:
        return error, None


def _learn(file: TextFile, options: ReadOptions, ahead: list[_Cut]) -> tuple[Rules, list[Note]]:
    """The file's own rules. The blocks read to learn them are added to ``ahead``."""
    sample = Sample(file, options)
    while not sample.is_full and not file.at_end:
        ahead.append(_next_cut(file))
        block = ahead[-1][0]
        if isinstance(block, DataError):
            break
        sample.add(block, file.top)
    return sample.settle()


def _memory_of(block: Block | DataError, plan: Plan) -> int:
    """About what a block, its table and what is made on the way take together."""
    if isinstance(block, DataError):
        return 0
    size, start = len(block.data), block.data[: 1 << 16]
    cells = (count_line_ends(start) + 1) * block.dialect.width * size // max(len(start), 1)
    if not plan.options.pad_rows:
        cells = min(cells, size // 2)
    return 2 * size + 16 * cells if plan.other_columns else size + 8 * cells


def _with_own_decimal(plan: Plan, own: Rules) -> Plan:
    """A file with another delimiter comes from another program or country, and may have another mark."""
    keep = np.array([decimal_unsure(traits) for traits in plan.traits.tolist()])
    settled = own.traits & np.uint32(Mark.POINT | Mark.COMMA)
    traits = np.where(keep, plan.traits, plan.traits & ~np.uint32(Mark.DECIMAL_MARK) | settled)
    return replace(plan, traits=traits, own_decimal=True, delimiter=(own.dialect or {})["delimiter"])


def _make_table(
    parser: Parser,
    rules: Rules,
    order: Array | None,
    block: Block | DataError,
    top_lines: int,
    notes: list[Note],
) -> Table:
    try:
        if isinstance(block, DataError):
            raise block
        table = parser.parse(block.as_utf8())
    except DataError as error:
        error.line = error.line and error.line + top_lines
        raise
    if top_lines:
        lines = np.arange(1, table.rows + 1) if table.line_numbers is None else table.line_numbers
        table = replace(table, lines=table.lines + top_lines, line_numbers=lines + top_lines)
        for fault in table.skipped:
            fault.line = fault.line and fault.line + top_lines
    if block.is_last and table.rows and _has_totals(table, np.array([table.rows - 1])):
        notes = [
            *notes,
            Note("totals", "the last row looks like a row of totals, and was stored like the others"),
        ]
    if order is not None:
        table = _reordered(table, order)
    if parser.plan.own_decimal and table.traits is not None:
        table = replace(table, traits=table.traits & ~np.uint32(Mark.DECIMAL_MARK) | rules.traits)
    return replace(table, names=rules.names, originals=rules.originals, notes=[*notes, *table.notes])


def _has_totals(table: Table, rows: Array) -> bool:
    """Whether one of these rows is labelled as a sum of the others."""
    labels = table.others.get(0)
    if not isinstance(labels, Text) or len(table.names) == 1:
        return False
    return bool(_TOTALS.search("\n".join(labels[rows].tolist())))


def _reordered(table: Table, order: Array) -> Table:
    """The table with its column ``i`` at ``order[i]``."""
    assert table.traits is not None
    places = order[table.grid_columns]
    return replace(
        table,
        others=dict(sorted((int(order[own]), values) for own, values in table.others.items())),
        traits=table.traits[np.argsort(order)],
        grid=None if table.grid is None else table.grid.take(np.argsort(places), axis=1),
        grid_columns=np.sort(places),
    )


def read_many(files: Bundle, options: ReadOptions, rules: Rules | None) -> tuple[Table, Array] | None:
    """Many small files as one table, with the number of rows in each.

    None unless each starts just as the first text file did and has one good row on every further line.
    """
    dialect = known_dialect(rules, options)
    if rules is None or dialect is None or dialect.encoding not in (None, UTF8) or options.pad_rows:
        return None
    starts, stops, size = files.offsets[:-1], files.offsets[1:], dialect.top_bytes
    if not len(starts) or (stops - starts <= size).any():
        return None
    first = files.data[starts[0] : stops[0]].tobytes()
    tops = sliding_window_view(files.data, size)[starts]
    if (
        not starts_like(first, dialect)
        or (tops != tops[0]).any()
        or (files.data[starts + size] == ord("#")).any()
    ):
        return None

    parser = Parser(dialect, Plan.of(rules, options), first[:size])
    parts = np.column_stack([starts + size, stops]).astype(np.int64)
    split = parser.split_quickly(files.data.data, parts)
    if split is None or split.line_count > split.cells.rows or not is_utf8(files.data.data):
        return None
    plan = parser.plan
    cut = plan.other_columns if split.grid.shape[1] else np.flatnonzero(plan.kept).tolist()
    if any(_needs_detection(split.cells.take(position, position + 1), dialect) for position in cut):
        return None
    table = parser.convert(split)
    if table is None or _has_totals(table, np.cumsum(split.counts) - 1):
        return None
    return replace(table, originals=rules.originals, lines=table.rows), split.counts


def _needs_detection(cells: Text, dialect: Dialect) -> bool:
    """Whether these cells might read otherwise under a dialect of their own file's."""
    text = cells.values.tobytes()
    marks = [b"\0", b'\\"', *([b'"'] if dialect.delimiter == "\t" else [])]
    filled = cells.lengths > 0
    firsts, lasts = cells.values[cells.offsets[:-1][filled]], cells.values[cells.offsets[1:][filled] - 1]
    odd_ends = np.isin(firsts, list(b" \t'")).any() or np.isin(lasts, list(b" \t")).any()
    return bool(odd_ends or any(mark in text for mark in marks))
