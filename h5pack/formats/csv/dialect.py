"""The record of how one text file is written."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

#: As a delimiter, a space stands for any run of spaces and tabs.
BLANKS = " "

_DELIMITER_NAMES = {",": "comma", ";": "semicolon", "\t": "tab", "|": "pipe", BLANKS: "space"}


@dataclass(frozen=True)
class Dialect:
    """All that parsing needs to know of a file. It is detected once, then printed and stored."""

    delimiter: str = ","
    #: The number of columns, row labels included.
    width: int = 1
    #: None while all that has been read is ASCII.
    encoding: str | None = None
    #: Whether the file has a row of names.
    header: bool = False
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

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Dialect:
        return cls(**{key: value for key, value in record.items() if key in cls.__dataclass_fields__})

    def describe(self) -> str:
        separated = f"{_DELIMITER_NAMES.get(self.delimiter, repr(self.delimiter))}-separated"
        above = self.top_lines - self.header
        parts = [
            separated if self.width > 1 else "one column",
            (self.encoding or "utf-8").upper().replace("CP1252", "Windows-1252"),
            "with a header" if self.header else "no header",
            f"{above} line{'s' * (above > 1)} passed over at the top" if above > 0 else "",
            "row labels" if self.index else "",
            "decimal comma" if self.decimal == "," else "",
            "padded cells" if self.padded else "",
            "trailing delimiters" if self.trailing else "",
        ]
        return ", ".join(filter(None, parts))
