"""The values that pass from a task to a sink. None of them is ever changed."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from h5pack.axes import Constant, of_source
from h5pack.casting import CastError
from h5pack.errors import DataError, Note
from h5pack.formats.options import Target
from h5pack.formats.rules import Rules
from h5pack.scheduler import Step
from h5pack.schema import Array, Attrs, Block, Field, Schema, Values, count_bytes, count_rows, take_rows
from h5pack.storage.ledger import UNKNOWN, Entry, Role, Segments, member_path

if TYPE_CHECKING:
    from h5pack.storage.write.originals import Copied


@dataclass(frozen=True)
class Heading:
    """What is known of a field besides its values."""

    columns: tuple[str, ...] | None = None
    original: str | None = None
    #: The type that ``--dtype`` gave its columns.
    target: Target | None = None
    #: Made of list cells: ragged, unless all turn out to have one length.
    loose: bool = False
    #: A transform has moved values between its columns, so that their names no longer hold.
    reordered: bool = False
    attrs: Attrs = field(default_factory=dict)
    #: Which of its columns are integers in the source, and so may not be rounded unless they are named.
    integers: Array | None = field(default=None, compare=False)

    @classmethod
    def of(cls, stored: Field) -> Heading:
        return cls(stored.columns, stored.original, attrs=stored.attrs)


_NO_HEADING = Heading()

#: A name that no field can have, for what goes along with the rows but is not stored: their keys until
#: labels are joined ``--on`` them, and then, under ``--unmatched drop``, whether each had a label.
UNSTORED = "_h5pack"


@dataclass(frozen=True, eq=False, slots=True)
class Rows:
    """A block of fields, and the place in the sources of each row."""

    block: Block = field(default_factory=dict)
    headings: Mapping[str, Heading] = field(default_factory=dict)
    #: Source 0 is the first one that the store has not yet recorded. ``paths`` names the sources.
    segments: Segments = Segments.single()  # noqa: RUF009
    paths: Sequence[str] = ()
    line_numbers: Array | range | None = None
    #: One error for each row that was left out.
    skipped: tuple[DataError, ...] = ()

    def __len__(self) -> int:
        return count_rows(self.block)

    def with_fields(self, fields: Block) -> Rows:
        """The same rows with these fields added or replaced."""
        return replace(self, block={**self.block, **fields})

    def changed(self, names: Iterable[str]) -> Rows:
        """Mark these fields as changed: ``units`` becomes ``source_units``, and so for each attribute."""
        told = {name: own for name in names if (own := self.headings.get(name)) and own.attrs}
        headings = {name: replace(own, attrs=of_source(own.attrs)) for name, own in told.items()}
        return replace(self, headings={**self.headings, **headings}) if told else self

    def without_field(self, name: str) -> Rows:
        return replace(self, block={other: values for other, values in self.block.items() if other != name})

    def column(self, name: str) -> Values | None:
        """The field of that name, or the column of that name in a 2-D field."""
        for own in map(self.describe, self.block):
            values = self.block[own.name]
            if name in (own.name, own.original):
                return values
            if own.columns and name in own.columns and isinstance(values, np.ndarray) and values.ndim == 2:
                return values[:, own.columns.index(name)]
        return None

    def runs(self) -> list[tuple[int, int]]:
        """The source and the length of each segment."""
        starts, sources, _ = self.segments.table.T
        return list(zip(sources.tolist(), np.diff(starts, append=len(self)).tolist(), strict=True))

    def describe(self, name: str) -> Field:
        heading, own = self.headings.get(name, _NO_HEADING), Field.of(name, self.block[name])
        named = heading.columns is not None and own.shape[-1:] == (len(heading.columns),)
        columns = heading.columns if named and not heading.reordered else None
        return replace(own, columns=columns, original=heading.original, attrs=heading.attrs)

    def locate(self, error: DataError) -> DataError:
        """Turn the row of this block that an error names into a file, and a row and line there."""
        source = 0
        if error.row is not None:
            if self.line_numbers is not None:
                error.line = int(self.line_numbers[error.row])
            source, error.row = self.segments.origins(np.array([error.row]))[0].tolist()
        return error.within(self.paths[source]) if self.paths else error

    def without(self, error: CastError) -> Rows:
        """The rows that a cast did not refuse. Each gap ends a segment."""
        skipped = []
        for row in np.flatnonzero(error.bad_rows).tolist():
            problem = error.problem if row == error.row else "a value does not fit the field's type"
            problem = error.problems.get(row, problem)
            skipped.append(self.locate(DataError(problem, row=row, column=error.column)))
        return replace(self.only(np.flatnonzero(~error.bad_rows)), skipped=(*self.skipped, *skipped))

    def only(self, kept: Array) -> Rows:
        """The rows with these numbers. Each gap ends a segment."""
        return replace(
            self,
            block=take_rows(self.block, kept),
            segments=self.segments.take(kept),
            line_numbers=None if self.line_numbers is None else np.asarray(self.line_numbers)[kept],
        )

    def first(self, count: int) -> Rows:
        """The first rows, and the skipped ones among them."""
        last_row = self.segments.origins(np.array([count - 1]))[0, 1]
        return replace(
            self,
            block={name: values[:count] for name, values in self.block.items()},
            segments=self.segments.between(0, count),
            skipped=tuple(error for error in self.skipped if (error.row or 0) < last_row),
        )

    def after(self, lines: int, rows: int) -> Rows:
        """The same rows, renumbered as if that many lines and rows came before them in their file."""
        numbers = self.line_numbers
        if isinstance(numbers, range):
            numbers = range(numbers.start + lines, numbers.stop + lines)
        elif numbers is not None:
            numbers = numbers + lines
        skipped = tuple(error.within(self.paths[0], lines=lines, rows=rows) for error in self.skipped)
        return Rows(
            self.block, self.headings, self.segments.shifted(source_rows=rows), self.paths, numbers, skipped
        )


@dataclass(frozen=True, slots=True)
class Position:
    """How far a source has been read."""

    source: Entry = Entry("")  # noqa: RUF009
    jobs: int = 0
    #: The bytes of the file that were consumed, their CRC, and what the reader needs to seek there.
    raw_bytes: int = 0
    raw_crc32: int = UNKNOWN
    bookmark: dict[str, Any] | None = None
    #: The lines and rows so far, and the HDF5 group that they are in. Only `numbered` knows these.
    lines: int = 0
    rows: int = 0
    member: str | None = None

    def open_entries(self) -> list[Entry]:
        """The records of the HDF5 group, if any, and of the file that are under way."""
        if self.member is None:
            return [self.source]
        return [Entry(member_path(self.source.path, self.member), role=Role.GROUP), self.source]


@dataclass(frozen=True)
class Start:
    """Where a resumed conversion goes on: after that many files, and from ``position`` in the next."""

    files: int = 0
    position: Position | None = None
    rows: int = 0
    #: The attached rows that went with those files, and with the one under way.
    attached_rows: int = 0
    attached_rows_under_way: int = 0


@dataclass(frozen=True, eq=False, slots=True)
class Result:
    """What a task made of one table or of whole files: rows, or the error that stands in their place."""

    rows: Rows = Rows()
    error: DataError | None = None
    notes: Sequence[Note] = ()
    #: The arrays that hold for all rows of the source.
    constants: Mapping[str, Constant] = field(default_factory=dict)
    #: From a task, set only if the rows showed something new. For a sink, all that is known.
    rules: Rules | None = None
    #: Those rules are wider than the ones that the rows were read by, so all must be read again.
    outgrown: bool = False
    #: The lines that were read, and the HDF5 group that the rows are from.
    lines: int = 0
    member: str | None = None
    #: How many rows of empty cells were passed over. Each takes a row number, and so ends a segment.
    empty_rows: int = 0
    #: Where a file stands after this, if it goes on.
    position: Position | None = None
    #: The records of the sources that this finishes, and how many files of the listing those are.
    entries: Sequence[Entry] = ()
    files: int = 0
    #: Many files were read as one table, so an error does not say which of them is bad.
    bundled: bool = False
    #: The rows come from a store, and have their numbers in their sources already.
    copied: bool = False
    #: Where in that store the values of each compressed field lie.
    originals: Mapping[str, Copied] | None = None
    #: It was made from many Python objects, so more like it are better made in processes.
    holds_gil: bool = False
    #: The rows of attached files that these rows, and the skipped ones among them, used up.
    attached_rows: int = 0
    #: The rows that were dropped for want of a label.
    unlabelled: int = 0
    #: For a sink: the fields that all rows have, and the bytes of the sources that have been read.
    schema: Schema = ()
    done_bytes: int = 0

    @property
    def nbytes(self) -> int:
        return count_bytes(self.rows.block)


#: The steps of a task. They give lists, so that a run of small files is handed over at once.
Steps: TypeAlias = "Generator[Step[list[Result]]]"
