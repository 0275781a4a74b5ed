"""What is at the output already, and so which kind of transaction may write there."""

from __future__ import annotations

import os
from contextlib import suppress
from types import TracebackType

from h5pack.errors import StoreError, UsageError
from h5pack.storage.existing import Existing, inspect
from h5pack.storage.journal import remove_journal
from h5pack.storage.locks import OutputLock
from h5pack.storage.write.output import Output

#: What may lie beside an output while it is written.
WORK_SUFFIXES = (".lock", ".partial", ".runs", ".parts", ".journal")


def group_path(group: str | None) -> str:
    names = [name for name in (group or "").split("/") if name not in ("", ".")]
    if "_h5pack" in names or "\0" in (group or ""):
        raise UsageError(f"{group!r} cannot be the name of a group")
    return "/" + "/".join(names)


class Destination:
    """The sole right to write a group of an output file, until it is closed."""

    def __init__(self, path: str, group: str | None, *, overwrite: bool, append: bool) -> None:
        if overwrite and append:
            raise UsageError("--overwrite and --append exclude each other")
        self.name = path
        self.path = os.path.realpath(path)  # a link keeps pointing at the store
        self.group = group_path(group)
        self._overwrite = overwrite
        if os.path.exists(self.path) and not os.path.isfile(self.path):
            raise StoreError(f"{path} is not a regular file; give the name of a file, such as train.h5")
        try:
            self._lock = OutputLock(self.path)
        except OSError as error:
            raise StoreError(f"{path} cannot be written: {error.strerror}") from error
        try:
            self.existing = self._inspect(append)
        except BaseException:
            self.close()
            raise

    def _inspect(self, append: bool) -> Existing | None:
        """What must be kept of the file, if anything."""
        if not os.path.exists(self.path) or (self._overwrite and self.group == "/"):
            return None
        if not os.path.getsize(self.path):
            return None  # as `mktemp` leaves it
        if self.group == "/" and not append:
            raise StoreError(f"{self.name} exists; --overwrite replaces it and --append adds to it")
        existing = inspect(self.name, self.group, with_ledger=append)
        place = self.name if self.group == "/" else f"group {self.group} of {self.name}"
        if existing.occupied and not (self._overwrite or append):
            raise StoreError(f"{place} exists; --overwrite replaces it and --append adds to it")
        if append and existing.occupied and existing.manifest is None:
            raise StoreError(
                f"{place} is not an h5pack store; name the store, or a new group, with --to-group"
            )
        if append and existing.manifest and existing.manifest.shuffle_seed is not None:
            raise StoreError(f"{place} is shuffled, so nothing can be appended; convert all sources again")
        return existing

    @property
    def appended(self) -> Existing | None:
        """The store that is being added to."""
        return self.existing if self.existing and self.existing.manifest and not self._overwrite else None

    def open(self) -> Output:
        if self.existing is not None and not (self._overwrite and self.existing.occupied):
            return Output(self.path, self.group, work=None)
        return Output(self.path, self.group, work=f"{self.path}.partial", copy=self.existing is not None)

    def open_scratch(self) -> Output:
        """A file beside the output that is never published."""
        return Output(self.path, "/", work=f"{self.path}.runs")

    def sweep(self) -> None:
        """Remove what earlier, abandoned runs left beside the output."""
        for work in (f"{self.path}.partial", f"{self.path}.runs"):
            remove_journal(work)
            with suppress(FileNotFoundError):
                os.unlink(work)

    def close(self) -> None:
        self._lock.release()

    def __enter__(self) -> Destination:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()
