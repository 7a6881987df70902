"""Groups and numbers along the samples, from names, arrays and text files."""

from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import streampca
from streampca.dataset.vectors.covariates import read_groups, read_numbers
from streampca.errors import OptionError


def read_group_labels(dataset, value):
    groups = read_groups(dataset, "center_by", value)
    assert groups.codes.dtype == np.int32
    return [None if code < 0 else groups.names[code] for code in groups.codes]


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day", "julian"])
def test_time_components_match_xarray(tmp_path, calendar):
    time = xr.date_range("1959-11-03", periods=90, freq="271h", calendar=calendar, use_cftime=True)
    data = xr.DataArray(np.ones((90, 2)), {"time": time}, ("time", "x"), "t")
    for name, rows, units in [
        ("a.nc", slice(40), "hours since 1800-01-01"),
        ("b.nc", slice(40, None), "days since 1961-03-01 06:00"),
    ]:
        data[rows].to_netcdf(tmp_path / name, encoding={"time": {"units": units, "dtype": "f8"}})
    days = [(t - type(t)(1970, 1, 1)).total_seconds() / 86400 for t in time]
    days = np.multiply(days, {"noleap": 365.2425 / 365, "360_day": 365.2425 / 360}.get(calendar, 1))
    for dataset in (streampca.open(tmp_path / "*.nc"), streampca.open(data)):
        for component in ("month", "season", "year", "dayofyear", "hour"):
            assert read_group_labels(dataset, f"time.{component}") == list(
                map(str, data[f"time.{component}"].values)
            )
        np.testing.assert_allclose(read_numbers(dataset, "regress_out", "time"), days, atol=1e-9)
    assert (
        read_group_labels(streampca.open(tmp_path / "*.nc"), "file")
        == ["a.nc"] * 40 + ["b.nc"] * 50
    )


def test_months_since_counts_calendar_months():
    time = xr.Variable("time", np.arange(600) + 0.5, {"units": "months since 1960-01-01"})
    dataset = streampca.open(xr.DataArray(np.ones((600, 2)), {"time": time}, ("time", "x")))
    assert read_group_labels(dataset, "time.month") == [str(n % 12 + 1) for n in range(600)]
    assert read_numbers(dataset, "regress_out", "time")[120] == 15.5


def test_categories_that_differ_between_files_are_merged(tmp_path):
    batches, objects = [["b", "a", None], ["c", "b", "c"]], []
    for index, batch in enumerate(batches):
        dose = np.array([1, 2, 1], float if index else int)
        obs = pd.DataFrame({"batch": pd.Categorical(batch), "dose": dose}, list("xyz"))
        objects.append(anndata.AnnData(np.ones((3, 2)), obs))
        objects[-1].write_h5ad(tmp_path / f"{index}.h5ad")
    for dataset in (streampca.open(tmp_path / "*.h5ad"), streampca.open(objects)):
        assert read_group_labels(dataset, "obs/batch") == batches[0] + batches[1]
        assert read_group_labels(dataset, "obs/dose") == ["1", "2", "1"] * 2
        with pytest.raises(OptionError, match="center_by='obs/batch'"):
            read_numbers(dataset, "regress_out", "obs/batch")
        with pytest.raises(OptionError, match="Did you mean obs/batch"):
            read_group_labels(dataset, "batch")
    other = streampca.open(np.ones((3, 2)))
    assert read_group_labels(other, f"{tmp_path}/0.h5ad:obs/batch") == batches[0]


def test_groups_are_read_from_arrays_columns_and_text_files(tmp_path):
    site = ["x", None, "y, z"]
    frame = pd.DataFrame({"a": [1.0, 2, 3], "b": [1.0, 0, 1], "site": site})
    frame["day"] = pd.to_datetime(["1970-01-03", None, "1970-02-01"])
    frame.to_parquet(tmp_path / "t.parquet")
    (tmp_path / "site.txt").write_bytes(b'\xef\xbb\xbfx \r\n\r\n"y, z"\r\n\r\n')
    vectors = [site, np.array(site), frame.site, frame.site[::-1], pd.Categorical(site)]
    for dataset in (streampca.open(frame), streampca.open(tmp_path / "t.parquet")):
        for value in ["site", str(tmp_path / "site.txt"), *vectors[:3], vectors[4]]:
            assert read_group_labels(dataset, value) == site
        np.testing.assert_array_equal(read_numbers(dataset, "regress_out", "day"), [2, np.nan, 31])
        assert read_group_labels(dataset, "day.month") == ["1", None, "2"]
    assert read_group_labels(streampca.open(frame), vectors[3]) == site


def test_selections_are_read_from_utf8_text_files(tmp_path):
    values = np.random.default_rng(0).normal(size=(6, 3))
    frame = pd.DataFrame(values, list("uvwxyz"), ["a", "é", "c"])
    (tmp_path / "genes.txt").write_text("é\r\nc\r\n", "utf-8-sig")
    (tmp_path / "ids.csv").write_text('"u"\n"w"\n\nx,\nz')
    files = {"select_features": tmp_path / "genes.txt", "select_samples": tmp_path / "ids.csv"}
    variances = streampca.fit(frame, 2, **files).explained_variance
    expected = np.linalg.eigvalsh(np.cov(values[[0, 2, 3, 5], 1:].T))[::-1]
    np.testing.assert_allclose(variances, expected)
    for encoding in ("utf-16", "cp1252"):
        (tmp_path / "genes.txt").write_text("é\r\nc\r\n", encoding)
        with pytest.raises(streampca.InputError, match="Save it as UTF-8"):
            streampca.fit(frame, 2, **files)


def test_columns_are_vectors_when_sample_labels_is_set():
    frame = pd.DataFrame({"name": list("xyz"), "a": [1.0, 2, 4], "age": [30, 20, 50]})
    frame.to_csv("indexed.csv")
    for data in (frame, "indexed.csv"):
        dataset = streampca.open(data, sample_labels="name")
        assert read_numbers(dataset, "regress_out", "age").tolist() == [30, 20, 50]


def test_groups_are_read_from_other_libraries_text_arrays():
    import polars as pl
    import pyarrow as pa

    site, dataset = ["x", None, "y"], streampca.open(np.eye(3))
    for value in (pl.Series(site), pl.Series(site, dtype=pl.Categorical), pa.array(site)):
        assert read_group_labels(dataset, value) == site
    assert read_group_labels(dataset, pa.chunked_array([site]).dictionary_encode()) == site


def test_center_by_file_recognizes_fitted_files_under_other_paths(monkeypatch):
    arrays = np.random.default_rng(0).normal(size=(3, 10, 4))
    paths = [Path(f"donor{index}/outs/matrix.npy") for index in range(3)]
    for path, values in zip(paths, arrays, strict=True):
        path.parent.mkdir(parents=True)
        np.save(path, values)
    model = streampca.fit(paths[:2], 2, center_by="file")
    expected = (arrays[1] - arrays[1].mean(axis=0)) @ model.components.T
    for data in (paths[1], [path.resolve() for path in paths[:2]]):
        np.testing.assert_allclose(np.asarray(model.transform(data))[-10:], expected, atol=1e-9)
    with pytest.raises(OptionError, match="has no mean for"):
        model.transform(paths[2])
    monkeypatch.chdir(paths[1].parent)
    np.testing.assert_allclose(model.transform("matrix.npy"), expected, atol=1e-9)
