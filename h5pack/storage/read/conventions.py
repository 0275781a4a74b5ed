"""The attributes by which other programs say that a dataset's stored values mean others.

`h5pack.open` and conversions both decode through this module, so they give the same values.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from h5pack.axes import DESCRIPTIONS
from h5pack.casting import cast
from h5pack.errors import DataError
from h5pack.schema import Array, Attrs, DType, Text
from h5pack.times import CALENDARS, TimeScale

_KEPT = (*DESCRIPTIONS, "units", "calendar", "flag_values", "flag_masks", "flag_meanings")
_GAPS = ("_FillValue", "missing_value")
SCALING = ("scale_factor", "add_offset")
#: The attributes that `interpret` reads.
ATTRIBUTES = frozenset({*_KEPT, *_GAPS, *SCALING, "_Unsigned", "valid_range", "valid_min", "valid_max"})

# What netCDF holds where nothing was written. For bytes it has none: every byte may be data.
_DEFAULT_FILLS = {
    "i2": 1 - 2**15,
    "i4": 1 - 2**31,
    "i8": 2 - 2**63,
    "u2": 2**16 - 1,
    "u4": 2**32 - 1,
    "u8": 2**64 - 2,
    "f4": 15.0 * 2**119,
    "f8": 15.0 * 2**119,
}


def interpret(
    name: str, dtype: DType, attrs: Mapping[str, Any], *, is_netcdf: bool
) -> tuple[Packing | Times | None, Attrs]:
    """What decodes a dataset's stored values, if they need it, and the attributes that its field keeps."""
    kept = {key: np.asarray(attrs[key]).tolist() for key in _KEPT if _is_plain(attrs.get(key))}
    if calendar := str(kept.get("calendar", "")).strip().lower():
        kept["calendar"] = CALENDARS.get(calendar, calendar)
    if dtype.kind not in "iuf":
        return None, kept
    packing = Packing.of(name, dtype, attrs, is_netcdf=is_netcdf)
    scale = TimeScale.of(kept)
    whole = dtype.kind != "f" and not (packing.scale or packing.offset)
    if scale and (datetimes := scale.datetime_type(whole=whole)):
        rest = {key: value for key, value in kept.items() if key not in ("units", "calendar")}
        return Times(packing, scale, datetimes), rest
    return None if packing.changes_nothing(dtype) else packing, kept


def _is_plain(value: Any) -> bool:
    """Whether an attribute is some text or finite numbers, which JSON can hold."""
    array = np.asarray(value)
    return bool(
        value.strip() if isinstance(value, str) else array.dtype.kind in "iuf" and np.isfinite(array).all()
    )


@dataclass(frozen=True)
class Packing:
    """How netCDF packs numbers and marks missing ones. Calling it on stored values gives those meant."""

    name: str
    #: The stored type, with the sign that ``_Unsigned`` gives it.
    stored: DType
    #: The type that holds the unpacked values, and NaN for gaps.
    floats: DType
    fills: tuple[Any, ...]
    #: The least and the greatest valid value. Either may be None.
    valid: tuple[Any, Any]
    scale: tuple[Any, ...]
    offset: tuple[Any, ...]
    #: No attribute names a fill value or a scale, so whole numbers stay so unless one is missing.
    keeps_type: bool

    @classmethod
    def of(cls, name: str, dtype: DType, attrs: Mapping[str, Any], *, is_netcdf: bool) -> Packing:
        own = stored = np.dtype(dtype.str).newbyteorder("=")
        if own.kind != "f" and "_Unsigned" in attrs:
            stored = np.dtype(f"{'u' if str(attrs['_Unsigned']).lower() == 'true' else 'i'}{own.itemsize}")
        for key in SCALING:
            if np.isnan(_numbers(attrs, key)).any():
                raise DataError(f"its attribute {key} is {attrs[key]!r}, which is no number", column=name)
        scale, offset = (tuple(_numbers(attrs, key)) for key in SCALING)
        marks = [mark for key in _GAPS for mark in _numbers(attrs, key) if mark == mark]
        keeps_type = not (marks or scale or offset)
        if is_netcdf and "_FillValue" not in attrs and own.str[1:] in _DEFAULT_FILLS:
            marks.append(own.type(_DEFAULT_FILLS[own.str[1:]]))
        fills = tuple(_as_stored(mark, own, stored) for mark in marks)
        valid = _valid_range(attrs, own, stored) if is_netcdf else (None, None)
        floats = _unpacked_type(stored, *scale, *offset)
        return cls(name, stored, floats, fills, valid, scale, offset, keeps_type)

    @property
    def dtype(self) -> DType:
        """The type to expect before any value has been read."""
        return self.stored if self.keeps_type and not self._has_range else self.floats

    @property
    def _has_range(self) -> bool:
        return any(limit is not None for limit in self.valid)

    def changes_nothing(self, dtype: DType) -> bool:
        return self.keeps_type and not (self.fills or self._has_range) and self.stored.kind == dtype.kind

    def unpack(self, values: Array) -> tuple[Array, Array]:
        """The values, scaled if they are to be, and a mask of those that are missing."""
        values = values.astype(values.dtype.newbyteorder("="), copy=False).view(self.stored)
        missing = np.zeros(values.shape, bool)
        for fill in self.fills:
            missing |= values == fill
        for limit, is_beyond in zip(self.valid, (np.less, np.greater), strict=True):
            if limit is not None:
                missing |= is_beyond(values, limit)
        if self.scale or self.offset:
            with np.errstate(over="ignore"):  # of fill values
                values = values.astype(_unpacked_type(self.stored, *self.scale))
                if self.scale:
                    values *= np.array(self.scale)
                values = values.astype(self.floats, copy=False)
                if self.offset:
                    values += np.array(self.offset)
        return values, missing

    def __call__(self, stored: Array) -> Array:
        values, missing = self.unpack(stored)
        has_gaps = missing.any()
        if self.keeps_type and not has_gaps:
            return values
        result, rounded = cast(values, self.floats)
        if rounded is not None and (rounded := rounded & ~missing).any():
            if not has_gaps:
                return values
            problem = f"{values[rounded][0]} cannot be held exactly beside missing values"
            raise DataError(problem, column=self.name)
        if has_gaps:
            result = result.copy() if np.may_share_memory(result, stored) else result
            np.putmask(result, missing, np.nan)
        return result


@dataclass(frozen=True)
class Times:
    """Turns stored numbers into the datetimes that they count."""

    packing: Packing
    scale: TimeScale
    dtype: DType

    def __call__(self, stored: Array) -> Array:
        return self.scale.datetimes(*self.packing.unpack(stored), self.dtype, self.packing.name)


def _valid_range(attrs: Mapping[str, Any], own: DType, stored: DType) -> tuple[Any, Any]:
    """The limits of the stored values. One that their type cannot hold was meant for other values."""

    def usable(key: str) -> list[Any]:
        limits = np.ravel(attrs.get(key, ()))
        if limits.dtype.kind == "f" and own.kind != "f" and any(each in attrs for each in SCALING):
            return []  # it is of the unpacked values
        fits = limits.dtype.kind in "iuf" and cast(limits, own)[1] is None
        return list(limits.astype(own).view(stored)) if fits else []

    if len(both := usable("valid_range")) == 2:
        return both[0], both[1]
    return next(iter(usable("valid_min")), None), next(iter(usable("valid_max")), None)


def _unpacked_type(stored: DType, *factors: Any) -> DType:
    """The type in which the netCDF library computes, but a float, as its whole numbers would overflow."""
    types = (each.dtype if each.dtype.kind == "f" else np.float64 for each in factors)
    return np.result_type(stored, np.float32, *types)


def _numbers(attrs: Mapping[str, Any], key: str) -> Array:
    """The numbers of an attribute, which some programs write as text. A word such as ``none`` is NaN."""
    array = np.asarray(() if attrs.get(key) is None else attrs[key]).reshape(-1)
    try:
        return array if array.dtype.kind in "iuf" else array[array.astype(bool)].astype(np.float64)
    except (TypeError, ValueError):
        return np.array([np.nan])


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
