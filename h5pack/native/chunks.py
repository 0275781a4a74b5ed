"""Kernels for the bytes of chunks."""

from __future__ import annotations

import imagecodecs
import numpy as np

from h5pack.schema import Array


def fletcher32(data: bytes | memoryview) -> int:
    """HDF5's checksum. It is 0 for data that is all zeros, and for nothing else."""
    return int(imagecodecs.h5checksum_fletcher32(data))


def fletcher32_rows(chunks: Array) -> Array:
    """The checksum of each row of a contiguous 2-D array of bytes, as little-endian uint32."""
    return np.array([fletcher32(chunk.data) for chunk in chunks], "<u4")
