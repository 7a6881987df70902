"""Replace each feature's missing values with its mean, or with the fitted value of `Effects`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from streampca.basics import ROWS, Array, JsonValue
from streampca.blocks.block import Block, NonFiniteError, SampleMetadata
from streampca.blocks.observations import get_observations
from streampca.preprocessing.base import FittedStep, StoredVector, VectorReader
from streampca.preprocessing.missing_values import fill_missing

if TYPE_CHECKING:
    from streampca.preprocessing.fit_state import FitState


@dataclass(frozen=True, eq=False)
class Fill(FittedStep):
    order = 80
    fit_options = ("missing mean",)
    needs_feature_sums = False
    preserves_sums = preserves_units = rounds_constants = accepts_codes = True
    nonlinear_option = None

    means: Array

    @property
    def fill_values(self) -> Array:
        return self.means

    @classmethod
    def fit(cls, state: FitState) -> None:
        if not state.has_missing or (weights := state.residuals.missing_weights) is None:
            return
        means = state.residuals.regression.mean
        # After a regression the inserted residuals are 0, which is exact.
        is_exact = state.preprocessor.samples.design is not None
        allows_float32 = is_exact or state.residuals.tolerates_float32(means**2 * weights)
        state.add_step(cls(means), allows_float32=allows_float32)

    def apply(self, block: Block, *, keep_missing: bool) -> Block:
        if keep_missing:
            return block
        counts = fill_missing(block, self.means[block.columns], block.axis)
        if block.axis == ROWS and (counts == block.values.shape[1]).any():
            raise NonFiniteError  # a sample with no observed value is dropped, not filled
        get_observations().filled_value_count += int(counts.sum())
        return block

    def invert(self, values: Array, metadata: SampleMetadata) -> None:
        """Reconstructions have no missing values to restore."""

    def get_stored_vectors(self) -> dict[str, StoredVector]:
        return {"fill": StoredVector(self.means)}

    @classmethod
    def restore(cls, read_vector: VectorReader, metadata: Mapping[str, JsonValue]) -> Self | None:
        # A model whose own data had no missing values stores the means too, for later data.
        means = read_vector("fill") if metadata["had_gaps"] else None
        return None if means is None else cls(means)
