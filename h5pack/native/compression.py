"""Compressing and decoding many chunks in one call outside the GIL.

The kernels call the very libraries that imagecodecs and python-isal load, so they give the same bytes.
Where those do not export their C functions, as on Windows, callers go chunk by chunk instead.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from h5pack.native import Array, extension
from h5pack.native.libraries import find_functions

_COPY_FIELDS = (
    "chunk",  # the number of the chunk
    "address",  # where it is stored in the file
    "start",  # and in the bytes at hand
    "stored_size",
    "mask",  # the filters that it skipped
    "chunk_size",  # decoded
    "checked",  # 0 if it is yet to be checked
    "offset",  # where the fragment is in the decoded chunk
    "size",
    "target",  # and in the output
)
#: One fragment to copy out of a chunk.
COPY = np.dtype([(name, np.int64) for name in _COPY_FIELDS])


class Pipeline(NamedTuple):
    """The filters that chunks went through."""

    shuffle: bool
    deflate: bool
    blosc: bool
    fletcher32: bool
    itemsize: int

    def for_kernel(self) -> tuple[tuple[int, ...], ...]:
        """With the addresses of the C functions that undo them, or zeros."""
        blosc = (self.blosc and find_functions("decode_blosc")) or (0,)
        return self, blosc, (self.deflate and find_functions("decode_libdeflate")) or (0, 0, 0)


def encode_chunks(
    library: str, settings: tuple[int | str, ...], chunks: Array, itemsize: int, checksum: bool
) -> tuple[Array, Array] | None:
    """What `Codec.encode_chunks` gives, or None if this library has no kernel that can do it."""
    kernels, name = extension(), f"encode_{library}"
    if not hasattr(kernels, name) or not chunks.size or not (functions := find_functions(name)):
        return None
    count, size = chunks.shape
    # Room for what cannot be compressed. The pages that stay untouched take no memory.
    out = np.empty(count * (size + size // 16 + 512) + (16 << 10), np.uint8)
    offsets = np.empty(count + 1, np.int64)
    if not getattr(kernels, name)((chunks, itemsize, checksum, out, offsets), functions, *settings):
        return None
    return out[: offsets[-1]], offsets


def copy_fragments(source: memoryview, copies: Array, pipeline: Pipeline, out: Array, threads: int) -> Array:
    """Check and decode the chunks of an array of `COPY`, and make the copies. Gives which were made.

    Chunks that are damaged, all zeros or beyond the kernel are left to the caller, as are all without it.
    """
    done = np.zeros(len(copies), bool)
    if kernels := extension():
        kernels.copy_fragments(source, copies.view(np.int64), out, done, threads, pipeline.for_kernel())
    return done
