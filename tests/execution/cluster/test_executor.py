"""Jobs on a dask.distributed cluster on the loopback interface."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import anndata
import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pytest
from distributed import Client

import streampca
from streampca.execution.cluster.executor import ClusterExecutor, _release_finished
from streampca.execution.cluster.worker_checks import WorkerChecks
from tests import stores
from tests.conftest import SOLVERS
from tests.local_cluster import wait_until
from tests.reference import assert_matches_svd, make_counts, make_factor_data, preprocess

X = make_factor_data(400, 60).astype("f4")


@pytest.mark.parametrize(
    "source_type", ["open h5py", "zarr shards", "dask", "h5ad csr", "parquet lists", "array"]
)
def test_every_operation_reads_on_workers(client, source_type, many_rounds, no_local_reads):
    data, matrix = stores.SOURCES[source_type](x := make_counts(200, 60)), preprocess(x, scale=True)
    for solver in SOLVERS:
        assert_matches_svd(
            model := streampca.fit(data, 3, scale=True, solver=solver, scheduler=client), matrix
        )
    evaluation = model.evaluate(data, scheduler=client)
    scatter = evaluation.views.scatters[0]
    assert evaluation.within_tol and sorted(scatter.rows) == list(range(200))
    np.testing.assert_allclose(
        scatter.positions.T, matrix[scatter.rows] @ model.components[:2].T, atol=1e-4
    )
    scores = np.load(model.transform(data, out="s.npy", scheduler=client))
    np.testing.assert_allclose(scores, matrix @ model.components.T, atol=1e-4)
    restored = da.from_zarr(
        str(model.reconstruct(data, out="r.zarr", scheduler=client)), "reconstruction"
    )
    np.testing.assert_allclose(
        restored.compute(scheduler="sync"), model.inverse_transform(scores), atol=1e-4
    )
    computed = (
        client.compute(da.asarray(model.transform(data)), sync=True)
        if source_type != "array"
        else model.transform(data)
    )
    np.testing.assert_allclose(computed, matrix @ model.components.T, atol=1e-4)


def test_workers_write_table_and_anndata_scores_during_evaluation(
    client, many_rounds, no_local_reads
):
    data = stores.SOURCES["h5ad csr"](x := make_counts(200, 60))
    model = streampca.fit(data, 3, scheduler=client)
    for name in ("s.csv", "s.parquet", "s.h5ad"):
        model.evaluate(data, scores=name, scheduler=client)
    cells, expected = anndata.read_h5ad("s.h5ad"), preprocess(x) @ model.components.T
    np.testing.assert_allclose(cells.obsm["X_pca"], expected, atol=1e-4)
    for table in (pd.read_csv("s.csv", dtype={0: str}), pd.read_parquet("s.parquet")):
        assert list(table.iloc[:, 0]) == list(anndata.read_h5ad(data).obs_names)
        np.testing.assert_allclose(table[["PC1", "PC2", "PC3"]], expected, atol=1e-4)


@pytest.mark.parametrize("source_type", ["zarr shards", "h5ad csr"])
def test_selection_is_read_on_workers(client, source_type, many_rounds, no_local_reads):
    dataset = streampca.open(stores.SOURCES[source_type](x := make_counts(200, 60)))
    select = {dataset.features.names[0]: [*range(3, 9), *range(40, 50)]}
    if labels := dataset.features.get_item_coordinate():
        select = {name: labels.load()[indices] for name, indices in select.items()}
    model = streampca.fit(dataset, 3, select=select, missing_value=-1, scheduler=client)
    assert_matches_svd(model, preprocess(x[:, np.r_[3:9, 40:50]]))


def test_default_client_is_used_and_sees_changed_files(client, no_local_reads):
    with Client(client.scheduler.address):
        for x in (X, 2 * X):
            assert_matches_svd(streampca.fit(stores.write_hdf5(x), 3), preprocess(x))
        lazy = da.from_array(X, 100).persist()
        assert_matches_svd(streampca.fit(lazy + 1, 3), preprocess(X))
        assert_matches_svd(model := streampca.fit(lazy, 3), preprocess(X))
        np.testing.assert_allclose(model.transform(lazy), model.transform(X), atol=1e-5)


def test_input_and_budget_errors_reach_client(client):
    x = X.copy()
    x[300, 7] = np.inf
    with pytest.raises(streampca.InputError, match="row 300, column 7"):
        streampca.fit(stores.write_hdf5(x), 3, scheduler=client.scheduler.address)
    with h5py.File("wide.h5", "w") as file:
        file.create_dataset("x", (10**5, 20_000), "f4", chunks=True)
    with pytest.raises(streampca.BudgetError, match="for each worker"):
        streampca.fit("wide.h5", 3, solver="covariance", scheduler=client, memory="20GB")


def test_fit_rejects_workers_without_input_or_package(client):
    with open(stores.write_npy(X), "rb") as file:  # a path that only this process has
        os.dup2(file.fileno(), 900)
        with pytest.raises(streampca.ClusterError, match="cannot see /dev/fd/900"):
            streampca.fit("/dev/fd/900", 3, scheduler=client)
        os.close(900)
    client.run(lambda: sys.modules.update(saved=__import__("streampca"), streampca=None))
    try:
        with pytest.raises(streampca.ClusterError, match="does not have streampca"):
            streampca.fit("x.npy", 3, scheduler=client)
    finally:
        client.run(lambda: sys.modules.update(streampca=sys.modules.pop("saved")))


def test_fit_rejects_a_worker_with_another_streampca_version(client):
    def set_version(version):
        __import__("streampca").__version__ = version

    _, outdated_worker = client.nthreads()
    client.run(set_version, "0.1.0", workers=[outdated_worker])
    try:
        with pytest.raises(streampca.ClusterError) as caught:
            streampca.fit(stores.write_npy(X), 3, scheduler=client)
    finally:
        client.run(set_version, streampca.__version__)
    assert f"{outdated_worker} has streampca 0.1.0" in str(caught.value)
    assert f"Install {streampca.__version__}" in str(caught.value)


def test_graph_size_is_independent_of_row_count(client, many_rounds, monkeypatch):
    sizes, compute = [], ClusterExecutor.compute
    monkeypatch.setattr(
        ClusterExecutor,
        "compute",
        lambda self, graph, *args: (sizes.append(len(graph)), compute(self, graph, *args))[1],
    )
    streampca.fit(
        stores.write_hdf5(make_factor_data(4000, 6)), 2, solver="covariance", scheduler=client
    )
    assert len(sizes) > 8 and max(sizes) <= 4


def test_finished_task_is_released_before_round_ends(client):
    futures = [client.submit(int, pure=False), client.submit(int, resources={"none": 1})]
    futures[0].result()
    assert _release_finished(futures) == futures[1:]
    wait_until(lambda: not client.who_has().get(futures[0].key))


def test_joining_worker_is_checked_for_paths(client):
    first, second = client.nthreads()
    client.run(lambda: os.dup2(1, 900), workers=[first])  # a path that only this worker has
    checks = WorkerChecks(client)
    checks.add_paths([first], ["/dev/fd/900"])
    with pytest.raises(streampca.ClusterError, match=f"{second} cannot see /dev/fd/900"):
        checks.add_workers([first, second])
    client.run(os.close, 900, workers=[first])


def test_commands_connect_through_scheduler_file(shell):
    dask = [sys.executable, "-m", "dask"]
    options = ["--scheduler-file", "scheduler.json", "--host", "127.0.0.1", "--no-dashboard"]
    options += ["--dashboard-address", "127.0.0.1:0"]
    with contextlib.ExitStack() as stack:
        for role in (["scheduler", "--port", "0"], ["worker", "--nthreads", "2", "--no-nanny"]):
            process = stack.enter_context(
                subprocess.Popen([*dask, *role, *options], stderr=subprocess.DEVNULL)
            )
            stack.callback(process.kill)
        wait_until(Path("scheduler.json").exists, timeout=60)
        on_cluster = ("--scheduler", "scheduler.json", "--json")
        path = stores.write_hdf5(X[:100], "a.h5")
        shell("fit", path, "-k", 3, "--updatable", "--out", "run", *on_cluster)
        summary = json.loads(
            shell("update", "run", stores.write_hdf5(X[100:], "b.h5"), *on_cluster).out
        )
    assert summary["n_samples"] == 400
    assert_matches_svd(streampca.load("run"), preprocess(X))
