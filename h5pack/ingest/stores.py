"""Rows that come from stores: views as sources, and rows copied with their records for merge and sync."""

from __future__ import annotations

import glob
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from h5pack.files.listing import Home, Listing, ListingBuilder
from h5pack.files.source import Origin
from h5pack.formats.options import ReadOptions
from h5pack.formats.table import BLOCK_BYTES, Job, Table
from h5pack.ingest.joins.labels import Labels
from h5pack.ingest.joins.paths import add_fields, key_of
from h5pack.ingest.recipe import Recipe
from h5pack.ingest.rows import Heading, Result, Rows, Steps
from h5pack.scheduler import Step
from h5pack.schema import Array
from h5pack.storage.existing import Existing
from h5pack.storage.ledger import UNKNOWN, Entry

if TYPE_CHECKING:
    from h5pack.reading.store import Store
    from h5pack.storage.write.originals import Original

# Copying takes so little time that a step's Python would show with less.
_COPY_BYTES = 2 * BLOCK_BYTES


class ViewOrigin(Origin):
    """Reads a source that is an open store, or a view of one."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def jobs(self, options: ReadOptions) -> Iterator[Job]:
        from h5pack.reading.blocks import read_block, scan, schema_of

        store, schema = self._store, schema_of(self._store)
        names = tuple(field.original or field.name for field in schema)
        dropped = {position for position, target in options.declared(names).items() if target is None}
        wanted = {position: field.name for position, field in enumerate(schema) if position not in dropped}
        labels = {names[position]: field.columns for position, field in enumerate(schema) if field.columns}

        def read(rows: slice) -> Table:
            block = read_block(store, rows, wanted.values())
            others = {position: block[name] for position, name in wanted.items()}
            return Table(
                names, rows.stop - rows.start, others, labels=labels, ends_object=rows.stop == len(store)
            )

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
        self._first_rows = np.append(records.segments.table[:, 0], len(store))
        self._edges = np.array([rows.start for rows in scan(store, _COPY_BYTES)], np.int64)
        self._headings = {
            field.name: Heading(field.columns, field.original)
            for field in records.schema
            if field.name not in leave_out
        }
        self._originals = _find_originals(store)

    def steps(self, sources: range, paths: Sequence[str], finish: Callable[[Rows], Rows]) -> Steps:
        """Steps that read the rows of those sources, which are now called ``paths``, and ``finish`` them."""
        lines = np.searchsorted(self._segments.table[:, 1], [sources.start, sources.stop])
        start, stop = self._first_rows[lines].tolist()
        inner = self._edges[np.searchsorted(self._edges, start, "right") : np.searchsorted(self._edges, stop)]
        for first, last in pairwise([start, *inner.tolist(), stop] if start < stop else []):
            yield Step(partial(self._copy, first, last, sources.start, paths, finish), _COPY_BYTES)

    def _copy(
        self, first: int, last: int, source: int, paths: Sequence[str], finish: Callable[[Rows], Rows]
    ) -> list[Result]:
        from h5pack.reading.blocks import read_block
        from h5pack.storage.write.originals import Copied

        block = read_block(self._store, slice(first, last), self._headings)
        places = self._segments.between(first, last).shifted(sources=-source)
        originals = {
            name: Copied(values, self._originals[name], first)
            for name, values in block.items()
            if name in self._originals and isinstance(values, np.ndarray)
        }
        return [Result(finish(Rows(block, self._headings, places, paths)), copied=True, originals=originals)]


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


@dataclass(frozen=True, eq=False)
class KeptRows:
    """The files of a listing whose rows an older store has. Their labels are joined anew."""

    copier: Copier
    entries: Sequence[Entry]
    #: For each file, the number of its entry, and of the first of its HDF5 groups. -1 if it is not kept.
    numbers: Array
    firsts: Array
    #: The fields among the copied ones that `h5pack attach` added.
    added: list[str]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # worker processes only read sources

    def runs(self, first: int) -> list[tuple[int, int]]:
        """From that file on, the runs of files that are neighbours in the store too."""
        kept = first + np.flatnonzero(self.numbers[first:] >= 0)
        follows = (np.diff(kept) == 1) & (self.firsts[kept[1:]] == self.numbers[kept[:-1]] + 1)
        return [(run[0], run[-1] + 1) for run in np.split(kept, np.flatnonzero(~follows) + 1) if len(run)]

    def steps(self, start: int, stop: int, listing: Listing, recipe: Recipe, labels: Labels | None) -> Steps:
        """The steps of one of those runs."""
        entries: list[Entry] = []
        files: list[str] = []
        for file, source in enumerate(listing[start:stop], start):
            *groups, own = self.entries[self.firsts[file] : self.numbers[file] + 1]
            entries += [each._replace(path=source.path + each.path.removeprefix(own.path)) for each in groups]
            entries.append(own._replace(path=source.path, mtime_ns=source.mtime_ns))
            files += [source.path] * (len(groups) + 1)

        def label(rows: Rows) -> Rows:
            if labels is None:
                return rows
            keys = [key_of(files[number], recipe.sample_key) for number in rows.segments.table[:, 1].tolist()]
            joined = {name: values for name, values in labels.of(keys).items() if name not in self.added}
            return add_fields(rows, [joined], recipe)

        sources = range(self.firsts[start], self.numbers[stop - 1] + 1)
        yield from self.copier.steps(sources, [entry.path for entry in entries], label)
        yield Step.done([Result(entries=entries, files=int(stop - start), copied=True)])
