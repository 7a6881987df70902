"""Compare the coordinates that describe a whole input, such as its pressure level."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from streampca.dataset.input_array import InputArray
from streampca.dataset.label_keys import create_pair
from streampca.dataset.label_lookup import find_first_difference
from streampca.dataset.quantities import are_same_units
from streampca.dataset.reading import Reading, Scalar
from streampca.errors import InputError
from streampca.options import spelling
from streampca.readers.labels import Axes, Coordinate
from streampca.readers.labels.times import get_time_units

_CRS = "crs"


class ScalarDifference(NamedTuple):
    name: str
    message: str
    is_error: bool
    """Whether both values are in the same units. One without units may only name the samples."""


def _create_scalar(labels: Coordinate) -> Scalar | None:
    """Return the one label of `labels`, or None if it is missing or a time."""
    if get_time_units(labels.attrs):
        return None
    value, units = next(labels.iterate_batches())[:1], str(labels.attrs.get("units", ""))
    if value.dtype.kind in "iubO" or (value.dtype.kind == "f" and np.isfinite(value).all()):
        # CF gives the units "1" to an ensemble member's number.
        return {"value": value.item(), "units": "" if units == "1" else units}
    return None


def read_selected_scalars(input_array: InputArray) -> dict[str, Scalar]:
    """Return the label of each feature axis that `select` drops, as level=500 does."""
    indexer = input_array.get_indexer(samples=False)
    if not indexer.dropped_dims:
        return {}
    coordinates = replace(indexer, dropped_dims=frozenset(), aligned_axes=None).axes.coordinates
    names = sorted(indexer.dropped_dims & coordinates.keys())
    return {name: scalar for name in names if (scalar := _create_scalar(coordinates[name]))}


def find_crs_name(input_array: InputArray, axes: Axes) -> str:
    """Return the projection of the x and y in `axes`, which repeat in every UTM zone, or ""."""
    has_map_axes = "x" in axes.coordinates
    projections = input_array.variable.description().grid_mappings if has_map_axes else {}
    return next((str(p.attrs.get("projected_crs_name", "")) for p in projections.values()), "")


def read_scalars(input_array: InputArray) -> dict[str, Scalar]:
    """Return the input's scalar coordinates and projection. Times label the samples instead."""
    variable, variables = input_array.variable, input_array.catalog.variables
    scalars: dict[str, Scalar] = {}
    for name, labels in variable.scalar_coordinates.items():
        is_internal = name in variables and variables[name].internal
        if not is_internal and (scalar := _create_scalar(labels)):
            scalars[name] = scalar
    if crs_name := find_crs_name(input_array, input_array.features):
        scalars[_CRS] = {"value": crs_name, "units": ""}
    return scalars


def _format_scalar(scalar: Scalar) -> str:
    value = scalar["value"]
    return f"{f'{value:.8g}' if isinstance(value, float) else value} {scalar['units']}".strip()


def compare_scalars(
    expected: dict[str, Scalar], actual: dict[str, Scalar], owner: str, source_name: str
) -> Iterator[ScalarDifference]:
    """Yield the differences in the scalars that both `owner` and `source_name` have."""
    for name, first in expected.items():
        if (second := actual.get(name, first)) == first:
            continue
        has_units = bool(first["units"] and second["units"])
        is_comparable = not has_units or are_same_units(first["units"], second["units"])
        labels, keys = (Coordinate.from_values((), [scalar["value"]]) for scalar in (first, second))
        if is_comparable and find_first_difference(create_pair(name, labels, keys, name)) is None:
            continue
        message = (
            f"{source_name} has {name}={_format_scalar(second)}, but {owner} has "
            f"{name}={_format_scalar(first)}. If these are samples of the same features, give "
            f"{spelling.format_option('concat', 'samples')}."
        )
        yield ScalarDifference(name, message, has_units and is_comparable)


def require_same_scalars(expected: Reading, actual: Reading, owner: str, source_name: str) -> None:
    """Raise `InputError` if two readings record different values in the same units."""
    variables = zip(expected.variables, actual.variables, strict=False)
    for first, second in ((expected, actual), *variables):
        scalars = first.scalar_coordinates or {}, second.scalar_coordinates or {}
        for difference in compare_scalars(*scalars, owner, source_name):
            if difference.is_error:
                raise InputError(difference.message)
