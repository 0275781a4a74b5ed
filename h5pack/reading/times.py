"""Times as users write them: dates, how they compare, and the step between the rows of a series."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from datetime import date, timedelta
from numbers import Real
from typing import Any

import numpy as np

from h5pack.casting import cast
from h5pack.errors import UsageError, quote
from h5pack.schema import Array

# NumPy's units, and their other spellings.
_UNITS = {
    "ns": (),
    "us": (),
    "ms": (),
    "s": ("sec", "second"),
    "m": ("min", "minute"),
    "h": ("H", "hour"),
    "D": ("d", "day"),
    "W": ("w", "week"),
    "M": ("mo", "month"),
    "Y": ("y", "year"),
}


def as_datetimes(given: Any) -> Array:
    """Dates and times, as text or as objects, as ``datetime64``. Those with a zone become UTC."""
    array = np.asarray(given)
    if array.dtype.kind == "M":
        return array
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*timezone")
        times = [_as_datetime(each) for each in array.reshape(-1).tolist()]
    return np.array(times, np.datetime64).reshape(array.shape)


def _as_datetime(given: Any) -> np.datetime64:
    is_text = isinstance(given, str) and not re.match(r"\s*\d{5}", given)  # to NumPy, 20240601 is a year
    if is_text or isinstance(given, date | np.datetime64 | None):
        with suppress(TypeError, ValueError):
            return np.datetime64(_with_nanoseconds(given))
    raise UsageError(f"{quote(given)} is not a date such as '2024-06-01'")


def as_durations(given: Any) -> Array:
    """Durations, as objects, as ``timedelta64``."""
    array = np.asarray(given)
    return np.array([_with_nanoseconds(each) for each in array.flat], np.timedelta64).reshape(array.shape)


def _with_nanoseconds(time: Any) -> Any:
    """A time or duration of pandas as NumPy's own, if NumPy would drop its nanoseconds."""
    return time.to_numpy() if getattr(time, "nanosecond", 0) or getattr(time, "nanoseconds", 0) else time


def compare_values(compare: Callable[[Any, Any], Any], one: Array, other: Any) -> Any:
    """``compare(one, other)``, also for times that the other's unit cannot hold.

    NumPy compares times in the finer unit, and in nanoseconds the year 9999 wraps round to 1816.
    """
    if one.dtype.kind not in "Mm" or np.asarray(other).dtype.kind != one.dtype.kind:
        return compare(one, other)
    both = one, np.atleast_1d(other)
    (left, left_lost), (right, right_lost) = (cast(times, np.result_type(*both)) for times in both)
    if left_lost is None and right_lost is None:
        return compare(left, right)
    # A time that does not fit lies beyond all that do, on the side of its sign.
    sides = [
        0 if lost is None else lost * np.sign(times.astype(np.int64))
        for times, lost in zip(both, (left_lost, right_lost), strict=True)
    ]
    is_apart = (sides[0] != sides[1]) & ~np.isnat(one) & ~np.isnat(other)
    return np.where(is_apart, compare(*sides), compare(left, right))


def check_step(step: Any) -> Any:
    """``step=`` as a positive number or ``timedelta64``."""
    size: Any = step
    if isinstance(step, str) and (found := re.fullmatch(r"(\d*) ?([A-Za-z]+)", step)):
        for unit, others in _UNITS.items():
            if found[2] == unit or found[2].removesuffix("s") in others:
                size = np.array(int(found[1] or 1), f"m8[{unit}]")[()]
    elif isinstance(step, timedelta):
        size = as_durations(step)[()]
    if not isinstance(size, Real | np.timedelta64) or not np.asarray(size).astype(float) > 0:
        raise UsageError(
            f'step= takes a positive number, a time such as "15min", "1h" or "1D", or "any", not {step!r}'
        )
    return size


def find_gaps(times: Array, step: Any, label: str) -> Array:
    """Whether each of some ascending times, but the first, is more than ``step`` after the one before."""
    if (times.dtype.kind in "Mm") != isinstance(step, np.timedelta64):
        kind, example = ("times", '"1h"') if times.dtype.kind in "Mm" else ("numbers", "1")
        raise UsageError(f"{label} holds {kind}, so it needs a step such as step={example}")
    if times.dtype.kind == "f":  # 0.3 - 0.2 is not quite 0.1
        slack = np.minimum(4 * np.spacing(np.maximum(abs(times[1:]), abs(times[:-1]))), step / 2)
        return np.asarray(np.diff(times) > step + slack)
    if times.dtype.kind in "biu":
        return np.asarray(np.diff(times.astype(np.uint64)) > step)  # differences are right even if it wraps
    if (unit := np.datetime_data(step.dtype)[0]) in ("M", "Y"):
        if times.dtype.kind == "m":
            raise UsageError(f'{label} holds durations, which have no months; give days, as in step="31D"')
        times = times.astype(f"M8[{unit}]")
    return np.asarray(np.diff(times) > step)
