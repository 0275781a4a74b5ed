"""Making the plan: everything that can be found out, or found wrong, before a row is converted."""

from __future__ import annotations

import os
from dataclasses import replace

import numpy as np
from isal import isal_zlib

from h5pack.errors import DataError, Note, StoreError, UsageError
from h5pack.files.fetching import fetch_ahead
from h5pack.files.finding import Listing, find_sources
from h5pack.files.remote import redact
from h5pack.files.source import Source
from h5pack.formats.csv.detect.sampling import learn_rules
from h5pack.formats.options import Layout, ReadOptions
from h5pack.ingest.destination import WORK_SUFFIXES, group_path
from h5pack.ingest.fields.columns import is_declared_text
from h5pack.ingest.fields.transform import code_file
from h5pack.ingest.fingerprints import leave_out_known
from h5pack.ingest.joins.labels import read_labels
from h5pack.ingest.joins.samples import capture, group_samples, key_of
from h5pack.ingest.options import Options
from h5pack.ingest.plan import Plan, digest_of, read_options
from h5pack.ingest.recipe import Recipe
from h5pack.ingest.tuning import choose_tuning
from h5pack.storage.existing import Existing, inspect
from h5pack.units import MIB


def make_plan(options: Options, appended: Existing | None) -> Plan:
    model = appended or (_read_model(options.like) if options.like else None)
    recipe, notes = _inherit(options.recipe, model, appending=appended is not None)
    old = model.manifest.tuning if model and model.manifest else None
    tuning = choose_tuning(old, fixed=appended is not None, **options.tuning)

    attached = {name: _find_attached(source, options, appended) for name, source in recipe.attach}
    beside = [os.path.realpath(options.output) + suffix for suffix in ("", *WORK_SUFFIXES)]
    beside += [f"{path}.journal" for path in beside] + [redact(options.output)]
    others = [
        *(path for listing in attached.values() for path in listing.paths()),
        *filter(None, [recipe.labels]),
    ]
    listing = find_sources(
        options.sources, read_options(recipe, options), ignore={*beside, *map(os.path.realpath, others)}
    )
    notes += listing.notes
    _check_output_is_no_source(options, listing)
    found = len(listing)
    if appended is not None:
        listing = leave_out_known(listing, appended, recipe.sample_key)
    plan = Plan(
        options, recipe, listing, tuning=tuning, model=model, passed_over=found - len(listing), notes=notes
    )
    return complete_plan(plan, attached) if len(listing) else plan


def complete_plan(plan: Plan, attached: dict[str, Listing]) -> Plan:
    """Add what follows from a plan's listing: its samples, labels, attachments and rules."""
    recipe, listing, samples = plan.recipe, plan.listing, None
    if recipe.sample_key is not None:
        listing, samples = group_samples(listing, recipe.sample_key, equal=recipe.layout != "ragged")
    if recipe.from_group is None:
        for _, pattern in recipe.path_field:
            for path in listing.paths():
                capture(pattern, path, "--path-field")
    plan = replace(plan, listing=listing, samples=samples)

    stamps: list[object] = [[each.sizes.tolist(), each.mtimes.tolist()] for each in attached.values()]
    if plan.transform is not None and (code := code_file(plan.transform)):
        stamps.append(isal_zlib.crc32(Source(code, os.path.getsize(code), 0).read_bytes()))
    labels = None
    if recipe.labels is not None:
        source = _one_file(recipe.labels, "--labels")
        source = replace(source, data=source.read_bytes())
        stamps.append(isal_zlib.crc32(source.data or b""))
        firsts = map(listing.path, plan.unit_starts()[:-1].tolist())
        keys = dict.fromkeys(key_of(path, recipe.sample_key) for path in firsts)
        labels = read_labels(source, keys, _with_model_text(plan), plan.options.trust_pickle)

    # Attached files give plain rows: a 1-D array is a column, and only --stack and --ragged carry over.
    options = replace(plan.options, on_error="stop")
    attachments = {
        name: Plan(options, Recipe(layout=_attached_layout(plan, name, each), na=recipe.na), each)
        for name, each in attached.items()
    }
    plan = replace(plan, labels=labels, attachments=attachments, side_inputs=digest_of(*stamps))
    attachments.update({name: _with_attached_rules(plan, name) for name in attachments})
    return _with_rules(plan, frozen=plan.frozen)


def _with_model_text(plan: Plan) -> Recipe:
    """The recipe, with a ``--dtype`` for each field that the model store has as text."""
    schema = plan.model.manifest.schema if plan.model and plan.model.manifest else ()
    texts = tuple((field.name, "text") for field in schema if field.kind in ("text", "category"))
    return replace(plan.recipe, dtype=(*plan.recipe.dtype, *texts))


def _attached_layout(plan: Plan, name: str, attached: Listing) -> Layout:
    if len(attached) != len(plan.listing) or plan.recipe.layout not in ("stack", "ragged"):
        return "concat"
    # How many files one night happens to bring must not change what a row is.
    for run in plan.model.manifest.runs if plan.model and plan.model.manifest else ():
        layout: Layout | None = run.get("attached_as", {}).get(name)
        if layout is not None:
            return layout
    return plan.recipe.layout if len(attached) > 1 else "concat"


def _with_attached_rules(plan: Plan, name: str) -> Plan:
    """Cells are read in the type that they are to have, where float64 on the way would change them."""
    own = plan.attachments[name]
    learned = _with_rules(own, frozen=plan.frozen)
    if learned.rules is None:
        return learned
    schema = plan.model.manifest.schema if plan.model and plan.model.manifest else ()
    kept = [str(field.dtype) for field in schema if field.name == name and field.kind == "array"]
    if is_declared_text(_with_model_text(plan), name):
        target = "text"
    elif kept in (["int64"], ["uint64"]) and len(learned.rules.names) == 1:
        target = kept[0]
    else:
        return learned
    return _with_rules(replace(own, recipe=replace(own.recipe, dtype=(("*", target),))), frozen=plan.frozen)


def _with_rules(plan: Plan, *, frozen: bool) -> Plan:
    sources = fetch_ahead(plan.listing, budget_bytes=8 * MIB, small_bytes=MIB)
    rules, notes = learn_rules(sources, plan.reading, plan.model_rules)
    rules = None if rules is None else plan.adopt(replace(rules, frozen=frozen))
    return replace(plan, rules=rules, notes=[*plan.notes, *notes])


def _read_model(like: str) -> Existing:
    """``--like FILE`` or, for a store in a group, ``--like FILE:GROUP``."""
    path, _, group = (like, "", "") if os.path.exists(like) or ":" not in like else like.rpartition(":")
    model = inspect(path, group_path(group))
    if model.manifest is None or not model.manifest.schema:
        raise StoreError(f"--like: {like} is not an h5pack store; for one in a group, write {path}:GROUP")
    return model


def _inherit(recipe: Recipe, model: Existing | None, *, appending: bool) -> tuple[Recipe, list[Note]]:
    if model is None or model.manifest is None or not model.manifest.runs:
        return recipe, []
    older = Recipe.parse(model.manifest.runs[-1]["recipe"])
    notes = []
    if older.transform is not None and recipe.transform is None:
        problem = f"the store was made with --transform {older.transform}, which is run only when you name it"
        if appending:
            raise UsageError(f"{problem}; give it again")
        notes.append(Note("transform", f"{problem}; these rows are not transformed"))
    if appending and older.labels is not None and recipe.labels is None:
        raise UsageError(f"the store was made with --labels {older.labels}; give the labels again")
    for name, source in older.attach if appending else ():
        if name not in dict(recipe.attach):
            raise UsageError(f"the store was made with --attach {name}={source}; give --attach {name} again")
    return recipe.inheriting(older), notes


def _find_attached(source: str, options: Options, appended: Existing | None) -> Listing:
    listing = find_sources([source], ReadOptions(), ignore={os.path.realpath(options.output)})
    return listing if appended is None else leave_out_known(listing, appended, None)


def _one_file(path: str, flag: str) -> Source:
    listing = find_sources([path], ReadOptions())
    if len(listing) != 1:
        raise UsageError(f"{flag} takes one file, but {path} gives {len(listing)}")
    return listing[0]


def _check_output_is_no_source(options: Options, listing: Listing) -> None:
    if not os.path.isfile(options.output):
        return
    for number in np.flatnonzero(listing.sizes == os.path.getsize(options.output)).tolist():
        path = listing.path(number)
        if os.path.exists(path) and os.path.samefile(path, options.output):
            raise DataError("it is both a source and the output; write to another file", path=path)
