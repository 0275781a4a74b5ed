"""Where each row came from: a store's own record of that, or else the group or file that holds it."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from h5pack.errors import StoreError
from h5pack.reading.readers import Column, Varying, open_dataset, read_all
from h5pack.schema import Array, Text
from h5pack.storage import format as layout
from h5pack.storage.ledger import Segments
from h5pack.storage.moves import first_path
from h5pack.storage.read.catalog import Member
from h5pack.storage.read.datasets import DatasetInfo
from h5pack.storage.read.lazy import lazy
from h5pack.storage.read.memory import Memory
from h5pack.storage.read.runs import read_by_piece


class Origins:
    """Finds each row's source. Sources are numbered through all members, and read when first needed."""

    def __init__(self, members: Sequence[Member], bounds: Array, *, verify: bool) -> None:
        self._members = members
        self._bounds = bounds
        self._verify = verify
        self._memory = Memory()
        self._one_file = len({member.file for member in members}) == 1
        self._paths: dict[int, Column] = {}
        self._shuffled: dict[int, Column] = {}
        counts = [1] * len(members)
        for number, member in enumerate(members):
            if member.manifest is not None:
                datasets = [
                    _record(member, f"{layout.SOURCE_PATHS}/{part}") for part in ("values", "offsets")
                ]
                self._paths[number] = Varying(
                    datasets, layout.SOURCE_PATHS, Text, self._memory, verify=verify
                )
                counts[number] = self._paths[number].rows
                if member.manifest.shuffle_seed is not None:
                    self._shuffled[number] = self._open(member, layout.ORIGINS)
                    if self._shuffled[number].rows != member.rows:
                        raise _damaged(member)
        self._source_bounds = np.cumsum([0, *counts])

    def _open(self, member: Member, record: str) -> Column:
        return open_dataset(_record(member, record), record, 0, self._memory, verify=self._verify)

    @lazy
    def _segments(self) -> Segments:
        """The segments of all members. A shuffled store, or another program's group, is one segment."""
        table = np.column_stack(
            [self._bounds[:-1], self._source_bounds[:-1], np.zeros(len(self._members), int)]
        )
        plain = np.diff(self._bounds) > 0
        tables = []
        for number in self._paths.keys() - self._shuffled.keys():
            member = self._members[number]
            if member.rows:
                own = read_all(self._open(member, layout.SEGMENTS))
                if own.shape[1:] != (3,) or not len(own) or own[0, 0] or own[-1, 0] >= member.rows:
                    raise _damaged(member)
                known = 0 <= own[:, 1].min() <= own[:, 1].max() < self._paths[number].rows
                if not known or (np.diff(own[:, 0]) <= 0).any():
                    raise _damaged(member)
                tables.append(own + table[number])
                plain[number] = False
        table = np.concatenate([table[plain], *tables])
        return Segments(table[table[:, 0].argsort(kind="stable")])

    def segments(self, *, at_gaps: bool) -> Array:
        """The first row of each segment. A source that continues in the next ``--part`` stays one."""
        table = self._segments.table
        joined = np.zeros(len(table), bool)
        if not at_gaps:  # a source goes on after rows that were skipped
            rows, sources, source_rows = np.diff(table, axis=0).T
            joined[1:] = (sources == 0) & (source_rows > rows)
        shares = [
            n
            for n, member in enumerate(self._members)
            if member.manifest and member.manifest.part and member.rows
        ]
        for line in table[:, 0].searchsorted(self._bounds[shares[1:]]).tolist():
            before, after = table[line - 1 : line + 1]
            same = len(set(self.names(np.array([before[1], after[1]])))) == 1
            joined[line] = same and after[2] - before[2] == after[0] - before[0]
        return np.asarray(table[~joined, 0])

    @property
    def shuffled(self) -> bool:
        return bool(self._shuffled)

    @property
    def moved_in(self) -> str | None:
        """A source in which a sync has moved rows, if there is one."""
        manifests = (member.manifest for member in self._members)
        return next((each.moved_in for each in manifests if each and each.moved_in), None)

    def find(self, rows: Array) -> tuple[Array, Array]:
        """The number of each row's source, and its row there."""
        found = self._segments.origins(rows)
        for number, column in self._shuffled.items():
            inside = (rows >= self._bounds[number]) & (rows < self._bounds[number + 1])
            found[inside] = column.read(rows[inside] - self._bounds[number], None, False)
            found[inside, 0] += self._source_bounds[number]
        return found[:, 0], found[:, 1]

    def names(self, sources: Array) -> Array:
        """What `Store.locate` calls each of these sources."""
        distinct, inverse = np.unique(sources, return_inverse=True)
        if not len(distinct):
            return np.empty(0, object)

        def read(number: int, _: Array, within: Array) -> Array:
            paths = self._paths[number].read(within, None, False).tolist() if number in self._paths else [""]
            return np.array([path or self._name(self._members[number]) for path in paths], object)

        return np.asarray(read_by_piece(self._source_bounds, distinct, read)[inverse])

    def lasting_names(self) -> list[str]:
        """For each source, a name that depends neither on how its file was opened nor on the other files."""
        return [_first_path(member, path) or _base_name(member) for _, member, path in self._recorded()]

    def identities(self) -> Iterator[str]:
        """For each source, a text that neither an append nor a sync changes.

        Each piece of a source that was written in several counts its rows from 0, so each gets its own. A
        record without rows, as of a file that was skipped, is no piece: a sync would remove it.
        """
        with_rows, pieces = set(self._segments.table[:, 1].tolist()), Counter[tuple[int, str]]()
        for source, (number, member, path) in enumerate(self._recorded()):
            name = _first_path(member, path) if member.manifest else _base_name(member)
            yield f"{pieces[number, path]} {name}"
            if source in with_rows or number in self._shuffled:
                pieces[number, path] += 1

    def _recorded(self) -> Iterator[tuple[int, Member, str]]:
        """For each source: its member's number, that member, and its path, which is empty if it has none."""
        for number, member in enumerate(self._members):
            for path in read_all(self._paths[number]).tolist() if number in self._paths else [""]:
                yield number, member, path

    def _name(self, member: Member) -> str:
        return member.path[1:] if self._one_file and member.path != "/" else member.place


def _first_path(member: Member, path: str) -> str:
    return first_path(path, member.manifest.moves) if member.manifest and path else path


def _base_name(member: Member) -> str:
    return f"{os.path.basename(member.file.path)}:{member.path}"


def _record(member: Member, path: str) -> DatasetInfo:
    if path not in member.records:
        raise _damaged(member)
    return member.records[path]


def _damaged(member: Member) -> StoreError:
    return StoreError(
        f"{member.place}: the record of where its rows came from is damaged; convert the sources again"
    )
