"""A piece: what a worker hands to the writer."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from h5pack.casting import CastError
from h5pack.errors import DataError, Note
from h5pack.formats.options import Target
from h5pack.formats.rules import Rules
from h5pack.schema import Array, Block, Field, Values, count_rows, take_rows
from h5pack.storage.ledger import Entry, Segments


@dataclass
class Position:
    """How far a source has been read."""

    jobs: int = 0
    lines: int = 0
    rows: int = 0
    member: str | None = None
    #: The bytes of the file that were consumed, their CRC, and the reader's way back to that point.
    raw_bytes: int = 0
    raw_crc32: int = -1
    bookmark: dict[str, Any] | None = None


@dataclass(frozen=True)
class Heading:
    """What a field's values do not say of it."""

    columns: tuple[str, ...] | None = None
    original: str | None = None
    #: The type that was given for its columns.
    target: Target | None = None
    #: Made of list cells: ragged, unless all turn out to have one length.
    loose: bool = False


@dataclass(eq=False)
class Piece:
    """Rows, the sources that they finish, or the error that stands in their place."""

    block: Block = field(default_factory=dict)
    headings: dict[str, Heading] = field(default_factory=dict)
    #: Sources count from the first one that is still open, and ``paths`` names them.
    segments: Segments = field(default_factory=Segments.single)
    paths: list[str] = field(default_factory=list)
    member: str | None = None
    #: The lines that were read, and the line of each row where that is known.
    lines: int = 0
    line_numbers: Array | range | None = None
    skipped: list[DataError] = field(default_factory=list)
    #: The attached rows that these rows, and the skipped ones among them, used up.
    rows_read: int = 0

    entries: list[Entry] = field(default_factory=list)
    #: How many files of the listing are finished with this piece.
    files: int = 0
    #: Where a large file stands after this piece.
    position: Position | None = None

    error: DataError | None = None
    #: Set when the rows showed something that the rules did not know.
    rules: Rules | None = None
    notes: list[Note] = field(default_factory=list)
    holds_gil: bool = False

    @property
    def rows(self) -> int:
        return count_rows(self.block)

    def describe(self, name: str, values: Values | None = None) -> Field:
        heading = self.headings.get(name, Heading())
        field = Field.of(name, self.block[name] if values is None else values)
        fits = heading.columns is not None and field.shape[-1:] == (len(heading.columns),)
        return replace(field, columns=heading.columns if fits else None, original=heading.original)

    def locate(self, error: DataError) -> DataError:
        """Turn the row of this piece that an error names into a file, and a row and line there."""
        source = 0
        if error.row is not None:
            if self.line_numbers is not None:
                error.line = int(self.line_numbers[error.row])
            source, error.row = self.segments.origins(np.array([error.row]))[0].tolist()
        return error.within(self.paths[source]) if self.paths else error

    def skip(self, error: CastError) -> None:
        """Leave out the rows that a cast refused. Each gap ends a segment."""
        for row in np.flatnonzero(error.bad_rows).tolist():
            problem = error.problem if row == error.row else "a value does not fit the field's type"
            self.skipped.append(self.locate(DataError(problem, row=row, column=error.column)))
        kept = np.flatnonzero(~error.bad_rows)
        self.block = take_rows(self.block, kept)
        self.segments = Segments.of_origins(self.segments.origins(kept))
        if self.line_numbers is not None:
            self.line_numbers = np.asarray(self.line_numbers)[kept]

    def place(self, path: str, position: Position) -> None:
        """Make lines and rows count from the start of the file, and move the position past them."""
        for error in filter(None, (*self.skipped, self.error)):
            error.within(path, lines=position.lines, rows=position.rows)
        self.segments = self.segments.shifted(source_rows=position.rows)
        if isinstance(self.line_numbers, range):
            self.line_numbers = range(
                self.line_numbers.start + position.lines, self.line_numbers.stop + position.lines
            )
        elif self.line_numbers is not None:
            self.line_numbers = self.line_numbers + position.lines
        position.lines += self.lines
        position.rows += self.rows + len(self.skipped)
