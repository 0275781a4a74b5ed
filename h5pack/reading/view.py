"""Views: the rows behind a `Store`. Selections and windows are built on `AllRows`, or on each other."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from h5pack.errors import UsageError
from h5pack.reading.files import Files
from h5pack.reading.readers import Request
from h5pack.schema import Array, Field

MIX_HAS_NO_VIEWS = "a view of a mix would lose its shares; make that view of each store, and mix those"


class FieldReader(Protocol):
    """Reads the values of a field: the files do, or the view that adds the field."""

    def read(self, name: str, starts: Array, lengths: Array | None, stream: bool) -> Any: ...

    def requests(self, names: Sequence[str], starts: Array, lengths: Array | None) -> list[Request]:
        """What `read` would ask of columns for these fields, so that a server can be asked beforehand."""


#: Where some fields are read: their reader, their names, and the arguments of its `read`.
Read = tuple[FieldReader, Sequence[str], Array, "Array | None", bool]


class View:
    """Views never change, so threads may share them, and they pickle without their data.

    The defaults here are those of `AllRows`, on which all other views are built.
    """

    files: Files
    #: The fields as stored. `frame` says how many of their rows make one row here.
    fields: dict[str, Field]
    rows: int
    #: Whether two rows can share stored values.
    overlaps = False
    #: Whether the `span` of a row never starts or ends before that of the row before it.
    ascending = True
    #: Whether one row can hold values from two sources.
    row_mixes_sources = False
    #: Whether one segment can hold rows from two sources.
    segment_mixes_sources = False
    #: The fields of which a row here is only a box of a stored row.
    cut: frozenset[str] = frozenset()
    #: In a mix, the views whose rows these are, end to end, and the share that each has in an epoch.
    parts: tuple[View, ...] = ()
    shares: tuple[float, ...] = ()

    def frame(self, name: str) -> tuple[int, ...]:
        """The axes that windows put before a field's own: ``(16,)`` in windows of 16 rows."""
        # Other programs' strings can have further axes, which `Text` cannot.
        return self.fields[name].shape if self.fields[name].kind == "text" else ()

    def read(self, name: str, starts: Array, lengths: Array | None, stream: bool) -> Any:
        """As `Column.read`, with the axes of the `frame` flattened into the first."""
        [(reader, _, starts, lengths, stream)] = self.resolve([name], starts, lengths, stream)
        return reader.read(name, starts, lengths, stream)

    def resolve(
        self, names: Sequence[str], starts: Array, lengths: Array | None, stream: bool
    ) -> Iterator[Read]:
        """The reads that give these rows of these fields. Fields that need the same rows share one."""
        yield self.files, names, starts, lengths, stream

    def stored_rows(self, rows: Array) -> Array:
        """The row of `files` at which each of these rows starts."""
        return rows

    def span(self, rows: Array) -> tuple[Array, Array]:
        """An inclusive range for each row. Rows whose ranges do not meet share no stored value."""
        return rows, rows

    def segments(self, *, at_sources: bool = True, at_gaps: bool = True) -> Array:
        """The first row of each segment. Refuses rows that have no order.

        A segment ends at the edge of a source or series, and at a gap that skipping or selecting leaves.
        """
        return self.files.segments(at_gaps=at_gaps)[: None if at_sources else 1]

    def describe(self) -> str:
        """What the rows are, for `repr`."""
        return self.files.describe()


class AllRows(View):
    """Every row of the files, in their order."""

    def __init__(self, files: Files) -> None:
        self.files = files
        self.fields = files.schema
        self.rows = files.rows


class Derived(View):
    """A view whose rows are made from those of its ``parent``. Its `resolve` says from which."""

    #: Whether its parent may be a mix. Views that users batch may not, as they would lose the shares.
    takes_mixes = False

    def __init__(self, parent: View, rows: int) -> None:
        if parent.parts and not self.takes_mixes:
            raise UsageError(MIX_HAS_NO_VIEWS)
        self.parent = parent
        self.files = parent.files
        self.fields = parent.fields
        self.rows = rows
        self.overlaps = parent.overlaps
        self.ascending = parent.ascending
        self.cut = parent.cut
        self.row_mixes_sources = parent.row_mixes_sources
        self.segment_mixes_sources = parent.segment_mixes_sources

    def frame(self, name: str) -> tuple[int, ...]:
        return self.parent.frame(name)

    def parent_rows(self, rows: Array) -> tuple[Array, Array]:
        """The first and the last row of the parent that each of these rows is made from."""
        return rows, rows

    def stored_rows(self, rows: Array) -> Array:
        return self.parent.stored_rows(self.parent_rows(rows)[0])

    def span(self, rows: Array) -> tuple[Array, Array]:
        return self.parent.span(self.parent_rows(rows)[0]) if self.overlaps else (rows, rows)

    def segments(self, *, at_sources: bool = True, at_gaps: bool = True) -> Array:
        return self.parent.segments(at_sources=at_sources, at_gaps=at_gaps)


def lineage(view: View) -> Iterator[View]:
    """A view, its parent, and so on down to `AllRows`."""
    yield view
    if isinstance(view, Derived):
        yield from lineage(view.parent)
