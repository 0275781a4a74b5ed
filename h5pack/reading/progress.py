"""Where a loader stands in its epochs, and saving that so that another can go on from there."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from h5pack.errors import UsageError
from h5pack.reading.batches import BatchOptions, BlockSizes, Bookmark
from h5pack.reading.indexing import whole_number

_WHOLE_EPOCH = "start a whole epoch with set_epoch"


@dataclass(slots=True)
class Pass:
    """One loop over a loader, and how many batches it has been given."""

    consumed: int = 0


class Progress:
    """Where one rank's loader stands. A finished pass moves it to the next epoch."""

    def __init__(self, batching: BatchOptions, rank: int, world_size: int) -> None:
        self.batching = batching
        self.rank = rank
        self._start = Bookmark(0, batching.batch_size, world_size)
        self._start.edges(batching, rank)  # which checks the rank
        self._pass: Pass | None = None
        # The last number that a framework gave to `set_epoch`, and what is added to that to get the epoch.
        self._number, self._shift = -1, 0
        # The epoch that the user has chosen or loaded for the next pass, as a framework would have set it.
        self._chosen: int | None = None
        #: Whether a loaded state was resized so that its epoch has more batches in all than a whole one.
        self.overruns = False

    @property
    def mark(self) -> Bookmark:
        return self._start._replace(batches=self._start.batches + (self._pass.consumed if self._pass else 0))

    def onwards(self) -> Iterator[Bookmark]:
        """The place of each batch that is still to come in this epoch."""
        mark = self.mark
        return (mark._replace(batches=n) for n in range(mark.batches, mark.edges(self.batching).batches))

    def _restart(self, epoch: int) -> None:
        self._start, self._pass = Bookmark(epoch, self.batching.batch_size, self._start.world_size), None
        self.overruns = False

    def choose_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch, from a loaded place in it or else from its start."""
        self._chosen = whole_number(epoch, "epoch", 0)
        if self._pass is not None or epoch != self._start.epoch:
            self._restart(self._chosen)

    def set_epoch(self, number: int) -> None:
        """Take a framework's number for the next pass.

        accelerate and Fabric count from 0 whatever was loaded. So a number that only continues their count
        does not replace an epoch that was chosen or loaded, and later numbers are shifted to follow that.
        """
        number, chosen = whole_number(number, "epoch", 0), self._chosen
        counts_on, self._number = number in (0, self._number, self._number + 1), number
        if chosen is not None:
            is_next = number == chosen + 1 and next(self.onwards(), None) is None
            if number == chosen or (counts_on and not is_next):
                self._shift = chosen - number
                return
            self._shift, self._chosen = 0, None
        self._restart(number + self._shift)

    def begin(self) -> Pass:
        """Start a pass. An earlier one that was left unfinished counts as an epoch."""
        self.end(self._pass)
        self._pass, self._chosen = Pass(), None
        return self._pass

    def end(self, ended: Pass | None) -> None:
        """Go to the next epoch, unless the place has been set or loaded during this pass."""
        if ended is not None and ended is self._pass:
            self._restart(self._start.epoch + 1)

    def share(self, rank: int, world_size: int) -> None:
        """Become one of so many ranks, with the same rows still to come."""
        if world_size != self._start.world_size:
            self.end(self._pass)
            self._start = _resize(self._start, self.batching, world_size)
        self.rank = rank

    def _settings(self) -> dict[str, Any]:
        """What must be the same for a place within an epoch to mean the same rows."""
        batching = self.batching
        return {
            "rows": batching.view.rows,
            "drop_last": bool(batching.drop_last),
            "shuffle": batching.shuffle,
            "seed": batching.seed,
            "weights": None if batching.draws is None else batching.draws.fingerprint,
            "bucket": batching.bucket,
            "shares": list(batching.view.shares) or None,
            "rows_of_stores": [part.rows for part in batching.view.parts] or None,
        }

    def state(self) -> dict[str, Any]:
        """The place and the settings that it depends on, as plain values."""
        mark = self.mark
        state = mark._asdict() | self._settings()
        state["left"] = None if mark.left is None else list(map(list, mark.left))
        state["blocks"] = (blocks := mark.blocks or self.batching.blocks) and list(blocks)
        if mark.batches and 0 <= self._number < mark.epoch - self._shift:
            state["framework_epoch"] = self._number + self._shift  # it has gone round the loader again
        return {name: value for name, value in state.items() if value is not None}

    def load(self, state: Mapping[str, Any]) -> None:
        """Move to a saved `state`. Within an epoch, the settings that fix the order must be the same."""

        def number(key: str, least: int) -> int:
            return whole_number(state.get(key), f"the state's {key}", least)

        epoch, batches, left = number("epoch", 0), number("batches", 0), state.get("left")
        saved = Bookmark(epoch, self.batching.batch_size, self._start.world_size)
        if batches or left is not None:
            self._check_settings(state)
            runs = None if left is None else tuple((int(start), int(length)) for start, length in left)
            blocks = BlockSizes(*state["blocks"]) if "blocks" in state else None
            saved = Bookmark(epoch, number("batch_size", 1), number("world_size", 1), batches, runs, blocks)
            if batches > (total := saved.edges(self.batching).batches):
                raise UsageError(f"the state has consumed {batches} batches, but its epoch has {total}")
        self._start, self._pass = _resize(saved, self.batching, self._start.world_size), None
        self._chosen = state.get("framework_epoch", epoch)
        rest = self._start.edges(self.batching).batches - self._start.batches
        self.overruns = rest > 0 and batches + rest > len(self)

    def __len__(self) -> int:
        """The batches of a whole epoch."""
        return self._start._replace(left=None).edges(self.batching).batches

    def _check_settings(self, state: Mapping[str, Any]) -> None:
        for name, value in self._settings().items():
            if state.get(name) != value:
                difference = f"{name}={state.get(name)!r}, and this loader has {name}={value!r}"
                raise UsageError(
                    "the state was saved within an epoch with "
                    f"{'other weights= or balance=' if name == 'weights' else difference}; "
                    f"use the same, or {_WHOLE_EPOCH}"
                )


def _resize(mark: Bookmark, batching: BatchOptions, world_size: int) -> Bookmark:
    """The same rows still to come, in the batch size of ``batching`` and over this many ranks."""
    fresh = Bookmark(mark.epoch, batching.batch_size, world_size)
    if (mark.batch_size, mark.world_size) == (fresh.batch_size, world_size):
        return mark
    if not mark.batches and mark.left is None:
        return fresh
    shares = [mark.edges(batching, rank) for rank in range(mark.world_size)]
    if mark.batches == shares[0].batches:
        return fresh._replace(left=())
    if batching.shuffle == "blocks" or batching.bucket is not None:
        raise UsageError(
            f"the state was saved within an epoch with batch_size={mark.batch_size} and "
            f'world_size={mark.world_size}, on which the order of shuffle="blocks" and of bucket= '
            f"depends; use the same, or {_WHOLE_EPOCH}"
        )
    starts = np.array([share[mark.batches] for share in shares])
    lengths: Any = np.array([*(share.first for share in shares[1:]), shares[0].rows]) - starts
    if (left := mark.runs_left()) is not None:
        starts, lengths = left.map_runs(starts, lengths, False)
    if lengths.sum() < world_size and not batching.drop_last:
        raise UsageError(
            f"the state leaves {lengths.sum()} rows of its epoch, too few for {world_size} ranks; "
            f"{_WHOLE_EPOCH}"
        )
    return fresh._replace(left=tuple(zip(starts.tolist(), lengths.tolist(), strict=True)))
