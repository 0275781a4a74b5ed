"""Cutting a stream of text into blocks of whole rows, without parsing them."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from h5pack.errors import DataError
from h5pack.formats.csv import limits
from h5pack.formats.csv.dialect import Dialect
from h5pack.formats.csv.parse.tokens import (
    LINE_END,
    QUOTED,
    Bytes,
    Tokenizer,
    count_line_ends,
    tokenizer,
    unclosed_quote,
)
from h5pack.schema import Array


class Readable(Protocol):
    def readinto(self, buffer: memoryview, /) -> int: ...


class Splitter:
    """``buffer`` holds what has been read and not handed out. It starts ``offset`` bytes into the stream."""

    def __init__(self, stream: Readable, block_bytes: int, *, offset: int = 0, size: int = -1) -> None:
        self.buffer = bytearray()
        self.offset = offset
        self.at_end = False
        self._stream = stream
        self._block_bytes = block_bytes
        self._size = size

    def fill(self, wanted: int) -> None:
        """Read until the buffer has ``wanted`` bytes, or the stream ends."""
        while len(self.buffer) < wanted and not self.at_end:
            held = len(self.buffer)
            # The stream's size is only a hint, which spares a small file a large buffer.
            fits = self._size - self.offset + 1
            grown = bytearray(min(wanted, fits) if fits > held else wanted)
            with memoryview(grown) as view:
                view[:held] = self.buffer
                count = self._stream.readinto(view[held:])
            self.at_end = held + count < len(grown)
            del grown[held + count :]
            self.buffer = grown

    def take(self, size: int) -> bytearray:
        taken, self.buffer = self.buffer, self.buffer[size:]
        del taken[size:]
        self.offset += size
        return taken

    def drop(self, size: int) -> None:
        del self.buffer[:size]
        self.offset += size

    def next_block(self, dialect: Dialect) -> bytearray:
        """The next whole rows; empty at the end. An error's line counts from the start of this block."""
        self.fill(len(self.buffer) + self._block_bytes if self._is_short() else 0)
        grammar = tokenizer(dialect.delimiter, dialect.padded)
        while not self.at_end:
            if cut := find_cut(self.buffer, grammar, keep_blanks=dialect.width == 1):
                return self.take(cut)
            if len(self.buffer) > limits.MAX_ROW_BYTES:
                raise row_too_long(self.buffer, grammar)
            self.fill(min(2 * len(self.buffer), limits.MAX_ROW_BYTES + 1))
        return self.take(len(self.buffer))

    def _is_short(self) -> bool:
        return 8 * len(self.buffer) < 7 * self._block_bytes


def row_too_long(data: Bytes, grammar: Tokenizer) -> DataError:
    opens, closes = _find_quoted(data, grammar)
    if len(opens) > len(closes):
        return unclosed_quote(count_line_ends(data[: opens[-1]]) + 1)
    limit = limits.MAX_ROW_BYTES >> 20
    return DataError(f"this row is longer than the limit of {limit} MiB; is the file a table?", line=1)


def find_cut(data: Bytes, grammar: Tokenizer, *, keep_blanks: bool = False) -> int:
    """The end of the last whole row, or 0.

    With ``keep_blanks``, blank lines are left for the next block: only what follows tells whether they are
    missing values or the end of the file.
    """
    # A final CR may be half of a CRLF.
    cut = _after_last_line_end(data, len(data) - data.endswith(b"\r"))
    if data.find(b'"', 0, cut) >= 0:
        opens, closes = _find_quoted(data, grammar)
        while cut and (before := int(np.searchsorted(opens, cut))):
            if before <= len(closes) and closes[before - 1] < cut:
                break
            cut = _after_last_line_end(data, int(opens[before - 1]))
    if keep_blanks and cut:
        filled = len(data[:cut].rstrip(b"\r\n"))
        end = LINE_END.match(data, filled)
        return end.end() if end and filled else 0
    return cut


def _after_last_line_end(data: Bytes, stop: int) -> int:
    feed = data.rfind(b"\n", 0, stop)
    return max(feed, data.rfind(b"\r", feed + 1, stop)) + 1


def regular_quotes(data: Bytes, grammar: Tokenizer) -> Array | None:
    """The position of every quote, if they simply take turns to open and close cells."""
    if len(grammar.delimiter) > 1:
        return None
    array = np.frombuffer(data, np.uint8)
    quotes = np.flatnonzero(array == ord('"'))
    borders = np.zeros(256, bool)
    borders[list(b'\r\n"' + grammar.delimiter + b"\t" * grammar.runs)] = True
    # At either end of the data, clipping makes a quote its own neighbour, which passes.
    before, after = array.take(quotes[0::2] - 1, mode="clip"), array.take(quotes[1::2] + 1, mode="clip")
    return quotes if borders[before].all() and borders[after].all() else None


def _find_quoted(data: Bytes, grammar: Tokenizer) -> tuple[Array, Array]:
    """Where quotes open and where they close. The last may not close."""
    quotes = regular_quotes(data, grammar)
    if quotes is None:
        found = []
        position = data.find(b'"')
        while position >= 0:
            if grammar.starts_cell(data, position):
                found.append(position)
                if (quoted := QUOTED.match(data, position)) is None:
                    break
                position = quoted.end() - 1
                found.append(position)
            position = data.find(b'"', position + 1)
        quotes = np.array(found, np.int64)
    return np.ascontiguousarray(quotes[0::2]), quotes[1::2]
