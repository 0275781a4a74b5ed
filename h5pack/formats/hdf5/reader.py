"""An HDF5 file as jobs: which of its groups are read, and how long the file stays open."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice

from h5pack.errors import DataError, StoreError, UsageError
from h5pack.files.seeking import local_file
from h5pack.files.source import Source, Stream
from h5pack.formats.hdf5.groups import plan_groups, plan_store
from h5pack.formats.hdf5.rows import Reading, is_frame, stands_alone
from h5pack.formats.netcdf import netcdf_jobs
from h5pack.formats.options import ReadOptions
from h5pack.formats.rules import Rules
from h5pack.formats.table import Job, Table
from h5pack.formats.variables import GroupPlan
from h5pack.storage.read.catalog import fit_cache
from h5pack.storage.read.handle import OpenFile
from h5pack.storage.read.nodes import Node, browse, is_hdf5, split_steps
from h5pack.system import shell_word


def read_hdf5(source: Source, stream: Stream, options: ReadOptions, rules: Rules | None) -> Iterator[Job]:
    with local_file(source, stream) as path:
        if not is_hdf5(path):
            raise DataError("this is not an HDF5 file")
        shared = _SharedFile(path, source.path)
        with shared.use() as file:
            with browse(file) as root:
                reading = None if _is_netcdf(root, options) else Reading(options, rules)
                plans = _plan(root, reading) if reading else []
            file.cache = file.cache or fit_cache(reading.datasets if reading else ())
            for plan in plans:
                for rows in plan.runs():
                    read: Callable[[], Table] = partial(_read, source, shared, plan, rows)
                    if path != source.path:  # the copy goes when this generator does, and a job may run later
                        read = partial(replace, read())
                    yield Job(read, (rows.stop - rows.start) * plan.row_bytes)
        if reading is None:
            yield from netcdf_jobs(source, path, options)


def _is_netcdf(root: Node, options: ReadOptions) -> bool:
    """Whether to read a file as netCDF. A store that was added to such a file is read as a store."""
    return root.is_netcdf and not any(node.is_store for node in root.match(split_steps(options.from_group)))


def _read(source: Source, shared: _SharedFile, plan: GroupPlan, rows: slice) -> Table:
    with shared.use():
        table = plan.job(rows).run()
    source.check_unchanged()
    return table


class _FileError(DataError):
    """An error of the storage layer, whose text names the file already."""

    def __str__(self) -> str:
        return self.problem


class _SharedFile:
    """A file that is open, and locked, only while its reader or one of its jobs is at work."""

    def __init__(self, path: str, shown: str) -> None:
        try:
            self._file = OpenFile(path)
        except StoreError as error:
            raise _FileError(str(error)) from error
        self._file.path = shown
        self._lock = threading.Lock()
        self._users = 0

    @contextmanager
    def use(self) -> Iterator[OpenFile]:
        try:
            with self._lock:
                self._users += 1
                self._file.check()  # opens it again for a job that comes after the last user has left
            yield self._file
        except (StoreError, UsageError) as error:
            raise _FileError(str(error)) from error
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._file.release()


def _plan(root: Node, reading: Reading) -> list[GroupPlan]:
    """A plan for each match of ``--from-group``, in natural order."""
    pattern = reading.options.from_group
    steps = split_steps(pattern)
    matches = root.match(steps)
    if not steps and not root.is_store:
        held = [leaf for _, leaf in islice(root.leaves(stands_alone), 2)]
        if len(held) == 1 and is_frame(held[0]):
            matches = iter(held)

    # Nodes are not kept, as each holds an HDF5 object open, and there may be 100,000.
    paths = dict.fromkeys(node.path for node in matches)
    whole: dict[str, GroupPlan] = {}
    groups: list[str] = []
    frame: tuple[str, ...] = ()
    for path in paths:
        if path.startswith(frame):  # ** goes on into the groups where pandas keeps categories and indexes
            continue
        node = root[path]
        if node.is_store:
            whole[path] = plan_store(node, reading, paths)
        elif is_frame(node):
            from h5pack.formats.hdf5.frames import plan_frame  # it imports pandas

            whole[path], frame = plan_frame(node, reading), (f"{path}/meta", f"{path}/_i_table")
        else:
            groups.append(path)
    if whole and (reading.options.rows_like or reading.options.attr):
        raise DataError(
            f"{next(iter(whole))} is a store or a DataFrame, whose rows line up and take no attributes"
        )
    plans = whole | plan_groups((root[path] for path in groups), reading, paths)
    if not plans:
        raise DataError(root.advise_groups("no datasets", pattern, stands_alone, _spell_group))
    return [plans[path] for path in paths if path in plans]


def _spell_group(pattern: str) -> str:
    return f"--from-group {shell_word(pattern)}"
