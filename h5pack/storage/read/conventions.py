"""The attributes by which other programs say that a dataset's stored values mean others.

`h5pack.open` and conversions both decode through this module, so they give the same values.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from h5pack.casting import cast
from h5pack.errors import DataError
from h5pack.schema import Array, DType, Text

#: The attributes that `Packing` reads.
PACKING = frozenset({"scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned"})


@dataclass(frozen=True)
class Packing:
    """How netCDF packs numbers and marks missing ones. Calling it on stored values gives those meant."""

    name: str
    #: The stored type, with the sign that ``_Unsigned`` gives it.
    stored: DType
    #: The type of the result, which is the one that xarray chooses.
    dtype: DType
    fills: tuple[Any, ...]
    scale: tuple[Any, ...]
    offset: tuple[Any, ...]

    @classmethod
    def of(cls, name: str, dtype: DType, attrs: Mapping[str, Any]) -> Packing | None:
        """None if the attributes change no value."""
        own = stored = np.dtype(dtype.str).newbyteorder("=")
        if own.kind not in "iuf":
            return None
        if own.kind != "f" and "_Unsigned" in attrs:
            stored = np.dtype(f"{'u' if str(attrs['_Unsigned']).lower() == 'true' else 'i'}{own.itemsize}")
        scale, offset = (tuple(_numbers(name, attrs, key)) for key in ("scale_factor", "add_offset"))
        marks = [mark for key in ("_FillValue", "missing_value") for mark in _numbers(name, attrs, key)]
        fills = tuple(_as_stored(mark, own, stored) for mark in marks if mark == mark)
        if not (fills or scale or offset):
            return None if stored == own else cls(name, stored, stored, (), (), ())
        single = not (scale or offset) or (scale and all(n.dtype == np.float32 for n in scale + offset))
        return cls(name, stored, np.promote_types(stored, "f4" if single else "f8"), fills, scale, offset)

    def __call__(self, values: Array) -> Array:
        values = values.astype(values.dtype.newbyteorder("="), copy=False).view(self.stored)
        missing = np.isin(values, self.fills)
        if self.scale or self.offset:
            result = values.astype(self.dtype)
        else:
            result, rounded = cast(values, self.dtype)
            if rounded is not None and (rounded & ~missing).any():
                if not missing.any():
                    return values
                problem = f"{values[rounded & ~missing][0]} cannot be held exactly beside missing values"
                raise DataError(problem, column=self.name)
        if missing.any():
            result = np.where(missing, self.dtype.type(np.nan), result)
        if self.scale:
            result *= np.array(self.scale)
        if self.offset:
            result += np.array(self.offset)
        return result


def _numbers(name: str, attrs: Mapping[str, Any], key: str) -> Array:
    """The numbers of an attribute, which some programs write as text."""
    array = np.asarray(() if attrs.get(key) is None else attrs[key]).reshape(-1)
    try:
        return array if array.dtype.kind in "iuf" else array[array.astype(bool)].astype(np.float64)
    except (TypeError, ValueError):
        raise DataError(f"its attribute {key} is {attrs[key]!r}, which is no number", column=name) from None


def _as_stored(mark: Any, own: DType, stored: DType) -> Any:
    """A value that marks gaps, as the values compare with it. It may be written with either sign."""
    with np.errstate(all="ignore"):
        typed = np.array(mark).astype(own)
    return typed.view(stored)[()] if own.kind == "f" or typed == mark else mark


@dataclass(frozen=True)
class MatlabArray:
    """Turns rows along HDF5's last axis into those of MATLAB, which writes its axes in reverse."""

    #: The array's class, such as ``double`` or ``char``.
    kind: str

    def __call__(self, stored: Array) -> Array | Text:
        values = stored.transpose(0, *range(stored.ndim - 1, 0, -1))
        if values.dtype.names:
            return np.ascontiguousarray(values["real"] + 1j * values["imag"])
        if self.kind == "char":
            lines = values.astype("<u2" if values.itemsize <= 2 else "<u4")
            return Text.of(line.tobytes().decode(f"utf-{8 * lines.itemsize}-le", "replace") for line in lines)
        return np.ascontiguousarray(
            values, bool if self.kind == "logical" else values.dtype.newbyteorder("=")
        )
