"""`highly_variable` inverts the logarithm that `uns/log1p/base` records, as scanpy does."""

import anndata
import numpy as np
import pytest
import scipy.sparse

import streampca
from tests.reference import make_counts

scanpy = pytest.importorskip("scanpy")


def make_cells(base, layout=np.asarray):
    generator = np.random.default_rng(0)
    sizes, probabilities = generator.uniform(0.3, 5, 300), generator.uniform(0.1, 0.9, 300)
    counts = generator.negative_binomial(sizes, probabilities, (120, 300)).astype(float)
    cells = anndata.AnnData(layout(counts), layers={"counts": counts.copy()})
    scanpy.pp.normalize_total(cells, target_sum=1e4)
    scanpy.pp.log1p(cells, base=base)
    return cells


def select_with_scanpy(cells):
    scanpy.pp.highly_variable_genes(cells, n_top_genes=50)
    return cells.var["highly_variable"].to_numpy()


@pytest.mark.parametrize("base", [None, 2, 10])
@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_matrix])
@pytest.mark.parametrize("storage", ["h5ad", "zarr", "memory"])
def test_variable_genes_match_scanpy(base, layout, storage):
    data = cells = make_cells(base, layout)
    if storage != "memory":
        getattr(cells, f"write_{storage}")(data := f"cells.{storage}")
    model = streampca.fit(data, 2, highly_variable=50)
    np.testing.assert_array_equal(model.kept_features, select_with_scanpy(cells))
    assert (f"base {base}" in " ".join(model.summary()["reading_notes"])) == (base is not None)


def test_recorded_base_is_ignored_when_log1p_is_applied():
    make_cells(2).write_h5ad("cells.h5ad")
    options = {"normalize_total": 1e4, "log1p": True, "highly_variable": 50}
    model = streampca.fit("cells.h5ad", 2, dataset="layers/counts", **options)
    np.testing.assert_array_equal(model.kept_features, select_with_scanpy(make_cells(None)))


def test_fit_rejects_inputs_with_different_bases():
    make_cells(2).write_h5ad("a.h5ad")
    make_cells(None).write_h5ad("b.h5ad")
    with pytest.raises(streampca.InputError, match="different values of uns/log1p/base"):
        streampca.fit(["a.h5ad", "b.h5ad"], 2, highly_variable=50)


def test_fit_rejects_counts_without_logarithm():
    with pytest.raises(streampca.InputError, match="no logarithm taken"):
        streampca.fit(make_counts(90, 30, depth=2), 3, highly_variable=5)


@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_array, scipy.sparse.csc_array])
def test_std_is_of_logarithms_when_log1p_is_the_only_step(layout):
    counts = make_counts(90, 24, depth=2)
    model = streampca.fit(layout(counts), 3, log1p=True, highly_variable=10, scale=True)
    expected = np.log1p(counts, dtype=float).std(axis=0, ddof=1)
    np.testing.assert_allclose(model.std[model.kept_features], expected[model.kept_features])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"normalize_total": 1e4},
        {"normalize_total": "median", "sample_weight": np.linspace(1, 3, 90)},
        {"normalize_l2": True, "select_samples": "5:70", "select_features": np.arange(300) % 5 > 0},
        {"normalize_total": 1e4, "missing": "mean"},
    ],
)
def test_fused_statistics_match_dense_statistics(options, tune):
    tune(min_compiled_values=1, forced_block_length=32)
    counts = make_cells(None).layers["counts"][:90].astype("f4")
    if "missing" in options:  # one block then takes the general path
        counts[40, 3] = np.nan
    expected, actual = (
        streampca.fit(layout(counts), 3, log1p=True, highly_variable=50, scale=True, **options)
        for layout in (np.asarray, scipy.sparse.csr_array)
    )
    np.testing.assert_array_equal(actual.kept_features, expected.kept_features)
    np.testing.assert_allclose(actual.std, expected.std, rtol=1e-9)


@pytest.mark.parametrize(("value", "message"), [(-1, "-1 or less"), (np.inf, "infinite")])
def test_fused_statistics_locate_invalid_value(value, message, tune):
    tune(min_compiled_values=1)
    counts = make_counts(90, 24, depth=2).astype("f4")
    counts[40, 3] = value
    with pytest.raises(streampca.InputError, match=f"{message}.* row 40, column 3"):
        streampca.fit(scipy.sparse.csr_array(counts), 3, log1p=True, highly_variable=10)
