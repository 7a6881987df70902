"""The dask tasks of a pass. Threads and clusters run the same ones."""

import contextlib
import copy
import itertools
import threading
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from dask.sizeof import sizeof

from streampca.backends.blas import limit_blas_threads
from streampca.basics import Array, BufferPool, get_length, view_read_only
from streampca.blocks.block import Block
from streampca.blocks.entries import is_coded
from streampca.blocks.observations import Observations, collect_observations, get_observations
from streampca.errors import RequestError
from streampca.execution.block_cache import BlockCache
from streampca.execution.block_reading import iter_with_prefetch, read_block, split_into_panels
from streampca.execution.cost import Schedule
from streampca.execution.panel_cache import CacheEntry, PanelCache, RangeKey
from streampca.execution.passes import Pass
from streampca.execution.progress import Progress
from streampca.readers.filesystems import request_errors
from streampca.readers.filesystems.temporary import get_temporary_directory
from streampca.readers.source import Source
from streampca.tuning import Tuning, get_tuning, override_tuning

_OBJECT_BYTES = 64


class CancelledError(Exception):
    """Another task failed, or the job was interrupted."""


@dataclass(frozen=True, eq=False)
class Assignment:
    """What every task of one pass receives."""

    data_pass: Pass[Any]
    schedule: Schedule
    ranges: Array
    """N×2: the start and stop of each index range of the streamed axis."""
    is_last: bool = True
    """Whether no later pass reads the data, so that neither downloads nor panels are cached."""
    block_cache: BlockCache | None = None
    caches_blocks: bool = False
    """Whether `block_cache` gets the blocks that it lacks."""
    tuning: Tuning = field(default_factory=get_tuning)
    """The caller's, since other threads and workers have their own context."""


@dataclass(eq=False)
class TaskContext:
    """The progress display and the cancellation flag of the tasks in one process."""

    progress: Progress = field(default_factory=Progress)
    bytes_per_vector: float = 0
    cancelled: threading.Event = field(default_factory=threading.Event)

    def complete_range(self, index_range: slice) -> bool:
        """Record that `index_range` is folded. Return False if the task should stop."""
        self.progress.advance(get_length(index_range) * self.bytes_per_vector)
        return True

    def get_cache_directory(self) -> str:
        return get_temporary_directory()


class TaskReport(NamedTuple):
    """The progress and duration of one task on a cluster."""

    worker: str
    seconds: float
    range_count: int
    """The index ranges that it folded: fewer than it was given, if its round was stopped."""
    failure: RequestError | None = None
    """Set if it folded none, because it could not reach a server."""


@dataclass(eq=False)
class TaskResult:
    """A task's state or its error. Errors are returned, so that no task outlives its round."""

    state: Any = None
    observations: Observations = field(default_factory=Observations)
    error: Exception | None = None
    reports: tuple[TaskReport, ...] = ()
    """On a cluster, one for each merged task, in their order."""


def _count_array_bytes(value: object) -> int:
    if isinstance(value, np.ndarray):
        return value.nbytes
    members = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return _OBJECT_BYTES + sum(map(_count_array_bytes, members.values()))


sizeof.register(TaskResult)(_count_array_bytes)  # dask places tasks by the size of their inputs


def list_ranges[State](
    source: Source, data_pass: Pass[State], schedule: Schedule, regions: list[slice] | None = None
) -> Array:
    """Return the N×2 index ranges that `data_pass` reads in `regions` (default: the whole axis)."""
    axis, length = schedule.axis, schedule.block_length * schedule.blocks_per_range
    bounds = (
        bound
        for region in ([slice(0, source.shape[axis])] if regions is None else regions)
        for index_range in source.split_range(axis, region, length)
        if data_pass.should_read_range(axis, index_range)
        for bound in (index_range.start, index_range.stop)
    )
    return np.fromiter(bounds, np.int64).reshape(-1, 2)


def list_block_keys(source: Source, axis: int, ranges: Array) -> tuple[Hashable, ...]:
    """Return the distinct keys of a dask array that the N×2 `ranges` are read from."""
    if not source.graph:
        return ()
    regions = (source.get_block_slices(axis, slice(*pair)) for pair in ranges.tolist())
    return tuple({key: None for region in regions for key in source.list_graph_keys(*region)})


def _get_counts() -> Counter[str]:
    """Return the counts among the current task's observations."""
    fields = vars(get_observations()).items()
    return Counter({name: count for name, count in fields if name.endswith("_count")})


def _fill_cache(
    cache: PanelCache,
    key: RangeKey,
    items: Iterator[Any],
    directory: str | None,
    is_sparse: bool,
    is_planned_as_codes: bool,
) -> Iterator[Any]:
    """Yield `items`, and cache them under `key`: in `directory`, or in memory if that is None."""
    stored, counts, previous_counts = list[object](), Counter[str](), _get_counts()
    # Panels that were planned as codes exceed their reservation if they have more levels.
    is_limited = is_planned_as_codes and directory is None and not cache.stores_blocks
    free_bytes = cache.planned_bytes[key] if is_limited else 0
    for item in items:
        counts += _get_counts() - previous_counts  # the pass may count too, between items
        if item is not None:
            free_bytes -= item.nbytes if is_limited else 0
            retained = item if free_bytes >= 0 else None
            stored.append(retained if directory is None else cache.write_to_disk(item, directory))
            yield item
        previous_counts = _get_counts()
    if all(item is not None for item in stored):
        cache.entries[key] = CacheEntry(stored, counts)
        if is_sparse and directory is None:
            cache.update_reservation(key)


def _iter_items(
    source: Source,
    assignment: Assignment,
    ranges: Array,
    context: TaskContext,
    cache: PanelCache,
    buffer_pool: BufferPool,
) -> Iterator[object]:
    """Yield the prepared item of each panel in `ranges`, from `cache` or else from `source`."""
    schedule, data_pass, axis = assignment.schedule, assignment.data_pass, assignment.schedule.axis
    keys, capacity = [(start, stop) for start, stop in ranges.tolist()], schedule.cache_bytes
    directory = context.get_cache_directory() if cache.uses_disk else ""
    cache.shrink(capacity, directory)
    hits = {key: entry for key in keys if (entry := cache.entries.get(key))}
    should_fill = not assignment.is_last
    block_ranges = {
        key: [
            block_range
            for block_range in source.split_range(axis, slice(*key), schedule.block_length)
            # Stored blocks are cached whole, since a later pass may select other rows.
            if (cache.stores_blocks and should_fill)
            or data_pass.should_read_range(axis, block_range)
        ]
        for key in keys
        if key not in hits
    }
    all_ranges = list(itertools.chain.from_iterable(block_ranges.values()))
    block_cache = assignment.block_cache
    block_directory = context.get_cache_directory() if assignment.caches_blocks else None
    prefetched = iter_with_prefetch(source, schedule, all_ranges, buffer_pool, block_cache)

    def read_blocks(key: RangeKey) -> Iterator[Block]:
        for block_range in itertools.islice(prefetched, len(block_ranges[key])):
            block = read_block(
                source, schedule, block_range, buffer_pool, block_cache, block_directory
            )
            yield from split_into_panels(schedule, block)

    def create_cached_item(block: Block) -> object:
        if cache.stores_blocks and is_coded(block.values):  # it owns its codes
            return block
        if cache.stores_blocks:
            return replace(block, values=view_read_only(block.values.copy(order="K")))
        return data_pass.prepare(block, None)

    for key in keys:
        items: Iterator[Any]
        is_prepared = not cache.stores_blocks
        if entry := hits.pop(key, None):
            items = entry.iter_items()
            for name, count in entry.counts.items():
                vars(get_observations())[name] += count
        elif should_fill and ((is_admitted := cache.admit(key, capacity)) or cache.has_disk_space):
            new_items = map(create_cached_item, read_blocks(key))
            items = _fill_cache(
                cache,
                key,
                new_items,
                None if is_admitted else directory,
                source.sparse,
                schedule.is_coded,
            )
        else:
            items, is_prepared = read_blocks(key), False
        for item in items:
            if context.cancelled.is_set():
                raise CancelledError
            if (item := item if is_prepared else data_pass.prepare(item, buffer_pool)) is not None:
                yield item
        if not context.complete_range(slice(*key)):
            return


def fold_ranges(
    source: Source,
    assignment: Assignment,
    range_indices: slice | Array,
    context: TaskContext | None,
    cache: PanelCache | None,
    block_keys: tuple[Hashable, ...],
    *dask_blocks: object,
    paths_read: set[str] | None = None,
) -> TaskResult:
    """Fold `assignment.ranges[range_indices]` into one state.

    `dask_blocks` are the values of `block_keys`, if `source` is a dask array. A caller that gives
    a `context` must also limit the BLAS threads.
    """
    schedule, ranges = assignment.schedule, assignment.ranges[range_indices]
    thread_limit = (
        contextlib.nullcontext() if context else limit_blas_threads(schedule.blas_thread_count)
    )
    spare_bytes = schedule.spare_bytes // schedule.task_count
    context, cache = context or TaskContext(), cache or PanelCache({})
    if source.downloads:
        directory = None if assignment.is_last else context.get_cache_directory()
        source.downloads.set_directory(directory)
    with (
        thread_limit,
        override_tuning(assignment.tuning),
        BufferPool(schedule.read_ahead_bytes, spare_bytes) as buffer_pool,
        np.errstate(all="ignore"),  # passes test their results for NaN and overflow
        collect_observations() as observations,
    ):
        buffer_pool.dask_blocks = dict(zip(block_keys, dask_blocks, strict=True))
        buffer_pool.paths_read = paths_read
        try:
            state = assignment.data_pass.fold(
                _iter_items(source, assignment, ranges, context, cache, buffer_pool), buffer_pool
            )
        except Exception as error:
            context.cancelled.set()
            if isinstance(error, RequestError):
                request_errors.release_frames(error)
                buffer_pool.clear_cursors()  # they hold the open file too
            return TaskResult(error=error)
        return TaskResult(state, observations)


def merge_results(
    assignment: Assignment, copies_inputs: bool, first: TaskResult, *others: TaskResult
) -> TaskResult:
    """Merge results in order. A cluster may use an input again, and so needs `copies_inputs`."""
    results = first, *others
    if failed := [result for result in results if result.error]:
        return min(failed, key=lambda result: isinstance(result.error, CancelledError))
    states = (copy.deepcopy(each.state) if copies_inputs else each.state for each in results)
    state, observations = next(states), first.observations
    with np.errstate(all="ignore"):
        for other in others:
            observations = observations.merge_disjoint(other.observations)
            state = assignment.data_pass.merge(state, next(states))
    reports = tuple(report for result in results for report in result.reports)
    return TaskResult(state, observations, reports=reports)
