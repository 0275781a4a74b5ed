"""Formats with a row on each line: reading the lines in flat memory, and placing their faults."""

from __future__ import annotations

import io
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np

from h5pack.errors import DataError, quote
from h5pack.formats.decoding import Decoder
from h5pack.formats.options import ReadOptions
from h5pack.formats.table import BLOCK_BYTES, Table

Row = TypeVar("Row")

MAX_LINE_CHARACTERS = 64 << 20
#: Parsed cells are Python objects, which take about this many times the size of their text.
MEMORY_FACTOR = 16

_RUN_CHARACTERS = BLOCK_BYTES // 4
_WHOLE = re.compile(r"[-+]?[0-9]+")


def read_lines(text: Decoder) -> Iterator[str]:
    """The lines without their endings. Bytes that are not UTF-8 become lone surrogates."""
    letters = io.TextIOWrapper(io.BufferedReader(text, _RUN_CHARACTERS), "utf-8-sig", "surrogateescape")
    while line := letters.readline(MAX_LINE_CHARACTERS + 2):
        if len(line := line.removesuffix("\n")) > MAX_LINE_CHARACTERS:
            raise DataError(f"a line has more than {MAX_LINE_CHARACTERS:,} characters, which is the limit")
        yield line


def runs_of(lines: Iterable[str], most: int) -> Iterator[tuple[list[str], bool]]:
    """Runs of at most that many lines and about a megabyte, each with whether it is the last."""
    run: list[str] = []
    size = 0
    for line in lines:
        if len(run) >= max(most, 1) or size >= _RUN_CHARACTERS:
            yield run, False
            run, size = [], 0
        run.append(line)
        size += len(line) + 1
    yield run, True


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


@dataclass(frozen=True)
class Parsed(Generic[Row]):
    """The rows of a run of lines, and where they were."""

    rows: list[Row]
    lines: int
    line_numbers: list[int]
    skipped: list[DataError]

    @classmethod
    def of(
        cls, lines: list[str], parse: Callable[[str], Row | None], options: ReadOptions, lines_above: int = 0
    ) -> Parsed[Row]:
        """``parse`` gives None for a line without a row. ``lines_above`` are those of a header."""
        rows: list[Row] = []
        numbers: list[int] = []
        skipped: list[DataError] = []
        for number, line in enumerate(lines, lines_above + 1):
            try:
                row = parse(line)
            except DataError as error:
                error.line, error.row = number, len(rows) + len(skipped)
                if not options.skip_bad_rows:
                    error.problem += "; --on-error skip-row leaves such lines out"
                    raise
                skipped.append(error.with_traceback(None))
                continue
            if row is not None:
                rows.append(row)
                numbers.append(number)
        return cls(rows, lines_above + len(lines), numbers, skipped)

    def place(self, table: Table, *, last: bool) -> Table:
        """The table of these rows, with their lines and faults."""
        table.lines, table.line_numbers = self.lines, np.array(self.line_numbers, np.int64)
        return replace(table, skipped=self.skipped, ends_object=last, holds_gil=True)
