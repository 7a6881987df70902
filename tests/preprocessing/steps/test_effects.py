"""center_by and regress_out, against NumPy's lstsq."""

import numpy as np
import pytest
import scipy.sparse

import streampca
from tests.conftest import STRATEGIES, force_large_job
from tests.reference import (
    assert_matches_svd,
    compute_regression_residuals,
    make_counts,
    make_factor_data,
    preprocess,
)

SAMPLE_COUNT = 150
RNG = np.random.default_rng(1)
GROUPS = RNG.choice(np.array(["a", "b", "c", "d"]), SAMPLE_COUNT)
COVARIATES = [np.arange(SAMPLE_COUNT) + 2e4, RNG.standard_normal(SAMPLE_COUNT)]
TERMS = {"center_by": GROUPS, "regress_out": COVARIATES}
CYCLE = 100 * RNG.standard_normal((4, 24))[np.unique(GROUPS, return_inverse=True)[1]]
FIELD = (
    make_factor_data(SAMPLE_COUNT, 24) + CYCLE + np.outer(COVARIATES[0], RNG.standard_normal(24))
)
COUNTS = make_counts(SAMPLE_COUNT, 24) * (1 + 3 * (GROUPS == "b")[:, None])
COUNTS[:, 3] = 50 * (GROUPS == "c") + 0.01 * RNG.random(SAMPLE_COUNT) * (GROUPS == "c")
COUNTS[:, 4], COUNTS[:, 5] = GROUPS == "a", 0
LAYOUTS = [np.asarray, scipy.sparse.csr_array, scipy.sparse.csc_array]


def fit_and_compare(x, layout=np.asarray, terms=TERMS, **options):
    """Fit, compare the fit, scores and evaluation with NumPy's, and return the model."""
    model = streampca.fit(layout(x), 3, **terms, **options)
    weights = options.get("sample_weight")
    residuals = compute_regression_residuals(x, **terms, weights=weights)
    if weights is not None:
        assert_matches_svd(model, preprocess(residuals.repeat(weights, axis=0), **options))
        return model
    assert_matches_svd(model, expected := preprocess(residuals, **options))
    scores = model.transform(layout(x), dtype="f8", **terms)
    np.testing.assert_allclose(scores, expected @ model.components.T, atol=1e-5 * abs(scores).max())
    evaluation = model.evaluate(layout(x), **terms)
    assert evaluation.within_tol and evaluation.identity_gap < 1e-5
    np.testing.assert_allclose(
        evaluation.total_variance, np.square(expected).sum() / len(expected), 1e-5
    )
    return model


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("options", [{}, {"scale": True, "clip": 1.5}])
def test_every_solver_fits_the_residuals(strategy, layout, options):
    with force_large_job(40, 25, [strategy]):
        fit_and_compare(COUNTS.astype("f4"), layout, **options)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("integer", [False, True])
def test_small_residuals_of_large_group_means_are_accurate(layout, integer):
    with force_large_job(64, 64, integer=integer):
        fit_and_compare(
            (make_factor_data(SAMPLE_COUNT, 24) + 1000 * CYCLE).astype("f4"),
            layout,
            {"center_by": GROUPS},
        )


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("offset", [0, 1e12])
def test_fit_is_accurate_with_large_offset_and_trend(layout, scale, offset):
    fit_and_compare(FIELD + offset, layout, scale=scale)


def test_fully_explained_feature_is_constant():
    assert list(fit_and_compare(COUNTS, scale=True).constant_features) == [4, 5]


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.usefixtures("large_job")
def test_integer_weights_equal_repeated_rows(layout):
    fit_and_compare(COUNTS, layout, sample_weight=RNG.integers(0, 4, SAMPLE_COUNT), scale=True)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_fit_matches_reference_with_many_groups(layout):
    fit_and_compare(
        COUNTS, layout, {"center_by": np.arange(SAMPLE_COUNT) % 50, "regress_out": COVARIATES[1:]}
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("options", [{}, {"scale": True, "clip": 2}])
@pytest.mark.usefixtures("large_job")
def test_missing_values_are_filled_from_regression_on_observed_values(layout, options):
    x = np.where(RNG.random(COUNTS.shape) < 0.1, np.nan, COUNTS)
    x[GROUPS == "d", 7] = np.nan
    fit_and_compare(x, layout, missing="mean", **options)


@pytest.mark.parametrize("missing", ["error", "mean", "drop-samples", "drop-features"])
def test_regression_excludes_dropped_samples_and_features(missing):
    x, rows, columns = FIELD.copy(), np.arange(SAMPLE_COUNT) != 9, np.arange(24) != 2
    x[~rows] = x[:, ~columns] = np.nan
    if missing != "error":
        x[20, 5] = np.nan
        rows[20], columns[5] = missing != "drop-samples", missing != "drop-features"
    model = streampca.fit(x, 3, missing=missing, **TERMS)
    residuals = compute_regression_residuals(
        np.where(columns, x, 0)[rows], GROUPS[rows], [each[rows] for each in COVARIATES]
    )
    assert_matches_svd(model, residuals)
    assert model.passes == (3 if missing == "drop-samples" else 2)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_loaded_model_adds_effects_to_reconstruction(layout):
    streampca.fit(layout(FIELD), "all", scale=True, **TERMS).save("model.zarr")
    new_terms = {"center_by": GROUPS[:5], "regress_out": [each[:5] for each in COVARIATES]}
    restored = streampca.load("model.zarr").reconstruct(layout(FIELD[:5]), **new_terms)
    np.testing.assert_allclose(restored, FIELD[:5], rtol=1e-9)


def test_steps_share_one_statistics_pass():
    options = {"normalize_total": 100, "log1p": True, "highly_variable": 9, "scale": True}
    options |= {"clip": 3, "solver": "covariance", **TERMS}
    x = scipy.sparse.csr_array(make_counts(SAMPLE_COUNT, 24))
    assert streampca.fit(x, 3, **options).passes == streampca.plan(x, 3, **options).passes == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"regress_out": [COVARIATES[0], 2 * COVARIATES[0]]},
            "vector 2 .* collinear with vector 1",
        ),
        ({"center_by": GROUPS, "regress_out": GROUPS == "a"}, "collinear with the groups"),
        ({"regress_out": np.full(SAMPLE_COUNT, 0.1)}, "is constant"),
        (
            {"regress_out": np.where(np.arange(SAMPLE_COUNT) == 7, np.nan, 1)},
            "no value for 1 .* row 7",
        ),
        ({"center_by": [None, *GROUPS[1:]]}, "no value for 1 .* row 0"),
        ({"center_by": np.arange(SAMPLE_COUNT)}, "leave no variance"),
        ({"center_by": GROUPS, "center": False}, "center must stay on"),
        ({"center_by": GROUPS, "updatable": True}, "second read"),
    ],
)
def test_fit_rejects_invalid_terms(options, message):
    with pytest.raises(streampca.OptionError, match=message):
        streampca.fit(FIELD, 3, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.transform(FIELD), "Give center_by for these samples too"),
        (
            lambda model: model.transform(FIELD[:2], center_by=["a", "z"]),
            "no mean for: z. It knows a, b",
        ),
        (lambda model: model.transform(FIELD, **TERMS), "fitted with no regress_out"),
        (lambda model: model.inverse_transform(np.ones((2, 3))), "Give the data to reconstruct"),
        (lambda model: model.to_affine(), "With center_by"),
    ],
)
def test_model_methods_require_the_fitted_terms(call, message):
    with pytest.raises(streampca.OptionError, match=message):
        call(streampca.fit(FIELD, 3, center_by=GROUPS))
