"""A CF variable's metadata: its attributes, bounds, scalar coordinates and grid mapping."""

import posixpath
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from streampca.readers.container import Container, Node
from streampca.readers.conventions import cf_coordinates
from streampca.readers.conventions.cf_coordinates import select_label_attributes
from streampca.readers.conventions.cf_values import RANGE_ATTRIBUTES
from streampca.readers.labels import Coordinate
from streampca.readers.metadata import Bounds, VariableMetadata

if TYPE_CHECKING:
    import xarray as xr

_BOUNDS_KEYS = ("bounds", "climatology")
# xarray's decoding may move these from `attrs` to `encoding`.
_ENCODING_KEYS = (*_BOUNDS_KEYS, "grid_mapping", "cell_measures", "units", "calendar")
# They describe the encoding, or refer to variables that an output does not have.
_EXCLUDED_ATTRIBUTES = (
    *("scale_factor", "add_offset", "missing_value", "actual_range", *RANGE_ATTRIBUTES, "dtype"),
    *("unpacked_valid_range", "CLASS", "NAME", "DIMENSION_LABELS", "ancillary_variables"),
    *("coordinates", "cell_measures", "grid_mapping"),
)
_GRID_MAPPING_VALUE = np.zeros((), np.int32)  # a grid mapping variable has only attributes


def _select_portable_attributes(attrs: Mapping[str, object]) -> dict[str, object]:
    """Return the `attrs` that apply to decoded values, and that NetCDF can store."""

    def is_storable(value: object) -> bool:
        if isinstance(value, list | tuple):
            return bool(value) and all(type(item) in (int, float) for item in value)
        values = np.asarray(value)
        return isinstance(value, str) or (values.dtype.kind in "fiu" and values.ndim < 2)

    return {
        name: value
        for name, value in attrs.items()
        if str(name)[:1].isalpha() and name not in _EXCLUDED_ATTRIBUTES and is_storable(value)
    }


def get_referenced_names(attrs: Mapping[str, object], key: str = "grid_mapping") -> list[str]:
    """Return the variables that the attribute `key` names. For "mapping: x y", only "mapping"."""
    tokens = str(attrs.get(key, "")).split()
    return [token[:-1] for token in tokens if token.endswith(":")] or tokens


def get_area_names(attrs: Mapping[str, object]) -> list[str]:
    """Return the variable that `cell_measures` names as the area, in a list, or an empty list."""
    return re.findall(r"\barea:\s*(\S+)", str(attrs.get("cell_measures", "")))[:1]


def _has_interval_values(attrs: Mapping[str, object], label: str, coordinate: Node) -> bool:
    """Return True if the variable with `attrs` represents intervals of the coordinate `label`.

    Instantaneous values and climatologies do not.
    """
    point_pattern = rf"\b(time|{re.escape(label)}):\s*(\w+:\s*)*point\b"
    is_point = re.search(point_pattern, str(attrs.get("cell_methods", "")))
    return "bounds" in coordinate.attrs and "climatology" not in coordinate.attrs and not is_point


def _read_metadata(
    nodes: Mapping[str, Node],
    name: str,
    coordinate_paths: Mapping[str, str],
    resolve: Callable[[str, str], str | None],
    read: Callable[[str, Mapping[str, object]], Coordinate],
) -> VariableMetadata:
    """Return the metadata of `nodes[name]`, for a file or an xarray object.

    `resolve(path, reference)` returns the path that an attribute of `path` refers to.
    `read(path, defaults)` returns a variable as labels, with `defaults` for its attributes.
    """
    attrs, bounds, scalars = nodes[name].attrs, {}, {}
    time_bounds: dict[str, Coordinate | None] = {}
    for label, path in coordinate_paths.items():
        node = nodes[path]
        keys = [key for key in _BOUNDS_KEYS if key in node.attrs]
        targets = {key: resolve(path, str(node.attrs[key])) for key in keys}
        if _has_interval_values(attrs, label, node):
            if (target := targets["bounds"]) is None:
                time_bounds[label] = None
            elif nodes[target].shape == (*(node.shape or ()), 2):
                time_bounds[label] = read(target, node.attrs)
        if node.is_numeric and not node.shape:
            scalar = read(path, {})
            scalars[label] = Coordinate.from_values((), scalar.values.reshape(()), scalar.attrs)
        for key, target in targets.items():
            if not target or not node.is_numeric or not (vertices := nodes[target]).is_numeric:
                continue
            # CF gives bounds their coordinate's units, and so would the output.
            has_same_units = vertices.attrs.get("units") in (None, node.attrs.get("units"))
            dims, shape = vertices.dims, vertices.shape
            if has_same_units and dims and shape and shape[:-1] == node.shape:
                basename, batches = posixpath.basename(target), read(target, {}).iterate_batches
                bounds[label] = Bounds(key, basename, dims[-1], shape[-1], batches)
    mappings = {
        mapping: Coordinate.from_values(
            (), _GRID_MAPPING_VALUE, _select_portable_attributes(nodes[target].attrs)
        )
        for mapping in get_referenced_names(attrs)
        if "/" not in mapping and (target := resolve(name, mapping))
    }
    cell_areas = {
        area: read(target, {})
        for area in get_area_names(attrs)
        if (target := resolve(name, area)) and nodes[target].dims
    }
    portable_attrs = _select_portable_attributes(attrs)
    if mappings and list(mappings) == get_referenced_names(attrs):
        portable_attrs["grid_mapping"] = str(attrs["grid_mapping"])
    return VariableMetadata(portable_attrs, bounds, scalars, mappings, cell_areas, time_bounds)


def read_stored_metadata(container: Container, name: str) -> VariableMetadata:
    """Return the metadata of the variable `name` in `container`."""
    paths = cf_coordinates.find_coordinate_paths(container, name)
    resolve = partial(cf_coordinates.resolve_reference, container)
    read = partial(cf_coordinates.read_coordinate, container)
    return _read_metadata(container.nodes, name, paths, resolve, read)


def read_xarray_metadata(
    array: xr.DataArray, variables: Mapping[str, xr.Variable]
) -> VariableMetadata:
    """Return the metadata of `array`. `variables` are its Dataset's, or else its coordinates."""
    from streampca.readers.objects.coordinates import create_coordinate  # a circular import

    def create_node(variable: xr.Variable) -> Node:
        moved = {key: value for key, value in variable.encoding.items() if key in _ENCODING_KEYS}
        return Node(moved | variable.attrs, variable.shape, variable.dtype, dims=variable.dims)

    def resolve(_: str, reference: str) -> str | None:
        return reference if reference in variables else None

    def read(name: str, defaults: Mapping[str, object]) -> Coordinate:
        variable = variables[name]
        attrs = {**defaults, **variable.attrs} if nodes[name].is_numeric else {}
        if not variable.ndim:
            return Coordinate.from_values((), variable.values, select_label_attributes(attrs))
        return create_coordinate(variable.dims, variable, attrs)

    nodes = {name: create_node(each) for name, each in {**variables, "": array}.items()}
    return _read_metadata(nodes, "", {name: name for name in array.coords}, resolve, read)
