"""Where a store's rows came from: its sources, and its segments."""

from __future__ import annotations

from dataclasses import dataclass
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


def read_entries(group: h5py.Group) -> list[Entry]:
    paths = layout.read_text(group, layout.SOURCE_PATHS).tolist()
    stamps = group[layout.SOURCE_STAMPS][:].tolist() if layout.SOURCE_STAMPS in group else []
    return list(map(Entry, paths, *group[layout.SOURCE_FACTS][:].T.tolist(), chain(stamps, repeat(UNKNOWN))))


@dataclass(frozen=True, eq=False)
class Segments:
    """Unbroken runs of rows. A line of ``table`` is a run's first row, its source, and its row there."""

    table: Array

    @classmethod
    def single(cls, source: int = 0, source_row: int = 0) -> Segments:
        return cls(np.array([[0, source, source_row]], np.int64))

    @classmethod
    def of_origins(cls, origins: Array) -> Segments:
        """The fewest segments for rows given as (source, row there)."""
        starts = np.ones(len(origins), bool)
        starts[1:] = (np.diff(origins, axis=0) != (0, 1)).any(axis=1)
        return cls(np.column_stack([np.flatnonzero(starts), origins[starts]]))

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
        return Segments(np.column_stack([rows - start, self.origins(rows)]))

    def shifted(self, *, rows: int = 0, sources: int = 0, source_rows: int = 0) -> Segments:
        return Segments(self.table + np.array([rows, sources, source_rows]))
