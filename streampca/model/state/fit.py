"""The fitted state of a model, and its history."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from streampca.basics import Array, view_read_only
from streampca.blocks.moments import SampleCount
from streampca.blocks.observations import Observations
from streampca.covariance.incremental import CovarianceState
from streampca.dataset.reading import Reading
from streampca.evaluation.result import compute_fractions
from streampca.model.state.dominant_sample import DominantSample, find_dominant_sample
from streampca.projection.projection import Projection
from streampca.readers.labels import Axes
from streampca.solvers.base import zero_unresolved
from streampca.solvers.component_count import find_near_ties
from streampca.solvers.result import FitResult


@dataclass(frozen=True)
class History:
    """The options, inputs and counts of a fit. Its field names are keys of the model format."""

    options: dict[str, Any]
    solver: str = ""
    precision: str = "float64"
    passes: float = 1
    files: list[dict[str, Any]] = field(default_factory=list)
    samples_offered: int = 0
    """The number of selected samples, before any was excluded for missing values."""
    features_offered: int = 0
    features_not_variable: int = 0
    absent_chunks: int = 0
    unselected: list[int] = field(default_factory=list)
    """For an updatable model, the indices of the features that a selection excluded."""
    samples_identity: int | None = None
    """A hash of the fitted samples, or None if an input cannot be recognized again."""
    filled_value_count: int = 0
    zero_total_sample_count: int = 0
    has_non_integer_counts: bool = False
    dominant_sample: DominantSample | None = None

    def add_observations(
        self, observations: Observations, fit_result: FitResult, describe_row: Callable[[int], str]
    ) -> History:
        """Return the history plus the `observations` of new samples in `fit_result`."""
        zero_total_count = self.zero_total_sample_count + observations.zero_total_sample_count
        return replace(
            self,
            absent_chunks=self.absent_chunks + observations.absent_chunk_count,
            filled_value_count=self.filled_value_count + observations.filled_value_count,
            zero_total_sample_count=zero_total_count,
            has_non_integer_counts=self.has_non_integer_counts
            or observations.non_integer_value_count > 0,
            dominant_sample=find_dominant_sample(
                fit_result, observations.outliers, describe_row, self.dominant_sample
            ),
        )


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """The fitted state. Its arrays are read-only, because values derived from them are cached."""

    projection: Projection
    features: Axes
    reading: Reading
    sample_count: SampleCount
    variance_sum: float
    """The total variance, with the divisor of `explained_variance`."""
    trailing_variances: Array
    """The variances after the last component, if known. The last is an estimate."""
    multiplier: Array | None
    history: History
    error_bound: float | None = None
    """For a sketch, the most by which each true variance exceeds its `explained_variance`."""
    accumulated: CovarianceState | None = None
    """The covariance state of an `updatable` model."""
    analyzed_std: Array | None = None
    """The square root of the covariance's diagonal, if it differs from `std` times the factors."""
    scree: tuple[float, ...] = ()
    """The leading variances, if the solver resolved more of them than `n_components`."""

    def _expand_features(self, values: Array) -> Array:
        return view_read_only(self.projection.pipeline.features.expand(values, 0))

    @cached_property
    def components(self) -> Array:
        """The loadings, of shape (M, D), with orthonormal rows and 0 for excluded features."""
        return self._expand_features(self.projection.components)

    @property
    def explained_variance(self) -> Array:
        """The variance along each component, with divisor N − 1, of shape (M,)."""
        return view_read_only(self.projection.variances)

    @property
    def explained_variance_ratio(self) -> Array:
        """Each component's fraction of the total variance, of shape (M,)."""
        return compute_fractions(self.explained_variance, self.variance_sum)

    @property
    def singular_values(self) -> Array:
        """The singular values of the preprocessed data, of shape (M,)."""
        return np.sqrt(self.explained_variance * self.sample_count.degrees_of_freedom)

    @property
    def mean(self) -> Array:
        """The subtracted mean, of shape (D,). It is 0 if excluded or without `center`."""
        return self._expand_features(self.projection.mean.origin)

    @property
    def std(self) -> Array:
        """The standard deviation before scaling, of shape (D,). It is 0 for excluded features."""
        return self._expand_features(self.projection.std)

    @property
    def kept_features(self) -> Array:
        """A boolean mask of the features that the fit used, of shape (D,)."""
        features = self.projection.pipeline.features
        return features.expand(np.ones(features.size, bool), False)

    @property
    def constant_features(self) -> Array:
        """The indices of the used features whose standard deviation is 0."""
        return np.flatnonzero(self.kept_features & (self.std == 0))

    @property
    def n_samples(self) -> int:
        """The number N of fitted samples, regardless of their weights."""
        return self.sample_count.count

    @property
    def n_features(self) -> int:
        """The number D of features, including excluded ones."""
        return self.features.size

    @property
    def n_components(self) -> int:
        """The number M of components."""
        return len(self.projection.variances)

    @property
    def feature_shape(self) -> tuple[int, ...]:
        """The shape of one sample, whose product is D."""
        return self.features.shape

    @property
    def feature_names(self) -> Array | None:
        """The feature labels, or None unless the features have one labeled axis."""
        return self.features.load_item_labels()

    @property
    def near_ties(self) -> list[list[int]]:
        """Groups of 0-based component indices whose variances are nearly equal.

        Only the subspace of a group is well defined. Index M is the first discarded component.
        """
        variances = zero_unresolved(self.explained_variance, self.projection.floors)
        trailing = (
            self.trailing_variances if variances[-1] else np.zeros_like(self.trailing_variances)
        )
        return find_near_ties(variances, trailing)

    @property
    def solver(self) -> str:
        """The solver that was used. It is "covariance", "gram", "randomized" or "sketch"."""
        return self.history.solver

    @property
    def passes(self) -> float:
        """The number of passes that the fit, or its last update, made over the data."""
        return self.history.passes
