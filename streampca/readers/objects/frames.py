"""Catalogs of pandas frames and series. Numeric columns are read without a copy."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from streampca.basics import FLOAT32, FLOAT64, Array, BufferPool, DType
from streampca.errors import InputError
from streampca.readers.arrays.base import Extent, Reader, Region
from streampca.readers.arrays.library import MemoryReader
from streampca.readers.catalog import Catalog, Variable
from streampca.readers.labels import Coordinate
from streampca.readers.objects.arrays import create_array_catalog
from streampca.readers.objects.coordinates import create_coordinate, create_level_coordinates
from streampca.readers.source import Source
from streampca.readers.tables import (
    COLUMN,
    SAMPLE,
    Column,
    Table,
    build_table_catalog,
    is_identifier_name,
    is_ragged,
)

if TYPE_CHECKING:
    import pandas as pd

_SOURCE_NAME = "The frame"
_INSPECTED_ROW_COUNT = 100
_SLICE_SECONDS = 2e-6
_VALUE_SECONDS = 1e-9


def _get_column_arrays(frame: pd.DataFrame) -> list[Any]:
    return [series.values for _, series in frame.items()]


def _get_numpy_dtype(dtype: Any) -> DType:
    """Return the NumPy type of a numeric pandas `dtype`, which may be nullable or sparse."""
    numpy_dtype: DType = getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype))
    return numpy_dtype


class _FrameReader(Reader):
    """Reads one column at a time, because `iloc` copies whole columns to select some rows."""

    fastest_axis = 0

    def __init__(self, frame: pd.DataFrame) -> None:
        dtype = np.result_type(FLOAT32, *map(_get_numpy_dtype, set(frame.dtypes)))
        super().__init__(_SOURCE_NAME, frame.shape, dtype)
        self.content = frame

    @cached_property
    def _arrays(self) -> list[Any]:
        return _get_column_arrays(self.content)

    def read_into(self, region: Region, out: Array, buffer_pool: BufferPool) -> None:
        rows, columns = region
        for index, array in enumerate(self._arrays[columns]):
            if isinstance(array, np.ndarray):
                out[:, index] = array[rows]
            else:
                out[:, index] = array[rows].to_numpy(self.dtype, na_value=np.nan)

    def estimate_read_seconds(self, extent: Extent) -> float:
        return extent[1] * (_SLICE_SECONDS + extent[0] * _VALUE_SECONDS)

    def estimate_buffer_bytes(self, extent: Extent) -> int:
        """Allow for the values and the mask of one extension-typed column."""
        return 2 * extent[0] * FLOAT64.itemsize

    def __getstate__(self) -> dict[str, object]:
        """Omit `_arrays`, whose views would be pickled as a second copy."""
        return {name: value for name, value in vars(self).items() if name != "_arrays"}


def _is_array(cell: object) -> bool:
    return isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0


def _is_missing(cell: object) -> bool:
    import pandas as pd

    return not _is_array(cell) and bool(pd.isna(cell))


def _convert_cell(cell: object) -> Array:
    """Return `cell` as numbers. pandas holds nested lists as object arrays, with None for null."""
    values = np.asarray(cell)
    if values.dtype == object and values.ndim:
        values = np.array([np.nan if _is_missing(item) else _convert_cell(item) for item in values])
    if values.dtype.kind not in "fiub":
        raise TypeError(f"The cell holds {values.dtype} values.")
    return values


def _describe_objects(column: Column, cells: Array) -> Column:
    """Return `column` as an embedding if the first non-empty of its `cells` is a numeric array."""
    first = next((c for c in cells if (len(c) if _is_array(c) else not _is_missing(c))), None)
    if not _is_array(first):
        return column
    try:
        values = _convert_cell(first)
    except TypeError, ValueError:
        return column
    if is_ragged([len(cell) for cell in cells[:_INSPECTED_ROW_COUNT] if _is_array(cell)]):
        return replace(column, stored_type="ragged list")
    # Later rows may hold floats even if the first holds integers.
    dtype = np.result_type(values.dtype, FLOAT32) if values.dtype.kind == "f" else FLOAT64
    return replace(column, dtype=dtype, shape=values.shape)


class _CellReader(Reader):
    """Reads an object column of arrays or lists. `pyarrow.array` accepts only 1-D arrays."""

    def __init__(self, cells: Array, column: Column) -> None:
        shape = (len(cells), *column.shape)
        super().__init__(f"{_SOURCE_NAME}:/{column.name}", shape, column.dtype)
        self._cells = cells

    def _read_cell(self, row: int) -> Array:
        cell, shape = self._cells[row], self.shape[1:]
        if _is_missing(cell):
            return np.broadcast_to(np.nan, shape)
        with contextlib.suppress(TypeError, ValueError):
            if (values := _convert_cell(cell)).shape == shape:
                return values
        raise InputError(
            f"{self.source_name} has numbers of shape {shape} in its first row, but not in row "
            f"{row}. Every sample needs the same features."
        )

    def read_into(self, region: Region, out: Array, buffer_pool: BufferPool) -> None:
        for index, row in enumerate(range(region[0].start, region[0].stop)):
            out[index] = self._read_cell(row)[region[1:]]

    def estimate_read_seconds(self, extent: Extent) -> float:
        return extent[0] * (_SLICE_SECONDS + math.prod(self.shape[1:]) * _VALUE_SECONDS)


def _find_strided_view(arrays: Sequence[Any]) -> Array | None:
    """Return column `arrays` as one matrix view, if they are evenly spaced in one buffer."""
    if not all(isinstance(array, np.ndarray) and array.base is not None for array in arrays):
        return None
    layouts = {(id(array.base), array.dtype, array.strides) for array in arrays}
    steps = set(np.diff([array.ctypes.data for array in arrays]).tolist())
    if len(layouts) != 1 or len(steps) != 1:
        return None
    shape, strides = (len(arrays[0]), len(arrays)), (arrays[0].strides[0], steps.pop())
    return np.lib.stride_tricks.as_strided(arrays[0], shape, strides, writeable=False)


def _open_series(source_name: str, series: pd.Series) -> Reader:
    values = series.to_numpy(float, na_value=np.nan) if series.hasnans else series.to_numpy()
    return MemoryReader(source_name, values)


def build_column_variables(frame: pd.DataFrame, prefix: str, dim: str) -> dict[str, Variable]:
    """Return each numeric column of `frame` as a vector along `dim`, named with `prefix`."""
    coordinates = {dim: create_coordinate([dim], frame.index)}
    return {
        f"{prefix}{name}": Variable(
            series.shape,
            series.dtype,
            partial(_open_series, f"{prefix}{name}", series),
            dims=(dim,),
            coordinates=coordinates,
            candidate=False,
        )
        for name, series in frame.items()
        if series.dtype.kind in "fiub"
    }


class _FrameTable(Table):
    source_name = _SOURCE_NAME

    def __init__(self, frame: pd.DataFrame) -> None:
        self._frame, self.row_count = frame, len(frame)
        self.columns = [
            self._describe_column(index, str(name), dtype)
            for index, (name, dtype) in enumerate(frame.dtypes.items())
        ]

    def _get_series(self, column: Column) -> pd.Series:
        return self._frame.iloc[:, column.column_index]

    def _wrap_arrow_column(self, column: Column) -> Table:
        import pyarrow as pa

        from streampca.readers.objects.arrow_tables import wrap_arrow_table

        values = pa.array(self._get_series(column).array)
        return wrap_arrow_table(_SOURCE_NAME, pa.table({column.name: values}))

    def _describe_column(
        self, index: int, name: str, dtype: DType | pd.api.extensions.ExtensionDtype
    ) -> Column:
        if dtype.kind in "fiub":
            return Column(index, name, dtype, _get_numpy_dtype(dtype))
        column = Column(index, name, dtype)
        if hasattr(dtype, "pyarrow_dtype"):
            (stored,) = self._wrap_arrow_column(column).columns
            return replace(stored, column_index=index) if stored.shape else column
        if isinstance(dtype, np.dtype) and dtype.kind == "O":
            return _describe_objects(column, self._get_series(column).values)
        return column

    def check_features(self, labels: Column | None) -> None:
        import pandas as pd

        for column in self.columns:
            if column.dtype is not None or column is labels or is_identifier_name(column.name):
                continue
            head = self._get_series(column).iloc[:_INSPECTED_ROW_COUNT].dropna()
            if head.dtype.kind not in "Oc" or head.dtype == "category" or any(map(_is_array, head)):
                continue
            if pd.to_numeric(head.astype(object), errors="coerce").notna().mean() > 0.5:
                raise InputError(
                    f"Column {column.name} holds numbers as {head.dtype} values. "
                    "Convert it with pandas.to_numeric, drop it, or name it in sample_labels."
                )

    def open_columns(self, columns: Sequence[Column]) -> Reader | Source:
        import pandas as pd

        if (first := columns[0]).shape:
            if hasattr((series := self._get_series(first)).dtype, "pyarrow_dtype"):
                return self._wrap_arrow_column(first).open_columns([replace(first, column_index=0)])
            return _CellReader(series.values, first)
        frame = self._frame
        if len(columns) < frame.shape[1]:  # `iloc` and `drop` may copy the selected columns.
            all_arrays = _get_column_arrays(frame)
            arrays = [all_arrays[column.column_index] for column in columns]
            if (view := _find_strided_view(arrays)) is not None:
                return MemoryReader(_SOURCE_NAME, view)
            frame = pd.DataFrame(dict(enumerate(arrays)), copy=False)
        if frame._mgr.nblocks == 1 and isinstance(frame.dtypes.iloc[0], np.dtype):
            return MemoryReader(_SOURCE_NAME, frame.to_numpy())
        return _FrameReader(frame)

    def open_vector(self, column: Column) -> Reader:
        return _open_series(column.name, self._get_series(column))

    def get_labels(self, column: Column) -> Coordinate:
        return create_coordinate([SAMPLE], self._get_series(column).array)

    def get_index(self) -> Coordinate:
        return create_coordinate([SAMPLE], self._frame.index)

    def get_index_levels(self) -> dict[str, Coordinate]:
        return create_level_coordinates(SAMPLE, self._frame.index)

    def get_column_labels(self, columns: Sequence[Column]) -> Coordinate | None:
        import pandas as pd

        names = self._frame.columns
        if isinstance(names, pd.RangeIndex) and names.equals(pd.RangeIndex(len(names))):
            return None
        return create_coordinate([COLUMN], names[[column.column_index for column in columns]])


def has_embedding_column(data: pd.DataFrame | pd.Series) -> bool:
    """Return True if a frame or series has a column of numeric arrays or lists."""
    frame = data if data.ndim == 2 else data.to_frame()
    is_numeric = all(dtype.kind in "fiub" for dtype in set(frame.dtypes))
    return not is_numeric and any(column.shape for column in _FrameTable(frame).columns)


def build_frame_catalog(data: pd.DataFrame | pd.Series) -> Catalog:
    """Build the catalog of a frame or a series of embeddings. Any other series is an array."""
    if data.ndim == 2:
        return build_table_catalog(_FrameTable(data))
    if hasattr(data, "to_frame") and has_embedding_column(data):
        return build_table_catalog(_FrameTable(data.to_frame()))
    return create_array_catalog(data.to_numpy())
