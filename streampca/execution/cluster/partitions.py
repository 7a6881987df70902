"""Partition the streamed axis among the workers of a cluster, with data locality.

A worker keeps its partition from pass to pass, because it has that data cached in memory or on
disk. Index ranges are reassigned only when a worker joins, leaves or becomes a straggler.
"""

import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from streampca.basics import Array, ceil_div
from streampca.execution.cost import Schedule
from streampca.execution.rounds import PendingRanges, TaskRanges
from streampca.execution.tasks import TaskReport
from streampca.tuning import get_tuning

_UNASSIGNED = -1
_MAX_BUCKET_COUNT = 1 << 17  # the owner of each of this many equal parts of an axis is recorded


def _sum_by_owner(owners: Array, lengths: Array, worker_count: int) -> Array:
    return np.bincount(owners + 1, lengths, worker_count + 1)[1:]  # bin 0 is _UNASSIGNED


def _rebalance(owners: Array, lengths: Array, capacities: Array) -> Array:
    """Return a new owner for each range, so that loads are about proportional to `capacities`.

    Only unassigned ranges, and the excess ranges of overloaded workers, get a different owner.
    """
    targets = lengths.sum() * capacities / capacities.sum()
    max_loads = np.where(targets > 0, targets * get_tuning().max_partition_ratio + lengths.max(), 0)
    owners = owners.copy()
    for worker in np.flatnonzero(_sum_by_owner(owners, lengths, len(targets)) > max_loads):
        owned = np.flatnonzero(owners == worker)
        owners[owned[lengths[owned].cumsum() - lengths[owned] / 2 > targets[worker]]] = _UNASSIGNED
    if (free := np.flatnonzero(owners == _UNASSIGNED)).size:
        deficit_ends = (targets - _sum_by_owner(owners, lengths, len(targets))).clip(0).cumsum()
        midpoints = (lengths[free].cumsum() - lengths[free] / 2) / lengths[free].sum()
        owners[free] = deficit_ends.searchsorted(midpoints * deficit_ends[-1])
    return owners


class Partitioner:
    """Assigns the index ranges of a matrix of `shape` to workers, which it knows by address."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self._bucket_sizes = [ceil_div(size, _MAX_BUCKET_COUNT) for size in shape]
        self._bucket_owners = [
            np.full(min(size, _MAX_BUCKET_COUNT) + 1, _UNASSIGNED, np.int32) for size in shape
        ]
        self._worker_ids = defaultdict[str, int](itertools.count().__next__)
        self._speeds: dict[str, float] = {}
        """Throughput relative to the median worker's, for the workers that are far from 1."""

    def _allocate_tasks(
        self, thread_counts: Mapping[str, int], max_task_count: int, loads: Array
    ) -> dict[str, int]:
        """Return each worker's task count: round-robin, preferring speed and then cached data."""
        slots = sorted(
            (thread, -self._speeds.get(worker, 1), -loads[self._worker_ids[worker]], worker)
            for worker, thread_count in thread_counts.items()
            for thread in range(thread_count)
        )
        return Counter(sorted(worker for *_, worker in slots[:max_task_count]))

    def plan_next_round(
        self,
        pending: PendingRanges,
        schedule: Schedule,
        thread_counts: Mapping[str, int],
        max_task_count: int,
    ) -> list[TaskRanges]:
        """Return at most one task for each thread in `thread_counts`, in order of first range."""
        indices = np.flatnonzero(pending.is_pending)
        ranges, lengths = pending.ranges[indices], pending.lengths[indices]
        bucket_size = self._bucket_sizes[schedule.axis]
        bucket_owners = self._bucket_owners[schedule.axis]
        ids = {worker: self._worker_ids[worker] for worker in sorted(thread_counts)}
        old_owners = bucket_owners[ranges.sum(axis=1) // 2 // bucket_size]
        loads = _sum_by_owner(old_owners, lengths, len(self._worker_ids))
        task_counts = self._allocate_tasks(thread_counts, max_task_count, loads)
        capacities = np.zeros(len(loads))
        for worker, task_count in task_counts.items():
            capacities[ids[worker]] = task_count * self._speeds.get(worker, 1)
        owners = _rebalance(old_owners, lengths, capacities)
        for index in np.flatnonzero(owners != old_owners).tolist():
            start, stop = ranges[index]
            bucket_owners[start // bucket_size : ceil_div(stop, bucket_size)] = owners[index]
        order, tasks = np.argsort(owners, kind="stable"), []
        partitions = np.split(indices[order], np.bincount(owners, minlength=len(loads)).cumsum())
        for worker, task_count in task_counts.items():
            ranges_per_task = max(1, round(schedule.ranges_per_task * self._speeds.get(worker, 1)))
            partition = partitions[ids[worker]]
            # Equal rounds avoid a short round at the end.
            round_count = max(1, round(len(partition) / (ranges_per_task * task_count)))
            groups = np.array_split(partition[: ceil_div(len(partition), round_count)], task_count)
            tasks += [TaskRanges(group, worker) for group in groups if group.size]
        return sorted(tasks, key=lambda task: int(task.range_indices[0]))

    def update_speeds(self, reports: Iterable[TaskReport], folded_lengths: Iterable[int]) -> None:
        """Estimate the workers' speeds from a round's task `reports` and `folded_lengths`."""
        totals = defaultdict[str, Array](lambda: np.zeros(3))  # length, seconds, task count
        for report, length in zip(reports, folded_lengths, strict=True):
            if not report.failure:
                totals[report.worker] += (length, report.seconds, 1)
        rates = {worker: length / seconds for worker, (length, seconds, _) in totals.items()}
        # The estimate for a slow worker that had no task is doubled, in case it has recovered.
        idle_speeds = {w: 2 * s for w, s in self._speeds.items() if w not in rates and 2 * s < 1}
        if len(rates) < 2:  # a relative speed needs two workers
            self._speeds = idle_speeds | {w: s for w, s in self._speeds.items() if w in rates}
            return
        median_rate, tuning = statistics.median_high(rates.values()), get_tuning()
        round_seconds = max(seconds / task_count for _, seconds, task_count in totals.values())
        if round_seconds < tuning.min_straggler_seconds:  # the timings are mostly noise
            return
        # Reassigning a range costs a read, so a new outlier counts only if balancing saves time.
        total_rate = sum(rates[worker] * task_count for worker, (*_, task_count) in totals.items())
        saved_seconds = round_seconds - sum(length for length, *_ in totals.values()) / total_rate
        eligible = rates if saved_seconds > tuning.min_straggler_seconds else self._speeds
        self._speeds = idle_speeds | {
            worker: rate / median_rate
            for worker, rate in rates.items()
            if worker in eligible
            and max(rate / median_rate, median_rate / rate) > tuning.max_speed_ratio
        }
