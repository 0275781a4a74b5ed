"""What a `Store` asks of the rows behind it, whether they are in files or are a view of other rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from h5pack.schema import Array, Field

if TYPE_CHECKING:
    from h5pack.reading.files import Files


class View(ABC):
    """Views never change, so threads may share them, and they pickle without their data."""

    files: Files
    rows: int
    #: Whether two rows can share stored values.
    overlaps = False
    #: Whether one row can hold values from two sources.
    crosses = False

    @property
    def fields(self) -> dict[str, Field]:
        """The fields as stored. `frame` says how many of their rows make one row here."""
        return self.files.schema

    @abstractmethod
    def frame(self, name: str) -> tuple[int, ...]:
        """The axes that windows put before a field's own."""

    @abstractmethod
    def read(self, name: str, starts: Array, lengths: Array | None, stream: bool) -> Any:
        """As `Column.read`, with the axes of the `frame` flattened into the first."""

    @abstractmethod
    def extent(self, rows: Array) -> tuple[Array, Array]:
        """The first and last row of `files` under each of these rows."""

    @abstractmethod
    def segments(self) -> Array:
        """The first row of each unbroken run of rows from one source. Refuses rows that have no order."""

    def joins(self) -> Array:
        """The first row of each run that has no gap, whatever its sources."""
        return self.segments()[:1]

    @abstractmethod
    def describe(self) -> str:
        """What the rows are, for `repr`."""
