"""`h5pack.export`: a store's rows as a Parquet or Arrow file."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any

import pyarrow as pa

from h5pack import system
from h5pack.errors import StoreError, UsageError
from h5pack.files.names import ARROW_SUFFIXES, PARQUET_SUFFIXES
from h5pack.files.urls import is_url, redact
from h5pack.reading.arrow import ArrowRows
from h5pack.reading.store import Store
from h5pack.scheduler import Scheduler
from h5pack.storage.locks import OutputLock, open_side_file
from h5pack.units import KIB, MIB

_SAMPLE_VALUES = 20_000


def export(
    store: Store,
    output: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    progress: Callable[[int], object] = lambda rows: None,
) -> None:
    """Write a store or a view, with the columns of `Store.to_arrow`, to a ``.parquet`` or ``.arrow`` file.

    ``output`` is a path or a URL, and appears whole or not at all. ``progress`` gets the rows so far.
    """
    if not isinstance(store, Store):
        raise UsageError(f"export takes what h5pack.open gives, or a view of it, not {type(store).__name__}")
    output = system.spell(os.fspath(output))
    suffix = os.path.splitext(redact(output))[1].lower()
    if suffix not in PARQUET_SUFFIXES + ARROW_SUFFIXES:
        raise UsageError(f"{redact(output)} must end in .parquet or .arrow; `h5pack cat` prints CSV")
    rows, is_parquet = ArrowRows(store), suffix in PARQUET_SUFFIXES
    # Parquet's footer, which is held in memory, has an entry for each column of each row group.
    group_bytes = min(max(32 * MIB, 128 * KIB * len(rows.schema)), 256 * MIB)
    part_bytes = group_bytes if is_parquet else rows.batch_bytes

    def read(slices: list[slice]) -> Any:
        return pa.Table.from_batches(map(rows.batch, slices), rows.schema)

    slices, done = rows.slices(), 0
    parts = iter(lambda: list(islice(slices, part_bytes // rows.batch_bytes)), [])
    inputs = [member.file.path for member in store._view.files.members]
    with (
        whole_file(output, inputs, overwrite) as file,
        _parquet_writer(rows, file) if is_parquet else pa.ipc.new_file(file, rows.schema) as writer,
        # The scheduler holds a quarter of this: the part that is being written, and the next.
        Scheduler(memory=max(8 * part_bytes, 64 * MIB)) as scheduler,
        closing(scheduler.in_order((partial(read, part), part_bytes) for part in parts)) as tables,
    ):
        for table in tables:
            writer.write_table(table)
            progress(done := done + len(table))
            del table


def _parquet_writer(rows: ArrowRows, file: Any) -> Any:
    import pyarrow.parquet as pq

    # Trying a dictionary on each row group of distinct numbers would take three quarters of the time.
    first = rows.batch(next(rows.slices(), slice(0, 0)))
    repeating = []
    for path, values in zip(first.schema.names, first.columns, strict=True):
        while values.type.num_fields:
            path, values = f"{path}.list.element", values.flatten()
        sample = values[:_SAMPLE_VALUES]
        if pa.types.is_dictionary(values.type) or 2 * len(sample.unique()) <= len(sample):
            repeating.append(path)
    return pq.ParquetWriter(file, rows.schema, use_dictionary=repeating, write_page_checksum=True)


@contextmanager
def whole_file(output: str, inputs: list[str], overwrite: bool) -> Iterator[Any]:
    """A file that takes the place of ``output`` once it is complete."""
    name, is_remote = redact(output), is_url(output)
    if is_remote:
        from h5pack.files import remote
    path = system.real_path(os.path.basename(name) + ".upload" if is_remote else output)
    work = f"{path}.partial"
    for each in filter(os.path.exists, (path, work, f"{path}.lock")):
        if not os.path.isfile(each):
            raise StoreError(f"{each} is not a regular file; write to another name")
    if any(_same(one, other) for one in (name, work, f"{path}.lock") for other in inputs):
        raise StoreError(f"{name} is both the input and the output; write to another file")
    lock = OutputLock(path, name)
    try:
        if not overwrite and (remote.exists(output) if is_remote else _has_bytes(path)):
            raise StoreError(f"{name} exists; --overwrite replaces it")
        system.check_replaceable(path)
        os.close(open_side_file(work))
        with pa.OSFile(work, "wb") as file:  # Python's files would need the GIL for each write
            yield file
            os.fsync(file.fileno())
        if is_remote:
            remote.upload(work, output)
        else:
            with suppress(FileNotFoundError):
                shutil.copymode(path, work)
            system.replace(work, path)
    except OSError as error:
        # pyarrow's errors have a number and a long text of its own.
        reason = error.strerror if error.filename else os.strerror(error.errno) if error.errno else error
        raise StoreError(f"{name} cannot be written: {reason}") from error
    finally:
        with suppress(FileNotFoundError):
            os.unlink(work)
        lock.release()


def _same(one: str, other: str) -> bool:
    return one == other or (os.path.exists(one) and os.path.exists(other) and os.path.samefile(one, other))


def _has_bytes(path: str) -> bool:
    """An empty file, as `mktemp` leaves it, is not in the way."""
    return os.path.exists(path) and os.path.getsize(path) > 0
