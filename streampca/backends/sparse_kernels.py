"""Kernels for the products of a CSR or CSC matrix A.

The kernels assume sorted indices that are in range, which every `Source` guarantees. A *major*
index is a row of a CSR matrix or a column of a CSC matrix, and a *minor* index is the other one.
"""

import numpy as np
from llvmlite import ir

from streampca.backends.panel import MAX_PANEL_LENGTH, MAX_SUM_LENGTH
from streampca.basics import (
    ROWS,
    Array,
    allocate_aligned,
    ceil_div,
    get_address,
    get_length,
    split_range,
)
from streampca.blocks.entries import SparseMatrix, replace_values, slice_vectors
from streampca.jit.array_kernels import ArrayArgument, define_kernel, split_for_unrolling
from streampca.jit.ir_builder import CACHE_LINE_BYTES, KernelBuilder

_STRIP_BYTES = 1 << 18  # of the dense operand, so that a strip stays in a core's L2 cache
_SCATTER_BAND_VALUE_COUNT = 1 << 18
_MIN_SUM_LENGTH = 512
_LOW_RANK_LANE_COUNT = 8
_MAX_SWEEP_LINE_COUNT = 7  # cache lines of a dense row, which take 14 of the 16 AVX2 registers
_PREFETCH_DISTANCE = 4  # in runs of consecutive entries
_PREFETCH_BYTES = 256  # of each run


def _prefetch_run(k: ir.Value, *arrays: ArrayArgument) -> None:
    """Prefetch `arrays` from entry `k` on. The processor cannot predict the jumps between runs."""
    for array in arrays:
        for offset in range(0, _PREFETCH_BYTES, CACHE_LINE_BYTES):
            array.builder.prefetch(array.get_address(k), offset)


@define_kernel
def _multiply_strips(
    builder: KernelBuilder,
    data: ArrayArgument,
    indices: ArrayArgument,
    indptr: ArrayArgument,
    cursors: ArrayArgument,
    major: ArrayArgument,
    minor: ArrayArgument,
    major_count: ir.Value,
    minor_count: ir.Value,
    strip_length: ir.Value,
    first_column: ir.Value,
    *,
    width: int,
    column_count: int,
    is_gather: bool,
) -> None:
    """Accumulate `column_count` of the `width` columns of a product, from `first_column`.

    The dense `major` has a row for each major index i, and `minor` for each minor index j. A gather
    computes major[i] += Σⱼ aᵢⱼ minor[j], and a scatter minor[j] += aᵢⱼ major[i], with major[i] in
    registers. `minor` is visited in strips of rows, and `cursors[i]` is the next entry of i.
    """
    lane_count = min(column_count, CACHE_LINE_BYTES // minor.dtype.itemsize)
    columns = [builder.sum_terms(first_column, j) for j in range(0, column_count, lane_count)]
    with (
        builder.for_range(0, minor_count, strip_length) as strip_start,
        builder.for_range(0, major_count) as index,
    ):
        strip_stop = builder.add(strip_start, strip_length)
        next_index = builder.min_int(builder.sum_terms(index, _PREFETCH_DISTANCE), major_count)
        _prefetch_run(cursors[next_index], data, indices)
        row = [major.load_vector(lane_count, (index, width), column) for column in columns]
        # A gather sums each strip from zero, because a long float32 sum loses accuracy.
        totals = [builder.declare(vector.type(None)) for vector in row]
        cursor, stop = builder.declare(cursors[index]), indptr.get_range(index)[1]
        with builder.loop() as continue_if:
            continue_if(builder.icmp_signed("<", k := builder.load(cursor), stop))
            continue_if(builder.icmp_signed("<", minor_index := indices[k], strip_stop))
            value, offset = builder.broadcast(data[k], lane_count), (minor_index, width)
            for column, vector, total in zip(columns, row, totals, strict=True):
                if is_gather:
                    operand = minor.load_vector(lane_count, offset, column)
                    builder.store(builder.multiply_add(value, operand, builder.load(total)), total)
                else:
                    term = builder.fmul(value, vector, flags=["contract"])
                    minor.accumulate(term, offset, column)
            builder.store(builder.sum_terms(k, 1), cursor)
        cursors[index] = builder.load(cursor)
        if is_gather:
            for column, total in zip(columns, totals, strict=True):
                major.accumulate(builder.load(total), (index, width), column)


def _choose_sum_length(result: Array) -> int:
    """Return the length of the sequential sums. Short ones cost little for a small `result`."""
    return min(max(_MIN_SUM_LENGTH, 8 * len(result)), MAX_SUM_LENGTH)


def _multiply_padded(sparse: SparseMatrix, indptr: Array, major: Array, minor: Array) -> None:
    """Run `_multiply_strips` over all columns, for the major indices of `indptr`."""
    is_gather, width = sparse.format == "csr", minor.shape[1]
    line_count = ceil_div(width * minor.itemsize, CACHE_LINE_BYTES)
    sweep_line_count = ceil_div(line_count, ceil_div(line_count, _MAX_SWEEP_LINE_COUNT))
    for columns in split_range(width, sweep_line_count * CACHE_LINE_BYTES // minor.itemsize):
        column_count = get_length(columns)
        # Strips are only faster if each major index has a few values in each strip.
        min_length = 8 * len(major) * len(minor) // max(1, int(indptr[-1] - indptr[0]))
        strip_length = max(_STRIP_BYTES // (column_count * minor.itemsize), min_length)
        if is_gather and len(minor) <= MAX_PANEL_LENGTH:
            strip_length = min(strip_length, _choose_sum_length(major))
        _multiply_strips(
            *(sparse.data, sparse.indices, indptr, indptr.copy()),
            *(major, minor, len(major), len(minor), strip_length, columns.start),
            width=width,
            column_count=column_count,
            is_gather=is_gather,
        )


def _pad_columns(matrix: Array, width: int) -> Array:
    """Return `matrix` as an aligned, writable, row-major array of `width` columns."""
    is_aligned = matrix.shape[1] == width and get_address(matrix) % 64 == 0
    if is_aligned and matrix.flags.c_contiguous and matrix.flags.writeable:
        return matrix
    padded = allocate_aligned((len(matrix), width), matrix.dtype)
    padded[:, : matrix.shape[1]] = matrix
    return padded


def add_product(out: Array, sparse: SparseMatrix, dense: Array) -> None:
    """Compute out += sparse @ dense (SpMM). All three have the same dtype."""
    column_count = dense.shape[1]
    width = column_count + -column_count % (
        8 if column_count <= 8 else CACHE_LINE_BYTES // dense.itemsize
    )
    operand, result = _pad_columns(dense, width), _pad_columns(out, width)
    if sparse.format == "csr":
        _multiply_padded(sparse, sparse.indptr, result, operand)
    elif len(result) <= MAX_SUM_LENGTH and len(operand) > (length := _choose_sum_length(result)):
        for group in split_range(len(operand), length):
            sums = allocate_aligned(result.shape, result.dtype)
            indptr = sparse.indptr[group.start : group.stop + 1]
            _multiply_padded(sparse, indptr, operand[group], sums)
            result += sums
    else:
        _multiply_padded(sparse, sparse.indptr, operand, result)
    if result is not out:
        out[...] = result[:, :column_count]


@define_kernel
def _add_upper_scatter(
    builder: KernelBuilder,
    data: ArrayArgument,
    indices: ArrayArgument,
    indptr: ArrayArgument,
    entries: ArrayArgument,
    rows: ArrayArgument,
    column_pointers: ArrayArgument,
    first: ArrayArgument,
    second: ArrayArgument,
    upper: ArrayArgument,
    size: ir.Value,
    rank: ir.Value,
) -> None:
    """Add each entry times its suffix, itself and the rest of its CSR row, to a row of `upper`.

    `entries`, `rows` and `column_pointers` are the CSC form, so consecutive updates fall in one
    row. Adding that row of `first`ᵀ `second`, both `rank`×`size`, brings it into the cache.
    """
    last_slot = builder.sum_terms(column_pointers[size], -1)
    with builder.for_range(0, size) as column:
        out_row = ArrayArgument(builder, upper.get_address((column, size)), upper.dtype)
        with builder.for_range(0, builder.mul(rank, size), size) as term_start:
            factor = first[builder.add(term_start, column)]
            for start, stop, step in split_for_unrolling(
                builder, column, size, _LOW_RANK_LANE_COUNT
            ):
                with builder.for_range(start, stop, step) as j:
                    vector = second.load_vector(step, term_start, j)
                    out_row.accumulate(builder.fmul(builder.broadcast(factor, step), vector), j)
        with builder.for_range(*column_pointers.get_range(column)) as slot:
            next_slot = builder.min_int(builder.sum_terms(slot, _PREFETCH_DISTANCE), last_slot)
            _prefetch_run(entries[next_slot], data, indices)
            entry, row_stop = entries[slot], indptr.get_range(rows[slot])[1]
            value = data[entry]
            for start, stop, step in split_for_unrolling(builder, entry, row_stop, 4):
                with builder.for_range(start, stop, step) as base:
                    # A row's columns are distinct, so all loads can precede the stores.
                    others = [builder.sum_terms(base, offset) for offset in range(step)]
                    targets = [indices[k] for k in others]
                    sums = [
                        builder.multiply_add(value, data[k], out_row[target])
                        for k, target in zip(others, targets, strict=True)
                    ]
                    for target, total in zip(targets, sums, strict=True):
                        out_row[target] = total


def add_scatter(out: Array, csr: SparseMatrix, first: Array, second: Array) -> None:
    """Add csrᵀ csr (a sparse SYRK) and `first`ᵀ `second` to the lower triangle of `out`.

    `out` is column-major. `first` and `second` have few rows, and their product is symmetric.
    """
    csr.sort_indices()
    factors, rank = [np.ascontiguousarray(each, out.dtype) for each in (first, second)], len(first)
    # The kernel accesses the values in random order, so a band of rows must fit in the cache.
    for rows in split_range(csr.shape[0], _SCATTER_BAND_VALUE_COUNT * csr.shape[0] // csr.nnz):
        band = slice_vectors(csr, ROWS, rows).astype(out.dtype, copy=False)
        order = replace_values(band, np.arange(band.nnz, dtype=band.indptr.dtype)).tocsc()
        arrays = band.data, band.indices, band.indptr, order.data, order.indices, order.indptr
        _add_upper_scatter(*arrays, *factors, out.T, len(out), 0 if rows.start else rank)


@define_kernel
def _add_column_sums(
    builder: KernelBuilder,
    data: ArrayArgument,
    indices: ArrayArgument,
    indptr: ArrayArgument,
    weights: ArrayArgument,
    out: ArrayArgument,
    major_count: ir.Value,
    *,
    is_csr: bool,
) -> None:
    with (
        builder.for_range(0, major_count) as major,
        builder.for_range(*indptr.get_range(major)) as k,
    ):
        row, column = (major, indices[k]) if is_csr else (indices[k], major)
        value = data.load_doubles(1, k)
        weighted = builder.fmul(weights.load_doubles(1, row), value)
        out.accumulate(builder.concatenate([weighted, builder.fmul(weighted, value)]), (column, 2))


def compute_column_sums(matrix: SparseMatrix, weights: Array) -> Array:
    """Return Σᵢ wᵢ xᵢⱼ and Σᵢ wᵢ xᵢⱼ² for each column j, as a 2×D float64 array."""
    out, arrays = np.zeros((matrix.shape[1], 2)), (matrix.data, matrix.indices, matrix.indptr)
    weights, is_csr = np.ascontiguousarray(weights, float), matrix.format == "csr"
    _add_column_sums(*arrays, weights, out, len(matrix.indptr) - 1, is_csr=is_csr)
    return out.T
