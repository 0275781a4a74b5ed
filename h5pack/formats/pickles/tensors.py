"""torch's tensors and storages as NumPy arrays, without torch, whose loader is slow to import and unsafe."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from h5pack.bfloat16 import BFLOAT16, from_bits
from h5pack.files.seeking import read_array, read_into
from h5pack.formats.pickles.standins import refusal
from h5pack.schema import Array


class Element(NamedTuple):
    """Stands for a storage class or a ``torch.dtype``."""

    dtype: str
    bfloat: bool = False


class Storage:
    """A run of elements that tensors are views of. The older file format fills it after they are made."""

    def __init__(self, element: Element, count: int) -> None:
        self._element = element
        self.array = np.zeros(count, BFLOAT16 if element.bfloat else element.dtype)

    def fill(self, file: Any, *, big_endian: bool = False) -> None:
        if self._element.bfloat:
            halves = read_array(file, self.array.shape, np.dtype(">u2" if big_endian else "<u2"))
            self.array[:] = from_bits(halves)
            return
        read_into(file, self.array)
        if big_endian:
            self.array.byteswap(inplace=True)


def _view(
    storage: Storage, dtype: np.dtype[Any], offset: int, shape: Any, strides: Any, metadata: Any = None
) -> Array:
    if metadata:
        raise refusal("a lazily negated or conjugated torch tensor")
    if 0 in shape:
        return np.empty(shape, dtype)
    # This constructor checks that every element lies inside the buffer.
    steps = [stride * dtype.itemsize for stride in strides]
    return np.ndarray(shape, dtype, storage.array, offset * dtype.itemsize, steps)


def _tensor(storage: Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> Array:
    return _view(storage, storage.array.dtype, offset, shape, strides, *rest[2:])


def _typed_tensor(storage: Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> Array:
    _, _, element, *metadata = rest
    if not isinstance(element, Element) or element not in _UNSIGNED.values():
        raise ValueError("a tensor has no known type")
    return _view(storage, np.dtype(element.dtype), offset, shape, strides, *metadata)


def _parameter(tensor: Array, *rest: Any) -> Array:
    return tensor


_STORAGES = {
    "Bool": "?",
    "Byte": "u1",
    "Char": "i1",
    "Short": "<i2",
    "Int": "<i4",
    "Long": "<i8",
    "Half": "<f2",
    "Float": "<f4",
    "Double": "<f8",
    "ComplexFloat": "<c8",
    "ComplexDouble": "<c16",
}
_UNSIGNED = {f"uint{8 * size}": Element(f"<u{size}") for size in (2, 4, 8)}
_ELEMENTS = {f"{name}Storage": Element(dtype) for name, dtype in _STORAGES.items()}
_ELEMENTS["BFloat16Storage"] = Element("<f4", bfloat=True)


def is_element(value: Any) -> bool:
    """Whether a value is one of ours, and not one that a pickle made with a type of its own choice."""
    return any(value is element for element in _ELEMENTS.values())


BY_NAME: dict[tuple[str, str], Any] = {
    **{("torch", name): element for name, element in (_ELEMENTS | _UNSIGNED).items()},
    ("torch", "Size"): tuple,
    ("torch.storage", "UntypedStorage"): _ELEMENTS["ByteStorage"],
    ("torch._utils", "_rebuild_tensor"): _tensor,
    ("torch._utils", "_rebuild_tensor_v2"): _tensor,
    ("torch._utils", "_rebuild_tensor_v3"): _typed_tensor,
    ("torch._utils", "_rebuild_parameter"): _parameter,
}
