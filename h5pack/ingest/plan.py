"""The plan of a conversion: which files, in what order, read by which rules. `planning.py` makes it."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from h5pack.axes import Constant
from h5pack.errors import Note, UsageError
from h5pack.files.listing import Listing
from h5pack.files.source import Source
from h5pack.formats.options import Company, ReadOptions
from h5pack.formats.registry import MEDIA_SUFFIXES, READER_VERSIONS, SUFFIXES, omits_columns
from h5pack.formats.rules import Rules
from h5pack.formats.table_builder import wants_index
from h5pack.ingest.company import company_of_store
from h5pack.ingest.fields.selector import declared_columns
from h5pack.ingest.fields.single import SingleField
from h5pack.ingest.fields.transform import Transform
from h5pack.ingest.joins.carried import Carried
from h5pack.ingest.joins.labels import Labels
from h5pack.ingest.options import Options
from h5pack.ingest.recipe import Recipe
from h5pack.ingest.stores import KeptRows
from h5pack.schema import Array, Schema
from h5pack.storage.existing import Existing
from h5pack.storage.format import Manifest
from h5pack.storage.history import LabelFile, Run
from h5pack.system import spell

if TYPE_CHECKING:
    from h5pack.ingest.stages.moved import MovedRows


@dataclass(frozen=True, eq=False)
class Joins:
    """What is joined to the rows of the sources, besides what the recipe captures from their paths."""

    #: The type of each key of the partition folders.
    partitions: Mapping[str, str] = field(default_factory=dict)
    labels: Labels | None = None
    #: For each attached field, the plan of its files.
    attached: Mapping[str, Plan] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Update:
    """What ``--append`` or ``--sync`` keeps of the store that is there."""

    #: The store that the rows are added to, in place.
    onto: Existing | None = None
    #: The files whose rows are copied from the old store, and not read.
    kept: KeptRows | None = None
    #: The fields that `h5pack attach` added to the old store, for rows that are read again.
    carried: Carried | None = None
    #: Watches whether the rows of changed files keep their places.
    moved: MovedRows | None = None
    #: Rows that are kept cannot widen. If a type has to, this plan, which reads everything, takes over.
    afresh: Plan | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Update, ()  # worker processes only read sources


@dataclass(frozen=True, eq=False)
class Plan:
    """The files of one conversion, and how they become rows."""

    options: Options
    #: The options' recipe, with what it inherits from ``model``.
    recipe: Recipe
    listing: Listing
    #: Where each sample starts in the listing, and where the last ends. None if each file stands alone.
    samples: Array | None = None
    transform: Transform | None = None
    joins: Joins = Joins()
    #: Attached files give a single field, and a table of labels gives a field for each column.
    single: SingleField | None = None
    columns_apart: bool = False
    #: What readers may know of the other sources, even those that this plan does not read.
    company: Company = field(default_factory=Company)
    #: For attached files that go by name, the number of the one that is paired with each source's path.
    pairs: Mapping[str, int] | None = None

    rules: Rules | None = None
    #: Columns that ``--drop`` may name, as some shard has them.
    later_columns: tuple[str, ...] = ()
    #: The fields, if they are known before the first row.
    schema: Schema | None = None
    #: The constants of a checkpoint, or of most files, which all others must share.
    constants: Mapping[str, Constant] = field(default_factory=dict)
    #: Under ``--sync``, the old fields: a type may be wider than these, but not narrower.
    floor: Schema = ()
    #: The store that ``--append`` adds to or ``--like`` names. Its types are fixed.
    model: Existing | None = None

    #: What a new store begins with: its manifest, and the first names of its categories.
    blank: Manifest = field(default_factory=Manifest)
    categories: Mapping[str, Sequence[str]] = field(default_factory=dict)
    update: Update = Update()
    notes: Sequence[Note] = ()

    @cached_property
    def reading(self) -> ReadOptions:
        company = company_of_store(self.model.schema) if self.model else self.company
        return replace(
            read_options(self.recipe, self.options), company=company, attached=self.single is not None
        )

    @property
    def model_schema(self) -> Schema:
        return self.model.schema if self.model else ()

    @property
    def model_runs(self) -> list[Run]:
        return self.model.manifest.runs if self.model and self.model.manifest else []

    @cached_property
    def model_rules(self) -> Rules | None:
        record = self.model.manifest.rules if self.model and self.model.manifest else None
        return None if record is None else Rules.from_json(record)

    @property
    def frozen(self) -> bool:
        """Whether types are fixed, by a pipe's first rows or by a store, as nothing can be read again."""
        return self.model is not None or self.has_pipe

    @property
    def transform_gets_attached(self) -> bool:
        """A sample's files are transformed one by one, so the fields attached to the sample come after."""
        return bool(self.transform and self.joins.attached and not self.recipe.sample_key)

    @cached_property
    def has_pipe(self) -> bool:
        return self.listing.has_pipe or any(plan.listing.has_pipe for plan in self.joins.attached.values())

    @cached_property
    def total_bytes(self) -> int:
        """The size of all sources, or 0 if it cannot be known."""
        return 0 if (self.listing.sizes < 0).any() else int(self.listing.sizes.sum())

    @cached_property
    def unit_starts(self) -> Array:
        """Where each sample or lone file starts in the listing, and where the last ends."""
        return np.arange(len(self.listing) + 1) if self.samples is None else self.samples

    def unit_paths(self) -> list[str]:
        """The path of each lone file, or of the first file of each sample."""
        return self.listing.take(self.unit_starts[:-1]).path_list()

    def unit_end(self, file: int) -> int:
        """The file after the sample that holds this one."""
        return int(self.unit_starts[np.searchsorted(self.unit_starts, file, side="right")])

    def units(self, first: int, last: int) -> Iterator[list[Source]]:
        """The samples or lone files from the file ``first`` to before ``last``."""
        while first < last:
            start, first = first, self.unit_end(first)
            yield [self.listing[number] for number in range(start, first)]

    def likely_format(self, source: Source) -> str:
        """The format that a source's name suggests. Only its content can confirm it."""
        return self.recipe.format or SUFFIXES.get(source.suffix) or MEDIA_SUFFIXES.get(source.suffix, "csv")

    def adopt(self, rules: Rules) -> Rules:
        """The rules for this conversion, given those that its first rows suggest."""
        model, options = self.model_rules, self.options
        if model is None:
            return replace(rules, frozen=self.frozen or rules.frozen)
        if self.recipe.pad_columns and options.like and not options.append:
            absent = [name for name in self._without_gaps if rules.find(name) is None]
            return replace(model.without(absent), frozen=True)
        if self.recipe.pad_columns or (options.append and not options.recipe.field and not self.transform):
            return replace(model, frozen=True)
        return rules.modelled_on(model)

    @property
    def _without_gaps(self) -> list[str]:
        """The model's columns whose own fields cannot hold a missing value."""
        return [
            self.recipe.column_of(each)
            for each in self.model_schema
            if each.kind == "array" and each.dtype.kind in "biu" and not each.shape
        ]

    def rules_for(self, format: str, settled: Rules | None) -> Rules | None:
        """The rules for a format's reader: the settled ones, or else as much of the model's as applies."""
        model = self.model_rules
        if settled or format == "csv":
            return settled
        if model is None or self.options.append or not self.options.like or omits_columns(format):
            return model
        # Under --like, a column that the first table lacks is left out, and not filled with gaps.
        # A JSON key may yet come, so it is left out only if its field cannot hold a gap.
        if format == "jsonl":
            return model.without(self._without_gaps)
        return model if wants_index(model) else None

    @property
    def transform_crc32s(self) -> list[int | None] | None:
        """Checksums of the transform's code and of the values that it holds."""
        return [self.transform.code_crc32, self.transform.settings_crc32] if self.transform else None

    @property
    def skipping(self) -> str:
        """What decides whether a row or file is skipped, besides its content."""
        return f"{self.options.on_error}, with fixed types" if self.frozen else self.options.on_error

    def digest(self) -> str:
        """A hash of the options and side files that affect the store; not of --workers or --on-error."""
        options, attached = self.options, [plan.listing for plan in self.joins.attached.values()]
        stamps: list[object] = [[each.sizes.tolist(), each.mtimes.tolist()] for each in attached]
        crc32s = self.transform and self.transform.code_crc32, self.joins.labels and self.joins.labels.crc32
        stamps += [crc32 for crc32 in crc32s if crc32 is not None]
        part = self.blank.part and (self.blank.part.index, self.blank.part.count)
        settings = [self.recipe.to_json(), vars(self.blank.tuning), digest_of(*stamps), part]
        return digest_of(*settings, options.to_group, options.like, options.shuffle, options.seed or 0)

    def run_record(self, first_source: int, first_row: int) -> Run:
        labels, attached = self.joins.labels, self.joins.attached
        return Run(
            first_source,
            first_row,
            spell(os.getcwd()),
            self.recipe.to_json(),
            self.digest(),
            READER_VERSIONS,
            dict(self.joins.partitions),
            self.transform_crc32s,
            self.skipping,
            LabelFile(labels.crc32, list(labels.block)) if labels else None,
            {name: len(plan.listing) for name, plan in attached.items()},
            {name: plan.recipe.layout for name, plan in attached.items()},
            [name for name, plan in attached.items() if plan.pairs is not None],
        )

    def with_recipe(self, **flags: Any) -> Plan:
        return replace(self, recipe=replace(self.recipe, **flags))

    def with_notes(self, *notes: Note) -> Plan:
        return replace(self, notes=[*self.notes, *notes])

    def with_attached(self, attached: Mapping[str, Plan]) -> Plan:
        """The plan with these in place of the plans of the attached fields of their names."""
        return replace(self, joins=replace(self.joins, attached={**self.joins.attached, **attached}))

    def take(self, files: Array, attached: Mapping[str, Plan] | None = None) -> Plan:
        """The plan for whole samples or lone files, with ``attached`` or else their own attached files."""
        starts = np.searchsorted(files, np.intersect1d(self.unit_starts, files))
        samples = None if self.samples is None else np.append(starts, len(files))
        listing = self.listing.take(files)
        attached = attached or {
            name: each.take(files) if each.pairs is None else each.partners_of(listing.paths())
            for name, each in self.joins.attached.items()
        }
        return replace(self, listing=listing, samples=samples).with_attached(attached)

    def take_units(self, wanted: ArrayLike) -> Plan:
        """The plan for the samples or lone files that a mask picks."""
        return self.take(np.flatnonzero(np.repeat(wanted, np.diff(self.unit_starts))))

    def partners_of(self, sources: Iterable[str]) -> Plan:
        """This plan of attached files, with only the partners of those sources, in their order."""
        assert self.pairs is not None
        found = {path: self.pairs[path] for path in sources if path in self.pairs}
        listing = self.listing.take(np.array([*found.values()], np.int64))
        return replace(self, listing=listing, pairs={path: number for number, path in enumerate(found)})

    def check_attached_one_to_one(self, purpose: str) -> None:
        for name, attached in self.joins.attached.items():
            if attached.pairs is None and len(attached.listing) != len(self.listing):
                raise UsageError(f"{purpose}, --attach {name} needs one file for each source file")

    def for_restart(self) -> Plan:
        """The plan by which all is read again, now that this one's types have widened."""
        return replace(self.update.afresh, rules=self.rules) if self.update.afresh else self


class Widened(Exception):
    """A late value needs the wider types of this plan."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan


def read_options(recipe: Recipe, options: Options) -> ReadOptions:
    """The flags of the recipe that readers need."""
    shared = {each.name for each in fields(ReadOptions)} & {each.name for each in fields(Recipe)}
    return replace(
        ReadOptions(**{name: getattr(recipe, name) for name in shared}),
        skip_rows=recipe.skip_rows or 0,
        quote="" if recipe.quote == "none" else recipe.quote,
        layout="concat" if recipe.rows_like else "stack" if recipe.sample_key else recipe.layout,
        evened_later=recipe.transform is not None,
        trust_pickle=options.trust_pickle,
        skip_bad_rows=options.on_error == "skip-row",
        declared=partial(declared_columns, recipe),
    )


def digest_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]
