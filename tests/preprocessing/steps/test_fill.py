"""With `clip`, a missing value gets its feature's unclipped mean, and is then clipped."""

import numpy as np
import pytest
import scipy.sparse

import streampca
from tests.reference import compute_regression_residuals, make_factor_data

COMPLETE = np.random.default_rng(0).gamma(2, 3, (100, 4))
INCOMPLETE = COMPLETE.copy()
INCOMPLETE[[0, 5], [0, 2]] = np.nan

pytestmark = pytest.mark.filterwarnings("ignore::streampca.StreamPCAWarning")


@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_array, scipy.sparse.csc_array])
@pytest.mark.parametrize("training", [COMPLETE, INCOMPLETE], ids=["complete", "incomplete"])
@pytest.mark.parametrize(
    ("center", "fit_policy"), [(False, "mean"), (True, "mean"), (True, "drop-samples")]
)
def test_missing_value_is_equivalent_to_unclipped_mean(layout, training, center, fit_policy):
    options = {"center": center, "scale": True, "clip": 1, "missing": fit_policy}
    model = streampca.load(streampca.fit(layout(training), 2, **options).save("model.zarr"))
    fitted_rows = training if fit_policy == "mean" else training[~np.isnan(training).any(axis=1)]
    filled = np.where(np.isnan(INCOMPLETE), np.nanmean(fitted_rows, axis=0), INCOMPLETE)
    for method in (model.transform, model.reconstruct):
        actual = method(layout(INCOMPLETE), missing="mean")
        np.testing.assert_allclose(actual, method(filled), atol=1e-12)
    np.testing.assert_allclose(
        model.evaluate(layout(INCOMPLETE), missing="mean").component_variance,
        np.square(model.transform(filled)).mean(axis=0),
    )


def test_std_of_filled_values_is_accurate_at_large_offset():
    x = np.where(
        np.random.default_rng(2).random((60, 5)) < 0.1, np.nan, make_factor_data(60, 5) + 1e9
    )
    model = streampca.fit(x, 2, missing="mean", clip=1)
    np.testing.assert_allclose(model.std, compute_regression_residuals(x).std(axis=0, ddof=1), 1e-6)
