"""The x and y coordinates and the coordinate reference system (CRS) of a GeoTIFF page."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from streampca.basics import Array
from streampca.readers.arrays.base import Region
from streampca.readers.catalog import Constant, Variable
from streampca.readers.labels import Coordinate
from streampca.readers.metadata import VariableMetadata
from streampca.readers.stored_batches import read_batches

if TYPE_CHECKING:
    import tifffile

type Attributes = dict[str, object]

_GRID_MAPPING_NAME = "spatial_ref"
_GEOGRAPHIC_MODEL, _PIXEL_IS_POINT, _USER_DEFINED = 2, 2, 32767
_CRS_KEY_PREFIXES = ("Proj", "Geog", "GTModelType")


def _read_affine_transform(page: tifffile.TiffPage, geo_keys: Mapping[Any, Any]) -> Array | None:
    """Return the 2×3 matrix that maps (column, row, 1) to the (x, y) of that pixel's center.

    Return None if `page` has no transform, or only ground control points.
    """
    tags = page.tags
    scale, tiepoint = tags.valueof("ModelPixelScaleTag"), tags.valueof("ModelTiepointTag")
    if scale is not None and tiepoint is not None and all(scale[:2]):
        linear = np.diag([scale[0], -abs(scale[1])])  # GDAL also ignores the sign of ScaleY
        transform = np.column_stack([linear, tiepoint[3:5] - linear @ tiepoint[:2]])
    elif (matrix := tags.valueof("ModelTransformationTag")) is not None:
        transform = np.reshape(matrix, (4, 4))[:2, [0, 1, 3]].astype(float)
    else:
        return None
    if geo_keys.get("GTRasterTypeGeoKey") != _PIXEL_IS_POINT:
        transform[:, 2] += transform[:, :2] @ (0.5, 0.5)
    return transform


@cache
def _convert_epsg_code(code: int) -> tuple[Attributes, dict[str, Attributes]] | None:
    """Return the CF grid mapping and the attributes by CF axis, or None if `code` is unknown."""
    import pyproj

    try:
        crs = pyproj.CRS.from_epsg(code)
    except pyproj.exceptions.CRSError:
        return None
    return crs.to_cf(), {attrs["axis"]: attrs for attrs in crs.cs_to_cf()}


def _convert_geo_keys(geo_keys: Mapping[Any, Any]) -> tuple[Attributes, dict[str, Attributes]]:
    """Like `_convert_epsg_code`. A CRS with no EPSG code is represented by its numeric GeoKeys."""
    is_geographic = geo_keys.get("GTModelTypeGeoKey") == _GEOGRAPHIC_MODEL
    code = geo_keys.get("GeographicTypeGeoKey" if is_geographic else "ProjectedCSTypeGeoKey")
    if code and code != _USER_DEFINED and (converted := _convert_epsg_code(int(code))):
        return converted
    return {
        key: np.asarray(value).item()
        for key, value in geo_keys.items()
        if str(key).startswith(_CRS_KEY_PREFIXES) and isinstance(value, int | float)
    }, {}


def _evaluate_transform(coefficients: Array, region: Region) -> Array:
    rows, columns = np.ogrid[region]
    return np.asarray(coefficients[0] * columns + coefficients[1] * rows + coefficients[2])


def add_georeferencing(variable: Variable, page: tifffile.TiffPage) -> Variable:
    """Return `variable` with the coordinates of pixel centers and the CRS of `page`, if any.

    As in rioxarray, the coordinates are x and y, or two-dimensional xc and yc on a rotated grid.
    """
    sizes = dict(zip(variable.dims or (), variable.shape, strict=True))
    shape = int(page.imagelength), int(page.imagewidth)
    if [sizes.get("y"), sizes.get("x")] != list(shape):
        return variable
    geo_keys, coordinates = page.geotiff_tags or {}, dict(variable.coordinates)
    if (transform := _read_affine_transform(page, geo_keys)) is None:
        return variable
    grid_mapping, axis_attrs = _convert_geo_keys(geo_keys)
    is_rotated = transform[0, 1] != 0 or transform[1, 0] != 0
    for index, (dim, coefficients) in enumerate(zip("xy", transform, strict=True)):
        attrs = {"axis": dim.upper(), **axis_attrs.get(dim.upper(), {})}
        if is_rotated:
            del attrs["axis"]
            read = partial(read_batches, shape, partial(_evaluate_transform, coefficients))
            coordinates[f"{dim}c"] = Coordinate.from_batches(("y", "x"), read, attrs, shape=shape)
        else:
            values = coefficients[index] * np.arange(shape[1 - index]) + coefficients[2]
            coordinates[dim] = Coordinate.from_values([dim], values, attrs)
    if not grid_mapping:
        return replace(variable, coordinates=coordinates)
    projections = {_GRID_MAPPING_NAME: Coordinate.from_values((), np.int32(0), grid_mapping)}
    description = VariableMetadata({"grid_mapping": _GRID_MAPPING_NAME}, grid_mappings=projections)
    return replace(variable, coordinates=coordinates, description=Constant(description))
