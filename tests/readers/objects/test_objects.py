"""Views and lazy objects are read a block at a time, and give what their own library gives."""

from types import SimpleNamespace

import anndata
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import xarray as xr

import streampca
from streampca.basics import BufferPool, split_range
from tests.conftest import SOLVERS
from tests.reference import make_counts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:anndata")

RNG = np.random.default_rng(0)
X = make_counts(90, 40).astype(float)
LAYOUTS = {"dense": np.asarray, "csr": scipy.sparse.csr_matrix, "csc": scipy.sparse.csc_matrix}
VIEWS = {
    "row mask": (np.arange(90) % 7 > 1, slice(None)),
    "column mask": (slice(None), np.arange(40) % 3 > 0),
    "slices": (slice(80, 5, -2), slice(3, 30)),
    "shuffled": (RNG.permutation(90)[:70], RNG.permutation(40)[:25]),
    "repeated": (np.sort(RNG.integers(0, 90, 120)), np.array([3, 3, 9, -1, 20, 21])),
}


@pytest.fixture(autouse=True)
def small_windows(tune):
    tune(selection_window_bytes=2000)


def compute_variances(x, count=3):
    return np.linalg.eigvalsh(np.cov(x, rowvar=False))[::-1][:count]


def create_anndata(layout, backed):
    cells = anndata.AnnData(layout(X), layers={"twice": layout(2 * X)}, obsm={"few": X[:, :5]})
    cells.raw = anndata.AnnData(layout(np.hstack([X, X + 1])))
    if not backed:
        return cells
    cells.write_h5ad("x.h5ad", compression="gzip")
    return anndata.read_h5ad("x.h5ad", backed="r")


@pytest.mark.filterwarnings("ignore:.* names are not unique")
@pytest.mark.parametrize("backed", [False, True], ids=["in memory", "backed"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("view", VIEWS)
def test_anndata_view_reads_within_declared_buffer(view, layout, backed, monkeypatch):
    rows, columns = VIEWS[view]
    cells = create_anndata(LAYOUTS[layout], backed)[rows, columns]
    for module in ("anndata", "aligned_mapping", "raw"):  # where a view's matrices are copied
        monkeypatch.setattr(f"anndata._core.{module}._subset", None)
    matrices = {
        "X": X[rows][:, columns],
        "layers/twice": 2 * X[rows][:, columns],
        "raw/X": np.hstack([X, X + 1])[rows],
        "obsm/few": X[rows, :5],
    }
    for name, expected in matrices.items():
        source = streampca.open(cells, dataset=name).source
        assert source.shape == expected.shape
        for axis in (0, 1):
            for index_range in split_range(source.shape[axis], 17):
                with BufferPool() as buffer_pool:
                    block = source.read(*source.get_block_slices(axis, index_range), buffer_pool)
                if source.sparse:
                    assert block.has_canonical_format
                    assert block.nnz <= source.bound_value_count(block.shape)
                    block = block.toarray()
                np.testing.assert_array_equal(
                    block, expected[source.get_block_slices(axis, index_range)]
                )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("solver", SOLVERS)
def test_anndata_view_is_fitted_and_transformed(layout, solver, large_job):
    rows, columns = VIEWS["shuffled"]
    cells, x = (
        create_anndata(LAYOUTS[layout], True)[np.sort(rows), columns],
        X[np.sort(rows)][:, columns],
    )
    model = streampca.fit(cells, 3, solver=solver, tol=1e-9)
    np.testing.assert_allclose(model.explained_variance, compute_variances(x), rtol=1e-9)
    assert list(model.feature_names) == list(cells.var_names)
    scores = xr.open_zarr(model.transform(cells, out="s.zarr")).scores
    np.testing.assert_allclose(scores, (x - x.mean(0)) @ model.components.T, atol=1e-9)
    assert list(scores.obs.values) == list(cells.obs_names)
    np.testing.assert_allclose(np.asarray(model.transform(cells)), scores, atol=1e-9)


def test_anndata_views_have_distinct_fingerprints():
    cells = create_anndata(scipy.sparse.csr_matrix, True)
    first, second = cells[:45], cells[45:]
    assert streampca.open(first).fingerprint != streampca.open(second).fingerprint
    updated = streampca.fit(first, 3, updatable=True).update(second)
    for model in (updated, updated.update(cells[:45]), streampca.fit([first, second], 3)):
        np.testing.assert_allclose(model.explained_variance, compute_variances(X))
    with pytest.raises(streampca.InputError, match="empty"):
        streampca.fit(cells[:0], 1)


def test_anndata_view_of_dask_matrix_stays_lazy():
    rows, columns = VIEWS["shuffled"]
    cells = anndata.AnnData(da.from_array(X, (20, 15)))[rows, columns]
    model = streampca.fit(cells, 3)
    np.testing.assert_allclose(model.explained_variance, compute_variances(X[rows][:, columns]))
    assert isinstance(model.transform(cells), da.Array)


class Signal:
    """What is read of a HyperSpy signal, which lists axes from the fastest to the slowest."""

    __module__ = "hyperspy.signal"

    def __init__(self, data, names):
        axes = [
            SimpleNamespace(name=name, units="nm", axis=0.5 * np.arange(size), index_in_array=index)
            for index, (name, size) in enumerate(zip(names, data.shape, strict=True))
        ]
        self.data = data
        self.axes_manager = SimpleNamespace(navigation_axes=axes[1::-1], signal_axes=axes[:1:-1])

    def __array__(self, dtype=None, copy=None):
        raise AssertionError("The signal was loaded whole.")


@pytest.mark.parametrize("names", [("y", "x", "energy"), (None, None, None)])
def test_signal_navigation_axes_are_samples(names):
    signal = Signal(da.from_array(X.reshape(9, 10, 40), (2, 5, 40)), names)
    model = streampca.fit(signal, 3)
    np.testing.assert_allclose(model.explained_variance, compute_variances(X))
    assert isinstance(model.transform(signal), da.Array)
    assert streampca.open([signal, signal]).shape == (180, 40)
    scores = xr.open_zarr(model.transform(signal, out="s.zarr")).scores
    across = names[1] or "axis_1"
    assert scores.shape == (9, 10, 3) and scores.dims[1] == across
    assert scores[across].units == "nm" and scores[across][3] == 1.5


class Foreign:
    """An array with a dtype of its own, as TensorStore's is, that notes its largest read."""

    dtype, shape, largest = "float64 of its own", X.shape, 0

    def __getitem__(self, region):
        self.largest = max(self.largest, X[region].size)
        return X[region]

    def __array__(self, dtype=None, copy=None):
        return self[:, :]


def test_array_with_foreign_dtype_is_sliced(large_job):
    model = streampca.fit(values := Foreign(), 3, tol=1e-9)
    np.testing.assert_allclose(model.explained_variance, compute_variances(X), rtol=1e-9)
    assert 0 < values.largest < X.size / 2


def test_tables_are_converted_in_blocks():
    frame = pd.DataFrame(X).add_prefix("c").astype({"c0": "int32", "c1": "float32"})
    lazy, table = dd.from_pandas(frame, 4), pa.Table.from_pandas(frame)
    assert streampca.open(lazy).source.graph and not streampca.open(table).source.is_view
    for data in (lazy, table):
        np.testing.assert_allclose(streampca.fit(data, 3).explained_variance, compute_variances(X))
    table_with_null = pa.table({"a": [1, 2, None, 7], "b": [1, 5, 2, 3]})
    model = streampca.fit(table_with_null, 2, missing="drop-samples")
    np.testing.assert_allclose(
        model.explained_variance, compute_variances([[1, 1], [2, 5], [7, 3]])
    )
    with pytest.raises(streampca.InputError, match="The table has no numeric column"):
        streampca.fit(pa.table({"a": ["x", "y"]}), 1)
