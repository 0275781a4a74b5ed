"""The C functions that kernels call, in libraries that Python packages have loaded."""

from __future__ import annotations

import ctypes
from functools import cache
from pkgutil import resolve_name

# For each job: a module that loads its library, or a function of one, and the C functions that it calls.
_FUNCTIONS = {
    "crc32": ("isal.isal_zlib", "crc32_gzip_refl"),
    "encode_blosc": ("imagecodecs:blosc_encode", "blosc_compress_ctx"),
    "encode_isal": ("isal.isal_zlib", "isal_deflate_init isal_deflate"),
    "decode_blosc": ("imagecodecs:blosc_decode", "blosc_decompress_ctx"),
    "decode_libdeflate": (
        "imagecodecs:deflate_decode",
        "libdeflate_alloc_decompressor libdeflate_zlib_decompress libdeflate_free_decompressor",
    ),
}


@cache
def find_functions(job: str) -> tuple[int, ...] | None:
    """The addresses of the C functions that a job calls, or None if they are hidden."""
    owner, names = _FUNCTIONS[job]
    try:
        found = resolve_name(owner)
        library = ctypes.CDLL(found.__globals__["__file__"] if callable(found) else found.__file__)
        return tuple(ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names.split())
    except (AttributeError, ImportError, KeyError, OSError):
        return None
