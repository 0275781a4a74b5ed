"""Formats with a row on each line: reading the lines in flat memory, and placing their faults."""

from __future__ import annotations

import io
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from h5pack.errors import DataError, quote
from h5pack.formats.decoding import Decoder
from h5pack.formats.options import ReadOptions
from h5pack.formats.table import BLOCK_BYTES, Job, Table

Row = TypeVar("Row")

MAX_LINE_CHARACTERS = 64 << 20
#: Parsed cells are Python objects, which take about this many times the size of their text.
_MEMORY_FACTOR = 16

_RUN_CHARACTERS = BLOCK_BYTES // 4
_WHOLE = re.compile(r"[-+]?[0-9]+")


def read_lines(text: Decoder) -> Iterator[str]:
    """The lines without their endings. Bytes that are not UTF-8 become lone surrogates."""
    letters = io.TextIOWrapper(io.BufferedReader(text, _RUN_CHARACTERS), "utf-8-sig", "surrogateescape")
    while line := letters.readline(MAX_LINE_CHARACTERS + 2):
        if len(line := line.removesuffix("\n")) > MAX_LINE_CHARACTERS:
            raise DataError(f"a line has more than {MAX_LINE_CHARACTERS:,} characters, which is the limit")
        yield line


class Lines(NamedTuple):
    """The lines that make one table."""

    lines: list[str]
    #: The lines of a header that come before these, and are counted with them.
    lines_above: int
    is_last: bool

    def job(
        self,
        parse: Callable[[str], Row | None],
        make_table: Callable[[list[Row]], Table],
        options: ReadOptions,
        row_bytes: int = 0,
    ) -> Job:
        """``parse`` gives a line's row, or None if it has none. A row takes ``row_bytes`` in the table."""
        nbytes = _MEMORY_FACTOR * sum(map(len, self.lines)) + row_bytes * len(self.lines)
        return Job(partial(self._table, parse, make_table, options), nbytes)

    def _table(
        self,
        parse: Callable[[str], Row | None],
        make_table: Callable[[list[Row]], Table],
        options: ReadOptions,
    ) -> Table:
        rows: list[Row] = []
        numbers: list[int] = []
        skipped: list[DataError] = []
        for number, line in enumerate(self.lines, self.lines_above + 1):
            try:
                if (row := parse(line)) is not None:
                    rows.append(row)
                    numbers.append(number)
            except DataError as error:
                error.line, error.row = number, len(rows) + len(skipped)
                skipped.append(options.skip_row(error, "lines"))
        table = replace(make_table(rows), skipped=skipped, ends_object=self.is_last, holds_gil=True)
        table.lines, table.line_numbers = self.lines_above + len(self.lines), np.array(numbers, np.int64)
        return table


def cut_lines(lines: Iterable[str], most: int, lines_above: int = 0) -> Iterator[Lines]:
    """Runs of at most that many lines and about a megabyte."""
    run: list[str] = []
    size = 0
    for line in lines:
        if len(run) >= max(most, 1) or size >= _RUN_CHARACTERS:
            yield Lines(run, lines_above, is_last=False)
            run, size, lines_above = [], 0, 0
        run.append(line)
        size += len(line) + 1
    yield Lines(run, lines_above, is_last=True)


def read_number(cell: str) -> float | int:
    """A float, or an int where a float would round it. A finite spelling never becomes infinite."""
    try:
        number = float(cell)
    except ValueError:
        number = None
    if number is None or "_" in cell or not cell.isascii():
        raise DataError(f"{quote(cell)} is not a number")
    if abs(number) >= 2**53:
        if math.isinf(number) and "inf" not in cell.lower():
            raise DataError(f"{quote(cell)} is too large for float64")
        if _WHOLE.fullmatch(cell):
            return int(cell)
    return number


def read_floats(cells: list[str]) -> list[float]:
    """Numbers that will be stored as float64, which must not round an integer."""
    numbers = list(map(read_number, cells))
    if int in set(map(type, numbers)):
        for number in numbers:
            if isinstance(number, int) and float(number) != number:
                raise DataError(f"float64 would round {number}")
        return list(map(float, numbers))
    return numbers
