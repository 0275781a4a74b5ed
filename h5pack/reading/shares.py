"""The order of a mix's epochs, in which the rows of its parts come in given shares."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import pairwise

import numpy as np

from h5pack.reading.order import Permutation
from h5pack.schema import Array

# Shares are fractions, so that all machines round alike. Products of two such numbers fit int64.
_MAX_DENOMINATOR = 1 << 31


class MixedOrder:
    """One epoch of an endless sequence, in which each part goes through all of its rows again and again.

    Rows are numbered through the parts. Each round of a part has an order of its own, or the stored one if
    ``seed`` is None.
    """

    def __init__(self, sizes: Sequence[int], shares: Sequence[float], epoch: int, seed: int | None) -> None:
        self._sizes, self._shares, self._seed = sizes, [Fraction(share) for share in shares], seed
        self._start = epoch * sum(sizes)
        #: For each part, the round that was last drawn from, and its order.
        self._latest: dict[int, tuple[int, Permutation]] = {}

    def __getitem__(self, positions: Array) -> Array:
        rows = np.empty(len(positions), np.int64)
        parts = range(len(self._sizes))
        for part, places, draws in self._deal(parts, np.arange(len(rows)), positions + self._start):
            rows[places] = self._draw(part, draws) + sum(self._sizes[:part])
        return rows

    def _deal(self, parts: range, places: Array, turns: Array) -> Iterator[tuple[int, Array, Array]]:
        """Deal the turns of some parts to their two halves, as evenly as can be, and so on down.

        Gives each part with the ``places`` that it gets, and how many rows it has given before each.
        """
        if not len(places):
            return
        if len(parts) == 1:
            yield parts[0], places, turns
            return
        left, right = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        share = Fraction(sum(self._shares[n] for n in left), sum(self._shares[n] for n in parts))
        some, of = share.limit_denominator(_MAX_DENOMINATOR).as_integer_ratio()
        periods = turns // of
        due = (turns - periods * of) * some + of // 2
        given = due // of
        is_left = due - given * of >= of - some
        given += periods * some
        for half, own, counts in ((left, is_left, given), (right, ~is_left, turns - given)):
            own = np.flatnonzero(own)
            yield from self._deal(half, places[own], counts[own])

    def _draw(self, part: int, draws: Array) -> Array:
        """The rows that a part gives after it has given so many."""
        size = self._sizes[part]
        rounds = draws // size
        rows: Array = draws - rounds * size
        if self._seed is not None:
            for first, last in pairwise([0, *(np.flatnonzero(np.diff(rounds)) + 1).tolist(), len(rows)]):
                number, latest = rounds.item(first), self._latest.get(part)
                if latest is None or latest[0] != number:
                    latest = self._latest[part] = number, Permutation(size, self._seed, part, number)
                rows[first:last] = latest[1][rows[first:last]]
        return rows
