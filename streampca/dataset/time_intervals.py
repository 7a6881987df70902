"""The midpoints of the intervals in a time coordinate's CF `bounds`.

A mean's timestamp may be anywhere in its interval. CESM dates January's mean 1 February.
Only a timestamp outside its half-open interval [start, stop) is replaced by the midpoint.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from streampca.basics import Array
from streampca.readers.labels import Coordinate, dates
from streampca.readers.labels.batches import rebatch
from streampca.readers.labels.times import TIME_ZONE, Attributes
from streampca.tuning import get_tuning

_MILLISECOND_UNITS = "milliseconds since 1970-01-01"
_MAX_YEAR_DAYS = 366
_TIMESTAMP_TOLERANCE = 0.05
"""The fraction of its interval by which a timestamp may exceed it, as 1 Feb for 1 to 31 Jan."""


def _covers_whole_years(start_days: Array, stop_days: Array, attrs: Attributes) -> Array:
    """Return True for each interval whose ends have the same month and day."""
    starts, stops = (dates.decode_days(days, attrs) for days in (start_days, stop_days))
    pairs = zip(starts, stops, strict=True)
    return np.array([(start.month, start.day) == (stop.month, stop.day) for start, stop in pairs])


def _iterate_intervals(time: Coordinate, bounds: Coordinate) -> Iterator[tuple[Array, Array]]:
    """Yield batches of timestamps and of midpoints, in milliseconds since 1970.

    A timestamp in [start, stop) is yielded in place of its midpoint.
    A midpoint is NaN if its bounds are missing or do not contain the timestamp. It is also NaN
    for a climatology that is declared with `bounds`, as by `cdo ymonmean`: January 1981 to
    January 2010 has no meaningful midpoint.
    """
    batch_length = get_tuning().max_batch_label_count
    batches = (
        rebatch(time.iterate_batches(), batch_length),
        rebatch(bounds.iterate_batches(), 2 * batch_length),
    )
    for time_labels, bound_labels in zip(*batches, strict=True):
        timestamps = dates.to_unix_days(time_labels, time.attrs)
        bound_days = dates.to_unix_days(bound_labels, bounds.attrs).reshape(-1, 2)
        bound_days[~(np.abs(bound_days) < dates.MAX_DAYS)] = np.nan  # undeclared fill values
        starts, stops = np.sort(bound_days).T
        midpoints, durations = (starts + stops) / 2, stops - starts
        is_valid = np.abs(timestamps - midpoints) <= (0.5 + _TIMESTAMP_TOLERANCE) * durations
        if (is_long := is_valid & (durations > _MAX_YEAR_DAYS)).any():
            is_valid[is_long] = _covers_whole_years(starts[is_long], stops[is_long], bounds.attrs)
        timestamps, starts, stops, midpoints = (
            np.round(days * dates.DAY_MILLISECONDS)
            for days in (timestamps, starts, stops, midpoints)
        )
        is_inside = (starts <= timestamps) & (timestamps < stops)
        yield timestamps, np.where(is_valid, np.where(is_inside, timestamps, midpoints), np.nan)


def _iterate_midpoints(time: Coordinate, bounds: Coordinate) -> Iterator[Array]:
    for timestamps, midpoints in _iterate_intervals(time, bounds):
        yield np.where(np.isnan(midpoints), timestamps, midpoints)


def get_midpoints(time: Coordinate, bounds: Coordinate, shape: tuple[int, ...]) -> Coordinate:
    """Return `time` with each timestamp outside [start, stop) replaced by its valid midpoint."""
    attrs = {"units": _MILLISECOND_UNITS, "calendar": dates.get_calendar(time.attrs)}
    attrs |= {TIME_ZONE: time.attrs[TIME_ZONE]} if TIME_ZONE in time.attrs else {}
    read = partial(_iterate_midpoints, time, bounds)
    return Coordinate.from_batches(time.dims, read, attrs, shape=shape)


def count_midpoints(time: Coordinate, bounds: Coordinate) -> tuple[int, int]:
    """Return how many timestamps a midpoint replaces, and how many have no valid midpoint."""
    shifted_count = invalid_count = 0
    for timestamps, midpoints in _iterate_intervals(time, bounds):
        shifted_count += int(np.count_nonzero(np.abs(midpoints - timestamps) > 0))
        invalid_count += int(np.count_nonzero(np.isnan(midpoints)))
    return shifted_count, invalid_count


def has_month_boundary_timestamps(time: Coordinate) -> bool:
    """Return True if every timestamp is both the end of one month and the start of the next."""
    return all(
        (batch == expected).all()
        for component, expected in (("hour", 0), ("day", 1))
        for batch in dates.get_date_component(time, component).iterate_batches()
    )
