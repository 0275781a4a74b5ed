"""The hash behind every random order. It is h5pack's own because NumPy does not promise stable streams."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from hashlib import blake2b

import numpy as np

from h5pack.native.order import hash_words
from h5pack.schema import Array

_MASK = (1 << 64) - 1


def hash_rows(rows: Array, *seeds: int) -> Array:
    """A uint64 for each row number. Distinct rows never collide, so sorting by it is a permutation."""
    return hash_words(rows, _state(seeds))


def hash_texts(texts: Iterable[str]) -> Array:
    """A uint64 for each string."""
    digests = (blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).digest() for text in texts)
    return np.frombuffer(b"".join(digests), "<u8").astype(np.uint64)


@lru_cache(64)
def _state(seeds: tuple[int, ...]) -> int:
    state = 0
    for seed in seeds:
        state = int(hash_words(np.ones(1, np.uint64), (state + int(seed)) & _MASK)[0])
    return state
