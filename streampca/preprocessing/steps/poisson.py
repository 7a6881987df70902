"""Equalize counting noise, as HyperSpy's `normalize_poissonian_noise` does.

The method is that of Keenan and Kotula (2004), Surface and Interface Analysis 36, 203-212.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from streampca.basics import COLUMNS, ROWS, Array, JsonValue
from streampca.blocks import entries
from streampca.blocks.block import Block, SampleMetadata
from streampca.preprocessing.base import (
    INFINITE_VALUE,
    FittedScaling,
    InvalidEntriesError,
    StoredVector,
    VectorReader,
)
from streampca.preprocessing.missing_values import iter_missing_entries

if TYPE_CHECKING:
    from streampca.preprocessing.fit_state import FitState

_MIN_OBSERVED_FRACTION = 1e-9  # a smaller one is rounding error


def _compute_inverse_roots(totals: Array) -> Array:
    return np.asarray(np.where(totals > 0, totals, np.inf) ** -0.5)


@dataclass(frozen=True, eq=False)
class Poisson(FittedScaling):
    """Compute x / √(sample total × feature total). A total of zero gives zeros."""

    order = 40
    fit_options = ("scale_by poisson",)

    feature_totals: Array
    completes_totals: bool = False
    """Whether a sample's total is divided by its observed features' fraction of all counts."""

    @classmethod
    def fit(cls, state: FitState) -> None:
        step = cls(state.sums.totals)
        # Rounding errors are relative to each value, so only a subtraction can magnify them.
        state.add_step(step, allows_float32=not (state.job.options.center or state.has_missing))

    def compute_totals(self, block: Block) -> Array:
        """Return each row's sum over its observed values."""
        values = entries.get_values(block.values)
        if not entries.is_all_finite(values):
            if (is_infinite := np.isinf(values)).any():
                raise InvalidEntriesError(is_infinite, *INFINITE_VALUE)
            values = np.nan_to_num(values)
        if values.min(initial=0) < 0:
            advice = "The poisson scaling needs counts, not centered or corrected values"
            raise InvalidEntriesError(values < 0, "a negative value", advice)
        return entries.sum_per_vector(block.values, values, ROWS)

    def _complete_totals(self, totals: Array, block: Block) -> Array:
        observed = np.ones(len(totals))
        for rows, columns, _ in iter_missing_entries(block.values):
            np.subtract.at(observed, rows, self.feature_totals[columns] / self.feature_totals.sum())
        return np.asarray(totals / np.where(observed > _MIN_OBSERVED_FRACTION, observed, 1))

    def apply(self, block: Block, *, keep_missing: bool) -> Block:
        matrix, values = block.values, entries.get_values(block.values)
        if (totals := block.metadata.totals) is None:
            totals = self.compute_totals(block)
        if self.completes_totals and block.axis == ROWS:
            totals = self._complete_totals(totals, block)
        for axis, axis_totals in ((ROWS, totals), (COLUMNS, self.feature_totals[block.columns])):
            values *= entries.broadcast_to_entries(
                matrix, axis, _compute_inverse_roots(axis_totals)
            )
        return replace(block, metadata=replace(block.metadata, totals=totals))

    def invert(self, values: Array, metadata: SampleMetadata) -> None:
        assert metadata.totals is not None
        values *= np.sqrt(metadata.totals)[:, None]
        values *= np.sqrt(self.feature_totals)

    def get_stored_vectors(self) -> dict[str, StoredVector]:
        return {"feature_totals": StoredVector(self.feature_totals)}

    @classmethod
    def restore(cls, read_vector: VectorReader, metadata: Mapping[str, JsonValue]) -> Self | None:
        totals = read_vector("feature_totals")
        return None if totals is None else cls(totals)
