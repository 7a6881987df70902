"""The panel cache serves every later pass that may use its values, and no other."""

import json
import math
import pickle
import shlex

import numpy as np
import pytest
import scipy.sparse

import streampca
from streampca.basics import ROWS
from streampca.execution.panel_cache import CacheEntry, PanelCache
from streampca.solvers.plans import Strategy
from tests import stores
from tests.conftest import STRATEGIES, force_large_job
from tests.reference import assert_matches_svd, make_counts, make_factor_data, preprocess
from tests.sources import count_command_reads, open_counting

ITERATION_OVER_ROWS = Strategy("randomized", ROWS)


def count_rows(reads):
    return sum(rows.stop - rows.start for rows, _ in reads)


def create_cache():
    return PanelCache({(0, 10): 40.0, (10, 20): 40.0, (20, 30): 40.0})


def test_admit_accepts_planned_ranges_up_to_capacity():
    cache, keys = create_cache(), [(0, 10), (5, 10), (0, 10), (10, 20), (20, 30)]
    assert [cache.admit(key, 100) for key in keys] == [True, False, True, True, False]


def test_shrink_evicts_last_ranges():
    cache = create_cache()
    for key in reversed(cache.planned_bytes):
        assert cache.admit(key, 120)
        cache.entries[key] = CacheEntry([], {})
    cache.shrink(50, ".")
    assert list(cache.entries) == [(0, 10)]
    assert not cache.admit((10, 20), 50)


def test_cache_unpickles_as_the_live_instance_or_else_without_entries():
    cache = create_cache()
    cache.entries[0, 10] = CacheEntry([], {})
    pickled, planned_bytes = pickle.dumps(cache), cache.planned_bytes
    assert pickle.loads(pickled) is cache
    del cache
    copy = pickle.loads(pickled)
    assert not copy.entries and copy.planned_bytes == planned_bytes
    assert pickle.loads(pickled) is copy


@pytest.mark.parametrize("dtype", ["u1", "f2"])
def test_blocks_are_cached_in_stored_dtype_if_panels_exceed_budget(dtype, tune):
    x = (100 + 300 * make_factor_data(20_000, 1000, offset=0)).clip(0, 255).astype(dtype)
    path, options = stores.write_hdf5(x), {"solver": "randomized", "threads": 1}
    tune(forced_block_length=500, forced_strategies=(STRATEGIES[2],), max_cached_fraction=math.inf)
    dataset, reads = open_counting(path)
    model = streampca.fit(dataset, 3, memory="150MB", **options)  # panels would take 80 MB
    assert model.passes >= 3 and sum(rows.stop - rows.start for rows, _ in reads) == len(x)
    np.testing.assert_array_equal(model.components, streampca.fit(path, 3, **options).components)


@pytest.mark.parametrize("cached_type", ["float32", "float64", "sparse", "stored"])
def test_evaluation_and_scores_read_nothing_after_cached_fit(cached_type, shell, tune):
    dtype = {"stored": "u1", "float64": "f8"}.get(cached_type, "f4")
    x = make_counts(4000 if cached_type == "stored" else 200, 400).astype(dtype)
    np.save("w.npy", weights := 1 + np.arange(len(x)) % 3)
    path = stores.write_hdf5(x)
    if cached_type == "sparse":
        scipy.sparse.save_npz(path := "x.npz", scipy.sparse.csr_array(x))
    if cached_type == "stored":  # about 4 MB, and float32 panels would take 8 MB
        tune(cache_fraction=0.005, max_cached_fraction=math.inf)
    options = shlex.split("-k 1 --sample-weight w.npy --scale --memory 1GB --threads 1 --json")
    strategies = [ITERATION_OVER_ROWS]
    with force_large_job(50, 50, strategies):
        with count_command_reads() as fit_reads:
            shell("fit", path, *options, "--no-evaluate")
        with count_command_reads() as reads:
            summary = json.loads(shell("fit", path, *options, "-o", "run", "--scores", "s.npy").out)
    assert 0 < count_rows(reads) == count_rows(fit_reads) <= 2 * len(x)
    model = streampca.load("run")
    a = (x - model.mean) / np.where(model.std > 0, model.std, 1)
    np.testing.assert_allclose(np.load("s.npy"), a @ model.components.T, atol=1e-5)
    residuals = a - a @ model.components.T @ model.components
    error = np.average(np.square(residuals).sum(axis=1), weights=weights)
    assert summary["evaluation"]["reconstruction_error"] == pytest.approx(error, rel=1e-5)
    assert summary["evaluation"]["within_tol"]


@pytest.mark.parametrize(("cache_fraction", "read_count"), [(0.9, 2), (1e-6, 3)])
def test_evaluation_uses_variable_genes_cached_by_covariance_pass(
    cache_fraction, read_count, shell, tune
):
    x = make_counts(600, 200).astype("f4")
    scipy.sparse.save_npz("x.npz", scipy.sparse.csr_array(x))
    options = "-k 2 --log1p --highly-variable 20 --scale --clip 3 --solver covariance --memory 1GB"
    outputs = "--json", "-o", "run", "--scores", "s.npy"
    tune(cache_fraction=cache_fraction, min_compiled_values=1)
    with force_large_job(50, 50), count_command_reads() as reads:
        summary = json.loads(shell("fit", "x.npz", *options.split(), "--threads", 1, *outputs).out)
    assert round(count_rows(reads) / len(x)) == read_count
    model = streampca.load("run")
    np.testing.assert_allclose(np.load("s.npy"), model.transform(x), atol=1e-5)
    assert summary["evaluation"]["pve"] == pytest.approx(model.evaluate(x).pve, rel=1e-6)
    assert summary["evaluation"]["within_tol"]


def test_update_reservation_frees_capacity():
    cache = PanelCache({(0, 10): 9000.0, (10, 20): 9000.0})
    assert cache.admit((0, 10), 15_000) and not cache.admit((10, 20), 15_000)
    cache.entries[0, 10] = CacheEntry([np.zeros(10)], {})
    cache.update_reservation((0, 10))
    assert cache.admit((10, 20), 15_000)


def test_cache_survives_fallback_to_another_solver(tune):
    x = np.random.default_rng(0).standard_normal((3000, 900))
    tune(
        forced_block_length=500,
        forced_strategies=(ITERATION_OVER_ROWS, Strategy("covariance", ROWS)),
        expected_iterations=0,
        max_break_even_passes=0,
        max_pass_count=4,
        float64_flops=4e9,
    )
    dataset, reads = open_counting(stores.write_hdf5(x))
    assert streampca.plan(dataset, 5).solver == "randomized"
    model = streampca.fit(dataset, 5)
    assert model.solver == "covariance" and model.passes >= 4
    assert count_rows(reads) == len(x)
    assert_matches_svd(model, preprocess(x))


def test_cached_blocks_survive_fallback_to_float64(tune):
    x = (100 + make_factor_data(8000, 500, [900, 1e-2, 1e-3], offset=0, noise=1e-3)).astype("f2")
    x[:, 0] *= 200
    tune(
        forced_block_length=500,
        forced_strategies=(ITERATION_OVER_ROWS,),
        min_float32_flops=0,
        max_cached_fraction=math.inf,
        cache_fraction=0.012,
    )
    dataset, reads = open_counting(stores.write_hdf5(x))
    options = {"solver": "randomized", "memory": "1GB", "threads": 1}
    assert streampca.plan(dataset, 3, **options).precision == "float32"
    model = streampca.fit(dataset, 3, **options)
    assert model.summary()["precision"] == "float64"
    assert count_rows(reads) == len(x)
    assert_matches_svd(model, preprocess(x))


def test_filled_values_are_counted_in_ranges_that_subsample_cached(tune):
    x = make_factor_data(4000, 300).astype("f4")
    x[is_missing := np.random.default_rng(0).random(x.shape) < 0.01] = np.nan
    tune(forced_block_length=128, forced_strategies=(ITERATION_OVER_ROWS,), max_cached_fraction=0)
    model = streampca.fit(stores.write_hdf5(x), 3, missing="mean")
    assert model.passes % 1  # it started from a subsample
    assert model.history.filled_value_count == is_missing.sum()
