"""Where each result stands: its lines and rows within its file, and the files and bytes before it."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import closing
from dataclasses import replace

import numpy as np

from h5pack.errors import Note
from h5pack.ingest.plan import Plan
from h5pack.ingest.rows import Position, Result, Start


def numbered(results: Generator[Result], start: Position | None = None) -> Generator[Result]:
    """The results with their lines and rows counted from the start of their file or HDF5 group.

    Where a group ends inside a file, a result with its record is put in.
    """
    at = start or Position()
    with closing(results):
        for result in results:
            if not result.copied:
                if at.member not in (None, result.member) and result.error is None:
                    yield Result(entries=at.open_entries()[:1])
                    at = replace(at, rows=0)
                result, at = _number(result, at)
            yield result
            del result


def _number(result: Result, at: Position) -> tuple[Result, Position]:
    """A result that follows the position ``at``, and the position after it."""
    rows = result.rows
    source = result.position.source if result.position else (*result.entries[-1:], at.source)[0]
    if result.error is not None:
        result.error.within(source.path, lines=at.lines, rows=at.rows)
    elif (at.lines or at.rows) and rows.paths:
        result = replace(result, rows=rows.after(at.lines, at.rows))
    if result.files:
        group = Position(source, member=result.member).open_entries()[:-1]
        return replace(result, entries=[*group, *result.entries]) if group else result, Position()
    lines, done = at.lines + result.lines, at.rows + len(rows) + len(rows.skipped) + result.empty_rows
    at = replace(result.position or Position(source), lines=lines, rows=done, member=result.member)
    return replace(result, position=at) if result.position else result, at


class Progress:
    """Counts the files and bytes that have been read, and knows whether the file under way has failed."""

    def __init__(self, plan: Plan, start: Start) -> None:
        self.files = start.files
        self._ends = np.concatenate([[0], np.cumsum(np.maximum(plan.listing.sizes, 0))])
        self._failed = False
        self._empty = start.position is None

    def begin(self, result: Result) -> Result:
        """The result, with a warning if it ends a file that had no rows.

        After an error, the file's later results are emptied, as their number depends on the workers.
        """
        if self._failed:
            return Result(entries=result.entries, files=result.files)
        self._empty &= not (len(result.rows) or result.rows.skipped or result.error or result.copied)
        if not (result.files and self._empty):
            return result
        note = Note("empty", f"{result.entries[-1].path} has no rows (others like it are not named)")
        return replace(result, notes=[*result.notes, note])

    def count(self, result: Result) -> Result:
        self.files += result.files
        self._failed = (self._failed or result.error is not None) and not result.files
        self._empty |= bool(result.files)
        under_way = result.position.raw_bytes if result.position else 0
        return replace(result, done_bytes=self._ends.item(self.files) + under_way)
