"""Giving all rows one schema, and finding out when it or the rules have to widen."""

from __future__ import annotations

from dataclasses import replace

from h5pack.bfloat16 import type_name
from h5pack.errors import Note, UsageError, quote, quote_some
from h5pack.formats.rules import Rules
from h5pack.ingest.fields.cast import chosen_types
from h5pack.ingest.fields.fit import Fitter
from h5pack.ingest.fields.selector import Selector
from h5pack.ingest.plan import Plan, Widened
from h5pack.ingest.rows import Result, Rows


class Types:
    """Keeps the rules and the schema that the results so far add up to."""

    def __init__(self, plan: Plan) -> None:
        #: The rows so far were read by rules that have proved too narrow.
        self.outgrown = False
        self._plan = plan
        skip, episodes = plan.reading.skip_bad_rows, bool(plan.reading.rows_like)
        self._fitter = Fitter(plan.schema, plan.floor, frozen=plan.frozen, skip=skip, episodes=episodes)
        self._rules: Rules | None = None
        # `verify --sources` must ignore the fields of the sources that `h5pack attach` has replaced.
        added = plan.model.manifest.added if plan.model and plan.model.manifest else {}
        self._replaced = added.keys() - {field.name for field in plan.schema or ()}
        self._checked_flags = False
        self._search_end: int | None = None

    @property
    def widened(self) -> bool:
        """Whether all must be read again, so that the store is as if the wide value had come first."""
        return self.outgrown or self._fitter.widened

    def learn(self, result: Result, used: Rules | None) -> Result:
        """Widen the rules by what a result has shown. ``used`` are those that it was read by."""
        self._rules = self._rules or used
        if result.rules and self._rules and used and not used.frozen:
            self._rules = self._rules.joined(result.rules)
            self.outgrown |= result.outgrown
        return self.describe(result)

    def describe(self, result: Result) -> Result:
        return replace(result, rules=self._rules, schema=self._fitter.schema or ())

    def fit(self, result: Result) -> Result:
        """The result with the fields of the schema, in its order and types."""
        if not len(result.rows):
            return result
        if self._replaced:
            block = {name: values for name, values in result.rows.block.items() if name not in self._replaced}
            result = replace(result, rows=replace(result.rows, block=block))
        if not self._checked_flags:
            self._checked_flags = True
            check = self._check_against_model if self._plan.model else self._check_names
            result = replace(result, notes=[*result.notes, *check(result.rows)])
        return replace(result, rows=self._fitter.fit(result.rows), schema=self._fitter.schema or ())

    def look_further(self, result: Result) -> None:
        """Before a restart, read as much again to find other types to widen, so that restarts stay few."""
        if self._search_end is None:
            self._search_end = 0 if self._plan.update.kept else 2 * result.done_bytes
        if result.done_bytes >= self._search_end or (result.error and self._plan.options.on_error == "stop"):
            raise Widened(self.wider_plan())

    def wider_plan(self) -> Plan:
        if self.outgrown:
            return replace(self._plan, rules=self._rules, schema=None)
        return replace(self._plan, rules=self._rules, schema=self._fitter.schema, floor=())

    def _check_names(self, rows: Rows) -> list[Note]:
        """Refuse flags that name a field which does not exist. The first rows show which fields do."""
        recipe, fields = self._plan.recipe, Selector(list(rows.block))
        columns = Selector([*(self._rules.names if self._rules else ()), *dict(recipe.field).values()])
        wanted = [("--shape", name, False) for name in recipe.shapes]
        wanted += [("--categories", name, False) for name, _ in recipe.categories]
        wanted += [("--share-codes", name, False) for group in recipe.share_codes for name in group]
        wanted += [
            ("--dtype", item, True) for spec, _ in recipe.targets if spec for item in columns.items(spec)
        ]
        for flag, name, or_column in wanted:
            if name not in fields and not (or_column and (fields.find(name) or columns.find(name))):
                raise UsageError(
                    f"{flag}: there is no {quote(name)}; the fields are {quote_some(rows.block, 12)}"
                )
        return []

    def _check_against_model(self, rows: Rows) -> list[Note]:
        """Refuse a ``--dtype`` that differs from the model's. Under ``--like``, rows may lack some fields."""
        options, schema = self._plan.options, self._fitter.schema or ()
        kept = {field.name: field for field in schema}
        for field, chosen, _ in chosen_types(rows, options.recipe):
            own = kept.get(field.name, field)
            if type_name(field.dtype) == type_name(chosen) != type_name(own.dtype):
                raise UsageError(
                    f"--dtype asks for {type_name(chosen)}, but the store's {quote(own.name)} is "
                    f"{own.describe()}, which --append and --like keep; leave --dtype out"
                )
        absent = [name for name in kept if name not in rows.block]
        if not 0 < len(absent) < len(schema) or options.append or not options.like:
            return []
        self._fitter.schema = tuple(field for field in schema if field.name in rows.block)
        return [Note("absent", f"these sources have no {quote_some(absent)}")]
