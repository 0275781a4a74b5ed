"""The order of a mix's epochs, in which the rows of its parts come in given shares."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from h5pack.reading.order import Permutation
from h5pack.schema import Array
from h5pack.storage.read.runs import group_equal

# Shares are fractions, so that all machines round alike. Products of two such numbers fit int64.
_MAX_DENOMINATOR = 1 << 31
# Consecutive positions are worked out at least this many at a time, as few cost nearly as much.
_AHEAD_ROWS = 1 << 13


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
        self._ahead_from, self._ahead = 0, np.empty(0, np.int64)

    def __getitem__(self, positions: Array) -> Array:
        if not len(positions) or (positions[1:] - positions[:-1] != 1).any():
            return self._rows(positions + self._start, is_run=False)
        first, stop = positions.item(0), positions.item(-1) + 1
        if not self._ahead_from <= first < stop <= self._ahead_from + len(self._ahead):
            end = max(stop, min(first + _AHEAD_ROWS, sum(self._sizes)))
            self._ahead_from, self._ahead = (
                first,
                self._rows(np.arange(first, end) + self._start, is_run=True),
            )
        return self._ahead[first - self._ahead_from : stop - self._ahead_from].copy()

    def _rows(self, turns: Array, *, is_run: bool) -> Array:
        """The row that is drawn at each of these turns of the endless sequence."""
        rows = np.empty(len(turns), np.int64)
        for part, places, draws in self._deal(range(len(self._sizes)), turns, is_run):
            rows[places] = self._draw(part, draws) + sum(self._sizes[:part])
        return rows

    def _deal(self, parts: range, turns: Array, is_run: bool) -> Iterator[tuple[int, Array | slice, Array]]:
        """Deal the turns of some parts to their two halves, as evenly as can be, and so on down.

        Gives each part, the places in ``turns`` that it gets, and how many rows it has given before each.
        """
        if not len(turns):
            return
        if len(parts) == 1:
            yield parts[0], slice(None), turns
            return
        left, right = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        share = Fraction(sum(self._shares[n] for n in left), sum(self._shares[n] for n in parts))
        some, of = share.limit_denominator(_MAX_DENOMINATOR).as_integer_ratio()
        for half, rate in ((left, _Rate(some, of, of // 2)), (right, _Rate(of - some, of, (of - 1) // 2))):
            own, counts = rate.in_run(turns.item(0), len(turns)) if is_run else rate.among(turns)
            for part, places, draws in self._deal(half, counts, is_run):
                yield part, own[places], draws

    def _draw(self, part: int, draws: Array) -> Array:
        """The row that a part gives at each of these draws, which are counted through all epochs."""
        size = self._sizes[part]
        if self._seed is None:
            return draws % size
        if (number := int(draws.min()) // size) == draws.max() // size:
            return self._round(part, number)[draws - number * size]
        rounds, rows = np.divmod(draws, size)
        order, edges = group_equal(rounds)
        for own in np.split(order, edges[1:-1]):
            rows[own] = self._round(part, rounds.item(own[0]))[rows[own]]
        return np.asarray(rows)

    def _round(self, part: int, number: int) -> Permutation:
        if part not in self._latest or self._latest[part][0] != number:
            self._latest[part] = number, Permutation(self._sizes[part], self._seed or 0, part, number)
        return self._latest[part][1]


class _Rate(NamedTuple):
    """Takes ``some`` in every ``of`` turns. Before turn ``t`` it has had ``(t * some + lead) // of``."""

    some: int
    of: int
    lead: int

    def among(self, turns: Array) -> tuple[Array, Array]:
        """The places of its own among these turns, and how many it has had before each."""
        periods = turns // self.of
        due = (turns - periods * self.of) * self.some + self.lead
        had = due // self.of
        own = np.flatnonzero(due - had * self.of >= self.of - self.some)
        return own, (had + periods * self.some).take(own)

    def in_run(self, first: int, length: int) -> tuple[Array, Array]:
        """`among` for consecutive turns. It works out when each of its own comes, and tests no others."""
        had, due = divmod(first * self.some + self.lead, self.of)
        numbers = np.arange((due + length * self.some) // self.of)
        return (numbers * self.of + (self.of - due - 1)) // self.some, numbers + had
