"""Time units are decoded as cftime decodes them, and `months since` as pandas counts months."""

import warnings

import cftime
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import streampca
from streampca.readers.labels import Coordinate, dates
from streampca.readers.labels.times import format_labels, unify_time_units
from tests.reference import assert_matches_svd, make_factor_data, preprocess

NUMBERS = np.array([0, 1, 59, 400, 36_500])


def create_time(numbers, units, calendar="standard"):
    return Coordinate.from_values(["time"], numbers, {"units": units, "calendar": calendar})


def compute_days(time):
    return dates.to_unix_days(time.values, time.attrs)


def write_monthly_field(calendar):
    attrs = {"units": "months since 1960-01-01", "calendar": calendar}
    values, time = make_factor_data(48, 5), ("time", np.arange(48) + 0.5, attrs)
    xr.Dataset({"sst": (("time", "station"), values)}, {"time": time}).to_netcdf("monthly.nc")
    return values


@pytest.mark.parametrize("calendar", ["standard", "julian", "noleap", "all_leap", "360_day"])
@pytest.mark.parametrize(
    "units",
    ["d since 1500-02-28", "Hrs since 1-1-1 00:00:0.0", "secs since 2001-1-1 06:30:00 +02:00"],
)
def test_days_since_1970_match_cftime(units, calendar):
    decoded = cftime.num2date(NUMBERS, units, calendar)
    expected = cftime.date2num(decoded, "days since 1970-01-01", calendar)
    actual = compute_days(create_time(NUMBERS, units, calendar))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("unit", "step"), [("weeks", "7D"), ("us", "1us"), ("nanosecond", "1ns"), ("hours", "1h")]
)
@pytest.mark.parametrize("epoch", ["1970", "1970-02", "1970-01-01 12", "1970-01-01T00:00:00.5"])
def test_units_and_epochs_that_cftime_lacks_match_pandas(unit, step, epoch):
    times = pd.Timestamp(epoch) + pd.Timedelta(step) * pd.Index(NUMBERS[:4])
    expected = (times - pd.Timestamp("1970")) / pd.Timedelta("1D")
    actual = compute_days(create_time(NUMBERS[:4], f"{unit} since {epoch}"))
    np.testing.assert_allclose(actual, expected, rtol=1e-14)


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day"])
@pytest.mark.parametrize("component", dates.DATE_COMPONENTS)
def test_date_components_match_xarray(component, calendar):
    time = create_time(np.arange(0, 10**6, 7919), "minutes since 1999-12-30", calendar)
    decoded = cftime.num2date(time.values, time.attrs["units"], calendar)
    accessor = xr.DataArray(decoded).dt
    # xarray has no quarter for cftime dates.
    expected = (accessor.month + 2) // 3 if component == "quarter" else getattr(accessor, component)
    assert dates.get_date_component(time, component).values.tolist() == expected.values.tolist()


@pytest.mark.parametrize("units", ["days since 2000-01-01", "months since 2000-01-15"])
def test_common_units_preserve_calendar_months(units):
    monthly, other = create_time([0, 1, 14], "months since 2000-01-01"), create_time([31], units)
    converted = unify_time_units([monthly, other])
    assert converted[0].attrs == converted[1].attrs
    expected = pd.to_datetime(["2000-01", "2000-02", "2001-03"]) - pd.Timestamp("1970")
    np.testing.assert_array_equal(compute_days(converted[0]), expected.days)
    np.testing.assert_array_equal(compute_days(converted[1]), compute_days(other))


@pytest.mark.parametrize("calendar", ["360", "365", "366", "NoLeap"])
def test_select_accepts_calendar_aliases(calendar):
    values = write_monthly_field(calendar)
    model = streampca.fit("monthly.nc", 2, select={"time.season": "JJA"})
    assert_matches_svd(model, preprocess(values[np.isin(np.arange(48) % 12, (5, 6, 7))]))


def test_unknown_calendar_is_named_in_error():
    write_monthly_field("martian")
    with pytest.raises(streampca.OptionError, match="calendar='martian'"):
        streampca.open("monthly.nc", select={"time.season": "JJA"})


def test_unpadded_epoch_is_formatted_without_warnings():
    with warnings.catch_warnings(action="error"):
        text = format_labels(np.array([17338824.0]), {"units": "hours since 1-1-1 00:00:0.0"})
    assert text.tolist() == ["1979-01-01 00:00:00"]
