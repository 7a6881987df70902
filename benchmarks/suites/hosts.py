"""A fit from S3 to S3 on hosts that share no disk, while one is killed and another is disconnected.

It needs Linux, root and iproute2, to make network namespaces.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO
from wsgiref.types import WSGIEnvironment

import numpy as np

from benchmarks.harness import (
    STREAMPCA_TOLERANCE,
    Settings,
    compute_eigenvalue_error,
    list_files,
    print_header,
    print_row,
    run_in_subprocess,
)
from benchmarks.namespaces import SWITCH_ADDRESS, Host, create_network, enter_namespace
from benchmarks.s3_server import S3Server, prepare_zarr_data, serve_s3
from streampca.basics import Array

type Process = subprocess.Popen[str]

SHAPE = (200_000, 512)
WORKERS = ("steady", "killed", "offline")
WORKER_MEMORY = "500MB"  # less than a worker's partition, so it uses its disk
_JOB_TIMEOUT = 300
_SETTLING_SECONDS = 5
_SCORE_TOLERANCE = 1e-3  # a vector's error is its residual over the gap to the next eigenvalue


@dataclass(frozen=True)
class Outage:
    method: str
    """The link goes down at the worker's first request with this HTTP method, mid-job."""
    seconds: float


# dask gives up on a connection after 30 s, so the long outage loses the worker.
OUTAGES = {
    "undisturbed": None,
    "reading": Outage("GET", 20),
    "writing": Outage("PUT", 20),
    "dropped": Outage("GET", 45),
}
_OUTAGE_FETCHED_RATIO = 0.3  # no outage starts before this much data is fetched


@contextlib.contextmanager
def _start_cluster(
    hosts: dict[str, Host], log: IO[str]
) -> Iterator[tuple[str, dict[str, Process]]]:
    """Yield the scheduler's address and each worker's process."""
    from distributed import Client

    def start_process(name: str, *arguments: str) -> Process:
        address = hosts[name].address
        command = [sys.executable, "-m", "dask", *arguments, "--host", address, "--no-dashboard"]
        command += ["--dashboard-address", f"{address}:0"]
        return stack.enter_context(hosts[name].start_process(command, stderr=log))

    with contextlib.ExitStack() as stack:
        scheduler = f"tcp://{hosts['scheduler'].address}:8786"
        start_process("scheduler", "scheduler", "--port", "8786")
        limits = ("--nthreads", "1", "--memory-limit", WORKER_MEMORY, "--no-nanny")
        workers = {name: start_process(name, "worker", scheduler, *limits) for name in WORKERS}
        with Client(scheduler, timeout=60) as client:
            client.wait_for_workers(len(workers), timeout=60)
        yield scheduler, workers


class _FaultInjector:
    """Kills one worker and disconnects another, triggered by the server's requests."""

    def __init__(
        self, server: S3Server, outage: Outage, disconnected_host: Host, killed_worker: Process
    ) -> None:
        self._server = server
        self._outage = outage
        self._disconnected_host = disconnected_host
        self._killed_worker = killed_worker
        self._reconnect_timer = threading.Timer(outage.seconds, disconnected_host.set_link, ["up"])
        self._was_disconnected = self._was_killed = False

    def __call__(self, request: WSGIEnvironment) -> None:
        fetched_ratio = self._server.fetched_ratio
        if fetched_ratio >= 1 and not self._was_killed:  # it has a cached partition by now
            self._was_killed = True
            self._killed_worker.kill()
        origin = request["REMOTE_ADDR"], request["REQUEST_METHOD"]
        is_due = (
            origin == (self._disconnected_host.address, self._outage.method)
            and fetched_ratio > _OUTAGE_FETCHED_RATIO
        )
        if is_due and not self._was_disconnected:
            self._was_disconnected = True
            self._disconnected_host.set_link("down")
            self._reconnect_timer.start()

    def wait_for_reconnection(self) -> None:
        """Wait until the link is restored, so that the worker's late writes are detected."""
        if not (self._was_disconnected and self._was_killed):
            raise RuntimeError("The job ended before both faults were injected. Increase --rows.")
        self._reconnect_timer.join()


def _count_disk_bytes(host: Host, process: Process) -> int:
    """Return the size of a worker's files, including open files that are unlinked."""
    linked_bytes = sum(path.stat().st_size for path in list_files(host.disk))
    unlinked_bytes = 0
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # the process has exited
        for link in Path(f"/proc/{process.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                unlinked_bytes += (
                    link.stat().st_size if str(link.readlink()).endswith("(deleted)") else 0
                )
    return linked_bytes + unlinked_bytes


def _run_job(
    name: str, server: S3Server, hosts: dict[str, Host], log: IO[str]
) -> tuple[float, int, int, int]:
    """Return the job's seconds, pass count, peak disk bytes and remaining disk bytes."""
    with _start_cluster(hosts, log) as (scheduler, workers):

        def count_total_disk_bytes() -> int:
            return sum(_count_disk_bytes(hosts[name], process) for name, process in workers.items())

        outage = OUTAGES[name]
        injector = outage and _FaultInjector(server, outage, hosts["offline"], workers["killed"])
        server.sent_bytes, server.on_request = 0, injector or (lambda request: None)
        start_time, peak_disk_bytes = time.perf_counter(), 0
        command = server.build_fit_command(name, "--scheduler", scheduler)
        with hosts["client"].start_process(command, stdout=subprocess.PIPE, stderr=log) as job:
            while job.poll() is None and time.perf_counter() < start_time + _JOB_TIMEOUT:
                peak_disk_bytes = max(peak_disk_bytes, count_total_disk_bytes())
                time.sleep(0.2)
            seconds = time.perf_counter() - start_time
            if job.returncode != 0 or not job.stdout:
                raise RuntimeError(f"The job failed:\n{Path(log.name).read_text()[-3000:]}")
            passes = json.load(job.stdout)["passes"]
        if injector:
            injector.wait_for_reconnection()
        time.sleep(_SETTLING_SECONDS)
        return seconds, passes, peak_disk_bytes, count_total_disk_bytes()


def _compute_reference_scores(directory: Path) -> Array:
    import zarr

    x, axes = zarr.open_array(directory / "data.zarr", mode="r"), np.load(directory / "axes.npz")
    step, mean, components = x.chunks[0], axes["mean"], axes["components"]
    blocks = (x[start : start + step] for start in range(0, x.shape[0], step))
    return np.concatenate([(block - mean) @ components.T for block in blocks])


def _compute_score_error(scores: Array, expected: Array) -> float:
    """Return the maximum error of `scores`, in standard deviations of its component."""
    signs = np.sign(np.sum(scores * expected, axis=0))
    return float((abs(scores * signs - expected) / expected.std(axis=0)).max())


def _print_table(directory: Path, hosts: dict[str, Host], names: list[str]) -> None:
    """Run each job and print its row. This runs in the bridge's namespace, like the server."""
    reference = _compute_reference_scores(directory)
    print_header(
        *("run", "seconds", "passes", "fetched ÷ data", "eigenvalue error", "score error"),
        *("eigenvalues, from undisturbed", "scores, from undisturbed"),
        *("peak disk MB", "remaining disk bytes", "staging objects"),
    )
    with serve_s3(directory, SWITCH_ADDRESS) as server:
        for name in names:
            shutil.rmtree(directory / "disks", ignore_errors=True)
            with (directory / f"{name}.log").open("w") as log:
                seconds, passes, peak_bytes, remaining_bytes = _run_job(name, server, hosts, log)
            variances, scores = server.load_model(name).explained_variance, server.load_scores(name)
            errors = (
                compute_eigenvalue_error(variances, directory),
                _compute_score_error(scores, reference),
                abs(variances / server.load_model("undisturbed").explained_variance - 1).max(),
                _compute_score_error(scores, server.load_scores("undisturbed")),
            )
            staging_objects = [
                path for path in server.open_filesystem().find("out") if ".streampca" in path
            ]
            print_row(
                *(name, seconds, passes, server.fetched_ratio),
                *(f"{error:.0e}" for error in errors),
                *(peak_bytes // 10**6, remaining_bytes, len(staging_objects)),
            )
            if not (
                np.max(errors[::2]) <= STREAMPCA_TOLERANCE
                and np.max(errors[1::2]) <= _SCORE_TOLERANCE
            ):
                raise RuntimeError(f"The errors of run {name} exceed the tolerances: {errors}")


def run_suite(settings: Settings) -> None:
    if sys.platform != "linux" or os.geteuid() or not shutil.which("ip"):
        sys.exit("The hosts suite makes network namespaces. It needs Linux, root and iproute2.")
    names = [n for n in OUTAGES if n == "undisturbed" or n in (settings.names or OUTAGES)]
    with (
        prepare_zarr_data(settings, *SHAPE) as directory,
        create_network(["scheduler", "client", *WORKERS], directory) as hosts,
        enter_namespace(hosts["client"].switch),
    ):
        run_in_subprocess(_print_table, directory, hosts, names)
