"""Parse CF time units with cftime, with a shim for `months since` and `years since`.

cftime supplies the unit spellings, the epoch and the calendar. Callers apply the resulting affine
map to whole arrays: decoding and encoding one cftime object for each label costs 6 µs.
"""

import datetime
import re
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from streampca.basics import FLOAT64, Array

if TYPE_CHECKING:
    import cftime

NAT_INTEGER = np.iinfo(np.int64).min  # how NumPy and xarray store NaT
SECOND_NANOSECONDS = 10**9
DAY_NANOSECONDS = 86_400 * SECOND_NANOSECONDS
REAL_CALENDARS = ("standard", "gregorian", "proleptic_gregorian", "julian")
"""cftime's ordinals are Julian day numbers in each of these, so their dates are comparable."""
MONTH_STEPS = {"years": 12, "yrs": 12, "months": 1}
# UDUNITS has these units, and cftime does not.
_EXTRA_STEPS = {"nanoseconds": 1, "nanosecs": 1, "nsecs": 1, "ns": 1, "usecs": 1000, "us": 1000}
_EXTRA_STEPS["weeks"] = 7 * DAY_NANOSECONDS
_UDUNITS_MONTH_DAYS = 365.242198781 / 12


class TimeUnits(NamedTuple):
    """The number n denotes `origin + n * step`, in months if `is_monthly`, else in nanoseconds."""

    step: int
    is_monthly: bool
    origin: int = 0
    epoch_text: str = ""
    epoch: cftime.datetime | None = None
    """A cftime date, or None for durations."""

    @property
    def conversion_key(self) -> tuple[object, ...]:
        """A key that is equal for units that an affine map converts into each other."""
        if (epoch := self.epoch) is None:
            return (self.is_monthly,)
        if self.is_monthly:
            return epoch.calendar, epoch.day, epoch.hour, epoch.minute, epoch.second
        return ("standard" if epoch.calendar in REAL_CALENDARS else epoch.calendar,)

    def format_with_unit(self, unit: str) -> str:
        return f"{unit} since {self.epoch_text}" if self.epoch_text else unit


def mask_missing_times(numbers: Array) -> Array:
    """Return CF `numbers` as float64, with NaN for NaT."""
    return np.where(numbers == NAT_INTEGER, np.nan, numbers.astype(FLOAT64))


def normalize_calendar(calendar: str) -> str:
    """Return cftime's spelling of `calendar`. A bare year length, as "360", means "360_day"."""
    calendar = calendar.strip().lower()
    return f"{calendar}_day" if calendar.isdigit() else calendar


def _parse_step(unit: str) -> int:
    """Return the nanoseconds in `unit`. Raise ValueError if it is not a unit of time."""
    import cftime

    if step := _EXTRA_STEPS.get(unit) or _EXTRA_STEPS.get(f"{unit}s"):
        return step
    start, stop = cftime.num2date([0, 1], f"{unit} since 2000-01-01", "noleap")
    return int((stop - start) // datetime.timedelta(microseconds=1)) * 1000


def _parse_epoch(text: str, calendar: str) -> tuple[cftime.datetime, int]:
    """Return the epoch as a cftime date, and as nanoseconds since the calendar's ordinal 0."""
    import cftime

    # cftime requires a month and a day, ignores an hour without minutes, and drops nanoseconds.
    if match := re.fullmatch(r"-?\d+(-\d+)?", text):
        text += "-01" if match[1] else "-01-01"
    text = re.sub(r"^(\S+?[ T]\d\d?)$", r"\1:00", text)
    fraction = re.search(r":\d+\.(\d{1,9})", text)
    date = cftime.num2date(0, "days since " + re.sub(r"(:\d+)\.\d+", r"\1", text), calendar)
    seconds = ((int(date.toordinal()) * 24 + date.hour) * 60 + date.minute) * 60 + date.second
    nanoseconds = int(fraction[1].ljust(9, "0")) if fraction else 0
    return date, seconds * SECOND_NANOSECONDS + nanoseconds


@lru_cache(maxsize=256)
def parse_time_units(units: str, calendar: str) -> TimeUnits | None:
    """Parse "UNIT since EPOCH", or "UNIT" for durations. Return None if they are not valid."""
    unit, *since = re.split(r"\s+since\s+", units.strip(), maxsplit=1, flags=re.IGNORECASE)
    month_count = MONTH_STEPS.get(unit.lower().removesuffix("s") + "s")
    try:
        step = month_count or _parse_step(unit.lower())
        if not since:
            return TimeUnits(step, bool(month_count))
        epoch, origin = _parse_epoch(since[0], normalize_calendar(calendar))
    except ValueError, TypeError:
        return None
    if month_count:
        origin = epoch.year * 12 + epoch.month - 1
    return TimeUnits(step, bool(month_count), origin, since[0], epoch)


def convert_months_to_days(numbers: Array, units: TimeUnits) -> Array:
    """Return the days since the epoch for `numbers` in monthly `units`.

    Monthly data counts calendar months, which cftime and xarray decode only in `360_day`.
    A fractional part is a fraction of that month's own length.
    """
    months = mask_missing_times(numbers) * units.step
    if (epoch := units.epoch) is None:
        return np.asarray(months * _UDUNITS_MONTH_DAYS)

    def get_first_ordinal(offset: float) -> int:
        year, month = divmod(units.origin + int(offset), 12)
        return int(epoch.replace(year=year, month=month + 1, day=1).toordinal())

    is_finite, days = np.isfinite(months), np.full(months.shape, np.nan)
    offsets, inverse = np.unique(np.floor(months[is_finite]), return_inverse=True)
    starts, stops = (np.array([get_first_ordinal(m + n) for m in offsets]) for n in (0, 1))
    lengths, starts = stops - starts, starts - get_first_ordinal(0)
    days[is_finite] = starts[inverse] + months[is_finite] % 1 * lengths[inverse]
    return days
