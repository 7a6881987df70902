"""Matrix products whose float32 rounding error does not grow with the inner dimension.

A sequential float32 sum of n similar terms has a relative error of up to about n·1e-8. BLAS splits
the inner dimension of a large product into blocks of a few hundred terms, but its matrix-vector
and small-matrix kernels may accumulate the whole dimension sequentially.
"""

import numpy as np

from streampca.basics import FLOAT32, Array

MAX_SEQUENTIAL_TERMS = 256
# OpenBLAS uses its small-matrix kernels up to m·n·k = 1e6, so k < 489 for any larger result.
_MAX_SMALL_RESULT_SIZE = 2048


def multiply_matrices(left: Array, right: Array) -> Array:
    """Return `left @ right` for two 2-D arrays of the same dtype.

    If the result is a float32 vector or small matrix, each BLAS call sums at most
    `MAX_SEQUENTIAL_TERMS` terms, and the partial products are summed in float64.
    """
    (row_count, term_count), column_count = left.shape, right.shape[1]
    is_small = 1 in (row_count, column_count) or row_count * column_count <= _MAX_SMALL_RESULT_SIZE
    if left.dtype != FLOAT32 or term_count <= MAX_SEQUENTIAL_TERMS or not is_small:
        # For a result of a few values, np.dot releases the GIL and np.matmul does not.
        is_contiguous = left.flags.forc and right.flags.forc
        return np.asarray(np.dot(left, right) if is_small and is_contiguous else left @ right)
    batch_shape = (term_count // MAX_SEQUENTIAL_TERMS, MAX_SEQUENTIAL_TERMS)
    split = term_count - term_count % MAX_SEQUENTIAL_TERMS
    left_batches = left.T[:split].reshape(*batch_shape, row_count).mT
    right_batches = right[:split].reshape(*batch_shape, column_count)
    total: Array = np.add.reduce(left_batches @ right_batches, dtype=float)
    if split < term_count:
        total += left[:, split:] @ right[split:]
    return total.astype(FLOAT32)
