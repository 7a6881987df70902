"""The CPU time of one round in the scheduler and the client, as the worker count grows.

A randomized fit runs on tiny blocks whose reads sleep. The scheduler, the client and the workers
each have one process, and communicate over TCP.
"""

import asyncio
import contextlib
import itertools
import logging
import math
import multiprocessing
import resource
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING
from unittest import mock

import numpy as np

import streampca
from benchmarks.clusters import LOOPBACK, force_row_blocks, open_delayed
from benchmarks.harness import Settings, print_header, print_row, run_in_subprocess
from benchmarks.synthetic import Spectrum, generate_factor_blocks
from streampca.backends.float64 import FLOAT64_PRECISION
from streampca.execution.cluster.executor import ClusterExecutor
from streampca.execution.cluster.partitions import Partitioner
from streampca.execution.cost import PassCost, PassRequirements, Schedule
from streampca.execution.rounds import PendingRanges
from streampca.tuning import get_tuning

if TYPE_CHECKING:
    from distributed import Client

WORKERS, THREADS = (16, 64, 256), 4
PARTITIONER_WORKERS = (100, 1000)
READ_SECONDS, BLOCK_ROWS, FEATURES = 0.5, 4, 200
# Monitoring hundreds of workers would take most of their shared process's CPU time.
_MONITORING_DISABLED = {
    "distributed.worker.profile.enabled": False,
    "distributed.worker.memory.monitor-interval": "1h",
    "distributed.admin.system-monitor.interval": "1h",
    "distributed.admin.tick.interval": "1h",
    "distributed.admin.tick.limit": "2h",
    "distributed.admin.tick.cycle": "1h",
}


def _run_servers(scheduler_file: str, worker_count: int) -> None:
    """Run `worker_count` workers, or the scheduler if it is 0, until the process is killed."""
    import dask
    from distributed import Scheduler, Worker

    async def start_servers() -> None:
        options = {"scheduler_file": scheduler_file, "dashboard": False, **LOOPBACK}
        worker_options = {
            "nthreads": THREADS,
            "memory_limit": 0,
            "local_directory": str(Path(scheduler_file).parent),
        }
        for _ in range(worker_count):
            await Worker(**options, **worker_options)
        if not worker_count:
            await Scheduler(port=0, **options)
        await asyncio.Event().wait()

    max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    logging.disable(logging.WARNING)
    with dask.config.set(_MONITORING_DISABLED if worker_count else {}):
        asyncio.run(start_servers())


@contextlib.contextmanager
def _start_cluster(directory: str, worker_count: int) -> Iterator[Client]:
    from distributed import Client

    file, context = f"{directory}/scheduler.json", multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        for count in (0, worker_count):
            (process := context.Process(target=_run_servers, args=(file, count))).start()
            stack.callback(process.join)
            stack.callback(process.kill)
        client = stack.enter_context(Client(scheduler_file=file, timeout=60))
        client.wait_for_workers(worker_count, timeout=300)
        yield client


def _track_cpu_time(
    owner: type, name: str, cpu_seconds: defaultdict[str, float]
) -> contextlib.AbstractContextManager[object]:
    """Patch the method `owner.name` to add its thread's CPU time to `cpu_seconds[name]`."""
    method = getattr(owner, name)

    def timed_method(*arguments: object) -> object:
        start_time = time.thread_time()
        try:
            return method(*arguments)
        finally:
            cpu_seconds[name] += time.thread_time() - start_time

    return mock.patch.object(owner, name, timed_method)


def _measure_rounds(worker_count: int) -> None:
    task_count, cpu_seconds, timestamps = worker_count * THREADS, defaultdict[str, float](float), []
    method_names = ("plan_next_round", "_get_thread_counts", "_should_stop_round")
    with (
        tempfile.TemporaryDirectory() as directory,
        _start_cluster(directory, worker_count) as client,
    ):
        blocks = generate_factor_blocks(task_count * BLOCK_ROWS, FEATURES, spectrum=Spectrum(20))
        np.save(path := Path(directory, "data.npy"), np.concatenate(list(blocks)))

        def record_times() -> None:
            processes = client.run_on_scheduler(time.process_time), time.process_time()
            timestamps.append(
                [time.perf_counter(), *processes, *(cpu_seconds[name] for name in method_names)]
            )

        def run_and_record(
            *arguments: object, method: Callable[..., object] = ClusterExecutor.complete_round
        ) -> object:
            result = method(*arguments)
            record_times()
            return result

        streampca.fit(path, 3, solver="randomized", scheduler="threads")  # warm up the imports
        dataset = open_delayed(path, lambda: READ_SECONDS)
        with (
            _track_cpu_time(Partitioner, method_names[0], cpu_seconds),
            _track_cpu_time(ClusterExecutor, method_names[1], cpu_seconds),
            _track_cpu_time(ClusterExecutor, method_names[2], cpu_seconds),
            mock.patch.object(ClusterExecutor, "complete_round", run_and_record),
            # The workers share a core, so some task would always look like a straggler.
            force_row_blocks("randomized", BLOCK_ROWS, min_straggler_seconds=math.inf),
        ):
            record_times()
            streampca.fit(dataset, 3, solver="randomized", scheduler=client)
        record_times()
        time.sleep(3 * READ_SECONDS)
        record_times()
    first_round, *later_rounds, _, idle = np.diff(timestamps, axis=0)
    seconds, scheduler_seconds, *client_seconds = np.median(later_rounds, axis=0)
    print_row(
        *(
            worker_count,
            task_count,
            seconds,
            first_round[1],
            scheduler_seconds,
            1e3 * scheduler_seconds / task_count,
        ),
        *(f"{idle[1] / idle[0]:.0%}", *(f"{1e3 * value:.0f}" for value in client_seconds)),
    )


def _time_partitioning(worker_count: int) -> list[str]:
    """Return the milliseconds to partition the maximum range count, in rounds 1 and 2."""
    edges = np.arange(get_tuning().max_range_count + 1) * 75_000
    pending = PendingRanges(np.array(list(itertools.pairwise(edges))), np.empty((0, 2)))
    partitioner = Partitioner((int(edges[-1]), 1))
    threads = {f"{n}": THREADS for n in range(worker_count)}
    requirements = PassRequirements(
        axis=0, cost=PassCost(), precision=FLOAT64_PRECISION, copies_blocks=False
    )
    schedule = Schedule(
        requirements=requirements,
        axis=0,
        block_length=1,
        panel_length=1,
        task_count=worker_count * THREADS,
        ranges_per_task=len(edges),
        blas_thread_count=1,
        seconds=1,
        read_seconds=0,
        peak_bytes=0,
    )
    timestamps = [time.thread_time()]
    for _ in range(2):
        partitioner.plan_next_round(pending, schedule, threads, schedule.task_count)
        timestamps.append(time.thread_time())
    return [f"{1e3 * seconds:.0f}" for seconds in np.diff(timestamps)]


def run_table(settings: Settings) -> None:
    print_header(
        *("workers", "tasks", "round, s", "scheduler: first round, s", "later round, s"),
        *("per task, ms", "idle CPU", "client: round, ms"),
        *("partitioning", "listing threads", "straggler checks"),
    )
    for worker_count in sorted({settings.scale_shape(count, 1)[0] for count in WORKERS}):
        run_in_subprocess(_measure_rounds, worker_count)
    print_header(
        "workers", f"{get_tuning().max_range_count:,} ranges: first partitioning, ms", "second, ms"
    )
    for worker_count in PARTITIONER_WORKERS:
        print_row(f"{worker_count:,}", *_time_partitioning(worker_count))
