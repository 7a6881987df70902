"""Catalogs of xarray objects.

An object yields the values that xarray returns, so its valid range is not applied: the attribute
persists through unpacking and arithmetic, which invalidate it. A variable that was opened with
`mask_and_scale=False` is decoded, and NetCDF's default fill values are missing values.
"""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from streampca.readers.arrays.base import Reader
from streampca.readers.arrays.library import SlicedReader
from streampca.readers.catalog import Catalog, Variable
from streampca.readers.conventions import cf, cf_values
from streampca.readers.conventions.cf_metadata import read_xarray_metadata
from streampca.readers.objects.arrays import open_array
from streampca.readers.objects.coordinates import create_coordinate
from streampca.readers.source import Source

if TYPE_CHECKING:
    import xarray as xr

_RANGE_NOTE = (
    "The array's valid range is not applied, as xarray does not apply it. "
    "To treat the values outside it as missing, pass the file's path."
)


def _open_xarray(source_name: str, array: xr.DataArray) -> Reader | Source:
    variable = array.variable
    if variable.chunks is not None or variable._in_memory:
        reader = open_array(source_name, variable.data)
    else:  # lazily indexed in its file
        reader = SlicedReader(source_name, variable, variable.encoding.get("chunksizes"))
    if isinstance(reader, Source):
        return reader
    # xarray leaves NetCDF's unwritten cells unmasked.
    has_default_fill = "source" in variable.encoding and "_FillValue" not in variable.encoding
    attrs = cf_values.drop_valid_range(variable.attrs)
    is_netcdf = has_default_fill and reader.dtype.kind == "f"
    return cf_values.apply_decoding(reader, attrs, netcdf=is_netcdf)


def _create_variable(source_name: str, array: xr.DataArray) -> Variable:
    dims = tuple(map(str, array.dims))
    coordinates = {
        str(name): create_coordinate(coordinate.dims, coordinate.variable, coordinate.attrs)
        for name, coordinate in array.coords.items()
        if coordinate.ndim
    }
    scalars = {
        str(name): create_coordinate((), coordinate.variable.set_dims("item"), coordinate.attrs)
        for name, coordinate in array.coords.items()
        if not coordinate.ndim
    }
    return Variable(
        array.shape,
        array.dtype,
        partial(_open_xarray, source_name, array),
        dims=dims,
        coordinates=coordinates,
        scalar_coordinates=scalars,
        sample_axes=cf.find_time_axis(dims, coordinates),
        candidate=array.ndim > 1,
        quantity="" if array.name is None else cf.get_quantity(str(array.name)),
        units=cf.get_units(array.attrs),
        notes=() if array.attrs.keys().isdisjoint(cf_values.RANGE_ATTRIBUTES) else (_RANGE_NOTE,),
    )


def _find_grid_variables(data: xr.DataArray | xr.Dataset) -> set[str]:
    """Return the grid metadata variables. `decode_coords="all"` names them in `encoding`."""
    arrays = data.variables if hasattr(data, "data_vars") else {**data.coords, "": data}
    return {
        name
        for array in arrays.values()
        for name in cf.iterate_grid_variable_names({**array.encoding, **array.attrs})
    }


def create_xarray_catalog(data: xr.DataArray | xr.Dataset) -> Catalog:
    """Create the catalog of an xarray Dataset or DataArray."""
    source_name, is_data_array = f"The {type(data).__name__}", not hasattr(data, "data_vars")
    variables = {
        str(name): replace(_create_variable(f"{source_name}:/{name}", array), candidate=False)
        for name, array in data.coords.items()
        if array.dtype.kind in "fiub"
    }
    for name, array in [("", data)] if is_data_array else data.data_vars.items():
        if is_data_array or array.dtype.kind in "fiub":
            variable = _create_variable(f"{source_name}:/{name}" if name else source_name, array)
            sibling_variables = array.coords.variables if is_data_array else data.variables
            description = partial(read_xarray_metadata, array, sibling_variables)
            variables[str(name)] = replace(variable, default=is_data_array, description=description)
    cf.hide_grid_variables(variables, _find_grid_variables(data))
    return Catalog(source_name, variables)
