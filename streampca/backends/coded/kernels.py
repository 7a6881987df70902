"""Products with the n×4d indicator matrix E of some codes: E[i, 4j + c] = 1 if code[i, j] is c.

E T looks each byte up in a table of its group's 256 possible sums. Eᵀ Y is the adjoint: it adds
each row of Y to its byte's entry, and then reduces the table. This is the method of the Four
Russians (Arlazarov, Dinic, Kronrod and Faradžev, 1970). An entry is a vector of up to a cache line.
"""

import itertools
from collections.abc import Sequence

from llvmlite import ir

from streampca.backends.coded import SWEEP_GROUP_COUNT
from streampca.basics import FLOAT32, Array, DType, allocate_aligned, ceil_div
from streampca.jit.ir_builder import DOUBLE, FLOAT, INT8, INT64, KernelBuilder
from streampca.jit.kernel_cache import get_host_kernel

_TABLE_STRIDE = 256 + 21  # in entries. The padding spreads common bytes over the cache's sets.
_MAX_ROW_COUNT = 4096  # in one sweep. It bounds an entry's float32 sum, and the rows stay in L2.


def _sum_pairwise(builder: KernelBuilder, terms: Sequence[ir.Value]) -> ir.Value:
    while len(terms) > 1:
        terms = list(itertools.starmap(builder.fadd, itertools.batched(terms, 2, strict=True)))
    return terms[0]


class _KernelBuilder(KernelBuilder):
    """The steps of both kernels. `terms` is the address of the 16 vectors of a group."""

    def __init__(self, dtype: DType, lane_count: int) -> None:
        super().__init__(8)
        self.vector = ir.VectorType(FLOAT if dtype == FLOAT32 else DOUBLE, lane_count)
        self.size = dtype.itemsize * lane_count

    def load_vector(self, address: ir.Value, index: ir.Value | int = 0) -> ir.Value:
        return self.load_at(self.vector, address, (index, self.size))

    def add_to_vector(self, value: ir.Value, address: ir.Value, index: ir.Value | int = 0) -> None:
        total = self.fadd(self.load_vector(address, index), value)
        self.store_at(total, address, (index, self.size))

    def get_term_indices(self, high: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Return the terms of a group's last two columns, for the `high` four bits of a byte."""
        third, fourth = self.and_(high, INT64(3)), self.lshr(high, INT64(2))
        return self.sum_terms(third, 8), self.sum_terms(fourth, 12)

    def fill_table(self, table: ir.Value, terms: ir.Value) -> None:
        low_sums = [
            self.fadd(self.load_vector(terms, low % 4), self.load_vector(terms, 4 + low // 4))
            for low in range(16)
        ]
        with self.for_range(0, 16) as high:
            high_sum = self.fadd(*(self.load_vector(terms, i) for i in self.get_term_indices(high)))
            for low, low_sum in enumerate(low_sums):
                entry = self.fadd(low_sum, high_sum)
                self.store_at(entry, table, (high, 16 * self.size), low * self.size)

    def reduce_table(self, table: ir.Value, terms: ir.Value) -> None:
        """Add the adjoint of `fill_table` to `terms`, and zero `table`."""
        low_sums = [self.declare(self.vector(None)) for _ in range(16)]
        with self.for_range(0, 16) as high:
            start = self.sum_terms(table, (high, 16 * self.size))
            entries = [self.load_vector(start, low) for low in range(16)]
            for low, (low_sum, entry) in enumerate(zip(low_sums, entries, strict=True)):
                self.store(self.fadd(self.load(low_sum), entry), low_sum)
                self.store_at(self.vector(None), start, low * self.size)
            high_sum = _sum_pairwise(self, entries)
            for index in self.get_term_indices(high):
                self.add_to_vector(high_sum, terms, index)
        sums = list(map(self.load, low_sums))
        for code in range(4):
            self.add_to_vector(_sum_pairwise(self, sums[code::4]), terms, code)
            self.add_to_vector(_sum_pairwise(self, sums[4 * code :][:4]), terms, 4 + code)


def _generate_kernel(dtype: DType, lane_count: int, is_transposed: bool) -> KernelBuilder:
    builder = _KernelBuilder(dtype, lane_count)
    codes, stride, group_count, row_count, sweep_length, terms, rows, tables = builder.function.args
    table_bytes, last_group = _TABLE_STRIDE * builder.size, builder.sum_terms(group_count, -1)

    def process_tables(first_group: ir.Value) -> None:
        with builder.for_range(0, SWEEP_GROUP_COUNT) as index:
            (builder.reduce_table if is_transposed else builder.fill_table)(
                builder.sum_terms(tables, (index, table_bytes)),
                builder.sum_terms(terms, (builder.add(first_group, index), 16 * builder.size)),
            )

    with (
        builder.for_range(0, row_count, sweep_length) as first_row,
        builder.for_range(0, group_count, SWEEP_GROUP_COUNT) as first_group,
    ):
        # The last group is repeated to complete a sweep. The terms of a repetition are padding.
        groups = (builder.sum_terms(first_group, index) for index in range(SWEEP_GROUP_COUNT))
        starts = [
            builder.sum_terms(codes, (builder.min_int(g, last_group), stride)) for g in groups
        ]
        if not is_transposed:
            process_tables(first_group)
        stop = builder.min_int(builder.add(first_row, sweep_length), row_count)
        with builder.for_range(first_row, stop) as row:
            indices = [builder.zext(builder.load_at(INT8, start, row), INT64) for start in starts]
            entries = [
                builder.sum_terms(tables, (index, builder.size), table_index * table_bytes)
                for table_index, index in enumerate(indices)
            ]
            if is_transposed:
                values = builder.load_vector(rows, row)
                for entry in entries:
                    builder.add_to_vector(values, entry)
            else:
                total = _sum_pairwise(builder, list(map(builder.load_vector, entries)))
                builder.add_to_vector(total, rows, row)
        if is_transposed:
            process_tables(first_group)
    return builder


def add_indicator_product(codes: Array, terms: Array, rows: Array, *, is_transposed: bool) -> None:
    """Add E `terms` to `rows` or, if `is_transposed`, Eᵀ `rows` to `terms`.

    `codes` is groups×n with contiguous rows. `terms` (d×4×k) and `rows` (n×k) are C-contiguous and
    have one dtype. d is padded to whole sweeps, and k is a power of two.
    """
    (row_count, lane_count), dtype = rows.shape, rows.dtype
    kernel = get_host_kernel(_generate_kernel, dtype, lane_count, is_transposed)
    sweep_length = ceil_div(row_count, max(1, ceil_div(row_count, _MAX_ROW_COUNT)))
    tables = allocate_aligned((SWEEP_GROUP_COUNT * _TABLE_STRIDE, lane_count), dtype)
    kernel(codes, codes.strides[0], *codes.shape, sweep_length, terms, rows, tables)
