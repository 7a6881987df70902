"""Scaling and whitening."""

import numpy as np
import pytest

import streampca
from tests.conftest import SOLVERS, STRATEGIES, force_large_job
from tests.reference import (
    assert_matches_svd,
    make_counts,
    make_factor_data,
    preprocess,
)

each_strategy = pytest.mark.parametrize("strategy", STRATEGIES, ids=str)


@each_strategy
def test_scale_gives_constant_feature_zero_loadings(strategy):
    x = make_factor_data(70, 9).astype("f4")
    with force_large_job(strategies=[strategy]):
        model = streampca.fit(np.insert(x, 4, 0.1, axis=1), 5, scale=True)
    assert not model.components[:, 4].any()
    assert model.constant_features.tolist() == [4]
    np.testing.assert_allclose(
        np.delete(model.components, 4, 1), streampca.fit(x, 5, scale=True).components, atol=1e-3
    )


def test_whiten_gives_unit_covariance_up_to_the_rank():
    x = make_factor_data(100, 10)
    model = streampca.fit(x, 10, whiten=True, scale=True)
    np.testing.assert_allclose(np.cov(model.transform(x).T), np.eye(10), atol=1e-9)
    np.testing.assert_allclose(model.inverse_transform(model.transform(x)), x)
    low_rank = make_factor_data(100, 10, [3, 2, 1], noise=0)
    with pytest.raises(streampca.OptionError, match="rank 3"):
        streampca.fit(low_rank, 5, whiten=True)
    assert streampca.fit(low_rank, whiten=True).n_components == 3


def test_scale_by_std_equals_scale():
    counts = make_counts(90, 30, depth=2)
    counts[5], counts[:, 6] = 0, 0
    assert_matches_svd(streampca.fit(counts, 3, scale_by="std"), preprocess(counts, scale=True))


@pytest.mark.filterwarnings("ignore::streampca.StreamPCAWarning")
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("option", ["missing", "regress_out"])
def test_constant_feature_has_zero_variance_after_fill_or_regression(solver, option):
    rng = np.random.default_rng(0)
    values = rng.gamma(2, 3, (50, 8))
    values[:, 2] = np.log(3)
    if option == "missing":
        values[rng.random(values.shape) < 0.1] = np.nan
    setting = "mean" if option == "missing" else rng.normal(size=50)
    model = streampca.fit(values, "all", solver=solver, **{option: setting})
    assert model.constant_features.tolist() == [2]
    assert model.explained_variance[-1] == 0
