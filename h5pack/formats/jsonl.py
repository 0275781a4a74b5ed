"""JSON Lines, and JSON files that hold one array or object."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from math import isinf
from typing import Any

import numpy as np

from h5pack.errors import DataError, Note, quote
from h5pack.files.source import Source, Stream
from h5pack.formats.decoding import UTF8, Decoder, encoding_at_start
from h5pack.formats.objects.keyed import is_keyed, keyed_records, with_entries_listed
from h5pack.formats.objects.layouts import frame_records, listed_records, wrapped_records
from h5pack.formats.objects.records import MANY_KEYS, Records, flatten, is_records, records_table
from h5pack.formats.objects.rows import object_table
from h5pack.formats.objects.unclear import refuse_unclear_keys, refuse_unclear_rows
from h5pack.formats.options import ReadOptions
from h5pack.formats.registry import HEAD_BYTES
from h5pack.formats.rules import Rules
from h5pack.formats.table import BLOCK_BYTES, Job, Table
from h5pack.formats.table_builder import rules_of
from h5pack.schema import unique_names

MAX_RECORD_BYTES = 256 << 20
# Python objects take several times the room of the text that spells them.
_SWELLING = 8
_LOOK_AHEAD_BYTES = 4 << 20

_DOCUMENT = re.compile(r"\s*(?:\[\s*[{\]]|[\[{][ \t]*[\r\n])")
_LISTS = re.compile(r"\s*\[\s*\[")
_NEXT_LINE = re.compile(r"\][ \t]*[\r\n]\s*\[")
_SCALARS = re.compile(r"\[\s*[^\s{\[\]]")
# pandas never puts a blank after a colon. Python's json module and most editors do.
_LIKE_PANDAS = re.compile(r'\s*\{\s*"(?:[^"\\]|\\.)*":\{')
_BLANKS = re.compile(r"[\s\ufeff]*")
_HUGE_EXPONENT = re.compile(rb"e\+?0*[1-9]\d\d")

# For each part of a file, what makes its table, and the length of its text.
_Parts = Iterator[tuple[Callable[[ReadOptions, Rules | None], Table], int]]


def read_jsonl(source: Source, stream: Stream, options: ReadOptions, rules: Rules | None) -> Iterator[Job]:
    head = stream.peek(HEAD_BYTES)
    encoding = encoding_at_start(head, options.encoding) or UTF8
    start = head.decode(encoding, "replace").lstrip("\ufeff")
    in_lines, is_document = source.suffix in (".jsonl", ".ndjson"), bool(_DOCUMENT.match(start))
    if _LISTS.match(start) and not in_lines:  # one array of rows, unless each line is such an array
        is_document = not _NEXT_LINE.search(stream.peek(_LOOK_AHEAD_BYTES).decode(encoding, "replace"))
    pieces = iter(partial(Decoder(stream, encoding).read, BLOCK_BYTES), b"")
    if _LIKE_PANDAS.match(start) and not in_lines:
        options = replace(options, like_pandas=True)
    for parse, nbytes in _cut_document(pieces, options) if is_document else _cut_lines(pieces, in_lines):
        if rules is None:
            table = parse(options, None)
            rules = rules_of(table)
            yield Job(partial(replace, table), nbytes)
        else:
            yield Job(partial(parse, options, rules), _SWELLING * nbytes)


def _cut_lines(pieces: Iterator[bytes], in_lines: bool) -> _Parts:
    """Blocks of whole lines. With ``in_lines``, the file's name says that even its only line is a record."""
    rest, first = bytearray(), True
    piece = next(pieces, b"")
    while piece:
        following = next(pieces, b"")
        cut = (piece.rfind(b"\n") + 1 or piece.rfind(b"\r", 0, -1) + 1) if following else len(piece)
        if cut:
            block = b"".join((rest, piece[:cut]))
            is_whole = first and not following and not re.search(rb"[\r\n]", block.rstrip())
            yield partial(_parse_lines, block, is_whole, in_lines, not following), len(block)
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


class _Block:
    """The JSON values of one table."""

    def __init__(self, decoder: _Decoder, options: ReadOptions) -> None:
        self.flat: list[Mapping[str, Any]] = []
        #: The file's only value, if it has no other.
        self.whole: Any = None
        self._lists: list[Any] = []
        self._labels: Collection[str] = ()
        self._notes = decoder.notes
        self._keyed = options.keyed

    def add(self, value: Any, *, is_whole: bool) -> None:
        if not isinstance(value, list | dict):
            raise DataError(f"a record must be a JSON object or array, not {quote(value)}")
        if is_whole:
            self.whole = value
        elif isinstance(value, list):
            self.flat.append({"data": value})
            self._lists.append(value)
        elif self._keyed:
            records, self._labels = keyed_records(value)
            self.flat += records
        else:
            self.flat.append(flatten(value))

    def table(self, last: bool, options: ReadOptions, rules: Rules | None) -> Table:
        if self.whole is None:
            listed = listed_records(self._lists, rules) if len(self._lists) == len(self.flat) else None
            table = records_table(listed or Records(self.flat, self._labels), options, rules, dates=True)
        else:
            table = _whole_table(self.whole, options, rules)
        return replace(table, ends_object=last, notes=[*table.notes, *self._notes])


def _whole_table(value: Any, options: ReadOptions, rules: Rules | None) -> Table:
    """A file's only value, read as its pickle would be, except that an object of lists is one record."""
    if isinstance(value, list) or options.rows_like:
        if rules and rules.names == ("data",):  # other files have several such lines
            return records_table(Records([{"data": value}]), options, rules)
        return object_table(value, options, rules)
    found = frame_records(value, options, rules) if value else Records([])
    if found is None and is_keyed(value, options, rules):
        found = keyed_records(value)
    if found is None:
        leaves = flatten(with_entries_listed(value, options))
        found = None if options.layout == "stack" else wrapped_records(leaves, options, rules)
    if found is not None:
        return records_table(found, options, rules, dates=True)

    has_lists = list in map(type, leaves.values())
    if has_lists and options.layout == "concat" and not rules:
        return object_table(value, options)
    kept = options.undropped(leaves)
    if not rules:
        refuse_unclear_keys(value, options)
        refuse_unclear_rows(kept, options, one_row=True)
    table = records_table(Records([leaves]), options, rules, dates=True)
    # A few numbers are stacked as a table of one row would be, since this may be a line of JSON Lines.
    is_sample = has_lists or str in map(type, kept.values()) or len(leaves) > MANY_KEYS
    return replace(table, one_row=options.stacks and is_sample)


def _parse_lines(
    text: bytes, is_whole: bool, in_lines: bool, last: bool, options: ReadOptions, rules: Rules | None
) -> Table:
    decoder = _Decoder(huge_numbers=bool(_HUGE_EXPONENT.search(text.lower())))
    block = _Block(decoder, options)
    numbers: list[int] = []
    skipped: list[DataError] = []
    lines = text.splitlines()
    for number, line in enumerate(lines, 1):
        try:
            if record := line.decode().strip("\ufeff \t\x1e\x1a"):
                value = decoder.decode_line(record)
                block.add(value, is_whole=is_whole and (not in_lines or _has_many_records(value)))
                numbers += [number] * (len(block.flat) - len(numbers))
        except (ValueError, RecursionError) as fault:
            if not options.skip_bad_rows:
                remedy = "" if is_whole else "; --on-error skip-row leaves such lines out"
                raise _explain(fault, number, remedy) from None
            error = _explain(fault, number, "")
            error.row = len(numbers) + len(skipped)
            skipped.append(error)
    table = block.table(last, options, rules)
    if block.whole is not None:
        return table
    del numbers[: len(numbers) - table.rows]  # a header
    return replace(table, lines=len(lines), line_numbers=np.array(numbers, np.int64), skipped=skipped)


def _has_many_records(value: Any) -> bool:
    return isinstance(value, dict) and len(value) > MANY_KEYS and is_records(list(value.values()))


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


def _cut_document(pieces: Iterator[bytes], options: ReadOptions) -> _Parts:
    """Records that span lines. Only the parser can find their ends, so it runs here and not in the jobs."""
    decoder = _Decoder()
    document, block, start = _Document(pieces, decoder), _Block(decoder, options), 0
    try:
        for value, is_whole in document.values():
            if document.consumed - start > BLOCK_BYTES and block.flat:
                yield partial(block.table, False), document.consumed - start
                block, start = _Block(decoder, options), document.consumed
            block.add(value, is_whole=is_whole)
    except (ValueError, RecursionError) as fault:
        raise _explain(fault, document.line_of(fault), "") from None
    yield partial(block.table, True), document.consumed - start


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
        """Each top-level value, or the items of an array of rows, and whether that is all the file holds."""
        first = True
        while letter := self._next_letter():
            if letter != "[" or _SCALARS.match(self._text, self._at):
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
