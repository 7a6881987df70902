"""The relative areas of a grid's cells: from `cell_measures`, else bounds, else coordinates."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from streampca.basics import FLOAT64, Array
from streampca.readers.conventions import sphere
from streampca.readers.labels import Axes
from streampca.readers.labels.batches import rebatch
from streampca.readers.metadata import Bounds, VariableMetadata

_UNITS = {
    "latitude": re.compile(r"degrees?[_ ]?n(orth)?", re.IGNORECASE),
    "longitude": re.compile(r"degrees?[_ ]?e(ast)?", re.IGNORECASE),
}
_COMMON_NAMES = {
    "latitude": ("lat", "latitude"),
    "longitude": ("lon", "longitude"),
    "grid_latitude": ("rlat",),
    "grid_longitude": ("rlon",),
}
# Larger values are fill values that the input does not declare.
_MAX_VERTEX_RADIANS = 8 * np.pi
_MAX_AREA = 1e19  # the Earth has 5e18 cm²


class CellAreas(NamedTuple):
    values: Array
    """One value for each cell, in arbitrary units. It is NaN where the area is unknown."""
    origin: str
    """The variables that `values` are computed from, for messages."""


def find_coordinate(grid: Axes, standard_name: str) -> str | None:
    """Find a coordinate by the units of `standard_name`, else by it, else by a common name."""
    coordinates, units = grid.coordinates, _UNITS.get(standard_name)
    for names in (
        [n for n, c in coordinates.items() if units and units.fullmatch(c.attrs.get("units", ""))],
        [n for n, c in coordinates.items() if c.attrs.get("standard_name") == standard_name],
        [n for n in coordinates if n.lower() in _COMMON_NAMES[standard_name]],
    ):
        if names:  # an axis that is called lat may only index the rows of a curvilinear grid
            return max(names, key=lambda name: len(coordinates[name].dims))
    return None


def _to_radians(grid: Axes, name: str, angles: Array) -> Array:
    """Convert `angles`, which have the units of the coordinate `name`."""
    is_radians = grid.coordinates[name].attrs.get("units", "").startswith("rad")
    return angles.astype(FLOAT64) if is_radians else np.deg2rad(angles.astype(FLOAT64))


def load_radians(grid: Axes, name: str) -> Array:
    return _to_radians(grid, name, grid.coordinates[name].load())


def _iterate_vertices(grid: Axes, name: str, bounds: Bounds) -> Iterator[Array]:
    """Yield the `bounds` of the coordinate `name` in radians, with shape (cells, corners)."""
    for batch in rebatch(bounds.read(), bounds.vertex_count * sphere.CELLS_PER_BATCH):
        angles = _to_radians(grid, name, batch).reshape(-1, bounds.vertex_count)
        yield np.where(np.abs(angles) < _MAX_VERTEX_RADIANS, angles, np.nan)


def _describe_origin(names: Sequence[str], bounds: Mapping[str, Bounds]) -> str:
    if all(name in bounds for name in names):
        return "the cell bounds " + " and ".join(bounds[name].name for name in names)
    return "the coordinates " + " and ".join(names)


def _compute_from_polygons(
    grid: Axes, names: Sequence[str], bounds: Mapping[str, Bounds]
) -> CellAreas | None:
    """Return the areas of a curvilinear or unstructured grid whose cells list their vertices."""
    latitude, longitude = (grid.coordinates[name] for name in names)
    corner_counts = {bounds[name].vertex_count if name in bounds else 0 for name in names}
    if latitude.dims != longitude.dims or len(corner_counts) > 1 or min(corner_counts) < 3:
        return None
    vertices = (_iterate_vertices(grid, name, bounds[name]) for name in names)
    batches = list(map(sphere.compute_polygon_areas, *vertices, strict=True))
    areas = grid.broadcast(latitude.dims, grid.reshape_batches(latitude, batches))
    return CellAreas(areas, _describe_origin(names, bounds))


def _is_rectilinear(grid: Axes, names: Sequence[str]) -> bool:
    """Return True if the cells are every combination of the coordinates `names`."""
    coordinates = [grid.coordinates[name] for name in names]
    if any(len(coordinate.dims) != 1 for coordinate in coordinates):
        return False
    if len({coordinate.dims for coordinate in coordinates}) == len(coordinates):
        return True
    # Both lie along one axis, as after xarray's `stack`.
    distinct_counts = [len(np.unique(coordinate.load())) for coordinate in coordinates]
    return bool(np.prod(distinct_counts) == grid.count_labels(coordinates[0]))


def _compute_from_axes(grid: Axes, names: Sequence[str], bounds: Mapping[str, Bounds]) -> CellAreas:
    """Return the areas of a rectilinear grid. A zonal mean has no longitude among its `names`."""
    bounds = {name: each for name, each in bounds.items() if each.vertex_count == 2}
    areas = np.ones(grid.size)
    for name in names:
        if name in bounds:
            edges = np.concatenate(list(_iterate_vertices(grid, name, bounds[name])))
        else:
            edges = sphere.infer_edges(load_radians(grid, name), is_latitude=name == names[0])
        measure = sphere.compute_band_areas if name == names[0] else sphere.compute_longitude_widths
        areas *= grid.broadcast(grid.coordinates[name].dims, measure(edges))
    return CellAreas(areas, _describe_origin(names, bounds))


def _compute_from_centers(grid: Axes, names: Sequence[str]) -> CellAreas | None:
    """Return the areas of a curvilinear grid that has no bounds."""
    dims = [dim for dim in grid.names if any(dim in grid.coordinates[n].dims for n in names)]
    plane = Axes(tuple(dims), tuple(grid.shape[grid.names.index(dim)] for dim in dims))
    if len(dims) != 2 or 1 in plane.shape:
        return None
    centers = (plane.broadcast(grid.coordinates[n].dims, load_radians(grid, n)) for n in names)
    areas = sphere.compute_jacobian_areas(*(angles.reshape(plane.shape) for angles in centers))
    return CellAreas(grid.broadcast(dims, areas), _describe_origin(names, {}))


def _find_horizontal_names(grid: Axes, prefix: str = "") -> list[str]:
    """Return the names of the latitude and of any longitude. It is empty without a latitude."""
    names = [find_coordinate(grid, prefix + axis) for axis in ("latitude", "longitude")]
    return list(filter(None, names)) if names[0] else []


def compute_cell_areas(grid: Axes, metadata: VariableMetadata) -> CellAreas | None:
    """Return the areas of the cells of `grid`, or None if nothing determines them."""
    for name, measure in metadata.cell_areas.items():
        if set(measure.dims) <= set(grid.names):
            areas = grid.reshape_batches(measure, list(measure.iterate_batches())).astype(FLOAT64)
            areas[(areas < 0) | (areas > _MAX_AREA)] = np.nan
            return CellAreas(grid.broadcast(measure.dims, areas), f"the cell measure {name}")
    names = _find_horizontal_names(grid)
    if len(names) == 2 and (polygon_areas := _compute_from_polygons(grid, names, metadata.bounds)):
        return polygon_areas
    # A rotation preserves area, so a rotated-pole grid is rectilinear in its own coordinates.
    for axis_names in (_find_horizontal_names(grid, "grid_"), names):
        if axis_names and _is_rectilinear(grid, axis_names):
            return _compute_from_axes(grid, axis_names, metadata.bounds)
    return _compute_from_centers(grid, names) if len(names) == 2 else None
