"""Coded panels. Centering and scaling change only the levels, which stay in float64."""

import copy
from typing import Self

import numpy as np

from streampca.backends import blas
from streampca.backends.coded.matrix import MAX_VECTOR_BYTES, CodedMatrix
from streampca.backends.panel import Panel
from streampca.backends.precision import Precision
from streampca.basics import ROWS, Array, BufferPool, DType, split_range
from streampca.blocks import entries
from streampca.blocks.block import Block, require_finite
from streampca.blocks.moments import Mean, Moments

# Expanding the square in float32 errs by up to 3e-6 of ‖P‖², which a smaller residual would show.
_MIN_EXPANDED_FRACTION = 0.1


class CodedPanel(Panel):
    """P = diag(r) X for a `CodedMatrix` X, or its transpose. No array is modified in place."""

    def __init__(self, block: Block, dtype: DType) -> None:
        self._matrix: CodedMatrix = block.values
        self._roots: Array | None = None
        self._level_weights = self._matrix.counts
        self._product_dtype, self._is_transposed = dtype, False
        self.shape, self.dtype = self._matrix.shape, dtype
        self.scale(None if block.weights is None else np.sqrt(block.weights), None)

    @classmethod
    def shift_block(cls, block: Block, mean: Mean, dtype: DType) -> Self:
        panel = cls(block, dtype)
        panel.subtract(mean.origin)
        panel.subtract(mean.offset)
        return panel

    @classmethod
    def center_block(cls, block: Block, precision: Precision) -> tuple[Self, Moments]:
        """Center `block` on its own mean, whose origin is each column's level of most weight."""
        panel = cls(block, precision.dtype)
        if precision.is_quantized:  # an `IntegerPanel` of the same pass may add to the same sum
            panel.dtype, panel.prefers_column_major = precision.scatter_dtype, True
        weights = panel._level_weights
        weight = float(panel.shape[0] if block.weights is None else block.weights.sum())
        origin = np.take_along_axis(block.values.data, weights.argmax(axis=0)[None], axis=0)[0]
        panel.subtract(origin)
        panel.subtract(offset := (weights * panel._matrix.data).sum(axis=0) / weight)
        require_finite(squares := panel._sum_feature_squares())
        return panel, Moments(weight, Mean(origin, offset), squares)

    @property
    def nbytes(self) -> int:
        matrix = self._matrix
        arrays = matrix.codes, matrix.data, matrix.counts
        weighted = () if self._roots is None else (self._roots, self._level_weights)
        return sum(array.nbytes for array in (*arrays, *weighted))

    def transpose(self) -> Self:
        panel = copy.copy(self)
        panel.shape, panel._is_transposed = self.shape[::-1], not self._is_transposed
        return panel

    def subtract(self, vector: Array) -> None:
        self._matrix = self._matrix.with_data(self._matrix.data - vector)

    def scale(self, row_factors: Array | None, column_factors: Array | None) -> None:
        if row_factors is not None:
            self._roots = row_factors if self._roots is None else self._roots * row_factors
            self._level_weights = self._matrix.sum_by_level(self._roots**2)
        if column_factors is not None:
            self._matrix = self._matrix.with_data(self._matrix.data * column_factors)

    def copy_shifted(self, vector: Array, buffer_pool: BufferPool) -> Self:
        panel = copy.copy(self)
        panel.subtract(vector)
        return panel

    def to_dense(self) -> Array:
        values = self._matrix.with_data(self._matrix.data.astype(self.dtype)).toarray()
        if self._roots is not None:
            values *= self._roots[:, None]
        return values.T if self._is_transposed else values

    def _add_product(self, out: Array, matrix: Array) -> None:
        """Add P @ `matrix` to `out`, for one vector register of its columns at a time."""
        dtype, roots = self._product_dtype, None if self._roots is None else self._roots[:, None]
        for batch in split_range(matrix.shape[1], MAX_VECTOR_BYTES // dtype.itemsize):
            operand = matrix[:, batch]
            if not self._is_transposed:
                product = self._matrix.multiply(operand, dtype)
                out[:, batch] += product if roots is None else product * roots
                continue
            operand = operand if roots is None else operand * roots
            for band, sums in self._matrix.iter_level_sums(operand, dtype):
                levels = np.ascontiguousarray(self._matrix.data.T[band], dtype)
                out[band, batch] += np.einsum("jc,jck->jk", levels, sums)

    def multiply(self, matrix: Array) -> Array:
        out = np.zeros((self.shape[0], matrix.shape[1]), self._product_dtype)
        self._add_product(out, matrix)
        return out

    def add_transposed_product(self, matrix: Array, out: Array) -> None:
        self.transpose()._add_product(out, matrix)

    def add_scatter(self, out: Array) -> None:
        blas.add_scatter(out, self.to_dense())

    def _sum_feature_squares(self) -> Array:
        return np.asarray((self._level_weights * np.square(self._matrix.data)).sum(axis=0))

    def sum_row_squares(self) -> Array:
        if self._is_transposed:
            return self._sum_feature_squares()
        squares = entries.sum_per_vector(self._matrix, np.square(self._matrix.data), ROWS)
        return squares if self._roots is None else np.asarray(squares * self._roots**2)

    def sum_squares(self) -> float:
        return float(self._sum_feature_squares().sum())

    def sum_residual_squares(self, left: Array, right: Array, product: Array) -> float:
        """Expand the square, or measure the residual directly if the expansion cancels."""
        expanded = super().sum_residual_squares(left, right, product)
        if expanded >= _MIN_EXPANDED_FRACTION * self.sum_squares():
            return expanded
        row_factors, column_factors = (right, left) if self._is_transposed else (left, right)
        total = 0.0
        for band, values in self._matrix.iter_dense_bands():
            if self._roots is not None:
                values *= self._roots[:, None]
            residuals = values.T - column_factors[band] @ row_factors.T
            total += float(np.vdot(residuals, residuals))
        return total
