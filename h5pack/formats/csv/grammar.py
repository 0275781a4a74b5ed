"""How bytes make rows and cells, in plain Python. It handles every file, and faster paths must agree with it.

A quote opens only at the start of a cell, so ``5" disk`` is ordinary text.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import NamedTuple, TypeAlias

import numpy as np

from h5pack.errors import DataError
from h5pack.native import extension
from h5pack.schema import Array

Bytes: TypeAlias = "bytes | bytearray"
Row: TypeAlias = "list[bytes]"

#: As a delimiter, a space stands for any run of spaces and tabs.
BLANKS = " "
BOM = b"\xef\xbb\xbf"
LINE_END = re.compile(rb"\r\n?|\n")


class Record(NamedTuple):
    """One row's cells, none if the line is blank, and where it is in the data."""

    cells: Row
    line: int
    start: int
    stop: int
    #: The positions of the cells that were in quotes.
    quoted: tuple[int, ...] = ()


def count_line_ends(data: Bytes | memoryview) -> int:
    """The number of LF, CRLF and CR."""
    if kernels := extension():
        return int(kernels.count_line_ends(data))
    data = bytes(data)
    feeds = data.count(b"\n")
    return feeds + data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else feeds


def lines_of(data: Bytes, start: int = 0) -> Iterator[tuple[int, int]]:
    """Where each line's text ends, and where the next line starts."""
    size, feed = len(data), -1
    while start < size:
        if feed < start and (feed := data.find(b"\n", start)) < 0:
            feed = size
        end = data.find(b"\r", start, feed)
        start = min(feed + 1, size) if end < 0 or end + 1 == feed else end + 1
        yield feed if end < 0 else end, start


def end_of_rows(block: Bytes) -> int:
    """Where the last line that is not blank ends."""
    tail = block[-16:].rstrip(b"\r\n")
    return len(block) - len(block[-16:]) + len(tail) if tail else len(block.rstrip(b"\r\n"))


def unclosed_quote(line: int) -> DataError:
    advice = "close it, or read quotes as plain text with --quote none"
    return DataError(f"a quote opens here and never closes; {advice}", line=line)


class Grammar:
    """Splits text into rows and cells, under one delimiter and one way of quoting.

    ``quote`` is empty if quotes are plain text. Inside quotes, one is doubled or follows a backslash.
    """

    def __init__(self, delimiter: str, padded: bool, quote: str, backslash: bool) -> None:
        self.delimiter, self.quote = delimiter.encode(), quote.encode()
        self.escape = b"\\" if backslash and quote else self.quote
        self.runs = delimiter == BLANKS
        #: The bytes that are layout when they surround a cell.
        self.padding = b" \t".replace(self.delimiter, b"") if padded and not self.runs else b""
        #: The form that the kernels take.
        self.packed = self.delimiter, self.padding, self.quote, self.escape

        between = rb"[ \t]+" if self.runs else re.escape(self.delimiter)
        self._cell_end = re.compile(rb"(" + between + rb")|\r\n?|\n|\Z")
        layout = b" \t" if self.runs else self.padding
        self._lead = re.compile(b"[" + layout + b"]*" if layout else b"")
        quoted = rb"Q([^Q\\]*(?:\\.[^Q\\]*)*)Q" if backslash else rb"Q([^Q]*(?:QQ[^Q]*)*)Q(?!Q)"
        self._quoted = re.compile(quoted.replace(b"Q", re.escape(self.quote or b'"')), re.DOTALL)
        self._escaped = re.compile(rb"\\([\\" + re.escape(self.quote) + b"])")

    def records(self, data: bytes, start: int = 0, *, lenient: bool = False) -> Iterator[Record]:
        """Every row from ``start`` on. A quote that never closes is an error or, if ``lenient``, the end."""
        line = 1
        for end, stop in lines_of(data, start):
            if stop <= start:
                continue  # inside the quotes of the row before
            text = data[start:end]
            mark = len(BOM) if text.startswith(BOM) else 0  # as files joined by `cat` have
            if self.quote and self.quote in text:
                try:
                    cells, quoted, stop = self._split_quoted(data, start + mark, line)
                except DataError:
                    if lenient:
                        return
                    raise
                yield Record(cells, line, start, stop, quoted)
                line += count_line_ends(data[start:stop])
            else:
                yield Record(self.split_plainly(text[mark:]), line, start, stop)
                line += 1
            start = stop

    def first_records(self, data: bytes, count: int) -> list[Record]:
        """The first rows that are not empty, up to any quote that does not close."""
        return list(islice((each for each in self.records(data, lenient=True) if any(each.cells)), count))

    def split_plainly(self, line: bytes) -> Row:
        """The cells of a line, with quotes as plain text."""
        if not line.strip(b" \t"):
            return []
        if self.runs:
            return list(filter(None, line.replace(b"\t", b" ").split(b" ")))
        cells = line.split(self.delimiter)
        padded = self.padding and (b" " in line or b"\t" in line)
        return [cell.strip(self.padding) for cell in cells] if padded else cells

    def mask_quoted(self, data: Bytes) -> Bytes:
        """The data with one letter in the place of whatever lies between two quotes."""
        return self._quoted.sub(b"q", data) if self.quote and self.quote in data else data

    def _split_quoted(self, data: bytes, start: int, line: int) -> tuple[Row, tuple[int, ...], int]:
        cells: Row = []
        in_quotes = []
        position = start
        while True:
            lead = self._lead.match(data, position)
            position = lead.end() if lead else position
            opens = data.startswith(self.quote, position)
            quoted = self._quoted.match(data, position) if opens else None
            end = self._cell_end.search(data, quoted.end() if quoted else position)
            assert end is not None
            if quoted and not data[quoted.end() : end.start()].strip(b" \t"):
                in_quotes.append(len(cells))
                cells.append(self._unescape(quoted[1]))
            elif opens and (quoted is None or LINE_END.search(quoted[1])):
                # With text after it, what seems the closing quote is the opening one of a later row.
                raise unclosed_quote(line + count_line_ends(data[start:position]))
            elif not self.runs or end.start() > position:
                cells.append(data[position : end.start()].rstrip(self.padding))
            position = end.end()
            if end[1] is None:
                return cells, tuple(in_quotes), position

    def _unescape(self, text: bytes) -> bytes:
        if self.escape == self.quote:
            return text.replace(2 * self.quote, self.quote)
        return self._escaped.sub(rb"\1", text)

    def find_cut(self, data: Bytes, *, keep_blanks: bool = False) -> int:
        """The end of the last whole row, or 0.

        With ``keep_blanks``, blank lines are left for the next block: only what follows tells whether they
        are missing values or the end of the file.
        """
        # A final CR may be half of a CRLF.
        cut = after_last_line_end(data, len(data) - data.endswith(b"\r"))
        if self.quote and data.find(self.quote, 0, cut) >= 0:
            quotes = self.find_quoted(data)
            while (before := int(np.searchsorted(quotes, cut))) % 2:
                cut = after_last_line_end(data, int(quotes[before - 1]))
        if keep_blanks and cut:
            filled = len(data[:cut].rstrip(b"\r\n"))
            end = LINE_END.match(data, filled)
            return end.end() if end and filled else 0
        return cut

    def find_quoted(self, data: Bytes) -> Array:
        """Where quotes open and close, in turn. The last may not close."""
        if kernels := extension():
            return np.frombuffer(kernels.find_quoted(data, self.packed), np.int64)
        if (regular := self.find_regular_quotes(data)) is not None:
            return regular
        found = []
        position = data.find(self.quote)
        while position >= 0:
            if self._starts_cell(data, position):
                found.append(position)
                if (quoted := self._quoted.match(data, position)) is None:
                    break
                position = quoted.end() - 1
                found.append(position)
            position = data.find(self.quote, position + 1)
        return np.array(found, np.int64)

    def find_regular_quotes(self, data: Bytes) -> Array | None:
        """The position of every quote, if they simply take turns to open and close cells."""
        if not self.quote or self.quote not in data:
            return np.empty(0, np.int64)
        if len(self.delimiter) > 1 or self.escape != self.quote:
            return None
        array = np.frombuffer(data, np.uint8)
        quotes = np.flatnonzero(array == ord(self.quote))
        borders = np.zeros(256, bool)
        borders[list(b"\r\n" + self.quote + (b" \t" if self.runs else self.delimiter))] = True
        # At either end of the data, clipping makes a quote its own neighbour, which passes.
        before, after = array.take(quotes[0::2] - 1, mode="clip"), array.take(quotes[1::2] + 1, mode="clip")
        return quotes if borders[before].all() and borders[after].all() else None

    def _starts_cell(self, data: Bytes, position: int) -> bool:
        """Whether a cell starts here, given that this is outside quotes."""
        while position and data[position - 1] in self.padding:
            position -= 1
        if data.endswith(BOM, 0, position):
            return position == len(BOM) or data[position - len(BOM) - 1] in b"\r\n"
        borders = (b"\n", b"\r", self.delimiter, b"\t" if self.runs else b"\n")
        return position == 0 or data.endswith(borders, 0, position)


def after_last_line_end(data: Bytes, stop: int) -> int:
    feed = data.rfind(b"\n", 0, stop)
    return max(feed, data.rfind(b"\r", feed + 1, stop)) + 1


grammar_of = lru_cache(maxsize=64)(Grammar)
