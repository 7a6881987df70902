"""`scale_by='binomial'`, on dosages with missing calls."""

import numpy as np
import pytest
import scipy.sparse

import streampca
from tests.conftest import STRATEGIES, force_large_job
from tests.reference import (
    assert_matches_svd,
    preprocess,
)

RNG = np.random.default_rng(2)
DOSAGES = RNG.binomial(2, RNG.uniform(0.05, 0.95, (3, 60))[np.arange(90) % 3]).astype("f4")
DOSAGES[:, 0], DOSAGES[:, 1] = 0, 2
DOSAGES[RNG.random(DOSAGES.shape) < 0.05] = np.nan
LAYOUTS = [np.asarray, scipy.sparse.csr_array, scipy.sparse.csc_array]


def scale_binomial(x):
    p = np.nanmean(x, axis=0, dtype=float) / 2
    with np.errstate(invalid="ignore"):
        return np.nan_to_num((x - 2 * p) / np.sqrt(2 * p * (1 - p)))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_solver_matches_reference(strategy, layout):
    data, expected = layout(DOSAGES), scale_binomial(DOSAGES)
    with force_large_job(25, 25, [strategy]):
        model = streampca.fit(data, 3, scale_by="binomial", missing="mean")
        assert_matches_svd(model, expected)
        assert model.evaluate(data).within_tol
        np.testing.assert_allclose(model.transform(data), expected @ model.components.T, atol=1e-4)


def test_clip_is_in_binomial_units():
    model = streampca.fit(DOSAGES, 3, scale_by="binomial", missing="mean", clip=1.5)
    assert_matches_svd(model, preprocess(scale_binomial(DOSAGES), clip=1.5))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (np.nan_to_num(DOSAGES, nan=-1), {}, "outside 0 to 2 .* missing_value"),
        (DOSAGES, {}, "features with missing values"),
        (DOSAGES, {"scale": True}, "Give one"),
        (DOSAGES, {"center": False}, "center must stay on"),
    ],
)
def test_fit_rejects_invalid_values_and_options(data, options, message):
    with pytest.raises(streampca.InputError, match=message):
        streampca.fit(data, 3, scale_by="binomial", **options)


@pytest.mark.filterwarnings("ignore::streampca.StreamPCAWarning")
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("clip", [None, 3])
def test_monomorphic_variant_has_zero_loadings_with_fractional_weights(seed, clip):
    rng = np.random.default_rng(seed)
    dosages = rng.binomial(2, 0.4, (60, 8)).astype(float)
    dosages[:, 2] = 2
    dosages[rng.random(dosages.shape) < 0.1] = np.nan
    options = {"scale_by": "binomial", "missing": "mean", "clip": clip}
    model = streampca.fit(dosages, 2, sample_weight=rng.uniform(0.2, 2, 60), **options)
    assert not model.components[:, 2].any()
