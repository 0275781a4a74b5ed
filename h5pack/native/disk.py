"""Reading many fragments of chunks from a disk in one call outside the GIL, with many reads in flight."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from h5pack.native import Array, extension
from h5pack.native.compression import Pipeline

#: What became of a copy: nothing; it was made; it was made, and all of its chunk was found sound.
UNDONE, COPIED, CHUNK_PASSED = range(3)


class Disk(NamedTuple):
    """A descriptor whose reads must start and end at multiples of ``alignment``.

    With ``queued`` they are handed to `io_submit`. Without it, or if that is refused, threads make them.
    """

    descriptor: int
    alignment: int
    queued: bool


class PageSums(NamedTuple):
    """Copy ``i`` touches pages with the sums ``sums[edges[i]:edges[i + 1]]``. None, or a 0, is unknown."""

    page_bytes: int = 0
    sums: Array = np.zeros(0, np.uint32)
    edges: Array = np.zeros(0, np.int64)


def read_fragments(
    disk: Disk, copies: Array, pages: PageSums, pipeline: Pipeline, out: Array, *, verify: bool
) -> Array | None:
    """Make an array of `COPY` from a file, and give their outcomes. None without the kernel, as on Windows.

    A copy costs its own pages if their sums are known, its own bytes if its chunk has been checked, and else
    its chunk. Those that cannot be read or fail a check are left to the caller.
    """
    if not (kernel := getattr(extension(), "read_fragments", None)):
        return None
    outcomes = np.zeros(len(copies), np.uint8)
    kernel(disk, copies.view(np.int64), pages, pipeline.for_kernel(), verify, out, outcomes)
    return outcomes
