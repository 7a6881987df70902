"""The shared intermediate results of a dask array are computed once, within the memory budget."""

import time

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse

import streampca
from streampca.execution.dask_inputs import shared_graph, spill
from tests import lazy_arrays
from tests.conftest import REPO_ROOT, SOLVERS, force_large_job, run_python
from tests.lazy_arrays import DERIVED_ARRAYS, CountingArray
from tests.reference import assert_matches_svd, preprocess


@pytest.fixture
def small_blocks():
    with force_large_job(25, 25):
        yield


@pytest.fixture
def spilled_sizes(monkeypatch, tmp_path, tune):
    """Leave no memory for cached values, and yield the list of the sizes of those that spill."""
    sizes, initialize = [], spill.SpilledValue.__init__

    def record_size(self, directory_name, size):
        sizes.append(size)
        initialize(self, directory_name, size)

    tune(cache_fraction=1)
    monkeypatch.setattr(spill.SpilledValue, "__init__", record_size)
    with dask.config.set(temporary_directory=str(tmp_path / "spill")):
        yield sizes
    assert not list(tmp_path.glob("spill/*"))


def assert_fit_is_correct(source, derived, level_count, **options):
    """Assert accuracy, the read count, and bit-identity with a fit of the computed array."""
    lazy = getattr(derived, "data", derived)
    values = lazy.compute()
    source.reset()
    model = streampca.fit(derived, 3, threads=2, **options)
    assert source.count_full_reads() <= model.passes + level_count
    assert_matches_svd(model, preprocess(values))
    computed = streampca.fit(da.from_array(values, lazy.chunks), 3, threads=2, **options)
    np.testing.assert_array_equal(model.components, computed.components)


@pytest.mark.parametrize("name", DERIVED_ARRAYS)
def test_fit_reads_once_per_pass_and_reduction_level(name, small_blocks, spilled_sizes):
    derive, level_count = DERIVED_ARRAYS[name]
    source = CountingArray(chunks=(25, 6))
    assert_fit_is_correct(source, derive(source.array), level_count, solver="covariance")


def test_fit_shares_flox_groupby_reduction(small_blocks):
    pytest.importorskip("flox")
    source = CountingArray()
    assert_fit_is_correct(
        source, lazy_arrays.compute_anomalies(source.array, flox=True), 1, solver="covariance"
    )


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("name", ["standardized", "rows centered", "overlap"])
def test_reductions_are_shared_along_either_axis(name, solver, small_blocks):
    derive, level_count = DERIVED_ARRAYS[name]
    source = CountingArray((150, 300), (25, 25))
    assert_fit_is_correct(source, derive(source.array), level_count, solver=solver)


@pytest.mark.parametrize("name", ["standardized", "chain", "groupby", "overlap", "cumulative"])
def test_source_chunks_are_reread_not_cached(name, small_blocks, spilled_sizes, monkeypatch):
    cached_bytes, compute = [0], shared_graph.SharedGraph._compute

    def record_cached_bytes(self, *arguments):
        result = compute(self, *arguments)
        cached_bytes.append(sum(entry.size for entry in self._cache.values()))
        return result

    monkeypatch.setattr(shared_graph.SharedGraph, "_compute", record_cached_bytes)
    source = CountingArray((1000, 12))
    streampca.fit(DERIVED_ARRAYS[name][0](source.array), 3, threads=1, solver="covariance")
    assert 0 < max(cached_bytes) < source.values.nbytes / 2


def test_model_methods_share_reductions(small_blocks):
    source = CountingArray()
    x, values = source.array - source.array.mean(0), source.values - source.values.mean(0)
    model = streampca.fit(values, 3)
    scores = model.transform(values)

    def assert_read_count(result):
        assert source.count_full_reads() <= 2
        source.reset()
        return result

    assert assert_read_count(model.evaluate(x)).within_tol
    np.testing.assert_allclose(
        np.load(assert_read_count(model.transform(x, out="s.npy"))), scores, atol=1e-9
    )
    np.testing.assert_allclose(assert_read_count(model.transform(x).compute()), scores, atol=1e-9)
    reconstructed = np.load(assert_read_count(model.reconstruct(x, out="r.npy")))
    np.testing.assert_allclose(reconstructed, model.inverse_transform(scores), atol=1e-9)


@pytest.mark.parametrize("rows", [25, 200])
def test_list_of_arrays_shares_reduction(rows, small_blocks):
    source = CountingArray()
    mean = source.array.mean(0)
    arrays = [source.array[start : start + rows] - mean for start in range(0, 400, rows)]
    model = streampca.fit(arrays, 3, solver="covariance", threads=1)
    assert source.count_full_reads() == 2
    assert_matches_svd(model, preprocess(source.values))


def test_list_of_arrays_is_optimized_as_one_graph():
    x, calls = CountingArray().array, []
    mean = x.mean(0)

    def optimize(graph, keys):
        calls.append(keys)
        return da.optimize(graph, keys)

    with dask.config.set(array_optimize=optimize):
        streampca.fit([block - mean for block in x.blocks], 3)
    assert len(calls) == 1


@pytest.mark.parametrize("name", DERIVED_ARRAYS)
def test_lazy_transform_reads_once_per_reduction_level(name):
    derive, level_count = DERIVED_ARRAYS[name]
    source = CountingArray((200, 12), (25, 6))
    derived = derive(source.array)
    lazy = getattr(derived, "data", derived)
    values = lazy.compute()
    model = streampca.fit(values, 3)
    source.reset()
    scores = model.transform(lazy)
    assert source.count_full_reads() == 0
    expected = (values - values.mean(0)) @ model.components.T
    np.testing.assert_allclose(scores.compute(), expected, atol=1e-9)
    assert source.count_full_reads() <= 1 + level_count


def test_lazy_reconstruction_computes_with_its_input():
    source = CountingArray()
    x, values = source.array - source.array.mean(0), source.values - source.values.mean(0)
    reconstructed = streampca.fit(values, 12).reconstruct(x)
    np.testing.assert_allclose((reconstructed - x).compute(), 0, atol=1e-9)


def test_lazy_transform_does_not_read_ahead_of_slow_reduction():
    source, read_counts = CountingArray(), []

    def delay(mean):
        time.sleep(0.2)
        read_counts.append(source.count_full_reads())
        return mean

    x = source.array - da.from_delayed(dask.delayed(delay)(source.array.mean(0)), (12,), float)
    streampca.fit(source.values, 3).transform(x).compute(num_workers=4)
    assert read_counts == [1]


@pytest.mark.parametrize(
    "select",
    [
        lambda x: x[:, x.std(0) > x.std(0).mean()],
        lambda x: x[x[:, 0] > x[:, 0].mean()],
        lambda x: x[x[:, 0] > x[0, 0]][:, x.std(0) > x.std(0).mean()],
    ],
    ids=["columns", "rows", "both"],
)
def test_fit_accepts_unknown_chunk_sizes(select, small_blocks):
    source = CountingArray(chunks=(25, 6))
    selected = select(source.array)
    assert_matches_svd(streampca.fit(selected, 3), preprocess(select(source.values)))
    assert np.isnan(selected.shape).any()


def test_sparse_blocks_share_reduction(small_blocks):
    source = CountingArray(sparse=True)
    x = source.array
    sums = x.map_blocks(lambda b: np.asarray(abs(b).sum(0)), chunks=(1, 12), meta=np.empty((0, 0)))
    scaled = da.map_blocks(
        lambda block, total: scipy.sparse.csr_matrix(block.multiply(1 / total)),
        x,
        sums.sum(0, keepdims=True),
        meta=x._meta,
    )
    model = streampca.fit(scaled, 3, solver="covariance", threads=1)
    assert source.count_full_reads() == 2 + 1 / x.npartitions  # one block gives the density
    assert_matches_svd(model, preprocess(source.values / abs(source.values).sum(0)))


def test_chunk_spanning_rounds_is_computed_once(small_blocks):
    source = CountingArray(chunks=(200, 12))
    assert_fit_is_correct(source, source.array, 0, solver="covariance")


def test_reductions_are_shared_without_task_fusion(small_blocks):
    source = CountingArray()
    with dask.config.set({"optimization.fuse.active": False}):
        assert_fit_is_correct(
            source, DERIVED_ARRAYS["overlap"][0](source.array - source.array.mean(0)), 1
        )


def test_plan_reads_no_data():
    source = CountingArray()
    streampca.plan(DERIVED_ARRAYS["chain"][0](source.array), 3)
    assert source.count_full_reads() == 0


def test_spill_files_are_removed_after_failure(small_blocks, spilled_sizes):
    x = lazy_arrays.rechunk_all_to_all(CountingArray().array)
    with pytest.raises(streampca.InputError, match="inf"):
        streampca.fit(x + np.inf, 3)
    assert spilled_sizes


def test_unwritable_spill_directory_raises_storage_error(small_blocks, spilled_sizes, tmp_path):
    (tmp_path / "spill").touch()
    with pytest.raises(streampca.StorageError, match="temporary-directory"):
        streampca.fit(lazy_arrays.rechunk_all_to_all(CountingArray().array), 3)


def test_oversized_task_is_rejected_before_any_read():
    source = CountingArray((2000, 12), (100, 12))
    wide = da.tile(source.array, (1, 500)).rechunk((100, 600))
    sorted_array = wide.rechunk(-1).map_blocks(np.sort, axis=0).rechunk(wide.chunks)
    with pytest.raises(streampca.BudgetError, match=r"96.* MB at once.*smaller chunks") as caught:
        streampca.fit(sorted_array, 2, memory="200MB", solver="randomized")
    assert source.count_full_reads() == 0 and caught.value.needed > 200e6


@pytest.mark.parametrize(
    "statement",
    [
        "streampca.fit(rechunk_all_to_all(x), 2, **budget)",
        "streampca.fit(y := (x - x.mean(0)) / x.std(0), 2, **budget).transform(y).compute()",
        "streampca.fit(x[:, x.std(0) > 0.1], 2, **budget)",
    ],
    ids=["all-to-all", "fit and lazy scores", "mask"],
)
def test_peak_memory_is_within_budget(statement):
    code = f"""import dask, streampca
from streampca.execution.resources import get_peak_memory
from tests.lazy_arrays import make_large_array, rechunk_all_to_all
dask.config.set(num_workers=2)
x, budget, before = make_large_array(), dict(memory="100MB"), get_peak_memory()
{statement}
print(get_peak_memory() - before)"""
    assert int(run_python(code, cwd=REPO_ROOT)) < 100e6
