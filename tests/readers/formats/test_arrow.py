"""Arrow IPC, Hugging Face datasets and polars frames, and the job of reducing embeddings."""

import shutil
from pathlib import Path

import fsspec
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import xarray as xr

import streampca
from streampca.basics import BufferPool
from tests.readers.reading import read_matrix
from tests.reference import make_factor_data
from tests.stores import make_hugging_face_dataset, write_arrow_file

X = make_factor_data(90, 16)
IDS = [f"doc-{index:03}" for index in range(90)]
KINDS = ["a", "b", "c"] * 30
TABLE = pa.table({"kind": pa.array(KINDS).dictionary_encode(), "id": IDS, "emb": list(X)})


def read_labels(data, name="sample", **options):
    return streampca.open(data, **options).samples.coordinates[name].values.tolist()


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
@pytest.mark.parametrize("stream", [False, True])
def test_any_row_range_is_read_from_any_layout(stream, compression, remote, request):
    path = write_arrow_file(TABLE, stream=stream, compression=compression, rows=20)
    if remote:
        fsspec.filesystem("memory").put(path, "/x.arrow")
        request.addfinalizer(lambda: fsspec.filesystem("memory").rm("/x.arrow"))
        path = "memory://x.arrow"
    source = streampca.open(path).source
    with BufferPool() as buffer_pool:
        for rows in (slice(65, 90), slice(25, 45), slice(45, 50), slice(0, 90)):
            np.testing.assert_array_equal(source.read(rows, slice(3, 9), buffer_pool), X[rows, 3:9])
    assert read_labels(path, sample_labels="kind") == KINDS


@pytest.mark.parametrize("method", ["write_ipc", "write_ipc_stream"])
def test_polars_ipc_files_are_read(method):
    getattr(pl.from_arrow(TABLE), method)("x.arrow")
    np.testing.assert_array_equal(read_matrix("x.arrow"), X)
    assert read_labels("x.arrow", sample_labels="id") == IDS


@pytest.mark.parametrize("stream", [False, True])
def test_truncated_file_is_rejected(stream):
    path = Path(write_arrow_file(TABLE, stream=stream))
    path.write_bytes(path.read_bytes()[:4000])
    with pytest.raises(streampca.InputError, match=r"x.arrow is (shorter|a damaged Arrow)"):
        streampca.open(path)


def test_polars_frames_use_the_table_column_rules():
    frame = pl.DataFrame({"id": [7, 8, 9], "x": [1, None, 3], "y": [0.5, 1, 2], "t": list("abc")})
    np.testing.assert_array_equal(read_matrix(frame), [[1, 0.5], [np.nan, 1], [3, 2]])
    assert read_labels(frame, "id") == [7, 8, 9]
    query = pl.from_arrow(TABLE).lazy().filter(pl.col("kind") == "b")
    np.testing.assert_array_equal(read_matrix(query), X[1::3])
    assert read_labels(query, sample_labels="id") == IDS[1::3]
    assert read_labels(query, sample_labels="kind") == KINDS[1::3]


def test_hugging_face_selection_reads_the_selected_rows():
    view = make_hugging_face_dataset(X).with_format("numpy").select([40, 3, 77])
    np.testing.assert_array_equal(read_matrix(view), X[[40, 3, 77]])
    assert read_labels(view, "id") == [40, 3, 77]


def test_saved_dataset_requires_one_split_and_ignores_caches():
    import datasets

    datasets.DatasetDict(
        train=make_hugging_face_dataset(X[:60]), test=make_hugging_face_dataset(X[60:])
    ).save_to_disk("two")
    shutil.copy("two/train/data-00000-of-00001.arrow", "two/train/cache-1234.arrow")
    with pytest.raises(streampca.InputError, match=r"several splits.*'two/train' 'two/test'"):
        streampca.open("two")
    np.testing.assert_array_equal(read_matrix(["two/train", "two/test"]), X)
    datasets.DatasetDict(train=make_hugging_face_dataset(X)).save_to_disk("one")
    np.testing.assert_array_equal(read_matrix("one"), X)


def test_hub_directory_with_several_splits_is_rejected():
    Path("hub/data").mkdir(parents=True)
    Path("hub/README.md").write_text("# A card")
    pq.write_table(TABLE[:30], "hub/data/train-00000-of-00002.parquet")
    pq.write_table(TABLE[30:], "hub/data/train-00001-of-00002.parquet")
    np.testing.assert_array_equal(read_matrix("hub"), X)
    pq.write_table(TABLE[:5], "hub/data/test-00000-of-00001.parquet")
    with pytest.raises(streampca.InputError, match=r"'hub/data/test-\*' 'hub/data/train-\*'"):
        streampca.open("hub")
    np.testing.assert_array_equal(read_matrix("hub/data/train-*"), X)


@pytest.mark.parametrize(
    ("write", "suffix"), [(pq.write_table, "parquet"), (write_arrow_file, "arrow")]
)
def test_embedding_job_matches_float64_svd(write, suffix, shell, large_job):
    Path("shards").mkdir()
    for start in (0, 30, 60):
        write(TABLE[start : start + 30], f"shards/part-{start}.{suffix}")
    options = ("--dataset", "emb", "--sample-labels", "id", "--normalize-l2", "-k", 4)
    shell("fit", "shards", *options, "--out", "run")
    shell("transform", "run", "shards", "--out", "scores.zarr")
    unit = X / np.linalg.norm(X.astype(float), axis=1, keepdims=True)
    left, singular, _ = np.linalg.svd(unit - unit.mean(axis=0), full_matrices=False)
    variances = streampca.load("run").explained_variance
    np.testing.assert_allclose(variances, singular[:4] ** 2 / 89, rtol=1e-5)
    scores, expected = xr.open_zarr("scores.zarr", consolidated=False).scores, left * singular
    signs = np.sign((scores.values * expected[:, :4]).sum(axis=0))
    np.testing.assert_allclose(scores * signs, expected[:, :4], atol=1e-4 * abs(expected).max())
    assert scores["sample"].values.tolist() == IDS


@pytest.mark.filterwarnings("ignore:Feather V1:DeprecationWarning")
def test_feather_v1_is_read_from_any_row(request):
    table = pa.table({"name": IDS, "a": X[:, 0], "b": X[:, 1]})
    pyarrow.feather.write_feather(table, "x.feather", version=1)
    np.testing.assert_array_equal(read_matrix("x.feather"), X[:, :2])
    assert read_labels("x.feather", sample_labels="name") == IDS
    with BufferPool() as buffer_pool:
        block = streampca.open("x.feather").source.read(slice(65, 90), slice(1, 2), buffer_pool)
        np.testing.assert_array_equal(block, X[65:, 1:2])
    fsspec.filesystem("memory").put("x.feather", "/x.feather")
    request.addfinalizer(lambda: fsspec.filesystem("memory").rm("/x.feather"))
    with pytest.raises(streampca.InputError, match=r"Feather v1.*local disk"):
        streampca.open("memory://x.feather")


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("stream", [False, True])
def test_columns_of_partitions_are_matched_by_name(stream, compression):
    table = pa.table({"name": IDS, "a": X[:, 0], "b": X[:, 1], "c": X[:, 2]})
    partitions = {"0.arrow": table[:50], "1.arrow": table[50:].select(["c", "name", "a", "b"])}
    for path, partition in partitions.items():
        write_arrow_file(partition, path, stream=stream, compression=compression, rows=20)
    np.testing.assert_array_equal(read_matrix(list(partitions)), X[:, :3])
