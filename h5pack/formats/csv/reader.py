"""Reading delimited text: learning its rules, parsing a file block by block, or many small files at once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from h5pack.errors import DataError, Note
from h5pack.files.fetching import fetch_ahead
from h5pack.formats.csv.cells import Mark, decimal_unsure
from h5pack.formats.csv.detection import known_dialect, starts_like
from h5pack.formats.csv.dialect import Dialect, check_flags
from h5pack.formats.csv.grammar import count_line_ends
from h5pack.formats.csv.parser import Parser
from h5pack.formats.csv.plan import ColumnPlan
from h5pack.formats.csv.sample import SAMPLE_BYTES, SAMPLE_FILES, Sample
from h5pack.formats.csv.textfile import Block, TextFile
from h5pack.formats.csv.totals import may_end_in_totals, next_rows
from h5pack.formats.decoding import UTF8, is_utf8
from h5pack.formats.options import ReadOptions
from h5pack.formats.registry import detect_format
from h5pack.formats.rules import Rules
from h5pack.formats.table import Job, Table
from h5pack.schema import Array, Text

if TYPE_CHECKING:
    from h5pack.files.bundle import Bundle
    from h5pack.files.source import Source, Stream

#: A block or the error from cutting it, and the bookmark after it.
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
    if model is None:
        sample.check_points(rules)
    return rules, notes + found


def read_text(
    source: Source,
    stream: Stream,
    options: ReadOptions,
    rules: Rules | None,
    bookmark: dict[str, Any] | None = None,
) -> Iterator[Job]:
    """A job for each block of a file. Its table has the columns of ``rules``, unless the file has others."""
    file = TextFile(source, stream, options, rules)
    if file.layout is None:
        return
    names, dialect = file.layout.names, file.dialect
    foreign = rules is not None and (rules.dialect or {}).get("delimiter") != dialect.delimiter
    own, notes = None, list[Note]()
    ahead: list[_Cut] = []
    if rules is None or foreign:
        own, found = _learn(file, options, ahead)
        notes = [] if foreign else found
    rules = rules or own
    assert rules is not None
    order = rules.match(names, options)
    if order is not None and (len(order) != len(rules.names) or (order < 0).any()):
        if own is None and options.pad_columns and (order < 0).any():
            own, notes = _learn(file, options, ahead)
        rules, order = rules.in_order_of(own or Rules(names, np.zeros(len(names), np.uint32)), order), None
    plan = ColumnPlan.of(rules, options) if order is None else ColumnPlan.of(rules, options).reordered(order)
    if foreign and own is not None:
        plan = _with_own_decimal(plan, own)
    parser = Parser(dialect, plan, file.top, source.path)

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
    """The next block and its bookmark. An error is returned, so that its job can raise it in order."""
    try:
        return next_rows(file), file.bookmark()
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


def _memory_of(block: Block | DataError, plan: ColumnPlan) -> int:
    """About how many bytes it takes to parse a block, its table included."""
    if isinstance(block, DataError):
        return 0
    size, start = len(block.data), block.data[: 1 << 16]
    cells = (count_line_ends(start) + 1) * block.dialect.width * size // max(len(start), 1)
    if not plan.options.pad_rows:
        cells = min(cells, size // 2)
    return 2 * size + 16 * cells if plan.other_columns else size + 8 * cells


def _with_own_decimal(plan: ColumnPlan, own: Rules) -> ColumnPlan:
    """The plan with a file's own decimal marks, for one whose delimiter is not the first file's."""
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
    """Parse a block into the columns of ``rules``. ``top_lines`` are added to its line numbers."""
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
    if order is not None:
        table = table.reordered(order)
    if parser.plan.own_decimal and table.traits is not None:
        table = replace(table, traits=table.traits & ~np.uint32(Mark.DECIMAL_MARK) | rules.traits)
    return replace(table, names=rules.names, originals=rules.originals, notes=[*notes, *table.notes])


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
    if not starts_like(first, dialect) or (tops != tops[0]).any():
        return None
    doubles_cr = dialect.width == 1 and b"\r\r\n" in files.data.tobytes()
    if doubles_cr or (files.data[starts + size] == ord("#")).any():
        return None

    parser = Parser(dialect, ColumnPlan.of(rules, options), first[:size])
    parts = np.column_stack([starts + size, stops]).astype(np.int64)
    split = parser.split_quickly(files.data.data, parts)
    if split is None or split.line_count > split.cells.rows or not is_utf8(files.data.data):
        return None
    plan = parser.plan
    cut = plan.other_columns if split.grid.shape[1] else np.flatnonzero(plan.kept).tolist()
    if any(_needs_detection(split.cells.take(position, position + 1), dialect) for position in cut):
        return None
    table = parser.convert(split)
    if table is None or may_end_in_totals(table, np.cumsum(split.counts) - 1):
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
