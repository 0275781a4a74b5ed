"""What is known of a table's columns, by which every shard is read alike."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from h5pack.errors import DataError, describe_difference, quote
from h5pack.formats.options import ReadOptions
from h5pack.schema import Array, Exported

_MAX_COMPARED = 20


class Trait:
    """Things seen in a column. They only add up, so evidence from any blocks, in any order, joins by OR.

    The numbers are stored in manifests, and must not change.
    """

    GAP = 1 << 0
    BOOL = 1 << 1
    INT = 1 << 2
    FLOAT = 1 << 3
    #: An integer beyond 2**53, which float64 would round.
    BIG = 1 << 4
    TIME = 1 << 5
    TEXT = 1 << 6
    #: Cells are arrays, or bytes.
    NESTED = 1 << 7
    #: Row labels, which are never part of ``data``.
    INDEX = 1 << 8
    #: The label of a libsvm file. It tells `merge` that the columns which a part lacks hold zeros.
    SPARSE = 1 << 16
    #: The times are durations.
    DURATION = 1 << 17
    #: The text is a category.
    CODED = 1 << 18
    #: The floats are integers with gaps among them.
    WHOLE = 1 << 19

    #: The bits for how text cells are spelled. `csv.cells.Mark` names them, and also uses bits 9 to 12.
    SPELLING = 0xFFF00000
    #: A new one of these changes how earlier rows should have been read, so the conversion starts again.
    STRUCTURAL = BIG | TIME | TEXT | NESTED | INDEX | SPELLING


@dataclass(frozen=True, eq=False)
class Rules:
    """The columns that every shard must have, and their traits so far."""

    names: tuple[str, ...]
    traits: Array
    originals: dict[str, str] = field(default_factory=dict)
    #: How the first text file is written, as plain JSON data. None if the first table was not text.
    dialect: dict[str, Any] | None = None
    #: Set when earlier rows cannot be read again (a pipe, an append): what does not fit is then an error.
    frozen: bool = False
    #: For the columns that `h5pack export` wrote, the fields that they came from.
    exported: dict[str, Exported] = field(default_factory=dict)

    @cached_property
    def _positions(self) -> tuple[dict[str, int], dict[str, int]]:
        exact = {name: position for position, name in enumerate(self.names)}
        return exact, {_fold(name): position for name, position in exact.items()}

    def find(self, name: str) -> int | None:
        """A column's position. Case and outer blanks count only where they tell columns apart."""
        exact, folded = self._positions
        return exact.get(name, folded.get(_fold(name)))

    def match(self, names: tuple[str, ...], options: ReadOptions | None = None) -> Array | None:
        """The position here of each of a shard's columns, or None if they are in order already.

        Columns may differ as far as ``options`` drop or pad them. One that the rules lack is at -1.
        """
        if names is self.names or names == self.names:
            return None
        found = [self.find(name) for name in names]
        places = {position for position in found if position is not None}
        missing = [position for position in range(len(self.names)) if position not in places]
        extra = [own for own, position in enumerate(found) if position is None]
        if len(places) + len(extra) < len(names):
            raise DataError("its columns differ from those before: it repeats a name; mend the file")
        if options and (missing or extra):
            ours, theirs = options.dropped(self.names), options.dropped(names)
            missing, extra = [n for n in missing if n not in ours], [n for n in extra if n not in theirs]
            if options.pad_columns and places:
                missing, extra = [], extra if self.frozen else []
        if missing or extra:
            lacks, adds = {n: self.names[n] for n in missing}, {n: names[n] for n in extra}
            fault = describe_difference([*lacks.values()], [*adds.values()])
            remedy = self._remedy(options, shares_any=bool(places), adds=bool(adds))
            raise DataError(
                f"its columns differ from those before: it {fault}; {_renaming(lacks, adds)}{remedy}"
            )
        return np.array([-1 if position is None else position for position in found], np.int64)

    def _remedy(self, options: ReadOptions | None, *, shares_any: bool, adds: bool) -> str:
        if options is None:
            return "give all rows the same columns"
        if not shares_any:
            return "mend the file, or leave it out with --exclude"
        if not (adds and self.frozen):
            return "--pad-columns makes a column missing where a file lacks it, and --drop leaves it out"
        return (
            "the store, or a pipe's first rows, fixed the columns: --drop leaves a new one out, and "
            f"--sync of all the files{'' if options.pad_columns else ' with --pad-columns'} adds it"
        )

    def in_order_of(self, own: Rules, order: Array) -> Rules:
        """The rules for a shard's ``own`` columns, which `match` found here at ``order``."""
        names = tuple(
            name if n < 0 else self.names[n] for name, n in zip(own.names, order.tolist(), strict=True)
        )
        traits = np.where(order < 0, own.traits, self.traits[order])
        return replace(self, names=names, traits=traits, originals=own.originals | self.originals)

    def with_traits(self, traits: Array) -> Rules:
        return replace(self, traits=self.traits | traits)

    def without(self, names: Iterable[str]) -> Rules:
        gone = {self.find(name) for name in names}
        kept = [position for position in range(len(self.names)) if position not in gone]
        return replace(self, names=tuple(self.names[position] for position in kept), traits=self.traits[kept])

    def joined(self, other: Rules) -> Rules:
        """These rules with the traits of ``other``, and with the columns that only it has at the end."""
        if other.names is self.names or other.names == self.names:
            return self.with_traits(other.traits)
        wider = replace(self, names=(*self.names, *(name for name in other.names if self.find(name) is None)))
        traits = np.full(len(wider.names), Trait.GAP, np.uint32)
        traits[: len(self.names)] = self.traits
        traits[np.array([wider.find(name) for name in other.names], np.int64)] |= other.traits
        originals, exported = other.originals | self.originals, other.exported | self.exported
        return replace(wider, traits=traits, originals=originals, exported=exported)

    def outgrown_by(self, wider: Rules) -> bool:
        """Whether rows read under these rules must be read again under the wider ones."""
        if len(wider.names) != len(self.names):
            return True
        new = wider.traits & ~self.traits
        # A column of large integers must leave `data` once another column there needs floats.
        evicts = (new & (Trait.FLOAT | Trait.GAP)).any() and (self.traits & Trait.BIG).any()
        return bool(evicts or (new & Trait.STRUCTURAL).any())

    def modelled_on(self, model: Rules) -> Rules:
        """These columns, named, ordered and read as in a store's rules wherever it has them."""
        found = [model.find(name) for name in self.names]
        known = sorted({position for position in found if position is not None})
        extra = [own for own, position in enumerate(found) if position is None]
        names = (*(model.names[position] for position in known), *(self.names[own] for own in extra))
        traits = np.concatenate([model.traits[known], self.traits[extra]])
        dialect = self.dialect if names == self.names and names != model.names else model.dialect
        return Rules(names, traits, {**self.originals, **model.originals}, dialect, True, model.exported)

    def to_json(self) -> dict[str, Any]:
        traits = self.traits.tolist()
        record = {"names": self.names, "traits": traits, "originals": self.originals, "dialect": self.dialect}
        return record | ({"exported": self.exported} if self.exported else {})

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Rules:
        traits = np.array(record["traits"], np.uint32)
        exported = {name: Exported(*each) for name, each in record.get("exported", {}).items()}
        return cls(tuple(record["names"]), traits, record["originals"], record["dialect"], exported=exported)


def _renaming(lacks: dict[int, str], adds: dict[int, str]) -> str:
    """Advice on the first column that seems renamed: a new one is spelled like it, or stands in its place."""
    from difflib import get_close_matches

    for position, old in islice(lacks.items(), _MAX_COMPARED):
        for new in (*get_close_matches(old, [*islice(adds.values(), _MAX_COMPARED)], 1), adds.get(position)):
            if new is not None:
                return f"if {quote(old)} was renamed {quote(new)}, give it one name in all files; otherwise "
    return ""


def _fold(name: str) -> str:
    return name.strip().casefold()
