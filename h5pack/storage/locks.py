"""File locks, taken as HDF5 takes them, so that h5pack and h5py respect each other's."""

from __future__ import annotations

import errno
import fcntl
import os
import socket
from contextlib import suppress

from h5pack.errors import StoreError


def try_lock(descriptor: int, *, exclusive: bool) -> bool | None:
    """True if the lock was taken, False if another holds it, None if the file system has no locks."""
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except OSError as error:
        return False if error.errno in (errno.EAGAIN, errno.EACCES) else None
    return True


def unlock_and_close(descriptor: int) -> None:
    """Closing alone would leave the lock with any child that was forked meanwhile."""
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def open_side_file(path: str) -> int:
    """Open or create one of the files beside an output. A link of that name is removed, never followed."""
    with suppress(FileNotFoundError):
        if os.path.islink(path) or os.stat(path).st_nlink > 1:
            os.unlink(path)
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)


class OutputLock:
    """The right to write one output, held on the file ``OUT.lock``.

    Where the file system has no locks, the name of the holder in that file stands in for one. That stops
    a second writer on the same machine only: of another machine's process nothing can be known.
    """

    def __init__(self, output: str) -> None:
        self._path = f"{output}.lock"
        while True:
            self._descriptor = open_side_file(self._path)
            locked = try_lock(self._descriptor, exclusive=True)
            if locked is False or (locked is None and self._holder_lives()):
                os.close(self._descriptor)
                raise StoreError(f"{output} is being written by another process; wait for it to finish")
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(self._descriptor), os.stat(self._path)):
                    break
            os.close(self._descriptor)  # the last holder removed the file while this one waited
        if locked is None:
            os.ftruncate(self._descriptor, 0)
            os.pwrite(self._descriptor, f"{socket.gethostname()} {os.getpid()}".encode(), 0)

    def _holder_lives(self) -> bool:
        host, _, process = os.pread(self._descriptor, 512, 0).decode(errors="replace").rpartition(" ")
        if host != socket.gethostname() or not process.isdigit():
            return False
        try:
            os.kill(int(process), 0)
        except OSError as error:
            return isinstance(error, PermissionError)
        return True

    def release(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._path)
        unlock_and_close(self._descriptor)
