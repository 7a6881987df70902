"""The CF conventions: which variables of a NetCDF file or Zarr group are data, and their axes."""

import posixpath
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from streampca.readers.arrays.base import Reader
from streampca.readers.container import Container
from streampca.readers.conventions import cf_coordinates, cf_metadata
from streampca.readers.conventions.cf_values import apply_decoding, get_decoding_notes
from streampca.readers.conventions.plain import UnusableReasons, Variables, mark_internal
from streampca.readers.labels import Coordinate
from streampca.readers.metadata import VariableMetadata

_BOUNDS_SUFFIXES = ("_bnds", "_bounds")
_NETCDF_ATTRIBUTES = ("_NCProperties", "_Netcdf4Dimid", "_Netcdf4Coordinates", "_nc3_strict")
# The names that xarray and dask generate for an unnamed array, and that `reconstruct` writes.
_PLACEHOLDER_NAME = re.compile(r"__xarray_dataarray_variable__|.*-[0-9a-f]{32}|reconstruction")


def _open_decoded(
    open_reader: Callable[[], Any], attrs: Mapping[str, object], is_netcdf: bool
) -> Reader:
    return apply_decoding(open_reader(), attrs, netcdf=is_netcdf)


def find_time_axis(
    dims: tuple[str, ...], coordinates: Mapping[str, Coordinate]
) -> tuple[int] | None:
    """Return the index of the time axis among `dims`, or None unless there is exactly one."""

    def is_time(dim: str) -> bool:
        if dim.lower() == "time":  # before `attrs`, which read an in-memory object's dates
            return True
        attrs = coordinates[dim].attrs if dim in coordinates else {}
        is_declared = attrs.get("axis") == "T" or attrs.get("standard_name") == "time"
        return is_declared or " since " in attrs.get("units", "")

    axes = [axis for axis, dim in enumerate(dims) if is_time(dim)]
    return (axes[0],) if len(axes) == 1 else None


def iterate_grid_variable_names(attrs: Mapping[str, object]) -> Iterator[str]:
    """Yield the cell bounds, cell area and grid mapping variables that `attrs` refer to."""
    yield from cf_metadata.get_area_names(attrs)
    for key in ("bounds", "climatology", "grid_mapping"):
        yield from cf_metadata.get_referenced_names(attrs, key)


def hide_grid_variables(variables: Variables, grid_names: Collection[str | None]) -> None:
    """Mark as internal the `grid_names`, and the `variables` whose name has a bounds suffix."""
    mark_internal(variables, lambda name: name in grid_names or name.endswith(_BOUNDS_SUFFIXES))


def get_quantity(name: str) -> str:
    """Return the quantity that a variable's `name` denotes, or "" if the name is generated."""
    name = posixpath.basename(name)
    return "" if _PLACEHOLDER_NAME.fullmatch(name) else name


def get_units(attrs: Mapping[str, object]) -> str:
    """Return the `units` attribute, or ""."""
    return str(attrs.get("units", "")).strip()


def refine(container: Container, variables: Variables, unusable: UnusableReasons) -> None:
    """Add CF decoding, coordinates and metadata to `variables`, in place."""
    nodes = container.nodes
    is_netcdf = container.is_netcdf or any(
        m in n.attrs for n in nodes.values() for m in _NETCDF_ATTRIBUTES
    )
    coordinate_paths: set[str] = set()
    grid_paths: set[str | None] = set()
    for name, variable in list(variables.items()):
        node = nodes[name]
        if node.shape is None:
            continue
        if cf_coordinates.is_placeholder(container, name):
            del variables[name]
            continue
        labels = cf_coordinates.find_coordinates(container, name)
        coordinates = {label: each for label, each in labels.items() if each.dims}
        paths = cf_coordinates.find_coordinate_paths(container, name)
        coordinate_paths.update(paths[label] for label in coordinates)
        for reference in iterate_grid_variable_names(node.attrs):
            grid_paths.add(cf_coordinates.resolve_reference(container, name, reference))
        read_metadata = partial(cf_metadata.read_stored_metadata, container, name)
        is_cf = is_netcdf or node.dims is not None
        variables[name] = replace(
            variable,
            open=partial(_open_decoded, variable.open, node.attrs, is_netcdf),
            coordinates=coordinates,
            scalar_coordinates={label: each for label, each in labels.items() if not each.dims},
            sample_axes=find_time_axis(node.dims, coordinates) if node.dims else None,
            quantity=get_quantity(name) if is_cf else "",
            units=get_units(node.attrs) if is_cf else "",
            description=read_metadata if is_cf else VariableMetadata,
            notes=(*variable.notes, *get_decoding_notes(name, node.attrs, variable.dtype)),
        )
    for name in coordinate_paths & variables.keys():
        variables[name] = replace(variables[name], candidate=False)
    hide_grid_variables(variables, grid_paths)
