"""An open text file: its layout, and its blocks."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from h5pack.errors import DataError, Note
from h5pack.formats import table
from h5pack.formats.csv import limits
from h5pack.formats.csv.detect.detection import Layout, detect
from h5pack.formats.csv.detect.shards import known_dialect, starts_like
from h5pack.formats.csv.dialect import Dialect
from h5pack.formats.csv.encoding import GUESS, UTF8, Recoder, encoding_at_start, guess_encoding, to_utf8
from h5pack.formats.csv.parse.splitter import Splitter, row_too_long
from h5pack.formats.csv.parse.tokens import Bytes, lines_of, tokenizer
from h5pack.formats.options import ReadOptions
from h5pack.formats.rules import Rules

if TYPE_CHECKING:
    from h5pack.files.source import Source, Stream

#: Detection sees at least this much, and at least so many lines that are neither blank nor comments.
_HEAD_BYTES, _HEAD_LINES = 64 << 10, 3


class Block(NamedTuple):
    """Whole rows, in the encoding known when they were cut."""

    data: Bytes
    encoding: str | None
    guessed: bool

    def as_utf8(self) -> Bytes:
        return to_utf8(self.data, self.guessed, self.encoding) if self.encoding else self.data


class TextFile:
    """``layout`` is None for a file without any cells."""

    def __init__(self, source: Source, stream: Stream, options: ReadOptions, reference: Rules | None) -> None:
        self._stream = stream
        self.notes: list[Note] = []
        self.encoding = encoding_at_start(stream.peek(256), options.encoding)
        self._guessed = False
        self._recoded = self.encoding not in (None, UTF8)
        self._size = -1 if stream.compressed or self._recoded else source.size
        readable = Recoder(stream, self.encoding) if self.encoding and self._recoded else stream
        self._splitter = Splitter(readable, table.BLOCK_BYTES, size=self._size)
        self._splitter.fill(max(table.BLOCK_BYTES, _HEAD_BYTES))

        self.top = b""
        self.layout = self._recognise(options, reference) or self._detect(options, reference)
        if self.layout is not None:
            size = self.layout.dialect.top_bytes
            self.top = bytes(self._label(self._splitter.buffer[:size]).as_utf8())
            self._splitter.drop(size)
            self.notes += self.layout.notes

    def _recognise(self, options: ReadOptions, reference: Rules | None) -> Layout | None:
        if reference is None or (dialect := known_dialect(reference, options)) is None:
            return None
        self._splitter.fill(dialect.top_bytes + 32 * dialect.width)  # enough for a row of any numbers
        return Layout(dialect, reference.names) if starts_like(self._splitter.buffer, dialect) else None

    def _detect(self, options: ReadOptions, reference: Rules | None) -> Layout | None:
        head = self._read_head(options.skip_rows)
        self._label(head)
        return detect(head, GUESS if self._guessed else UTF8, options, reference)

    def _read_head(self, skipped_lines: int) -> bytes:
        """The first whole lines."""
        splitter, size = self._splitter, _HEAD_BYTES
        while True:
            splitter.fill(size + 1)
            data = splitter.buffer
            if len(data) <= size:
                return bytes(data)
            filled = start = 0
            for end, stop in lines_of(data):
                if stop >= size or (start >= _HEAD_BYTES and filled >= skipped_lines + _HEAD_LINES):
                    break
                filled += end > start and not data.startswith(b"#", start)
                start = stop
            if filled >= skipped_lines + _HEAD_LINES:
                return self._with_quotes_closed(start)
            if size > limits.MAX_ROW_BYTES:
                if not start:
                    raise row_too_long(data, tokenizer(",", False))
                if filled <= skipped_lines:
                    raise DataError(f"it has no table in its first {limits.MAX_ROW_BYTES >> 20} MiB")
                return bytes(data[:start])
            size = min(2 * size, limits.MAX_ROW_BYTES + 1)

    def _with_quotes_closed(self, size: int) -> bytes:
        """The first bytes, and as many lines more as a long quoted cell among them needs."""
        splitter = self._splitter
        if b'"' in splitter.buffer and splitter.buffer.count(b'"', 0, size) % 2:
            splitter.fill(size + table.BLOCK_BYTES)
            for _, stop in lines_of(splitter.buffer, max(splitter.buffer.find(b'"', size), size)):
                return bytes(splitter.buffer[:stop])
        return bytes(splitter.buffer[:size])

    def _label(self, data: Bytes) -> Block:
        """Settle the encoding at the first bytes that are not ASCII."""
        if self.encoding is None:
            self.encoding = guess_encoding(data)
            self._guessed = self.encoding == GUESS
            if self._guessed:
                text = (
                    "the text is not UTF-8, and was read as Windows-1252; --encoding names another encoding"
                )
                self.notes.append(Note("encoding", text))
        return Block(data, self.encoding, self._guessed)

    @property
    def dialect(self) -> Dialect:
        assert self.layout is not None
        return replace(self.layout.dialect, encoding=self.encoding)

    @property
    def at_end(self) -> bool:
        return self._splitter.at_end and not self._splitter.buffer

    def next_block(self) -> Block:
        assert self.layout is not None
        return self._label(self._splitter.next_block(self.layout.dialect))

    def bookmark(self) -> dict[str, Any] | None:
        if self._recoded or not self._stream.seekable():
            return None
        return {"offset": self._splitter.offset, "encoding": self.encoding}

    def go_to(self, bookmark: dict[str, Any]) -> None:
        self._stream.seek(bookmark["offset"])
        self._splitter = Splitter(self._stream, table.BLOCK_BYTES, offset=bookmark["offset"], size=self._size)
        self.encoding = bookmark["encoding"]
        self._guessed = self.encoding == GUESS
