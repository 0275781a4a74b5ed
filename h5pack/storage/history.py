"""What a store records of how it was made: its conversions, the part that it is, and its added fields."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from h5pack.schema import Encoded

_Record = TypeVar("_Record", "Run", "LabelFile", "Part", "Addition", Encoded)


@dataclass(frozen=True)
class LabelFile:
    """The table of ``--labels``: the CRC of its bytes, and the fields that it gave."""

    crc32: int
    fields: list[str]


@dataclass(frozen=True)
class Run:
    """One conversion, append or sync that added rows, with what is needed to resume, sync and verify it."""

    #: Its first entry in the ledger, and its first row.
    first_source: int = 0
    first_row: int = 0
    #: The working folder, from which relative paths start.
    folder: str = ""
    recipe: dict[str, Any] = field(default_factory=dict)
    #: A hash of the options and side files, which a resumed run must share.
    digest: str = ""
    #: The version of each format's reader, where that is not 1. None if h5pack 1.0 made the run.
    readers: dict[str, int] | None = None
    #: The type of each field that partition folders gave.
    partitions: dict[str, str] = field(default_factory=dict)
    #: What stands for the code of the transform and the values that it holds.
    code: Any = None
    #: What decided whether a row or file was skipped, besides its content.
    skipping: str | None = None
    labels: LabelFile | None = None
    #: For each attached field, the number of its files and what a row of them is.
    attached: dict[str, int] = field(default_factory=dict)
    attached_as: dict[str, Any] = field(default_factory=dict)
    #: The attached fields whose files were paired with the sources by name.
    paired: list[str] = field(default_factory=list)

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Run:
        labels = record.get("labels") and parse_record(LabelFile, record["labels"])
        readers: dict[str, int] | None = {} if "reading" in record else None  # only h5pack 1.1 wrote that key
        return parse_record(cls, {"readers": readers, **record, "labels": labels})


@dataclass(frozen=True)
class Part:
    """Which part of a conversion ``--part`` made."""

    index: int
    count: int
    #: A hash of the options and the files, which all parts of the conversion share.
    plan: str | None = None
    #: A hash of the files' times. It is kept apart, as machines may have copies of the files.
    times: int | None = None


@dataclass(frozen=True)
class Addition:
    """How `h5pack attach` added a field."""

    #: The source of its values, as seen from ``folder``. None if they came from Python, or rows have moved.
    source: str | None = None
    folder: str = ""
    #: The options that decide the values, and the rows that the store had.
    flags: dict[str, Any] = field(default_factory=dict)
    rows: int = 0
    #: Whether the values were in the order of the store's sources, which a shuffled store's rows are not.
    in_source_order: bool = False
    #: It was given for some rows only, so it is missing in the others, and in all that are added.
    optional: bool = False
    #: It took the place of no field of the sources or labels, so they may not come to have one of its name.
    new: bool = False

    def without_source(self) -> Addition:
        """The record for a store whose rows are no longer in the places that the source gave values for."""
        return Addition(optional=self.optional, new=self.new)


def parse_record(kind: type[_Record], record: dict[str, Any]) -> _Record:
    """A record from its JSON. Unknown keys are another release's, and ignored."""
    return kind(**{each.name: record[each.name] for each in fields(kind) if each.name in record})
