"""The error of a float32 product is bounded for every shape, memory order and BLAS kernel."""

import numpy as np
import pytest

from streampca.backends import blas, columnwise
from streampca.backends.panel import MAX_PANEL_LENGTH
from streampca.backends.summation import MAX_SEQUENTIAL_TERMS, multiply_matrices


def make_binary_matrix(row_count, column_count, order):
    """Return float32 values of 0 or 1.7. Equal terms accumulate correlated rounding errors."""
    is_nonzero = np.random.default_rng(0).random((row_count, column_count)) < 0.6
    return np.asarray(1.7 * is_nonzero, "f4", order)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("row_count", [3000, MAX_PANEL_LENGTH - 77])
@pytest.mark.parametrize(("width", "vector_count"), [(1, 1), (2, 1), (2, 2), (3, 2), (16, 16)])
def test_thin_product_error_is_bounded_for_long_sums(width, vector_count, row_count, order):
    values = make_binary_matrix(row_count, width, order)
    vectors = values[:, :vector_count].copy(order)
    actual = blas.multiply_thin(values.T, vectors)
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, values.T.astype(float) @ vectors.astype(float), rtol=3e-6)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(30_000, 2), (MAX_PANEL_LENGTH, 3), (600, 2100)])
def test_column_sum_error_is_bounded_for_long_columns(shape, order):
    values = make_binary_matrix(*shape, order)
    expected = values.sum(axis=0, dtype=float)
    np.testing.assert_allclose(columnwise.sum_columns(values), expected, rtol=3e-6)
    actual = columnwise.sum_weighted_columns(values, np.full(len(values), 0.5))
    np.testing.assert_allclose(actual, expected / 2, rtol=3e-6)


@pytest.mark.parametrize("row_count", [0, 1, 5])
@pytest.mark.parametrize("offset", [-MAX_SEQUENTIAL_TERMS, 0, 1, MAX_SEQUENTIAL_TERMS])
def test_multiply_matrices_includes_every_term_of_strided_operands(row_count, offset):
    rng, term_count = np.random.default_rng(0), MAX_SEQUENTIAL_TERMS + offset
    left = rng.integers(-9, 9, (row_count, 2 * term_count)).astype("f4")[:, ::2]
    right = rng.integers(-9, 9, (term_count, 7)).astype("f4")[::-1, :3]
    np.testing.assert_array_equal(
        multiply_matrices(left, right), left.astype(int) @ right.astype(int)
    )
