"""``--attach``: a field from other files, row for row."""

from __future__ import annotations

from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np

from h5pack.errors import DataError, Note, quote_some
from h5pack.formats.rules import Rules, Trait
from h5pack.ingest.fields.align import Outgrown
from h5pack.ingest.fields.stack import join_rows
from h5pack.ingest.plan import Plan
from h5pack.ingest.rows import Heading, Rows
from h5pack.ingest.tasks import Numbering, Tasks
from h5pack.scheduler import Scheduler
from h5pack.schema import Values
from h5pack.storage.ledger import Entry, Role


class Attachment:
    """Hands out the rows of the attached files in pieces of whatever length the main sources need."""

    def __init__(self, name: str, plan: Plan, scheduler: Scheduler, note: Callable[[Note], None]) -> None:
        self.name = name
        self._listing = plan.listing
        self._finished: list[Entry] = []
        self._label = f"--attach {name}"
        self._tasks = Tasks(plan, scheduler)
        self.blocks = self._read(scheduler, note)
        self._held = Rows()
        self._taken = 0

    @property
    def entries(self) -> list[Entry]:
        """A record for each file. Those that ``--max-rows`` left unfinished have no CRC."""
        rest = self._listing[len(self._finished) :]
        return [*self._finished, *(Entry(s.path, s.size, s.mtime_ns, role=Role.ATTACHED) for s in rest)]

    def take(self, count: int) -> Rows:
        """The next rows."""
        parts = []
        while count:
            rows = self._held or next(self.blocks, None)
            if rows is None:
                raise DataError(f"{self._label} has only {self._taken:,} rows, and the sources have more")
            values = rows.block[self.name]
            parts.append(Rows({self.name: values[:count]}, rows.headings, paths=rows.paths))
            self._held = Rows({self.name: values[count:]}, rows.headings, paths=rows.paths)
            self._taken += len(parts[-1])
            count -= len(parts[-1])
        return Rows(join_rows(parts), parts[0].headings)

    def skip(self, count: int) -> None:
        while count:
            count -= len(self.take(min(count, len(self._held) or 1)))

    def finish(self) -> None:
        """Refuse rows that are left over."""
        if left := len(self._held) + sum(map(len, self.blocks)):
            raise DataError(
                f"{self._label} has {self._taken + left:,} rows, but the sources have {self._taken:,}",
                path=self.entries[-1].path,
            )

    def close(self) -> None:
        self._tasks.close()
        with suppress(ValueError):  # a worker is still waiting for it, as for a pipe
            self.blocks.close()

    def _read(self, scheduler: Scheduler, note: Callable[[Note], None]) -> Generator[Rows]:
        numbering = Numbering()
        with closing(scheduler.results(self._tasks, self._tasks.alone)) as steps:
            for result in (each for results in steps for own in results for each in numbering(own)):
                rules = self._tasks.reader.builder.aligner.rules
                for each in result.notes:
                    note(each)
                if result.error is not None:
                    raise result.error
                if result.rules and rules and not rules.frozen and rules.outgrown_by(result.rules):
                    raise Outgrown(result.rules)
                files = [entry for entry in result.entries if entry.role == Role.ROWS]
                self._finished += [entry._replace(role=Role.ATTACHED) for entry in files]
                if result.rows:
                    values, heading = self._only_field(result.rows, result.rules or rules)
                    yield replace(result.rows, block={self.name: values}, headings={self.name: heading})

    def _only_field(self, rows: Rows, rules: Rules | None) -> tuple[Values, Heading]:
        names = [name for name in rows.block if name != "index"] or ["index"]
        if self.name not in names and len(names) > 1:
            problem = f"{self._label} needs one field, or one of its name, but has {quote_some(names)}"
            raise rows.locate(DataError(problem))
        name = self.name if self.name in names else names[0]
        values, heading = rows.block[name], rows.headings.get(name, Heading())
        if rules and heading.columns and len(heading.columns) == 1 and isinstance(values, np.ndarray):
            # A table of one column is that column, in its own type.
            seen = rules.traits[rules.find(heading.columns[0]) or 0] & (
                Trait.BOOL | Trait.INT | Trait.FLOAT | Trait.GAP
            )
            own = (
                {Trait.INT: np.int64, Trait.BOOL: np.bool_}.get(int(seen))
                if values.dtype == np.float64
                else None
            )
            return values[..., 0].astype(own or values.dtype), Heading()
        return values, Heading(heading.columns, loose=heading.loose)
