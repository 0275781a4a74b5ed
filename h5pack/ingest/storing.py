"""Storing a plan's rows: from the start or a checkpoint, and keeping the work if the run is stopped."""

from __future__ import annotations

import copy
import os
import shutil
import time
from dataclasses import replace

from h5pack.errors import DataError, Note, StoreError, add_note, quote, quote_some
from h5pack.formats.rules import Rules
from h5pack.ingest.commit import Commit
from h5pack.ingest.loop import Sink, read_rows
from h5pack.ingest.plan import Plan
from h5pack.ingest.resume import Stale, check_checkpoint
from h5pack.ingest.rows import Result, Start
from h5pack.ingest.summary import Observer, label_in_data
from h5pack.ingest.work import Work
from h5pack.storage.format import Manifest
from h5pack.units import MIB, count, format_size

#: A run that is stopped sooner than this leaves nothing behind, unless it was given --resume.
WORTH_KEEPING_SECONDS = 1.0

_FORECAST_AFTER_BYTES = 64 * MIB


class Storing(Sink):
    """Makes the store of a plan, or adds to the one that the plan updates."""

    _commit: Commit
    _space: _SpaceCheck

    def __init__(self, plan: Plan, work: Work) -> None:
        #: The plan that is being followed. A restart replaces it.
        self.plan = plan
        self._work = work
        self._observer = work.observer
        self._began = time.monotonic()
        self._defined = False

    def write(self) -> Manifest:
        self._commit = self._open()
        try:
            # Until it is known whether there is a checkpoint, it is kept.
            self._commit.keeps = resume = self.plan.options.resume
            start = self._resume() if resume else self._begin()
            try:
                if start is not None:
                    read_rows(self.plan, self, self._work.scheduler, self._observer, start)
                return self._finish(resumed=start is None)
            except BaseException as error:
                self._save_work(error)
                raise
        finally:
            self._commit.close()

    def take(self, result: Result) -> None:
        plan, commit = self.plan, self._commit
        if len(result.rows) and not self._defined:
            commit.define(result.schema, plan.categories)
            self._defined = True
        if not (plan.options.append and plan.model_rules):  # an append leaves the store's rules as they are
            commit.rules = result.rules
        if plan.update.moved and not result.copied:
            plan.update.moved.see(result.rows)
        commit.take(result)
        self._observer.progress("converting", result.done_bytes, plan.total_bytes)
        self._space.check(result)
        commit.checkpoint_if_due()

    def restart(self, plan: Plan) -> None:
        before, self.plan = self.plan, plan
        self._commit.keeps = False
        if before.update.onto and not plan.update.onto:
            self._commit.close()
            self._commit = self._open()
        text = "a later value needed a wider type, so the sources were read again; --dtype avoids that"
        old, wider = before.rules, plan.rules
        if old and wider and (new := [name for name in wider.names if old.find(name) is None]):
            text = f"a later source brought {quote_some(new)}, so the sources were read again"
        elif any(field.kind == "ragged" for field in plan.schema or ()):
            text = "a later row had another shape or type, so the sources were read again"
        self._observer.note(Note("restart", text, warning=False))
        self._begin()

    def _open(self) -> Commit:
        commit = self._work.commit(in_place=self.plan.update.onto is not None)
        commit.resumable = not (self.plan.has_pipe or self.plan.options.views)
        return commit

    def _begin(self) -> Start:
        plan, onto = self.plan, self.plan.update.onto
        manifest = copy.deepcopy((onto and onto.manifest) or plan.blank)
        manifest.runs.append(plan.run_record(len(onto.entries) if onto else 0, manifest.rows))
        self._commit.start(manifest)
        stored = self._work.destination.store
        if onto and stored and onto.entries != stored.entries:  # a sync has found files moved or touched
            self._commit.writer.replace_sources(onto.entries)
        self._defined, self._space = False, _SpaceCheck(plan, self._commit, 0, self._observer)
        return Start()

    def _resume(self) -> Start | None:
        """Go back to the checkpoint, or else begin. None if the checkpoint has every row already."""
        plan, commit = self.plan, self._commit
        try:
            saved = commit.find_checkpoint()
            cursor = check_checkpoint(plan, saved)
        except Stale as reason:
            if commit.keeps or plan.has_pipe:  # having no checkpoint is the usual case
                self._observer.note(Note("resume", f"starting afresh: {reason}", warning=commit.keeps))
            return self._begin()
        assert saved is not None and saved.manifest is not None
        manifest = replace(saved.manifest, part=plan.blank.part)
        commit.reopen(manifest, cursor)
        if plan.model is None and manifest.rules is not None:
            # The checkpoint knows the types better than a new sample, which may see a mended file.
            plan = replace(plan, rules=Rules.from_json(manifest.rules))
        self.plan = plan = replace(plan, schema=manifest.schema or plan.schema, constants=saved.constants)
        self._observer.note(Note("resume", f"resuming after {count(self._new_rows, 'row')}", warning=False))
        if cursor is None:
            return None
        done_bytes = int(plan.listing.sizes[: cursor.files].sum())
        done_bytes += cursor.position.raw_bytes if cursor.position else 0
        self._space = _SpaceCheck(plan, commit, done_bytes, self._observer)
        attached = cursor.attached_rows, cursor.attached_rows_under_way
        return Start(cursor.files, cursor.position, self._new_rows, *attached)

    @property
    def _new_rows(self) -> int:
        return self._commit.manifest.rows - self._commit.manifest.runs[-1].first_row

    def _finish(self, *, resumed: bool) -> Manifest:
        plan, commit = self.plan, self._commit
        if not commit.manifest.rows and plan.blank.part is None:
            which = " that have a partner" if plan.recipe.unmatched == "drop" else ""
            raise DataError(f"the sources hold no rows{which}")
        known = plan.model.categories if plan.model else {}
        for name in (each.name for each in commit.manifest.schema if each.name in known):
            if new := commit.writer.categories(name).names[len(plan.categories[name]) :]:
                self._observer.note(
                    Note(f"new {name}", f"field {quote(name)} has new categories: {quote_some(new)}")
                )
        if not (plan.model or plan.floor):
            self._observer.note(*label_in_data(commit.manifest))
        if plan.update.moved:
            commit.manifest.moved_in = commit.manifest.moved_in or plan.update.moved.source
        return commit.finish(resumed=resumed)

    def _save_work(self, error: BaseException) -> None:
        """Whatever stopped the run, keep what was done if that is worth keeping."""
        commit = self._commit
        worth = time.monotonic() - self._began >= WORTH_KEEPING_SECONDS
        if len(commit.manifest.runs) > 1 and isinstance(error, DataError):
            worth = commit.keeps  # unless that costs real work, a refused append changes no byte
        if (worth or self.plan.options.resume) and self._new_rows:
            commit.save_work()
        if commit.keeps:
            add_note(error, "The work so far is kept: the same command with --resume goes on from it.")


class _SpaceCheck:
    """Warns, judging by the first rows, if the disk lacks room. It stops a shuffle."""

    def __init__(self, plan: Plan, commit: Commit, first_bytes: int, observer: Observer) -> None:
        self._plan = plan
        self._writer = commit.writer
        self._observer = observer
        self._first_bytes = first_bytes
        self._first_size = commit.writer.output.size
        self._free_bytes = shutil.disk_usage(os.path.dirname(commit.writer.output.path)).free
        self._raw_bytes = self._rows = 0
        self._checked = False

    def check(self, result: Result) -> None:
        if self._checked:
            return
        self._raw_bytes += result.nbytes
        self._rows += len(result.rows)
        plan, done = self._plan, result.done_bytes - self._first_bytes
        shuffle, compresses = plan.options.shuffle, plan.blank.tuning.codec.compresses
        if done < (_FORECAST_AFTER_BYTES if compresses and not shuffle else 1):
            return
        self._checked = True
        written = self._writer.measure() - self._first_size if compresses and not shuffle else self._raw_bytes
        needed = written * (plan.total_bytes - self._first_bytes) // done
        if plan.recipe.max_rows and self._rows:
            needed = min(needed, written * plan.recipe.max_rows // self._rows)
        if shuffle and not compresses:
            needed *= 2
        if needed > self._free_bytes:
            problem = f"about {format_size(needed)} is needed, but {format_size(self._free_bytes)} is free"
            if shuffle:
                raise StoreError(f"--shuffle keeps an uncompressed copy beside the output: {problem}")
            text = f"the store may not fit: {problem}; --compression or --dtype may help"
            self._observer.note(Note("space", text))
