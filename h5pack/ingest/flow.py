"""Spreading a listing over the workers, and getting its pieces back in order."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from h5pack.errors import DataError, H5packError
from h5pack.files.fetching import fetch_ahead
from h5pack.files.source import Source, Stream
from h5pack.formats.registry import detect_format, read_jobs
from h5pack.formats.table import BLOCK_BYTES, Job
from h5pack.ingest.assembly import Assembler, entry_of, member_entry
from h5pack.ingest.pieces import Piece, Position
from h5pack.ingest.plan import Plan
from h5pack.parallel import Queue, Workers

if TYPE_CHECKING:
    from h5pack.ingest.processes import Processes

# A file up to this size is read whole by one worker. A larger one is read here, and parsed by all.
_SMALL_BYTES = BLOCK_BYTES
_MAX_FILES_A_TASK = 512
# How much larger than its bytes on disk a small file is taken to be in memory, compression included.
_EXPANSION = 4


@dataclass
class _Step:
    """A piece of a large file, which has yet to be placed in it. Without ``after``, the file's last."""

    source: Source
    piece: Piece
    after: Position | None


_Task = tuple["Future[list[Piece] | _Step]", int]


class Flow:
    """The pieces of a plan's listing, from the file ``first`` on and from ``position`` in it."""

    def __init__(
        self, plan: Plan, workers: Workers, first: int = 0, position: Position | None = None
    ) -> None:
        self.assembler = Assembler(plan)
        self._plan = plan
        self._workers = workers
        self._first = first
        self._start = position
        self._position = replace(position) if position else Position()
        self._holds_gil = plan.transform is not None
        self._processes: Processes | None = None
        self._failed: Source | None = None

    def __iter__(self) -> Iterator[Piece]:
        queue: Queue[list[Piece] | _Step] = Queue(self._workers.depth, self._workers.memory_bytes // 2)
        try:
            for result in queue.results(self._tasks()):
                pieces = list(self._place(result)) if isinstance(result, _Step) else result
                del result
                self._holds_gil |= any(piece.holds_gil for piece in pieces)
                pieces.reverse()
                while pieces:
                    yield pieces.pop()  # and hold on to nothing, as the next file may fill memory
        except BrokenExecutor:
            raise H5packError(
                "a worker process died, most likely for lack of memory or in a transform's native code; "
                "fewer --workers need less memory"
            ) from None
        finally:
            if self._processes is not None:
                self._processes.close()

    def _tasks(self) -> Iterator[_Task]:
        listing, starts = self._plan.listing, self._plan.unit_starts()
        sources = fetch_ahead(
            listing.take(np.arange(self._first, len(listing))) if self._first else listing,
            budget_bytes=self._workers.memory_bytes // 8,
            small_bytes=_SMALL_BYTES,
        )
        sizes = np.where(listing.sizes < 0, _SMALL_BYTES + 1, listing.sizes)
        # Files take time as well as bytes, so each counts for at least its share of a task.
        ends = np.concatenate([[0], np.cumsum(np.maximum(sizes, BLOCK_BYTES // _MAX_FILES_A_TASK))])[starts]
        unit = int(np.searchsorted(starts, self._first))
        while unit < len(starts) - 1:
            task_bytes = BLOCK_BYTES
            if self._holds_gil:  # few files may still be much work
                task_bytes = min(task_bytes, int(ends[-1]) // (8 * self._workers.count))
            stop = max(unit + 1, int(np.searchsorted(ends, ends[unit] + task_bytes, side="right")) - 1)
            if not self.assembler.tables.settled:
                stop = unit + 1
            units = [list(islice(sources, size)) for size in np.diff(starts[unit : stop + 1]).tolist()]
            nbytes = int(ends[stop] - ends[unit])
            if self._plan.samples is None and (nbytes > _SMALL_BYTES or self._start):
                yield from self._stream(units[0][0])
                units = units[1:]
            if units:
                yield self._submit_units(units, nbytes)
            unit = stop

    def _submit_units(self, units: list[list[Source]], nbytes: int) -> _Task:
        portable = all(source.is_local or source.data is not None for unit in units for source in unit)
        forks = self._holds_gil and self._workers.count > 1 and sys.platform == "linux"
        if forks and portable and self.assembler.tables.settled:
            if self._processes is None:
                from h5pack.ingest.processes import Processes

                self._processes = Processes(self.assembler, self._workers.count)
            return self._processes.submit(units), _EXPANSION * nbytes  # type: ignore[return-value]
        return self._submit(partial(self.assembler.convert_units, units)), _EXPANSION * nbytes

    def _submit(self, work: Callable[[], list[Piece] | _Step]) -> Future[list[Piece] | _Step]:
        return self._workers.submit(work) if self.assembler.tables.settled else _done(work())

    def _stream(self, source: Source) -> Iterator[_Task]:
        start, self._start = self._start, None
        options, last = self._plan.reading, Piece(entries=[entry_of(source)], files=1)
        try:
            with source.open(peek_only=source.is_pipe) as stream:
                format = detect_format(source, stream, options)
            if self.assembler.needs_whole(format):
                yield self._submit_units([[source]], max(source.size, _SMALL_BYTES))
                return
            with source.open() as stream:
                yield from self._jobs(source, stream, format, start or Position())
                last.entries = [entry_of(source, stream.crc32())]
        except DataError as error:
            last.error = error
        yield _done(_Step(source, last, None)), 0

    def _jobs(self, source: Source, stream: Stream, format: str, start: Position) -> Iterator[_Task]:
        rules = self.assembler.tables.rules_for(format)
        jobs = read_jobs(source, stream, format, self._plan.reading, rules, start.bookmark)
        number = start.jobs
        for job in jobs if start.bookmark else islice(jobs, start.jobs, None):
            if self._failed is source:
                return
            number += 1
            after = Position(number, raw_bytes=stream.raw_position, bookmark=job.bookmark)
            after.raw_crc32 = stream.prefix_crc32() if job.bookmark else -1
            yield self._submit(partial(self._run, source, job, after)), job.nbytes
            del job

    def _run(self, source: Source, job: Job, after: Position) -> _Step:
        try:
            return _Step(source, self.assembler.convert_table(job.run(), source.path), after)
        except DataError as error:
            return _Step(source, Piece(error=error), after)

    def _place(self, step: _Step) -> Iterator[Piece]:
        piece, path, position = step.piece, step.source.path, self._position
        if position.member not in (None, piece.member) and piece.error is None:
            yield Piece(entries=[member_entry(path, position.member or "")])
            position.rows = 0
        piece.place(path, position)
        position.member = piece.member
        if piece.error is not None:
            self._failed = step.source
        if step.after is None:
            self._position = Position()
        else:
            piece.position = replace(
                step.after, lines=position.lines, rows=position.rows, member=piece.member
            )
        yield piece


def _done(result: list[Piece] | _Step) -> Future[list[Piece] | _Step]:
    future: Future[list[Piece] | _Step] = Future()
    future.set_result(result)
    return future
