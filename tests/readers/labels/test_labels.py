"""Labels are read, compared and written in batches, and round-trip unchanged."""

import json
import os
import pickle
import zlib

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import streampca
from streampca.estimator import PCA
from streampca.readers.labels import Coordinate, times
from streampca.readers.objects.coordinates import create_coordinate
from tests import stores
from tests.reference import make_factor_data

X = make_factor_data(150, 6)
ROWS = [f"row {i} " + "β" * (i % 7) for i in range(len(X))]
COLUMNS = ["a", "", "γ", "d" * 300, "e", "f"]
SUFFIXES = (".zarr", ".h5", ".nc")


@pytest.fixture(autouse=True)
def use_short_batches(tune):
    tune(max_batch_label_count=11, sampled_label_count=4)


def load_output(path):
    return xr.open_zarr(path) if path.suffix == ".zarr" else xr.load_dataset(path, engine="netcdf4")


@pytest.mark.parametrize("store", stores.LABELED_SOURCES)
def test_text_labels_round_trip_through_outputs_and_model(store):
    columns = [name or "b" for name in COLUMNS]
    row_ranges = (slice(0, 37), slice(37, None))
    data = [
        stores.LABELED_SOURCES[store](X[p], ROWS[p], columns, f"x{p.start}") for p in row_ranges
    ]
    model = streampca.load(streampca.fit(data, 6).save("m.zarr"))
    assert model.feature_names.tolist() == columns
    for suffix in SUFFIXES:
        (restored,) = load_output(model.reconstruct(data, out=f"r{suffix}")).data_vars.values()
        assert [restored[dim].values.tolist() for dim in restored.dims] == [ROWS, columns]
    selected_rows = [3, 36, 37, 38, 149]
    subset = load_output(
        model.transform(data, out="s.h5", select_samples=[ROWS[i] for i in selected_rows])
    )
    assert subset.input_row.values.tolist() == selected_rows
    assert subset[subset.scores.dims[0]].values.tolist() == [ROWS[i] for i in selected_rows]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_labels_of_several_sample_axes_round_trip(suffix):
    dims, grid = ("run", "step", "x"), np.array(ROWS).reshape(10, 15)
    labels = {
        "run": np.arange(10) * 2,
        "step": np.arange(15) / 4,
        "name": (dims[:2], grid),
        "flipped": (dims[1::-1], grid.T),
    }
    field = xr.DataArray(X.reshape(10, 15, 6), labels, dims)
    model = streampca.fit(field, 2, sample_axes=dims[:2])
    full = load_output(model.transform(field, out=f"whole{suffix}"))
    subset = load_output(model.transform(field, out=f"some{suffix}", select_samples="5::7"))
    flat = field.stack(sample=dims[:2]).isel(sample=slice(5, None, 7))
    for name in labels:
        assert full[name].values.tolist() == field[name].values.tolist()
        assert subset[name].values.tolist() == flat[name].values.tolist()


@pytest.mark.parametrize("suffix", SUFFIXES[:2])
def test_concatenated_labels_have_common_dtype(suffix):
    model = streampca.fit(X, 2)
    for case_index, (appended_label, expected) in enumerate(
        [(0.5, [0, 1, 0.5]), ("z", ["0", "1", "z"])]
    ):
        frames = [pd.DataFrame(X[:2]), pd.DataFrame(X[2:3], [appended_label])]
        written = load_output(model.transform(frames, out=f"s{case_index}{suffix}"))
        assert written["sample"].values.tolist() == expected


DAYS = pd.date_range("2020-03-01", periods=40)


@pytest.mark.parametrize(
    "dates",
    [
        DAYS,
        DAYS.insert(35, DAYS[34] + pd.Timedelta("90s")),
        DAYS.as_unit("ns").insert(35, DAYS[34] + pd.Timedelta("1ns")),
        pd.DatetimeIndex([pd.NaT] * 20).append(DAYS),
        (DAYS - DAYS[0]).insert(30, pd.Timedelta("1h")),
        xr.date_range("2000", periods=30, calendar="noleap").append(
            xr.date_range("2001", periods=3, freq="6h", calendar="noleap")
        ),
    ],
    ids=["days", "seconds", "nanoseconds", "missing", "durations", "noleap"],
)
def test_batched_time_encoding_matches_xarray(dates):
    expected = xr.conventions.encode_cf_variable(xr.Variable("time", np.asarray(dates)))
    actual = pickle.loads(pickle.dumps(create_coordinate(["time"], dates)))
    assert dict(actual.attrs) == expected.attrs
    np.testing.assert_array_equal(actual.values, expected.values, strict=True)


def test_fit_does_not_read_unused_sample_labels(monkeypatch):
    keep = np.arange(len(X)) % 3 > 0
    cells = anndata.AnnData(X, pd.DataFrame({"keep": keep}, ROWS))
    cells.write_h5ad("x.h5ad")
    field = xr.Dataset({"x": (("row", "column"), X), "keep": ("row", keep * 1)}, {"row": ROWS})
    field.to_netcdf("x.nc")
    dated = pd.DataFrame(X, pd.date_range("2020", periods=len(X))).assign(keep=keep)
    read_dims, iterate_batches = [], Coordinate.iterate_batches
    monkeypatch.setattr(
        Coordinate, "iterate_batches", lambda c: read_dims.extend(c.dims) or iterate_batches(c)
    )
    monkeypatch.setattr(times, "_encode_variable", None)
    for data in (cells, "x.h5ad"):
        assert streampca.fit(data, 2, select_samples="obs/keep").n_samples == keep.sum()
    for data in (field, "x.nc", dated):
        assert streampca.fit(data, 2, select_samples="keep").n_samples == keep.sum()
    assert not {"obs", "row", "sample"} & set(read_dims)
    streampca.fit(X, 2).transform(cells, out="s.h5")
    assert "obs" in read_dims


def test_labels_are_read_from_unlinked_open_file():
    path = stores.LABELED_SOURCES["h5ad"](X, ROWS, list("abcdef"), "x")
    with h5py.File(path) as file:
        os.remove(path)
        model = streampca.fit(file, 2)
        assert model.feature_names.tolist() == list("abcdef")
        assert load_output(model.transform(file, out="s.h5")).obs.values.tolist() == ROWS


def test_loaded_axes_are_independent_of_their_file():
    path = stores.LABELED_SOURCES["h5ad"](X, ROWS, list("abcdef"), "x")
    features = streampca.open(path).features.load_coordinates()
    os.remove(path)
    assert features.load_item_labels().tolist() == list("abcdef")


def test_label_mismatch_is_detected_in_any_batch():
    frame = pd.DataFrame(X, ROWS)
    weights = pd.Series(1.0, pd.Index([*ROWS[:140], "other", *ROWS[141:]], name="sample"))
    with pytest.raises(streampca.OptionError, match="such as row 140"):
        streampca.fit(frame, 2, sample_weight=weights)
    weights = weights.to_xarray()
    with pytest.raises(streampca.OptionError, match=r"lacks 1 .* such as row 140"):
        streampca.fit(frame, 2, sample_weight=weights)
    grid = np.linspace(0, 1, len(X))
    model = streampca.fit(pd.DataFrame(X.T, columns=grid), 2)
    model.transform(pd.DataFrame(X.T, columns=grid.astype("f4")))
    grid[100] += 1e-5
    with pytest.raises(streampca.InputError, match=r"column\[100\]"):
        model.transform(pd.DataFrame(X.T, columns=grid))


@pytest.mark.parametrize("count", [149, 151])
def test_wrong_label_count_is_refused(count):
    with h5py.File(stores.write_tenx(X), "a") as file:
        del file["matrix/barcodes"]
        file["matrix/barcodes"] = np.arange(count).astype("S")
    with pytest.raises(streampca.InputError, match=f"{count} labels along obs"):
        streampca.fit(X, 2).transform("x.h5", out="s.zarr")


def test_feature_names_have_fixed_width_only_if_small():
    for longest, dtype_kind in [("short", "U"), ("long" * 200_000, "O")]:
        names = [*"abcde", longest]
        estimator = PCA(2).fit(xr.DataArray(X, {"name": names}, ("row", "name")))
        assert estimator.model_.feature_names.dtype.kind == dtype_kind
        assert estimator.model_.feature_names.tolist() == names
        assert estimator.feature_names_in_.tolist() == names


def test_fixed_width_labels_in_stored_model_are_loaded_and_verified():
    path = streampca.fit(pd.DataFrame(X, columns=COLUMNS), 2).save("m.zarr")
    assert streampca.load(path).feature_names.tolist() == COLUMNS
    group, padded = zarr.open_group(path, mode="r+", use_consolidated=False), np.array(COLUMNS)
    group.create_array("column", data=padded, overwrite=True)
    record = json.loads(group.attrs["streampca"]) | {"format": 1}
    group.attrs["streampca"] = json.dumps(record)
    with pytest.raises(streampca.InputError, match="checksum of column"):
        streampca.load(path)
    record["model"]["checksums"]["column"] = zlib.crc32(padded.tobytes())
    record["checksum"] = zlib.crc32(json.dumps(record["model"], sort_keys=True).encode())
    group.attrs["streampca"] = json.dumps(record)
    assert streampca.load(path).feature_names.tolist() == COLUMNS
