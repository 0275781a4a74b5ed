"""Finding how a file is written: its first rows are read in every likely way, and the best reading wins."""

from __future__ import annotations

import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice, product, takewhile
from typing import NamedTuple

from h5pack.errors import DataError, Note, quote
from h5pack.formats.csv.dialect import USUAL_QUOTING, Dialect, digest, given_header_rows
from h5pack.formats.csv.grammar import (
    BLANKS,
    BOM,
    LINE_END,
    Bytes,
    Grammar,
    Record,
    Row,
    count_line_ends,
    lines_of,
)
from h5pack.formats.csv.header import (
    NUMBER,
    SURE_HEADER,
    WORD,
    count_kinds,
    has_typed_cell,
    judge_header,
    kind_of,
    typed_share,
    usual_width,
)
from h5pack.formats.csv.layout import Layout, TopLines, is_padded, past_comments
from h5pack.formats.csv.preamble import TAIL_LINES, Preamble, find_preamble, is_rule, report_preamble
from h5pack.formats.options import ReadOptions
from h5pack.formats.rules import Rules

#: In order of preference: the rarer a mark is inside values, the more its presence on every line says.
_DELIMITERS = ("\t", ";", "||", "|", ",", "::", BLANKS)
_TRIAL_ROWS = 100
#: Up to this many lines inside one quoted cell may look like rows by chance.
_LINES_BY_CHANCE = 2
_EXCEL_HINT = re.compile(rb'"?sep=([^\r\n])"?[,;\t]*(?:\r\n?|\n)', re.IGNORECASE)


class Score(NamedTuple):
    """How well a reading explains its rows. Each part counts only where those before it are equal."""

    plausible: bool
    #: The share of rows that have the usual number of cells.
    steadiness: float
    #: The rows whose quotes serve a purpose, less those whose quotes are left in the text.
    quotes: int
    #: The share of cells that are numbers, booleans or dates.
    typed: float
    sure_header: bool


class Reading:
    """The first rows of some text under one delimiter and one way of quoting."""

    def __init__(self, text: bytes, dialect: Dialect, options: ReadOptions) -> None:
        self.dialect = dialect
        self._text, self._options = text, options
        self._grammar = replace(dialect, padded=True).grammar
        self._records: list[Record] = []
        self._unclosed = False
        try:
            filled = (each for each in self._grammar.records(text) if any(each.cells))
            self._records += islice((each for each in filled if not is_rule(each.cells)), _TRIAL_ROWS)
        except DataError:
            self._unclosed = True
        self.rows = [record.cells for record in self._records]
        #: The text that the rows come from.
        self.seen = text[: self._records[-1].stop] if self._records and not self._unclosed else text
        self._split = [row for row in self.rows if len(row) > 1]
        self._width = usual_width(self._split)
        self._full = [row for row in self.rows if len(row) == self._width]

    def score(self) -> Score:
        """How well this reading explains the rows. A greater score is a better one."""
        delimiter, steadiness = self.dialect.delimiter, self._steadiness
        guessed, quote_is_given = self._options.delimiter is None, self._options.quote is not None
        plausible = self._quoting_is_plausible()
        if guessed and not self._delimiter_is_plausible():
            # With no delimiter there is one column, which is read as if commas could part it.
            plausible, steadiness = plausible and delimiter == ",", 0
            plausible = plausible and (quote_is_given or bool(self.dialect.quote))
        if not plausible:
            return Score(False, 0, 0, 0, False)
        if delimiter == BLANKS and guessed and self._typed < 1 and self._has_other_marks():
            steadiness = min(steadiness, 0.5)  # all prose has blanks, so any steady delimiter beats them
        return Score(True, steadiness, self._quotes, self._typed, self._has_sure_header())

    def explains(self, line: bytes) -> bool:
        """Whether every row has the same width, and so has this later line."""
        rows = self._grammar.first_records(line, 1)
        return self._steadiness == 1 and [len(row.cells) for row in rows] == [self._width]

    @property
    def joins_lines(self) -> bool:
        """Whether rows of the usual width have line breaks in their quotes."""
        return len(self._full) > 1 and any(LINE_END.search(b"".join(row)) for row in self._full)

    @property
    def is_flawless(self) -> bool:
        """Whether every row has the same width, and every quote opens or closes a cell."""
        return self._steadiness == 1 and not any(map(self._has_loose_quote, self._records))

    @cached_property
    def _typed(self) -> float:
        return typed_share(self.rows[1:] or self.rows)

    @cached_property
    def _steadiness(self) -> float:
        """Counted from the first row that is split at all. A quote that swallows rows makes a bad row."""
        if not self._split:
            return 0.0
        fitting = [
            record
            for record in self._records
            if len(record.cells) == self._width and not self._has_stray_quote(record)
        ]
        titles = min(self.rows.index(self._split[0]), len(self._split) - 1)
        # Titles count for a little, so that a mark that is also in the first line wins over one that is not.
        return len(fitting) / (len(self.rows) + self._unclosed - 0.9 * titles)

    def _has_stray_quote(self, record: Record) -> bool:
        text = self._text[record.start : record.stop] if record.quoted else b""
        allowed = 0 if self.dialect.delimiter == "\t" else _LINES_BY_CHANCE
        return self._options.quote is None and count_swallowed(text, self._grammar, self._width) > allowed

    def _has_loose_quote(self, record: Record) -> bool:
        quote = self._grammar.quote or b'"'
        text = self._text[record.start : record.stop]
        if quote not in text and b'"' not in text:
            return False
        quoted = set(record.quoted)
        bare = b"".join(cell for position, cell in enumerate(record.cells) if position not in quoted)
        return quote in bare or b'"' in bare

    @cached_property
    def _quotes(self) -> int:
        grammar = self._grammar
        if not grammar.quote and grammar.delimiter == b"\t":
            return 0  # most programs that write tabs know nothing of quoting
        # Programs quote the cells that need it, or whole columns, or the header.
        special = re.compile(b"|".join(map(re.escape, (grammar.delimiter, grammar.quote, b"\r", b"\n"))))
        counts = Counter(position for record in self._records for position in record.quoted)
        most = max(0.8 * (len(self.rows) - 1), 2)
        useful = sum(
            any(
                counts[position] >= most or special.search(record.cells[position])
                for position in record.quoted
            )
            or len(record.quoted) == len(record.cells) > 1
            for record in self._records
        )
        return useful - sum(map(self._has_loose_quote, self._records)) - self._unclosed

    def _has_other_marks(self) -> bool:
        """Whether a delimiter other than spaces is found outside quotes."""
        return bool(re.search(rb"[\t;|,]|::", self._grammar.mask_quoted(self.seen)))

    def _quoting_is_plausible(self) -> bool:
        if self.dialect.quoting in (USUAL_QUOTING, (self._options.quote, False)):
            return True
        if self.dialect.quote:
            return self._quotes > 0
        return self._quotes_look_plain()

    def _quotes_look_plain(self) -> bool:
        """Whether every line is a whole row, no quotes guard a delimiter, and no column is all in quotes."""
        full, rows = self._full, self.rows
        if 2 * len(full) <= len(rows) or len(full) < len(rows) - rows.index(full[0]):
            return False
        usual = replace(self.dialect, quote='"', padded=True).grammar
        alone = (usual.first_records(self._text[record.start : record.stop], 1) for record in self._records)
        guarded = [
            bool(found) and len(found[0].cells) < len(row)
            for found, row in zip(alone, self.rows, strict=True)
        ]
        # Under a plain header, quotes on either side of a tab may well belong to two sentences.
        if any(guarded) and (self.dialect.delimiter != "\t" or guarded[0] or len(self.rows[0]) == 1):
            return False
        body = self._full[1:] or self._full
        return not any(
            column[0].endswith(b'"') and all(cell.startswith(b'"') for cell in column)
            for column in zip(*body, strict=True)
        )

    def _delimiter_is_plausible(self) -> bool:
        delimiter = self.dialect.delimiter
        if not self._steadiness:
            return False
        if delimiter == BLANKS:
            return self._blanks_part_columns()
        if delimiter == "||" and self.seen.count(b"|") != 2 * self.seen.count(b"||"):
            return False
        if len(self.rows[0]) > 1 and delimiter != "::":
            return True
        return self._steadiness >= 0.5 and (len(delimiter) == 1 or self._typed > 0)

    def _blanks_part_columns(self) -> bool:
        """Whether blanks part columns, and are not just the spaces in one column of names or times."""
        # A blank between digits is likelier to part two columns than thousands.
        lines, rows = re.sub(rb"(?<=\d) (?=\d{3}\b)", b"_", self.seen).splitlines(), self.rows
        if typed_share([[line] for line in lines[1:20] or lines if line.strip()]) > 0.5:
            return False
        if self._typed == 1:
            return True
        if self._steadiness < 0.6:
            return False
        wide_gaps = len(re.findall(rb"\S  +\S", self._text[:4096]))
        if self.seen.startswith(b'"') or wide_gaps >= min(len(rows), 20):
            return True  # quoted as R does, or lined up
        if not any(kind_of(cell) == NUMBER for row in (rows[1:] or rows)[:20] for cell in row[:100]):
            return False
        lined_up = len(rows[0]) == self._width or 1 < len(rows[0]) == self._width - 1
        return lined_up or self._has_sure_header() or typed_share(self._full) > 0.7

    def _has_sure_header(self) -> bool:
        return bool(self._full) and judge_header(self._full[0], self._full[1:]) == SURE_HEADER


def count_swallowed(text: bytes, grammar: Grammar, width: int) -> int:
    """The number of lines in the text of one row, if each would be a good row were quotes plain; else 0."""
    lines = text.splitlines()
    if len(lines) < 2 or width < 2:
        return 0
    rows = list(takewhile(lambda row: len(row) == width, map(grammar.split_plainly, lines)))
    if len(rows) < len(lines):
        return 0
    columns = (count_kinds(column[:_TRIAL_ROWS]) for column in zip(*rows, strict=True))
    if any(not kinds[WORD] and kinds.total() > 1 for kinds in columns):
        return len(rows)
    typed = any(has_typed_cell([cell.strip(grammar.quote) for cell in row]) for row in rows)
    return len(rows) if grammar.delimiter == b"\t" and not typed else 0


def _quotings(text: bytes, options: ReadOptions, preferred: tuple[str, bool]) -> list[tuple[str, bool]]:
    """The ways of quoting that are worth a trial, the likeliest first."""
    if options.quote is not None:
        quotes = [options.quote]
    else:
        quotes = ['"']
        if b'"' in text or not preferred[0]:
            quotes.append("")
        if b"'" in text and re.search(rb"(?:\A|[\s,;|:])'", text):
            quotes.append("'")
    found = [(quote, False) for quote in quotes]
    found += [(quote, True) for quote in quotes if quote and b"\\" + quote.encode() in text]
    return sorted(dict.fromkeys(found), key=lambda quoting: quoting != preferred)


def _best_reading(text: bytes, options: ReadOptions, preferred: tuple[str, bool]) -> Reading:
    """Of readings with equal scores, the one with the earlier delimiter and quoting wins."""
    delimiters = [
        mark
        for mark in _DELIMITERS
        if (mark == "," or mark.encode() in text or (mark == BLANKS and b"\t" in text))
        and mark != options.quote
    ]
    candidates = product(
        [options.delimiter] if options.delimiter else delimiters, _quotings(text, options, preferred)
    )
    dialects = [
        Dialect(delimiter, quote=mark, backslash=backslash) for delimiter, (mark, backslash) in candidates
    ]
    if len(dialects) == 1:
        return Reading(text[: 1 << 16], dialects[0], options)  # which spares very wide rows a trial
    return max((Reading(text, dialect, options) for dialect in dialects), key=Reading.score)


def detect(head: bytes, options: ReadOptions, reference: Rules | None) -> Layout | None:
    """The layout of a file that starts with the whole lines ``head``, or None if they hold no cells."""
    start = len(BOM) if head.startswith(BOM) else 0
    for _ in range(options.skip_rows):
        if (end := LINE_END.search(head, start)) is None:
            return None
        start = end.end()
    if hint := _EXCEL_HINT.match(head, start):
        options = replace(options, delimiter=options.delimiter or hint[1].decode("latin-1"))
        start = hint.end()

    known = Dialect.from_json(reference.dialect or {}) if reference else Dialect()
    best = _best_reading(_below_comments(head, start), options, known.quoting)
    if (found := _find_preamble(head, start, best, options)) is None:
        return _lay_out(head, start, best, options, reference)

    preamble, delimiter = found
    with suppress(DataError):
        layout = _lay_out(head, start, best, options, reference)
        top = layout.dialect if layout else Dialect()
        decimals = (top.delimiter, top.width, delimiter) == (";", 1, ",")
        agrees = top.delimiter == delimiter or (top.header and top.width > 1) or decimals
        if agrees and not head[top.top_bytes : preamble.first_row].strip():
            return layout  # the reading from the top has found the same table
    given = replace(options, delimiter=delimiter)
    best = _best_reading(_below_comments(head, preamble.stop), given, known.quoting)
    layout = _lay_out(head, preamble.stop, best, options, reference)
    if layout and preamble.rows:
        first, last = count_line_ends(head[:start]) + 1, count_line_ends(head[: preamble.stop])
        sure = layout.dialect.header or all(row[0].startswith((b"#", b"%")) for row in preamble.rows)
        layout.notes.append(report_preamble(preamble.rows, first, last, delimiter, sure=sure))
    return layout


def _below_comments(head: bytes, start: int) -> bytes:
    return head[start + past_comments(head[start:]) :] or head[start:].replace(b"#", b"")


def _find_preamble(
    head: bytes, start: int, top: Reading, options: ReadOptions
) -> tuple[Preamble, str] | None:
    """Any lines above a regular table, and its delimiter. ``top`` is the best reading of the first lines."""
    lines = list(filter(bytes.strip, head[max(start, len(head) - (1 << 16)) :].splitlines(keepends=True)))
    placed = options.skip_rows or options.pad_rows or given_header_rows(options) not in (None, 1)
    if placed or len(lines) < 4 or top.joins_lines:
        return None
    tail = b"".join(lines[-TAIL_LINES:])
    dialect = (
        top.dialect if top.explains(lines[-1]) else _best_reading(tail, options, top.dialect.quoting).dialect
    )
    preamble = find_preamble(head, start, tail, replace(dialect, padded=True).grammar, options)
    return preamble and (preamble, dialect.delimiter)


def _lay_out(
    head: bytes, start: int, best: Reading, options: ReadOptions, reference: Rules | None
) -> Layout | None:
    """The layout from ``start`` on, under the best reading of the lines there."""
    dialect, notes = best.dialect, _doubts_of_quoting(best, options)
    if dialect.delimiter == "," and not options.delimiter and b'"' not in head:
        doubtful = _is_one_column_of_decimals(best.rows)
        if doubtful or options.decimal == ",":
            dialect = replace(dialect, delimiter=";")
        if doubtful:
            notes.append(
                Note("delimiter", "read as one column with decimal commas; --delimiter , reads two columns")
            )

    layout = TopLines(head, start, dialect, options, reference).lay_out()
    if layout:
        layout.notes += notes
        layout.tried = best.seen
    return layout


def review_quoting(text: bytes, dialect: Dialect, options: ReadOptions) -> tuple[Dialect, list[Note]]:
    """Detect the quoting anew on these whole lines, which hold the file's first quotes of some kind."""
    options = replace(options, delimiter=dialect.delimiter)
    if _has_tidy_quotes(text, dialect) or Reading(text, dialect, options).is_flawless:
        return dialect, []
    best = _best_reading(text, options, dialect.quoting)
    reviewed = replace(dialect, quote=best.dialect.quote, backslash=best.dialect.backslash)
    return reviewed, _doubts_of_quoting(best, options)


def _has_tidy_quotes(text: bytes, dialect: Dialect) -> bool:
    """A quick test that implies `Reading.is_flawless`: quotes enclose cells, and each line is a whole row."""
    grammar = dialect.grammar
    quotes = grammar.find_regular_quotes(text)
    if quotes is None or len(quotes) % 2 or grammar.runs or dialect.width == 1:
        return False
    lines = grammar.mask_quoted(text).splitlines()
    widths = {line.count(grammar.delimiter) + 1 for line in lines}
    return len(lines) == len(text.splitlines()) and widths == {dialect.width + dialect.trailing}


def _doubts_of_quoting(best: Reading, options: ReadOptions) -> list[Note]:
    """A warning if quotes are taken for plain text because one of them does not close."""
    if best.dialect.quote or best.dialect.delimiter == "\t" or options.quote is not None:
        return []
    lines = (line for line in best.seen.splitlines() if line.count(b'"') % 2)
    if (line := next(lines, None)) is None:
        return []
    shown = quote(line.decode(errors="replace"))
    text = (
        f"the quote in {shown} does not close in its row, so all quotes were read as plain text; see --quote"
    )
    return [Note("quotes", text)]


def _is_one_column_of_decimals(rows: list[Row]) -> bool:
    """Whether one name stands above numbers that a comma splits in two."""
    if not rows or len(rows[0]) > 1 or all(len(row) == 1 for row in rows):
        return False
    return all(len(row) < 3 and kind_of(b",".join(row)) != WORD for row in rows[1:])


def known_dialect(rules: Rules | None, options: ReadOptions) -> Dialect | None:
    """The dialect that shards are likely to have, unless it is an earlier run's and the flags now differ."""
    if rules is None or rules.dialect is None:
        return None
    dialect = Dialect.from_json(rules.dialect)
    agrees = (
        options.header in (None, dialect.header)
        and given_header_rows(options) in (None, dialect.header_rows)
        and options.delimiter in (None, dialect.delimiter)
        and options.names in ((), rules.names)
        and dialect.quoting == ('"' if options.quote is None else options.quote, False)
        and options.skip_rows + dialect.header_rows <= dialect.top_lines
    )
    return dialect if agrees and dialect.width == len(rules.names) else None


def starts_like(data: Bytes, dialect: Dialect) -> bool:
    """Whether a shard has the very top lines of a known file, and a first row laid out like that file's."""
    start, grammar = dialect.top_bytes, dialect.grammar
    end, _ = next(lines_of(data, start), (0, 0))
    if digest(data[:start]) != dialect.top_digest:
        return False
    line = bytes(grammar.mask_quoted(data[start:end]))
    if not line or line.startswith((b"#", b"%", b"'", BOM)) or grammar.delimiter + b"'" in line:
        return False
    if grammar.runs:
        return len(line.split()) == dialect.width
    cells = line.count(grammar.delimiter) + 1 - dialect.trailing
    has_trailing = line.endswith(grammar.delimiter * dialect.trailing)
    return cells == dialect.width and has_trailing and is_padded(line, grammar) == dialect.padded
