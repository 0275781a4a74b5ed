"""HDF5 files as sources: whatever `h5pack.open` reads."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from math import inf

from h5pack.errors import DataError, StoreError, UsageError
from h5pack.files.seeking import is_member
from h5pack.files.source import Source, Stream
from h5pack.formats.options import ReadOptions
from h5pack.formats.rules import Rules
from h5pack.formats.table import BLOCK_BYTES, Job, Table
from h5pack.reading.blocks import members, read_block, scan, schema_of
from h5pack.reading.opening import open as open_store
from h5pack.reading.scanning import row_bytes
from h5pack.reading.store import Store
from h5pack.storage.read import survey

#: The most that is read at once so as to decode tall chunks only once. Taller ones are decoded again.
MAX_BAND_BYTES = 128 << 20

_IN_MEMORY_FOLDER = "/dev/shm"
# The reader's advice names keywords of `h5pack.open`, and is given here with flags.
_FLAGS = {
    "group= (on the command line, --group or --from-group)": "--from-group",
    "name those that do with fields=": "--drop those that do not",
    "choose fields that every match has with fields=": "--drop what some matches lack",
    "choose others with fields=, group= or axis=": "change --drop, --from-group or --axis",
    "fields=": "--drop",
    "group=": "--from-group ",
    "axis=": "--axis ",
}


class _Opened:
    """A source's open store. Jobs outlive the reader, so it is closed when the last of them has gone."""

    def __init__(self, source: Source, stream: Stream, options: ReadOptions) -> None:
        with ExitStack() as stack:
            self.path = _local_path(source, stream, stack)
            with self.in_flag_terms():
                self.store, self.unopened = _open(self.path, options)
            stack.callback(self.store.close)
            weakref.finalize(self, _release, stack.pop_all(), os.getpid())

    @contextmanager
    def in_flag_terms(self) -> Iterator[None]:
        try:
            yield
        except (StoreError, UsageError) as error:
            text = str(error).removeprefix(self.path)
            text = text[1:] if text.startswith(":") else f"it{text}" if text.startswith(" ") else text
            for keyword, flag in _FLAGS.items():
                text = text.replace(keyword, flag)
            raise DataError(" ".join(text.split())) from None


def _release(resources: ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must leave its parent's scratch file alone
        resources.close()


def _local_path(source: Source, stream: Stream, stack: ExitStack) -> str:
    """HDF5 reads only files, so any other source is copied to one."""
    if source.is_local and not stream.compressed:
        return source.path
    folder = _IN_MEMORY_FOLDER if is_member(source) else None
    if folder and not os.path.isdir(folder):
        raise DataError("an HDF5 file inside an archive cannot be read on this system; unpack it first")
    try:
        scratch = stack.enter_context(tempfile.NamedTemporaryFile(prefix="h5pack-", dir=folder))  # noqa: SIM115
        shutil.copyfileobj(stream, scratch, BLOCK_BYTES)
        scratch.flush()
    except OSError as error:
        where = folder or tempfile.gettempdir()
        raise DataError(
            f"it could not be copied to {where} ({error.strerror}); convert a plain local file"
        ) from None
    return scratch.name


def _open(path: str, options: ReadOptions) -> tuple[Store, tuple[str, ...]]:
    """The store, and the dropped datasets that it could only be opened without."""
    attempt = partial(open_store, path, group=options.from_group, axis=options.axis or 0)
    try:
        return attempt(), ()
    except (StoreError, UsageError):
        names = _dataset_names(path, options.from_group)
        dropped = tuple(names[n] for n, target in options.declared(names).items() if target is None)
        if not 0 < len(dropped) < len(names):
            raise
    return attempt(fields=[name for name in names if name not in dropped]), dropped


def _dataset_names(path: str, pattern: str | None) -> tuple[str, ...]:
    steps = [step for step in (pattern or "").split("/") if step]
    with survey.opened(path) as file:
        datasets, _, _ = survey.list_datasets(file, None if "**" in steps else pattern, inf)
    direct = (each for each in datasets if "**" in steps or each.path.count("/") == len(steps) + 1)
    return tuple(dict.fromkeys(each.path.rpartition("/")[2] for each in direct if each.shape))


def read_hdf5(source: Source, stream: Stream, options: ReadOptions, rules: Rules | None) -> Iterator[Job]:
    opened = _Opened(source, stream, options)
    with opened.in_flag_terms():
        for _, member, store in members(opened.store):
            if not len(store):
                continue
            schema = schema_of(store)
            names = (*(field.original or field.name for field in schema), *opened.unopened)
            dropped = {position for position, target in options.declared(names).items() if target is None}
            wanted = {n: field.name for n, field in enumerate(schema) if n not in dropped}
            labels = {names[n]: field.columns for n, field in enumerate(schema) if field.columns}
            blank = partial(Table, names, labels=labels, member=None if member == "/" else member)
            size = row_bytes(store._view)
            for rows in _runs(store, size):
                yield Job(partial(_read, opened, store, rows, wanted, blank), (rows.stop - rows.start) * size)


def _runs(store: Store, size: int) -> Iterator[slice]:
    """Runs of rows as small as a block, or else as tall as a chunk."""
    _, chunk_rows = store._view.files.chunk_around(0)
    if chunk_rows * size <= MAX_BAND_BYTES:
        return scan(store, max(BLOCK_BYTES, chunk_rows * size))
    step = max(1, MAX_BAND_BYTES // size)
    return (slice(start, min(start + step, len(store))) for start in range(0, len(store), step))


def _read(opened: _Opened, store: Store, rows: slice, wanted: dict[int, str], blank: partial[Table]) -> Table:
    with opened.in_flag_terms():
        block = read_block(store, rows, wanted.values())
    others = {position: block[name] for position, name in wanted.items()}
    return blank(rows.stop - rows.start, others, ends_object=rows.stop == len(store))
