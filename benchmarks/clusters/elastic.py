"""Fit times with a slow worker, a joining worker and an adaptive cluster, against the ideal.

Reads sleep, so worker speed is independent of the core count. The workers share this process.
The panel cache is off, so every pass reads.
"""

import contextlib
import tempfile
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import streampca
from benchmarks.clusters import LOOPBACK, force_row_blocks, open_delayed
from benchmarks.harness import Settings, print_header, print_row, run_in_subprocess, time_call
from benchmarks.synthetic import Spectrum, generate_factor_blocks

if TYPE_CHECKING:
    from distributed import LocalCluster

READ_SECONDS = 0.1
BLOCK_ROWS, FEATURES, BLOCKS = 50, 200, 320
WORKERS, SLOWDOWN, JOIN_SECONDS = 4, 5, 3.0
_readers: list[int] = []


@contextlib.contextmanager
def _start_cluster(worker_count: int) -> Iterator[LocalCluster]:
    from distributed import Client, LocalCluster

    options = {"threads_per_worker": 1, "processes": False, "protocol": "tcp://", **LOOPBACK}
    with LocalCluster(n_workers=worker_count, **options) as cluster, Client(cluster):
        yield cluster


def _record_read(slow_worker: int | None) -> float:
    """Record a read on the current worker, and return its delay in seconds."""
    from distributed import get_worker

    _readers.append(name := get_worker().name)
    return READ_SECONDS * (SLOWDOWN if name == slow_worker else 1)


def _time_fit(path: Path, solver: str, slow_worker: int | None = None) -> tuple[float, float]:
    """Return the fit's seconds, and the seconds that its reads would take on one normal worker."""
    _readers.clear()
    dataset = open_delayed(path, partial(_record_read, slow_worker))
    with force_row_blocks(solver, BLOCK_ROWS, panel_seconds=READ_SECONDS):
        seconds, _ = time_call(streampca.fit, dataset, 3, solver=solver)
    return seconds, len(_readers) * READ_SECONDS


def _print_table(block_count: int) -> None:
    def print_case(name: str, seconds: float, ideal: float) -> None:
        print_row(name, seconds, ideal, seconds / ideal)

    print_header("workers", "seconds", "ideal", "ratio")
    with tempfile.TemporaryDirectory() as directory:
        blocks = generate_factor_blocks(block_count * BLOCK_ROWS, FEATURES, spectrum=Spectrum(20))
        np.save(path := Path(directory, "data.npy"), x := np.concatenate(list(blocks)))
        np.save(half_path := Path(directory, "half.npy"), x[: len(x) // 2])
        streampca.fit(path, 3)  # warm up the imports
        with _start_cluster(WORKERS):
            seconds, read_seconds = _time_fit(path, "covariance")
            print_case(f"{WORKERS} at equal speed", seconds, read_seconds / WORKERS)
            for description, data, solver in (
                ("one pass", path, "covariance"),
                ("iterative", half_path, "randomized"),
            ):
                seconds, read_seconds = _time_fit(data, solver, slow_worker=0)
                ideal = read_seconds / (WORKERS - 1 + 1 / SLOWDOWN)
                print_case(
                    f"{WORKERS}, one at 1/{SLOWDOWN} of the speed, {description}", seconds, ideal
                )
        with _start_cluster(WORKERS - 1) as cluster:
            threading.Timer(JOIN_SECONDS, cluster.scale, [WORKERS]).start()
            seconds, read_seconds = _time_fit(path, "covariance")
            ideal = (read_seconds + JOIN_SECONDS) / WORKERS
            print_case(f"{WORKERS - 1}, and one more after {JOIN_SECONDS:g} s", seconds, ideal)
        with _start_cluster(0) as cluster:
            cluster.adapt(maximum=WORKERS)
            seconds, read_seconds = _time_fit(path, "covariance")
            print_case(f"none, and `adapt(maximum={WORKERS})`", seconds, read_seconds / WORKERS)


def run_table(settings: Settings) -> None:
    run_in_subprocess(_print_table, settings.scale_shape(BLOCKS, 1)[0])
