"""Where a store's rows came from: its sources, and its segments."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import chain, repeat
from typing import NamedTuple

import h5py
import numpy as np

from h5pack.schema import Array
from h5pack.storage import format as layout

UNKNOWN = -1


class Role(IntEnum):
    ROWS = 0
    SKIPPED = 1
    ATTACHED = 2
    #: A group of an HDF5 source. The file's own entry follows those of its groups.
    GROUP = 3


class Entry(NamedTuple):
    """A source as it was when it was read. The CRC is of the bytes on disk, where all were read in order."""

    path: str
    size: int = UNKNOWN
    mtime_ns: int = UNKNOWN
    crc32: int = UNKNOWN
    role: int = Role.ROWS
    #: The `Source.stamp` of a local file.
    stamp: int = UNKNOWN


def member_path(path: str, member: str | None) -> str:
    """What a group of an HDF5 source is called."""
    return path if member is None else f"{path}:{member}"


def file_among(files: Container[str], path: str) -> str | None:
    """The one of these files that a source is, or is a group of."""
    while path and path not in files:
        path = path.rpartition(":/")[0]
    return path or None


def read_entries(group: h5py.Group) -> list[Entry]:
    paths = layout.read_text(group, layout.SOURCE_PATHS).tolist()
    stamps = group[layout.SOURCE_STAMPS][:].tolist() if layout.SOURCE_STAMPS in group else []
    return list(map(Entry, paths, *group[layout.SOURCE_FACTS][:].T.tolist(), chain(stamps, repeat(UNKNOWN))))


@dataclass(frozen=True, eq=False)
class Segments:
    """Unbroken runs of rows. A line of ``table`` is a run's first row, its source, and its row there."""

    table: Array
    #: Whether the first run is a segment of its own, even if its rows follow on from those before.
    begins: bool = False

    @classmethod
    def single(cls, source: int = 0, source_row: int = 0) -> Segments:
        return cls(np.array([[0, source, source_row]], np.int64))

    @classmethod
    def of_origins(cls, origins: Array) -> Segments:
        """The fewest segments for rows given as (source, row there)."""
        starts = np.ones(len(origins), bool)
        starts[1:] = (np.diff(origins, axis=0) != (0, 1)).any(axis=1)
        return cls(np.column_stack([np.flatnonzero(starts), origins[starts]]))

    @classmethod
    def of_breaks(cls, breaks: Array) -> Segments:
        """Consecutive rows of one source, in which a segment begins at each of these rows."""
        firsts = np.union1d(breaks, [0])
        return cls(np.column_stack([firsts, firsts * 0, firsts]), len(firsts) == len(breaks))

    @classmethod
    def joined(cls, parts: Sequence[tuple[Segments, int]]) -> Segments:
        """Segments end to end, each given with its number of rows."""
        tables, rows, following = [], 0, None
        for part, count in parts:
            tables.append(part.lines_after(following) + np.array([rows, 0, 0]))
            rows, following = rows + count, part.origins(np.array([count]))[0].tolist()
        return cls(np.concatenate(tables), parts[0][0].begins)

    def lines_after(self, following: list[int] | None) -> Array:
        """The lines that start a segment, after rows whose last would go on with the origin ``following``."""
        return self.table[1:] if not self.begins and self.table[0, 1:].tolist() == following else self.table

    def take(self, rows: Array) -> Segments:
        """The segments of some of the rows, in order. Each gap ends one."""
        lines = self.table[:, 0].searchsorted(rows, side="right")
        starts = np.flatnonzero((np.diff(rows, prepend=-2) != 1) | (np.diff(lines, prepend=0) != 0))
        return Segments(np.column_stack([starts, self.origins(rows[starts])]), self.begins)

    def origins(self, rows: Array) -> Array:
        """Each row's source, and its row there."""
        lines = self.table.take(np.searchsorted(self.table[:, 0], rows, side="right") - 1, axis=0)
        return np.column_stack([lines[:, 1], lines[:, 2] + rows - lines[:, 0]])

    def find(self, origins: Array, rows: int) -> Array:
        """The row with each of these origins, or -1. The segments hold ``rows``, in their sources' order."""
        starts, sources, firsts = self.table.T
        scale = max(int(firsts.max(initial=0)), int(origins[:, 1].max(initial=0))) + 1
        lines = np.searchsorted(sources * scale + firsts, origins[:, 0] * scale + origins[:, 1], "right") - 1
        found = starts[lines] + origins[:, 1] - firsts[lines]
        inside = (
            (lines >= 0) & (sources[lines] == origins[:, 0]) & (found < np.append(starts[1:], rows)[lines])
        )
        return np.where(inside, found, -1)

    def between(self, start: int, stop: int) -> Segments:
        """The segments of those rows, counted from ``start``."""
        firsts = self.table[:, 0]
        rows = np.append(
            start, firsts[np.searchsorted(firsts, start, "right") : np.searchsorted(firsts, stop)]
        )
        begins = firsts[firsts.searchsorted(start, "right") - 1] == start if start else self.begins
        return Segments(np.column_stack([rows - start, self.origins(rows)]), bool(begins))

    def shifted(self, *, rows: int = 0, sources: int = 0, source_rows: int = 0) -> Segments:
        return replace(self, table=self.table + np.array([rows, sources, source_rows]))
