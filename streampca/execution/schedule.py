"""Divide a pass into the tasks, blocks and panels that are fastest within the memory budget."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from streampca.backends.panel import MAX_PANEL_LENGTH, MAX_SUM_LENGTH
from streampca.basics import ceil_div
from streampca.execution.cost import PassRequirements, Schedule
from streampca.execution.cost_model import CostModel, choose_coded_length
from streampca.execution.resources import Resources

if TYPE_CHECKING:
    from streampca.readers.source import Source

_MIN_BLOCKS_PER_ROUND = 4  # for each task
_MAX_TIME_RATIO = 0.98  # another block length must be at least this much faster


def _choose_panel_value_count(model: CostModel) -> float:
    """Return the preferred number of values in a panel.

    Python costs about 0.5 ms for each panel with the GIL held, because the arithmetic has evicted
    the interpreter from the processor's caches. So panels grow with long rows and many threads.
    """
    tuning, itemsize = model.tuning, model.requirements.precision.dtype.itemsize
    has_many_threads = model.host_thread_count >= tuning.many_threads
    if model.is_coded:
        return max(tuning.coded_panel_values, tuning.coded_table_length * model.resident_length)
    if model.source.sparse and has_many_threads:
        return 2 * tuning.sparse_panel_values
    if model.source.sparse:
        thread_bytes = model.resources.available_bytes / model.host_thread_count
        is_memory_limited = thread_bytes < tuning.low_memory_thread_bytes and not model.is_remote
        if is_memory_limited and model.requirements.copies_blocks:
            return tuning.sparse_panel_values / 2
        return tuning.sparse_panel_values
    target_count = tuning.target_panel_bytes // itemsize
    is_compute_bound = model.requirements.cost.flops_per_value > tuning.compute_bound_flops
    min_count = target_count if is_compute_bound else tuning.min_panel_bytes // itemsize
    # In a short job, the page faults of a large panel would cost more than it saves.
    thread_value_count = model.streamed_length * model.values_per_vector
    thread_value_count /= model.resources.thread_count
    if has_many_threads:
        return max(min_count, min(thread_value_count / 2, tuning.max_panel_bytes // itemsize))
    # The int16 kernels work one segment at a time, and a direct read is in no cache to begin with.
    is_segmented = model.requirements.precision.is_quantized
    cached_count = min(target_count, tuning.target_panel_length * model.resident_length)
    max_count = target_count if is_segmented or model.source.reads_directly else cached_count
    return max(min_count, min(thread_value_count / tuning.panels_per_task, max_count))


def _choose_panel_length(model: CostModel, chunk_length: int) -> int:
    # BLAS sums a single column sequentially, as the sparse kernels do for a wide matrix.
    width = model.resident_length
    is_sequential = width > MAX_SUM_LENGTH if model.source.sparse else width == 1
    max_length = MAX_SUM_LENGTH if is_sequential else MAX_PANEL_LENGTH
    length = int(_choose_panel_value_count(model) / model.values_per_vector)
    length = min(max(length, model.requirements.precision.min_panel_length), max_length)
    return chunk_length if length < chunk_length <= min(1.5 * length, max_length) else length


def _create_schedule(
    model: CostModel, task_count: int, block_length: int, panel_length: int
) -> Schedule | None:
    """Return the schedule with these sizes and no rounds yet, or None if it exceeds the budget."""
    task_count = min(task_count, ceil_div(model.streamed_length, block_length))
    peak_bytes, worker_bytes = model.estimate_peak_bytes(task_count, block_length, panel_length)
    resources = model.resources
    spare_bytes = resources.available_bytes - peak_bytes
    if spare_bytes >= 0 and resources.worker_available_bytes is not None:
        spare_bytes = resources.worker_available_bytes - worker_bytes
    if spare_bytes < 0:
        return None
    seconds, read_seconds = model.estimate_seconds(task_count, block_length, panel_length)
    return Schedule(
        requirements=model.requirements,
        axis=model.axis,
        block_length=block_length,
        panel_length=panel_length,
        task_count=task_count,
        blas_thread_count=model.count_blas_threads(task_count, panel_length),
        seconds=seconds,
        read_seconds=read_seconds,
        peak_bytes=peak_bytes,
        reads_codes=model.reads_codes,
        is_coded=model.is_coded,
        spare_bytes=spare_bytes,
    )


def _search_block_lengths(model: CostModel, task_count: int) -> Schedule | None:
    """Return the fastest schedule with `task_count` tasks, by a local search from one panel."""
    chunk_length = model.source.get_chunk_length(model.axis)
    preferred_length = _choose_panel_length(model, chunk_length)
    min_block_length = preferred_length
    if model.reads_codes:
        min_block_length = choose_coded_length(preferred_length, is_coded=model.is_coded)
    max_length = max(ceil_div(model.streamed_length, task_count), 1)

    def align_to_chunks(length: int) -> int:
        if length < chunk_length:
            return ceil_div(chunk_length, ceil_div(chunk_length, length))
        return length if length >= model.streamed_length else length - length % chunk_length

    def fit_panel(block_length: int) -> Schedule | None:
        panel_length = min(block_length, preferred_length)
        min_length = max(1, min(block_length // 64, 8))
        while True:
            schedule = _create_schedule(model, task_count, block_length, panel_length)
            if schedule or panel_length <= min_length:
                return schedule
            panel_length = ceil_div(panel_length, 2)

    def has_full_panel(schedule: Schedule) -> bool:
        return schedule.panel_length == min(schedule.block_length, preferred_length)

    length = align_to_chunks(min(max(min_block_length, chunk_length), max_length))
    best = fit_panel(length)
    if best and has_full_panel(best):
        for factor in (2, 0.5):  # larger blocks need fewer requests, and smaller ones fewer pages
            while True:
                length = max(int(factor * best.block_length), min_block_length)
                candidate = fit_panel(align_to_chunks(min(length, max_length)))
                if not candidate or candidate.seconds >= _MAX_TIME_RATIO * best.seconds:
                    break
                best = candidate
        return best
    while length > 1:  # memory is scarce: a smaller block leaves more for the panel
        candidate = fit_panel(length := align_to_chunks(max(1, length * 2 // 3)))
        if candidate and (not best or candidate.seconds < best.seconds):
            best = candidate
        if candidate and has_full_panel(candidate):
            break
    return best


def _add_rounds(model: CostModel, schedule: Schedule) -> Schedule:
    """Return `schedule` with its cache, and rounds long enough to amortize barriers and merges."""
    tuning, source, task_count = model.tuning, model.source, schedule.task_count
    round_seconds = tuning.round_seconds
    if model.is_remote:
        round_seconds = (
            tuning.cluster_round_seconds + tuning.cluster_round_task_seconds * task_count
        )
    merge_seconds = tuning.round_state_byte_seconds * model.requirements.cost.state_bytes
    round_seconds = min(max(round_seconds, merge_seconds), tuning.max_round_seconds)
    blocks_per_task = model.streamed_length / schedule.block_length / task_count
    block_count = round(blocks_per_task * (round_seconds / schedule.seconds))
    block_count, extra_bytes = max(_MIN_BLOCKS_PER_ROUND, block_count), 0
    if source.graph and model.is_remote:
        block_count = 1
    elif source.graph:  # all of a round's dask blocks may be in memory at once
        block_shape = source.get_block_shape(model.axis, schedule.block_length)
        block_bytes = task_count * source.estimate_buffer_bytes(block_shape)
        max_count = min(tuning.max_lazy_blocks, 1 + schedule.spare_bytes // (2 * block_bytes))
        block_count = min(block_count, max_count)
        extra_bytes = (block_count - 1) * block_bytes
    spare_bytes = schedule.spare_bytes - extra_bytes
    cache_bytes = int(tuning.cache_fraction * spare_bytes)
    blocks_per_range = model.count_blocks_per_range(schedule.block_length)
    return replace(
        schedule,
        peak_bytes=schedule.peak_bytes + extra_bytes,
        blocks_per_range=blocks_per_range,
        ranges_per_task=ceil_div(block_count, blocks_per_range),
        # A dask array's blocks are computed for a task before it can look in a worker's cache.
        cache_bytes=0 if model.is_remote and source.graph else cache_bytes,
        cache_count=model.resources.cache_count,
        spare_bytes=spare_bytes - cache_bytes,
        read_ahead_bytes=model.choose_read_ahead_bytes(schedule.block_length),
    )


def _iter_task_counts(thread_count: int) -> Iterator[int]:
    """Yield the task counts to try, from `thread_count` down to 1, a third fewer each time."""
    task_count = thread_count
    while task_count:
        yield task_count
        task_count = task_count * 2 // 3


def create_fixed_schedule(
    source: Source,
    resources: Resources,
    requirements: PassRequirements,
    block_length: int,
    panel_length: int,
) -> Schedule | None:
    """Return a schedule with these lengths and as many tasks as fit, or None if none does."""
    model = CostModel(source, resources, requirements)
    for task_count in _iter_task_counts(resources.thread_count):
        if schedule := _create_schedule(model, task_count, block_length, panel_length):
            return _add_rounds(model, schedule)
    return None


def find_schedule(
    source: Source, resources: Resources, requirements: PassRequirements
) -> Schedule | None:
    """Return the fastest schedule of a pass, or None if none fits in `resources`."""
    cost = requirements.cost
    fixed_bytes = requirements.reserved_bytes + cost.operand_bytes + cost.result_bytes
    if max(fixed_bytes, requirements.between_passes_bytes) > resources.available_bytes:
        return None
    model = CostModel(source, resources, requirements)
    if block_length := model.tuning.forced_block_length:
        panel_length = model.tuning.forced_panel_length or block_length
        return create_fixed_schedule(source, resources, requirements, block_length, panel_length)
    best = None
    for task_count in _iter_task_counts(resources.thread_count):
        candidate = _search_block_lengths(model, task_count)
        if candidate and best and candidate.seconds > best.seconds:
            break
        best = candidate or best
    return best and _add_rounds(model, best)


def find_fastest_schedule(
    source: Source, resources: Resources, alternatives: Iterable[PassRequirements]
) -> Schedule | None:
    """Return the fastest schedule of any of `alternatives`, or None if none fits."""
    schedules = (find_schedule(source, resources, each) for each in alternatives)
    return min(filter(None, schedules), key=lambda schedule: schedule.seconds, default=None)
