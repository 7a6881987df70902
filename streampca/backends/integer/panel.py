"""A panel that keeps its stored dtype until a product packs it into 16-bit integers."""

import copy
from dataclasses import replace
from typing import Self

import numpy as np

from streampca.backends import blas
from streampca.backends.integer.kernel_calls import (
    describe_matrix,
    get_kernel,
    pad_to_tiles,
    unpad_from_tiles,
)
from streampca.backends.integer.packed_matrix import UNSCALED, PackedMatrix, Packer
from streampca.backends.integer.packing_kernels import (
    MAX_NORM,
    TILE_HEIGHT,
    generate_moments_kernel,
)
from streampca.backends.panel import FitPanel
from streampca.basics import FLOAT32, FLOAT64, ROWS, Array, BufferPool
from streampca.blocks.block import Block, require_finite
from streampca.blocks.moments import Mean, Moments
from streampca.blocks.rounding import RoundingSteps
from streampca.jit.instruction_sets import MAX_SEGMENT_LENGTH, InstructionSet


def _ensure_readable(values: Array) -> Array:
    """Return `values`, or a copy if the kernels do not support their dtype or strides."""
    dtype = values.dtype
    is_supported = dtype.isnative and dtype.itemsize <= (8 if dtype.kind == "f" else 2)
    if is_supported and dtype.itemsize in values.strides:
        return values
    return np.ascontiguousarray(values, FLOAT32 if np.can_cast(dtype, FLOAT32) else FLOAT64)


class IntegerPanel(FitPanel):
    """√w (x − center) × factor, held as the block x and those vectors until it is packed.

    It is packed once, with the streamed axis as rows, and has products in that orientation only.
    """

    dtype = FLOAT64
    prefers_column_major = True

    def __init__(
        self,
        block: Block,
        center: Mean,
        instructions: InstructionSet,
        buffer_pool: BufferPool | None,
        segment_length: int,
    ) -> None:
        self._segment_length = segment_length
        self._block: Block | None = block
        self._center, self._instructions, self._buffer_pool = center, instructions, buffer_pool
        self._root_weights = None if block.weights is None else np.sqrt(block.weights)
        self._factor: Array | None = None
        self._packed: PackedMatrix | None = None
        self._is_shifted = False
        self.shape = block.values.shape

    @classmethod
    def center_block(
        cls,
        block: Block,
        instructions: InstructionSet,
        buffer_pool: BufferPool | None,
        segment_length: int = MAX_SEGMENT_LENGTH,
    ) -> tuple[Self, Moments]:
        """Compute the moments in one float64 sweep, with a row of `block` as their origin."""
        values, width = _ensure_readable(block.values), instructions.tile_width
        weights = np.ones(len(values)) if block.weights is None else block.weights
        origin, weight = values[weights.argmax()].astype(float), float(weights.sum())
        layout, matrix = describe_matrix(values)
        padded_origin = pad_to_tiles(origin, width, float, repeats=True)
        padded_weights = pad_to_tiles(weights, TILE_HEIGHT, float, repeats=False)
        totals = np.zeros((2, len(padded_origin)))
        compute_moments = get_kernel(instructions, generate_moments_kernel, layout)
        compute_moments(*matrix, padded_origin, padded_weights, *totals)
        sums, squares = (unpad_from_tiles(total, len(origin), width) for total in totals)
        require_finite(squares)
        mean = Mean(origin, sums / weight)
        moments = Moments(weight, mean, (squares - sums * mean.offset).clip(0))
        block = replace(block, values=values)
        return cls(block, mean, instructions, buffer_pool, segment_length), moments

    @property
    def nbytes(self) -> int:
        packed = self._pack()
        return packed.integers.nbytes + packed.steps.nbytes

    def freeze(self) -> None:
        _ = self._pack().max_operand_norms  # compute both while the block is in the CPU's cache
        self._root_weights = self._factor = None

    def transpose(self) -> Self:
        transposed = copy.copy(self)
        transposed.shape = self.shape[::-1]
        return transposed

    def subtract(self, vector: Array) -> None:
        if (factor := self._factor) is not None:
            vector = np.divide(vector, factor, np.zeros_like(vector), where=factor != 0)
        self._center = Mean(self._center.origin, self._center.offset + vector)
        self._is_shifted = True

    def scale(self, row_factors: Array | None, column_factors: Array | None) -> None:
        if row_factors is not None:
            previous = self._root_weights
            self._root_weights = row_factors if previous is None else previous * row_factors
        if column_factors is not None:
            self._factor = column_factors if self._factor is None else self._factor * column_factors

    def _create_packer(self, block: Block, center_high: Array) -> Packer:
        """Return the packer that subtracts `center_high`, and then the rest of the center."""
        streams_rows = block.axis == ROWS
        return Packer(
            instructions=self._instructions,
            seed=block.index_range.start,
            center_high=center_high,
            center_low=(self._center.origin - center_high) + self._center.offset,
            centers_rows=not streams_rows,
            segment_length=self._segment_length,
            balances_segments=True,
            row_factors=self._root_weights if streams_rows else self._factor,
            column_factors=self._factor if streams_rows else self._root_weights,
        )

    def _prepare_packing(self, block: Block) -> tuple[Packer, Array]:
        """Return the packer of `block`, and its values with the streamed axis as rows."""
        dtype = np.result_type(block.values.dtype, FLOAT32)
        packer = self._create_packer(block, self._center.renormalize().origin.astype(dtype))
        return packer, block.values if block.axis == ROWS else block.values.T

    def _pack(self) -> PackedMatrix:
        """Return the packed matrix. The first call creates it and releases the block."""
        if self._packed is None and (block := self._block):
            packer, values = self._prepare_packing(block)
            self._packed, self._block = packer.pack(values, self._buffer_pool), None
        assert self._packed and self._packed.shape[0] in self.shape
        return self._packed

    def multiply(self, matrix: Array) -> Array:
        return self._pack().multiply(matrix, self._buffer_pool or BufferPool())

    def add_transposed_product(self, matrix: Array, out: Array) -> RoundingSteps:
        packed = self._pack()
        steps = packed.add_transposed_product(matrix, out, self._buffer_pool or BufferPool())
        # The operand of `multiply` was quantized too. That error averages out over many columns,
        # but its steps are larger if one row has a much larger norm than the others.
        step_ratio = MAX_NORM / packed.max_operand_norms.min()
        operand_fraction = step_ratio**2 * MAX_SEGMENT_LENGTH / packed.shape[1]
        return RoundingSteps(packed.max_steps, steps**2 * (1 + operand_fraction))

    def add_scatter(self, out: Array) -> RoundingSteps | None:
        block, is_plain = self._block, self._root_weights is None and not self._is_shifted
        if block and is_plain and block.values.itemsize == 1 and block.axis == ROWS:
            self._add_exact_scatter(block, out)
            return None
        if block:
            packer, values = self._prepare_packing(block)
            return RoundingSteps(packer.add_scatter(values, out, self._buffer_pool))
        packed = self._pack()
        packed.add_scatter(out)
        return RoundingSteps(packed.max_steps)

    def _add_exact_scatter(self, block: Block, out: Array) -> None:
        """Sum one-byte values exactly about the rounded mean, and subtract n δδᵀ for the rest δ."""
        packer = self._create_packer(block, np.round(self._center.renormalize().origin))
        exact_packer = replace(packer, center_low=None, max_norm=UNSCALED)
        exact_packer.add_scatter(block.values, out, self._buffer_pool)
        remainder = np.asarray(packer.center_low) * (1 if self._factor is None else self._factor)
        blas.subtract_outer(out, len(block.values) * remainder, remainder)
