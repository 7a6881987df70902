"""Eigenpairs of a graded covariance matrix S, whose features have very different scales.

The rounding error of Sⱼₖ is relative to √(Sⱼⱼ Sₖₖ), so S determines an eigenpair among small
features to high relative accuracy (Demmel and Veselić, 1992). A standard eigensolver loses that
accuracy, because its errors are relative to λ₁. Throughout, `diagonal` is the diagonal of S.
"""

import numpy as np
import scipy.linalg

from streampca.backends.blas import add_product
from streampca.basics import Array
from streampca.blocks.rounding import RANK_FLOOR, is_resolved
from streampca.solvers.base import Spectrum
from streampca.solvers.linalg import compute_top_eigenpairs, extend_orthonormal_basis

_SMALL_FEATURE_RATIO = 1e-4  # a small feature's variance, relative to the largest feature's
_MIN_LEVERAGE = 0.99  # with a larger sum of squared loadings, eigenvectors span a feature
# These five are fractions of one feature's variance.
_MIN_RESIDUAL = 1e-9  # a smaller unexplained variance could be rounding error
_MAX_TAIL_RESIDUAL = 1e-2  # a larger one is more than the tail of a steep spectrum
_MAX_ISOLATED_TAIL_RESIDUAL = 1e-6  # the same limit, if PC1 is the largest feature alone
_MIN_EXPLAINED_FRACTION = 1e-6  # an eigenpair that explains more is not only rounding error
_PIVOT_TOLERANCE = 1e-14  # a feature with a smaller Cholesky pivot is linearly dependent
_MIN_STANDARD_RATIO = 1e-9  # a standard solver has full accuracy for a larger λ / λ₁
_RELATIVE_FLOOR = 2e-14  # an eigenvalue's rounding error, relative to its own features' variance
_STAGE_RATIO = 1e-4  # a stage keeps the eigenvalues down to this fraction of its first
_ORTHOGONALITY_ERROR = 1e-12  # of the vectors of one stage
_DEFLATION_TOLERANCE = 1e-8
_NULL_VECTOR_BLOCK_SIZE = 128


class FeatureScaleError(Exception):
    """The rounding error of a large feature hides the components of a small feature."""

    def __init__(self, diagonal: Array, small_index: int) -> None:
        super().__init__()
        self.feature_index = int(diagonal.argmax())
        """The index of the large feature, among the selected features."""
        self.std_ratio = float(np.sqrt(diagonal.max()) / np.sqrt(diagonal[small_index]))


def _compute_residual_variances(spectrum: Spectrum, diagonal: Array, min_ratio: float) -> Array:
    """Return |Sⱼⱼ − Σᵢ λᵢ vᵢⱼ²| for each feature j, summing over the λᵢ > `min_ratio` × λ₁.

    It is 0 where that could be rounding error, and for a feature that those eigenvectors span.
    """
    count = np.count_nonzero(spectrum.values / spectrum.values[0] > min_ratio)
    values, vectors = spectrum.values[:count], spectrum.vectors[:, :count]
    residuals = np.abs(diagonal - np.einsum("ji,ji,i->j", vectors, vectors, values))
    is_spanned = np.einsum("ji,ji->j", vectors, vectors) > _MIN_LEVERAGE
    is_significant = (residuals > _MIN_RESIDUAL * diagonal) & (diagonal > 0) & ~is_spanned
    return np.where(is_significant, residuals, 0)


def _list_residual_variances(
    spectrum: Spectrum, diagonal: Array, weak_ratio: float, min_value: float
) -> list[Array]:
    """Return the residual variances after the λ > `weak_ratio` × λ₁, and after all nonzero λ.

    Each is omitted unless `min_value`, the smallest required eigenvalue, is below its threshold.
    """
    if spectrum.values[0] == 0:
        return []
    return [
        _compute_residual_variances(spectrum, diagonal, ratio)
        for ratio in (weak_ratio, RANK_FLOOR)
        if min_value / spectrum.values[0] <= ratio
    ]


def may_hide_eigenpairs(spectrum: Spectrum, diagonal: Array, *, elbow: bool) -> bool:
    """Return True if a required eigenvalue is tiny, and a small feature has unexplained variance.

    With `elbow`, `spectrum.next_values` are required too.
    """
    values = spectrum.next_values if elbow and spectrum.next_values.size else spectrum.values
    is_small = diagonal < _SMALL_FEATURE_RATIO * diagonal.max()
    residuals = _list_residual_variances(spectrum, diagonal, _MIN_STANDARD_RATIO, values[-1])
    return any(variances[is_small].any() for variances in residuals)


def find_feature_scale_error(spectrum: Spectrum, diagonal: Array) -> FeatureScaleError | None:
    """Return the error to raise if `spectrum` lacks an eigenpair that lies in small features.

    Rank-deficient data has no residual variance, and a steep spectrum has it in large features.
    """
    # A feature that is PC1 by itself is in large units, and is not expected to leave a tail.
    is_isolated = abs(spectrum.vectors[diagonal.argmax(), 0]) ** 2 > _MIN_LEVERAGE
    max_fraction = _MAX_ISOLATED_TAIL_RESIDUAL if is_isolated else _MAX_TAIL_RESIDUAL
    min_value = spectrum.values[-1]
    for residuals in _list_residual_variances(
        spectrum, diagonal, spectrum.weak_fraction, min_value
    ):
        feature = int(residuals.argmax())
        is_small = diagonal[feature] < _SMALL_FEATURE_RATIO * diagonal.max()
        if is_small and residuals[feature] > max_fraction * diagonal[feature]:
            return FeatureScaleError(diagonal, feature)
    return None


def _factor_covariance(matrix: Array, scales: Array) -> Array:
    """Return the D×rank G with G Gᵀ = S, by pivoted Cholesky of the correlation matrix.

    It reads the strict upper triangle of `matrix`, and overwrites it with G. `scales` is √Sⱼⱼ.
    """
    size = len(matrix)
    inverse_scales = np.divide(1, scales, np.zeros(size), where=scales > 0)
    for column in range(size):
        matrix[column + 1 :, column] = matrix[column, column + 1 :] * inverse_scales[column]
        matrix[column + 1 :, column] *= inverse_scales[column + 1 :]
    np.fill_diagonal(matrix, scales > 0)
    factor, pivots, rank, _ = scipy.linalg.lapack.dpstrf(
        matrix, tol=_PIVOT_TOLERANCE, lower=True, overwrite_a=True
    )
    inverse_permutation = np.argsort(pivots)
    for column in range(rank):
        factor[:column, column] = 0
        factor[:, column] = factor[inverse_permutation, column] * scales
    return np.asarray(factor[:, :rank])


def _deflate(factor: Array, vectors: Array, max_scale: float) -> None:
    """Replace G = `factor` by (I − VVᵀ) G, repeatedly, for the orthonormal V = `vectors`.

    Each repetition removes the rounding `error` of the one before. With `magnitude` = max |G|, that
    error rotates a later vector toward the largest feature by θ = error / magnitude. That adds
    θ × `max_scale` to scores of size `magnitude`, so θ must be far below magnitude / max_scale.
    """
    error = max(factor.max(), -factor.min())
    while True:
        add_product(factor, vectors, vectors.T @ factor, -1.0)
        error *= _ORTHOGONALITY_ERROR
        magnitude = max(factor.max(), -factor.min())
        if magnitude == 0 or error / magnitude <= _DEFLATION_TOLERANCE * magnitude / max_scale:
            return


def compute_graded_eigenpairs(
    matrix: Array, diagonal: Array, count: int, scale_error: FeatureScaleError | None
) -> tuple[Array, Array, Array]:
    """Return the `count` leading eigenvalues, their D×`count` eigenvectors, and their floors.

    S is factored as G Gᵀ, where each row of G has its own feature's relative accuracy. Each stage
    computes the largest singular vectors of G and deflates them, so that the next stage works at a
    smaller scale. The floor of a pair is its rounding error, _RELATIVE_FLOOR × (Σⱼ |vⱼ| √Sⱼⱼ)².

    The column-major D×D `matrix` holds S in its upper triangle, and is overwritten. The workspace
    is as large again.

    The rounding error of nearly dependent large features can mix with true eigenpairs, and no later
    pair is then resolved. That raises `scale_error`, or gives zero eigenvalues if it is None.
    """
    scales = np.sqrt(diagonal)
    factor = _factor_covariance(matrix, scales)
    vectors = np.empty((len(matrix), count), order="F")
    values, floors = np.zeros(count), np.zeros(count)
    done_count, remaining_rank = 0, factor.shape[1]
    while done_count < count and remaining_rank:
        max_size = min(count - done_count, remaining_rank)
        stage_values, right_vectors = compute_top_eigenpairs((factor.T @ factor).T, max_size)
        if stage_values[0] <= 0:
            break
        size = int(np.count_nonzero(stage_values >= _STAGE_RATIO * stage_values[0]))
        right_vectors[:, :size] /= np.sqrt(stage_values[:size])
        previous, stage_vectors = (
            vectors[:, :done_count],
            vectors[:, done_count : done_count + size],
        )
        np.matmul(factor, right_vectors[:, :size], out=stage_vectors)
        del right_vectors
        # Reorthogonalization gives the tiny loadings on larger features their relative accuracy.
        add_product(stage_vectors, previous, previous.T @ stage_vectors, -1.0)
        remaining_rank -= size
        stage_floors = (
            _RELATIVE_FLOOR * np.array([np.abs(v) @ scales for v in stage_vectors.T]) ** 2
        )
        is_accepted = is_resolved(stage_values[:size], stage_floors)
        for index in np.flatnonzero(~is_accepted):
            explained = stage_values[index] * np.square(stage_vectors[:, index])
            if (explained > _MIN_EXPLAINED_FRACTION * diagonal).any():
                if scale_error:
                    raise scale_error
                is_accepted[index:], remaining_rank = False, 0
                break
        if remaining_rank and done_count + np.count_nonzero(is_accepted) < count:
            _deflate(factor, vectors[:, : done_count + size], float(scales.max()))
        for index in np.flatnonzero(is_accepted):
            vectors[:, done_count] = stage_vectors[:, index]
            values[done_count], floors[done_count] = stage_values[index], stage_floors[index]
            done_count += 1
    # The other eigenvalues are zero, so any orthonormal completion gives their eigenvectors.
    floors[done_count:] = RANK_FLOOR * values[0]
    rng, empty = np.random.default_rng(0), np.empty((len(matrix), 0))
    for start in range(done_count, count, _NULL_VECTOR_BLOCK_SIZE):
        size = min(count - start, _NULL_VECTOR_BLOCK_SIZE)
        basis = vectors[:, :start]
        vectors[:, start : start + size] = extend_orthonormal_basis(empty, basis, size, rng)
    return values, vectors, np.minimum(floors, RANK_FLOOR * values[0])
