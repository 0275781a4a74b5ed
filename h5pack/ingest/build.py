"""From tables to rows of fields: choose, transform, cast, stack, and add what the paths say."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from h5pack.axes import Constant, new_constants
from h5pack.errors import DataError, quote
from h5pack.formats.rules import Rules
from h5pack.formats.table import Table
from h5pack.ingest.fields.align import Aligner, Outgrown
from h5pack.ingest.fields.cast import cast_fields
from h5pack.ingest.fields.stack import join_rows, make_ragged, reshape_fields, stack
from h5pack.ingest.joins.attach import Attachments
from h5pack.ingest.joins.labels import keys_after_transform
from h5pack.ingest.joins.paths import join_paths
from h5pack.ingest.plan import Plan
from h5pack.ingest.recipe import Recipe
from h5pack.ingest.rows import UNSTORED, Result, Rows
from h5pack.schema import Array, Block
from h5pack.storage.ledger import Segments, member_path


class Builder:
    """Turns tables into `Result`s, in any thread. Lines and rows count from the first table it is given.

    Bad data comes back as a result's error, so that the first in the sources' order is the one reported.
    """

    def __init__(self, plan: Plan) -> None:
        self.aligner = Aligner(
            plan.recipe,
            plan.rules,
            plan.adopt,
            lenient=plan.model is not None,
            options=plan.reading,
            elsewhere=[*plan.joins.partitions, *plan.later_columns],
            apart=plan.columns_apart,
        )
        self.aligner.settled |= plan.update.kept is not None
        self._plan = plan
        self._recipe = plan.recipe

    def table(self, table: Table, path: str) -> Result:
        """The result of one table, where a file is not stacked or transformed and so can be streamed."""
        try:
            result = self._fields([table], path)
            return replace(result, rows=self._finish(result.rows, [path], result.rules))
        except DataError as error:
            return Result(error=error, lines=table.lines, member=table.member)
        except Outgrown as outgrown:
            return Result(rules=outgrown.rules, outgrown=True, lines=table.lines, member=table.member)

    def files(self, files: Sequence[tuple[str, list[Table]]], attached: Attachments | None = None) -> Result:
        """The result of a whole file, HDF5 group or sample, given as (path, tables) for each file.

        The fields of ``attached`` are joined before the transform.
        """
        path, member = files[0][0], files[0][1][0].member if files[0][1] else None
        try:
            results = []
            for path, tables in files:
                results.append(self._fields(tables, path, attached))
                if self._recipe.sample_key and not len(results[-1].rows):
                    raise DataError("it is empty, so its sample is incomplete")
            path, result = files[0][0], results[0]
            if self._recipe.sample_key:
                result = _combine(results, stack(join_rows([each.rows for each in results])))
            return replace(result, rows=self._finish(result.rows, [path], result.rules))
        except DataError as error:
            return Result(error=error.within(path), member=member)
        except Outgrown as outgrown:
            return Result(rules=outgrown.rules, outgrown=True, member=member)

    def bundle(self, table: Table, counts: Array, paths: list[str], files_a_row: int) -> Result | None:
        """The result of small files read as one table, with ``counts`` rows each. None on bad data."""
        recipe = self._recipe
        try:
            (rows,), rules = self.aligner.choose_fields([table], paths[0])
            rows = cast_fields(rows, recipe, will_stack=recipe.stacks and not table.one_row)
            block, starts = rows.block, np.cumsum(counts) - counts
            if recipe.stacks:
                starts = np.arange(len(paths) // files_a_row)
                block = block if table.one_row else stack(block, len(paths))
                block = stack(block, len(starts)) if recipe.sample_key else block
            segments = Segments(np.column_stack([starts, np.arange(len(starts)) * files_a_row, starts * 0]))
            rows = self._finish(Rows(block, rows.headings, segments, paths), paths, rules)
        except DataError:
            return None
        except Outgrown as outgrown:
            return Result(rules=outgrown.rules, outgrown=True)
        return Result(rows, notes=table.notes, rules=rules, bundled=True)

    def _fields(self, tables: list[Table], path: str, attached: Attachments | None = None) -> Result:
        """The tables of one file or group as one block, up to the point where files are stacked."""
        if not tables:
            return Result()
        first, transform, stacks = tables[0], self._plan.transform, self._recipe.stacks
        path = member_path(path, first.member)
        if first.breaks is not None and (stacks or self._plan.options.shuffle):  # neither keeps segments
            tables = [replace(table, breaks=None) for table in tables]
        parts, rules = self.aligner.choose_fields(tables, path)
        if transform is None:
            parts = [
                self._cast(rows, will_stack=stacks and not table.one_row)
                for table, rows in zip(tables, parts, strict=True)
            ]
        filled = [(table, rows) for table, rows in zip(tables, parts, strict=True) if len(rows)]
        rows = parts[0]
        if len(parts) > 1 or (filled and (stacks or transform)):
            skipped = tuple(error for each in parts for error in each.skipped)
            rows = replace(self._join(filled) if filled else Rows(), paths=[path], skipped=skipped)
        result = Result(
            rows,
            notes=[note for table in tables for note in table.notes],
            constants=first.constants if filled else {},
            rules=rules,
            lines=sum(table.lines for table in tables),
            empty_rows=sum(len(table.empty_rows) for table in tables),
            member=first.member,
            holds_gil=first.holds_gil,
        )
        result = attached.join(result, Recipe()) if attached else result
        if not (transform and filled):
            return result
        one_row = len(rows) == 1 and (stacks or all(table.one_row for table, _ in filled))
        return replace(result, rows=self._transform(result.rows, path, one_row=one_row))

    def _join(self, filled: list[tuple[Table, Rows]]) -> Rows:
        """A whole file's tables, stacked or end to end."""
        parts = [rows for _, rows in filled]
        if self._recipe.stacks:
            return Rows(self._stack_objects(filled), parts[0].headings)
        segments = Segments.joined([(each.segments, len(each)) for each in parts])
        return Rows(join_rows(parts), parts[0].headings, segments)

    def _transform(self, before: Rows, path: str, *, one_row: bool) -> Rows:
        """Call the transform. If it keeps the number of rows, they keep their origins and attached values."""
        assert self._plan.transform is not None
        # Under --concat, arrays of unequal lengths arrive as one row, and the transform makes rows of them.
        uneven = self._plan.reading.layout == "concat" and any(
            before.describe(name).row_shape for name in before.block
        )
        given = before.without_field(UNSTORED)
        rows = self._plan.transform(given, path, one_row=one_row, gives_rows=uneven).changed(given.block)
        for name in self._plan.joins.attached:
            if name not in rows.block and name in before.block and len(rows):
                if len(rows) != len(before):
                    problem = f"the transform changes the number of rows, so it must return {quote(name)} too"
                    raise DataError(f"{problem}, which --attach gives it")
                rows = rows.with_fields({name: before.block[name]})
        if UNSTORED in before.block and len(rows):
            keys = keys_after_transform(before.block[UNSTORED], rows, str(self._recipe.on))
            rows = rows.with_fields({UNSTORED: keys})
        if len(rows) != len(before):
            rows = replace(rows, segments=Segments.single())
        return self._cast(rows, will_stack=False)

    def _cast(self, rows: Rows, *, will_stack: bool) -> Rows:
        skip = self._plan.reading.skip_bad_rows
        return cast_fields(rows, self._recipe, skip_bad_rows=skip, will_stack=will_stack)

    def _stack_objects(self, filled: list[tuple[Table, Rows]]) -> Block:
        """One row for each object of a file."""
        stacked = []
        for run in _objects(filled):
            table, first = run[0]
            block = join_rows([rows for _, rows in run])
            block = block if table.one_row else stack(block)
            if self._recipe.layout == "ragged" and not self._recipe.sample_key and len(filled) > len(run):
                block = make_ragged(block)
            stacked.append(replace(first, block=block))
        return join_rows(stacked)

    def _finish(self, rows: Rows, files: list[str], rules: Rules | None) -> Rows:
        """Apply --ragged and --shape, and add fields from labels and ``files`` (paths without groups)."""
        if not len(rows):
            return rows
        joins, recipe = self._plan.joins, self._recipe
        if recipe.layout == "ragged":
            fixed = [name for name, each in joins.attached.items() if each.recipe.layout != "ragged"]
            rows = replace(rows, block=make_ragged(rows.block, but=fixed))
        if self._plan.single:
            return self._plan.single.of(rows, rules or self.aligner.rules)
        rows = join_paths(reshape_fields(rows, recipe), files, recipe, joins.partitions)
        return joins.labels.join(rows, recipe) if joins.labels else rows


def _objects(filled: list[tuple[Table, Rows]]) -> Iterator[list[tuple[Table, Rows]]]:
    """The tables of each pickled object."""
    start = 0
    for stop, (table, _) in enumerate(filled, 1):
        if table.ends_object or stop == len(filled):
            yield filled[start:stop]
            start = stop


def _combine(results: list[Result], block: Block) -> Result:
    """The results of a sample's files as one, with ``block`` for their rows."""
    first, constants = results[0], dict[str, Constant]()
    for each in results:
        constants |= new_constants(constants, each.constants)
    skipped = tuple(error for each in results for error in each.rows.skipped)
    return Result(
        Rows(block, first.rows.headings, paths=first.rows.paths, skipped=skipped),
        notes=[note for each in results for note in each.notes],
        constants=constants,
        rules=next((each.rules for each in results if each.rules), None),
        holds_gil=first.holds_gil,
    )
