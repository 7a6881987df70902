"""The sparse kernels against simple numba loops and SciPy, on one thread.

Each forms Xᵀ(X Q) for a panel of a workload's counts, with the 64 vectors that M = 50 takes.
"""

import numba
import numpy as np
from scipy.sparse import csr_matrix

from benchmarks.harness import Settings, measure_best_time, print_header, print_row
from benchmarks.synthetic import generate_count_matrix
from streampca.backends.sparse_kernels import add_product
from streampca.basics import Array

_PANELS = {"cells": (16_000, 2_000, 0.08), "genes": (4_000, 20_000, 0.05)}
_VECTOR_COUNT = 64


@numba.njit(fastmath=True)  # type: ignore[untyped-decorator]
def _multiply_loops(data: Array, indices: Array, indptr: Array, basis: Array, out: Array) -> None:
    scores = np.empty(basis.shape[1], basis.dtype)
    for row in range(len(indptr) - 1):
        scores[:] = 0
        for index in range(indptr[row], indptr[row + 1]):
            value, entries = data[index], basis[indices[index]]
            for vector in range(len(scores)):
                scores[vector] += value * entries[vector]
        for index in range(indptr[row], indptr[row + 1]):
            value, sums = data[index], out[indices[index]]
            for vector in range(len(scores)):
                sums[vector] += value * scores[vector]


def multiply_plain_numba(x: csr_matrix, basis: Array) -> Array:
    _multiply_loops(x.data, x.indices, x.indptr, basis, out := np.zeros_like(basis))
    return out


def multiply_streampca(x: csr_matrix, basis: Array) -> Array:
    add_product(scores := np.zeros((x.shape[0], basis.shape[1]), basis.dtype), x, basis)
    add_product(out := np.zeros_like(basis), x.T, scores)
    return out


def multiply_scipy(x: csr_matrix, basis: Array) -> Array:
    return np.asarray(x.T @ (x @ basis))


def run_suite(settings: Settings) -> None:
    print_header("panel", "streampca, ns per value", "plain numba ÷ streampca", "SciPy ÷ streampca")
    for name in settings.names or _PANELS:
        *shape, density = _PANELS[name]
        x = generate_count_matrix(*settings.scale_shape(*shape), density)
        basis = np.random.default_rng(0).standard_normal((x.shape[1], _VECTOR_COUNT), "f4")
        expected = multiply_scipy(x, basis)
        for multiply in (multiply_streampca, multiply_plain_numba):
            np.testing.assert_allclose(
                multiply(x, basis), expected, atol=1e-4 * abs(expected).max()
            )
        baseline, *peer_seconds = (
            measure_best_time(3 * settings.repeat, multiply, x, basis)
            for multiply in (multiply_streampca, multiply_plain_numba, multiply_scipy)
        )
        print_row(name, 1e9 * baseline / x.nnz, *(seconds / baseline for seconds in peer_seconds))
