"""An open text file: its layout, and its blocks of whole rows."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from h5pack.errors import DataError, Note
from h5pack.formats import table
from h5pack.formats.csv.detection import detect, known_dialect, review_quoting, starts_like
from h5pack.formats.csv.dialect import MAX_ROW_BYTES, USUAL_QUOTING, Dialect, check_flags
from h5pack.formats.csv.grammar import (
    LINE_END,
    Bytes,
    Grammar,
    count_line_ends,
    end_of_rows,
    lines_of,
    unclosed_quote,
)
from h5pack.formats.csv.layout import Layout
from h5pack.formats.decoding import Decoder, encoding_at_start, is_utf8
from h5pack.formats.options import ReadOptions
from h5pack.formats.rules import Rules
from h5pack.native import extension

if TYPE_CHECKING:
    from h5pack.files.source import Source, Stream

#: Detection sees at least this much, and at least so many lines that are neither blank nor comments.
_HEAD_BYTES, _HEAD_LINES = 64 << 10, 3


class Block(NamedTuple):
    """Whole rows, with what was known of their file when they were cut."""

    data: Bytes
    dialect: Dialect
    #: What is wrong with the data if it is not UTF-8.
    fault: str
    is_first: bool
    is_last: bool

    def as_utf8(self) -> Bytes:
        return _checked(self.data, self.fault) if self.dialect.encoding else self.data


def _checked(data: Bytes, fault: str) -> Bytes:
    """The data, if it is UTF-8."""
    try:
        if not is_utf8(data):
            data.decode()
    except UnicodeDecodeError as error:
        raise DataError(fault, line=count_line_ends(data[: error.start]) + 1) from None
    return data


class Splitter:
    """Cuts a stream into blocks of whole rows, without parsing them.

    ``buffer`` holds what has been read and not handed out. It starts ``offset`` bytes into the stream.
    """

    def __init__(self, stream: Decoder, *, offset: int = 0, size: int = -1) -> None:
        self.buffer = bytearray()
        self.offset = offset
        self.at_end = False
        self._stream = stream
        self._size = size

    def fill(self, wanted: int) -> None:
        """Read until the buffer has ``wanted`` bytes, or the stream ends."""
        kernels = extension()
        allocate = kernels.unfilled_bytearray if kernels else bytearray
        while len(self.buffer) < wanted and not self.at_end:
            held = len(self.buffer)
            # The stream's size is only a hint, which spares a small file a large buffer.
            fits = self._size - self.offset + 1
            grown = allocate(min(wanted, fits) if fits > held else wanted)
            with memoryview(grown) as view:
                view[:held] = self.buffer
                count = self._stream.readinto(view[held:])
            self.at_end = held + count < len(grown)
            del grown[held + count :]
            self.buffer = grown

    def top_up(self) -> None:
        """Read another block, unless the buffer has most of one."""
        if 8 * len(self.buffer) < 7 * table.BLOCK_BYTES:
            self.fill(len(self.buffer) + table.BLOCK_BYTES)

    def take(self, size: int) -> bytearray:
        taken, self.buffer = self.buffer, self.buffer[size:]
        del taken[size:]
        self.offset += size
        return taken

    def drop(self, size: int) -> None:
        del self.buffer[:size]
        self.offset += size

    def take_rows(self, dialect: Dialect) -> bytearray:
        """The whole rows in the buffer, or else the next one. An error's line counts from here."""
        grammar = dialect.grammar
        while not self.at_end:
            if cut := grammar.find_cut(self.buffer, keep_blanks=dialect.width == 1):
                return self.take(cut)
            if len(self.buffer) > MAX_ROW_BYTES:
                raise _row_too_long(self.buffer, grammar)
            self.fill(min(2 * len(self.buffer) + 1, MAX_ROW_BYTES + 1))
        return self.take(len(self.buffer))


def _row_too_long(data: Bytes, grammar: Grammar) -> DataError:
    quotes = grammar.find_quoted(data)
    if len(quotes) % 2:
        return unclosed_quote(count_line_ends(data[: quotes[-1]]) + 1)
    return DataError(
        f"this row is longer than the limit of {MAX_ROW_BYTES >> 20} MiB; is the file a table?", line=1
    )


def _has_blank_line(data: Bytes, stop: int) -> bool:
    """Whether a line before ``stop`` is empty. NumPy finds a pair of bytes much sooner than `bytes.find`."""
    pairs = (b"\n\n", b"\n\r", b"\r\r") if b"\r" in data else (b"\n\n",)
    halves = [np.frombuffer(data, "<u2", (stop - start) // 2, start) for start in (0, 1)]
    found = ((half == int.from_bytes(pair, "little")).any() for half in halves for pair in pairs)
    return data.startswith((b"\n", b"\r")) or any(found)


class TextFile:
    """Detects a file's layout on opening, and then hands out its blocks.

    ``layout`` is None for a file without cells. ``dialect`` can change as the file is read, when the first
    quote or the first byte beyond ASCII comes.
    """

    def __init__(self, source: Source, stream: Stream, options: ReadOptions, reference: Rules | None) -> None:
        check_flags(options)
        self.source, self.options, self.reference = source, options, reference
        self.notes: list[Note] = []
        usual = (reference.dialect or {}).get("encoding") if reference else None
        self._text = Decoder(stream, encoding_at_start(stream.peek(4096), options.encoding), usual)
        self._seekable = stream.seekable()
        self._size = -1 if stream.compressed else source.size
        self._splitter = Splitter(self._text, size=self._size)
        self._splitter.fill(max(table.BLOCK_BYTES, _HEAD_BYTES))

        self.top, self._has_gaps = b"", False
        # Python's csv module ends lines so on Windows, unless the file was opened with newline="".
        first_end = LINE_END.search(self._splitter.buffer, 0, _HEAD_BYTES)
        self._doubles_cr = bool(first_end and self._splitter.buffer.startswith(b"\r\r\n", first_end.start()))
        self.layout = self._find_layout(reference)
        self.dialect = self.layout.dialect if self.layout else Dialect()
        self.dialect = replace(self.dialect, encoding=self._text.encoding)
        #: Uses of quotes that have not been seen yet. The first of each can change how quotes are read.
        self._untried: list[bytes] = []
        if self.layout is not None:
            self.top = bytes(_checked(self._splitter.buffer[: self.dialect.top_bytes], self._text.fault))
            self._splitter.drop(self.dialect.top_bytes)
            self.notes += self._text.notes + self.layout.notes
            if self.dialect.quoting == USUAL_QUOTING:
                self._untried = [mark for mark in (b'"', b'\\"') if mark not in self.layout.tried]

    def _find_layout(self, reference: Rules | None) -> Layout | None:
        """The layout of the earlier files if this one starts as they do, or else a detected one."""
        if reference is not None and (dialect := known_dialect(reference, self.options)):
            self._splitter.fill(dialect.top_bytes + 32 * dialect.width)  # enough for a row of any numbers
            if starts_like(self._splitter.buffer, dialect):
                return Layout(dialect, reference.names)
        return detect(self._read_head(), self.options, reference)

    def _read_head(self) -> bytes:
        """The first whole lines: enough for detection, however many comments come first."""
        splitter, size, skipped = self._splitter, _HEAD_BYTES, self.options.skip_rows
        while True:
            splitter.fill(size + 1)
            data = splitter.buffer
            if len(data) <= size:
                return bytes(data)
            filled = start = 0
            for end, stop in lines_of(data):
                if stop >= size or (start >= _HEAD_BYTES and filled >= skipped + _HEAD_LINES):
                    break
                if end > start and not data.startswith((b"#", b"%"), start):
                    filled += 1
                start = stop
            if filled >= skipped + _HEAD_LINES:
                return self._with_quotes_closed(0, start)
            if size > MAX_ROW_BYTES:
                if not start:
                    raise _row_too_long(data, Dialect().grammar)
                if filled <= skipped:
                    raise DataError(f"it has no table in its first {MAX_ROW_BYTES >> 20} MiB")
                return bytes(data[:start])
            size = min(2 * size, MAX_ROW_BYTES + 1)

    def _with_quotes_closed(self, start: int, stop: int) -> bytes:
        """Some whole lines, and as many more as a long quoted cell among them needs."""
        splitter = self._splitter
        if splitter.buffer.count(b'"', start, stop) % 2:
            splitter.fill(stop + table.BLOCK_BYTES)
            _, stop = next(lines_of(splitter.buffer, max(splitter.buffer.find(b'"', stop), stop)), (0, stop))
        return bytes(splitter.buffer[start:stop])

    def _review_quoting(self) -> None:
        """Try the ways of quoting on the rows where a quote, or one after a backslash, first shows."""
        splitter = self._splitter
        for mark in self._untried[:]:
            # A search for one byte is much the faster.
            if (
                not all(byte in splitter.buffer for byte in mark[::-1])
                or (found := splitter.buffer.find(mark)) < 0
            ):
                return
            splitter.fill(found + _HEAD_BYTES // 4)
            start = self.dialect.grammar.find_cut(splitter.buffer[: found + 1])
            stop = min(found + _HEAD_BYTES // 4, len(splitter.buffer))
            if stop < len(splitter.buffer) or not splitter.at_end:
                stop = start + Dialect(quote="").grammar.find_cut(splitter.buffer[start:stop])
            rows = self._with_quotes_closed(start, stop)
            # Cells that were read as quoted cannot turn out to be plain text.
            options = self.options if mark == b'"' else replace(self.options, quote='"')
            self.dialect, notes = review_quoting(rows, self.dialect, options)
            self.notes += notes
            self._untried.remove(mark)
            if self.dialect.quoting != USUAL_QUOTING:
                self._untried = []
                return

    def take_notes(self) -> list[Note]:
        """The notes made since the last call, each with the file's name."""
        notes, self.notes = self.notes, []
        return [note._replace(text=f"{self.source.path}: {note.text}") for note in notes]

    @property
    def at_end(self) -> bool:
        return self._splitter.at_end and not self._splitter.buffer

    def next_block(self) -> Block:
        splitter = self._splitter
        splitter.top_up()
        self._review_quoting()
        is_first, data = splitter.offset == self.dialect.top_bytes, splitter.take_rows(self.dialect)
        if self.dialect.width > 1 and not splitter.buffer[:100].strip():
            splitter.fill(len(splitter.buffer) + 100)  # to see whether any row follows
            if splitter.at_end and not splitter.buffer.strip():
                data += splitter.take(len(splitter.buffer))
        if self.dialect.width == 1:
            if self._doubles_cr:  # the block before this one ends at the first CR
                data = data.removeprefix(b"\r\n").replace(b"\r\r\n", b"\r\n")
            data = self._with_last_gaps(data)
        if self.dialect.encoding != self._text.encoding:
            self.dialect = replace(self.dialect, encoding=self._text.encoding)
            self.notes += self._text.notes
        return Block(data, self.dialect, self._text.fault, is_first, self.at_end)

    def _with_last_gaps(self, data: bytearray) -> bytearray:
        """In one column that has blank lines for missing values, those at the end become such values too."""
        end = end_of_rows(data)
        if end and not self._has_gaps:
            rows = self.dialect.grammar.mask_quoted(data)
            self._has_gaps = _has_blank_line(rows, end_of_rows(rows))
        if not (self._has_gaps and self.at_end):
            return data
        return data[:end] + b"\n" * bool(end) + b" \n" * (count_line_ends(data[end:]) - bool(end))

    def bookmark(self) -> dict[str, Any] | None:
        """What `go_to` needs to go on from here in a later run, or None if the stream cannot seek."""
        if not self._seekable:
            return None
        return {
            "offset": self._splitter.offset,
            "encoding": self._text.encoding,
            "quoting": list(self.dialect.quoting),
            "gaps": self._has_gaps,
            "untried": [mark.decode() for mark in self._untried],
        }

    def go_to(self, bookmark: dict[str, Any]) -> None:
        self._text.go_to(bookmark["offset"], bookmark["encoding"])
        self._splitter = Splitter(self._text, offset=bookmark["offset"], size=self._size)
        self._has_gaps = bookmark["gaps"]
        self._untried = [mark.encode() for mark in bookmark["untried"]]
        quote, backslash = bookmark["quoting"]
        self.dialect = replace(self.dialect, quote=quote, backslash=backslash)
