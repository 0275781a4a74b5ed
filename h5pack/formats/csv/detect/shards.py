"""Recognising a shard that is written just like the first file, which spares detecting its dialect."""

from __future__ import annotations

import hashlib

from h5pack.formats.csv.detect.delimiters import is_padded
from h5pack.formats.csv.dialect import BLANKS, Dialect
from h5pack.formats.csv.parse.tokens import BOM, QUOTED, Bytes, lines_of
from h5pack.formats.options import ReadOptions
from h5pack.formats.rules import Rules


def digest(top: Bytes) -> str:
    return hashlib.blake2b(top, digest_size=12).hexdigest()


def known_dialect(rules: Rules | None, options: ReadOptions) -> Dialect | None:
    """The dialect that shards are likely to have, unless it is an earlier run's and the flags now differ."""
    if rules is None or rules.dialect is None:
        return None
    dialect = Dialect.from_json(rules.dialect)
    agrees = options.header in (None, dialect.header) and options.delimiter in (None, dialect.delimiter)
    agrees &= options.skip_rows + dialect.header <= dialect.top_lines
    return dialect if agrees and dialect.width == len(rules.names) else None


def starts_like(data: Bytes, dialect: Dialect) -> bool:
    """Whether a shard has the very top lines of a known file, and a first row laid out like that file's."""
    start = dialect.top_bytes
    end, _ = next(lines_of(data, start), (0, 0))
    if digest(data[:start]) != dialect.top_digest:
        return False
    line = bytes(data[start:end])
    if not line or line.startswith((b"#", BOM)):
        return False
    if b'"' in line:
        line = QUOTED.sub(b"q", line)
    if dialect.delimiter == BLANKS:
        return len(line.split()) == dialect.width
    mark = dialect.delimiter.encode()
    padded = (b" " in line or b"\t" in line) and is_padded(line, dialect.delimiter)
    cells = line.count(mark) + 1 - dialect.trailing
    return cells == dialect.width and line.endswith(mark * dialect.trailing) and padded == dialect.padded
