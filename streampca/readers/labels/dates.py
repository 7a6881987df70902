"""Dates of any CF calendar, as days since 1970 and as components such as the month."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from streampca.basics import Array
from streampca.readers.labels import Coordinate, time_units
from streampca.readers.labels.batches import TEXT
from streampca.readers.labels.time_units import DAY_NANOSECONDS
from streampca.readers.labels.times import TIME_ZONE, Attributes, get_time_units, is_time

DAY_MILLISECONDS = 86_400_000
MAX_DAYS = 100_000_000
"""The maximum distance from 1970 that cftime decodes, since it counts microseconds in int64."""
EARLY_YEAR_WARNING = "this date/calendar"
"""The prefix of cftime's warning about a year before 1, which it still decodes."""
_EPOCH_UNITS = "days since 1970-01-01"
_SEASONS = np.array(["DJF", "MAM", "JJA", "SON", ""], TEXT)
_CFTIME_FIELDS = {"year": "year", "month": "month", "day": "day"}
_CFTIME_FIELDS |= {"dayofyear": "dayofyr", "dayofweek": "dayofwk"}
DATE_COMPONENTS = (*_CFTIME_FIELDS, "season", "quarter", "hour", "minute")
"""The date components. Their names and values are those of xarray's `dt` accessor."""
_COMPONENT_RANGES = {
    "month": range(1, 13), "day": range(1, 32), "dayofyear": range(1, 367), "dayofweek": range(7),
    "quarter": range(1, 5), "hour": range(24), "minute": range(60),
}  # fmt: skip
_STANDARD_YEAR_DAYS = 365.2425


def contains_dates(coordinate: Coordinate) -> bool:
    """Return True if `coordinate` has decodable CF dates, or datetime64 labels."""
    if is_time(coordinate.attrs) and (units := get_time_units(coordinate.attrs)):
        return units.epoch is not None
    return coordinate.read_dtype().kind == "M"


def get_calendar(attrs: Attributes) -> str:
    """Return the calendar in `attrs`. The default is CF's, or NumPy's if they have no `units`."""
    default = "standard" if "units" in attrs else "proleptic_gregorian"
    return time_units.normalize_calendar(str(attrs.get("calendar", default)))


def compute_day_offset(year: int, month: int, day: int, attrs: Attributes) -> int:
    """Return the days from 1970-01-01 to a date, in the calendar of `attrs`."""
    import cftime

    create_date = partial(cftime.datetime, calendar=get_calendar(attrs))
    return int(create_date(year, month, day).toordinal() - create_date(1970, 1, 1).toordinal())


def decode_days(days: float | Array, attrs: Attributes) -> Any:
    """Return the cftime dates that are `days` after 1970-01-01, in the calendar of `attrs`."""
    import cftime

    return cftime.num2date(days, _EPOCH_UNITS, get_calendar(attrs))


def compute_month_start(month_index: int, attrs: Attributes) -> int:
    """Return the days from 1970-01-01 to the month with index year × 12 + month − 1."""
    return compute_day_offset(month_index // 12, month_index % 12 + 1, 1, attrs)


def to_unix_days(labels: Array, attrs: Attributes) -> Array:
    """Return date `labels` as float64 days in their own calendar, with NaN for missing dates."""
    if labels.dtype.kind == "M":
        return np.asarray((labels - np.datetime64(0, "D")) / np.timedelta64(1, "D"))
    numbers, units = time_units.mask_missing_times(labels), get_time_units(attrs)
    unix_epoch = get_time_units({**attrs, "units": _EPOCH_UNITS})
    assert units and unix_epoch
    if units.is_monthly:
        days = time_units.convert_months_to_days(numbers, units)
        return to_unix_days(days, {**attrs, "units": units.format_with_unit("days")})
    offset_days = (units.origin - unix_epoch.origin) / DAY_NANOSECONDS
    return np.asarray(numbers / (DAY_NANOSECONDS / units.step) + offset_days)


def to_standard_days(labels: Array, attrs: Attributes) -> Array:
    """Return days since 1970, scaled so that a year has the same length in every calendar."""
    is_real = get_calendar(attrs) in time_units.REAL_CALENDARS
    scale = 1 if is_real else _STANDARD_YEAR_DAYS / compute_day_offset(1971, 1, 1, attrs)
    return to_unix_days(labels, attrs) * scale


def to_local_milliseconds(labels: Array, attrs: Attributes) -> Array:
    """Return local milliseconds since 1970. They are rounded, so midnight stays in its day."""
    times = np.round(to_unix_days(labels, attrs) * DAY_MILLISECONDS)
    if TIME_ZONE in attrs:
        import pandas as pd

        is_finite = np.isfinite(times)
        utc = pd.DatetimeIndex(times[is_finite].astype(np.int64).astype("M8[ms]"), tz="UTC")
        local = utc.tz_convert(attrs[TIME_ZONE]).tz_localize(None)
        times[is_finite] = local.to_numpy().view(np.int64)
    return times


def _compute_component(component: str, milliseconds: Array, attrs: Attributes) -> Array:
    """cftime decodes each distinct day once. xarray's `dt` would decode every time step."""
    if component in ("season", "quarter"):
        months = _compute_component("month", milliseconds, attrs)
        if component == "quarter":
            return np.asarray((months + 2) // 3)
        return np.asarray(_SEASONS[np.nan_to_num(months % 12 // 3, nan=-1).astype(int)])
    if component in ("hour", "minute"):
        minutes = milliseconds % DAY_MILLISECONDS // 60_000
        return np.asarray(minutes // 60 if component == "hour" else minutes % 60)
    is_finite, values = np.isfinite(milliseconds), np.full(milliseconds.shape, np.nan)
    days, inverse = np.unique(milliseconds[is_finite] // DAY_MILLISECONDS, return_inverse=True)
    dates = decode_days(days.astype(np.int64), attrs) if days.size else ()
    values[is_finite] = np.array([getattr(d, _CFTIME_FIELDS[component]) for d in dates])[inverse]
    return values


def validate_date_component(component: str, label: str) -> None:
    """Raise ValueError if the date `component` can never have the value `label`."""
    if component == "season" and label not in _SEASONS:
        raise ValueError(
            "the seasons are DJF, MAM, JJA and SON. Give any other as months, as in time.month=6:9"
        )
    if (values := _COMPONENT_RANGES.get(component)) and float(label) not in values:
        raise ValueError(f"{component} runs from {values[0]} to {values[-1]}")


def _iterate_component(time: Coordinate, component: str) -> Iterator[Array]:
    for batch in time.iterate_batches():
        yield _compute_component(component, to_local_milliseconds(batch, time.attrs), time.attrs)


def get_date_component(time: Coordinate, component: str) -> Coordinate:
    """Return `component`, such as "month", of each date. It is flat for any `time.dims`."""
    return Coordinate.from_batches(time.dims, partial(_iterate_component, time, component))
