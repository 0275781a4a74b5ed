"""``--sync``: making a store match its sources, and reading only those that it lacks or that have changed."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from h5pack.errors import Note
from h5pack.formats.rules import Rules, Trait
from h5pack.ingest.changes import NEW_READER, Changes, changed_flags
from h5pack.ingest.commit import Commit
from h5pack.ingest.first_rows import first_rules, with_later_columns, with_named_columns
from h5pack.ingest.joins.carried import Carried, OldRows
from h5pack.ingest.majority import with_usual_fields
from h5pack.ingest.plan import Plan, Update
from h5pack.ingest.planning import check_added_fields
from h5pack.ingest.recipe import Recipe
from h5pack.ingest.stages.moved import MovedRows
from h5pack.ingest.stores import Copier, KeptRows, OldFiles, in_source_order, open_whole
from h5pack.ingest.storing import Storing
from h5pack.ingest.work import Work
from h5pack.reading.store import Store
from h5pack.schema import Array
from h5pack.storage.format import Manifest
from h5pack.storage.moves import first_path
from h5pack.system import spell

# The traits that give a column's type, and not its spelling. A sync keeps them, so types never narrow.
_KINDS = Trait.GAP | Trait.BOOL | Trait.INT | Trait.FLOAT | Trait.BIG | Trait.TEXT
_OTHER_COLUMNS = "the columns or their types have changed"


class Sync:
    """Does the least that makes a store match its sources: nothing, an append, a copy, or all afresh."""

    def __init__(self, work: Work) -> None:
        self._changes = changes = Changes(work.options, work.destination)
        self.plan, self._old, self._manifest = changes.plan, changes.old, changes.manifest
        self._work = work
        self._destination = work.destination
        self._rows_kept = self._manifest.rows
        #: Why every source is read again, if it is.
        self._reason = changes.reason

    def facts(self, manifest: Manifest) -> dict[str, Any]:
        """What the summary says of the sync."""
        return {
            "rows_added": manifest.rows - self._rows_kept,
            "files_passed_over": 0 if self._reason else int(self._changes.unchanged.sum()),
            "sync": {**self._changes.describe(), "afresh": self._reason},
            **({"dry_run": True} if self.plan.options.dry_run else {}),
        }

    def write(self) -> Manifest:
        """The store's manifest afterwards. A dry run only decides what it would do."""
        changes, options, observer = self._changes, self.plan.options, self._work.observer
        observer.note(*self.plan.notes)
        known, attached = changes.known_beginning()
        files = len(self.plan.listing)
        if known == files and not any(len(each.listing) for each in attached.values()):
            return self._manifest if options.dry_run else self._leave_as_it_is()

        # A store that is being read cannot grow in place. Its readers keep it while a new one is written.
        appends = known is not None and known < files and self._destination.is_free()
        if options.shuffle or not appends:
            self._reason = self._reason or changes.why_rows_cannot_be_copied()
        kept = changes.kept_files() & (self._reason is None)
        plan = with_named_columns(with_usual_fields(self.plan))
        observer.note(*plan.notes)
        rules = old_rules = Rules.from_json(self._manifest.rules) if self._manifest.rules else None
        if old_rules and kept.any():
            rules = replace(old_rules.joined(plan.rules), frozen=plan.frozen) if plan.rules else old_rules
            self._reason = _why_rules_differ(old_rules, rules, plan, only_added=known is not None)
        if not changes.unchanged.all():
            check_added_fields(plan.recipe, self._old)
        if options.dry_run:
            return self._manifest

        open_old = cache(self._open_old)
        plan = afresh = self._afresh(plan, old_rules, open_old)
        if self._reason is None and kept.any():
            plan = replace(afresh, rules=rules, update=replace(afresh.update, afresh=afresh))
            if appends and known is not None:
                plan = self._appending(plan, known, attached)
            else:
                plan = self._copying(plan, kept, open_old())
        manifest = (storing := Storing(plan, self._work)).write()
        if storing.plan.update.afresh is None:  # no rows were kept, or a restart gave them up
            self._rows_kept = 0
            self._reason = self._reason or (None if plan is afresh else _OTHER_COLUMNS)
        if self._reason is not None:
            observer.note(Note("afresh", f"all sources were read again: {self._reason}", warning=False))
        return manifest

    def _open_old(self) -> Store:
        destination = self._destination
        destination.check_replaceable()
        return destination.readers.enter_context(open_whole(destination.path, destination.group))

    def _afresh(self, plan: Plan, old_rules: Rules | None, open_old: Callable[[], Store]) -> Plan:
        """The plan that reads every source, and keeps the store's types, codes and added fields."""
        old, destination = self._old, self._destination
        # Whether even an unchanged file may give other rows than it did.
        compare = self._changes.reason is not None or plan.transform_gets_attached
        if not changed_flags(Recipe.of_store(old), plan.recipe):
            plan = replace(plan, floor=old.schema)
            same_reader = self._reason != NEW_READER
            if same_reader and plan.rules and old_rules and plan.rules.names == old_rules.names:
                plan = replace(plan, rules=plan.rules.with_traits(old_rules.traits & np.uint32(_KINDS)))
        if carried := Carried.of(old, plan.joins.attached):
            files = OldFiles(old, np.where(self._changes.unchanged, self._changes.numbers, -1))
            order = in_source_order(old, destination.path, destination.group)
            compared = self._changes.own_fields() if compare else None
            carried = replace(carried, old=OldRows(open_old, files, order, compared))
        moves = self._changes.moves()
        additions = {name: each.without_source() for name, each in carried.added.items()} if carried else {}
        return replace(
            plan,
            blank=replace(plan.blank, moves=moves, moved_in=self._manifest.moved_in, added=additions),
            categories={**old.categories, **plan.categories},
            update=Update(carried=carried, moved=self._watch_moves(moves, open_old, every_file=compare)),
        )

    def _watch_moves(
        self, moves: Mapping[str, str], open_old: Callable[[], Store], *, every_file: bool
    ) -> MovedRows | None:
        """A watch for rows that move within the changed files or, with ``every_file``, within any."""
        manifest, entries = self._manifest, self._old.entries
        paths = list(self.plan.listing.take(np.flatnonzero(~self._changes.unchanged | every_file)).paths())
        if manifest.moved_in or not paths:
            return None
        known = {first_path(entries[n].path, manifest.moves): n for n in self._changes.old_files.tolist()}
        files = OldFiles(self._old, np.array([known.get(first_path(path, moves), -1) for path in paths]))
        sources = {
            path + entries[number].path.removeprefix(entries[own].path): number
            for path, first, own in zip(paths, files.firsts, files.numbers, strict=True)
            for number in range(first, own + 1)
            if own >= 0
        }
        return MovedRows(open_old, self._changes.own_fields(), sources) if sources else None

    def _appending(self, plan: Plan, known: int, attached: Mapping[str, Plan]) -> Plan:
        """The plan that adds the files after the first ``known`` in place."""
        plan = plan.take(np.arange(known, len(plan.listing)), attached)
        carried = Carried.of(self._old, plan.joins.attached)
        update = Update(self._changes.renewed(known), carried=carried, afresh=plan.update.afresh)
        return replace(plan, schema=self._manifest.schema, update=update)

    def _copying(self, plan: Plan, kept: Array, store: Store) -> Plan:
        """The plan of a new store, for which the rows of the ``kept`` files are copied from the old one."""
        anew = self._changes.joined_fields() - {*plan.blank.added}
        if plan.recipe.key_column and plan.joins.labels and not self._changes.labels_changed():
            anew -= plan.joins.labels.block.keys()
        copier = Copier(store, self._old, leave_out=anew)
        rows = KeptRows(self._old, np.where(kept, self._changes.numbers, -1), copier)
        self._rows_kept = copier.count_rows(rows)
        return replace(plan, update=replace(plan.update, kept=rows))

    def _leave_as_it_is(self) -> Manifest:
        """No rows change. Record the files that were moved or touched, so that they are known next time."""
        renewed = self._changes.renewed(len(self.plan.listing))
        assert renewed.manifest is not None
        moved = any(run.folder != spell(os.getcwd()) for run in self._manifest.runs)
        if (moved or renewed.entries != self._old.entries) and self._destination.is_free():
            with closing(
                Commit(self._destination, self._work.scheduler, self._work.observer, in_place=True)
            ) as commit:
                commit.start(renewed.manifest)
                commit.writer.replace_sources(renewed.entries)
                commit.finish()
        self._destination.leave_unchanged()
        return self._manifest


def _why_rules_differ(old: Rules, joined: Rules, plan: Plan, *, only_added: bool) -> str | None:
    """Why a fresh conversion by the plan might read the kept rows otherwise than the rules ``old`` did."""
    plan = replace(plan, rules=first_rules(plan))
    if plan.recipe.pad_columns and not only_added:  # a column goes with the last file that has it
        plan = with_later_columns(plan, until=old.names.__eq__)
    first = plan.rules
    if first is None or old.outgrown_by(joined) or not (only_added or first.names == old.names):
        return _OTHER_COLUMNS
    if (old.dialect or {}).get("decimal") != (first.dialect or {}).get("decimal"):
        return "the decimal mark has changed"
    if not only_added and (old.traits & ~first.traits & np.uint32(Trait.SPELLING)).any():
        return "a file that is gone may have decided how numbers or dates are spelled"
    return None
