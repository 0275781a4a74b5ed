"""Finding rows by their keys, outside the GIL."""

from __future__ import annotations

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from h5pack.native import Array, extension

#: The integer that stands for a missing key, as the empty string does.
NO_KEY = np.iinfo(np.int64).min


class Keys(NamedTuple):
    """Contiguous int64 ``values`` or, with int64 ``offsets``, strings of uint8 between those."""

    values: Array
    offsets: Array = np.empty(0, np.int64)

    def count_rows(self) -> int:
        return len(self.offsets) - 1 if len(self.offsets) else len(self.values)

    def tolist(self) -> list[Any]:
        if not len(self.offsets):
            return list(self.values.tolist())
        data = self.values.tobytes()
        return [data[start:stop] for start, stop in pairwise(self.offsets.tolist())]


class KeyIndex:
    """The row of each key that is not missing. The kernel's table takes 6 to 12 bytes a key."""

    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self._rows: dict[Any, int] = {}
        self._table: Array | None = None
        #: The first row whose key an earlier row has, or -1.
        self.repeated = -1
        if kernels := extension():
            self._table = np.empty(1 << (keys.count_rows() * 3 // 2).bit_length(), np.uint32)
            self.repeated = kernels.index_keys(self._table, *keys)
            return
        for row, key in enumerate(keys.tolist()):
            if key not in (b"", NO_KEY) and self._rows.setdefault(key, row) != row and self.repeated < 0:
                self.repeated = row

    def __reduce__(self) -> tuple[Any, ...]:
        return KeyIndex, (self._keys,)  # another machine may lack the kernels

    def find(self, wanted: Keys) -> Array:
        """The row of each key, or -1. The keys must be of the same kind as those of the index."""
        if self._table is None or not (kernels := extension()):
            return np.array([self._rows.get(key, -1) for key in wanted.tolist()], np.int64)
        rows = np.empty(wanted.count_rows(), np.int64)
        kernels.find_keys(rows, self._table, *self._keys, *wanted)
        return rows
