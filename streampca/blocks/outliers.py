"""Find the sample that is farthest from the mean, in one pass and before the mean is known.

A sample that holds half of the total sum of squares makes its block hold at least half of the
running sum. Only such blocks are searched, which after the first two is rare.
"""

from dataclasses import dataclass, replace

import numpy as np

from streampca.basics import FLOAT32, ROWS, Array, split_range
from streampca.blocks import entries
from streampca.blocks.block import Block
from streampca.blocks.moments import Mean, Moments

_MIN_BLOCK_FRACTION = 0.45
_MIN_ROW_FRACTION = 0.2
_MIN_SCREENED_ROW_COUNT = 32
_BAND_VALUE_COUNT = 1 << 16
_JOINED_ROW_LENGTH = 1024
_CANDIDATE_COUNT = 2  # two samples are equally far from their own mean


@dataclass(frozen=True, eq=False)
class Candidate:
    row: int
    """Its index among the stored rows."""
    weight: float
    values: Mean

    def compute_squares(self, mean: Mean, factor: Array | None) -> float:
        """Return weight × ‖(values − mean) × factor‖²."""
        deviation = self.values.subtract(mean) * (1 if factor is None else factor)
        return self.weight * float(deviation @ deviation)


@dataclass(frozen=True, eq=False)
class Metric:
    """How features are scaled when distances are compared."""

    factor: Array | None = None
    is_standardized: bool = False
    """Whether each feature is also divided by its std, which is not known until the pass ends."""

    def compute_factor(self, moments: Moments) -> Array:
        """Return each feature's factor, normalized so that `moments.squares` sum to 1."""
        factor = np.ones_like(moments.squares) if self.factor is None else self.factor
        if self.is_standardized:
            factor = factor / np.sqrt(np.where(moments.squares > 0, moments.squares, np.inf))
        return np.asarray(factor / (np.sqrt(moments.squares @ np.square(factor)) or 1))


@dataclass(frozen=True, eq=False)
class OutlierSearch:
    """The moments of the rows so far, and the rows that are farthest from their mean."""

    metric: Metric
    moments: Moments
    candidates: tuple[Candidate, ...] = ()

    def merge(self, other: OutlierSearch) -> OutlierSearch:
        """Return the search over both sets of rows, or `other` if their features differ."""
        if self.moments.squares.shape != other.moments.squares.shape:
            return other
        merged = replace(self, moments=self.moments.merge(other.moments)[0])
        return merged.add_candidates(other.candidates)

    def add_candidates(self, candidates: tuple[Candidate, ...]) -> OutlierSearch:
        if not candidates:
            return self
        mean, factor = self.moments.mean, self.metric.compute_factor(self.moments)
        distinct = {candidate.row: candidate for candidate in self.candidates + candidates}
        ranked = sorted(distinct.values(), key=lambda each: -each.compute_squares(mean, factor))
        return replace(self, candidates=tuple(ranked[:_CANDIDATE_COUNT]))

    def select_features(self, mask: Array) -> OutlierSearch:
        """Return the search on the features in `mask`. Its metric must have no `factor`."""

        def select(mean: Mean) -> Mean:
            return Mean(mean.origin[mask], mean.offset[mask])

        moments = self.moments
        return OutlierSearch(
            self.metric,
            Moments(moments.weight, select(moments.mean), moments.squares[mask]),
            tuple(replace(each, values=select(each.values)) for each in self.candidates),
        )

    def offset_rows(self, offset: int) -> OutlierSearch:
        candidates = tuple(replace(each, row=each.row + offset) for each in self.candidates)
        return replace(self, candidates=candidates)

    def should_search_block(self, previous: OutlierSearch | None) -> bool:
        """Return True if the block added since `previous` could hold a dominant sample."""
        if previous is None:
            return True
        added_squares = self.moments.squares - previous.moments.squares
        factor = self.metric.compute_factor(self.moments)
        return bool(added_squares @ np.square(factor) > _MIN_BLOCK_FRACTION)


def _reduce_rows(reduction: np.ufunc, values: Array) -> Array:
    """Return `reduction` over axis 0. Joining short rows first makes it several times faster."""
    (row_count, width), group_size = values.shape, _JOINED_ROW_LENGTH // values.shape[1]
    if 1 < group_size < row_count and values.flags.c_contiguous:
        split = row_count - row_count % group_size
        joined = reduction.reduce(values[:split].reshape(-1, group_size * width))
        values = np.concatenate([joined.reshape(-1, width), values[split:]])
    return np.asarray(reduction.reduce(values))


def _bound_column_ranges(values: Array) -> Array:
    """Return an upper bound on each column's maximum less its minimum."""
    if values.dtype != np.float16:
        return np.subtract(
            _reduce_rows(np.maximum, values), _reduce_rows(np.minimum, values), dtype=float
        )
    # NumPy compares float16 slowly. As int16 the largest positive value wins, and as uint16 the
    # most negative one. In a column of one sign both give the largest magnitude.
    extremes = [values.view(dtype).max(axis=0).view(np.float16) for dtype in (np.int16, np.uint16)]
    return np.asarray(np.abs(extremes).sum(axis=0, dtype=float))


def _can_exclude_rows(block: Block, factor: Array) -> bool:
    """Return True if the ranges of the features in `block` are too small for a dominant sample.

    Such a sample is at least √(total / 2) from the mean, and the mean of n other rows at most
    √(total / 2n). So it is also far from the mean of any block that is not tiny.
    """
    values = block.values
    if not entries.is_dense(values) or block.weights is not None or block.effect:
        return False
    if len(values) < _MIN_SCREENED_ROW_COUNT:
        return False
    ranges = _bound_column_ranges(values) * factor
    return bool(ranges @ ranges < _MIN_ROW_FRACTION)


def _compute_row_squares(
    block: Block, center: Array, factor: Array, divisors: Array | None
) -> Array:
    """Return ‖(x − center) × factor‖² for each row x of `block`, after any row `divisors`."""
    values = block.values
    if not entries.is_dense(values):
        weights = np.square(factor)
        squares = entries.sum_per_vector(values, np.square(values.data, dtype=float), ROWS, weights)
        return np.asarray(squares - 2 * (values @ (center * weights)) + center**2 @ weights)
    dtype = np.result_type(values.dtype, FLOAT32)
    center, factor, squares = center.astype(dtype), factor.astype(dtype), np.empty(len(values))
    for band in split_range(len(values), _BAND_VALUE_COUNT // values.shape[1]):
        rows = values[band] if divisors is None else values[band] / divisors[band, None]
        deviations = rows - center
        deviations *= factor
        squares[band] = np.einsum("ij,ij->i", deviations, deviations)
    return squares


def find_farthest_rows(
    search: OutlierSearch, block: Block, values_mean: Mean, true_mean: Mean, *, is_weighted: bool
) -> list[Candidate]:
    """Return the rows of `block` that are farthest from `search.moments.mean`, if any could matter.

    `values_mean` is the mean of `block.values`, and `true_mean` that of the samples, which is
    larger by whatever has been subtracted from them. The rows are indexed within the block.
    With `is_weighted`, each row of `block.values` has been multiplied by the root of its weight.
    """
    factor = search.metric.compute_factor(search.moments)
    if _can_exclude_rows(block, factor):
        return []
    center = values_mean.origin + (values_mean.offset + search.moments.mean.subtract(true_mean))
    divisors = np.sqrt(block.weights) if is_weighted and block.weights is not None else None
    squares = _compute_row_squares(block, center, factor, divisors)
    weights = np.ones(len(squares)) if block.weights is None else block.weights
    count, candidates = min(_CANDIDATE_COUNT, len(squares)), []
    for row in np.argpartition(-weights * squares, count - 1)[:count].tolist():
        stored = block.values[[row]]
        values = (stored if entries.is_dense(stored) else stored.toarray())[0].astype(float)
        if divisors is not None:
            values /= divisors[row]
        if block.effect:
            values -= block.effect.compute_rows(np.array([row]))[0]
        deviation = (values - values_mean.origin) - values_mean.offset
        sample = Mean(true_mean.origin, true_mean.offset + deviation)
        candidates.append(Candidate(row, float(weights[row]), sample))
    return candidates
