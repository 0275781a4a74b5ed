"""Times as users write them: dates, and the step between the rows of a series."""

from __future__ import annotations

import re
from datetime import timedelta
from numbers import Real
from typing import Any

import numpy as np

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
    """Dates and times, as text or as objects, as ``datetime64``."""
    array = np.asarray(given)
    try:
        if array.dtype.kind in "MOU":
            return array.astype(np.datetime64)
    except (TypeError, ValueError):
        pass
    raise UsageError(f"{quote(array.tolist())} is not a date such as '2024-06-01'")


def check_step(step: Any) -> Any:
    """``step=`` as a positive number or ``timedelta64``."""
    size: Any = step
    if isinstance(step, str) and (found := re.fullmatch(r"(\d*) ?([A-Za-z]+)", step)):
        for unit, others in _UNITS.items():
            if found[2] == unit or found[2].removesuffix("s") in others:
                size = np.array(int(found[1] or 1), f"m8[{unit}]")[()]
    elif isinstance(step, timedelta):
        size = np.timedelta64(step)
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
