"""Read a vector with its labels, from a file or from a Python object."""

import posixpath
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from streampca.basics import Array
from streampca.dataset.named_vectors import find_stored_vector, load_values
from streampca.dataset.vectors.label_files import is_label_file, read_label_lines
from streampca.dataset.vectors.vector_files import find_file_reference
from streampca.errors import InputError
from streampca.options.storage_options import StorageOptions
from streampca.readers.catalog import Catalog, Variable
from streampca.readers.filesystems.base import is_url
from streampca.readers.filesystems.locations import locate
from streampca.readers.formats import open_location
from streampca.readers.labels import Coordinate, format_names
from streampca.readers.labels.batches import TEXT, format_cells
from streampca.readers.objects import create_object_catalog
from streampca.readers.objects.arrays import is_from_package
from streampca.readers.objects.coordinates import create_coordinate, create_level_coordinates
from streampca.readers.tables import SAMPLE, Column, Table, find_table

if TYPE_CHECKING:
    import pandas as pd

type Converter = Callable[[Coordinate], list[Array]]
"""A function that converts a vector's stored values to numbers, one batch at a time."""
type ColumnFinder = Callable[[Table], Column | None]
"""A function that finds the column of values in a table."""


@dataclass(frozen=True, eq=False)
class LabeledVector:
    """A vector's values as numbers, in its own order, with any labels that its source has."""

    values: Array
    dims: tuple[str, ...] | None = None
    coordinates: Mapping[str, Coordinate] = field(default_factory=dict)
    columns: Mapping[str, Coordinate] = field(default_factory=dict)
    """The other columns of its table, any of which may be the key."""
    is_table: bool = False
    """Whether the only dimension stands for a table's rows, and is named as its index is."""
    time_bounds: Mapping[str, Coordinate | None] = field(default_factory=dict)
    """The CF bounds of its time coordinates, by coordinate name."""

    @property
    def has_labels(self) -> bool:
        return bool(self.coordinates or self.columns)


def _convert_labels(labels: Coordinate, convert: Converter) -> Array:
    return np.concatenate(convert(labels) or [np.empty(0)])


def read_variable(variable: Variable, convert: Converter) -> LabeledVector:
    values = load_values(variable)
    numbers = _convert_labels(Coordinate.from_values((), values), convert).reshape(values.shape)
    time_bounds = variable.description().time_bounds
    return LabeledVector(numbers, variable.dims, variable.coordinates, time_bounds=time_bounds)


def _create_table_vector(
    values: Array, index: Coordinate | None, index_name: object, columns: Mapping[str, Coordinate]
) -> LabeledVector:
    dim = "" if index_name is None else str(index_name)
    coordinates = {} if index is None else {dim: replace(index, dims=(dim,), is_index=True)}
    return LabeledVector(values, (dim,), coordinates, columns, is_table=True)


def attach_pandas_index(values: Array, index: pd.Index) -> LabeledVector:
    labels, levels = create_coordinate([SAMPLE], index), create_level_coordinates(SAMPLE, index)
    return _create_table_vector(values, labels, index.name, levels)


def _read_column(table: Table, column: Column, convert: Converter) -> LabeledVector:
    if column.is_scalar:
        labels = Coordinate.from_values((), table.open_vector(column).read_all())
    else:
        labels = table.get_labels(column)
    values = _convert_labels(labels, convert)
    index = table.get_index()
    index_name = next((other.name for other in table.columns if other.is_index), None)
    if index is not None and index_name is None:
        index_name = getattr(index.origin, "name", None)
    columns = table.get_index_levels() | {
        other.name: table.get_labels(other)
        for other in table.columns
        if other is not column and not other.shape and other.name != index_name
    }
    return _create_table_vector(values, index, index_name, columns)


def _find_coordinates(catalog: Catalog, name: str, dims: tuple[str, ...]) -> dict[str, Coordinate]:
    """Return the coordinates along `dims` of the text vector `name`, which has none of its own."""
    coordinates = {dim: labels for dim in dims if (labels := catalog.text_vectors().get(dim))}
    for other_name, variable in catalog.variables.items():
        if other_name.startswith("raw") == name.startswith("raw"):  # anndata's has its own genes
            coordinates |= {n: c for n, c in variable.coordinates.items() if c.dims == dims}
    return coordinates


def _find_sibling_columns(catalog: Catalog, name: str, size: int) -> dict[str, Coordinate]:
    """Return the other vectors in the group of `name`, such as the other columns of obs."""
    names = [path for path, variable in catalog.variables.items() if variable.shape == (size,)]
    return {
        posixpath.basename(path): column
        for path in dict.fromkeys([*catalog.text_vectors(), *names])
        if path != name and posixpath.dirname(path) == posixpath.dirname(name)
        if (column := find_stored_vector(catalog, path))
    }


def _read_from_catalog(
    catalog: Catalog, name: str | None, convert: Converter, find_column: ColumnFinder
) -> LabeledVector:
    name = None if name is None else name.strip("/")
    if (table := find_table(catalog)) is not None:
        columns = {column.name: column for column in table.columns}
        column = find_column(table) if name is None else columns.get(name)
        if column is not None and not column.shape:
            return _read_column(table, column, convert)
    labels = catalog.text_vectors().get(name or "")
    if name and labels is not None and name not in catalog.variables:
        coordinates = _find_coordinates(catalog, name, labels.dims)
        vector = LabeledVector(_convert_labels(labels, convert), labels.dims or None, coordinates)
    else:
        name = catalog.choose_name(name)
        vector = read_variable(catalog.get(name), convert)
    if vector.values.ndim != 1:
        return vector
    siblings = _find_sibling_columns(catalog, name, vector.values.size)
    dims = vector.dims or ()
    return replace(vector, columns={n: c for n, c in siblings.items() if c.dims == dims})


def read_vector_file(
    text: str, convert: Converter, find_column: ColumnFinder, storage_options: StorageOptions | None
) -> LabeledVector | None:
    """Read FILE:NAME or FILE. Return None if `text` names no file."""
    if is_label_file(text):
        return LabeledVector(_convert_labels(read_label_lines(text, storage_options), convert))
    if (reference := find_file_reference(text)) is None:
        return None
    path, name = reference
    catalog = open_location(locate(path, storage_options))
    if name and is_url(path) and "?" in path:  # `name` may be the end of a credential
        names = [*catalog.variables, *catalog.text_vectors()]
        if name.strip("/") not in names:
            raise InputError(
                f"{catalog.source_name} has no vector named as the text after the last colon of "
                f"its URL. It has {format_names(names)}. Write a colon in the query as %3A."
            )
    return _read_from_catalog(catalog, name, convert, find_column)


def read_vector_object(value: Any, convert: Converter, find_column: ColumnFinder) -> LabeledVector:
    """Read an array, a list, a series or a table. `find_column` picks a table's values."""
    if is_from_package(value, "pandas") and value.ndim == 1:
        if hasattr(value, "iloc"):
            values = read_vector_object(value.array, convert, find_column).values
            return attach_pandas_index(values, value.index)
        if value.dtype.kind not in "fiub":
            return LabeledVector(_convert_labels(create_coordinate((), value), convert))
        has_nulls = value.isna().any()
        value = value.to_numpy(float, na_value=np.nan) if has_nulls else value.to_numpy()
    if is_from_package(value, "polars") and hasattr(value, "dtype"):  # a Series, not a frame
        value = value.to_numpy()
    if is_from_package(value, "pyarrow") and hasattr(value, "type"):
        import pyarrow as pa

        is_dictionary = pa.types.is_dictionary(value.type)  # NumPy would not see its nulls
        value = np.asarray(value.cast(value.type.value_type) if is_dictionary else value)
    if isinstance(value, list | tuple) and any(isinstance(item, str | None) for item in value):
        value = format_cells(value)
    dtype = getattr(value, "dtype", None)
    if getattr(dtype, "kind", "f") in "fiub" or not hasattr(value, "ndim"):
        return _read_from_catalog(create_object_catalog(value), None, convert, find_column)
    cells = np.asarray(value)
    if cells.dtype == TEXT and not is_from_package(cells.flat[0], "cftime"):
        cells = format_cells(cells.reshape(-1).tolist())
    numbers = _convert_labels(create_coordinate((), cells), convert).reshape(value.shape)
    if not is_from_package(value, "xarray"):
        return LabeledVector(numbers)
    variable = create_object_catalog(value.copy(data=numbers)).choose_variable()
    return LabeledVector(numbers, variable.dims, variable.coordinates)
