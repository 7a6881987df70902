"""Workers cache panels, downloads and shared results of dask graphs."""

import contextlib
import gc
import math
import os
import pickle
from functools import partial

import dask.array as da
import numpy as np
import pytest
from distributed import get_task_stream

import streampca
from streampca.execution.cluster.executor import ClusterExecutor
from streampca.execution.panel_cache import PanelCache
from streampca.execution.resources import get_peak_memory
from streampca.execution.rounds import TaskRanges
from streampca.readers.filesystems.downloads import DownloadCache
from tests import lazy_arrays, stores
from tests.conftest import STRATEGIES
from tests.execution.cluster.worker_source import open_on_workers
from tests.http_server import server  # noqa: F401
from tests.local_cluster import start_local_cluster, wait_until
from tests.reference import assert_matches_svd, make_counts, make_factor_data, preprocess

X = make_factor_data(400, 60).astype("f4")


def count_open_downloads():
    gc.collect()
    return sum(type(d) is DownloadCache and d.file.is_open for d in gc.get_objects())


def count_live_caches():
    gc.collect()
    return sum(type(value) is PanelCache for value in gc.get_objects())


@pytest.mark.parametrize("source_type", ["zarr shards", "h5ad csr"])
def test_workers_cache_blocks_between_passes_and_release_them(
    client, source_type, many_rounds, tune
):
    data, matrix = stores.SOURCES[source_type](x := make_counts(400, 200)), preprocess(x)
    tune(forced_strategies=(STRATEGIES[2],))

    def fit_and_count_reads():
        dataset, count_reads = open_on_workers(data)
        return streampca.fit(dataset, 3, scheduler=client), count_reads().total()

    cached_model, cached_reads = fit_and_count_reads()
    tune(cache_fraction=0, cache_write_byte_seconds=math.inf)
    uncached_model, uncached_reads = fit_and_count_reads()
    tune(cache_fraction=0.9, max_pass_count=3)
    with pytest.raises(streampca.ConvergenceError) as _retained_traceback:
        streampca.fit(data, 3, tol=1e-9, scheduler=client)
    wait_until(lambda: not any(client.run(count_live_caches).values()))
    assert_matches_svd(cached_model, matrix)
    np.testing.assert_array_equal(cached_model.components, uncached_model.components)
    # The scheduler may move a few tasks to an idle worker.
    assert cached_model.passes >= 4 and cached_reads < 2 * uncached_reads / cached_model.passes


def test_cache_is_sent_once_and_survives_dropped_replicas(client):
    sizes = {(start, start + 1): 1.0 for start in range(5000)}
    scheduler, workers = client.cluster.scheduler, list(client.nthreads())

    def admit_range(cache, key):
        return cache.planned_bytes == sizes and cache.admit(key, 1)

    def admit_on_each_worker(key):
        calls = (client.submit(admit_range, future, key, workers=[w], pure=False) for w in workers)
        return client.gather(list(calls))

    def drop_replicas():
        client.amm.run_once()
        return len(client.who_has([future])[future.key]) == 1

    with contextlib.closing(ClusterExecutor(client)) as cluster:
        cluster.set_cache(PanelCache(sizes))
        for worker in workers:
            *_, future = cluster.create_fold_call("fold", TaskRanges(None, worker), None, "round")
        assert admit_on_each_worker((0, 1)) == [True, True]
        wait_until(drop_replicas)
        assert admit_on_each_worker((1, 2)) == [False, False]  # both caches are still full
        holders = scheduler.tasks[future.key].dependents
        holders = [task for task in holders if "retained" in task.key]
        assert len(holders) == 2 and not any(task.loose_restrictions for task in holders)
        assert all(len(pickle.dumps(task.run_spec)) < len(sizes) for task in holders)


@pytest.mark.parametrize("is_direct", [False, True])
def test_states_are_merged_on_the_client_or_on_a_worker(client, is_direct, monkeypatch, tune):
    tune(forced_block_length=50)
    monkeypatch.setattr(client, "direct_to_workers", is_direct)
    with get_task_stream(client) as stream:
        model = streampca.fit(stores.write_hdf5(X), 3, scheduler=client)
    assert_matches_svd(model, preprocess(X))
    assert any("merge" in task["key"] for task in stream.data) != is_direct


def test_in_process_workers_have_no_cache(many_rounds, monkeypatch):
    monkeypatch.setattr("streampca.execution.cluster.executor.PanelCache", None)
    with start_local_cluster(processes=False, host=None) as client:
        model = streampca.fit(stores.write_hdf5(X), 3, solver="randomized", scheduler=client)
    assert_matches_svd(model, preprocess(X))


@pytest.mark.parametrize("on_cluster", [False, True])
@pytest.mark.parametrize("source_type", ["hdf5", "zarr raw"])
def test_remote_data_is_fetched_once(client, shell, server, tune, source_type, on_cluster):  # noqa: F811
    tune(cache_fraction=0, cache_write_byte_seconds=math.inf)  # disable the panel cache
    tune(forced_block_length=500)
    tune(cluster_round_seconds=-1, min_straggler_seconds=math.inf)
    x = make_factor_data(12_000, 100).astype("f4")
    write_chunked = partial(stores.write_zarr_array, chunks=(300, 100), compressors=None)
    name = stores.write_hdf5(x) if source_type == "hdf5" else write_chunked(x)
    scheduler = client.scheduler.address if on_cluster else "threads"
    options = ["-k", 3, "--solver", "randomized", "--scale", "--out", "run", "--scores", "s.npy"]
    shell("fit", server.url(name), *options, "--scheduler", scheduler)
    model = streampca.load("run")
    assert_matches_svd(model, matrix := preprocess(x, scale=True))
    np.testing.assert_allclose(np.load("s.npy"), matrix @ model.components.T, atol=1e-3)
    assert model.passes > 3 and x.nbytes <= server.sent_bytes < 1.2 * x.nbytes
    wait_until(
        lambda: not (count_open_downloads() or any(client.run(count_open_downloads).values()))
    )


@pytest.mark.parametrize("name", ["standardized", "all-to-all", "overlap"])
def test_shared_dependencies_are_computed_once(client, many_rounds, name, spill_directory, tune):
    tune(cache_fraction=1)  # so shared results spill to disk
    derive, levels = lazy_arrays.DERIVED_ARRAYS[name]
    source = lazy_arrays.CountingArray()
    expected = preprocess(np.asarray(derive(source.array)))
    source.reset()
    model = streampca.fit(derive(source.array), 3, solver="covariance", scheduler=client)
    assert source.count_full_reads() <= model.passes + levels
    assert_matches_svd(model, expected)
    assert not list(spill_directory.glob("streampca-*"))
    source.reset()
    scores = client.compute(model.transform(derive(source.array)), sync=True)
    assert source.count_full_reads() == 1 + levels
    np.testing.assert_allclose(scores, expected @ model.components.T, atol=1e-9)


def test_p2p_rechunk_runs_once(client, many_rounds):
    source = lazy_arrays.CountingArray()
    expected = preprocess(source.array.compute())
    source.reset()
    rechunked = source.array.rechunk((-1, 1), method="p2p").map_blocks(np.negative)
    x = rechunked.rechunk((25, -1), method="p2p")
    model = streampca.fit(x, 3, scheduler=client)
    assert source.count_full_reads() == 1
    assert_matches_svd(model, expected)
    scores = client.compute(model.transform(x - x.mean(0) + model.mean), sync=True)
    assert source.count_full_reads() == 2
    np.testing.assert_allclose(scores, -expected @ model.components.T, atol=1e-9)


def test_shared_dependencies_survive_worker_loss(client, many_rounds, monkeypatch, tune):
    tune(cache_fraction=1)
    x = lazy_arrays.rechunk_all_to_all(lazy_arrays.CountingArray((250, 10), (25, 10)).array)
    x, calls, compute = x - x.mean(0), [], ClusterExecutor.compute_and_retain

    def compute_with_fault(self, graph, keys, retained_keys):
        calls.append(len(keys))
        if calls.count(2) == 3 and calls[-1] == 2:  # a round whose shared results are stored
            pids, keys_by_worker = client.run(os.getpid), client.has_what()
            os.kill(pids[max(keys_by_worker, key=lambda worker: len(keys_by_worker[worker]))], 9)
        return compute(self, graph, keys, retained_keys)

    expected = streampca.fit(x, 3, solver="covariance", scheduler=client)
    monkeypatch.setattr(ClusterExecutor, "compute_and_retain", compute_with_fault)
    model = streampca.fit(x, 3, solver="covariance", scheduler=client)
    client.wait_for_workers(2)  # the nanny restarts the worker for later tests
    assert calls.count(2) > 3
    np.testing.assert_array_equal(model.components, expected.components)


def test_workers_stay_within_budget_when_shared_results_exceed_it():
    columns = da.random.default_rng(0).random((2_000_000, 20), chunks=(-1, 1))
    x = columns.rechunk((125_000, -1), method="tasks", threshold=1000)  # in one stage
    with start_local_cluster(memory_limit=0) as client:
        model = streampca.fit(x - x.mean(0), 2, memory="300MB", scheduler=client)
        assert max(client.run(get_peak_memory).values()) < 300e6 < x.nbytes
    np.testing.assert_allclose(model.explained_variance, 1 / 12, rtol=0.05)
