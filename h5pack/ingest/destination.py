"""What is at the output already, and so which kind of transaction may write there."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from typing import Any

import numpy as np

from h5pack import system
from h5pack.errors import DataError, StoreError, UsageError, quote_some
from h5pack.files.archives import ARCHIVE_SUFFIXES
from h5pack.files.listing import Listing
from h5pack.files.names import Glob, format_suffix, is_glob, split_glob
from h5pack.files.urls import is_url, redact, url_name
from h5pack.formats.registry import SUFFIXES
from h5pack.ingest.options import Options
from h5pack.storage.existing import Existing, inspect, is_hdf5
from h5pack.storage.journal import remove_journal
from h5pack.storage.locks import OutputLock, try_lock
from h5pack.storage.write.output import Keep, Output
from h5pack.system import NOT_IN_NAMES, spell
from h5pack.units import parse_size

_SAME_SCHEMES = {"s3a": "s3://", "gcs": "gs://", "abfs": "az://", "file": "", "local": ""}
_WORK_SUFFIXES = (".partial", ".runs", ".rows", ".values", ".values.partial")
#: What may lie beside an output while it is written.
SIDE_SUFFIXES = (".lock", ".parts", ".journal", ".partial.journal", ".runs.journal", *_WORK_SUFFIXES)


class OutputExists(StoreError):
    """There is a store at the output, and no flag says what to do with it."""


def group_path(group: str | None) -> str:
    """The absolute path of a group, however it was spelled."""
    names = [name for name in (group or "").split("/") if name not in ("", ".")]
    if "_h5pack" in names or "\0" in (group or ""):
        raise UsageError(f"{group!r} cannot be the name of a group")
    return "/" + "/".join(names)


class Destination:
    """The file and group that a store is written to. It holds ``OUT.lock`` until it is closed.

    A store that is there already is refused, unless it is to be overwritten, appended to or synced.
    """

    def __init__(
        self,
        path: str,
        group: str | None,
        *,
        overwrite: bool = False,
        append: bool = False,
        sync: bool = False,
        url: str | None = None,
    ) -> None:
        if path.endswith("/"):
            raise _names_folder(path)
        if odd := set(os.path.basename(path)).intersection(NOT_IN_NAMES):
            raise StoreError(f"{path}: a file's name cannot hold {min(odd)} here; --to-group names a group")
        if overwrite and append:
            raise UsageError("--overwrite and --append exclude each other")
        self.name = path
        self.path = system.real_path(path)  # a link keeps pointing at the store
        #: Where the store ends up: there, or at the URL that it is uploaded to.
        self._target = _place(url) if url else self.path
        self.group = group_path(group)
        self._overwrite = overwrite
        self._append = append
        #: What this run has opened of the file that it will replace. It is closed just before that.
        self.readers = ExitStack()
        self._is_replaceable = False
        if os.path.exists(self.path) and not os.path.isfile(self.path):
            raise StoreError(f"{path} is not a regular file; give the name of a file, such as train.h5")
        self._lock = OutputLock(self.path, path)
        try:
            #: What the group holds now. None if there is no file, or all of it is to be replaced.
            self.existing = self._inspect(update=append or sync)
        except BaseException:
            self.close()
            raise

    @property
    def place(self) -> str:
        return self.name if self.group == "/" else f"group {self.group} of {self.name}"

    def _inspect(self, *, update: bool) -> Existing | None:
        if not os.path.exists(self.path) or not os.path.getsize(self.path):  # as `mktemp` leaves it
            return None
        hdf5 = is_hdf5(self.path)
        if not hdf5 and _names_data(self.name):
            raise StoreError(f"{self.name} is a data file and no store; is the name after -o missing?")
        if self._overwrite and self.group == "/":
            return None
        if not hdf5:
            raise StoreError(f"{self.name} exists and is not an HDF5 file; --overwrite alone replaces it")
        exists = f"{self.place} exists; --overwrite replaces it, and convert's --append or --sync updates it"
        try:
            existing = inspect(self.name, self.group, with_ledger=update)
        except StoreError:
            if self.group == "/" and not update:  # it is damaged or busy, but that is beside the point
                raise OutputExists(exists) from None
            raise
        if existing.occupied and existing.manifest is None and not self._overwrite:
            raise StoreError(
                f"{self.place} exists and is not an h5pack store; --to-group names a store or a new group; "
                f"--overwrite would delete {quote_some(existing.contents, 12)}"
            )
        if (existing.occupied or self.group == "/") and not (self._overwrite or update):
            raise OutputExists(exists)
        return existing

    @property
    def store(self) -> Existing | None:
        """The store that is there, unless it is to be overwritten."""
        return self.existing if self.existing and self.existing.manifest and not self._overwrite else None

    @property
    def attributes(self) -> dict[str, dict[str, Any]]:
        """The attributes that other programs gave to the fields of the store that is being updated."""
        return self.store.attributes if self.store else {}

    @property
    def appended(self) -> Existing | None:
        """The store that rows are being appended to."""
        store = self.store if self._append else None
        if store and store.manifest and store.manifest.shuffle_seed is not None:
            raise StoreError(
                f"{self.place} is shuffled, so nothing can be appended; convert all sources again"
            )
        return store

    @property
    def replaces_foreign_file(self) -> bool:
        """Whether ``--overwrite`` would replace an HDF5 file that holds data but no store."""
        if self.existing is not None or not os.path.exists(self.path):
            return False
        with suppress(StoreError):  # a damaged store
            found = inspect(self.path, "/")
            return found.occupied and not found.holds_store
        return False

    def refuse_inputs(self, listing: Listing, others: Iterable[str] = ()) -> None:
        """Raise if the output is one of these sources or other input files."""
        target = self._target
        if is_url(target):
            same = (
                path for path in chain(others, listing.paths()) if is_url(path) and _place(path) == target
            )
        elif os.path.exists(target):
            alike = listing.take(np.flatnonzero(listing.sizes == os.path.getsize(target))).paths()
            places = map(_place, (*alike, *others))
            same = (path for path in places if os.path.exists(path) and os.path.samefile(path, target))
        else:
            return
        for path in same:
            raise DataError("it is both a source and the output; write to another file", path=redact(path))

    def open(self, *, in_place: bool) -> Output:
        """Begin the transaction. With ``in_place`` an existing store grows; otherwise it is replaced."""
        if self.existing is not None and (in_place or not self.existing.occupied):
            return Output(self.path, self.group, work=None)
        self.check_replaceable()
        return Output(
            self.path, self.group, work=f"{self.path}.partial", keep=self._kept, readers=self.readers
        )

    def check_replaceable(self) -> None:
        """Refuse now what Windows would refuse at the end. It must be called before `readers` are opened."""
        if not self._is_replaceable:
            try:
                system.check_replaceable(self.path)
            except OSError as error:
                raise StoreError(f"{self.name} cannot be written: {error.strerror}") from error
            self._is_replaceable = True

    @property
    def _kept(self) -> Keep:
        if self.existing is None or (self.group == "/" and not self.existing.extras):
            return "nothing"
        return "other groups" if self._overwrite else "all but the store"

    def open_scratch(self) -> Output:
        """A file beside the output that is never published."""
        self.check_replaceable()
        return Output(self.path, "/", work=f"{self.path}.runs")

    def is_free(self) -> bool:
        """Whether the file may be written, and no reader has it open."""
        with suppress(OSError), open(self.path, "r+b") as file:
            return try_lock(file.fileno(), exclusive=True) is not False
        return False

    def leave_unchanged(self) -> None:
        """End a run that had nothing to write: clean up, and touch the file for `make` unless it is open."""
        self.sweep()
        if self.is_free():
            os.utime(self.path)

    def sweep(self) -> None:
        """Remove what earlier, abandoned runs left beside the output."""
        for work in (self.path + suffix for suffix in _WORK_SUFFIXES):
            with suppress(FileNotFoundError):
                os.unlink(work)
            remove_journal(work)

    def close(self) -> None:
        self.readers.close()
        self._lock.release()

    def __enter__(self) -> Destination:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _names_folder(path: str) -> StoreError:
    return StoreError(f"{path} names a folder; give the name of a file, such as {path}train.h5")


def _names_data(path: str) -> bool:
    """Whether a name has the ending of an archive, or of a source format other than HDF5."""
    return format_suffix(path) in ARCHIVE_SUFFIXES or SUFFIXES.get(format_suffix(path), "hdf5") != "hdf5"


def _place(path: str) -> str:
    """One spelling for all URLs of a file."""
    if not is_url(path):
        return path
    scheme, _, rest = url_name(path).partition("://")
    return spell(_SAME_SCHEMES.get(scheme, f"{scheme}://") + rest)


def _would_find(source: str, place: str) -> bool:
    """Whether a file lies in the folder or glob that a source names."""
    root, pattern = split_glob(source) if is_glob(source) else (source.rstrip("/") + "/", "")
    return place.startswith(root) and Glob(pattern).matches(place.removeprefix(root))


def _refuse_remote_data(options: Options) -> None:
    """Raise if ``--overwrite`` would replace a file that is no store, and that is or looks like a source."""
    from h5pack.files import remote

    url, is_data = options.output, _names_data(redact(options.output))
    is_found = any(_would_find(_place(redact(source)), _place(url)) for source in options.sources)
    if (is_data or is_found) and remote.exists(url):
        with suppress(StoreError):  # it is no HDF5 file, or a damaged one
            is_data = not inspect(url, "/").holds_store
        if is_data:
            raise StoreError(f"{redact(url)} is a data file and no store; write to another file")


@contextmanager
def open_destination(options: Options) -> Iterator[Destination]:
    """Lock the output. A remote one is built in the working folder, and uploaded when the block ends."""
    path, is_remote = options.output, is_url(options.output)
    if is_remote:
        from h5pack.files import remote

        if options.append or options.sync or options.to_group:
            raise UsageError(
                "a remote output is uploaded whole, so it takes no --append, --sync or --to-group"
            )
        if redact(path).endswith("/"):
            raise _names_folder(redact(path))
        if options.overwrite:
            _refuse_remote_data(options)
        elif remote.exists(path):
            raise OutputExists(f"{redact(path)} exists; --overwrite replaces it")
        path = f".{os.path.basename(redact(path))}.upload"
    modes = {"overwrite": options.overwrite or is_remote, "append": options.append, "sync": options.sync}
    with Destination(
        path, options.to_group, url=options.output if is_remote else None, **modes
    ) as destination:
        try:
            yield destination
        except OSError as error:
            failure = StoreError(f"{error.filename or path}: {error.strerror or error}")
            vars(failure).update(vars(error))  # its notes
            raise failure from error
        if is_remote and not options.dry_run:
            try:
                remote.upload(destination.path, options.output, parse_size(options.memory, "--memory"))
            except Exception as error:
                raise StoreError(f"{error}; the finished store is at {destination.path}") from None
            os.unlink(destination.path)
