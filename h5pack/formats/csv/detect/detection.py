"""Working out a file's dialect and column names from its first lines."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace

from h5pack.errors import DataError, Note, quote
from h5pack.formats.csv.detect.delimiters import (
    CANDIDATES,
    find_delimiter,
    first_records,
    is_padded,
    past_comments,
    usual_width,
)
from h5pack.formats.csv.detect.header import (
    WORD,
    Row,
    Verdict,
    counts_up,
    ends,
    filled_width,
    judge,
    kind_of,
    lacks_label_name,
    name_columns,
    typed_share,
)
from h5pack.formats.csv.detect.shards import digest
from h5pack.formats.csv.dialect import BLANKS, Dialect
from h5pack.formats.csv.parse.tokens import (
    BOM,
    LINE_END,
    Record,
    count_line_ends,
    tokenizer,
)
from h5pack.formats.options import ReadOptions
from h5pack.formats.rules import Rules
from h5pack.formats.table import MAX_COLUMNS

_ROWS = 1000
_MAX_TITLES = 40
_EXCEL_HINT = re.compile(rb'"?sep=([^\r\n])"?[,;\t]*(?:\r\n?|\n)', re.IGNORECASE)
_SURE_HEADER = Verdict(True, True)


@dataclass
class Layout:
    """A file's dialect, with what its top lines say."""

    dialect: Dialect
    names: tuple[str, ...]
    originals: dict[str, str] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)


def detect(head: bytes, encoding: str, options: ReadOptions, reference: Rules | None) -> Layout | None:
    """The layout of a file that starts with the whole lines ``head``, or None if they hold no cells."""
    start = len(BOM) if head.startswith(BOM) else 0
    for _ in range(options.skip_rows):
        if (end := LINE_END.search(head, start)) is None:
            return None
        start = end.end()
    delimiter, doubt = options.delimiter, None
    if hint := _EXCEL_HINT.match(head, start):
        delimiter, start = delimiter or hint[1].decode("latin-1"), hint.end()
    if delimiter is None:
        delimiter, doubt = find_delimiter(head[start:])
        if delimiter == "," == options.decimal and b'"' not in head:
            delimiter = ";"

    detector = _Detector(head, start, delimiter, encoding, options, reference)
    layout = detector.run()
    if layout and doubt:
        layout.notes.append(Note("delimiter", doubt))
    return layout


class _Detector:
    def __init__(
        self,
        head: bytes,
        start: int,
        delimiter: str,
        encoding: str,
        options: ReadOptions,
        known: Rules | None,
    ) -> None:
        self.head, self.delimiter, self.encoding = head, delimiter, encoding
        self.options, self.known = options, known
        self.notes: list[Note] = []
        self.start, self.comment = self._pass_comments(start)
        self.padded = is_padded(head[self.start :], delimiter)

    def _pass_comments(self, start: int) -> tuple[int, bytes]:
        """Where the ``#`` lines end, and the last of them. ``#id,x`` and ``#ff0000,1`` are rows."""
        if not (size := past_comments(self.head[start:])):
            return start, b""
        below = self.head[start + size :]
        rows = [record.cells for record in first_records(below, self.delimiter, True, 20)]
        width, comment = usual_width(rows), b""
        for line in self.head[start : len(self.head) - len(below)].splitlines(keepends=True):
            if re.match(rb"#[^\s#]", line):
                cells = self._split(line, self.delimiter)
                if not rows or (len(cells) == width and (width > 1 or not typed_share(rows))):
                    break
            start, comment = start + len(line), line.strip() or comment
        return start, comment

    def _split(self, line: bytes, delimiter: str) -> Row:
        return next((record.cells for record in first_records(line, delimiter, True, 1)), [])

    def run(self) -> Layout | None:
        records = first_records(self.head[self.start :], self.delimiter, self.padded, _ROWS)
        if not records:
            self._check_quotes()
        if max((len(record.cells) for record in records), default=0) > MAX_COLUMNS:
            raise DataError(f"it has more than the limit of {MAX_COLUMNS:,} columns; is it a table?")
        titles = self._count_titles(records) if self.options.header is not False else 0
        rows = [record.cells for record in records[titles:]]
        names, top = self._comment_names(rows) if not titles else None, self.start
        if names is None and not rows:
            return None

        sure = True
        if names is None:
            header, sure = self._judge(rows)
            top += records[titles].stop if header else records[titles].start
            names, rows = (rows[0], rows[1:]) if header else (None, rows)
        if not sure:
            first = quote(self._decode(self.delimiter.encode().join((names or rows[0])[:20])))
            taken, other = ("a header", "--no-header") if names else ("data", "--header")
            self._warn("header", f"the first row, {first}, was taken for {taken}; if it is not, use {other}")
        if titles:
            title = quote(self._decode(self.delimiter.encode().join(records[0].cells[:20])))
            text = f"{title} was passed over as a title; --skip-rows and --delimiter can say otherwise"
            self.notes.append(Note("title", text, warning=not (names and sure)))
        return self._lay_out(names, rows, top)

    def _check_quotes(self) -> None:
        """With no row found, raise for a quote that never closes."""
        try:
            for _ in tokenizer(self.delimiter, self.padded).records(self.head, self.start):
                pass
        except DataError as error:
            raise error.within("", lines=count_line_ends(self.head[: self.start])) from None

    def _count_titles(self, records: list[Record]) -> int:
        rows = [record.cells for record in records[: _MAX_TITLES + 60]]
        if len(rows) < 2 or self._is_known_header(rows[0]):
            return 0
        width = usual_width(rows[len(rows) // 3 :])
        fullest = 0
        for count, row in enumerate(rows[:_MAX_TITLES]):
            filled = len(row) - row.count(b"")
            apart = width == 1 and count > 0 and records[count].start > records[count - 1].stop
            could_be = count and (filled > fullest or apart) and len(row) >= width - 1
            if could_be and (len(rows) > count + 1 or fullest == 1) and self._is_sure_header(rows[count:]):
                return count
            if WORD not in map(kind_of, ends(row)) or (filled >= width > 1):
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

    def _comment_names(self, rows: list[Row]) -> Row | None:
        """The names in a last ``#`` line, as `np.savetxt` writes them."""
        text = self.comment.lstrip(b"# \t")
        if not text or self.options.header is False:
            return None
        if rows and self._is_sure_header(rows):
            return None
        mostly_words = bool(rows) and typed_share(rows) == 0
        for delimiter in [self.delimiter] if mostly_words else [self.delimiter, *CANDIDATES, BLANKS]:
            names = self._split(text, delimiter)
            if self._is_known_header(names):
                return names
            if not rows or self.known or any(name.endswith(b":") or b": " in name for name in names):
                continue
            if len(names) == 1 and (mostly_words or b" " in text):
                continue
            if len(names) in (len(rows[0]), filled_width(rows[0])) and judge(names, rows).header:
                return names
        return None

    def _is_known_header(self, row: Row) -> bool:
        known = self.known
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
        return self._is_known_header(rows[0]) or self._judge_alone(rows) == _SURE_HEADER

    def _judge_alone(self, rows: list[Row]) -> Verdict:
        first, below = rows[0], rows[1:]
        if self._lacks_label_name(first, below):
            below = [row[1:] for row in below]
        return judge(first, below, self.options.na)

    def _judge(self, rows: list[Row]) -> Verdict:
        if self.options.header is not None:
            return Verdict(self.options.header, True)
        if self._is_known_header(rows[0]):
            return _SURE_HEADER
        verdict = self._judge_alone(rows)
        known = self.known
        if known is None or known.dialect is None:
            return verdict
        if not known.dialect["header"]:
            has_words = WORD in map(kind_of, ends(rows[0]))
            return verdict if verdict == _SURE_HEADER and has_words and rows[1:] else Verdict(False, True)
        return Verdict(verdict.header, verdict.header)

    def _lay_out(self, header: Row | None, rows: list[Row], top: int) -> Layout:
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
            expected = len(self.known.names) if self.known else 0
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
        repeats = header is not None and (width > 1 or typed_share(rows) > 0.5)
        if header is not None and width < 5 and counts_up(header, 0):
            repeats = width > 1 and not any(all(map(bytes.isdigit, row)) for row in rows if row != header)
        dialect = Dialect(self.delimiter, width, header=header is not None, header_repeats=repeats)
        dialect = replace(
            dialect,
            index=header is not None and width > 1 and not header[0].strip(),
            padded=self.padded,
            trailing=trailing,
            top_lines=count_line_ends(self.head[:top]),
            top_bytes=top,
            top_digest=digest(self.head[:top]),
        )
        return Layout(dialect, names, originals, self.notes)

    def _name(self, header: Row) -> tuple[tuple[str, ...], dict[str, str]]:
        joined = b"\n".join(header)
        if joined.count(b"\n") == len(header) - 1:
            return name_columns(self._decode(joined).split("\n"))
        return name_columns([self._decode(cell) for cell in header])

    def _decode(self, cell: bytes) -> str:
        return cell.decode(self.encoding, "replace")

    def _warn(self, topic: str, text: str) -> None:
        self.notes.append(Note(topic, text))
