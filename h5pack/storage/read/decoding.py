"""Undoing HDF5's filters on one chunk, outside h5py and its lock."""

from __future__ import annotations

import struct

import numpy as np

from h5pack.native.chunks import fletcher32, unshuffle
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


def decoded(stored: memoryview, filters: Filters, itemsize: int, size: int) -> memoryview:
    """A whole chunk of ``size`` bytes. A checksum is dropped, not checked."""
    data = stored[:-4] if FLETCHER32 in filters else stored
    if BLOSC in filters or DEFLATE in filters:
        data = _decompressed(data, BLOSC in filters, size)
    if len(data) != size:
        raise ChunkError("a chunk has the wrong size")
    if SHUFFLE not in filters:
        return data
    items = np.empty(size, np.uint8).data
    unshuffle(data, itemsize, items)
    return items


def _decompressed(stored: memoryview, blosc: bool, size: int) -> memoryview:
    import imagecodecs

    # Blosc trusts the sizes in its header, and would read past the end of a short chunk.
    if blosc and (len(stored) < 16 or _BLOSC_SIZES.unpack_from(stored) != (size, len(stored))):
        raise ChunkError("a chunk has the wrong size")
    out = np.empty(size, np.uint8).data
    try:
        if blosc:
            return out[: len(imagecodecs.blosc_decode(stored, numthreads=1, out=out))]
        return out[: len(imagecodecs.deflate_decode(stored, out=out))]
    except (RuntimeError, ValueError) as error:
        raise ChunkError("a chunk cannot be decompressed") from error
