"""Noticing that ``--sync`` moves rows within a source, as a stable split knows a row by its place there."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from h5pack.hashing import hash_rows, hash_texts
from h5pack.ingest.joins.carried import common_columns
from h5pack.ingest.rows import Rows
from h5pack.reading.blocks import read_block, scan
from h5pack.reading.store import Store
from h5pack.schema import Array, Block, Coded, Field, Ragged, Text, Values
from h5pack.units import MIB

# About how many old rows are remembered, chosen by their hash, and how many values of a field are hashed.
_MOST_ROWS = 1 << 18
_MOST_VALUES = 64


class MovedRows:
    """Looks for an old row of a changed source that comes again, but no longer in its place.

    Adding rows at the end, or correcting values, moves no row. Rows that have duplicates are ignored.
    """

    def __init__(
        self, open_store: Callable[[], Store], fields: Sequence[Field], sources: Mapping[str, int]
    ) -> None:
        """``sources`` gives each changed source, by its path now, its number in the old store."""
        self._open_store, self._fields, self._sources = open_store, fields, sources
        #: The columns that the new rows have, in each of the old fields that they have.
        self._columns: dict[str, object] | None = None
        self._hashes = self._numbers = self._places = np.empty(0, np.uint64)
        self._seen = self._stayed = np.empty(0, bool)

    def see(self, rows: Rows) -> None:
        """Take note of rows of the new store."""
        numbers = np.array([self._sources.get(path, -1) for path in rows.paths], np.int64)
        if not (len(rows) and (numbers >= 0).any()):
            return
        both = [(old, rows.describe(old.name)) for old in self._fields if old.name in rows.block]
        if (columns := {new.name: new.columns for _, new in both}) != self._columns:
            self._columns = dict(columns)
            self._remember(both)
        if not len(self._hashes):
            return
        sources, places = rows.segments.origins(np.arange(len(rows))).T
        hashes = _hash(rows.block, [(new, old) for old, new in both], numbers[sources])
        old = self._hashes.searchsorted(hashes).clip(max=len(self._hashes) - 1)
        again = self._hashes[old] == hashes
        self._seen[old[again]] = True
        self._stayed[old[again & (self._places[old] == places.astype(np.uint64))]] = True

    def _remember(self, fields: list[tuple[Field, Field]]) -> None:
        """Hash the old rows of the changed sources, and keep the source and place of each unique one."""
        store, changed = self._open_store(), list(self._sources.values())
        found, stride = np.empty((0, 3), np.uint64), np.uint64(1)
        for run in scan(store, 8 * MIB):
            numbers, places = store._view.files.origins.find(rows := np.arange(run.start, run.stop))
            if (own := np.isin(numbers, changed)).any():
                block = read_block(store, run if own.all() else rows[own], [old.name for old, _ in fields])
                where = np.column_stack([numbers[own], places[own]]).astype(np.uint64)
                lines = np.column_stack([_hash(block, fields, numbers[own]), where])
                found = np.concatenate([found, lines[lines[:, 0] % stride == 0]])
                while len(found) > 2 * _MOST_ROWS and stride < _MOST_ROWS:
                    stride *= np.uint64(2)
                    found = found[found[:, 0] % stride == 0]
        _, firsts, counts = np.unique(found[:, 0], return_index=True, return_counts=True)
        self._hashes, self._numbers, self._places = np.ascontiguousarray(found[firsts[counts == 1]].T)
        self._seen, self._stayed = np.zeros((2, len(self._hashes)), bool)

    @property
    def source(self) -> str | None:
        """The first source in which a row has moved."""
        moved = set(self._numbers[self._seen & ~self._stayed].tolist())
        return next((path for path, number in self._sources.items() if number in moved), None)


def _hash(block: Block, fields: list[tuple[Field, Field]], sources: Array) -> Array:
    """A hash of each row and its source. Each of the block's fields comes with its counterpart."""
    hashes = hash_rows(sources, 0)
    for own, other in fields:
        hashes = hash_rows(hashes + _hash_values(common_columns(block[own.name], own, other)), 0)
    return hashes


def _hash_values(values: Values) -> Array:
    """A hash of each row that stays the same when its type widens, or its categories get other codes."""
    if isinstance(values, Text | Coded):
        return hash_texts(values.tolist())
    if isinstance(values, Ragged):
        totals = np.cumsum(np.append(np.uint64(0), _hash_values(values.values)))
        return np.diff(totals[values.offsets])
    numbers = values.reshape(len(values), -1 if len(values) else 1)
    numbers = numbers[:, :: numbers.shape[1] // _MOST_VALUES + 1]
    if numbers.dtype.kind in "Mm":
        numbers = numbers.astype(f"{numbers.dtype.kind}8[us]").view(np.int64)
    bits = np.ascontiguousarray(numbers.real, np.float64).view(np.uint64)
    words = bits + np.arange(bits.shape[1], dtype=np.uint64)
    return np.asarray(hash_rows(words.reshape(-1), 0).reshape(words.shape).sum(axis=1))
