"""Planning the joins: reading labels, pairing attached files, and dealing with files without a partner."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from h5pack.errors import DataError, Note, UsageError, quote_some
from h5pack.files.listing import Listing
from h5pack.formats.options import Layout
from h5pack.formats.registry import MEDIA_SUFFIXES
from h5pack.ingest.fields.selector import is_declared_text
from h5pack.ingest.fields.single import SingleField
from h5pack.ingest.first_rows import first_field, with_rules
from h5pack.ingest.identity import leave_out_known
from h5pack.ingest.joins.labels import FileLabels
from h5pack.ingest.joins.pairs import pair_files
from h5pack.ingest.joins.paths import capture
from h5pack.ingest.label_files import read_labels
from h5pack.ingest.options import Options
from h5pack.ingest.plan import Plan
from h5pack.ingest.recipe import Recipe
from h5pack.schema import Field, Schema
from h5pack.units import count


def side_plan(options: Options, recipe: Recipe, listing: Listing) -> Plan:
    """The plan of attached files, of which no row may be skipped."""
    as_bytes = recipe.format == "bytes" and len(listing) and listing[0].suffix in MEDIA_SUFFIXES
    own = Recipe(na=recipe.na, pad_columns=recipe.pad_columns, root=recipe.root)
    return Plan(replace(options, on_error="stop"), replace(own, format="bytes") if as_bytes else own, listing)


def with_pairs(plan: Plan) -> Plan:
    """The plan with the attached files that go by name in the order of their sources."""
    recipe, attached = plan.recipe, dict(plan.joins.attached)
    sources = plan.unit_paths() if attached else []
    paired_before = plan.model_runs[-1].paired if plan.model_runs else []
    for name, own in attached.items():
        pairs = pair_files(sources, own.listing.path_list(), recipe.pair, recipe.sample_key)
        if pairs is None and name in paired_before and not recipe.needs_partners:
            pairs = {}  # none of these sources has a partner
        if pairs is not None:
            spare = own.listing.take(np.setdiff1d(np.arange(len(own.listing)), [*pairs.values()]).astype(int))
            if plan.update.onto is not None:
                spare = leave_out_known(spare, plan.update.onto, own.recipe, attached=name)
            if len(spare) and recipe.needs_partners:
                raise _no_partner(f"among the sources for --attach {name}", spare.path_list())
            attached[name] = replace(own, pairs=pairs).partners_of(sources)
    by_name = recipe.labels or any(own.pairs is not None for own in attached.values())
    if plan.options.recipe.unmatched and not by_name:
        raise UsageError(
            "--unmatched is for files that are paired by name, and these share none; --pair gives one"
        )
    return plan.with_attached(attached)


def with_joins(plan: Plan) -> Plan:
    """The plan with its labels read, the rules of its attached files, and only the files that are wanted."""
    recipe = plan.recipe
    for _, pattern in recipe.path_field if recipe.from_group is None else ():
        for path in plan.listing.paths():
            capture(pattern, path, "--path-field")
    labels = read_labels(plan, _with_model_text(plan)) if recipe.labels else None
    label_rows = labels.rows if isinstance(labels, FileLabels) else {}
    lonely = {path for path, row in label_rows.items() if row < 0}
    for name, own in plan.joins.attached.items():
        unpaired = [] if own.pairs is None else [path for path in plan.unit_paths() if path not in own.pairs]
        if unpaired and recipe.needs_partners:
            raise _no_partner(f"in --attach {name}", unpaired)
        lonely.update(unpaired)
    if lonely and recipe.unmatched == "drop":
        plan = plan.take_units([path not in lonely for path in plan.unit_paths()])
        text = f"left out {count(len(lonely), 'source')} without a partner: {quote_some(sorted(lonely))}"
        plan = plan.with_notes(Note("unmatched files", text, warning=False))
    attached = {name: _attached(plan, name) for name in plan.joins.attached}
    return replace(plan, joins=replace(plan.joins, labels=labels, attached=attached))


def _no_partner(where: str, paths: list[str]) -> DataError:
    others = f" (nor have {count(len(paths) - 1, 'other file')})" if len(paths) > 1 else ""
    return DataError(
        f"it has no namesake {where}{others}; --unmatched missing or --unmatched drop goes on without, "
        "--pair REGEX gives the name to pair by, and --pair position pairs row for row",
        path=paths[0],
    )


def _with_model_text(plan: Plan) -> Recipe:
    """The recipe, with a ``--dtype`` for each field that the model store has as text."""
    texts = tuple((each.name, "text") for each in plan.model_schema if each.kind in ("text", "category"))
    return replace(plan.recipe, dtype=(*plan.recipe.dtype, *texts))


def _attached(plan: Plan, name: str) -> Plan:
    """The finished plan of one attached field. Of the sources' layout it takes only --stack or --ragged."""
    own = plan.joins.attached[name].with_recipe(layout=_attached_layout(plan, name))
    # A transform gets attached rows inside its task, which cannot ask for a restart with wider types.
    frozen = plan.frozen or plan.transform_gets_attached
    own = attached_plan(own, name, _with_model_text(plan), plan.model_schema, frozen=frozen)
    if own.single is None or own.pairs is None or plan.recipe.unmatched != "missing":
        return own
    return replace(own, single=replace(own.single, like=_first_field(own, name, plan.model_schema)))


def _first_field(own: Plan, name: str, schema: Schema) -> Field:
    """What attached files hold, by their first rows or else by a store's schema."""
    field = first_field(own, name) or next((each for each in schema if each.name == name), None)
    if field is None:
        raise DataError(f"--attach {name} has rows for none of the sources")
    return field


def attached_plan(own: Plan, name: str, recipe: Recipe, schema: Schema = (), *, frozen: bool = False) -> Plan:
    """The plan of the files that give the field ``name``, with their rules.

    Cells are read in the type that the recipe or schema gives them, if float64 would change them.
    """
    own = replace(own, single=own.single or SingleField(name, Recipe(dtype=recipe.media_types)))
    learned = with_rules(own, frozen=frozen)
    if learned.rules is None:
        return learned
    kept = [str(each.dtype) for each in schema if each.name == name and each.kind == "array"]
    if is_declared_text(recipe, name):
        target = "text"
    elif kept in (["int64"], ["uint64"]) and len(learned.rules.names) == 1:
        target = kept[0]
    else:
        return learned
    return with_rules(own.with_recipe(dtype=(("*", target),)), frozen=frozen)


def _attached_layout(plan: Plan, name: str) -> Layout:
    own = plan.joins.attached[name]
    by_name, files = own.pairs is not None and not plan.recipe.sample_key, len(own.listing)
    if (files != len(plan.listing) and not by_name) or plan.recipe.layout not in ("stack", "ragged"):
        return "concat"
    # An append keeps the layout of the first run, even with a single file.
    for run in plan.model_runs:
        layout: Layout | None = run.attached_as.get(name)
        if layout is not None:
            return layout
    return plan.recipe.layout if files > 1 or by_name else "concat"
