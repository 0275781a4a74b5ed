"""The calls of Linux and macOS."""

from __future__ import annotations

import errno
import fcntl
import mmap
import os
import resource
import shlex
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

assert sys.platform != "win32"

#: The signals that ask a program to stop.
STOPPING = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
#: How long the main thread may wait for another and still notice a signal. None is for ever.
LONGEST_WAIT_SECONDS: float | None = None

# Linux cuts one piece of advice down to the device's readahead window, which is at least this.
_ADVICE_BYTES = 128 * 1024
_THIS_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


# Files. Threads share a descriptor freely, as each read and write names its address.


def open_descriptor(path: str, flags: int = os.O_RDONLY, mode: int = 0o666) -> int:
    """Open a file for its bytes. It can still be renamed or removed. ``O_CREAT`` follows no link."""
    return os.open(path, flags | (os.O_NOFOLLOW if flags & os.O_CREAT else 0), mode)


def read_at(descriptor: int, size: int, address: int) -> bytes:
    return os.pread(descriptor, size, address)


def read_into(descriptor: int, buffer: Any, address: int) -> int:
    return os.preadv(descriptor, [buffer], address)


def write_at(descriptor: int, data: bytes | memoryview, address: int) -> int:
    return os.pwrite(descriptor, data, address)


def write_pieces(descriptor: int, pieces: list[memoryview], address: int) -> int:
    """Write buffers end to end, and count the bytes. As with the others, these may be fewer than given."""
    return os.pwritev(descriptor, pieces, address)


def resize(descriptor: int, size: int) -> None:
    os.ftruncate(descriptor, size)


def map_file(descriptor: int, size: int, access: int = mmap.ACCESS_WRITE) -> mmap.mmap:
    """A map of a file's start. Touching it reads no more than the page."""
    mapping = mmap.mmap(descriptor, size, access=access)
    mapping.madvise(mmap.MADV_RANDOM)
    return mapping


def allow_holes(descriptor: int) -> None:
    """Let the parts of a file that are never written take no room."""


def allocated_bytes(path: str) -> int:
    """The room that a file takes, less its holes."""
    return 512 * os.stat(path).st_blocks


def changed_ns(path: str, status: os.stat_result) -> int:
    """When a file with this status was last changed in any way. Unlike ``mtime``, copies do not keep it."""
    return status.st_ctime_ns


def replace(new: str, path: str) -> None:
    """Rename a file over another, atomically and durably."""
    os.replace(new, path)
    sync_folder(path)


def check_replaceable(path: str) -> None:
    """Raise the `OSError` that `replace` would raise because of how the file is being used."""


def sync_folder(path: str) -> None:
    """Make a file's new name or its removal durable, where the file system can."""
    with suppress(OSError):
        descriptor = os.open(os.path.dirname(path) or ".", os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def prepare_pipe(descriptor: int) -> None:
    """Make reads from a pipe wait, as "nothing yet" would pass for the end, and make them fewer."""
    with suppress(AttributeError, OSError):
        os.set_blocking(descriptor, True)
        fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, 1 << 20)


# Locks. They bind only those who ask for them, and end with their process.


def lock(descriptor: int, *, exclusive: bool, wait: bool = False) -> bool:
    """Lock a file as HDF5 does. False if another holds it. A file system without locks raises `OSError`."""
    kind = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
    try:
        fcntl.flock(descriptor, kind if wait else kind | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def unlock(descriptor: int) -> None:
    """Closing alone would leave the lock with any map of the file, or child that was forked meanwhile."""
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)


def lock_range(descriptor: int, span: range) -> bool:
    """Like an exclusive `lock`, on a range of a file that nothing reads or writes."""
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, len(span), span.start)
    except (BlockingIOError, PermissionError):
        return False
    return True


def unlock_range(descriptor: int, span: range) -> None:
    with suppress(OSError):
        fcntl.lockf(descriptor, fcntl.LOCK_UN, len(span), span.start)


# Disks and the page cache. All of this is for speed, and a system may do without.


def device(descriptor: int) -> str:
    """The disk under a file, as Linux's tables name it."""
    number = os.fstat(descriptor).st_dev
    return f"{os.major(number)}:{os.minor(number)}"


def reopen_direct(descriptor: int, flags: int) -> int | None:
    """A second descriptor of a file, whose reads and writes go round the page cache."""
    with suppress(AttributeError, OSError):
        return os.open(f"/proc/self/fd/{descriptor}", flags | os.O_DIRECT)
    return None


def request(descriptor: int, address: int, size: int) -> None:
    """Start reading these bytes into the page cache, without waiting for them."""
    with suppress(AttributeError, OSError):
        for start in range(0, size, _ADVICE_BYTES):
            length = min(_ADVICE_BYTES, size - start)
            os.posix_fadvise(descriptor, address + start, length, os.POSIX_FADV_WILLNEED)


def disk_reads() -> int:
    """A number that grows whenever this thread makes the system read from disk."""
    usage = resource.getrusage(_THIS_THREAD)
    return usage.ru_inblock + usage.ru_majflt


def is_page_cached(descriptor: int, address: int) -> bool:
    """Whether a page is in memory, which asking brings about. True also where that cannot be found out."""
    before = disk_reads()
    try:
        os.preadv(descriptor, [bytearray(1)], address, os.RWF_NOWAIT)
    except (AttributeError, NotImplementedError, OSError) as error:
        return not isinstance(error, BlockingIOError)
    return disk_reads() == before  # a quick disk may deliver the page in time


# The machine and its user.


def memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def allow_more_files(descriptor: int) -> None:
    """Raise the limit on open files as this descriptor nears it: each file may come to need three."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and 4 * descriptor > soft:
        wanted = 8 * descriptor if hard == resource.RLIM_INFINITY else min(8 * descriptor, hard)
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def cache_folder() -> str:
    """Where this user's programs keep their caches."""
    return os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")


def private_folder(parent: str) -> str:
    """Make or find this user's own folder in one that several may share."""
    folder = os.path.join(parent, f"user-{os.getuid()}")
    os.makedirs(folder, 0o700, exist_ok=True)
    if os.lstat(folder).st_uid != os.getuid():
        raise PermissionError(errno.EPERM, f"{folder} belongs to another user")
    return folder


# Processes.


def is_running(process: int) -> bool:
    try:
        os.kill(process, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def after_fork(call: Callable[[], object]) -> None:
    """Have every forked child begin with this call."""
    os.register_at_fork(after_in_child=call)


def child_options(handle: int) -> dict[str, Any]:
    """For `subprocess.Popen`: the child gets this end of a `multiprocessing.Pipe`, and gets no Ctrl-C."""
    return {"pass_fds": [handle], "start_new_session": True}


def child_connection(handle: int) -> Any:
    """In that child, its end of the pipe."""
    from multiprocessing.connection import Connection

    return Connection(handle)


def wait_for_parent(parent: int) -> None:
    """In that child, wait for the end of its parent, which holds the pipe to its standard input."""
    os.read(0, 1)


def hand_over(descriptor: int) -> Any:
    """What to pickle, while `multiprocessing` starts a process, so that it can `take_over` a descriptor."""
    from multiprocessing.reduction import DupFd

    return DupFd(descriptor)


def take_over(handed: Any) -> int:
    return int(handed.detach())


# Paths and the shell.

#: A folder whose files stay in memory, if the system has one.
MEMORY_FOLDER = "/dev/shm" if sys.platform == "linux" else None
#: The characters that no file's name can hold, apart from the slash.
NOT_IN_NAMES = ""


def spell(path: str) -> str:
    """A path as h5pack shows, matches and records it, with slashes. Every path from outside comes by here."""
    return path


def real_path(path: str) -> str:
    """The absolute path that a path leads to through any links."""
    return os.path.realpath(path)


def shell_word(text: str) -> str:
    """Text as one word of a command that the user may paste into this system's shell."""
    return shlex.quote(text)


def prepare_output() -> None:
    """Make stdout and stderr write the same bytes on every system, and raise `BrokenPipeError` alike."""
