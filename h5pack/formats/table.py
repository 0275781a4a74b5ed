"""What every reader yields: jobs, each of which makes a table."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from h5pack.axes import Constant
from h5pack.errors import DataError, Note
from h5pack.formats.rules import Rules
from h5pack.schema import Array, Attrs, Exported, Values

#: The size that readers cut a source into. It is fixed, so that no stored value can depend on a setting.
BLOCK_BYTES = 4 << 20
MAX_COLUMNS = 2_000_000


def block_bytes_for(columns: int) -> int:
    """The size of a block whose columns are made one by one, at some microseconds each."""
    return min(max(BLOCK_BYTES, 4096 * columns), 16 * BLOCK_BYTES)


@dataclass(eq=False)
class Table:
    """A run of a source's rows, before fields are made of them.

    With ``traits``, it is a real table, whose number columns will share the field ``data``. Without, it is
    a dict or a bare array (named ``data``), and each name will be a field.

    Number columns of one type may come together as ``grid``, so that wide tables cost nothing per column.
    """

    names: tuple[str, ...]
    rows: int
    #: Values by position in ``names``, for whatever is not in the grid. A dropped column may be absent.
    others: dict[int, Values] = field(default_factory=dict)
    grid: Array | None = None
    #: The position in ``names`` of each column of the grid, ascending.
    grid_columns: Array = field(default_factory=lambda: np.empty(0, np.int64))
    #: What these rows show of each column, as `Trait` bits in uint32.
    traits: Array | None = None
    #: The names as the source spells them, where ``names`` had to differ.
    originals: dict[str, str] = field(default_factory=dict)
    #: For an array in ``names`` whose last axis has names, as a store's field may, those names.
    labels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    #: What the source says of each column, such as its units.
    attrs: Mapping[str, Attrs] = field(default_factory=dict)
    #: The arrays that hold for all rows. The first table of a source, or of each ``member``, carries them.
    constants: Mapping[str, Constant] = field(default_factory=dict)
    #: The source object is this one row, and the values' first axis, of length 1, was added to say so.
    one_row: bool = False
    #: False when the next table goes on with the same object or file, which ``--stack`` makes one row.
    ends_object: bool = True
    #: The HDF5 group that the rows come from, which counts as a source of its own.
    member: str | None = None
    #: The rows at which a segment begins, if the source is a store or a view of one.
    breaks: Array | None = None
    #: Columns may come and go, as the keys of JSON records do. Those that are new end ``names``.
    open_ended: bool = False
    #: It was made from many Python objects, so more like it are better made in processes than in threads.
    holds_gil: bool = False

    #: Lines and rows count from the start of this table: the pipeline adds those of the tables before.
    lines: int = 0
    #: The line of each row, from 1. None if row i is line i + 1, or if the source has no lines.
    line_numbers: Array | None = None
    #: One error for each row left out. Its ``row`` is the number the row would have had.
    skipped: list[DataError] = field(default_factory=list)
    #: The numbers, counted in the same way, of rows of empty cells. Each ends a segment.
    empty_rows: Sequence[int] = ()
    notes: list[Note] = field(default_factory=list)

    #: Every part that the source lists of itself (columns, datasets, members, attributes that change a
    #: meaning), each with the reason to give if it is not stored. One table of a source, or of each
    #: ``member``, carries them, and `read_jobs` warns of those that no column holds.
    contents: Mapping[str, str] = field(default_factory=dict)
    #: For the columns that `h5pack export` wrote, the fields that they came from.
    exported: dict[str, Exported] = field(default_factory=dict)

    @property
    def rules(self) -> Rules:
        """The columns and traits of a real table, as rules for reading the next ones."""
        assert self.traits is not None
        return Rules(self.names, self.traits, self.originals, exported=self.exported)

    @property
    def numbered_rows(self) -> int:
        """How many of the source's row numbers this table uses up."""
        return self.rows + len(self.skipped) + len(self.empty_rows)

    def column(self, position: int) -> Values:
        if position in self.others:
            return self.others[position]
        assert self.grid is not None
        return self.grid[:, int(np.searchsorted(self.grid_columns, position))]

    def reordered(self, order: Array) -> Table:
        """A real table with the values and traits of column ``i`` at ``order[i]``. ``names`` stay."""
        assert self.traits is not None
        places = order[self.grid_columns]
        return replace(
            self,
            others=dict(sorted((int(order[own]), values) for own, values in self.others.items())),
            traits=self.traits[np.argsort(order)],
            grid=None if self.grid is None else self.grid.take(np.argsort(places), axis=1),
            grid_columns=np.sort(places),
        )


class Job(NamedTuple):
    """Work that any thread may do, while the reader goes on to the next."""

    run: Callable[[], Table]
    #: About how much memory the job and its table hold.
    nbytes: int
    #: Plain JSON data from which the reader can go on after this job without reading up to it, if it can.
    bookmark: dict[str, Any] | None = None
