"""Track the pending index ranges of a pass, and assign them to tasks in rounds.

A set of n index ranges is an integer array of shape (n, 2), with a start and a stop in each row.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from streampca.basics import Array, ceil_div
from streampca.execution.cost import Schedule


class TaskRanges(NamedTuple):
    """The ranges that one task folds."""

    range_indices: Array
    """Indices into `PendingRanges.ranges`, in ascending order."""
    worker: str | None = None
    """On a cluster, the address of the worker that should run the task."""


def _coalesce_ranges(ranges: Array) -> Array:
    """Sort disjoint `ranges`, and merge those that are adjacent."""
    if len(ranges) <= 1:
        return ranges
    starts, stops = ranges[ranges[:, 0].argsort()].T
    is_break = starts[1:] > stops[:-1]
    return np.column_stack([starts[np.append(True, is_break)], stops[np.append(is_break, True)]])


def is_in_ranges(ranges: Array | list[tuple[int, int]], indices: Array) -> Array:
    """Return a mask of the `indices` that lie in one of the sorted, disjoint `ranges`."""
    return np.asarray(np.ravel(ranges).searchsorted(indices, "right") % 2 == 1)


class PendingRanges:
    """The `ranges` of a pass, with a mask `is_pending` of those that are still to be folded."""

    def __init__(self, ranges: Array, completed: Array) -> None:
        """`completed` comes from a checkpoint, whose schedule may have had other boundaries."""
        self.ranges = ranges
        if completed.size:
            boundaries = np.union1d(ranges, completed)
            intervals = np.column_stack([boundaries[:-1], boundaries[1:]])
            self.ranges = intervals[is_in_ranges(ranges, intervals[:, 0])]
        self.lengths = self.ranges[:, 1] - self.ranges[:, 0]
        self.is_pending = ~is_in_ranges(completed, self.ranges[:, 0])

    @property
    def pending_length(self) -> int:
        return int(self.lengths[self.is_pending].sum())

    def get_completed_ranges(self) -> Array:
        return _coalesce_ranges(self.ranges[~self.is_pending])


def split_into_rounds(pending: PendingRanges, schedule: Schedule) -> Iterator[list[TaskRanges]]:
    """Yield each round's tasks. The tasks get equal total lengths, not equal range counts.

    Completed ranges count in the split, so that a resumed pass has the rounds of an uninterrupted
    one, and merges in the same order.
    """
    ends, task_count = np.cumsum(pending.lengths), schedule.task_count
    total_task_count = task_count * ceil_div(len(ends), task_count * schedule.ranges_per_task)
    midpoints = ends - pending.lengths / 2
    boundaries = midpoints.searchsorted(
        np.arange(total_task_count + 1) * (ends[-1] / total_task_count)
    )
    for first_task in range(0, total_task_count, task_count):
        pairs = itertools.pairwise(boundaries[first_task : first_task + task_count + 1].tolist())
        groups = (start + np.flatnonzero(pending.is_pending[start:stop]) for start, stop in pairs)
        if tasks := [TaskRanges(range_indices) for range_indices in groups if range_indices.size]:
            yield tasks
