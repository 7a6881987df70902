"""xarray and CDO read a NetCDF reconstruction as they read its input."""

import shutil
import subprocess

import numpy as np
import pytest
import xarray as xr

import streampca
from tests.reference import make_factor_data

needs_cdo = pytest.mark.skipif(not shutil.which("cdo"), reason="cdo is not installed")
ATTRS = {"units": "K", "long_name": "sea surface temperature", "cell_methods": "time: mean"}


def make_sst_dataset(*, curvilinear=False):
    values = 290 + make_factor_data(24, 12).reshape(24, 3, 4)
    values[:, 0, 0] = np.nan
    edges = xr.date_range("2001-01-01", periods=25, freq="MS", calendar="360_day").values
    data = xr.Dataset({"time_bnds": (("time", "bnds"), np.stack([edges[:-1], edges[1:]], 1))})
    data.coords["time"] = ("time", edges[:-1], {"bounds": "time_bnds"})
    data.coords["depth"] = ((), 0.5, {"units": "m", "positive": "down", "axis": "Z"})
    lat, lon = np.array([-40.0, 0, 30]), np.array([10.0, 100, 190, 280])
    dims, attrs = ("lat", "lon"), ATTRS
    if curvilinear:
        dims, attrs = ("y", "x"), ATTRS | {"grid_mapping": "crs"}
        data["crs"] = ((), 0, {"grid_mapping_name": "latitude_longitude", "earth_radius": 6371e3})
        lat, lon = lat[:, None] + np.arange(4), lon + np.arange(3)[:, None]
    for name, centers, units, corners in (
        ("lat", lat, "degrees_north", [-3, -3, 9, 9]),
        ("lon", lon, "degrees_east", [-5, 7, 7, -5]),
    ):
        coordinate_dims, corner_dim = (dims, "vertex") if curvilinear else ((name,), "bnds")
        corners = corners if curvilinear else sorted(set(corners))
        data.coords[name] = (coordinate_dims, centers, {"units": units, "bounds": f"{name}_bnds"})
        data[f"{name}_bnds"] = ((*coordinate_dims, corner_dim), centers[..., None] + corners)
    data["sst"] = (("time", *dims), values, attrs)
    return data


def write_reconstruction(data, file_format="NETCDF4"):
    """Reconstruct `data` from two packed files with different time epochs."""
    packing = {"dtype": "i4", "scale_factor": 1e-6, "add_offset": 290.0, "_FillValue": -(2**31) + 1}
    for year in (2001, 2002):
        encoding = {"sst": packing, "time": {"units": f"days since {year}-01-01", "dtype": "f8"}}
        data.sel(time=str(year)).to_netcdf(f"{year}.nc", format=file_format, encoding=encoding)
    return streampca.fit("200?.nc", 11).reconstruct("200?.nc", out="out.nc")


@pytest.mark.parametrize("file_format", ["NETCDF4", "NETCDF3_CLASSIC"])
@pytest.mark.parametrize("curvilinear", [False, True])
def test_reconstruction_matches_input_in_xarray(curvilinear, file_format, tune):
    tune(max_batch_label_count=5)
    data = make_sst_dataset(curvilinear=curvilinear)
    actual = xr.load_dataset(write_reconstruction(data, file_format))
    xr.testing.assert_allclose(actual, data, atol=1e-5)
    assert np.isnan(actual.sst.encoding["_FillValue"]) and actual.time.dt.calendar == "360_day"
    for name in data.variables:
        assert actual[name].attrs == data[name].attrs
    model = streampca.fit(data, 11, dataset="sst")
    path = model.reconstruct(data, out="out.nc", select_samples="3:9", overwrite=True)
    expected = data.drop_vars("time_bnds").isel(time=slice(3, 9))
    xr.testing.assert_allclose(xr.load_dataset(path).drop_vars("input_row"), expected)


def test_selection_applies_to_bounds_and_levels():
    data = make_sst_dataset().drop_vars("depth")
    data["sst"] = data.sst.expand_dims(level=[500.0, 850], axis=1)
    data.to_netcdf("x.nc", encoding={"time": {"units": "days since 2000-01-01"}})
    model = streampca.fit("x.nc", 2, select={"level": 850, "lon": slice(-100, 20)})
    actual = xr.load_dataset(model.reconstruct("x.nc", out="out.nc", select={"time": "2002"}))
    assert actual.sst.dims == ("time", "lat", "lon") and actual.sst.level == 850
    assert actual.lon_bnds.values.tolist() == [[-85, -73], [5, 17]]
    np.testing.assert_array_equal(actual.time_bnds, data.time_bnds[12:])


@needs_cdo
@pytest.mark.parametrize("curvilinear", [False, True])
def test_reconstruction_matches_input_in_cdo(curvilinear, shell):
    def run_cdo(arguments):
        process = subprocess.run(["cdo", "-s", *arguments.split()], capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return process.stdout.replace('coordinates = "depth"\n', "")  # xarray gives it to crs too

    write_reconstruction(make_sst_dataset(curvilinear=curvilinear))
    run_cdo("-b F64 mergetime 2001.nc 2002.nc in.nc")
    for operator in ("griddes", "showname", "showunit", "showtimestamp", "showlevel"):
        assert run_cdo(f"{operator} out.nc") == run_cdo(f"{operator} in.nc")
    actual, expected_means = (
        run_cdo(f"outputf,%.6f -fldmean {name}.nc").split() for name in ("out", "in")
    )
    np.testing.assert_allclose(
        np.array(actual, float), np.array(expected_means, float), equal_nan=False
    )
    shell("fit", "in.nc", "-k", 2, "-o", "run", "--scores", "pcs.nc")
    shell("export", "run", "-o", "eofs.nc")
    assert run_cdo("showtimestamp pcs.nc") == run_cdo("showtimestamp in.nc")
    assert "nan" not in run_cdo("outputf,%g -fldmean -selname,components eofs.nc")


def test_transform_accepts_single_map(shell):
    data = make_sst_dataset().sst
    model = streampca.fit(data, 11)
    model.save("model.zarr")
    single_map, expected = data.isel(time=5), model.transform(data)[5]
    single_map.to_netcdf("one.nc")
    for source in (single_map, single_map.chunk(), "one.nc", single_map.values):
        np.testing.assert_allclose(model.transform(source, dtype="float64"), expected, strict=True)
    assert model.transform(single_map, labelled=True).dims == ("component",)
    np.testing.assert_allclose(model.reconstruct(single_map), single_map)
    shell("transform", "model.zarr", "one.nc", "-o", "s.npy")
    np.testing.assert_allclose(np.load("s.npy"), [expected])
    assert model.evaluate(single_map).n_samples == 1
