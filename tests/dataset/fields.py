"""Two variables on different grids, and writers that split them into files."""

import numpy as np
import pandas as pd
import xarray as xr

from tests.reference import make_factor_data

X = make_factor_data(48, 47)
LATITUDES = np.array([-30.0, 0, 30, 60])
FIELDS = xr.Dataset(
    {
        "u": (("time", "lat", "lon"), X[:, :20].reshape(48, 4, 5), {"units": "m/s"}),
        "t": (("time", "level", "lat", "x"), X[:, 20:44].reshape(48, 2, 4, 3), {"units": "K"}),
    },
    {
        "time": pd.date_range("2000", periods=48, freq="MS"),
        "lat": LATITUDES,
        "lon": np.arange(5) * 10.0,
        "level": [850, 500],
    },
)
MATRIX = X[:, :44]


def write_by_period():
    FIELDS.isel(time=slice(20)).to_netcdf("ut_1.nc")
    FIELDS.isel(time=slice(20, None)).to_netcdf("ut_2.nc")
    return "ut_*.nc", {"dataset": ["u", "t"]}


def write_by_variable():
    FIELDS.u.to_netcdf("a.nc")
    FIELDS.t.isel(time=np.random.default_rng(0).permutation(48)).to_netcdf("b.nc")
    return ["a.nc", "b.nc"], {"concat": "features"}


def write_by_variable_and_period():
    for index, name in enumerate("ut"):
        for start in (0, 24):
            FIELDS[name].isel(time=slice(start, start + 24)).to_netcdf(f"f{index}_{start}.nc")
    return "f*.nc", {"concat": "features"}
