"""``--on-error skip-file``: keeping a bad first file from deciding which fields the others must have."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from dataclasses import replace

import numpy as np

from h5pack.errors import H5packError
from h5pack.ingest.first_rows import with_rules
from h5pack.ingest.loop import Sink, read_rows
from h5pack.ingest.plan import Plan
from h5pack.ingest.rows import Result, Rows
from h5pack.ingest.summary import Collector
from h5pack.scheduler import Scheduler

# The files or samples that vote, spread evenly from the first to the last. Few do if they agree.
_FEW, _MANY = 3, 11


def with_usual_fields(plan: Plan) -> Plan:
    """The plan with its first rules. If bad files are skipped, those are the rules of most files."""
    units = len(plan.unit_starts) - 1
    if plan.options.on_error != "skip-file" or plan.frozen or plan.options.views or units < _FEW:
        return with_rules(plan)
    firsts: dict[int, _FirstRows] = {}
    for voters in (_FEW, _MANY):
        for unit in np.linspace(0, units - 1, voters).astype(int).tolist():
            firsts[unit] = firsts.get(unit) or _read_first_rows(plan, unit)
        votes = Counter(firsts[unit].layout for unit in sorted(firsts) if firsts[unit].layout)
        if votes.get(firsts[0].layout) == len(firsts):
            break
    if not votes or (usual := votes.most_common(1)[0][0]) == firsts[0].layout:
        return with_rules(plan)
    unit = min(unit for unit, first in firsts.items() if first.layout == usual)
    learned = with_rules(plan.take(np.arange(plan.unit_starts[unit], len(plan.listing))))
    model = firsts[unit].result
    return replace(
        plan,
        rules=learned.rules or model.rules,
        schema=model.schema,
        constants=model.constants,
        notes=learned.notes,
    )


class _FirstRows(Sink):
    """Keeps the schema and rules of the first rows."""

    result = Result()

    @property
    def layout(self) -> frozenset[object]:
        """What files must share to be stored together. It is empty if there were no rows."""
        schema = self.result.schema
        fields = [
            (each.name, each.shape, frozenset(each.columns or ()), str(each.attrs.get("units")))
            for each in schema
        ]
        rates = [each.encoding.rate for each in schema if each.encoding]
        constants = [(name, str(each.values)) for name, each in self.result.constants.items()]
        return frozenset([*fields, *rates, *constants])

    def take(self, result: Result) -> None:
        self.result, self.full = replace(result, rows=Rows()), bool(result.schema)

    def restart(self, plan: Plan) -> None:
        """Nothing was taken, as the first rows are enough."""


def _read_first_rows(plan: Plan, unit: int) -> _FirstRows:
    first = _FirstRows()
    with Scheduler(1) as scheduler, suppress(H5packError):  # the conversion will report it
        own = with_rules(plan.take(np.arange(*plan.unit_starts[unit : unit + 2])))
        read_rows(own, first, scheduler, Collector())
    return first
