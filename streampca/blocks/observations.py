"""What a pass observes about its data beside its result. `model.notes` reports it."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, fields, replace

import numpy as np

from streampca.basics import Array
from streampca.blocks.outliers import OutlierSearch


@dataclass(eq=False)
class Observations:
    absent_chunk_count: int = 0
    filled_value_count: int = 0
    zero_total_sample_count: int = 0
    non_integer_value_count: int = 0
    """Among the values that were checked, where the preprocessing expects counts."""
    unscored_sample_count: int = 0
    """The samples whose scores are NaN, because they have missing values."""
    scored_sample_count: int = 0
    score_squares: Array | float = 0.0
    """For each component, the sum of the squared scores before whitening."""
    outliers: OutlierSearch | None = None

    def _combine_counts(
        self, other: Observations, combine: Callable[[int, int], int]
    ) -> Observations:
        counts = {
            field.name: combine(getattr(self, field.name), getattr(other, field.name))
            for field in fields(self)
            if field.name.endswith("_count")
        }
        outliers = self.outliers or other.outliers
        if self.outliers and other.outliers:
            outliers = self.outliers.merge(other.outliers)
        score_squares = self.score_squares + other.score_squares
        return Observations(**counts, score_squares=score_squares, outliers=outliers)

    def merge_disjoint(self, other: Observations) -> Observations:
        """Return the observations of both, which cover different blocks."""
        return self._combine_counts(other, operator.add)

    def merge_repeated(self, other: Observations) -> Observations:
        """Return the observations of two passes over the same data.

        One of them may cover only a subsample, or skip a check, so the larger count holds.
        """
        return self._combine_counts(other, max)

    def select_features(self, present: Array, selected: Array) -> Observations:
        """Restrict the outlier search from the `present` features to the `selected` ones.

        Both are masks of all features. A selected one is absent only from dropped samples.
        """
        if self.outliers is None or np.array_equal(present, selected):
            return self
        is_dropped = (selected & ~present).any()
        outliers = None if is_dropped else self.outliers.select_features(selected[present])
        return replace(self, outliers=outliers)

    def add_scores(self, scores: Array, divisors: Array | float) -> None:
        """Add N×M `scores`, which were divided by √`divisors`. Rows of NaN are counted apart."""
        squares = np.einsum("ij,ij->j", scores, scores).astype(float)
        scored_count = len(scores)
        if not np.isfinite(squares.sum()):
            scored = scores[~np.isnan(scores[:, 0])].astype(float)
            squares, scored_count = np.einsum("ij,ij->j", scored, scored), len(scored)
        self.score_squares = self.score_squares + squares * divisors
        self.scored_sample_count += scored_count
        self.unscored_sample_count += len(scores) - scored_count


_current_observations = ContextVar[Observations]("observations")


@contextlib.contextmanager
def collect_observations() -> Iterator[Observations]:
    """Yield the object that `get_observations` returns in this context."""
    with _current_observations.set(observations := Observations()):
        yield observations


def get_observations() -> Observations:
    """Return the current task's observations, or a discarded object outside any task."""
    return _current_observations.get(None) or Observations()
