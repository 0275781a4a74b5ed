"""Seeded samples that are spread over all rows of a view, within a budget of bytes and seconds."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from h5pack.reading.view import View
from h5pack.schema import Array, Values, spans
from h5pack.storage.read.boxes import Box
from h5pack.units import KIB, MIB, count

_MAX_ROWS = 100_000
_MIN_ROWS = 4
_MIN_RUNS, _MAX_RUNS, _MAX_REMOTE_RUNS = 16, 512, 64
_GOLDEN = (5**0.5 - 1) / 2


@dataclass
class Budget:
    nbytes: int
    #: By `time.monotonic`.
    deadline: float

    @property
    def seconds(self) -> float:
        return self.deadline - time.monotonic()

    def share(self, jobs: int) -> Budget:
        """What the next of so many jobs may spend. It is more than an equal share, as most need little."""
        jobs = min(jobs, 3)
        return Budget(max(self.nbytes // jobs, 256 * KIB), time.monotonic() + self.seconds / jobs)


def draw(
    view: View, name: str, row_bytes: int, budget: Budget, read: Callable[[Array], Values]
) -> Iterator[tuple[Array, Values]]:
    """Pieces of a sample: row numbers, and what ``read`` gives for them. All rows, if the budget allows.

    The rows are cut into equal stretches, and each gives one run of rows from a random place. Runs are read
    in an order of which every beginning is spread evenly, so the sample stays so when time runs out.
    """
    if not view.rows:
        return
    wanted = min(max(budget.nbytes // max(row_bytes, 1), _MIN_ROWS), _MAX_ROWS, view.rows)
    runs = _MAX_REMOTE_RUNS if view.files.is_remote else _MAX_RUNS
    if wanted < view.rows and name in view.files.schema:  # a run costs at least a chunk
        stored = view.files.stored(name)[0].datasets[0]
        chunk_bytes = prod(stored.chunks or ()) * stored.dtype.itemsize
        runs = min(runs, max(2 * budget.nbytes // chunk_bytes, _MIN_RUNS))
    at_once = wanted == view.rows and wanted * row_bytes <= MIB and view.rows == view.files.rows
    runs = 1 if at_once else min(runs, wanted)
    edges = np.arange(runs + 1) * view.rows // runs
    lengths = np.diff(np.arange(runs + 1) * wanted // runs).clip(1, np.diff(edges))
    starts = edges[:-1] + np.random.default_rng(0).integers(np.diff(edges) - lengths + 1)
    order = (np.arange(runs) * _GOLDEN % 1).argsort().argsort()
    done, step, began = 0, 2, time.monotonic()
    while done < runs and step > 0:
        chosen = np.sort(order[done : done + step])
        rows = spans(starts[chosen], lengths[chosen])
        yield rows, read(rows)
        done += len(chosen)
        step = min(done, int(budget.seconds * done / max(time.monotonic() - began, 1e-6)))


def box_within(row: int, shape: list[int], axes: int, values: int) -> Box:
    """A box of about so many values at a seeded place in a row. It is cut on the first ``axes`` only."""
    sizes = list(shape)
    while prod(sizes) > values and max(sizes[:axes]) > 1:
        sizes[sizes.index(max(sizes[:axes]))] //= 2
    starts = np.random.default_rng(row).integers(np.subtract(shape, sizes) + 1)
    return Box(np.array([row]), starts[None], tuple(sizes))


def in_words(view: View, rows: int, cut: bool = False) -> str:
    """``all 500 rows``, ``20 sampled rows`` or, if they were ``cut``, ``parts of 20 sampled rows``."""
    if rows == view.rows and not cut:
        return f"all {count(rows, 'row')}"
    return f"{'parts of ' * cut}{count(rows, 'sampled row')}"
