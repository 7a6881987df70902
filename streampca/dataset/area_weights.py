"""The `feature_multiplier` keywords that weight each cell's variance by its area."""

from typing import NamedTuple

import numpy as np

from streampca.basics import Array
from streampca.dataset.dataset import Dataset
from streampca.errors import OptionError
from streampca.options import spelling
from streampca.readers.conventions import cell_areas
from streampca.readers.conventions.cell_areas import CellAreas, find_coordinate, load_radians
from streampca.readers.conventions.sphere import find_lattice_step

_ANGLE_TOLERANCE = 1e-6  # radians, for float32 coordinates
_COSLAT_TOLERANCE = 0.05
"""The maximum difference between cos(latitude) and cell area, when each has a mean of 1."""


class AreaWeights(NamedTuple):
    multiplier: Array
    notes: tuple[str, ...] = ()


def _compute_feature_areas(dataset: Dataset) -> CellAreas | None:
    """Return each feature's area. It is computed before `select`, which removes its neighbors."""
    values, origin = np.full(dataset.features.size, np.nan), ""
    for input_array in dataset.selected_inputs:
        stored, indexer = input_array.stored, input_array.get_indexer(samples=False)
        areas = cell_areas.compute_cell_areas(stored.features, stored.variable.description())
        if areas is None:
            return None
        if origin and areas.origin != origin:  # their units differ
            continue
        origin = areas.origin
        values = np.where(np.isnan(values), indexer.take(areas.values), values)
        if not indexer.has_absent:
            break
    return CellAreas(values, origin) if (values > 0).any() else None


def _load_latitudes(dataset: Dataset) -> Array | None:
    """Return each feature's latitude in radians, or None if there is no such coordinate."""
    features = dataset.features
    if (name := find_coordinate(features, "latitude")) is None:
        return None
    latitudes = load_radians(features, name)
    if (np.abs(latitudes) > np.pi / 2 + _ANGLE_TOLERANCE).any():
        raise OptionError(f"{name} of {dataset.source.source_name} has values outside ±90°.")
    return features.broadcast(features.coordinates[name].dims, latitudes)


def compute_sqrt_area(dataset: Dataset) -> AreaWeights:
    """Return √(cell area / mean cell area), where the mean is over the grid after `select`."""
    _load_latitudes(dataset)
    if (areas := _compute_feature_areas(dataset)) is None:
        raise OptionError(
            f"sqrt-area cannot determine the cell areas of {dataset.source.source_name}. Its "
            "features need a cell_measures variable, cell bounds, or a grid of latitudes and "
            f"longitudes. Give {spelling.format_option('feature_multiplier')} as a vector instead."
        )
    note = f"sqrt-area takes the cell areas from {areas.origin}."
    return AreaWeights(np.sqrt(areas.values / np.nanmean(areas.values)), (note,))


def _is_regular_grid_subset(dataset: Dataset) -> bool:
    """Return True if the features' latitudes and longitudes differ by multiples of one step."""
    features = dataset.selected_inputs[0].stored.features
    for standard_name in ("latitude", "longitude"):
        if name := find_coordinate(features, standard_name):
            angles = load_radians(features, name)
            centers = np.unique(angles[np.isfinite(angles)])
            if find_lattice_step(centers) is not None:
                continue
            steps = np.diff(centers)  # a sparse subset has consecutive gaps
            multiples = steps / steps.min(initial=np.inf)
            if (np.abs(multiples - multiples.round()) > _COSLAT_TOLERANCE).any():
                return False
    return True


def _require_proportional_to_area(dataset: Dataset, latitudes: Array) -> None:
    source_name = dataset.source.source_name
    sqrt_area = spelling.format_option("feature_multiplier", "sqrt-area")
    if (areas := _compute_feature_areas(dataset)) is None:
        if _is_regular_grid_subset(dataset):  # such as its ocean cells, stacked along one axis
            return
        raise OptionError(
            f"sqrt-coslat is an area weight only on a regular grid, and the cells of "
            f"{source_name} are not on one. Add cell_measures or cell bounds and give {sqrt_area}, "
            "or give a vector."
        )
    # A cell that is centered on a pole has an area, but a cosine of 0.
    is_compared = (areas.values > 0) & (np.abs(latitudes) < np.pi / 2 - _ANGLE_TOLERANCE)
    if not is_compared.any():
        return
    cosines, values = np.cos(latitudes[is_compared]), areas.values[is_compared]
    difference = np.abs(cosines / cosines.mean() - values / values.mean()).max()
    if difference > _COSLAT_TOLERANCE:
        raise OptionError(
            f"sqrt-coslat is not an area weight for {source_name}: cos(latitude) differs from "
            f"the cell area, from {areas.origin}, by up to {difference:.0%} of the mean. "
            f"Give {sqrt_area}."
        )


def compute_sqrt_coslat(dataset: Dataset) -> AreaWeights:
    """Return √cos(latitude). Raise OptionError if cos(latitude) is not proportional to area."""
    if (latitudes := _load_latitudes(dataset)) is None:
        raise OptionError(
            "sqrt-coslat needs a latitude coordinate on the features of "
            f"{dataset.source.source_name}. Give feature_multiplier as an array instead."
        )
    _require_proportional_to_area(dataset, latitudes)
    return AreaWeights(np.sqrt(np.cos(latitudes).clip(0)))


AREA_WEIGHTS = {"sqrt-area": compute_sqrt_area, "sqrt-coslat": compute_sqrt_coslat}
