"""Making a plan. All that can be found out, or found wrong, before a row is converted is found here."""

from __future__ import annotations

import os
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from h5pack.errors import DataError, Note, StoreError, UsageError
from h5pack.files.listing import Listing
from h5pack.files.urls import is_url, redact
from h5pack.formats.options import Company
from h5pack.formats.registry import FORMAT_OPTIONS
from h5pack.hashing import hash_rows
from h5pack.ingest.company import company_of_sources
from h5pack.ingest.destination import SIDE_SUFFIXES, Destination, group_path
from h5pack.ingest.fields.transform import Transform
from h5pack.ingest.first_rows import with_named_columns
from h5pack.ingest.identity import find_known, leave_out_known
from h5pack.ingest.joins.carried import Carried, lacks_added_field
from h5pack.ingest.joins.paths import DROPPED, find_partitions, group_samples
from h5pack.ingest.majority import with_usual_fields
from h5pack.ingest.options import Options, choose_tuning
from h5pack.ingest.plan import Joins, Plan, Update, read_options
from h5pack.ingest.recipe import Recipe, flag_of
from h5pack.ingest.search import find_readable, formats_among
from h5pack.ingest.side_inputs import side_plan, with_joins, with_pairs
from h5pack.ingest.stores import list_views, view_categories
from h5pack.storage.existing import Existing, inspect
from h5pack.storage.format import Manifest
from h5pack.storage.ledger import Role
from h5pack.system import real_path

# Keeps the choice of --sample-files apart from the order of --shuffle under the same seed.
_SAMPLING_SALT = 0x5A3F


def make_plan(options: Options, destination: Destination) -> tuple[Plan, int]:
    """The plan of a new store or an append, and how many files are left out because the store has them."""
    listed = list_plan(options, destination)
    plan = _without_known(listed, destination.appended) if destination.appended else listed
    passed_over = len(listed.listing) - len(plan.listing)
    if len(plan.listing):
        plan = with_named_columns(with_usual_fields(with_joins(plan)))
    return plan, passed_over


def list_plan(options: Options, destination: Destination) -> Plan:
    """What is known without reading a source: the recipe, and the files in their samples."""
    appended = destination.appended
    model = appended or (_read_model(options.like) if options.like else None)
    recipe = _inherit(options.recipe, model, appending=appended is not None)
    old = model.manifest if model else None
    ignored = {destination.path + suffix for suffix in SIDE_SUFFIXES} | {redact(options.output)}
    ignored |= set() if destination.replaces_foreign_file else {destination.path}
    attached = {
        name: side_plan(options, recipe, find_readable([source], ignore=ignored))
        for name, source in recipe.attach
    }
    others = [path for each in attached.values() for path in each.listing.paths()]
    others += [recipe.labels] if recipe.labels else []
    ignored.update(map(real_path, others))
    reading = read_options(recipe, options)
    listing = list_views(options.views) if options.views else find_readable(options.sources, reading, ignored)
    destination.refuse_inputs(listing, others)
    tuning = choose_tuning(old.tuning if old else None, fixed=appended is not None, **options.tuning)
    plan = Plan(
        options,
        recipe,
        listing,
        transform=None if recipe.transform is None else Transform(recipe.transform),
        joins=Joins(_partitions(listing, options, recipe, old), attached=attached),
        company=Company() if options.views else company_of_sources(listing, reading),
        schema=old.schema if old else None,
        model=model,
        blank=Manifest(tuning=tuning),
        categories=view_categories(options.views) | _first_categories(recipe, model),
        update=Update(onto=appended),
        notes=[*_repeats(listing, options), *listing.notes],
    )
    _refuse_idle_flags(plan)
    return _sampled(with_pairs(with_samples(plan)))


def _refuse_idle_flags(plan: Plan) -> None:
    """Refuse a reading flag that applies to none of the sources."""
    if plan.recipe.repeat and plan.recipe.rows_like in (None, *plan.recipe.repeat):
        raise UsageError("--repeat needs --rows-like, which names another array to take the rows from")
    if plan.recipe.root is not None and not plan.recipe.media_types:
        raise UsageError("--root is for a column of paths, which --dtype NAME=image or NAME=audio names")
    given = [name for name in FORMAT_OPTIONS if getattr(plan.options.recipe, name) != getattr(Recipe, name)]
    if not given:
        return
    formats = {"open stores"} if plan.options.views else formats_among(plan.listing, plan.reading)
    for name in given:
        if formats and not formats & {*FORMAT_OPTIONS[name]}:
            raise UsageError(
                f"{flag_of(name)} applies only to {', '.join(FORMAT_OPTIONS[name])} sources, "
                f"and these are {', '.join(sorted(formats))}; leave it out"
            )


def with_samples(plan: Plan) -> Plan:
    """The plan with the files of each sample together."""
    key = plan.recipe.sample_key
    if key is None:
        return plan
    listing, samples = group_samples(plan.listing, key, equal=plan.recipe.layout != "ragged")
    return replace(plan, listing=listing, samples=samples)


def _repeats(listing: Listing, options: Options) -> list[Note]:
    """Warnings for files that are named twice. A file that comes twice in any other way is refused."""
    if len(options.sources) < 2 or listing.has_pipe:
        return []
    recipe, named = options.recipe, Counter(map(posixpath.normpath, options.sources))
    counts = Counter(map(posixpath.normpath, listing.paths()))
    repeated = {path: times for path, times in counts.items() if times > 1}
    for path, times in repeated.items():
        if named[path] != times or recipe.include or recipe.exclude or recipe.attach:
            raise UsageError(
                f"the sources give {path} {times} times, which would repeat its rows; give it once, "
                'and quote the globs of flags, as in --exclude "*.tmp"'
            )
    return [Note("repeats", f"{path} is named {n} times, and read each time") for path, n in repeated.items()]


def _read_model(like: str) -> Existing:
    """``--like FILE`` or, for a store in a group, ``--like FILE:GROUP``."""
    path, _, group = like.rpartition(":")
    if is_url(like):  # a colon in its login, port or query starts no group
        found = re.fullmatch(r"(.+?://[^/]*/[^?]*\.\w+):([^?:@]*)(\?.*)?", like)
        path, group = (found[1] + (found[3] or ""), found[2]) if found else (like, "")
    elif os.path.exists(like) or ":" not in os.path.splitdrive(like)[1][1:]:
        path, group = like, ""
    model = inspect(path, group_path(group))
    if not model.schema:
        shown = redact(path)
        if group:
            raise StoreError(f"--like: {shown} has no store in group {group}; `h5pack info` lists its stores")
        raise StoreError(f"--like: {shown} is not an h5pack store; for one in a group, write {shown}:GROUP")
    return model


def _inherit(recipe: Recipe, model: Existing | None, *, appending: bool) -> Recipe:
    """Fill in the recipe from the model's. Flags that name code or side files must be given again."""
    if model is None or model.manifest is None:
        return recipe
    older = Recipe.of_store(model)
    if older.transform is not None and recipe.transform is None:
        raise UsageError(
            f"the store was made with --transform {older.transform}, which is run only when you name it; "
            "give it again"
        )
    if not appending:
        return recipe.inheriting(older)
    if older.labels is not None and recipe.labels is None:
        raise UsageError(f"the store was made with --labels {older.labels}; give the labels again")
    for name, source in older.attach:
        if name not in dict(recipe.attach):
            raise UsageError(f"the store was made with --attach {name}={source}; give --attach {name} again")
    for name, source in recipe.attach:
        if name not in {each.name for each in model.schema}:
            raise UsageError(
                f"--attach {name}: the store has no such field, and --append adds only rows; "
                f"`h5pack attach STORE {name}={redact(source)}` adds a field"
            )
    return recipe.inheriting(older)


def check_added_fields(recipe: Recipe, store: Existing) -> None:
    """Refuse new rows that have no values for a field which `h5pack attach` gave the old ones."""
    for name, addition in store.manifest.added.items() if store.manifest else ():
        if name not in dict(recipe.attach) and not addition.optional:
            raise lacks_added_field(name)


def _first_categories(recipe: Recipe, model: Existing | None) -> dict[str, Sequence[str]]:
    known: dict[str, Sequence[str]] = dict(model.categories) if model else {}
    for name, names in recipe.categories:
        if list(names[: len(known.get(name, ()))]) != list(known.get(name, ()))[: len(names)]:
            raise UsageError(f"--categories {name} would change the store's codes; begin with its own names")
        known[name] = max(names, known.get(name, ()), key=len)
    for group in recipe.share_codes:
        lists = [list(known[name]) for name in group if name in known]
        if any(names != lists[0] for names in lists):
            cause = (
                "the store gave them different codes; convert afresh"
                if model
                else "give --categories for one"
            )
            raise UsageError(f"--share-codes {','.join(group)} needs one list of names: {cause}")
    return known


def _partitions(listing: Listing, options: Options, recipe: Recipe, model: Manifest | None) -> dict[str, str]:
    found = find_partitions(listing.paths(), options.sources, recipe)
    if model is None:
        return found
    stored = model.runs[-1].partitions if model.runs else {}
    known = {*stored, *(name for each in model.schema for name in (each.name, *(each.columns or ())))}
    for name, kind in found.items():
        if name not in known and kind != DROPPED:
            raise UsageError(
                f"the store has no field for the folders {name}=...; add {name} to --drop to leave their "
                "values out, or convert all sources again"
            )
    return {name: kind for name, kind in found.items() if kind == DROPPED} | stored


def _sampled(plan: Plan) -> Plan:
    """The plan for only the files or samples that ``--sample-files`` picks."""
    wanted, units = plan.recipe.sample_files, len(plan.unit_starts) - 1
    if wanted is None or wanted == units:
        return plan
    if wanted > units:
        text = f"--sample-files asks for {wanted:,}, but there are {units:,}; all are taken"
        return plan.with_notes(Note("sample-files", text))
    plan.check_attached_one_to_one("with --sample-files")
    chosen = np.zeros(units, bool)
    chosen[np.argsort(hash_rows(np.arange(units), plan.options.seed or 0, _SAMPLING_SALT))[:wanted]] = True
    return plan.take_units(chosen)


def _without_known(plan: Plan, store: Existing) -> Plan:
    _refuse_cut_files(plan, store)
    new = leave_out_known(plan.listing, store, plan.recipe)
    if len(new):
        check_added_fields(plan.recipe, store)
    plan, attached = with_samples(replace(plan, listing=new)), {}
    for name, own in plan.joins.attached.items():
        unknown = leave_out_known(own.listing, store, own.recipe, attached=name)  # it refuses changed ones
        attached[name] = (
            replace(own, listing=unknown) if own.pairs is None else own.partners_of(plan.listing.paths())
        )
    return replace(plan.with_attached(attached), update=Update(store, carried=Carried.of(store, attached)))


def _refuse_cut_files(plan: Plan, store: Existing) -> None:
    """Refuse to append the file at which ``--max-rows`` stopped, as its rest would be passed over."""
    for run, sources, rows in store.runs():
        if run.recipe.get("max_rows") == len(rows):
            cut = max(number for number in sources if store.entries[number].role == Role.ROWS)
            if cut in find_known(plan.listing, store, plan.recipe).numbers:
                raise DataError(
                    "--max-rows stopped at this file, so the store may lack some of its rows; --sync in "
                    "place of --append converts all sources, and --exclude passes it over",
                    path=store.entries[cut].path,
                )
