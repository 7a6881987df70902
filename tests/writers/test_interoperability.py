"""Attributes, georeferencing and nullable columns, as other tools read them."""

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import streampca
from tests.reference import make_factor_data


def write_scene():
    mapping = {"grid_mapping_name": "transverse_mercator", "GeoTransform": "0 20 0 0 0 -20"}
    attrs = {"grid_mapping": "crs", "units": "°C", "comment": ""}
    xr.Dataset(
        {"band_data": (("band", "y", "x"), make_factor_data(6, 20).reshape(6, 4, 5), attrs)},
        {"y": -20.0 * np.arange(4), "x": 20.0 * np.arange(5), "crs": ((), 0, mapping)},
    ).to_netcdf("scene.nc")
    return "scene.nc"


def test_netcdf_text_attributes_have_fixed_length():
    model = streampca.fit(write_scene(), 2, sample_axes="band")
    path = model.reconstruct("scene.nc", out="out.nc")
    with h5py.File(path) as file:
        for item in (file, *file.values()):
            assert not any(isinstance(value, str) for value in item.attrs.values())
    actual = xr.load_dataset(path, engine="netcdf4")
    assert actual.Conventions.startswith("CF-")
    assert (actual.band_data.units, actual.band_data.comment) == ("°C", "")


def test_netcdf_record_may_exceed_64_kib():
    paths = [f"{'x' * 200}{index}.npy" for index in range(300)]
    for path, row in zip(paths, make_factor_data(300, 4), strict=True):
        np.save(path, row[None])
    model = streampca.fit(make_factor_data(300, 4), 2)
    for _ in range(2):
        model.transform(paths, out="scores.nc", overwrite=True)
    assert len(xr.load_dataset("scores.nc", engine="netcdf4").streampca) > 1 << 16


@pytest.mark.parametrize("suffix", [".nc", ".h5", ".zarr"])
def test_pixel_scores_keep_the_grid_mapping(suffix):
    model = streampca.fit(write_scene(), 2, sample_axes="y,x")
    for select, has_transform in ((None, True), ({"x": slice(20, 60)}, False)):
        path = model.transform("scene.nc", out=f"scores{suffix}", select=select, overwrite=True)
        for scores in (
            xr.load_dataarray(path),
            model.transform("scene.nc", select=select, labelled=True),
        ):
            mapping = scores[scores.grid_mapping].attrs
            assert mapping["grid_mapping_name"] == "transverse_mercator"
            assert ("GeoTransform" in mapping) == has_transform


def test_scores_without_map_axes_have_no_grid_mapping():
    model = streampca.fit(write_scene(), 2, sample_axes="band")
    assert "crs" not in xr.load_dataset(model.transform("scene.nc", out="scores.nc"))


@pytest.mark.parametrize("in_memory", [False, True])
def test_h5ad_keeps_nullable_columns(in_memory):
    columns = {
        "integer": pd.array([2**60 + 1, None, 3, 4], "Int64"),
        "boolean": pd.array([True, None, False, True], "boolean"),
        "string": pd.array(["nan", None, "b", "c"], "string"),
        "repeated": pd.array(["a", None, "a", "nan"], "string"),
    }
    frames = [pd.DataFrame(columns, index=list("pqrs")), pd.DataFrame(index=list("tu"))]
    inputs = [anndata.AnnData(make_factor_data(len(frame), 3), frame) for frame in frames]
    if not in_memory:
        with anndata.settings.override(allow_write_nullable_strings=True):
            for name, cells in zip("ab", inputs, strict=True):
                cells.write_h5ad(f"{name}.h5ad", convert_strings_to_categoricals=False)
        inputs = ["a.h5ad", "b.h5ad"]
    model = streampca.fit(inputs, 2)
    for _ in range(2):
        path = model.transform(inputs, out="scores.h5ad", select_samples="0:5", overwrite=True)
    actual, expected = anndata.read_h5ad(path).obs, pd.concat(frames)[:5]
    actual["repeated"] = actual["repeated"].astype("string")
    for name in columns:
        pd.testing.assert_extension_array_equal(actual[name].array, expected[name].array)
