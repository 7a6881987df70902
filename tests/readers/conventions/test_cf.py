"""xarray idioms in options, on monthly fields with a seasonal cycle and a trend."""

import tracemalloc

import numpy as np
import pytest
import xarray as xr

import streampca
from streampca.errors import BudgetError, OptionError

ANOMALIES = {"center_by": "time.month", "regress_out": "time"}


def create_field(start="1990-01-01", count=72, **time):
    dates = xr.date_range(start, periods=count, **{"freq": "MS", **time})
    steps = np.arange(count)[:, None, None]
    noise = np.random.default_rng(0).standard_normal((count, 3, 9))
    grid = {"time": dates, "lat": [-20.0, 0, 20], "lon": np.arange(0, 360, 40.0)}
    return xr.DataArray(280 + noise + 0.1 * steps + 5 * np.sin(steps * np.pi / 6), grid, name="t")


def compute_residuals(data, groups, *covariates):
    x, groups = data.values.reshape(len(data), -1), np.asarray(groups)
    terms = np.column_stack([groups[:, None] == np.unique(groups), *covariates]).astype(float)
    return x - terms @ np.linalg.lstsq(terms, x)[0]


def compute_variances(anomalies):
    return np.linalg.svdvals(anomalies)[:2] ** 2 / (len(anomalies) - 1)


def compute_elapsed_days(data):
    return (data.time - data.time[0]).values / np.timedelta64(1, "D")


def test_repeated_regress_out_flags_accumulate(shell):
    data = create_field().assign_coords(nino=("time", np.cos(np.arange(72.0))))
    data.to_netcdf("t.nc")
    shell("fit", "t.nc", "--regress-out", "time", "--regress-out", "nino", "-k", 2, "--out", "run")
    expected = compute_variances(
        compute_residuals(data, np.zeros(72), compute_elapsed_days(data), data.nino)
    )
    np.testing.assert_allclose(streampca.load("run").explained_variance, expected)


@pytest.mark.parametrize(
    ("flag", "first", "second"),
    [("--center-by", "time.month", "time.hour"), ("--missing-value", "-9999", "1e20")],
)
def test_repeated_single_value_flag_is_rejected(shell, flag, first, second):
    stderr = shell("fit", "t.nc", flag, first, flag, second, status=2).err
    assert f"{flag} takes one value, but has {first} and {second}" in stderr


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_transform_uses_scalar_time_coordinate(calendar):
    data = create_field(calendar=calendar, use_cftime=calendar != "standard")
    model = streampca.fit(data, 2, **ANOMALIES)
    expected = (
        compute_residuals(data, data["time.month"], compute_elapsed_days(data))[17]
        @ model.components.T
    )
    data[17].to_netcdf("map.nc")
    data[17].to_netcdf("map3.nc", format="NETCDF3_CLASSIC")
    data[17].to_zarr("map.zarr", zarr_format=2)
    for single_map in (data[17], "map.nc", "map3.nc", "map.zarr"):
        np.testing.assert_allclose(np.asarray(model.transform(single_map)), expected, atol=1e-9)


@pytest.mark.parametrize("calendar", ["360_day", "noleap", "all_leap"])
def test_fitted_trend_applies_in_another_calendar(calendar):
    data = create_field("2090-01-01")
    model = streampca.fit(data, 2, **ANOMALIES)
    expected = (
        compute_residuals(data, data["time.month"], compute_elapsed_days(data)) @ model.components.T
    )
    other = create_field("2090-01-01", calendar=calendar, use_cftime=True)
    # The first of a month lies up to two days apart in the two years. That is 0.007 of trend.
    np.testing.assert_allclose(model.transform(other), expected, atol=0.03)


def test_time_series_are_matched_by_date():
    data, index = create_field(), create_field("1985-01-01", 200)[:, 0, 0].drop_vars(["lat", "lon"])
    index.to_netcdf("nino.nc")
    seasons = data["time.season"]
    expected = compute_variances(compute_residuals(data, seasons, index.sel(time=data.time)))
    for covariate in (index, index[::-1], "nino.nc:t"):
        model = streampca.fit(data, 2, center_by=seasons[::-1], regress_out=covariate)
        np.testing.assert_allclose(model.explained_variance, expected)
    with pytest.raises(OptionError, match=r"lacks 12 of the data's dates, such as 1990-01-01"):
        streampca.fit(data, 2, regress_out=index[72:144])


def test_fit_transform_uses_constructor_covariates():
    data, months = create_field(), np.arange(72) % 12
    pca = streampca.PCA(2, center_by=months, regress_out=compute_elapsed_days(data))
    scores = pca.fit_transform(data.values.reshape(72, -1))
    expected = compute_residuals(data, months, compute_elapsed_days(data)) @ pca.components_.T
    np.testing.assert_allclose(scores, expected, atol=1e-9)


def test_slice_accepts_coordinate_items():
    data = create_field()
    select = {"time": slice(data.time[12], data.time[35]), "lat": slice(data.lat[1], data.lat[2])}
    assert streampca.open(data, select=select).shape == (24, 18)


def test_longitude_range_accepts_mixed_conventions():
    model = streampca.fit(create_field(), 2, select={"lon": "300:-150"})
    assert model.to_xarray().lon.values.tolist() == [320, 360, 400, 440, 480, 520, 560]


@pytest.mark.parametrize(
    ("select", "message"),
    [
        ({"lat": (-20, 20)}, r"slice\(-20, 20\) for the range, or \[-20, 20\]"),
        ({"time.season": "DJF,JJAS"}, "as in time.month=6:9"),
        ({"time.month": [0, 1, 2]}, "month runs from 1 to 12"),
    ],
)
def test_ambiguous_or_impossible_selector_is_rejected(select, message):
    with pytest.raises(OptionError, match=message):
        streampca.open(create_field(), select=select)


@pytest.mark.parametrize("scale", [False, True])
def test_group_means_peak_memory_is_below_four_copies(scale):
    x = np.random.default_rng(0).standard_normal((120, 30_000), "f4")
    x += 100 * np.cos(np.arange(120.0) ** 2)[:, None]
    x[:, 0] = 7  # with `scale`, a constant feature has the regression refined
    options = {"center_by": np.arange(120) // 2, "regress_out": np.sin(np.arange(120.0))}
    options |= {"scale": scale, "threads": 1}
    budget = streampca.plan(x[:, :50], 1, **options).memory + int(3.8 * 8 * 60 * 30_000)
    streampca.fit(x[:, :50], 1, **options)  # imports
    tracemalloc.start()
    try:
        streampca.fit(x, 1, memory=budget, **options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3.8 * 8 * 60 * 30_000


def test_plan_and_fit_reject_the_same_statistics_budget():
    options = {"center_by": np.arange(400) // 2, "regress_out": np.sin(np.arange(400.0))}
    x = np.broadcast_to(np.float32(1), (400, 20_000))
    assert streampca.plan(x, 1, memory="200MB", **options).memory <= 200e6
    for entry_point in (streampca.plan, streampca.fit):
        with pytest.raises(BudgetError, match="statistics pass"):
            entry_point(x, 1, memory="200MB", missing="mean", **options)
