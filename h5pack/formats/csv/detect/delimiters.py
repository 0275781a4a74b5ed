"""Finding the delimiter from a file's first lines."""

from __future__ import annotations

import re
from collections import Counter
from contextlib import suppress
from itertools import islice

from h5pack.errors import DataError
from h5pack.formats.csv.detect.header import NUMBER, WORD, Row, judge, kind_of, typed_share
from h5pack.formats.csv.dialect import BLANKS
from h5pack.formats.csv.parse.tokens import QUOTED, Record, lines_of, tokenizer

#: In order of preference: the rarer a mark is inside values, the more its presence on every line says.
CANDIDATES = ("\t", ";", "|", ",")

_TRIAL_ROWS = 100
_COMMENTS = re.compile(rb"(?:[ \t]*(?:#[^\r\n]*)?(?:\r\n?|\n))*")


def first_records(head: bytes, delimiter: str, padded: bool, count: int) -> list[Record]:
    """The first rows that are not empty, up to any quote that the end of ``head`` cuts off."""
    records: list[Record] = []
    with suppress(DataError):
        filled = (record for record in tokenizer(delimiter, padded).records(head) if any(record.cells))
        for record in islice(filled, count):
            records.append(record)
    return records


def past_comments(head: bytes) -> int:
    match = _COMMENTS.match(head)
    return match.end() if match else 0


def usual_width(rows: list[Row]) -> int:
    """The most common number of cells; of equals, the greatest."""
    counts = Counter(map(len, rows))
    return max(counts, key=lambda width: (counts[width], width), default=1)


def find_delimiter(head: bytes) -> tuple[str, str | None]:
    """The delimiter, and a warning if it is in doubt."""
    head = head[past_comments(head) :] or head.replace(b"#", b"")

    present = [mark for mark in (*CANDIDATES, BLANKS) if mark.encode() in head]
    if len(present) == 1 and head.count(present[0].encode(), 0, next(lines_of(head))[0]) > 1000:
        return present[0], None  # with such long lines, trials would be slow as well as needless

    def split(delimiter: str) -> list[Row]:
        return [record.cells for record in first_records(head, delimiter, True, _TRIAL_ROWS)]

    trials = {mark: split(mark) for mark in CANDIDATES if mark.encode() in head}
    scores = {mark: (_steadiness(rows), typed_share(rows[1:] or rows)) for mark, rows in trials.items()}
    best = max(scores, key=lambda mark: scores[mark], default=",")
    steadiness, typed = scores.get(best, (0.0, 0.0))

    if b" " in head or b"\t" in head:
        rows = split(BLANKS)
        all_typed = typed_share(rows[1:] or rows) == 1
        better = (
            _steadiness(rows) > steadiness if not all_typed else (_steadiness(rows), 1) > (steadiness, typed)
        )
        if better and (all_typed or steadiness < 0.5) and _is_blank_separated(head, rows):
            return BLANKS, None
    if not steadiness:
        return ",", None

    first, *rest = trials[best]
    if len(first) == 1 and best == "," and b'"' not in head and _has_decimal_commas(rest):
        return ";", "read as one column with decimal commas; --delimiter , reads two columns"
    if len(first) == 1 and steadiness < 0.5:
        return ",", None
    return best, None


def _steadiness(rows: list[Row]) -> float:
    """The share of rows that have the usual width, of those from the first that is split at all."""
    split = [row for row in rows if len(row) > 1]
    if not split:
        return 0.0
    width = usual_width(split)
    titles = min(rows.index(split[0]), len(split) - 1)
    # Titles count for a little, so that a mark that is also in the first line wins over one that is not.
    return sum(len(row) == width for row in split) / (len(rows) - 0.9 * titles)


def _has_decimal_commas(rows: list[Row]) -> bool:
    return all(len(row) < 3 and kind_of(b",".join(row)) != WORD for row in rows)


def _is_blank_separated(head: bytes, rows: list[Row]) -> bool:
    """Whether blanks part columns, and are not just the spaces in one column of names or times."""
    whole_lines = [[line] for line in head.splitlines()[1:20] or head.splitlines() if line.strip()]
    body = rows[1:] or rows
    if typed_share(whole_lines) > 0.5:
        return False
    if typed_share(body) == 1:
        return True
    width = usual_width(rows)
    if _steadiness(rows) < 0.6:
        return False
    if head.startswith(b'"') or len(re.findall(rb"\S  +\S", head[:4096])) >= min(len(rows), 20):
        return True  # quoted as R does, or lined up
    if not any(kind_of(cell) == NUMBER for row in body[:20] for cell in row[:100]):
        return False
    full = [row for row in rows if len(row) == width]
    lined_up = len(rows[0]) == width or 1 < len(rows[0]) == width - 1
    return lined_up or judge(full[0], full[1:]) == (True, True) or typed_share(full) > 0.7


def is_padded(head: bytes, delimiter: str) -> bool:
    """Whether blanks touch most delimiters, or some delimiter on every line."""
    if delimiter == BLANKS or (b" " not in head and b"\t" not in head):
        return False
    mark = delimiter.encode()
    blank = rb"[ ]" if delimiter == "\t" else rb"[ \t]"
    touching = re.compile(blank + re.escape(mark) + b"|" + re.escape(mark) + blank)
    lines = [line for line in QUOTED.sub(b"q", head[:65536]).splitlines()[:_TRIAL_ROWS] if mark in line]
    counts = [len(touching.findall(line)) for line in lines]
    return bool(lines) and (all(counts) or 2 * sum(counts) > sum(line.count(mark) for line in lines))
