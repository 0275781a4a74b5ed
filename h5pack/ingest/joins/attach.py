"""``--attach``: fields from other files, row for row."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import closing
from dataclasses import replace

import numpy as np

from h5pack.axes import new_constants
from h5pack.errors import DataError, Note
from h5pack.ingest.fields.stack import join_rows
from h5pack.ingest.identity import entry_of
from h5pack.ingest.joins.join import join
from h5pack.ingest.plan import Plan, Widened
from h5pack.ingest.rows import Result, Rows, Start
from h5pack.ingest.stages.progress import numbered
from h5pack.ingest.tasks import Tasks
from h5pack.scheduler import Scheduler
from h5pack.schema import take_rows
from h5pack.storage.ledger import Entry, Role


class Attachments:
    """The stage that gives each result the next rows of every attached field."""

    def __init__(self, plan: Plan, scheduler: Scheduler, start: Start) -> None:
        self._plan = plan
        self._fields = [_Attachment(name, plan, scheduler) for name in plan.joins.attached]
        self._used_before = start.attached_rows

    def join(self, result: Result, first_file: int) -> Result:
        plan, rows = self._plan, result.rows
        # A stacked file is one row whatever lines it lost. Otherwise a skipped row takes its partner along.
        gaps = [] if plan.recipe.stacks or plan.transform else [error.row or 0 for error in rows.skipped]
        wanted, kept = len(rows) + len(gaps), None
        if not (self._fields and wanted):
            return result
        self._skip_used_rows()
        if gaps:
            own = rows.segments.origins(np.arange(len(rows)))[:, 1].tolist()
            kept = np.searchsorted(sorted([*own, *gaps]), own)
        added, notes = Rows(), list(result.notes)
        for field in self._fields:
            try:
                taken = field.take(wanted)
            except DataError as error:
                raise error if error.path else rows.locate(error) from None
            added = Rows(added.block | taken.block, {**added.headings, **taken.headings})
            notes += field.take_notes()
            result = field.add_constants(result)
        if len(rows):
            added = added if kept is None else replace(added, block=take_rows(added.block, kept))
            rows = join(rows, added, plan.recipe, "--attach", skip_bad_rows=plan.reading.skip_bad_rows)
        return replace(result, rows=rows, attached_rows=wanted, notes=notes)

    def _skip_used_rows(self) -> None:
        """Pass over the rows that were attached before the conversion was resumed."""
        for field in self._fields:
            field.skip(self._used_before)
        self._used_before = 0

    def finish(self, *, cut: bool) -> list[Entry]:
        """A record of each attached file. Rows left over are refused, unless the sources were ``cut``."""
        self._skip_used_rows()
        for field in () if cut else self._fields:
            field.refuse_rest()
        return [entry for field in self._fields for entry in field.entries]

    def close(self) -> None:
        for field in self._fields:
            field.close()


class _Attachment:
    """Hands out the rows of one field's files, in pieces of whatever length the sources need."""

    def __init__(self, name: str, plan: Plan, scheduler: Scheduler) -> None:
        self._name = name
        self._label = f"--attach {name}"
        self._plan = plan
        self._own = plan.joins.attached[name]
        self._blocks = self._read(Tasks(self._own, scheduler, Start()))
        self._finished: list[Entry] = []
        self._notes: list[Note] = []
        self._constants: list[Result] = []
        self._held = Rows()
        self._taken = 0

    @property
    def entries(self) -> list[Entry]:
        """A record for each file. Those that ``--max-rows`` left unfinished have no CRC."""
        unfinished = map(entry_of, self._own.listing[len(self._finished) :])
        return [entry._replace(role=Role.ATTACHED) for entry in (*self._finished, *unfinished)]

    def take(self, count: int) -> Rows:
        """The next rows."""
        parts = []
        while count:
            rows = self._held or next(self._blocks, None)
            if rows is None:
                raise DataError(f"{self._label} has only {self._taken:,} rows, and the sources have more")
            values = rows.block[self._name]
            parts.append(Rows({self._name: values[:count]}, rows.headings, paths=rows.paths))
            self._held = Rows({self._name: values[count:]}, rows.headings, paths=rows.paths)
            self._taken += len(parts[-1])
            count -= len(parts[-1])
        return Rows(join_rows(parts), parts[0].headings)

    def take_notes(self) -> list[Note]:
        notes, self._notes = self._notes, []
        return notes

    def add_constants(self, result: Result) -> Result:
        """The result with the constants of the files that were read for it, which must agree with its own."""
        found, self._constants = self._constants, []
        for own in found:
            try:
                result = replace(
                    result, constants={**result.constants, **new_constants(result.constants, own.constants)}
                )
            except DataError as error:
                raise own.rows.locate(error) from None
        return result

    def skip(self, count: int) -> None:
        while count:
            count -= len(self.take(min(count, len(self._held) or 1)))

    def refuse_rest(self) -> None:
        if left := len(self._held) + sum(map(len, self._blocks)):
            raise DataError(
                f"{self._label} has {self._taken + left:,} rows, but the sources have {self._taken:,}",
                path=self.entries[-1].path,
            )

    def close(self) -> None:
        self._blocks.close()

    def _read(self, tasks: Tasks) -> Generator[Rows]:
        with closing(numbered(tasks.results())) as results:
            for result in results:
                self._notes += result.notes
                self._constants += [result] if result.constants else []
                if result.error is not None:
                    raise result.error
                rules = tasks.rules
                if result.rules and rules and not rules.frozen and rules.outgrown_by(result.rules):
                    wider = replace(self._own, rules=result.rules)
                    raise Widened(replace(self._plan.with_attached({self._name: wider}), schema=None))
                self._finished += [entry for entry in result.entries if entry.role == Role.ROWS]
                if result.rows:
                    yield result.rows
