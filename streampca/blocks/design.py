"""The design matrix of `center_by` and `regress_out`, and the low-rank matrix of its effect."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from streampca.basics import Array, Matrix
from streampca.blocks.entries import is_dense

_MAX_DENSE_SUM_COUNT = 32  # with more sums, a sparse product is faster than BLAS


@dataclass(frozen=True)
class Terms:
    """The names of a design matrix's columns. A vector that was given as an array has the name "".

    The field names are keys of the model format.
    """

    center_by: str | None
    groups: tuple[str, ...]
    """The group labels. Without `center_by`, every sample is in one group."""
    regress_out: tuple[str, ...]

    @property
    def count(self) -> int:
        return len(self.groups) + len(self.regress_out)


@dataclass(frozen=True, eq=False)
class DesignMatrix:
    """The N×(G + C) design matrix of a regression: G group indicators, then C covariates."""

    terms: Terms
    groups: Array
    """Each sample's index in `terms.groups`, of shape (N,)."""
    covariates: Array
    """Of shape (N, C)."""

    @classmethod
    def create_intercept(cls, sample_count: int) -> Self:
        """Return a design with one group and no covariates. It allocates no memory."""
        groups = np.broadcast_to(np.int32(0), sample_count)
        return cls(Terms(None, ("",), ()), groups, np.empty((sample_count, 0)))

    def __getitem__(self, rows: slice | Array) -> Self:
        return replace(self, groups=self.groups[rows], covariates=self.covariates[rows])

    def add_weighted_sums(
        self, out: Array, matrix: Matrix, group_weights: Array, global_weights: Array
    ) -> None:
        """Add weighted sums of the rows xᵢ of the N×D `matrix` to the (K·G + L)×D `out`.

        `group_weights` is N×K and `global_weights` is N×L. Row k·G + g gains Σ group_weights[i, k]
        xᵢ over the samples i of group g, and the last L rows gain global_weightsᵀ @ matrix.
        """
        present_groups, local_groups = np.unique(self.groups, return_inverse=True)
        (row_count, weight_count), group_count = group_weights.shape, len(self.terms.groups)
        rows = np.arange(row_count)[:, None].repeat(weight_count, 1)
        sum_indices = local_groups[:, None] + len(present_groups) * np.arange(weight_count)
        if (sum_count := len(present_groups) * weight_count) <= _MAX_DENSE_SUM_COUNT:
            selector = np.zeros((sum_count, row_count))
            selector[sum_indices, rows] = group_weights
            sums = np.vstack([selector, global_weights.T]) @ matrix
        else:
            import scipy.sparse

            coordinates = sum_indices.ravel(), rows.ravel()
            sums = scipy.sparse.csr_array((group_weights.ravel(), coordinates)) @ matrix
            sums = np.vstack(
                [sums if is_dense(sums) else sums.toarray(), global_weights.T @ matrix]
            )
        out_rows = group_count * np.arange(weight_count)[:, None] + present_groups
        for index, row in enumerate(out_rows.flat):
            out[row] += sums[index]
        out[group_count * weight_count :] += sums[sum_count:]


@dataclass(frozen=True, eq=False)
class Effect:
    """The N×D matrix E = means[groups] + covariates @ slopes, which is never formed whole.

    The shapes are (N,) for `groups`, (N, C) for `covariates`, (G, D) for `means` and (C, D) for
    `slopes`.
    """

    groups: Array
    covariates: Array
    means: Array
    slopes: Array

    def compute_entries(self, rows: Array, columns: Array) -> Array:
        """Return E[rows, columns], for index arrays of equal length."""
        values: Array = self.means[self.groups[rows], columns]
        for covariate, slope in zip(self.covariates.T, self.slopes, strict=True):
            values += covariate[rows] * slope[columns]
        return values

    def compute_columns(self, columns: slice | Array) -> Array:
        values: Array = self.means[:, columns][self.groups]
        if len(self.slopes):
            values += self.covariates @ self.slopes[:, columns]
        return values

    def compute_rows(self, rows: Array) -> Array:
        return np.asarray(self.means[self.groups[rows]] + self.covariates[rows] @ self.slopes)

    def compute_column_bounds(self) -> Array:
        """Return an upper bound on maxᵢ |Eᵢⱼ| for each column j."""
        max_covariates = np.abs(self.covariates).max(axis=0)
        return np.asarray(np.abs(self.means).max(axis=0) + max_covariates @ np.abs(self.slopes))

    def compute_factors(self) -> tuple[Array, Array]:
        """Return L of shape (N, G + C) and R of shape (G + C, D), with E = L @ R."""
        indicators = self.groups[:, None] == np.arange(len(self.means))
        return np.hstack([indicators, self.covariates]), np.vstack([self.means, self.slopes])


@dataclass(frozen=True)
class FillIn:
    """An upper bound on the storage that preprocessing adds to a sparse block."""

    dense_column_count: int = 0
    """The number of features that get a stored value in every row."""
    clipped_fraction: float = 0.0
    """The fraction of the other entries that clipping may make nonzero."""
    effect_rank: int = 0
    """The rank of `Block.effect`."""

    def count_values(self, shape: tuple[int, int]) -> int:
        """Return the maximum number of stored values that a block of `shape` gains."""
        row_count, column_count = shape
        clipped_count = int(self.clipped_fraction * row_count * column_count)
        return row_count * min(column_count, self.dense_column_count) + clipped_count

    def estimate_effect_bytes(self, shape: tuple[int, int]) -> int:
        """Return the size of the float64 factors of `Block.effect`, for a block of `shape`."""
        return 8 * min(self.effect_rank, shape[0] + 1) * sum(shape)
