"""Drawing rows with replacement, by ``weights=`` and ``balance=``."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from isal import isal_zlib

from h5pack.errors import UsageError
from h5pack.hashing import hash_rows
from h5pack.native.order import Pieces
from h5pack.reading.keys import Classes, Key
from h5pack.reading.rowmaps import row_slices
from h5pack.reading.view import View
from h5pack.schema import Array
from h5pack.storage.read.chunks import count_threads

_BITS = 62


class Weights:
    """Each row has a piece of ``range(2 ** 62)`` in proportion to its weight, and a draw is a hash."""

    def __init__(self, weights: Array) -> None:
        """``weights`` are float64 that add up to a positive number. They are overwritten."""
        # A running sum rounds the same way on every machine, which `sum` does not promise.
        totals = np.cumsum(weights, out=weights)
        total, ends = float(totals[-1]), totals.view(np.int64)
        for step in row_slices(len(ends)):
            ends[step] = totals[step] / total * 2.0**_BITS
        self._pieces = Pieces(ends)
        #: Tells a loader's state from one that was saved under other weights.
        self.fingerprint = isal_zlib.crc32(ends[:: len(ends) // 4096 + 1].astype("<i8").tobytes())

    def draw(self, positions: Array, *seeds: int) -> Array:
        """The row that is drawn at each of these positions."""
        words = hash_rows(positions, *seeds)
        words >>= np.uint64(64 - _BITS)
        return self._pieces.find(words.view(np.int64), count_threads())


# The last weights of each view, with their keys as `_recognise` gives them. They often serve the next epoch.
_latest: WeakKeyDictionary[View, tuple[tuple[Any, Any], Weights]] = WeakKeyDictionary()


def weigh_rows(view: View, weights: Any, balance: Any) -> Weights:
    """The `Weights` for ``weights=`` and ``balance=``. With both, weights apply within each class."""
    keys = _recognise(weights), _recognise(balance)
    if (latest := _latest.get(view)) and latest[0] == keys:
        return latest[1]
    del latest
    _latest.pop(view, None)  # which makes room for the new ones
    values = np.ones(view.rows) if weights is None else _read_weights(Key(view, weights, "weights="))
    if balance is not None:
        classes = Classes.of(Key(view, balance, "balance="))
        totals = classes.counts
        if weights is not None:
            totals = np.zeros(len(totals))
            for step in row_slices(view.rows):
                np.add.at(totals, classes.codes[step], values[step])
            totals[totals == 0] = 1
        for step in row_slices(view.rows):
            values[step] /= totals.take(classes.codes[step])
        del classes  # which makes room for the table of `Pieces`
    result = Weights(values)
    _latest[view] = keys, result
    return result


def _recognise(key: Any) -> object:
    """A value that is equal for equal keys. An array may be changed in place, so its content counts."""
    if isinstance(key, str | None):
        return key
    if type(key) is np.ndarray and key.dtype.kind in "biuf" and key.flags.c_contiguous:
        return key.dtype, key.shape, isal_zlib.crc32(key.data)
    return object()


def _read_weights(key: Key) -> Array:
    """The values of a key as float64, checked, and scaled down if their sum could overflow."""
    weights, largest = np.empty(key.rows), 0.0
    for rows, values in key.blocks():
        if values.dtype.kind not in "biuf" or key.names is not None:
            raise UsageError(f"{key.label} must be numbers; to draw classes equally often, use balance=")
        weights[rows] = values
        largest = max(largest, float(values.max()))
        if not values.min() >= 0 or largest == np.inf:
            row = int((~np.isfinite(values) | (values < 0)).argmax())
            raise UsageError(
                f"{key.label} must be finite and not negative, but row {rows.start + row:,} has {values[row]}"
            )
    if not largest:
        raise UsageError(f"{key.label} is 0 in every row, so no row can be drawn")
    if largest * key.rows == np.inf:
        weights /= largest
    return weights
