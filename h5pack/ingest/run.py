"""One pass over the sources: the work on results that must be done in order, before they are stored."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

import numpy as np

from h5pack.errors import DataError, Note, UsageError, quote, quote_some
from h5pack.formats.rules import Rules
from h5pack.ingest.fields.align import Outgrown
from h5pack.ingest.fields.cast import cast_fields, chosen_types
from h5pack.ingest.fields.columns import Selector
from h5pack.ingest.fields.fit import Fitter
from h5pack.ingest.fields.stack import reshape_fields
from h5pack.ingest.joins.attach import Attachment
from h5pack.ingest.plan import Plan
from h5pack.ingest.rows import Position, Result, Rows
from h5pack.ingest.tasks import Numbering, Tasks
from h5pack.scheduler import Scheduler
from h5pack.schema import Schema
from h5pack.storage.ledger import Entry, Role

# With --max-rows, workers read ahead only if this many times the rows so far are still wanted.
_READ_AHEAD_FACTOR = 64


class Restart(Exception):
    """A late value needs wider types. The store must be as if it had come first, so all is read again."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan


class Enough(Exception):
    """Raised by whoever takes a run's results, to end it early."""


class Run:
    """Numbers each result's rows within their file, joins attached rows, and fits all to one schema.

    A resumed run goes on from ``position`` in the file ``first``, having used ``attached_rows`` and stored
    ``rows``.
    """

    def __init__(
        self,
        plan: Plan,
        scheduler: Scheduler,
        first: int = 0,
        position: Position | None = None,
        attached_rows: int = 0,
        rows: int = 0,
    ) -> None:
        self._plan = plan
        self._scheduler = scheduler
        self._tasks = Tasks(plan, scheduler, first, position)
        self._numbering = Numbering(position)
        self._notes: list[Note] = []
        self._attachments = [
            Attachment(name, each, scheduler, self._notes.append) for name, each in plan.attachments.items()
        ]
        self._attached_rows = attached_rows
        self._fitter = Fitter(plan.schema, plan.floor, frozen=plan.frozen, skip=plan.reading.skip_bad_rows)
        self._seen: Rules | None = None
        self._outgrown = self._checked_names = self._failed = False
        #: Once a restart is certain, how far to read on in search of more reasons for one.
        self._search_end: int | None = None
        self._files = first
        self._file_ends = np.concatenate([[0], np.cumsum(np.maximum(plan.listing.sizes, 0))])
        self._partial_bytes = position.raw_bytes if position else 0
        self._rows = self._rows_before_file = rows

    @property
    def schema(self) -> Schema | None:
        return self._fitter.schema

    @property
    def rules(self) -> Rules | None:
        """The rules, with all that has been seen."""
        return self._seen or self._used_rules

    @property
    def _used_rules(self) -> Rules | None:
        return self._tasks.reader.builder.aligner.rules

    @property
    def done_bytes(self) -> int:
        return int(self._file_ends[self._files]) + self._partial_bytes

    @property
    def attached_entries(self) -> list[Entry]:
        return [entry for attachment in self._attachments for entry in attachment.entries]

    def each(self, take: Callable[[Result], None], after_step: Callable[[], object] = tuple) -> None:
        """Give ``take`` every result that is ready to store or holds an error, in order. Raises `Restart`."""

        def commit(results: list[Result]) -> None:
            for result in results:
                for ready in self._prepare(result):
                    take(ready)
            after_step()

        with ExitStack() as stack, suppress(Enough):
            for attachment in self._attachments:
                stack.enter_context(closing(attachment)).skip(self._attached_rows)
            stack.callback(self._tasks.close)
            self._scheduler.run(self._tasks, commit, self._alone)
            if self._search_end is not None:
                raise self._restart()
            for attachment in self._attachments:
                attachment.finish()

    def _alone(self) -> bool:
        most = self._plan.recipe.max_rows
        return self._tasks.alone() or (most is not None and most < _READ_AHEAD_FACTOR * max(self._rows, 1))

    def _prepare(self, result: Result) -> Iterator[Result]:
        if self._failed:  # the rest of a bad file counts for nothing, and how much of it was read varies
            result = Result(entries=result.entries, files=result.files)
        for numbered in self._numbering(result):
            ready = self._fit(numbered)
            if ready.error is not None and numbered.bundled and not self._attachments:
                yield from self._one_by_one(numbered.files)
                continue
            self._files += ready.files
            self._partial_bytes = ready.position.raw_bytes if ready.position else 0
            self._failed = (self._failed or ready.error is not None) and not ready.files
            if self._outgrown or self._fitter.widened:
                self._search(ready)
            else:
                yield from self._limit(ready)

    def _one_by_one(self, files: int) -> Iterator[Result]:
        """Read a bundle's files again, to learn which of them is at fault."""
        for unit in self._plan.units(self._files, self._files + files):
            for result in self._tasks.reader.results(unit):
                yield from self._prepare(result)

    def _search(self, result: Result) -> None:
        """Before a restart, read as much again to find other types to widen, so that restarts stay few."""
        if self._search_end is None:
            self._search_end = 0 if self._plan.kept else 2 * self.done_bytes
        if self.done_bytes >= self._search_end or (result.error and self._plan.options.on_error == "stop"):
            raise self._restart()

    def _restart(self) -> Restart:
        if self._outgrown:
            return Restart(replace(self._plan, rules=self.rules, schema=None))
        return Restart(replace(self._plan, rules=self.rules, schema=self.schema, floor=()))

    def _limit(self, result: Result) -> Iterator[Result]:
        """``--max-rows``: the result that reaches the limit is cut there, and finishes its files."""
        most, rows = self._plan.recipe.max_rows, result.rows
        self._rows = self._rows_before_file if self._failed or result.error else self._rows + len(rows)
        if result.files:
            self._rows_before_file = self._rows
        if most is None or self._rows < most:
            yield result
            return
        rows = rows.first(len(rows) - (self._rows - most))
        entries = result.entries or self._numbering.open_entries()
        if result.bundled:
            last = self._files - result.files + rows.segments.table.item(-1, 1)
            entries = entries[: self._plan.unit_end(last) - (self._files - result.files)]
        files = sum(entry.role == Role.ROWS for entry in entries)
        yield replace(result, rows=rows, entries=entries, files=files, position=None)
        raise Enough

    def _fit(self, result: Result) -> Result:
        used = self._used_rules
        if result.rules is not None and used is not None and not used.frozen:
            self._seen = (self._seen or used).joined(result.rules)
            self._outgrown |= used.outgrown_by(result.rules)
        if self._outgrown or result.error is not None:
            return result
        try:
            if self._attachments:
                result = self._attach(result)
            if not len(result.rows):
                return result
            if not self._checked_names:
                result = replace(result, notes=[*result.notes, *self._check_names(result.rows)])
            return replace(result, rows=self._fitter.fit(result.rows))
        except DataError as error:
            return replace(result, rows=Rows(), error=error)

    def _attach(self, result: Result) -> Result:
        # A stacked file is one row whatever lines it lost. Otherwise a skipped row takes its partner along.
        plan, rows = self._plan, result.rows
        wanted, kept = len(rows), None
        if rows.skipped and not (plan.recipe.stacks or plan.transform):
            wanted += len(rows.skipped)
            own = rows.segments.origins(np.arange(len(rows)))[:, 1].tolist()
            kept = np.searchsorted(sorted([*own, *(error.row or 0 for error in rows.skipped)]), own)
        for attachment in self._attachments if wanted else ():
            name = attachment.name
            if name in rows.block:
                raise UsageError(
                    f"--attach {name}: the sources have that field too; --drop {name} omits theirs"
                )
            try:
                added = attachment.take(wanted)
            except Outgrown as outgrown:
                wider = {**plan.attachments, name: replace(plan.attachments[name], rules=outgrown.rules)}
                raise Restart(replace(plan, attachments=wider, schema=None)) from None
            except DataError as error:
                raise error if error.path else rows.locate(error) from None
            if len(rows):
                values = added.block[name] if kept is None else added.block[name][kept]
                rows = replace(rows.with_fields({name: values}), headings={**rows.headings, **added.headings})
        if len(rows):
            names = list(plan.attachments)
            rows = cast_fields(rows, plan.recipe, skip_bad_rows=plan.reading.skip_bad_rows, only=names)
            rows = reshape_fields(rows, plan.recipe, only=names)
        notes, self._notes[:] = [*result.notes, *self._notes], []
        return replace(result, rows=rows, attached_rows=wanted, notes=notes)

    def _check_names(self, rows: Rows) -> list[Note]:
        """Refuse flags that name a field which does not exist. The first rows show which fields do."""
        self._checked_names = True
        plan, schema = self._plan, self._fitter.schema or ()
        if plan.model is not None:
            self._check_types(rows)
            absent = [field.name for field in schema if field.name not in rows.block]
            if not 0 < len(absent) < len(schema) or plan.options.append or not plan.options.like:
                return []
            self._fitter.schema = tuple(field for field in schema if field.name in rows.block)
            return [Note("absent", f"these sources have no {quote_some(absent)}")]
        fields = Selector(list(rows.block))
        columns = Selector([*(self.rules.names if self.rules else ()), *dict(plan.recipe.field).values()])
        wanted = [("--shape", name, False) for name in plan.recipe.shapes]
        wanted += [("--categories", name, False) for name, _ in plan.recipe.categories]
        wanted += [
            ("--dtype", item, True) for spec, _ in plan.recipe.targets if spec for item in columns.items(spec)
        ]
        for flag, name, or_column in wanted:
            if name not in fields and not (or_column and (fields.find(name) or columns.find(name))):
                raise UsageError(
                    f"{flag}: there is no {quote(name)}; the fields are {quote_some(rows.block, 12)}"
                )
        return []

    def _check_types(self, rows: Rows) -> None:
        """Refuse a ``--dtype`` that differs from the type in the store of ``--append`` or ``--like``."""
        kept = {field.name: field for field in self._fitter.schema or ()}
        for field, chosen in chosen_types(rows, self._plan.options.recipe):
            own = kept.get(field.name, field)
            if not isinstance(chosen, str) and field.dtype == chosen != own.dtype:
                raise UsageError(
                    f"--dtype asks for {chosen}, but the store's {quote(own.name)} is {own.describe()}, "
                    "which --append and --like keep; leave --dtype out"
                )
