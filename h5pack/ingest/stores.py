"""Rows that come from stores: views as sources, and rows copied with their records for merge and sync."""

from __future__ import annotations

import glob
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from h5pack.files.disks import is_cached
from h5pack.files.listing import Home, Listing, ListingBuilder
from h5pack.files.source import Origin, Source
from h5pack.formats.options import ReadOptions
from h5pack.formats.table import BLOCK_BYTES, Job
from h5pack.ingest.joins.labels import Labels
from h5pack.ingest.recipe import Recipe
from h5pack.ingest.rows import Heading, Result, Rows, Steps
from h5pack.scheduler import Step
from h5pack.schema import Array
from h5pack.storage.existing import Existing, read_origins
from h5pack.storage.ledger import UNKNOWN, Entry, Role, Segments

if TYPE_CHECKING:
    from h5pack.reading.store import Store
    from h5pack.storage.read.planned import Ahead
    from h5pack.storage.write.originals import Original

# Copying is so fast that, with smaller steps, Python's overhead would be a large share of it.
_COPY_BYTES = 2 * BLOCK_BYTES


class ViewOrigin(Origin):
    """Reads a source that is an open store, or a view of one."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def jobs(self, options: ReadOptions) -> Iterator[Job]:
        from h5pack.formats.stores import store_tables
        from h5pack.reading.blocks import scan

        store, read = self._store, store_tables(self._store, options)
        return (Job(partial(read, rows), BLOCK_BYTES) for rows in scan(store, BLOCK_BYTES))


def list_views(views: Sequence[Store]) -> Listing:
    """Stores as sources. Like pipes, they have no size or time by which to know them again."""
    found = ListingBuilder()
    for store in views:
        found.add(Home(named=True, origin=ViewOrigin(store)), store._view.describe(), UNKNOWN, UNKNOWN)
    return found.finish([])


def view_categories(views: Sequence[Store]) -> dict[str, Sequence[str]]:
    """The categories of the first store, so that its codes keep their meaning whichever rows were chosen."""
    if not views:
        return {}
    from h5pack.reading.blocks import categories_of

    return dict(categories_of(views[0]))


def in_source_order(records: Existing, path: str, group: str) -> tuple[Segments, Array | None]:
    """The segments of a store's rows in their sources' order and, if it is shuffled, where each lies."""
    if records.segments is not None:
        return records.segments, None
    origins = read_origins(path, group)
    places = np.lexsort(origins.T[::-1])
    return Segments.of_origins(origins[places]), places


def open_whole(path: str, group: str) -> Store:
    """Open the store in exactly that group, whose name is not taken as a glob."""
    from h5pack.reading.opening import open as open_store

    return open_store(path, group=None if group == "/" else glob.escape(group), cache=False)


class Copier:
    """Reads the rows of an open store's sources, with their places in those sources."""

    def __init__(self, store: Store, records: Existing, leave_out: Collection[str] = ()) -> None:
        from h5pack.reading.blocks import scan

        assert records.segments is not None
        self._store = store
        self._segments = records.segments
        self._constants = records.constants
        self._first_rows = np.append(records.segments.table[:, 0], len(store))
        self._edges = np.array([rows.start for rows in scan(store, _COPY_BYTES)], np.int64)
        self.fields = {each.name: Heading.of(each) for each in records.schema if each.name not in leave_out}
        self._originals = _find_originals(store)
        self._bulk = _find_bulk(store)

    def count_rows(self, files: OldFiles) -> int:
        """How many of the store's rows are from those files."""
        found = files.numbers >= 0
        starts, stops = self._first_row([files.firsts[found], files.numbers[found] + 1])
        return int((stops - starts).sum())

    def _first_row(self, sources: ArrayLike) -> Array:
        """Where the rows of each of those sources start."""
        return np.asarray(self._first_rows[np.searchsorted(self._segments.table[:, 1], sources)])

    def steps(self, sources: range, paths: Sequence[str], finish: Callable[[Rows], Rows]) -> Steps:
        """Steps that read the rows of those sources, which are now called ``paths``, and ``finish`` them."""
        start, stop = self._first_row([sources.start, sources.stop]).tolist()
        inner = self._edges[np.searchsorted(self._edges, start, "right") : np.searchsorted(self._edges, stop)]
        for first, last in pairwise([start, *inner.tolist(), stop] if start < stop else []):
            yield Step(partial(self._copy, first, last, sources.start, paths, finish), _COPY_BYTES)

    def _copy(
        self, first: int, last: int, source: int, paths: Sequence[str], finish: Callable[[Rows], Rows]
    ) -> list[Result]:
        from h5pack.reading.blocks import read_block
        from h5pack.storage.write.originals import Copied

        with self._bulk.lent() if self._is_cold(first, last) else nullcontext():
            block = read_block(self._store, slice(first, last), self.fields)
        places = self._segments.between(first, last).shifted(sources=-source)
        originals = {
            name: Copied(values, self._originals[name], first)
            for name, values in block.items()
            if name in self._originals and isinstance(values, np.ndarray)
        }
        rows = finish(Rows(block, self.fields, places, paths))
        return [Result(rows, constants=self._constants, copied=True, originals=originals)]

    def _is_cold(self, first: int, last: int) -> bool:
        """Whether the part of the file where these rows are likely to lie is out of the page cache."""
        if not self._bulk.uncached:
            return False
        file = next(iter(self._bulk.uncached)).file
        start, stop = (file.size * row // len(self._store) for row in (first, last))
        return start < stop and not is_cached(file.descriptor, range(start, stop))


def _find_bulk(store: Store) -> Ahead:
    """The large datasets to read round the page cache. Not compressed ones, which are read twice."""
    from h5pack.storage.read.planned import Ahead

    files = store._view.files
    [member] = files.members
    if member.manifest is None or member.manifest.tuning.codec.compresses or files.is_remote:
        return Ahead(frozenset())
    datasets = (info for stored in member.fields.values() for info in stored.datasets)
    return Ahead(
        frozenset(info for info in datasets if info.placement and info.nbytes > info.file.size // 64)
    )


def _find_originals(store: Store) -> dict[str, Original]:
    """The fields whose compressed chunks could be copied as they are. A URL's would be fetched twice."""
    from h5pack.storage.read.memory import Memory
    from h5pack.storage.write.originals import Original

    files = store._view.files
    [member] = files.members
    if member.manifest is None or not member.manifest.tuning.codec.compresses or files.is_remote:
        return {}
    codec, memory = member.manifest.tuning.codec, Memory(files.memory)
    return {
        name: Original(stored.datasets[0], name, codec, memory)
        for name, stored in member.fields.items()
        if stored.field.kind in ("array", "datetime") and stored.datasets[0].placement is not None
    }


class OldFiles:
    """The files of a listing that an older store has, and where their entries and rows are in it."""

    def __init__(self, records: Existing, numbers: Array) -> None:
        self.entries = records.entries
        #: For each file, the number of its entry, and of the first of its HDF5 groups. -1 if it has none.
        self.numbers = numbers
        follow_no_group = np.flatnonzero([True, *(entry.role != Role.GROUP for entry in self.entries)])
        self.firsts = follow_no_group[np.searchsorted(follow_no_group, numbers + 1) - 1]

    def entries_of(self, file: int, source: Source) -> list[Entry]:
        """The entries of a file's groups and then its own, with the path, time and stamp that it has now."""
        *groups, own = self.entries[self.firsts[file] : self.numbers[file] + 1]
        groups = [each._replace(path=source.path + each.path.removeprefix(own.path)) for each in groups]
        return [*groups, own._replace(path=source.path, mtime_ns=source.mtime_ns, stamp=source.stamp)]


class KeptRows(OldFiles):
    """Files whose rows are copied from the older store, and not read. Their labels are joined anew."""

    def __init__(self, records: Existing, numbers: Array, copier: Copier) -> None:
        super().__init__(records, numbers)
        self._copier = copier

    def runs(self, first: int) -> list[tuple[int, int]]:
        """From that file on, the runs of files that are neighbours in the store too."""
        kept = first + np.flatnonzero(self.numbers[first:] >= 0)
        follows = (np.diff(kept) == 1) & (self.firsts[kept[1:]] == self.numbers[kept[:-1]] + 1)
        return [(run[0], run[-1] + 1) for run in np.split(kept, np.flatnonzero(~follows) + 1) if len(run)]

    def steps(self, start: int, stop: int, listing: Listing, labels: Labels | None, recipe: Recipe) -> Steps:
        """The steps of one of those runs."""
        entries = [each for file in range(start, stop) for each in self.entries_of(file, listing[file])]
        # Labels are copied if they still hold, as are fields that `h5pack attach` has put in their place.
        block = labels.block if labels else {}
        anew = {name: values for name, values in block.items() if name not in self._copier.fields}

        def label(rows: Rows) -> Rows:
            return replace(labels, block=anew).join(rows, recipe) if labels and anew else rows

        sources = range(self.firsts[start], self.numbers[stop - 1] + 1)
        yield from self._copier.steps(sources, [entry.path for entry in entries], label)
        yield Step.done([Result(entries=entries, files=int(stop - start), copied=True)])
