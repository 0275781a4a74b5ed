"""`h5pack.merge`: stores end to end, with their sources and segments."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from h5pack.axes import Constant, align, new_constants
from h5pack.casting import conform, widen
from h5pack.errors import DataError, StoreError, UsageError, quote_some
from h5pack.files.source import Source
from h5pack.files.urls import is_url, redact
from h5pack.formats.rules import Rules, Trait
from h5pack.ingest.destination import Destination, group_path
from h5pack.ingest.fields.fit import turn_like
from h5pack.ingest.identity import attached_files, is_unchanged, recorded_files
from h5pack.ingest.options import Options, Path, choose_tuning
from h5pack.ingest.recipe import Recipe
from h5pack.ingest.rows import Result, Rows, Steps
from h5pack.ingest.search import find_readable
from h5pack.ingest.stores import Copier, open_whole
from h5pack.ingest.summary import Observer
from h5pack.ingest.work import Work, working
from h5pack.reading.opening import expand
from h5pack.reading.parts import order_parts
from h5pack.scheduler import Step, Task
from h5pack.schema import Field, Schema
from h5pack.storage.chunking import Tuning
from h5pack.storage.existing import Existing, inspect
from h5pack.storage.format import Manifest
from h5pack.storage.history import Run
from h5pack.storage.ledger import Entry, Role
from h5pack.storage.moves import as_moves, first_path
from h5pack.system import real_path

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


class Input(NamedTuple):
    """A finished store that is to be merged. Its ``path`` may be a URL with secrets."""

    path: str
    manifest: Manifest
    records: Existing
    #: The columns of zeros that ``data`` lacks, before its own and after them.
    zeros: tuple[int, int] = (0, 0)

    @property
    def name(self) -> str:
        return redact(self.path)


def run_merge(options: Options, group: str | None, observer: Observer) -> dict[str, Any]:
    with working(options, observer) as work:
        parts = [read_part(path, group_path(group)) for path in _find_parts(options, work.destination)]
        parts = [parts[n] for n in order_parts([(part.name, part.manifest) for part in parts])]
        _refuse_stale(parts)
        tuning = choose_tuning(parts[0].manifest.tuning, **options.tuning)
        manifest = merge_stores(parts, group_path(group), tuning, work)
    facts = {"rows_added": manifest.rows, "files": len(parts), "files_passed_over": 0}
    return work.summary(manifest, **facts, source_bytes=sum(part.records.file_bytes for part in parts))


def _find_parts(options: Options, destination: Destination) -> list[str]:
    if options.views:
        raise UsageError("merge takes paths; h5pack.convert joins open stores")
    if any(map(is_url, options.sources)):
        return expand(options.sources)
    listing = find_readable(options.sources, ignore={destination.path})
    if not listing.all_local:
        raise UsageError("merge takes files and URLs; unpack or save the parts first")
    if any(real_path(path) == destination.path for path in listing.paths()):
        raise UsageError(f"{options.output} is both a part and the output; write to another file")
    return list(listing.paths())


def read_part(path: str, group: str) -> Input:
    records = inspect(path, group, with_ledger=True)
    if records.manifest is None or records.manifest.cursor is not None:
        raise StoreError(
            f"{redact(path)} has no finished h5pack store in group {group}; --group names another"
        )
    if records.manifest.shuffle_seed is not None:
        raise StoreError(
            f"{redact(path)} is shuffled, so it has no segments to merge; `h5pack convert` joins such stores"
        )
    return Input(path, records.manifest, records)


def _refuse_stale(parts: list[Input]) -> None:
    """Refuse a part whose sources have changed since. Skipped if all parts saw the same file times."""
    if len({part.manifest.part and part.manifest.part.times for part in parts}) == 1:
        return
    for part in parts:
        for file in recorded_files(part.records):
            if os.path.isfile(file.path) and not is_unchanged(Source.local(file.path), file.entry):
                raise StoreError(
                    f"{part.name} was made before {file.entry.path} changed; convert that part again"
                )


def merge_stores(parts: list[Input], group: str, tuning: Tuning, work: Work) -> Manifest:
    """Copy the parts' rows and records into one store, with the types that hold them all."""
    parts = _with_omitted_columns(parts)
    manifests = [part.manifest for part in parts]
    rules, one_run = common_rules(manifests), manifests[0].part is not None
    schema = _common_schema(parts, rules)
    if one_run and rules is not None:
        _check_spellings(parts, rules)
    constants = _common_constants(parts)
    runs, entries, attached = _joined_runs(parts, one_run)
    manifest = Manifest(
        tuning=tuning,
        runs=runs,
        moves=_joined_moves(parts),
        moved_in=next(filter(None, (each.moved_in for each in manifests)), None),
        skipped_rows=sum(each.skipped_rows for each in manifests),
        skipped_files=sum(each.skipped_files for each in manifests),
        added={name: added.without_source() for each in manifests for name, added in each.added.items()},
    )
    nbytes, total = sum(part.records.file_bytes for part in parts), sum(each.rows for each in manifests)
    with closing(work.commit()) as commit, ExitStack() as stack:
        commit.rules = rules
        commit.start(manifest)
        for part in parts:
            commit.define(schema, part.records.categories)
            commit.writer.add_skipped(part.records.skipped)
        commit.writer.add_constants(constants)
        copies = (_copy(part, group, schema, own, stack) for part, own in zip(parts, entries, strict=True))
        with closing(work.scheduler.results(map(Task, copies))) as steps:
            for (result,) in steps:
                commit.take(result)
                commit.checkpoint_if_due()
                work.observer.progress("merging", nbytes * commit.manifest.rows // total, nbytes)
        commit.take(Result(entries=attached))
        return commit.finish()


def _with_omitted_columns(parts: list[Input]) -> list[Input]:
    """Parts of libsvm files, described as if each had the columns of all. Those that it lacks hold zeros."""
    from h5pack.formats.libsvm import omitted_columns

    filled = {number: rules for number, part in enumerate(parts) if (rules := rules_of(part.manifest))}
    parts, omitted = parts.copy(), omitted_columns(list(filled.values())) or ()
    for (number, rules), zeros in zip(filled.items(), omitted, strict=False):
        if not any(zeros):
            continue
        part, own = parts[number], tuple(name for name in rules.names if name not in ("label", "qid"))
        if not any(each.name == "data" and each.columns == own for each in part.manifest.schema):
            advice = "convert the sources in one run, or the other parts with --like the widest"
            raise DataError(f"it lacks libsvm columns that another part has; {advice}", path=part.name)
        names = tuple(f"c{n}" for n in range(len(own) + sum(zeros)))
        traits = np.pad(rules.traits, (0, sum(zeros)), constant_values=Trait.FLOAT)
        wider = Rules((*rules.names[: -len(own)], *names), traits)
        data = part.manifest.field("data")
        data = replace(data, shape=(*data.shape[:-1], len(names)), columns=names)
        schema = tuple(data if each.name == "data" else each for each in part.manifest.schema)
        manifest = replace(part.manifest, schema=schema, rules=wider.to_json())
        parts[number] = part._replace(manifest=manifest, zeros=zeros)
    return parts


def _joined_runs(parts: list[Input], one_run: bool) -> tuple[list[Run], list[list[Entry]], list[Entry]]:
    """The merged store's runs, each part's sources, and the attached files that one run lists last."""
    runs: list[Run] = []
    entries, sources, rows = [], 0, 0
    attached: dict[str, list[Entry]] = {}
    for _, manifest, records, _ in parts:
        for run in manifest.runs if not (one_run and runs) else ():
            runs.append(replace(run, first_source=run.first_source + sources, first_row=run.first_row + rows))
        for name, numbers in attached_files(records).items() if one_run else ():
            attached.setdefault(name, []).extend(records.entries[number] for number in numbers)
        entries.append([entry for entry in records.entries if not one_run or entry.role != Role.ATTACHED])
        sources, rows = sources + len(entries[-1]), rows + manifest.rows
    if attached:
        runs[0] = replace(runs[0], attached={name: len(files) for name, files in attached.items()})
    return runs, entries, [entry for own in attached.values() for entry in own]


def _joined_moves(parts: list[Input]) -> dict[str, str]:
    """The moves by which every source keeps its first path, and so its part in a stable split."""
    if not any(part.manifest.moves for part in parts):
        return {}
    files = (
        (file.entry.path, part.manifest.moves) for part in parts for file in recorded_files(part.records)
    )
    return as_moves({path: first_path(path, moves) for path, moves in files})


def _copy(part: Input, group: str, schema: Schema, entries: list[Entry], stack: ExitStack) -> Steps:
    if part.manifest.rows:
        store = stack.enter_context(open_whole(part.path, group))
        sources = range(len(part.records.entries))
        yield from Copier(store, part.records).steps(sources, [], partial(_conform, schema, part))
    yield Step.done([Result(entries=entries, files=1, copied=True)])


def _conform(schema: Schema, part: Input, rows: Rows) -> Rows:
    if any(part.zeros):
        data = np.asarray(rows.block["data"])
        rows = rows.with_fields({"data": np.pad(data, [(0, 0)] * (data.ndim - 1) + [part.zeros])})
    remedy = "other parts need that type; convert the parts again with --dtype"
    rows = turn_like(rows, schema)
    try:
        return replace(
            rows, block={each.name: conform(rows.block[each.name], each, remedy=remedy) for each in schema}
        )
    except DataError as error:
        error.row = None
        raise error.within(part.name) from None


def rules_of(manifest: Manifest) -> Rules | None:
    """The rules by which a part's rows were read, if it has any."""
    return Rules.from_json(manifest.rules) if manifest.rules and manifest.rows else None


def common_rules(manifests: Iterable[Manifest]) -> Rules | None:
    rules = list(filter(None, map(rules_of, manifests)))
    return reduce(Rules.joined, rules) if rules else None


def _check_spellings(parts: list[Input], rules: Rules) -> None:
    """Refuse parts that guessed different decimal marks, or orders of day and month, for one column."""
    from h5pack.formats.csv.cells import contradicted

    for part in parts:
        own = rules_of(part.manifest) or rules
        if own.names == rules.names and (disputed := contradicted(own.traits, rules.traits)).any():
            raise DataError(
                "its decimal mark, or its order of day and month, differs from another part's; "
                "convert the parts again with --decimal, --date-format or --dtype",
                path=part.name,
                column=own.names[int(disputed.argmax())],
            )


def _common_schema(parts: list[Input], rules: Rules | None) -> Schema:
    filled = [(part.name, part.manifest.schema) for part in parts if part.manifest.rows]
    if not filled:
        raise DataError("the parts hold no rows")
    first, schema = filled[0]
    runs = parts[0].manifest.runs
    recipe = Recipe.parse(runs[0].recipe if runs else {})
    for path, other in filled[1:]:
        theirs = {field.name: field for field in other}
        try:
            if theirs.keys() != {field.name for field in schema}:
                ours = quote_some(field.name for field in schema)
                raise DataError(f"it has the fields {quote_some(theirs)}, but {first} has {ours}")
            schema = tuple(_widen(field, theirs[field.name], rules, recipe) for field in schema)
        except DataError as error:
            remedy = (
                "give every part the same flags or, if a late value changed a column's kind, "
                "convert the others again with --like that part"
            )
            raise DataError(f"{error.problem}; {remedy}", path=path) from None
    return schema


def _common_constants(parts: list[Input]) -> dict[str, Constant]:
    constants: dict[str, Constant] = {}
    for part in parts:
        try:
            constants |= new_constants(constants, part.records.constants)
        except DataError as error:
            remedy = "convert that part again without it"
            raise DataError(f"{error.problem.rpartition('; ')[0]}; {remedy}", path=part.name) from None
    return constants


def _widen(field: Field, other: Field, rules: Rules | None, recipe: Recipe) -> Field:
    """A field that holds both. List cells whose length differs from part to part become ragged."""
    if other.attrs != field.attrs and other.kind in ("array", "ragged"):
        turned, attrs = align(np.empty((0, *other.shape)), other.attrs, field.attrs)
        other = replace(other, shape=np.shape(turned)[1:], attrs=attrs)
    position = rules.find(recipe.column_of(field)) if rules else None
    lists = rules is not None and position is not None and rules.traits[position] & Trait.NESTED
    if lists and not (field.varies or other.varies) and field.shape and field.shape != other.shape:
        field = replace(field, kind="ragged", shape=field.shape[1:])
    return widen(field, other)
