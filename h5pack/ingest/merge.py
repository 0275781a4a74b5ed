"""`h5pack.merge`: stores end to end, with their sources and segments."""

from __future__ import annotations

import copy
import glob
import os
import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from functools import partial, reduce
from itertools import islice
from typing import Any

import numpy as np

from h5pack.casting import conform, widen
from h5pack.errors import DataError, StoreError, UsageError, quote_some
from h5pack.files.finding import find_sources
from h5pack.formats.csv.marks import contradicted
from h5pack.formats.options import ReadOptions
from h5pack.formats.rules import Rules, Trait
from h5pack.formats.table import BLOCK_BYTES
from h5pack.ingest.destination import group_path
from h5pack.ingest.observer import Observer
from h5pack.ingest.options import Options, Path
from h5pack.ingest.recipe import Recipe
from h5pack.ingest.sink import Sink, open_destination
from h5pack.ingest.summary import summarize
from h5pack.ingest.tuning import choose_tuning
from h5pack.parallel import Workers
from h5pack.reading.blocks import read_block, scan
from h5pack.reading.opening import open as open_store
from h5pack.reading.parts import order_parts
from h5pack.reading.store import Store
from h5pack.schema import Block, Field, Schema, count_rows
from h5pack.storage.chunking import Tuning
from h5pack.storage.existing import Existing, inspect
from h5pack.storage.format import Manifest
from h5pack.storage.ledger import Entry, Role, Segments
from h5pack.storage.write.writer import StoreWriter

_FLAGS = {"to_group", "overwrite", "shuffle", "seed", "workers", "memory", *vars(Tuning())}


def merge(
    parts: Path | Iterable[Path], output: Path, *, group: str | None = None, **flags: Any
) -> dict[str, Any]:
    """Join the parts that ``convert(part=...)`` made, or any stores with the same fields, into one.

    Parts are put in order, and a missing, doubled or foreign one is refused. Keywords are the flags of
    ``h5pack merge``, and the result is the summary that ``--json`` prints.
    """
    if unknown := flags.keys() - _FLAGS:
        raise UsageError(f"no such option: {', '.join(sorted(unknown))}")
    return run_merge(Options.parse(parts, output, flags), group, Observer())


def run_merge(options: Options, group: str | None, observer: Observer) -> dict[str, Any]:
    began = time.monotonic()
    with Workers(options.workers, options.memory) as workers, open_destination(options) as destination:
        listing = find_sources(options.sources, ReadOptions(), ignore={destination.path})
        if not listing.all_local:
            raise UsageError("merge takes local files; download the parts first")
        if any(os.path.realpath(path) == destination.path for path in listing.paths()):
            raise UsageError(f"{options.output} is both a part and the output; write to another file")
        parts = [(path, manifest_of(path, group_path(group))) for path in listing.paths()]
        parts = [parts[number] for number in order_parts(parts)]
        tuning = choose_tuning(parts[0][1].tuning, **options.tuning)
        with closing(Sink(destination, options, workers, observer)) as sink:
            manifest = merge_stores(parts, group_path(group), sink, tuning, workers, observer)
        nbytes = os.path.getsize(destination.path)
    facts = {"rows_added": manifest.rows, "files": len(parts), "files_passed_over": 0}
    sizes = {"source_bytes": int(listing.sizes.sum()), "bytes": nbytes}
    return summarize(options.output, manifest, observer, **facts, **sizes, seconds=time.monotonic() - began)


def manifest_of(path: str, group: str) -> Manifest:
    manifest = inspect(path, group).manifest
    if manifest is None or manifest.cursor is not None:
        raise StoreError(f"{path} is not a finished h5pack store; --group names one in a group")
    if manifest.shuffle_seed is not None:
        raise StoreError(
            f"{path} is shuffled, so it has no segments to merge; `h5pack convert` joins such stores"
        )
    return manifest


def merge_stores(
    parts: list[tuple[str, Manifest]],
    group: str,
    sink: Sink,
    tuning: Tuning,
    workers: Workers,
    observer: Observer,
) -> Manifest:
    manifests = [manifest for _, manifest in parts]
    rules = common_rules(manifests)
    schema = _common_schema(parts, rules)
    one_run = manifests[0].part is not None
    if one_run and rules is not None:
        _check_spellings(parts, rules)
    writer = sink.start(
        Manifest(
            tuning=tuning,
            rules=None if rules is None else rules.to_json(),
            skipped_rows=sum(manifest.skipped_rows for manifest in manifests),
            skipped_files=sum(manifest.skipped_files for manifest in manifests),
        )
    )
    writer.define(schema)
    sizes = [os.path.getsize(path) for path, _ in parts]
    attached: dict[str, list[Entry]] = {}
    for number, (path, manifest) in enumerate(parts):
        part = inspect(path, group, with_ledger=True)
        for run in manifest.runs if not (one_run and number) else ():
            first = {
                "first_source": run["first_source"] + writer.sources,
                "first_row": run["first_row"] + writer.manifest.rows,
            }
            writer.manifest.runs.append({**copy.deepcopy(run), **first})
        for name, categories in part.categories.items():
            if writer.manifest.field(name).kind == "category":
                writer.categories(name).add(categories)
        if manifest.rows:
            with open_store(path, group=None if group == "/" else glob.escape(group)) as store:
                for done in _copy_rows(store, path, part, schema, writer, workers):
                    observer.progress(
                        "merging", sum(sizes[:number]) + sizes[number] * done // manifest.rows, sum(sizes)
                    )
        # One run lists its attached files last.
        rest = (entry for entry in part.entries if entry.role == Role.ATTACHED)
        for name, files in manifest.runs[0]["attached"].items() if one_run else ():
            attached.setdefault(name, []).extend(islice(rest, files))
        writer.add_sources([entry for entry in part.entries if not one_run or entry.role != Role.ATTACHED])
        writer.add_skipped(part.skipped)
    for name, entries in attached.items():
        writer.add_sources(entries)
        writer.manifest.runs[0]["attached"][name] = len(entries)
    return sink.finish(writer, tuning)


def _copy_rows(
    store: Store, path: str, part: Existing, schema: Schema, writer: StoreWriter, workers: Workers
) -> Iterable[int]:
    """Yields the number of rows copied so far."""
    assert part.segments is not None
    done = 0
    jobs = ((partial(_read, store, rows, schema, path), BLOCK_BYTES) for rows in scan(store, BLOCK_BYTES))
    for block in workers.in_order(jobs):
        rows = count_rows(block)
        writer.write(block, _cut(part.segments, done, done + rows).shifted(sources=writer.sources))
        if writer.needs_checkpoint:
            writer.checkpoint()
        done += rows
        yield done


def _read(store: Store, rows: slice, schema: Schema, path: str) -> Block:
    block = read_block(store, rows)
    try:
        remedy = "other parts need that type; convert the parts again with --dtype"
        return {field.name: conform(block[field.name], field, remedy=remedy) for field in schema}
    except DataError as error:
        raise error.within(path, rows=rows.start) from None


def _cut(segments: Segments, start: int, stop: int) -> Segments:
    """The segments of a range of rows."""
    firsts = segments.table[:, 0]
    rows = np.append(start, firsts[np.searchsorted(firsts, start, "right") : np.searchsorted(firsts, stop)])
    return Segments(np.column_stack([rows - start, segments.origins(rows)]))


def common_rules(manifests: list[Manifest]) -> Rules | None:
    rules = [Rules.from_json(manifest.rules) for manifest in manifests if manifest.rules and manifest.rows]
    return reduce(Rules.joined, rules) if rules else None


def _check_spellings(parts: list[tuple[str, Manifest]], rules: Rules) -> None:
    """Parts that each settled a column's spelling their own way hold what one machine would not."""
    for path, manifest in parts:
        own = Rules.from_json(manifest.rules) if manifest.rules and manifest.rows else rules
        if own.names == rules.names and (disputed := contradicted(own.traits, rules.traits)).any():
            raise DataError(
                "its decimal mark, or its order of day and month, differs from another part's; "
                "convert the parts again with --decimal, --date-format or --dtype",
                path=path,
                column=own.names[int(disputed.argmax())],
            )


def _common_schema(parts: list[tuple[str, Manifest]], rules: Rules | None) -> Schema:
    filled = [(path, manifest.schema) for path, manifest in parts if manifest.rows]
    if not filled:
        raise DataError("the parts hold no rows")
    first, schema = filled[0]
    runs = parts[0][1].runs
    recipe = Recipe.parse(runs[0]["recipe"] if runs else {})
    for path, other in filled[1:]:
        theirs = {field.name: field for field in other}
        try:
            if theirs.keys() != {field.name for field in schema}:
                ours = quote_some(field.name for field in schema)
                raise DataError(f"it has the fields {quote_some(theirs)}, but {first} has {ours}")
            schema = tuple(_widen(field, theirs[field.name], rules, recipe) for field in schema)
        except DataError as error:
            remedy = (
                "if a late value changed a column's kind, convert the other parts again with --like that part"
            )
            raise DataError(f"{error.problem}; {remedy}", path=path) from None
    return schema


def _widen(field: Field, other: Field, rules: Rules | None, recipe: Recipe) -> Field:
    """List cells of one length in each part, but not in all, are ragged as they are on one machine."""
    position = rules.find(recipe.column_of(field)) if rules else None
    lists = rules is not None and position is not None and rules.traits[position] & Trait.NESTED
    if lists and not (field.varies or other.varies) and field.shape and field.shape != other.shape:
        field = replace(field, kind="ragged", shape=field.shape[1:])
    return widen(field, other)
