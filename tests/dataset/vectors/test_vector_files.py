"""Tests of `get_vector_locations` and `split_reference`."""

from streampca.dataset.vectors.vector_files import get_vector_locations, split_reference
from streampca.options import Options


def test_get_vector_locations_lists_each_file_once(tmp_path):
    (tmp_path / "weights.parquet").touch()
    options = Options(
        select_samples=f"{tmp_path}/keep.txt",
        select_features=f"{tmp_path}/mask.npy",
        sample_weight=f"{tmp_path}/weights.parquet",
        feature_multiplier=f"{tmp_path}/grid.nc:area",
        center_by=f"{tmp_path}/metadata.csv:batch",
        color_by=f"{tmp_path}/cells.h5ad:obs/type",
        regress_out=(f"{tmp_path}/metadata.csv:age", f"{tmp_path}/index.zarr"),
    )
    expected = "cells.h5ad grid.nc index.zarr keep.txt mask.npy metadata.csv weights.parquet"
    actual = sorted(location.path for location in get_vector_locations(options))
    assert actual == [str(tmp_path / name) for name in expected.split()]


def test_get_vector_locations_ignores_names_ranges_and_arrays():
    options = Options(
        select_samples="10:20",
        select_features=[0, 2],
        center_by="time.month",
        regress_out=("obs/total",),
        feature_multiplier="sqrt-coslat",
    )
    assert get_vector_locations(options) == []


def test_split_reference_keeps_user_info_and_query_in_the_url():
    for url in ("memory://user:secret@bucket/v.npy", "memory://v.npy?se=00:00:00Z&sig=secret"):
        assert split_reference(url) == (url, None)
        archive_url = url.replace(".npy", ".npz")
        assert split_reference(f"{archive_url}:weight") == (archive_url, "weight")
