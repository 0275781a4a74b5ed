"""Learning from the first rows of the sources, before any is converted: their rules and their columns."""

from __future__ import annotations

from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice

from h5pack.errors import DataError
from h5pack.formats.registry import loads_whole
from h5pack.formats.rules import Rules, Trait
from h5pack.formats.table import Table
from h5pack.ingest.build import Builder
from h5pack.ingest.fields.align import Outgrown, with_columns
from h5pack.ingest.fields.selector import Selector
from h5pack.ingest.plan import Plan
from h5pack.ingest.reader import first_tables, read_here
from h5pack.schema import Field


def with_rules(plan: Plan, *, frozen: bool = False) -> Plan:
    """The plan with the rules that the first rows of its text files suggest, if it begins with text."""
    if plan.options.views:
        return plan
    if len(plan.listing) and plan.likely_format(plan.listing[0]) != "csv" and not plan.reading.describes_text:
        return plan  # without the time that importing the text reader takes
    from h5pack.formats.csv.reader import learn_rules

    rules, notes = learn_rules(plan.listing, plan.reading, plan.model_rules)
    rules = None if rules is None else plan.adopt(replace(rules, frozen=frozen))
    if plan.model_rules:  # the store decides the columns' types, whatever these rows suggest
        notes = [note for note in notes if not note.topic.startswith("column ")]
    return replace(plan, rules=rules).with_notes(*notes)


def first_rules(plan: Plan) -> Rules | None:
    """The rules that a run begins with: the plan's own, or else those of its first table with rows."""
    aligner = (builder := Builder(plan)).aligner
    for source in plan.listing:
        if aligner.settled:
            break
        with closing(first_tables(plan, builder, source)) as tables:
            for table in tables:
                with suppress(DataError, Outgrown):  # the run reports errors
                    aligner.choose_fields([table], source.path)
                if aligner.settled:
                    break
    return aligner.rules


def first_field(plan: Plan, name: str) -> Field | None:
    """That field, as the first rows have it."""
    with closing(read_here(plan)) as results:
        for result in results:
            if result.error is not None:
                raise result.error
            if len(result.rows):
                return result.rows.describe(name)
    return None


def first_columns(plan: Plan) -> tuple[tuple[str, ...], str | None]:
    """The first file's columns, and the first of them if it has no name of its own and labels the rows."""
    plan = with_rules(plan)
    with closing(first_tables(plan, Builder(plan), plan.listing[0])) as tables:
        table = next((table for table in tables if table.rows), None)
    if table is None:
        return (), None
    unnamed = table.traits is not None and table.traits[0] & Trait.INDEX and table.names[0] == "index"
    return table.names, "index" if unnamed else None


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
    tolerant = plan.with_recipe(pad_columns=True)
    builder = Builder(tolerant)
    for source in plan.listing:
        has_keys = plan.likely_format(source) in ("jsonl", "pickle")
        with closing(first_tables(tolerant, builder, source)) as tables:
            filled = (with_columns(table, plan.recipe) for table in tables if table.rows)
            yield from filled if has_keys else islice(filled, 1)
