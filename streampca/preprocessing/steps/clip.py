"""Limit each value's distance from its feature's mean."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self, cast

import numpy as np

from streampca.basics import COLUMNS, ROWS, Array, JsonValue
from streampca.blocks import entries
from streampca.blocks.block import Block, SampleMetadata
from streampca.blocks.design import FillIn
from streampca.blocks.moments import Mean
from streampca.options import Options
from streampca.preprocessing.base import (
    INFINITE_VALUE,
    FittedStep,
    InvalidEntriesError,
    StoredVector,
    VectorReader,
)

if TYPE_CHECKING:
    from streampca.preprocessing.pipeline import Preprocessor
    from streampca.preprocessing.standardizer import Standardizer

_STORED_NAMES = ("clip_centre", "clip_low", "clip_high")


def _clip_around(values: Array, fitted: Array, low: Array, high: Array) -> Array:
    residuals = values - fitted
    is_outside = (residuals < low) | (residuals > high)
    return np.where(is_outside, residuals.clip(low, high) + fitted, values)


def _clip_residuals(block: Block, low: Array, high: Array) -> Block:
    """Clip a centered `block`. A sparse one gains an entry only for each zero that is clipped."""
    matrix, effect = block.values, block.effect
    if effect is None:
        np.clip(matrix, low, high, out=matrix)
        return block
    limits = (entries.broadcast_to_entries(matrix, COLUMNS, limit) for limit in (low, high))
    indices = (
        entries.broadcast_to_entries(matrix, axis, np.arange(matrix.shape[axis]))
        for axis in (ROWS, COLUMNS)
    )
    matrix = entries.replace_values(
        matrix, _clip_around(matrix.data, effect.compute_entries(*indices), *limits)
    )
    matrix = entries.transform_columns(
        matrix,
        effect.compute_column_bounds() > np.minimum(-low, high),
        lambda values, columns: _clip_around(
            values, effect.compute_columns(columns), low[columns], high[columns]
        ),
    )
    return replace(block, values=matrix)


@dataclass(frozen=True, eq=False)
class Clip(FittedStep):
    """Limit x − `center` to [`low`, `high`]. Absolute limits would be rounded by a large mean."""

    order = 90
    fit_options = ("clip",)
    needs_feature_sums = False
    needs_moments = preserves_units = accepts_codes = True

    center: Array
    low: Array
    high: Array
    max_clipped_fraction: float = 1.0
    """An upper bound on the fraction of the values that lie outside the limits."""

    @classmethod
    def fit_to_moments(
        cls,
        options: Options,
        preprocessor: Preprocessor,
        standardizer: Standardizer,
        mean: Mean,
        std: Array,
    ) -> tuple[Preprocessor, Standardizer]:
        assert options.clip is not None
        mean = mean.renormalize()
        center = mean if options.center else Mean.zeros(len(std))
        unit = std if options.scale else standardizer.divisor
        radius = options.clip * (np.ones_like(std) if unit is None else unit)
        # By Chebyshev's inequality.
        fractions = np.divide(std, radius, np.zeros_like(std), where=radius > 0).clip(max=1) ** 2
        low, high = center.offset - radius, center.offset + radius
        step = cls(center.origin, low, high, float(fractions.mean()))
        return preprocessor.with_step(step), replace(standardizer, unclipped_mean=mean.origin)

    def clip_vector(self, vector: Array) -> Array:
        """Return `vector`, which has a value for each selected feature, clipped to the limits."""
        return np.asarray(self.center + (vector - self.center).clip(self.low, self.high))

    def apply(self, block: Block, *, keep_missing: bool) -> Block:
        """Return the clipped values minus the `baseline` that the returned block records."""
        matrix, values = block.values, entries.get_values(block.values)
        if (is_infinite := np.isinf(values)).any():
            raise InvalidEntriesError(is_infinite, *INFINITE_VALUE)
        baseline, low, high = (each[block.columns] for each in (self.center, self.low, self.high))
        if block.baseline is not None:
            shift = baseline - block.baseline
            return _clip_residuals(block, low + shift, high + shift)
        values -= entries.broadcast_to_entries(matrix, COLUMNS, baseline)
        np.maximum(values, entries.broadcast_to_entries(matrix, COLUMNS, low), out=values)
        np.minimum(values, entries.broadcast_to_entries(matrix, COLUMNS, high), out=values)
        if not entries.is_dense(matrix):  # subtract the result for a zero, to keep the block sparse
            clipped_zero = np.clip(-baseline, low, high)
            values -= entries.broadcast_to_entries(matrix, COLUMNS, clipped_zero)
            baseline = baseline + clipped_zero
        return replace(block, baseline=baseline)

    def update_fill_in(self, fill_in: FillIn, selected_fraction: float) -> FillIn:
        if not fill_in.effect_rank:  # all zeros of a column are then clipped to the same value
            return fill_in
        return replace(fill_in, clipped_fraction=self.max_clipped_fraction * selected_fraction)

    def invert(self, values: Array, metadata: SampleMetadata) -> None:
        """Clipping is not invertible."""

    def get_stored_vectors(self) -> dict[str, StoredVector]:
        vectors = map(StoredVector, (self.center, self.low, self.high))
        return dict(zip(_STORED_NAMES, vectors, strict=True))

    def get_stored_metadata(self) -> dict[str, JsonValue]:
        return {"most_clipped": self.max_clipped_fraction}

    @classmethod
    def restore(cls, read_vector: VectorReader, metadata: Mapping[str, JsonValue]) -> Self | None:
        center, low, high = map(read_vector, _STORED_NAMES)
        if center is None or low is None or high is None:
            return None
        return cls(center, low, high, cast(float, metadata.get("most_clipped", 1.0)))
