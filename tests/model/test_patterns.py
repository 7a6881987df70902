"""Regression and correlation maps and North's errors, against eofs and against the data itself."""

import numpy as np
import pytest
import xarray as xr
from eofs.standard import Eof

import streampca
from tests import raw_files
from tests.conftest import REPO_ROOT, SOLVERS
from tests.reference import make_factor_data

X = 3 + make_factor_data(90, 14) * np.arange(1, 15)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("anomalies", [False, True])
def test_weighted_maps_match_eofs(anomalies):
    field = raw_files.make_climate_field().isel(level=0, drop=True).astype(float)
    options = {"center_by": "time.month"} if anomalies else {}
    actual = streampca.fit(field, 4, feature_multiplier="sqrt-coslat", **options).to_xarray()
    if anomalies:
        field = field.groupby("time.month") - field.groupby("time.month").mean()
    reference = Eof(field.values, np.sqrt(np.cos(np.radians(field.lat.values)))[:, None])
    signs = np.sign(
        np.nansum(reference.eofs(neofs=4) * actual.components.values, (1, 2), keepdims=True)
    )
    assert_close(actual.correlation, signs * reference.eofsAsCorrelation(4))
    assert_close(actual.regression, signs * reference.eofsAsCovariance(4))
    assert_close(actual.sampling_error, reference.northTest(4))
    assert (actual.regression.units, actual.sampling_error.units) == ("K", "K^2")


@pytest.mark.parametrize(
    "options",
    [
        {"scale": True, "whiten": True},
        {"scale": True, "clip": 1.0},
        {"clip": 2.0, "feature_multiplier": np.linspace(-1, 2, 14)},
        {"center": False},
        {"center": False, "scale": True},
        {"missing": "mean", "scale": True},
        {"sample_weight": 1 + np.arange(90) % 3, "scale": True},
    ],
    ids=lambda options: "+".join(options),
)
def test_maps_match_direct_computation_from_scores(options):
    x = X.copy()
    if "missing" in options:
        x[::7, 2] = x[3::11, 5] = np.nan
    streampca.fit(x, 3, **options).save("model.zarr")
    model = streampca.load("model.zarr")
    repeats = options.get("sample_weight", 1)
    scores, x = model.transform(x).repeat(repeats, 0), x.repeat(repeats, 0)
    x = np.where(np.isnan(x), np.nanmean(x, 0), x)
    if limit := options.get("clip"):
        limit *= x.std(0, ddof=1) if "scale" in options else 1
        x = (x - x.mean(0)).clip(-limit, limit)
    if options.get("center", True):
        x -= x.mean(0)
    sums = (scores / np.linalg.norm(scores, axis=0)).T @ x
    actual = model.to_xarray()
    assert_close(actual.regression, sums / np.sqrt(len(x) - 1))
    assert_close(actual.correlation, sums / np.linalg.norm(x, axis=0))
    assert_close(actual.sampling_error, model.explained_variance * np.sqrt(2 / len(x)))


def test_maps_are_nan_for_zero_multiplier_and_constant_feature():
    x = np.c_[X, np.full(90, 5.0)]
    actual = streampca.fit(x, 2, scale=True, feature_multiplier=np.arange(15) > 0).to_xarray()
    assert actual.regression[:, 0].isnull().all() and (actual.regression[:, -1] == 0).all()
    assert np.flatnonzero(actual.correlation[0].isnull()).tolist() == [0, 14]


def test_correlation_is_nan_for_clipped_format_1_model():
    actual = streampca.load(REPO_ROOT / "tests/models/format-1.zarr").to_xarray()
    assert actual.correlation.isnull().all() and actual.regression.notnull().any()


def test_export_has_every_variable_with_units(shell):
    raw_files.make_climate_field().to_netcdf("sst.nc")
    shell("fit", "sst.nc", "-k", 2, "--out", "run", "--no-evaluate")
    shell("export", "run", "--out", "eofs.nc")
    with xr.open_dataset("eofs.nc") as actual:
        for name, expected in streampca.load("run").to_xarray().items():
            assert actual[name].attrs == expected.attrs
            np.testing.assert_array_equal(actual[name], expected)
    assert "units" not in streampca.fit("sst.nc", 2, log1p=True).to_xarray().regression.attrs


@pytest.mark.parametrize("solver", SOLVERS)
def test_scree_has_only_converged_variances(solver):
    rng = np.random.default_rng(0)
    signal = rng.normal(size=(900, 6)) @ rng.normal(size=(6, 800))
    x = signal + rng.normal(size=signal.shape)
    plotted = streampca.plots.scree(streampca.fit(x, 4, solver=solver)).axes[0].lines[1].get_ydata()
    assert len(plotted) >= 3
    variances = np.linalg.eigvalsh(np.cov(x.T))[::-1]
    np.testing.assert_allclose(plotted, variances[3:][: len(plotted)], rtol=0.01)


@pytest.mark.parametrize("solver", SOLVERS[:2])
def test_scree_includes_discarded_components(solver):
    streampca.fit(X, 3, solver=solver).truncate(2).save("model.zarr")
    retained, discarded, bars = streampca.plots.scree(streampca.load("model.zarr")).axes[0].lines
    variances = np.linalg.eigvalsh(np.cov(X.T))[::-1][:13]
    assert_close(np.r_[retained.get_ydata(), discarded.get_ydata()[1:]], variances)
    assert_close(bars.get_ydata()[1::3], variances * (1 + np.sqrt(2 / 90)))
