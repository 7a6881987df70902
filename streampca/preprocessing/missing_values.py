"""Find and fill a block's missing values, by index, since they are usually few."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from streampca.basics import ROWS, Array, Matrix, split_range
from streampca.blocks import entries
from streampca.blocks.block import Block
from streampca.preprocessing.base import INFINITE_VALUE, InvalidEntriesError

_BATCH_VALUE_COUNT = 1 << 18  # to stay in a core's cache


class MissingEntries(NamedTuple):
    rows: Array
    columns: Array
    flat_indices: Array
    """The indices into `get_flat_view` of the block's values."""


def get_flat_view(values: Array) -> Array:
    """Return a writable 1-D view of the contiguous array `values`, in memory order."""
    return np.reshape(values.T if entries.is_column_major(values) else values, -1, copy=False)


def _find_nans(batch: Array, values: Array) -> Array:
    """Return the flat indices of the NaNs in `batch`, a slice of `values`. Reject an infinity."""
    indices = np.flatnonzero(~np.isfinite(batch))
    if indices.size and np.isinf(batch.take(indices)).any():
        raise InvalidEntriesError(np.isinf(values), *INFINITE_VALUE)
    return indices


def _iter_dense_missing(values: Array) -> Iterator[MissingEntries]:
    vectors = values.T if (is_transposed := entries.is_column_major(values)) else values
    width = vectors.shape[1]
    for batch in split_range(len(vectors), _BATCH_VALUE_COUNT // width):
        if (indices := _find_nans(vectors[batch], values) + batch.start * width).size:
            major = indices // width
            minor = indices - major * width  # faster than a remainder
            rows, columns = (minor, major) if is_transposed else (major, minor)
            yield MissingEntries(rows, columns, indices)


def _iter_sparse_missing(matrix: entries.SparseMatrix) -> Iterator[MissingEntries]:
    for batch in split_range(len(matrix.data), _BATCH_VALUE_COUNT):
        if (indices := _find_nans(matrix.data[batch], matrix.data) + batch.start).size:
            major, minor = matrix.indptr.searchsorted(indices, "right") - 1, matrix.indices[indices]
            rows, columns = (minor, major) if entries.get_major_axis(matrix) else (major, minor)
            yield MissingEntries(rows, columns, indices)


def iter_missing_entries(matrix: Matrix) -> Iterator[MissingEntries]:
    """Yield the NaNs of `matrix` in batches. Raise `InvalidEntriesError` for an infinity."""
    values = entries.get_values(matrix)
    if values.dtype.kind == "f" and values.size:
        yield from (_iter_dense_missing if entries.is_dense(matrix) else _iter_sparse_missing)(
            matrix
        )


def count_missing_codes(matrix: Matrix, axis: int, weights: Array | None = None) -> Array:
    """Return the number or total weight of the NaNs in each vector of a coded `matrix`."""
    if not (is_missing := np.isnan(matrix.data)).any():
        return np.zeros(matrix.shape[axis])
    return entries.sum_per_vector(matrix, is_missing, axis, weights)


def fill_missing(block: Block, fill_values: Array, axis: int = ROWS) -> Array:
    """Replace each NaN with its column's fill value. Return the count at each index of `axis`."""
    values = get_flat_view(entries.get_values(block.values))
    counts = np.zeros(block.values.shape[axis], np.intp)
    if block.baseline is not None:
        fill_values = fill_values - block.baseline
    if entries.is_coded(block.values):
        counts[...] = count_missing_codes(block.values, axis)
        np.copyto(block.values.data, fill_values, where=np.isnan(block.values.data))
        return counts
    for rows, columns, indices in iter_missing_entries(block.values):
        replacements = fill_values.take(columns)
        if block.effect:
            replacements = replacements + block.effect.compute_entries(rows, columns)
        values[indices] = replacements
        np.add.at(counts, rows if axis == ROWS else columns, 1)
    return counts
