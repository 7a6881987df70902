"""What a pass declares about its memory and time, and the schedule that is derived from it."""

import math
from dataclasses import dataclass, replace

from streampca.backends.precision import Precision
from streampca.blocks.design import FillIn


@dataclass(frozen=True, kw_only=True)
class PassCost:
    """The memory and arithmetic of a pass, excluding its blocks and panels."""

    operand_bytes: int = 0
    """Held once in each process."""
    state_bytes: int = 0
    """Held by each task."""
    result_bytes: int = 0
    """The size of the merged state."""
    bytes_per_vector: int = 0
    """Held for each streamed row or column of a panel."""
    flops_per_value: float = 0
    """For dense data."""
    sparse_seconds: float = 0
    """For each stored value of sparse data."""
    coded_seconds: float | None = None
    """For each value of a `CodedMatrix`, or None if the pass needs other blocks."""
    panel_bytes: int = 0
    """The memory traffic for each panel, independent of its length."""


@dataclass(frozen=True, kw_only=True)
class PassRequirements:
    """Everything that `schedule.find_schedule` needs to know about a pass along `axis`."""

    axis: int
    cost: PassCost
    precision: Precision
    copies_blocks: bool
    """Whether preprocessing copies each block."""
    keeps_float32: bool = False
    """Whether that copy of a dense block stays in float32, if `precision` is float32."""
    selected_shape: tuple[int, int] | None = None
    """The shape of the data after selection. None means that of the source."""
    accepts_codes: bool = False
    """Whether preprocessing can be given a `CodedMatrix`."""
    has_few_levels: bool = False
    """Whether a sample of the blocks had at most four distinct values."""
    fill_in: FillIn = FillIn()
    reserved_bytes: int = 0
    """Held by the caller during the pass."""
    between_passes_bytes: int = 0
    """The caller's peak between passes."""

    def add_state_bytes(self, byte_count: int) -> PassRequirements:
        """Return a copy in which each task holds `byte_count` more bytes."""
        cost = replace(self.cost, state_bytes=self.cost.state_bytes + byte_count)
        return replace(self, cost=cost)

    def with_preparation_of(self, other: PassRequirements) -> PassRequirements:
        """Return a copy for a pass that prepares its panels as the pass of `other` does."""
        return replace(
            self,
            keeps_float32=other.keeps_float32,
            selected_shape=other.selected_shape,
            has_few_levels=other.has_few_levels,
        )


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The division of a pass into rounds, tasks, index ranges, blocks and panels.

    Lengths count rows or columns, whichever `axis` streams.
    """

    requirements: PassRequirements
    axis: int
    block_length: int
    panel_length: int
    task_count: int
    blas_thread_count: int
    seconds: float
    read_seconds: float
    """The part of `seconds` that reads and prepares panels, which a cache saves."""
    peak_bytes: int
    """In this process, excluding its libraries and the panel cache."""
    reads_codes: bool = False
    """Whether each panel with at most four distinct values is read as a `CodedMatrix`."""
    is_coded: bool = False
    """Whether the panels are sized for codes. One with more levels is then split."""
    blocks_per_range: int = 1
    """Tasks take ranges of blocks, so that the list of ranges does not grow with the data."""
    ranges_per_task: int = 1
    """In one round."""
    cache_bytes: int = 0
    """The capacity of the panel cache, in this process or on each worker."""
    cache_count: int = 1
    """The number of processes that have such a cache."""
    uses_disk_cache: bool = False
    """Whether what exceeds `cache_bytes` is cached in a temporary file."""
    read_ahead_bytes: int = 0
    """For each task."""
    spare_bytes: int = 0
    """Used by neither the pass nor the cache, in this process or on each worker."""

    def estimate_cached_seconds(
        self, total_bytes: float, max_cache_bytes: float = math.inf
    ) -> float:
        """Return the time of a pass after the cache is filled, for data of `total_bytes`."""
        capacity = self.cache_count * min(self.cache_bytes, max_cache_bytes)
        return self.seconds - min(1.0, capacity / total_bytes) * self.read_seconds
