"""`h5pack.Writer`: a store for rows that are made in a loop."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from h5pack.casting import as_ragged, conform, widen
from h5pack.errors import DataError, StoreError, UsageError, quote, quote_some
from h5pack.formats.accounting import account
from h5pack.formats.objects.records import flatten
from h5pack.formats.objects.rows import object_table
from h5pack.formats.objects.values import as_values
from h5pack.formats.options import ReadOptions, Target
from h5pack.formats.rules import Rules
from h5pack.ingest.commit import Commit
from h5pack.ingest.destination import Destination
from h5pack.ingest.fields.align import Aligner
from h5pack.ingest.fields.cast import retype
from h5pack.ingest.fields.fit import lists_to_arrays
from h5pack.ingest.options import choose_tuning
from h5pack.ingest.recipe import Recipe, as_path, parse_target
from h5pack.ingest.rowbuffer import RowBuffer
from h5pack.ingest.rows import Heading, Result, Rows
from h5pack.ingest.summary import Observer
from h5pack.scheduler import DEFAULT_MEMORY, Scheduler
from h5pack.schema import Block, Field, Ragged, Schema, Values, copy_values, count_rows, field_names
from h5pack.storage.format import Manifest
from h5pack.storage.ledger import Entry, Segments
from h5pack.storage.write.store_writer import check_fields

_READING = ReadOptions(layout="concat")


class Writer:
    """Writes a store from rows made in Python, in flat memory.

    The first rows fix each field's type and shape. Later rows must fit them exactly: nothing is rounded
    unless ``dtype`` asks for it. Rows are copied, so their arrays may be reused. The store appears, or
    grows, only on `close`; leaving a ``with`` block by an exception leaves the file as it was.
    One thread at a time may use a writer.

    ``dtype`` maps fields to a NumPy type, ``"bfloat16"``, ``"text"``, ``"category"`` or ``"datetime"``.
    ``ragged`` names the fields whose rows differ in length. The other keywords are the flags of
    ``h5pack convert``.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        group: str | None = None,
        overwrite: bool = False,
        append: bool = False,
        dtype: Mapping[str, DTypeLike] | None = None,
        ragged: Iterable[str] = (),
        compression: str | None = None,
        access: str | None = None,
        chunk_rows: int | None = None,
        chunk_cache: str | int | None = None,
        checksum: bool | None = None,
        workers: int | None = None,
        memory: str | int = DEFAULT_MEMORY,
    ) -> None:
        if not isinstance(dtype, Mapping | None):
            raise UsageError('dtype= maps field names to types, as in dtype={"x": "float32"}')
        self._targets: dict[str, Target] = {name: parse_target(to) for name, to in (dtype or {}).items()}
        self._ragged = {ragged} if isinstance(ragged, str) else set(ragged)
        self._source: str | None = None
        self._source_rows = 0
        self._fields: dict[str, Field] = {}
        with ExitStack() as stack:
            self._scheduler = stack.enter_context(Scheduler(workers, memory))
            self._destination = Destination(
                as_path(path, "the store"), group, overwrite=overwrite, append=append
            )
            stack.enter_context(self._destination)
            appended = self._destination.appended
            old = appended.manifest if appended else None
            tuning = choose_tuning(
                old.tuning if old else None,
                fixed=old is not None,
                compression=compression,
                access=access,
                chunk_rows=chunk_rows,
                chunk_cache=chunk_cache,
                checksum=checksum,
            )
            self._observer = Observer()
            self._commit = Commit(
                self._destination, self._scheduler, self._observer, in_place=old is not None
            )
            stack.callback(self._commit.close)
            self._commit.start(old or Manifest(tuning=tuning))
            rules = replace(Rules.from_json(old.rules), frozen=True) if old and old.rules else None
            self._aligner = Aligner(Recipe(), rules, partial(replace, frozen=True), lenient=True)
            self._adopt_schema()
            # A writer that is dropped without `close` is abandoned, as after an exception.
            self._release = weakref.finalize(self, _release, stack.pop_all(), os.getpid())

    def __len__(self) -> int:
        """The rows in the store, with those written so far."""
        return self._commit.manifest.rows + len(self._buffer)

    def append(self, row: Mapping[str, Any] | Any, *, source: str | None = None) -> None:
        """Add one row: a dict of arrays, numbers, strings or times. A bare array is the field ``data``."""
        fields = flatten(row) if isinstance(row, Mapping) else {"data": row}
        continues = self._source is not None and (source is None or source == self._source)
        if not (continues and self._release.alive and self._buffer.add(fields)):
            self.extend({name: [value] for name, value in fields.items()}, source=source)
        elif self._buffer.full:
            self._drain()

    def extend(self, rows: Mapping[str, Any] | Any, *, source: str | None = None) -> None:
        """Add rows, given along the first axis. A ``source`` other than the last starts a segment.

        They may be any object that `convert` takes from a pickle, such as a DataFrame or a nested dict.
        If the rows are refused, none of them is added and the writer can still be used.
        """
        if not self._release.alive:
            raise UsageError("the writer is closed")
        self._drain()
        source = as_path(source, "source=") if isinstance(source, os.PathLike) else source
        source = self._source if source is None else source
        try:
            block = self._prepare(rows)
        except DataError as error:
            raise error.within(
                source or "", rows=self._source_rows if source == self._source else 0
            ) from None
        if count_rows(block):
            self._write(block, source)

    def _drain(self) -> None:
        if len(self._buffer):
            self._write(self._buffer.take(), self._source)

    def _write(self, block: Block, source: str | None) -> None:
        try:
            if source != self._source or self._source is None:
                self._end_source()
                self._source, self._source_rows = source or "", 0
            self._commit.take(Result(Rows(block, segments=Segments.single(0, self._source_rows))))
            self._source_rows += count_rows(block)
            self._scheduler.hand_over_chores()
            self._commit.checkpoint_if_due()
        except BaseException as error:
            self._abandon(error)
            raise

    def _end_source(self) -> None:
        if self._source is not None:
            self._commit.take(Result(entries=[Entry(self._source)], files=1))

    def _prepare(self, rows: Any) -> Block:
        found = self._as_rows(rows)
        given = {key: self._typed(key, values) for key, values in found.block.items()}
        if not count_rows(given):
            return {}
        if not self._fields:
            self._define(replace(found, block=given))
        if given.keys() != self._fields.keys():
            raise DataError(f"these rows have the fields {quote_some(given)}, not {quote_some(self._fields)}")
        for key, field in self._fields.items():
            if field.columns:  # `widen` raises if the columns have other names
                widen(field, replace(field, columns=found.headings[key].columns))
        remedy = "name a type that holds it in Writer(dtype=...)"
        fields = self._fields | {key: self._varied(key, given[key]) for key in self._ragged & given.keys()}
        block = {field.name: conform(given[key], field, remedy=remedy) for key, field in fields.items()}
        if varied := tuple(field for key, field in fields.items() if field != self._fields[key]):
            self._vary(varied)
        return block

    def _varied(self, key: str, values: Values) -> Field:
        """A ragged field, with as many axes varying as these values need."""
        field = self._fields[key]
        wider = widen(field, Field.of(field.name, values))
        return replace(field, shape=wider.shape, varying=wider.varying)

    def _vary(self, fields: Schema) -> None:
        try:
            self._commit.vary(fields)
        except BaseException as error:
            self._abandon(error)
            raise
        self._adopt_schema()

    def _as_rows(self, rows: Any) -> Rows:
        """A copy of the caller's values, under the caller's keys."""
        # Ragged fields are converted first, or a few arrays of one length could pass for a tuple (x, y).
        if isinstance(rows, Mapping):
            listed = (key for key in self._ragged & rows.keys() if isinstance(rows[key], list))
            arrays = [key for key in listed if all(type(row) is np.ndarray for row in rows[key])]
            rows = {**rows, **{key: as_values(rows[key], key) for key in arrays}}
        table = account(object_table(rows, _READING), "the rows")
        for note in table.notes:
            self._observer.note(note)
        (found,), _ = self._aligner.choose_fields([table], "")
        self._commit.rules = self._aligner.rules
        found = lists_to_arrays(found, tuple(self._fields.values()))
        keys = {
            name: name if each.original is None else each.original for name, each in found.headings.items()
        }
        return Rows(
            {keys[name]: copy_values(values) for name, values in found.block.items()},
            {keys[name]: Heading(found.headings[name].columns) for name in found.block},
        )

    def _typed(self, key: str, values: Values) -> Values:
        if not len(values):
            return values
        if key in self._ragged and not isinstance(values, Ragged):
            if not isinstance(values, np.ndarray) or values.ndim < 2:
                raise DataError(f"field {quote(key)} is ragged, so each of its rows must be an array")
            values = as_ragged(values)
        return retype(values, Field.of(key, values), self._targets[key]) if key in self._targets else values

    def _define(self, rows: Rows) -> None:
        given = rows.block
        if unknown := (self._targets.keys() | self._ragged) - given.keys():
            raise UsageError(
                f"dtype= or ragged= names {quote_some(unknown)}; the fields are {quote_some(given)}"
            )
        schema = tuple(
            replace(rows.describe(key), name=name, original=None if name == key else key)
            for name, key in zip(field_names(given), given, strict=True)
        )
        check_fields(schema)
        self._commit.define(schema, {})
        self._adopt_schema()

    def _adopt_schema(self) -> None:
        schema = self._commit.manifest.schema
        self._fields = {field.name if field.original is None else field.original: field for field in schema}
        self._buffer = RowBuffer(self._fields, self._targets)

    def close(self) -> None:
        """Finish the store and publish it."""
        if not self._release.alive:
            return
        self._drain()
        try:
            if not self._fields:
                raise DataError(f"no rows were written, so {self._destination.name} was not made")
            if self._source is not None:
                self._end_source()
                self._commit.finish()
        except BaseException as error:
            self._abandon(error)
            raise
        self._release()

    def _abandon(self, error: BaseException) -> None:
        self._release()
        if isinstance(error, OSError):
            raise StoreError(f"{self._destination.name} could not be written: {error}") from error

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is None:
            self.close()
        else:
            self._release()


def _release(resources: ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must leave its parent's files alone
        resources.close()
