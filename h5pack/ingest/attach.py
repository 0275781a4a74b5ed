"""`h5pack.attach`: new fields for a store's rows, written in place."""

from __future__ import annotations

import copy
import os
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from h5pack.errors import DataError, StoreError, UsageError, quote, quote_some
from h5pack.files.urls import redact
from h5pack.formats.objects.values import as_values
from h5pack.formats.table import BLOCK_BYTES
from h5pack.ingest.commit import Commit
from h5pack.ingest.destination import Destination, group_path, open_destination
from h5pack.ingest.fields.align import Outgrown
from h5pack.ingest.fields.cast import cast_fields
from h5pack.ingest.fields.fit import Fitter
from h5pack.ingest.joins.attach import Attachment
from h5pack.ingest.options import Options, Path
from h5pack.ingest.plan import Plan, attached_plan
from h5pack.ingest.recipe import Recipe, as_path, parse_pairs
from h5pack.ingest.rows import Rows
from h5pack.ingest.search import find_readable
from h5pack.ingest.summary import Observer, summarize
from h5pack.scheduler import DEFAULT_MEMORY, Scheduler
from h5pack.schema import Schema, copy_values, field_names
from h5pack.signals import relaying_signals
from h5pack.storage.existing import inspect
from h5pack.storage.format import Manifest
from h5pack.storage.ledger import Segments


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
            manifest = _NewFields(fields, options, commit, scheduler, observer).write(manifest)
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


class _NeedsWiderType(Exception):
    """A late value of a source needs a wider type, so all new fields are written again."""


class _NewFields:
    """Writes the new fields, one after another, in one transaction."""

    def __init__(
        self,
        fields: Mapping[str, Any],
        options: Options,
        commit: Commit,
        scheduler: Scheduler,
        observer: Observer,
    ) -> None:
        self._fields = fields
        self._recipe = options.recipe
        self._commit = commit
        self._scheduler = scheduler
        self._observer = observer
        self._schemas: dict[str, Schema | None] = {}
        self._plans: dict[str, Plan] = {}
        for name, source in fields.items():
            if isinstance(source, str | os.PathLike):
                listing = find_readable([os.fspath(source)], ignore={os.path.realpath(options.output)})
                self._plans[name] = attached_plan(
                    Plan(options, Recipe(layout="concat"), listing), name, self._recipe
                )
                for note in (*listing.notes, *self._plans[name].notes):
                    observer.note(note)
        # What comes from an iterator or a pipe cannot be read again.
        self._frozen = any(isinstance(rows, Iterator) for rows in fields.values())
        self._frozen |= any(plan.has_pipe for plan in self._plans.values())

    def write(self, manifest: Manifest) -> Manifest:
        while True:
            self._commit.start(copy.deepcopy(manifest))
            try:
                for name in self._fields:
                    self._write_field(name, manifest.rows)
            except _NeedsWiderType:
                continue
            return self._commit.finish()

    def _write_field(self, name: str, wanted: int) -> None:
        fitter, writer, done = (
            Fitter(self._schemas.get(name), frozen=self._frozen, skip=False),
            self._commit.writer,
            0,
        )
        with closing(self._blocks(name)) as blocks:
            for rows in filter(None, blocks):
                rows = fitter.fit(cast_fields(rows, self._recipe))
                if fitter.widened:
                    self._schemas[name] = fitter.schema
                    raise _NeedsWiderType
                if not done:
                    writer.add_field(*fitter.schema or ())
                if (done := done + len(rows)) <= wanted:
                    writer.write_field(name, rows.block[name])
                    self._scheduler.hand_over_chores()
                    self._commit.checkpoint_if_due()
                elif name not in self._plans:
                    raise DataError(f"{quote(name)} has more rows than the store's {wanted:,}")
        if done != wanted:
            raise DataError(f"{quote(name)} has {done:,} rows, but the store has {wanted:,}")

    def _blocks(self, name: str) -> Generator[Rows]:
        if name not in self._plans:
            yield from _python_blocks(name, self._fields[name])
            return
        with closing(Attachment(name, self._plans[name], self._scheduler, self._observer.note)) as source:
            try:
                yield from source.blocks
            except Outgrown as outgrown:
                if self._frozen:
                    raise DataError(
                        f"a late value of {quote(name)} needs another type; name it with --dtype"
                    ) from None
                self._plans[name], self._schemas[name] = (
                    replace(self._plans[name], rules=outgrown.rules),
                    None,
                )
                raise _NeedsWiderType from None
            self._commit.writer.add_sources(source.entries)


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
