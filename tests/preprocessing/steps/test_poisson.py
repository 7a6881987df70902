"""`scale_by='poisson'`, against HyperSpy's definition."""

import numpy as np
import pytest
import scipy.sparse

import streampca
from tests import stores
from tests.conftest import STRATEGIES, force_large_job
from tests.reference import (
    assert_matches_svd,
    compute_regression_residuals,
    make_counts,
    preprocess,
)

RNG = np.random.default_rng(2)
COUNTS = make_counts(90, 30, depth=2)
COUNTS[5], COUNTS[:, 6] = 0, 0
LAYOUTS = [np.asarray, scipy.sparse.csr_array, scipy.sparse.csc_array]


def scale_poisson(x):
    """Scale `x` as HyperSpy's `normalize_poissonian_noise` does."""
    roots = np.sqrt(np.outer(np.nansum(x, axis=1, dtype=float), np.nansum(x, axis=0, dtype=float)))
    return np.divide(x, roots, np.zeros(x.shape), where=roots > 0)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.usefixtures("large_job")
def test_reconstruction_is_in_counts_over_selected_features(layout):
    selected = np.arange(30) % 5 > 0
    options = {"scale_by": "poisson", "select_features": selected}
    streampca.fit(layout(COUNTS), "all", **options).save("model.zarr")
    model = streampca.load("model.zarr")
    assert_matches_svd(model.truncate(3), preprocess(scale_poisson(COUNTS * selected)))
    new = 3 * COUNTS[:20]
    for data in (layout(new), stores.write_hdf5(new)):
        np.testing.assert_allclose(
            np.asarray(model.reconstruct(data))[:, selected], new[:, selected], atol=1e-2
        )


def test_regression_and_fill_use_scaled_values():
    x, groups = np.where(RNG.random(COUNTS.shape) < 0.05, np.nan, COUNTS + 1), np.arange(90) % 2
    model = streampca.fit(x, 3, scale_by="poisson", center_by=groups, missing="mean")
    assert_matches_svd(model, compute_regression_residuals(scale_poisson(x), groups))


def test_least_squares_estimates_total_of_incomplete_sample():
    x = np.outer(RNG.uniform(1, 9, 20), RNG.uniform(1, 9, 30))
    model = streampca.fit(x, 1, scale_by="poisson", center=False)
    query = np.where(RNG.random(x.shape) < 0.5, np.nan, x)
    np.testing.assert_allclose(model.transform(query, missing="least-squares"), model.transform(x))
    np.testing.assert_allclose(model.reconstruct(query, missing="least-squares"), x)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_solver_matches_reference(strategy, layout):
    data, expected = layout(COUNTS), scale_poisson(COUNTS)
    with force_large_job(25, 25, [strategy]):
        model = streampca.fit(data, 3, scale_by="poisson", center=False)
        assert_matches_svd(model, expected)
        assert model.evaluate(data).within_tol
        np.testing.assert_allclose(model.transform(data), expected @ model.components.T, atol=1e-4)


def test_fit_rejects_negative_values():
    with pytest.raises(streampca.InputError, match="a negative value at row 0"):
        streampca.fit(COUNTS - 1, 3, scale_by="poisson")
