"""Compressing many chunks in one call outside the GIL.

The kernels call the very libraries that imagecodecs and python-isal load, so they give the same bytes.
Where those do not export their C functions, as in a static build, callers go chunk by chunk instead.
"""

from __future__ import annotations

import ctypes
from functools import cache
from importlib import import_module

import numpy as np

from h5pack.native import extension
from h5pack.schema import Array

# For each kernel: the module that loads its library, and the C functions that it calls.
_FUNCTIONS = {
    "encode_blosc": ("imagecodecs._blosc", "blosc_compress_ctx"),
    "encode_isal": ("isal.isal_zlib", "isal_deflate_init isal_deflate"),
    "encode_libdeflate": (
        "imagecodecs._deflate",
        "libdeflate_alloc_compressor libdeflate_zlib_compress libdeflate_free_compressor",
    ),
}


@cache
def find_functions(kernel: str) -> tuple[int, ...] | None:
    """The addresses of the C functions that a kernel calls, or None if they are hidden."""
    module, names = _FUNCTIONS[kernel]
    try:
        library = ctypes.CDLL(import_module(module).__file__)
        return tuple(ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names.split())
    except (AttributeError, ImportError, OSError):
        return None


def encode_chunks(
    library: str, settings: tuple[int | str, ...], chunks: Array, itemsize: int, checksum: bool
) -> tuple[Array, Array] | None:
    """What `Codec.encode_chunks` gives, or None if the kernel for this library cannot do it."""
    kernels, name = extension(), f"encode_{library}"
    if not kernels or not chunks.size or not (functions := find_functions(name)):
        return None
    count, size = chunks.shape
    # Room for what cannot be compressed. The pages that stay untouched take no memory.
    out = np.empty(count * (size + size // 16 + 512) + (16 << 10), np.uint8)
    offsets = np.empty(count + 1, np.int64)
    if not getattr(kernels, name)((chunks, itemsize, checksum, out, offsets), functions, *settings):
        return None
    return out[: offsets[-1]], offsets
