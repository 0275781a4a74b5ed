"""The fields that `h5pack attach` added to a store, carried over to rows that ``--sync`` reads again."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from h5pack.errors import UsageError
from h5pack.ingest.rows import Heading, Result, Rows
from h5pack.ingest.stores import OldFiles
from h5pack.schema import Array, Field, first_difference
from h5pack.storage.ledger import Segments, member_path

if TYPE_CHECKING:
    from h5pack.reading.store import Store


def lacks_added_field(name: str, why: str = "these rows need it too") -> UsageError:
    return UsageError(
        f"the store's field {name!r} was added by `h5pack attach`, and {why}; give --attach {name}=SOURCE, "
        "with rows for the new sources under --append, or for all sources under --sync; --overwrite converts "
        "afresh without it"
    )


class Carried:
    """Gives each row the values of the ``fields`` that the row from the same place in the same file has.

    The two rows must be equal in the fields named by ``compared``. ``order`` is from `in_source_order`.
    """

    def __init__(
        self,
        store: Store,
        fields: list[Field],
        files: OldFiles,
        order: tuple[Segments, Array | None],
        compared: set[str] | None,
    ) -> None:
        self._store = store
        self._headings = {field.name: Heading(field.columns, field.original) for field in fields}
        self._files = files
        self._segments, self._places = order
        self._compared = compared

    def join(self, result: Result, first_file: int) -> Result:
        from h5pack.reading.blocks import read_block

        rows = result.rows
        if result.copied or not len(rows):
            return result
        origins = rows.segments.origins(np.arange(len(rows)))
        if result.bundled:
            origins[:, 0] = self._files.numbers[first_file + origins[:, 0]]
        else:
            origins[:, 0] = self._old_source(first_file, result.member)
        old = self._segments.find(origins, len(self._store))
        if (old < 0).any():
            raise self._refusal(rows)
        old = old if self._places is None else self._places[old]
        if self._compared is not None:
            stored = read_block(self._store, old, self._compared & rows.block.keys())
            if not stored or any(
                first_difference(rows.block[name], stored[name]) is not None for name in stored
            ):
                raise self._refusal(rows)
        rows = rows.with_fields(read_block(self._store, old, self._headings))
        return replace(result, rows=replace(rows, headings={**rows.headings, **self._headings}))

    def _old_source(self, file: int, member: str | None) -> int:
        """The number that a file, or that group of it, has in the old store. -1 if it has none."""
        first, own = int(self._files.firsts[file]), int(self._files.numbers[file])
        if member is None or own < 0:
            return own
        entries = self._files.entries
        return next(
            (n for n in range(first, own) if entries[n].path == member_path(entries[own].path, member)), -1
        )

    def _refusal(self, rows: Rows) -> UsageError:
        return lacks_added_field(next(iter(self._headings)), f"{rows.paths[0]} now gives other rows")
