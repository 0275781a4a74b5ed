"""The plan of a conversion: which files, in what order, read by which rules. Nothing is written here."""

from __future__ import annotations

import hashlib
import json
import os
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from h5pack.errors import Note
from h5pack.files.finding import Listing
from h5pack.formats.options import ReadOptions
from h5pack.formats.rules import Rules
from h5pack.ingest.fields.columns import declared_columns
from h5pack.ingest.fields.transform import load_transform
from h5pack.ingest.joins.labels import Labels
from h5pack.ingest.options import Options
from h5pack.ingest.recipe import Recipe, Transform
from h5pack.schema import Array
from h5pack.storage.chunking import Tuning
from h5pack.storage.existing import Existing


@dataclass(frozen=True, eq=False)
class Plan:
    options: Options
    #: The options' recipe, with what it inherits from the model.
    recipe: Recipe
    listing: Listing
    #: Where each sample starts in the listing, and where the last ends. None if each file stands alone.
    samples: Array | None = None
    rules: Rules | None = None
    tuning: Tuning = field(default_factory=Tuning)
    #: The store that is appended to or imitated.
    model: Existing | None = None
    labels: Labels | None = None
    attachments: dict[str, Plan] = field(default_factory=dict)
    part: dict[str, Any] | None = None
    #: A digest of the files other than sources that shape the rows: labels, attachments, the transform.
    side_inputs: str = ""
    passed_over: int = 0
    notes: list[Note] = field(default_factory=list)

    @cached_property
    def reading(self) -> ReadOptions:
        return read_options(self.recipe, self.options)

    @cached_property
    def transform(self) -> Transform | None:
        return None if self.recipe.transform is None else load_transform(self.recipe.transform)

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
        """0 if it cannot be known."""
        return 0 if (self.listing.sizes < 0).any() else int(self.listing.sizes.sum())

    def adopt(self, rules: Rules) -> Rules:
        """The rules for this conversion, given those that its first rows suggest."""
        if self.model_rules is not None:
            return rules.modelled_on(self.model_rules)
        return replace(rules, frozen=self.frozen or rules.frozen)

    def digest(self) -> str:
        """Stands for every option that changes the store. Workers, memory and --on-error do not."""
        options = self.options
        part = self.part and (self.part["index"], self.part["count"])
        settings = [self.recipe.to_json(), vars(self.tuning), self.side_inputs, part]
        return digest_of(*settings, options.to_group, options.like, options.shuffle, options.seed or 0)

    def run_record(self, first_source: int, first_row: int) -> dict[str, Any]:
        """What a store keeps of this conversion, to resume it, append like it and verify it."""
        return {
            "first_source": first_source,
            "first_row": first_row,
            "folder": os.getcwd(),
            "recipe": self.recipe.to_json(),
            "attached": {name: len(plan.listing) for name, plan in self.attachments.items()},
            "attached_as": {name: plan.recipe.layout for name, plan in self.attachments.items()},
            "digest": self.digest(),
        }

    def unit_starts(self) -> Array:
        """Where each sample or lone file starts, and where the last ends."""
        return np.arange(len(self.listing) + 1) if self.samples is None else self.samples

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}


def read_options(recipe: Recipe, options: Options) -> ReadOptions:
    same = ("include", "exclude", "format", "delimiter", "decimal", "encoding", "header", "na", "date_format")
    return ReadOptions(
        **{
            name: getattr(recipe, name)
            for name in (*same, "pad_rows", "from_group", "axis", "header_rows", "names", "keyed")
        },
        skip_rows=recipe.skip_rows or 0,
        quote="" if recipe.quote == "none" else recipe.quote,
        transformed=recipe.transform is not None,
        layout="stack" if recipe.sample_key else recipe.layout,
        trust_pickle=options.trust_pickle,
        skip_bad_rows=options.on_error == "skip-row",
        declared=partial(declared_columns, recipe),
    )


def digest_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]
