"""Cutting a plan's sources into tasks: a run of small files, or one large file or sample."""

from __future__ import annotations

import threading
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import groupby, islice, pairwise
from typing import TYPE_CHECKING

import numpy as np

from h5pack.errors import DataError
from h5pack.files.bundle import read_bundle
from h5pack.files.fetching import fetch_ahead
from h5pack.files.listing import Listing
from h5pack.files.names import COMPRESSION_SUFFIXES
from h5pack.files.source import Source
from h5pack.formats.registry import detect_format, loads_whole, read_jobs, read_many
from h5pack.formats.rules import Rules
from h5pack.formats.table import BLOCK_BYTES, Job, Table
from h5pack.ingest.build import Builder
from h5pack.ingest.fields.align import Outgrown
from h5pack.ingest.plan import Plan
from h5pack.ingest.rows import Position, Result, Steps
from h5pack.ingest.stores import ViewOrigin
from h5pack.scheduler import Scheduler, Step, Task
from h5pack.schema import Array
from h5pack.storage.ledger import UNKNOWN, Entry, Role, member_path
from h5pack.units import KIB

if TYPE_CHECKING:
    from h5pack.processes import Processes

_MAX_FILES_PER_TASK = 512
# A task of several files holds this much. Less would not hide its Python, and more would leave the cache.
_MIN_TASK_BYTES, _MAX_TASK_BYTES = BLOCK_BYTES // 2, 4 * BLOCK_BYTES
_SMALL_FILE_BYTES = 256 * KIB
# Small sources make this many tasks, where they can, so that every worker gets some.
_TASKS_WANTED = 128
# A run of small files hands its results over once they hold this much.
_HAND_OVER_BYTES = 2 * BLOCK_BYTES
# Processes take about this long to start, so they are started after this much work that holds the GIL.
_PROCESS_START_SECONDS = 0.3


class Reader:
    """Turns sources into steps. It can be sent to another process.

    A unit is what gives rows by itself: one file, or the files of one sample.
    """

    def __init__(self, plan: Plan) -> None:
        self.builder = Builder(plan)
        self._plan = plan

    def steps(self, unit: Sequence[Source], start: Position | None = None) -> Steps:
        """A step for each table of a unit or, where its tables must be seen together, one for them all."""
        plan, source = self._plan, unit[0]
        if plan.transform or plan.recipe.sample_key:
            yield _done(self._whole(unit))
            return
        file = _File(source, plan, self.builder, start)
        with closing(file.jobs()) as jobs:
            for job, position in jobs:
                if plan.recipe.stacks and file.format != "pickle":  # there, each object is a row
                    yield _done(self._whole(unit, [(file, _run_all([(job, position)], jobs))]))
                    return
                yield Step(partial(self._build, file, job, position), job.nbytes)
                del job  # it may hold a whole pickle, which must go before the next is loaded
        yield _done([Result(entries=[file.entry], files=1)])

    def _build(self, file: _File, job: Job, position: Position) -> list[Result]:
        try:
            result = self.builder.table(job.run(), file.entry.path)
        except DataError as error:
            result = Result(error=error)
        file.failed |= result.error is not None
        return [replace(result, position=position)]

    def _whole(
        self, unit: Sequence[Source], read: list[tuple[_File, list[Table] | DataError]] | None = None
    ) -> list[Result]:
        if read is None:
            files = [_File(source, self._plan, self.builder) for source in unit]
            read = [(file, _run_all(file.jobs())) for file in files]
        entries, found = [file.entry for file, _ in read], []
        for file, tables in read:
            if isinstance(tables, DataError):
                return [Result(error=tables.within(file.entry.path), entries=entries, files=len(unit))]
            found.append((file.entry.path, tables))
        return self._from_tables(found, entries)

    def _from_tables(self, files: list[tuple[str, list[Table]]], entries: list[Entry]) -> list[Result]:
        path, tables = files[0]
        if self._plan.recipe.sample_key or not tables:
            results = [self.builder.files(files)]
        else:
            members = groupby(tables, lambda table: table.member)
            results = [self.builder.files([(path, list(own))]) for _, own in members]
        unfinished = [replace(result, position=Position(entries[0])) for result in results[:-1]]
        return [*unfinished, replace(results[-1], entries=entries, files=len(entries))]

    def bundle(self, sources: Listing | list[Source], sizes: Array, format: str) -> list[Result] | None:
        """Small files read and parsed in one call. None if that fails: `steps` then gives the error.

        ``sizes`` is the number of files in each unit.
        """
        plan, files = self._plan, None
        with suppress(DataError):
            files = read_bundle(sources)
        parsed = files and read_many(format, files, plan.reading, self.builder.aligner.rules)
        if not files or not parsed or not parsed[1].all():
            return None
        table, counts = parsed
        entries = _entries(sources, files.crc32s.tolist())
        paths = [entry.path for entry in entries]
        even = (counts == counts[0]).all() and (sizes == sizes[0]).all()
        if even or not plan.recipe.stacks:
            result = self.builder.bundle(table, counts, paths, int(sizes[0]))
            return [replace(result, entries=entries, files=len(entries))] if result else None
        apart = [(path, [own]) for path, own in zip(paths, _split(table, counts), strict=True)]
        return [
            result
            for start, stop in pairwise([0, *np.cumsum(sizes).tolist()])
            for result in self._from_tables(apart[start:stop], entries[start:stop])
        ]

    def results(self, unit: Sequence[Source]) -> Generator[Result]:
        """A unit's steps, run here and now."""
        with closing(self.steps(unit)) as steps:
            for step in steps:
                yield from step.run()
                del step

    def some_results(self, units: list[list[Source]]) -> tuple[list[Result], int]:
        """The results of as many units as can be handed over at once, and how many those are."""
        results: list[Result] = []
        nbytes = 0
        for number, unit in enumerate(units):
            before = len(results)
            for result in self.results(unit):
                results.append(result)
                nbytes += result.nbytes
                if nbytes > 4 * _HAND_OVER_BYTES and result.position and result.position.jobs:
                    return results[:before], number
            if nbytes > _HAND_OVER_BYTES:
                return results, number + 1
        return results, len(units)


class _File:
    """One reading of one source."""

    def __init__(self, source: Source, plan: Plan, builder: Builder, start: Position | None = None) -> None:
        self.entry = Entry(source.path, source.size, source.mtime_ns)
        self.format = ""
        #: Set by a job that met bad data, after which there is no point in reading on.
        self.failed = False
        self._source = source
        self._plan = plan
        self._builder = builder
        self._start = start or Position()

    def jobs(self) -> Generator[tuple[Job, Position]]:
        """Each job, and where the file stands after it. A read error is raised by one last job."""
        source, start, options = self._source, self._start, self._plan.reading
        try:
            if isinstance(source.origin, ViewOrigin):
                yield from ((job, Position(self.entry)) for job in source.origin.jobs(options))
                return
            with source.open(decompress=options.format != "bytes") as stream:
                self.format = detect_format(source, stream, options)
                rules = self._plan.rules_for(self.format, self._builder.aligner.rules)
                with closing(read_jobs(source, stream, self.format, options, rules, start.bookmark)) as jobs:
                    number = start.jobs
                    for job in jobs if start.bookmark else islice(jobs, start.jobs, None):
                        number += 1
                        crc32 = stream.prefix_crc32() if job.bookmark else UNKNOWN
                        yield job, Position(self.entry, number, stream.raw_position, crc32, job.bookmark)
                        del job
                        if self.failed:
                            return
                self.entry = self.entry._replace(crc32=stream.crc32())
        except DataError as error:
            yield Job(partial(_raise, error), 0), Position(self.entry)


class Tasks:
    """The tasks of a plan's listing, from the file ``first`` on and from ``start`` within it.

    They are cut by the sizes of the files alone, so that no byte of the store depends on the workers.
    """

    def __init__(
        self, plan: Plan, scheduler: Scheduler, first: int = 0, start: Position | None = None
    ) -> None:
        self.reader = Reader(plan)
        self._plan = plan
        self._scheduler = scheduler
        self._first = first
        self._start = start
        #: The highest ratio of decoded bytes to source bytes so far.
        self._expansion = 1.0
        self._gil_seconds = float("inf") if plan.transform else 0.0
        self._bundles_large: bool | None = None
        self._processes: Processes | None = None
        self._sendable = scheduler.workers > 1 and (plan.transform is None or plan.transform.is_portable)
        self._lock = threading.Lock()

    def alone(self) -> bool:
        """Whether tasks must be run one at a time, and by the calling thread."""
        if not self.reader.builder.aligner.settled:
            return True
        return self._plan.transform is not None and self._open_processes() is None

    def close(self) -> None:
        self._sendable = False
        if self._processes is not None:
            self._processes.close()

    def __iter__(self) -> Iterator[Task[list[Result]]]:
        plan, done = self._plan, self._first
        for start, stop in plan.kept.runs(done) if plan.kept else ():
            assert plan.kept is not None
            yield from self._read(done, start)
            yield Task(plan.kept.steps(start, stop, plan.listing, plan.recipe, plan.labels))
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
        if bundles and nbytes > len(sources) * _SMALL_FILE_BYTES:
            bundles = loads_whole(format) and self._can_bundle_large(sources, sizes, format)
        steps = self._measured(self._small_files(sources, sizes, format if bundles else None), nbytes)
        return Task(steps, decoded if whole or bundles else min(decoded, 2 * _HAND_OVER_BYTES), slow=True)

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
            yield _done(bundled)
            return
        remaining = iter(sources)
        units = [list(islice(remaining, size)) for size in sizes.tolist()]
        while units and (results := self._in_process(units)) and results[1]:
            yield _done(results[0])
            del units[: results[1]]
        held: list[Result] = []
        nbytes, began = 0, time.thread_time()
        for result in (result for unit in units for result in self.reader.results(unit)):
            held.append(result)
            nbytes += result.nbytes
            del result
            if nbytes > _HAND_OVER_BYTES:
                yield _done(held)
                held, nbytes, began = [], 0, time.thread_time()
        if any(result.holds_gil for result in held):
            self._gil_seconds += time.thread_time() - began
        yield _done(held)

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


class Numbering:
    """Counts the lines and rows of results, as they come in order, from the start of their file."""

    def __init__(self, start: Position | None = None) -> None:
        self._at = start or Position()

    def __call__(self, result: Result) -> Iterator[Result]:
        """The result with its numbers, and before it the record of an HDF5 group that has ended."""
        if result.copied:
            yield result
            return
        at, rows = self._at, result.rows
        source = result.position.source if result.position else (*result.entries[-1:], at.source)[0]
        lines, done = at.lines, at.rows
        if at.member not in (None, result.member) and result.error is None:
            yield Result(entries=self.open_entries()[:1])
            done = 0
        if result.error is not None:
            result.error.within(source.path, lines=lines, rows=done)
        elif lines or done:
            result = replace(result, rows=rows.after(lines, done)) if rows.paths else result
        if result.files:
            self._at = Position()
            if result.member is not None:
                result = replace(result, entries=[_member_entry(source, result.member), *result.entries])
        else:
            lines, done = lines + result.lines, done + len(rows) + len(rows.skipped)
            self._at = replace(
                result.position or Position(source), lines=lines, rows=done, member=result.member
            )
            result = replace(result, position=self._at) if result.position else result
        yield result

    def open_entries(self) -> list[Entry]:
        """The records of the HDF5 group, if any, and of the file that are under way."""
        at = self._at
        return [at.source] if at.member is None else [_member_entry(at.source, at.member), at.source]


def first_tables(plan: Plan, builder: Builder, source: Source) -> Generator[Table]:
    """A source's tables, up to its first fault."""
    with closing(_File(source, plan, builder).jobs()) as jobs, suppress(DataError):
        for job, _ in jobs:
            yield job.run()


def first_rules(plan: Plan) -> Rules | None:
    """The rules that a run begins with: the plan's own, or else those of its first table with rows."""
    aligner = (builder := Builder(plan)).aligner
    for source in plan.listing:
        if aligner.settled:
            break
        with closing(first_tables(plan, builder, source)) as tables:
            for table in tables:
                with suppress(DataError, Outgrown):  # the run reports errors
                    aligner.choose_fields([table], source.path)
                if aligner.settled:
                    break
    return aligner.rules


def _member_entry(source: Entry, member: str) -> Entry:
    return Entry(member_path(source.path, member), role=Role.GROUP)


def _done(results: list[Result]) -> Step[list[Result]]:
    return Step.done(results, sum(result.nbytes for result in results))


def _raise(error: DataError) -> Table:
    raise error


def _run_all(*jobs: Iterable[tuple[Job, Position]]) -> list[Table] | DataError:
    """Every table of a file, or its first error."""
    tables: list[Table] = []
    try:
        for job, _ in (each for part in jobs for each in part):
            tables.append(job.run())
    except DataError as error:
        rows = sum(table.rows + len(table.skipped) for table in tables)
        return error.within("", lines=sum(table.lines for table in tables), rows=rows)
    return tables


def _entries(sources: Listing | list[Source], crc32s: list[int]) -> list[Entry]:
    if isinstance(sources, Listing):
        return list(map(Entry, sources.path_list(), sources.sizes.tolist(), sources.mtimes.tolist(), crc32s))
    return [Entry(s.path, s.size, s.mtime_ns, crc32) for s, crc32 in zip(sources, crc32s, strict=True)]


def _split(table: Table, counts: Array) -> Iterator[Table]:
    """A bundle's table as one table for each file."""
    for start, stop in pairwise([0, *np.cumsum(counts).tolist()]):
        yield replace(
            table,
            rows=stop - start,
            grid=None if table.grid is None else table.grid[start:stop],
            others={position: values[start:stop] for position, values in table.others.items()},
            lines=0,
            line_numbers=None,
        )
