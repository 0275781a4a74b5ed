"""``--sync``: making a store match its sources, and reading only those that it lacks or that have changed."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import fields, replace
from functools import cache
from typing import Any

import numpy as np

from h5pack.errors import Note, StoreError, UsageError, quote
from h5pack.formats.registry import READER_VERSIONS
from h5pack.formats.rules import Rules, Trait
from h5pack.ingest.commit import Commit
from h5pack.ingest.destination import Destination
from h5pack.ingest.identity import attached_files, find_known, is_file
from h5pack.ingest.joins.carried import Carried, OldRows
from h5pack.ingest.later_columns import with_later_columns, with_named_columns
from h5pack.ingest.majority import with_usual_fields
from h5pack.ingest.options import Options, choose_tuning
from h5pack.ingest.plan import Plan, Update
from h5pack.ingest.planning import check_added_fields, list_plan
from h5pack.ingest.reader import first_rules
from h5pack.ingest.recipe import Recipe
from h5pack.ingest.search import formats_among
from h5pack.ingest.side_inputs import with_joins
from h5pack.ingest.stages.moved import MovedRows
from h5pack.ingest.stores import Copier, KeptRows, OldFiles, in_source_order, open_whole
from h5pack.ingest.storing import Storing
from h5pack.ingest.summary import Observer
from h5pack.reading.store import Store
from h5pack.scheduler import Scheduler
from h5pack.schema import Array
from h5pack.storage.existing import Existing
from h5pack.storage.format import Manifest
from h5pack.storage.ledger import Role
from h5pack.storage.moves import first_path, follow_moves

# These choose the files, or give fields that are joined anew. They do not change the rows of a source.
_APART_FROM_ROWS = {"include", "exclude", "labels", "attach"}
_NEW_READER = "this version of h5pack may read them differently"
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
        tuning = choose_tuning(plan.blank.tuning if plan.model else self._manifest.tuning, **options.tuning)
        self.plan = plan = replace(with_joins(plan), blank=Manifest(tuning=tuning))
        self._refuse_dropping_fields()
        self._numbers, self._unchanged = find_known(plan.listing, self._old, plan.recipe, doubt=True)
        if plan.transform or plan.joins.partitions or plan.recipe.path_field or plan.recipe.sample_key:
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
            or runs[0].first_row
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
            if changed := _changed_flags(Recipe.parse(run.recipe), plan.recipe):
                return f"the options have changed ({', '.join(changed)})"
            if run.readers != READER_VERSIONS and (run.readers is None or self._uses_new_reader(run.readers)):
                return _NEW_READER
            if run.code != plan.transform_crc32s:
                return "the transform has changed"
            if run.partitions != plan.joins.partitions:
                return "the partition folders give other fields"
        return None

    def _uses_new_reader(self, versions: Mapping[str, int]) -> bool:
        """Whether a file may have been read by another version of its reader than today's."""
        plans = [self.plan, *self.plan.joins.attached.values()]
        formats = {format for plan in plans for format in formats_among(plan.listing, plan.reading)}
        changed = {name for name in READER_VERSIONS if versions.get(name, 1) != READER_VERSIONS[name]}
        return bool(formats & changed or self.plan.joins.labels)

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
        options = self.plan.options
        self._observer.note(*self.plan.notes)
        known, attached = self._known_beginning()
        if known == len(self.plan.listing) and not any(len(each.listing) for each in attached.values()):
            return self._manifest if options.dry_run else self._leave_as_it_is(scheduler)
        rows_may_differ = self._reason is not None
        if options.shuffle:
            self._reason = self._reason or "a shuffled store keeps no source's rows together"
        appends = known is not None and known < len(self.plan.listing) and self._destination.is_free()
        if not appends:  # readers keep the old store while a new one is written
            self._reason = self._reason or self._why_rows_cannot_be_copied()
        kept = self._kept_files()
        plan = with_named_columns(with_usual_fields(self.plan))
        self._observer.note(*plan.notes)
        rules = old_rules = Rules.from_json(self._manifest.rules) if self._manifest.rules else None
        if old_rules and plan.rules and kept.any():
            rules = replace(old_rules.joined(plan.rules), frozen=plan.frozen)
        if old_rules and rules and kept.any():
            first = replace(plan, rules=first_rules(plan))
            if plan.recipe.pad_columns and known is None:  # a column goes with the last file that has it
                first = with_later_columns(first, until=old_rules.names.__eq__)
            self._reason = _why_rules_differ(old_rules, rules, first.rules, only_added=known is not None)
        if not self._unchanged.all():
            check_added_fields(plan.recipe, self._old)
        if options.dry_run:
            return self._manifest

        with ExitStack() as stack:
            open_old = cache(
                lambda: stack.enter_context(open_whole(self._destination.path, self._destination.group))
            )
            plan = afresh = self._afresh(plan, old_rules, open_old, compare=rows_may_differ)
            if self._reason is None and kept.any():
                plan = replace(afresh, rules=rules, update=replace(afresh.update, afresh=afresh))
                if appends and known is not None:
                    plan = self._appending(plan, known, attached)
                else:
                    plan = self._copying(plan, kept, open_old())
            storing = Storing(plan, self._destination, scheduler, self._observer)
            manifest = storing.write()
        if storing.plan.update.afresh is None:
            self._rows_kept = 0
            self._reason = self._reason or (None if plan is afresh else "a type has to widen")
        if self._reason is not None:
            self._observer.note(Note("afresh", f"all sources were read again: {self._reason}", warning=False))
        return manifest

    def _afresh(
        self, plan: Plan, old_rules: Rules | None, open_old: Callable[[], Store], *, compare: bool
    ) -> Plan:
        """The plan that reads every source, and keeps the store's types, codes and added fields."""
        old, destination = self._old, self._destination
        if not _changed_flags(Recipe.parse(self._manifest.runs[-1].recipe), plan.recipe):
            plan = replace(plan, floor=old.schema)
            if (
                plan.rules
                and old_rules
                and plan.rules.names == old_rules.names
                and self._reason != _NEW_READER
            ):
                plan = replace(plan, rules=plan.rules.with_traits(old_rules.traits & np.uint32(_KINDS)))
        added = {name: each for name, each in self._manifest.added.items() if name not in plan.joins.attached}
        if carried := Carried.of(old, plan.joins.attached):
            files = OldFiles(old, np.where(self._unchanged, self._numbers, -1))
            order = in_source_order(old, destination.path, destination.group)
            compared = {each.name for each in old.schema} - self._joined_fields() if compare else None
            carried = replace(carried, old=OldRows(open_old, files, order, compared))
        moves = self._moves()
        additions = {name: each.without_source() for name, each in added.items()}
        return replace(
            plan,
            blank=replace(plan.blank, moves=moves, moved_in=self._manifest.moved_in, added=additions),
            categories={**old.categories, **plan.categories},
            update=Update(carried=carried, moved=self._watch_moves(moves, open_old, every_file=compare)),
        )

    def _watch_moves(
        self, moves: Mapping[str, str], open_old: Callable[[], Store], *, every_file: bool
    ) -> MovedRows | None:
        """What tells whether rows move within the files that have changed, or within every file."""
        manifest, entries = self._manifest, self._old.entries
        paths = list(self.plan.listing.take(np.flatnonzero(~self._unchanged | every_file)).paths())
        if manifest.moved_in or not paths:
            return None
        known = {first_path(entries[n].path, manifest.moves): n for n in self._old_files.tolist()}
        files = OldFiles(self._old, np.array([known.get(first_path(path, moves), -1) for path in paths]))
        sources = {
            path + entries[number].path.removeprefix(entries[own].path): number
            for path, first, own in zip(paths, files.firsts, files.numbers, strict=True)
            for number in range(first, own + 1)
            if own >= 0
        }
        joined = self._joined_fields()
        own_fields = [each for each in manifest.schema if each.name not in joined]
        return MovedRows(open_old(), own_fields, sources) if sources else None

    def _appending(self, plan: Plan, known: int, attached: Mapping[str, Plan]) -> Plan:
        """The plan that adds the files after the first ``known`` in place."""
        plan = plan.take(np.arange(known, len(plan.listing)), attached)
        carried = Carried.of(self._old, plan.joins.attached)
        update = Update(self._renewed(known), carried=carried, afresh=plan.update.afresh)
        return replace(plan, schema=self._manifest.schema, update=update)

    def _copying(self, plan: Plan, kept: Array, store: Store) -> Plan:
        """The plan of a new store, for which the rows of the ``kept`` files are copied from the old one."""
        anew = self._joined_fields() - {*plan.blank.added}
        if plan.recipe.key_column and plan.joins.labels and not self._labels_changed():
            anew -= plan.joins.labels.block.keys()
        copier = Copier(store, self._old, leave_out=anew)
        rows = KeptRows(self._old, np.where(kept, self._numbers, -1), copier)
        assert self._old.segments is not None
        self._rows_kept = rows.count_rows(self._old.segments, self._manifest.rows)
        return replace(plan, update=replace(plan.update, kept=rows))

    def _labels_changed(self) -> bool:
        labels = self.plan.joins.labels
        return any(
            (run.labels and run.labels.crc32) != (labels and labels.crc32) for run in self._manifest.runs
        )

    def _why_rows_cannot_be_copied(self) -> str | None:
        """Why the stored rows are not enough to join labels or attached files to them anew."""
        plan, recipe = self.plan, self.plan.recipe
        if plan.transform_gets_attached:
            return "the transform gets the attached fields"
        if recipe.key_column is None:
            return None
        if recipe.unmatched == "drop" and (self._labels_changed() or plan.joins.attached):
            return "the store lacks the rows that had no label"
        exact = any(
            recipe.on in (each.name, each.original, *(each.columns or ()))
            and len(each.shape) == bool(each.columns)
            and (each.dtype.kind != "f" or each.dtype == np.float64)
            for each in self._manifest.schema
        )
        if self._labels_changed() and (plan.transform or not exact or recipe.on in self._manifest.added):
            return f"the labels have changed, and the store has no exact {quote(recipe.on)} to join them by"
        return None

    def _refuse_dropping_fields(self) -> None:
        """A field that came from a side input or a path goes only with ``--overwrite``."""
        plan, last = self.plan, self._manifest.runs[-1]
        flags = dict.fromkeys(last.labels.fields if last.labels else (), "--labels")
        flags |= {name: f"--attach {name}=SOURCE" for name in last.attached}
        flags |= {name: f"--path-field {name}=REGEX" for name, _ in last.recipe.get("path_field", ())}
        recipe, labels = plan.recipe, plan.joins.labels
        given = {
            *self._manifest.added,
            *(labels.block if labels else ()),
            *dict((*recipe.attach, *recipe.path_field, *recipe.field)),
        }
        for name, flag in flags.items():
            if name not in given:
                remedy = (
                    "the labels have no such column now"
                    if labels and flag == "--labels"
                    else f"give {flag} again"
                )
                raise UsageError(
                    f"this sync would drop the store's field {quote(name)}: {remedy}; --overwrite in place "
                    "of --sync converts afresh without it"
                )

    def _joined_fields(self) -> set[str]:
        """The old fields that came from labels or attached files."""
        last = self._manifest.runs[-1]
        return {*(last.labels.fields if last.labels else ()), *last.attached, *self._manifest.added}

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
        if (
            self._reason
            or not same
            or known not in plan.unit_starts
            or plan.blank.tuning != self._manifest.tuning
        ):
            return None, {}
        manifest = self._manifest
        for run in manifest.runs:
            if (manifest.skipped_rows or manifest.skipped_files) and run.skipping != plan.skipping:
                return None, {}
        attached = None if self._labels_changed() else self._new_attached_files(known)
        return (None, {}) if attached is None else (known, attached)

    def _new_attached_files(self, old_sources: int) -> dict[str, Plan] | None:
        """If each field's attached files begin with just those that the store has, the rest of them."""
        stored, new = attached_files(self._old), {}
        if stored.keys() - {*self._manifest.added} != self.plan.joins.attached.keys():
            return None
        for name, each in self.plan.joins.attached.items():
            numbers, unchanged = find_known(each.listing, self._old, each.recipe, attached=name, doubt=True)
            known, layout = len(stored[name]), self._manifest.runs[-1].attached_as.get(name)
            if numbers[:known].tolist() != stored[name] or not unchanged[:known].all():
                return None
            paired = each.pairs is not None
            if layout != each.recipe.layout or any(
                paired != (name in run.paired) for run in self._manifest.runs
            ):
                return None
            rest = self.plan.listing[old_sources:]
            new[name] = (
                each.partners_of(rest.paths()) if paired else replace(each, listing=each.listing[known:])
            )
            if len(new[name].listing) != len(each.listing) - known or not (
                paired or len(new[name].listing) or not len(rest)
            ):
                return None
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

    def _renewed(self, known: int) -> Existing:
        """The store's records, with the paths, times and stamps that its ``known`` files have now."""
        plan, entries = self.plan, list(self._old.entries)
        found = [(self._numbers[:known], plan.listing)]
        found += [
            (np.array(numbers), plan.joins.attached[name].listing)
            for name, numbers in attached_files(self._old).items()
            if name in plan.joins.attached
        ]
        for numbers, listing in found:
            files = OldFiles(self._old, numbers)
            for file, source in enumerate(listing[: len(numbers)]):
                entries[files.firsts[file] : numbers[file] + 1] = files.entries_of(file, source)
        recipe = plan.recipe.to_json()
        runs = [replace(run, folder=os.getcwd(), recipe=recipe) for run in self._manifest.runs]
        return replace(
            self._old, entries=entries, manifest=replace(self._manifest, runs=runs, moves=self._moves())
        )

    def _leave_as_it_is(self, scheduler: Scheduler) -> Manifest:
        """No rows change. Record the files that were moved or touched, so that they are known next time."""
        renewed = self._renewed(len(self.plan.listing))
        assert renewed.manifest is not None
        moved = any(run.folder != os.getcwd() for run in self._manifest.runs)
        if (moved or renewed.entries != self._old.entries) and self._destination.is_free():
            with closing(Commit(self._destination, scheduler, self._observer, in_place=True)) as commit:
                commit.start(renewed.manifest)
                commit.writer.replace_sources(renewed.entries)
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


def _changed_flags(old: Recipe, new: Recipe) -> list[str]:
    """The flags that differ between a recorded recipe and a new one, of those that shape a source's rows."""
    recorded = Recipe.parse(json.loads(json.dumps(new.to_json())))
    names = [each.name for each in fields(Recipe) if each.name not in _APART_FROM_ROWS]
    changed = [name for name in names if getattr(old, name) != getattr(recorded, name)]
    return [
        f"--{name.replace('_', '-')}" if name != "layout" else "--stack, --concat or --ragged"
        for name in changed
    ]
