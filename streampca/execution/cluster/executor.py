"""Run graphs on a dask.distributed cluster."""

import contextlib
import functools
import logging
import math
import os
import pickle
import sys
import threading
import time
import uuid
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import cloudpickle
import dask
import numpy as np

from streampca.basics import Array
from streampca.errors import ClusterError, OptionError
from streampca.execution.cluster import worker_tasks
from streampca.execution.cluster.backlog import Backlog
from streampca.execution.cluster.partitions import Partitioner
from streampca.execution.cluster.worker_checks import WorkerChecks
from streampca.execution.cost import Schedule
from streampca.execution.dask_inputs import spill
from streampca.execution.executor import Executor, FoldCall, Merge
from streampca.execution.panel_cache import PanelCache
from streampca.execution.resources import Resources
from streampca.execution.rounds import PendingRanges, TaskRanges
from streampca.execution.tasks import TaskContext, TaskReport, TaskResult
from streampca.readers.source import Source
from streampca.tuning import get_tuning

if TYPE_CHECKING:
    from dask.task_spec import Task
    from distributed import Client, Future

_CONNECT_TIMEOUT_SECONDS = 10
_WORKER_WARNING_SECONDS = 20
_POLL_SECONDS = 0.05
_STOP_TIMEOUT_SECONDS = 1.0  # for the workers to acknowledge that a job has stopped
_WORKER_POLL_SECONDS = 1.0
_MIN_GROWTH_RATIO = 1.2  # of the thread count, from which a round is stopped and split again
_WORKER_MEMORY_FRACTION = 0.7  # workers pause at 80% of their limit
_CHECKED_PATH_COUNT = 16
_MAX_FAILED_ROUND_COUNT = 3  # in a row, before a failure is attributed to the server


def get_active_client() -> Client | None:
    """Return the client that dask would use, or None inside one of its tasks."""
    if "distributed" not in sys.modules:
        return None
    import distributed

    with contextlib.suppress(ValueError):
        distributed.get_worker()
        return None
    try:
        client = distributed.default_client()
    except ValueError:
        return None
    return client if client.status == "running" and not client.asynchronous else None


def _connect(address: str) -> Client:
    import distributed

    is_file = os.path.isfile(address)
    if not is_file and ":" not in address:
        raise OptionError(
            f"scheduler {address} is neither a scheduler file nor an address such as "
            "tcp://host:8786."
        )
    try:
        location = {"scheduler_file" if is_file else "address": address}
        return distributed.Client(
            **location, set_as_default=False, timeout=_CONNECT_TIMEOUT_SECONDS
        )
    except (OSError, ValueError, KeyError) as error:
        raise ClusterError(f"Cannot reach the scheduler {address}: {error}") from None


def _get_worker_budget(worker: Mapping[str, Any]) -> int:
    """Return the budget of a worker in bytes, or 0 if it has no memory limit."""
    return int(_WORKER_MEMORY_FRACTION * (worker["memory_limit"] or 0))


def _wait_for_future(future: Future, timeout: float) -> bool:
    """Return True if `future` finishes within `timeout` seconds."""
    try:
        future.exception(timeout=timeout)
    except TimeoutError:
        return False
    return True


def _release_finished(folds: list[Future]) -> list[Future]:
    """Return the running `folds`. dask would rerun an unreleased one if its worker died."""
    running = []
    for fold in folds:
        if fold.done():
            fold.release()
        else:
            running.append(fold)
    return running


@contextlib.contextmanager
def _release_on_exit(*futures: Future) -> Iterator[None]:
    """Release `futures` on exit, so that no traceback keeps their results on the workers."""
    import distributed

    try:
        yield
    except (distributed.KilledWorker, distributed.CancelledError) as error:
        raise ClusterError(f"The cluster gave up on a task: {error}") from None
    finally:
        for future in futures:
            future.release()


class _Retained:
    """A `ProcessLocal` value, whose instance each worker keeps alive until `release`."""

    def __init__(self, client: Client, future: Future) -> None:
        self._client, self.future = client, future
        self._holders: dict[str, Future] = {}

    def add_worker(self, address: str) -> None:
        # dask drops the replicas of `future`, but it can neither steal nor replicate a holder.
        if address not in self._holders:
            key = f"streampca-retained-{uuid.uuid4().hex}"
            self._holders[address] = self._client.submit(
                list, [self.future], key=key, workers=[address]
            )

    def release(self) -> None:
        for future in (self.future, *self._holders.values()):
            future.release()  # a traceback may still refer to it


@dataclass
class _Round:
    name: str = ""
    worker_addresses: dict[Hashable, str] = field(default_factory=dict)
    """The worker that is to run each fold, by its key."""
    thread_count: int = 0
    """The threads of the cluster when the round started."""


class ClusterExecutor(Executor):
    """Gives each worker a partition of the data, and stops a round early to rebalance them."""

    is_remote = True

    def __init__(self, scheduler: str | Client, shape: tuple[int, int] = (1, 1)) -> None:
        """`shape` is that of the source whose passes it will run."""
        from distributed import Scheduler

        self._owns_client = isinstance(scheduler, str)
        self._client: Client = _connect(scheduler) if isinstance(scheduler, str) else scheduler
        is_direct = self._client.direct_to_workers
        if is_direct is None:  # a scheduler in this process shows that it can reach the workers
            is_direct = isinstance(getattr(self._client.cluster, "scheduler", None), Scheduler)
        self.gathers_directly = is_direct
        self._partitioner, self._backlog = Partitioner(shape), Backlog(self._client)
        self._checks = WorkerChecks(self._client)
        self._resources: Resources | None = None
        self._is_usable: dict[str, bool] = {}
        """Whether each worker that was seen has the memory that the job was planned for."""
        self._retained_values: list[_Retained] = []
        self._retained_cache: _Retained | None = None
        self._round = _Round()
        self._busy_seconds = 0.0
        self._suspended_workers = set[str]()
        """The workers that could not reach a server in the last round."""
        self._failed_round_count = 0

    def _wait_for_workers(self) -> dict[str, Any]:
        """Wait until the cluster has a worker, and return dask's record of each."""
        if self._client.status != "running":
            raise ClusterError(
                "The dask client is closed. Start another, or give scheduler='threads'."
            )
        while not (workers := self._client.scheduler_info(n_workers=-1)["workers"]):
            task = self._client.submit(int, pure=False)  # it also wakes an adaptive cluster
            if not _wait_for_future(task, _WORKER_WARNING_SECONDS):
                logging.getLogger("streampca").warning("Waiting for a worker to join the cluster.")
                task.result()
        return dict(workers)

    def _get_thread_counts(self) -> dict[str, int]:
        """Return the threads that tasks may use on each connected worker."""
        assert self._resources and self._resources.worker_budget_bytes
        threads = self._client.nthreads()
        if not threads or threads.keys() - self._is_usable.keys():
            workers, budget = self._wait_for_workers(), self._resources.worker_budget_bytes
            threads = {address: worker["nthreads"] for address, worker in workers.items()}
            self._checks.add_workers(workers)
            for address, worker in workers.items():
                self._is_usable[address] = (_get_worker_budget(worker) or budget) >= budget
        usable = [address for address in threads if self._is_usable[address]] or threads
        ready = [address for address in usable if address not in self._suspended_workers] or usable
        return {
            address: min(threads[address], self._resources.worker_thread_count) for address in ready
        }

    def detect_resources(self, local: Resources, memory: int | None) -> Resources:
        """Return `local` with the threads and budgets of the workers. Rounds are sized by it."""
        workers = self._wait_for_workers()
        self._backlog.update(0, 0)
        limits = list(filter(None, map(_get_worker_budget, workers.values())))
        # dask charges each in-process worker for the whole process, so those cache nothing.
        process_count = sum(not address.startswith("inproc://") for address in workers)
        threads = [worker["nthreads"] for worker in workers.values()]
        budget = min([*limits, memory] if memory else limits or [local.budget_bytes])
        self._resources = replace(
            local,
            thread_count=sum(threads),
            worker_thread_count=max(threads),
            worker_budget_bytes=budget,
            cache_count=process_count,
        )
        return self._resources

    def require_visible_source(self, source: Source) -> None:
        """Raise a ClusterError unless every worker has this version and can read `source`."""
        sampled = source.locations[:: max(1, len(source.locations) // _CHECKED_PATH_COUNT)]
        self.require_visible_paths(
            [getattr(files, "archive", path) for files, path, _ in sampled if not files.remote]
        )

    def require_visible_paths(self, paths: list[str]) -> None:
        self._checks.add_paths(self._client.nthreads(), paths)

    def broadcast(self, value: object) -> Future:
        """Send `value` as a task, since scattered data is lost with its worker."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            key = f"streampca-operand-{uuid.uuid4().hex}"
            # dask sends an array out of band, whereas it copies bytes in every process.
            pickled = np.frombuffer(cloudpickle.dumps(value), np.uint8)
            return self._client.submit(pickle.loads, pickled, key=key)

    def retain_for_job(self, value: object) -> None:
        self._retained_values.append(_Retained(self._client, self.broadcast(value)))

    def run_in_each_process[T](self, function: Callable[[T], None], value: T) -> None:
        if self._client.status == "running":
            self._client.run(function, value, on_error="ignore")

    def set_cache(self, cache: PanelCache | None) -> None:
        if self._retained_cache:
            self._retained_cache.release()
        self.cache = cache
        self._retained_cache = _Retained(self._client, self.broadcast(cache)) if cache else None

    def iter_rounds(self, pending: PendingRanges, schedule: Schedule) -> Iterator[list[TaskRanges]]:
        assert self._resources
        # A plan may leave threads idle, if blocks are few or the scheduler is the limit.
        busy_fraction = min(1.0, schedule.task_count / self._resources.thread_count)
        seconds_per_vector = schedule.seconds * schedule.task_count / pending.lengths.sum()
        while pending.pending_length:
            threads = self._get_thread_counts()
            count = sum(threads.values())
            if (
                schedule.task_count < self._resources.worker_thread_count
            ):  # its memory allows no more
                threads = {address: min(n, schedule.task_count) for address, n in threads.items()}
            # A job that has been long is likely to continue, as an iteration does.
            self._backlog.update(
                pending.pending_length * seconds_per_vector + self._busy_seconds, count
            )
            self._round = _Round(thread_count=count)
            yield self._partitioner.plan_next_round(
                pending, schedule, threads, math.ceil(busy_fraction * count)
            )

    def create_fold_call(
        self, key: str, task_ranges: TaskRanges, context: TaskContext, round_name: str
    ) -> FoldCall:
        if (address := task_ranges.worker) is None:
            return worker_tasks.fold_on_worker, round_name, None
        self._round.name, self._round.worker_addresses[key] = round_name, address
        cache = self._retained_cache
        for retained in filter(None, (*self._retained_values, cache)):
            retained.add_worker(address)
        return worker_tasks.fold_on_worker, round_name, cache and cache.future

    def _handle_failures(self, reports: tuple[TaskReport, ...], *, is_fixed: bool) -> None:
        """Suspend for one round each worker that could not reach a server, or raise its failure.

        With `is_fixed`, the rounds are already assigned, so no other worker would take its ranges.
        """
        failures = {report.worker: report.failure for report in reports if report.failure}
        self._suspended_workers = set(failures)
        self._failed_round_count = self._failed_round_count + 1 if failures else 0
        is_final = is_fixed or self._failed_round_count == _MAX_FAILED_ROUND_COUNT
        for worker, failure in failures.items():
            if is_final or self._get_thread_counts().keys() <= self._suspended_workers:
                raise failure
            logging.getLogger("streampca").warning(
                "Other workers take over from %s. %s", worker, failure
            )

    def complete_round(
        self, tasks: list[TaskRanges], result: TaskResult, pending: PendingRanges
    ) -> Array:
        self._handle_failures(result.reports, is_fixed=tasks[0].worker is None)
        pairs = zip(tasks, result.reports, strict=True)
        range_indices = [task.range_indices[: report.range_count] for task, report in pairs]
        self._partitioner.update_speeds(
            result.reports, (int(pending.lengths[indices].sum()) for indices in range_indices)
        )
        self._busy_seconds += sum(report.seconds for report in result.reports)
        return np.concatenate(range_indices)

    def _should_stop_round(self, folds: list[Future]) -> bool:
        """Wait for a round. Return True early if a task straggles or enough workers have joined."""
        tuning, start_time = get_tuning(), time.monotonic()
        deadline, next_poll_time, running = math.inf, start_time + _WORKER_POLL_SECONDS, folds
        while running := _release_finished(running):
            if _wait_for_future(running[0], _POLL_SECONDS):
                continue
            now = time.monotonic()
            if 2 * len(running) <= len(folds) and math.isinf(deadline):
                deadline = (
                    start_time
                    + (now - start_time) * tuning.max_straggler_ratio
                    + tuning.min_straggler_seconds
                )
            if now > deadline:
                return True
            if now > next_poll_time:
                next_poll_time = now + _WORKER_POLL_SECONDS
                if (
                    sum(self._get_thread_counts().values())
                    >= _MIN_GROWTH_RATIO * self._round.thread_count
                ):
                    return True
        return False

    def compute(self, graph: Mapping[Hashable, Task], keys: list[str], merge: Merge) -> TaskResult:
        import distributed

        if not (worker_addresses := self._round.worker_addresses):
            results: list[TaskResult] = self.compute_and_retain(graph, keys, [])[0]
            return functools.reduce(merge, results)
        # A task goes elsewhere if its worker has gone.
        restrictions = defaultdict(
            list, {fold: [address] for fold, address in worker_addresses.items()}
        )
        with dask.annotate(workers=restrictions.__getitem__, allow_other_workers=True):
            roots, folds = self._client.get(graph, [keys, list(worker_addresses)], sync=False)
        # A fold's future is released early, so a root that is a fold needs a future of its own.
        roots = [distributed.Future(root.key, self._client) for root in roots]
        with _release_on_exit(*roots, *folds):
            try:
                if self._should_stop_round(folds):
                    self._stop_round()
                for fold in folds:
                    fold.release()
                gather = functools.partial(self._client.gather, direct=self.gathers_directly)
                result: TaskResult = gather(roots[0])
                for root in roots[1:]:  # `reduce` would hold one more state
                    result = merge(result, gather(root))
                return result
            except BaseException:  # dask cannot stop a task that runs, and it may be writing
                self._stop_round().join(_STOP_TIMEOUT_SECONDS)
                raise

    def _stop_round(self) -> threading.Thread:
        """Signal the round's tasks to stop, from a thread, since a worker may never answer."""

        def notify_workers(round_name: str) -> None:
            with contextlib.suppress(Exception):  # the round then only takes longer
                self._client.run(worker_tasks.stop_round, round_name, on_error="ignore")

        (
            thread := threading.Thread(target=notify_workers, args=[self._round.name], daemon=True)
        ).start()
        return thread

    def compute_and_retain(
        self, graph: Mapping[Hashable, Task], keys: list[str], retained_keys: list[Hashable]
    ) -> tuple[list[Any], list[object]]:
        """Retained values stay on the workers while their futures are referenced."""
        futures, handles = self._client.get(graph, [keys, retained_keys], sync=False)
        with _release_on_exit(*futures):
            return [future.result() for future in futures], list(handles)

    def close(self) -> None:
        self.set_cache(None)
        for retained in self._retained_values:
            retained.release()
        self._backlog.clear()
        if self._spill_directory:
            self.run_in_each_process(spill.remove_spill_directory, self._spill_directory)
        if self._owns_client:
            self._client.close()
