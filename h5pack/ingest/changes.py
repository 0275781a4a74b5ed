"""How the sources of a ``--sync`` differ from what the store has recorded of them."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import fields, replace

import numpy as np

from h5pack.errors import DataError, StoreError, UsageError, quote
from h5pack.formats.registry import READER_VERSIONS
from h5pack.ingest.destination import Destination
from h5pack.ingest.identity import attached_files, find_known, is_file
from h5pack.ingest.joins.carried import refuse_namesakes
from h5pack.ingest.options import Options, choose_tuning
from h5pack.ingest.plan import Plan
from h5pack.ingest.planning import list_plan
from h5pack.ingest.recipe import Recipe, flag_of
from h5pack.ingest.search import formats_among
from h5pack.ingest.side_inputs import with_joins
from h5pack.ingest.stores import OldFiles
from h5pack.schema import Array, Field
from h5pack.storage.existing import Existing
from h5pack.storage.format import Manifest
from h5pack.storage.ledger import Role
from h5pack.storage.moves import follow_moves
from h5pack.system import spell

# These choose the files, or give fields that are joined anew. They do not change the rows of a source.
_APART_FROM_ROWS = {"include", "exclude", "labels", "attach"}
NEW_READER = "this version of h5pack may read them differently"


class Changes:
    """Compares a store with the files and options of a sync, and reads no row of either."""

    def __init__(self, options: Options, destination: Destination) -> None:
        assert destination.store is not None and destination.store.manifest is not None
        self.old, self.manifest = destination.store, destination.store.manifest
        self._roles = np.array([*(entry.role for entry in self.old.entries), -1])
        self._refuse_rows_without_files(destination.place)
        plan = list_plan(options, destination)
        if plan.has_pipe:
            raise UsageError("--sync needs sources that can be read again, unlike a pipe; use --append")
        tuning = choose_tuning(plan.blank.tuning if plan.model else self.manifest.tuning, **options.tuning)
        self.plan = plan = replace(with_joins(plan), blank=Manifest(tuning=tuning))
        self._refuse_dropping_fields()
        #: For each file, the number of its entry in the store or -1, and whether it is as it was.
        self.numbers, self.unchanged = find_known(plan.listing, self.old, plan.recipe, doubt=True)
        if plan.transform or plan.joins.partitions or plan.recipe.path_field or plan.recipe.sample_key:
            old_paths = [*(entry.path for entry in self.old.entries), ""]
            self.unchanged &= [
                old_paths[n] == path for n, path in zip(self.numbers, plan.listing.paths(), strict=True)
            ]
        #: The entries of the store's own sources.
        self.old_files = np.flatnonzero(np.isin(self._roles, [Role.ROWS, Role.SKIPPED]))
        #: Why even an unchanged file may now give other rows, if it may.
        self.reason = self._why_convert_afresh()
        self._refuse_shifted_attachments()

    def describe(self) -> dict[str, list[str]]:
        """The paths of the files that are added, replaced and dropped."""
        listing, stored = self.plan.listing, np.flatnonzero(self._roles == Role.ROWS)
        return {
            "added": listing.take(np.flatnonzero(self.numbers < 0)).path_list(),
            "replaced": listing.take(np.flatnonzero((self.numbers >= 0) & ~self.unchanged)).path_list(),
            "dropped": [self.old.entries[n].path for n in np.setdiff1d(stored, self.numbers).tolist()],
        }

    def _refuse_rows_without_files(self, place: str) -> None:
        from_files = all(is_file(entry) or entry.role == Role.GROUP for entry in self.old.entries)
        if not (from_files and self.manifest.runs) or self.manifest.runs[0].first_row:
            raise StoreError(
                f"{place} has rows that came from a pipe or from Python, which --sync "
                "would drop; --overwrite replaces it, and --append adds to it"
            )

    def _refuse_dropping_fields(self) -> None:
        """Refuse a sync that would lose a field which came from labels, attached files or paths."""
        plan, last = self.plan, self.manifest.runs[-1]
        flags = dict.fromkeys(last.labels.fields if last.labels else (), "--labels")
        flags |= {name: f"--attach {name}=SOURCE" for name in last.attached}
        flags |= {name: f"--path-field {name}=REGEX" for name, _ in last.recipe.get("path_field", ())}
        recipe, labels = plan.recipe, plan.joins.labels
        given = {*self.manifest.added, *dict((*recipe.attach, *recipe.path_field, *recipe.field))}
        if labels:
            refuse_namesakes(self.manifest.added, labels.block, "--labels")
            given.update(labels.block)
        for name, flag in flags.items():
            if name not in given:
                given_anew = labels and flag == "--labels"
                remedy = "the labels have no such column now" if given_anew else f"give {flag} again"
                raise UsageError(
                    f"this sync would drop the store's field {quote(name)}: {remedy}; --overwrite in place "
                    "of --sync converts afresh without it"
                )

    def _refuse_shifted_attachments(self) -> None:
        """Refuse sources that have changed places while the files attached by position have not."""
        kept = np.flatnonzero(self.unchanged)
        shifted = kept[np.searchsorted(self.old_files, self.numbers[kept]) != kept]
        if self.plan.recipe.pair or not len(shifted):
            return
        for name, own in self.plan.joins.attached.items():
            if own.pairs is None and self._count_known(name) == len(own.listing):
                raise DataError(
                    f"sources before it have come or gone, but the files of --attach {name}, which go row "
                    "for row, have not changed; update them or, if they are right, add --pair position",
                    path=self.plan.listing.path(int(shifted[0])),
                )

    def _count_known(self, name: str) -> int | None:
        """How many files the store has for an attached field, if today's begin with just those, unchanged."""
        own, stored = self.plan.joins.attached[name], attached_files(self.old).get(name, [])
        numbers, unchanged = find_known(own.listing, self.old, own.recipe, attached=name, doubt=True)
        known = len(stored)
        return known if numbers[:known].tolist() == stored and unchanged[:known].all() else None

    def _why_convert_afresh(self) -> str | None:
        plan, manifest = self.plan, self.manifest
        if manifest.shuffle_seed != plan.options.shuffle_seed:
            return "--shuffle or its seed has changed"
        if any(each.encoding and each.encoding.named for each in manifest.schema):
            return "the files that a column names may have changed"
        if plan.model and not set(manifest.schema) <= set(plan.model_schema):
            return "the fields differ from those of --like"
        for run in manifest.runs:
            if changed := changed_flags(Recipe.parse(run.recipe), plan.recipe):
                return f"the options have changed ({', '.join(changed)})"
            if run.readers != READER_VERSIONS and (run.readers is None or self._uses_new_reader(run.readers)):
                return NEW_READER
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

    def why_rows_cannot_be_copied(self) -> str | None:
        """Why the stored rows are not enough to make a new store of, with labels and attached files anew."""
        plan, recipe = self.plan, self.plan.recipe
        if plan.options.shuffle:
            return "a shuffled store keeps no source's rows together"
        if plan.transform_gets_attached:
            return "the transform gets the attached fields"
        if recipe.key_column is None:
            return None
        if recipe.unmatched == "drop" and (self.labels_changed() or plan.joins.attached):
            return "the store lacks the rows that had no label"
        if self.labels_changed() and not self._has_exact_key(recipe.key_column):
            return f"the labels have changed, and the store has no exact {quote(recipe.on)} to join them by"
        return None

    def _has_exact_key(self, key: str) -> bool:
        """Whether the store's field or column of that name has the values of the sources' column."""
        recipe = self.plan.recipe
        taken = {*self.joined_fields(), *dict(recipe.path_field)}
        if self.plan.transform or key in taken or dict(recipe.field).get(key, key) != key:
            return False
        return any(
            key in (each.name, each.original, *(each.columns or ()))
            and len(each.shape) == bool(each.columns)
            and (each.dtype.kind != "f" or (each.dtype == np.float64 and key not in dict(recipe.targets)))
            for each in self.manifest.schema
        )

    def labels_changed(self) -> bool:
        labels = self.plan.joins.labels
        return any(
            (run.labels and run.labels.crc32) != (labels and labels.crc32) for run in self.manifest.runs
        )

    def joined_fields(self) -> set[str]:
        """The old fields that came from labels or attached files."""
        last = self.manifest.runs[-1]
        return {*(last.labels.fields if last.labels else ()), *last.attached, *self.manifest.added}

    def own_fields(self) -> list[Field]:
        """The old fields that the sources themselves gave."""
        joined = self.joined_fields()
        return [each for each in self.manifest.schema if each.name not in joined]

    def known_beginning(self) -> tuple[int | None, Mapping[str, Plan]]:
        """How many of the first files the store holds unchanged, and the attached files that it lacks.

        The count is None if the store cannot be brought up to date by appending.
        """
        plan, manifest, known = self.plan, self.manifest, len(self.old_files)
        same = np.array_equal(self.numbers[:known], self.old_files) and self.unchanged[:known].all()
        if self.reason or not same or known not in plan.unit_starts or plan.blank.tuning != manifest.tuning:
            return None, {}
        skipped = manifest.skipped_rows or manifest.skipped_files
        if skipped and any(run.skipping != plan.skipping for run in manifest.runs):
            return None, {}
        attached = None if self.labels_changed() else self._new_attached_files(known)
        return (None, {}) if attached is None else (known, attached)

    def _new_attached_files(self, old_sources: int) -> dict[str, Plan] | None:
        """If each field's attached files begin with just those that the store has, the rest of them."""
        if attached_files(self.old).keys() - {*self.manifest.added} != self.plan.joins.attached.keys():
            return None
        runs, new_sources, new = self.manifest.runs, self.plan.listing[old_sources:], {}
        for name, own in self.plan.joins.attached.items():
            known, paired = self._count_known(name), own.pairs is not None
            if known is None or runs[-1].attached_as.get(name) != own.recipe.layout:
                return None
            if any(paired != (name in run.paired) for run in runs):
                return None
            rest = own.listing[known:]
            new[name] = own.partners_of(new_sources.paths()) if paired else replace(own, listing=rest)
            # An old source has gained a partner, or the new ones need rows that the old files must hold.
            if len(new[name].listing) != len(rest) or (len(new_sources) and not (paired or len(rest))):
                return None
        return new

    def kept_files(self) -> Array:
        """The files whose rows can be copied. One that had bad rows is read again, for their messages."""
        plan, entries = self.plan, self.old.entries
        kept = self.unchanged & (self._roles[self.numbers] == Role.ROWS)
        if self.manifest.skipped_rows:
            named = {text[:end] for text in self.old.skipped for end, mark in enumerate(text) if mark in ",:"}
            kept &= [number < 0 or entries[number].path not in named for number in self.numbers.tolist()]
        if plan.samples is None or self.old.segments is None:
            return np.asarray(kept)
        # A sample is kept if it has just the files that it had, in their order.
        firsts, sizes = plan.samples[:-1], np.diff(plan.samples)
        in_order = self.numbers == np.repeat(self.numbers[firsts] - firsts, sizes) + np.arange(len(kept))
        edges = {*self.old.segments.table[:, 1].tolist(), *np.flatnonzero(self._roles != Role.ROWS).tolist()}
        whole = np.logical_and.reduceat(kept & in_order, firsts)
        whole &= [
            {first, first + size} <= edges for first, size in zip(self.numbers[firsts], sizes, strict=True)
        ]
        return np.repeat(whole, sizes)

    def moves(self) -> dict[str, str]:
        """The new store's `Manifest.moves`, which give the path that each source had at first."""
        entries, numbers = self.old.entries, dict(zip(self.plan.listing.paths(), self.numbers, strict=True))
        return follow_moves(
            self.manifest.moves,
            {path: entries[number].path for path, number in numbers.items() if number >= 0},
            added=[path for path, number in numbers.items() if number < 0],
            dropped=[entries[number].path for number in np.setdiff1d(self.old_files, self.numbers)],
        )

    def renewed(self, known: int) -> Existing:
        """The store's records, with the paths, times and stamps that its ``known`` files have now."""
        plan, entries = self.plan, list(self.old.entries)
        found = [(self.numbers[:known], plan.listing)]
        found += [
            (np.array(numbers), plan.joins.attached[name].listing)
            for name, numbers in attached_files(self.old).items()
            if name in plan.joins.attached
        ]
        for numbers, listing in found:
            files = OldFiles(self.old, numbers)
            for file, source in enumerate(listing[: len(numbers)]):
                entries[files.firsts[file] : numbers[file] + 1] = files.entries_of(file, source)
        recipe = plan.recipe.to_json()
        runs = [replace(run, folder=spell(os.getcwd()), recipe=recipe) for run in self.manifest.runs]
        manifest = replace(self.manifest, runs=runs, moves=self.moves())
        return replace(self.old, entries=entries, manifest=manifest)


def changed_flags(old: Recipe, new: Recipe) -> list[str]:
    """The flags that differ between a recorded recipe and a new one, of those that shape a source's rows."""
    recorded = Recipe.parse(json.loads(json.dumps(new.to_json())))
    names = [each.name for each in fields(Recipe) if each.name not in _APART_FROM_ROWS]
    return [flag_of(name) for name in names if getattr(old, name) != getattr(recorded, name)]
