"""Compute the leading eigenpairs of a symmetric matrix in memory, by LAPACK or block Krylov."""

from dataclasses import replace

import numpy as np

from streampca.backends.blas import limit_blas_threads
from streampca.backends.float64 import FLOAT64_PRECISION
from streampca.basics import Array
from streampca.covariance.graded import (
    compute_graded_eigenpairs,
    find_feature_scale_error,
    may_hide_eigenpairs,
)
from streampca.randomized.convergence import choose_block_size
from streampca.randomized.krylov import (
    SUBSAMPLE_PASS_COUNT,
    BlockKrylov,
    KrylovLimits,
    RitzPairs,
)
from streampca.solvers.base import (
    SCREE_EXTRA_COUNT,
    Fallback,
    FallbackReason,
    SolverRequest,
    Spectrum,
    select_spectrum,
)
from streampca.solvers.linalg import compute_all_eigenpairs, compute_top_eigenpairs

_MAX_SMALL_SIZE = 700  # a smaller matrix always goes to LAPACK
_MAX_FULL_SPECTRUM_SIZE = 64  # up to here, all eigenpairs take less time than bisection for some
_MIN_SIZE_PER_VECTOR = 12  # with fewer rows for each vector of a block, LAPACK is faster
_BASIS_BLOCK_COUNT = 10


def _create_iteration(matrix: Array, request: SolverRequest) -> BlockKrylov | None:
    """Return a Krylov iteration on `matrix`, or None if LAPACK's reduction would be faster."""
    size = len(matrix)
    block_size = choose_block_size(request.target.initial_count, size)
    if size < max(_MAX_SMALL_SIZE, _MIN_SIZE_PER_VECTOR * block_size):
        return None
    limits = KrylovLimits(
        max_basis_size=min(size // 3, _BASIS_BLOCK_COUNT * block_size),
        max_block_size=size // _MIN_SIZE_PER_VECTOR,
        alternative_pass_count=size / block_size / 1.5,  # LAPACK would have finished by then
    )
    request = replace(request, precision=FLOAT64_PRECISION, rounding=None)
    trace = float(np.trace(matrix))
    return BlockKrylov(
        size, lambda block, *_: (block, matrix @ block), lambda: trace, request, limits
    )


def _compute_direct_eigenpairs(
    matrix: Array, count: int, request: SolverRequest
) -> tuple[Array, Array]:
    """Return the `count` largest eigenpairs of `matrix`, by a reduction to tridiagonal form."""
    if len(matrix) <= _MAX_FULL_SPECTRUM_SIZE:
        values, vectors = compute_all_eigenpairs(-matrix)
        return -values[:count], np.asfortranarray(vectors[:, :count])
    with request.use_idle_core(), limit_blas_threads(request.thread_count, idle_package="numpy"):
        return compute_top_eigenpairs(matrix, count)


def _decompose(matrix: Array, request: SolverRequest) -> Spectrum:
    trace, target = float(np.trace(matrix)), request.target
    tol = min(request.tol, request.precision.matrix_tol)
    iteration = _create_iteration(matrix, replace(request, tol=tol))
    if iteration and isinstance(pairs := iteration.solve(), RitzPairs):
        return pairs.to_spectrum(target, trace).with_scree(pairs.settled_values, request.precision)
    del iteration
    count = target.bound_required_count(np.empty(0), trace) + 1 + SCREE_EXTRA_COUNT
    values, vectors = _compute_direct_eigenpairs(matrix, min(len(matrix), count), request)
    spectrum = select_spectrum(values, vectors, target, trace).with_scree(values, request.precision)
    if target.is_pve_target:  # a view would keep every other vector in memory
        return replace(spectrum, vectors=spectrum.vectors.copy(order="F"))
    return spectrum


def compute_leading_eigenpairs(matrix: Array, request: SolverRequest) -> Spectrum | Fallback:
    """Return the requested eigenpairs of a symmetric, column-major `matrix`.

    Only its strict upper triangle is preserved. The result is a `Fallback` if the precision that
    formed the matrix does not resolve them.
    """
    diagonal = matrix.diagonal().copy()
    spectrum = _decompose(matrix, request)
    values = np.append(spectrum.values, spectrum.next_values)
    if request.can_resolve(values, spectrum.vectors, diagonal):
        return spectrum
    return Fallback(FallbackReason.PRECISION)


def decompose_covariance(matrix: Array, request: SolverRequest) -> Spectrum | Fallback:
    """Return the requested eigenpairs of the D×D `matrix` AᵀA, which is overwritten.

    In float64, each is resolved relative to its own features, however large the others are.
    """
    diagonal, target = matrix.diagonal().copy(), request.target
    spectrum = compute_leading_eigenpairs(matrix, request)
    if isinstance(spectrum, Fallback) or request.precision.fallback:
        return spectrum
    if not may_hide_eigenpairs(spectrum, diagonal, elbow=target.n_components == "elbow"):
        return spectrum
    count = len(spectrum.values) + len(spectrum.next_values)
    error = find_feature_scale_error(spectrum, diagonal)
    del spectrum
    with limit_blas_threads(request.thread_count):
        values, vectors, floors = compute_graded_eigenpairs(matrix, diagonal, count, error)
    return select_spectrum(values, vectors, target, float(diagonal.sum()), floors)


def is_subsample_resolved(matrix: Array, request: SolverRequest) -> bool:
    """Return False if a subsample's `matrix` shows that `request.precision` is too coarse."""
    if request.target.n_components == "elbow":
        return True
    if (iteration := _create_iteration(matrix, request)) is None:
        return isinstance(compute_leading_eigenpairs(matrix, request), Spectrum)
    pairs, diagonal = iteration.run_steps(SUBSAMPLE_PASS_COUNT), matrix.diagonal()
    count = request.target.count_required(pairs.values, diagonal.sum())
    return request.can_resolve(pairs.values, pairs.vectors[:, :count], diagonal)
