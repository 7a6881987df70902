"""Two single-threaded workers against two threads and dask-ml, and the tables in `clusters/`."""

from pathlib import Path

import numpy as np

import streampca
from benchmarks.clusters import elastic, fetched_bytes, rounds
from benchmarks.contenders import open_dask_array
from benchmarks.harness import (
    Settings,
    compute_eigenvalue_error,
    measure_best_time,
    print_header,
    print_row,
    run_in_subprocess,
    time_call,
    warm_page_cache,
)
from benchmarks.workloads import WORKLOADS, prepare_workload
from streampca.basics import Array

COPIES = 11
K = WORKLOADS["tall"].k
_CLUSTER_OPTIONS = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}


def time_on_threads(path: Path) -> float:
    warm_page_cache(path)
    return time_call(streampca.fit, [path] * COPIES, K, threads=2)[0]


def _read_rows(path: Path, start: int, stop: int) -> Array:
    import h5py

    with h5py.File(path) as file:
        return np.asarray(file["X"][start:stop])


def fit_dask_ml(path: Path, copies: int) -> Array:
    import dask
    import dask.array as da
    from dask_ml.decomposition import PCA

    layout, blocks = open_dask_array(path), []  # an open HDF5 file cannot be sent to a worker
    for stop, size in zip(np.cumsum(layout.chunks[0]), layout.chunks[0], strict=True):
        rows = dask.delayed(_read_rows)(path, stop - size, stop)
        blocks.append(da.from_delayed(rows, (size, layout.shape[1]), "f4"))
    return np.asarray(
        PCA(K, svd_solver="full").fit(da.concatenate(blocks * copies)).explained_variance_
    )


def time_on_workers(path: Path, settings: Settings) -> dict[str, float]:
    from distributed import Client, LocalCluster

    with LocalCluster(n_workers=2, **_CLUSTER_OPTIONS) as cluster, Client(cluster):
        warm_page_cache(path)
        results = {"single": measure_best_time(settings.get_run_count(2), streampca.fit, path, K)}
        results["repeated"] = time_call(streampca.fit, [path] * COPIES, K)[0]
        if settings.includes_contender("dask-ml"):
            results["peer"], variances = time_call(fit_dask_ml, path, 1)
            results["error"] = compute_eigenvalue_error(variances, path.parent)
    return results


def time_randomized_fits(path: Path, k: int, runs: int) -> tuple[float, float]:
    """Return the seconds of a randomized fit on two threads, and on two workers."""
    from distributed import Client, LocalCluster

    warm_page_cache(path)
    thread_seconds = measure_best_time(runs, streampca.fit, path, k, threads=2, solver="randomized")
    with LocalCluster(n_workers=2, **_CLUSTER_OPTIONS) as cluster, Client(cluster):
        return thread_seconds, measure_best_time(runs, streampca.fit, path, k, solver="randomized")


def run_speed_table(settings: Settings) -> None:
    with prepare_workload("tall", settings) as directory:
        thread_seconds = run_in_subprocess(time_on_threads, path := directory / "data.h5")
        results = run_in_subprocess(time_on_workers, path, settings)
    print_header("job", "scheduler", "seconds", "result")
    print_row(f"tall, {COPIES} copies", "two threads", thread_seconds, "")
    print_row(
        "",
        "two workers",
        results["repeated"],
        f"{thread_seconds / results['repeated']:.0%} of the threads' speed",
    )
    print_row("tall", "two workers", results["single"], "")
    if "peer" in results:
        comparison = (
            f"{results['peer'] / results['single']:.0f}× slower; error {results['error']:.0e}"
        )
        print_row("", "two workers, dask-ml's exact solver", results["peer"], comparison)
    for name in ("square", "genes"):
        with prepare_workload(name, settings) as directory:
            path = directory / f"data{WORKLOADS[name].suffix}"
            thread_seconds, worker_seconds = run_in_subprocess(
                time_randomized_fits, path, WORKLOADS[name].k, settings.get_run_count(2)
            )
        print_row(name, "two threads", thread_seconds, "")
        print_row(
            "",
            "two workers",
            worker_seconds,
            f"{thread_seconds / worker_seconds:.0%} of the threads' speed",
        )


def run_suite(settings: Settings) -> None:
    tables = {
        "speed": run_speed_table,
        "fetched": fetched_bytes.run_table,
        "elastic": elastic.run_table,
        "rounds": rounds.run_table,
    }
    for name in settings.names or tables:
        tables[name](settings)
