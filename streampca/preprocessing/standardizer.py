"""Center and scale the features, given their moments."""

from dataclasses import dataclass

import numpy as np

from streampca.backends.blas import mirror_lower_triangle, subtract_outer
from streampca.basics import Array
from streampca.blocks.moments import Moments, SampleCount, compute_scale_factors


@dataclass(frozen=True, eq=False)
class Standardizer:
    """The map to A = (X − mean) × factor, where factor = `multiplier` / (`std` or `divisor`)."""

    center: bool
    scale: bool
    multiplier: Array | None
    std: Array | None = None
    """Each feature's std, if a step or the solver needed it measured in advance."""
    divisor: Array | None = None
    """Each feature's divisor if `scale` is off."""
    unclipped_mean: Array | None = None
    """Each feature's mean before clipping, if the values are clipped."""

    @property
    def known_factor(self) -> Array | None:
        """Each feature's factor, without the std if that is not yet measured."""
        divisor = self.std if self.scale else self.divisor
        if divisor is None:
            return self.multiplier
        return compute_scale_factors(divisor, True, self.multiplier)

    @property
    def needs_std(self) -> bool:
        return self.scale and self.std is None

    def compute_std(self, moments: Moments, sample_count: SampleCount) -> Array:
        return (
            moments.compute_std(sample_count.degrees_of_freedom) if self.std is None else self.std
        )

    def compute_factor(self, moments: Moments, sample_count: SampleCount) -> Array | None:
        if not self.needs_std:
            return self.known_factor
        return compute_scale_factors(self.compute_std(moments, sample_count), True, self.multiplier)

    def compute_diagonal(self, moments: Moments, sample_count: SampleCount) -> Array:
        """Return the diagonal of AᵀA."""
        squares = moments.squares
        if not self.center:
            squares = squares + moments.weight * moments.mean.renormalize().origin ** 2
        factor = self.compute_factor(moments, sample_count)
        return squares if factor is None else squares * factor * factor

    def standardize_scatter(
        self, scatter: Array, moments: Moments, sample_count: SampleCount
    ) -> Array:
        """Return AᵀA, overwriting `scatter`, the lower triangle of the scatter about the mean."""
        if not self.center:
            mean = moments.mean.renormalize().origin
            subtract_outer(scatter, mean, -moments.weight * mean)
        if (factor := self.compute_factor(moments, sample_count)) is not None:
            scatter *= factor
            scatter *= factor[:, None]
        return mirror_lower_triangle(scatter)

    def standardize_sketch(self, sketch: Array, moments: Moments) -> Array:
        """Convert a `sketch` of the scatter about the mean to one of AᵀA. `scale` must be off."""
        mean = [] if self.center else [np.sqrt(moments.weight) * moments.mean.renormalize().origin]
        rows = np.vstack([sketch, *mean])
        return rows if self.multiplier is None else rows * self.multiplier
