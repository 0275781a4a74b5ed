"""``--max-rows``: ending a conversion after that many rows."""

from __future__ import annotations

from dataclasses import replace

from h5pack.ingest.plan import Plan
from h5pack.ingest.rows import Result, Start
from h5pack.storage.ledger import Role

# Workers read ahead only if this many times the rows so far are still wanted.
_READ_AHEAD_FACTOR = 64


class Limit:
    """Counts the rows that are kept, and cuts the result that reaches the limit."""

    def __init__(self, plan: Plan, start: Start) -> None:
        self.reached = False
        self._plan = plan
        self._most = plan.recipe.max_rows
        self._rows = self._rows_before_file = start.rows

    def is_near(self) -> bool:
        return self._most is not None and self._most < _READ_AHEAD_FACTOR * max(self._rows, 1)

    def cut(self, result: Result, first_file: int) -> Result:
        """The result up to the limit. One that reaches it finishes the files that it has begun."""
        self._rows = self._rows_before_file if result.error else self._rows + len(result.rows)
        if result.files:
            self._rows_before_file = self._rows
        if self._most is None or self._rows < self._most:
            return result
        self.reached = True
        rows = result.rows.first(len(result.rows) - (self._rows - self._most))
        entries = result.position.open_entries() if result.position else result.entries
        if result.bundled:
            last_file = first_file + rows.segments.table.item(-1, 1)
            entries = entries[: self._plan.unit_end(last_file) - first_file]
        files = sum(entry.role == Role.ROWS for entry in entries)
        return replace(result, rows=rows, entries=entries, files=files, position=None)
