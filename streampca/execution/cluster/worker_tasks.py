"""Run a pass's task on a worker, where it is timed and can be stopped early."""

import time
import traceback
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, replace

from streampca.backends.blas import limit_blas_threads
from streampca.basics import Array, BufferPool
from streampca.errors import RequestError
from streampca.execution.panel_cache import PanelCache
from streampca.execution.tasks import Assignment, TaskContext, TaskReport, TaskResult, fold_ranges
from streampca.readers.source import Source

_stopped_rounds = deque[str](maxlen=64)


def stop_round(round_name: str) -> None:
    """Make this process's tasks of `round_name` return after their current index range."""
    _stopped_rounds.append(round_name)


@dataclass(eq=False)
class _WorkerContext(TaskContext):
    round_name: str = ""
    directory: str = ""
    range_count: int = 0

    def complete_range(self, index_range: slice) -> bool:
        self.range_count += 1
        return self.round_name not in _stopped_rounds

    def get_cache_directory(self) -> str:
        return self.directory


def fold_on_worker(
    source: Source,
    assignment: Assignment,
    range_indices: Array,
    round_name: str,
    cache: PanelCache | None,
    block_keys: tuple[Hashable, ...],
    *dask_blocks: object,
) -> TaskResult:
    """Call `fold_ranges`, and add a `TaskReport` to its result."""
    from distributed import get_worker

    worker, start_time = get_worker(), time.perf_counter()
    context = _WorkerContext(round_name=round_name, directory=worker.local_directory)
    with limit_blas_threads(assignment.schedule.blas_thread_count):
        result = fold_ranges(
            source, assignment, range_indices, context, cache, block_keys, *dask_blocks
        )
    if result.error:  # its traceback holds these frames, which must not keep the panels alive
        traceback.clear_frames(result.error.__traceback__)
        del cache
    report = TaskReport(worker.address, time.perf_counter() - start_time, context.range_count)
    if isinstance(result.error, RequestError) and not result.error.refused:
        # The fault may be in this worker's connection, so its ranges are left for another.
        report = report._replace(range_count=0, failure=result.error.with_traceback(None))
        result = TaskResult(assignment.data_pass.fold((), BufferPool()))
    return replace(result, reports=(report,))
