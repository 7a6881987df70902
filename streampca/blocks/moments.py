"""Weighted means and sums of squared deviations that stay accurate when |mean| ≫ std."""

from dataclasses import dataclass

import numpy as np

from streampca.basics import Array


@dataclass(frozen=True, eq=False)
class Mean:
    """A mean vector as the unevaluated sum `origin` + `offset`.

    A single float64 would lose the deviations of a feature whose std is 1e-14 of its mean.
    """

    origin: Array
    offset: Array

    @classmethod
    def zeros(cls, size: int) -> Mean:
        return cls(np.zeros(size), np.zeros(size))

    def subtract(self, other: Mean) -> Array:
        """Return self − other. The origins are subtracted first, so that no offset is lost."""
        difference: Array = (self.origin - other.origin) + (self.offset - other.offset)
        return difference

    def renormalize(self) -> Mean:
        """Return the same mean, with the nearest float64 as its `origin`."""
        nearest = self.origin + self.offset
        return Mean(nearest, (self.origin - nearest) + self.offset)


@dataclass(frozen=True, eq=False)
class Moments:
    """The total weight, and each feature's mean and second central moment, of some samples."""

    weight: float
    mean: Mean
    squares: Array
    """Σ w (x − mean)² for each feature."""

    def merge(self, other: Moments) -> tuple[Moments, Array]:
        """Return the moments of both sets of samples, and the correction vector b.

        This is the pairwise update of Chan, Golub and LeVeque (1979). With total weights w₁ and w₂,
        b = (μ₂ − μ₁) √(w₁w₂ / (w₁ + w₂)), and the centered scatter matrices merge as S₁ + S₂ + bbᵀ.
        """
        weight = self.weight + other.weight
        delta = other.mean.subtract(self.mean)
        correction = delta * np.sqrt(self.weight * (other.weight / weight))
        mean = Mean(self.mean.origin, self.mean.offset + delta * (other.weight / weight))
        return Moments(weight, mean, self.squares + other.squares + correction**2), correction

    def to_table(self) -> Array:
        """Return a D×3 array with the columns `mean.origin`, `mean.offset` and `squares`."""
        return np.stack([self.mean.origin, self.mean.offset, self.squares], axis=1)

    @classmethod
    def from_table(cls, weight: float, table: Array) -> Moments:
        return cls(weight, Mean(table[:, 0], table[:, 1]), table[:, 2])

    def compute_std(self, degrees_of_freedom: float, resolution: float = 1e-21) -> Array:
        """Return √(squares / degrees_of_freedom), or 0 where that is ≤ `resolution` × |mean|."""
        std = np.sqrt(self.squares.clip(0) / degrees_of_freedom)
        return np.where(std > resolution * np.abs(self.mean.origin), std, 0)


@dataclass(frozen=True)
class SampleCount:
    """The number of samples, with Σw and Σw². The field names are keys of the model format."""

    count: int = 0
    weight: float = 0.0
    weight_squares: float = 0.0
    whole: bool = True
    """Whether every weight is an integer."""

    @classmethod
    def from_weights(cls, count: int, weights: Array | None) -> SampleCount:
        if weights is None:
            return cls(count, float(count), float(count))
        is_integer = bool((weights == np.round(weights)).all())
        return cls(count, float(weights.sum()), float(weights @ weights), is_integer)

    def merge(self, other: SampleCount) -> SampleCount:
        return SampleCount(
            self.count + other.count,
            self.weight + other.weight,
            self.weight_squares + other.weight_squares,
            self.whole and other.whole,
        )

    @property
    def degrees_of_freedom(self) -> float:
        """The divisor of an unbiased variance.

        Integer weights are frequency weights, and give Σw − 1. Others are reliability weights, and
        give Σw − Σw² / Σw, so that the variance does not depend on their overall scale.
        """
        return self.weight - (1 if self.whole else self.weight_squares / self.weight)


def compute_scale_factors(std: Array, scale: bool, multiplier: Array | None) -> Array | None:
    """Return `multiplier` / `std` if `scale`, else `multiplier`. A feature with std = 0 gets 0."""
    if not scale:
        return multiplier
    numerator = 1 if multiplier is None else multiplier
    return np.divide(numerator, std, np.zeros_like(std), where=std > 0)
