"""Evenly spaced subsamples of the streamed axis, for precision checks and warm starts."""

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from streampca.basics import ROWS, ceil_div, get_length

if TYPE_CHECKING:
    from streampca.readers.source import Source

SMALL_SUBSAMPLE, LARGE_SUBSAMPLE, ALL_DATA = range(3)
"""The tiers: 1/32 of the axis, 1/8 of it, and all of it. Each contains the previous one."""

_STRIDES = (32, 8)
_MAX_CELL_COUNT = 128
_MIN_CELL_COUNT = 16
_MIN_CELL_LENGTH = 128


@dataclass(frozen=True)
class Subsamples:
    """The streamed axis as consecutive regions, each with the first tier that contains it.

    Regions follow the chunks and not the plan, so that a checkpoint survives a change of plan.
    """

    axis: int
    regions: list[tuple[int, slice]]

    @classmethod
    def create_empty(cls, source: Source, axis: int) -> Self:
        """Return one region for the whole axis, and no subsample."""
        return cls(axis, [(ALL_DATA, slice(0, source.shape[axis]))])

    @classmethod
    def create(cls, source: Source, axis: int) -> Self:
        """Return the subsamples of `source`, or none if they would cost nearly a whole pass."""
        length = source.shape[axis]
        cell_length = max(
            source.get_chunk_length(axis),
            source.get_sequential_length(axis),
            ceil_div(length, _MAX_CELL_COUNT),
            _MIN_CELL_LENGTH,
        )
        if length < _MIN_CELL_COUNT * cell_length:
            return cls.create_empty(source, axis)
        cell_seconds = source.estimate_read_seconds(source.get_block_shape(axis, cell_length))
        if cell_seconds > source.estimate_read_seconds(source.shape) / 8:
            return cls.create_empty(source, axis)
        cells, regions = enumerate(source.split_range(axis, slice(0, length), cell_length)), []
        for tier, group in itertools.groupby(
            cells, lambda cell: sum(cell[0] % stride > 0 for stride in _STRIDES)
        ):
            members = [index_range for _, index_range in group]
            regions.append((tier, slice(members[0].start, members[-1].stop)))
        return cls(axis, regions)

    def list_regions(self, tier: int = ALL_DATA) -> list[slice]:
        return [region for first_tier, region in self.regions if first_tier <= tier]

    def list_complement(self, tier: int) -> list[slice]:
        """Return the maximal regions outside `tier`."""
        edges = [edge for region in self.list_regions(tier) for edge in (region.start, region.stop)]
        pairs = itertools.batched([0, *edges, self.regions[-1][1].stop], 2, strict=True)
        return [slice(start, stop) for start, stop in pairs if stop > start]

    def choose_regions(self, vector_count: int) -> list[slice]:
        """Return the smallest subsample that can estimate `vector_count` eigenvectors, or []."""
        # The quality of a subsample of rows depends on its length, and of columns on its fraction.
        min_lengths = {SMALL_SUBSAMPLE: 128 * vector_count} if self.axis == ROWS else {}
        for tier, min_length in (min_lengths | {LARGE_SUBSAMPLE: 4 * vector_count}).items():
            if sum(map(get_length, regions := self.list_regions(tier))) >= min_length:
                return regions
        return []
