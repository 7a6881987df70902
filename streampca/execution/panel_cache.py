"""Keep a job's panels in memory and on disk, for every later pass that can use their values."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from streampca.backends.coded import GROUP_SIZE, LEVEL_BYTES
from streampca.basics import COLUMNS, Array, DType, get_length, intersect_ranges
from streampca.execution.cache_cost import SPARSE_INDEX_BYTES
from streampca.execution.cost import Schedule
from streampca.execution.disk_cache import DiskItem, write_item
from streampca.execution.passes import Pass
from streampca.execution.rounds import is_in_ranges
from streampca.process_local import ProcessLocal
from streampca.readers.filesystems.cache_file import CacheFile

if TYPE_CHECKING:
    from streampca.readers.source import Source

type RangeKey = tuple[int, int]
"""The start and stop of an index range of the streamed axis."""

_SPARSE_GROWTH = 4 / 3  # centering can add a third more sparse values
_DENSE_GROWTH = 1.04  # quantized panels are padded, and have a step for each segment
_PANEL_OBJECT_BYTES = 2000
_MOMENT_BYTES = 40  # a panel's moments and factors, for each of its rows and columns
_MAX_DISK_ITEM_COUNT = 8192  # each takes about 2 kB of memory
_lock = threading.Lock()


class CacheEntry(NamedTuple):
    items: Sequence[Any]
    """The prepared panels or the stored blocks of one index range. No pass modifies them."""
    counts: Mapping[str, int]
    """What making them added to the task's `Observations`. Every hit adds it again."""

    def iter_items(self) -> Iterator[Any]:
        return (item.load() if isinstance(item, DiskItem) else item for item in self.items)


class PanelCache(ProcessLocal):
    """The cached index ranges of one process: in memory, and then in any `disk_file`.

    Admission to memory is fixed by `planned_bytes`, because an LRU cache never hits on a repeated
    scan that is larger than itself. With `stores_blocks`, entries hold blocks in their stored
    dtype, which each pass prepares again.
    """

    def __init__(
        self,
        planned_bytes: dict[RangeKey, float],
        stores_blocks: bool = False,
        uses_disk: bool = False,
    ) -> None:
        super().__init__(planned_bytes, stores_blocks, uses_disk)
        self.planned_bytes, self.stores_blocks = dict(planned_bytes), stores_blocks
        self.uses_disk = uses_disk
        self.entries: dict[RangeKey, CacheEntry] = {}
        self.disk_file = CacheFile() if uses_disk else None
        self._admitted_keys, self._admitted_bytes = set[RangeKey](), 0.0
        self._disk_item_count = 0

    @property
    def has_disk_space(self) -> bool:
        is_open = self.disk_file is not None and not self.disk_file.is_full
        return is_open and self._disk_item_count < _MAX_DISK_ITEM_COUNT

    def write_to_disk(self, item: object, directory: str) -> DiskItem | None:
        """Return `item` as it is stored in the disk tier, or None if that is absent or full."""
        if self.disk_file is None or not self.has_disk_space:
            return None
        self._disk_item_count += 1
        return write_item(self.disk_file, directory, item)

    def admit(self, key: RangeKey, capacity: int) -> bool:
        """Reserve memory for `key`. Return False if it is not planned or exceeds `capacity`."""
        with _lock:
            size = self.planned_bytes.get(key)
            if size and key not in self._admitted_keys and self._admitted_bytes + size <= capacity:
                self._admitted_keys.add(key)
                self._admitted_bytes += size
            return key in self._admitted_keys

    def update_reservation(self, key: RangeKey) -> None:
        """Count the admitted sparse panels of `key` at their size, which the plan only bounds."""
        with _lock:
            items = self.entries[key].items if key in self._admitted_keys else ()
            size = sum(item.nbytes + _PANEL_OBJECT_BYTES for item in items)
            if size and size < self.planned_bytes[key]:
                self._admitted_bytes += size - self.planned_bytes[key]
                self.planned_bytes[key] = size

    def shrink(self, capacity: int, directory: str) -> None:
        """Move the last ranges to disk, or evict them, until memory holds at most `capacity`."""
        with _lock:
            keys = sorted(self._admitted_keys) if self._admitted_bytes > capacity else []
            while keys and self._admitted_bytes > capacity:
                self._admitted_keys.remove(key := keys.pop())
                self._admitted_bytes -= self.planned_bytes[key]
                if (entry := self.entries.pop(key, None)) and self.has_disk_space:
                    items = [self.write_to_disk(item, directory) for item in entry.items]
                    if all(items):
                        self.entries[key] = entry._replace(items=items)

    def close(self) -> None:
        """Free its memory and its file now, since a traceback may refer to the cache."""
        self.entries.clear()
        if self.disk_file:
            self.disk_file.close()


@dataclass(frozen=True, eq=False)
class CacheLayout:
    """How the cached panels were made. A pass must divide the data in the same way to hit them."""

    schedule: Schedule
    regions: list[slice]
    """The streamed axis, split wherever a pass may start or stop."""
    preparation: object | None
    """The `Pass.preparation` of the panels, or None if stored blocks are cached."""
    total_bytes: float
    """The size of a cache of all the data."""

    def adapt_pass[State](self, data_pass: Pass[State], axis: int) -> Pass[State] | None:
        """Return `data_pass` in a form that can fold the cached items, or None if it cannot."""
        if axis != self.schedule.axis:
            return None
        return data_pass if self.preparation is None else data_pass.adapt_to_cache(self.preparation)

    def split_regions(self, regions: list[slice] | None) -> list[slice]:
        """Return `regions` (default: the whole axis), split at the boundaries of the cache."""
        if regions is None:
            return self.regions
        overlaps = (intersect_ranges(cached, each) for cached in self.regions for each in regions)
        return [overlap for overlap in overlaps if get_length(overlap)]


def _estimate_range_bytes(
    source: Source, schedule: Schedule, lengths: Array, resident_length: int, dtype: DType
) -> Array:
    """Return the cached size of index ranges with these `lengths`, as panels of `dtype`."""
    panel_counts = np.ceil(lengths / schedule.panel_length)
    panel_bytes = _MOMENT_BYTES * resident_length + _PANEL_OBJECT_BYTES
    if source.sparse:
        fill_in = schedule.requirements.fill_in
        shapes = [source.get_block_shape(schedule.axis, length) for length in lengths.tolist()]
        counts = [source.bound_value_count(shape) + fill_in.count_values(shape) for shape in shapes]
        value_bytes = np.array(counts) * (dtype.itemsize + SPARSE_INDEX_BYTES) * _SPARSE_GROWTH
        panel_shape = source.get_block_shape(schedule.axis, schedule.panel_length)
        panel_bytes += fill_in.estimate_effect_bytes(panel_shape)
    elif schedule.is_coded:
        column_counts = lengths if schedule.axis == COLUMNS else panel_counts * resident_length
        value_bytes = lengths * (resident_length / GROUP_SIZE) + LEVEL_BYTES * column_counts
    else:
        value_bytes = lengths * float(resident_length * dtype.itemsize) * _DENSE_GROWTH
    return np.asarray(value_bytes + panel_counts * panel_bytes + _MOMENT_BYTES * lengths)


def _select_ranges(sizes: Array, is_preferred: Array, capacity: float) -> list[int]:
    """Return the indices of the preferred ranges, then of evenly spaced others, that fit."""
    selected = []
    for group in (np.flatnonzero(is_preferred), np.flatnonzero(~is_preferred)):
        fraction, credit = min(capacity / max(1, sizes[group].sum()), 1), 0.0
        for index, size in zip(group.tolist(), sizes[group].tolist(), strict=True):
            credit += fraction * size
            if credit >= size:
                selected.append(index)
                credit, capacity = credit - size, capacity - size
    return selected


def plan_cache(
    source: Source,
    schedule: Schedule,
    ranges: Array,
    preferred_regions: Sequence[slice],
    resident_length: int,
    *,
    is_remote: bool,
) -> tuple[PanelCache, float]:
    """Return an empty cache for the N×2 index `ranges` of a pass, and the size of all of them.

    `resident_length` counts the selected items of the resident axis. If not all panels fit and
    stored blocks are smaller, those are cached. A cluster may grow, so with `is_remote` every
    range is planned, and each worker admits the first of its own that fit. The same holds for
    a narrow selection of sparse data, whose size is unknown until it is read.
    """
    lengths, capacity = np.diff(ranges)[:, 0], schedule.cache_bytes * schedule.cache_count
    dtype = schedule.requirements.precision.cache_dtype
    sizes = _estimate_range_bytes(source, schedule, lengths, resident_length, dtype)
    stores_blocks = False
    if not source.sparse and not source.is_view and sizes.sum() > capacity:
        stored_length = source.shape[1 - schedule.axis]
        block_sizes = _estimate_range_bytes(source, schedule, lengths, stored_length, source.dtype)
        if stores_blocks := bool(block_sizes.sum() < sizes.sum()):
            sizes = block_sizes
    selected: Sequence[int] = range(len(ranges))
    is_overestimated = source.sparse and 2 * resident_length <= source.shape[1 - schedule.axis]
    if not ((is_remote or is_overestimated) and capacity):
        bounds = [(region.start, region.stop) for region in preferred_regions]
        is_preferred = is_in_ranges(bounds, ranges[:, 0])
        selected = _select_ranges(sizes, is_preferred, capacity)
    planned_bytes = {(int(ranges[i, 0]), int(ranges[i, 1])): float(sizes[i]) for i in selected}
    return PanelCache(planned_bytes, stores_blocks, schedule.uses_disk_cache), float(sizes.sum())
