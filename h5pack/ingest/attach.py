"""`h5pack.attach`: new fields for a store's rows, written in place."""

from __future__ import annotations

import copy
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from h5pack.errors import DataError, StoreError, UsageError, quote, quote_some
from h5pack.files.urls import redact
from h5pack.formats.objects.values import as_values
from h5pack.formats.table import BLOCK_BYTES
from h5pack.ingest.commit import Commit
from h5pack.ingest.destination import Destination, group_path, open_destination
from h5pack.ingest.fields.cast import cast_fields
from h5pack.ingest.fields.fit import Fitter
from h5pack.ingest.fields.single import SingleField
from h5pack.ingest.loop import Sink, read_rows
from h5pack.ingest.options import Options, Path
from h5pack.ingest.plan import Plan
from h5pack.ingest.planning import attached_plan
from h5pack.ingest.recipe import Recipe, as_path, parse_pairs
from h5pack.ingest.rows import Result, Rows
from h5pack.ingest.search import find_readable
from h5pack.ingest.summary import Observer, summarize
from h5pack.scheduler import DEFAULT_MEMORY, Scheduler
from h5pack.schema import copy_values, field_names
from h5pack.signals import relaying_signals
from h5pack.storage.existing import inspect
from h5pack.storage.format import Manifest
from h5pack.storage.history import Addition
from h5pack.storage.ledger import Entry, Role, Segments


def attach(
    path: Path,
    fields: Mapping[str, Any],
    *,
    group: str | None = None,
    overwrite: bool = False,
    dtype: Any = None,
    workers: int | None = None,
    memory: str | int = DEFAULT_MEMORY,
) -> dict[str, Any]:
    """Add fields to a store, row for row, in place, all or nothing. Returns the summary of ``--json``.

    For each name, a path is a source as `convert` takes it, an array or list is the rows, and an iterator
    gives them block by block. ``overwrite`` lets a field be replaced. ``dtype`` is a type, or a dict of them.
    """
    flags = {"to_group": group, "dtype": dtype, "workers": workers, "memory": memory}
    return run_attach(path, fields, flags, Observer(), overwrite=overwrite)


def run_attach(
    path: Path, fields: Mapping[str, Any], flags: Mapping[str, Any], observer: Observer, *, overwrite: bool
) -> dict[str, Any]:
    began = time.monotonic()
    if not isinstance(fields, Mapping) or not fields:
        raise UsageError('name the new fields and their rows, as in {"emb": array}')
    for name, safe in zip(fields, field_names(map(str, fields)), strict=True):
        if name != safe:
            raise UsageError(f"{name!r} cannot name a field, as HDF5 cannot hold it")
    types = parse_pairs(flags.get("dtype") or (), "dtype")
    types = tuple((name, to) for given, to in types for name in ([given] if given else fields))
    options = Options.parse([as_path(path, "the store")], path, {**flags, "dtype": types, "sync": True})
    if not os.path.isfile(options.output) or not inspect(options.output, group_path(options.to_group)).schema:
        raise StoreError(f"there is no local store at {redact(options.output)}; --group names one in a group")
    with (
        relaying_signals(),
        Scheduler(options.workers, options.memory) as scheduler,
        open_destination(options) as destination,
    ):
        manifest = _check(destination, fields, options.recipe, overwrite=overwrite)
        with closing(Commit(destination, scheduler, observer, in_place=True)) as commit:
            commit.start(copy.deepcopy(manifest))
            for name, source in fields.items():
                _write_field(name, source, options, commit, scheduler, observer)
            manifest = commit.finish()
        nbytes = os.path.getsize(destination.path)
    facts = {"attached": list(fields), "bytes": nbytes, "seconds": time.monotonic() - began}
    return summarize(options.output, manifest, observer, **facts)


def _check(
    destination: Destination, fields: Mapping[str, Any], recipe: Recipe, *, overwrite: bool
) -> Manifest:
    store = destination.store
    assert store is not None and store.manifest is not None
    own = {field.name for field in store.schema}
    for name in fields:
        if name in store.contents and not (overwrite and name in own):
            remedy = "--overwrite replaces it" if name in own else "choose another name"
            raise StoreError(f"{destination.place} has {quote(name)} already; {remedy}")
    for name, _ in recipe.targets:
        if name not in fields:
            raise UsageError(f"--dtype: {quote(name)} is not one of the new fields, {quote_some(fields)}")
    return store.manifest


def plan_addition(name: str, addition: Addition, options: Options) -> Plan:
    """The plan that reads the values of an added field from its source."""
    recipe = Recipe.parse(addition.flags)
    listing = find_readable([str(addition.source)], ignore={os.path.realpath(options.output)})
    own = Plan(
        options, Recipe(layout="concat"), listing, single=SingleField(name, recipe), notes=listing.notes
    )
    return attached_plan(own, name, recipe)


def _write_field(
    name: str, source: Any, options: Options, commit: Commit, scheduler: Scheduler, observer: Observer
) -> None:
    rows = commit.manifest.rows
    if isinstance(source, str | os.PathLike):
        addition = Addition(os.fspath(source), os.getcwd(), options.recipe.to_json(), rows)
        plan = plan_addition(name, addition, options)
        observer.note(*plan.notes)
        field = _NewField(
            replace(addition, source=None if plan.has_pipe else redact(os.fspath(source))), commit
        )
        read_rows(plan, field, scheduler, observer)
    else:
        field, fitter = _NewField(Addition(rows=rows), commit), Fitter(None, frozen=True, skip=False)
        for block in filter(None, _python_blocks(name, source)):
            field.take(Result(fitter.fit(cast_fields(block, options.recipe)), schema=fitter.schema or ()))
            scheduler.hand_over_chores()
            if field.rows > rows:
                raise DataError(f"{quote(name)} has more rows than the store's {rows:,}")
    if field.rows != rows:
        raise DataError(f"{quote(name)} has {field.rows:,} rows, but the store has {rows:,}")
    commit.writer.add_sources(field.entries)


class _NewField(Sink):
    """Writes a field beside the rows that the store has, and only counts any further values."""

    def __init__(self, addition: Addition, commit: Commit) -> None:
        self.rows = 0
        self.entries: list[Entry] = []
        self._addition = addition
        self._commit = commit

    def take(self, result: Result) -> None:
        self.entries += [
            each._replace(role=Role.ATTACHED) for each in result.entries if each.role == Role.ROWS
        ]
        for name, values in result.rows.block.items() if len(result.rows) else ():
            if not self.rows:
                self._commit.writer.add_field(result.schema[0], self._addition)
            self.rows += len(values)
            if self.rows <= self._addition.rows:
                self._commit.writer.write_field(name, values)
                self._commit.checkpoint_if_due()

    def restart(self, plan: Plan) -> None:
        self.rows, self.entries = 0, []


def _python_blocks(name: str, given: Any) -> Iterator[Rows]:
    """Rows given in Python, copied a few megabytes at a time: the arrays may be reused, or be memmaps."""
    done = 0
    for block in given if isinstance(given, Iterator) else [given]:
        values = as_values(block, name)
        step = max(1, len(values) * BLOCK_BYTES // max(values.nbytes, 1))
        for start in range(0, len(values), step):
            part = copy_values(values[start : start + step])
            yield Rows({name: part}, {}, Segments.single(0, done + start))
        done += len(values)
