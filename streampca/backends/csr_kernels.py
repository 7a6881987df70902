"""Kernels for the preprocessing steps that visit every stored value of a large CSR block."""

import ctypes

import numpy as np
from llvmlite import ir

from streampca.basics import Array, allocate_aligned
from streampca.blocks.entries import SparseMatrix
from streampca.jit.array_kernels import ArrayArgument, define_kernel, split_for_unrolling
from streampca.jit.ir_builder import DOUBLE, INT64, KernelBuilder

_SUM_LANE_COUNT = 8  # independent accumulators hide the latency of an addition
_HASH_BITS = 8
_HASH_MULTIPLIER = 0x9E3779B97F4A7C15  # 2⁶⁴ / φ, for Knuth's multiplicative hashing


@define_kernel
def _sum_rows(
    builder: KernelBuilder,
    data: ArrayArgument,
    indptr: ArrayArgument,
    out: ArrayArgument,
    row_count: ir.Value,
) -> None:
    with builder.for_range(0, row_count) as row:
        ranges = split_for_unrolling(builder, *indptr.get_range(row), _SUM_LANE_COUNT)
        for start, stop, lane_count in ranges:
            sums = builder.declare(ir.VectorType(DOUBLE, lane_count)(None))
            with builder.for_range(start, stop, lane_count) as k:
                values = data.load_doubles(lane_count, k)
                builder.store(builder.fadd(builder.load(sums), values), sums)
            for lane in range(lane_count):
                out.accumulate(builder.extract_element(builder.load(sums), INT64(lane)), row)


def compute_row_sums(csr: SparseMatrix, values: Array) -> Array:
    """Return the float64 sum of each row of `csr`, with `values` in place of `csr.data`."""
    _sum_rows(values, csr.indptr, out := np.zeros(csr.shape[0]), len(out))
    return out


def _emit_log1p(builder: KernelBuilder, value: ir.Value, table: ArrayArgument) -> ir.Value:
    """Return log(1 + `value`), memoized in a direct-mapped `table` of (value, result) pairs.

    A sample's counts repeat, so nearly every look-up is a hit. A table of zeros is valid.
    """
    bits = builder.bitcast(value, INT64)
    slot = builder.lshr(builder.mul(bits, INT64(_HASH_MULTIPLIER)), INT64(64 - _HASH_BITS))
    key, result = builder.sum_terms((slot, 2)), builder.sum_terms((slot, 2), 1)
    is_miss = builder.icmp_signed("!=", builder.bitcast(table[key], INT64), bits)
    with builder.if_then(is_miss, likely=False):
        address = ctypes.cast(ctypes.pythonapi.log1p, ctypes.c_void_p).value  # Python links libm
        log1p = builder.inttoptr(INT64(address), ir.FunctionType(DOUBLE, [DOUBLE]).as_pointer())
        table[key], table[result] = value, builder.call(log1p, [value])
    return table[result]


@define_kernel
def _apply_log1p(
    builder: KernelBuilder, values: ArrayArgument, table: ArrayArgument, count: ir.Value
) -> None:
    with builder.for_range(0, count) as k:
        values[k] = _emit_log1p(builder, values[k], table)


def apply_log1p(values: Array) -> None:
    """Replace the float64 `values` by log(1 + x), in place."""
    _apply_log1p(values, np.zeros(2 << _HASH_BITS), len(values))


@define_kernel
def _add_log1p_sums(
    builder: KernelBuilder,
    data: ArrayArgument,
    indices: ArrayArgument,
    indptr: ArrayArgument,
    factors: ArrayArgument,
    weights: ArrayArgument,
    table: ArrayArgument,
    out: ArrayArgument,
    row_count: ir.Value,
) -> None:
    with builder.for_range(0, row_count) as row:
        factor, weight = factors[row], builder.broadcast(weights[row], 4)
        with builder.for_range(*indptr.get_range(row)) as k:
            count = builder.fmul(builder.extract_element(data.load_doubles(1, k), INT64(0)), factor)
            logarithm = _emit_log1p(builder, count, table)
            values = builder.concatenate([builder.broadcast(x, 2) for x in (logarithm, count)])
            multipliers = builder.shuffle(values, values.type([1.0] * 4), [4, 1, 4, 3])
            terms = builder.fmul(builder.fmul(weight, values), multipliers)
            out.accumulate(terms, (indices[k], 4))


def compute_log1p_sums(csr: SparseMatrix, factors: Array, weights: Array) -> Array:
    """Return Σᵢ wᵢ (y, y², c, c²) for each column (D×4), with c = fᵢ xᵢⱼ and y = log(1 + c)."""
    out, table = allocate_aligned((csr.shape[1], 4), float), np.zeros(2 << _HASH_BITS)
    factors, weights = (np.ascontiguousarray(each, float) for each in (factors, weights))
    _add_log1p_sums(csr.data, csr.indices, csr.indptr, factors, weights, table, out, len(factors))
    return out
