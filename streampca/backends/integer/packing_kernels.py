"""Kernels that read a matrix in its stored dtype: one sums moments, and one quantizes to int16.

Both read tiles of `TILE_HEIGHT` rows by `tile_width` columns. A tile that would cross an edge is
moved back to end at it. Per-row and per-column vectors are padded to match, by `pad_to_tiles`.

The packed layout has three levels:

- A *segment* is up to `MAX_SEGMENT_LENGTH` consecutive rows. It has a quantization *step* for each
  column, so that value ≈ integer × step.
- A *strip* is `tile_width` consecutive columns of a segment.
- A strip stores its rows in pairs: an int32 holds one column of two rows, as PMADDWD requires.
"""

from dataclasses import dataclass

import numpy as np
from llvmlite import ir

from streampca.basics import DType
from streampca.jit.instruction_sets import InstructionSet
from streampca.jit.ir_builder import (
    CACHE_LINE_BYTES,
    DOUBLE,
    FLOAT,
    INT32,
    INT64,
    KernelBuilder,
    Term,
)

TILE_HEIGHT = 8
MAX_ROUNDING_NORM = 23
"""An upper bound on what rounding adds to the 2-norm of a segment's column: √512."""
MAX_NORM = 46_000
"""The 2-norm of a segment's column before rounding. As 46,023² < 2³¹, no dot product overflows."""
MAX_VALUE = 32_000.0
_MIN_MAGNITUDE = 1e-28  # 2³¹ times its inverse must not overflow float32
_SQUARABLE_RANGE = 1e-15, 1e15
_MOMENT_BAND_HEIGHT = 4 * TILE_HEIGHT  # with so few rows, memory is read almost sequentially
_PREFETCH_DISTANCE = 32  # in rows, or in columns of a column-major matrix
_FRACTION_BITS = 16
_HASH_MULTIPLIERS = (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35)


@dataclass(frozen=True)
class MemoryLayout:
    dtype: DType
    is_column_major: bool

    @property
    def float_dtype(self) -> DType:
        """float32 if it represents every value of `dtype` exactly, and otherwise float64."""
        return np.result_type(self.dtype, np.float32)


def _to_llvm_type(dtype: DType) -> ir.Type:
    if dtype.kind == "f":
        return {2: ir.HalfType(), 4: FLOAT, 8: DOUBLE}[dtype.itemsize]
    return ir.IntType(8 * dtype.itemsize)


class _TileReader(KernelBuilder):
    """A kernel whose first arguments are a matrix's address, stride, row count and column count."""

    def __init__(self, layout: MemoryLayout, width: int, extra_argument_count: int) -> None:
        super().__init__(4 + extra_argument_count)
        self.layout, self.width = layout, width
        self._address, self._stride, self.row_count, self.column_count = self.function.args[:4]
        self.extra_arguments = self.function.args[4:]

    def get_vector_type(self, element_type: ir.Type) -> ir.Type:
        return ir.VectorType(element_type, self.width)

    def splat(self, element_type: ir.Type, constant: float) -> ir.Value:
        return self.get_vector_type(element_type)([constant] * self.width)

    def convert(self, values: ir.Value, float_type: ir.Type) -> ir.Value:
        """Convert a vector of the stored type, or of a floating-point type, to `float_type`."""
        target = ir.VectorType(float_type, values.type.count)
        if isinstance(values.type.element, ir.IntType):
            return (self.sitofp if self.layout.dtype.kind == "i" else self.uitofp)(values, target)
        return (self.fptrunc if values.type.element == DOUBLE else self.fpext)(values, target)

    def _transpose_8x8(self, rows: list[ir.Value]) -> list[ir.Value]:
        """Transpose eight vectors of eight lanes, in three stages of native AVX shuffles."""
        for distance, low, high in (
            (1, (0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)),
            (2, (0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15)),
            (4, (0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)),
        ):
            rows = [
                self.shuffle(rows[i & ~distance], rows[i | distance], high if i & distance else low)
                for i in range(TILE_HEIGHT)
            ]
        return [rows[i] for i in (0, 2, 1, 3, 4, 6, 5, 7)]

    def load_tile(self, row: ir.Value, column: ir.Value) -> list[ir.Value]:
        """Load the tile at (`row`, `column`): a vector of `layout.float_dtype` for each row."""
        row = self.min_int(row, self.sum_terms(self.row_count, -TILE_HEIGHT))
        column = self.min_int(column, self.sum_terms(self.column_count, -self.width))
        dtype, float_type = self.layout.dtype, _to_llvm_type(self.layout.float_dtype)

        def load(major: ir.Value, count: int, minor: ir.Value, length: int) -> list[ir.Value]:
            corner = self.sum_terms(self._address, (major, self._stride), (minor, dtype.itemsize))
            vector_type = ir.VectorType(_to_llvm_type(dtype), length)
            # The hardware prefetcher cannot follow so many streams.
            for i in range(_PREFETCH_DISTANCE, _PREFETCH_DISTANCE + count):
                for offset in range(0, length * dtype.itemsize, CACHE_LINE_BYTES):
                    self.prefetch(corner, (i, self._stride), offset)
            vectors = (self.load_at(vector_type, corner, (i, self._stride)) for i in range(count))
            return [self.convert(vector, float_type) for vector in vectors]

        if not self.layout.is_column_major:
            return load(row, TILE_HEIGHT, column, self.width)
        columns = load(column, self.width, row, TILE_HEIGHT)
        subtiles = [self._transpose_8x8(columns[i : i + 8]) for i in range(0, self.width, 8)]
        return [self.concatenate(vectors) for vectors in zip(*subtiles, strict=True)]

    def load_row_scalar(
        self, float_type: ir.Type, address: ir.Value, row: ir.Value, offset: int
    ) -> ir.Value:
        """Load entry `row` + `offset` of the per-row vector at `address` into every lane."""
        size = 8 if float_type == DOUBLE else 4
        scalar = self.load_at(float_type, address, (row, size), offset * size)
        return self.broadcast(scalar, self.width)


def generate_moments_kernel(instructions: InstructionSet, layout: MemoryLayout) -> KernelBuilder:
    """Generate sumsⱼ += Σᵢ wᵢ (xᵢⱼ − originⱼ) and squaresⱼ += Σᵢ wᵢ (xᵢⱼ − originⱼ)².

    The extra arguments are the addresses of the float64 vectors origin, w, sums and squares.
    """
    ops = _TileReader(layout, width := instructions.tile_width, 4)
    origins, weights, *outputs = ops.extra_arguments
    doubles = ops.get_vector_type(DOUBLE)
    with (
        ops.for_range(0, ops.row_count, _MOMENT_BAND_HEIGHT) as band_start,
        ops.for_range(0, ops.column_count, width) as column,
    ):
        origin = ops.load_at(doubles, origins, (column, 8))
        sums, squares = (ops.declare(ops.load_at(doubles, out, (column, 8))) for out in outputs)
        band_stop = ops.min_int(ops.sum_terms(band_start, _MOMENT_BAND_HEIGHT), ops.row_count)
        with ops.for_range(band_start, band_stop, TILE_HEIGHT) as row:
            for offset, values in enumerate(ops.load_tile(row, column)):
                deviation = ops.fsub(ops.convert(values, DOUBLE), origin)
                weighted = ops.fmul(deviation, ops.load_row_scalar(DOUBLE, weights, row, offset))
                ops.store(ops.fadd(ops.load(sums), weighted), sums)
                ops.store(ops.multiply_add(weighted, deviation, ops.load(squares)), squares)
        for out, accumulator in zip(outputs, (sums, squares), strict=True):
            ops.store_at(ops.load(accumulator), out, (column, 8))
    return ops


class _Quantizer(_TileReader):
    """The stages of the packing kernel. Each covers one strip of a segment."""

    def __init__(self, layout: MemoryLayout, width: int, *, centers_rows: bool) -> None:
        super().__init__(layout, width, 11)
        self._centers_rows = centers_rows
        *self.center_parts, self.row_factors, self.column_factors = self.extra_arguments[:4]
        self.staging, self.integers, self.steps = self.extra_arguments[4:7]
        self.length, self.start, self.seed, self.max_norm = self.extra_arguments[7:]

    def _load_center(
        self, part: ir.Value, row: ir.Value, offset: int, column: ir.Value
    ) -> ir.Value:
        dtype = self.layout.float_dtype
        if self._centers_rows:
            return self.load_row_scalar(_to_llvm_type(dtype), part, row, offset)
        vector_type = self.get_vector_type(_to_llvm_type(dtype))
        return self.load_at(vector_type, part, (column, dtype.itemsize))

    def stage_strip(self, column: ir.Value) -> ir.Value:
        """Center and scale the strip into float32 `staging`, and return its columns' steps."""
        maxima = self.declare(self.splat(FLOAT, _MIN_MAGNITUDE))
        squares = self.declare(self.splat(FLOAT, 0.0))
        with self.for_range(0, self.length, TILE_HEIGHT) as local_row:
            row = self.sum_terms(self.start, local_row)
            for offset, values in enumerate(self.load_tile(row, column)):
                for part in self.center_parts:
                    values = self.fsub(values, self._load_center(part, row, offset, column))
                factor = self.load_row_scalar(FLOAT, self.row_factors, row, offset)
                values = self.fmul(self.convert(values, FLOAT), factor)
                self.store_at(values, *self._locate_staged(local_row, offset))
                magnitudes = self.call_intrinsic(f"llvm.fabs.v{self.width}f32", values.type, values)
                self.store(self.max_float(self.load(maxima), magnitudes), maxima)
                self.store(self.multiply_add(values, values, self.load(squares)), squares)
        return self._compute_steps(self.load(maxima), self.load(squares))

    def _locate_staged(self, row: ir.Value, offset: int) -> tuple[Term, ...]:
        return self.staging, (row, 4 * self.width), offset * 4 * self.width

    def _compute_steps(self, maxima: ir.Value, squares: ir.Value) -> ir.Value:
        """Return max(‖x‖₂ / max_norm, ‖x‖∞ / MAX_VALUE) for each column x.

        If `squares` may have left float32's range, √length · ‖x‖∞ replaces ‖x‖₂.
        """
        low, high = (self.splat(FLOAT, each) for each in _SQUARABLE_RANGE)
        is_in_range = self.and_(
            self.fcmp_ordered(">", maxima, low), self.fcmp_ordered("<", maxima, high)
        )
        count, max_norm = (
            self.broadcast(self.sitofp(each, FLOAT), self.width)
            for each in (self.length, self.max_norm)
        )
        ratios = self.select(is_in_range, self.fdiv(squares, self.fmul(maxima, maxima)), count)
        ratios = self.call_intrinsic(f"llvm.sqrt.v{self.width}f32", ratios.type, ratios)
        ratios = self.max_float(self.fdiv(ratios, max_norm), self.splat(FLOAT, 1 / MAX_VALUE))
        is_unscaled = self.icmp_signed("==", self.max_norm, INT64(0))
        return self.select(is_unscaled, self.splat(FLOAT, 1.0), self.fmul(maxima, ratios))

    def _hash(self, words: ir.Value) -> ir.Value:
        for multiplier in _HASH_MULTIPLIERS:
            words = self.mul(words, self.splat(INT32, multiplier))
            words = self.xor(words, self.lshr(words, self.splat(INT32, 15)))
        return words

    def quantize_strip(self, column: ir.Value, steps: ir.Value, out: ir.Value) -> None:
        """Write ⌊x / step + u⌋ for each staged x to `out`, in 16.16 fixed-point arithmetic.

        This is stochastic rounding, which is unbiased. The dither u in [0, 1) is a quadratic in the
        row index, modulo 1, whose coefficients are hashes of the seed, `start` and the column.
        """
        words, shift = self.get_vector_type(INT32), self.splat(INT32, _FRACTION_BITS)
        segment_seed, first_column = (
            self.broadcast(self.trunc(index, INT32), self.width)
            for index in (self.sum_terms(self.seed, self.start), column)
        )
        segment_hash, lanes = self._hash(segment_seed), words(list(range(self.width)))
        phase = self._hash(self.add(segment_hash, self.add(first_column, lanes)))
        initial_slope = self._hash(self.not_(phase))
        curvature = self._hash(initial_slope)
        slope, dither = self.declare(initial_slope), self.declare(phase)
        scales = self.fdiv(self.splat(FLOAT, 2.0**_FRACTION_BITS), steps)
        with self.for_range(0, self.length, 2) as row:
            pair = []
            for offset in range(2):
                scaled = self.fmul(
                    self.load_at(scales.type, *self._locate_staged(row, offset)), scales
                )
                self.store(self.add(self.load(slope), curvature), slope)
                self.store(self.add(self.load(dither), self.load(slope)), dither)
                fixed_point = self.fptosi(scaled, words)
                pair.append(self.add(fixed_point, self.lshr(self.load(dither), shift)))
            high_half = self.and_(pair[1], self.splat(INT32, -1 << _FRACTION_BITS))
            packed_pair = self.or_(self.lshr(pair[0], shift), high_half)
            self.store_at(packed_pair, out, (row, 2 * self.width))


def generate_packing_kernel(
    instructions: InstructionSet, layout: MemoryLayout, centers_rows: bool
) -> KernelBuilder:
    """Generate a kernel that quantizes a segment of (x − center_high − center_low) × row_factors.

    The centers have an entry for each row if `centers_rows`, and otherwise for each column.

    The extra arguments are the addresses of center_high, center_low, the float32 row_factors, the
    float64 column_factors that multiply the steps, a staging buffer for one strip, and the
    segment's integers and steps. Then come its padded length, its first row, the seed and max_norm.
    With max_norm = 0, every step is 1 before its factor.
    """
    ops = _Quantizer(layout, width := instructions.tile_width, centers_rows=centers_rows)
    length, doubles = ops.length, ops.get_vector_type(DOUBLE)
    with ops.for_range(0, ops.column_count, width) as column:
        steps = ops.stage_strip(column)
        ops.quantize_strip(column, steps, ops.sum_terms(ops.integers, (column, length, 2)))
        factors = ops.load_at(doubles, ops.column_factors, (column, 8))
        ops.store_at(ops.fmul(ops.fpext(steps, doubles), factors), ops.steps, (column, 8))
    return ops
