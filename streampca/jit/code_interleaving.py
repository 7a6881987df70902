"""Regroup 2-bit codes that are packed along rows, so that each byte holds one code of four rows."""

import numpy as np
from llvmlite import ir

from streampca.basics import Array, ceil_div
from streampca.jit.array_kernels import ArrayArgument, define_kernel, split_for_unrolling
from streampca.jit.ir_builder import INT32, INT64, KernelBuilder

_CODES_PER_BYTE = 4
_LANE_COUNT = 16
_SWAPS = (6, 0x00CC00CC), (12, 0x0000F0F0)  # the shift and mask of each step of a 4×4 transposition


@define_kernel
def _transpose_codes(
    builder: KernelBuilder,
    packed: ArrayArgument,
    out: ArrayArgument,
    row_count: ir.Value,
    byte_count: ir.Value,
) -> None:
    last_row = builder.sum_terms(row_count, -1)
    with builder.for_range(0, row_count, _CODES_PER_BYTE) as first_row:
        rows = [builder.sum_terms(first_row, index) for index in range(_CODES_PER_BYTE)]
        starts = [builder.mul(builder.min_int(row, last_row), byte_count) for row in rows]
        for start, stop, step in split_for_unrolling(builder, INT64(0), byte_count, _LANE_COUNT):
            vector = ir.VectorType(INT32, step)
            with builder.for_range(start, stop, step) as offset:
                words = vector(None)
                for index, (row, row_start) in enumerate(zip(rows, starts, strict=True)):
                    codes = builder.zext(packed.load_vector(step, row_start, offset), vector)
                    is_row = builder.icmp_signed("<", row, row_count)
                    codes = builder.select(is_row, codes, vector(None))
                    words = builder.or_(words, builder.shl(codes, vector(8 * index)))
                for shift, mask in _SWAPS:
                    differences = builder.xor(builder.lshr(words, vector(shift)), words)
                    swapped = builder.and_(differences, vector(mask))
                    swapped = builder.or_(swapped, builder.shl(swapped, vector(shift)))
                    words = builder.xor(words, swapped)
                builder.store_at(words, out.get_address(starts[0], (offset, _CODES_PER_BYTE)))


def interleave_codes(packed: Array) -> Array:
    """Return a row for each four rows of the bytes `packed`, with a byte for each of their codes.

    Its bits 2p and 2p + 1 are from row p of the four. Rows beyond the last count as zeros.
    """
    row_count, byte_count = packed.shape
    out = np.empty((ceil_div(row_count, _CODES_PER_BYTE), _CODES_PER_BYTE * byte_count), np.uint8)
    _transpose_codes(packed, out, row_count, byte_count)
    return out
