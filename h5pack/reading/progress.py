"""Where a loader stands in its epochs, and saving that so that another can go on from there."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from h5pack.errors import UsageError
from h5pack.reading.batches import BatchOptions
from h5pack.reading.indexing import whole_number
from h5pack.reading.order import BatchEdges
from h5pack.reading.rowmaps import Runs

_WHOLE_EPOCH = "start a whole epoch with set_epoch"


class Position(NamedTuple):
    """A number of batches into an epoch, on every rank alike."""

    epoch: int
    batch_size: int
    world_size: int
    batches: int = 0
    #: If the sizes changed within this epoch: the runs of its order, as (start, length), that were unread
    #: then. The ranks share only those, and ``batches`` counts from the change.
    left: tuple[tuple[int, int], ...] | None = None

    def runs_left(self) -> Runs | None:
        return None if self.left is None else Runs(*np.array(self.left, np.int64).reshape(-1, 2).T)

    def edges(self, batching: BatchOptions, rank: int) -> BatchEdges:
        """Where a rank's batches start, among the rows that the ranks share."""
        rows = batching.view.rows if self.left is None else sum(length for _, length in self.left)
        return BatchEdges(rows, self.batch_size, rank, self.world_size, batching.drop_last)

    def onwards(self, batching: BatchOptions) -> Iterator[Position]:
        """The position of each batch that is still to come in this epoch."""
        return (self._replace(batches=n) for n in range(self.batches, self.edges(batching, 0).batches))

    def resized(self, batching: BatchOptions, world_size: int) -> Position:
        """The same rows still to come, in the batch size of ``batching`` and over this many ranks."""
        fresh = Position(self.epoch, batching.batch_size, world_size)
        if (self.batch_size, self.world_size) == (fresh.batch_size, world_size):
            return self
        if not self.batches and self.left is None:
            return fresh
        shares = [self.edges(batching, rank) for rank in range(self.world_size)]
        if self.batches == shares[0].batches:
            return fresh._replace(left=())
        if batching.shuffle == "blocks" or batching.bucket is not None:
            raise UsageError(
                f"the state was saved within an epoch with batch_size={self.batch_size} and "
                f'world_size={self.world_size}, on which the order of shuffle="blocks" and of bucket= '
                f"depends; use the same, or {_WHOLE_EPOCH}"
            )
        starts = np.array([share[self.batches] for share in shares])
        lengths: Any = np.array([*(share.first for share in shares[1:]), shares[0].rows]) - starts
        if (left := self.runs_left()) is not None:
            starts, lengths = left.map_runs(starts, lengths, False)
        if lengths.sum() < world_size and not batching.drop_last:
            raise UsageError(
                f"the state leaves {lengths.sum()} rows of its epoch, too few for {world_size} ranks; "
                f"{_WHOLE_EPOCH}"
            )
        return fresh._replace(left=tuple(zip(starts.tolist(), lengths.tolist(), strict=True)))


@dataclass(slots=True)
class Pass:
    """One loop over a loader, and how many batches it has been given."""

    consumed: int = 0


class Progress:
    """Where one rank's loader stands. A finished pass moves it to the next epoch."""

    def __init__(self, batching: BatchOptions, rank: int, world_size: int) -> None:
        self.batching = batching
        self.rank = rank
        self.world_size = world_size
        self._start = Position(0, batching.batch_size, world_size)
        self._pass: Pass | None = None
        #: Those of a whole epoch.
        self.edges = self._start.edges(batching, rank)

    @property
    def position(self) -> Position:
        if self._pass is None:
            return self._start
        return self._start._replace(batches=self._start.batches + self._pass.consumed)

    def move(self, position: Position) -> None:
        self._start, self._pass = position, None

    def set_epoch(self, epoch: int) -> None:
        epoch = whole_number(epoch, "epoch", 0)
        if self._pass is not None or epoch != self._start.epoch:
            self.move(Position(epoch, self.batching.batch_size, self.world_size))

    def begin(self) -> Pass:
        """Start a pass. An earlier one that was left unfinished counts as an epoch."""
        if self._pass is not None:
            self.end(self._pass)
        self._pass = Pass()
        return self._pass

    def end(self, ended: Pass) -> None:
        """Go to the next epoch, unless `set_epoch` or `load` has moved the position during this pass."""
        if ended is self._pass:
            self.set_epoch(self._start.epoch + 1)

    def _settings(self) -> dict[str, Any]:
        """What must be the same for a position within an epoch to mean the same rows."""
        batching = self.batching
        return {
            "rows": batching.view.rows,
            "drop_last": batching.drop_last,
            "shuffle": batching.shuffle,
            "seed": batching.seed,
            "weights": None if batching.weights is None else batching.weights.fingerprint,
            "bucket": batching.bucket,
        }

    def state(self) -> dict[str, Any]:
        """The position and the settings that it depends on, as plain values."""
        state = self.position._asdict() | self._settings()
        if state["left"] is not None:
            state["left"] = list(map(list, state["left"]))
        return {name: value for name, value in state.items() if value is not None}

    def load(self, state: Mapping[str, Any]) -> None:
        """Move to a saved `state`. Within an epoch, the settings that fix the order must be the same."""

        def number(key: str, least: int) -> int:
            return whole_number(state.get(key), f"the state's {key}", least)

        epoch, batches, left = number("epoch", 0), number("batches", 0), state.get("left")
        if not batches and left is None:
            self.move(Position(epoch, self.batching.batch_size, self.world_size))
            return
        for name, value in self._settings().items():
            if state.get(name) != value:
                difference = f"{name}={state.get(name)!r}, and this loader has {name}={value!r}"
                raise UsageError(
                    "the state was saved within an epoch with "
                    f"{'other weights= or balance=' if name == 'weights' else difference}; "
                    f"use the same, or {_WHOLE_EPOCH}"
                )
        runs = None if left is None else tuple((int(start), int(length)) for start, length in left)
        saved = Position(epoch, number("batch_size", 1), number("world_size", 1), batches, runs)
        if batches > (total := saved.edges(self.batching, 0).batches):
            raise UsageError(f"the state has consumed {batches} batches, but its epoch has {total}")
        self.move(saved.resized(self.batching, self.world_size))
