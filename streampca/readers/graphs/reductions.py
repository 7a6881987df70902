"""Find the reductions that the chunks of a dask array share, such as the mean in `x - x.mean(0)`.

A *partition* is the set of chunks at one index along the streamed axis. A *shared reduction* is a
task that combines several source chunks and is broadcast to several partitions. If it is sliced
among them instead, as in an all-to-all rechunk, its slices count as the reductions.

Reductions are grouped in *levels*. Each level depends only on earlier levels, so one read of the
source computes all of its reductions.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Container, Mapping

from dask.utils import key_split

from streampca.readers.graphs.structure import MAX_NON_BROADCAST_DEPENDENTS, Key, TaskGraph

_MIN_REDUCED_CHUNKS = 3  # two may just be the operands of `x + y`
_MAX_NEIGHBOR_COUNT = 8
"""A chunk that one rechunk splits into more slices than this may be part of an all-to-all."""


def _get_operation(key: Key) -> Key:
    """Return what the keys of one array, or of one delayed function, have in common."""
    if isinstance(key, tuple):
        return tuple(item for item in key if not isinstance(item, int))
    return str(key_split(key))


def _measure_partition_ranges(
    order: list[Key], dependents: Mapping[Key, list[Key]], partitions: list[list[Key]]
) -> dict[Key, int]:
    """Return, for each task, the length of the range of partitions that depend on it."""
    partitions_by_key: dict[Key, list[int]] = defaultdict(list)
    for partition, blocks in enumerate(partitions):
        for key in blocks:
            partitions_by_key[key].append(partition)
    bounds: dict[Key, tuple[int, int]] = {}
    for key in reversed(order):
        used_in = partitions_by_key[key] + [end for each in dependents[key] for end in bounds[each]]
        bounds[key] = min(used_in), max(used_in)
    return {key: last - first + 1 for key, (first, last) in bounds.items()}


def _count_most_common_operation(keys: list[Key]) -> int:
    return max(Counter(map(_get_operation, keys)).values(), default=0)


def _is_broadcast(tasks: TaskGraph, dependents: list[Key]) -> bool:
    """Return True if `dependents` replicate a task's value instead of slicing it."""
    unsliced = [key for key in dependents if not tasks.is_slice(key)]
    calculation_count = sum(not tasks.is_indexing(key) for key in unsliced)
    is_replicated = _count_most_common_operation(unsliced) > 1
    return is_replicated or calculation_count > MAX_NON_BROADCAST_DEPENDENTS


def _find_all_to_all_slices(tasks: TaskGraph, dependents: list[Key]) -> list[Key]:
    """Return the slices among `dependents`, if there are too many for neighboring chunks alone."""
    slices = [key for key in dependents if tasks.is_slice(key)]
    return slices if _count_most_common_operation(slices) > _MAX_NEIGHBOR_COUNT else []


def _find_reductions(tasks: TaskGraph, order: list[Key], partitions: list[list[Key]]) -> set[Key]:
    """Return the shared reductions among the tasks of the topological `order`."""
    dependents = tasks.find_dependents(order)
    range_lengths = _measure_partition_ranges(order, dependents, partitions)
    reductions: set[Key] = set()
    # A few source chunks that each task depends on, not counting those behind a reduction.
    ancestor_chunks: dict[Key, list[Key]] = {}
    for key in order:
        if key in reductions:  # a slice of an all-to-all
            continue
        chunks = {chunk for each in tasks.inputs[key] for chunk in ancestor_chunks.get(each, ())}
        if len(chunks) >= _MIN_REDUCED_CHUNKS and range_lengths[key] > 1:
            if _is_broadcast(tasks, dependents[key]):
                reductions.add(key)
                continue
            if range_lengths[key] > len(partitions) / 2:
                reductions.update(_find_all_to_all_slices(tasks, dependents[key]))
        # A task that depends on no source chunk is one itself.
        ancestor_chunks[key] = list(chunks)[:_MIN_REDUCED_CHUNKS] or [key]
    return reductions


def _group_by_level(tasks: TaskGraph, order: list[Key], reductions: set[Key]) -> list[list[Key]]:
    """Put each reduction in the first level after those of the reductions that it depends on."""
    levels: dict[int, list[Key]] = defaultdict(list)
    next_levels: dict[Key, int] = {}
    for key in order:
        level = max((next_levels.get(dependency, 0) for dependency in tasks.inputs[key]), default=0)
        if key in reductions:
            levels[level].append(key)
            level += 1
        next_levels[key] = level
    return [levels[level] for level in sorted(levels)]


def find_shared_reductions(
    tasks: TaskGraph, partitions: list[list[Key]], computed: Container[Key]
) -> list[list[Key]]:
    """Return the shared reductions by level, excluding `computed` keys and their ancestors."""
    order = list(tasks.iterate_depth_first(itertools.chain.from_iterable(partitions), computed))
    return _group_by_level(tasks, order, _find_reductions(tasks, order, partitions))
