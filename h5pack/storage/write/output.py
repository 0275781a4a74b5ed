"""One transaction on an output file: it ends with the old contents or the new, whatever happens."""

from __future__ import annotations

import os
import shutil
from contextlib import ExitStack, suppress
from typing import Literal, TypeAlias

import h5py

from h5pack import system
from h5pack.errors import StoreError
from h5pack.storage import format as layout
from h5pack.storage.access import open_shared
from h5pack.storage.journal import (
    Journal,
    journal_path,
    load_journal,
    published_end,
    remove_journal,
)
from h5pack.storage.locks import open_side_file, try_lock, unlock_and_close
from h5pack.storage.write.safefile import SafeFile

Keep: TypeAlias = Literal["nothing", "other groups", "all but the store"]


class Output:
    """A group of an HDF5 file, open for writing.

    Either the file at ``path`` grows in place, or a ``work`` file is built beside it and then renamed.
    The work file starts empty, or as a copy of what it is to ``keep`` of ``path``.
    The caller holds the `OutputLock`. Its ``readers`` of ``path`` are closed before the renaming, which
    Windows would refuse.
    """

    def __init__(
        self,
        path: str,
        group: str,
        *,
        work: str | None,
        keep: Keep = "nothing",
        readers: ExitStack | None = None,
    ) -> None:
        self.path = path
        self._group = group
        self._work = work or path
        self._in_place = work is None
        self._keep = keep
        self._readers = readers or ExitStack()
        self._copy = keep != "nothing"
        self._h5: h5py.File | None = None
        self._file: SafeFile | None = None
        try:
            self._descriptor = open_side_file(work) if work else system.open_descriptor(path, os.O_RDWR)
        except OSError as error:
            raise StoreError(f"{path} cannot be written: {error.strerror}") from error
        if self._in_place and try_lock(self._descriptor, exclusive=True) is False:
            os.close(self._descriptor)
            raise StoreError(
                f"{path} is open in another program or in this one, so it cannot be changed in place; "
                "close it there, or write to another file"
            )
        # Lock other writers out of the original: their changes would be lost when the copy replaces it.
        self._original = open_shared(path) if self._copy else -1

    @property
    def file(self) -> SafeFile:
        assert self._file is not None
        return self._file

    @property
    def group(self) -> h5py.Group:
        """The group. Handles taken from it last until the next checkpoint."""
        return self._root.require_group(self._group)

    @property
    def _root(self) -> h5py.File:
        if self._h5 is None:
            if self.file.seek(0, os.SEEK_END):
                # Someone else's file may be newer than 1.8, but what is added to it need not be.
                self._h5 = h5py.File(self.file, "r+", libver=("v108", "latest"))
            else:
                self._h5 = h5py.File(self.file, "w", libver=("v108", "v108"))
        return self._h5

    @property
    def size(self) -> int:
        """How long the file is once all that was written has reached it."""
        return max(os.fstat(self._descriptor).st_size, self._file.size if self._file else 0)

    def start(self) -> None:
        """Begin afresh, dropping any checkpoint."""
        self._detach()
        end = self._roll_back()
        if self._copy:
            shutil.copyfile(self.path, self._work)
        self._file = SafeFile(self._work, self._descriptor, Journal(end, end, b"", {}))
        if self._copy:
            # Nothing of the copy needs keeping, so HDF5 may reuse the space of the group it deletes.
            self._file.truncate(published_end(self._descriptor))
            if self._keep == "other groups":
                del self._root[self._group]
            else:
                layout.delete_store(self.group, self.path)

    def resume(self) -> bool:
        """Go back to the last checkpoint. False if there is none, and then `start` must follow."""
        self._detach()
        state = load_journal(self._work, self._descriptor)
        if state is None or self._in_place != bool(state.floor):
            return False
        if self._copy and self._original_changed_ns() > os.fstat(self._descriptor).st_mtime_ns:
            return False  # publishing the copy would undo what has been done to the file since
        state.apply(self._descriptor)
        self._file = SafeFile(self._work, self._descriptor, state)
        try:
            self.group  # noqa: B018  (a work file that has been damaged since does not open)
        except (OSError, RuntimeError, KeyError, ValueError):
            return False
        return True

    def _original_changed_ns(self) -> int:
        return system.changed_ns(self.path, os.stat(self.path))

    def checkpoint(self, *, publish: bool = False) -> None:
        self._close_hdf5()
        self.file.checkpoint(publish=publish)

    def commit(self) -> None:
        # A work file that could be resumed stays so until it has been renamed.
        self.checkpoint(publish=self._in_place or not os.path.exists(journal_path(self._work)))
        if not self._in_place:
            with suppress(FileNotFoundError):
                shutil.copymode(self.path, self._work)
            self._readers.close()
            self._release_original()
            system.replace(self._work, self.path)
            remove_journal(self.path)
            remove_journal(self._work)
        self.close()

    def discard(self) -> None:
        """Leave nothing of this transaction, its checkpoint included. After `commit` it does nothing."""
        if self._descriptor < 0:
            return
        self._detach()
        self._roll_back()
        if not self._in_place:
            os.unlink(self._work)
        self.close()

    def close(self) -> None:
        """Stop, and leave the last checkpoint."""
        self._detach()
        if self._descriptor >= 0:
            unlock_and_close(self._descriptor)
            self._descriptor = -1
        self._release_original()

    def _release_original(self) -> None:
        if self._original >= 0:
            unlock_and_close(self._original)
            self._original = -1

    def _roll_back(self) -> int:
        """Cut the file back to what is published, and return its size."""
        journal = load_journal(self._work, self._descriptor)
        if self._in_place and journal is not None and not journal.floor:
            journal.apply(self._descriptor)  # a commit that has saved its journal must be completed
        remove_journal(self._work)
        end = published_end(self._descriptor) if self._in_place else 0
        if os.fstat(self._descriptor).st_size > end:
            system.resize(self._descriptor, end)
        return end

    def _close_hdf5(self) -> None:
        h5, self._h5 = self._h5, None
        if h5 is not None:
            h5.close()

    def _detach(self) -> None:
        with suppress(OSError, RuntimeError):  # what HDF5 had left to write is being dropped anyway
            self._close_hdf5()
        if self._file is not None:
            self._file.stop()
            self._file = None
