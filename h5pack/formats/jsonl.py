"""JSON Lines, and JSON files that hold an array of records."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from math import isinf
from typing import Any

import numpy as np

from h5pack.errors import DataError, Note, quote
from h5pack.files.source import Source, Stream
from h5pack.formats.decoding import UTF8, Decoder, encoding_at_start
from h5pack.formats.objects.keyed import is_keyed, keyed_records
from h5pack.formats.objects.records import MANY_KEYS, flatten, records_table
from h5pack.formats.objects.rows import object_table
from h5pack.formats.options import ReadOptions
from h5pack.formats.registry import HEAD_BYTES
from h5pack.formats.rules import Rules
from h5pack.formats.table import BLOCK_BYTES, Job, Table
from h5pack.formats.table_builder import rules_of
from h5pack.schema import unique_names

MAX_RECORD_BYTES = 256 << 20
# Python objects take several times the room of the text that spells them.
_SWELLING = 8

_DOCUMENT = re.compile(r"\s*(?:\[\s*[{\]]|[\[{][ \t]*[\r\n])")
_BLANKS = re.compile(r"[\s\ufeff]*")
_HUGE_EXPONENT = re.compile(rb"e\+?0*[1-9]\d\d")

# For each part of a file, what makes its table, and the length of its text.
_Parts = Iterator[tuple[Callable[[ReadOptions, Rules | None], Table], int]]


def read_jsonl(source: Source, stream: Stream, options: ReadOptions, rules: Rules | None) -> Iterator[Job]:
    head = stream.peek(HEAD_BYTES)
    encoding = encoding_at_start(head, options.encoding) or UTF8
    spans_lines = _DOCUMENT.match(head.decode(encoding, "replace").lstrip("\ufeff"))
    pieces = iter(partial(Decoder(stream, encoding).read, BLOCK_BYTES), b"")
    for parse, nbytes in _cut_document(pieces, options, rules) if spans_lines else _cut_lines(pieces):
        if rules is None:
            table = parse(options, None)
            rules = rules_of(table)
            yield Job(partial(replace, table), nbytes)
        else:
            yield Job(partial(parse, options, rules), _SWELLING * nbytes)


def _cut_lines(pieces: Iterator[bytes]) -> _Parts:
    rest, first = bytearray(), True
    piece = next(pieces, b"")
    while piece:
        following = next(pieces, b"")
        cut = (piece.rfind(b"\n") + 1 or piece.rfind(b"\r", 0, -1) + 1) if following else len(piece)
        if cut:
            block = b"".join((rest, piece[:cut]))
            yield partial(_parse_lines, block, first, not following), len(block)
            rest.clear()
            first = False
        rest += piece[cut:]
        _check_length(len(rest))
        piece = following


def _check_length(count: int) -> None:
    if count > MAX_RECORD_BYTES:
        raise DataError(f"a record is longer than {MAX_RECORD_BYTES >> 20} MiB, which is the limit")


class _Decoder(json.JSONDecoder):
    """Keeps every value of a repeated key, and keeps as text a number that is too large for float64."""

    def __init__(self, *, huge_numbers: bool = True) -> None:
        super().__init__(object_pairs_hook=self._as_dict, parse_float=_as_float if huge_numbers else None)
        self.notes: list[Note] = []

    def _as_dict(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        record = dict(pairs)
        if len(record) == len(pairs):
            return record
        pairs = [(key, value) for key, value in pairs if value is record[key] or value != record[key]]
        names = unique_names(key for key, _ in pairs)
        self.notes += [
            Note("repeated keys", f"a JSON object repeats the key {quote(key)}, which becomes {quote(name)}")
            for name, (key, _) in zip(names, pairs, strict=True)
            if name != key
        ]
        return dict(zip(names, (value for _, value in pairs), strict=True))

    def decode_line(self, text: str) -> Any:
        value, end = self.raw_decode(text)
        if end < len(text):
            raise json.JSONDecodeError("More follows the record", text, end)
        return value


def _as_float(text: str) -> float | str:
    number = float(text)
    return text if isinf(number) else number


class _Records:
    """The flat records of one table, gathered from JSON values."""

    def __init__(self, decoder: _Decoder) -> None:
        self.flat: list[Mapping[str, Any]] = []
        self._notes = decoder.notes
        self._label: str | None = None
        self._whole: Table | None = None

    def add(self, value: Any, options: ReadOptions, rules: Rules | None, *, is_whole_file: bool) -> None:
        if isinstance(value, list):
            self.flat.append({"data": value})
        elif not isinstance(value, dict):
            raise DataError(f"a record must be a JSON object or array, not {quote(value)}")
        elif options.keyed or (is_whole_file and is_keyed(value, options, rules)):
            self._label, records = keyed_records(value)
            self.flat += records
        elif is_whole_file and len(value) > MANY_KEYS and rules is None:
            self._whole = object_table(value, options)
        else:
            self.flat.append(flatten(value))

    def table(self, last: bool, options: ReadOptions, rules: Rules | None) -> Table:
        table = self._whole or records_table(self.flat, options, rules, dates=True, label=self._label)
        return replace(table, ends_object=last, notes=[*table.notes, *self._notes])


def _parse_lines(block: bytes, first: bool, last: bool, options: ReadOptions, rules: Rules | None) -> Table:
    decoder = _Decoder(huge_numbers=bool(_HUGE_EXPONENT.search(block.lower())))
    records = _Records(decoder)
    numbers: list[int] = []
    skipped: list[DataError] = []
    lines = block.splitlines()
    is_whole_file = first and last and not any(map(bytes.strip, lines[1:]))
    for number, line in enumerate(lines, 1):
        try:
            if text := line.decode().strip("\ufeff \t\x1e\x1a"):
                records.add(decoder.decode_line(text), options, rules, is_whole_file=is_whole_file)
                numbers += [number] * (len(records.flat) - len(numbers))
        except (ValueError, RecursionError) as fault:
            if not options.skip_bad_rows:
                raise _explain(fault, number, "; --on-error skip-row leaves such lines out") from None
            error = _explain(fault, number, "")
            error.row = len(numbers) + len(skipped)
            skipped.append(error)
    table = records.table(last, options, rules)
    return replace(
        table,
        lines=len(lines),
        line_numbers=np.array(numbers, np.int64) if numbers else None,
        skipped=skipped,
    )


def _explain(fault: Exception, line: int, remedy: str) -> DataError:
    if isinstance(fault, DataError):
        return DataError(fault.problem + remedy, line=line, column=fault.column)
    if isinstance(fault, UnicodeDecodeError):
        return DataError("this is not UTF-8; --encoding names the file's encoding", line=line)
    if isinstance(fault, json.JSONDecodeError):
        reason = f"{fault.msg.removesuffix(' at')} at character {fault.colno}"
    else:
        reason = "it is nested too deep" if isinstance(fault, RecursionError) else "a number is too long"
    return DataError(f"this is not valid JSON ({reason}){remedy}", line=line)


def _cut_document(pieces: Iterator[bytes], options: ReadOptions, rules: Rules | None) -> _Parts:
    """Records that span lines. Only the parser can find their ends, so it runs here and not in the jobs."""
    decoder = _Decoder()
    document, records, start = _Document(pieces, decoder), _Records(decoder), 0
    try:
        for value, is_whole_file in document.values():
            if document.consumed - start > BLOCK_BYTES and records.flat:
                yield partial(records.table, False), document.consumed - start
                records, start = _Records(decoder), document.consumed
            records.add(value, options, rules, is_whole_file=is_whole_file)
    except (ValueError, RecursionError) as fault:
        raise _explain(fault, document.line_of(fault), "") from None
    yield partial(records.table, True), document.consumed - start


class _Document:
    """A window on JSON text, which moves on as values are taken."""

    def __init__(self, pieces: Iterator[bytes], decoder: _Decoder) -> None:
        self._decoder = decoder
        self._pieces = codecs.iterdecode(pieces, "utf-8")
        self._text = ""
        self._at = self._passed = self._lines = 0

    @property
    def consumed(self) -> int:
        return self._passed + self._at

    def line_of(self, fault: Exception) -> int:
        return self._lines + self._text.count("\n", 0, getattr(fault, "pos", self._at)) + 1

    def values(self) -> Iterator[tuple[Any, bool]]:
        """Each top-level value, or its items if it is an array, and whether that is all the file holds."""
        first = True
        while letter := self._next_letter():
            if letter != "[":
                yield self._value(), first and not self._next_letter()
                first = False
                continue
            self._at, first = self._at + 1, False
            while self._next_letter() != "]":
                yield self._value(), False
                if self._next_letter() == ",":
                    self._at += 1
                elif self._next_letter() != "]":
                    raise json.JSONDecodeError("Expecting ',' or ']'", self._text, self._at)
            self._at += 1

    def _next_letter(self) -> str:
        while True:
            blanks = _BLANKS.match(self._text, self._at)
            self._at = blanks.end() if blanks else self._at
            if self._at < len(self._text) or not self._extend():
                return self._text[self._at : self._at + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, self._at = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if not (cut_short and self._extend()):
                    raise
            else:
                return value

    def _extend(self) -> bool:
        """At least double what is left, so that a long record is parsed only a few times."""
        left = len(self._text) - self._at
        _check_length(left)
        more, count = [], 0
        while count <= left and (piece := next(self._pieces, "")):
            more.append(piece)
            count += len(piece)
        if more:
            self._lines += self._text.count("\n", 0, self._at)
            self._text, self._passed, self._at = "".join((self._text[self._at :], *more)), self.consumed, 0
        return bool(more)
