"""Messages locate a value by its labels, and mark an index as an index."""

import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import streampca
from streampca.dataset.feature_layout import FeatureLayout
from streampca.dataset.value_locator import ValueLocator
from streampca.readers.labels import Axes, Coordinate
from tests.reference import make_factor_data


def create_field(value):
    coordinates = {
        "time": pd.date_range("2001", periods=12, freq="MS"),
        "lat": np.float32([30, 0.1, -30]),
        "lon": [90.0, 270.0],
    }
    field = xr.DataArray(make_factor_data(12, 6).reshape(12, 3, 2), coordinates, name="sst")
    field[7, 1, 1] = value
    return field


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_invalid_value_is_located_by_labels_of_its_own_file(value):
    field = create_field(value)
    field[:6].to_netcdf("a.nc"), field[6:].to_netcdf("b.nc")
    with pytest.raises(streampca.InputError, match=r"b\.nc.* time=2001-08-01, lat=0\.1, lon=270\b"):
        streampca.fit("?.nc", 2)


def test_axis_without_coordinate_is_marked_as_index():
    with pytest.raises(streampca.InputError, match=r"time index 7, lat=0\.1, lon index 1"):
        streampca.fit(create_field(np.inf).drop_vars(["time", "lon"]), 2)


def test_curvilinear_cell_is_described_by_its_two_dimensional_coordinates():
    latitudes = Coordinate.from_values(["x", "y"], np.arange(6.0).reshape(3, 2) * 10)
    axes = Axes(("y", "x"), (2, 3), {"lat": latitudes})
    assert axes.describe_item(4, "column") == "y index 1, x index 1, lat=30"


def test_labels_are_read_only_up_to_the_requested_batch():
    def read_batches():
        yield from (np.array(["a", "b"]), np.array(["c", "d"]))
        pytest.fail("A batch after the requested label was read.")

    samples = Axes(("obs",), (10**9,), {"obs": Coordinate.from_batches(["obs"], read_batches)})
    assert (samples.get_item_name(2), samples.describe_item(3, "row")) == ("c", "obs=d")


def test_pickled_locator_has_no_coordinates():
    axes = Axes(("x",), (2,), {"x": Coordinate.from_values(["x"], ["first", "second"])})
    locator = ValueLocator([("a.nc", axes)], FeatureLayout.from_variables({"u": axes, "v": axes}))
    assert locator.locate(1, 2) == ("a.nc", "x=second, x=first of v")
    assert b"second" not in (payload := pickle.dumps(locator))
    assert pickle.loads(payload).locate(1, 2) == ("a.nc", "x index 1, x index 0 of v")
