"""Catalogs of arrays: NumPy, SciPy, dask, and anything else that can be sliced."""

import contextlib
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from streampca.basics import FLOAT32, FLOAT64, Array
from streampca.errors import InputError
from streampca.readers.arrays.base import Reader, Region, Sliceable, promote_for_nan
from streampca.readers.arrays.lazy import LazyReader
from streampca.readers.arrays.library import SlicedReader, create_array_reader
from streampca.readers.catalog import Catalog, Variable
from streampca.readers.source import Source

_NETCDF_LOCK = threading.Lock()  # the netCDF library is not thread-safe


def is_from_package(value: object, *packages: str) -> bool:
    """Return True if the class of `value` is from one of `packages`, without importing them."""
    return any(cls.__module__.startswith(packages) for cls in type(value).__mro__)


def fill_masked_with_nan(values: object) -> Array:
    """Return `values`, an array or nested lists, as an array with NaN for masked values."""
    if isinstance(values, list | tuple):
        item_types = set(map(type, values))
        if any(issubclass(cls, list | tuple | np.ma.MaskedArray) for cls in item_types):
            return np.asarray([fill_masked_with_nan(item) for item in values])
    array = np.asanyarray(values)
    if np.ma.is_masked(array):
        return np.asarray(np.ma.filled(array.astype(promote_for_nan(array.dtype)), np.nan))
    return np.asarray(array)


class _ProxyReader(SlicedReader):
    """Reads another library's array, whose slices may be scaled or masked."""

    def __init__(self, source_name: str, array: Sliceable, chunks: tuple[int, ...] | None) -> None:
        self.content, dtype = array, array.dtype
        if all(array.shape):
            try:
                probe = np.asanyarray(self.slice((slice(0, 1),) * len(array.shape)))
            except (TypeError, ValueError, LookupError, NotImplementedError, RuntimeError) as error:
                raise InputError(
                    f"{source_name} cannot be sliced: {error}. Give a NumPy array."
                ) from None
            # Any later slice may have a mask, though the first has none.
            is_unmasked_bool = probe.dtype == bool and not np.ma.isMaskedArray(probe)
            dtype = probe.dtype if is_unmasked_bool else promote_for_nan(probe.dtype)
        super().__init__(source_name, array, chunks, dtype)

    def slice(self, region: Region) -> ArrayLike:
        with _NETCDF_LOCK if is_from_package(self.content, "netCDF4") else contextlib.nullcontext():
            return super().slice(region)


def open_array(source_name: str, values: Any) -> Reader | Source:
    if is_from_package(values, "scipy.sparse"):
        from streampca.readers.sparse import create_sparse_source

        return create_sparse_source(source_name, values)
    if is_from_package(values, "dask.array"):
        if is_from_package(values._meta, "scipy.sparse"):
            from streampca.readers.sparse import LazySparseSource

            return LazySparseSource(source_name, values)
        return LazyReader(source_name, values)
    if isinstance(values, np.ndarray):
        return create_array_reader(source_name, values)
    chunks = getattr(values, "chunks", None)
    reader = SlicedReader if is_from_package(values, "h5py", "zarr") else _ProxyReader
    return reader(source_name, values, chunks if isinstance(chunks, tuple) else None)


class _NumpyAdapter:
    """Converts each slice of an array or a table with foreign dtypes to a NumPy array."""

    def __init__(self, values: Any, shape: Sequence[int]) -> None:
        self.values, self.shape = values, tuple(shape)
        if hasattr(values, "dtype") or hasattr(values, "get_dtype"):
            probe = self[tuple(slice(0, min(size, 1)) for size in self.shape)]
            self.dtype = probe.dtype
        else:  # a table: each column has a type, and a null turns integers into floats
            probe = self[(slice(0, 1), *(slice(0, size) for size in self.shape[1:]))]
            self.dtype = FLOAT32 if probe.dtype == FLOAT32 else FLOAT64
        if probe.dtype.kind not in "fiub":
            raise TypeError(f"it holds {probe.dtype} values")

    def __getitem__(self, region: Region) -> Array:
        return fill_masked_with_nan(self.values[region if len(region) > 1 else region[0]])


def _adapt_to_numpy(values: Any) -> Any:
    """Return `values` with a numeric NumPy dtype. It is copied only if it cannot be sliced."""
    if is_from_package(values, "dask.dataframe"):
        values = values.to_dask_array(lengths=True)
    if type(values).__name__ == "PySafeSlice":  # safetensors' class names no package
        return _NumpyAdapter(values, values.get_shape())
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return values
    if is_from_package(values, "dask.array"):
        return values.astype(float)
    # NumPy shares the memory of a tensor, which has __dlpack__, and so copies nothing.
    if getattr(values, "shape", ()) and not hasattr(values, "__dlpack__"):
        # It may not be sliceable as NumPy's arrays are, or may hold Python objects.
        with contextlib.suppress(TypeError, ValueError, LookupError, NotImplementedError):
            return _NumpyAdapter(values, values.shape)
    values = fill_masked_with_nan(values)
    return values.astype(float) if values.dtype == object else values


def create_array_variable(source_name: str, values: Any) -> Variable:
    try:
        values = _adapt_to_numpy(values)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"Cannot read a {type(values).__name__} as samples ({error}). "
            "Give a path, or an array of real numbers."
        ) from None
    return Variable(tuple(values.shape), values.dtype, partial(open_array, source_name, values))


def create_array_catalog(values: object) -> Catalog:
    return Catalog("The array", {"": create_array_variable("The array", values)})
