"""The estimator gives scikit-learn's answer for every type of input."""

import dask.array as da
import dask.dataframe as dd
import netCDF4
import numpy as np
import pandas as pd
import pyarrow
import pytest
import scipy.sparse
import xarray as xr
from sklearn import decomposition

from streampca import PCA
from tests import stores
from tests.reference import make_factor_data

X = make_factor_data(120, 6)
NAMES = list("abcdef")


def make_frame(x):
    return pd.DataFrame(x, columns=NAMES)


def write_parquet(table):
    table.to_parquet(path := f"table{len(table)}.parquet")
    return path


class Batches:
    """A stream that can be read again, as a data loader can."""

    def __init__(self, x):
        self.x = x

    def __iter__(self):
        return iter([self.x[:0], self.x[0], *np.array_split(self.x[1:], 3)])


INPUT_FACTORIES = {
    "array": lambda x: x,
    "rows": lambda x: x.tolist(),
    "sparse": scipy.sparse.coo_array,
    "frame": make_frame,
    "dask array": lambda x: da.from_array(x, 50),
    "dask frame": lambda x: dd.from_pandas(make_frame(x), npartitions=2),
    "xarray": lambda x: xr.DataArray(x, dims=("row", "column")),
    "hdf5": stores.write_hdf5,
    "parquet": lambda x: write_parquet(make_frame(x)),
    "arrays": lambda x: np.array_split(x, 3),
    "frames": lambda x: [make_frame(block) for block in np.array_split(x, 3)],
    "batches": Batches,
    "iterator": lambda x: iter(np.array_split(x, 3)),
    "iterator of frames": lambda x: map(make_frame, np.array_split(x, 3)),
}


@pytest.mark.parametrize("input_type", INPUT_FACTORIES)
def test_each_input_type_matches_scikit_learn(input_type):
    make_input, reference = INPUT_FACTORIES[input_type], decomposition.PCA(3).fit(X)
    streamed = PCA(3).partial_fit(make_input(X[:50])).partial_fit(make_input(X[50:]))
    for pca in (PCA(3).fit(make_input(X)), streamed):
        np.testing.assert_allclose(pca.transform(make_input(X)), reference.transform(X))
        np.testing.assert_allclose(pca.score_samples(make_input(X)), reference.score_samples(X))
        assert (pca.n_features_in_, pca.n_samples_) == (6, 120)
        has_names = "frame" in input_type or input_type == "parquet"
        assert list(getattr(pca, "feature_names_in_", [])) == (NAMES if has_names else [])
    if "iterator" not in input_type:
        np.testing.assert_allclose(PCA(3).fit_transform(make_input(X)), reference.transform(X))


@pytest.mark.parametrize(
    "input_type", ["array", "sparse", "frame", "dask array", "xarray", "iterator"]
)
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_only_float32_gives_float32_scores(input_type, dtype):
    x = np.random.default_rng(0).integers(0, 200, (30000, 6)).astype(dtype)
    for rows in (x[:99], x):
        data = (
            da.from_array(rows) if input_type == "dask array" else INPUT_FACTORIES[input_type](rows)
        )
        scores = PCA(2).fit(make_frame(x) if input_type == "frame" else x).transform(data)
        assert scores.dtype == decomposition.PCA(2).fit_transform(x).dtype


def test_fit_transform_rejects_iterator_without_consuming_it():
    blocks = iter(np.split(X, 4))
    with pytest.raises(ValueError, match="only once"):
        PCA(2).fit_transform(blocks)
    pca = PCA(2).fit(blocks)
    assert pca.n_samples_ == 120
    with pytest.raises(ValueError, match="read before"):
        pca.transform(blocks)


def test_partial_fit_accepts_first_file_with_one_sample():
    pca = PCA(3).partial_fit(stores.write_hdf5(X[:1])).partial_fit(X[1:])
    np.testing.assert_allclose(pca.components_, decomposition.PCA(3).fit(X).components_)


def make_netcdf_variable(masked):
    file = netCDF4.Dataset("masked.nc", "w", diskless=True)
    for name, size in zip("ij", masked.shape, strict=True):
        file.createDimension(name, size)
    variable = file.createVariable("x", "f8", ("i", "j"), fill_value=-999)
    variable[:] = masked
    return variable


@pytest.mark.parametrize(
    "convert", [np.ma.array, list, lambda x: [x[:9], x[9:]], make_netcdf_variable]
)
def test_masked_value_is_missing(convert):
    stored = X.copy()
    stored[3, 2] = -999
    masked = np.ma.masked_equal(stored, -999)
    data, filled = convert(masked), masked.filled(masked[:, 2].mean())
    scores = PCA(2, missing="mean").fit_transform(data)
    np.testing.assert_allclose(scores, decomposition.PCA(2).fit_transform(filled))
    stream = PCA(2, missing="drop-samples").partial_fit(data)
    np.testing.assert_allclose(stream.mean_, np.delete(X, 3, axis=0).mean(axis=0))
    with pytest.raises(ValueError, match="NaN"):
        PCA(2).fit(X).transform(data)


def test_inverse_transform_gives_nan_for_masked_score():
    restored = PCA(2).fit(X).inverse_transform(np.ma.masked_equal([[1, 2], [3, -9]], -9))
    assert np.isnan(restored).sum(axis=1).tolist() == [0, 6]


FRAME_CONVERTERS = [
    lambda t: t,
    lambda t: dd.from_pandas(t, npartitions=2),
    lambda t: [t[:9], t[9:]],
]


@pytest.mark.parametrize("convert", FRAME_CONVERTERS)
def test_fit_uses_every_frame_column(convert):
    table = (make_frame(X) * 100).astype(int).assign(id=np.arange(120))
    pca = PCA(2).fit(convert(table))
    assert pca.feature_names_in_.tolist() == [*NAMES, "id"]
    np.testing.assert_allclose(pca.components_, decomposition.PCA(2).fit(table).components_)


def test_fit_omits_identifier_column_of_file():
    table = make_frame(X).assign(id=np.arange(120))
    path, expected = write_parquet(table), decomposition.PCA(2).fit_transform(table)
    np.testing.assert_allclose(PCA(2).fit_transform(path), decomposition.PCA(2).fit_transform(X))
    for data in (path, table):
        np.testing.assert_allclose(PCA(2, dataset="all").fit_transform(data), expected)
    np.testing.assert_allclose(PCA(2).fit(table).transform(path), expected)


@pytest.mark.parametrize("convert", [*FRAME_CONVERTERS, write_parquet])
def test_sample_labels_column_is_not_a_feature(convert):
    table, expected = make_frame(X).assign(patient=np.arange(120)), PCA(2).fit_transform(X)
    for method in (PCA.fit, PCA.partial_fit):
        pca = method(PCA(2, sample_labels="patient"), convert(table))
        for data in (table, make_frame(X)):
            np.testing.assert_allclose(pca.transform(convert(data)), expected)


def test_transform_aligns_reordered_file_columns():
    for pca in (PCA(2).fit(make_frame(X)), PCA(2).partial_fit(make_frame(X))):
        scores = pca.transform(write_parquet(make_frame(X)[NAMES[::-1]]))
        np.testing.assert_allclose(scores, pca.transform(make_frame(X)))


@pytest.mark.parametrize("convert", FRAME_CONVERTERS)
def test_reordered_frame_columns_are_rejected(convert):
    for pca in (PCA(2).fit(make_frame(X)), PCA(2).partial_fit(make_frame(X))):
        for method in (pca.transform, pca.partial_fit):
            with pytest.raises(ValueError, match="same order"):
                method(convert(make_frame(X)[NAMES[::-1]]))


def test_select_features_takes_frame_column_names():
    scores = PCA(2, select_features=["a", "c", "d"]).fit_transform(make_frame(X))
    np.testing.assert_allclose(scores, decomposition.PCA(2).fit_transform(X[:, [0, 2, 3]]))


def test_sample_labels_is_rejected_without_its_column():
    for data in (X, da.from_array(X), pyarrow.table(make_frame(X)).drop_columns("a")):
        with pytest.raises(ValueError, match="sample_labels"):
            PCA(2, sample_labels="a").fit(data)


@pytest.mark.parametrize("split", [False, True])
def test_select_samples_and_sample_weight_are_matched_by_label(split):
    table = make_frame(X).set_axis(np.arange(120)[::-1])
    data = [table[:50], table[50:]] if split else table
    for selection in (pd.Index([0, 1, 2, 7]), (table.a > 0).sort_index()):
        pca = PCA(2).fit(data, select_samples=selection)
        np.testing.assert_allclose(pca.mean_, table.loc[selection].mean())
        assert pca.feature_names_in_.tolist() == NAMES
    weights = pd.Series(np.arange(1.0, 121))
    pca = PCA(2).fit(data, sample_weight=weights)
    np.testing.assert_allclose(pca.mean_, np.average(X, 0, weights[::-1]))
    for positional in (weights.to_numpy(), weights.set_axis(range(500, 620))):
        pca = PCA(2).fit(data, sample_weight=positional)
        np.testing.assert_allclose(pca.mean_, np.average(X, 0, weights))


def test_select_samples_accepts_sample_labels_values():
    table = make_frame(X).assign(patient=[f"p{row}" for row in range(120)])
    pca = PCA(2, sample_labels="patient").fit(table, select_samples=pd.Index(["p7", "p3", "p9"]))
    np.testing.assert_allclose(pca.mean_, X[[3, 7, 9]].mean(0))
    assert pca.transform(table).shape == (120, 2)


@pytest.mark.parametrize("method", [PCA.fit, PCA.partial_fit])
def test_transform_accepts_table_after_fit_on_file(method):
    table = make_frame(X).assign(id=np.arange(120), site="x")
    pca, expected = method(PCA(2), write_parquet(table)), decomposition.PCA(2).fit_transform(X)
    for data in (table, pyarrow.table(table), make_frame(X)):
        np.testing.assert_allclose(pca.transform(data), expected)


@pytest.mark.parametrize("convert", [pyarrow.table, pd.DataFrame])
def test_fit_accepts_table_with_embedding_or_labels(convert):
    expected = decomposition.PCA(2).fit_transform(X)
    np.testing.assert_allclose(PCA(2).fit_transform(convert({"emb": list(X)})), expected)
    labelled = convert(make_frame(X).assign(site="x"))
    np.testing.assert_allclose(PCA(2, sample_labels="site").fit_transform(labelled), expected)


@pytest.mark.parametrize("rows", [6, 120])
@pytest.mark.parametrize("method", [PCA.fit, PCA.partial_fit])
def test_sample_axes_transposes_matrix(method, rows):
    pca, expected = method(PCA(2, sample_axes=1), X[:rows].T), decomposition.PCA(2).fit(X[:rows])
    assert pca.n_features_in_ == 6
    np.testing.assert_allclose(pca.transform(X[:rows].T), expected.transform(X[:rows]))


def test_failed_fit_preserves_previous_feature_names():
    pca = PCA(2).fit(make_frame(X))
    with pytest.raises(ValueError, match=r"Every sample of .* has"):
        pca.fit(X[:, :4] * np.nan)
    assert (pca.n_features_in_, pca.feature_names_in_.tolist()) == (6, NAMES)


def test_fit_applies_read_options():
    make_frame(X).to_csv("x.csv", index=False)
    pca = PCA(2, read_options={"skiprows": [1, 2]}).fit("x.csv")
    np.testing.assert_allclose(pca.mean_, X[2:].mean(axis=0))


@pytest.mark.parametrize("method", [PCA.fit, PCA.partial_fit])
@pytest.mark.parametrize("as_files", [False, True])
def test_concat_features_joins_inputs_side_by_side(method, as_files):
    data = np.hsplit(X, 2)
    if as_files:
        data = [stores.write_hdf5(block, f"{index}.h5") for index, block in enumerate(data)]
    pca = method(PCA(2, concat="features"), data)
    assert (pca.n_samples_, pca.n_features_in_) == X.shape
    np.testing.assert_allclose(pca.transform(data), decomposition.PCA(2).fit_transform(X))
