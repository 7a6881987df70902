"""The statistics of the evaluation pass."""

import numpy as np
import pytest
import scipy.sparse

import streampca
from tests import stores
from tests.conftest import SOLVERS
from tests.reference import (
    make_counts,
    make_factor_data,
    preprocess,
)

parametrize_solver = pytest.mark.parametrize("solver", SOLVERS)


@pytest.mark.parametrize(
    "make_input",
    [
        np.asarray,
        np.asfortranarray,
        scipy.sparse.csr_array,
        stores.SOURCES["h5ad csc"],
        stores.SOURCES["fortran npy"],
    ],
)
def test_evaluate_matches_reference_on_held_out_data(make_input, large_job):
    train, held_out = np.split(make_counts(203, 30).astype(float), [100])
    model = streampca.fit(train, 4)
    evaluation = model.evaluate(make_input(held_out))
    a, basis = held_out - train.mean(axis=0), model.components.T
    assert evaluation.total_variance == pytest.approx(np.square(a).sum() / 103)
    np.testing.assert_allclose(evaluation.component_variance, np.square(a @ basis).mean(axis=0))
    assert evaluation.reconstruction_error == pytest.approx(
        np.square(a - a @ basis @ basis.T).sum() / 103
    )
    np.testing.assert_allclose(
        evaluation.pve_curve, np.square(a @ basis).sum(axis=0).cumsum() / np.square(a).sum()
    )
    np.testing.assert_allclose(
        evaluation.sample_scores, (a @ basis)[evaluation.sample_rows], atol=1e-10
    )
    assert evaluation.identity_gap < 1e-13
    assert evaluation.residuals is None


def test_evaluate_reports_residuals_on_training_data():
    a = preprocess(x := make_factor_data(300, 200, noise=0.1))
    model = streampca.fit(x, 5, solver="randomized", tol=0.05)
    vectors = model.components.T
    expected = (
        np.linalg.norm(a.T @ a @ vectors - vectors * model.explained_variance * 299, axis=0) / 300
    )
    np.testing.assert_allclose(model.evaluate(x).residuals, expected, rtol=1e-6)
    np.testing.assert_allclose(model.transform(x).var(axis=0, ddof=1), model.explained_variance)


def test_identity_gap_detects_an_unnormalized_component():
    model = streampca.fit(x := make_factor_data(50, 6), 2)
    model.projection.components[0] *= 1.1
    assert model.evaluate(x).identity_gap > 0.01


@parametrize_solver
def test_reconstruction_error_is_zero_for_collinear_samples(solver):
    x = np.outer(np.linspace(-3, 8, 40), [1, 2, -2]) + 100
    evaluation = streampca.fit(x, 1, solver=solver).evaluate(x)
    assert evaluation.pve == pytest.approx(1, abs=1e-14)
    assert evaluation.reconstruction_error < 1e-24
