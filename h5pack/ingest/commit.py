"""Adding rows and their records to the store, in order. Every command that writes does so through `Commit`.

Skipping a file, a checkpoint, an append and a resume all work alike: the store is closed, and opened again
at a `Mark`.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from h5pack.errors import DataError, Note, StoreError
from h5pack.formats.rules import Rules
from h5pack.ingest.destination import Destination
from h5pack.ingest.rows import Position, Result
from h5pack.ingest.summary import Observer
from h5pack.scheduler import Scheduler
from h5pack.schema import Schema
from h5pack.signals import uninterrupted
from h5pack.storage.existing import Existing, read_existing
from h5pack.storage.format import Manifest
from h5pack.storage.ledger import UNKNOWN, Entry, Role
from h5pack.storage.write.output import Output
from h5pack.storage.write.store_writer import Mark, StoreWriter

#: A checkpoint is a few fsyncs, so this keeps their cost far below 1% and the work at risk below 30 s.
CHECKPOINT_SECONDS = 20.0

_SHOWN_SKIPS = 10


@dataclass(frozen=True)
class Cursor:
    """How far a conversion has got. A checkpoint saves it, and ``--resume`` goes on from it."""

    #: The files that are finished, the store as it was then, and the attached rows that they used.
    files: int
    mark: Mark
    attached_rows: int = 0
    #: How far the next file has got, and the attached rows that it has used.
    position: Position | None = None
    attached_rows_under_way: int = 0

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Cursor:
        at = record["position"]
        position = at and Position(**{**at, "source": Entry(*at["source"])})
        return cls(**{**record, "mark": Mark(**record["mark"]), "position": position})


class Commit:
    """One all-or-nothing write to a store: `start` or `reopen`, `take` each result, then `finish`.

    Closing before `finish` leaves the output as it was, and also the last checkpoint if `keeps` is set.
    With a ``seed``, rows go to sorted runs beside the output, and `finish` shuffles them into it.
    """

    writer: StoreWriter
    cursor: Cursor

    def __init__(
        self,
        destination: Destination,
        scheduler: Scheduler,
        observer: Observer,
        *,
        in_place: bool = False,
        seed: int | None = None,
    ) -> None:
        #: Whether `close` leaves the last checkpoint on disk for ``--resume``.
        self.keeps = False
        #: Whether a later run could go on from a checkpoint.
        self.resumable = False
        #: The rules to record in checkpoints and in the finished store.
        self.rules: Rules | None = None
        self._destination = destination
        self._scheduler = scheduler
        self._observer = observer
        self._seed = seed
        self._output = destination.open(in_place=in_place) if seed is None else destination.open_scratch()
        self._lock = threading.RLock()
        self._consistent = self._open = True
        self._failure: DataError | None = None
        self._last_checkpoint = time.monotonic()

    @property
    def manifest(self) -> Manifest:
        return self.writer.manifest

    def start(self, manifest: Manifest) -> None:
        """Begin afresh, dropping any checkpoint and all that has been taken so far."""
        self.keeps, self._failure = False, None
        self._scheduler.drop_chores()
        self._output.start()
        self.reopen(manifest, None)

    def find_checkpoint(self) -> Existing | None:
        saved = _find_checkpoint(self._output)
        self.keeps = saved is not None
        return saved

    def reopen(self, manifest: Manifest, cursor: Cursor | None) -> None:
        """Go on from a checkpoint. A file under way is dropped unless the cursor has its position."""
        if self._seed is None:
            self.writer = StoreWriter(self._output, manifest, self._scheduler)
        else:
            from h5pack.ingest.shuffle import RunWriter

            self.writer = RunWriter(self._output, manifest, self._scheduler, self._seed)
        self.cursor = cursor or Cursor(0, self.writer.mark())
        if cursor is not None and cursor.position is None:
            self.writer.rewind(cursor.mark)

    def define(self, schema: Schema, categories: Mapping[str, Sequence[str]]) -> None:
        """Give a new store its fields, and any store the names that its categories begin with."""
        with self._writing():
            if not self.manifest.schema:
                self.writer.define(schema)
            before = self.writer.mark().records
            for name in (field.name for field in schema if field.has_categories and field.name in categories):
                self.writer.categories(name).add(categories[name])
            grown = {path: n for path, n in self.writer.mark().records.items() if n != before[path]}
            mark = self.cursor.mark
            self.cursor = replace(self.cursor, mark=replace(mark, records={**mark.records, **grown}))

    def vary(self, fields: Schema) -> None:
        """Let more axes of these ragged fields vary."""
        with self._writing():
            for field in fields:
                self.writer.vary(field)

    def take(self, result: Result) -> None:
        """Add rows that have the store's fields. An error drops its whole file, recorded as skipped."""
        with self._writing():
            writer, cursor = self.writer, self.cursor
            if result.error is not None and self._failure is None:
                self._failure = result.error
                if writer.mark() != cursor.mark:
                    writer.rewind(cursor.mark)
            if self._failure is None:
                self._add(result)
            elif result.files:
                skipped = result.entries[-result.files :]
                writer.add_sources([each._replace(crc32=UNKNOWN, role=Role.SKIPPED) for each in skipped])
                writer.manifest.skipped_files += result.files
                self._record_skips([self._failure])
                self._failure = None
            attached = cursor.attached_rows_under_way + result.attached_rows
            if result.files:
                self.cursor = Cursor(
                    cursor.files + result.files, writer.mark(), cursor.attached_rows + attached
                )
            else:
                position = result.position if self._failure is None else None
                self.cursor = Cursor(cursor.files, cursor.mark, cursor.attached_rows, position, attached)

    def _add(self, result: Result) -> None:
        writer, rows = self.writer, result.rows
        if len(rows):
            writer.add_constants(result.constants)
            writer.write(rows.block, rows.segments.shifted(sources=writer.sources), result.originals)
        if rows.skipped:
            writer.manifest.skipped_rows += len(rows.skipped)
            self._record_skips(rows.skipped)
        writer.add_sources(result.entries)

    def _record_skips(self, errors: Sequence[DataError]) -> None:
        self.writer.add_skipped([str(error) for error in errors])
        for error in errors:
            if sum(topic.startswith("skip ") for topic in self._observer.notes) >= _SHOWN_SKIPS:
                self._observer.note(Note("skips", "more is skipped; the store records all of it"))
                break
            self._observer.note(Note(f"skip {error}", f"skipped {error}"))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Lock the store and delay signals. After an error in this block, `save_work` saves nothing."""
        with uninterrupted(), self._lock:
            if not self._open:
                raise StoreError("the store has been closed")  # a worker that outlived its run
            self._scheduler.check_chores()
            whole, self._consistent = self._consistent, False
            yield
            self._consistent = whole

    def checkpoint_if_due(self) -> None:
        due = self.resumable and time.monotonic() - self._last_checkpoint >= CHECKPOINT_SECONDS
        if due or self.writer.needs_checkpoint:
            self._checkpoint(asdict(self.cursor))

    def save_work(self) -> None:
        """Something has stopped the run: make a last checkpoint, if the store is fit for one."""
        with self._lock, suppress(OSError):
            if self._consistent and self.resumable:
                self._checkpoint(asdict(self.cursor))

    def _checkpoint(self, cursor: dict[str, Any] | None) -> None:
        with self._writing():
            self._record_rules()
            self.manifest.cursor = cursor
            self.writer.checkpoint()
            self.keeps = self.resumable
            self._last_checkpoint = time.monotonic()

    def _record_rules(self) -> None:
        if self.rules is not None:
            self.manifest.rules = self.rules.to_json()

    def finish(self, *, resumed: bool = False) -> Manifest:
        """Publish the store. ``resumed``: the checkpoint had every row already."""
        self._consistent = False  # from here on there is nothing to save
        with self._writing():
            self._record_rules()
            if self._seed is None:
                self.writer.add_attributes(self._destination.attributes)
                self.writer.commit()
                self.keeps = False
            else:
                self._checkpoint(None)
        manifest = self.manifest if self._seed is None else self._shuffle(self._seed, resumed)
        self.keeps = False
        self._destination.sweep()
        return manifest

    def _shuffle(self, seed: int, resumed: bool) -> Manifest:
        from h5pack.ingest.shuffle import interleave

        self._output.close()
        with closing(self._destination.open(in_place=False)) as output:
            try:
                saved = _find_checkpoint(output) if resumed else None
                writer = interleave(output, saved, seed, self._scheduler, self._observer, CHECKPOINT_SECONDS)
                writer.add_attributes(self._destination.attributes)
                writer.commit()
                return writer.manifest
            finally:
                self._scheduler.drop_chores()

    def close(self) -> None:
        with uninterrupted(), self._lock:
            self._open = False
            self._scheduler.drop_chores()
            if self.keeps:
                self._output.close()
                return
            self._output.discard()
            if self._seed is not None:
                self._destination.sweep()


def _find_checkpoint(output: Output) -> Existing | None:
    try:
        return read_existing(output.group, output.path, with_ledger=True) if output.resume() else None
    except StoreError:
        return None
