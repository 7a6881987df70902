"""Parquet files and directories, against pyarrow's own reading of them."""

import itertools
import os
import tempfile
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
import zarr
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from natsort import natsorted

import streampca
from streampca.basics import BufferPool
from streampca.readers.filesystems.local import LocalFiles
from tests.readers.reading import read_matrix
from tests.reference import assert_matches_svd, make_factor_data, preprocess

X = np.random.default_rng(0).standard_normal((60, 24))
NAMES = list("abc")
hypothesis_settings = settings(
    max_examples=40, deadline=None, suppress_health_check=list(HealthCheck)
)


def write_parquet(path, table, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, **options)
    return path


def create_table(rows):
    return pa.table(dict(zip(NAMES, X[rows].T, strict=False)))


def read_labels(data, name):
    return streampca.open(data, sample_labels=name).samples.load_item_labels().tolist()


@st.composite
def draw_partition(draw):
    """Return a partition's relative path, its table and its row group size."""
    directories = draw(
        st.lists(st.sampled_from(["k=2", "k=10", "more", "_tmp", ".old"]), max_size=2)
    )
    name = draw(
        st.sampled_from(["{}.parquet", "p{}.PQ", "part-{}", "{}.txt", "_{}.parquet", ".{}"])
    )
    rows = draw(st.integers(0, 20))
    columns = {}
    for column in draw(st.permutations(NAMES)):
        numbers = draw(st.lists(st.none() | st.integers(0, 99), min_size=rows, max_size=rows))
        arrow_type = draw(
            st.sampled_from([pa.int8(), pa.uint32(), pa.float32(), pa.decimal128(5, 1)])
        )
        columns[column] = pa.array(numbers, arrow_type)
    columns |= {"id": np.arange(rows), "text": pa.array(["x"] * rows, pa.string())}
    return "/".join([*directories, name]), pa.table(columns), draw(st.integers(1, 20))


@hypothesis_settings
@given(st.lists(draw_partition(), max_size=5))
def test_directory_matches_pyarrow_dataset(partitions):
    directory = tempfile.mkdtemp(dir=".")
    write_parquet(f"{directory}/0.parquet", create_table(slice(3)))
    for index, (name, table, group_size) in enumerate(partitions, 1):
        write_parquet(f"{directory}/{name.format(5 * index)}", table, row_group_size=group_size)
    schema = pa.schema(dict.fromkeys(NAMES, pa.float64()))
    expected = ds.dataset(natsorted(ds.dataset(directory).files), schema).to_table()
    np.testing.assert_array_equal(read_matrix(directory), expected.to_pandas().to_numpy())


@hypothesis_settings
@given(st.lists(st.integers(1, 3), min_size=1, max_size=3), st.data())
def test_nested_lists_match_pyarrow(shape, data):
    arrow_type, cell = pa.float32(), st.none() | st.integers(-9, 9)
    for size in reversed(shape):
        arrow_type = data.draw(
            st.sampled_from(
                [pa.list_(arrow_type), pa.large_list(arrow_type), pa.list_(arrow_type, size)]
            )
        )
        cell = st.lists(cell, min_size=size, max_size=size)
        if not pa.types.is_fixed_size_list(
            arrow_type
        ):  # older pyarrow cannot read those back as null
            cell |= st.none()
    rows = [np.ones(shape).tolist(), *data.draw(st.lists(cell, max_size=12))]
    write_parquet("t.parquet", pa.table({"emb": pa.array(rows, arrow_type)}), row_group_size=5)

    def convert_to_dense(item, shape):
        if item is None:
            return np.full(shape, np.nan)
        return np.array([convert_to_dense(inner, shape[1:]) for inner in item]) if shape else item

    table = pq.read_table("t.parquet")
    expected = [convert_to_dense(row, shape).ravel() for row in table["emb"].to_pylist()]
    for data_input in ("t.parquet", table):
        np.testing.assert_array_equal(read_matrix(data_input), expected)


@pytest.mark.parametrize("permutation", [None, *itertools.permutations(range(3))])
def test_permuted_tensors_are_read_in_logical_order(permutation):
    arrow_type = pa.fixed_shape_tensor(pa.float64(), (2, 3, 4), permutation=permutation)
    column = pa.ExtensionArray.from_storage(
        arrow_type, pa.FixedSizeListArray.from_arrays(X.ravel(), 24)
    )
    table = pa.table({"id": np.arange(60), "label": np.arange(60) % 3, "emb": column})
    # Arrow's specification: the logical axis i is the stored axis permutation[i].
    expected = X.reshape(60, 2, 3, 4).transpose(0, *np.add(permutation or (0, 1, 2), 1))
    for data_input in (write_parquet("t.parquet", table, row_group_size=25), table):
        np.testing.assert_array_equal(read_matrix(data_input), expected.reshape(60, 24))
        model = streampca.fit(data_input, 24)
        np.testing.assert_allclose(model.reconstruct(data_input), expected, atol=1e-9)
        with pytest.raises(streampca.OptionError, match="Each tensor"):
            streampca.open(data_input, sample_axes=(0, 1))


def test_partition_keys_are_labels_and_not_features():
    keys = {"year": np.repeat([2, 10, 11], 20), "site": ["a/b"] * 30 + ["c d"] * 30}
    table = pa.table(create_table(slice(60)).to_pydict() | keys)
    pq.write_to_dataset(table, "t", partition_cols=list(keys))
    fsspec.filesystem("memory").put("t", url := f"memory://{os.getcwd()}/t", recursive=True)
    for directory in ("t", "t/", "t/year=*", "t/**", url):
        np.testing.assert_array_equal(read_matrix(directory), X[:, :3])
        assert read_labels(directory, "year") == keys["year"].tolist()
        assert read_labels(directory, "site") == keys["site"]


def test_directory_ignores_documentation_and_rejects_unknown_files():
    write_parquet("t/0.parquet", create_table(slice(30)))
    for name in ("_SUCCESS", "README.md", "info.json"):
        Path("t", name).write_text("about the table")
    np.testing.assert_array_equal(read_matrix("t"), X[:30, :3])
    for name, content in (("1.snappy", "1,2,3"), ("part-1", ""), ("1.parquet", "")):
        (path := Path("t", name)).write_text(content)
        with pytest.raises(streampca.InputError, match=f"t/{name} is (not one|empty)"):
            streampca.open("t")
        path.unlink()


def test_zarr_chunks_are_not_listed(monkeypatch):
    zarr.create_array("no root/x", data=X, chunks=(1, 24))
    listed_names, entries = [], LocalFiles.list_entries
    monkeypatch.setattr(
        LocalFiles,
        "list_entries",
        lambda files, path: listed_names.append(Path(path).name) or entries(files, path),
    )
    for store in ("no root/x", "no root"):
        np.testing.assert_array_equal(read_matrix(store), X)
    assert listed_names == ["no root"]


def test_duplicate_column_names_are_rejected():
    write_parquet("t.parquet", pa.table(list(X.T[:3]), names=list("aab")))
    with pytest.raises(streampca.InputError, match="several columns named a"):
        streampca.open("t.parquet")


@pytest.mark.parametrize("is_embedding", [False, True])
def test_empty_partitions_may_lack_columns(is_embedding):
    table = pa.table({"emb": list(X[:, :3])}) if is_embedding else create_table(slice(60))
    untyped = pa.table({name: [] for name in table.column_names})
    for index, partition in enumerate([table[:0], table[:25], pa.table({}), untyped, table[25:]]):
        write_parquet(f"t/{index}.parquet", partition)
    np.testing.assert_array_equal(read_matrix("t"), X[:, :3])
    with pytest.raises(streampca.InputError, match="is empty"):
        streampca.open(["t/0.parquet", "t/0.parquet"])


def test_nulls_may_change_a_column_type_in_one_partition():
    write_parquet("t/0.parquet", create_table(slice(2)).append_column("id", [[0, 1]]))
    null_columns = {"id": [2.0, None], "c": [None, None], "b": [1, 2], "a": [3, 4]}
    write_parquet("t/1.parquet", pa.table(null_columns))
    np.testing.assert_array_equal(read_matrix("t"), [*X[:2, :3], [3, 1, np.nan], [4, 2, np.nan]])


@pytest.mark.parametrize("names", ["ab", "abd", "abcd"])
def test_partition_with_other_columns_is_rejected(names):
    write_parquet("t/0.parquet", create_table(slice(30)))
    write_parquet("t/1.parquet", pa.table(dict(zip(names, X.T, strict=False))))
    with pytest.raises(streampca.InputError, match=r"t/1\.parquet has .*feature"):
        streampca.open("t")


@pytest.mark.parametrize("partition", ["b.parquet", "part-0"])
def test_directory_selects_files_by_content_and_ignores_other_formats(partition):
    write_parquet(f"t/{partition}", create_table(slice(30)))
    write_parquet("t/z.csv", create_table(slice(30, 60)))
    Path("t/a.csv").write_text("1,2,3")
    model = streampca.fit("t", 2)
    for name in ("scores.nc", "scores.npy", "scores.zarr"):
        model.transform("t", out=f"t/{name}")
    np.testing.assert_array_equal(read_matrix("t"), X[:, :3])


def test_partition_with_only_null_embeddings_is_missing_values():
    write_parquet("t/0.parquet", pa.table({"emb": list(X)}))
    write_parquet("t/1.parquet", pa.table({"emb": pa.array([None, None], pa.list_(pa.float64()))}))
    np.testing.assert_array_equal(read_matrix("t"), np.vstack([X, np.full((2, 24), np.nan)]))


def test_ragged_lists_are_not_an_embedding():
    tags = pa.array([list(range(row % 4)) for row in range(60)])
    for table, width in ((create_table(slice(60)), 3), (pa.table({"emb": list(X)}), 24)):
        tagged = table.append_column("tags", tags)
        for data_input in (tagged, write_parquet("t.parquet", tagged)):
            np.testing.assert_array_equal(read_matrix(data_input), X[:, :width])


def test_float_identifiers_in_one_partition_remain_labels():
    write_parquet("t/0.parquet", create_table(slice(2)).append_column("id", [[0, 1]]))
    write_parquet("t/1.parquet", create_table(slice(2)).append_column("id", [[2.0, None]]))
    labels = streampca.open("t").samples.coordinates["id"].values
    np.testing.assert_array_equal(labels, [0, 1, 2, np.nan])


def test_first_partition_may_have_only_null_embeddings():
    write_parquet("t/0.parquet", pa.table({"emb": pa.array([None, None], pa.list_(pa.float64()))}))
    write_parquet("t/1.parquet", pa.table({"emb": list(X)}))
    np.testing.assert_array_equal(read_matrix("t"), np.vstack([np.full((2, 24), np.nan), X]))


@pytest.mark.parametrize(
    ("names", "patterns"),
    [
        (["train.parquet", "test.parquet"], ["test.*", "train.*"]),
        (["train/0.parquet", "val/0.parquet", "x/0.parquet"], ["train/*", "val/*", "x/0.parquet"]),
        (["a_training1.parquet", "a_eval1.parquet"], ["a_eval1*", "a_training1*"]),
        ([f"data/{name}-00000-of-00001.parquet" for name in "ab"], ["data/a-*", "data/b-*"]),
    ],
)
def test_several_splits_are_rejected_with_patterns_that_cover_them(names, patterns):
    for name in names:
        write_parquet(f"t/{name}", create_table(slice(10)))
    patterns = [f"t/{pattern}" for pattern in patterns]
    with pytest.raises(streampca.InputError, match="several splits") as raised:
        streampca.open("t")
    assert str(raised.value).endswith(" ".join(map(repr, patterns)))
    assert len(read_matrix(patterns)) == 10 * len(names)


@pytest.mark.parametrize(
    "names",
    [
        ["train-1.parquet", "train-2.parquet"],
        ["device.parquet", "latest.parquet", "values.parquet"],
        ["split=test/0.parquet", "split=train/0.parquet"],
    ],
)
def test_names_that_are_not_different_splits_are_concatenated(names):
    for name in names:
        write_parquet(f"test/{name}", create_table(slice(10)))
    assert len(read_matrix("test")) == 10 * len(names)


def test_taken_columns_are_the_only_ones_decoded(monkeypatch):
    table = pa.table({"id": np.arange(60), **{f"c{index}": X[:, index] for index in range(24)}})
    source = streampca.open(write_parquet("x.parquet", table)).source
    iter_batches, decoded_names = pq.ParquetFile.iter_batches, set()

    def record_names(file, size, groups, names, **options):
        decoded_names.update(names)
        return iter_batches(file, size, groups, names, **options)

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", record_names)
    with BufferPool() as buffer_pool:
        actual = source.take_columns(np.array([1, 9, 20])).read(
            slice(5, 60), slice(1, 3), buffer_pool
        )
        np.testing.assert_array_equal(actual, X[5:, [9, 20]])
    assert decoded_names == {"c1", "c9", "c20"}


def test_float16_embeddings_keep_their_dtype_and_nulls():
    values = make_factor_data(40, 8).astype("f2")
    cells = pa.array([*values, None], pa.list_(pa.float16()))
    pq.write_table(pa.table({"embedding": cells}), "x.parquet")
    assert streampca.open("x.parquet").dtype == np.float16
    assert_matches_svd(streampca.fit("x.parquet", 3), preprocess(values))
