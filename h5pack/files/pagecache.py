"""The system's cache of files: how much of it this process may fill, and reading a file without it."""

from __future__ import annotations

import mmap
import os
import re
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from h5pack import system
from h5pack.files.disks import ALIGNMENT, open_direct
from h5pack.native.disk import Disk
from h5pack.units import KIB, parse_size

_ROOT = Path("/")
# For each version of cgroups: its line in /proc/self/cgroup, its folder, its limits, its use, and the
# counts of what part of that use is cached files.
_CGROUPS = (
    ("0:", "", ("memory.max", "memory.high"), "memory.current", r"(?:in)?active_file"),
    (
        r"\d+:[^:]*\bmemory\b[^:]*",
        "memory",
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        r"total_(?:in)?active_file",
    ),
)


def room_bytes() -> int:
    """How much of files can stay in memory, counting those that are there: ``H5PACK_PAGE_CACHE``, if set."""
    if chosen := os.environ.get("H5PACK_PAGE_CACHE"):
        return parse_size(chosen, "H5PACK_PAGE_CACHE")
    room = KIB * _total(_read("proc/meminfo"), "MemAvailable:")
    if not room:  # not Linux
        return system.memory_bytes() // 2
    return max(min([room, *_cgroup_rooms()]), 0)


def _cgroup_rooms() -> Iterator[int]:
    """What is left under each limit on this process's cgroup and on those above it."""
    own = _read("proc/self/cgroup")
    for line, mount, limit_names, used_name, cached in _CGROUPS:
        for path in map(PurePosixPath, re.findall(rf"^{line}:(/.*)$", own, re.MULTILINE)):
            # A container may see its own cgroup at the top, and nothing under that path.
            for folder in (f"sys/fs/cgroup/{mount}{each}" for each in (path, *path.parents)):
                limits = (_read(f"{folder}/{name}").strip() for name in limit_names)
                if (
                    limit := min((int(each) for each in limits if each.isdigit()), default=1 << 62)
                ) < 1 << 62:
                    used = int(_read(f"{folder}/{used_name}") or 0)
                    yield limit - used + _total(_read(f"{folder}/memory.stat"), cached)


def _read(path: str) -> str:
    try:
        return (_ROOT / path).read_text("ascii", "replace")
    except OSError:
        return ""


def _total(text: str, name: str) -> int:
    """The sum of the numbers that follow a pattern at the start of a line."""
    return sum(map(int, re.findall(rf"^{name}\s+(\d+)", text, re.MULTILINE)))


class DirectFile:
    """An open file, opened again so that reads go round the cache. Where that is refused, they do not."""

    def __init__(self, descriptor: int) -> None:
        self.disk = Disk(descriptor, 1, queued=False)
        if (direct := open_direct(descriptor)) is not None:
            weakref.finalize(self, os.close, direct)
            room = memoryview(mmap.mmap(-1, 2 * ALIGNMENT))
            for alignment in (512, ALIGNMENT):
                with suppress(OSError):  # the disk's sectors are larger
                    system.read_into(direct, room[alignment : 2 * alignment], 0)
                    self.disk = Disk(direct, alignment, queued=True)
                    break
