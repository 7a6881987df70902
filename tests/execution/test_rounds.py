"""The pending index ranges of a resumed pass."""

import numpy as np

from streampca.execution.rounds import PendingRanges


def test_pending_ranges_exclude_checkpoint_with_other_boundaries():
    pending = PendingRanges(np.array([[0, 10], [10, 20], [30, 40]]), np.array([[0, 4], [12, 35]]))
    assert pending.ranges[pending.is_pending].tolist() == [[4, 10], [10, 12], [35, 40]]
    assert len(pending.ranges) == 6
    assert pending.get_completed_ranges().tolist() == [[0, 4], [12, 20], [30, 35]]
    assert not PendingRanges(pending.ranges, np.empty((0, 2))).get_completed_ranges().size
