"""Group the selected indices of one axis into the stored ranges that are read."""

import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from streampca.basics import Array, get_length, shift_range
from streampca.readers.arrays.base import Extent, Reader
from streampca.readers.source import Source

ABSENT = -1
"""The index of an item that the input lacks."""
READ_OVERHEAD_SECONDS = 4e-5
_MAX_SLICE_COPIES = 4  # up to this many slices are faster to copy than one index array

type Index = slice | Array


class Segment(NamedTuple):
    """The part of one read that lies along one axis."""

    stored: slice
    copies: list[tuple[Index, Index]]
    """Pairs of an index into the output and the index into `stored` that fills it."""

    @property
    def is_direct(self) -> bool:
        """Whether `stored` can be read straight into one slice of the output."""
        return len(self.copies) == 1 and isinstance(self.copies[0][1], slice)


def _get_bounding_slice(indices: Array) -> slice:
    return slice(int(indices.min()), int(indices.max()) + 1)


def _create_segment(targets: Array, indices: Array) -> Segment:
    stored = _get_bounding_slice(indices)
    offsets = indices - stored.start
    breaks = np.flatnonzero((np.diff(offsets) != 1) | (np.diff(targets) != 1)) + 1
    if len(breaks) >= _MAX_SLICE_COPIES:
        bounds = _get_bounding_slice(targets)
        return Segment(
            stored, [(bounds if get_length(bounds) == len(targets) else targets, offsets)]
        )
    runs = zip(np.split(targets, breaks), np.split(offsets, breaks), strict=True)
    return Segment(stored, [(_get_bounding_slice(a), _get_bounding_slice(b)) for a, b in runs])


def copy_segments(window: Array, out: Array, segments: Sequence[Segment]) -> None:
    """Copy the selected values of `window`, which holds one segment of each axis, to `out`."""
    for copies in itertools.product(*(segment.copies for segment in segments)):
        targets, offsets = zip(*copies, strict=True)
        values = window[tuple(each if isinstance(each, slice) else slice(None) for each in offsets)]
        for axis, index in enumerate(offsets):
            if not isinstance(index, slice):
                # `take` copies to C order first, so a Fortran-ordered window is transposed.
                is_fortran = values.strides[0] < values.strides[-1]
                values = (
                    values.T.take(index, -1 - axis).T if is_fortran else values.take(index, axis)
                )
        if sum(not isinstance(target, slice) for target in targets) > 1:
            targets = np.ix_(*(np.r_[target] for target in targets))
        out[targets] = values


def estimate_min_gap(stored: Reader | Source, axis: int, window: Extent) -> float:
    """Return the fewest indices along `axis` that cost more to read than a second read does.

    `window` is the extent of a typical read.
    """
    if stored.graph:  # an unneeded dask block must never be computed
        return 0

    def estimate_seconds(count: int) -> float:
        extent: Any = (*window[:axis], count, *window[axis + 1 :])
        return stored.estimate_read_seconds(extent)

    count = max(1, stored.shape[axis] - 1)  # the whole axis could be one contiguous request
    fixed_seconds = estimate_seconds(1)
    index_seconds = (estimate_seconds(count) - fixed_seconds) / count
    return (
        (fixed_seconds + READ_OVERHEAD_SECONDS) / index_seconds if index_seconds > 0 else math.inf
    )


def _get_max_extent(indices: Array, count: int, *, is_monotonic: bool) -> int:
    if count <= 1 or not is_monotonic:
        return 1 if count <= 1 else int(np.ptp(indices)) + 1
    return int(np.abs(indices[count - 1 :] - indices[: 1 - count]).max()) + 1


class AxisIndexer:
    """The `indices` selected along one `axis` of `stored`: in any order, and possibly `ABSENT`.

    A run of unselected chunks is skipped if it has at least `min_gap` indices.
    """

    def __init__(
        self, stored: Reader | Source, axis: int, indices: Array, chunk_size: int, min_gap: float
    ) -> None:
        self.size, self.has_absent = len(indices), ABSENT in indices
        self._is_present = indices != ABSENT if self.has_absent else None
        if self._is_present is not None:  # for planning, an absent item repeats its predecessor
            ranks = np.cumsum(self._is_present) - 1
            indices = indices[self._is_present][ranks.clip(0)]
        self.indices, steps = indices, np.diff(indices)
        self.min_index = int(indices.min()) if self.size else 0
        self.is_ascending = bool((steps >= 0).all())
        self.is_contiguous = bool((steps == 1).all()) and not self.has_absent
        self._is_monotonic = self.is_ascending or bool((steps <= 0).all())
        del steps
        self._extents: dict[tuple[int, bool], int] = {}
        self._chunk_starts: Array | None = None
        self.max_chunk_size, chunk_ids = 1, indices
        if chunk_size > 1:
            chunk_ids = self._find_chunk_ids(stored, axis, chunk_size)
            self._chunk_starts = np.flatnonzero(np.diff(chunk_ids, prepend=-1))
            self.max_chunk_size = int(np.diff(self._chunk_starts, append=self.size).max(initial=1))
        self._segment_starts, self._compacted_indices = indices[:0], indices
        if not self.is_contiguous and min_gap < stored.shape[axis]:
            self._skip_gaps(chunk_ids, chunk_size, min_gap)

    def _find_chunk_ids(self, stored: Reader | Source, axis: int, chunk_size: int) -> Array:
        last = stored.shape[axis] - 1
        if not stored.graph and stored.find_chunk_start(axis, last) == last - last % chunk_size:
            return self.indices // chunk_size
        # Irregular chunks. The stride bounds the loop where part of the axis has no chunks.
        starts, stride = [last + 1], 1 if stored.graph else max(1, chunk_size // 8)
        while starts[-1]:
            starts.append(stored.find_chunk_start(axis, max(0, starts[-1] - stride)))
        return np.searchsorted(starts[::-1], self.indices, side="right") - 1

    def _skip_gaps(self, chunk_ids: Array, chunk_size: int, min_gap: float) -> None:
        """Find the segments, and the indices as they would be without the skipped chunks."""
        order = np.argsort(self.indices, kind="stable")
        ascending = self.indices[order]
        gaps = (np.diff(chunk_ids[order]) - 1) * chunk_size
        gaps[gaps < max(1, min_gap)] = 0
        if gaps.any():
            self._segment_starts = ascending[1:][gaps > 0]
            self._compacted_indices = self.indices.copy()
            skipped = np.cumsum(np.minimum(gaps, np.diff(ascending) - 1).clip(0))
            self._compacted_indices[order[1:]] -= skipped

    @cached_property
    def max_repeat_count(self) -> int:
        """The most times that one stored index is selected."""
        present = self.indices if self._is_present is None else self.indices[self._is_present]
        return 1 if self.is_contiguous else int(np.bincount(present).max(initial=1))

    def get_stored_extent(self, count: int, *, with_gaps: bool = False) -> int:
        """Return the most stored indices that are read for `count` consecutive selected ones.

        With `with_gaps`, the skipped indices between them count too.
        """
        key = min(count, self.size), with_gaps
        if key not in self._extents:
            indices = self.indices if with_gaps else self._compacted_indices
            self._extents[key] = _get_max_extent(indices, key[0], is_monotonic=self._is_monotonic)
        return self._extents[key]

    def estimate_segment_count(self, count: int) -> float:
        """Return the mean number of segments in `count` consecutive selected indices."""
        return max(1, (len(self._segment_starts) + 1) * count / self.size)

    def floor(self, index: int) -> int:
        """Return the last selected position at or before `index` that starts a stored chunk."""
        if self._chunk_starts is None or index >= self.size:
            return index
        return int(self._chunk_starts[np.searchsorted(self._chunk_starts, index, "right") - 1])

    def split(self, index_range: slice, window_size: int | None = None) -> list[Segment]:
        """Return the segments of `index_range`. None crosses a multiple of `window_size`."""
        indices = self.indices[index_range]
        if self.is_contiguous and window_size is None:
            whole = slice(0, len(indices))
            return [Segment(slice(int(indices[0]), int(indices[-1]) + 1), [(whole, whole)])]
        groups = np.searchsorted(self._segment_starts, indices, side="right")
        if window_size:
            groups += indices // window_size
        order = np.argsort(groups, kind="stable")
        if self._is_present is not None:
            order = order[self._is_present[index_range][order]]
        grouped = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
        return [_create_segment(targets, indices[targets]) for targets in grouped if len(targets)]


class WholeAxisIndexer(AxisIndexer):
    """All of one `axis` of `stored`. It holds no index array, as the axis may be very long."""

    has_absent, is_ascending, is_contiguous, min_index, max_repeat_count = False, True, True, 0, 1

    def __init__(self, stored: Reader | Source, axis: int, chunk_size: int) -> None:
        self._stored, self._axis, self.size = stored, axis, stored.shape[axis]
        self.max_chunk_size = min(chunk_size, self.size)

    def get_stored_extent(self, count: int, *, with_gaps: bool = False) -> int:
        return max(1, min(count, self.size))

    def estimate_segment_count(self, count: int) -> float:
        return 1

    def floor(self, index: int) -> int:
        return self._stored.find_chunk_start(self._axis, index)

    def split(self, index_range: slice, window_size: int | None = None) -> list[Segment]:
        start, stop, step = int(index_range.start), int(index_range.stop), window_size or self.size
        edges = [start, *range(start - start % step + step, stop, step), stop]
        ranges = itertools.starmap(slice, itertools.pairwise(edges))
        return [
            Segment(each, [(shift_range(each, -start), slice(0, get_length(each)))])
            for each in ranges
        ]
