"""Sparse panels. Centering would make them dense, so it is kept as a separate low-rank term."""

from typing import Self

import numpy as np

from streampca.backends import blas
from streampca.backends.panel import MAX_PANEL_LENGTH, MAX_SUM_LENGTH, Panel
from streampca.backends.sparse_shift import RankOneTerm, shift_columns
from streampca.backends.summation import multiply_matrices
from streampca.basics import COLUMNS, ROWS, Array, BufferPool, DType, allocate_aligned, split_range
from streampca.blocks import entries
from streampca.blocks.block import Block, require_finite
from streampca.blocks.entries import SparseMatrix
from streampca.blocks.moments import Mean, Moments
from streampca.tuning import get_tuning

_TRIANGLE_BAND_LENGTH = 256
_MAX_FUSED_RANK = 8  # a higher rank repays a separate sweep of the scatter matrix by BLAS


def is_mean_dominant(mean: Array, variance: Array) -> Array:
    """Return a mask of the columns in which implicit centering would cause cancellation.

    More than ¾ of the weight of such a column is on stored values.
    """
    return mean**2 > 3 * variance


def compute_column_moments(
    matrix: SparseMatrix, weights: Array | None, total_weight: float
) -> tuple[Array, Array]:
    """Return the weighted mean and mean square of each column of `matrix`."""
    if matrix.nnz >= get_tuning().min_compiled_values and matrix.dtype.char in "fd":
        from streampca.backends import sparse_kernels

        sums, squares = sparse_kernels.compute_column_sums(
            matrix, np.ones(matrix.shape[0]) if weights is None else weights
        )
    else:
        values = matrix.data.astype(float, copy=False)
        sums = entries.sum_per_vector(matrix, values, COLUMNS, weights)
        squares = entries.sum_per_vector(matrix, values * values, COLUMNS, weights)
    return sums / total_weight, squares / total_weight


def _compute_shifted_moments(
    matrix: SparseMatrix, terms: list[RankOneTerm], weights: Array | None, total_weight: float
) -> tuple[Array, Array]:
    """Return `compute_column_moments` of `matrix` − Σ `terms`, which cover disjoint rows."""
    mean, mean_square = compute_column_moments(matrix, weights, total_weight)
    for left, right in terms:
        fractions = (left if weights is None else left * weights) / total_weight
        mean = mean - fractions.sum() * right
        mean_square = mean_square - 2 * (fractions @ matrix) * right + fractions.sum() * right**2
    return mean, mean_square


class SparsePanel(Panel):
    """P = V − L R, with V sparse, L n×t and R t×d. The first column of L is r."""

    def __init__(self, values: SparseMatrix, left: Array, right: Array) -> None:
        self.values, self._left, self._right = values, left, right
        self.shape, self.dtype = values.shape, values.dtype
        self._squared_norm: float | None = None

    @classmethod
    def _from_terms(
        cls,
        block: Block,
        matrix: SparseMatrix,
        shift: Array,
        terms: list[RankOneTerm],
        dtype: DType,
        *,
        copies_indices: bool,
    ) -> Self:
        """Return √w (`matrix` − `shift` − Σ `terms` − effect), with w and the effect of `block`."""
        values = entries.replace_values(matrix, matrix.data.astype(dtype))
        if copies_indices:
            values.indices, values.indptr = values.indices.copy(), values.indptr.copy()
        left = np.column_stack([np.ones(matrix.shape[0]), *(term.left for term in terms)])
        right = np.vstack([shift, *(term.right for term in terms)])
        if block.effect:
            effect_left, effect_right = block.effect.compute_factors()
            left, right = np.hstack([left, effect_left]), np.vstack([right, effect_right])
        panel = cls(values, left, right)
        panel.scale(None if block.weights is None else np.sqrt(block.weights), None)
        return panel

    @classmethod
    def shift_block(
        cls,
        block: Block,
        mean: Mean,
        std: Array,
        factor: Array | None,
        dtype: DType,
        *,
        owns_indices: bool,
    ) -> Self:
        """Subtract `mean` explicitly where it dominates `std`, and elsewhere implicitly.

        Unless `owns_indices`, the panel may share the index arrays of `block`.
        """
        explicit_shift = np.where(is_mean_dominant(mean.origin, std**2), mean.origin, 0)
        matrix, terms = shift_columns(block.values, explicit_shift, block.weights, factor)
        shift = (mean.origin - explicit_shift) + mean.offset
        return cls._from_terms(block, matrix, shift, terms, dtype, copies_indices=owns_indices)

    @classmethod
    def center_block(
        cls, block: Block, dtype: DType, *, owns_indices: bool
    ) -> tuple[Self, Moments]:
        """Center `block` on its own mean, in the same way as `shift_block`."""
        values, weights = block.values, block.weights
        weight = float(values.shape[0] if weights is None else weights.sum())
        if values.dtype.kind != "f":
            float_dtype = dtype if values.dtype.itemsize <= 2 else float
            values = entries.replace_values(values, values.data.astype(float_dtype))
        offset, mean_square = compute_column_moments(values, weights, weight)
        if block.effect:
            left, right = block.effect.compute_factors()
            fractions = left.T * ((1 if weights is None else weights) / weight)
            offset = offset - fractions.sum(axis=1) @ right
            cross_terms = fractions @ left @ right - 2 * (fractions @ values)
            mean_square = mean_square + np.einsum("kj,kj->j", right, cross_terms)
        require_finite(mean_square)
        origin, matrix, terms = np.zeros_like(offset), values, list[RankOneTerm]()
        # The second shift removes the rounding error of the first, so that a constant becomes 0.
        # A block with an effect has been shifted by the preprocessing.
        for _ in range(0 if block.effect else 2):
            if (is_dominant := is_mean_dominant(offset, mean_square - offset**2)).any():
                origin[is_dominant] += offset[is_dominant]
                del matrix  # so that two shifted copies never exist at once
                matrix, terms = shift_columns(values, origin, weights)
                offset, mean_square = _compute_shifted_moments(matrix, terms, weights, weight)
        copies_indices = owns_indices and matrix is values
        panel = cls._from_terms(block, matrix, offset, terms, dtype, copies_indices=copies_indices)
        squares = weight * (mean_square - offset**2).clip(0)
        return panel, Moments(weight, Mean(origin, offset), squares)

    @property
    def nbytes(self) -> int:
        arrays = self.values.data, self.values.indices, self.values.indptr, self._left, self._right
        return sum(array.nbytes for array in arrays)

    def transpose(self) -> Self:
        return type(self)(self.values.T, self._right.T, self._left.T)

    def subtract(self, vector: Array) -> None:
        self._right[0] += vector
        self._squared_norm = None

    def scale(self, row_factors: Array | None, column_factors: Array | None) -> None:
        self._squared_norm = None
        for axis, factors in ((ROWS, row_factors), (COLUMNS, column_factors)):
            if factors is not None:
                data = entries.broadcast_to_entries(self.values, axis, factors.astype(self.dtype))
                data *= self.values.data  # V may be shared with a frozen panel
                self.values = entries.replace_values(self.values, data)
        if row_factors is not None:
            self._left = self._left * row_factors[:, None]
        if column_factors is not None:
            self._right = self._right * column_factors

    def copy_shifted(self, vector: Array, buffer_pool: BufferPool) -> Self:
        """Share V, which is never modified."""
        panel = type(self)(self.values, self._left, self._right.copy(order="K"))
        panel.subtract(vector)
        return panel

    def to_dense(self) -> Array:
        values: Array = self.values.toarray()
        blas.add_product(values, self._left, self._right, -1.0)
        return values

    def _add_product(self, out: Array, matrix: Array) -> None:
        matrix = matrix.astype(self.dtype, copy=False)
        if self.values.nnz < get_tuning().min_compiled_values:
            is_long_sum = MAX_SUM_LENGTH < len(matrix) <= MAX_PANEL_LENGTH  # SciPy's is sequential
            out += self.values @ (matrix.astype(float, copy=False) if is_long_sum else matrix)
        else:
            from streampca.backends import sparse_kernels

            sparse_kernels.add_product(out, self.values, matrix)
        projected_shift = multiply_matrices(self._right.astype(self.dtype), matrix)
        blas.add_product(out, self._left, projected_shift, -1.0)

    def multiply(self, matrix: Array) -> Array:
        out = allocate_aligned((self.shape[0], matrix.shape[1]), self.dtype)
        self._add_product(out, matrix)
        return out

    def add_transposed_product(self, matrix: Array, out: Array) -> None:
        self.transpose()._add_product(out, matrix)

    def add_scatter(self, out: Array) -> None:
        """Add (V − L R)ᵀ(V − L R) = VᵀV − CᵀR − RᵀC, where C = LᵀV − LᵀL R / 2."""
        left, right = self._left, self._right
        cross = (left.T @ left) @ right / 2 - left.T @ self.values
        first, second = np.vstack([cross, right]), np.vstack([right, cross])
        if self.values.nnz < get_tuning().min_compiled_values:
            for columns in np.array_split(np.arange(self.shape[1]), 1 + out.size // (1 << 18)):
                if columns.size:  # one band at a time, since the product can be dense
                    band = slice(columns[0], columns[-1] + 1)
                    out[:, band] += (self.values.T @ self.values[:, band]).toarray()
        else:
            from streampca.backends import sparse_kernels

            if len(first) <= _MAX_FUSED_RANK:
                sparse_kernels.add_scatter(out, self.values.tocsr(), first, second)
                return
            sparse_kernels.add_scatter(out, self.values.tocsr(), first[:0], second[:0])
        for band in split_range(len(out), _TRIANGLE_BAND_LENGTH):
            blas.add_product(out[band.start :, band], first.T[band.start :], second[:, band])

    def sum_row_squares(self) -> Array:
        values, left, right = self.values, self._left, self._right
        squares = entries.sum_per_vector(values, np.square(values.data, dtype=float), ROWS)
        terms = left @ (right @ right.T) - 2 * (values @ right.T)
        return np.asarray(squares + np.einsum("ik,ik->i", left, terms))

    def sum_squares(self) -> float:
        if self._squared_norm is None:
            self._squared_norm = float(self.sum_row_squares().sum())
        return self._squared_norm
