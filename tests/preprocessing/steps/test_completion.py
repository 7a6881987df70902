"""`missing='least-squares'`, against NumPy's lstsq."""

import numpy as np
import pytest
import scipy.sparse

import streampca
from tests.reference import (
    compute_regression_residuals,
    make_factor_data,
    preprocess,
)

RNG = np.random.default_rng(2)
LAYOUTS = [np.asarray, scipy.sparse.csr_array, scipy.sparse.csc_array]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("feature_count", "component_count"), [(40, 4), (400, 40)])
def test_least_squares_scores_match_numpy(layout, feature_count, component_count):
    x, groups = make_factor_data(90, feature_count), np.arange(90) % 3
    model = streampca.fit(x, component_count, scale=True, center_by=groups)
    expected, is_missing = (
        preprocess(compute_regression_residuals(x, groups), scale=True),
        RNG.random(x.shape) < 0.5,
    )
    is_missing[0], is_missing[1] = False, True
    query = layout(np.where(is_missing, np.nan, x))
    options = {"missing": "least-squares", "center_by": groups}
    scores = model.transform(query, diagnostics=True, **options)
    assert np.isnan(scores[1]).all()
    for row in (0, *range(2, 90)):
        expected_scores, (error,), *_ = np.linalg.lstsq(
            model.components.T[~is_missing[row]], expected[row, ~is_missing[row]]
        )
        np.testing.assert_allclose(scores[row, :-1], [*expected_scores, error], atol=1e-8)
    evaluation = model.evaluate(query, **options)
    assert evaluation.samples_left_out == 1 and evaluation.identity_gap < 1e-9
    np.testing.assert_allclose(evaluation.reconstruction_error, np.nanmean(scores[:, -2]))


def test_fit_rejects_least_squares():
    with pytest.raises(streampca.InputError, match="Fit with missing mean"):
        streampca.fit(make_factor_data(50, 6), 3, missing="least-squares")
