"""Reading and writing one field that `h5pack attach` adds to a store."""

from __future__ import annotations

import pathlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from h5pack.casting import with_gaps
from h5pack.errors import DataError, quote
from h5pack.files.urls import redact
from h5pack.formats.objects.values import as_values
from h5pack.formats.table import BLOCK_BYTES
from h5pack.ingest.commit import Commit
from h5pack.ingest.destination import Destination, group_path
from h5pack.ingest.fields.cast import cast_fields
from h5pack.ingest.fields.fit import Fitter
from h5pack.ingest.fields.single import SingleField
from h5pack.ingest.identity import is_file
from h5pack.ingest.joins.attach import PairCheck
from h5pack.ingest.joins.pairs import pair_files
from h5pack.ingest.loop import Sink, read_rows
from h5pack.ingest.options import Options
from h5pack.ingest.plan import Plan
from h5pack.ingest.recipe import Recipe
from h5pack.ingest.rows import Result, Rows
from h5pack.ingest.search import find_readable
from h5pack.ingest.side_inputs import attached_plan
from h5pack.ingest.stores import in_source_order, open_whole
from h5pack.ingest.summary import Collector, Observer
from h5pack.reading.blocks import read_block, scan
from h5pack.reading.store import Store
from h5pack.scheduler import Scheduler
from h5pack.schema import Array, Field, Values, copy_values
from h5pack.storage.existing import Existing
from h5pack.storage.format import Manifest
from h5pack.storage.history import Addition
from h5pack.storage.ledger import Entry, Role, Segments
from h5pack.system import real_path


def plan_addition(
    name: str, addition: Addition, options: Options, store: Existing, sources: list[str]
) -> Plan:
    """The plan that reads an added field. Its files may be paired with the store's ``sources``."""
    recipe = Recipe.parse(addition.flags)
    listing = find_readable([str(addition.source)], ignore={real_path(options.output)})
    single, made = SingleField(name, recipe), Recipe.of_store(store)
    own = Plan(options, Recipe(layout="concat"), listing, single=single, notes=listing.notes)
    pairs = pair_files(sources, listing.path_list(), recipe.pair, made.sample_key) if sources else None
    if pairs is not None:
        if lonely := [path for path in sources if path not in pairs]:
            remedy = "--pair REGEX gives the name to pair by, and --pair position pairs row for row"
            raise DataError(f"{quote(name)} has no file of its name; {remedy}", path=lonely[0])
        layout = made.layout if made.layout in ("stack", "ragged") and not made.sample_key else "concat"
        own = replace(own, recipe=Recipe(layout=layout), pairs=pairs).partners_of(sources)
    return attached_plan(own, name, recipe)


def rows_of_files(store: Existing, path: str, group: str | None, rows: int) -> dict[str, int]:
    """How many of a store's first ``rows`` each of its files gave. Empty unless files gave them all."""
    segments, _ = in_source_order(store, path, group_path(group))
    starts, sources, _ = segments.between(0, rows).table.T
    files = np.flatnonzero([entry.role != Role.GROUP for entry in store.entries])
    counts = np.bincount(files[np.searchsorted(files, sources)], weights=np.diff(starts, append=rows))
    found = {
        entry.path: int(n) for entry, n in zip(store.entries, counts, strict=False) if n and is_file(entry)
    }
    return found if sum(found.values()) == rows else {}


class NewField(Sink):
    """Writes a field beside the rows that the store has.

    With ``places``, the store's row for each value, the values first go to a store of their own beside it.
    """

    def __init__(
        self, name: str, addition: Addition, places: Array | None, commit: Commit, scheduler: Scheduler
    ) -> None:
        self._name = name
        self._addition = addition
        self._places = places
        self._wanted = addition.rows if places is None else len(places)
        self._commit = commit
        self._scheduler = scheduler
        self._waiting: Commit | None = None
        self._rows = 0
        self._entries: list[Entry] = []
        self._pairs: PairCheck | None = None

    def read_files(self, plan: Plan, source: str, counts: Iterable[int], observer: Observer) -> None:
        """``counts`` are the rows of the store's files, for a plan whose files are paired with them."""
        if not (plan.has_pipe or self._addition.optional):
            self._addition = replace(self._addition, source=redact(source))
        self.restart(plan)
        with self._writing():
            read_rows(plan, self, self._scheduler, observer)
            if self._pairs:
                for partner, rows in enumerate(counts):
                    self._pairs.match(partner, rows)
                if self._rows > self._wanted:
                    raise self._pairs.mismatch()
        self._commit.writer.add_sources(self._entries)

    def read_python(self, given: Any, recipe: Recipe) -> None:
        fitter = Fitter(None, frozen=True, skip=False)
        with self._writing():
            for rows in filter(None, _python_blocks(self._name, given)):
                self.take(Result(fitter.fit(cast_fields(rows, recipe)), schema=fitter.schema or ()))
                if self._rows > self._wanted:
                    raise DataError(
                        f"{quote(self._name)} has more rows than the {self._wanted:,} that are wanted"
                    )

    def take(self, result: Result) -> None:
        self._entries += [
            each._replace(role=Role.ATTACHED) for each in result.entries if each.role == Role.ROWS
        ]
        if self._pairs:
            self._pairs.read(result)
        first, self._rows = not self._rows, self._rows + len(result.rows)
        if not len(result.rows) or self._rows > self._wanted:
            return
        if self._waiting is None:
            self._write(result.schema[0], result.rows.block[self._name], first=first)
            return
        if first:
            self._waiting.start(Manifest())
            self._waiting.define(result.schema, {})
        self._waiting.take(Result(Rows(result.rows.block)))
        self._scheduler.hand_over_chores()

    def restart(self, plan: Plan) -> None:
        self._rows, self._entries = 0, []
        self._pairs = None if plan.pairs is None else PairCheck(plan)

    def _write(self, field: Field, values: Values, *, first: bool) -> None:
        if first:
            self._commit.writer.add_field(field, self._addition)
        self._commit.writer.write_field(self._name, values)
        self._scheduler.hand_over_chores()
        self._commit.checkpoint_if_due()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Check the number of the values that are taken in this block, and put them in their places."""
        with ExitStack() as stack:
            if self._places is not None:
                self._scheduler.finish_chores()  # `Commit.start` would drop those still waiting
                path = f"{self._commit.writer.output.path}.values"
                place = stack.enter_context(Destination(path, None, overwrite=True))
                stack.callback(pathlib.Path(path).unlink, missing_ok=True)
                self._waiting = stack.enter_context(closing(Commit(place, self._scheduler, Collector())))
            yield
            if self._rows != self._wanted:
                whose = "rows= names" if self._addition.optional else "the store has"
                raise DataError(f"{quote(self._name)} has {self._rows:,} rows, but {whose} {self._wanted:,}")
            if self._waiting is not None:
                self._waiting.take(Result(entries=[Entry("")]))
                (field,) = self._waiting.finish().schema
                self._put_in_places(stack.enter_context(open_whole(path, "/")), field)
                self._scheduler.finish_chores()

    def _put_in_places(self, waiting: Store, field: Field) -> None:
        numbers = np.full(self._addition.rows, -1)
        numbers[self._places] = np.arange(self._wanted)
        step = max(1, next(scan(waiting, BLOCK_BYTES)).stop, BLOCK_BYTES // 1024 // max(field.item_bytes, 1))
        for start in range(0, len(numbers), step):
            own = numbers[start : start + step]
            values = read_block(waiting, own[own >= 0])[self._name] if own.max() >= 0 else None
            if self._addition.optional or values is None:
                values = with_gaps(field, values, own >= 0)
            self._write(replace(field, dtype=Field.of(field.name, values).dtype), values, first=not start)


def _python_blocks(name: str, given: Any) -> Iterator[Rows]:
    """Rows given in Python, copied a few megabytes at a time: the arrays may be reused, or be memmaps."""
    done = 0
    for block in given if isinstance(given, Iterator) else [given]:
        values = as_values(block, name)
        step = max(1, len(values) * BLOCK_BYTES // max(values.nbytes, 1))
        for start in range(0, len(values), step):
            part = copy_values(values[start : start + step])
            yield Rows({name: part}, {}, Segments.single(0, done + start))
        done += len(values)
