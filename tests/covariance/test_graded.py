"""Eigenpairs of data whose features have very different scales."""

import json

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import streampca
from tests.reference import (
    assert_matches_svd,
    compute_graded_variances,
    make_exact_spectrum,
    make_factor_data,
    preprocess,
)


def make_timestamp_data(n, d, column, scale=1e8):
    x = make_factor_data(n, d)
    x[:, column] = scale * (15 + np.random.default_rng(1).random(n))
    return x


def assert_resolved(model, x):
    expected = compute_graded_variances(a := preprocess(x))[: model.n_components]
    np.testing.assert_allclose(model.explained_variance, expected, rtol=1e-5)
    np.testing.assert_allclose((a @ model.components.T).var(axis=0, ddof=1), expected, rtol=1e-5)
    assert_matches_svd(model, a)
    assert model.evaluate(x).within_tol


@pytest.mark.parametrize("column", [0, 17, -1])
@pytest.mark.parametrize("scale", [1e4, 1e6, 1e8, 1e17])
@pytest.mark.parametrize("shape", [(500, 40), (30, 60)], ids=["tall", "wide"])
def test_fit_resolves_components_with_large_feature_in_any_column(column, scale, shape):
    x = make_timestamp_data(*shape, column, scale)
    assert_resolved(model := streampca.fit(x, 12), x)
    assert streampca.load(model.save("m.zarr")).summary() == model.summary()


def test_residuals_meet_tol_without_floor():
    a = preprocess(x := make_timestamp_data(1000, 750, 300))  # large enough to be iterated on first
    model = streampca.fit(x, 5, solver="covariance")
    vectors, values = model.components.T, model.explained_variance
    residuals = np.linalg.norm(a.T @ a @ vectors / 999 - vectors * values, axis=0)
    assert (residuals < 1e-6 * values).all()
    assert model.near_ties == []


@pytest.mark.parametrize("path", ["updatable", "stream", "sparse", "float32"])
def test_every_covariance_path_resolves_components(path):
    x = make_timestamp_data(400, 30, 11).astype("f4").astype(float)
    data = {
        "stream": iter(np.split(x, 4)),
        "sparse": scipy.sparse.csr_array(x),
        "float32": x.astype("f4"),
    }.get(path, x)
    assert_resolved(streampca.fit(data, 8, updatable=path == "updatable"), x)


def test_whitening_is_exact_when_all_scales_differ():
    x = make_factor_data(500, 12) * 10.0 ** np.random.default_rng(0).permutation(
        np.arange(-11, 13, 2)
    )
    scores = streampca.PCA(whiten=True).fit_transform(x)
    np.testing.assert_allclose(np.cov(scores.T), np.eye(12), atol=1e-6)


def test_dependent_large_features_give_zero_eigenvalues():
    x = make_timestamp_data(300, 10, 2, scale=1e10)
    model = streampca.fit(repeated := np.c_[x, 3 * x[:, 2], np.ones(300)], "all")
    x[:, 2] *= np.sqrt(10)
    np.testing.assert_allclose(
        model.explained_variance[:10], compute_graded_variances(preprocess(x)), 1e-5
    )
    assert model.explained_variance[10:].tolist() == [0, 0]
    np.testing.assert_allclose(model.components @ model.components.T, np.eye(12), atol=1e-9)
    assert model.evaluate(repeated).within_tol
    assert "2 components" in repr(model).partition("Cannot be told from zero")[2]


@pytest.mark.parametrize("solver", ["covariance", "gram", "randomized"])
def test_fit_accepts_low_rank_and_steep_graded_data(solver):
    low_rank = make_exact_spectrum(60, 200, [3, 2, 1]) * np.logspace(-8, 0, 200)
    model = streampca.fit(low_rank, 8, solver=solver)
    assert np.count_nonzero(model.explained_variance) == 3
    assert_matches_svd(model, preprocess(low_rank))
    pulses = np.exp(-np.square(np.linspace(-12, 12, 300) - np.linspace(-1, 1, 80)[:, None]))
    assert_matches_svd(streampca.fit(pulses, 25, solver=solver), preprocess(pulses))


@pytest.mark.parametrize("solver", ["gram", "randomized"])
def test_other_solvers_name_the_large_feature(solver, shell):
    frame = (
        pd.DataFrame(make_timestamp_data(200, 90, 40))
        .add_prefix("c")
        .rename(columns={"c40": "when"})
    )
    frame.to_parquet("t.parquet")
    message = shell("fit", "t.parquet", "-k", 5, "--solver", solver, status=2).err
    assert "the std of when is" in message and "--scale" in message
    scaled = shell("fit", "t.parquet", "-k", 5, "--solver", solver, "--scale", "--json").out
    assert json.loads(scaled)["evaluation"]["within_tol"]


def test_auto_solver_falls_back_to_covariance():
    x = make_timestamp_data(60, 700, 400)
    assert streampca.plan(x, 5).solver != "covariance"
    assert_resolved(streampca.fit(x, 5), x)


def test_difference_of_two_large_features_is_resolved():
    x = make_timestamp_data(2000, 10, 0, scale=3e7)
    x[:, 1] = x[:, 0] + np.random.default_rng(2).exponential(10, 2000)
    model = streampca.fit(x, 4)
    np.testing.assert_allclose(
        model.explained_variance, compute_graded_variances(preprocess(x))[:4], 1e-3
    )
    assert model.evaluate(x).within_tol


@pytest.mark.parametrize("updatable", [False, True])
def test_fit_rejects_nearly_dependent_large_features(updatable):
    x = make_factor_data(2000, 10, offset=0).astype("f4")
    x[:, 3] *= 1e10
    x[:, 6] = x[:, 3] * np.float32(1.1)
    with pytest.raises(streampca.InputError, match="std of column 6"):
        streampca.fit(x, 3, updatable=updatable)


def test_sketch_resolves_components_beside_large_feature():
    x = make_timestamp_data(300, 10, 4)
    actual = streampca.fit(x, 3, sketch=400).explained_variance
    np.testing.assert_allclose(actual, compute_graded_variances(preprocess(x))[:3], 1e-5)


def test_gram_solver_accepts_low_rank_float32_spectra():
    channels = np.linspace(0, 1, 3000) - np.array([[0.3], [0.5], [0.6]])
    x = np.random.default_rng(0).random((40, 3)) @ np.exp(-np.square(channels / 0.02)) + 1
    assert_matches_svd(streampca.fit(x.astype("f4"), solver="gram"), preprocess(x.astype("f4")))


@pytest.mark.parametrize("solver", ["gram", "randomized"])
def test_fit_rejects_large_feature_that_hides_last_components(solver):
    x = make_factor_data(57, 50, seed=1470)
    x[:, 3] *= 2e4 / x[:, 3].std()
    with pytest.raises(streampca.InputError, match="column 3"):
        streampca.fit(x, 48, solver=solver)


def test_residuals_have_margin_with_two_large_features():
    x = make_factor_data(134, 64, seed=3442)
    x[:, [5, 9]] *= np.array([1.6e13, 2.6e10]) / x[:, [5, 9]].std(axis=0)
    evaluation = streampca.fit(x, 27, solver="covariance").evaluate(x)
    assert (evaluation.residuals < 0.1 * evaluation.allowed_residuals).all()
