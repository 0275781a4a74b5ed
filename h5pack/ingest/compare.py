"""``verify --sources``: reading a store's sources again, and comparing every value."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from h5pack.errors import DataError, StoreError, UsageError, quote
from h5pack.files.listing import Listing, ListingBuilder
from h5pack.files.urls import redact
from h5pack.formats.options import ReadOptions
from h5pack.ingest.destination import group_path
from h5pack.ingest.fields.transform import Transform
from h5pack.ingest.first_rows import with_rules
from h5pack.ingest.identity import is_file
from h5pack.ingest.loop import Sink, read_rows
from h5pack.ingest.new_field import plan_addition, rows_of_files
from h5pack.ingest.options import Options
from h5pack.ingest.plan import Joins, Plan, read_options
from h5pack.ingest.planning import with_samples
from h5pack.ingest.recipe import Recipe
from h5pack.ingest.rows import Result
from h5pack.ingest.search import find_readable
from h5pack.ingest.shuffle import shuffled_positions
from h5pack.ingest.side_inputs import side_plan, with_joins, with_pairs
from h5pack.ingest.stores import open_whole
from h5pack.ingest.summary import Collector
from h5pack.reading.blocks import read_block
from h5pack.reading.store import Store
from h5pack.scheduler import Scheduler
from h5pack.schema import Array, first_difference
from h5pack.storage.existing import Existing, inspect
from h5pack.storage.history import Run
from h5pack.storage.ledger import Entry, Role
from h5pack.system import spell

_MAX_DIFFERENCES = 20


def compare_sources(
    path: str,
    group: str | None,
    *,
    transform: str | None = None,
    trust_pickle: bool = False,
    workers: int | None = None,
) -> list[str]:
    """How the store differs from what its sources give today. Empty if every value is equal."""
    where = group_path(group)
    existing = inspect(path, where, with_ledger=True)
    manifest = existing.manifest
    if manifest is None or not manifest.runs:
        raise StoreError(f"{redact(path)} was not converted from files, so it has no sources to compare with")
    on_error, seed = "skip-row" if manifest.skipped_rows else "stop", manifest.shuffle_seed
    options = Options((path,), path, on_error=on_error, trust_pickle=trust_pickle)
    positions = None if seed is None else shuffled_positions(manifest.rows, seed)
    first = manifest.runs[0].first_row
    differences = [f"the first {first:,} rows were not converted from files"] if first else []
    with Scheduler(workers) as scheduler, open_whole(path, where) as store:
        for run, numbers, rows in existing.runs():
            recipe = _with_transform(Recipe.parse(run.recipe), transform)
            entries = existing.entries[numbers.start : numbers.stop]
            if rows or any(entry.role == Role.ROWS for entry in entries):  # else it skipped every file
                with _reporting(differences), _inside(run.folder):
                    comparison = _Comparison(store, rows, positions, differences)
                    comparison.read(_plan_again(options, recipe, run, entries, existing), scheduler)
        for name, added in manifest.added.items():
            if added.source is not None:
                with _reporting(differences), _inside(added.folder):
                    files = list(rows_of_files(existing, path, where, added.rows))
                    plan = plan_addition(name, added, options, existing, files)
                    recipe = replace(plan.recipe, max_rows=added.rows)  # the source may have grown
                    places = positions if added.in_source_order else None
                    comparison = _Comparison(store, range(added.rows), places, differences)
                    comparison.read(replace(plan, recipe=recipe, schema=(manifest.field(name),)), scheduler)
    if len(differences) >= _MAX_DIFFERENCES:
        differences[_MAX_DIFFERENCES:] = ["and perhaps more"]
    return differences


def _with_transform(recipe: Recipe, transform: str | None) -> Recipe:
    if recipe.transform is None:
        return recipe
    if transform is None:
        raise UsageError(f"the store was made with --transform {recipe.transform}; give it again")
    file, _, function = transform.rpartition(":")
    file = spell(file)
    return replace(
        recipe, transform=f"{spell(os.path.abspath(file))}:{function}" if os.path.isfile(file) else transform
    )


@contextmanager
def _reporting(differences: list[str]) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        differences.append(str(error))


@contextmanager
def _inside(folder: str) -> Iterator[None]:
    """Relative paths mean what they meant to the conversion, if its folder is still there."""
    here = os.getcwd()
    os.chdir(folder if os.path.isdir(folder) else here)
    try:
        yield
    finally:
        os.chdir(here)


def _plan_again(options: Options, recipe: Recipe, run: Run, entries: list[Entry], store: Existing) -> Plan:
    added = store.manifest.added if store.manifest else {}
    attached, rest = {}, [entry for entry in entries if entry.role == Role.ATTACHED]
    for name, files in run.attached.items():
        if not (name in added and run.first_row < added[name].rows):  # else `attach` has replaced its values
            attached[name] = side_plan(options, recipe, _find_again(rest[:files], ReadOptions()))
        del rest[:files]
    plan = Plan(
        options,
        recipe,
        _find_again([entry for entry in entries if entry.role == Role.ROWS], read_options(recipe, options)),
        transform=None if recipe.transform is None else Transform(recipe.transform),
        joins=Joins(run.partitions, attached=attached),
        schema=tuple(each for each in store.schema if each.name in attached or each.name not in added),
        model=store,
    )
    return with_rules(with_joins(with_pairs(with_samples(plan))))


def _find_again(entries: list[Entry], options: ReadOptions) -> Listing:
    """Exactly these files, in this order. A member of an archive is found through the archive."""
    if not entries:
        return ListingBuilder().finish([])
    arguments: dict[str, None] = {}
    archives = set()
    for entry in entries:
        if not is_file(entry):
            raise DataError(
                "these rows came from a pipe or from Python, and cannot be read again", path=entry.path
            )
        holder = entry.path
        while holder and not os.path.exists(holder):
            holder = holder.rpartition("/")[0]
        arguments[holder if os.path.isfile(holder) else entry.path] = None
        if entry.path not in arguments:
            archives.add(holder)
    # The filters have done their work, but only --include makes an archive give members of unknown kinds.
    include = (*options.include, *map(glob.escape, arguments)) if archives and options.include else ()
    listing = find_readable(list(arguments), replace(options, include=include, exclude=()), opened=archives)
    numbers = {path: number for number, path in enumerate(listing.paths())}
    for entry in entries:
        if entry.path not in numbers:
            raise DataError("it is no longer there", path=entry.path)
    return listing.take(np.array([numbers[entry.path] for entry in entries], np.int64))


class _Comparison(Sink):
    """Adds to ``differences`` where the rows that it takes are not those ``rows`` of the store."""

    def __init__(self, store: Store, rows: range, positions: Array | None, differences: list[str]) -> None:
        self._store = store
        self._rows = rows
        self._positions = positions
        self._differences = differences
        self._known = len(differences)
        self._next = rows.start

    def read(self, plan: Plan, scheduler: Scheduler) -> None:
        read_rows(plan, self, scheduler, Collector())
        if (given := self._next - self._rows.start) != len(self._rows) and not self.full:
            self._differences.append(
                f"the sources give {given:,} rows where the store has {len(self._rows):,}"
            )

    def take(self, result: Result) -> None:
        rows, positions = result.rows, self._positions
        own = slice(self._next, self._next + len(rows))
        self._next = own.stop
        if not len(rows) or own.stop > self._rows.stop:
            return
        stored = read_block(self._store, own if positions is None else positions[own], rows.block)
        for name in rows.block:
            if (row := first_difference(rows.block[name], stored[name])) is not None:
                there = own.start + row if positions is None else positions[own.start + row]
                error = DataError(f"field {quote(name)} differs from the store's row {there}", row=row)
                self._differences.append(str(rows.locate(error)))
        self.full = len(self._differences) >= _MAX_DIFFERENCES

    def restart(self, plan: Plan) -> None:
        self._next = self._rows.start
        del self._differences[self._known :]
