"""Run passes in rounds. Each task folds some index ranges, and the states merge in a fixed order.

In one graph for a whole pass, dask would decide how many states are alive, and each may be a D×D
matrix. Rounds bound that number, and a checkpoint can be saved after each.
"""

import contextlib
import functools
import itertools
import uuid
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING

import numpy as np
from dask.sizeof import sizeof
from dask.task_spec import Task, TaskRef

from streampca.backends.blas import limit_blas_threads
from streampca.basics import BufferPool, get_length
from streampca.blocks.observations import Observations
from streampca.execution.block_cache import BlockCache
from streampca.execution.cache_cost import estimate_disk_seconds, should_cache_blocks
from streampca.execution.checkpoint import Checkpoint
from streampca.execution.cost import Schedule
from streampca.execution.dask_inputs.shared_graph import SharedGraph
from streampca.execution.executor import Executor
from streampca.execution.limits import require_written_data
from streampca.execution.panel_cache import CacheLayout, plan_cache
from streampca.execution.passes import Pass
from streampca.execution.progress import Progress
from streampca.execution.resources import Resources
from streampca.execution.rounds import PendingRanges, TaskRanges, split_into_rounds
from streampca.execution.schedule import create_fixed_schedule
from streampca.execution.tasks import (
    Assignment,
    TaskContext,
    TaskResult,
    list_block_keys,
    list_ranges,
    merge_results,
)
from streampca.readers.filesystems.temporary import get_temporary_directory

if TYPE_CHECKING:
    from streampca.preprocessing.job import Job

type _Round = list[tuple[TaskRanges, tuple[Hashable, ...]]]
"""For each task, its index ranges and the keys of the dask blocks that it reads."""

_MERGE_FAN_IN = 4
_NO_RANGES = np.empty((0, 2), np.int64)


class Runner:
    """Runs the passes of one job, which share its executor, panel cache and checkpoint."""

    def __init__(
        self,
        job: Job,
        resources: Resources,
        executor: Executor,
        checkpoint: Checkpoint,
        progress: Progress,
    ) -> None:
        self.job, self.resources, self.checkpoint = job, resources, checkpoint
        self.source = source = job.source
        self._executor, self._progress = executor, progress
        self._shared_source = executor.broadcast(source)
        if source.downloads:  # dask drops a worker's copy of the source whenever it is idle
            executor.retain_for_job(source.downloads)
        self._graph = SharedGraph(source, resources, executor)
        self.cache_layout: CacheLayout | None = None
        self._block_cache: BlockCache | None = None
        self._caches_blocks = self._has_started_pass = False
        self.planned_read_count = 0
        self.pass_count = 0.0
        """The passes so far. One over a subsample counts as its fraction of the data."""
        self.resumed_pass_count = 0.0
        self.observations = self._pass_observations = Observations()
        self.deferred_imports: tuple[str, ...] = ()
        """The modules for `import_in_background`."""

    @property
    def rounded_pass_count(self) -> float:
        """`pass_count`, as it is reported."""
        rounded = round(self.pass_count, 1)
        return int(rounded) if rounded.is_integer() else rounded

    def add_observations(self, observations: Observations) -> None:
        """Merge one pass's `observations` into those of the job."""
        with np.errstate(all="ignore"):
            self.observations = self.observations.merge_repeated(observations)

    @contextlib.contextmanager
    def import_in_background(self) -> Iterator[None]:
        """Import `deferred_imports` in a thread, which ends with the context.

        An import that fails here is repeated, and reported, where the module is used.
        """
        with ThreadPoolExecutor(1) as pool:
            for name in self.deferred_imports:
                pool.submit(import_module, name)
            yield

    def require_visible_path(self, path: str) -> None:
        """Raise a ClusterError unless every worker can read `path`."""
        self._executor.require_visible_paths([path])

    def plan_reads(self, read_count: int) -> None:
        """Cache decoded blocks if that shortens the next `read_count` reads of the source.

        An earlier pass counts too, so that a change of plan does not cause a third decoding.
        """
        self.planned_read_count = read_count
        total_count = read_count + (read_count > 1 and self._has_started_pass)
        self._caches_blocks = should_cache_blocks(self.source, self.resources, total_count)
        if self._caches_blocks and not self._block_cache:
            self._block_cache = BlockCache()
            self._executor.retain_for_job(self._block_cache)

    def close(self) -> None:
        """Free the block cache's file now, since a traceback may refer to the runner."""
        if self._block_cache:
            self._executor.run_in_each_process(BlockCache.close, self._block_cache)

    def enable_cache[State](
        self,
        data_pass: Pass[State],
        schedule: Schedule,
        regions: list[slice],
        preferred_regions: Sequence[slice],
        resident_length: int,
    ) -> None:
        """Cache the panels of passes like `data_pass`, unless the present cache serves them.

        `regions` cover the streamed axis, split wherever a pass may start or stop. See
        `plan_cache` for the other parameters.
        """
        if self.find_cached_pass(data_pass, schedule):
            return
        self.clear_cache()
        ranges = list_ranges(self.source, data_pass, schedule, regions)
        cache, total_bytes = plan_cache(
            self.source,
            schedule,
            ranges,
            preferred_regions,
            resident_length,
            is_remote=self._executor.is_remote,
        )
        if cache.planned_bytes or cache.uses_disk:
            preparation = None if cache.stores_blocks else data_pass.preparation
            self.cache_layout = CacheLayout(schedule, regions, preparation, total_bytes)
            self._executor.set_cache(cache)

    def clear_cache(self) -> None:
        self.cache_layout = None
        self._executor.set_cache(None)

    def find_cached_pass[State](
        self, data_pass: Pass[State], schedule: Schedule
    ) -> tuple[Pass[State], Schedule] | None:
        """Return `data_pass` and `schedule` adapted to the cache, if it can make them faster."""
        layout = self.cache_layout
        if not layout or not (adapted_pass := layout.adapt_pass(data_pass, schedule.axis)):
            return None
        if schedule.reads_codes != layout.schedule.reads_codes:
            return None
        lengths = layout.schedule.block_length, layout.schedule.panel_length
        if (schedule.block_length, schedule.panel_length) == lengths:
            return adapted_pass, schedule
        requirements = replace(schedule.requirements, axis=schedule.axis)
        adapted = create_fixed_schedule(self.source, self.resources, requirements, *lengths)
        if adapted is None:
            return None
        seconds = adapted.estimate_cached_seconds(layout.total_bytes, layout.schedule.cache_bytes)
        if layout.schedule.uses_disk_cache:
            disk_seconds = estimate_disk_seconds(adapted, layout.total_bytes)[1]
            seconds = adapted.seconds - adapted.read_seconds + disk_seconds
        return (adapted_pass, adapted) if seconds < schedule.seconds else None

    def run[State](
        self,
        data_pass: Pass[State],
        schedule: Schedule,
        regions: list[slice] | None = None,
        *,
        initial_state: State | None = None,
        is_last: bool = False,
    ) -> State:
        """Return the state of `data_pass` over `regions` of the streamed axis (default: all of it).

        It is merged into `initial_state`. The pass uses the panel cache if it can, and otherwise
        clears it. With `is_last`, nothing is cached for a later pass.
        """
        require_written_data(self.source)
        length = self.source.shape[schedule.axis]
        fraction = 1.0 if regions is None else sum(map(get_length, regions)) / length
        checkpoint_key = self.checkpoint.create_key(data_pass, schedule.axis, regions)
        if self.cache_layout and (cached := self.find_cached_pass(data_pass, schedule)):
            (data_pass, schedule), regions = cached, self.cache_layout.split_regions(regions)
        else:
            self.clear_cache()
        observations = Observations() if initial_state is None else self._pass_observations
        completed, observations, state = self.checkpoint.restore(checkpoint_key) or (
            _NO_RANGES,
            observations,
            initial_state,
        )
        total = None if state is None else TaskResult(state, observations)
        pending = PendingRanges(list_ranges(self.source, data_pass, schedule, regions), completed)
        pending_fraction = pending.pending_length / max(1, pending.lengths.sum())
        self.resumed_pass_count += fraction * (1 - pending_fraction)
        if pending.pending_length:
            caches_blocks = self._caches_blocks and not is_last
            assignment = Assignment(
                data_pass, schedule, pending.ranges, is_last, self._block_cache, caches_blocks
            )
            title = f"Pass {int(self.pass_count + 1.001)}" if fraction > 0.5 else "Sampling"
            self._has_started_pass |= fraction > 0.5
            total = self._run_rounds(assignment, pending, total, checkpoint_key, title)
        self.pass_count += fraction
        if total is None:
            return data_pass.fold((), BufferPool())
        self._pass_observations = total.observations
        self.add_observations(total.observations)
        result: State = total.state
        return result

    def _iter_rounds(self, assignment: Assignment, pending: PendingRanges) -> Iterator[_Round]:
        schedule, cache = assignment.schedule, self._executor.cache
        if not self.source.graph:
            rounds = self._executor.iter_rounds(pending, schedule)
            return ([(task_ranges, ()) for task_ranges in tasks] for tasks in rounds)
        if cache:
            cache.shrink(schedule.cache_bytes, get_temporary_directory())

        def list_uncached_keys(task_ranges: TaskRanges) -> tuple[Hashable, ...]:
            ranges = assignment.ranges[task_ranges.range_indices]
            is_read = [not (cache and tuple(pair) in cache.entries) for pair in ranges.tolist()]
            return list_block_keys(self.source, schedule.axis, ranges[is_read])

        # What a dask array's blocks share is planned for the whole pass, so its rounds are fixed.
        fixed_rounds = [
            [(task_ranges, list_uncached_keys(task_ranges)) for task_ranges in tasks]
            for tasks in split_into_rounds(pending, schedule)
        ]
        block_keys = [[key for _, keys in tasks for key in keys] for tasks in fixed_rounds]
        with limit_blas_threads(
            schedule.blas_thread_count, idle_package=assignment.data_pass.idle_blas
        ):
            self._graph.start_pass(schedule, block_keys, self._progress)
        return iter(fixed_rounds)

    def _build_graph(
        self, shared_assignment: object, tasks: _Round, context: TaskContext
    ) -> tuple[dict[Hashable, Task], list[str]]:
        """Return a round's graph, a fold for each task and trees of merges, and the trees' roots.

        The last merge is left to this process if that saves a transfer and a copy of the states.
        """
        executor, round_name = self._executor, uuid.uuid4().hex
        graph: dict[Hashable, Task] = {}
        for index, (task_ranges, block_keys) in enumerate(tasks):
            key = f"streampca-fold-{round_name}{index}"
            fold, *local_arguments = executor.create_fold_call(
                key, task_ranges, context, round_name
            )
            inputs = self._shared_source, shared_assignment, task_ranges.range_indices
            graph[key] = Task(
                key, fold, *inputs, *local_arguments, block_keys, *map(TaskRef, block_keys)
            )
        level = list(map(str, graph))
        max_root_count = _MERGE_FAN_IN if executor.gathers_directly and not self.source.graph else 1
        while len(level) > max_root_count:
            groups, level = itertools.batched(level, _MERGE_FAN_IN, strict=False), []
            for group in groups:
                level.append(key := f"streampca-merge-{round_name}{len(graph)}")
                results = map(TaskRef, group)
                graph[key] = Task(
                    key, merge_results, shared_assignment, executor.is_remote, *results
                )
        return graph, level

    def _run_rounds(
        self,
        assignment: Assignment,
        pending: PendingRanges,
        total: TaskResult | None,
        checkpoint_key: str,
        title: str,
    ) -> TaskResult | None:
        """Fold the `pending` ranges into `total`, and offer a checkpoint after each round."""
        source, schedule, data_pass = self.source, assignment.schedule, assignment.data_pass
        bytes_per_vector = source.estimate_block_bytes(source.shape) / source.shape[schedule.axis]
        context = TaskContext(self._progress, bytes_per_vector)
        rounds = self._iter_rounds(assignment, pending)
        merge = functools.partial(merge_results, assignment, False)
        self._progress.start(
            f"{title} ({data_pass.label})", pending.pending_length * bytes_per_vector
        )
        shared_assignment, record, is_complete = self._executor.broadcast(assignment), None, False
        try:
            for tasks in rounds:
                with limit_blas_threads(
                    schedule.blas_thread_count, idle_package=data_pass.idle_blas
                ):
                    result = self._graph.compute_round(
                        *self._build_graph(shared_assignment, tasks, context), merge
                    )
                if result.error:
                    raise result.error
                record = None  # the merge changes its state in place
                folded = self._executor.complete_round([each for each, _ in tasks], result, pending)
                with limit_blas_threads(1):
                    total = merge(total, result) if total else result
                del result
                pending.is_pending[folded], total.reports = False, ()
                record = pending.get_completed_ranges(), total.observations, total.state
                self.checkpoint.save_if_due(checkpoint_key, record, sizeof(total))
                if self._executor.is_remote:
                    self._progress.advance(float(pending.lengths[folded].sum()) * bytes_per_vector)
            is_complete = True
        except BaseException:
            context.cancelled.set()
            if record:
                self.checkpoint.save_if_due(checkpoint_key, record, 0, force=True)
            raise
        finally:
            self._progress.finish(complete=is_complete)
        return total
