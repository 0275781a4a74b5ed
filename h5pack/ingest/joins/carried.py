"""The fields that `h5pack attach` added to a store, for the rows that ``--sync`` or ``--append`` reads."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from h5pack.casting import with_gaps
from h5pack.errors import UsageError
from h5pack.ingest.rows import Heading, Result
from h5pack.ingest.stores import OldFiles
from h5pack.schema import Array, Field, first_difference
from h5pack.storage.existing import Existing
from h5pack.storage.ledger import Segments, member_path

if TYPE_CHECKING:
    from h5pack.reading.store import Store


def lacks_added_field(name: str, why: str = "these rows need it too") -> UsageError:
    return UsageError(
        f"the store's field {name!r} was added by `h5pack attach`, and {why}; give --attach {name}=SOURCE, "
        "with rows for the new sources under --append, or for all sources under --sync; --overwrite converts "
        "afresh without it"
    )


class OldRows:
    """Finds, in a store, the rows that come from the same places of its unchanged ``files`` as new ones.

    ``order`` is from `in_source_order`. The two rows must be equal in the fields ``compared``,
    as far as both have their columns.
    """

    def __init__(
        self,
        open_store: Callable[[], Store],
        files: OldFiles,
        order: tuple[Segments, Array | None],
        compared: list[Field] | None,
    ) -> None:
        self._open_store = open_store
        self._files = files
        self._segments, self._places = order
        self._compared = compared

    @property
    def store(self) -> Store:
        """The store is opened only now, as a reader would stand in the way of adding to it in place."""
        return self._open_store()

    def find(self, result: Result, first_file: int) -> Array | None:
        """The store's row for each of the result's, or -1. None if a row is there, but differs."""
        from h5pack.reading.blocks import read_block

        rows = result.rows
        origins = rows.segments.origins(np.arange(len(rows)))
        if result.bundled:
            origins[:, 0] = self._files.numbers[first_file + origins[:, 0]]
        else:
            origins[:, 0] = self._old_source(first_file, result.member)
        old = self._segments.find(origins, len(self.store))
        found = np.flatnonzero(old >= 0)
        if self._places is not None:
            old[found] = self._places[old[found]]
        if self._compared is None or not len(found):
            return old
        both = {each.name: each for each in self._compared if each.name in rows.block}
        for name, stored in read_block(self.store, old[found], both).items():
            values, ours, theirs = rows.block[name][found], rows.describe(name).columns, both[name].columns
            if ours and theirs and isinstance(values, np.ndarray) and isinstance(stored, np.ndarray):
                common, here, there = np.intersect1d(ours, theirs, return_indices=True)
                values, stored = (values[..., here], stored[..., there]) if len(common) else (values, stored)
            if first_difference(values, stored) is not None:
                return None
        return old if both else None

    def _old_source(self, file: int, member: str | None) -> int:
        """The number that a file, or that group of it, has in the old store. -1 if it has none."""
        first, own = int(self._files.firsts[file]), int(self._files.numbers[file])
        if member is None or own < 0:
            return own
        path = member_path(self._files.entries[own].path, member)
        return next((n for n in range(first, own) if self._files.entries[n].path == path), -1)


@dataclass(frozen=True)
class Carried:
    """Gives rows their values in the added ``fields``: those of the ``old`` rows, or else missing ones."""

    fields: list[Field]
    #: The fields that may not be missing.
    required: list[str]
    old: OldRows | None = None

    @classmethod
    def of(cls, store: Existing, attached: Container[str]) -> Carried | None:
        """For the fields that were added to a store, but for those that are ``attached`` anew."""
        assert store.manifest is not None
        added = {name: each for name, each in store.manifest.added.items() if name not in attached}
        required = [name for name, each in added.items() if not each.optional]
        return cls(list(map(store.manifest.field, added)), required) if added else None

    def join(self, result: Result, first_file: int) -> Result:
        from h5pack.reading.blocks import read_block

        rows = result.rows
        if result.copied or not len(rows):
            return result
        old = self.old.find(result, first_file) if self.old else np.full(len(rows), -1)
        if old is None or (self.required and old.min() < 0):
            name = (*self.required, self.fields[0].name)[0]
            raise lacks_added_field(name, f"{rows.paths[0]} now gives other rows")
        found, headings = (
            old >= 0,
            {each.name: Heading(each.columns, each.original, attrs=each.attrs) for each in self.fields},
        )
        block = read_block(self.old.store, old[found], headings) if self.old and found.any() else {}
        for each in () if found.all() else self.fields:
            block[each.name] = with_gaps(each, block.get(each.name), found)
        return replace(result, rows=replace(rows.with_fields(block), headings={**rows.headings, **headings}))
