"""Passing over a last row of totals, which is no sample: it is labelled as one, and holds the sums."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from h5pack.errors import DataError, Note, quote
from h5pack.formats.csv.grammar import Row, after_last_line_end, count_line_ends, end_of_rows
from h5pack.formats.csv.header import GAP, NUMBER, TIME, WORD, kind_of
from h5pack.formats.csv.parser import Parser
from h5pack.formats.csv.plan import ColumnPlan
from h5pack.formats.csv.textfile import Block, TextFile
from h5pack.formats.options import Target
from h5pack.formats.table import Table
from h5pack.schema import Array, Text

_WORDS = (
    r"\w*tota+l\w*|totaux|totais|sums?|summ?[aei]|\w+summe|somm?[ae]?|all|overall|\w*gesamt\w*|zusammen|"
    r"ensemble|i alt|samtals|yhteensä|kokku|kopā|viso|razem|ogółem|łącznie|celk[eo]m|součet|spolu|"
    r"\w*összeg|\w*összesen|ukupno|skupaj|gjithsej|toplam|cəmi|jumlah?|tổng|kabuuan|итого?|всего|сумма|"
    r"разом|[ву]сього|общо|[ву]купно|барлығы|σ[υύ]νολο|სულ|ընդամենը|"
    r"סה.?כ|סך|\w*مجموع|\w*جمال[يى]|جمع"
)
_UNSPACED = "[合总總共][计計]|总和|總和|^計$|합계|총계|총합|รวม|कुल|योग|মোট"
_LABEL = re.compile(rf"\b(?:{_WORDS})\b|{_UNSPACED}", re.IGNORECASE | re.MULTILINE)
#: The label stands in one of so many first columns.
_LABEL_COLUMNS = 3


def may_end_in_totals(table: Table, rows: Array) -> bool:
    """Whether one of these rows has a cell that could label a row of totals."""
    columns = (table.others.get(position) for position in range(_LABEL_COLUMNS))
    labels = {cell for each in columns if isinstance(each, Text) for cell in each[rows].tolist()}
    return any(map(_is_label, labels))


def _is_label(cell: str) -> bool:
    return len(cell) < 40 and bool(_LABEL.search(cell))


def next_rows(file: TextFile) -> Block:
    """The file's next block, less any row of totals at the end of the file."""
    block = file.next_block()
    if not block.is_last or block.dialect.width == 1:
        return block
    grammar, data = block.dialect.grammar, block.data
    stop = max(len(data) - 4096, 0) + len(data[-4096:].rstrip(b"\r\n \t" + grammar.delimiter))
    start = after_last_line_end(data, stop)
    above = after_last_line_end(data, end_of_rows(data[max(start - 16, 0) : start]) + max(start - 16, 0))
    last, before = (grammar.split_plainly(bytes(data[at : min(at + 200, stop)])) for at in (start, above))
    filled = (pair for pair in zip(last, before[:_LABEL_COLUMNS], strict=False) if kind_of(pair[0]) != GAP)
    label, over = (cell.strip(b"\"' ") for cell in next(filled, (b"", b"")))
    name = label.decode(errors="replace")
    # In a language that is not listed, the label is known as a word under dates or numbers.
    if not _is_label(name) and (kind_of(label) != WORD or kind_of(over) not in (NUMBER, TIME)):
        return block

    shown = f"the last row, {quote(name)},"
    rest = block._replace(data=data[:start])
    if file.source.is_pipe and not block.is_first:
        if not _is_label(name):
            return block
        if not file.options.skip_bad_rows:
            advice = "--on-error skip-row leaves it out; in a file, its sums would be checked"
            raise DataError(f"{shown} may be a row of totals; {advice}", line=count_line_ends(rest.data) + 1)
    else:
        rows = grammar.first_records(bytes(data[start:]), 1)
        if not rows or not _holds_sums(file, block, rows[0].cells, rounded=_is_label(name)):
            return block
    file.notes.append(Note("totals", f"{shown} was passed over as a row of totals"))
    return rest


def _holds_sums(file: TextFile, block: Block, row: Row, *, rounded: bool) -> bool:
    """Whether the last row has the sums of most number columns, or of some, with averages in the others."""
    assert file.layout is not None
    names = file.layout.names
    targets: dict[int, Target | None] = dict.fromkeys(range(len(names)))
    targets |= {
        p: np.dtype(np.float64) for p, cell in enumerate(row[: len(names)]) if kind_of(cell) == NUMBER
    }
    for mark in file.options.decimal or ".,":
        options = replace(file.options, decimal=mark, skip_bad_rows=False)
        plan = ColumnPlan(names, np.zeros(len(names), np.uint32), options, targets)
        with suppress(DataError):
            sums, least, most, last = _summarize(_all_blocks(file, block), plan, file.top)
            summed = np.isclose(last, sums, rtol=0.01 if rounded else 1e-9, atol=0)
            summed, between = summed[last != 0], ((least <= last) & (last <= most))[last != 0]
            if rounded:
                return bool(summed.any() and (summed.mean() > 0.5 or (summed | between).all()))
            return bool(summed.any() and summed.all() and (least < most).any())
    return False


def _all_blocks(file: TextFile, last: Block) -> Iterator[Block]:
    """The blocks of a file, which is read once more unless it has only this one."""
    if last.is_first:
        yield last
        return
    with file.source.open() as stream:
        again = TextFile(file.source, stream, file.options, file.reference)
        while not again.at_end:
            yield again.next_block()


def _summarize(blocks: Iterator[Block], plan: ColumnPlan, top: bytes) -> Array:
    """The sum, the least and the greatest of each number column above the last row, and that row."""
    parts, last = [], None
    for block in blocks:
        grid = Parser(block.dialect, plan, top).parse(block.as_utf8()).grid
        if grid is not None and len(grid):
            grid, last = (grid[:-1], grid[-1]) if block.is_last else (grid, None)
            least, most = np.fmin.reduce(grid, initial=np.inf), np.fmax.reduce(grid, initial=-np.inf)
            parts.append([np.nansum(grid, axis=0), least, most])
    if last is None:
        return np.empty((4, 0))
    sums, lows, highs = np.swapaxes(parts, 0, 1)
    return np.array([sums.sum(axis=0), lows.min(axis=0), highs.max(axis=0), last])
