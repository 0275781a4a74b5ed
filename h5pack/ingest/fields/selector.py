"""COLS: choosing columns by name, glob or range, and what ``--field``, ``--drop`` and ``--dtype`` choose."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from h5pack.errors import UsageError, quote, quote_some
from h5pack.files.names import glob_matcher
from h5pack.formats.options import Target
from h5pack.ingest.recipe import Recipe


class Selector:
    """Finds positions in a list of names."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.names)}

    def __contains__(self, name: str) -> bool:
        return name in self._positions

    def items(self, spec: str) -> list[str]:
        """The comma-separated parts. An exact name wins, even one that holds a comma."""
        return (
            [spec] if spec in self else [item if item in self else item.strip() for item in spec.split(",")]
        )

    def find(self, item: str) -> list[int]:
        if item in self:
            return [self._positions[item]]
        first, _, last = item.partition("..")
        if first in self and last in self:
            start, stop = self._positions[first], self._positions[last]
            step = 1 if start <= stop else -1
            return list(range(start, stop + step, step))
        matches = glob_matcher(item, levels=False)
        return [position for position, name in enumerate(self.names) if matches(name)]

    def select(self, spec: str, flag: str | None = None) -> list[int]:
        """With ``flag``, an item that matches nothing is an error."""
        positions = []
        for item in self.items(spec):
            found = self.find(item)
            if flag and not found:
                raise UsageError(
                    f"{flag}: {quote(item)} matches no column; there are {quote_some(self.names, 12)}"
                )
            positions += found
        return list(dict.fromkeys(positions))


def declared_columns(recipe: Recipe, names: tuple[str, ...]) -> dict[int, Target | None]:
    """The columns that have a type of the user's choice, and (as None) those that are dropped."""
    selector, made = Selector(names), dict(recipe.field)
    declared: dict[int, Target | None] = {}
    for spec, target in recipe.targets:
        for item in selector.items(spec) if spec else ():
            declared.update(dict.fromkeys(selector.select(made.get(item, item)), target))
    for spec in recipe.drop:
        # The key of --on is read even if it is not stored.
        declared.update({n: None for n in selector.select(spec) if not is_key(names[n], recipe)})
    return declared


def is_key(column: str, recipe: Recipe) -> bool:
    """Whether labels are joined by this column. As between shards, its case does not count."""
    return recipe.key_column is not None and column.strip().casefold() == recipe.key_column.casefold()


def is_declared_text(recipe: Recipe, name: str) -> bool:
    """Whether ``--dtype`` makes this field text or a category."""
    return str(declared_columns(replace(recipe, drop=(), field=()), (name,)).get(0)) in ("text", "category")
