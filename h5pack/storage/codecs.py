"""Compression and checksums: a chunk's bytes exactly as HDF5's own filters would leave them.

Every library call here releases the GIL, so workers encode chunks side by side.
"""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import numpy as np

from h5pack.errors import UsageError
from h5pack.native import compression
from h5pack.native.chunks import fletcher32, shuffle
from h5pack.schema import Array

# HDF5's registered filter numbers.
DEFLATE, SHUFFLE, FLETCHER32, BLOSC = 1, 2, 3, 32001

# Blosc multiplies this by the item size. Its own choice for a 1 MB float64 chunk overflows the L2 cache,
# and is slower for a file only a little smaller.
_BLOSC_BLOCK = 32 << 10
# ISA-L is several times faster than any other deflate, but only libdeflate gains from more effort.
_MAX_ISAL_LEVEL = 3
_BLOSC_CODES = {"blosclz": 0, "lz4": 1, "lz4hc": 2, "zlib": 4, "zstd": 5}
_SPECS = f"none, gzip[:LEVEL] or blosc[:CODEC[:LEVEL]], with LEVEL 1 to 9 and CODEC {', '.join(_BLOSC_CODES)}"


@cache
def load_plugins() -> None:
    """Let HDF5 run hdf5plugin's filters.

    Its blosc replaces any in HDF5_PLUGIN_PATH, which netCDF4 points at filters built for another HDF5.
    """
    import hdf5plugin

    with suppress(RuntimeError):  # an open dataset is using the filter
        hdf5plugin.register("blosc", force="HDF5_PLUGIN_PATH" in os.environ)


@dataclass(frozen=True)
class Codec:
    """A way to compress. ``str()`` gives the spec that `parse` reads."""

    name: str = "none"
    inner: str = ""
    level: int = 0

    @classmethod
    def parse(cls, spec: str) -> Codec:
        name, *rest = str(spec).lower().split(":")
        inner = ""
        if name == "blosc":
            inner = rest.pop(0) if rest else "lz4"
        level = rest.pop(0) if rest and name != "none" else {"none": "0", "gzip": "1"}.get(name, "5")
        known = name in ("none", "gzip") or inner in _BLOSC_CODES
        if not known or rest or (name != "none" and level not in list("123456789")):
            raise UsageError(f"--compression takes {_SPECS}; not {spec!r}")
        return cls(name, inner, int(level))

    def __str__(self) -> str:
        return ":".join(str(part) for part in (self.name, self.inner, self.level) if part)

    @property
    def compresses(self) -> bool:
        return self.name != "none"

    def filters(self, itemsize: int, chunk_bytes: int) -> list[tuple[int, tuple[int, ...]]]:
        """The HDF5 filters, with their settings, that undo `encode_chunks`."""
        if self.name == "blosc":
            return [(BLOSC, (2, 2, itemsize, chunk_bytes, self.level, 1, _BLOSC_CODES[self.inner]))]
        if self.name == "gzip":
            return [(SHUFFLE, (itemsize,)), (DEFLATE, (self.level,))]
        return []

    def encode_chunks(self, chunks: Array, itemsize: int, checksum: bool) -> tuple[Array, Array]:
        """Compress whole chunks. Gives their stored bytes end to end, and the offsets of their edges.

        ``chunks`` is a contiguous 2-D array of bytes, with a row for each.
        """
        settings = (self.level, self.inner, _BLOSC_BLOCK) if self.name == "blosc" else (self.level,)
        if encoded := compression.encode_chunks(self._library, settings, chunks, itemsize, checksum):
            return encoded
        stored = [self._compress(chunk, itemsize) for chunk in chunks]
        if checksum:
            stored = [data + fletcher32(data).to_bytes(4, "little") for data in stored]
        return np.frombuffer(b"".join(stored), np.uint8), np.cumsum([0, *map(len, stored)])

    @property
    def _library(self) -> str:
        if self.name == "blosc":
            return "blosc"
        return "isal" if self.level <= _MAX_ISAL_LEVEL else "libdeflate"

    def _compress(self, chunk: Array, itemsize: int) -> bytes:
        """Shuffle and compress one whole chunk, given as contiguous bytes."""
        import imagecodecs
        from isal import isal_zlib

        if self._library == "blosc":
            # imagecodecs shuffles by the item size of the buffer, whatever typesize says.
            return bytes(
                imagecodecs.blosc_encode(
                    chunk.view(f"V{itemsize}"),
                    self.level,
                    compressor=self.inner,
                    shuffle=1,
                    typesize=itemsize,
                    blocksize=_BLOSC_BLOCK,
                    numthreads=1,
                )
            )
        planes = np.empty_like(chunk).data
        shuffle(chunk.data, itemsize, planes)
        if self._library == "isal":
            return isal_zlib.compress(planes, self.level)
        return bytes(imagecodecs.deflate_encode(planes, self.level))
