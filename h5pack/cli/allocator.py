"""Tuning glibc's allocator for a process that is h5pack's own. A library must not do this to its host."""

import ctypes
import sys
from contextlib import suppress

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3


def reuse_freed_blocks() -> None:
    """Have malloc keep freed blocks of a few megabytes, which it would unmap and then fault in again."""
    if sys.platform == "linux":
        with suppress(AttributeError, OSError):
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_MMAP_THRESHOLD, 32 << 20)
            mallopt(_TRIM_THRESHOLD, 128 << 20)
            mallopt(_TOP_PAD, 16 << 20)
