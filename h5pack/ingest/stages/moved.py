"""Noticing that ``--sync`` moves rows within a source, as a stable split knows a row by its place there."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from h5pack.hashing import hash_rows, hash_texts
from h5pack.ingest.rows import Rows
from h5pack.schema import Array, Block, Coded, Field, Ragged, Text, Values
from h5pack.units import MIB

if TYPE_CHECKING:
    from h5pack.reading.store import Store

# About this many old rows are remembered, chosen by their hash. It takes in this many values of each field.
_MOST_ROWS = 1 << 18
_MOST_VALUES = 64


class MovedRows:
    """Looks for an old row of a changed source that comes again, but no longer in its place.

    Adding rows at the end and correcting values move none. Rows that equal others tell nothing.
    """

    def __init__(self, store: Store, fields: Sequence[Field], sources: Mapping[str, int]) -> None:
        """``sources`` gives each changed source, by its path now, its number in the old ``store``."""
        from h5pack.reading.blocks import read_block, scan

        self._fields, self._sources = fields, sources
        self._paths = {number: path for path, number in sources.items()}
        origins, changed = store._view.files.origins, np.array(list(self._paths))
        found, stride = np.empty((0, 3), np.uint64), np.uint64(1)
        for run in scan(store, 8 * MIB):
            numbers, places = origins.find(rows := np.arange(run.start, run.stop))
            if (own := np.isin(numbers, changed)).any():
                block = read_block(store, run if own.all() else rows[own], [each.name for each in fields])
                where = np.column_stack([numbers[own], places[own]]).astype(np.uint64)
                lines = np.column_stack([self._hash(block, numbers[own]), where])
                found = np.concatenate([found, lines[lines[:, 0] % stride == 0]])
                while len(found) > 2 * _MOST_ROWS and stride < _MOST_ROWS:
                    stride *= np.uint64(2)
                    found = found[found[:, 0] % stride == 0]
        _, firsts, counts = np.unique(found[:, 0], return_index=True, return_counts=True)
        self._hashes, self._numbers, self._places = np.ascontiguousarray(found[firsts[counts == 1]].T)
        self._seen, self._stayed = np.zeros((2, len(self._hashes)), bool)

    def see(self, rows: Rows) -> None:
        """Take note of rows of the new store."""
        numbers = np.array([self._sources.get(path, -1) for path in rows.paths], np.int64)
        if not (len(rows) and len(self._hashes) and (numbers >= 0).any()):
            return
        block: Block = {}
        for field in self._fields:
            if field.name not in rows.block:
                return
            block[field.name], columns = rows.block[field.name], rows.describe(field.name).columns
            if field.columns and columns and columns != field.columns and not field.varies:
                places = {name: place for place, name in enumerate(columns)}  # columns have been added
                block[field.name] = np.asarray(block[field.name])[
                    ..., [places.get(n, 0) for n in field.columns]
                ]
        sources, places_now = rows.segments.origins(np.arange(len(rows))).T
        hashes = self._hash(block, numbers[sources])
        old = self._hashes.searchsorted(hashes).clip(max=len(self._hashes) - 1)
        again = self._hashes[old] == hashes
        self._seen[old[again]] = True
        self._stayed[old[again & (self._places[old] == places_now.astype(np.uint64))]] = True

    @property
    def source(self) -> str | None:
        """The first source in which a row has moved."""
        numbers = self._numbers[self._seen & ~self._stayed]
        return self._paths[int(numbers.min())] if len(numbers) else None

    def _hash(self, block: Block, sources: Array) -> Array:
        hashes = hash_rows(sources, 0)
        for field in self._fields:
            hashes = hash_rows(hashes + _hash_values(block[field.name]), 0)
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
