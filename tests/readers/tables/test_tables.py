"""The classification of a table's columns, in each table representation."""

import datetime
import shutil
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

import streampca
from streampca.basics import BufferPool
from streampca.errors import AmbiguousError
from tests import table_models
from tests.conftest import REPO_ROOT

N = 40
X = np.random.default_rng(0).standard_normal((N, 4)) * [4, 3, 2, 1] + [1, 2, 3, 4]
IDS = 2**60 + np.arange(N)[::-1]
NAMES = [f"{index:05}" for index in range(N)]


def create_frame(**extra_columns):
    return pd.DataFrame(X, columns=list("abcd")).assign(**extra_columns)


def write_parquet(frame):
    frame.to_parquet("t.parquet", row_group_size=17)
    return "t.parquet"


def convert_to_chunked_table(frame):
    table = pa.Table.from_pandas(frame)
    return pa.concat_tables([table[:17], table[17:]])


def convert_to_arrow_frame(frame):
    return pa.Table.from_pandas(frame).to_pandas(types_mapper=pd.ArrowDtype)


@pytest.fixture(
    params=[
        pd.DataFrame,
        write_parquet,
        convert_to_chunked_table,
        pa.RecordBatch.from_pandas,
        convert_to_arrow_frame,
    ]
)
def convert_table(request):
    return request.param


def assert_fitted_on(model, x):
    np.testing.assert_allclose(model.mean, x.mean(0))
    expected = np.linalg.eigvalsh(np.cov(x.T))[::-1]
    np.testing.assert_allclose(model.explained_variance, expected[: model.n_components])


def get_notes(model):
    return " ".join(model.summary()["reading_notes"])


def write_scores(model, data, out="s.nc", **options):
    model.transform(data, out=out, **options)
    with xr.open_zarr(out) if out.endswith(".zarr") else xr.open_dataset(out) as scores:
        return scores.load()


def test_integer_identifiers_are_sample_labels(convert_table):
    data = convert_table(
        create_frame(ID=IDS, Index=np.arange(N), user_id=np.arange(N) % 3, text="x")
    )
    model = streampca.fit(data, 2)
    assert_fitted_on(model, X)
    assert "ID, Index, user_id" in get_notes(model) and "dataset='all'" in get_notes(model)
    scores = write_scores(model, data)
    assert scores["ID"].values.tolist() == IDS.tolist()
    assert scores["user_id"].values.tolist() == (np.arange(N) % 3).tolist()


def test_float_identifiers_and_other_names_are_features(convert_table):
    extra_columns = {"grid": np.arange(N), "id_count": np.arange(N) % 3, "heat_id": X[:, 0] ** 2}
    model = streampca.fit(convert_table(create_frame(**extra_columns)), 2)
    assert_fitted_on(model, create_frame(**extra_columns).to_numpy())
    assert not get_notes(model)


def test_dataset_all_includes_identifiers(convert_table):
    frame = create_frame(id=np.arange(N))
    model = streampca.fit(convert_table(frame), 2, dataset="all")
    assert_fitted_on(model, frame.to_numpy())
    expected = (frame.to_numpy() - model.mean) @ model.components.T
    np.testing.assert_allclose(model.transform(convert_table(frame)), expected)
    assert_fitted_on(streampca.fit(convert_table(create_frame()), 2, dataset="all"), X)
    with pytest.raises(streampca.InputError, match=r"label its samples: id.*dataset='all'"):
        streampca.fit(convert_table(frame[["id"]]), 1)


def test_saved_index_is_not_a_feature(convert_table):
    data = convert_table(create_frame().set_index(pd.Index(IDS, name="key")))
    model = streampca.fit(data, 2)
    assert_fitted_on(model, X)
    assert write_scores(model, data)["sample"].values.tolist() == IDS.tolist()


def test_identifier_column_is_accepted_as_weights_or_mask(convert_table):
    weights, mask = 1 + np.arange(N) % 3, np.arange(N) % 2
    data = convert_table(create_frame(id=weights, split_id=mask))
    assert_fitted_on(streampca.fit(data, 2, sample_weight="id"), X.repeat(weights, 0))
    assert_fitted_on(streampca.fit(data, 2, select_samples="split_id"), X[1::2])


@pytest.mark.parametrize("out", ["s.nc", "s.zarr"])
@pytest.mark.parametrize(
    "labels",
    [NAMES, np.arange(N) / 4, IDS, pd.Categorical(NAMES)],
    ids=["digits", "floats", "integers", "categories"],
)
def test_sample_labels_are_written_to_the_output(convert_table, labels, out):
    data = convert_table(create_frame(name=labels))
    model = streampca.fit(data, 2, sample_labels="name")
    assert_fitted_on(model, X)
    assert write_scores(model, data, out)["sample"].values.tolist() == list(labels)
    np.testing.assert_allclose(model.transform(convert_table(create_frame())), model.transform(X))


@pytest.mark.parametrize("is_daily", [True, False])
def test_sample_labels_accepts_dates(convert_table, is_daily):
    times = pd.date_range("2020-02-27", periods=N, freq="D" if is_daily else "7h")
    data = convert_table(
        create_frame(when=[datetime.date(*t.timetuple()[:3]) for t in times] if is_daily else times)
    )
    actual = write_scores(streampca.fit(data, 2, sample_labels="when"), data)["sample"].values
    assert pd.to_datetime(actual).tolist() == times.tolist()


def test_select_samples_matches_sample_labels(convert_table):
    data = convert_table(create_frame(name=NAMES))
    assert_fitted_on(streampca.fit(data, 2, sample_labels="name", select_samples=NAMES[5:]), X[5:])
    with pytest.raises(streampca.OptionError, match=r"no column nmae.*name"):
        streampca.fit(data, 2, sample_labels="nmae")


def test_large_identifiers_with_a_null_stay_exact():
    table = pa.table({"id": [None, *IDS[1:].tolist()], "a": X[:, 0], "b": X[:, 1]})
    actual = write_scores(streampca.fit(table, 1), table)["id"].values
    assert actual.tolist() == ["", *map(str, IDS[1:])]


def test_embedding_is_default_unless_several_numeric_columns_exist(convert_table):
    frame = pd.DataFrame({"id": IDS, "label": np.arange(N) % 3, "emb": list(X), "name": NAMES})
    model = streampca.fit(convert_table(frame), 2, sample_labels="name")
    assert_fitted_on(model, X)
    assert "Excluded: label" in get_notes(model)
    scores = write_scores(model, convert_table(frame))
    assert scores["sample"].values.tolist() == NAMES and scores["id"].values.tolist() == list(IDS)
    both = convert_table(create_frame(emb=list(2 * X)))
    with pytest.raises(AmbiguousError, match=r"(?s)emb.*columns"):
        streampca.fit(both, 2)
    for name, x in (("emb", 2 * X), ("columns", X)):
        model = streampca.fit(both, 2, dataset=name)
        assert_fitted_on(model, x)
        np.testing.assert_allclose(model.transform(both), model.transform(x))


def test_nested_embedding_accepts_nulls_and_rejects_wrong_lengths(convert_table):
    rows = X.reshape(N, 2, 2).tolist()
    rows[0], rows[20][1][0] = None, None
    model = streampca.fit(convert_table(pd.DataFrame({"emb": rows})), 2, missing="drop-samples")
    np.testing.assert_allclose(model.mean.ravel(), np.delete(X, [0, 20], 0).mean(0))
    rows[30][1] = [1.0]
    with pytest.raises(streampca.InputError, match="in row 30"):
        streampca.fit(convert_table(pd.DataFrame({"emb": rows})), 2, missing="drop-samples")


def test_text_lists_are_not_an_embedding(convert_table):
    assert_fitted_on(
        streampca.fit(convert_table(create_frame(tags=[[]] + [["a", "b"]] * (N - 1))), 2), X
    )


def test_dataarray_with_column_coordinate_is_not_a_table():
    labels = {"column": ["w", "x"]}
    field = xr.DataArray(X.reshape(N, 2, 2), labels, ("time", "row", "column"))
    both = xr.Dataset({"field": field, "w": ("time", np.ones(N))})
    model = streampca.fit(both, 2, dataset="field", sample_weight="w")
    np.testing.assert_allclose(model.mean.ravel(), X.mean(0))


@pytest.mark.parametrize("layout", ["text last", "text between", "ids in the block", "mixed types"])
def test_numeric_frame_columns_are_not_copied(layout):
    x = np.random.default_rng(0).integers(0, 99, (100_000, 20))
    frame = pd.DataFrame(x).add_prefix("c")
    if layout == "ids in the block":
        frame, x = frame.rename(columns={"c7": "id"}), np.delete(x, 7, 1)
    if layout == "mixed types":
        frame = frame.astype(
            {"c3": "Int64", "c9": "f4", "c11": "int8[pyarrow]", "c12": "Sparse[int]"}
        )
    frame.insert(5 if layout == "text between" else 20, "text", "x")
    streampca.open(frame[:5])
    tracemalloc.start()
    try:
        data = streampca.open(frame)
        with BufferPool() as buffer_pool:
            data.source.read(slice(0, 1000), slice(0, x.shape[1]), buffer_pool)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 20
    np.testing.assert_allclose(streampca.fit(data, 1).mean, x.mean(0))


@pytest.mark.parametrize(
    ("archive", "name"),
    [(archive, name) for archive, tables in table_models.ARCHIVES.items() for name in tables],
)
def test_released_model_reads_its_original_columns(archive, name):
    shutil.unpack_archive(REPO_ROOT / f"tests/models/{archive}.zip")
    model = streampca.load(f"{name}.zarr")
    data, x = table_models.ARCHIVES[archive][name]()
    assert_fitted_on(model, x)
    np.testing.assert_allclose(model.transform(data), (x - x.mean(0)) @ model.components.T)


def test_feature_indices_include_identifier_columns(convert_table):
    table = convert_table(create_frame(id=IDS)[["id", *"abcd"]])
    for selector, expected_names in (
        ("1:", "abcd"),
        ([2, 4], "bd"),
        ("-2:", "cd"),
        (":", "abcd"),
        (np.arange(5) > 1, "bcd"),
        (np.arange(4) > 1, "cd"),
    ):
        model = streampca.fit(table, 1, select_features=selector)
        assert "".join(model.feature_names[model.kept_features]) == expected_names
    assert_fitted_on(streampca.fit(table, 2, feature_multiplier=[0.0, 1, 1, 1, 1]), X)
    with pytest.raises(AmbiguousError, match=r"stored columns: a, b\n.*features: a, b, c"):
        streampca.fit(table, 1, select_features=":3")


def test_transform_error_names_the_mismatched_column(convert_table):
    model = streampca.fit(convert_table(create_frame(id=IDS)), 2)
    with pytest.raises(streampca.InputError, match=r"also has id\."):
        model.transform(convert_table(create_frame(id=IDS / 2)))
    with pytest.raises(streampca.InputError, match=r"lacks c\."):
        model.transform(convert_table(create_frame().drop(columns="c")))


@pytest.mark.parametrize("cell", [list, np.array])
def test_ragged_frame_lists_are_not_an_embedding(cell):
    frame = create_frame(tags=[cell(range(1 + row % 3)) for row in range(N)])
    assert_fitted_on(streampca.fit(frame, 2), X)
    with pytest.raises(streampca.InputError, match="ragged"):
        streampca.fit(frame, 2, dataset="tags")


def test_weight_and_mask_columns_are_not_features(convert_table):
    weights, mask = 1 + np.arange(N) % 3, np.arange(N) % 2
    data = convert_table(create_frame(w=weights, train=mask))
    model = streampca.fit(data, 2, sample_weight="w", select_samples="train")
    assert_fitted_on(model, X.repeat(weights * mask, 0))
    np.testing.assert_allclose(np.asarray(model.transform(data)), model.transform(X), atol=1e-6)


def test_unnamed_index_levels_from_read_csv_are_sample_labels(convert_table):
    index = pd.MultiIndex.from_product([range(4), range(2000, 2010)])
    create_frame().set_axis(index).to_csv("t.csv")
    frame = pd.read_csv("t.csv", float_precision="round_trip")
    model = streampca.fit(convert_table(frame), 2)
    assert_fitted_on(model, X)
    assert "Unnamed: 0, Unnamed: 1" in get_notes(model)


@pytest.mark.parametrize(
    "create_series",
    [
        pd.Series,
        lambda rows: pd.Series(rows, name="emb", dtype=pd.ArrowDtype(pa.list_(pa.float64()))),
        lambda rows: pl.Series("emb", rows),
        pa.array,
        lambda rows: pa.chunked_array([rows[:17], rows[17:]]),
    ],
    ids=["pandas", "pandas with arrow", "polars", "arrow", "chunked arrow"],
)
def test_series_of_embeddings_is_a_matrix(create_series):
    series = create_series(X.tolist())
    model = streampca.fit(series, 2)
    assert_fitted_on(model, X)
    expected = (X - X.mean(0)) @ model.components.T
    for data in (series, pd.Series(list(X), name="other"), X):
        np.testing.assert_allclose(model.transform(data), expected)


def test_estimator_accepts_a_pandas_series_of_embeddings():
    series = pd.Series(list(X), index=NAMES, name="emb")
    estimator = streampca.PCA(2).fit(series)
    assert_fitted_on(estimator.model_, X)
    expected = (X - X.mean(0)) @ estimator.components_.T
    np.testing.assert_allclose(estimator.transform(series), expected)
