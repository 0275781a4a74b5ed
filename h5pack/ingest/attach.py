"""`h5pack.attach`: new fields for a store's rows, written in place."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from h5pack.errors import DataError, StoreError, UsageError, quote, quote_some
from h5pack.files.urls import redact
from h5pack.ingest.destination import Destination, group_path
from h5pack.ingest.new_field import NewField, plan_addition, rows_of_files
from h5pack.ingest.options import Options, Path
from h5pack.ingest.recipe import Recipe, as_path, parse_pairs
from h5pack.ingest.stores import in_source_order
from h5pack.ingest.summary import Observer
from h5pack.ingest.work import working
from h5pack.scheduler import DEFAULT_MEMORY
from h5pack.schema import Array, field_names
from h5pack.storage.existing import Existing, inspect
from h5pack.storage.history import Addition
from h5pack.system import spell


def attach(
    path: Path,
    fields: Mapping[str, Any],
    *,
    group: str | None = None,
    overwrite: bool = False,
    dtype: Any = None,
    order: Literal["stored", "sources"] | None = None,
    pair: str | None = None,
    rows: ArrayLike | None = None,
    workers: int | None = None,
    memory: str | int = DEFAULT_MEMORY,
) -> dict[str, Any]:
    """Add fields to a store, in place, all or nothing. Returns the summary of ``--json``.

    For each name, a path is a source as `convert` takes it, an array or list is the rows, and an iterator
    gives them block by block. ``overwrite`` lets a field be replaced. ``dtype`` is a type, or a dict of them.

    Values go with the store's rows in their order or, with ``order="sources"``, in the order that they had
    before the store was shuffled. With ``rows``, such as a view's ``stored_rows``, they go with just those:
    the field is missing in all others, and in rows that are added later.
    """
    flags = {"to_group": group, "dtype": dtype, "workers": workers, "memory": memory}
    flags |= {"order": order, "pair": pair, "rows": rows}
    return run_attach(path, fields, flags, Observer(), overwrite=overwrite)


def run_attach(
    path: Path, fields: Mapping[str, Any], flags: Mapping[str, Any], observer: Observer, *, overwrite: bool
) -> dict[str, Any]:
    if not isinstance(fields, Mapping) or not fields:
        raise UsageError('name the new fields and their rows, as in {"emb": array}')
    for name, safe in zip(fields, field_names(map(str, fields)), strict=True):
        if name != safe:
            raise UsageError(f"{name!r} cannot name a field, as HDF5 cannot hold it")
    flags = dict(flags)
    order, pair, rows = (flags.pop(name, None) for name in ("order", "pair", "rows"))
    types = parse_pairs(flags.get("dtype") or (), "dtype")
    types = tuple((name, to) for given, to in types for name in ([given] if given else fields))
    options = Options.parse([as_path(path, "the store")], path, {**flags, "dtype": types, "sync": True})
    if not os.path.isfile(options.output) or not inspect(options.output, group_path(options.to_group)).schema:
        raise StoreError(f"there is no local store at {redact(options.output)}; --group names one in a group")
    with working(options, observer) as work:
        destination = work.destination
        store = _check(destination, fields, options.recipe, overwrite=overwrite)
        assert store.manifest is not None
        places = _places(destination, store, order, rows, from_files=any(map(_is_path, fields.values())))
        by_position = rows is not None or (store.segments is None and places is None)
        if pair not in (None, "position") and by_position:
            raise UsageError(
                "--pair puts files in the order of the sources, so it excludes rows= and --order stored"
            )
        recipe = replace(options.recipe, pair="position" if by_position else pair)
        addition = Addition(None, spell(os.getcwd()), recipe.to_json(), store.manifest.rows)
        addition = replace(addition, in_source_order=order == "sources", optional=rows is not None)
        files = (
            {} if by_position else rows_of_files(store, destination.path, destination.group, addition.rows)
        )
        with closing(work.commit(in_place=True)) as commit:
            commit.start(copy.deepcopy(store.manifest))
            for name, source in fields.items():
                before = store.manifest.added.get(name)
                own = replace(addition, new=before.new if before else name not in store.contents)
                field = NewField(name, own, places, commit, work.scheduler)
                if _is_path(source):
                    own = replace(own, source=as_path(source, name))
                    plan = plan_addition(name, own, options, store, list(files))
                    observer.note(*plan.notes)
                    try:
                        field.read_files(plan, str(own.source), files.values(), observer)
                    except DataError as error:
                        if "--ragged" in error.problem:
                            error.problem += ", so convert the files that way first, and attach that store"
                        raise
                else:
                    field.read_python(source, recipe)
            manifest = commit.finish()
    return work.summary(manifest, attached=list(fields))


def _check(
    destination: Destination, fields: Mapping[str, Any], recipe: Recipe, *, overwrite: bool
) -> Existing:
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
    return store


def _is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def _places(
    destination: Destination, store: Existing, order: Any, rows: Any, *, from_files: bool
) -> Array | None:
    """The store's row for each new value, or None if they come in its order."""
    assert store.manifest is not None
    total = store.manifest.rows
    if order not in (None, "stored", "sources"):
        raise UsageError(f"--order takes stored or sources; not {quote(order)}")
    if rows is None and order is None and from_files and store.segments is None:
        raise UsageError(
            f"{destination.place} is shuffled, so say which order the new rows are in: --order sources if "
            "they go with the rows of its sources, or --order stored if they were made from the store"
        )
    if rows is None:
        return in_source_order(store, destination.path, destination.group)[1] if order == "sources" else None
    places = np.asarray(rows)
    places = np.flatnonzero(places) if places.dtype == bool and places.shape == (total,) else places
    if order == "sources" or places.ndim != 1 or places.dtype.kind not in "iu" or not len(places):
        raise UsageError(
            "rows= takes numbers of stored rows, such as a view's stored_rows, or a mask of them"
        )
    if places.min() < 0 or places.max() >= total or len(np.unique(places)) < len(places):
        raise UsageError(f"rows= must name each row at most once, from 0 to {total - 1:,}")
    return places
