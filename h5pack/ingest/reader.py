"""Reading the files of a task, and making results of their tables."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import groupby, islice, pairwise, repeat

import numpy as np

from h5pack.errors import DataError
from h5pack.files.bundle import read_bundle
from h5pack.files.listing import Listing
from h5pack.files.source import Source
from h5pack.formats.registry import detect_format, read_jobs, read_many
from h5pack.formats.table import BLOCK_BYTES, Job, Table
from h5pack.ingest.build import Builder
from h5pack.ingest.identity import entry_of
from h5pack.ingest.joins.attach import Attachments
from h5pack.ingest.plan import Plan
from h5pack.ingest.rows import Position, Result, Steps
from h5pack.ingest.stores import ViewOrigin
from h5pack.scheduler import Step
from h5pack.schema import Array
from h5pack.storage.ledger import UNKNOWN, Entry, Role

#: A run of small files hands its results over once they hold this much.
HAND_OVER_BYTES = 2 * BLOCK_BYTES


class Reader:
    """Turns sources into steps. It can be sent to another process.

    A unit is what gives rows by itself: one file, or the files of one sample.
    """

    def __init__(self, plan: Plan) -> None:
        self.builder = Builder(plan)
        self._plan = plan
        #: Attached rows that go by position, for the transform. While they are set, units must come in order.
        self.attached: Attachments | None = None

    def steps(self, unit: Sequence[Source], start: Position | None = None) -> Steps:
        """A step for each table of a unit or, where its tables must be seen together, one for them all."""
        plan, source = self._plan, unit[0]
        if plan.transform or plan.recipe.sample_key:
            yield finished_step(self._whole(unit))
            return
        file = _File(source, plan, self.builder, start)
        with closing(file.jobs()) as jobs:
            for job, position in jobs:
                if plan.recipe.stacks and file.format != "pickle":  # there, each object is a row
                    yield finished_step(self._whole(unit, [(file, _run_all([(job, position)], jobs))]))
                    return
                yield Step(partial(self._build, file, job, position), job.nbytes)
                del job  # it may hold a whole pickle, which must go before the next is loaded
        yield finished_step([Result(entries=[file.entry], files=1)])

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
        members = [[(path, list(own))] for _, own in groupby(tables, lambda table: table.member)]
        with self._attachments(path) as attached:
            if members and not self._plan.recipe.sample_key:
                results = [self.builder.files(each, attached) for each in members]
            else:
                results = [self.builder.files(files)]
            failed = any(each.error or each.outgrown for each in results)
            if attached and attached is not self.attached and not failed:  # they were for this file alone
                attached.refuse_rest()
        unfinished = [replace(result, position=Position(entries[0])) for result in results[:-1]]
        return [*unfinished, replace(results[-1], entries=entries, files=len(entries))]

    def _attachments(self, path: str) -> AbstractContextManager[Attachments | None]:
        """The attached rows for the transform of one file. Its partners are read here and now."""
        plan = self._plan
        if self.attached or not plan.transform_gets_attached:
            return nullcontext(self.attached)
        partners = {name: each.partners_of([path]) for name, each in plan.joins.attached.items()}
        plan = replace(plan, listing=plan.listing[:0]).with_attached(partners)
        return closing(Attachments(plan, read_here))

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
                if nbytes > 4 * HAND_OVER_BYTES and result.position and result.position.jobs:
                    return results[:before], number
            if nbytes > HAND_OVER_BYTES:
                return results, number + 1
        return results, len(units)


class _File:
    """One reading of one source."""

    def __init__(self, source: Source, plan: Plan, builder: Builder, start: Position | None = None) -> None:
        self.entry = entry_of(source)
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


def read_here(plan: Plan) -> Generator[Result]:
    """The results of a plan's files, read one by one in this thread."""
    reader = Reader(plan)
    return (result for source in plan.listing for result in reader.results([source]))


def first_tables(plan: Plan, builder: Builder, source: Source) -> Generator[Table]:
    """A source's tables, up to its first fault."""
    with closing(_File(source, plan, builder).jobs()) as jobs, suppress(DataError):
        for job, _ in jobs:
            yield job.run()


def finished_step(results: list[Result]) -> Step[list[Result]]:
    """A step that only hands these results over."""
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
        rows = sum(table.numbered_rows for table in tables)
        return error.within("", lines=sum(table.lines for table in tables), rows=rows)
    return tables


def _entries(sources: Listing | list[Source], crc32s: list[int]) -> list[Entry]:
    if isinstance(sources, Listing):
        facts = sources.sizes.tolist(), sources.mtimes.tolist(), crc32s, repeat(Role.ROWS)
        return list(map(Entry, sources.path_list(), *facts, sources.stamps.tolist()))
    return list(map(entry_of, sources, crc32s))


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
