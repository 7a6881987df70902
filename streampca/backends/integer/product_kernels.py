"""Kernels for the products of one segment of a packed int16 matrix P (see `packing_kernels`).

A segment's products are summed exactly in int32, multiplied by the quantization steps, and
accumulated in float64.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from llvmlite import ir

from streampca.backends.integer.packing_kernels import TILE_HEIGHT
from streampca.basics import ceil_div
from streampca.jit.instruction_sets import MAX_SEGMENT_LENGTH, InstructionSet
from streampca.jit.ir_builder import (
    CACHE_LINE_BYTES,
    DOUBLE,
    FLOAT,
    INT16,
    INT32,
    INT64,
    KernelBuilder,
    Term,
)

type KernelGenerator = Callable[..., KernelBuilder]

_BAND_WIDTH = 256  # two bands of a segment stay in a core's L2 cache
_UNROLLED_PAIR_COUNT = 2
_PREFETCHED_PAIR_COUNT = 8
_PREFETCHING_ROW_COUNT = 384  # a tile's output is prefetched during the products of these rows


class _Strip(NamedTuple):
    integers: ir.Value
    steps: ir.Value
    index: ir.Value
    """Of its first column, without padding. The last strip overlaps the one before it."""


class _ProductBuilder(KernelBuilder):
    """A kernel whose first arguments are a segment's integers, steps, length and column count."""

    def __init__(self, instructions: InstructionSet, extra_argument_count: int) -> None:
        super().__init__(4 + extra_argument_count)
        self.instructions, self.width = instructions, instructions.tile_width
        self.pair_type, self.pair_bytes = ir.VectorType(INT32, self.width), 4 * self.width
        self.doubles = ir.VectorType(DOUBLE, self.width)
        self.segment, self.extra_arguments = self.function.args[:4], self.function.args[4:]
        self.integers, _, self.length, column_count = self.segment
        self.padded_width = self.pad_width(column_count)

    def is_symmetric(self) -> ir.Value:
        """Emit a test of whether the first extra argument, the other operand, is P too."""
        return self.icmp_signed("==", self.extra_arguments[0], self.integers)

    def pad_width(self, column_count: ir.Value) -> ir.Value:
        return self.and_(self.sum_terms(column_count, self.width - 1), INT64(-self.width))

    def get_strip(self, column: ir.Value, segment: list[ir.Value] | None = None) -> _Strip:
        """Return the strip at the padded `column` of P's segment, or of another `segment`."""
        integers, steps, length, column_count = segment or self.segment
        return _Strip(
            self.sum_terms(integers, (column, length, 2)),
            self.sum_terms(steps, (column, 8)),
            self.min_int(column, self.sum_terms(column_count, -self.width)),
        )

    def iter_strip_groups(self, start: ir.Value, stop: ir.Value) -> Iterator[list[_Strip]]:
        """Emit loops over P's strips from column `start` to `stop`, and yield in each body.

        The first loop takes as many strips at once as the microkernel can, and the second the rest.
        """
        for count in sorted({self.instructions.strip_count, 1}, reverse=True):
            end = self.sub(stop, self.urem(self.sub(stop, start), INT64(count * self.width)))
            with self.for_range(start, end, count * self.width) as column:
                yield [self.get_strip(self.sum_terms(column, k * self.width)) for k in range(count)]
            start = end

    def multiply_pairs(self, first: ir.Value, second: ir.Value) -> ir.Value:
        """Emit PMADDWD: a₀b₀ + a₁b₁ in each lane. With VNNI, LLVM fuses it with the next add."""
        is_avx512 = "avx512bw" in self.instructions.features
        name, lane_count = ("avx512.pmaddw.d.512", 16) if is_avx512 else ("avx2.pmadd.wd", 8)
        result_type, results = ir.VectorType(INT32, lane_count), []
        for start in range(0, first.type.count, lane_count):
            words = (self.shuffle(v, v, range(start, start + lane_count)) for v in (first, second))
            operands = (self.bitcast(v, ir.VectorType(INT16, 2 * lane_count)) for v in words)
            results.append(self.call_intrinsic(f"llvm.x86.{name}", result_type, *operands))
        return self.concatenate(results)

    def compute_dot_products(
        self,
        strips: list[_Strip],
        length: ir.Value,
        output_count: int,
        load_pair: Callable[[ir.Value, int, int], ir.Value],
    ) -> ir.Value:
        """Emit the microkernel: the int32 vector Σₖ bₖ × strip[k, :], for each output and strip.

        The sum is over the `length` rows of each strip. `load_pair(row, pair, output)` loads that
        output's coefficients bₖ and bₖ₊₁ as one int32, where k = row + 2 × pair. Return the address
        of the vectors, in the order of the outputs and then of the strips.
        """
        sums = [[self.declare(self.pair_type(None)) for _ in strips] for _ in range(output_count)]
        with self.for_range(0, length, 2 * _UNROLLED_PAIR_COUNT) as row:
            for pair in range(_UNROLLED_PAIR_COUNT):
                offset = (row, self.pair_bytes // 2), pair * self.pair_bytes
                vectors = [self.load_at(self.pair_type, each.integers, *offset) for each in strips]
                for output, totals in enumerate(sums):
                    coefficients = self.broadcast(load_pair(row, pair, output), self.width)
                    for vector, total in zip(vectors, totals, strict=True):
                        products = self.multiply_pairs(coefficients, vector)
                        self.store(self.add(self.load(total), products), total)
        # From memory, a loop can accumulate them, which compiles three times as fast.
        with self.goto_entry_block():
            buffer = self.ptrtoint(self.alloca(self.pair_type, output_count * len(strips)), INT64)
        for index, total in enumerate(itertools.chain.from_iterable(sums)):
            self.store_at(self.load(total), buffer, index * self.pair_bytes)
        return buffer

    def accumulate(self, sums: ir.Value, steps: ir.Value, *address: Term) -> None:
        """Add the int32 vector at `sums`, times `steps`, to the float64 vector at `address`."""
        widened = self.sitofp(self.load_at(self.pair_type, sums), self.doubles)
        total = self.multiply_add(widened, steps, self.load_at(self.doubles, *address))
        self.store_at(total, *address)

    def add_tiles(self, left: list[_Strip], right: _Strip, out: ir.Value) -> None:
        """Add stripᵀ @ `right` to the column-major float64 `out`, for each strip of P in `left`."""
        start = 0
        for size, groups in itertools.groupby(self.instructions.get_group_sizes(len(left))):
            stop = start + size * len(list(groups))
            with self.for_range(start, stop, size) as first:
                self._add_column_group(left, right, first, size, out)
            start = stop

    def _add_column_group(
        self, left: list[_Strip], right: _Strip, first: ir.Value, count: int, out: ir.Value
    ) -> None:
        """Emit `add_tiles` for `count` columns of `right`, from its column `first`."""
        coefficients, height = self.sum_terms(right.integers, (first, 4)), self.segment[3]
        # A thin product uses `left` once, so each group prefetches a fraction of the next strips.
        distance = self.sum_terms((self.sum_terms(first, self.width), self.length, 2 * len(left)))
        next_strips = self.add(
            left[0].integers, self.select(self.is_symmetric(), INT64(0), distance)
        )
        corner = self.sum_terms(out, (self.add(right.index, first), height, 8))
        column_bytes = 8 * self.width * len(left)

        def load_pair(row: ir.Value, pair: int, column: int) -> ir.Value:
            address = coefficients, (row, self.pair_bytes // 2), pair * self.pair_bytes + 4 * column
            if column == 0:  # the hardware does not prefetch for a stride of two cache lines
                self.prefetch(*address, _PREFETCHED_PAIR_COUNT * self.pair_bytes, level=1)
                self.prefetch(next_strips, (row, CACHE_LINE_BYTES // 2), pair * CACHE_LINE_BYTES)
            if column == pair == 1:  # the output too, gradually, so that no load waits
                offset = self.sum_terms(
                    (row, ceil_div(count * column_bytes, _PREFETCHING_ROW_COUNT))
                )
                out_column = self.udiv(offset, INT64(column_bytes))
                offset = self.urem(offset, INT64(column_bytes))
                self.prefetch(corner, (out_column, height, 8), (left[0].index, 8), offset)
            return self.load_at(INT32, *address)

        products = self.compute_dot_products(left, self.length, count, load_pair)
        with self.for_range(0, count) as column:
            step = self.load_at(DOUBLE, right.steps, (first, 8), (column, 8))
            for index, strip in enumerate(left):
                row_steps = self.load_at(self.doubles, strip.steps)
                scales = self.fmul(row_steps, self.broadcast(step, self.width))
                offset = (column, len(left) * self.pair_bytes), index * self.pair_bytes
                address = corner, (column, height, 8), (strip.index, 8)
                self.accumulate(self.sum_terms(products, *offset), scales, *address)


def generate_transposed_product_kernel(instructions: InstructionSet) -> KernelBuilder:
    """Generate out += PᵀY for the column-major D×K `out`.

    The extra arguments are those of the same segment of the packed Y, and the address of `out`. If
    Y is P itself, only the tiles of the lower triangle are computed (SYRK).
    """
    ops = _ProductBuilder(instructions, 5)
    *operand, out = ops.extra_arguments
    is_symmetric = ops.zext(ops.is_symmetric(), INT64)
    height, width = ops.padded_width, ops.pad_width(operand[3])
    with (
        ops.for_range(0, width, _BAND_WIDTH) as first_column,
        ops.for_range(ops.mul(is_symmetric, first_column), height, _BAND_WIDTH) as first_row,
    ):
        row_stop = ops.min_int(ops.sum_terms(first_row, _BAND_WIDTH), height)
        column_stop = ops.min_int(ops.sum_terms(first_column, _BAND_WIDTH), width)
        with ops.for_range(first_column, column_stop, ops.width) as column:
            row_start = ops.max_int(first_row, ops.mul(is_symmetric, column))
            for left in ops.iter_strip_groups(row_start, row_stop):
                ops.add_tiles(left, ops.get_strip(column, operand), out)
    return ops


def generate_product_kernel(instructions: InstructionSet) -> KernelBuilder:
    """Generate out += PQ for the columns of P that match one segment of the packed D×K Q.

    P's steps are folded into Q, and K is a multiple of the tile width. The extra arguments are
    those of Q's segment, its first row, and the addresses of the row-major `out` and of a staging
    buffer for `TILE_HEIGHT` rows.
    """
    ops, width = _ProductBuilder(instructions, 7), instructions.tile_width
    *operand, start, out, staging = ops.extra_arguments
    depth, out_width = operand[2:]
    shorts, staged_pair_bytes = ir.VectorType(INT16, 2 * width), 4 * MAX_SEGMENT_LENGTH
    # A packed int32 holds two rows of one column, but this sum needs two columns of one row.
    transpose_2x2 = [first + offset for first in range(0, 2 * width, 4) for offset in (0, 2, 1, 3)]
    group_size = instructions.lane_count // 2  # the accumulators fill half of the registers

    def load_pair(column: ir.Value, pair: int, row: int) -> ir.Value:
        if row == pair == 0:  # a line of a later tile, between products so that no load waits
            strip_column = ops.and_(column, INT64(-width))
            line = ops.sub(column, strip_column), 2 * TILE_HEIGHT
            ops.prefetch(first_tile, (strip_column, ops.length, 2), line, 4 * TILE_HEIGHT * width)
        offset = row // 2 * staged_pair_bytes + 8 * pair + row % 2 * 4
        return ops.load_at(INT32, staging, (group, staged_pair_bytes // 2), (column, 4), offset)

    with ops.for_range(0, ops.length, TILE_HEIGHT) as tile_row:
        first_tile = ops.sum_terms(ops.get_strip(start).integers, (tile_row, 2 * width))
        with ops.for_range(0, depth, width) as column:
            for pair in range(TILE_HEIGHT // 2):
                rows = ops.load_at(
                    shorts, first_tile, (column, ops.length, 2), pair * ops.pair_bytes
                )
                transposed = ops.shuffle(rows, rows, transpose_2x2)
                ops.store_at(transposed, staging, (column, 4), pair * staged_pair_bytes)
        with (
            ops.for_range(0, out_width, width) as j,
            ops.for_range(0, TILE_HEIGHT, group_size) as group,
        ):
            strip = ops.get_strip(j, operand)
            products = ops.compute_dot_products([strip], depth, group_size, load_pair)
            steps = ops.load_at(ops.doubles, strip.steps)
            with ops.for_range(0, group_size) as row:
                sums = ops.sum_terms(products, (row, ops.pair_bytes))
                i = ops.sum_terms(tile_row, group, row)
                ops.accumulate(sums, steps, out, (i, out_width, 8), (j, 8))
    return ops


def generate_row_norm_kernel(instructions: InstructionSet) -> KernelBuilder:
    """Generate a kernel that bounds the squared row norms of a segment's integers.

    The bound is the largest sum of squares of a pair of rows over `MAX_SEGMENT_LENGTH` columns. By
    Cauchy–Schwarz it bounds the int32 sums of PQ. The extra argument is the address of the float32
    output.
    """
    ops, width = _ProductBuilder(instructions, 1), instructions.tile_width
    floats, reduce_add = ir.VectorType(FLOAT, width), f"llvm.vector.reduce.fadd.v{width}f32"
    maximum = ops.declare(FLOAT(1.0))
    with (
        ops.for_range(0, ops.padded_width, MAX_SEGMENT_LENGTH) as first_column,
        ops.for_range(0, ops.length, TILE_HEIGHT) as row,
    ):
        accumulators = [ops.declare(floats(None)) for _ in range(TILE_HEIGHT // 2)]
        stop = ops.min_int(ops.sum_terms(first_column, MAX_SEGMENT_LENGTH), ops.padded_width)
        with ops.for_range(first_column, stop, width) as column:
            tile = ops.sum_terms(ops.get_strip(column).integers, (row, 2 * width))
            for pair, accumulator in enumerate(accumulators):
                words = ops.load_at(ops.pair_type, tile, pair * ops.pair_bytes)
                squares = ops.sitofp(ops.multiply_pairs(words, words), floats)
                ops.store(ops.fadd(ops.load(accumulator), squares), accumulator)
        for accumulator in accumulators:
            total = ops.call_intrinsic(reduce_add, FLOAT, FLOAT(0.0), ops.load(accumulator))
            total.fastmath.add("reassoc")
            ops.store(ops.max_float(ops.load(maximum), total), maximum)
    ops.store_at(ops.load(maximum), *ops.extra_arguments)
    return ops
