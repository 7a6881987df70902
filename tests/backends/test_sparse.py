"""Sparse panels stay sparse and accurate where a column's mean dominates but few rows store it."""

import numpy as np
import pytest
import scipy.sparse

import streampca
from streampca.backends.sparse import SparsePanel
from streampca.basics import FLOAT64, ROWS
from streampca.blocks.block import Block
from streampca.blocks.moments import Mean
from tests.conftest import SOLVERS

parametrize_format = pytest.mark.parametrize(
    "sparse_type", [scipy.sparse.csr_array, scipy.sparse.csc_array]
)
OFFSET = 1e7


def make_mostly_empty_matrix(row_count=600, column_count=50, full_row_count=6):
    """Return values near OFFSET, and the indices of the full rows. The others are ≥ 75% zeros."""
    rng = np.random.default_rng(0)
    stds = np.linspace(1, 9, column_count)
    values = OFFSET + rng.standard_normal((row_count, column_count)) * stds
    densities = np.outer(rng.random(row_count) ** 4, np.linspace(0, 0.25, column_count))
    full_rows = rng.choice(row_count, full_row_count, replace=False)
    densities[full_rows] = 1
    return values * (rng.random(values.shape) < densities), full_rows


def make_weights(full_rows, row_count):
    """Return weights with which `full_rows` alone determine the variances."""
    weights = np.random.default_rng(1).uniform(1e-18, 1e-16, row_count)
    weights[full_rows] = 1.5
    return weights


def make_block(matrix, weights):
    return Block(matrix, ROWS, slice(0, matrix.shape[0]), slice(0, matrix.shape[1]), weights)


@parametrize_format
@pytest.mark.parametrize("is_weighted", [False, True])
def test_shift_block_is_sparse_and_accurate_for_dominant_means(sparse_type, is_weighted):
    x, full_rows = make_mostly_empty_matrix()
    matrix, mean = sparse_type(x), Mean(OFFSET + np.arange(50.0), np.zeros(50))
    weights = make_weights(full_rows, len(x)) if is_weighted else None
    is_dominant = np.arange(50) != 7
    std = np.where(is_dominant, 1, OFFSET)
    block = make_block(matrix, weights)
    panel = SparsePanel.shift_block(block, mean, std, None, FLOAT64, owns_indices=False)
    assert panel.values.nnz <= 3 * matrix.nnz < x.size / 4
    row_factors, column_factors = np.linspace(1, 2, len(x)), np.linspace(3, 1, 50) * is_dominant
    panel.sum_squares()  # its cached result must not outlive the changes below
    panel.scale(row_factors / np.sqrt(weights) if is_weighted else row_factors, column_factors)
    panel.subtract(np.ones(50))
    expected = row_factors[:, None] * ((x - mean.origin) * column_factors - 1)
    np.testing.assert_allclose(panel.to_dense(), expected, atol=1e-7)
    np.testing.assert_allclose(panel.sum_row_squares(), np.square(expected).sum(axis=1), rtol=1e-12)
    np.testing.assert_allclose(panel.sum_squares(), np.square(expected).sum(), rtol=1e-12)
    for view, dense in [(panel, expected), (panel.transpose(), expected.T)]:
        operand = np.random.default_rng(2).standard_normal((dense.shape[1], 3))
        errors = np.linalg.norm(view.multiply(operand) - dense @ operand, axis=1)
        assert (errors <= 1e-13 * np.linalg.norm(dense, axis=1)).all()
        scatter, norms = np.zeros([dense.shape[1]] * 2, order="F"), np.linalg.norm(dense, axis=0)
        view.add_scatter(scatter)
        assert (abs(np.tril(scatter - dense.T @ dense)) <= 1e-9 * np.outer(norms, norms)).all()


@parametrize_format
@pytest.mark.parametrize("solver", SOLVERS)
def test_weighted_fit_is_accurate_for_dominant_means(sparse_type, solver):
    x, full_rows = make_mostly_empty_matrix()
    weights = make_weights(full_rows, len(x))
    block = make_block(sparse_type(x), weights)
    panel, _ = SparsePanel.center_block(block, FLOAT64, owns_indices=False)
    assert panel.values.nnz <= 3 * np.count_nonzero(x)
    centered = x - OFFSET
    centered -= np.average(centered, axis=0, weights=weights)
    degrees_of_freedom = weights.sum() - weights @ weights / weights.sum()
    expected = np.linalg.eigvalsh((centered.T * weights) @ centered / degrees_of_freedom)[::-1]
    model = streampca.fit(sparse_type(x), 3, sample_weight=weights, solver=solver, tol=1e-9)
    np.testing.assert_allclose(model.explained_variance, expected[:3], rtol=1e-10)
    evaluation = model.evaluate(sparse_type(x), sample_weight=weights)
    assert evaluation.pve == pytest.approx(expected[:3].sum() / expected.sum(), rel=1e-10)


@parametrize_format
def test_transform_is_accurate_in_each_row_for_a_model_of_dense_data(sparse_type):
    x, _ = make_mostly_empty_matrix()
    model = streampca.fit(make_mostly_empty_matrix(full_row_count=600)[0], 4)
    centered = (x - model.mean) - model.projection.mean.offset
    expected = centered @ model.components.T
    errors = np.linalg.norm(model.transform(sparse_type(x)) - expected, axis=1)
    assert (errors <= 1e-13 * np.linalg.norm(centered, axis=1)).all()
