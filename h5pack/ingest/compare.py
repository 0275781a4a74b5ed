"""``verify --sources``: reading a store's sources again, and comparing every value."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from h5pack.errors import DataError, StoreError, UsageError, quote
from h5pack.files.finding import Listing, find_sources
from h5pack.formats.options import ReadOptions
from h5pack.ingest.destination import group_path
from h5pack.ingest.feed import Feed
from h5pack.ingest.options import Options
from h5pack.ingest.plan import Plan, read_options
from h5pack.ingest.planning import complete_plan
from h5pack.ingest.recipe import Recipe
from h5pack.ingest.shuffle import shuffled_positions
from h5pack.parallel import Workers
from h5pack.reading.blocks import read_block
from h5pack.reading.opening import open as open_store
from h5pack.reading.store import Store
from h5pack.schema import Array, Coded, Ragged, Values
from h5pack.storage.existing import Existing, inspect
from h5pack.storage.ledger import Entry, Role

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
        raise StoreError(f"{path} was not converted from files, so it has no sources to compare with")
    options = Options(
        (path,), path, on_error="skip-row" if manifest.skipped_rows else "stop", trust_pickle=trust_pickle
    )
    positions = (
        None if manifest.shuffle_seed is None else shuffled_positions(manifest.rows, manifest.shuffle_seed)
    )
    ends = [*manifest.runs[1:], {"first_source": len(existing.entries), "first_row": manifest.rows}]
    differences = [
        f"the first {n:,} rows were not converted from files" for n in [manifest.runs[0]["first_row"]] if n
    ]
    with (
        Workers(workers) as pool,
        open_store(path, group=None if where == "/" else glob.escape(where)) as store,
    ):
        for run, end in zip(manifest.runs, ends, strict=True):
            recipe = Recipe.parse(run["recipe"])
            if recipe.transform is not None:
                if transform is None:
                    raise UsageError(f"the store was made with --transform {recipe.transform}; give it again")
                file, _, function = transform.rpartition(":")
                recipe = replace(
                    recipe,
                    transform=f"{os.path.abspath(file)}:{function}" if os.path.isfile(file) else transform,
                )
            entries = existing.entries[run["first_source"] : end["first_source"]]
            rows = range(run["first_row"], end["first_row"])
            if not rows and all(entry.role != Role.ROWS for entry in entries):
                continue  # an empty share, or an append that skipped every file
            try:
                with _inside(run["folder"]):
                    plan = _plan_again(options, recipe, run, entries, existing)
                    for difference in _compare_run(plan, pool, store, rows, positions):
                        differences.append(difference)
                        if len(differences) >= _MAX_DIFFERENCES:
                            return [*differences, "and perhaps more"]
            except DataError as error:
                differences.append(str(error))
    return differences


@contextmanager
def _inside(folder: str) -> Iterator[None]:
    """Relative paths mean what they meant to the conversion, if its folder is still there."""
    here = os.getcwd()
    os.chdir(folder if os.path.isdir(folder) else here)
    try:
        yield
    finally:
        os.chdir(here)


def _plan_again(
    options: Options, recipe: Recipe, run: dict[str, Any], entries: list[Entry], store: Existing
) -> Plan:
    listing = _find_again(
        [entry for entry in entries if entry.role == Role.ROWS], read_options(recipe, options)
    )
    attached, rest = {}, [entry for entry in entries if entry.role == Role.ATTACHED]
    for name, files in run["attached"].items():
        attached[name], rest = _find_again(rest[:files], ReadOptions()), rest[files:]
    return complete_plan(Plan(options, recipe, listing, model=store), attached)


def _find_again(entries: list[Entry], options: ReadOptions) -> Listing:
    """Exactly these files, in this order. A member of an archive is found through the archive."""
    arguments: dict[str, None] = {}
    for entry in entries:
        if entry.size < 0 and "://" not in entry.path:
            raise DataError(
                "these rows came from a pipe or from Python, and cannot be read again", path=entry.path
            )
        holder = entry.path
        while holder and not os.path.exists(holder):
            holder = os.path.dirname(holder)
        arguments[holder if os.path.isfile(holder) else entry.path] = None
    listing = find_sources(list(arguments), options)
    numbers = {path: number for number, path in enumerate(listing.paths())}
    for entry in entries:
        if entry.path not in numbers:
            raise DataError("it is no longer there", path=entry.path)
    return listing.take(np.array([numbers[entry.path] for entry in entries], np.int64))


def _compare_run(
    plan: Plan, workers: Workers, store: Store, rows: range, positions: Array | None
) -> Iterator[str]:
    assert plan.model is not None and plan.model.manifest is not None
    start = rows.start
    with closing(Feed(plan, workers, plan.model.manifest.schema).pieces()) as pieces:
        for piece in pieces:
            if piece.error is not None:
                raise piece.error
            own, start = slice(start, start + piece.rows), start + piece.rows
            if not piece.rows or start > rows.stop:
                continue
            stored = read_block(store, own if positions is None else positions[own])
            for name, values in piece.block.items():
                if (row := _first_difference(values, stored[name])) is not None:
                    there = own.start + row if positions is None else positions[own.start + row]
                    yield str(
                        piece.locate(
                            DataError(f"field {quote(name)} differs from the store's row {there}", row=row)
                        )
                    )
    if start != rows.stop:
        yield f"the sources give {start - rows.start:,} rows where the store has {len(rows):,}"


def _first_difference(ours: Values, theirs: Values) -> int | None:
    if isinstance(ours, np.ndarray):
        differs = _differ(ours, np.asarray(theirs))
        return int(differs.argmax()) if differs.any() else None
    if isinstance(ours, Ragged) and isinstance(theirs, Ragged):
        if not np.array_equal(ours.offsets, theirs.offsets):
            return int((ours.lengths != theirs.lengths).argmax())
        element = _first_difference(ours.values, theirs.values)
        return None if element is None else int(np.searchsorted(ours.offsets, element, "right")) - 1
    assert isinstance(ours, Coded)
    pairs = zip(ours.tolist(), theirs.tolist(), strict=True)
    return next((row for row, (one, other) in enumerate(pairs) if one != other), None)


def _differ(one: Array, other: Array) -> Array:
    """For each row. Missing equals missing."""
    differs = (one != other) & ((one == one) | (other == other))
    return np.asarray(differs.any(axis=tuple(range(1, differs.ndim))))
