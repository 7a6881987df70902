"""Warm starts, and fallbacks to another solver or precision during a fit."""

import numpy as np
import pytest

import streampca
from tests import stores
from tests.conftest import force_large_job
from tests.reference import (
    assert_matches_svd,
    make_factor_data,
    preprocess,
)


def make_noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def test_float32_falls_back_to_float64_early_on_steep_spectrum():
    with force_large_job(4096, 4096):
        assert (
            streampca.fit(make_factor_data(30_000, 64).astype("f4"), 5).history.precision
            == "float32"
        )
    steep = make_factor_data(120_000, 400, 10.0 ** -np.arange(10), noise=0, offset=0).astype("f4")
    model = streampca.fit(steep, 8, solver="covariance", threads=1)
    assert (model.history.precision, round(model.passes)) == ("float64", 1)


def test_warm_start_finds_components_absent_from_subsample(tune):
    tune(max_cached_fraction=0)
    x = make_factor_data(6000, 900, noise=0.003)
    x[:, -30:] = 0
    # The subsample excludes these rows, so the last 30 features are constant in it.
    x[300:400] = x.mean(axis=0)
    x[300:400, -30:] = np.outer(np.resize([1, -1], 100), np.full(30, 0.8))
    model = streampca.fit(stores.write_npy(x.astype("f4")), 5, solver="randomized")
    assert 3 < model.passes < 6 and model.passes % 1
    assert np.abs(model.components[:, -30:]).max() > 0.17
    assert_matches_svd(model, preprocess(x.astype("f4")))


def test_auto_falls_back_to_covariance_on_flat_spectrum(tune):
    tune(expected_iterations=1)
    x = make_noise(2500, 1200)
    assert streampca.plan(x, 5).solver == "randomized"
    assert_matches_svd(model := streampca.fit(x, 5), preprocess(x))
    assert model.solver == "covariance"


def test_randomized_raises_after_max_pass_count(tune):
    tune(max_pass_count=3)
    with pytest.raises(streampca.ConvergenceError, match="Raise memory or tol"):
        streampca.fit(make_noise(400, 300), 5, solver="randomized")


@pytest.mark.parametrize(("noise", "solver"), [(1e-3, "randomized"), (1.0, "covariance")])
def test_auto_selects_solver_from_subsample_spectrum(noise, solver, tune):
    tune(expected_iterations=0, max_break_even_passes=99, float64_flops=4e9, min_float32_flops=1e99)
    x = make_factor_data(9000, 900, noise=noise)
    assert streampca.plan(x, 5).solver == "randomized"
    assert_matches_svd(model := streampca.fit(x, 5), preprocess(x))
    assert model.solver == solver and model.passes % 1
    assert solver == "randomized" or model.passes < 1.5
