"""Narrow replacements for names that data pickles use, but that could do harm or cost an import."""

from __future__ import annotations

import datetime
from importlib import import_module
from math import prod
from typing import Any

import numpy as np

from h5pack.errors import DataError, quote
from h5pack.formats.objects.lazy import PickledSparse
from h5pack.schema import Array, DType


def refusal(name: str) -> DataError:
    return DataError(
        f"this pickle uses {quote(name, 120)}, which is not on the allow-list, as loading it could run code; "
        "if you trust the file, pass --trust-pickle"
    )


def _rebuilt(dtype: DType) -> DType:
    """The same type made afresh. A pickle can set a dtype's flags so that NumPy takes data for pointers."""
    if dtype.names is not None:
        fields = [dtype.fields[name] for name in dtype.names] if dtype.fields else []
        formats, offsets = [_rebuilt(field[0]) for field in fields], [field[1] for field in fields]
        return np.dtype(
            {"names": dtype.names, "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize}
        )
    if dtype.subdtype is not None:
        return np.dtype((_rebuilt(dtype.subdtype[0]), dtype.subdtype[1]))
    return dtype if dtype.kind == "T" else np.dtype(dtype.str)


class _CheckedArray(np.ndarray[Any, Any]):
    """An array that looks at its pickled state before NumPy does."""

    def __setstate__(self, state: Any) -> None:
        *_, shape, dtype, fortran, data = state
        dtype = _rebuilt(dtype)
        if len(data) != prod(shape) * (1 if dtype.hasobject else dtype.itemsize):
            raise ValueError(f"an array's data do not fill its shape {shape}")
        super().__setstate__((1, shape, dtype, fortran, data))


class _ArrayClass:
    """Stands for ``numpy.ndarray`` as an argument. Called, the real one makes pointers of any bytes."""

    def __new__(cls, *arguments: Any) -> _ArrayClass:
        raise refusal("numpy.ndarray()")


def _reconstruct(kind: Any, shape: Any, dtype: Any) -> Array:
    return _CheckedArray(0, np.int8)


def _reconstruct_masked(kind: Any, base: Any, shape: Any, dtype: Any) -> Any:
    return np.ma.array(np.empty(0, np.int8), mask=np.empty(0, bool))


def _from_buffer(data: Any, dtype: DType, shape: Any, order: Any, axes: Any = None) -> Array:
    array = np.frombuffer(data, _rebuilt(dtype))
    if order == "K" and axes is not None:
        return array.reshape(shape).transpose(axes)
    return array.reshape(shape, order=order)


def _scalar(dtype: DType, data: Any) -> Any:
    if dtype.kind == "O":
        return data
    dtype = _rebuilt(dtype)
    return np.frombuffer(data, dtype, 1)[0] if dtype.itemsize else dtype.type()


def _encode(text: str, encoding: str) -> bytes:
    """How Python 3 writes bytes in protocol 2."""
    if encoding != "latin1":
        raise refusal(f"_codecs.encode(..., {encoding})")
    return text.encode("latin-1")


def _zone_by_key(key: str, from_cache: Any = True) -> datetime.tzinfo:
    from zoneinfo import ZoneInfo

    return ZoneInfo(key)


def _zone_maker(owner: Any, name: Any) -> Any:
    """A ZoneInfo pickles as ``getattr(ZoneInfo, "_unpickle")``. No attribute is ever looked up."""
    if name != "_unpickle" or owner is not import_module("zoneinfo").ZoneInfo:
        raise refusal("builtins.getattr")
    return _zone_by_key


def _pytz_zone(key: str = "UTC", offset_seconds: int | None = None, *rest: Any) -> datetime.tzinfo:
    """Times are stored in UTC, so the offset that a pytz zone carries is all that matters of it."""
    if offset_seconds is None:
        return datetime.timezone.utc if key == "UTC" else _zone_by_key(key)
    return datetime.timezone(datetime.timedelta(seconds=offset_seconds))


def _pytz_offset(minutes: int) -> datetime.tzinfo:
    return datetime.timezone(datetime.timedelta(minutes=minutes))


def _no_time(*_: Any) -> Any:
    return import_module("pandas").NaT


def _timestamp(value: int, frequency: Any = None, zone: Any = None) -> Any:
    """Up to pandas 1.2 these were the arguments, which newer versions would take for a year and a month."""
    return import_module("pandas").Timestamp(value, tz=zone)


class _BlockMaker:
    """pandas 1.3 pickles each block as ``functools.partial(new_block, ndim=...)``."""

    def __init__(self, function: Any) -> None:
        if function is not import_module("pandas._libs.internals")._unpickle_block:
            raise refusal("functools.partial")
        self._function = function

    def __setstate__(self, state: Any) -> None:
        self._ndim = state[2]["ndim"]

    def __call__(self, values: Any, placement: Any) -> Any:
        return self._function(values, placement, self._ndim)


def _restore_arrow(data: Any) -> Any:
    array = import_module("pyarrow.lib")._restore_array(data)
    array.validate(full=True)
    return array


class JoblibArray:
    """What joblib pickles in an array's place. The array's bytes follow it, outside the pickle format."""

    shape: tuple[int, ...]
    order: str
    dtype: DType
    numpy_array_alignment_bytes: int | None = None

    def __setstate__(self, state: dict[Any, Any]) -> None:
        parts = {key.decode() if isinstance(key, bytes) else key: value for key, value in state.items()}
        self.shape, self.dtype = tuple(parts["shape"]), _rebuilt(parts["dtype"])
        self.order = "F" if parts["order"] in ("F", b"F") else "C"
        self.numpy_array_alignment_bytes = parts.get("numpy_array_alignment_bytes")


_SPARSE = {format: type(format, (PickledSparse,), {"format": format}) for format in ("csr", "csc", "coo")}

BY_NAME: dict[tuple[str, str], Any] = {
    **{("numpy", name): _ArrayClass for name in ("ndarray", "matrix", "memmap", "recarray")},
    ("numpy.rec", "recarray"): _ArrayClass,
    ("numpy.matrixlib.defmatrix", "matrix"): _ArrayClass,
    ("numpy.ma.core", "_mareconstruct"): _reconstruct_masked,
    **{
        (f"numpy.{core}.{module}", name): stand_in
        for core in ("core", "_core")
        for module, name, stand_in in (
            ("memmap", "memmap", _ArrayClass),
            ("records", "recarray", _ArrayClass),
            ("multiarray", "_reconstruct", _reconstruct),
            ("multiarray", "scalar", _scalar),
            ("numeric", "_frombuffer", _from_buffer),
        )
    },
    **{
        (f"scipy.sparse.{module}", f"{format}_{kind}"): stand_in
        for format, stand_in in _SPARSE.items()
        for module in (format, f"_{format}", "_arrays")
        for kind in ("matrix", "array")
    },
    ("_codecs", "encode"): _encode,
    ("builtins", "getattr"): _zone_maker,
    ("functools", "partial"): _BlockMaker,
    ("pandas._libs.tslibs.nattype", "_nat_unpickle"): _no_time,
    ("pandas._libs.tslibs.nattype", "__nat_unpickle"): _no_time,
    ("pandas._libs.tslibs.timestamps", "Timestamp"): _timestamp,
    ("pyarrow.lib", "_restore_array"): _restore_arrow,
    ("pytz", "_UTC"): _pytz_zone,
    ("pytz", "_p"): _pytz_zone,
    ("pytz", "FixedOffset"): _pytz_offset,
}
