"""Undoing HDF5's filters on one chunk, outside h5py and its lock."""

from __future__ import annotations

import struct
from itertools import accumulate

import imagecodecs
import numpy as np

from h5pack.native.chunks import fletcher32
from h5pack.storage.codecs import BLOSC, DEFLATE, FLETCHER32, SHUFFLE

#: Filter numbers, in the order that they were applied on writing.
Filters = tuple[int, ...]

_PIPELINES = {
    (*shuffle, *codec, *checksum)
    for shuffle in ((), (SHUFFLE,))
    for codec in ((), (DEFLATE,), (BLOSC,))
    for checksum in ((), (FLETCHER32,))
}
_BLOSC_SIZES = struct.Struct("<4xI4xI")
# Version, flags and type size; the decoded size, a block's size, the frame's size; the first block's start.
_BLOSC_HEAD = struct.Struct("<4sIIII")
_BLOSC_UNCOMPRESSED = 2


class ChunkError(Exception):
    """A chunk or its index is damaged. The text completes "the file is damaged: ..."."""


def can_decode(filters: Filters) -> bool:
    return filters in _PIPELINES


def without_skipped(filters: Filters, mask: int) -> Filters:
    """The filters that one chunk went through: bit ``i`` of its mask says that filter ``i`` was skipped."""
    return tuple(number for bit, number in enumerate(filters) if not mask >> bit & 1)


def check(stored: memoryview) -> int:
    """Check the Fletcher-32 at the end of a stored chunk, and return it."""
    expected = int.from_bytes(stored[-4:], "little")
    found = fletcher32(stored[:-4]) if len(stored) > 4 else -1
    # HDF5 before 1.6.3 swapped the bytes of each half, and still accepts that.
    if found != expected and found != (expected & 0x00FF00FF) << 8 | (expected >> 8) & 0x00FF00FF:
        raise ChunkError("a chunk fails its checksum")
    return found


def decode(stored: memoryview, filters: Filters, itemsize: int, out: memoryview) -> None:
    """Fill ``out``, which has the size of a whole chunk. A checksum is dropped, not checked."""
    if FLETCHER32 in filters:
        stored = stored[:-4]
    shuffled = SHUFFLE in filters and itemsize > 1
    target = np.empty(len(out), np.uint8).data if shuffled else out
    try:
        if BLOSC in filters:
            # Blosc trusts the sizes in its header, and would read past the end of a short chunk.
            fits = len(stored) >= 16 and _BLOSC_SIZES.unpack_from(stored) == (len(out), len(stored))
            size = len(imagecodecs.blosc_decode(stored, numthreads=1, out=target)) if fits else -1
        elif DEFLATE in filters:
            size = len(imagecodecs.deflate_decode(stored, out=target))
        elif (size := len(stored)) == len(out):
            target[:] = stored
    except (RuntimeError, ValueError) as error:
        raise ChunkError("a chunk cannot be decompressed") from error
    if size != len(out):
        raise ChunkError("a chunk has the wrong size")
    if shuffled:
        _unshuffle(target, itemsize, out)


def decode_blosc_frames(frames: list[memoryview], out: memoryview) -> bool:
    """Decode frames of one size, end to end, in one call. False if they must be decoded one by one.

    A small chunk is a frame of one block, so several make a frame of several blocks. That saves the cost
    of a call for each, and frees the GIL for long enough that threads can share the work.
    """
    size, unpack, head = len(out) // len(frames), _BLOSC_HEAD.unpack_from, _BLOSC_HEAD.size
    kind = bytes(frames[0][:4])
    try:
        if not all(unpack(frame) == (kind, size, size, len(frame), head) for frame in frames):
            return False
        if kind[2] & _BLOSC_UNCOMPRESSED:
            return False
        *starts, end = accumulate(map(len, frames), initial=16 + 4 * len(frames) + head)
        header = struct.pack(f"<4s{3 + len(frames)}I", kind, len(out), size, end - head, *starts)
        return len(imagecodecs.blosc_decode(b"".join([header, *frames]), numthreads=1, out=out)) == len(out)
    except (RuntimeError, ValueError, struct.error):
        return False


def _unshuffle(shuffled: memoryview, itemsize: int, out: memoryview) -> None:
    planes = np.frombuffer(shuffled, np.uint8).reshape(itemsize, -1)
    items = np.frombuffer(out, np.uint8).reshape(-1, itemsize)
    for position, plane in enumerate(planes):  # several times faster than one transposed copy
        items[:, position] = plane
