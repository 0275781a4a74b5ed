"""Delimited text as jobs, each of which parses one block into a table."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from h5pack.errors import DataError, Note
from h5pack.formats.csv.detect.sampling import Sample
from h5pack.formats.csv.detect.shards import known_dialect, starts_like
from h5pack.formats.csv.encoding import UTF8, to_utf8
from h5pack.formats.csv.marks import Mark, decimal_unsure
from h5pack.formats.csv.opening import Block, TextFile
from h5pack.formats.csv.parse import grid
from h5pack.formats.csv.parse.blocks import Parser
from h5pack.formats.csv.parse.plan import Plan
from h5pack.formats.options import ReadOptions
from h5pack.formats.rules import Rules
from h5pack.formats.table import Job, Table
from h5pack.schema import Array

if TYPE_CHECKING:
    from h5pack.files.bundle import Bundle
    from h5pack.files.source import Source, Stream

#: A block, its table and what is made on the way take about this many times the block's size.
_MEMORY_FACTOR = 4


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
    own = None
    ahead: list[tuple[Block | DataError, dict[str, Any] | None]] = []
    if rules is None or foreign:
        own, notes = _learn(file, options, ahead)
        file.notes += notes if rules is None else []
    rules = rules or own
    assert rules is not None
    order = rules.match(names)
    plan = Plan.of(rules, options) if order is None else Plan.of(rules, options).reordered(order)
    if foreign and own is not None:
        plan = _with_own_decimal(plan, own)
    maker = _TableMaker(Parser(dialect, plan, file.top), rules, order)

    top_lines = dialect.top_lines
    if bookmark is not None:
        file.go_to(bookmark)
        ahead, top_lines = [], 0
    pending = bookmark is None
    while pending or ahead or not file.at_end:
        block, mark = ahead.pop(0) if ahead else _next_block(file)
        notes, file.notes = file.notes, []
        size = 0 if isinstance(block, DataError) else len(block.data)
        yield Job(partial(maker.make, block, top_lines, notes), _MEMORY_FACTOR * size, mark)
        if isinstance(block, DataError):
            return
        pending, top_lines = False, 0


def _next_block(file: TextFile) -> tuple[Block | DataError, dict[str, Any] | None]:
    """An error waits in its job, so that it is reported in order and with the lines before it counted."""
    try:
        return file.next_block(), file.bookmark()
    except DataError as error:
        return error, None


def _learn(
    file: TextFile, options: ReadOptions, ahead: list[tuple[Block | DataError, dict[str, Any] | None]]
) -> tuple[Rules, list[Note]]:
    """The file's own rules. The blocks read to learn them are added to ``ahead``."""
    sample = Sample(file, options)
    parser = Parser(file.dialect, Plan.of(sample.rules, options), file.top)
    while not sample.is_full and not file.at_end:
        ahead.append(_next_block(file))
        block = ahead[-1][0]
        if isinstance(block, DataError):
            break
        sample.add(parser, None, block)
    return sample.settle()


def _with_own_decimal(plan: Plan, own: Rules) -> Plan:
    """A file with another delimiter comes from another program or country, and may have another mark."""
    keep = np.array([decimal_unsure(traits) for traits in plan.traits.tolist()])
    settled = own.traits & np.uint32(Mark.POINT | Mark.COMMA)
    traits = np.where(keep, plan.traits, plan.traits & ~np.uint32(Mark.DECIMAL_MARK) | settled)
    return replace(plan, traits=traits, own_decimal=True, delimiter=(own.dialect or {})["delimiter"])


@dataclass(frozen=True)
class _TableMaker:
    parser: Parser
    rules: Rules
    order: Array | None

    def make(self, block: Block | DataError, top_lines: int, notes: list[Note]) -> Table:
        try:
            if isinstance(block, DataError):
                raise block
            table = self.parser.parse(block.as_utf8())
        except DataError as error:
            error.line = error.line and error.line + top_lines
            raise
        if top_lines:
            lines = np.arange(1, table.rows + 1) if table.line_numbers is None else table.line_numbers
            table.lines, table.line_numbers = table.lines + top_lines, lines + top_lines
            for fault in table.skipped:
                fault.line = fault.line and fault.line + top_lines
        if self.order is not None:
            _reorder(table, self.order)
        if self.parser.plan.own_decimal and table.traits is not None:
            table.traits = table.traits & ~np.uint32(Mark.DECIMAL_MARK) | self.rules.traits
        table.names, table.originals, table.notes = (
            self.rules.names,
            self.rules.originals,
            notes + table.notes,
        )
        return table


def _reorder(table: Table, order: Array) -> None:
    table.others = dict(sorted((int(order[own]), values) for own, values in table.others.items()))
    if table.traits is not None:
        table.traits = table.traits[np.argsort(order)]
    if table.grid is not None:
        places = order[table.grid_columns]
        table.grid, table.grid_columns = table.grid.take(np.argsort(places), axis=1), np.sort(places)


def read_many(files: Bundle, options: ReadOptions, rules: Rules | None) -> tuple[Table, Array] | None:
    """Many small files as one table, with the number of rows in each."""
    if rules is None or rules.dialect is None:
        return None
    texts = [files.data[start:stop].tobytes() for start, stop in pairwise(files.offsets.tolist())]
    return parse_joined(texts, options, rules)


def parse_joined(files: list[bytes], options: ReadOptions, rules: Rules) -> tuple[Table, Array] | None:
    """Many small files as one table, with the number of rows in each.

    None unless each starts just as the first text file did and has one good row on every further line.
    """
    dialect = known_dialect(rules, options)
    if dialect is None or not files or options.pad_rows:
        return None
    size, top = dialect.top_bytes, files[0][: dialect.top_bytes]
    if dialect.encoding not in (None, UTF8) or not starts_like(files[0], dialect):
        return None
    bodies: list[bytes | memoryview] = []
    for file in files:
        if len(file) <= size or not file.startswith(top) or file.endswith((b"\n\n", b"\n\r\n")):
            return None
        bodies.append(memoryview(file)[size:] if file.endswith(b"\n") else file[size:] + b"\n")
    block = b"".join(bodies)
    parser = Parser(dialect, Plan.of(rules, options), top)
    try:
        table = parser.as_grid(block)
        if table is None:
            # Text would take in anything: another encoding, padding, or a quote left open at a file's end.
            if b"\0" in block or not all(starts_like(file, dialect) for file in files):
                return None
            table = parser.parse(to_utf8(block, False, UTF8))
    except DataError:
        return None
    counts = np.fromiter(map(grid.feed_counter(), bodies), np.int64, len(bodies))
    if table.skipped or not table.rows == table.lines == counts.sum():
        return None
    table.originals, table.ends_object = rules.originals, False
    return table, counts
