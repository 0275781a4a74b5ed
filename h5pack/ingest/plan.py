"""The plan of a conversion: which files, in what order, read by which rules.

All that can be found out, or found wrong, before a row is converted is found here. Nothing is written.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from h5pack.errors import Note, StoreError, UsageError
from h5pack.files.listing import Listing
from h5pack.files.source import Source
from h5pack.files.urls import is_url, redact
from h5pack.formats.options import Layout, ReadOptions
from h5pack.formats.registry import SUFFIXES, omits_columns
from h5pack.formats.rules import Rules
from h5pack.formats.table_builder import wants_index
from h5pack.hashing import hash_rows
from h5pack.ingest.destination import SIDE_SUFFIXES, Destination, group_path
from h5pack.ingest.fields.columns import declared_columns, is_declared_text
from h5pack.ingest.fields.transform import Transform
from h5pack.ingest.identity import leave_out_known
from h5pack.ingest.joins.labels import Labels, read_labels
from h5pack.ingest.joins.paths import DROPPED, capture, find_partitions, group_samples, key_of
from h5pack.ingest.options import Options, choose_tuning
from h5pack.ingest.recipe import Recipe
from h5pack.ingest.search import find_readable
from h5pack.ingest.stores import KeptRows, list_views, view_categories
from h5pack.schema import Array, Schema
from h5pack.storage.chunking import Tuning
from h5pack.storage.existing import Existing, inspect

#: The version of the readers. Stores of h5pack 1.0 record none, and rows added to them are read as in 1.0.
READING_VERSION = 2

# Keeps the choice of --sample-files apart from the order of --shuffle under the same seed.
_SAMPLING_SALT = 0x5A3F


@dataclass(frozen=True, eq=False)
class Plan:
    """The files, recipe, rules and tuning of one conversion. `make_plan` builds it."""

    options: Options
    #: The options' recipe, with what it inherits from ``model``.
    recipe: Recipe
    listing: Listing
    #: Where each sample starts in the listing, and where the last ends. None if each file stands alone.
    samples: Array | None = None
    rules: Rules | None = None
    #: The fields, if they are known before the first row.
    schema: Schema | None = None
    #: Under ``--sync``, the old fields: a type may be wider than these, but not narrower.
    floor: Schema = ()
    #: The names that categories begin with, by code.
    categories: Mapping[str, Sequence[str]] = field(default_factory=dict)
    tuning: Tuning = field(default_factory=Tuning)
    #: The store that ``--append`` adds to or ``--like`` names. Its types are fixed.
    model: Existing | None = None
    reading_version: int = READING_VERSION
    transform: Transform | None = None
    labels: Labels | None = None
    partitions: Mapping[str, str] = field(default_factory=dict)
    attachments: Mapping[str, Plan] = field(default_factory=dict)
    #: The files whose rows ``--sync`` copies from the old store.
    kept: KeptRows | None = None
    #: The `Manifest.moves` of the store that ``--sync`` writes anew.
    moves: dict[str, str] = field(default_factory=dict)
    part: dict[str, Any] | None = None
    #: How many files ``--append`` leaves out because the store has them.
    passed_over: int = 0
    notes: Sequence[Note] = ()

    @cached_property
    def reading(self) -> ReadOptions:
        return read_options(self.recipe, self.options)

    @property
    def model_schema(self) -> Schema:
        return self.model.schema if self.model else ()

    @cached_property
    def model_rules(self) -> Rules | None:
        record = self.model.manifest.rules if self.model and self.model.manifest else None
        return None if record is None else Rules.from_json(record)

    @property
    def frozen(self) -> bool:
        """Whether types are fixed, by a pipe's first rows or by a store, as nothing can be read again."""
        return self.model is not None or self.has_pipe

    @cached_property
    def has_pipe(self) -> bool:
        return self.listing.has_pipe or any(plan.listing.has_pipe for plan in self.attachments.values())

    @cached_property
    def total_bytes(self) -> int:
        """The size of all sources, or 0 if it cannot be known."""
        return 0 if (self.listing.sizes < 0).any() else int(self.listing.sizes.sum())

    @cached_property
    def unit_starts(self) -> Array:
        """Where each sample or lone file starts in the listing, and where the last ends."""
        return np.arange(len(self.listing) + 1) if self.samples is None else self.samples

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
        return self.recipe.format or SUFFIXES.get(source.suffix, "csv")

    def adopt(self, rules: Rules) -> Rules:
        """The rules for this conversion, given those that its first rows suggest."""
        if self.model_rules is not None:
            return rules.modelled_on(self.model_rules)
        return replace(rules, frozen=self.frozen or rules.frozen)

    def rules_for(self, format: str, settled: Rules | None) -> Rules | None:
        """The rules that a reader is given. Records may lack the model's keys, and frames its row labels."""
        model = self.model_rules
        if settled or format == "csv":
            return settled
        if model is None or self.options.append or not self.options.like or omits_columns(format):
            return model
        # Under --like, a column that the first table lacks is left out, and not filled with gaps.
        # A JSON key may yet come, so it is left out only if its field cannot hold a gap.
        whole = [
            self.recipe.column_of(each)
            for each in self.model_schema
            if each.kind == "array" and each.dtype.kind in "biu" and not each.shape
        ]
        return model.without(whole) if format == "jsonl" else model if wants_index(model) else None

    @property
    def transform_crc32s(self) -> list[int | None] | None:
        """Stands for the transform's code and the values that it holds."""
        return [self.transform.code_crc32, self.transform.settings_crc32] if self.transform else None

    @property
    def skipping(self) -> str:
        """What decides whether a row or file is skipped, besides its content."""
        return f"{self.options.on_error}, with fixed types" if self.frozen else self.options.on_error

    def digest(self) -> str:
        """A hash of the options and side files that affect the store; not of --workers or --on-error."""
        options, attached = self.options, [plan.listing for plan in self.attachments.values()]
        stamps: list[object] = [[each.sizes.tolist(), each.mtimes.tolist()] for each in attached]
        crc32s = self.transform and self.transform.code_crc32, self.labels and self.labels.crc32
        stamps += [crc32 for crc32 in crc32s if crc32 is not None]
        part = self.part and (self.part["index"], self.part["count"])
        settings = [self.recipe.to_json(), vars(self.tuning), digest_of(*stamps), part]
        return digest_of(*settings, options.to_group, options.like, options.shuffle, options.seed or 0)

    def run_record(self, first_source: int, first_row: int) -> dict[str, Any]:
        """What a store keeps of this conversion, to resume it, append like it, sync it and verify it."""
        return {
            "first_source": first_source,
            "first_row": first_row,
            "folder": os.getcwd(),
            "recipe": self.recipe.to_json(),
            "reading": self.reading_version,
            "partitions": dict(self.partitions),
            "code": self.transform_crc32s,
            "skipping": self.skipping,
            "labels": self.labels and {"crc32": self.labels.crc32, "fields": list(self.labels.block)},
            "attached": {name: len(plan.listing) for name, plan in self.attachments.items()},
            "attached_as": {name: plan.recipe.layout for name, plan in self.attachments.items()},
            "digest": self.digest(),
        }

    def take(self, files: Array) -> Plan:
        """The plan for some whole samples or lone files, with their own attached files."""
        starts = np.searchsorted(files, np.intersect1d(self.unit_starts, files))
        return replace(
            self,
            listing=self.listing.take(files),
            samples=None if self.samples is None else np.append(starts, len(files)),
            attachments={name: each.take(files) for name, each in self.attachments.items()},
        )

    def check_attached_one_to_one(self, purpose: str) -> None:
        for name, attached in self.attachments.items():
            if len(attached.listing) != len(self.listing):
                raise UsageError(f"{purpose}, --attach {name} needs one file for each source file")


def read_options(recipe: Recipe, options: Options) -> ReadOptions:
    """The flags of the recipe that readers need."""
    shared = {each.name for each in fields(ReadOptions)} & {each.name for each in fields(Recipe)}
    return replace(
        ReadOptions(**{name: getattr(recipe, name) for name in shared}),
        skip_rows=recipe.skip_rows or 0,
        quote="" if recipe.quote == "none" else recipe.quote,
        layout="stack" if recipe.sample_key else recipe.layout,
        trust_pickle=options.trust_pickle,
        skip_bad_rows=options.on_error == "skip-row",
        declared=partial(declared_columns, recipe),
    )


def digest_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def make_plan(options: Options, destination: Destination) -> Plan:
    """The plan of a new store or an append."""
    plan = list_plan(options, destination)
    if destination.appended is not None:
        plan = _without_known(plan, destination.appended)
    return with_rules(with_joins(plan)) if len(plan.listing) else plan


def list_plan(options: Options, destination: Destination) -> Plan:
    """What is known without reading a source: the recipe, and the files in their samples."""
    appended = destination.appended
    model = appended or (_read_model(options.like) if options.like else None)
    recipe, notes = _inherit(options.recipe, model, appending=appended is not None)
    old = model.manifest if model else None
    ignored = {destination.path + suffix for suffix in SIDE_SUFFIXES} | {redact(options.output)}
    ignored |= set() if destination.replaces_foreign_file else {destination.path}
    attachments = {
        name: Plan(
            replace(options, on_error="stop"), Recipe(na=recipe.na), find_readable([source], ignore=ignored)
        )
        for name, source in recipe.attach
    }
    others = [path for each in attachments.values() for path in each.listing.paths()]
    others += [recipe.labels] if recipe.labels else []
    ignored.update(map(os.path.realpath, others))
    reading = read_options(recipe, options)
    listing = list_views(options.views) if options.views else find_readable(options.sources, reading, ignored)
    destination.refuse_inputs(listing, others)
    if len(options.sources) > 1:
        notes += _repeats(listing)
    last_run = old.runs[-1] if old and old.runs else {"reading": READING_VERSION}
    plan = Plan(
        options,
        recipe,
        listing,
        schema=old.schema if old else None,
        categories=view_categories(options.views) | _first_categories(recipe, model),
        tuning=choose_tuning(old.tuning if old else None, fixed=appended is not None, **options.tuning),
        model=model,
        reading_version=last_run.get("reading", 1),
        transform=None if recipe.transform is None else Transform(recipe.transform),
        attachments=attachments,
        notes=[*notes, *listing.notes],
    )
    return _sampled(with_samples(_with_partitions(plan, last_run)))


def with_samples(plan: Plan) -> Plan:
    """The plan with the files of each sample together."""
    key = plan.recipe.sample_key
    if key is None:
        return plan
    listing, samples = group_samples(plan.listing, key, equal=plan.recipe.layout != "ragged")
    return replace(plan, listing=listing, samples=samples)


def with_joins(plan: Plan) -> Plan:
    """The plan with its labels read, and the rules of its attached files."""
    recipe, listing, labels = plan.recipe, plan.listing, None
    for _, pattern in recipe.path_field if recipe.from_group is None else ():
        for path in listing.paths():
            capture(pattern, path, "--path-field")
    if recipe.labels is not None:
        found = find_readable([recipe.labels])
        if len(found) != 1:
            raise UsageError(f"--labels takes one file, but {recipe.labels} gives {len(found)}")
        firsts = listing.take(plan.unit_starts[:-1]).paths()
        keys = dict.fromkeys(key_of(path, recipe.sample_key) for path in firsts)
        labels = read_labels(found[0], keys, _with_model_text(plan), plan.options.trust_pickle)
    return replace(
        plan, labels=labels, attachments={name: _attached(plan, name) for name in plan.attachments}
    )


def with_rules(plan: Plan, *, frozen: bool = False) -> Plan:
    """The plan with the rules that the first rows of its text files suggest, if it begins with text."""
    if plan.options.views:
        return plan
    if len(plan.listing) and plan.likely_format(plan.listing[0]) != "csv" and not plan.reading.describes_text:
        return plan  # without the time that importing the text reader takes
    from h5pack.formats.csv.reader import learn_rules

    rules, notes = learn_rules(plan.listing, plan.reading, plan.model_rules)
    rules = None if rules is None else plan.adopt(replace(rules, frozen=frozen))
    return replace(plan, rules=rules, notes=[*plan.notes, *notes])


def _repeats(listing: Listing) -> list[Note]:
    """A warning if the arguments give a file twice, as they do when the shell expands a flag's glob."""
    counts = Counter(map(os.path.normpath, listing.paths()))
    advice = "quote the globs of flags, as in --exclude '*.tmp'"
    return [
        Note("repeats", f"{path} is given {times} times, and read each time; if that is not meant, {advice}")
        for path, times in counts.most_common(1)
        if times > 1 and not listing.has_pipe
    ]


def _read_model(like: str) -> Existing:
    """``--like FILE`` or, for a store in a group, ``--like FILE:GROUP``."""
    path, _, group = like.rpartition(":")
    if is_url(like):  # a colon in its login, port or query starts no group
        found = re.fullmatch(r"(.+?://[^/]*/[^?]*\.\w+):([^?:@]*)(\?.*)?", like)
        path, group = (found[1] + (found[3] or ""), found[2]) if found else (like, "")
    elif os.path.exists(like) or not path:
        path, group = like, ""
    model = inspect(path, group_path(group))
    if not model.schema:
        shown = redact(path)
        if group:
            raise StoreError(f"--like: {shown} has no store in group {group}; `h5pack info` lists its stores")
        raise StoreError(f"--like: {shown} is not an h5pack store; for one in a group, write {shown}:GROUP")
    return model


def _inherit(recipe: Recipe, model: Existing | None, *, appending: bool) -> tuple[Recipe, list[Note]]:
    """Fill in the recipe from the model's. An append must repeat --transform, --labels and --attach."""
    if model is None or model.manifest is None:
        return recipe, []
    older = Recipe.parse(model.manifest.runs[-1]["recipe"] if model.manifest.runs else {})
    notes = []
    if older.transform is not None and recipe.transform is None:
        problem = f"the store was made with --transform {older.transform}, which is run only when you name it"
        if appending:
            raise UsageError(f"{problem}; give it again")
        notes.append(Note("transform", f"{problem}; these rows are not transformed"))
    if not appending:
        return recipe.inheriting(older), notes
    if older.labels is not None and recipe.labels is None:
        raise UsageError(f"the store was made with --labels {older.labels}; give the labels again")
    for name, source in older.attach:
        if name not in dict(recipe.attach):
            raise UsageError(f"the store was made with --attach {name}={source}; give --attach {name} again")
    for name, source in recipe.attach:
        if name not in {each.name for each in model.schema}:
            raise UsageError(
                f"--attach {name}: the store has no such field, and --append adds only rows; "
                f"`h5pack attach STORE {name}={redact(source)}` adds a field"
            )
    if any("max_rows" in run.get("recipe", {}) for run in model.manifest.runs):
        notes.append(
            Note(
                "max-rows",
                "the store was cut by --max-rows, and --append does not add the rest of the cut file",
            )
        )
    return recipe.inheriting(older), notes


def check_added_fields(recipe: Recipe, store: Existing) -> None:
    """New rows need values for the fields that `h5pack attach` gave the old ones."""
    for name in store.manifest.added if store.manifest else ():
        if name not in dict(recipe.attach):
            raise UsageError(
                f"the store's field {name!r} was added by `h5pack attach`, so these rows need it too; "
                f"give --attach {name}=SOURCE, with rows for the new sources under --append, "
                "or for all sources under --sync; --overwrite converts afresh without it"
            )


def _first_categories(recipe: Recipe, model: Existing | None) -> dict[str, Sequence[str]]:
    known: dict[str, Sequence[str]] = dict(model.categories) if model else {}
    for name, names in recipe.categories:
        if list(names[: len(known.get(name, ()))]) != list(known.get(name, ()))[: len(names)]:
            raise UsageError(f"--categories {name} would change the store's codes; begin with its own names")
        known[name] = max(names, known.get(name, ()), key=len)
    return known


def _with_partitions(plan: Plan, last_run: Mapping[str, Any]) -> Plan:
    recipe = plan.recipe
    taken = [name for name, _ in (*recipe.path_field, *recipe.attach, *recipe.field)]
    found = find_partitions(plan.listing.paths(), plan.options.sources, taken)
    declared = declared_columns(recipe, tuple(found))
    for number, name in enumerate(found):
        if number in declared and declared[number] is None:
            found[name] = DROPPED
        elif str(declared.get(number)) in ("text", "category"):
            found[name] = "category"
    if plan.model is None:
        return replace(plan, partitions=found)
    stored = last_run.get("partitions", {})
    notes = [
        Note(
            f"partition {name}",
            f"the store has no field for the folders {name}=..., so their values are left out",
        )
        for name in found.keys() - stored.keys() - {each.name for each in plan.model_schema}
        if found[name] != DROPPED
    ]
    return replace(plan, partitions=stored, notes=[*plan.notes, *notes])


def _sampled(plan: Plan) -> Plan:
    """The plan for only the files or samples that ``--sample-files`` picks."""
    wanted, units = plan.recipe.sample_files, len(plan.unit_starts) - 1
    if wanted is None or wanted == units:
        return plan
    if wanted > units:
        note = Note(
            "sample-files", f"--sample-files asks for {wanted:,}, but there are {units:,}; all are taken"
        )
        return replace(plan, notes=[*plan.notes, note])
    plan.check_attached_one_to_one("with --sample-files")
    chosen = np.zeros(units, bool)
    chosen[np.argsort(hash_rows(np.arange(units), plan.options.seed or 0, _SAMPLING_SALT))[:wanted]] = True
    return plan.take(np.flatnonzero(np.repeat(chosen, np.diff(plan.unit_starts))))


def _without_known(plan: Plan, store: Existing) -> Plan:
    new = leave_out_known(plan.listing, store, plan.recipe.sample_key)
    if len(new):
        check_added_fields(plan.recipe, store)
    attachments = {
        name: replace(each, listing=leave_out_known(each.listing, store, None))
        for name, each in plan.attachments.items()
    }
    passed_over = len(plan.listing) - len(new)
    return with_samples(replace(plan, listing=new, attachments=attachments, passed_over=passed_over))


def _with_model_text(plan: Plan) -> Recipe:
    """The recipe, with a ``--dtype`` for each field that the model store has as text."""
    texts = tuple((each.name, "text") for each in plan.model_schema if each.kind in ("text", "category"))
    return replace(plan.recipe, dtype=(*plan.recipe.dtype, *texts))


def _attached(plan: Plan, name: str) -> Plan:
    """Attached files give plain rows: a 1-D array is a column, and only --stack and --ragged carry over."""
    own = plan.attachments[name]
    own = replace(own, recipe=replace(own.recipe, layout=_attached_layout(plan, name)))
    return attached_plan(own, name, _with_model_text(plan), plan.model_schema, frozen=plan.frozen)


def attached_plan(own: Plan, name: str, recipe: Recipe, schema: Schema = (), *, frozen: bool = False) -> Plan:
    """The plan of the files that give the field ``name``, with their rules.

    Cells are read in the type that the recipe or schema gives them, if float64 would change them.
    """
    learned = with_rules(own, frozen=frozen)
    if learned.rules is None:
        return learned
    kept = [str(each.dtype) for each in schema if each.name == name and each.kind == "array"]
    if is_declared_text(recipe, name):
        target = "text"
    elif kept in (["int64"], ["uint64"]) and len(learned.rules.names) == 1:
        target = kept[0]
    else:
        return learned
    return with_rules(replace(own, recipe=replace(own.recipe, dtype=(("*", target),))), frozen=frozen)


def _attached_layout(plan: Plan, name: str) -> Layout:
    files = len(plan.attachments[name].listing)
    if files != len(plan.listing) or plan.recipe.layout not in ("stack", "ragged"):
        return "concat"
    # How many files one night happens to bring must not change what a row is.
    for run in plan.model.manifest.runs if plan.model and plan.model.manifest else ():
        layout: Layout | None = run.get("attached_as", {}).get(name)
        if layout is not None:
            return layout
    return plan.recipe.layout if files > 1 else "concat"
