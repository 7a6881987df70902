"""Scores, reconstructions and saved models."""

import json
import os
import pickle
from pathlib import Path

import anndata
import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import streampca
from tests import stores
from tests.conftest import REPO_ROOT
from tests.reference import make_counts, make_factor_data

SUFFIXES = (".zarr", ".h5", ".nc", ".npy")
parametrize_array_suffix = pytest.mark.parametrize("suffix", SUFFIXES)
X = make_factor_data(103, 12)
MODEL = streampca.fit(X, 3, scale=True)


def open_output(path):
    return xr.open_zarr(path) if path.suffix == ".zarr" else xr.open_dataset(path, engine="netcdf4")


def read_values(path, name="scores"):
    return np.load(path) if path.suffix == ".npy" else open_output(path)[name].values


@parametrize_array_suffix
@pytest.mark.parametrize("store", ["hdf5", "fortran npy", "dask"])
def test_array_output_has_every_row(suffix, store, large_job, tune):
    tune(zarr_chunk_bytes=200)
    data, scores = stores.SOURCES[store](X), (X - X.mean(0)) / X.std(0, ddof=1) @ MODEL.components.T
    np.testing.assert_allclose(read_values(MODEL.transform(data, out=f"s{suffix}")), scores)
    restored = read_values(
        MODEL.reconstruct(data, out=f"r{suffix}", dtype="float32"), "reconstruction"
    )
    assert restored.dtype == np.float32
    np.testing.assert_allclose(
        restored, scores @ MODEL.components * X.std(0, ddof=1) + X.mean(0), rtol=1e-6
    )
    assert not [name for name in os.listdir() if name.startswith(".")]
    assert streampca.open(f"s{suffix}").shape == (103, 3)


@pytest.mark.parametrize("store", ["hdf5", "fortran npy", "dask"])
def test_out_of_core_input_returns_dask_array(store, large_job):
    data = stores.SOURCES[store](X)
    lazy = MODEL.transform(data)
    assert isinstance(lazy, da.Array)
    np.testing.assert_allclose(lazy, MODEL.transform(X))
    np.testing.assert_allclose(MODEL.inverse_transform(lazy), MODEL.reconstruct(X))
    np.testing.assert_allclose(
        MODEL.reconstruct(data, select_samples="20:45")[3:], MODEL.reconstruct(X[23:45])
    )


@pytest.mark.parametrize("suffix", SUFFIXES[:3])
def test_array_output_keeps_shape_and_labels(suffix, tune):
    tune(zarr_chunk_bytes=70)
    x = make_factor_data(20, 12).reshape(10, 2, 3, 4)
    x[..., 0, 0] = np.nan
    labels = {"time": pd.date_range("2020", periods=10), "member": ["a", "β"], "lat": [5.0, 0, -5]}
    field = xr.DataArray(x, labels, ("time", "member", "lat", "lon"), name="t")
    field[:6].to_netcdf("a.nc"), field[6:].to_netcdf("b.nc")
    model = streampca.fit(
        "?.nc", 11, sample_axes=["time", "member"], feature_multiplier="sqrt-coslat"
    )
    restored = open_output(model.reconstruct(["a.nc", "b.nc"], out=f"restored{suffix}"))
    xr.testing.assert_allclose(restored["t" if suffix == ".nc" else "reconstruction"], field)
    assert [entry["first_row"] for entry in json.loads(restored.streampca)["inputs"]] == [0, 12]
    selected = open_output(model.transform(field, out=f"some{suffix}", select_samples="3:6"))
    assert selected.scores.member.values.tolist() == ["β", "a", "β"]
    assert selected.input_row.values.tolist() == [3, 4, 5]
    assert model.to_xarray().components.sel(lat=5.0).isnull().sum() == 11


def test_reconstruction_undoes_log1p():
    x = make_counts(40, 8).astype(float)
    np.testing.assert_allclose(
        streampca.fit(x, 8, log1p=True, whiten=True).reconstruct(x), x, atol=1e-10
    )


def test_diagnostics_match_reference_and_flag_outlier():
    x = X.copy()
    x[50] += 3 * (-1) ** np.arange(12)
    a = (x - MODEL.mean) / MODEL.std
    scores = a @ MODEL.components.T
    actual = open_output(MODEL.transform(x, out="s.zarr", diagnostics=True))
    np.testing.assert_allclose(
        actual.reconstruction_error, np.square(a - scores @ MODEL.components).sum(1)
    )
    np.testing.assert_allclose(actual.hotelling_t2, (scores**2 / MODEL.explained_variance).sum(1))
    assert MODEL.transform(x, diagnostics=True)[:, -2].argmax() == 50


def test_output_dtype_overflow_raises():
    with pytest.raises(streampca.OptionError, match="range of float16"):
        streampca.fit(X * 1e6, 2).transform(X * 1e6, out="deep/s.npy", dtype="float16")
    assert not os.listdir()


@parametrize_array_suffix
def test_overwrite_rejects_foreign_files_and_inputs(suffix):
    path = MODEL.transform(X, out=f"s{suffix}")
    with pytest.raises(streampca.OutputError, match="overwrite"):
        MODEL.transform(X[:5], out=path)
    assert len(read_values(MODEL.transform(X[:5], out=path, overwrite=True))) == 5
    foreign_path = {".zarr": stores.write_zarr_array, ".npy": stores.write_npy}.get(
        suffix, stores.write_hdf5
    )(X, f"foreign{suffix}")
    os.symlink(foreign_path, f"link{suffix}")
    for data, out in [
        (X, foreign_path),
        (foreign_path, foreign_path),
        (foreign_path, f"link{suffix}"),
    ]:
        with pytest.raises(streampca.OutputError):
            MODEL.transform(data, out=out, overwrite=True)
    with pytest.raises(streampca.OutputError, match="would change the input"):
        streampca.fit(path, 1).transform(path, out=path, overwrite=True)
    assert streampca.open(foreign_path).shape == X.shape


def test_overwrite_rejects_modified_output_and_model():
    Path(MODEL.transform(X, out="s.zarr"), "notes.txt").write_text("user data")
    with h5py.File(MODEL.transform(X, out="s.h5"), "a") as file:
        file["clusters"] = [1, 2]
    for out in ("s.zarr", "s.h5", MODEL.save("model.zarr")):
        with pytest.raises(streampca.OutputError, match="did not write"):
            MODEL.transform(X, out=out, overwrite=True)


def test_to_affine_and_to_anndata_match_transform():
    matrix, offset = (
        model := streampca.fit(X, 3, scale=True, whiten=True, select_features="2:")
    ).to_affine()
    np.testing.assert_allclose(X @ matrix + offset, model.transform(X))
    with pytest.raises(streampca.OptionError, match="log1p"):
        streampca.fit(X, 3, log1p=True).to_affine()
    stores.make_anndata(X).write_h5ad("x.h5ad")
    cells = anndata.read_h5ad("x.h5ad", backed="r")
    with pytest.warns(UserWarning, match="nothing was written to x.h5ad"):
        streampca.fit("x.h5ad", 3, scale=True).to_anndata(cells)
    np.testing.assert_allclose(cells.obsm["X_pca"], MODEL.transform(X))
    np.testing.assert_allclose(cells.varm["PCs"], MODEL.components.T)
    np.testing.assert_allclose(cells.uns["pca"]["variance_ratio"], MODEL.explained_variance_ratio)


def make_data_with_missing_values():
    x = (np.arange(240.0).reshape(20, 3, 4) ** 2 % 23).astype("f4")
    x[:, 0, 0] = x[3, 1, 1] = np.nan
    return xr.DataArray(x, {"lat": [-30.0, 0, 30], "mean": list("abcd")}, ("time", "lat", "mean"))


PREPROCESSING_OPTIONS = {
    "missing": "mean", "log1p": True, "normalize_total": "median", "scale": True, "clip": 1.5,
    "whiten": True, "feature_multiplier": "sqrt-coslat",
}  # fmt: skip


def test_save_and_pickle_round_trip():
    model = streampca.fit(data := make_data_with_missing_values(), 3, **PREPROCESSING_OPTIONS)
    for copy in (streampca.load(model.save("m.zarr")), pickle.loads(pickle.dumps(model))):
        assert json.dumps(copy.summary()) == json.dumps(model.summary())
        xr.testing.assert_identical(copy.to_xarray(), model.to_xarray())
        np.testing.assert_array_equal(copy.transform(data), model.transform(data))
    np.testing.assert_array_equal(
        xr.open_zarr("m.zarr").components.values.reshape(3, -1), model.components
    )
    with pytest.raises(streampca.OutputError, match="overwrite"):
        model.save("m.zarr")


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_released_model_formats_load_with_same_results(name):
    expected = json.loads((REPO_ROOT / f"tests/models/{name}.json").read_text())
    model = streampca.load(REPO_ROOT / f"tests/models/{name}.zarr")
    np.testing.assert_array_equal(model.explained_variance, expected["explained_variance"])
    np.testing.assert_allclose(
        model.transform(make_data_with_missing_values()), expected["scores"], atol=1e-6
    )
    updatable = streampca.load(REPO_ROOT / f"tests/models/{name}-updatable.zarr")
    x = make_data_with_missing_values().values[:, 2]
    np.testing.assert_allclose(
        updatable.update(x[10:]).explained_variance, streampca.fit(x, 2).explained_variance
    )


def test_load_rejects_corrupted_or_newer_model():
    path = MODEL.save("m.zarr")
    for file in sorted(file for file in path.rglob("*") if file.is_file() and file.name[0] != "."):
        if "ratio" in file.parent.name:  # only there for xarray
            continue
        original = file.read_bytes()
        for corrupted in (bytes([original[0] ^ 1]) + original[1:], original[:-1]):
            file.write_bytes(corrupted)
            with pytest.raises(streampca.InputError, match=r"m\.zarr"):
                streampca.load(path)
        file.write_bytes(original)
    group = zarr.open_group(path, mode="r+")
    record = json.loads(group.attrs["streampca"])
    for change, message in [
        ({"format": 4}, "upgrade"),
        ({"model": {**record["model"], "whiten": True}}, "damaged"),
    ]:
        group.attrs["streampca"] = json.dumps(record | change)
        with pytest.raises(streampca.InputError, match=message):
            streampca.load(path)


def test_sample_axis_named_component_gets_distinct_name():
    data = xr.DataArray(X[:3], {"component": [0, 1, 2]}, ("component", "feature"))
    scores = MODEL.transform(data, labelled=True)
    assert scores.dims == ("component_", "component")
