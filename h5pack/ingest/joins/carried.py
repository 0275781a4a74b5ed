"""The fields that `h5pack attach` added to a store, for the rows that ``--sync`` or ``--append`` reads."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from h5pack.casting import with_gaps
from h5pack.errors import UsageError, quote
from h5pack.ingest.rows import Heading, Result
from h5pack.ingest.stores import OldFiles
from h5pack.schema import Array, Field, Values, first_difference
from h5pack.storage.existing import Existing
from h5pack.storage.history import Addition
from h5pack.storage.ledger import Segments, member_path

if TYPE_CHECKING:
    from h5pack.reading.store import Store


def lacks_added_field(name: str, why: str = "these rows need it too") -> UsageError:
    return UsageError(
        f"the store's field {name!r} was added by `h5pack attach`, and {why}; give --attach {name}=SOURCE, "
        "with rows for the new sources under --append, or for all sources under --sync; --overwrite converts "
        "afresh without it"
    )


def refuse_namesakes(added: Mapping[str, Addition], names: Container[str], giver: str) -> None:
    """Refuse a field that is new in the sources or labels, if an added field would hide its values."""
    for name, addition in added.items():
        if addition.new and name in names:
            raise UsageError(
                f"{giver} gives a field {quote(name)}, and so did `h5pack attach`; rename that column, or "
                "convert afresh with --overwrite, which keeps no field that was added"
            )


def common_columns(values: Values, own: Field, other: Field) -> Values:
    """The values of the field ``own`` in the columns that ``other`` has too, in an order that both share."""
    if own.columns and other.columns and own.columns != other.columns and isinstance(values, np.ndarray):
        _, places, _ = np.intersect1d(own.columns, other.columns, return_indices=True)
        return values[..., places] if len(places) else values
    return values


@dataclass(frozen=True)
class OldRows:
    """Finds, in a store, the rows that come from the same places of its unchanged ``files`` as new ones."""

    #: The store is opened late, as a reader would stand in the way of adding to it in place.
    open_store: Callable[[], Store]
    files: OldFiles
    #: What `in_source_order` gives for it.
    order: tuple[Segments, Array | None]
    #: The fields in which the two rows must be equal, as far as both have their columns.
    compared: list[Field] | None

    def find(self, result: Result, first_file: int) -> Array | None:
        """The store's row for each of the result's, or -1. None if a row is there, but differs."""
        from h5pack.reading.blocks import read_block

        rows, store, (segments, places) = result.rows, self.open_store(), self.order
        origins = rows.segments.origins(np.arange(len(rows)))
        if result.bundled:
            origins[:, 0] = self.files.numbers[first_file + origins[:, 0]]
        else:
            origins[:, 0] = self._old_source(first_file, result.member)
        old = segments.find(origins, len(store))
        found = np.flatnonzero(old >= 0)
        if places is not None:
            old[found] = places[old[found]]
        if self.compared is None or not len(found):
            return old
        both = {each.name: each for each in self.compared if each.name in rows.block}
        for name, stored in read_block(store, old[found], both).items():
            ours, theirs = rows.describe(name), both[name]
            values = common_columns(rows.block[name][found], ours, theirs)
            if first_difference(values, common_columns(stored, theirs, ours)) is not None:
                return None
        return old if both else None

    def _old_source(self, file: int, member: str | None) -> int:
        """The number that a file, or that group of it, has in the old store. -1 if it has none."""
        first, own = int(self.files.firsts[file]), int(self.files.numbers[file])
        if member is None or own < 0:
            return own
        path = member_path(self.files.entries[own].path, member)
        return next((n for n in range(first, own) if self.files.entries[n].path == path), -1)


@dataclass(frozen=True)
class Carried:
    """Gives rows their values in the added ``fields``: those of the ``old`` rows, or else missing ones."""

    fields: list[Field]
    added: Mapping[str, Addition]
    old: OldRows | None = None

    @classmethod
    def of(cls, store: Existing, attached: Container[str]) -> Carried | None:
        """For the fields that were added to a store, but for those that are ``attached`` anew."""
        assert store.manifest is not None
        added = {name: each for name, each in store.manifest.added.items() if name not in attached}
        return cls(list(map(store.manifest.field, added)), added) if added else None

    def join(self, result: Result, first_file: int) -> Result:
        from h5pack.reading.blocks import read_block

        rows = result.rows
        if result.copied or not len(rows):
            return result
        refuse_namesakes(self.added, rows.block, rows.paths[0])
        required = [name for name, each in self.added.items() if not each.optional]
        old = self.old.find(result, first_file) if self.old else np.full(len(rows), -1)
        if old is None or (required and old.min() < 0):
            raise lacks_added_field((*required, *self.added)[0], f"{rows.paths[0]} now gives other rows")
        found = old >= 0
        block = read_block(self.old.open_store(), old[found], self.added) if self.old and found.any() else {}
        if not found.all():
            block = {each.name: with_gaps(each, block.get(each.name), found) for each in self.fields}
        headings = {each.name: Heading.of(each) for each in self.fields}
        return replace(result, rows=replace(rows.with_fields(block), headings={**rows.headings, **headings}))
