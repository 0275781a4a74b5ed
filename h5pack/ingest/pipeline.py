"""The conversion itself: pieces go to the writer, with checkpoints, skipped files and restarts."""

from __future__ import annotations

import copy
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

from h5pack.errors import DataError, Note, StoreError, add_note, quote, quote_some
from h5pack.formats.rules import Rules
from h5pack.ingest import resume as checkpoints
from h5pack.ingest.assembly import entry_of
from h5pack.ingest.feed import Feed, Restart
from h5pack.ingest.hints import Hints
from h5pack.ingest.observer import Observer
from h5pack.ingest.pieces import Piece
from h5pack.ingest.plan import Plan
from h5pack.ingest.resume import Cursor, Stale, check_checkpoint
from h5pack.ingest.sink import Sink
from h5pack.parallel import Workers
from h5pack.schema import Schema, count_bytes
from h5pack.signals import uninterrupted
from h5pack.storage.existing import Existing
from h5pack.storage.format import Manifest
from h5pack.storage.ledger import Role
from h5pack.storage.write.writer import StoreWriter
from h5pack.units import MIB, count, format_size

_SHOWN_SKIPS = 10
_FORECAST_AFTER_BYTES = 64 * MIB


def run_pipeline(
    plan: Plan, sink: Sink, appended: Existing | None, workers: Workers, observer: Observer
) -> Manifest:
    schema = plan.model.manifest.schema if plan.model and plan.model.manifest else None
    resume = plan.options.resume
    while True:
        attempt = _Attempt(plan, sink, workers, observer)
        if not (resume and attempt.resume()):
            attempt.start(schema, appended)
        try:
            return attempt.run()
        except Restart as restart:
            observer.note(
                Note("restart", "a later value needed a wider type, so the sources were read again", False)
            )
            plan, schema, resume = restart.plan, restart.schema, False


class _Attempt:
    """One reading of the sources, under one plan."""

    _writer: StoreWriter
    _feed: Feed
    _cursor: Cursor

    def __init__(self, plan: Plan, sink: Sink, workers: Workers, observer: Observer) -> None:
        self._plan = plan
        self._sink = sink
        self._workers = workers
        self._observer = observer
        self._began = self._last_checkpoint = time.monotonic()
        self._failure: DataError | None = None
        self._torn = False
        self._all_read = False
        self._raw_bytes = 0
        self._space_checked = False
        self._hints = Hints(plan.recipe)

    def start(self, schema: Schema | None, appended: Existing | None) -> None:
        plan = self._plan
        old = copy.deepcopy(appended.manifest) if appended else None
        manifest = old or Manifest(tuning=plan.tuning, part=plan.part)
        manifest.runs.append(plan.run_record(len(appended.entries) if appended else 0, manifest.rows))
        self._writer = self._sink.start(manifest)
        self._cursor = Cursor(0, self._writer.mark())
        self._feed = Feed(plan, self._workers, schema)
        self._begin_forecast()

    def resume(self) -> bool:
        plan = self._plan
        try:
            saved = self._sink.find_checkpoint()
            if plan.has_pipe:
                raise Stale("a pipe cannot be resumed")
            if saved is None or saved.manifest is None:
                raise Stale("there is no checkpoint")
            cursor = check_checkpoint(plan, saved)
        except Stale as reason:
            self._observer.note(Note("resume", f"starting afresh: {reason}", warning=self._sink.keeps))
            return False
        manifest = replace(saved.manifest, part=plan.part)
        self._writer = self._sink.reopen(manifest)
        self._all_read = cursor is None
        self._cursor = cursor or Cursor(len(plan.listing), self._writer.mark())
        if cursor is not None and cursor.position is None:
            self._writer.rewind(cursor.mark)
        if plan.model is None and manifest.rules is not None:
            # The checkpoint knows the types better than a new sample, which may see a mended file.
            rules = Rules.from_json(manifest.rules)
            self._plan = plan = replace(plan, rules=rules)
        schema = manifest.schema[: -1 if plan.options.shuffle else None] or None
        if schema is None and plan.model and plan.model.manifest:
            schema = plan.model.manifest.schema
        at = self._cursor
        self._feed = Feed(
            plan, self._workers, schema, at.files, at.position, at.rows_read + at.rows_under_way
        )
        self._begin_forecast()
        rows = count(self._writer.manifest.rows - manifest.runs[-1]["first_row"], "row")
        self._observer.note(Note("resume", f"resuming after {rows}", warning=False))
        return True

    def run(self) -> Manifest:
        try:
            if not self._all_read:
                self._read()
            if not self._writer.manifest.rows and self._plan.part is None:
                raise DataError("the sources hold no rows")
            self._record_rules()
            self._torn = True
            return self._sink.finish(self._writer, self._plan.tuning, resumed=self._all_read)
        except Restart:
            raise
        except BaseException as error:
            self._save_work(error)
            raise

    def _read(self) -> None:
        with closing(self._feed.pieces()) as pieces:
            for piece in pieces:
                for note in piece.notes:
                    self._observer.note(note)
                if piece.error is not None and self._plan.options.on_error != "skip-file":
                    raise piece.error
                with self._writing():
                    self._take(piece)
                del piece
                self._observer.progress("converting", self._feed.done_bytes, self._plan.total_bytes)
                self._check_space()
                due = time.monotonic() - self._last_checkpoint >= checkpoints.INTERVAL_SECONDS
                if (due and not self._plan.has_pipe) or self._writer.needs_checkpoint:
                    self._checkpoint()
        with self._writing():
            self._writer.add_sources(self._feed.attached_entries)
        self._note_new_categories()
        for note in self._hints.notes():
            self._observer.note(note)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Signals wait for the end of this. After an error in it, the store is unfit for a checkpoint."""
        with uninterrupted():
            self._torn = True
            yield
            self._torn = False

    def _take(self, piece: Piece) -> None:
        writer, cursor = self._writer, self._cursor
        if piece.error is not None and self._failure is None:
            self._failure = piece.error
            if (writer.manifest.rows, writer.mark().records) != (cursor.mark.rows, cursor.mark.records):
                writer.rewind(cursor.mark)
        if self._failure is None:
            self._write(piece)
        elif piece.files:
            writer.add_sources([entry._replace(role=Role.SKIPPED) for entry in piece.entries[-piece.files :]])
            writer.manifest.skipped_files += piece.files
            self._record_skips([self._failure])
            self._failure = None

        cursor.rows_under_way += piece.rows_read
        cursor.position = piece.position if self._failure is None else None
        if piece.files:
            self._cursor = Cursor(
                cursor.files + piece.files, writer.mark(), cursor.rows_read + cursor.rows_under_way
            )

    def _write(self, piece: Piece) -> None:
        writer = self._writer
        self._hints.see(piece)
        if piece.rows:
            if not writer.manifest.schema:
                self._define()
            self._raw_bytes += count_bytes(piece.block)
            writer.write(piece.block, piece.segments.shifted(sources=writer.sources))
        writer.manifest.skipped_rows += len(piece.skipped)
        self._record_skips(piece.skipped)
        writer.add_sources(piece.entries)
        mark = self._cursor.mark
        if piece.files and (writer.manifest.rows, writer.manifest.skipped_rows) == (
            mark.rows,
            mark.skipped_rows,
        ):
            self._observer.note(
                Note("empty", f"{piece.entries[-1].path} has no rows (others like it are not named)")
            )

    def _define(self) -> None:
        assert self._feed.schema is not None
        self._writer.define(self._feed.schema)
        for name, categories in self._model_categories().items():
            self._writer.categories(name).add(categories)
        self._cursor.mark = replace(
            self._cursor.mark, records={**self._writer.mark().records, **self._cursor.mark.records}
        )

    def _record_skips(self, errors: list[DataError]) -> None:
        self._writer.add_skipped([str(error) for error in errors])
        for error in errors:
            shown = sum(topic.startswith("skip ") for topic in self._observer.notes)
            if shown >= _SHOWN_SKIPS:
                self._observer.note(Note("skips", "more is skipped; the store records all of it"))
                break
            self._observer.note(Note(f"skip {error}", f"skipped {error}"))

    def _model_categories(self) -> dict[str, list[str]]:
        known = self._plan.model.categories if self._plan.model else {}
        return {
            field.name: known[field.name] for field in self._writer.manifest.schema if field.name in known
        }

    def _note_new_categories(self) -> None:
        for name, old in self._model_categories().items():
            if new := self._writer.categories(name).names[len(old) :]:
                text = f"field {quote(name)} has new categories: {quote_some(new)}"
                self._observer.note(Note(f"new {name}", text))

    def _record_rules(self) -> None:
        manifest, rules = self._writer.manifest, self._feed.rules
        if rules is not None and not (
            self._plan.options.append and manifest.rules and len(manifest.runs) > 1
        ):
            manifest.rules = rules.to_json()

    def _checkpoint(self) -> None:
        with self._writing():
            if self._cursor.position is not None:
                self._cursor.entry = entry_of(self._plan.listing[self._cursor.files])
            self._record_rules()
            self._writer.manifest.cursor = self._cursor.to_json()
            self._writer.checkpoint()
            self._sink.keeps = not self._plan.has_pipe
            self._last_checkpoint = time.monotonic()

    def _save_work(self, error: BaseException) -> None:
        """Whatever stopped the run, keep what was done if that is worth keeping."""
        worth = time.monotonic() - self._began >= checkpoints.WORTH_KEEPING_SECONDS
        if self._plan.options.append and isinstance(error, DataError):
            worth = self._sink.keeps  # unless that costs real work, a refused append changes no byte
        worth = worth or self._plan.options.resume
        done = self._writer.manifest.rows > self._writer.manifest.runs[-1]["first_row"]
        if worth and done and not self._torn and not self._plan.has_pipe:
            with suppress(OSError):
                self._checkpoint()
        if self._sink.keeps:
            add_note(error, "The work so far is kept: the same command with --resume goes on from it.")

    def _begin_forecast(self) -> None:
        self._first_bytes = self._feed.done_bytes
        self._free_bytes = shutil.disk_usage(os.path.dirname(self._writer.output.path)).free
        self._first_size = self._writer.output.size

    def _check_space(self) -> None:
        """Once, early on: will the store fit, if the rest is like the beginning?"""
        done, shuffle = self._feed.done_bytes - self._first_bytes, self._plan.options.shuffle
        compresses = self._plan.tuning.codec.compresses
        if self._space_checked or done < (_FORECAST_AFTER_BYTES if compresses and not shuffle else 1):
            return
        self._space_checked = True
        written = self._raw_bytes
        if compresses and not shuffle:
            with self._writing():
                written = self._writer.measure() - self._first_size
        needed = written * (self._plan.total_bytes - self._first_bytes) // done
        if shuffle and not compresses:
            needed *= 2
        if needed > self._free_bytes:
            problem = f"about {format_size(needed)} is needed, but {format_size(self._free_bytes)} is free"
            if shuffle:
                raise StoreError(f"--shuffle keeps an uncompressed copy beside the output: {problem}")
            self._observer.note(
                Note("space", f"the store may not fit: {problem}; --compression or --dtype may help")
            )
