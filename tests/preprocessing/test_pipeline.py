"""The steps apply in every pass, for every solver and layout."""

import numpy as np
import pytest
import scipy.sparse

import streampca
from tests.conftest import STRATEGIES, force_large_job
from tests.reference import assert_matches_svd, make_counts, make_factor_data, preprocess

each_strategy = pytest.mark.parametrize("strategy", STRATEGIES, ids=str)
GENES = np.arange(40) % 3 > 0
OPTION_SETS = [
    {"center": False},
    {"scale": True},
    {"center": False, "scale": True},
    {"clip": 1.5},
    {"scale": True, "clip": 0.5},
    {"normalize_total": 100, "select_features": GENES},
    {"normalize_total": "median", "log1p": True},
    {"normalize_l2": True, "select_features": GENES},
    {"scale": True, "feature_multiplier": np.linspace(0, 2, 40)},
    {"normalize_total": 1e4, "log1p": True, "select_features": GENES, "scale": True, "clip": 3},
]


@each_strategy
@pytest.mark.parametrize("options", OPTION_SETS, ids=lambda options: "+".join(options))
def test_steps_apply_in_fit_evaluate_and_transform(strategy, options):
    x = make_counts(103, 40)
    x[7] = 0
    expected = preprocess(x, **options)
    for data in (x, scipy.sparse.csr_array(x), scipy.sparse.csc_array(x)):
        with force_large_job(30, 16, [strategy]):
            model = streampca.fit(data, 4, **options)
            evaluation, scores = model.evaluate(data), model.transform(data, threads=2)
        assert_matches_svd(model, expected)
        np.testing.assert_allclose(
            scores, expected @ model.components.T, atol=1e-4 * abs(expected).max()
        )
        np.testing.assert_allclose(
            model.transform(x[5]), scores[5], atol=1e-4 * abs(expected).max()
        )
        assert evaluation.pve == pytest.approx(model.explained_variance_ratio.sum(), rel=1e-4)


@pytest.mark.parametrize("name", ["components", "mean", "std", "explained_variance"])
def test_model_arrays_are_read_only(name):
    with pytest.raises(ValueError, match="read-only"):
        getattr(streampca.fit(make_factor_data(120, 9), 3), name)[0] = 0
