"""Kernels that look at or read many local files in one call, outside the GIL. Windows has only the twins."""

from __future__ import annotations

import io
import os
import stat
from contextlib import suppress

import numpy as np
from isal import isal_zlib

from h5pack import system
from h5pack.native import Array, extension
from h5pack.native.libraries import find_functions

#: What `read_files` gives in place of a CRC-32.
UNREADABLE, CHANGED = -1, -2

#: What `stat_files` tells of a file. ``type`` is as from `stat.S_IFMT`, and ``stamp`` is a `Source.stamp`.
STATUS = np.dtype({"names": ["type", "size", "mtime_ns", "stamp", "device", "inode"], "formats": [*"qqqqQQ"]})


def stat_files(folder: str, names: list[str]) -> Array:
    """The `STATUS` of each ``folder + name``, through links. It is all zeros where the system refuses."""
    statuses = np.zeros(len(names), STATUS)
    if kernel := getattr(extension(), "stat_files", None):
        kernel(os.fsencode(folder), _join(names), statuses)
        return statuses
    for number, name in enumerate(names):
        with suppress(OSError):
            found = os.stat(folder + name)
            kind, inode = stat.S_IFMT(found.st_mode), found.st_ino % 2**64
            stamp = (system.changed_ns(folder + name, found) ^ inode << 24) % 2**63
            statuses[number] = kind, found.st_size, found.st_mtime_ns, stamp, found.st_dev, inode
    return statuses


def read_files(paths: list[str], offsets: Array, mtimes: Array) -> tuple[Array, Array]:
    """The bytes of the files, each between its two ``offsets``, and the CRC-32 of each.

    A file is `CHANGED` if, once it is read, its size or its time in nanoseconds is not the one given.
    """
    data, outcomes = np.empty(offsets[-1], np.uint8), np.empty(len(paths), np.int64)
    if (kernel := getattr(extension(), "read_files", None)) and (crc32 := find_functions("crc32")):
        offsets, mtimes = np.ascontiguousarray(offsets, np.int64), np.ascontiguousarray(mtimes, np.int64)
        kernel(_join(paths), offsets, mtimes, data, outcomes, *crc32)
        return data, outcomes
    for number, path in enumerate(paths):
        outcomes[number] = _read_file(path, data.data[offsets[number] : offsets[number + 1]], mtimes[number])
    return data, outcomes


def _read_file(path: str, into: memoryview, mtime_ns: int) -> int:
    try:
        with io.FileIO(path) as file:
            filled = 0
            while filled < len(into) and (count := file.readinto(into[filled:])):
                filled += count
            status = os.fstat(file.fileno())
    except OSError:
        return UNREADABLE
    if (status.st_size, status.st_mtime_ns) != (len(into), mtime_ns):
        return CHANGED
    return isal_zlib.crc32(into) if filled == len(into) else UNREADABLE


def _join(paths: list[str]) -> bytes:
    """Each path as the system spells it, ended by a NUL."""
    return os.fsencode("\0".join([*paths, ""]))
