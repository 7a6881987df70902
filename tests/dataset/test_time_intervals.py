"""A timestamp at the end of its CF bounds is selected and grouped by their midpoint."""

import warnings

import numpy as np
import pytest
import xarray as xr

import streampca
from streampca.dataset.vectors.covariates import read_numbers
from tests.reference import (
    assert_matches_svd,
    compute_regression_residuals,
    make_factor_data,
    preprocess,
)

VALUES = make_factor_data(48, 6).reshape(48, 2, 3)
MONTHS = np.arange(48) % 12 + 1
IS_WINTER = np.isin(MONTHS, (12, 1, 2))
OPENERS = {
    "file": str,
    "xarray": xr.load_dataset,
    "xarray_all_coords": lambda path: xr.load_dataset(path, decode_coords="all"),
    "xarray_undecoded": lambda path: xr.load_dataset(path, decode_times=False),
    "handle": streampca.open,
}


def create_monthly_means(calendar="noleap", timestamp_fraction=1.0):
    """Return means from January 2000, each stamped at `timestamp_fraction` of its interval."""
    starts = xr.date_range("2000", periods=49, freq="MS", calendar=calendar, use_cftime=True)
    edges = np.array([(start - starts[0]).days for start in starts], float)
    attrs = {"units": "days since 2000-01-01", "calendar": calendar, "bounds": "time_bnds"}
    variables = {
        "ts": (("time", "lat", "lon"), VALUES, {"cell_methods": "time: mean"}),
        "time_bnds": (("time", "nbnd"), np.column_stack([edges[:-1], edges[1:]])),
    }
    timestamps = edges[:-1] + timestamp_fraction * np.diff(edges)
    return xr.Dataset(variables, {"time": ("time", timestamps, attrs)})


def write_netcdf(dataset, path="means.nc"):
    dataset.to_netcdf(path)
    return path


def get_notes(model):
    return " ".join(model.summary()["reading_notes"])


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day", "julian"])
@pytest.mark.parametrize("opener", OPENERS)
def test_select_and_center_by_use_midpoints(calendar, opener):
    data = OPENERS[opener](write_netcdf(create_monthly_means(calendar)))
    model = streampca.fit(data, 2, select={"time.season": "DJF"}, center_by="time.month")
    assert_matches_svd(
        model,
        preprocess(
            compute_regression_residuals(VALUES[IS_WINTER].reshape(-1, 6), MONTHS[IS_WINTER])
        ),
    )
    assert "midpoints of its bounds for 48 timestamp(s)" in get_notes(model)


@pytest.mark.parametrize("timestamp_fraction", [0, 0.5, 1])
def test_date_range_is_independent_of_timestamp_position(timestamp_fraction):
    path = write_netcdf(create_monthly_means(timestamp_fraction=timestamp_fraction))
    model = streampca.fit(path, 2, select={"time": "2001:2002"})
    assert_matches_svd(model, preprocess(VALUES[12:36]))
    assert ("midpoints" in get_notes(model)) == (timestamp_fraction == 1)
    assert not get_notes(streampca.fit(path, 2))


def test_color_by_month_uses_midpoints():
    dataset = streampca.open(write_netcdf(create_monthly_means()))
    np.testing.assert_array_equal(read_numbers(dataset, "color_by", "time.month"), MONTHS)


def test_model_groups_new_data_by_midpoints():
    centered = write_netcdf(create_monthly_means(timestamp_fraction=0.5), "centered.nc")
    model = streampca.load(streampca.fit(centered, 2, center_by="time.month").save("model.zarr"))
    end_stamped = write_netcdf(create_monthly_means())
    np.testing.assert_allclose(model.transform(end_stamped), model.transform(centered))


def test_outputs_keep_input_timestamps(shell):
    dataset = create_monthly_means()
    options = "-k 2 --select time.season=DJF --out run --scores pcs.nc"
    shell("fit", write_netcdf(dataset), *options.split())
    actual = xr.load_dataset("pcs.nc", decode_times=False).time
    np.testing.assert_array_equal(actual, dataset.time[IS_WINTER])


def test_scalar_time_in_each_file_uses_its_midpoint():
    dataset = create_monthly_means()
    for index in range(14):
        month = dataset.isel(time=index)
        write_netcdf(month.assign(ts=month.ts.expand_dims("run")), f"{index}.nc")
    model = streampca.fit("*.nc", 2, sample_axes="run", select={"time.year": "2000"})
    assert_matches_svd(model, preprocess(VALUES[:12]))


def test_bounds_with_their_own_units_and_another_time_name():
    dataset = create_monthly_means()
    dataset["time_bnds"] = (dataset.time_bnds + 365) * 24
    dataset.time_bnds.attrs["units"] = "hours since 1999-01-01"
    model = streampca.fit(
        write_netcdf(dataset.rename(time="valid_time")), 2, select={"time.season": "DJF"}
    )
    assert_matches_svd(model, preprocess(VALUES[IS_WINTER]))


@pytest.mark.parametrize("attribute", ["climatology", "bounds"])
def test_climatology_uses_timestamps(attribute):
    dataset = create_monthly_means(timestamp_fraction=0.5).isel(time=slice(36, 48))
    dataset["time_bnds"] = dataset.time_bnds - [3 * 365, 0]
    dataset.time.attrs[attribute] = dataset.time.attrs.pop("bounds")
    model = streampca.fit(write_netcdf(dataset), 2, select={"time.season": "DJF"})
    assert_matches_svd(model, preprocess(VALUES[36:][IS_WINTER[36:]]))


def test_multiyear_means_use_midpoints():
    dataset = create_monthly_means()
    edges = 365.0 * 10 * np.arange(49)
    dataset["time_bnds"] = ("time", "nbnd"), np.column_stack([edges[:-1], edges[1:]])
    dataset["time"] = dataset.time.copy(data=edges[1:])
    model = streampca.fit(write_netcdf(dataset), 2, select={"time": "2000:2099"})
    assert_matches_svd(model, preprocess(VALUES[:10]))


@pytest.mark.parametrize("bound", [0, np.nan, 9.969209968386869e36])
def test_invalid_bounds_fall_back_to_timestamps(bound):
    dataset = create_monthly_means(timestamp_fraction=0.25)
    dataset.time_bnds[:] = bound
    model = streampca.fit(write_netcdf(dataset), 2, select={"time.season": "DJF"})
    assert_matches_svd(model, preprocess(VALUES[IS_WINTER]))
    assert "48 timestamp(s) of time are used as they are" in get_notes(model)


def test_instantaneous_values_use_timestamps():
    dataset = create_monthly_means()
    dataset.ts.attrs["cell_methods"] = "area: mean time: point"
    model = streampca.fit(write_netcdf(dataset), 2, select={"time.season": "DJF"})
    assert_matches_svd(model, preprocess(VALUES[np.isin(MONTHS, (11, 12, 1))]))


@pytest.mark.parametrize("timestamp_fraction", [0.5, 1])
def test_data_array_without_its_bounds_is_reported_if_ambiguous(timestamp_fraction):
    array = xr.load_dataset(
        write_netcdf(create_monthly_means(timestamp_fraction=timestamp_fraction))
    ).ts
    with warnings.catch_warnings(action="ignore", category=streampca.StreamPCAWarning):
        model = streampca.fit(array, 2, center_by="time.month")
    assert ("lacks the bounds" in get_notes(model)) == (timestamp_fraction == 1)
    assert bool(model.reading.warnings) == (timestamp_fraction == 1)


@pytest.mark.parametrize(
    ("timestamp_fraction", "selector", "expected_count"),
    [
        (0, "2000-01-01:2001-12-01", 24),
        (0, ["2000-01-01", "2000-02-01", "2000-03-01"], 3),
        (0.9, ["2000-01-28", "2000-02-26", "2000-03-28"], 3),
    ],
)
def test_timestamps_inside_their_bounds_are_selected_unchanged(
    timestamp_fraction, selector, expected_count
):
    path = write_netcdf(create_monthly_means(timestamp_fraction=timestamp_fraction))
    model = streampca.fit(path, 2, select={"time": selector})
    assert_matches_svd(model, preprocess(VALUES[:expected_count]))


def test_range_includes_last_start_stamped_annual_mean():
    dataset = create_monthly_means()
    edges = 365.0 * np.arange(49)
    dataset["time_bnds"] = ("time", "nbnd"), np.column_stack([edges[:-1], edges[1:]])
    dataset["time"] = dataset.time.copy(data=edges[:-1])
    model = streampca.fit(write_netcdf(dataset), 2, select={"time": "2000-01:2010-01"})
    assert_matches_svd(model, preprocess(VALUES[:11]))
