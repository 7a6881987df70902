"""Copy an input's attributes, scalar coordinates, grid mapping and cell bounds to an output."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from streampca.basics import Array
from streampca.blocks.subset import Subset
from streampca.dataset.concatenated_axes import concatenate_axes
from streampca.dataset.dataset import Dataset
from streampca.dataset.input_array import InputArray
from streampca.model.outputs.output_names import make_unique_name, sanitize_name
from streampca.model.outputs.row_labels import select_samples
from streampca.readers.labels import Axes, Coordinate
from streampca.readers.labels.batches import TEXT, rebatch
from streampca.readers.metadata import Bounds, VariableMetadata
from streampca.tuning import get_tuning
from streampca.writers.base import OutputContents

GRID_MAPPING = "grid_mapping"
_CENTER = "center"
_HORIZONTAL_NAMES = {
    *("x", "y", "lon", "lat", "longitude", "latitude", "degrees_east", "degrees_north"),
    *("grid_longitude", "grid_latitude", "projection_x_coordinate", "projection_y_coordinate"),
}


def read_descriptions(dataset: Dataset) -> list[VariableMetadata]:
    return [input_array.stored.variable.description() for input_array in dataset.selected_inputs]


def has_horizontal_axis(axes: Axes) -> bool:
    """Return True if a name or a CF attribute marks one of `axes` as a map coordinate."""
    names = [*axes.names, *axes.coordinates]
    for coordinate in axes.coordinates.values():
        names += [coordinate.attrs.get(key, "") for key in ("axis", "standard_name", "units")]
    return any(str(name).lower() in _HORIZONTAL_NAMES for name in names)


def get_grid_mappings(
    dataset: Dataset, description: VariableMetadata, selection: Subset
) -> dict[str, Coordinate]:
    """Return the grid mapping variables of `description`, which is the first input's.

    GDAL's `GeoTransform` locates that input's whole array, so a selection or stacking drops it.
    """
    first, *others = dataset.selected_inputs
    if not others and first.unindexed is None and selection.mask is None:
        return dict(description.grid_mappings)
    return {
        name: replace(each, attrs={k: v for k, v in each.attrs.items() if k != "GeoTransform"})
        for name, each in description.grid_mappings.items()
    }


def rename_grid_mapping(attrs: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """Return `attrs` with the output `names` in `grid_mapping`, in its short or its long form."""
    if GRID_MAPPING not in attrs:
        return dict(attrs)
    words = (word.partition(":") for word in attrs[GRID_MAPPING].split())
    return {**attrs, GRID_MAPPING: " ".join(names.get(n, n) + colon for n, colon, _ in words)}


def get_scalar_coordinates(
    dataset: Dataset, descriptions: Sequence[VariableMetadata]
) -> dict[str, Coordinate]:
    """Return the scalar coordinates that all inputs share, and each level that `select` chose."""
    scalars = {
        name: scalar
        for name, scalar in descriptions[0].scalars.items()
        if all(
            name in other.scalars and np.array_equal(other.scalars[name].values, scalar.values)
            for other in descriptions
        )
    }
    indexer = dataset.selected_inputs[0].get_indexer(samples=False)
    for name in sorted(indexer.dropped_dims & indexer.stored.coordinates.keys()):
        level = indexer.stored.coordinates[name]
        if level.values.dtype.kind in "fiu":
            value = level.values[indexer.get_indices(name)[0]]
            scalars[name] = Coordinate.from_values((), value, level.attrs)
    return scalars


def _iter_vertex_batches(bounds: Bounds, vertex: int) -> Iterator[Array]:
    batches = rebatch(bounds.read(), bounds.vertex_count * get_tuning().max_batch_label_count)
    return (batch[vertex :: bounds.vertex_count] for batch in batches)


def _build_vertex_axes(
    input_array: InputArray, description: VariableMetadata, *, samples: bool
) -> Axes:
    """Return axes with a coordinate for each cell vertex, so that indexers and stacking apply."""
    indexer, coordinates = input_array.get_indexer(samples=samples), {}
    sizes = dict(zip(indexer.stored.names, indexer.stored.shape, strict=True))
    for name, bounds in description.bounds.items():
        if center := indexer.stored.coordinates.get(name):
            coordinates[f"{name}/{_CENTER}"] = center
            for vertex in range(bounds.vertex_count):
                coordinates[f"{name}/{vertex}"] = Coordinate.from_batches(
                    center.dims,
                    partial(_iter_vertex_batches, bounds, vertex),
                    center.attrs,
                    shape=tuple(sizes[dim] for dim in center.dims),
                )
    return indexer.index_coordinates(coordinates)


def _iter_bounds_batches(coordinate: Coordinate, vertices: list[Coordinate]) -> Iterator[Array]:
    """Yield the bounds of `coordinate`.

    `vertices` starts with the stored centers, which a selection may have shifted by 360°.
    """
    batch_size = get_tuning().max_batch_label_count
    columns = (rebatch(each.iterate_batches(), batch_size) for each in (coordinate, *vertices))
    for centers, stored_centers, *values in zip(*columns, strict=True):
        shifts = np.nan_to_num(centers - stored_centers)
        yield (np.stack(values, axis=-1) + shifts[:, None]).reshape(-1)


def _add_bounds_variable(
    contents: OutputContents, name: str, bounds: Bounds, vertices: list[Coordinate]
) -> OutputContents:
    coordinate = contents.labels[name]
    if bounds.key in coordinate.attrs:  # An earlier variable shares the coordinate.
        return contents
    if any(next(each.iterate_batches()).dtype == TEXT for each in (coordinate, vertices[0])):
        return contents
    dim, used_names = sanitize_name(bounds.vertex_dim), {*contents.arrays, *contents.labels}
    while dim in used_names or contents.sizes.get(dim, bounds.vertex_count) != bounds.vertex_count:
        dim += "_"
    bounds_name = make_unique_name(sanitize_name(bounds.name), {dim, *used_names, *contents.sizes})
    read = partial(_iter_bounds_batches, coordinate, vertices)
    labels = {
        name: replace(coordinate, attrs={**coordinate.attrs, bounds.key: bounds_name}),
        bounds_name: Coordinate.from_batches([*coordinate.dims, dim], read),
    }
    sizes = {**contents.label_sizes, dim: bounds.vertex_count}
    return replace(contents, labels={**contents.labels, **labels}, label_sizes=sizes)


def _add_bounds(
    contents: OutputContents, description: VariableMetadata, axes: Axes, names: Mapping[str, str]
) -> OutputContents:
    """Add the bounds whose vertices `axes` has. `names` maps input names to output names."""
    for name, bounds in description.bounds.items():
        keys = [f"{name}/{vertex}" for vertex in (_CENTER, *range(bounds.vertex_count))]
        vertices = [axes.coordinates[key] for key in keys if key in axes.coordinates]
        coordinate = contents.labels.get(names.get(name, ""))
        if coordinate is None or len(vertices) < len(keys):
            continue
        if all(tuple(map(names.get, each.dims)) == coordinate.dims for each in vertices):
            contents = _add_bounds_variable(contents, names[name], bounds, vertices)
    return contents


def add_sample_bounds(
    contents: OutputContents, dataset: Dataset, selection: Subset, names: Mapping[str, str]
) -> OutputContents:
    """Return `contents` with the cell bounds of the sample coordinates, if all inputs have them."""
    descriptions = read_descriptions(dataset)
    build_axes = partial(_build_vertex_axes, samples=True)
    axes = concatenate_axes(
        list(map(build_axes, dataset.selected_inputs, descriptions, strict=True))
    )
    return _add_bounds(contents, descriptions[0], select_samples(axes, selection), names)


def add_feature_bounds(
    contents: OutputContents, dataset: Dataset, names: Mapping[str, str]
) -> OutputContents:
    """Return `contents` with the cell bounds of the first input's feature coordinates."""
    description = dataset.selected_inputs[0].stored.variable.description()
    axes = _build_vertex_axes(dataset.selected_inputs[0], description, samples=False)
    return _add_bounds(contents, description, axes, names)
