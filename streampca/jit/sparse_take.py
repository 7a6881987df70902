"""Take rows and columns of a CSR block in one compiled loop, where SciPy needs three."""

import numpy as np
import scipy.sparse
from llvmlite import ir

from streampca.basics import Array
from streampca.jit.array_kernels import ArrayArgument, define_kernel
from streampca.jit.ir_builder import INT64, KernelBuilder

_WORD_BITS = 64
_MAX_WORDS_PER_VALUE = 8  # in sparser rows, sorting is faster than scanning the bitmap


@define_kernel
def _renumber_columns(
    builder: KernelBuilder,
    data: ArrayArgument,
    indices: ArrayArgument,
    starts: ArrayArgument,
    stops: ArrayArgument,
    out_data: ArrayArgument,
    out_indices: ArrayArgument,
    out_indptr: ArrayArgument,
    new_columns: ArrayArgument,
    row_count: ir.Value,
) -> None:
    counter = builder.declare(INT64(0))
    with builder.for_range(0, row_count) as row:
        with builder.for_range(starts[row], stops[row]) as k:
            # Branch-free: every entry is written, and the next overwrites it unless it is selected.
            count, new_column = builder.load(counter), new_columns[indices[k]]
            out_data[count], out_indices[count] = data[k], new_column
            is_selected = builder.icmp_signed(">=", new_column, INT64(0))
            builder.store(builder.add(count, builder.zext(is_selected, INT64)), counter)
        out_indptr[builder.sum_terms(row, 1)] = builder.load(counter)


@define_kernel
def _sort_rows(
    builder: KernelBuilder,
    data: ArrayArgument,
    indices: ArrayArgument,
    indptr: ArrayArgument,
    slots: ArrayArgument,
    bitmap: ArrayArgument,
    row_count: ir.Value,
    word_count: ir.Value,
) -> None:
    """Scatter each row into `slots`, one for each column, and read them back by a zero `bitmap`."""
    with builder.for_range(0, row_count) as row:
        with builder.for_range(*indptr.get_range(row)) as k:
            slots[column := indices[k]] = data[k]
            word_index = builder.udiv(column, INT64(_WORD_BITS))
            bit = builder.shl(INT64(1), builder.urem(column, INT64(_WORD_BITS)))
            bitmap[word_index] = builder.or_(bitmap[word_index], bit)
        cursor = builder.declare(indptr[row])
        with builder.for_range(0, word_count) as word_index:
            remaining_bits, bitmap[word_index] = builder.declare(bitmap[word_index]), INT64(0)
            with builder.loop() as continue_if:
                word, k = builder.load(remaining_bits), builder.load(cursor)
                continue_if(builder.icmp_unsigned("!=", word, INT64(0)))
                offset = builder.cttz(word, ir.IntType(1)(1))
                column = builder.sum_terms((word_index, _WORD_BITS), offset)
                indices[k], data[k] = column, slots[column]
                builder.store(builder.sum_terms(k, 1), cursor)
                builder.store(builder.and_(word, builder.sum_terms(word, -1)), remaining_bits)


def take_csr(block: scipy.sparse.csr_array, rows: Array, columns: Array) -> scipy.sparse.csr_array:
    """Return `block[rows][:, columns]`, for a canonical CSR `block`. No index may repeat."""
    index_dtype = block.indices.dtype
    new_columns = np.full(block.shape[1], -1, index_dtype)
    new_columns[columns] = np.arange(len(columns))
    starts, stops = block.indptr[rows], block.indptr[rows + 1]
    capacity = int((stops - starts).sum()) + 1
    # Values are only moved, so one kernel serves all dtypes of one size.
    bits = block.data.view(f"u{block.dtype.itemsize}")
    data, indices = np.empty(capacity, bits.dtype), np.empty(capacity, index_dtype)
    out = data, indices, (indptr := np.zeros(len(rows) + 1, index_dtype))
    _renumber_columns(bits, block.indices, starts, stops, *out, new_columns, len(rows))
    count, word_count = int(indptr[-1]), len(columns) // _WORD_BITS + 1
    if (np.diff(columns) < 0).any() and len(rows) * word_count <= _MAX_WORDS_PER_VALUE * count:
        slots, bitmap = np.empty(len(columns), bits.dtype), np.zeros(word_count, np.uint64)
        _sort_rows(*out, slots, bitmap, len(rows), word_count)
    arrays = data[:count].view(block.dtype), indices[:count], indptr
    return scipy.sparse.csr_array(arrays, shape=(len(rows), len(columns)))
