"""Labels from the indexes and coordinates of Python objects."""

import datetime
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from streampca.basics import Array
from streampca.readers.arrays.base import Region
from streampca.readers.conventions.cf_coordinates import select_label_attributes
from streampca.readers.labels import Coordinate
from streampca.readers.labels.batches import TEXT, exceeds_float64_precision, format_cells
from streampca.readers.labels.times import TIME_ZONE, encode_times
from streampca.readers.objects.arrays import is_from_package
from streampca.readers.stored_batches import read_batches

if TYPE_CHECKING:
    import pandas as pd


def _read_region(values: Any, region: Region) -> Array:
    selection = values[region[0] if len(region) == 1 else region]  # an index takes no tuple
    if isinstance(values.dtype, np.dtype):
        return np.asarray(selection)
    if is_from_package(selection, "xarray"):  # it would turn pandas' nullable numbers into objects
        selection = selection.to_index()
    has_zone = getattr(values.dtype, "tz", None) is not None
    return np.asarray(selection, values.dtype.base) if has_zone else np.asarray(selection)


def _has_large_integers_and_nulls(column: pd.Index | pd.Series) -> bool:
    """Return True if pandas would round the nullable or categorical `column` to floats."""
    has_integers = getattr(column.dtype, "categories", column).dtype.kind in "iu"
    has_nulls = has_integers and column.isna().any()
    return has_nulls and exceeds_float64_precision(np.asarray(column.dropna()))


def _read_pandas_labels(values: Any, as_objects: bool, region: Region) -> Array:
    """Read `region` of a pandas column. Objects are converted to text, as in an Arrow column."""
    import pandas as pd

    cells = values[region[0]].astype(object) if as_objects else _read_region(values, region)
    cells = np.asarray(cells)
    if cells.dtype != TEXT or (cells.size and is_from_package(cells[0], "cftime")):
        return cells
    if set(map(type, cells)) <= {str}:
        return cells
    return format_cells(np.where(pd.isna(cells), None, cells).tolist())  # type: ignore[call-overload]


def _read_batches(values: Any) -> Iterator[Array]:
    read = partial(_read_region, values)
    if is_from_package(values, "pandas"):
        read = partial(_read_pandas_labels, values, _has_large_integers_and_nulls(values))
    chunks = getattr(values, "chunks", None)  # of a dask array, whose blocks are computed whole
    return read_batches(values.shape, read, max(chunks[0]) if chunks else 1)


def _contains_times(values: Any) -> bool:
    if isinstance(values.dtype, np.dtype) and values.dtype.kind != "O":
        return values.dtype.kind in "Mm"
    first = _read_region(values, (slice(0, 1),) * len(values.shape))
    return first.dtype.kind in "Mm" or (first.size > 0 and is_from_package(first.flat[0], "cftime"))


def _get_zone_name(zone: datetime.tzinfo) -> str:
    """Return a name that pandas parses. A dateutil `zone` has none, and is treated as UTC."""
    if (offset := zone.utcoffset(None)) is not None:
        return str(datetime.timezone(offset))
    return "UTC" if is_from_package(zone, "dateutil") else str(zone)


def create_coordinate(
    dims: Iterable[Hashable], values: Any, attrs: Mapping[str, object] | None = None
) -> Coordinate:
    """Create a coordinate of numbers or text. Times are CF-encoded, as every output supports.

    `values` is an array, a pandas index or an xarray variable. It is read lazily.
    """
    values = values if hasattr(values, "shape") else np.asarray(values)
    read, label_attrs = partial(_read_batches, values), select_label_attributes(attrs or {})
    if (zone := getattr(values.dtype, "tz", None)) is not None:
        label_attrs[TIME_ZONE] = _get_zone_name(zone)
    coordinate = Coordinate.from_batches(
        map(str, dims), read, label_attrs, shape=values.shape, origin=values
    )
    coordinate = replace(coordinate, is_categorical=hasattr(values.dtype, "categories"))
    return encode_times(coordinate, read) if _contains_times(values) else coordinate


def create_level_coordinates(dim: str, index: pd.Index) -> dict[str, Coordinate]:
    """Return a coordinate for each level of a pandas MultiIndex, and none for another `index`."""
    if index.nlevels == 1:
        return {}
    labels: dict[str, Coordinate] = {}
    for level, name in enumerate(index.names):
        is_usable = name is not None and str(name) not in (*labels, "sample", "column")
        key = str(name) if is_usable else f"{dim}_level_{level}"
        labels[key] = create_coordinate([dim], index.get_level_values(level))
    return labels
