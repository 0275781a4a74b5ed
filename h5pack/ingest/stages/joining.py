"""The joins that need the rows in order: attached files, and the fields that a store's old rows had."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from h5pack.errors import Note
from h5pack.ingest.joins.attach import Attachments
from h5pack.ingest.plan import Plan
from h5pack.ingest.rows import UNSTORED, Result
from h5pack.ingest.tasks import Tasks
from h5pack.units import count


class Joining:
    """Adds those fields, and drops the rows that ``--on`` found no label for under ``--unmatched drop``."""

    def __init__(self, plan: Plan, attached: Attachments, tasks: Tasks) -> None:
        self._plan = plan
        self._attached = attached
        self._dropped = 0
        # A transform gets attached fields in its task. If all go by name, the task reads its own.
        by_name = all(own.pairs is not None for own in plan.joins.attached.values())
        self._read_in_tasks = plan.transform_gets_attached and by_name
        if plan.transform_gets_attached and not by_name:
            tasks.give_to_transform(attached)

    def join(self, result: Result, first_file: int) -> Result:
        if not self._plan.transform_gets_attached:
            result = self._attached.join(result, self._plan.recipe)
        if UNSTORED in result.rows.block:  # only now, as dropped rows have attached ones too
            labelled, rows = np.asarray(result.rows.block[UNSTORED]), result.rows.without_field(UNSTORED)
            rows = rows if labelled.all() else rows.only(np.flatnonzero(labelled))
            result = replace(result, rows=rows, unlabelled=len(labelled) - len(rows))
        carried = self._plan.update.carried
        return carried.join(result, first_file) if carried else result

    def count(self, result: Result) -> None:
        """Count the dropped rows of a result, once it is certain that it will not be read again."""
        self._dropped += result.unlabelled

    def finish(self, *, cut_short: bool) -> Result:
        """The last result, with the records of the attached files. Rows left over in them are an error."""
        if not (cut_short or self._read_in_tasks):
            self._attached.refuse_rest()
        note = Note(
            "unmatched rows", f"left out {count(self._dropped, 'row')} without a label", warning=False
        )
        return Result(entries=self._attached.entries, notes=[note] if self._dropped else [])
