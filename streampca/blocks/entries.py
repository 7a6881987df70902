"""Operations on the stored values of a matrix that work alike for dense, CSR and CSC layouts.

A *vector* is a row if `axis` is ROWS, and a column if it is COLUMNS. The stored values of a
`CodedMatrix` are its levels, which belong to a column but to no row.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from streampca.basics import COLUMNS, ROWS, Array, Matrix, split_range

if TYPE_CHECKING:
    import scipy.sparse

type SparseMatrix = scipy.sparse.csr_array | scipy.sparse.csc_array

CODED_FORMAT = "coded"
_BAND_VALUE_COUNT = 1 << 16  # a band of this size stays in the CPU cache


def is_dense(matrix: Matrix) -> bool:
    return isinstance(matrix, np.ndarray)


def is_coded(matrix: Matrix) -> bool:
    return not is_dense(matrix) and matrix.format == CODED_FORMAT


def is_column_major(values: Array) -> bool:
    """Return True if axis 0 has a smaller stride than axis 1. It also holds for strided views."""
    return values.ndim > 1 and abs(values.strides[0]) < abs(values.strides[1])


def get_values(matrix: Matrix) -> Array:
    """Return the stored values: a dense `matrix` itself, or the `data` of a sparse one."""
    values: Array = matrix if is_dense(matrix) else matrix.data
    return values


def replace_values(matrix: Matrix, values: Array) -> Matrix:
    """Return a matrix with the sparsity pattern of `matrix` and the stored `values`."""
    if is_dense(matrix):
        return values
    if is_coded(matrix):
        return matrix.with_data(values)
    return type(matrix)((values, matrix.indices, matrix.indptr), shape=matrix.shape)


def get_major_axis(matrix: SparseMatrix) -> int:
    """Return the compressed axis: ROWS for CSR, COLUMNS for CSC."""
    return int(matrix.format == "csc")


def broadcast_to_entries(matrix: Matrix, axis: int, values: Array) -> Array:
    """Make `values`, one for each vector along `axis`, broadcastable to `get_values(matrix)`."""
    if is_dense(matrix) or is_coded(matrix):
        assert axis == COLUMNS or is_dense(matrix)
        return values[:, None] if axis == ROWS else values
    if axis == get_major_axis(matrix):
        return np.repeat(values, np.diff(matrix.indptr))
    return np.asarray(values[matrix.indices])  # `take` would first copy the indices to int64


def sum_per_vector(matrix: Matrix, values: Array, axis: int, weights: Array | None = None) -> Array:
    """Return the float64 sum of `values` in each vector along `axis`.

    `values` has the shape of `get_values(matrix)`, and `weights` the length of the other axis.
    """
    matrix = replace_values(matrix, values)
    if is_dense(matrix) and weights is None:
        dtype = np.uint32 if values.dtype == bool and values.size < 1 << 32 else float
        return np.asarray(matrix.sum(axis=1 - axis, dtype=dtype), float)
    weights = np.ones(matrix.shape[1 - axis]) if weights is None else weights
    return np.asarray(matrix @ weights if axis == ROWS else weights @ matrix)


def find_first_entry(matrix: Matrix, mask: Array) -> tuple[int, int]:
    """Return the row and column of the first stored value in `mask`, in row-major order."""
    rows, columns = replace_values(matrix, mask).nonzero()
    return int(rows.min()), int(columns[rows == rows.min()].min())


def is_all_finite(values: Array) -> bool:
    if values.dtype.char in "fd" and values.size > _BAND_VALUE_COUNT and values.flags.forc:
        flat = values.ravel("K")
        with np.errstate(all="ignore"):
            if np.isfinite(np.dot(flat, flat)):  # twice as fast as isfinite, but it can overflow
                return True
    return values.dtype.kind != "f" or bool(np.isfinite(values).all())


def slice_vectors(matrix: Matrix, axis: int, index_range: slice) -> Matrix:
    """Return `index_range` of `matrix` along `axis`, as a view unless codes or indices change.

    SciPy's own slicing would copy the values while it holds the GIL.
    """
    if is_dense(matrix) or is_coded(matrix) or axis != get_major_axis(matrix):
        return matrix[index_range] if axis == ROWS else matrix[:, index_range]
    indptr = matrix.indptr[index_range.start : index_range.stop + 1]
    value_range, shape = slice(indptr[0], indptr[-1]), list(matrix.shape)
    shape[axis] = len(indptr) - 1
    arrays = matrix.data[value_range], matrix.indices[value_range], indptr - indptr[0]
    return type(matrix)(arrays, shape=tuple(shape))


def take(matrix: Matrix, axis: int, indices: Array | None) -> Matrix:
    """Return the vectors at `indices` along `axis`, in the same memory order. None takes all."""
    if indices is None:
        return matrix
    if not is_dense(matrix):
        return matrix[indices] if axis == ROWS else matrix[:, indices]
    if is_column_major(matrix):
        return take(matrix.T, 1 - axis, indices).T
    if axis == ROWS:
        return matrix[indices]
    out = np.empty((len(matrix), len(indices)), matrix.dtype)
    # NumPy first copies a strided matrix, which a band keeps in the processor's cache.
    for band in split_range(len(matrix), _BAND_VALUE_COUNT // max(1, matrix.shape[1])):
        matrix[band].take(indices, axis, out[band], "clip")  # the default mode buffers `out`
    return out


def transform_columns(
    matrix: SparseMatrix, mask: Array, transform: Callable[[Array, Array], Array]
) -> SparseMatrix:
    """Replace the columns in `mask` by `transform(dense_columns, column_indices)`, in a copy."""
    if not (columns := np.flatnonzero(mask)).size:
        return matrix
    import scipy.sparse

    selected = matrix[:, columns].tocsc()
    bands = [
        scipy.sparse.csc_array(transform(selected[:, band].toarray(), columns[band]))
        for band in split_range(len(columns), _BAND_VALUE_COUNT // matrix.shape[0])
    ]
    result = scipy.sparse.hstack(bands, format="csc")
    indptr = result.indptr[np.append(0, mask.cumsum())]
    result = scipy.sparse.csc_array((result.data, result.indices, indptr), shape=matrix.shape)
    other_values = np.where(broadcast_to_entries(matrix, COLUMNS, mask), 0, matrix.data)
    return replace_values(matrix, other_values) + result.asformat(matrix.format)


def copy_with_cast(values: Array, out: Array) -> None:
    """Copy the matrix `values` into `out`.

    Finite float16 is widened to float32 by bit operations, four times faster than NumPy's cast.
    """
    if values.dtype != np.float16 or out.dtype != np.float32 or not _is_finite_float16(values):
        out[...] = values
        return
    if is_column_major(out):
        values, out = values.T, out.T
    for band in split_range(len(out), _BAND_VALUE_COUNT // out.shape[1]):
        bits = out[band].view(np.int32)
        bits[...] = values[band].view(np.int16)
        bits <<= 13
        bits &= np.int32(-0x70000001)  # clear the three copies of the sign
        out[band] *= np.float32(2.0**112)  # the difference between the exponent biases


def _is_finite_float16(values: Array) -> bool:
    """Return True if `values` is not empty, and no exponent field is all ones."""
    if not values.size:
        return False
    return bool(values.view(np.int16).max() < 0x7C00 and values.view(np.uint16).max() < 0xFC00)
