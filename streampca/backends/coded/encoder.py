"""The kernel that compares dense values with four levels, and packs their codes."""

import functools

import numpy as np
from llvmlite import ir

from streampca.backends.coded import GROUP_SIZE, LEVEL_COUNT
from streampca.basics import FLOAT32, Array, DType, ceil_div
from streampca.jit.ir_builder import DOUBLE, FLOAT, INT8, INT32, KernelBuilder
from streampca.jit.kernel_cache import get_host_kernel

_LANE_COUNT = 32
_TILE_HEIGHT = 64  # of row-major values, whose codes then fill a cache line of each group
_PACKING_FACTOR = 0x01041040  # it moves the codes in four bytes to the top byte


def _generate_kernel(dtype: DType, lane_count: int, is_row_major: bool) -> KernelBuilder:
    """A vector is `lane_count` adjacent values: of a row if `is_row_major`, or else of a column."""
    builder, size = KernelBuilder(7), dtype.itemsize
    values, stride, row_count, column_count, levels, codes, other_values = builder.function.args
    scalar = (FLOAT if size == 4 else DOUBLE) if dtype.kind == "f" else ir.IntType(8 * size)
    vector, code_vector = ir.VectorType(scalar, lane_count), ir.VectorType(INT8, lane_count)
    level_vectors = [
        builder.broadcast(builder.load_at(scalar, levels, code * size), lane_count)
        for code in range(LEVEL_COUNT)
    ]
    unmatched = builder.declare(level_vectors[0])

    def compare(first: ir.Value, second: ir.Value) -> ir.Value:
        if dtype.kind != "f":
            return builder.icmp_unsigned("==", first, second)
        are_nan = (builder.fcmp_unordered("uno", each, each) for each in (first, second))
        return builder.or_(builder.fcmp_ordered("==", first, second), builder.and_(*are_nan))

    def load_codes(major: ir.Value, minor: ir.Value, shift: int) -> ir.Value:
        loaded = builder.load_at(vector, values, (major, stride), (minor, size))
        matches = [compare(loaded, level) for level in level_vectors]
        is_matched = functools.reduce(builder.or_, matches)
        builder.store(builder.select(is_matched, builder.load(unmatched), loaded), unmatched)
        result = code_vector(None)
        for code in range(1, LEVEL_COUNT):
            result = builder.select(matches[code], code_vector(code << shift), result)
        return result

    if is_row_major:
        words = ir.VectorType(INT32, lane_count // GROUP_SIZE)
        with (
            builder.for_range(0, row_count, _TILE_HEIGHT) as first_row,
            builder.for_range(0, column_count, lane_count) as column,
            builder.for_range(
                first_row, builder.min_int(builder.sum_terms(first_row, _TILE_HEIGHT), row_count)
            ) as row,
        ):
            packed = builder.bitcast(load_codes(row, column, 0), words)
            packed = builder.bitcast(builder.mul(packed, words(_PACKING_FACTOR)), code_vector)
            group = builder.udiv(column, builder.sum_terms(GROUP_SIZE))
            for index in range(words.count):
                byte = builder.extract_element(packed, INT32(GROUP_SIZE * index + 3))
                builder.store_at(byte, codes, (builder.sum_terms(group, index), row_count), row)
    else:
        with (
            builder.for_range(0, column_count, GROUP_SIZE) as column,
            builder.for_range(0, row_count, lane_count) as first_row,
        ):
            # The last vector overlaps the one before it, and the last column completes its group.
            row = builder.min_int(first_row, builder.sum_terms(row_count, -lane_count))
            last, packed = builder.sum_terms(column_count, -1), code_vector(None)
            for index in range(GROUP_SIZE):
                source = builder.min_int(builder.sum_terms(column, index), last)
                packed = builder.or_(packed, load_codes(source, row, 2 * index))
            group = builder.udiv(column, builder.sum_terms(GROUP_SIZE))
            builder.store_at(packed, codes, (group, row_count), row)
    builder.store_at(builder.load(unmatched), other_values)
    return builder


def assign_codes(values: Array, levels: Array) -> tuple[Array, Array]:
    """Return the groups×n codes of the n×d `values` among four `levels`, and a few of the values.

    If any value is not in `levels`, those include such a value, and the codes are invalid.
    """
    dtype = values.dtype.newbyteorder("=") if values.dtype != np.float16 else FLOAT32
    (row_count, column_count), values = values.shape, values.astype(dtype, copy=False)
    codes = np.empty((ceil_div(column_count, GROUP_SIZE), row_count), np.uint8)
    levels, other_values = levels.astype(dtype), np.full((2, _LANE_COUNT), levels[0], dtype)

    def encode(part: Array, out: Array, lane_count: int, is_row_major: bool) -> None:
        kernel = get_host_kernel(_generate_kernel, dtype, lane_count, is_row_major)
        stride = part.strides[not is_row_major]
        kernel(part, stride, *part.shape, levels, out, other_values[int(is_row_major)])

    split = column_count - column_count % _LANE_COUNT if values.strides[1] == dtype.itemsize else 0
    if split:
        encode(values[:, :split], codes, _LANE_COUNT, True)
    if (remainder := values[:, split:]).size:
        remainder = (
            remainder if remainder.strides[0] == dtype.itemsize else np.asfortranarray(remainder)
        )
        lane_count = _LANE_COUNT if row_count >= _LANE_COUNT else 1
        encode(remainder, codes[split // GROUP_SIZE :], lane_count, False)
    return codes, other_values
