"""The partitioner, on a simulated cluster."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from streampca.execution.cluster.partitions import Partitioner
from streampca.execution.cost import Schedule
from streampca.execution.rounds import PendingRanges
from streampca.execution.tasks import TaskReport

ROW_COUNT = 60_000
SCHEDULE = Schedule(
    requirements=None,  # the partitioner does not read it
    axis=0,
    block_length=100,
    panel_length=100,
    task_count=4,
    blas_thread_count=1,
    seconds=1,
    read_seconds=0,
    peak_bytes=0,
)


def simulate_pass(partitioner, speeds, block_length=100, ranges_per_task=20):
    """Return the worker that folded each row, and the elapsed time. Every round completes."""
    starts = np.arange(0, ROW_COUNT, block_length)
    pending = PendingRanges(
        np.c_[starts, (starts + block_length).clip(max=ROW_COUNT)], np.empty((0, 2))
    )
    schedule, owners, elapsed = (
        replace(SCHEDULE, ranges_per_task=ranges_per_task),
        [""] * ROW_COUNT,
        0,
    )
    while pending.pending_length:
        tasks = partitioner.plan_next_round(
            pending, schedule, dict.fromkeys(speeds, 2), 2 * len(speeds)
        )
        assert max(Counter(task.worker for task in tasks).values()) <= 2
        lengths = [pending.lengths[task.range_indices].sum() for task in tasks]
        reports = [
            TaskReport(task.worker, count / speeds[task.worker], len(task.range_indices))
            for task, count in zip(tasks, lengths, strict=True)
        ]
        for task in tasks:
            assert pending.is_pending[task.range_indices].all()
            pending.is_pending[task.range_indices] = False
            for start, stop in pending.ranges[task.range_indices]:
                owners[start:stop] = [task.worker] * (stop - start)
        partitioner.update_speeds(reports, lengths)
        elapsed += max(report.seconds for report in reports)
    return np.array(owners), elapsed


def test_partitions_are_stable_across_schedules():
    partitioner, speeds = Partitioner((ROW_COUNT, 5)), {"a": 1, "b": 1.2, "c": 0.9}
    first, _ = simulate_pass(partitioner, speeds)
    assert set(Counter(first).values()) == {ROW_COUNT // 3}
    for block_length, ranges_per_task in ((100, 3), (370, 500), (41, 17)):
        assert (
            simulate_pass(partitioner, speeds, block_length, ranges_per_task)[0] != first
        ).sum() <= 2 * block_length


def test_only_required_ranges_move_when_workers_change():
    partitioner, speeds = Partitioner((ROW_COUNT, 5)), dict.fromkeys("abc", 1)
    first, _ = simulate_pass(partitioner, speeds)
    del speeds["b"]
    second, _ = simulate_pass(partitioner, speeds)
    assert ((second != first) == (first == "b")).all()
    third, _ = simulate_pass(partitioner, speeds | {"d": 1})
    assert ((third != second) == (third == "d")).all() and (third == "d").mean() == pytest.approx(
        1 / 3, 0.05
    )


def test_slow_worker_gets_smaller_partition_until_it_recovers():
    partitioner, speeds = Partitioner((ROW_COUNT, 5)), {"a": 1, "b": 1, "c": 0.2}
    simulate_pass(partitioner, speeds)
    _, elapsed = simulate_pass(partitioner, speeds)
    assert elapsed < 1.2 * ROW_COUNT / (2 * sum(speeds.values()))
    simulate_pass(partitioner, speeds := dict.fromkeys("abc", 1))
    assert (simulate_pass(partitioner, speeds)[0] == "c").mean() > 0.25


def test_speed_estimate_survives_single_worker_round():
    partitioner, speeds = Partitioner((ROW_COUNT, 5)), {"a": 1, "b": 1, "c": 0.2}
    simulate_pass(partitioner, speeds)
    partitioner.update_speeds([TaskReport("c", 500.0, 1)], [100])
    _, elapsed = simulate_pass(partitioner, speeds, ranges_per_task=ROW_COUNT)
    assert elapsed < 1.2 * ROW_COUNT / (2 * sum(speeds.values()))


@pytest.mark.parametrize(
    ("lengths", "seconds"), [((100, 200, 100), (5.3, 5.6, 5.3)), ((3000,) * 3, (0.8, 0.4, 0.8))]
)
def test_partitions_are_unchanged_when_rebalancing_saves_little(lengths, seconds):
    partitioner, speeds = Partitioner((ROW_COUNT, 5)), dict.fromkeys("abc", 1)
    first, _ = simulate_pass(partitioner, speeds)
    partitioner.update_speeds(
        [TaskReport(*report, 1) for report in zip(speeds, seconds, strict=True)], lengths
    )
    assert (simulate_pass(partitioner, speeds, ranges_per_task=ROW_COUNT)[0] == first).all()
