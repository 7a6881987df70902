"""Match a vector's dates to the intervals of a time coordinate that has CF bounds."""

from dataclasses import replace

import numpy as np

from streampca.basics import Array
from streampca.dataset.label_keys import KeyPair
from streampca.dataset.named_vectors import as_dates
from streampca.dataset.time_intervals import get_midpoints
from streampca.dataset.vectors.layouts import Layout
from streampca.dataset.vectors.vector_readers import LabeledVector
from streampca.errors import OptionError
from streampca.readers.labels import Coordinate, dates
from streampca.readers.labels.dates import DAY_MILLISECONDS

_ROUNDING_DAYS = 1 / DAY_MILLISECONDS


def _read_days(time: Coordinate) -> Array:
    batches = (dates.to_unix_days(batch, time.attrs) for batch in time.iterate_batches())
    return np.concatenate([np.empty(0), *batches])


def _encode_days(days: Array, time: Coordinate) -> Array:
    """Return increasing codes that are equal for the same date and time in any calendar."""
    day_numbers, milliseconds = np.divmod(np.round(days * DAY_MILLISECONDS), DAY_MILLISECONDS)
    codes, is_valid = np.full(days.shape, np.nan), np.abs(days) < dates.MAX_DAYS
    if is_valid.any():
        unique_days, inverse = np.unique(day_numbers[is_valid], return_inverse=True)
        calendar_dates = dates.decode_days(unique_days, time.attrs)
        ordinals = np.array([(d.year * 12 + d.month) * 31 + d.day for d in calendar_dates], float)
        codes[is_valid] = ordinals[inverse] * DAY_MILLISECONDS + milliseconds[is_valid]
    return codes


def _encode_dates(time: Coordinate) -> Array:
    return _encode_days(_read_days(time), time)


def _read_intervals(time: Coordinate, bounds: Coordinate | None) -> Array:
    """Return the starts, the times as `select` uses them, and the stops, in days.

    All three equal the timestamp where `bounds` are absent or invalid.
    """
    timestamps = _read_days(time)
    if not bounds or not dates.contains_dates(bounds):
        return np.broadcast_to(timestamps, (3, len(timestamps)))
    starts, stops = np.sort(_read_days(bounds).reshape(-1, 2)).T
    times = _read_days(get_midpoints(time, bounds, (-1,)))
    is_valid = (starts - _ROUNDING_DAYS <= times) & (times < stops - _ROUNDING_DAYS)
    return np.where(is_valid, [starts, times, stops], timestamps)


def _find_intervals(layout: Layout, time: Coordinate) -> tuple[str, Array] | None:
    """Return the name of `time` and its selected intervals, or None if it has no bounds."""
    name = next((name for name, each in layout.axes.coordinates.items() if each is time), None)
    if name is None or len(time.dims) != 1 or not dates.contains_dates(time):
        return None
    inputs = layout.input_arrays[: None if time.dims[0] == layout.axes.names[0] else 1]
    bounds = [input_array.stored.time_bounds.get(name) for input_array in inputs]
    if not any(map(dates.contains_dates, filter(None, bounds))):
        return None
    selected = []
    for indexer, input_bounds in zip(layout.indexers, bounds, strict=False):
        if (stored := indexer.stored.coordinates.get(name)) is None:
            return None
        indices = indexer.get_indices(stored.dims[0])
        selected.append(_read_intervals(stored, input_bounds)[:, indices])
    intervals = np.hstack(selected)
    return (name, intervals) if intervals.shape[1] == layout.axes.count_labels(time) else None


def find_midpoints(layout: Layout, time: Coordinate) -> Coordinate:
    """Return the coordinate `time` of `layout`, with midpoints where `select` uses them."""
    result = _find_intervals(layout, time)
    attrs = {"units": "days since 1970-01-01", "calendar": dates.get_calendar(time.attrs)}
    return Coordinate.from_values(time.dims, result[1][1], attrs) if result else time


def _read_stored_timestamps(layout: Layout, name: str) -> Array:
    inputs = layout.inputs or layout.input_arrays
    indexers = (input_array.get_indexer(samples=layout.are_samples) for input_array in inputs)
    times = filter(None, (indexer.stored.coordinates.get(name) for indexer in indexers))
    return np.concatenate(list(map(_encode_dates, times)))


def apply_time_bounds(option: str, pair: KeyPair, vector: LabeledVector, layout: Layout) -> KeyPair:
    """Replace the labels and keys of `pair` with codes of the data's time intervals, if it has any.

    Keys that equal the data's timestamps are unchanged, unless they have their own bounds.
    """
    if not layout.uses_time_bounds or (result := _find_intervals(layout, pair.labels)) is None:
        return pair
    if (keys := as_dates(pair.keys)) is None:
        return pair
    (name, intervals), timestamps = result, _encode_dates(pair.labels)
    starts, stops = _encode_days(intervals[::2], pair.labels)
    sorted_starts, sorted_stops = np.unique([starts, stops], axis=1)
    if (sorted_starts[1:] < sorted_stops[:-1]).any():  # running means and climatologies overlap
        return pair
    if (bounds := vector.time_bounds.get(pair.name)) and dates.contains_dates(bounds):
        codes = _encode_days(_read_intervals(keys, bounds)[::2].mean(axis=0), keys)
    else:
        codes, stored = _encode_dates(keys), _read_stored_timestamps(layout, name)
        if any(np.array_equal(np.unique(codes), np.unique(s)) for s in (timestamps, stored)):
            return pair
        is_at_end = (timestamps >= stops) & (stops > starts)
        if np.isin(codes, stored).all() and np.isin(timestamps[is_at_end], codes).any():
            raise OptionError(
                f"The dates of {option} (key: {pair.name}) are ambiguous: they are some of the "
                f"data's timestamps of {name}, each of which ends one interval and starts the "
                "next. Give dates inside the intervals, year and month columns, or time bounds."
            )
    indices = np.searchsorted(sorted_starts, codes, "right") - 1
    is_inside = (indices >= 0) & (codes < sorted_stops[indices])
    interval_keys = np.where(is_inside, sorted_starts[indices], codes)
    labels = Coordinate.from_values(pair.labels.dims, starts)
    return replace(pair, labels=labels, keys=Coordinate.from_values(keys.dims, interval_keys))
