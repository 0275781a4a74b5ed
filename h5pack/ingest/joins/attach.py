"""``--attach``: fields from other files, whose rows go with those of the sources."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from h5pack.axes import new_constants
from h5pack.casting import with_gaps
from h5pack.errors import DataError
from h5pack.ingest.fields.stack import join_rows
from h5pack.ingest.identity import entry_of
from h5pack.ingest.joins.join import join
from h5pack.ingest.plan import Plan, Widened
from h5pack.ingest.recipe import Recipe
from h5pack.ingest.rows import Heading, Result, Rows, Start
from h5pack.ingest.stages.named_files import with_named_files
from h5pack.ingest.stages.progress import numbered
from h5pack.schema import take_rows
from h5pack.storage.ledger import Entry, Role, file_among

#: Reads the files of a plan.
Read: TypeAlias = Callable[[Plan], Generator[Result]]


class Attachments:
    """Gives the rows of the sources, as they come in order, the next rows of every attached field."""

    def __init__(self, plan: Plan, read: Read, start: Start = Start()) -> None:  # noqa: B008
        self._plan = plan
        self._fields = [_Attachment(name, plan, read, start) for name in plan.joins.attached]

    def join(self, result: Result, recipe: Recipe) -> Result:
        """The result with the attached fields, in the types and shapes of ``recipe``."""
        rows = result.rows
        # A stacked file is one row whatever lines it lost. Otherwise a skipped row takes its partner along.
        gaps = [] if self._plan.recipe.stacks else [error.row or 0 for error in rows.skipped]
        wanted, kept = len(rows) + len(gaps), None
        if not (self._fields and wanted):
            return result
        runs = [(rows.paths[0], wanted)] if gaps else [(rows.paths[n], length) for n, length in rows.runs()]
        if gaps:
            own = rows.segments.origins(np.arange(len(rows)))[:, 1].tolist()
            kept = np.searchsorted(sorted([*own, *gaps]), own)
        added = Rows()
        for field in self._fields:
            try:
                taken = field.take(runs)
            except DataError as error:
                raise error if error.path else rows.locate(error) from None
            added = Rows(added.block | taken.block, {**added.headings, **taken.headings})
            result = field.add_findings(result)
        if len(rows):
            added = added if kept is None else replace(added, block=take_rows(added.block, kept))
            rows = join(rows, added, recipe, "--attach", skip_bad_rows=self._plan.reading.skip_bad_rows)
        return replace(result, rows=rows, attached_rows=wanted)

    def refuse_rest(self) -> None:
        """Raise if attached rows are left over."""
        for field in self._fields:
            field.refuse_rest()

    @property
    def entries(self) -> list[Entry]:
        """A record for each attached file. Those that were not read to their end here have no CRC."""
        return [entry for field in self._fields for entry in field.entries]

    def close(self) -> None:
        for field in self._fields:
            field.close()


class PairCheck:
    """Checks that each attached file has as many rows as the source that it is paired with."""

    def __init__(self, attached: Plan, first_file: int = 0) -> None:
        self._attached = attached
        self._files = first_file
        #: The attached rows that have not been matched yet, as [file, rows].
        self._waiting: deque[list[int]] = deque()

    def read(self, result: Result) -> None:
        """Count the rows of a result of the attached files."""
        for source, length in result.rows.runs() if len(result.rows) else ():
            self._waiting.append([self._files + (source if result.bundled else 0), length])
        self._files += result.files

    def match(self, partner: int, rows: int) -> None:
        """Match the next attached rows with that many of a source whose partner is that file."""
        while rows:
            if not self._waiting or self._waiting[0][0] != partner:
                raise self.mismatch(partner)
            used = min(rows, self._waiting[0][1])
            rows, self._waiting[0][1] = rows - used, self._waiting[0][1] - used
            if not self._waiting[0][1]:
                self._waiting.popleft()

    def mismatch(self, wanted: int | None = None) -> DataError:
        """The error for rows that are left over, or else for the lack of rows in the file ``wanted``."""
        more = bool(self._waiting) and (wanted is None or self._waiting[0][0] < wanted)
        file = self._waiting[0][0] if more else wanted or 0
        source = next(path for path, partner in (self._attached.pairs or {}).items() if partner == file)
        return DataError(
            f"it has {'more' if more else 'fewer'} rows than {source}, with which its name pairs it; mend "
            "one of them, or pair all rows in their order with --pair position",
            path=self._attached.listing.path(file),
        )


class _Attachment:
    """Hands out the rows of one field's files, in pieces of whatever length the sources need."""

    def __init__(self, name: str, plan: Plan, read: Read, start: Start) -> None:
        self._name = name
        self._label = f"--attach {name}"
        self._plan = plan
        self._own = own = plan.joins.attached[name]
        self._finished: list[Entry] = []
        self._skipped = start.attached_rows + start.attached_rows_under_way
        if own.pairs is not None:  # a resumed conversion need not read the partners of its finished files
            done = sum(path in own.pairs for path in plan.listing[: start.files].paths())
            self._finished += map(entry_of, own.listing[:done])
            under_way = start.files < len(plan.listing) and plan.listing.path(start.files) in own.pairs
            self._skipped = start.attached_rows_under_way if under_way else 0
        self._check = PairCheck(own, len(self._finished))
        self._blocks = self._read(read(replace(own, listing=own.listing[len(self._finished) :])))
        self._first = len(self._finished)
        #: The results that were read for the last rows, if they have notes or constants.
        self._findings: list[Result] = []
        self._held = Rows()
        self._taken = 0

    @property
    def entries(self) -> list[Entry]:
        unfinished = map(entry_of, self._own.listing[len(self._finished) :])
        return [entry._replace(role=Role.ATTACHED) for entry in (*self._finished, *unfinished)]

    def take(self, runs: list[tuple[str, int]]) -> Rows:
        """The rows for runs of the sources' rows, each given as its source and its length."""
        self._skip_used_rows()
        pairs, single = self._own.pairs, self._own.single
        if pairs is None:
            wanted = sum(length for _, length in runs)
            if len(rows := self._next(wanted)) < wanted:
                raise DataError(f"{self._label} has only {self._taken:,} rows, and the sources have more")
            return rows
        partners = [(pairs.get(file_among(pairs, path) or "", -1), length) for path, length in runs]
        paired = [(partner, length) for partner, length in partners if partner >= 0]
        rows = self._next(sum(length for _, length in paired))
        for partner, length in paired:
            self._check.match(partner, length)
        if single is None or single.like is None:
            return rows
        matched = np.repeat([partner >= 0 for partner, _ in partners], [length for _, length in partners])
        block = {self._name: with_gaps(single.like, rows.block.get(self._name), matched)}
        return Rows(block, rows.headings or {self._name: Heading(single.like.columns)})

    def add_findings(self, result: Result) -> Result:
        """The result with the notes and constants of the files that were read for it."""
        findings, self._findings = self._findings, []
        for own in findings:
            try:
                constants = {**result.constants, **new_constants(result.constants, own.constants)}
            except DataError as error:
                raise own.rows.locate(error) from None
            result = replace(result, constants=constants, notes=[*result.notes, *own.notes])
        return result

    def refuse_rest(self) -> None:
        self._skip_used_rows()
        left = len(self._held) + sum(map(len, self._blocks))
        if left and self._own.pairs is not None:
            raise self._check.mismatch()
        if left:
            raise DataError(
                f"{self._label} has {self._taken + left:,} rows, but the sources have {self._taken:,}",
                path=self.entries[-1].path,
            )

    def close(self) -> None:
        self._blocks.close()

    def _next(self, count: int) -> Rows:
        """That many rows, or as many as are left."""
        parts = []
        while count and (rows := self._held or next(self._blocks, None)):
            values = rows.block[self._name]
            parts.append(Rows({self._name: values[:count]}, rows.headings, paths=rows.paths))
            self._held = Rows({self._name: values[count:]}, rows.headings, paths=rows.paths)
            self._taken += len(parts[-1])
            count -= len(parts[-1])
        return Rows(join_rows(parts), parts[0].headings) if parts else Rows()

    def _skip_used_rows(self) -> None:
        """Pass over the rows that were attached before the conversion was resumed."""
        while self._skipped and (count := len(self._next(min(self._skipped, len(self._held) or 1)))):
            self._skipped -= count
            if self._own.pairs is not None:
                self._check.match(self._first, count)

    def _read(self, unnumbered: Generator[Result]) -> Generator[Rows]:
        with closing(with_named_files(numbered(unnumbered), self._own)) as results:
            for result in results:
                if result.notes or result.constants:
                    self._findings.append(result)
                if result.error is not None:
                    raise result.error
                if result.outgrown:
                    wider = replace(self._own, rules=result.rules)
                    raise Widened(replace(self._plan.with_attached({self._name: wider}), schema=None))
                self._finished += [entry for entry in result.entries if entry.role == Role.ROWS]
                if self._own.pairs is not None:
                    self._check.read(result)
                if result.rows:
                    yield result.rows
