"""The calls of Windows. `posix` says what each is for, and this file only how Windows differs."""

from __future__ import annotations

import ctypes
import errno
import getpass
import io
import mmap
import msvcrt
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_int64, c_size_t, c_uint64, c_void_p
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, WIN32_FIND_DATAW
from functools import lru_cache
from typing import Any

assert sys.platform == "win32"

STOPPING = (signal.SIGBREAK, signal.SIGINT, signal.SIGTERM)
LONGEST_WAIT_SECONDS: float | None = 0.2

_READ, _WRITE, _DELETE, _SYNCHRONIZE = 0x80000000, 0x40000000, 0x10000, 0x100000
_SHARE_ALL = 7
_CREATE_NEW, _OPEN_EXISTING, _OPEN_ALWAYS = 1, 3, 4
_FOLLOW_NO_LINK, _OPEN_FOLDERS_TOO = 0x200000, 0x2000000
_REPLACE_EXISTING, _WRITE_THROUGH = 1, 8
_FAIL_AT_ONCE, _EXCLUSIVE = 1, 2
_TIMES_INFO, _END_OF_FILE_INFO, _SIZES_INFO = 0, 6, 1
_SET_SPARSE = 0x900C4
_NO_SUCH_PROCESS, _SHARING_VIOLATION, _LOCK_VIOLATION, _END_OF_FILE = 87, 32, 33, 38
_FOR_EVER = 0xFFFFFFFF
_MAX_TRANSFER_BYTES = 1 << 30
# A lock bars all reads or writes of its range. This byte lies past any file's end, and in HDF5's range.
_LOCKED = range(1 << 62, (1 << 62) + 1)
# Virus scanners and indexers open each new file for a moment.
_PAUSES_SECONDS = (0.01, 0.05, 0.2, 0.5, 1.0)
_TICKS_TO_1970 = 116_444_736_000_000_000


class _Place(ctypes.Structure):
    """Windows' ``OVERLAPPED``, which gives a call its address in the file."""

    _fields_ = (("status", c_size_t), ("count", c_size_t), ("address", c_uint64), ("event", HANDLE))


_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)


def _function(name: str, *arguments: Any, result: Any = BOOL) -> Any:
    """A function of Windows that raises `OSError` when it fails."""

    def check(value: Any, *_: object) -> Any:
        if not value or value == HANDLE(-1).value:
            raise ctypes.WinError(ctypes.get_last_error())
        return value

    function = _kernel32[name]
    function.argtypes, function.restype, function.errcheck = arguments, result, check
    return function


_create = _function("CreateFileW", LPCWSTR, DWORD, DWORD, c_void_p, DWORD, DWORD, HANDLE, result=HANDLE)
_close = _function("CloseHandle", HANDLE)
_read = _function("ReadFile", HANDLE, c_void_p, DWORD, c_void_p, c_void_p)
_write = _function("WriteFile", HANDLE, c_void_p, DWORD, c_void_p, c_void_p)
_lock = _function("LockFileEx", HANDLE, DWORD, DWORD, DWORD, DWORD, c_void_p)
_unlock = _function("UnlockFileEx", HANDLE, DWORD, DWORD, DWORD, c_void_p)
_move = _function("MoveFileExW", LPCWSTR, LPCWSTR, DWORD)
_get_info = _function("GetFileInformationByHandleEx", HANDLE, DWORD, c_void_p, DWORD)
_set_info = _function("SetFileInformationByHandle", HANDLE, DWORD, c_void_p, DWORD)
_control = _function("DeviceIoControl", HANDLE, DWORD, c_void_p, DWORD, c_void_p, DWORD, c_void_p, c_void_p)
_get_memory = _function("GlobalMemoryStatusEx", c_void_p)
_open_process = _function("OpenProcess", DWORD, BOOL, DWORD, result=HANDLE)


def _open(path: str, access: int, share: int = _SHARE_ALL, how: int = _OPEN_EXISTING, flags: int = 0) -> int:
    try:
        return int(_create(path, access, share, None, how, flags, None))
    except OSError as error:
        error.filename = path
        raise


@contextmanager
def _closing(handle: int) -> Iterator[int]:
    try:
        yield handle
    finally:
        _close(handle)


# Files.


def open_descriptor(path: str, flags: int = os.O_RDONLY, mode: int = 0o666) -> int:
    """`os.open` would bar renaming the file, and would translate line ends. The folder decides the mode."""
    access = _READ | (_WRITE if flags & os.O_RDWR else 0)
    if not flags & os.O_CREAT:
        handle = _open(path, access)
    else:
        handle = _open(
            path, access, how=_CREATE_NEW if flags & os.O_EXCL else _OPEN_ALWAYS, flags=_FOLLOW_NO_LINK
        )
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


def _transfer(call: Any, descriptor: int, buffer: Any, address: int) -> int:
    import numpy as np  # ctypes cannot find the address of a read-only buffer

    data, count = np.frombuffer(buffer, np.uint8)[:_MAX_TRANSFER_BYTES], DWORD()
    try:
        place = _Place(address=address)
        call(msvcrt.get_osfhandle(descriptor), data.ctypes.data, len(data), byref(count), byref(place))
    except OSError as error:
        if error.winerror != _END_OF_FILE:
            raise
    return count.value


def read_at(descriptor: int, size: int, address: int) -> bytes:
    data = bytes(size)  # filled in place, which saves a copy: nothing else has seen it yet
    return data[: read_into(descriptor, data, address)]


def read_into(descriptor: int, buffer: Any, address: int) -> int:
    return _transfer(_read, descriptor, buffer, address)


def write_at(descriptor: int, data: bytes | memoryview, address: int) -> int:
    return _transfer(_write, descriptor, data, address)


def write_pieces(descriptor: int, pieces: list[memoryview], address: int) -> int:
    return write_at(descriptor, b"".join(pieces), address)


def resize(descriptor: int, size: int) -> None:
    """`os.ftruncate` would write out all the zeros."""
    if size != os.fstat(descriptor).st_size:
        _set_info(msvcrt.get_osfhandle(descriptor), _END_OF_FILE_INFO, byref(c_int64(size)), 8)


def map_file(descriptor: int, size: int, access: int = mmap.ACCESS_WRITE) -> mmap.mmap:
    return mmap.mmap(descriptor, size, access=access)


def allow_holes(descriptor: int) -> None:
    with suppress(OSError):  # FAT has none
        _control(msvcrt.get_osfhandle(descriptor), _SET_SPARSE, None, 0, None, 0, byref(DWORD()), None)


def _info(path: str, kind: int, words: int) -> list[int]:
    found = (c_int64 * words)()
    with _closing(_open(path, 0x80, flags=_OPEN_FOLDERS_TOO)) as handle:  # the right to read attributes
        _get_info(handle, kind, found, 8 * words)
    return list(found)


def allocated_bytes(path: str) -> int:
    return _info(path, _SIZES_INFO, 3)[0]


def changed_ns(path: str, status: os.stat_result) -> int:
    """``st_ctime`` is here the time when the file was made."""
    return 100 * (_info(path, _TIMES_INFO, 5)[3] - _TICKS_TO_1970)


def _patiently(call: Callable[[], object]) -> None:
    for pause in _PAUSES_SECONDS:
        with suppress(PermissionError):
            call()
            return
        time.sleep(pause)
    call()


def replace(new: str, path: str) -> None:
    try:
        _patiently(lambda: _move(new, path, _REPLACE_EXISTING | _WRITE_THROUGH))
    except PermissionError:
        check_replaceable(path)  # which says why
        raise


def check_replaceable(path: str) -> None:
    try:
        _patiently(lambda: _close(_open(path, _WRITE | _DELETE, share=0)))
    except FileNotFoundError:
        pass
    except OSError as error:
        if error.winerror != _SHARING_VIOLATION:
            raise
        problem = "it is open in another program or in this one, and Windows cannot replace an open file"
        raise OSError(errno.EBUSY, f"{problem}; close it there, or write to another file", path) from None


def sync_folder(path: str) -> None:
    """A folder cannot be synced. NTFS keeps a journal of names."""


def prepare_pipe(descriptor: int) -> None:
    msvcrt.setmode(descriptor, os.O_BINARY)


# Locks.


def _take(descriptor: int, span: range, flags: int) -> bool:
    try:
        _lock(msvcrt.get_osfhandle(descriptor), flags, 0, len(span), 0, byref(_Place(address=span.start)))
    except OSError as error:
        if error.winerror != _LOCK_VIOLATION:
            raise
        return False
    return True


def lock(descriptor: int, *, exclusive: bool, wait: bool = False) -> bool:
    return _take(descriptor, _LOCKED, (_EXCLUSIVE if exclusive else 0) | (0 if wait else _FAIL_AT_ONCE))


def unlock(descriptor: int) -> None:
    unlock_range(descriptor, _LOCKED)


def lock_range(descriptor: int, span: range) -> bool:
    return _take(descriptor, span, _EXCLUSIVE | _FAIL_AT_ONCE)


def unlock_range(descriptor: int, span: range) -> None:
    with suppress(OSError):
        _unlock(msvcrt.get_osfhandle(descriptor), 0, len(span), 0, byref(_Place(address=span.start)))


# Disks and the page cache. Everything goes through the cache, and Windows decides what to read ahead.


def device(descriptor: int) -> str:
    return ""


def reopen_direct(descriptor: int, flags: int) -> int | None:
    return None


def request(descriptor: int, address: int, size: int) -> None:
    pass


def disk_reads() -> int:
    return 0


def is_page_cached(descriptor: int, address: int) -> bool:
    return True


# The machine and its user.


def memory_bytes() -> int:
    status = (c_uint64 * 8)(64)  # its own size, and then the memory
    _get_memory(status)
    return int(status[1])


def allow_more_files(descriptor: int) -> None:
    """The limit is 8,192 descriptors, and fixed."""


def cache_folder() -> str:
    return os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/AppData/Local")


def private_folder(parent: str) -> str:
    folder = os.path.join(parent, f"user-{getpass.getuser()}")
    os.makedirs(folder, 0o700, exist_ok=True)
    return folder


# Processes.


def _ends_within(process: int, milliseconds: int) -> bool:
    try:
        with _closing(_open_process(_SYNCHRONIZE, False, process)) as handle:
            return not _kernel32.WaitForSingleObject(HANDLE(handle), DWORD(milliseconds))
    except OSError as error:
        return error.winerror == _NO_SUCH_PROCESS


def is_running(process: int) -> bool:
    """``os.kill(process, 0)`` would send it Ctrl-C."""
    return not _ends_within(process, 0)


def after_fork(call: Callable[[], object]) -> None:
    """Nothing forks."""


def child_options(handle: int) -> dict[str, Any]:
    import subprocess

    os.set_handle_inheritable(handle, True)
    start = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]})
    return {"startupinfo": start, "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}


def child_connection(handle: int) -> Any:
    from multiprocessing.connection import PipeConnection

    return PipeConnection(handle)


def wait_for_parent(parent: int) -> None:
    """While a thread waited on standard input, any library that looks at that as it loads would hang."""
    _ends_within(parent, _FOR_EVER)


def hand_over(descriptor: int) -> Any:
    from multiprocessing.reduction import DupHandle

    return DupHandle(msvcrt.get_osfhandle(descriptor), _READ | _WRITE)


def take_over(handed: Any) -> int:
    return msvcrt.open_osfhandle(handed.detach(), os.O_NOINHERIT)


# Paths and the shell.

MEMORY_FOLDER: str | None = None
NOT_IN_NAMES = '<>:"|?*'

_find_first = _function("FindFirstFileW", LPCWSTR, c_void_p, result=HANDLE)
_find_close = _function("FindClose", HANDLE)


def _allow_long_paths() -> None:
    """Lift the limit of 260 characters for this process, with HDF5 and every other library in it.

    This is the bit that Windows sets in a process if the machine has ``LongPathsEnabled``. Microsoft does not
    document it, but Go's runtime sets it in every program.
    """
    find_process_block = ctypes.WinDLL("ntdll").RtlGetCurrentPeb
    find_process_block.restype = c_void_p
    ctypes.c_ubyte.from_address(find_process_block() + 3).value |= 0x80


_allow_long_paths()


def spell(path: str) -> str:
    """Also expands ``~`` and variables, which shells here leave, and gives each name its case on disk."""
    if re.match(r"[^/\\]{2,}://", path):  # a URL
        return path
    if re.search(r"^~($|[/\\])|[%$]", path) and not os.path.lexists(path):
        path = os.path.expandvars(os.path.expanduser(path) if path[:2] in ("~", "~/", "~\\") else path)
    path = re.sub(r"(?i)^//\?/UNC/", "//", path.replace("\\", "/"))
    path = re.sub(r"^(//[?.])?/(?=[A-Za-z]:)", "", path)  # as in \\?\C:\x, and in file:///C:/x
    drive, rest = os.path.splitdrive(re.sub(r"^//\?/", "//./", path))
    if drive.endswith(":") and not rest.startswith("/"):  # from that drive's working folder
        return spell(os.path.join(os.path.abspath(drive), rest))
    if not drive and rest.startswith("/"):  # on the working folder's drive
        return spell(os.path.splitdrive(os.getcwd())[0] + rest)
    spelled = drive.upper() if drive.endswith(":") else drive
    for name in re.split("(/)", rest):
        spelled += name if name in ("", "/", ".", "..") else _name_on_disk(os.path.abspath(spelled), name)
    return spelled


@lru_cache(64)  # the lines of a list share their folders
def _name_on_disk(folder: str, name: str) -> str:
    found = WIN32_FIND_DATAW()
    if set(name).isdisjoint(NOT_IN_NAMES):
        with suppress(OSError):
            _find_close(_find_first(os.path.join(folder, name), byref(found)))
    return str(found.cFileName) if found.cFileName.lower() == name.lower() else name


def real_path(path: str) -> str:
    try:
        return spell(os.path.realpath(path))
    except OSError:  # some virtual drives cannot tell, nor can Wine for a long path
        return spell(os.path.abspath(path))


def shell_word(text: str) -> str:
    """Double quotes serve in both cmd and PowerShell. Backslashes are doubled only before one."""
    if re.fullmatch(r"[\w+=:./-]+", text):
        return text
    return '"' + re.sub(r'(\\+)(?="|\Z)', r"\1\1", text).replace('"', r"\"") + '"'


class _Output(io.FileIO):
    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno == errno.EINVAL:  # as the C library reports a pipe that nobody reads
                raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from None
            raise


def prepare_output() -> None:
    """Python speaks Unicode to a console, but gives a file or pipe the code page, and CRLF."""
    for name in ("stdout", "stderr"):
        old = getattr(sys, name)
        if old.isatty():
            old.reconfigure(encoding="utf-8", errors=old.errors)  # NUL passes for a console
        else:
            raw = io.BufferedWriter(_Output(old.fileno(), "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(raw, "utf-8", old.errors, "\n", name == "stderr"))
