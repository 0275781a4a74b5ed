"""Times that are counted from an origin, as in ``days since 2020-01-01``, in any of netCDF's calendars."""

from __future__ import annotations

import re
from dataclasses import dataclass
from datetime import date, timedelta
from fractions import Fraction

import numpy as np

from h5pack.errors import DataError
from h5pack.extras import need
from h5pack.schema import Array, Attrs, DType

_SECOND = 10**9
_NANOSECONDS = {
    name: size
    for names, size in {
        "day d": 86400 * _SECOND,
        "hour hr h": 3600 * _SECOND,
        "minute min": 60 * _SECOND,
        "second sec s": _SECOND,
        "millisecond millisec msec ms": 10**6,
        "microsecond microsec us": 10**3,
        "nanosecond ns": 1,
    }.items()
    for name in names.split()
}
_UNITS = re.compile(
    r"\s*(?P<unit>[a-z]+)\s+since\s+(?P<day>-?\d{1,4}-\d\d?-\d\d?)"
    r"(?:(?:t|\s+)(?P<hour>\d\d?)(?::(?P<minute>\d\d?)(?::(?P<second>\d\d?)(?P<fraction>\.\d*)?)?)?)?"
    r"\s*(?:z|utc|gmt)?\s*(?:(?P<sign>[-+]|(?<=\s))(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?\s*"
)
#: Other names for calendars. NumPy's dates serve for the standard one and the proleptic Gregorian.
CALENDARS = {"gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}
_NUMPY_CALENDARS = ("standard", "proleptic_gregorian")
# Before this day, the standard calendar is the Julian one.
_REFORM = np.datetime64("1582-10-15")


@dataclass(frozen=True)
class TimeScale:
    """A unit of time and an origin, in nanoseconds. The origin counts from 1970 in its calendar."""

    unit: int
    origin: int
    calendar: str

    @classmethod
    def of(cls, attrs: Attrs) -> TimeScale | None:
        """The scale that ``units`` and ``calendar`` give. None if they give none, as months do not."""
        found = _UNITS.fullmatch(str(attrs.get("units")).lower())
        unit = found and (
            _NANOSECONDS.get(found["unit"]) or _NANOSECONDS.get(found["unit"].removesuffix("s"))
        )
        if not found or not unit:
            return None
        cftime = need("cftime", "science", "times that count from an origin")
        calendar = str(attrs.get("calendar", "standard"))
        try:
            day, epoch = (
                cftime.num2date(0, f"days since {each}", calendar) for each in (found["day"], "1970-01-01")
            )
        except ValueError:  # no such date or calendar
            return None
        hour, minute, second, hours, minutes = (
            int(found[part] or 0) for part in ("hour", "minute", "second", "hours", "minutes")
        )
        ahead = (-60 if found["sign"] == "-" else 60) * (60 * hours + minutes)
        seconds = (day - epoch) // timedelta(seconds=1) + 3600 * hour + 60 * minute + second - ahead
        return cls(unit, round((seconds + Fraction(f"0{found['fraction'] or '.'}0")) * _SECOND), calendar)

    def datetime_type(self, *, whole: bool) -> DType | None:
        """The type that holds these times, if their counts are ``whole`` or not. None in other calendars."""
        if self.calendar not in _NUMPY_CALENDARS:
            return None
        if whole and not self.unit % _SECOND and not self.origin % _SECOND:
            return np.dtype("M8[s]")
        return np.dtype("M8[ns]" if self.unit % 1000 or self.origin % 1000 else "M8[us]")

    def datetimes(self, counts: Array, missing: Array, dtype: DType, name: str) -> Array:
        """The times that the counts stand for."""
        tick = int(np.timedelta64(1, np.datetime_data(dtype)[0]) // np.timedelta64(1, "ns"))  # type: ignore[call-overload]
        step, origin = self.unit // tick, self.origin // tick
        # xarray writes a missing time as the least int64.
        missing = missing | (np.isnan(counts) if counts.dtype.kind == "f" else counts == np.int64(-(2**63)))
        counts = np.where(missing, counts.dtype.type(0), counts)
        far = ~(np.abs(counts * np.float64(step)) + abs(float(origin)) < 2.0**63) & ~missing
        if far.any() or abs(origin) >= 2**63:
            raise DataError(f"{counts.flat[far.argmax()]} is too far from its origin for a date", column=name)
        whole = np.floor(counts) if counts.dtype.kind == "f" else counts
        ticks = whole.astype(np.int64) * step + origin
        if counts.dtype.kind == "f":
            exact = ticks = ticks + np.rint((counts - whole) * np.float64(step)).astype(np.int64)
            # No float is 1/24 of a day, so a count means the round time that lies within its precision.
            slack = np.spacing(np.abs(counts)) * np.float64(step)
            for grain in (_SECOND // 1000 // tick, _SECOND // tick):
                rounded = (exact + grain // 2) // grain * grain
                ticks = np.where(np.abs(rounded - exact) <= slack, rounded, ticks)
        times = np.where(missing, np.int64(-(2**63)), ticks).view(dtype)
        if self.calendar == "standard" and (early := times.astype("M8[D]") < _REFORM).any():
            times[early] = _with_julian_dates(times[early], name)
        return times

    def recount(self, counts: Array, other: TimeScale) -> Array:
        """The counts on another scale of the same calendar. Whole numbers keep their type if they can."""
        moved = counts * np.float64(self.unit / other.unit) + (self.origin - other.origin) / other.unit
        with np.errstate(invalid="ignore"):
            kept = moved.astype(counts.dtype)
        return np.asarray(kept if np.array_equal(kept, moved) else moved)


def _with_julian_dates(times: Array, name: str) -> Array:
    """Early times under the dates that their file means. A climatology often lies in the year 1."""
    cftime, days = need("cftime", "science", "times that count from an origin"), times.astype("M8[D]")
    distinct, places = np.unique(days.view(np.int64), return_inverse=True)
    try:
        found = cftime.num2date(distinct, "days since 1970-01-01", "standard")
        dates = np.array([date(each.year, each.month, each.day) for each in found], "M8[D]")
    except ValueError:
        remedy = "set its calendar to julian to store its numbers, or leave it out with --drop"
        raise DataError(f"it holds a day before 1582 that NumPy lacks; {remedy}", column=name) from None
    return np.asarray(dates[places] + (times - days))
