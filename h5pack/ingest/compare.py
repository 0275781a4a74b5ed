"""``verify --sources``: reading a store's sources again, and comparing every value."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from h5pack.errors import DataError, StoreError, UsageError, quote
from h5pack.files.listing import Listing
from h5pack.files.urls import redact
from h5pack.formats.options import ReadOptions
from h5pack.ingest.destination import group_path
from h5pack.ingest.fields.transform import Transform
from h5pack.ingest.identity import is_file
from h5pack.ingest.options import Options
from h5pack.ingest.plan import Plan, read_options, with_joins, with_rules, with_samples
from h5pack.ingest.recipe import Recipe
from h5pack.ingest.rows import Result
from h5pack.ingest.run import Enough, Run
from h5pack.ingest.search import find_readable
from h5pack.ingest.shuffle import shuffled_positions
from h5pack.ingest.stores import open_whole
from h5pack.reading.blocks import read_block
from h5pack.reading.store import Store
from h5pack.scheduler import Scheduler
from h5pack.schema import Array, first_difference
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
        raise StoreError(f"{redact(path)} was not converted from files, so it has no sources to compare with")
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
    with Scheduler(workers) as scheduler, open_whole(path, where) as store:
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
                continue  # an empty part, or an append that skipped every file
            try:
                with _inside(run["folder"]):
                    plan = _plan_again(options, recipe, run, entries, existing)
                    _compare_run(Run(plan, scheduler), store, rows, positions, differences)
            except DataError as error:
                differences.append(str(error))
            if len(differences) >= _MAX_DIFFERENCES:
                return [*differences[:_MAX_DIFFERENCES], "and perhaps more"]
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
    attachments, rest = {}, [entry for entry in entries if entry.role == Role.ATTACHED]
    for name, files in run["attached"].items():
        attachments[name] = Plan(
            replace(options, on_error="stop"), Recipe(na=recipe.na), _find_again(rest[:files], ReadOptions())
        )
        rest = rest[files:]
    added = set(store.manifest.added if store.manifest else ())
    plan = Plan(
        options,
        recipe,
        listing,
        schema=tuple(each for each in store.schema if each.name in attachments or each.name not in added),
        model=store,
        reading_version=run.get("reading", 1),
        transform=None if recipe.transform is None else Transform(recipe.transform),
        partitions=run.get("partitions", {}),
        attachments=attachments,
    )
    return with_rules(with_joins(with_samples(plan)))


def _find_again(entries: list[Entry], options: ReadOptions) -> Listing:
    """Exactly these files, in this order. A member of an archive is found through the archive."""
    arguments: dict[str, None] = {}
    for entry in entries:
        if not is_file(entry):
            raise DataError(
                "these rows came from a pipe or from Python, and cannot be read again", path=entry.path
            )
        holder = entry.path
        while holder and not os.path.exists(holder):
            holder = os.path.dirname(holder)
        arguments[holder if os.path.isfile(holder) else entry.path] = None
    # The filters have done their work, but only --include makes an archive give members of unknown kinds.
    in_archives = any(entry.path not in arguments for entry in entries)
    include = (
        (*options.include, *(glob.escape(each) for each in arguments))
        if in_archives and options.include
        else ()
    )
    listing = find_readable(list(arguments), replace(options, include=include, exclude=()))
    numbers = {path: number for number, path in enumerate(listing.paths())}
    for entry in entries:
        if entry.path not in numbers:
            raise DataError("it is no longer there", path=entry.path)
    return listing.take(np.array([numbers[entry.path] for entry in entries], np.int64))


def _compare_run(
    run: Run, store: Store, rows: range, positions: Array | None, differences: list[str]
) -> None:
    """Add to ``differences`` where a run's rows are not those ``rows`` of the store."""
    start = rows.start

    def compare(result: Result) -> None:
        nonlocal start
        if result.error is not None:
            raise result.error
        own, start = slice(start, start + len(result.rows)), start + len(result.rows)
        if own.start == own.stop or start > rows.stop:
            return
        stored = read_block(store, own if positions is None else positions[own], result.rows.block)
        for name, values in result.rows.block.items():
            if (row := first_difference(values, stored[name])) is not None:
                there = own.start + row if positions is None else positions[own.start + row]
                error = DataError(f"field {quote(name)} differs from the store's row {there}", row=row)
                differences.append(str(result.rows.locate(error)))
        if len(differences) >= _MAX_DIFFERENCES:
            raise Enough

    run.each(compare)
    if start != rows.stop:
        differences.append(f"the sources give {start - rows.start:,} rows where the store has {len(rows):,}")
