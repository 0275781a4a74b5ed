"""The C functions that kernels call, in libraries that Python packages have loaded."""

from __future__ import annotations

import ctypes
from functools import cache
from importlib import import_module

# For each job: the module that loads its library, and the C functions that it calls.
_FUNCTIONS = {
    "crc32": ("isal.isal_zlib", "crc32_gzip_refl"),
    "encode_blosc": ("imagecodecs._blosc", "blosc_compress_ctx"),
    "encode_isal": ("isal.isal_zlib", "isal_deflate_init isal_deflate"),
    "decode_blosc": ("imagecodecs._blosc", "blosc_decompress_ctx"),
    "decode_libdeflate": (
        "imagecodecs._deflate",
        "libdeflate_alloc_decompressor libdeflate_zlib_decompress libdeflate_free_decompressor",
    ),
}


@cache
def find_functions(job: str) -> tuple[int, ...] | None:
    """The addresses of the C functions that a job calls, or None if they are hidden."""
    module, names = _FUNCTIONS[job]
    try:
        library = ctypes.CDLL(import_module(module).__file__)
        return tuple(ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names.split())
    except (AttributeError, ImportError, OSError):
        return None
