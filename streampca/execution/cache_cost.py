"""Estimate the size of a panel cache, and whether a cache on disk is faster than the source."""

from dataclasses import replace
from typing import TYPE_CHECKING

from streampca.basics import DType
from streampca.execution.cost import Schedule
from streampca.execution.resources import Resources, estimate_page_cache_bytes
from streampca.tuning import get_tuning

if TYPE_CHECKING:
    from streampca.readers.source import Source

SPARSE_INDEX_BYTES = 4


def estimate_cache_bytes(source: Source, dtype: DType) -> int:
    """Return the size of all of `source` as panels of `dtype`, without their overhead."""
    if source.stored_values is None:
        return source.shape[0] * source.shape[1] * dtype.itemsize
    return max(1, source.stored_values) * (dtype.itemsize + SPARSE_INDEX_BYTES)


def estimate_disk_seconds(schedule: Schedule, total_bytes: float) -> tuple[float, float]:
    """Return the time to write what exceeds the memory cache, and the time of each read of it.

    `total_bytes` is the size of all the panels. Each process's file is read from the page cache if
    it fits there, and otherwise from a disk that all of its tasks share.
    """
    tuning, process_count = get_tuning(), max(1, schedule.cache_count)
    size = max(0.0, total_bytes / process_count - schedule.cache_bytes)
    task_bytes = size * process_count / schedule.task_count
    write_seconds = task_bytes * tuning.cache_write_byte_seconds
    read_seconds = task_bytes * tuning.cache_map_byte_seconds
    if size + schedule.peak_bytes + schedule.cache_bytes > estimate_page_cache_bytes():
        disk_seconds = size * tuning.disk_byte_seconds
        return max(write_seconds, disk_seconds), max(read_seconds, disk_seconds)
    return write_seconds, read_seconds


def should_cache_blocks(source: Source, resources: Resources, read_count: int) -> bool:
    """Return True if `read_count` reads of all of `source` are faster with a `BlockCache`.

    It is never used for one later read, since writing a block takes nearly as long as decoding it.
    """
    if source.in_memory or source.graph or source.downloads or source.has_codes or read_count < 3:
        return False
    tuning, size = get_tuning(), source.estimate_block_bytes(source.shape)
    # A hit maps its bytes, and then copies them.
    write_seconds, read_seconds = tuning.cache_write_byte_seconds, 2 * tuning.cache_map_byte_seconds
    if size / resources.cache_count + resources.budget_bytes > estimate_page_cache_bytes():
        disk_seconds = tuning.disk_byte_seconds * resources.thread_count / resources.cache_count
        write_seconds = read_seconds = disk_seconds
    saved_seconds = source.estimate_read_seconds(source.shape) - size * read_seconds
    return (read_count - 1) * saved_seconds > size * write_seconds + tuning.cache_setup_seconds


def choose_disk_cache(
    source: Source, schedule: Schedule, total_bytes: float, later_pass_count: float
) -> Schedule:
    """Return `schedule` with a disk cache, if that shortens its `later_pass_count` next passes."""
    # On a cluster, a dask array's blocks are computed before a task can look in a cache.
    if source.is_view or not schedule.cache_count or (source.graph and not schedule.cache_bytes):
        return schedule
    write_seconds, read_seconds = estimate_disk_seconds(schedule, total_bytes)
    cached_seconds = schedule.seconds - schedule.read_seconds + read_seconds
    saved_seconds = schedule.estimate_cached_seconds(total_bytes) - cached_seconds
    is_faster = write_seconds > 0 and later_pass_count * saved_seconds > write_seconds
    return replace(schedule, uses_disk_cache=is_faster)
