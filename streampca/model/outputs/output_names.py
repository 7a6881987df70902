"""Assign the names under which the axes and coordinates of several variables share one output."""

import re
from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from streampca.readers.labels import Axes, Coordinate
from streampca.readers.labels.times import encode_numpy_times


def sanitize_name(name: str) -> str:
    """Return `name` with underscores for the characters that some output format rejects."""
    return re.sub(r"^\W|[^\w.-]", "_", name) or "_"


def make_unique_name(name: str, used_names: Container[str]) -> str:
    """Return `name` with as many trailing underscores as keep it out of `used_names`."""
    while name in used_names:
        name += "_"
    return name


def _are_identical(first: Coordinate, second: Coordinate) -> bool:
    def are_equal(left: ArrayLike, right: ArrayLike) -> bool:
        left, right = np.asarray(left), np.asarray(right)
        return np.array_equal(left, right, equal_nan=left.dtype.kind == right.dtype.kind == "f")

    return (
        first.dims == second.dims
        and first.attrs.keys() == second.attrs.keys()
        and all(are_equal(value, second.attrs[key]) for key, value in first.attrs.items())
        and are_equal(first.values, second.values)
    )


def _get_defining_coordinates(axes: Axes, dim: str) -> dict[str, Coordinate]:
    """Return the dimension coordinate of `dim`, or else its auxiliary coordinates."""
    if dim in axes.coordinates:
        return {dim: axes.coordinates[dim]}
    return {name: each for name, each in axes.coordinates.items() if dim in each.dims}


def _is_same_axis(dim: str, first: Axes, second: Axes) -> bool:
    if dim not in second.names:
        return False
    left, right = (_get_defining_coordinates(axes, dim) for axes in (first, second))
    return (
        first.shape[first.names.index(dim)] == second.shape[second.names.index(dim)]
        and left.keys() == right.keys()
        and all(_are_identical(left[name], right[name]) for name in left)
    )


def _is_same_coordinate(name: str, first: Axes, second: Axes) -> bool:
    coordinate = first.coordinates[name]
    return (
        name in second.coordinates
        and name not in second.names
        and all(_is_same_axis(dim, first, second) for dim in coordinate.dims)
        and _are_identical(coordinate, second.coordinates[name])
    )


class OutputNamespace:
    """The names in one output file or xarray object.

    Identical axes and coordinates share a name. One that differs from an earlier one of the same
    name gets its variable's name as a suffix, as in `lat_v`.
    """

    def __init__(self, reserved_names: Iterable[str] = ()) -> None:
        self.used_names = set(reserved_names)
        self._entries: list[tuple[Axes, dict[str, str]]] = []

    def reserve_name(self, name: str) -> str:
        """Return a valid, unused name that is derived from `name`, and mark it as used."""
        self.used_names.add(name := make_unique_name(sanitize_name(name), self.used_names))
        return name

    def _assign_name(self, name: str, suffix: str, is_shared: Callable[[Axes], bool]) -> str:
        earlier = [(axes, names[name]) for axes, names in self._entries if name in names]
        for axes, output_name in earlier:
            if suffix and is_shared(axes):
                return output_name
        return self.reserve_name(f"{name}_{suffix}" if earlier and suffix else name)

    def add_axes(self, axes: Axes, variable_name: str = "") -> tuple[Axes, dict[str, str]]:
        """Return `axes` under output names, and the mapping from their input names to those.

        Dates are encoded as CF numbers. Axes without a `variable_name`, such as the sample axes,
        share no name with earlier ones.
        """
        names = {}
        for name in dict.fromkeys([*axes.names, *axes.coordinates]):
            is_same = _is_same_axis if name in axes.names else _is_same_coordinate
            names[name] = self._assign_name(name, variable_name, partial(is_same, name, axes))
        self._entries.append((axes, names))
        coordinates = {
            names[name]: replace(encode_numpy_times(c), dims=tuple(names[dim] for dim in c.dims))
            for name, c in axes.coordinates.items()
        }
        dims = tuple(names[name] for name in axes.names)
        return Axes(dims, axes.shape, coordinates, axes.named), names
