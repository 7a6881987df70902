"""Fill each sample's missing values from the least-squares fit of the components to the rest."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from streampca.basics import FLOAT64, ROWS, Array, JsonValue, split_range
from streampca.blocks import entries
from streampca.blocks.block import Block, SampleMetadata
from streampca.blocks.observations import get_observations
from streampca.preprocessing.base import (
    INFINITE_VALUE,
    FittedStep,
    InvalidEntriesError,
    StoredVector,
    VectorReader,
)

_BATCH_VALUE_COUNT = 1 << 19
_BATCH_COPY_COUNT = 10  # the temporary arrays of that size that exist at once
_MIN_OBSERVED_FRACTION = 1e-9  # of a direction's squared loadings; a smaller one is rounding error


def _compute_observed_gram(components: Array, is_missing: Array) -> Array:
    """Return Σ b bᵀ (n × k × k) over the columns b of `components` that each sample observes."""
    component_count, feature_count = components.shape
    missing_gram = np.empty((len(is_missing), component_count, component_count))
    if component_count**2 * feature_count <= _BATCH_VALUE_COUNT:  # faster than a Python loop
        pairs = (components[:, None] * components).reshape(-1, feature_count)
        np.matmul(is_missing.astype(float), pairs.T, out=missing_gram.reshape(len(is_missing), -1))
    else:
        for mask, out in zip(is_missing, missing_gram, strict=True):
            loadings = components.compress(mask, axis=1)
            np.dot(loadings, loadings.T, out=out)
    return np.eye(component_count) - missing_gram


def _solve_least_squares(gram: Array, projected: Array) -> Array:
    """Return each sample's scores `gram`⁺ `projected`. An unobserved direction gets 0."""
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    coordinates = np.vecmat(projected, eigenvectors)
    coordinates /= np.where(eigenvalues > _MIN_OBSERVED_FRACTION, eigenvalues, np.inf)
    return np.asarray(np.matvec(eigenvectors, coordinates))


@dataclass(frozen=True, eq=False)
class Completion(FittedStep):
    """Fill a sample so that its scores are the least-squares scores of its observed values.

    It is added for one call with a model, so no model stores it. It needs whole rows.
    """

    order = 100
    preserves_units = True
    nonlinear_option = None

    mean: Array
    factor: Array | None
    components: Array

    @property
    def _values_per_row(self) -> int:
        component_count, feature_count = self.components.shape
        return int(max(feature_count, component_count**2))

    @property
    def _batch_row_count(self) -> int:
        return max(1, _BATCH_VALUE_COUNT // self._values_per_row)

    @property
    def working_bytes(self) -> int:
        batch_size = self._batch_row_count * self._values_per_row
        return FLOAT64.itemsize * (_BATCH_COPY_COUNT * batch_size + self.components.size)

    def apply(self, block: Block, *, keep_missing: bool) -> Block:
        """Fill `block` in place, except for the samples that have no observed value."""
        matrix, values = block.values, entries.get_values(block.values)
        if block.axis != ROWS or entries.is_all_finite(values):
            return block
        if (is_infinite := np.isinf(values)).any():
            raise InvalidEntriesError(is_infinite, *INFINITE_VALUE)
        feature_count = matrix.shape[1]
        missing_counts = entries.sum_per_vector(matrix, np.isnan(values), ROWS)
        incomplete_rows = np.flatnonzero((missing_counts > 0) & (missing_counts < feature_count))
        get_observations().filled_value_count += int(missing_counts[incomplete_rows].sum())
        mean = self.mean if block.baseline is None else self.mean - block.baseline
        factor = np.ones(feature_count) if self.factor is None else self.factor
        inverse = np.divide(1, factor, np.zeros(feature_count), where=factor != 0)
        for batch in split_range(len(incomplete_rows), self._batch_row_count):
            rows = incomplete_rows[batch]
            center = mean if block.effect is None else mean + block.effect.compute_rows(rows)
            observed = (
                matrix[rows] if entries.is_dense(matrix) else matrix[rows].toarray()
            ) - center
            is_missing = np.isnan(observed)
            observed[is_missing] = 0
            projected = (observed * factor) @ self.components.T
            scores = _solve_least_squares(
                _compute_observed_gram(self.components, is_missing), projected
            )
            completed = (scores @ self.components) * inverse + center
            batch_rows, columns = is_missing.nonzero()
            matrix[rows[batch_rows], columns] = completed[is_missing]
        return block

    def invert(self, values: Array, metadata: SampleMetadata) -> None:
        """Reconstructions have no missing values to restore."""

    def get_stored_vectors(self) -> dict[str, StoredVector]:
        return {}

    @classmethod
    def restore(cls, read_vector: VectorReader, metadata: Mapping[str, JsonValue]) -> None:
        return None
