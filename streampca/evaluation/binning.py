"""Aggregate the leading scores of all samples into bins for plots, in bounded memory.

A binning receives M×n scores in units of each component's std, and indexes the selected samples
from 0. Its bins can be merged in any order.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from streampca.basics import Array, ceil_div, shift_range, split_range
from streampca.blocks.subset import Subset

PLOTTED_COMPONENT_COUNT = 6
MAX_MAP_SIDE = 256
_GRID_SIDE = 192
_GRID_CELL_COUNT = _GRID_SIDE**2
_GRID_SCALE_STDS = 3.5  # scores within this many stds fill half of the grid's side
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ / golden ratio: odd, so invertible
_INVERSE_MULTIPLIER = np.uint64(pow(int(_HASH_MULTIPLIER), -1, 1 << 64))
_BATCH_SIZE = 1 << 14
_MAX_SCORE_STDS = 1e30  # so that sums of scores stay finite in float32


def estimate_binning_bytes(sample_count: int) -> int:
    """Return a bound on one task's bins and temporaries, for a scatter plot and a map or series."""
    scatter_bytes = 24 * PLOTTED_COMPONENT_COUNT // 2 * min(sample_count, _GRID_CELL_COUNT)
    mean_bytes = (8 + 4 * PLOTTED_COMPONENT_COUNT) * min(sample_count, MAX_MAP_SIDE**2)
    return scatter_bytes + mean_bytes + 100 * min(sample_count, _BATCH_SIZE)


@dataclass(eq=False)
class MeanBins:
    """Each cell's sample count, and the sums and optionally the extremes of its scores."""

    counts: Array
    sums: Array
    extremes: Array | None = None
    """The minima and the maxima, stacked."""

    def merge(self, other: Self) -> None:
        self.counts += other.counts
        self.sums += other.sums
        if self.extremes is not None and other.extremes is not None:
            np.minimum(self.extremes[0], other.extremes[0], out=self.extremes[0])
            np.maximum(self.extremes[1], other.extremes[1], out=self.extremes[1])

    def compute_means(self) -> Array:
        """Return the mean scores of each cell, or NaN for an empty one."""
        return np.asarray(self.sums / np.where(self.counts, self.counts, np.nan), np.float32)


@dataclass(eq=False)
class ScatterBins:
    """For each pair of components and each cell, the sample count and one representative."""

    counts: Array
    ranks: Array
    """The representative's hash, which is the largest in its cell. It is 0 in an empty cell."""
    scores: Array

    def merge(self, other: Self) -> None:
        self.counts += other.counts
        is_higher = other.ranks > self.ranks
        np.copyto(self.ranks, other.ranks, where=is_higher)
        np.copyto(self.scores, other.scores, where=is_higher[:, None])

    def get_occupied_cells(self, pair: int) -> tuple[Array, Array, Array]:
        """Return the representatives' indices and scores, and their cells' counts, by hash."""
        cells = np.flatnonzero(self.ranks[pair])
        cells = cells[np.argsort(self.ranks[pair, cells])]
        samples = (self.ranks[pair, cells] * _INVERSE_MULTIPLIER).astype(np.int64) - 1
        return samples, self.scores[pair][:, cells], self.counts[pair, cells]


class Binning[Bins: (MeanBins, ScatterBins)](ABC):
    @abstractmethod
    def create_bins(self, component_count: int) -> Bins: ...

    @abstractmethod
    def add_scores(self, bins: Bins, start: int, scores: Array) -> None:
        """Add the scores of the samples from index `start` to `bins`, in place."""


@dataclass(frozen=True, eq=False)
class SeriesBinning(Binning[MeanBins]):
    """Bins by time. The samples from `starts[i]` to the next start belong to `cells[i]`."""

    starts: Array
    cells: Array

    def create_bins(self, component_count: int) -> MeanBins:
        shape = component_count, int(self.cells.max()) + 1
        extremes = np.stack([np.full(shape, limit, np.float32) for limit in (np.inf, -np.inf)])
        return MeanBins(np.zeros(shape[1], np.int64), np.zeros(shape), extremes)

    def add_scores(self, bins: MeanBins, start: int, scores: Array) -> None:
        low, high = np.searchsorted(self.starts, [start, start + scores.shape[1] - 1], "right")
        starts, cells = (self.starts[low - 1 : high] - start).clip(0), self.cells[low - 1 : high]
        np.add.at(bins.counts, cells, np.diff(starts, append=scores.shape[1]))
        assert bins.extremes is not None
        tables = bins.sums, *bins.extremes
        for reduction, table in zip((np.add, np.minimum, np.maximum), tables, strict=True):
            reduction.at(table.T, cells, reduction.reduceat(scores, starts, axis=1).T)


@dataclass(frozen=True, eq=False)
class MapBinning(Binning[MeanBins]):
    """Rectangular bins over the last two sample axes. Any other sample axes are averaged."""

    selected_samples: Subset
    height: int
    width: int

    @property
    def steps(self) -> tuple[int, int]:
        return ceil_div(self.height, MAX_MAP_SIDE), ceil_div(self.width, MAX_MAP_SIDE)

    @property
    def shape(self) -> tuple[int, int]:
        return ceil_div(self.height, self.steps[0]), ceil_div(self.width, self.steps[1])

    def create_bins(self, component_count: int) -> MeanBins:
        size = self.shape[0] * self.shape[1]
        return MeanBins(np.zeros(size, np.int64), np.zeros((component_count, size), np.float32))

    def add_scores(self, bins: MeanBins, start: int, scores: Array) -> None:
        selected = self.selected_samples
        first, last = map(selected.get_stored_index, (start, start + scores.shape[1] - 1))
        offsets = selected.find_indices_in_range(slice(first, last + 1))
        samples = np.arange(first, last + 1) if offsets is None else first + offsets
        map_rows, (row_step, column_step) = samples // self.width, self.steps
        cells = (map_rows - map_rows // self.height * self.height) // row_step * self.shape[1]
        cells += (samples - map_rows * self.width) // column_step
        np.add.at(bins.counts, cells, 1)
        for sums, component_scores in zip(bins.sums, scores, strict=True):
            np.add.at(sums, cells, component_scores)


@dataclass(frozen=True, eq=False)
class ScatterBinning(Binning[ScatterBins]):
    """A grid over PC1 and PC2, another over PC3 and PC4, and so on.

    Each cell keeps the exact scores and the index of one pseudorandom sample, so that no outlier is
    lost and colors can be looked up later. If there are enough cells, each sample has its own.
    """

    sample_count: int
    first_spread: float = 1.0
    """If below 1, a bound on the deviation of PC1's scores from ±1, as with center=False."""

    def create_bins(self, component_count: int) -> ScatterBins:
        pairs, cells = ceil_div(component_count, 2), min(self.sample_count, _GRID_CELL_COUNT)
        counts, ranks = np.zeros((pairs, cells), np.int64), np.zeros((pairs, cells), np.uint64)
        return ScatterBins(counts, ranks, np.zeros((pairs, 2, cells), np.float32))

    def _compute_grid_indices(self, component: int, scores: Array) -> Array:
        """Return the grid index of each score z, which is linear in z / (|z| + scale)."""
        if component == 0 and self.first_spread < 1:
            scores = (np.abs(scores) - 1) / self.first_spread
        positions = np.abs(scores)
        positions += _GRID_SCALE_STDS
        np.divide(scores, positions, out=positions)
        positions += 1
        positions *= (_GRID_SIDE - 0.01) / 2
        return np.asarray(positions.astype(np.int32))

    def add_scores(self, bins: ScatterBins, start: int, scores: Array) -> None:
        stop = start + scores.shape[1]
        ranks = np.arange(start + 1, stop + 1, dtype=np.uint64) * _HASH_MULTIPLIER
        for pair, (x, y) in enumerate(list_component_pairs(len(scores))):
            if self.sample_count <= _GRID_CELL_COUNT:
                cells = np.arange(start, stop)
            else:
                row = self._compute_grid_indices(y, scores[y])
                column = self._compute_grid_indices(x, scores[x])
                cells = (row * _GRID_SIDE + column).astype(np.intp)
            np.add.at(bins.counts[pair], cells, 1)
            max_ranks = bins.ranks[pair]
            candidates = np.flatnonzero(ranks > max_ranks.take(cells))
            cells, candidate_ranks = cells.take(candidates), ranks.take(candidates)
            np.maximum.at(max_ranks, cells, candidate_ranks)
            maxima = np.flatnonzero(max_ranks.take(cells) == candidate_ranks)
            cells, representatives = cells.take(maxima), candidates.take(maxima)
            for cell_scores, component in zip(bins.scores[pair], (x, y), strict=True):
                cell_scores.put(cells, scores[component].take(representatives))


def list_component_pairs(count: int) -> list[tuple[int, int]]:
    """Return the (x, y) components of each scatter plot. An odd `count` pairs the last with PC1."""
    return [(i, i + 1) if i + 1 < count else (0, i) for i in range(0, count, 2)]


class ScoreBinner:
    """A buffer for one task's scores, since binning each small block would cost far more."""

    def __init__(
        self, binnings: tuple[Binning[Any], ...], bins: dict[int, Any], stds: Array,
        weights: Array | None,
    ) -> None:  # fmt: skip
        """Fill `bins` by the index of each binning. Scores are divided by `stds` and √`weights`."""
        self._binnings, self._bins, self._stds, self._weights = binnings, bins, stds, weights
        self._buffer = np.empty((len(stds), _BATCH_SIZE), np.float32)
        self._start = self._stop = 0

    def add(self, start: int, scores: Array) -> None:
        """Add the n×M `scores` of the samples from index `start`."""
        for batch in split_range(len(scores), _BATCH_SIZE):
            rows = shift_range(batch, start)
            if rows.start != self._stop or rows.stop - self._start > _BATCH_SIZE:
                self.flush()
                self._start = rows.start
            out = self._buffer[:, shift_range(rows, -self._start)]
            units = self._stds[:, None].astype(scores.dtype)
            with np.errstate(over="ignore"):
                np.divide(scores[batch, : len(units)].T, units, out=out)
            self._stop = rows.stop

    def flush(self) -> None:
        if self._start == self._stop:
            return
        scores = self._buffer[:, : self._stop - self._start]
        if self._weights is not None:
            scores /= np.sqrt(self._weights[self._start : self._stop])
        scores.clip(-_MAX_SCORE_STDS, _MAX_SCORE_STDS, out=scores)
        for index, binning in enumerate(self._binnings):
            if index not in self._bins:
                self._bins[index] = binning.create_bins(len(scores))
            binning.add_scores(self._bins[index], self._start, scores)
        self._start = self._stop
