"""Run graphs on dask's threaded scheduler. `cluster.executor` overrides this for a cluster."""

import functools
import uuid
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import dask.threaded
import numpy as np
from dask.task_spec import Task

from streampca.basics import Array
from streampca.execution.cost import Schedule
from streampca.execution.dask_inputs import spill
from streampca.execution.panel_cache import PanelCache
from streampca.execution.rounds import PendingRanges, TaskRanges, split_into_rounds
from streampca.execution.tasks import TaskContext, TaskResult, fold_ranges

type FoldCall = tuple[Callable[..., TaskResult], object, object]
"""A task's function, then its `context` and `cache` arguments."""
type Merge = Callable[[TaskResult, TaskResult], TaskResult]


class Executor:
    """Owns a thread pool, so that no task outlives the job."""

    is_remote = False
    gathers_directly = True
    """Whether a result reaches this process as fast as it reaches another task."""
    cache: PanelCache | None = None
    _spill_directory: str | None = None

    def __init__(self, thread_count: int) -> None:
        self._pool = ThreadPoolExecutor(thread_count, "streampca")

    def broadcast(self, value: object) -> object:
        """Return the argument that gives `value` to many tasks."""
        return value

    def retain_for_job(self, value: object) -> None:
        """Keep a copy of `value` in each process that runs tasks, until the job ends."""

    def run_in_each_process[T](self, function: Callable[[T], None], value: T) -> None:
        """Call `function(value)` in each process that runs tasks and can still be reached."""
        function(value)

    def set_cache(self, cache: PanelCache | None) -> None:
        """Give `cache` to later tasks, and release the previous one."""
        if self.cache:
            self.cache.close()
        self.cache = cache

    def iter_rounds(self, pending: PendingRanges, schedule: Schedule) -> Iterator[list[TaskRanges]]:
        """Yield each round's tasks. The caller updates `pending` before it takes the next."""
        return split_into_rounds(pending, schedule)

    def create_fold_call(
        self, key: str, task_ranges: TaskRanges, context: TaskContext, round_name: str
    ) -> FoldCall:
        return fold_ranges, context, self.cache

    def complete_round(
        self, tasks: list[TaskRanges], result: TaskResult, pending: PendingRanges
    ) -> Array:
        """Return the indices of the ranges that `result` covers."""
        return np.concatenate([task_ranges.range_indices for task_ranges in tasks])

    def require_visible_paths(self, paths: list[str]) -> None:
        """Raise a ClusterError unless every task can read `paths`."""

    def compute(self, graph: Mapping[Hashable, Task], keys: list[str], merge: Merge) -> TaskResult:
        """Return the results of `keys` in `graph`, reduced in order by `merge` in this process."""
        if len(graph) == 1:  # a scheduler would add about 0.2 ms
            result: TaskResult = graph[keys[0]]({})
            return result
        results: list[TaskResult] = dask.threaded.get(graph, keys, pool=self._pool)
        return functools.reduce(merge, results)

    def compute_and_retain(
        self, graph: Mapping[Hashable, Task], keys: list[str], retained_keys: list[Hashable]
    ) -> tuple[list[Any], list[object]]:
        """Return the values of `keys`, and arguments that give `retained_keys` to later tasks."""
        values, handles = dask.threaded.get(graph, [keys, retained_keys], pool=self._pool)
        return list(values), list(handles)

    def get_spill_directory(self) -> str:
        """Return the name of a temporary directory, which is removed when the job ends."""
        self._spill_directory = self._spill_directory or f"streampca-{uuid.uuid4().hex}"
        return self._spill_directory

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self.set_cache(None)
        if self._spill_directory:
            spill.remove_spill_directory(self._spill_directory)
