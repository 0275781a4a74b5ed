"""What is known of a table's columns, by which every shard is read alike."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from h5pack.errors import DataError, describe_difference
from h5pack.schema import Array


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

    #: How text cells are spelled. Bits 9 to 19 are for text's finer evidence.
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

    @cached_property
    def _positions(self) -> tuple[dict[str, int], dict[str, int]]:
        exact = {name: position for position, name in enumerate(self.names)}
        return exact, {_fold(name): position for name, position in exact.items()}

    def find(self, name: str) -> int | None:
        """A column's position. Case and outer blanks count only where they tell columns apart."""
        exact, folded = self._positions
        return exact.get(name, folded.get(_fold(name)))

    def match(self, names: tuple[str, ...]) -> Array | None:
        """The position here of each of a shard's columns, or None if they are in order already."""
        if names is self.names or names == self.names:
            return None
        found = [self.find(name) for name in names]
        places = set(found)
        if None not in places and len(places) == len(names) == len(self.names):
            return np.array(found, np.int64)
        missing = [name for position, name in enumerate(self.names) if position not in places]
        extra = [name for name, position in zip(names, found, strict=True) if position is None]
        fault = describe_difference(missing, extra) or "repeats a name"
        remedy = "mend the file, or leave it out with --exclude"
        if self.frozen and extra and not missing:
            remedy = (
                "a pipe's first rows, or the store, fixed the columns, so give those rows every column "
                "or convert everything from files in one run"
            )
        raise DataError(f"its columns differ from those before: it {fault}; {remedy}")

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
        return replace(wider, traits=traits)

    def outgrown_by(self, wider: Rules) -> bool:
        """Whether rows read under these rules must be read again under the wider ones."""
        if len(wider.names) != len(self.names):
            return True
        new = wider.traits & ~self.traits
        # Large integers share `data` only for as long as it needs no floats.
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
        return Rules(names, traits, {**self.originals, **model.originals}, dialect, frozen=True)

    def to_json(self) -> dict[str, Any]:
        traits = self.traits.tolist()
        return {"names": self.names, "traits": traits, "originals": self.originals, "dialect": self.dialect}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Rules:
        traits = np.array(record["traits"], np.uint32)
        return cls(tuple(record["names"]), traits, record["originals"], record["dialect"])


def _fold(name: str) -> str:
    return name.strip().casefold()
