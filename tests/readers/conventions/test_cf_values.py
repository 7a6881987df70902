"""CF variables are decoded as netCDF4 decodes them, and xarray objects as xarray returns them."""

import os
import warnings

import anndata
import dask.array
import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import streampca
from streampca.basics import BufferPool

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SHAPE = (9, 7)
CLASSIC_TYPES = ["i1", "i2", "i4", "f4", "f8"]
TYPES = [*CLASSIC_TYPES, "u1", "u2", "u4", "i8", "u8"]
FORMATS = {"NETCDF3_CLASSIC": CLASSIC_TYPES, "NETCDF3_64BIT_DATA": TYPES, "NETCDF4": TYPES}


def read_values(data, **options):
    source = streampca.open(data, **options).source
    with BufferPool() as buffer_pool:
        return np.array(source.read(*(slice(0, n) for n in source.shape), buffer_pool), float)


def get_variables(data, **options):
    return streampca.open(data, **options).selected_inputs[0].catalog.variables


def write_netcdf(path, raw, attrs, file_format="NETCDF4"):
    """Write `raw` with `attrs`, and leave its last row unwritten."""
    attrs = dict(attrs)
    with netCDF4.Dataset(path, "w", format=file_format) as file:
        file.createDimension("time", len(raw)), file.createDimension("station", raw.shape[1])
        fill = attrs.pop("_FillValue", None)
        variable = file.createVariable("x", raw.dtype, ("time", "station"), fill_value=fill)
        variable.set_auto_maskandscale(False)
        variable.setncatts(attrs)
        variable[:-1] = raw[:-1]
    return path


def read_with_netcdf4(path):
    with netCDF4.Dataset(path) as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the attributes that it does not use
        return file["x"][:].astype(float).filled(np.nan)


@st.composite
def draw_encoded_variable(draw, types):
    """Draw raw values, and any combination of the attributes that netCDF4 applies."""
    dtype = np.dtype(draw(st.sampled_from(types)))
    raw = np.arange(np.prod(SHAPE)).reshape(SHAPE) - (0 if dtype.kind == "u" else 30)
    stored = st.sampled_from(raw.ravel().tolist()).map(dtype.type)
    # Limits of another type are used only if the variable's dtype represents them exactly.
    limit = stored | stored.map(np.float64) | stored.map(lambda n: np.float64(n) + 0.1)
    real = st.sampled_from([np.float32, np.float64])
    choices = {
        "_FillValue": stored,
        "missing_value": stored | st.lists(stored, min_size=2, max_size=3).map(np.array),
        "valid_range": st.lists(limit, min_size=2, max_size=3).map(np.sort),
        "valid_min": limit,
        "valid_max": limit,
        "scale_factor": st.builds(lambda t, n: t(n), real, st.sampled_from([1, -0.01, 2.5])),
        "add_offset": st.builds(lambda t, n: t(n), real, st.sampled_from([0, 273.15])),
        "_Unsigned": st.sampled_from(["true", "True", "TRUE"]),
    }
    return raw.astype(dtype), draw(st.fixed_dictionaries({}, optional=choices))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=2e-7, atol=1e-6)


@pytest.mark.parametrize("file_format", FORMATS)
@settings(max_examples=80, deadline=None)
@given(data=st.data())
def test_netcdf_is_decoded_as_netcdf4_does(file_format, data):
    path = write_netcdf(
        "x.nc", *data.draw(draw_encoded_variable(FORMATS[file_format])), file_format
    )
    assert_close(read_values(path), read_with_netcdf4(path))


@settings(max_examples=60, deadline=None)
@given(case=draw_encoded_variable(TYPES))
def test_nczarr_is_decoded_as_netcdf4_does(case):
    raw, attrs = case
    attrs.pop("_Unsigned", None)  # NCZarr writes it without quotes, and cannot read it back
    url = write_netcdf(f"file://{os.getcwd()}/x.zarr#mode=nczarr,file", raw, attrs)
    assert_close(read_values("x.zarr"), read_with_netcdf4(url))


def test_nczarr_nan_fill_and_character_labels_are_decoded():
    url = f"file://{os.getcwd()}/x.zarr#mode=nczarr,file"
    with netCDF4.Dataset(url, "w") as file:
        for name, size in {"time": 9, "station": 7, "letters": 2}.items():
            file.createDimension(name, size)
        file.createVariable("x", "f4", ("time", "station"), fill_value=np.nan)[:-1] = RAW[:-1]
        names = np.array([f"s{index}" for index in range(7)], "S")
        characters = names.view("S1").reshape(7, 2)
        file.createVariable("station", "S1", ("station", "letters"))[:] = characters
    assert_close(read_values("x.zarr"), read_with_netcdf4(url))
    assert (
        streampca.open("x.zarr").features.load_item_labels().tolist() == names.astype(str).tolist()
    )


@pytest.mark.parametrize("version", [2, 3])
@settings(max_examples=25, deadline=None)
@given(case=draw_encoded_variable(["i2", "u2", "f4", "f8"]))
def test_xarrays_zarr_is_decoded_as_its_netcdf_is(version, case):
    raw, attrs = case
    attrs = {"_FillValue": raw[0, 0], **attrs}  # Zarr has no default fill
    path = write_netcdf("x.nc", raw, attrs)
    undecoded = xr.load_dataset(path, mask_and_scale=False)
    undecoded.to_zarr("x.zarr", mode="w", zarr_format=version, consolidated=False)
    # JSON turns a float32 scale into a float64 one.
    np.testing.assert_allclose(read_values("x.zarr"), read_with_netcdf4(path), rtol=1e-6, atol=1e-4)


@pytest.mark.filterwarnings("ignore::xarray.SerializationWarning")
@settings(max_examples=40, deadline=None)
@given(case=draw_encoded_variable(CLASSIC_TYPES))
def test_xarray_object_values_match_xarray(case):
    raw, attrs = case
    attrs = {"_FillValue": raw[0, 0], **attrs}
    attrs.pop("_Unsigned", None)
    visible = xr.load_dataset(write_netcdf("x.nc", raw, attrs)).x
    np.testing.assert_array_equal(read_values(visible), visible.values)
    undecoded = xr.load_dataset("x.nc", mask_and_scale=False).x
    np.testing.assert_allclose(read_values(undecoded), visible.values, rtol=1e-6, atol=1e-4)
    has_range = any(name.startswith("valid") for name in attrs)
    assert bool(streampca.open(visible).describe_reading().notes) == has_range


RAW = np.arange(np.prod(SHAPE)).reshape(SHAPE)


@pytest.mark.parametrize(
    ("dtype", "attrs", "expected"),
    [
        ("i2", {"scale_factor": np.int16(1000), "add_offset": np.int8(1)}, RAW * 1000 + 1),
        ("i2", {"scale_factor": "0.5"}, RAW / 2),
        ("i2", {"scale_factor": "none", "add_offset": 1.0}, RAW),
        ("f4", {"missing_value": "3"}, np.where(RAW == 3, np.nan, RAW)),
        ("f4", {"missing_value": "n/a", "valid_range": "any"}, RAW),
    ],
)
def test_attributes_with_nonstandard_types_are_decoded(dtype, attrs, expected):
    assert_close(read_values(write_netcdf("x.nc", RAW.astype(dtype), attrs))[:-1], expected[:-1])


def test_valid_range_in_ambiguous_units_is_noted():
    attrs = {"scale_factor": 0.1, "valid_range": np.float32([0, 40])}
    (note,) = streampca.open(write_netcdf("x.nc", RAW.astype("i2"), attrs)).describe_reading().notes
    assert "before unpacking" in note


@pytest.mark.parametrize("dtype", ["i2", "f4", "f8"])
def test_nczarr_attributes_have_their_declared_types(dtype):
    attrs = {"scale_factor": np.float32(0.1), "valid_range": np.array([2.1, 50.1]).astype(dtype)}
    url = write_netcdf(f"file://{os.getcwd()}/x.zarr#mode=nczarr,file", RAW.astype(dtype), attrs)
    np.testing.assert_array_equal(read_values("x.zarr"), read_with_netcdf4(url))


def test_quantity_units_and_grid_variables_are_identified():
    attrs = {"units": "K ", "grid_mapping": "crs: lat"}
    field = xr.Dataset(
        {"sst": (("time", "lat"), RAW * 1.0, attrs), "edges": (("lat", "side"), np.ones((7, 2)))},
        {"lat": ("lat", np.arange(7.0), {"bounds": "edges"})},
    ).assign(crs=0)
    field.to_netcdf("x.nc"), field.to_zarr("x.zarr", consolidated=False)
    for data in (field, "x.nc", "x.zarr", xr.load_dataset("x.nc", decode_coords="all")):
        reading = streampca.open(data).describe_reading()
        assert (reading.dataset, reading.quantity, reading.units) == ("sst", "sst", "K")
        assert {name for name, v in get_variables(data).items() if v.internal} == {"edges", "crs"}
    with h5py.File("plain.h5", "w") as file:
        file["train"] = RAW
    output = streampca.fit("x.nc", 2).reconstruct("x.nc", out="r.zarr")
    xr.DataArray(RAW).to_netcdf("unnamed.nc")
    unnamed = ("plain.h5", "unnamed.nc", xr.DataArray(dask.array.ones(SHAPE)))
    for data in (*unnamed, xr.open_zarr(output).reconstruction):
        assert streampca.open(data).describe_reading().quantity == ""
    assert streampca.open(output, dataset="reconstruction").describe_reading().quantity == ""


def test_anndata_auxiliary_arrays_are_internal():
    obs = pd.DataFrame(index=list("abcdefghi")).assign(
        kind=pd.Categorical(list("aabbccaab")),
        count=pd.array([*range(8), None], "Int64"),
        text=pd.array([*"abcdefgh", None], "string"),
    )
    cells = anndata.AnnData(RAW * 1.0, obs, uns={"pca": {"variance": np.ones(3)}})
    cells.obsp["distances"], cells.varp["links"] = scipy.sparse.eye(9, format="csr"), np.eye(7)
    cells.obsm["X_umap"], cells.obsm["table"] = np.ones((9, 2)), obs[["kind"]]
    with anndata.settings.override(allow_write_nullable_strings=True):
        cells.write_h5ad("x.h5ad", convert_strings_to_categoricals=False)
    visible = {name for name, variable in get_variables("x.h5ad").items() if not variable.internal}
    assert visible == {"X", "obs/count", "obsm/X_umap"}
