"""Resolve a name to a vector: a coordinate, a date component, an annotation or a column."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from streampca.basics import Array, BufferPool
from streampca.dataset import time_intervals
from streampca.dataset.input_array import InputArray
from streampca.errors import OptionError
from streampca.options import format_suggestion
from streampca.readers.catalog import Catalog, Variable
from streampca.readers.labels import Axes, Coordinate, dates
from streampca.readers.labels.batches import TEXT, split_batches, zip_batches
from streampca.readers.labels.groups import MISSING_TEXTS
from streampca.readers.labels.times import Attributes, is_time
from streampca.readers.objects.arrays import fill_masked_with_nan
from streampca.readers.source import Source

TIME = "time"


def load_values(variable: Variable) -> Array:
    """Load all of `variable`, which must be small enough for memory."""
    reader = variable.open()
    if isinstance(reader, Source):
        with BufferPool() as buffer_pool:
            block = reader.read(slice(0, reader.shape[0]), slice(0, reader.shape[1]), buffer_pool)
        return np.asarray(block.toarray() if reader.sparse else block)
    if reader.graph and reader.content is not None:
        return fill_masked_with_nan(reader.content.compute())
    return reader.read_all()


def _read_batches(variable: Variable) -> Iterator[Array]:
    return split_batches(load_values(variable))


def find_stored_vector(catalog: Catalog, name: str) -> Coordinate | None:
    """Return the array `name` of `catalog`, or None. Its `dims` are empty if they are unnamed."""
    if (labels := catalog.text_vectors().get(name)) is not None:
        return labels
    if not name or (variable := catalog.variables.get(name)) is None:
        return None
    read = partial(_read_batches, variable)
    return Coordinate.from_batches(variable.dims or (), read, shape=variable.shape)


def _filter_batches(vector: Coordinate, is_selected: Array) -> Iterator[Array]:
    return (batch[mask] for batch, mask in zip_batches(vector.iterate_batches(), [is_selected]))


def _broadcast_to_samples(
    input_array: InputArray, label: Array, attrs: Attributes | None = None
) -> Coordinate:
    repeated = np.broadcast_to(label, input_array.samples.shape[0])
    return Coordinate.from_values(input_array.samples.names[:1], repeated, attrs)


def _assign_axes(vector: Coordinate, input_array: InputArray, name: str) -> Coordinate:
    """Assign `vector` to the samples or the features, by its `dims` or else by its length."""
    samples, features = input_array.samples, input_array.features
    feature_mask, dims = input_array.variable.feature_mask, set(vector.dims)
    matching_axes = [axes for axes in (samples, features) if dims and dims <= set(axes.names)]
    if matching_axes and (feature_mask is None or matching_axes[0] is samples):
        return vector
    variable = input_array.catalog.variables.get(name)
    if variable is not None and not variable.shape:  # such as a file's single pressure level
        return _broadcast_to_samples(input_array, load_values(variable))
    size = math.prod(variable.shape) if variable else sum(map(len, vector.iterate_batches()))
    for axes in matching_axes or (samples, features):
        if size == axes.size:
            return replace(vector, dims=axes.names)
    if feature_mask is not None and size == len(feature_mask):
        read = partial(_filter_batches, vector, feature_mask)
        return Coordinate.from_batches(features.names, read)
    raise OptionError(
        f"{input_array.catalog.format_source_name(name)} has {size} values, but "
        f"{input_array.source.source_name} has {samples.size} samples and {features.size} "
        "features. Name a vector of either."
    )


def _parse_dates(text: Coordinate) -> Iterator[Array]:
    for batch in text.iterate_batches():
        yield np.where(np.isin(batch, MISSING_TEXTS), "NaT", batch).astype("M8[ms]")


def as_dates(vector: Coordinate) -> Coordinate | None:
    """Return `vector` as dates if it has dates or ISO 8601 text, as 2001-02-03, or else None."""
    if dates.contains_dates(vector):
        return vector
    first_batch = next(vector.iterate_batches(), np.empty(0))
    if first_batch.dtype != TEXT or not any(label[4:5] == "-" for label in first_batch[:100]):
        return None
    try:
        for _ in _parse_dates(vector):
            pass
    except ValueError:
        return None
    return Coordinate.from_batches(vector.dims, partial(_parse_dates, vector))


def _get_coordinates(input_array: InputArray) -> dict[str, Coordinate]:
    scalars = input_array.variable.scalar_coordinates
    return {**scalars, **input_array.features.coordinates, **input_array.samples.coordinates}


def _split_component(name: str) -> tuple[str, str]:
    """Split "time.month" into "time" and "month". Another `name` has an empty component."""
    stem, dot, component = name.rpartition(".")
    return (stem, component) if dot and component in dates.DATE_COMPONENTS else (name, "")


def _find_time_name(input_array: InputArray, name: str) -> str | None:
    """Return the name of the date coordinate that `name`, such as `time.month`, is derived from.

    If no coordinate is named `time`, it refers to the samples' only dates, such as `valid_time`.
    """
    stem, _ = _split_component(name.strip("/"))
    if coordinate := _get_coordinates(input_array).get(stem):
        return stem if dates.contains_dates(coordinate) else None
    if stem != TIME:
        return None
    names = [n for n, c in input_array.samples.coordinates.items() if dates.contains_dates(c)]
    return names[0] if len(names) == 1 else None


def _get_time_bounds(input_array: InputArray, name: str, time: Coordinate) -> Coordinate | None:
    bounds = input_array.time_bounds.get(name) if is_time(time.attrs) else None
    return bounds if bounds and all(map(dates.contains_dates, (time, bounds))) else None


def _apply_time_bounds(
    input_array: InputArray, name: str, time: Coordinate, axes: Axes
) -> Coordinate:
    """Return `time`, with midpoints for end timestamps if the coordinate `name` has bounds."""
    bounds = _get_time_bounds(input_array, name, time)
    return time_intervals.get_midpoints(time, bounds, axes.get_shape(time.dims)) if bounds else time


def describe_time_midpoints(
    inputs: Sequence[InputArray], names: Iterable[str]
) -> tuple[list[str], list[str]]:
    """Return notes, and warnings, on how the time bounds of `inputs` affect the vectors `names`."""
    notes, warnings = [], []
    for name in sorted(set(filter(None, (_find_time_name(inputs[0], name) for name in names)))):
        shifted_count, invalid_count, is_ambiguous = 0, 0, False
        for input_array in inputs:
            time = _get_coordinates(input_array).get(name)
            if time is None or name not in input_array.time_bounds:
                continue
            if bounds := _get_time_bounds(input_array, name, time):
                shifted, invalid = time_intervals.count_midpoints(time, bounds)
                shifted_count, invalid_count = shifted_count + shifted, invalid_count + invalid
            elif dates.contains_dates(time):
                is_ambiguous |= time_intervals.has_month_boundary_timestamps(time)
        if shifted_count:
            notes.append(
                f"Selection and grouping by {name} use the midpoints of its bounds for "
                f"{shifted_count:,} timestamp(s) outside the half-open interval [start, stop)."
            )
        if invalid_count:
            notes.append(
                f"{invalid_count:,} timestamp(s) of {name} are used as they are: their bounds are "
                "missing, do not contain them, or span a climatology."
            )
        if is_ambiguous:
            warnings.append(
                f"The input lacks the bounds that {name} names, so a timestamp on the 1st is "
                "assigned to the month that starts then. If it marks the end of a mean, include "
                "the bounds: pass the file or the xarray Dataset, and not a DataArray."
            )
    return notes, warnings


def find_vector(input_array: InputArray, name: str) -> Coordinate | None:
    """Return the vector `name`, or None. Its `dims` are all sample axes, or all feature axes.

    A time coordinate with bounds has an interval's midpoint in place of a timestamp at its end.
    """
    name = name.strip("/")
    for axes in (input_array.samples, input_array.features):
        if name in axes.coordinates:
            return _apply_time_bounds(input_array, name, axes.coordinates[name], axes)
    if name == input_array.name:
        return None
    scalar = input_array.variable.scalar_coordinates.get(name)
    if scalar and dates.contains_dates(scalar):
        scalar = _apply_time_bounds(input_array, name, scalar, input_array.samples)
        return _broadcast_to_samples(input_array, next(scalar.iterate_batches()), scalar.attrs)
    is_raw = input_array.name in ("raw/X", "raw.X")  # anndata's raw has its own genes
    for stored_name in [f"raw/{name}", name] if is_raw else [name]:
        if (vector := find_stored_vector(input_array.catalog, stored_name)) is not None:
            return _assign_axes(vector, input_array, stored_name)
    if name == TIME:
        time_name = _find_time_name(input_array, TIME)
        return find_vector(input_array, time_name) if time_name else None
    stem, component = _split_component(name)
    if not component or (base_vector := find_vector(input_array, stem)) is None:
        return None
    if (time := as_dates(base_vector)) is None:
        reason = "has no units such as 'days since 2000-01-01'"
        if " since " in (units := base_vector.attrs.get("units", "")).lower():
            calendar = dates.get_calendar(base_vector.attrs)
            reason = f"has units={units!r} and calendar={calendar!r}, which cftime cannot decode"
        raise OptionError(
            f"{name} needs dates, but {stem} of {input_array.source.source_name} {reason}."
        )
    return dates.get_date_component(time, component)


def create_unknown_name_error(
    input_array: InputArray, option: str, name: str, *extra_names: str
) -> OptionError:
    """Create the error for a `name` that is not found. `extra_names` are valid too."""
    catalog = input_array.catalog
    coordinates = {**input_array.samples.coordinates, **input_array.features.coordinates}
    times = [n for n, coordinate in coordinates.items() if dates.contains_dates(coordinate)]
    valid_names = [
        *coordinates,
        *extra_names,
        *(f"{time}.{component}" for time in times for component in dates.DATE_COMPONENTS),
        *(n for n, variable in catalog.variables.items() if len(variable.shape) == 1),
        *catalog.text_vectors(),
    ]
    hints = (f"Did you mean {path}?" for path in valid_names if path.endswith(f"/{name}"))
    hint = next(hints, None) or format_suggestion(name, dict.fromkeys(valid_names))
    return OptionError(
        f"{option} names {name}, which {input_array.source.source_name} does not have. {hint}"
    )
