"""The hash behind every random order. It is h5pack's own because NumPy does not promise stable streams."""

from __future__ import annotations

import numpy as np

from h5pack.schema import Array

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MASK = (1 << 64) - 1


def scramble(words: Array) -> Array:
    """SplitMix64's finaliser, in place: a bijection of uint64 in which each bit affects every other."""
    words ^= words >> np.uint64(30)
    words *= np.uint64(0xBF58476D1CE4E5B9)
    words ^= words >> np.uint64(27)
    words *= np.uint64(0x94D049BB133111EB)
    words ^= words >> np.uint64(31)
    return words


def hash_rows(rows: Array, *seeds: int) -> Array:
    """A uint64 for each row number. Distinct rows never collide, so sorting by it is a permutation."""
    state = np.zeros(1, np.uint64)
    for seed in seeds:
        state = scramble(state + _GOLDEN + np.uint64(int(seed) & _MASK))
    words = rows.astype(np.uint64)
    words *= _GOLDEN
    words += state
    return scramble(words)
