"""The grammar of rows and cells, in plain Python. It handles every file, and faster paths must agree with it.

A quote opens only at the start of a cell, so ``5" disk`` is ordinary text. Inside quotes, ``""`` is a quote.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from h5pack.errors import DataError
from h5pack.formats.csv.dialect import BLANKS

Bytes: TypeAlias = "bytes | bytearray"

BOM = b"\xef\xbb\xbf"
LINE_END = re.compile(rb"\r\n?|\n")
QUOTED = re.compile(rb'"([^"]*(?:""[^"]*)*)"(?!")')


class Record(NamedTuple):
    """One row's cells, none if the line is blank, and where it is in the data."""

    cells: list[bytes]
    line: int
    start: int
    stop: int


def count_line_ends(data: Bytes) -> int:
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


def unclosed_quote(line: int) -> DataError:
    return DataError(
        'a quote opens here and never closes; close it, or write it as "" inside quotes', line=line
    )


class Tokenizer:
    def __init__(self, delimiter: str, padded: bool) -> None:
        self.delimiter = delimiter.encode()
        self.runs = delimiter == BLANKS
        #: The bytes that are layout when they surround a cell.
        self.padding = b" \t".replace(self.delimiter, b"") if padded and not self.runs else b""
        between = rb"[ \t]+" if self.runs else re.escape(self.delimiter)
        self._cell_end = re.compile(rb"(" + between + rb")|\r\n?|\n|\Z")
        layout = b" \t" if self.runs else self.padding
        self._lead = re.compile(b"[" + layout + b"]*" if layout else b"")

    def records(self, data: bytes, start: int = 0) -> Iterator[Record]:
        line = 1
        for end, stop in lines_of(data, start):
            if stop <= start:
                continue  # inside the quotes of the row before
            text, lines = data[start:end], 1
            mark = len(BOM) if text.startswith(BOM) else 0  # as files joined by `cat` have
            if b'"' in text:
                cells, stop = self._split_quoted(data, start + mark, line)
                lines = count_line_ends(data[start:stop])
            else:
                cells = self._split(text[mark:])
            yield Record(cells, line, start, stop)
            line, start = line + lines, stop

    def _split(self, text: bytes) -> list[bytes]:
        if not text.strip(b" \t"):
            return []
        if self.runs:
            return text.split()
        cells = text.split(self.delimiter)
        padded = self.padding and (b" " in text or b"\t" in text)
        return [cell.strip(self.padding) for cell in cells] if padded else cells

    def _split_quoted(self, data: bytes, start: int, line: int) -> tuple[list[bytes], int]:
        cells = []
        position = start
        while True:
            lead = self._lead.match(data, position)
            position = lead.end() if lead else position
            opens = data.startswith(b'"', position)
            quoted = QUOTED.match(data, position) if opens else None
            end = self._cell_end.search(data, quoted.end() if quoted else position)
            assert end is not None
            if quoted and not data[quoted.end() : end.start()].strip(b" \t"):
                cells.append(quoted[1].replace(b'""', b'"'))
            elif opens and (quoted is None or LINE_END.search(quoted[1])):
                # With text after it, what seems the closing quote is the opening one of a later row.
                raise unclosed_quote(line + count_line_ends(data[start:position]))
            elif not self.runs or end.start() > position:
                cells.append(data[position : end.start()].rstrip(self.padding))
            position = end.end()
            if end[1] is None:
                return cells, position

    def starts_cell(self, data: Bytes, position: int) -> bool:
        """Whether a cell starts here, given that this is outside quotes."""
        while position and data[position - 1] in self.padding:
            position -= 1
        if data.endswith(BOM, 0, position):
            return position == len(BOM) or data[position - len(BOM) - 1] in b"\r\n"
        borders = (b"\n", b"\r", self.delimiter, b"\t" if self.runs else b"\n")
        return position == 0 or data.endswith(borders, 0, position)


@lru_cache(maxsize=32)
def tokenizer(delimiter: str, padded: bool) -> Tokenizer:
    return Tokenizer(delimiter, padded)
