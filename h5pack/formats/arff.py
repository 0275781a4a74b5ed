"""Weka's ARFF files: a header that names and types the columns, then dense or sparse rows."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from functools import partial
from typing import Any

import numpy as np

from h5pack.errors import DataError, Note, quote, quote_some
from h5pack.files.source import Source, Stream
from h5pack.formats.decoding import Decoder, encoding_at_start
from h5pack.formats.lines import cut_lines, read_lines, read_number
from h5pack.formats.objects.values import as_values
from h5pack.formats.options import ReadOptions
from h5pack.formats.rules import Rules
from h5pack.formats.table import Job, Table, block_bytes_for
from h5pack.formats.table_builder import TableBuilder, check_width
from h5pack.schema import Coded, Text, Values, unique_names

# Blanks and commas both separate, and % starts a comment unless it is inside a word, as in a URL.
# The last choice is a quote that never closes.
_TOKEN = re.compile(r"""%.*|[{}]|'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^\s,{}%'"][^\s,{}]*|['"]""", re.ASCII)
_WEIGHT = re.compile(r"\{\s*[^\s{}]+\s*\}")
_SPECIAL = re.compile(r"""[{}%'"]""")
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|[0-3]?[0-7]{1,2}|.)")
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f"}
# The letters of Java's SimpleDateFormat, as strptime spells them.
_DATE_PAIRS = (
    "y=%Y yyyy=%Y yy=%y M=%m MM=%m MMM=%b MMMM=%B d=%d dd=%d EEE=%a EEEE=%A "
    "H=%H HH=%H h=%I hh=%I a=%p m=%M mm=%M s=%S ss=%S SSS=%f Z=%z X=%z XX=%z XXX=%z"
)
_DATE_PARTS = dict(pair.split("=") for pair in _DATE_PAIRS.split())


@dataclass(frozen=True)
class _Attribute:
    name: str
    #: A token that is not ``?`` as a cell.
    read: Callable[[str], Any]
    #: Cells, with None for a missing one, as a column.
    collect: Callable[[list[Any]], Values]
    #: The cell that a sparse row means by leaving it out.
    zero: Any


def read_arff(source: Source, stream: Stream, options: ReadOptions, rules: Rules | None) -> Iterator[Job]:
    text = Decoder(stream, encoding_at_start(stream.peek(4096), options.encoding))
    lines = read_lines(text)
    attributes, lines_above = _read_header(lines)
    names, weighted = [attribute.name for attribute in attributes], False
    parse = _RowReader(attributes, options.dropped(tuple(unique_names(names))), options)
    for run in cut_lines(lines, block_bytes_for(len(names)) // (8 * len(names)), lines_above):
        notes = [note._replace(text=f"{source.path}: {note.text}") for note in text.notes]
        weighted = weighted or any(map(_has_weight, run.lines))
        table = partial(_table, attributes, options, rules, weighted, notes)
        yield run.job(parse, table, options, 16 * len(names))


def _has_weight(line: str) -> bool:
    """Whether a line ends with the weight of its row, as in ``1,2,{0.5}``."""
    with suppress(DataError):
        return bool(_WEIGHT.search(line)) and _tokens(line)[-3::2] == ["{", "}"]
    return False


def _tokens(line: str) -> list[str]:
    """Words, braces and strings that still have their quotes."""
    if line.isascii() and not _SPECIAL.search(line):
        return line.replace(",", " ").split()
    tokens = _TOKEN.findall(line)
    if "'" in tokens or '"' in tokens:
        raise DataError("a quote opens here and never closes")
    return tokens[:-1] if tokens and tokens[-1].startswith("%") else tokens


def _text(token: str) -> str:
    if token[0] in "'\"":
        token = _ESCAPE.sub(_unescape, token[1:-1])
    try:
        return token.encode("utf-16", "surrogatepass").decode("utf-16")  # joins the halves of an escaped pair
    except UnicodeDecodeError:
        raise DataError(f"{quote(token)} is not UTF-8; --encoding names another, such as cp1252") from None


def _unescape(match: re.Match[str]) -> str:
    code = match[1]
    if len(code) == 5:
        return chr(int(code[1:], 16))
    return chr(int(code, 8)) if code[0] in "01234567" else _ESCAPED.get(code, code)


# The header


def _read_header(lines: Iterator[str]) -> tuple[list[_Attribute], int]:
    """The attributes, and the number of lines up to and with ``@data``."""
    attributes: list[_Attribute] = []
    for number, line in enumerate(lines, 1):
        try:
            if line.lstrip().lower().startswith(("%", "@relation", "@input", "@output")) or not line.strip():
                continue
            keyword, *words = _tokens(line) or [line]
            if keyword.lower() == "@data" and attributes and not words:
                return attributes, number
            if keyword.lower() != "@attribute" or len(words) < 2:
                raise DataError(f"expected @attribute NAME TYPE, or @data after those, and not {quote(line)}")
            attributes.append(_attribute(_text(words[0]), words[1].lower(), words[2:]))
            check_width(len(attributes))
        except DataError as error:
            error.line = number
            raise
    raise DataError("this ARFF file ends before its @data line")


def _attribute(name: str, kind: str, words: list[str]) -> _Attribute:
    kind = re.split(r"[\[%]", kind)[0]  # KEEL's range of values, or a comment, may follow without a blank
    if kind in ("numeric", "real", "integer"):
        return _Attribute(name, _number, partial(_numbers, name, kind == "integer"), 0.0)
    if kind == "string":
        return _Attribute(name, _text, lambda cells: Text.of(cell or "" for cell in cells), "")
    if kind == "date":
        spelling = _strptime_format(_text(words[0])) if words else None
        unit = (
            "ms" if spelling is None or "%f" in spelling else "s" if re.search("%[HIMS]", spelling) else "D"
        )
        return _Attribute(name, partial(_date, spelling), partial(np.array, dtype=f"M8[{unit}]"), 0)
    if kind == "{" and words[-1:] == ["}"]:
        names = list(map(_text, words[:-1]))
        read = partial(_nominal, dict.fromkeys(names))
        return _Attribute(
            name, read, lambda cells: Coded.of(cell or "" for cell in cells), next(iter(names), "")
        )
    raise DataError(
        f"the type {quote(kind)} is not read, only numeric, real, integer, string, date and {{a,b}}",
        column=name,
    )


def _strptime_format(pattern: str) -> str:
    def translate(match: re.Match[str]) -> str:
        part = match[0]
        if not part[0].isalpha():
            return (part[1:-1] or "'" if part[0] == "'" else part).replace("%", "%%")
        if part not in _DATE_PARTS:
            raise DataError(f"{quote(part)} in the date format is not read; declare the attribute a string")
        return _DATE_PARTS[part]

    return re.sub(r"'[^']*'|([a-zA-Z])\1*|%", translate, pattern)


# Cells


def _number(token: str) -> float | int:
    return read_number(token.strip("'\""))


def _numbers(name: str, integers: bool, cells: list[Any]) -> Values:
    large = int in set(map(type, cells))
    if (integers or large) and all(
        cell is not None and cell % 1 == 0 and abs(cell) < 2**64 for cell in cells
    ):
        return as_values(list(map(int, cells)), name)
    return as_values(cells, name) if large else np.array(cells, np.float64)


def _nominal(names: dict[str, None], token: str) -> str:
    word = token if token in names and token[0] not in "'\"" else _text(token)
    if word not in names:
        raise DataError(f"{quote(word)} is none of the declared values {quote_some(names)}")
    return word


def _date(spelling: str | None, token: str) -> datetime:
    word = _text(token)
    try:
        time = datetime.strptime(word, spelling) if spelling else datetime.fromisoformat(word)
        if time.microsecond % 1000 == 0:
            return time.astimezone(timezone.utc).replace(tzinfo=None) if time.tzinfo else time
    except (ValueError, OverflowError, re.error):
        pass
    raise DataError(f"{quote(word)} is not a date in the declared format")


# Rows


class _RowReader:
    """Parses a dense or sparse line into its cells and its weight. A line without values gives None."""

    def __init__(self, attributes: list[_Attribute], dropped: set[int], options: ReadOptions) -> None:
        self._attributes = attributes
        self._dropped = dropped
        self._zeros = [attribute.zero for attribute in attributes]
        self._na = {word.strip().lower() for word in options.na}

    def __call__(self, line: str) -> list[Any] | None:
        tokens, width = _tokens(line), len(self._attributes)
        if not tokens:
            return None
        weight = 1.0
        if len(tokens) > 3 and tokens[-3::2] == ["{", "}"]:
            weight, tokens = _number(tokens[-2]), tokens[:-3]
        if tokens[0] == "{" and tokens[-1] == "}":
            cells, tokens = self._zeros.copy(), tokens[1:-1]
            positions: Any = [
                int(each) if re.fullmatch("[0-9]{1,9}", each) else width for each in tokens[::2]
            ]
            if len(tokens) % 2 or max(positions, default=0) >= width or len(set(positions)) < len(positions):
                raise DataError(
                    f"a sparse row takes pairs of a new position, from 0 to {width - 1}, and a value"
                )
            tokens = tokens[1::2]
        elif len(tokens) == width:
            cells, positions = [None] * width, range(width)
        else:
            hint = "; a value with a blank or a comma needs quotes" if len(tokens) > width else ""
            raise DataError(f"it has {len(tokens)} values, but the header declares {width}{hint}")
        if "{" in tokens or "}" in tokens:
            raise DataError("a brace stands where a value should")
        for position, token in zip(positions, tokens, strict=True):
            try:
                cells[position] = None if token == "?" else self._attributes[position].read(token)
            except DataError as error:
                if position not in self._dropped and token.lower() not in self._na:
                    error.column = self._attributes[position].name
                    raise
                cells[position] = None
        return [*cells, weight]


def _table(
    attributes: list[_Attribute],
    options: ReadOptions,
    rules: Rules | None,
    weighted: bool,
    notes: list[Note],
    rows: list[list[Any]],
) -> Table:
    names = [attribute.name for attribute in attributes]
    weights = unique_names([*names, "weight"])[-1]
    known = rules is not None and rules.find(weights) is not None
    if weighted or known:
        names, attributes = [*names, weights], [*attributes, _attribute(weights, "real", [])]
    columns = TableBuilder(names, len(rows), options, rules)
    for position, cells in enumerate(zip(*rows, strict=True)):
        if position < len(names) and position not in columns.dropped:
            columns.add(position, attributes[position].collect(list(cells)))
    columns.notes += notes
    # The weights are a field of their own. If they first come late, the earlier rows are read again.
    table = columns.table(index=[len(names) - 1] if weighted or known else [])
    return replace(table, open_ended=weighted and not known)
