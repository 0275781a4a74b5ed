"""``--sync``: making a store match its sources, and reading only those that it lacks or that have changed."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping
from contextlib import closing
from dataclasses import fields, replace
from typing import Any

import numpy as np

from h5pack.errors import Note, StoreError, UsageError
from h5pack.files.source import Source
from h5pack.formats.rules import Rules, Trait
from h5pack.ingest.build import Builder
from h5pack.ingest.commit import Commit
from h5pack.ingest.destination import Destination
from h5pack.ingest.identity import attached_files, find_known, is_file
from h5pack.ingest.options import Options, choose_tuning
from h5pack.ingest.plan import Plan, check_added_fields, list_plan, with_joins, with_rules
from h5pack.ingest.recipe import Recipe
from h5pack.ingest.run import Restart
from h5pack.ingest.stores import Copier, KeptRows, open_whole
from h5pack.ingest.summary import Observer
from h5pack.ingest.tasks import first_rules, first_tables
from h5pack.ingest.write import write_plan
from h5pack.scheduler import Scheduler
from h5pack.schema import Array, first_difference
from h5pack.storage.format import Manifest
from h5pack.storage.ledger import Role
from h5pack.storage.moves import follow_moves

# These choose the files, or give fields that are joined anew. They do not change the rows of a source.
_APART_FROM_ROWS = {"include", "exclude", "labels", "attach"}
# The traits that give a column's type, and not its spelling. A sync keeps them, so types never narrow.
_KINDS = Trait.GAP | Trait.BOOL | Trait.INT | Trait.FLOAT | Trait.BIG | Trait.TEXT


class Sync:
    """Compares a store with its sources, and then does the least that makes it match them."""

    def __init__(self, options: Options, destination: Destination, observer: Observer) -> None:
        assert destination.store is not None and destination.store.manifest is not None
        self._old, self._manifest = destination.store, destination.store.manifest
        self._destination = destination
        self._observer = observer
        self._roles = np.array([*(entry.role for entry in self._old.entries), -1])
        self._refuse_rows_without_files()
        plan = list_plan(options, destination)
        if plan.has_pipe:
            raise UsageError("--sync needs sources that can be read again, unlike a pipe; use --append")
        plan = with_joins(plan)
        self.plan = replace(
            plan, tuning=choose_tuning(plan.tuning if plan.model else self._manifest.tuning, **options.tuning)
        )
        self._numbers, self._unchanged = find_known(plan.listing, self._old)
        self._numbers[self._roles[self._numbers] == Role.ATTACHED] = -1
        self._unchanged &= self._numbers >= 0
        if plan.transform or plan.partitions or plan.recipe.path_field or plan.recipe.sample_key:
            old_paths = [*(entry.path for entry in self._old.entries), ""]
            self._unchanged &= [
                old_paths[n] == path for n, path in zip(self._numbers, plan.listing.paths(), strict=True)
            ]
        self._old_files = np.flatnonzero(np.isin(self._roles, [Role.ROWS, Role.SKIPPED]))
        self._rows_kept = self._manifest.rows
        self._reason = self._why_convert_afresh()

    def _refuse_rows_without_files(self) -> None:
        runs = self._manifest.runs
        if (
            not runs
            or runs[0]["first_row"]
            or not all(is_file(e) or e.role == Role.GROUP for e in self._old.entries)
        ):
            raise StoreError(
                f"{self._destination.place} has rows that came from a pipe or from Python, which --sync "
                "would drop; --overwrite replaces it, and --append adds to it"
            )

    def _why_convert_afresh(self) -> str | None:
        plan, manifest = self.plan, self._manifest
        if manifest.shuffle_seed != ((plan.options.seed or 0) if plan.options.shuffle else None):
            return "--shuffle or its seed has changed"
        if plan.model and not set(manifest.schema) <= set(plan.model_schema):
            return "the fields differ from those of --like"
        for run in manifest.runs:
            if changed := _changed_flags(Recipe.parse(run["recipe"]), plan.recipe):
                return f"the options have changed ({', '.join(changed)})"
            if "reading" not in run:  # h5pack 1.0 kept one digest for all side inputs
                if (plan.transform or "labels" in run["recipe"]) and run["digest"] != plan.digest():
                    return "the labels or the transform may have changed"
            elif run["code"] != plan.transform_crc32s:
                return "the transform has changed"
            if run.get("partitions", {}) != plan.partitions:
                return "the partition folders give other fields"
        kept = np.flatnonzero(self._unchanged)
        if len(kept) and any(run.get("reading", 1) == 1 for run in manifest.runs):
            return None if _reads_as_before(plan, plan.listing[kept[0]]) else "this h5pack reads them better"
        return None

    def facts(self, manifest: Manifest) -> dict[str, Any]:
        """What the summary says of the sync."""
        listing, entries = self.plan.listing, self._old.entries
        stored = np.flatnonzero(self._roles == Role.ROWS)
        changes = {
            "added": list(listing.take(np.flatnonzero(self._numbers < 0)).paths()),
            "replaced": list(listing.take(np.flatnonzero((self._numbers >= 0) & ~self._unchanged)).paths()),
            "dropped": [entries[number].path for number in np.setdiff1d(stored, self._numbers).tolist()],
            "afresh": self._reason,
        }
        return {
            "rows_added": manifest.rows - self._rows_kept,
            "files_passed_over": 0 if self._reason else int(self._unchanged.sum()),
            "sync": changes,
            **({"dry_run": True} if self.plan.options.dry_run else {}),
        }

    def write(self, scheduler: Scheduler) -> Manifest:
        """The store's manifest afterwards. A dry run only decides what it would do."""
        for note in self.plan.notes:
            self._observer.note(note)
        known, attached = self._known_beginning()
        if known == len(self.plan.listing) and not any(len(each.listing) for each in attached.values()):
            return self._manifest if self.plan.options.dry_run else self._leave_as_it_is(scheduler)
        if self.plan.options.shuffle:
            self._reason = self._reason or "a shuffled store keeps no source's rows together"
        kept = self._kept_files()
        plan = with_rules(self.plan)
        for note in plan.notes:
            self._observer.note(note)
        rules = old_rules = Rules.from_json(self._manifest.rules) if self._manifest.rules else None
        if old_rules and plan.rules and kept.any():
            rules = replace(old_rules.joined(plan.rules), frozen=plan.frozen)
        if old_rules and rules and kept.any():
            self._reason = _why_rules_differ(
                old_rules, rules, first_rules(plan), only_added=known is not None
            )
        if self._reason or not kept.all():
            check_added_fields(plan.recipe, self._old)
        if self.plan.options.dry_run:
            return self._manifest
        same_options = not _changed_flags(Recipe.parse(self._manifest.runs[-1]["recipe"]), plan.recipe)
        floor = self._manifest.schema if same_options else ()
        categories = {**self._old.categories, **plan.categories}
        plan = replace(plan, floor=floor, categories=categories, moves=self._moves())
        if self._reason is None and kept.any():
            try:
                return self._update(replace(plan, rules=rules), kept, known, attached, scheduler)
            except Restart as restart:
                self._reason = "a type has to widen"
                check_added_fields(plan.recipe, self._old)
                plan = replace(plan, rules=restart.plan.rules, options=replace(plan.options, resume=False))
        if self._reason is not None:
            self._observer.note(Note("afresh", f"all sources were read again: {self._reason}", warning=False))
        if same_options and plan.rules and old_rules and plan.rules.names == old_rules.names:
            plan = replace(plan, rules=plan.rules.with_traits(old_rules.traits & np.uint32(_KINDS)))
        self._rows_kept = 0
        return write_plan(plan, self._destination, scheduler, self._observer)

    def _moves(self) -> dict[str, str]:
        """What the new store needs to tell the path that each source had at first."""
        entries, numbers = self._old.entries, dict(zip(self.plan.listing.paths(), self._numbers, strict=True))
        return follow_moves(
            self._manifest.moves,
            {path: entries[number].path for path, number in numbers.items() if number >= 0},
            added=[path for path, number in numbers.items() if number < 0],
            dropped=[entries[number].path for number in np.setdiff1d(self._old_files, self._numbers)],
        )

    def _known_beginning(self) -> tuple[int | None, Mapping[str, Plan]]:
        """How many of the first files the store holds unchanged, and the attached files that it lacks.

        The count is None if the store cannot be brought up to date by appending.
        """
        plan, known = self.plan, len(self._old_files)
        same = np.array_equal(self._numbers[:known], self._old_files) and self._unchanged[:known].all()
        if self._reason or not same or known not in plan.unit_starts or plan.tuning != self._manifest.tuning:
            return None, {}
        labels, manifest = plan.labels and plan.labels.crc32, self._manifest
        for run in manifest.runs:
            if (manifest.skipped_rows or manifest.skipped_files) and run.get("skipping") != plan.skipping:
                return None, {}
            if "reading" in run and (run["labels"] and run["labels"]["crc32"]) != labels:
                return None, {}
            if ("labels" in run["recipe"]) != bool(plan.labels):
                return None, {}
        attached = self._new_attached_files()
        return (None, {}) if attached is None else (known, attached)

    def _new_attached_files(self) -> dict[str, Plan] | None:
        """If each field's attached files begin with just those that the store has, the rest of them."""
        stored, new = attached_files(self._old), {}
        if stored.keys() - {*self._manifest.added} != self.plan.attachments.keys():
            return None
        for name, each in self.plan.attachments.items():
            (numbers, unchanged), known = find_known(each.listing, self._old), len(stored[name])
            layout = self._manifest.runs[-1].get("attached_as", {}).get(name, each.recipe.layout)
            found = [self._old.entries[number] for number in numbers[numbers >= 0].tolist()]
            if found != stored[name] or not unchanged[:known].all() or layout != each.recipe.layout:
                return None
            new[name] = replace(each, listing=each.listing[known:])
        return new

    def _kept_files(self) -> Array:
        """The files whose rows can be copied. One that had bad rows is read again, for their messages."""
        plan, entries = self.plan, self._old.entries
        kept = self._unchanged & (self._roles[self._numbers] == Role.ROWS) & (self._reason is None)
        if self._manifest.skipped_rows:
            named = {
                text[:end] for text in self._old.skipped for end, mark in enumerate(text) if mark in ",:"
            }
            kept &= [number < 0 or entries[number].path not in named for number in self._numbers.tolist()]
        if plan.samples is None or self._old.segments is None:
            return np.asarray(kept)
        # A sample is kept if it has just the files that it had, in their order.
        firsts, sizes = plan.samples[:-1], np.diff(plan.samples)
        in_order = self._numbers == np.repeat(self._numbers[firsts] - firsts, sizes) + np.arange(len(kept))
        edges = {*self._old.segments.table[:, 1].tolist(), *np.flatnonzero(self._roles != Role.ROWS).tolist()}
        whole = np.logical_and.reduceat(kept & in_order, firsts)
        whole &= [
            {first, first + size} <= edges for first, size in zip(self._numbers[firsts], sizes, strict=True)
        ]
        return np.repeat(whole, sizes)

    def _update(
        self, plan: Plan, kept: Array, known: int | None, attached: Mapping[str, Plan], scheduler: Scheduler
    ) -> Manifest:
        """Append the new files if they come last, and else write a new store beside the old one."""
        destination, old = self._destination, self._old
        if known is not None and known < len(plan.listing):
            rest = replace(plan, attachments={}).take(np.arange(known, len(plan.listing)))
            rest = replace(rest, attachments=attached, schema=self._manifest.schema)
            return write_plan(rest, destination, scheduler, self._observer, onto=old)
        last = self._manifest.runs[-1]
        labelled = last["labels"]["fields"] if last.get("labels") else []
        if "reading" not in last and "labels" in last["recipe"] and plan.labels:
            labelled = list(plan.labels.block)
        added = [name for name in self._manifest.added if name not in plan.attachments]
        joined = {*labelled, *last["attached"], *self._manifest.added} - {*added}
        numbers = np.where(kept, self._numbers, -1)
        not_groups = np.flatnonzero(np.append(True, self._roles[:-1] != Role.GROUP))
        firsts = not_groups[np.searchsorted(not_groups, numbers + 1) - 1]
        assert old.segments is not None
        lengths = np.diff(old.segments.table[:, 0], append=self._manifest.rows)
        owners = not_groups[np.searchsorted(not_groups, old.segments.table[:, 1] + 1)] - 1
        self._rows_kept = int(lengths[np.isin(owners, numbers)].sum())
        with open_whole(destination.path, destination.group) as store:
            rows = KeptRows(Copier(store, old, joined), old.entries, numbers, firsts, added)
            return write_plan(replace(plan, kept=rows), destination, scheduler, self._observer)

    def _leave_as_it_is(self, scheduler: Scheduler) -> Manifest:
        """No rows change. Record the new times of touched files, so that they need not be read again."""
        entries, times = self._old.entries, self.plan.listing.mtimes.tolist()
        touched = {
            n: time
            for n, time in zip(self._numbers.tolist(), times, strict=True)
            if entries[n].mtime_ns != time
        }
        if touched and self._destination.is_free():
            with closing(Commit(self._destination, scheduler, self._observer, in_place=True)) as commit:
                commit.start(copy.deepcopy(self._manifest))
                commit.writer.restamp_sources(
                    [e._replace(mtime_ns=touched.get(n, e.mtime_ns)) for n, e in enumerate(entries)]
                )
                commit.finish()
        self._destination.sweep()
        self._destination.touch()
        return self._manifest


def _why_rules_differ(old: Rules, joined: Rules, first: Rules | None, *, only_added: bool) -> str | None:
    """Why a fresh conversion, which begins with the rules ``first``, might read the kept rows otherwise."""
    if first is None or old.outgrown_by(joined) or not (only_added or first.names == old.names):
        return "the columns or their types have changed"
    if (old.dialect or {}).get("decimal") != (first.dialect or {}).get("decimal"):
        return "the decimal mark has changed"
    if not only_added and (old.traits & ~first.traits & np.uint32(Trait.SPELLING)).any():
        return "a file that is gone may have decided how numbers or dates are spelled"
    return None


def _reads_as_before(plan: Plan, source: Source) -> bool:
    """Whether the start of a source gives the table that it gave h5pack 1.0."""
    tables = []
    for each in (plan, replace(plan, reading_version=1)):
        with closing(first_tables(each, Builder(each), source)) as own:
            tables.append(next((table for table in own if table.rows), None))
    new, old = tables
    if new is None or old is None:
        return new is old
    if (new.names, new.rows, new.others.keys()) != (old.names, old.rows, old.others.keys()):
        return False
    pairs = [(new.grid, old.grid), *((values, old.others[n]) for n, values in new.others.items())]
    return all(one is None or other is None or first_difference(one, other) is None for one, other in pairs)


def _changed_flags(old: Recipe, new: Recipe) -> list[str]:
    """The flags that differ between a recorded recipe and a new one, of those that shape a source's rows."""
    recorded = Recipe.parse(json.loads(json.dumps(new.to_json())))
    names = [each.name for each in fields(Recipe) if each.name not in _APART_FROM_ROWS]
    changed = [name for name in names if getattr(old, name) != getattr(recorded, name)]
    return [
        f"--{name.replace('_', '-')}" if name != "layout" else "--stack, --concat or --ragged"
        for name in changed
    ]
