"""`normalize_l2`, against scikit-learn's `normalize`."""

import numpy as np
import pytest
import scipy.sparse
from sklearn.preprocessing import normalize

import streampca
from tests.reference import assert_matches_svd, make_factor_data, preprocess

X = make_factor_data(120, 9, offset=0.2) * np.geomspace(1e-3, 1e3, 120)[:, None]
X[7] = 0
NORMALIZED = preprocess(X, normalize_l2=True)


@pytest.mark.parametrize("solver", ["covariance", "gram", "randomized"])
@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_array, scipy.sparse.csc_array])
@pytest.mark.usefixtures("large_job")
def test_fit_and_transform_match_scikit_learn(layout, solver):
    model = streampca.fit(layout(X), 3, normalize_l2=True, solver=solver)
    assert_matches_svd(model, preprocess(normalize(X)))
    np.testing.assert_allclose(
        model.transform(layout(X)), NORMALIZED @ model.components.T, atol=1e-9
    )


@pytest.mark.parametrize("dtype", ["i1", "u1", "f2", "f4"])
def test_squares_do_not_overflow_small_dtypes(dtype):
    x = np.random.default_rng(0).integers(0, 128, (50, 20)).astype(dtype)
    assert_matches_svd(streampca.fit(x, 3, normalize_l2=True), preprocess(x, normalize_l2=True))


def test_step_applies_in_update_accumulator_and_estimator():
    streampca.fit(X[:50], 3, normalize_l2=True, updatable=True).save("model.zarr")
    assert_matches_svd(streampca.load("model.zarr").update(X[50:]), NORMALIZED)
    first, second = (streampca.Accumulator(normalize_l2=True).update(x) for x in np.split(X, 2))
    with pytest.raises(streampca.OptionError, match="prepares its samples differently"):
        first.merge(streampca.Accumulator().update(X))
    assert_matches_svd(first.merge(second).finish(3), NORMALIZED)
    assert_matches_svd(streampca.PCA(3, normalize_l2=True).fit(X).model_, NORMALIZED)


def test_norm_uses_observed_values():
    (x := X.copy())[:, 4] = np.nan
    model = streampca.fit(x, 3, normalize_l2=True, missing="drop-features")
    assert_matches_svd(model, preprocess(np.nan_to_num(x), normalize_l2=True))


@pytest.mark.parametrize("solver", ["covariance", "gram"])
@pytest.mark.parametrize("magnitude", [1e-200, 1e200])
def test_fit_rejects_norm_outside_float64_range(magnitude, solver):
    (x := X.copy())[5] *= magnitude
    with pytest.raises(streampca.InputError, match="too large or too small"):
        streampca.fit(x, 3, normalize_l2=True, solver=solver)


def test_step_conflicts_with_normalize_total_and_to_affine():
    with pytest.raises(streampca.OptionError, match="Give one"):
        streampca.fit(X, 3, normalize_l2=True, normalize_total=1)
    with pytest.raises(streampca.OptionError, match="normalize_l2"):
        streampca.fit(X, 3, normalize_l2=True).to_affine()
