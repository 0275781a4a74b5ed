"""Writing a plan's rows to its store: from the start or a checkpoint, and again if a type has to widen."""

from __future__ import annotations

import copy
import os
import shutil
import time
from contextlib import closing
from dataclasses import replace

from h5pack.errors import DataError, Note, StoreError, add_note, quote, quote_some
from h5pack.formats.rules import Rules
from h5pack.ingest.commit import Commit
from h5pack.ingest.destination import Destination
from h5pack.ingest.plan import Plan
from h5pack.ingest.resume import Stale, check_checkpoint
from h5pack.ingest.rows import Result
from h5pack.ingest.run import Restart, Run
from h5pack.ingest.summary import Observer, label_in_data
from h5pack.scheduler import Scheduler
from h5pack.storage.existing import Existing
from h5pack.storage.format import Manifest
from h5pack.units import MIB, count, format_size

#: A run that is stopped sooner than this leaves nothing behind, unless it was given --resume.
WORTH_KEEPING_SECONDS = 1.0

_FORECAST_AFTER_BYTES = 64 * MIB


def write_plan(
    plan: Plan,
    destination: Destination,
    scheduler: Scheduler,
    observer: Observer,
    onto: Existing | None = None,
) -> Manifest:
    """Make a store, or add to the one ``onto``. If old rows would have to widen, `Restart` is raised."""
    options = plan.options
    seed = (options.seed or 0) if options.shuffle else None
    with closing(Commit(destination, scheduler, observer, in_place=onto is not None, seed=seed)) as commit:
        commit.resumable = not (plan.has_pipe or options.views)
        commit.keeps = resume = options.resume  # until it is known whether there is a checkpoint
        while True:
            attempt = _Attempt(plan, commit, scheduler, observer)
            if not (resume and attempt.resume()):
                attempt.start(onto)
            try:
                return attempt.finish()
            except Restart as restart:
                commit.keeps = False
                if plan.kept or (onto and not plan.frozen):
                    raise
                text = (
                    "a later value needed a wider type, so the sources were read again; --dtype avoids that"
                )
                observer.note(Note("restart", text, warning=False))
                plan, resume = restart.plan, False


class _Attempt:
    """One try at writing the plan. If a type has to widen, `write_plan` makes another."""

    _run: Run | None

    def __init__(self, plan: Plan, commit: Commit, scheduler: Scheduler, observer: Observer) -> None:
        self._plan = plan
        self._commit = commit
        self._scheduler = scheduler
        self._observer = observer
        self._began = time.monotonic()
        self._defined = False

    def start(self, onto: Existing | None) -> None:
        plan = self._plan
        fresh = Manifest(tuning=plan.tuning, part=plan.part, moves=plan.moves)
        manifest = copy.deepcopy(onto and onto.manifest) or fresh
        manifest.runs.append(plan.run_record(len(onto.entries) if onto else 0, manifest.rows))
        manifest.added = manifest.added or (plan.kept.added if plan.kept else [])
        self._commit.start(manifest)
        self._run = Run(plan, self._scheduler)

    def resume(self) -> bool:
        plan, commit = self._plan, self._commit
        try:
            saved = commit.find_checkpoint()
            cursor = check_checkpoint(plan, saved)
        except Stale as reason:
            if commit.keeps or plan.has_pipe:  # having no checkpoint is the usual case
                self._observer.note(Note("resume", f"starting afresh: {reason}", warning=commit.keeps))
            return False
        assert saved is not None and saved.manifest is not None
        manifest = replace(saved.manifest, part=plan.part)
        commit.reopen(manifest, cursor)
        if plan.model is None and manifest.rules is not None:
            # The checkpoint knows the types better than a new sample, which may see a mended file.
            plan = replace(plan, rules=Rules.from_json(manifest.rules))
        self._plan = plan = replace(plan, schema=manifest.schema or plan.schema)
        self._run = None
        if cursor is not None:
            attached = cursor.attached_rows + cursor.attached_rows_under_way
            self._run = Run(plan, self._scheduler, cursor.files, cursor.position, attached, self._new_rows)
        self._observer.note(Note("resume", f"resuming after {count(self._new_rows, 'row')}", warning=False))
        return True

    @property
    def _new_rows(self) -> int:
        manifest = self._commit.manifest
        return int(manifest.rows - manifest.runs[-1]["first_row"])

    def finish(self) -> Manifest:
        run, commit = self._run, self._commit
        try:
            if run is not None:
                self._read(run)
            if not commit.manifest.rows and self._plan.part is None:
                raise DataError("the sources hold no rows")
            self._note_new_categories()
            for note in () if self._plan.model or self._plan.floor else label_in_data(commit.manifest):
                self._observer.note(note)
            return commit.finish(run.attached_entries if run else (), resumed=run is None)
        except Restart:
            raise
        except BaseException as error:
            self._save_work(error)
            raise

    def _read(self, run: Run) -> None:
        plan, commit = self._plan, self._commit
        space = _SpaceCheck(plan, commit, run.done_bytes, self._observer)
        keeps_rules = plan.options.append and len(commit.manifest.runs) > 1 and commit.manifest.rules
        # A later value may yet change a column's type, and make a note on that column untrue.
        held: dict[str, Note] = {}

        def take(result: Result) -> None:
            for note in result.notes:
                if note.topic.startswith("column "):
                    held.setdefault(note.topic, note)
                else:
                    self._observer.note(note)
            if result.error is not None and plan.options.on_error != "skip-file":
                raise result.error
            if len(result.rows) and not self._defined:
                commit.define(run.schema or (), plan.categories)
                self._defined = True
            commit.rules = None if keeps_rules else run.rules
            commit.take(result)
            space.see(result)

        def after_step() -> None:
            self._observer.progress("converting", run.done_bytes, plan.total_bytes)
            space.check(run.done_bytes)
            commit.checkpoint_if_due()

        run.each(take, after_step)
        for note in held.values():
            self._observer.note(note)

    def _note_new_categories(self) -> None:
        model, manifest = self._plan.model, self._commit.manifest
        for field in manifest.schema if model else ():
            assert model is not None
            if field.name in model.categories:
                known = len(self._plan.categories[field.name])
                if new := self._commit.writer.categories(field.name).names[known:]:
                    text = f"field {quote(field.name)} has new categories: {quote_some(new)}"
                    self._observer.note(Note(f"new {field.name}", text))

    def _save_work(self, error: BaseException) -> None:
        """Whatever stopped the run, keep what was done if that is worth keeping."""
        commit = self._commit
        worth = time.monotonic() - self._began >= WORTH_KEEPING_SECONDS
        if len(commit.manifest.runs) > 1 and isinstance(error, DataError):
            worth = commit.keeps  # unless that costs real work, a refused append changes no byte
        if (worth or self._plan.options.resume) and self._new_rows:
            commit.save_work()
        if commit.keeps:
            add_note(error, "The work so far is kept: the same command with --resume goes on from it.")


class _SpaceCheck:
    """Once, early on: will the store fit, if the rest is like the beginning?"""

    def __init__(self, plan: Plan, commit: Commit, first_bytes: int, observer: Observer) -> None:
        self._plan = plan
        self._writer = commit.writer
        self._observer = observer
        self._first_bytes = first_bytes
        self._first_size = commit.writer.output.size
        self._free_bytes = shutil.disk_usage(os.path.dirname(commit.writer.output.path)).free
        self._raw_bytes = 0
        self._checked = False

    def see(self, result: Result) -> None:
        if not self._checked:
            self._raw_bytes += result.nbytes

    def check(self, done_bytes: int) -> None:
        plan, done = self._plan, done_bytes - self._first_bytes
        shuffle, compresses = plan.options.shuffle, plan.tuning.codec.compresses
        if self._checked or done < (_FORECAST_AFTER_BYTES if compresses and not shuffle else 1):
            return
        self._checked = True
        written = self._writer.measure() - self._first_size if compresses and not shuffle else self._raw_bytes
        needed = written * (plan.total_bytes - self._first_bytes) // done
        if shuffle and not compresses:
            needed *= 2
        if needed > self._free_bytes:
            problem = f"about {format_size(needed)} is needed, but {format_size(self._free_bytes)} is free"
            if shuffle:
                raise StoreError(f"--shuffle keeps an uncompressed copy beside the output: {problem}")
            text = f"the store may not fit: {problem}; --compression or --dtype may help"
            self._observer.note(Note("space", text))
