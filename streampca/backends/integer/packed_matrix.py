"""A matrix quantized to int16, and its products. `packing_kernels` describes the layout."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from streampca.backends.integer.kernel_calls import (
    BatchArgument,
    KernelCall,
    allocate_aligned_bytes,
    describe_matrix,
    get_kernel,
    pad_to_tiles,
    run_batch,
    unpad_from_tiles,
)
from streampca.backends.integer.packing_kernels import (
    MAX_NORM,
    MAX_ROUNDING_NORM,
    TILE_HEIGHT,
    generate_packing_kernel,
)
from streampca.backends.integer.product_kernels import (
    KernelGenerator,
    generate_product_kernel,
    generate_row_norm_kernel,
    generate_transposed_product_kernel,
)
from streampca.basics import FLOAT32, Array, BufferPool, ceil_div
from streampca.jit.instruction_sets import MAX_SEGMENT_LENGTH, InstructionSet
from streampca.jit.ir_builder import Kernel

# Added to the seed of P, so that the operands of PQ and PᵀY are dithered independently of P.
_PRODUCT_SEED_OFFSET, _TRANSPOSED_PRODUCT_SEED_OFFSET = 0x4000_0001, 0x8000_0003
_MAX_SUM = 0.9999 * 2**31  # the margin covers the float32 rounding of the row norms
_MAX_OPERAND_NORM = 1 << 20
UNSCALED = 0
"""The `max_norm` that selects a step of 1, for values that are integers already."""


class _PackingCall(NamedTuple):
    """The packing kernel and its arguments."""

    kernel: Kernel
    values: Array
    stride: int
    row_count: int
    column_count: int
    center_high: Array
    center_low: Array
    row_factors: Array | BatchArgument
    column_factors: Array
    staging: Array
    integers: BatchArgument
    steps: BatchArgument
    length: BatchArgument
    start: BatchArgument
    seed: int | BatchArgument
    max_norm: int | BatchArgument


@dataclass(frozen=True, kw_only=True)
class Packer:
    """Quantizes (x − center_high − center_low) × row_factors × column_factors."""

    instructions: InstructionSet
    seed: int
    center_high: Array | None = None
    center_low: Array | None = None
    centers_rows: bool = False
    """Whether the centers have an entry for each row. Otherwise they have one for each column."""
    row_factors: Array | None = None
    column_factors: Array | None = None
    segment_length: int = MAX_SEGMENT_LENGTH
    balances_segments: bool = False
    """Whether to shorten `segment_length` as far as the number of segments allows."""
    max_norm: int = MAX_NORM
    """The maximum 2-norm of a column's integers within a segment."""

    def create_call(
        self, values: Array, buffer_pool: BufferPool | None, buffer_name: str, *, is_transient: bool
    ) -> tuple[PackedMatrix, _PackingCall]:
        """Return an empty packed matrix, and the call that fills each segment from `values`.

        If `is_transient`, all segments share one buffer, so each must be used before the next.
        """
        (row_count, column_count), width = values.shape, self.instructions.tile_width
        layout, matrix_arguments = describe_matrix(values)
        segment_length = self.segment_length
        if self.balances_segments:
            segment_count = ceil_div(row_count, segment_length)
            segment_length = TILE_HEIGHT * ceil_div(row_count, TILE_HEIGHT * segment_count)
        size, tile_size = (row_count, TILE_HEIGHT) if self.centers_rows else (column_count, width)
        high, low = (
            pad_to_tiles(_fill_none(part, size, 0), tile_size, layout.float_dtype, repeats=True)
            for part in (self.center_high, self.center_low)
        )
        row_factors = _fill_none(self.row_factors, row_count, 1)
        row_factors = pad_to_tiles(row_factors, TILE_HEIGHT, FLOAT32, repeats=False)
        column_factors = _fill_none(self.column_factors, column_count, 1)
        column_factors = pad_to_tiles(column_factors, width, float, repeats=False)
        starts, padded_width = np.arange(0, row_count, segment_length), len(column_factors)
        byte_count = 2 * padded_width * (segment_length if is_transient else len(row_factors))
        packed = PackedMatrix(
            Packer(instructions=self.instructions, seed=self.seed, segment_length=segment_length),
            (row_count, column_count),
            allocate_aligned_bytes(buffer_pool, buffer_name, byte_count),
            np.empty((len(starts), padded_width)),
            is_transient,
        )
        staging = allocate_aligned_bytes(buffer_pool, "staged strip", 4 * segment_length * width)
        kernel = get_kernel(self.instructions, generate_packing_kernel, layout, self.centers_rows)
        inputs = *matrix_arguments, high, low, row_factors, column_factors, staging
        segment = *packed.describe_segments()[:3], BatchArgument(starts)
        return packed, _PackingCall(kernel, *inputs, *segment, self.seed, self.max_norm)

    def pack(self, values: Array, buffer_pool: BufferPool | None) -> PackedMatrix:
        """Return `values`, quantized. Without a `buffer_pool`, the result owns its memory."""
        packed, call = self.create_call(values, buffer_pool, "packed", is_transient=False)
        packed.run_calls(call)
        return packed

    def add_scatter(self, values: Array, out: Array, buffer_pool: BufferPool | None) -> Array:
        """Add the scatter matrix of the quantized `values` to `out`, and return `max_steps`."""
        packed, call = self.create_call(values, buffer_pool, "packed", is_transient=True)
        packed.add_scatter(out, call)
        return packed.max_steps


def _fill_none(vector: Array | None, size: int, default: float) -> Array:
    return np.full(size, default, float) if vector is None else vector


def _pad_columns(matrix: Array, tile_width: int) -> Array:
    """Return `matrix` with zero columns appended, up to a multiple of `tile_width`."""
    padding = -matrix.shape[1] % tile_width
    return np.pad(matrix, ((0, 0), (0, padding))) if padding else matrix


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    """The N×D matrix P, with P[i, j] = integers[i, j] × steps[segment of i, j]."""

    operand_packer: Packer
    """Packs another matrix of N rows in the same segments."""
    shape: tuple[int, int]
    integers: Array
    """The bytes of the packed layout."""
    steps: Array
    """Of shape (segments, padded D), in float64."""
    is_transient: bool
    """Whether `integers` holds only the current segment."""

    @property
    def _padded_height(self) -> int:
        return TILE_HEIGHT * ceil_div(self.shape[0], TILE_HEIGHT)

    def describe_segments(self) -> tuple[BatchArgument, BatchArgument, BatchArgument, int]:
        """Return the kernel arguments of each segment: integers, steps, length and column count."""
        indices, length = np.arange(len(self.steps)), self.operand_packer.segment_length
        stride = 0 if self.is_transient else 2 * length * self.steps.shape[1]
        return (
            BatchArgument(indices * stride, self.integers),
            BatchArgument.locate_rows(self.steps, indices),
            BatchArgument(np.minimum(length, self._padded_height - indices * length)),
            self.shape[1],
        )

    def _create_call(
        self, generate: KernelGenerator, *arguments: BatchArgument | Array | int
    ) -> KernelCall:
        kernel = get_kernel(self.operand_packer.instructions, generate)
        return kernel, *self.describe_segments(), *arguments

    def run_calls(self, *calls: KernelCall) -> None:
        """Run `calls` on each segment in turn."""
        run_batch((len(self.steps),), *calls)

    @property
    def max_steps(self) -> Array:
        """Each column's largest step, of shape (D,)."""
        tile_width = self.operand_packer.instructions.tile_width
        return unpad_from_tiles(np.abs(self.steps).max(axis=0), self.shape[1], tile_width)

    def add_scatter(self, out: Array, *packing_calls: KernelCall) -> None:
        """Add PᵀP to the lower triangle of the column-major float64 `out`."""
        call = self._create_call(generate_transposed_product_kernel, *self.describe_segments(), out)
        self.run_calls(*packing_calls, call)

    @cached_property
    def max_operand_norms(self) -> Array:
        """For each segment, the largest `max_norm` of Q for which no int32 sum of PQ overflows."""
        row_squares = np.empty(len(self.steps), FLOAT32)
        out = BatchArgument.locate_rows(row_squares, np.arange(len(row_squares)))
        self.run_calls(self._create_call(generate_row_norm_kernel, out))
        norms: Array = _MAX_SUM / np.sqrt(row_squares, dtype=float) - MAX_ROUNDING_NORM
        return norms.clip(max=_MAX_OPERAND_NORM)

    def multiply(self, matrix: Array, buffer_pool: BufferPool) -> Array:
        """Return P @ matrix in float64. Each segment packs diag(its steps) @ matrix anew."""
        packer, padded_width = self.operand_packer, self.steps.shape[1]
        segment_length, tile_width = packer.segment_length, packer.instructions.tile_width
        operand = _pad_columns(matrix, tile_width)
        if len(operand) < padded_width:
            operand = pad_to_tiles(operand, tile_width, FLOAT32, repeats=True)
        out = np.zeros((self._padded_height, operand.shape[1]))
        staging_bytes = 2 * TILE_HEIGHT * MAX_SEGMENT_LENGTH
        staging = allocate_aligned_bytes(buffer_pool, "staged rows", staging_bytes)
        kernel = get_kernel(packer.instructions, generate_product_kernel)
        # Row factors of at most 1 keep the operand's squares within the range of float32.
        unit = np.abs(self.steps).max() or 1.0
        row_factors = (self.steps / unit).astype(FLOAT32)
        packer = replace(
            packer,
            segment_length=MAX_SEGMENT_LENGTH,
            column_factors=np.full(operand.shape[1], unit),
        )
        packed, packing_call = packer.create_call(
            operand, buffer_pool, "operand", is_transient=True
        )
        # The batch has a row for each segment of P, and a column for each segment of the operand.
        starts = np.arange(0, len(out), segment_length)[:, None]
        packing_call = packing_call._replace(
            row_factors=BatchArgument.locate_rows(row_factors, starts // segment_length),
            # The kernel adds a row index to the seed, so the segments' seeds are spaced apart.
            seed=BatchArgument((packer.seed + starts + _PRODUCT_SEED_OFFSET) * MAX_SEGMENT_LENGTH),
            max_norm=BatchArgument(self.max_operand_norms.astype(int)[:, None]),
        )
        segments = (
            BatchArgument(each.values[:, None], each.base) for each in self.describe_segments()[:3]
        )
        outputs = packing_call.start, BatchArgument.locate_rows(out, starts), staging
        run_batch(
            (len(starts), len(packed.steps)),
            packing_call,
            (kernel, *segments, self.shape[1], *packed.describe_segments(), *outputs),
        )
        return unpad_from_tiles(out, self.shape[0], TILE_HEIGHT)[:, : matrix.shape[1]]

    def add_transposed_product(self, matrix: Array, out: Array, buffer_pool: BufferPool) -> Array:
        """Add Pᵀ @ matrix to the column-major float64 `out`, and return `matrix`'s `max_steps`."""
        packer = self.operand_packer
        operand = _pad_columns(matrix, packer.instructions.tile_width)
        packer = replace(packer, seed=packer.seed + _TRANSPOSED_PRODUCT_SEED_OFFSET)
        packed, call = packer.create_call(operand, buffer_pool, "operand", is_transient=True)
        width = operand.shape[1]
        padded_out = out if operand is matrix else np.zeros((len(out), width), order="F")
        arguments = *packed.describe_segments(), padded_out
        self.run_calls(call, self._create_call(generate_transposed_product_kernel, *arguments))
        if padded_out is not out:
            out += padded_out[:, : out.shape[1]]
        return packed.max_steps[: out.shape[1]]
