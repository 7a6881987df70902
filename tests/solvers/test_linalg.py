"""The dense linear algebra of the solvers."""

import numpy as np
import pytest
import threadpoolctl

from streampca.solvers import linalg


def get_blas_thread_counts():
    return {
        each["num_threads"]
        for each in threadpoolctl.threadpool_info()
        if "blas" in each["user_api"]
    }


@pytest.mark.parametrize(("size", "expected_count"), [(7, 1), (8, 2)])
def test_only_large_eigendecompositions_are_threaded(size, expected_count, monkeypatch):
    eigh, actual_counts = linalg.compute_lowest_eigenpairs, set()

    def record_thread_counts(*arguments):
        actual_counts.update(get_blas_thread_counts())
        return eigh(*arguments)

    monkeypatch.setattr(linalg, "compute_lowest_eigenpairs", record_thread_counts)
    monkeypatch.setattr(linalg, "_MIN_THREADED_SIZE", 8)
    with threadpoolctl.threadpool_limits(2, "blas"):
        values, _ = linalg.compute_top_eigenpairs(np.diag(np.arange(size, dtype=float)).T, 2)
        assert get_blas_thread_counts() == {2}
    assert actual_counts == {expected_count}
    np.testing.assert_allclose(values, [size - 1, size - 2])


def test_extended_basis_keeps_the_order_of_its_directions():
    rng = np.random.default_rng(0)
    directions = rng.standard_normal((200, 12))
    expected = np.linalg.qr(directions)[0]
    actual = linalg.extend_orthonormal_basis(directions[:, 4:], expected[:, :4], 8, rng)
    np.testing.assert_allclose(np.abs(actual.T @ expected[:, 4:]), np.eye(8), atol=1e-12)
