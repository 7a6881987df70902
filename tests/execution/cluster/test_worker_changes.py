"""Jobs continue while workers join, leave, slow down or fail."""

import contextlib
import math
import os
import threading

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster

import streampca
from streampca.errors import RequestError
from streampca.execution.cluster.executor import ClusterExecutor
from streampca.execution.resources import detect_local_resources
from tests import stores
from tests.execution.cluster.worker_source import open_on_workers
from tests.local_cluster import start_local_cluster, wait_until
from tests.reference import assert_matches_svd, make_factor_data, preprocess

X = make_factor_data(400, 60).astype("f4")


@pytest.mark.parametrize("solver", ["covariance", "randomized"])
def test_fit_survives_workers_dying_joining_and_leaving(solver, many_rounds, monkeypatch):
    path = stores.write_hdf5(
        make_factor_data(3000, 20) if solver == "covariance" else make_factor_data(600, 200)
    )
    with start_local_cluster() as client:
        expected = streampca.fit(path, 3, solver=solver, scheduler=client)
        compute = ClusterExecutor.compute

        def kill_worker():
            os.kill(next(iter(client.run(os.getpid).values())), 9)

        events = [
            kill_worker,
            None,
            None,
            lambda: client.cluster.scale(3),
            None,
            None,
            lambda: client.cluster.scale(1),
        ]

        def compute_with_fault(*arguments):
            if events and (event := events.pop(0)):
                threading.Timer(0.005, event).start()
            return compute(*arguments)

        monkeypatch.setattr(ClusterExecutor, "compute", compute_with_fault)
        model = streampca.fit(path, 3, solver=solver, scheduler=client)
        assert not events
    # The rows are repartitioned, so they are summed in another order.
    np.testing.assert_allclose(model.components, expected.components, atol=1e-10)
    np.testing.assert_allclose(model.explained_variance, expected.explained_variance, 1e-12)


def test_straggler_ranges_are_reassigned_within_one_round(client, tune):
    tune(forced_block_length=10, min_straggler_seconds=0.05)
    x, (slow, fast) = make_factor_data(1500, 6), client.nthreads()
    dataset, count_reads = open_on_workers(stores.write_hdf5(x), delays={slow: 0.05, fast: 0.01})
    model = streampca.fit(dataset, 2, solver="covariance", scheduler=client)
    assert_matches_svd(model, preprocess(x))
    assert count_reads().total() == 150 and count_reads()[slow] < 50


def open_unreachable(data, client, worker_count, first, last):
    """Return a dataset whose reads `first` to `last` fail on each of `worker_count` workers."""
    workers = sorted(client.nthreads())[:worker_count]
    return open_on_workers(data, failures=dict.fromkeys(workers, (first, last)))[0]


@pytest.mark.parametrize(("first", "last"), [(3, 3), (1, math.inf)])
def test_ranges_are_reassigned_when_worker_cannot_reach_input(
    client, many_rounds, caplog, first, last
):
    dataset = open_unreachable(stores.write_hdf5(X), client, 1, first, last)
    model = streampca.fit(dataset, 3, solver="covariance", scheduler=client)
    scores = np.load(model.transform(dataset, out="s.npy", scheduler=client))
    assert_matches_svd(model, matrix := preprocess(X))
    np.testing.assert_allclose(scores, matrix @ model.components.T, atol=1e-3)
    assert "Other workers take over" in caplog.text


def test_read_failure_is_raised_if_ranges_cannot_be_reassigned(client, many_rounds):
    for dataset in (
        open_unreachable(stores.write_hdf5(X), client, 2, 3, math.inf),
        open_unreachable(da.from_array(X, 25), client, 2, 1, 1),  # a dask array has fixed rounds
    ):
        with pytest.raises(RequestError, match="no route"):
            streampca.fit(dataset, 3, scheduler=client)


def test_interrupt_stops_running_tasks(client, tune, monkeypatch):
    path = stores.write_hdf5(make_factor_data(2000, 6))
    dataset, count_reads = open_on_workers(path, delays=dict.fromkeys(client.nthreads(), 0.05))

    def interrupt(*_):
        wait_until(lambda: len(count_reads()) == 2)
        raise KeyboardInterrupt

    tune(forced_block_length=10)
    monkeypatch.setattr(ClusterExecutor, "_should_stop_round", interrupt)
    with pytest.raises(KeyboardInterrupt):
        streampca.fit(dataset, 2, solver="covariance", scheduler=client)
    wait_until(
        lambda: not any(client.run(lambda dask_worker: len(dask_worker.active_threads)).values())
    )
    assert count_reads().total() < 100  # the round has 200 blocks


def test_planning_requests_worker_from_adaptive_cluster(client):
    def wait_for_backlog(count):
        wait_until(lambda: len(client.cluster.scheduler.unrunnable) == count)

    wait_for_backlog(0)
    with contextlib.closing(ClusterExecutor(client)) as cluster:
        cluster.detect_resources(
            detect_local_resources(None, 1, sparse=False, whole_process=False), None
        )
        wait_for_backlog(1)
    wait_for_backlog(0)


def test_adaptive_cluster_scales_from_zero_within_one_round(tune):
    tune(forced_block_length=10, panel_seconds=0.02)
    path = stores.write_hdf5(x := make_factor_data(1500, 6))
    dataset, count_reads = open_on_workers(path, slow_below_worker_count=3)
    cluster_options = {"threads_per_worker": 1, "processes": False, "dashboard_address": None}
    with (
        dask.config.set({"distributed.adaptive.target-duration": "500ms"}),
        LocalCluster(n_workers=0, **cluster_options) as cluster,
        Client(cluster),
    ):
        cluster.adapt(minimum=0, maximum=3, interval="100ms", wait_count=50)
        assert_matches_svd(streampca.fit(dataset, 2, solver="covariance"), preprocess(x))
    assert len(count_reads()) == 3
