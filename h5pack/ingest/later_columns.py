"""Looking through the shards, before any is converted, for columns that the first one lacks."""

from __future__ import annotations

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from itertools import islice

from h5pack.formats.registry import loads_whole
from h5pack.formats.table import Table
from h5pack.ingest.build import Builder
from h5pack.ingest.fields.align import with_columns
from h5pack.ingest.fields.selector import Selector
from h5pack.ingest.plan import Plan
from h5pack.ingest.reader import first_tables


def with_named_columns(plan: Plan) -> Plan:
    """The plan that knows the columns which flags name, if any shard has them. Else the run refuses them."""
    recipe, listing = plan.recipe, plan.listing
    named = list(recipe.drop)
    if recipe.pad_columns:
        fields = {"", "data", *dict((*recipe.field, *recipe.attach, *recipe.path_field))}
        named += [spec for _, spec in recipe.field if spec != "data"]
        named += [spec for spec, _ in recipe.targets if spec not in fields]
    if plan.model or plan.has_pipe or (len(listing) == 1 and loads_whole(plan.likely_format(listing[0]))):
        return plan

    def has_all(names: tuple[str, ...]) -> bool:
        columns = Selector((*names, *plan.joins.partitions))
        return all(columns.find(item) for spec in named for item in columns.items(spec))

    return with_later_columns(plan, until=has_all)


def with_later_columns(plan: Plan, until: Callable[[tuple[str, ...]], bool] = lambda _: False) -> Plan:
    """The plan with the columns of one shard after another, ``until`` these names are enough.

    They join its rules under ``--pad-columns``. Otherwise it learns only that ``--drop`` may name them.
    """
    rules = plan.rules
    seen = rules.names if rules else ()
    if until(seen):
        return plan
    with closing(_tables(plan)) as tables:
        for table in tables:
            seen = tuple(dict.fromkeys((*seen, *table.names)))
            if plan.recipe.pad_columns and table.traits is not None:
                rules = rules.joined(table.rules) if rules else plan.adopt(table.rules)
            if until(seen):
                break
    return replace(plan, rules=rules, later_columns=seen)


def _tables(plan: Plan) -> Generator[Table]:
    """The first table of each shard, and the others too where keys may come and go within a file."""
    tolerant = replace(plan, recipe=replace(plan.recipe, pad_columns=True))
    builder = Builder(tolerant)
    for source in plan.listing:
        has_keys = plan.likely_format(source) in ("jsonl", "pickle")
        with closing(first_tables(tolerant, builder, source)) as tables:
            filled = (with_columns(table, plan.recipe) for table in tables if table.rows)
            yield from filled if has_keys else islice(filled, 1)
