"""Outputs of a model of several variables."""

import shutil
import subprocess

import anndata
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import streampca
from tests.local_cluster import start_local_cluster
from tests.reference import make_factor_data

MATRIX = make_factor_data(30, 59)
LATITUDES = np.array([-30.0, 0, 30, 60])
COLUMN_RANGES = {"u": slice(0, 20), "t": slice(20, 44), "v": slice(44, 59)}
TIME = {"time": pd.date_range("2000", periods=30, freq="MS")}
LAT = {"lat": ("lat", LATITUDES, {"units": "degrees_north"})}
LON = {"lon": ("lon", np.arange(5) * 10.0, {"units": "degrees_east"})}


def make_field(name, coordinates, units):
    template = xr.Dataset(coords=coordinates)
    shape = [template.sizes[dim] for dim in coordinates]
    values = MATRIX[:, COLUMN_RANGES[name]].reshape(shape)
    return xr.DataArray(values, template.coords, list(coordinates), name, {"units": units})


# `t` shares `lat` with `u`, and `v` shares `lon`. Their other axes differ under the same names.
FIELDS = {
    "u": make_field("u", TIME | LAT | LON, "m/s"),
    "t": make_field("t", TIME | {"level": [850, 500]} | LAT | {"lon": [1.0, 2, 3]}, "K"),
    "v": make_field("v", TIME | {"lat": LATITUDES[:3] + 15} | LON, "knot"),
}
OUTPUT_DIMS = {"u": ("lat", "lon"), "t": ("level", "lat", "lon_t"), "v": ("lat_v", "lon")}
PATHS = [f"{name}.nc" for name in FIELDS]
CENTERED = MATRIX - MATRIX.mean(axis=0)
BASIS = np.linalg.svd(CENTERED, full_matrices=False)[2][:3]
RECONSTRUCTION = MATRIX.mean(axis=0) + CENTERED @ BASIS.T @ BASIS


@pytest.fixture
def model():
    for name, field in FIELDS.items():
        field.to_netcdf(f"{name}.nc")
    model = streampca.fit(PATHS, 3, concat="features", tol=1e-10)
    model.save("model.zarr")
    return model


def load_dataset(path):
    return xr.load_dataset(path, engine="zarr" if path.endswith(".zarr") else "netcdf4")


def assert_reconstructed(actual):
    assert set(actual.data_vars) == set(FIELDS)
    for name, field in FIELDS.items():
        assert actual[name].dims == ("time", *OUTPUT_DIMS[name])
        assert actual[name].attrs == field.attrs
        expected = RECONSTRUCTION[:, COLUMN_RANGES[name]].reshape(field.shape)
        np.testing.assert_allclose(actual[name], expected, atol=1e-8)
        for output_dim, dim in zip(actual[name].dims, field.dims, strict=True):
            np.testing.assert_array_equal(actual[output_dim], field[dim])


def test_to_xarray_puts_each_variable_on_its_grid(model):
    maps = model.to_xarray()
    for name, field in FIELDS.items():
        assert maps[f"components_{name}"].dims == ("component", *OUTPUT_DIMS[name])
        assert maps[f"mean_{name}"].units == maps[f"regression_{name}"].units == field.units
        np.testing.assert_allclose(maps[f"mean_{name}"], field.mean("time"))
        actual = maps[f"components_{name}"].values.reshape(3, -1)
        np.testing.assert_allclose(abs(actual), abs(BASIS[:, COLUMN_RANGES[name]]), atol=1e-8)
        expected = np.corrcoef(CENTERED @ model.components[0], MATRIX.T)[0, 1:]
        actual = maps[f"correlation_{name}"].values[0].ravel()
        np.testing.assert_allclose(actual, expected[COLUMN_RANGES[name]], atol=1e-8)
    assert "units" not in maps.explained_variance.attrs


@pytest.mark.parametrize("suffix", [".nc", ".h5", ".zarr"])
def test_array_outputs_have_one_array_for_each_variable(model, shell, suffix):
    for _ in range(2):
        shell("export", "model.zarr", "-o", f"maps{suffix}", "--overwrite")
        model.reconstruct(PATHS, out=f"fields{suffix}", overwrite=True)
    xr.testing.assert_equal(load_dataset(f"maps{suffix}"), model.to_xarray())
    assert_reconstructed(load_dataset(f"fields{suffix}"))
    scores = load_dataset(str(model.transform(PATHS, out=f"scores{suffix}"))).scores
    np.testing.assert_allclose(scores, CENTERED @ model.components.T, atol=1e-8)
    np.testing.assert_array_equal(scores.time, TIME["time"])


def test_returned_and_npy_reconstructions(model):
    assert_reconstructed(model.reconstruct(PATHS, labelled=True))
    assert_reconstructed(model.reconstruct(list(FIELDS.values()), labelled=True))
    np.testing.assert_allclose(model.reconstruct(PATHS), RECONSTRUCTION, atol=1e-8)
    np.testing.assert_allclose(
        np.load(model.reconstruct(PATHS, "x.npy")), RECONSTRUCTION, atol=1e-8
    )
    from_matrix = model.reconstruct(MATRIX, labelled=True)
    assert from_matrix.t.units == "K" and from_matrix.t.dims[1:] == OUTPUT_DIMS["t"]


@pytest.mark.parametrize(("suffix", "read"), [(".csv", pd.read_csv), (".parquet", pd.read_parquet)])
def test_tables_have_a_variable_column(model, shell, suffix, read):
    shell("export", "model.zarr", "-o", f"loadings{suffix}")
    table = read(f"loadings{suffix}")
    assert list(table) == ["variable", "lat", "lon", "level", "PC1", "PC2", "PC3"]
    expected = pd.concat(
        field[0].drop_vars("time").to_dataframe().reset_index().assign(variable=name)
        for name, field in FIELDS.items()
    )
    for name in ("variable", "lat", "lon", "level"):
        np.testing.assert_array_equal(table[name], expected[name])
    np.testing.assert_allclose(table.PC2, model.components[1])
    scores = read(model.transform(PATHS, out=f"scores{suffix}"))
    assert list(scores) == ["time", "PC1", "PC2", "PC3"]
    np.testing.assert_allclose(scores.PC1, CENTERED @ model.components[0], atol=1e-8)


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_h5ad_keeps_the_var_columns_of_each_variable():
    obs = pd.DataFrame({"donor": list("ab") * 15}, index=[f"c{i}" for i in range(30)])
    var = pd.DataFrame({"chromosome": list("11X"), "clone": pd.array([7, None, 8])}, list("pqr"))
    extras = {"layers": {"spliced": MATRIX[:, 3:6]}, "obsm": {"adt": MATRIX[:, 6:8]}}
    anndata.AnnData(MATRIX[:, :3], obs, var, **extras).write_h5ad("cells.h5ad")
    model = streampca.fit("cells.h5ad", 2, dataset="X,layers/spliced")
    actual = anndata.read_h5ad(model.transform("cells.h5ad", out="layers.h5ad"))
    assert list(actual.var_names) == list("pqrpqr") and list(actual.obs.donor) == list(obs.donor)
    model = streampca.fit("cells.h5ad", 2, dataset="X,obsm/adt")
    actual = anndata.read_h5ad(model.transform("cells.h5ad", out="scores.h5ad"))
    assert list(actual.var.variable) == ["X"] * 3 + ["obsm/adt"] * 2
    assert actual.var.chromosome.isna().tolist() == [False] * 3 + [True] * 2
    assert actual.var.clone.isna().tolist() == [False, True, False, True, True]
    np.testing.assert_allclose(actual.varm["PCs"], model.components.T)


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_scalar_coordinates_mappings_and_bounds_stay_with_their_variable(suffix):
    for index, name in enumerate("uv"):
        data = FIELDS[name].assign_attrs(grid_mapping="crs").to_dataset()
        data["crs"] = ((), 0, {"earth_radius": np.float64(6e6 + index)})
        data["lat_bnds"] = (("lat", "bnds"), data.lat.values[:, None] + [-1, 1])
        data.coords["lat"] = data.lat.assign_attrs(bounds="lat_bnds")
        data.assign_coords(height=2.0 + 8 * index).to_netcdf(f"{name}.nc")
    model = streampca.fit("?.nc", 2, concat="features")
    for _ in range(2):
        path = model.reconstruct("?.nc", out=f"fields{suffix}", overwrite=True)
    actual = xr.load_dataset(path, decode_coords=False)
    for index, name in enumerate("uv"):
        assert actual[actual[name].grid_mapping].earth_radius == 6e6 + index
        assert actual[actual[name].coordinates] == 2 + 8 * index
        latitudes = actual[actual[name].dims[1]]
        np.testing.assert_array_equal(actual[latitudes.bounds][:, 1], FIELDS[name].lat + 1)


@pytest.mark.skipif(not shutil.which("cdo"), reason="cdo is not installed")
def test_cdo_reads_every_map_including_those_with_levels(model, shell):
    shell("export", "model.zarr", "-o", "maps.nc")
    for name in FIELDS:
        command = ["cdo", "-s", "outputf,%.12g", f"-selname,components_{name}", "maps.nc"]
        actual = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
        expected = model.components[:, COLUMN_RANGES[name]].ravel()
        np.testing.assert_allclose(np.array(actual, float), expected, atol=1e-9)
    xr.load_dataset("maps.nc").to_netcdf("copy.nc")


def test_cluster_workers_write_each_variable(model, large_job):
    with start_local_cluster() as client:
        for path in ("fields.nc", "fields.zarr"):
            model.reconstruct(PATHS, out=path, scheduler=client)
            assert_reconstructed(load_dataset(path))
