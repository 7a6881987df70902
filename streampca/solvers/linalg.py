"""Dense linear algebra for the solvers, in place where a copy would be large."""

from contextlib import AbstractContextManager, nullcontext

import numpy as np
import scipy.linalg

from streampca.backends.blas import compute_lowest_eigenpairs, limit_blas_threads, multiply_thin
from streampca.basics import Array, split_range

_BAND_VALUE_COUNT = 1 << 17
_MIN_THREADED_SIZE = 4096


def multiply_in_place(matrix: Array, right: Array) -> Array:
    """Overwrite the first K columns of the D×L `matrix` with matrix @ right, and return them.

    `right` is L×K, with K ≤ L. Only one band of rows is copied at a time.
    """
    column_count = right.shape[1]
    for band in split_range(len(matrix), max(256, _BAND_VALUE_COUNT // matrix.shape[1])):
        matrix[band, :column_count] = matrix[band] @ right
    return matrix[:, :column_count]


def _limit_lapack_threads(matrix: Array) -> AbstractContextManager[None]:
    """Return a context with one BLAS thread, unless `matrix` has `_MIN_THREADED_SIZE` rows.

    A reduction to tridiagonal form synchronizes its threads for each column. If other processes
    share the cores, that takes a scheduler time slice: longer than a smaller column's arithmetic.
    """
    return limit_blas_threads(1) if len(matrix) < _MIN_THREADED_SIZE else nullcontext()


def compute_all_eigenpairs(matrix: Array) -> tuple[Array, Array]:
    """Return the eigenvalues of the symmetric `matrix`, in ascending order, and eigenvectors."""
    with _limit_lapack_threads(matrix):
        return np.linalg.eigh(matrix)


def compute_top_eigenpairs(matrix: Array, count: int) -> tuple[Array, Array]:
    """Return the `count` largest eigenvalues, in descending order, and their eigenvectors.

    `matrix` is symmetric and column-major. Its lower triangle and diagonal are overwritten.
    """
    np.negative(matrix, out=matrix)  # LAPACK's order is ascending, and reversing it would copy
    with _limit_lapack_threads(matrix):
        values, vectors = compute_lowest_eigenpairs(matrix, count)
    np.negative(matrix, out=matrix)
    return -values, vectors


def compute_gram_matrix(matrix: Array) -> Array:
    """Return matrixᵀ @ matrix, computed in float64."""
    bands = (matrix[band].astype(float, copy=False) for band in split_range(len(matrix), 1 << 13))
    return np.asarray(sum(band.T @ band for band in bands))


def compute_whitening_matrix(gram: Array, rtol: float) -> Array:
    """Return T such that A @ T has orthonormal columns, given `gram` = AᵀA.

    This is SVQB (Stathopoulos and Wu, 2002): with N = diag(AᵀA)^−½ and N AᵀA N = U Λ Uᵀ, it is
    T = N U Λ^−½. Singular values of A N below `rtol` times the largest are dropped.

    If none is, T is rotated to be upper triangular, as in Gram–Schmidt. A weak column is then not
    mixed with strong ones, whose quantized products have larger errors.
    """
    norms = np.sqrt(gram.diagonal())
    inverse_norms = np.divide(1, norms, np.zeros_like(norms), where=norms > 0)
    values, vectors = compute_all_eigenpairs(gram * inverse_norms * inverse_norms[:, None])
    mask = values > rtol**2 * values.max(initial=1)
    whitening = vectors[:, mask] / np.sqrt(values[mask])
    if mask.size and mask.all():
        whitening = scipy.linalg.rq(whitening, mode="r", check_finite=False)
    return np.asarray(inverse_norms[:, None] * whitening)


def extend_orthonormal_basis(
    block: Array, basis: Array, count: int, rng: np.random.Generator
) -> Array:
    """Return `count` orthonormal columns that are orthogonal to the orthonormal `basis`.

    They come from the first columns of `block`, by block Gram–Schmidt with reorthogonalization.
    Gaussian vectors replace the columns that are absent or linearly dependent.
    """
    while True:
        if (random_count := count - block.shape[1]) > 0:
            block = np.hstack([block, rng.standard_normal((len(block), random_count), np.float32)])
        block = block[:, :count] / np.maximum(np.abs(block[:, :count]).max(axis=0), 1e-300)
        if basis.size:  # a block of residuals then needs one projection, not two
            block = multiply_thin(block, compute_whitening_matrix(block.T @ block, 1e-6))
        for _ in range(4):
            initial_norms = np.sqrt(np.einsum("ij,ij->j", block, block))
            block = block - multiply_thin(basis, basis.T @ block)
            whitening = compute_whitening_matrix(block.T @ block, 1e-6)
            block = multiply_thin(block, whitening)
            # The loss of orthogonality is proportional to this amplification of rounding error.
            if not block.size or np.abs(whitening * initial_norms[:, None]).max() < 4:
                break
        else:
            block = block[:, :0]
        if block.shape[1] == count:
            return np.asarray(block)


def compute_thin_svd(matrix: Array) -> tuple[Array, Array]:
    """Return the singular values and left singular vectors of the column-major `matrix`.

    It factors matrix = QR with an orthonormal Q, and takes the SVD of the small R. The vectors
    overwrite `matrix`.
    """
    gram = compute_gram_matrix(matrix)
    whitening = compute_whitening_matrix(gram, 0.1)
    if whitening.shape[1] == len(whitening):
        r_factor = whitening.T @ gram
    else:  # too ill-conditioned for the Gram matrix, so use Householder QR
        matrix, r_factor = scipy.linalg.qr(
            matrix, overwrite_a=True, mode="economic", check_finite=False
        )
        whitening = np.eye(len(r_factor))
    left_vectors, singular_values, _ = np.linalg.svd(r_factor)
    return singular_values, multiply_in_place(matrix, whitening @ left_vectors)
