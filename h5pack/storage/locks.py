"""File locks, taken as HDF5 takes them, so that h5pack and h5py respect each other's."""

from __future__ import annotations

import os
import socket
from contextlib import suppress

from h5pack import system
from h5pack.errors import StoreError
from h5pack.files.disks import find_mount

# With these options of NFS and Lustre, a lock is granted but other machines never learn of it.
_LOCAL_LOCKS = {"nolock", "local_lock=all", "local_lock=flock", "localflock"}


def try_lock(descriptor: int, *, exclusive: bool) -> bool | None:
    """True if the lock was taken, False if another holds it, None if the file system has no locks."""
    try:
        return system.lock(descriptor, exclusive=exclusive)
    except OSError:
        return None


def unlock_and_close(descriptor: int) -> None:
    system.unlock(descriptor)
    os.close(descriptor)


def open_side_file(path: str, flags: int = os.O_CREAT) -> int:
    """Open or create one of the files beside an output. A link of that name is removed, never followed."""
    with suppress(FileNotFoundError):
        if os.path.islink(path) or os.stat(path).st_nlink > 1:
            os.unlink(path)
    return system.open_descriptor(path, os.O_RDWR | flags)


class OutputLock:
    """The right to write one output, held on the file ``OUT.lock``.

    Where no lock reaches other machines, creating that file stands in for one. It names its holder, so
    the lock of a process that has died is taken over, but only on the same machine.
    """

    def __init__(self, output: str, name: str) -> None:
        """``name`` is what errors call the output."""
        self._path = f"{output}.lock"
        try:
            self._acquire(output)
        except OSError as error:
            reason = "its folder does not exist" if isinstance(error, FileNotFoundError) else error.strerror
            raise StoreError(f"{name} cannot be written: {reason}") from error

    def _acquire(self, output: str) -> None:
        while True:
            try:
                self._descriptor, new = open_side_file(self._path, os.O_CREAT | os.O_EXCL), True
            except FileExistsError:
                try:
                    self._descriptor, new = open_side_file(self._path, 0), False
                except FileNotFoundError:
                    continue
            if problem := self._take(new):
                os.close(self._descriptor)
                raise StoreError(f"{output} {problem}")
            with suppress(FileNotFoundError, PermissionError):  # the latter on Windows, until all close it
                if os.path.samestat(os.fstat(self._descriptor), os.stat(self._path)):
                    break
            os.close(self._descriptor)  # the last holder removed the file while this one waited

    def _take(self, new: bool) -> str | None:
        """Lock the open file and put this process's name in it, or say why it cannot be had."""
        locked = try_lock(self._descriptor, exclusive=True)
        if locked is False:
            return "is being written by another process; wait for it to finish"
        if locked and _LOCAL_LOCKS.isdisjoint(find_mount(self._descriptor).options):
            return None
        host, _, process = system.read_at(self._descriptor, 512, 0).decode(errors="replace").rpartition(" ")
        is_alive = not locked and (not process.isdigit() or system.is_running(int(process)))
        if not new and (host != socket.gethostname() or is_alive):
            return (
                f"is being written by another process, on {host or 'an unknown machine'}; wait for it to "
                f"finish or, if it has been killed, delete {self._path}"
            )
        system.resize(self._descriptor, 0)
        system.write_at(self._descriptor, f"{socket.gethostname()} {os.getpid()}".encode(), 0)
        os.fsync(self._descriptor)
        return None

    def release(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._path)
        unlock_and_close(self._descriptor)
