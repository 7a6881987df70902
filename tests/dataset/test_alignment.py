"""`align`, against anndata's and xarray's joins."""

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr

import streampca
from streampca.basics import BufferPool
from streampca.errors import InputError
from streampca.readers.indexing.indexed_source import IndexedSource
from streampca.readers.sparse import create_sparse_source
from tests import reference
from tests.conftest import STRATEGIES, force_large_job

pytestmark = pytest.mark.filterwarnings(
    "ignore:Variable names are not unique", "ignore:Suffix used"
)
GENES = [list("abcadefg"), [*"hgaacb", "a-1", "f"], list("bcafga")]


def create_donors(matrix_type=scipy.sparse.csr_array):
    return [
        anndata.AnnData(
            matrix_type(reference.make_counts(20, len(genes), seed).astype("f4") + (seed == 1)),
            pd.DataFrame(index=[f"{seed}-{n}" for n in range(20)]),
            pd.DataFrame(index=genes),
        )
        for seed, genes in enumerate(GENES)
    ]


def concatenate(donors, join):
    donors = [data.copy() for data in donors]
    for data in donors:
        data.var_names_make_unique()
    return anndata.concat(donors, join=join)


@pytest.mark.parametrize(("align", "join"), [("intersect", "inner"), ("union", "outer")])
@pytest.mark.parametrize("matrix_type", [scipy.sparse.csr_array, scipy.sparse.csc_array])
def test_sparse_files_are_joined_as_by_anndata(align, join, matrix_type):
    for index, data in enumerate(create_donors(matrix_type)):
        data.write_h5ad(f"{index}.h5ad")
    combined = concatenate(create_donors(), join)
    assert streampca.open("?.h5ad", align=align).source.sparse
    for strategy in STRATEGIES:
        with force_large_job(block_length=3, panel_length=2, strategies=[strategy]):
            model = streampca.fit("?.h5ad", 2, align=align)
        names = model.features.load_item_labels().tolist()
        assert sorted(names) == sorted(combined.var_names)
        reference.assert_matches_svd(
            model, reference.center_columns(combined[:, names].X.toarray().astype(float))
        )
    with pytest.raises(InputError, match="align='intersect' or 'union'"):
        streampca.fit("?.h5ad", 2)


def test_query_is_aligned_before_normalize_total():
    first, query, _ = create_donors()
    steps = {"normalize_total": 100, "log1p": True}
    model = streampca.fit(first, 2, **steps)
    x = concatenate([first, query], "outer")[
        20:, concatenate([first], "outer").var_names
    ].X.toarray()
    scores = (np.log1p(100 * x / x.sum(1, keepdims=True)) - model.mean) @ model.components.T
    with pytest.raises(InputError, match="align"):
        model.transform(query)
    np.testing.assert_allclose(model.transform(query, align="intersect"), scores, atol=1e-5)
    streampca.fit(first, 2, align="union", **steps).save("m.zarr")
    np.testing.assert_allclose(streampca.load("m.zarr").transform(query), scores, atol=1e-5)
    with pytest.warns(UserWarning, match="only 1 of the model's 8"):
        model.transform(query[:, :2], align="union")
    with pytest.raises(InputError, match="no feature in common"):
        model.transform(query[:, :1], align="union")


def test_absent_features_of_dense_data_are_missing_values():
    x = reference.make_factor_data(12, 20).reshape(12, 4, 5)
    grid = {"lat": [0.1, 10.1, 20.1, 30.1], "lon": np.arange(5)}
    z = xr.DataArray(x, grid, ("time", "lat", "lon"))
    inputs = [z[:6, :3], z[6:, :0:-1, 1:]]
    combined = xr.concat(inputs, "time", join="outer").values.reshape(12, -1)
    inputs[1] = inputs[1].assign_coords(lat=inputs[1].lat.astype("f4"))
    model = streampca.fit(inputs, 2, align="union", missing="mean")
    has_values = ~np.isnan(combined).all(0)
    filled = np.where(
        np.isnan(combined[:, has_values]),
        np.nanmean(combined[:, has_values], 0),
        combined[:, has_values],
    )
    expected = reference.compute_svd_variances(reference.center_columns(filled))[:2]
    np.testing.assert_allclose(model.explained_variance, expected)
    assert model.feature_shape == (4, 5)
    shared = streampca.fit(inputs, 2, align="intersect")
    reference.assert_matches_svd(shared, reference.center_columns(x[:, 1:3, 1:].reshape(12, -1)))


def test_permuted_features_are_reordered_without_align():
    x, order = reference.make_factor_data(20, 5), [3, 0, 4, 1, 2]
    data = anndata.AnnData(x, var=pd.DataFrame(index=list("abcde")))
    blocks = [data[:10].copy(), data[10:, order].copy()]
    for inputs in (blocks, iter(blocks)):
        model = streampca.fit(inputs, 2)
        reference.assert_matches_svd(model, reference.center_columns(x))
    np.testing.assert_allclose(model.transform(data[:, order]), model.transform(x))


def test_update_skips_aligned_files_that_were_counted():
    for index, data in enumerate(create_donors()):
        data.write_h5ad(f"{index}.h5ad")
    model = streampca.fit("[01].h5ad", 2, align="union", updatable=True).update("?.h5ad")
    combined = concatenate(create_donors(), "outer")[:, model.features.load_item_labels().tolist()]
    reference.assert_matches_svd(
        model, reference.center_columns(combined.X.toarray().astype(float))
    )


@pytest.mark.parametrize("density", [0.3, 0.001])
def test_compiled_sparse_selection_matches_scipy(density, tune):
    tune(min_compiled_selection_values=0, selection_window_bytes=20_000)
    rng = np.random.default_rng(0)
    x = scipy.sparse.random_array((50, 700), density=density, format="csr", dtype="f4", rng=rng)
    rows = np.flatnonzero(rng.random(50) < 0.7)
    for columns in (np.arange(700), np.arange(5, 700, 3), rng.permutation(700)[:500]):
        source = IndexedSource(create_sparse_source("x", x), rows, columns)
        with BufferPool() as buffer_pool:
            block = source.read(slice(0, len(rows)), slice(0, len(columns)), buffer_pool)
        expected = x[rows][:, columns].sorted_indices()
        for name in ("data", "indices", "indptr"):
            np.testing.assert_array_equal(getattr(block, name), getattr(expected, name))


def test_cli_writes_aligned_cells_with_annotations(shell):
    donors = create_donors()
    for index, data in enumerate(donors):
        data.obs["depth"], data.var["symbol"] = np.arange(20), data.var_names.str.upper()
        data.write_h5ad(f"{index}.h5ad")
    options = "--align", "intersect", "--select", "obs/depth=5:", "-k", 2
    result = shell("fit", "?.h5ad", *options, "--out", "run", "--scores", "pca.h5ad")
    combined, written = concatenate(donors, "inner"), anndata.read_h5ad("pca.h5ad")
    assert f"6 to 8 features each. Used: the {combined.n_vars} that all of them have" in result.out
    combined = combined[combined.obs.depth >= 5]
    assert written.obs.depth.to_dict() == combined.obs.depth.to_dict()
    assert written.var.symbol.tolist() == [name[0].upper() for name in combined.var_names]


def test_to_anndata_reindexes_loadings_to_the_query_genes():
    first, query, _ = create_donors()
    model = streampca.fit(first, 2, align="union")
    model.to_anndata(query)
    loadings = pd.DataFrame(model.components.T, model.feature_names)
    query.var_names_make_unique()
    np.testing.assert_array_equal(query.varm["PCs"], loadings.reindex(query.var_names).fillna(0))
    x = query.to_df().reindex(columns=model.feature_names, fill_value=0).to_numpy()
    np.testing.assert_allclose(query.obsm["X_pca"], (x - model.mean) @ loadings, atol=1e-5)


def test_select_features_accepts_names_made_unique():
    first = create_donors()[0]
    model = streampca.fit(first, 2, select_features=["a-1", "b", "g"])
    expected = np.linalg.eigvalsh(np.cov(first.X.toarray()[:, [1, 3, 7]].T))[:0:-1]
    np.testing.assert_allclose(model.explained_variance, expected, rtol=1e-5)


def test_10x_files_with_different_gene_ids_are_aligned_by_symbol():
    donors = create_donors()
    donors[0].write_h5ad("0.h5ad")
    for index, data in enumerate(donors[1:], 1):
        with h5py.File(f"{index}.h5", "w") as file:
            stored = {"data": data.X.data, "indices": data.X.indices, "indptr": data.X.indptr}
            stored |= {"shape": data.shape[::-1], "barcodes": np.array(data.obs_names, "S")}
            stored["gene_names"] = np.array(data.var_names, "S")
            stored["genes"] = np.array([f"{index}.{n}" for n in range(data.n_vars)], "S")
            for name, values in stored.items():
                file[f"GRCh38/{name}"] = values
    combined = concatenate(donors, "inner")
    model = streampca.fit(["1.h5", "2.h5", "0.h5ad"], 2, align="intersect")
    x = combined[:, model.feature_names].X.toarray().astype(float)
    reference.assert_matches_svd(model, reference.center_columns(x))


def test_repeated_name_matches_the_selected_feature_type_in_a_query():
    var = pd.DataFrame({"kind": ["gene"] * 2 + ["antibody"] * 3}, ["CD4", "x", "CD4", "y", "z"])
    x = reference.make_counts(20, 5, 0).astype("f4")
    cells = anndata.AnnData(scipy.sparse.csr_array(x), var=var)
    model = streampca.fit(cells, 2, select={"var/kind": "antibody"}, align="union")
    expected = (x[:, 2:] * [1, 1, 0] - model.mean) @ model.components.T
    np.testing.assert_allclose(model.transform(cells[:, :4].copy()), expected, atol=1e-5)


def test_vector_key_error_does_not_suggest_align():
    data = xr.DataArray(np.eye(3), {"sample": [1, 2, 3]}, ("sample", "x"))
    weights = xr.DataArray([1, 2, 3], {"sample": [1, 2, 4]})
    with pytest.raises(streampca.OptionError, match=r"lacks 1 .* such as 3 .* Add them"):
        streampca.fit(data, 1, sample_weight=weights)


def test_axis_with_repeated_numbers_is_compared_when_aligning():
    values = np.random.default_rng(0).normal(size=(30, 2, 5))
    coordinates = {"lat": [0.0, 10], "mz": [1.0, 2, 2, 3, 4]}
    field = xr.DataArray(values, dims=("time", "lat", "mz"), coords=coordinates)
    other, model = field.assign_coords(mz=field.mz * 10), streampca.fit(field, 2)
    np.testing.assert_allclose(model.transform(field[:, ::-1]), model.transform(field), atol=1e-9)
    with pytest.raises(streampca.InputError, match="other feature labels"):
        model.transform(other[:, ::-1])
    with pytest.raises(streampca.InputError, match="other feature labels"):
        streampca.fit([field, other], 2, align="intersect")


def test_selected_level_is_compared_with_the_scalar_level_of_a_model():
    values = np.random.default_rng(0).normal(size=(30, 2, 5))
    level = ("level", [500, 850], {"units": "hPa"})
    field = xr.DataArray(values, dims=("time", "level", "x"), coords={"level": level})
    model = streampca.fit(field.sel(level=500), 2)
    expected = model.transform(values[:, 0])
    np.testing.assert_allclose(model.transform(field, select={"level": 500}), expected, atol=1e-9)
    with pytest.raises(streampca.InputError, match="level=850 hPa, but the fitted data"):
        model.transform(field, select={"level": 850})


@pytest.mark.parametrize("prefix", ["", "chr"])
@pytest.mark.parametrize("selector", ["1:2", "chr1:chr2", "1,2", ["chr1", "chr2"]])
def test_chromosomes_are_selected_with_or_without_their_prefix(prefix, selector):
    names = ("variant", [prefix + name for name in ["1", "1", "2", "10", "X"]])
    data = xr.DataArray(np.eye(5), dims=("sample", "variant"), coords={"chromosome": names})
    assert streampca.open(data, select={"chromosome": selector}).shape == (5, 3)
