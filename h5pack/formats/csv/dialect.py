"""The record of how one text file is written, the flags that override it, and the limits of a file."""

from __future__ import annotations

import hashlib
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from h5pack.errors import UsageError, quote
from h5pack.formats.csv.grammar import BLANKS, Bytes, Grammar, grammar_of
from h5pack.formats.decoding import encoding_name
from h5pack.formats.options import ReadOptions

# Past these sizes text is refused, so that a file that is no table cannot fill the memory.
#: One row, with any line breaks inside its quotes. Two million cells of ``%.18e`` fit.
MAX_ROW_BYTES = 64 << 20
#: The cells of one block once ``--pad-rows`` has filled its short rows.
MAX_PADDED_CELLS = 20_000_000
MAX_HEADER_ROWS = 100

_DELIMITER_NAMES = {",": "comma", ";": "semicolon", "\t": "tab", "|": "pipe", BLANKS: "space"}


@dataclass(frozen=True)
class Dialect:
    """All that parsing needs to know of a file. It is detected once, then printed and stored."""

    delimiter: str = ","
    #: The number of columns, row labels included.
    width: int = 1
    #: Empty if quotes are plain text.
    quote: str = '"'
    #: Whether a quote inside quotes follows a backslash, and is not doubled.
    backslash: bool = False
    #: None while all that has been read is ASCII.
    encoding: str | None = None
    #: Whether the file has a row of names.
    header: bool = False
    #: The rows under that one which belong to the header too, such as a row of units.
    subheaders: int = 0
    #: A digest of the names with their units, which other shards must share.
    units_digest: str = ""
    #: Whether a later row that equals the header is a header too. In a list of words it need not be.
    header_repeats: bool = False
    #: Whether the first column holds row labels.
    index: bool = False
    #: Whether blanks around cells are layout, and not part of the text.
    padded: bool = False
    #: How many empty cells follow each row's last, from delimiters at the ends of lines.
    trailing: int = 0
    #: The decimal mark, where it is a comma throughout.
    decimal: str = "."
    #: Lines before the first row of data, the header included.
    top_lines: int = 0
    #: The size and digest of those lines, by which a shard is known to start just as this file does.
    top_bytes: int = 0
    top_digest: str = ""

    @property
    def grammar(self) -> Grammar:
        return grammar_of(self.delimiter, self.padded, self.quote, self.backslash)

    @property
    def quoting(self) -> tuple[str, bool]:
        return self.quote, self.backslash

    @property
    def header_rows(self) -> int:
        return 1 + self.subheaders if self.header else 0

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Dialect:
        return cls(**{key: value for key, value in record.items() if key in cls.__dataclass_fields__})

    def describe(self) -> str:
        separated = f"{_DELIMITER_NAMES.get(self.delimiter, repr(self.delimiter))}-separated"
        header = f"with a header of {self.header_rows} rows" if self.subheaders else "with a header"
        above = self.top_lines - self.header_rows
        parts = [
            separated if self.width > 1 else "one column",
            encoding_name(self.encoding),
            header if self.header else "no header",
            f"{above} {'line' if above == 1 else 'lines'} passed over at the top" if above > 0 else "",
            {'"': "", "": "quotes as plain text"}.get(self.quote, f"cells quoted with {self.quote}"),
            "backslash escapes" if self.backslash else "",
            "row labels" if self.index else "",
            "decimal comma" if self.decimal == "," else "",
            "padded cells" if self.padded else "",
            "trailing delimiters" if self.trailing else "",
        ]
        return ", ".join(filter(None, parts))


#: RFC 4180: double quotes, which are doubled inside a cell.
USUAL_QUOTING = Dialect().quoting


def describe_dialect(record: dict[str, Any]) -> str:
    """A stored dialect in words, as the summary prints it."""
    return Dialect.from_json(record).describe()


def digest(top: Bytes) -> str:
    return hashlib.blake2b(top, digest_size=12).hexdigest()


def given_header_rows(options: ReadOptions) -> int | None:
    """The number of header rows, where the flags fix it."""
    return 0 if options.header is False else options.header_rows


def check_flags(options: ReadOptions) -> None:
    """Refuse reading flags that no text file could satisfy."""
    mark, rows = options.quote, options.header_rows
    if mark and (len(mark) > 1 or not "!" <= mark <= "~" or mark.isalnum() or mark in "\\.+-"):
        raise UsageError(f"--quote takes one mark such as \" or ', or none; not {quote(mark)}")
    if mark and mark in (options.delimiter or ""):
        raise UsageError(f"--quote and --delimiter cannot both have {quote(mark)}")
    if rows is not None and not 0 <= rows <= MAX_HEADER_ROWS:
        raise UsageError(f"--header-rows takes a number from 0 to {MAX_HEADER_ROWS}; not {rows}")
    if rows is not None and options.header not in (None, rows > 0):
        raise UsageError(f"--header-rows {rows} contradicts --{'header' if options.header else 'no-header'}")
    for name, count in Counter(options.names).items():
        if not name:
            raise UsageError("--names has an empty name; give every column one, as in --names a,b,c")
        if count > 1:
            raise UsageError(f"--names has {quote(name)} more than once")
