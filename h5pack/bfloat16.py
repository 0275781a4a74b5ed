"""bfloat16, which NumPy lacks: it is float32 in memory, and the upper two bytes of that in a file.

The metadata of a dtype marks it. NumPy ignores that mark when it compares types, drops it when it joins
arrays, and keeps it through arithmetic, so all three go through the functions here.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

NAME = "bfloat16"
BFLOAT16 = np.dtype(np.float32, metadata={NAME: True})
#: The type of its values as they lie in a file.
BITS = np.dtype("<u2", metadata={NAME: True})


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.metadata is not None and NAME in dtype.metadata


def type_name(dtype: Any) -> str:
    """The name of a type. Unlike `str`, it tells bfloat16 from float32."""
    return NAME if isinstance(dtype, np.dtype) and is_bfloat16(dtype) else str(dtype)


def unmarked(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type without the mark of bfloat16, as users get it."""
    return np.dtype(dtype.str) if is_bfloat16(dtype) else dtype


def type_of(array: NDArray[Any]) -> np.dtype[Any]:
    """An array's type in this machine's byte order. It is bfloat16 only if the values still fit that."""
    if is_bfloat16(array.dtype) and array.dtype == BFLOAT16 and fits(array):
        return BFLOAT16
    return unmarked(array.dtype).newbyteorder("=")


def fits(floats: NDArray[Any]) -> bool:
    """Whether bfloat16 holds all of these float32 values exactly."""
    return not np.bitwise_or.reduce(floats.view(np.uint32), axis=None) & 0xFFFF


def concatenate(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """`np.concatenate`, but the result keeps the mark if all the arrays are bfloat16."""
    joined = np.concatenate(arrays)
    return joined.view(BFLOAT16) if all(is_bfloat16(array.dtype) for array in arrays) else joined


def nearest(floats: NDArray[Any]) -> NDArray[Any]:
    """The bfloat16 nearest to each float32. A tie goes to the even one, as in PyTorch."""
    words = floats.view(np.uint32)
    rounded = words >> 16
    rounded &= 1
    rounded += words
    rounded += 0x7FFF
    rounded &= 0xFFFF0000
    np.copyto(rounded.view(np.float32), np.nan, where=np.isnan(floats))
    return rounded.view(BFLOAT16)


def to_bits(floats: NDArray[Any]) -> NDArray[Any]:
    """The two bytes of each value, which must fit them."""
    assert floats.dtype == BFLOAT16 and fits(floats)
    return np.right_shift(floats.view(np.uint32), 16, out=np.empty(floats.shape, BITS), casting="unsafe")


def from_bits(bits: NDArray[Any]) -> NDArray[Any]:
    """The float32 values, without the mark, that such pairs of bytes stand for."""
    floats: NDArray[Any] = np.left_shift(bits, 16, dtype=np.uint32)
    return floats.view(np.float32)
