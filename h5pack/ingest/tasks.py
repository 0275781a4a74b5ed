"""Cutting a plan's sources into tasks: a run of small files, or one large file or sample."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from h5pack.files.fetching import fetch_ahead
from h5pack.files.listing import Listing
from h5pack.files.names import COMPRESSION_SUFFIXES
from h5pack.files.source import Source
from h5pack.formats.registry import loads_whole
from h5pack.formats.rules import Rules
from h5pack.formats.table import BLOCK_BYTES
from h5pack.ingest.joins.attach import Attachments
from h5pack.ingest.plan import Plan
from h5pack.ingest.reader import HAND_OVER_BYTES, Reader, finished_step
from h5pack.ingest.rows import Result, Start, Steps
from h5pack.scheduler import Scheduler, Task
from h5pack.schema import Array
from h5pack.units import KIB

if TYPE_CHECKING:
    from h5pack.processes import Processes

_MAX_FILES_PER_TASK = 512
# The size of a task of several files: enough to hide Python's overhead, and within the CPU's cache.
_MIN_TASK_BYTES, _MAX_TASK_BYTES = BLOCK_BYTES // 2, 4 * BLOCK_BYTES
_SMALL_FILE_BYTES = 256 * KIB
# Small sources make this many tasks, where they can, so that every worker gets some.
_TASKS_WANTED = 128
# Processes take about this long to start, so they are started after this much work that holds the GIL.
_PROCESS_START_SECONDS = 0.3


class Tasks:
    """The tasks of a plan's listing, from ``start`` on.

    They are cut by the sizes of the files alone, so that no byte of the store depends on the workers.
    """

    def __init__(self, plan: Plan, scheduler: Scheduler, start: Start) -> None:
        self.reader = Reader(plan)
        self._plan = plan
        self._scheduler = scheduler
        self._first = start.files
        self._start = start.position
        #: The highest ratio of decoded bytes to source bytes so far.
        self._expansion = 1.0
        self._gil_seconds = float("inf") if plan.transform else 0.0
        self._bundles_large: bool | None = None
        self._processes: Processes | None = None
        self._sendable = scheduler.workers > 1 and (plan.transform is None or plan.transform.is_portable)
        self._lock = threading.Lock()

    @property
    def rules(self) -> Rules | None:
        """The rules by which the sources are being read."""
        return self.reader.builder.aligner.rules

    def results(self, alone: Callable[[], bool] = lambda: False) -> Generator[Result]:
        """The results of all tasks, in order. Workers read ahead, but not while ``alone()`` is true."""
        try:
            with closing(self._scheduler.results(self._tasks(), lambda: self._alone() or alone())) as steps:
                for results in steps:
                    while results:  # so that nothing here holds a result while the next is read
                        yield results.pop(0)
        finally:
            self._sendable = False
            if self._processes is not None:
                self._processes.close()

    def give_to_transform(self, attached: Attachments) -> None:
        """Have the transform get attached rows that go by position. Files are then read one at a time."""
        self.reader.attached, self._sendable = attached, False

    def one_by_one(self, first: int, last: int) -> Generator[Result]:
        """The results of those files, each read by itself, here and now."""
        return (result for unit in self._plan.units(first, last) for result in self.reader.results(unit))

    def _alone(self) -> bool:
        """Whether tasks must be run one at a time, and by the calling thread."""
        if not self.reader.builder.aligner.settled:
            return True
        return self._plan.transform is not None and self._open_processes() is None

    def _tasks(self) -> Iterator[Task[list[Result]]]:
        plan, kept, done = self._plan, self._plan.update.kept, self._first
        for start, stop in kept.runs(done) if kept else ():
            assert kept is not None
            yield from self._read(done, start)
            yield Task(kept.steps(start, stop, plan.listing, plan.joins.labels, plan.recipe))
            done = stop
        yield from self._read(done, len(plan.listing))

    def _read(self, first: int, last: int) -> Iterator[Task[list[Result]]]:
        """The tasks of the files from ``first`` to before ``last``."""
        plan, listing = self._plan, self._plan.listing[first:last]
        starts = plan.unit_starts[slice(*np.searchsorted(plan.unit_starts, [first, last + 1]))] - first
        sizes = np.where(listing.sizes < 0, BLOCK_BYTES + 1, listing.sizes)
        # Files take time as well as bytes, so each counts as at least a minimum size.
        ends = np.concatenate([[0], np.cumsum(np.maximum(sizes, BLOCK_BYTES // _MAX_FILES_PER_TASK))])[starts]
        most = max(BLOCK_BYTES, min(_MAX_TASK_BYTES, self._scheduler.memory_bytes // 32))
        task_bytes = min(most, max(ends[-1] // _TASKS_WANTED, 0 if plan.transform else _MIN_TASK_BYTES))
        local = listing.all_local
        fetched = fetch_ahead(
            listing, budget_bytes=self._scheduler.memory_bytes // 8, small_bytes=BLOCK_BYTES
        )
        unit = 0
        while unit < len(starts) - 1:
            stop = max(unit + 1, int(np.searchsorted(ends, ends[unit] + task_bytes, side="right")) - 1)
            if self._start or not self.reader.builder.aligner.settled:
                stop = unit + 1
            elif plan.recipe.max_rows:  # few files may be enough
                stop = min(stop, 2 * unit + 1)
            begin, end = int(starts[unit]), int(starts[stop])
            sources = listing[begin:end] if local else list(islice(fetched, end - begin))
            yield self._task(sources, np.diff(starts[unit : stop + 1]), int(sizes[begin:end].sum()))
            unit = stop

    def _task(self, sources: Listing | list[Source], sizes: Array, nbytes: int) -> Task[list[Result]]:
        plan, first = self._plan, sources[0]
        format = plan.likely_format(first)
        packed = "." + first.path.rpartition(".")[2].lower() in COMPRESSION_SUFFIXES
        decoded = int(nbytes * self._expansion)
        whole = plan.transform is not None or plan.recipe.stacks or loads_whole(format)
        start, self._start = self._start, None
        if start or (nbytes > BLOCK_BYTES and not plan.transform and len(sources) == 1):
            steps = self._measured(self.reader.steps(list(sources), start), nbytes)
            in_turn = first.origin is not None and first.origin.is_sequential
            slow = (whole or packed or not first.is_local) and not in_turn
            return Task(steps, decoded if whole else 0, slow=slow)
        bundles = len(sources) > 1 and not plan.transform and (format == "bytes" or not packed)
        bundles &= not plan.recipe.media_types or format == "image"  # a path is relative to its own table
        if bundles and nbytes > len(sources) * _SMALL_FILE_BYTES:
            bundles = loads_whole(format) and self._can_bundle_large(sources, sizes, format)
        steps = self._measured(self._small_files(sources, sizes, format if bundles else None), nbytes)
        return Task(steps, decoded if whole or bundles else min(decoded, 2 * HAND_OVER_BYTES), slow=True)

    def _can_bundle_large(self, sources: Listing | list[Source], sizes: Array, format: str) -> bool:
        """Whether larger files are worth trying as a bundle. If that fails, they are read twice."""
        if not isinstance(sources, Listing) or (sources.sizes != sources.sizes[0]).any():
            return False
        if self._bundles_large is None:
            self._bundles_large = self.reader.bundle(sources[: sizes[0]], sizes[:1], format) is not None
        return self._bundles_large

    def _measured(self, steps: Steps, source_bytes: int) -> Steps:
        decoded = 0
        with closing(steps):
            for step in steps:
                decoded += step.nbytes
                self._expansion = max(self._expansion, decoded / max(source_bytes, 4 * KIB))
                yield step
                del step

    def _small_files(self, sources: Listing | list[Source], sizes: Array, bundle_as: str | None) -> Steps:
        if bundle_as and (bundled := self.reader.bundle(sources, sizes, bundle_as)):
            yield finished_step(bundled)
            return
        remaining = iter(sources)
        units = [list(islice(remaining, size)) for size in sizes.tolist()]
        while units and (results := self._in_process(units)) and results[1]:
            yield finished_step(results[0])
            del units[: results[1]]
        held: list[Result] = []
        nbytes, began = 0, time.thread_time()
        for result in (result for unit in units for result in self.reader.results(unit)):
            held.append(result)
            nbytes += result.nbytes
            del result
            if nbytes > HAND_OVER_BYTES:
                yield finished_step(held)
                held, nbytes, began = [], 0, time.thread_time()
        if any(result.holds_gil for result in held):
            self._gil_seconds += time.thread_time() - began
        yield finished_step(held)

    def _in_process(self, units: list[list[Source]]) -> tuple[list[Result], int] | None:
        """As `Reader.some_results`, if the work is better done in another process and can be."""
        if self._gil_seconds < _PROCESS_START_SECONDS or not self.reader.builder.aligner.settled:
            return None
        portable = all(source.is_local or source.data is not None for unit in units for source in unit)
        if not portable or (processes := self._open_processes()) is None:
            return None
        from h5pack.processes import Unsendable

        with suppress(Unsendable):
            answer: tuple[list[Result], int] = processes(units)
            return answer
        self._sendable = False
        return None

    def _open_processes(self) -> Processes | None:
        with self._lock:
            if self._sendable and self._processes is None:
                from h5pack.processes import Processes
                from h5pack.sending import pickle_with_code

                pickled = pickle_with_code(self.reader.some_results)
                self._sendable = pickled is not None
                self._processes = None if pickled is None else Processes(pickled)
        return self._processes if self._sendable else None
