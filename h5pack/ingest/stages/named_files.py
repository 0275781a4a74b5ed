"""``--dtype photo=image`` on a column of paths: putting the files in the place of their names."""

from __future__ import annotations

import os
from bisect import bisect_left
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from h5pack.errors import DataError
from h5pack.files.urls import is_url
from h5pack.formats.table import BLOCK_BYTES
from h5pack.ingest.fields.cast import change_field, is_path_field, read_named_files
from h5pack.ingest.plan import Plan
from h5pack.ingest.rows import Position, Result, Rows
from h5pack.scheduler import Scheduler

_MAX_ROWS = 256
_OUTSIDE = "it lies outside the table's folder; name a folder that holds it with --root"


def with_named_files(
    results: Generator[Result], plan: Plan, scheduler: Scheduler | None = None
) -> Generator[Result]:
    """Numbered results, with files for paths. A short table can name many GB, so it comes in pieces."""
    with closing(results):
        for result in results:
            if names := [name for name in result.rows.block if is_path_field(result.rows, name)]:
                jobs = (
                    (partial(_load, piece, names, plan), size) for piece, size in _pieces(result, names, plan)
                )
                yield from scheduler.in_order(jobs) if scheduler else (job() for job, _ in jobs)
            else:
                yield result
            del result


def _pieces(result: Result, names: list[str], plan: Plan) -> Iterator[tuple[Result, int]]:
    """The result in runs of rows whose files fill about a block, each with the size of those files."""
    rows, start, nbytes, skips = result.rows, 0, 0, 0
    source = result.position.source if result.position else result.entries[-1]
    folders, skipped = _folders(rows, plan), sorted(rows.skipped, key=lambda error: error.row or 0)
    for stop, paths in enumerate(zip(*(rows.block[name].tolist() for name in names), strict=True), 1):
        for path in filter(None, paths):
            with suppress(OSError, ValueError):  # `_load` reports it
                nbytes += os.path.getsize(_seek(folders, path))
        if stop == len(rows):
            yield replace(result, rows=_between(rows, start, stop, skipped[skips:])), nbytes
        elif nbytes >= BLOCK_BYTES or stop - start >= _MAX_ROWS:
            following = rows.segments.origins(np.array([stop])).item(1)
            first, skips = skips, bisect_left(skipped, following, key=lambda error: error.row or 0)
            own = _between(rows, start, stop, skipped[first:skips])
            yield Result(own, notes=result.notes, rules=result.rules, position=Position(source)), nbytes
            start, nbytes = stop, 0


def _between(rows: Rows, start: int, stop: int, skipped: list[DataError]) -> Rows:
    return replace(
        rows,
        block={name: values[start:stop] for name, values in rows.block.items()},
        segments=rows.segments.between(start, stop),
        line_numbers=None if rows.line_numbers is None else rows.line_numbers[start:stop],
        skipped=tuple(skipped),
    )


def _load(piece: Result, names: list[str], plan: Plan) -> Result:
    rows, find = piece.rows, partial(_find, _folders(piece.rows, plan))
    try:
        for name in names:
            read = partial(read_named_files, name=name, target=str(rows.headings[name].target), find=find)
            rows = change_field(rows, name, read, skip_bad_rows=plan.reading.skip_bad_rows)
    except DataError as error:
        return replace(piece, rows=Rows(), error=rows.locate(error))
    return replace(piece, rows=rows)


def _folders(rows: Rows, plan: Plan) -> list[str]:
    """Where the files may be: the table's folder if it is a local one, and ``--root``."""
    own = os.path.dirname(rows.paths[0]) or "."
    folders = [own] if os.path.isdir(own) and not is_url(rows.paths[0]) else []
    return list(map(os.path.realpath, [*folders, *filter(None, [plan.recipe.root])]))


def _seek(folders: list[str], path: str) -> str:
    """The path from the first folder that has such a file. A table made on Windows may have backslashes."""
    spellings = dict.fromkeys([path, path.replace("\\", "/")])
    places = [os.path.join(folder, each) for each in spellings for folder in folders] or [path]
    server = os.path.splitdrive(places[0])[0].replace("/", "\\").lower()
    # Windows would log in to a server just to see whether the file is there.
    if server.startswith("\\") and all(server != os.path.splitdrive(each)[0].lower() for each in folders):
        raise DataError(_OUTSIDE)
    return next(filter(os.path.exists, places), places[0])


def _find(folders: list[str], path: str) -> str:
    """The file that a cell names. A table from elsewhere must not draw private files into the store."""
    found = os.path.realpath(_seek(folders, path))
    if not any(map(Path(found).is_relative_to, folders)):
        raise DataError(_OUTSIDE)
    if not os.path.isfile(found):
        raise DataError(f"there is no such file in {' or '.join(folders)}")
    return found
