"""A job resolves its sample weights and feature selection."""

import numpy as np
import pytest
import scipy.sparse
import xarray as xr

import streampca
from tests import stores
from tests.conftest import STRATEGIES, force_large_job
from tests.reference import (
    assert_matches_svd,
    make_counts,
    make_factor_data,
    preprocess,
)

each_strategy = pytest.mark.parametrize("strategy", STRATEGIES, ids=str)


@each_strategy
@pytest.mark.parametrize(
    "options", [{}, {"scale": True, "clip": 2}, {"normalize_total": "median"}], ids=str
)
def test_integer_weights_equal_repeated_rows(strategy, options):
    x, weights = make_counts(60, 25), np.arange(60) % 4
    repeated = np.repeat(x, weights, axis=0)
    for data in (x, scipy.sparse.csr_array(x)):
        with force_large_job(strategies=[strategy]):
            model = streampca.fit(data, 3, sample_weight=weights, **options)
            evaluation = model.evaluate(data, sample_weight=weights)
        assert_matches_svd(model, preprocess(repeated, **options))
        assert evaluation.total_variance == pytest.approx(
            model.evaluate(repeated).total_variance, rel=1e-5
        )


def test_fractional_weights_are_scale_invariant_and_must_not_be_negative():
    x, weights = make_factor_data(80, 6), np.random.default_rng(0).uniform(0.5, 2, 80)
    expected = np.linalg.eigvalsh(np.cov(x.T, aweights=weights))[::-1]
    for total in (0.003, 1, 7e5):
        model = streampca.fit(x, 6, sample_weight=weights * total / weights.sum())
        np.testing.assert_allclose(model.explained_variance, expected)
    with pytest.raises(streampca.OptionError, match=r"-1\.0 for sample 0"):
        streampca.fit(x, sample_weight=-np.ones(80))


def test_select_features_accepts_names_files_masks_and_indices():
    x, lat = make_factor_data(30, 12).reshape(30, 3, 4), np.array([-90, -45, 0], "f4")
    sea = xr.DataArray(np.arange(12).reshape(4, 3) % 5 > 0, dims=("lon", "lat"))
    field = xr.Dataset({"t": (("time", "lat", "lon"), x), "sea": sea}, {"lat": lat})
    field.to_netcdf("t.nc"), sea.rename("m").to_netcdf("mask.nc")
    area = np.repeat(np.sqrt([0, 0.5**0.5, 1]), 4)
    expected = preprocess(x[5:25], select_features=sea.values.T.ravel(), feature_multiplier=area)
    for mask in ("sea", "mask.nc:m", sea, sea.values.T, np.flatnonzero(sea.values.T)):
        options = {
            "select_features": mask,
            "select_samples": "5:25",
            "feature_multiplier": "sqrt-coslat",
        }
        assert_matches_svd(model := streampca.fit("t.nc", 3, dataset="t", **options), expected)
    assert model.transform("t.nc").shape == (30, 3)
    table = stores.make_frame(x.reshape(30, 12))
    model = streampca.fit(table, 1, select_features=["c2", "c5"])
    assert np.flatnonzero(model.kept_features).tolist() == [2, 5]
