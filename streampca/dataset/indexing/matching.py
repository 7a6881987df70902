"""Match a selector with a vector of numbers, dates or text. An invalid label raises ValueError."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from streampca.basics import FLOAT64, Array
from streampca.dataset.indexing.selectors import DATE, Labels, LabelSelector, Range
from streampca.dataset.label_keys import CHROMOSOME, create_pair
from streampca.dataset.named_vectors import as_dates
from streampca.readers.labels import Axes, Coordinate, dates
from streampca.readers.labels.batches import TEXT, as_text
from streampca.readers.labels.groups import normalize_label

_FLOAT64_TOLERANCE = 1e-12
_FULL_CIRCLE = 360
_LONGITUDE_TOLERANCE = _FULL_CIRCLE * float(np.finfo(np.float32).eps)
_remove_chr = partial(re.compile(r"\bchr", re.IGNORECASE).sub, "")
_BOOLEANS = {"true": 1, "false": 0}
_CLOCK_MILLISECONDS = (3_600_000, 60_000, 1000)

type Interval = tuple[float, float]
"""A minimum and a maximum, both included."""


class Match(NamedTuple):
    masks: list[Array]
    """One mask for each batch of the vector."""
    missing_labels: Sequence[str] = ()
    """The listed labels that the vector does not have."""
    is_date: bool = False
    shift_longitudes: Callable[[Array], Array] | None = None
    """For longitudes, it shifts them by whole circles into the selector's range."""


def get_date_part(name: str) -> str | None:
    """Return "month" for a `name` such as "time.month", else None."""
    _, dot, suffix = name.rpartition(".")
    return suffix if dot and suffix in dates.DATE_COMPONENTS else None


def _parse_number(text: str) -> int | float:
    if text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    try:
        return int(text) if re.fullmatch(r"[+-]?\d+", text) else float(text)
    except ValueError:
        raise ValueError(f"{text} is not a number") from None


def _parse_number_interval(text: str) -> Interval:
    """Return the interval in which the number `text` may be stored, in float32 or float64."""
    if isinstance(number := _parse_number(text), int) or not np.isfinite(number):
        return number, number
    rounded = number if number.is_integer() else float(np.float32(number))
    tolerance = _FLOAT64_TOLERANCE * abs(number)
    return min(number, rounded) - tolerance, max(number, rounded) + tolerance


def _parse_longitude_interval(text: str) -> Interval:
    return _parse_number(text) - _LONGITUDE_TOLERANCE, _parse_number(text) + _LONGITUDE_TOLERANCE


def _parse_date_interval(text: str, time: Coordinate) -> Interval:
    """Return the first and last millisecond of the partial date `text`, in `time`'s calendar."""
    match = re.fullmatch(DATE, text)
    if match is None or not (1 <= int(match[2] or 1) <= 12 and 1 <= int(match[3] or 1) <= 31):
        raise ValueError(f"{text} is not a date such as 1981, 1981-06 or 1981-06-30T12:00")
    year, month, day, *clock = match.groups()
    first_month = int(year) * 12 + int(month or 1) - 1
    start, stop = (
        dates.compute_month_start(months, time.attrs) * dates.DAY_MILLISECONDS
        for months in (first_month, first_month + (1 if month else 12))
    )
    if day is None:
        return start, stop - 1
    start, step = start + (int(day) - 1) * dates.DAY_MILLISECONDS, dates.DAY_MILLISECONDS
    for field, unit in zip(clock, _CLOCK_MILLISECONDS, strict=True):
        if field is not None:
            start, step = start + round(float(field) * unit), 1 if "." in field else unit
    # In a calendar without 31 December, that date is the end of the year.
    return min(start, stop), min(start + step, stop) - 1


def _list_intervals(selector: LabelSelector, parse: Callable[[str], Interval]) -> list[Interval]:
    if isinstance(selector, Labels):
        return list(map(parse, selector.labels))
    if selector.step is not None:
        raise ValueError("a step only counts positions")
    low = -np.inf if selector.start is None else parse(selector.start)[0]
    return [(low, np.inf if selector.stop is None else parse(selector.stop)[1])]


def _match_intervals(
    selector: LabelSelector, intervals: list[Interval], batches: Iterable[Array]
) -> Match:
    masks, is_matched = [], np.zeros(len(intervals), bool)
    for batch in batches:
        order, mask = np.argsort(batch, kind="stable"), np.zeros(len(batch), bool)
        ascending = batch[order]
        for index, (low, high) in enumerate(intervals):
            matched = order[ascending.searchsorted(low) : ascending.searchsorted(high, "right")]
            mask[matched] = True
            is_matched[index] |= len(matched) > 0
        masks.append(mask)
    labels = selector.labels if isinstance(selector, Labels) else ()
    return Match(masks, [label for index, label in enumerate(labels) if not is_matched[index]])


def _shift_longitudes(degrees: Array, low: float, high: float) -> Array:
    turns = np.where((low <= degrees) & (degrees <= high), 0, (degrees - low) // _FULL_CIRCLE)
    return np.asarray(degrees - (_FULL_CIRCLE * turns).astype(degrees.dtype))


def _match_longitudes(selector: LabelSelector, batches: Iterable[Array]) -> Match:
    intervals = _list_intervals(selector, _parse_longitude_interval)
    low, high = min(intervals)
    if np.isinf([low, high]).any():
        return _match_intervals(selector, intervals, batches)
    if isinstance(selector, Range):  # it runs eastwards, possibly past the end of the circle
        high += _FULL_CIRCLE * max(0, math.ceil((low - high) / _FULL_CIRCLE))
        intervals = [(low, high)]
    shift = partial(_shift_longitudes, low=low, high=high)
    match = _match_intervals(selector, intervals, map(shift, batches))
    return match._replace(shift_longitudes=shift)


def _match_numbers(selector: LabelSelector, name: str, vector: Coordinate, axes: Axes) -> Match:
    batches = (b.astype(FLOAT64) if b.dtype.kind == "f" else b for b in vector.iterate_batches())
    if create_pair(name, vector, vector, name).is_longitude:
        return _match_longitudes(selector, batches)
    intervals = _list_intervals(selector, _parse_number_interval)
    if isinstance(selector, Range) and intervals[0][0] > intervals[0][1]:
        if get_date_part(name) not in (None, "year"):  # months 11:2 are November to February
            intervals = [(intervals[0][0], np.inf), (-np.inf, intervals[0][1])]
        elif name in axes.coordinates:  # an axis may descend, as latitude and pressure do
            reverse = Range(selector.stop, selector.start, None, selector.value)
            intervals = _list_intervals(reverse, _parse_number_interval)
    return _match_intervals(selector, intervals, batches)


def _read_text_batches(vector: Coordinate) -> Iterable[Array]:
    return (batch if batch.dtype == TEXT else as_text(batch) for batch in vector.iterate_batches())


def _match_text_labels(labels: Iterable[str], vector: Coordinate) -> Match:
    by_name, masks = {normalize_label(label): label for label in labels}, []
    missing = dict(by_name)
    for batch in _read_text_batches(vector):
        matched = {label for label in set(batch) if normalize_label(label) in by_name}
        for label in matched:
            missing.pop(normalize_label(label), None)
        masks.append(np.fromiter(map(matched.__contains__, batch), bool, len(batch)))
    return Match(masks, list(missing.values()))


def _match_text_range(selector: Range, vector: Coordinate, *, is_axis: bool) -> Match:
    """On an axis, slice as xarray does. Elsewhere take integers, as chromosome=1:22 does."""
    start, stop = selector.start, selector.stop
    if selector.step is not None:
        raise ValueError("a step only counts positions")
    if not is_axis:
        if not all(end.isdecimal() for end in (start, stop) if end):
            raise ValueError("it holds text, so give labels and no range")
        low, high = int(start or 0), int(stop) if stop else np.inf
        labels = {label for batch in _read_text_batches(vector) for label in set(batch)}
        in_range = (label for label in labels if label.isdecimal() and low <= int(label) <= high)
        return _match_text_labels(in_range, vector)

    def locate(label: str) -> Array:
        if (match := _match_text_labels([label], vector)).missing_labels:
            raise ValueError(f"it has no label {label}")
        return np.flatnonzero(np.concatenate(match.masks))

    mask = np.zeros(sum(map(len, vector.iterate_batches())), bool)
    mask[locate(start)[0] if start else 0 : locate(stop)[-1] + 1 if stop else None] = True
    return Match([mask])


def _match_text(selector: LabelSelector, vector: Coordinate, *, is_axis: bool) -> Match:
    if isinstance(text := selector.value, str):  # such as "CD4+, naive" or "chr1:100"
        match = _match_text_labels([text], vector)
        if not match.missing_labels or selector.is_scalar:
            return match
        is_range = "," not in text and (is_axis or re.fullmatch(r"\d*:\d*", text))
        if isinstance(selector, Range) and selector.as_labels and not is_range:
            selector = selector.as_labels
    if isinstance(selector, Labels):
        return _match_text_labels(selector.labels, vector)
    return _match_text_range(selector, vector, is_axis=is_axis)


def _match_chromosomes(selector: LabelSelector, vector: Coordinate, axes: Axes) -> Match:
    """Match without the prefix chr, on both sides."""

    def read_names() -> Iterable[Array]:
        for batch in _read_text_batches(vector):
            names = {label: _remove_chr(label) for label in set(batch)}
            yield np.fromiter(map(names.get, batch), TEXT, len(batch))

    value = _remove_chr(selector.value) if isinstance(selector.value, str) else selector.value
    if isinstance(selector, Labels):
        selector = Labels(list(map(_remove_chr, selector.labels)), value)
    else:
        start, stop = (end and _remove_chr(end) for end in (selector.start, selector.stop))
        selector = Range(start, stop, selector.step, value)
    names = Coordinate.from_batches(vector.dims, read_names)
    return _match_text(selector, names, is_axis=CHROMOSOME in axes.names)


def match_selector(selector: LabelSelector, name: str, vector: Coordinate, axes: Axes) -> Match:
    """Match `selector` with `vector`, which is called `name` and lies along `axes`."""
    if (time := as_dates(vector)) is not None:
        intervals = _list_intervals(selector, partial(_parse_date_interval, time=time))
        batches = (dates.to_local_milliseconds(b, time.attrs) for b in time.iterate_batches())
        return _match_intervals(selector, intervals, batches)._replace(is_date=True)
    if next(vector.iterate_batches(), np.empty(0)).dtype.kind in "fiub":
        return _match_numbers(selector, name, vector, axes)
    if name == CHROMOSOME:
        return _match_chromosomes(selector, vector, axes)
    return _match_text(selector, vector, is_axis=name in axes.names)
