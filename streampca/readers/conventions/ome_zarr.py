"""OME-Zarr: an image is a group of levels, of which the first has the full resolution."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from streampca.basics import Array
from streampca.readers.catalog import Variable
from streampca.readers.container import Container
from streampca.readers.conventions.plain import UnusableReasons, Variables, join_path
from streampca.readers.filesystems.base import create_damaged_error
from streampca.readers.labels import Coordinate

type Metadata = Mapping[str, Any]

_LEGACY_AXES = "tczyx"  # before 0.3, every image had these five
_LEGACY_AXIS_TYPES = {"t": "time", "c": "channel"}


def _get_axes(multiscale: Metadata) -> list[Metadata]:
    """Return the axes of `multiscale` as mappings. Before 0.4 each was a name."""
    return [
        {"name": axis, "type": _LEGACY_AXIS_TYPES.get(axis)} if isinstance(axis, str) else axis
        for axis in multiscale.get("axes", _LEGACY_AXES)
    ]


def _load_transformations(
    container: Container, group: str, transformations: Sequence[Metadata]
) -> list[Metadata]:
    """Return `transformations` with each vector inline, or [] if a `path` names no array."""
    loaded = []
    for step in transformations:
        if "path" in step and step.get("type") not in step:
            node = container.nodes.get(name := join_path(group, step["path"]))
            if node is None or not node.is_numeric:
                return []
            step = {step["type"]: container.read_values(name)}
        loaded.append(step)
    return loaded


def _compute_positions(axis: int, size: int, transformations: Sequence[Metadata]) -> Array:
    positions = np.arange(size, dtype=float)
    for step in transformations:
        positions *= step["scale"][axis] if "scale" in step else 1
        positions += step["translation"][axis] if "translation" in step else 0
    return positions


def _label_level(
    variable: Variable, image: Metadata, multiscale: Metadata, steps: Sequence[Metadata]
) -> Variable:
    """Return `variable` with the axes of `multiscale`, transformed by `steps`."""
    axes = _get_axes(multiscale)
    if len(axes) != len(variable.shape):
        return variable
    channels = [channel.get("label") for channel in image.get("omero", {}).get("channels", ())]
    coordinates, time_axes = {}, []
    for index, (axis, size) in enumerate(zip(axes, variable.shape, strict=True)):
        name, axis_type = axis["name"], axis.get("type")
        if axis_type == "channel":
            if len(channels) == size and all(channels):
                coordinates[name] = Coordinate.from_values([name], channels)
        elif steps:
            units = {"units": axis["unit"]} if axis.get("unit") else {}
            load = partial(_compute_positions, index, size, steps)
            coordinates[name] = Coordinate((name,), load, units)
        if axis_type == "time" and size > 1:  # still images often have one time step
            time_axes.append(index)
    return replace(
        variable,
        dims=tuple(axis["name"] for axis in axes),
        coordinates=coordinates,
        sample_axes=tuple(time_axes) or None,
        quantity="",
    )


def apply_convention(container: Container, variables: Variables, unusable: UnusableReasons) -> None:
    for group, node in container.nodes.items():
        image = node.attrs.get("ome", node.attrs)  # 0.5 has its own namespace
        multiscales = image.get("multiscales") if isinstance(image, dict) else None
        # GeoZarr and others use the same word for other metadata.
        if not isinstance(multiscales, list) or not all("datasets" in m for m in multiscales):
            continue
        is_labels = "labels" in group.split("/")[:-1] or bool(group and "image-label" in image)
        # An array may be a level of several, and the first of them decides.
        for multiscale in reversed(multiscales):
            for index, level in enumerate(multiscale["datasets"]):
                name = join_path(group, level["path"])
                is_data = index == 0 and multiscale is multiscales[0] and not is_labels
                if name in variables:
                    key = "coordinateTransformations"  # the level's apply before the shared ones
                    steps = [*level.get(key, ()), *multiscale.get(key, ())]
                    steps = _load_transformations(container, group, steps)
                    variable = _label_level(variables[name], image, multiscale, steps)
                    variables[name] = replace(variable, candidate=is_data, default=is_data)
                elif is_data and name not in container.nodes:
                    raise create_damaged_error(
                        container.format_source_name(group), f"it lacks {name}, its full resolution"
                    )
