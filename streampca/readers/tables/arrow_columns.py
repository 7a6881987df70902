"""Describe Arrow columns, and convert them to NumPy arrays."""

import json
import math
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from streampca.basics import FLOAT64, Array, DType
from streampca.errors import InputError
from streampca.readers.arrays.base import promote_for_nan
from streampca.readers.labels.batches import TEXT, format_cells
from streampca.readers.tables import Column, is_ragged


def _get_numpy_dtype(arrow_type: pa.DataType) -> DType | None:
    if pa.types.is_decimal(arrow_type):
        return FLOAT64
    predicates = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean)
    is_numeric = any(predicate(arrow_type) for predicate in predicates)
    return np.dtype(arrow_type.to_pandas_dtype()) if is_numeric else None


def _get_storage(values: pa.Array) -> pa.Array:
    return values.storage if isinstance(values, pa.ExtensionArray) else values


def _get_period_frequency(field: pa.Field) -> str | None:
    """Return the frequency of a `field` of pandas periods, which are stored as ordinals."""
    if getattr(field.type, "extension_name", None) == "pandas.period":
        return str(field.type.freq)
    metadata = field.metadata or {}  # The type is only here until pandas registers it with Arrow.
    if metadata.get(b"ARROW:extension:name") == b"pandas.period":
        return str(json.loads(metadata[b"ARROW:extension:metadata"])["freq"])
    return None


def _unwrap_list_type(arrow_type: pa.DataType) -> tuple[list[int | None], pa.DataType]:
    """Return the list size at each nesting level (None if variable), and the item type."""
    storage_type = getattr(arrow_type, "storage_type", arrow_type)
    if not isinstance(getattr(storage_type, "value_field", None), pa.Field):
        return [], arrow_type
    sizes, item_type = _unwrap_list_type(storage_type.value_type)
    return [getattr(storage_type, "list_size", None), *sizes], item_type


def _infer_cell_shape(
    arrow_type: pa.DataType, batches: Iterable[pa.Array]
) -> tuple[int, ...] | None:
    """Return the shape of the first non-null cell, or None if the first lists are ragged."""
    if isinstance(arrow_type, pa.FixedShapeTensorType):
        axes = arrow_type.permutation or range(len(arrow_type.shape))
        return tuple(arrow_type.shape[axis] for axis in axes) or (1,)
    sizes, _ = _unwrap_list_type(arrow_type)
    if None not in sizes:
        return tuple(size or 0 for size in sizes)
    for lists in batches:
        shape: list[int] = []
        while len(lists := _get_storage(lists).drop_null()):
            if not shape and is_ragged(lists.value_lengths().to_pylist()):
                return None
            shape.append(len(lists[0]))
            if len(shape) == len(sizes):
                return tuple(shape)
            lists = lists.flatten()
    return (0,) * len(sizes)


def describe_column(
    index: int, field: pa.Field, batches: Iterable[pa.Array], *, is_index: bool
) -> Column:
    """Describe `field`. Its `batches` are only read if its type leaves the cell shape open."""
    dtype = _get_numpy_dtype(_unwrap_list_type(field.type)[1])
    if _get_period_frequency(field):
        return Column(index, field.name, "period", is_index=is_index)
    if (shape := () if dtype is None else _infer_cell_shape(field.type, batches)) is None:
        return Column(index, field.name, f"ragged {field.type}", is_index=is_index)
    return Column(index, field.name, field.type, dtype, shape, is_index)


def convert_numbers(values: pa.Array) -> Array:
    """Return numeric `values`, with NaN for null."""
    needs_nan = values.null_count and not pa.types.is_floating(values.type)
    if needs_nan or pa.types.is_decimal(values.type):
        values = values.cast(pa.float64(), safe=False)
    if values.null_count or pa.types.is_boolean(values.type) or not len(values):
        return np.asarray(values.to_numpy(zero_copy_only=False))
    return np.from_dlpack(values)  # `to_numpy` imports pandas, which takes 0.3 s and 40 MB.


def convert_labels(field: pa.Field, values: pa.Array) -> Array:
    """Return `values` as numbers, times or text. A null becomes NaN, NaT or an empty string."""
    if frequency := _get_period_frequency(field):
        import pandas as pd

        ordinals = _get_storage(values).to_pylist()
        periods = [n if n is None else pd.Period(ordinal=n, freq=frequency) for n in ordinals]
        return format_cells(periods)
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    is_integer = pa.types.is_integer(values.type) or pa.types.is_boolean(values.type)
    # float64 cannot represent every identifier, so integers with a null become text.
    if pa.types.is_floating(values.type) or (is_integer and not values.null_count):
        return convert_numbers(values)
    if pa.types.is_timestamp(values.type) or pa.types.is_duration(values.type):
        return np.asarray(values.to_numpy(zero_copy_only=False))  # in UTC
    if pa.types.is_temporal(values.type):
        values = values.cast(pa.string())
    if values.type in (pa.string(), pa.large_string()) and not values.null_count:
        return np.array(values.to_pylist(), TEXT)
    return format_cells(values.to_pylist())


def convert_embeddings(
    cells: pa.Array, shape: Sequence[int], rows: Array, source_name: str
) -> Array:
    """Return nested lists or tensors of `shape` as a matrix, with each cell flattened in C order.

    A null at any level becomes NaN. `rows` has each cell's row index, for the error message.
    """
    size = math.prod(shape)
    if isinstance(cells.type, pa.FixedShapeTensorType):
        tensors = convert_embeddings(cells.storage, (size,), rows, source_name)
        if permutation := cells.type.permutation:
            tensors = tensors.reshape(-1, *cells.type.shape).transpose(0, *np.add(permutation, 1))
        return tensors.reshape(-1, size)
    lists = _get_storage(cells)
    lengths = convert_numbers(lists.value_lengths())
    is_valid = ~np.isnan(lengths)
    if (mismatches := np.flatnonzero(is_valid & (lengths != shape[0]))).size:
        raise InputError(
            f"{source_name} has a list of {lengths[mismatches[0]]:.0f} values in row "
            f"{rows[mismatches[0]]}, but {shape[0]} in its first row. "
            "Every sample needs the same features."
        )
    if len(shape) == 1:
        values = convert_numbers(lists.flatten())
    else:
        inner_rows = rows[is_valid].repeat(shape[0])
        values = convert_embeddings(lists.flatten(), shape[1:], inner_rows, source_name)
    if not lists.null_count:
        return values.reshape(-1, size)
    matrix = np.full((len(lists), size), np.nan, promote_for_nan(values.dtype))
    matrix[is_valid] = values.reshape(-1, size)
    return matrix
