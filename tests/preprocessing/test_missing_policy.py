"""The `missing` option, in a fit and on new data."""

import numpy as np
import pytest

import streampca
from tests.conftest import STRATEGIES, force_large_job
from tests.reference import (
    assert_matches_svd,
    make_factor_data,
    preprocess,
)

each_strategy = pytest.mark.parametrize("strategy", STRATEGIES, ids=str)


def make_incomplete_data():
    x = make_factor_data(60, 20)
    x[:, 3] = x[11] = np.nan
    x[[14, 40], [7, 9]] = np.nan
    return x


@each_strategy
@pytest.mark.parametrize("missing", ["drop-features", "drop-samples", "mean"])
def test_missing_policy_matches_reference(strategy, missing):
    x = make_incomplete_data()
    retained = np.delete(x, [11, 14, 40] if missing == "drop-samples" else [11], axis=0)
    retained[:, 3] = 0
    if missing == "drop-features":
        retained[:, [7, 9]] = 0
    retained = np.where(np.isnan(retained), np.nanmean(retained, axis=0), retained)
    with force_large_job(strategies=[strategy]):
        model = streampca.fit(x, 3, missing=missing, scale=True)
        evaluation, scores = model.evaluate(x), model.transform(x, threads=2)
    assert_matches_svd(model, expected := preprocess(retained, scale=True))
    assert evaluation.n_samples == model.n_samples == len(retained) and evaluation.within_tol
    assert len(scores) == 60
    np.testing.assert_allclose(
        scores[~np.isnan(scores[:, 0])], expected @ model.components.T, atol=1e-9
    )
    assert model.summary()["left_out"]["samples_with_gaps"] == 60 - len(retained)


@each_strategy
def test_fit_error_locates_missing_and_infinite_values(strategy):
    with force_large_job(strategies=[strategy]):
        with pytest.raises(
            streampca.InputError, match=r"(?s)2 features.*row 14, column 7.*missing='drop"
        ):
            streampca.fit(make_incomplete_data(), 3)
        x = make_factor_data(60, 20)
        x[33, 12] = -np.inf
        with pytest.raises(streampca.InputError, match="infinite value at row 33, column 12"):
            streampca.fit(x, 3, missing="mean", clip=2)


def test_missing_values_in_new_data_follow_fitted_policy():
    x = make_factor_data(60, 20)
    new = x.copy()
    new[5, 2] = np.nan
    for method_name in ("transform", "evaluate"):
        with pytest.raises(streampca.InputError, match="row 5, column 2"):
            getattr(streampca.fit(x, 3), method_name)(new)
    model = streampca.fit(x, 3, missing="mean", center=False)
    x[5, 2] = x[:, 2].mean()
    np.testing.assert_allclose(model.transform(new), model.transform(x))
    assert model.evaluate(new).pve == pytest.approx(model.evaluate(x).pve, rel=1e-12)


def test_all_missing_features_take_no_extra_pass():
    x = make_factor_data(60, 20)
    x[:, ::3] = np.nan
    assert streampca.fit(x, 3, solver="covariance").passes == 1


def test_transform_overrides_fitted_missing_policy():
    x = make_factor_data(50, 6)
    model, query = streampca.fit(x, 2), x[:3].copy()
    query[1, 2] = np.nan
    with pytest.raises(streampca.InputError, match="least-squares"):
        model.transform(query)
    assert np.isnan(model.transform(query, missing="drop-samples")[:, 0]).tolist() == [0, 1, 0]
    filled = np.where(np.isnan(query), x.mean(axis=0), query)
    np.testing.assert_allclose(model.transform(query, missing="mean"), model.transform(filled))
    with pytest.raises(streampca.InputError, match=r"\(NaN\)"):
        streampca.fit(np.vstack([x, query]), 2, missing="mean").transform(query, missing="error")
    with pytest.raises(streampca.OptionError, match="features are fixed"):
        model.transform(query, missing="drop-features")
    with pytest.raises(streampca.OptionError, match="no means"):
        streampca.fit(x, 2, center=False).transform(query, missing="mean")
