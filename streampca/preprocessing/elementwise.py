"""Sum or select the values of a dense or sparse block. A large CSR block uses compiled kernels."""

import numpy as np

from streampca.basics import COLUMNS, ROWS, Array, Matrix
from streampca.blocks import entries
from streampca.tuning import get_tuning


def should_compile(matrix: Matrix) -> bool:
    """Return True if the kernels support `matrix`, and it is large enough to repay compiling."""
    if entries.is_dense(matrix) or matrix.format != "csr":
        return False
    is_supported = matrix.dtype.isnative and matrix.dtype.char in "fdhHiIlL"
    return bool(is_supported and matrix.nnz >= get_tuning().min_compiled_values)


def sum_rows(matrix: Matrix, values: Array) -> Array:
    """Return each row's sum of `values`, which correspond to the stored entries of `matrix`."""
    if not should_compile(matrix):
        return entries.sum_per_vector(matrix, values, ROWS)
    from streampca.backends import csr_kernels

    return csr_kernels.compute_row_sums(matrix, values)


def sum_columns(matrix: Matrix, weights: Array) -> tuple[Array, Array]:
    """Return Σ w x and Σ w x² for each column of `matrix`, where w are the rows' `weights`."""
    if not entries.is_dense(matrix):
        from streampca.backends.sparse import compute_column_moments

        return compute_column_moments(matrix, weights, 1.0)
    weighted = matrix if (weights == 1).all() else matrix * weights[:, None]
    return np.dot(weights, matrix), np.einsum("ij,ij->j", weighted, matrix)


def take_columns(matrix: Matrix, indices: Array | None) -> Matrix:
    """Return the columns of `matrix` at `indices`, or `matrix` itself for None."""
    if indices is None or not should_compile(matrix):
        return entries.take(matrix, COLUMNS, indices)
    from streampca.jit.sparse_take import take_csr

    return take_csr(matrix, np.arange(matrix.shape[0]), indices)
