"""HyperSpy's .hspy and .zspy: the navigation axes are the samples."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from streampca.readers.container import Container
from streampca.readers.conventions.plain import UnusableReasons, Variables, mark_internal
from streampca.readers.labels import Coordinate

_UNDEFINED_NAMES = {"_None_", "<undefined>"}


def choose_dim_names(names: Sequence[object]) -> tuple[str, ...]:
    """Return `names` if all are defined and distinct, and otherwise axis_0, axis_1, ..."""
    if len({name for name in names if isinstance(name, str)} - _UNDEFINED_NAMES) == len(names):
        return tuple(map(str, names))
    return tuple(f"axis_{index}" for index in range(len(names)))


def _is_metadata(group: str, name: str) -> bool:
    return name.startswith((f"{group}/axis-", f"{group}/metadata/", f"{group}/original_metadata/"))


def apply_convention(container: Container, variables: Variables, unusable: UnusableReasons) -> None:
    for name, variable in variables.items():
        group = name.removesuffix("/data")
        paths = [f"{group}/axis-{axis}" for axis in range(len(variable.shape))]
        if not re.fullmatch("Experiments/[^/]+/data", name) or set(paths) - container.nodes.keys():
            continue
        axes = [container.nodes[path].attrs for path in paths]
        dims = choose_dim_names([str(axis.get("name", "_None_")) for axis in axes])
        labels = {}
        for dim, axis, path, size in zip(dims, axes, paths, variable.shape, strict=True):
            units = {"units": str(axis["units"])} if axis.get("units", "_None_") != "_None_" else {}
            if "scale" in axis and "offset" in axis:
                values = axis["offset"] + axis["scale"] * np.arange(size)
                labels[dim] = Coordinate.from_values([dim], values, units)
            elif f"{path}/axis" in container.nodes:
                labels[dim] = container.create_coordinate(f"{path}/axis", dim)
        mark_internal(variables, partial(_is_metadata, group))
        navigation = tuple(index for index, axis in enumerate(axes) if axis.get("navigate"))
        variables[name] = replace(
            variable, dims=dims, coordinates=labels, sample_axes=navigation or None, default=True
        )
