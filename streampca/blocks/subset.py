"""A selection of the indices of an axis, with rank and select queries."""

import numpy as np

from streampca.basics import Array, get_length, split_range

_BUCKET_SIZE = 4096  # a query scans at most this many entries of the mask


class Subset:
    """Maps between the `total` stored indices and the `size` selected ones, which count from 0.

    `mask` has a boolean for each stored index. It is None if all are selected.
    """

    def __init__(self, total: int, mask: Array | None = None) -> None:
        self.total = total
        self.size = total if mask is None else int(np.count_nonzero(mask))
        self.mask = None if self.size == total else mask
        if self.mask is not None:
            buckets = split_range(total, _BUCKET_SIZE)
            counts = [np.count_nonzero(self.mask[bucket]) for bucket in buckets]
            self._bucket_ranks = np.cumsum([0, *counts])

    def _count_before(self, stored_index: int) -> int:
        if self.mask is None:
            return stored_index
        bucket = stored_index // _BUCKET_SIZE
        count_in_bucket = np.count_nonzero(self.mask[bucket * _BUCKET_SIZE : stored_index])
        return int(self._bucket_ranks[bucket]) + int(count_in_bucket)

    def map_range(self, stored_range: slice) -> slice:
        """Return the range of selected indices that lie in `stored_range`."""
        return slice(self._count_before(stored_range.start), self._count_before(stored_range.stop))

    def find_indices_in_range(self, stored_range: slice) -> Array | None:
        """Return the selected offsets from `stored_range.start`, or None if all are selected."""
        if self.mask is None:
            return None
        offsets = np.flatnonzero(self.mask[stored_range])
        return None if len(offsets) == get_length(stored_range) else offsets

    def get_stored_index(self, selected_index: int) -> int:
        if self.mask is None:
            return selected_index
        bucket = int(np.searchsorted(self._bucket_ranks, selected_index, "right")) - 1
        start = bucket * _BUCKET_SIZE
        offsets = np.flatnonzero(self.mask[start : start + _BUCKET_SIZE])
        return start + int(offsets[selected_index - self._bucket_ranks[bucket]])

    def take(self, values: Array) -> Array:
        """Reduce the last axis of `values` from `total` to `size`."""
        return values if self.mask is None else values[..., self.mask]

    def expand(self, values: Array, fill_value: float) -> Array:
        """Expand the last axis of `values` from `size` to `total`, padding with `fill_value`."""
        if self.mask is None:
            return values
        expanded = np.full((*values.shape[:-1], self.total), fill_value, values.dtype)
        expanded[..., self.mask] = values
        return expanded

    def restrict(self, mask: Array) -> Subset:
        """Return the subset of this one that `mask`, of length `size`, selects."""
        return Subset(self.total, self.expand(mask, False))
