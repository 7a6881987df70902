"""Dates and durations as labels.

They are stored in CF encoding, which every output format supports: numbers, with attributes such
as `units = "days since 2000-01-01"`. xarray encodes and decodes them, one batch at a time.
"""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from streampca.basics import Array
from streampca.readers.labels import time_units
from streampca.readers.labels.batches import TEXT, as_text, concatenate_batches
from streampca.readers.labels.time_units import DAY_NANOSECONDS, NAT_INTEGER, TimeUnits

if TYPE_CHECKING:
    import xarray as xr

    from streampca.readers.labels import Coordinate

type BatchReader = Callable[[], Iterable[Array]]
type Attributes = Mapping[str, Any]

TIME_ZONE = "time_zone"
"""The attribute that names the time zone of dates. Their numbers are in UTC."""
_ENCODING_ATTRIBUTES = ("units", "calendar", "dtype")
# The units that xarray writes, coarsest first.
_OUTPUT_STEPS = {
    "days": DAY_NANOSECONDS, "hours": DAY_NANOSECONDS // 24, "minutes": 60 * 10**9,
    "seconds": 10**9, "milliseconds": 10**6, "microseconds": 1000, "nanoseconds": 1,
}  # fmt: skip


class LazyAttributes(Mapping[str, Any]):
    """Attributes that depend on the labels, and are computed on first access."""

    def __init__(self, compute: Callable[[], Attributes]) -> None:
        self._compute = compute

    @cached_property
    def _attrs(self) -> Attributes:
        return self._compute()

    def __getitem__(self, name: str) -> Any:
        return self._attrs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._attrs)

    def __len__(self) -> int:
        return len(self._attrs)


def get_time_units(attrs: Attributes) -> TimeUnits | None:
    """Return the parsed `units` and `calendar` of `attrs`, or None if they are not time units."""
    units, calendar = attrs.get("units", ""), attrs.get("calendar", "standard")
    return time_units.parse_time_units(str(units), str(calendar))


def _load_labels(read: BatchReader, template: Coordinate) -> Array:
    labels = concatenate_batches(read())
    return labels if len(template.dims) == 1 else labels.reshape(template.load().shape)


def _map_batches(convert: Callable[[Array], Array], read: BatchReader) -> Iterator[Array]:
    return map(convert, read())


def _convert_labels(
    coordinate: Coordinate,
    convert: Callable[[Array], Array],
    attrs: Attributes,
    read: BatchReader | None = None,
) -> Coordinate:
    """Return `coordinate` with `attrs`, and `convert` applied lazily to its batches or `read`'s."""
    read = partial(_map_batches, convert, read or coordinate.iterate_batches)
    return replace(coordinate, load=partial(_load_labels, read, coordinate), attrs=attrs, read=read)


def _encode_variable(times: Array, attrs: Attributes) -> xr.Variable:
    import xarray

    encoding = {name: attrs[name] for name in ("units", "calendar") if name in attrs}
    return xarray.conventions.encode_cf_variable(xarray.Variable("date", times, None, encoding))


def _encode_batch(attrs: Attributes, times: Array) -> Array:
    return np.asarray(_encode_variable(times, attrs).values)


def _infer_encoding(read: BatchReader, attrs: Attributes) -> Attributes:
    """Add the encoding that xarray infers for all the times: the coarsest lossless unit."""
    epoch, encodings = None, list[Attributes]()
    for batch in read():
        valid = batch if batch.dtype == TEXT else batch[~np.isnat(batch)]
        if len(valid):
            epoch = valid[:1].copy() if epoch is None else epoch
            encodings.append(_encode_variable(np.concatenate([epoch, valid]), {}).attrs)
    encodings.sort(key=lambda encoding: _OUTPUT_STEPS[encoding["units"].split()[0]])
    return {**attrs, **(encodings[0] if encodings else {})}


def encode_times(coordinate: Coordinate, read: BatchReader) -> Coordinate:
    """Return `coordinate` with CF numbers for the NumPy or cftime times that `read` yields."""
    attrs = LazyAttributes(partial(_infer_encoding, read, coordinate.attrs))
    return _convert_labels(coordinate, partial(_encode_batch, attrs), attrs, read)


def encode_numpy_times(coordinate: Coordinate) -> Coordinate:
    """Return `coordinate`, CF-encoded if its labels are datetime64 or timedelta64."""
    has_numpy_times = coordinate.read_dtype().kind in "Mm"
    return encode_times(coordinate, coordinate.iterate_batches) if has_numpy_times else coordinate


def _is_duration(attrs: Attributes) -> bool:
    """Return True if xarray marked the labels as durations. `units` alone may be a quantity."""
    return str(attrs.get("dtype")).startswith("timedelta64")


def is_time(attrs: Attributes) -> bool:
    """Return True if `attrs` declare that numbers are dates or durations."""
    return " since " in attrs.get("units", "").lower() or _is_duration(attrs)


def decode_to_variable(dims: Sequence[str], labels: Array, attrs: Attributes) -> xr.Variable:
    """Return `labels` as an `xarray.Variable`, with times decoded if xarray can decode them."""
    import cftime
    import xarray

    variable = xarray.Variable(dims, labels, dict(attrs))
    if "calendar" in attrs:
        variable.attrs["calendar"] = time_units.normalize_calendar(attrs["calendar"])
    try:
        with warnings.catch_warnings():
            # They report a padded epoch or a fallback to cftime, and advise on xarray's options.
            warnings.simplefilter("ignore", xarray.SerializationWarning)
            warnings.simplefilter("ignore", cftime.CFWarning)
            return xarray.conventions.decode_cf_variable(
                "labels", variable, concat_characters=False, decode_timedelta=_is_duration(attrs)
            ).load()
    except ValueError, OverflowError:  # such as `months since`
        return variable


def format_labels(labels: Array, attrs: Attributes) -> Array:
    """Return a batch of `labels` as text, with times formatted by pandas or cftime."""
    if not is_time(attrs):
        return as_text(labels)
    import pandas as pd

    variable = decode_to_variable(["label"], labels, attrs)
    if "units" in variable.attrs:
        return as_text(labels) + f" {attrs['units']}"
    times = pd.Index(variable.values)
    if TIME_ZONE in attrs and times.dtype.kind == "M":
        times = times.tz_localize("UTC").tz_convert(attrs[TIME_ZONE])
    return as_text(times.to_numpy(TEXT))


def _convert_to_text(coordinate: Coordinate) -> Coordinate:
    attrs = {k: v for k, v in coordinate.attrs.items() if k not in _ENCODING_ATTRIBUTES}
    return _convert_labels(coordinate, partial(format_labels, attrs=coordinate.attrs), attrs)


def _convert_to_days(coordinate: Coordinate, units: TimeUnits) -> Coordinate:
    convert = partial(time_units.convert_months_to_days, units=units)
    attrs = {**coordinate.attrs, "units": units.format_with_unit("days")}
    return _convert_labels(coordinate, convert, attrs)


def _rescale_batch(factor: int, offset: int, numbers: Array) -> Array:
    """Return `numbers * factor + offset`, exactly if they are integers and int64 holds it."""
    if numbers.dtype.kind in "iu":
        is_missing = numbers == NAT_INTEGER
        valid = np.where(is_missing, 0, numbers)
        max_magnitude = max(-int(valid.min(initial=0)), int(valid.max(initial=1)))
        if max_magnitude * factor + abs(offset) < -NAT_INTEGER:
            return np.where(is_missing, NAT_INTEGER, valid.astype(np.int64) * factor + offset)
    return time_units.mask_missing_times(numbers) * float(factor) + float(offset)


def _rescale_coordinates(pairs: Sequence[tuple[Coordinate, TimeUnits]]) -> list[Coordinate]:
    """Convert to the first epoch, and the coarsest unit that keeps every integer an integer."""
    first, target = pairs[0]
    divisor = math.gcd(*(n for _, u in pairs for n in (u.step, u.origin - target.origin)))
    steps = time_units.MONTH_STEPS if target.is_monthly else _OUTPUT_STEPS
    unit, step = next((unit, step) for unit, step in steps.items() if divisor % step == 0)
    attrs = {**first.attrs, "units": target.format_with_unit(unit)}
    if _is_duration(attrs):
        attrs["dtype"] = "timedelta64[ns]"  # the first's resolution may be too coarse for the rest
    rescaled = []
    for coordinate, units in pairs:
        factor, offset = units.step // step, (units.origin - target.origin) // step
        rescaled.append(_convert_labels(coordinate, partial(_rescale_batch, factor, offset), attrs))
    return rescaled


def unify_time_units(coordinates: Sequence[Coordinate]) -> Sequence[Coordinate]:
    """Convert `coordinates` to common units, so that labels are equal if their times are.

    Times that have no common units, such as those of two calendars, are converted to text.
    """
    if len({(c.attrs.get("units"), c.attrs.get("calendar")) for c in coordinates}) == 1:
        return coordinates
    pairs = [(c, units) for c in coordinates if (units := get_time_units(c.attrs))]
    if len(pairs) == len(coordinates):
        if len({units.conversion_key for _, units in pairs}) == 1:
            return _rescale_coordinates(pairs)
        if any(units.is_monthly for _, units in pairs):
            return unify_time_units(
                [_convert_to_days(c, u) if u.is_monthly else c for c, u in pairs]
            )
    if any(is_time(coordinate.attrs) for coordinate in coordinates):
        return list(map(_convert_to_text, coordinates))
    return coordinates


def make_comparable(first: Coordinate, second: Coordinate) -> Sequence[Coordinate]:
    """Return two coordinates in a form whose labels can be compared elementwise."""
    return unify_time_units([encode_numpy_times(first), encode_numpy_times(second)])
