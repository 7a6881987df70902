"""Column sums and row-wise subtraction for dense NumPy matrices.

Short rows are first joined into longer ones by a reshape. Loops over those are up to six times as
fast, and their float32 sums have fewer terms.
"""

import functools

import numpy as np

from streampca.backends.summation import multiply_matrices
from streampca.basics import Array, DType

SUM_BATCH_SIZE = 512
"""The maximum number of squares that are summed in float32."""
_MIN_ROW_LENGTH = 8192  # NumPy copies shorter rows through a buffer to broadcast over them
_MIN_JOINED_VALUE_COUNT = 1 << 16


@functools.lru_cache(16)
def _get_ones(size: int, dtype: DType) -> Array:
    return np.ones(size, dtype)


def _join_rows(values: Array) -> list[Array]:
    """Return views that cover `values`, each of whose rows joins whole rows of `values`."""
    row_count, width = values.shape
    is_small = values.size < _MIN_JOINED_VALUE_COUNT
    if width >= _MIN_ROW_LENGTH or is_small or not values.flags.c_contiguous:
        return [values]
    group_size = 1 << ((_MIN_ROW_LENGTH - 1) // width).bit_length()
    split = row_count - row_count % group_size
    joined = values[:split].reshape(-1, group_size * width)
    return [joined, values[split:]] if split < row_count else [joined]


def subtract_from_rows(values: Array, vector: Array, out: Array) -> None:
    """Set `out` to `values` − `vector`, computed in the wider dtype of the two."""
    is_contiguous = values.flags.c_contiguous and out.flags.c_contiguous
    targets = _join_rows(out) if is_contiguous else [out]
    sources = targets if values is out else _join_rows(values) if is_contiguous else [values]
    for source, target in zip(sources, targets, strict=True):
        group_size = target.shape[1] // len(vector)
        repeated = vector[None].repeat(group_size, 0).ravel() if group_size > 1 else vector
        np.subtract(source, repeated, out=target, casting="unsafe")


def _reduce_partial_sums(partial_sums: list[Array], width: int) -> Array:
    """Return the float64 total of `partial_sums`, each a concatenation of `width`-vectors."""
    if len(partial_sums) == 1 and len(partial_sums[0]) == width:
        return partial_sums[0].astype(float)
    return np.asarray(np.add.reduce(np.concatenate(partial_sums).reshape(-1, width), dtype=float))


def sum_columns(values: Array) -> Array:
    partial_sums = [
        multiply_matrices(_get_ones(len(view), view.dtype)[None], view)[0]
        for view in _join_rows(values)
    ]
    return _reduce_partial_sums(partial_sums, values.shape[1])


def sum_weighted_columns(values: Array, weights: Array) -> Array:
    return np.asarray(multiply_matrices(weights.astype(values.dtype)[None], values)[0], float)


def sum_column_squares(values: Array) -> Array:
    partial_sums = []
    for view in _join_rows(values):
        split = len(view) - len(view) % SUM_BATCH_SIZE
        full_batches = view[:split].reshape(-1, SUM_BATCH_SIZE, view.shape[1])
        for batches in (full_batches, view[None, split:]):
            if batches.size:
                partial_sums.append(np.einsum("rij,rij->rj", batches, batches).ravel())
    return _reduce_partial_sums(partial_sums, values.shape[1])
