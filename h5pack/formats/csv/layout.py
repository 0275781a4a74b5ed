"""Where a file's table starts: its comments, titles and header, and so its columns' names."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace

from h5pack.errors import DataError, Note
from h5pack.formats.csv.dialect import Dialect, digest, given_header_rows
from h5pack.formats.csv.grammar import BLANKS, Grammar, Record, Row, count_line_ends, lines_of
from h5pack.formats.csv.header import (
    SURE_HEADER,
    WORD,
    Verdict,
    count_subheaders,
    counts_up,
    filled_width,
    has_groups,
    has_typed_cell,
    join_header,
    judge_header,
    kind_of,
    lacks_label_name,
    name_columns,
    outer_cells,
    typed_share,
    usual_width,
)
from h5pack.formats.csv.preamble import is_rule, report_preamble, show_row
from h5pack.formats.options import ReadOptions
from h5pack.formats.rules import Rules
from h5pack.formats.table import MAX_COLUMNS

_ROWS = 1000
_MAX_TITLES = 40
_NO_NAME = re.compile(rb"[:=]$|: |\d\.$")
_COMMENTS = re.compile(rb"(?=\s*([#%])|)(?:[ \t]*(?:\1[^\r\n]*)?(?:\r\n?|\n))*")


@dataclass
class Layout:
    """A file's dialect, with what its top lines say."""

    dialect: Dialect
    names: tuple[str, ...]
    originals: dict[str, str] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)
    #: The lines on which the ways of quoting were tried.
    tried: bytes = b""


def past_comments(head: bytes) -> int:
    """The size of the blank lines and comments at the start. All comments have one mark, ``#`` or ``%``."""
    match = _COMMENTS.match(head)
    return match.end() if match else 0


def is_padded(head: bytes, grammar: Grammar) -> bool:
    """Whether blanks touch most delimiters, or some delimiter on every line."""
    if grammar.runs or (b" " not in head and b"\t" not in head):
        return False
    mark = grammar.delimiter
    blank = rb"[ ]" if mark == b"\t" else rb"[ \t]"
    touching = re.compile(blank + re.escape(mark) + b"|" + re.escape(mark) + blank)
    lines = [line for line in grammar.mask_quoted(head[:65536]).splitlines()[:100] if mark in line]
    counts = [len(touching.findall(line)) for line in lines]
    return bool(lines) and (all(counts) or 2 * sum(counts) > sum(line.count(mark) for line in lines))


class TopLines:
    """Sorts a file's first lines into comments, titles, header and data. ``known`` is of earlier files."""

    def __init__(
        self, head: bytes, start: int, dialect: Dialect, options: ReadOptions, known: Rules | None
    ) -> None:
        self.head, self.dialect, self.options, self.known = head, dialect, options, known
        self.header_rows = given_header_rows(options)
        self.notes: list[Note] = []
        self.start, self.comment = self._pass_comments(start)
        self.dialect = replace(dialect, padded=is_padded(head[self.start :], dialect.grammar))

    def _pass_comments(self, start: int) -> tuple[int, bytes]:
        """Where the comments end, and the last of them. ``#id,x`` and ``% used,n`` are rows."""
        if not (size := past_comments(self.head[start:])):
            return start, b""
        below = self.head[start + size :]
        rows = list(filter(None, self._split(below, 20)))
        width, comment, runs = usual_width(rows), b"", self.dialect.grammar.runs
        lacks_header = bool(rows) and judge_header(rows[0], rows[1:]) != SURE_HEADER
        for line in self.head[start : start + size].splitlines(keepends=True):
            is_last = start + len(line) == len(self.head) - len(below)
            could_name = is_last and not runs and line.startswith((b"%", b"#\t") if lacks_header else b"%")
            if could_name or re.match(rb"#[^\s#]|%[^\s%]", line):
                (cells,) = self._split(line, 1)
                only_name = could_name and lacks_header and not comment
                if not rows or (len(cells) == width and (width > 1 or only_name or not typed_share(rows))):
                    break
            start, comment = start + len(line), line.strip() or comment
        return start, comment

    def _split(self, text: bytes, count: int, delimiter: str | None = None) -> list[Row]:
        grammar = replace(self.dialect, delimiter=delimiter or self.dialect.delimiter, padded=True).grammar
        return [record.cells for record in grammar.first_records(text, count)] or [[]]

    def lay_out(self) -> Layout | None:
        """The layout under the delimiter and the quoting of ``dialect``, or None if there are no cells."""
        records = self.dialect.grammar.first_records(self.head[self.start :], _ROWS)
        if not records:
            self._check_quotes()
        if max((len(record.cells) for record in records), default=0) > MAX_COLUMNS:
            raise DataError(f"it has more than the limit of {MAX_COLUMNS:,} columns; is it a table?")
        if usual_width([record.cells for record in records]) > 1:
            records = [record for record in records if not is_rule(record.cells)]
        count = self._count_titles(records) if self.header_rows != 0 else 0
        titles, records = records[:count], records[count:]
        rows = [record.cells for record in records]
        if not titles and (names := self._comment_names(rows)):
            return self._with_columns(names, rows, self.start)
        if not rows:
            return None

        header, sure = self._judge(rows)
        if not sure:
            taken, other = ("a header", "--no-header") if header else ("data", "--header")
            text = f"the first row, {self._show(rows[0])}, was taken for {taken}; if it is not, use {other}"
            self.notes.append(Note("header", text))
        if titles:
            first, last, delimiter = self._line(titles[0]), self._line(titles[-1]), self.dialect.delimiter
            above = [each.cells for each in titles]
            self.notes.append(report_preamble(above, first, last, delimiter, sure=header and sure))
        if not header:
            return self._with_columns(None, rows, self.start + records[0].start)
        names, count = self._read_header(records)
        self.dialect = replace(self.dialect, subheaders=count - 1)
        top = self.start + records[count - 1].stop
        end, below = next(lines_of(self.head, top), (top, top))
        ruled = len(names) > 1 and is_rule(self._split(self.head[top:end], 1)[0])
        return self._with_columns(names, rows[count:], below if ruled else top)

    def _line(self, record: Record) -> int:
        return count_line_ends(self.head[: self.start]) + record.line

    def _show(self, row: Row) -> str:
        return show_row(row, self.dialect.delimiter)

    def _read_header(self, records: list[Record]) -> tuple[Row, int]:
        """The names in the header that starts these records, and its number of rows."""
        rows = [record.cells for record in records]
        if self.header_rows:
            count = min(self.header_rows, len(rows))
        else:
            count = 1 + count_subheaders(rows[0], rows[1:], self.options.na)
        if count == 1:
            return rows[0], 1
        joined = has_groups(rows[0])
        shown = " and ".join(
            f"line {self._line(record)}, {self._show(record.cells)}," for record in records[1:count]
        )
        fate = "joined to the names above" if joined else "passed over as units or other notes on the columns"
        text = f"{shown} {'was' if count == 2 else 'were'} {fate}"
        if not self.header_rows:
            text += f"; --header-rows {count} confirms that, and --header-rows 1 reads data there"
        if not joined:
            self._check_units(rows[:count], self._line(records[1]))
        self.notes.append(Note("header rows", text, not self.header_rows))
        return join_header(rows[:count]) if joined else rows[0], count

    def _check_units(self, header: list[Row], line: int) -> None:
        """Refuse a shard whose units are not those of the first file, unless ``--header-rows`` is given."""
        columns = (
            b"\0".join(map(bytes.strip, (name.lower(), *units)))
            for name, *units in zip(*header, strict=False)
        )
        self.dialect = replace(self.dialect, units_digest=digest(b"\n".join(sorted(columns))))
        earlier = (self.known.dialect or {}).get("units_digest") if self.known else None
        if earlier and earlier != self.dialect.units_digest and not self.header_rows:
            advice = f"--header-rows {len(header)} stores the values as they are"
            problem = f"its units, {self._show(header[1])}, are not those of the first file"
            raise DataError(f"{problem}; {advice}", line=line)

    def _check_quotes(self) -> None:
        """With no row found, raise for a quote that never closes."""
        try:
            list(self.dialect.grammar.records(self.head, self.start))
        except DataError as error:
            raise error.within("", lines=count_line_ends(self.head[: self.start])) from None

    def _count_titles(self, records: list[Record]) -> int:
        """The number of rows above the header, or above the data if there is no header."""
        rows = [record.cells for record in records[: _MAX_TITLES + 60]]
        if len(rows) < 2 or self._is_known_header(rows[0]):
            return 0
        width = usual_width(rows[len(rows) // 3 :])
        fullest = 0
        for count, row in enumerate(rows[:_MAX_TITLES]):
            filled = len(row) - row.count(b"")
            if filled > width > 1 and not self.options.pad_rows:
                continue  # a title with delimiters of its own, or a wider table
            apart = width == 1 and count > 0 and records[count].start > records[count - 1].stop
            could_be = count and (filled > fullest or apart) and len(row) >= width - 1
            if could_be and (len(rows) > count + 1 or fullest == 1) and self._is_sure_header(rows[count:]):
                return self._leave_header_rows(rows, count)
            if WORD not in map(kind_of, outer_cells(row)) or (filled >= width > 1):
                break
            fullest = max(fullest, filled)

        # Without a sure header to go by, only a lone phrase above wider rows is a title.
        count = 0
        while count < len(rows) - 1 and width > 1 and kind_of(rows[count][0]) == WORD:
            spaced = records[count + 1].start > records[count].stop
            if any(rows[count][1:]) or (len(rows[count]) > 1 and not spaced):
                break
            count += 1
        if count == 1 and self._lacks_label_name(rows[0], rows[1:]) and records[1].start == records[0].stop:
            labels = [row[0] for row in rows[1:]]
            if counts_up(labels, 1) or self.head.startswith(b'"', self.start + records[1].start):
                return 0
        return count if count <= _MAX_TITLES and len(rows[count]) >= width else 0

    def _leave_header_rows(self, rows: list[Row], titles: int) -> int:
        """Fewer titles, if the last of them are needed to make up ``--header-rows``."""
        while titles and len(rows[titles - 1]) == len(rows[titles]):
            if not any(map(has_typed_cell, rows[titles + 1 : titles + (self.header_rows or 1)])):
                break
            titles -= 1
        return titles

    def _comment_names(self, rows: list[Row]) -> Row | None:
        """The names in a last ``#`` line, as `np.savetxt` writes them."""
        text = self.comment.lstrip(b"#% \t")
        if not text or self.header_rows not in (None, 1):
            return None
        if rows and self._is_sure_header(rows):
            return None
        mostly_words = bool(rows) and typed_share(rows) == 0
        for delimiter in [None] if mostly_words else [None, *"\t;|,", BLANKS]:
            (names,) = self._split(text, 1, delimiter)
            if self._is_known_header(names):
                return names
            if not rows or self.known or any(_NO_NAME.search(name) for name in names):
                continue
            if len(names) == 1 and (mostly_words or b" " in text):
                continue
            if len(names) in (len(rows[0]), filled_width(rows[0])) and judge_header(names, rows).header:
                return names
        return None

    def _is_known_header(self, row: Row) -> bool:
        """Whether a row has the names of ``--names`` or of the earlier files."""
        known = self.known
        if self.options.names and tuple(map(_decode, row)) == self.options.names:
            return True
        if known is None or (known.dialect and not known.dialect["header"]):
            return False
        return any(
            len(cells) == len(known.names) and None not in map(known.find, self._name(cells)[0])
            for cells in (row, [b"", *row], row[: filled_width(row)])
        )

    def _lacks_label_name(self, header: Row, rows: list[Row]) -> bool:
        return lacks_label_name(
            header, rows, quoted=self.head.startswith(b'"', self.start) and b'\n"' in self.head
        )

    def _is_sure_header(self, rows: list[Row]) -> bool:
        return self._is_known_header(rows[0]) or self._judge_alone(rows) == SURE_HEADER

    def _judge_alone(self, rows: list[Row]) -> Verdict:
        first, below = rows[0], rows[1:]
        if self._lacks_label_name(first, below):
            below = [row[1:] for row in below]
        return judge_header(first, below, self.options.na)

    def _judge(self, rows: list[Row]) -> Verdict:
        """Whether the first row is a header, by the flags, the earlier files and the rows below it."""
        if self.options.header is not None or self.header_rows is not None:
            return Verdict(self.header_rows != 0, True)
        if self._is_known_header(rows[0]):
            return SURE_HEADER
        verdict = self._judge_alone(rows)
        known = self.known
        if known is None or known.dialect is None:
            # With --names the file most likely has no header, and taking a row for data loses nothing.
            return Verdict(False, False) if self.options.names and not verdict.sure else verdict
        if not known.dialect["header"]:
            has_words = WORD in map(kind_of, outer_cells(rows[0]))
            return verdict if verdict == SURE_HEADER and has_words and rows[1:] else Verdict(False, True)
        return Verdict(verdict.header, verdict.header)

    def _with_columns(self, header: Row | None, rows: list[Row], top: int) -> Layout:
        """The layout, with the columns counted and named. The rows of data start at the byte ``top``."""
        if header is not None and self._lacks_label_name(header, rows):
            header = [b"", *header]
            text = (
                "the header is one name short, so the first column was read as row labels, as R writes them"
            )
            self.notes.append(Note("labels", text, warning=not counts_up([row[0] for row in rows], 1)))
        used = [filled_width(row) for row in rows]
        if header is not None:
            width = max(filled_width(header), min(len(header), max(used, default=0)))
        else:
            width = max(used) if self.options.pad_rows else min(usual_width(rows), max(used))
            expected = len(self.known.names if self.known else self.options.names)
            if used[0] <= expected and (self.options.pad_rows or expected <= len(rows[0])):
                width = expected
        width = max(width, 1)
        extra = [
            len(row) - width for row, filled in zip(rows, used, strict=True) if filled <= width < len(row)
        ]
        trailing = extra[0] if 2 * len(extra) > len(rows) else max(len(header or ()) - width, 0)

        originals: dict[str, str] = {}
        if header is not None:
            names, originals = self._name(header[:width])
        elif self.known is not None and len(self.known.names) == width:
            names = self.known.names
        else:
            names = tuple([f"c{position}" for position in range(width)])
        if self.options.names:
            names, originals = self._rename(names, header is not None)
        repeats = header is not None and (width > 1 or typed_share(rows) > 0.5)
        if header is not None and width < 5 and counts_up(header, 0):
            repeats = width > 1 and not any(all(map(bytes.isdigit, row)) for row in rows if row != header)
        dialect = replace(
            self.dialect,
            width=width,
            header=header is not None,
            header_repeats=repeats,
            index=header is not None and width > 1 and not header[0].strip(),
            trailing=trailing,
            top_lines=count_line_ends(self.head[:top]),
            top_bytes=top,
            top_digest=digest(self.head[:top]),
        )
        return Layout(dialect, names, originals, self.notes)

    def _rename(self, own: tuple[str, ...], from_header: bool) -> tuple[tuple[str, ...], dict[str, str]]:
        """The names of ``--names``. A shard whose header is in another order is matched by it."""
        given = self.options.names
        if len(given) != len(own):
            columns = "1 column" if len(own) == 1 else f"{len(own)} columns"
            raise DataError(f"it has {columns}, but --names gives {len(given)}; see also --delimiter")
        if not from_header:
            return given, {}
        earlier = self.known.originals if self.known else {}
        renamed = {earlier.get(name, name): name for name in given}
        if self.known and renamed.keys() == set(own):
            given = tuple(renamed[name] for name in own)
        return given, {new: old for new, old in zip(given, own, strict=True) if new != old}

    def _name(self, header: Row) -> tuple[tuple[str, ...], dict[str, str]]:
        joined = b"\n".join(header)
        if joined.count(b"\n") == len(header) - 1:
            return name_columns(_decode(joined).split("\n"))
        return name_columns([_decode(cell) for cell in header])


def _decode(cell: bytes) -> str:
    return cell.decode(errors="replace")
