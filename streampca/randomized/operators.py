"""The matrices that block Krylov iterates on. Each product with a block is one pass."""

from dataclasses import replace

import numpy as np

from streampca.basics import ROWS, Array
from streampca.blocks.rounding import RANK_FLOOR, RoundingSteps, merge_rounding_steps
from streampca.preprocessing.centered_pass import PassSums
from streampca.randomized.product_pass import PowerIterationPass
from streampca.solvers.data_matrix import DataMatrix
from streampca.solvers.linalg import (
    compute_gram_matrix,
    compute_whitening_matrix,
    multiply_in_place,
)


def _normalize_rounding(
    rounding: RoundingSteps, sums: PassSums, block: Array, trace: float
) -> RoundingSteps:
    """Return the `rounding` of S·`block`, with the largest step for a vector q with qᵀSq = 1."""
    # The steps of a vector that is nearly in the null space of S do not matter.
    min_quotient = max(RANK_FLOOR * trace, np.finfo(float).tiny)
    quotients = np.einsum("ij,ij->j", block, np.asarray(sums.resident)).clip(min_quotient)
    step_square = float(np.max(rounding.product_step_squares / quotients))
    return replace(rounding, product_step_squares=step_square)


class ResidentOperator:
    """S = PᵀP, for a basis along the resident axis."""

    def __init__(self, data: DataMatrix) -> None:
        self._data = data
        self.rounding: RoundingSteps | None = None
        """The largest quantization steps of the products so far."""

    def __call__(self, block: Array, *_: Array) -> tuple[Array, Array]:
        return block, self.multiply(block)

    def multiply(self, block: Array) -> Array:
        """Return S·`block`. If rows are streamed, that is AᵀA·`block`."""
        data = self._data
        # Panels of rows are centered on their own means, so their moments are needed every time.
        merges_moments = data.axis == ROWS or data.moments is None
        operand = data.convert_operand(block)
        sums = data.run(
            PowerIterationPass(data.preparation, operand, merges_moments=merges_moments)
        )
        if sums.rounding:
            trace = float(data.compute_diagonal().sum())
            rounding = _normalize_rounding(sums.rounding, sums, block, trace)
            self.rounding = merge_rounding_steps(self.rounding, rounding)
        return np.asarray(sums.resident)


class SubsampleOperator:
    """S = PᵀP over some `regions` of the streamed axis. It reads only those."""

    def __init__(self, data: DataMatrix, regions: list[slice]) -> None:
        self._data, self._regions = data, regions
        self.trace = 0.0
        """Known after the first product."""
        self.rounding: RoundingSteps | None = None
        """Extrapolated to all the data."""

    def __call__(self, block: Array, *_: Array) -> tuple[Array, Array]:
        data = self._data
        data_pass = PowerIterationPass(data.preparation, data.convert_operand(block), "sample")
        sums = data.runner.run(data_pass, data.plan.schedule, self._regions)
        if sums.resident is None:  # no selected row or column is in the subsample
            return block, np.zeros_like(block)
        moments = sums.assemble_moments(data.sample_count.weight, data.shape[1])
        self.trace = float(data.standardizer.compute_diagonal(moments, data.sample_count).sum())
        if sums.rounding:
            rounding = _normalize_rounding(sums.rounding, sums, block, self.trace)
            rounding = data.extrapolate_rounding(rounding, self._regions)
            self.rounding = merge_rounding_steps(self.rounding, rounding)
        return block, sums.resident


class LookAheadOperator:
    """G = PPᵀ, for a basis along the streamed axis, in one pass for each block instead of two.

    G·Q = P·W needs W = PᵀQ from an earlier pass. The part of G·Q inside the basis can be predicted
    from W, so the pass that forms G·Q also forms the next block Z and its PᵀZ.
    """

    rounding = None

    def __init__(self, data: DataMatrix) -> None:
        self._data = data
        self._next: tuple[Array, Array] | None = None
        """Z and PᵀZ."""

    def _take_block(self, requested: Array, basis: Array) -> tuple[Array, Array]:
        """Return Q and PᵀQ: from Z if it is nearly orthogonal to `basis`, or else by a pass."""
        prepared, self._next = self._next, None
        if prepared and prepared[0].shape == requested.shape:
            whitening = compute_whitening_matrix(compute_gram_matrix(prepared[0]), 1e-3)
            block = prepared[0] @ whitening
            if block.shape == requested.shape and np.linalg.norm(basis.T @ block, 2) < 1e-2:
                return block, multiply_in_place(prepared[1], whitening.astype(prepared[1].dtype))
        del prepared
        return requested, np.asarray(self._data.multiply(None, requested, "iteration").resident)

    def __call__(self, requested: Array, basis: Array, images: Array) -> tuple[Array, Array]:
        block, resident = self._take_block(requested, basis)
        overlap, block_products = basis.T @ block, compute_gram_matrix(resident)  # KᵀQ and QᵀGQ
        basis_products = images.T @ block  # KᵀGQ
        # The block is only nearly orthogonal to the basis, so its coefficients need a solve.
        coefficients = np.linalg.solve(
            compute_gram_matrix(block) - overlap.T @ overlap,
            block_products - overlap.T @ basis_products,
        )
        predicted = basis @ (basis_products - overlap @ coefficients) + block @ coefficients
        # Without this scaling, the next product would hold the cube of the data's magnitude.
        scale = float(block_products.diagonal().max()) or 1.0
        offset = (predicted / -scale).astype(resident.dtype)
        np.divide(resident, scale, out=resident, dtype=float, casting="unsafe")
        sums = self._data.multiply(resident, offset, "iteration")
        self._next = sums.streamed.assemble(offset.shape), np.asarray(sums.resident)
        return block, (self._next[0] - offset) * scale
