"""Compute every per-feature sum that the steps need, and count missing values, in one pass."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from streampca.basics import COLUMNS, FLOAT64, ROWS, Array, BufferPool, Matrix
from streampca.blocks import entries
from streampca.blocks.block import Block
from streampca.blocks.design import DesignMatrix
from streampca.execution.cost import PassCost
from streampca.execution.passes import BlockPass, PiecewiseRows
from streampca.preprocessing import regression
from streampca.preprocessing.base import FeatureStatistic
from streampca.preprocessing.count_passes import MissingCounts, estimate_count_pass_cost
from streampca.preprocessing.elementwise import sum_columns
from streampca.preprocessing.missing_values import count_missing_codes, get_flat_view
from streampca.preprocessing.pipeline import Preprocessor

_TABLE_COPY_COUNT = 2  # the running sums, and those of one block or of the assembled table
_MIN_STATISTIC_COLUMNS = 2  # reserved even if unused, for the vectors that the steps derive
_BYTES_PER_TERM_PAIR = 64  # for each row, in the temporary arrays of `regression.add_products`


@dataclass(eq=False)
class PartialSums:
    """Weighted sums over the observed values of some blocks, with a row for each feature."""

    missing_counts: MissingCounts = field(default_factory=MissingCounts)
    table: PiecewiseRows = field(default_factory=PiecewiseRows)
    """The columns are the sums along each term of the design, the squares, then the statistics."""
    missing_products: PiecewiseRows = field(default_factory=PiecewiseRows)
    """The part of the normal equations from each feature's missing samples."""


@dataclass(frozen=True, eq=False, kw_only=True)
class FeatureStatisticsPass(BlockPass[PartialSums]):
    preprocessor: Preprocessor
    design: DesignMatrix
    fills_missing: bool
    """Whether features with missing values are retained, and need their own normal equations."""
    statistics: tuple[FeatureStatistic, ...]
    accepts_codes: bool = False
    """Whether the steps of `statistics` do."""

    label = "statistics"

    @property
    def column_count(self) -> int:
        return self.design.terms.count + 1 + sum(each.column_count for each in self.statistics)

    @property
    def product_count(self) -> int:
        return regression.count_products(self.design) if self.fills_missing else 0

    @cached_property
    def statistic_columns(self) -> dict[type[FeatureStatistic], slice]:
        columns, start = {}, self.design.terms.count + 1
        for statistic in self.statistics:
            columns[type(statistic)] = slice(start, start + statistic.column_count)
            start += statistic.column_count
        return columns

    def estimate_cost(self, axis: int) -> PassCost:
        cost, terms = estimate_count_pass_cost(self.preprocessor.shape, axis), self.design.terms
        column_count = max(self.column_count, terms.count + 1 + _MIN_STATISTIC_COLUMNS)
        feature_bytes = _TABLE_COPY_COUNT * FLOAT64.itemsize * (column_count + self.product_count)
        table_bytes = feature_bytes * self.preprocessor.shape[1]
        row_bytes = _BYTES_PER_TERM_PAIR * (2 + len(terms.regress_out)) ** 2
        return replace(
            cost,
            coded_seconds=cost.coded_seconds if self.accepts_codes and terms.count == 1 else None,
            operand_bytes=self.preprocessor.reserved_bytes + self.design.covariates.nbytes,
            state_bytes=cost.state_bytes + (table_bytes if axis == ROWS else 0),
            result_bytes=cost.result_bytes + table_bytes,
            bytes_per_vector=cost.bytes_per_vector + (row_bytes if axis == ROWS else feature_bytes),
        )

    def should_read_range(self, axis: int, index_range: slice) -> bool:
        return self.preprocessor.should_read_range(axis, index_range)

    def create_state(self) -> PartialSums:
        return PartialSums()

    @cached_property
    def _shortened_preprocessor(self) -> Preprocessor | None:
        """The preprocessor without its last sample step, if a statistic must precede that step."""
        if not any(statistic.precedes_last_step for statistic in self.statistics):
            return None
        pipeline = self.preprocessor.pipeline
        assert not pipeline.fitted_steps
        return replace(self.preprocessor, pipeline=replace(pipeline, steps=pipeline.steps[:-1]))

    def add_block(self, state: PartialSums, block: Block, buffer_pool: BufferPool) -> None:
        can_fuse = len(self.statistics) == self.design.terms.count == 1
        if can_fuse and (fused := self.statistics[0].compute_fused_sums(self.preprocessor, block)):
            state.table.get_rows(fused[0], self.column_count)[...] += fused[1]
            return
        preprocessor = self._shortened_preprocessor or self.preprocessor
        block = preprocessor.apply(block, keep_missing=True)
        if 0 in block.values.shape:
            return
        values, design = entries.get_values(block.values), self.design[block.rows]
        if not preprocessor.pipeline.changes_values:  # otherwise they are a float64 copy already
            fortran = entries.is_column_major(values)
            values = buffer_pool.get_array("statistics", values.shape, FLOAT64, fortran=fortran)
            values[...] = entries.get_values(block.values)
        weights = np.ones(block.values.shape[0]) if block.weights is None else block.weights
        table = state.table.get_rows(block.columns, self.column_count)
        with preprocessor.locate_errors(block):
            self._zero_missing(state, block, values, weights)
            matrix = entries.replace_values(block.values, values)  # SciPy may copy a pooled buffer
            if self._shortened_preprocessor:
                self._add_statistics(table, matrix, weights, precedes_last_step=True)
                self.preprocessor.pipeline.steps[-1].apply(matrix, entries.get_values(matrix), None)
            self._add_statistics(table, matrix, weights, precedes_last_step=False)
        if entries.is_coded(matrix):
            terms = values, np.square(values)
            sums, squares = (
                entries.sum_per_vector(matrix, each, COLUMNS, weights) for each in terms
            )
        else:
            sums, squares = sum_columns(matrix, weights)
        table[:, design.terms.count] += squares
        if design.terms.count == 1:
            table[:, 0] += sums
        else:
            regression.add_value_sums(table.T[: design.terms.count], design, weights, matrix)

    def _add_statistics(
        self, table: Array, matrix: Matrix, weights: Array, *, precedes_last_step: bool
    ) -> None:
        for statistic in self.statistics:
            if statistic.precedes_last_step == precedes_last_step:
                columns = self.statistic_columns[type(statistic)]
                statistic.add_block(table[:, columns], matrix, weights)

    def _zero_missing(
        self, state: PartialSums, block: Block, values: Array, weights: Array
    ) -> None:
        """Count the missing values of `block`, and zero them in `values`, its float64 entries."""
        design, mask = self.design[block.rows], None
        for rows, columns, indices in state.missing_counts.iter_and_count(block):
            get_flat_view(values)[indices] = 0
            if self.fills_missing and design.terms.count == 1:
                products = state.missing_products.get_rows(block.columns, 1)[:, 0]
                products += np.bincount(columns, weights[rows], len(products))
            elif self.fills_missing:
                mask = np.zeros_like(values) if mask is None else mask
                get_flat_view(mask)[indices] = 1
        if entries.is_coded(block.values):
            if self.fills_missing:
                products = state.missing_products.get_rows(block.columns, 1)[:, 0]
                products += count_missing_codes(block.values, COLUMNS, weights)
            values[np.isnan(values)] = 0
        if mask is not None:
            products = state.missing_products.get_rows(block.columns, self.product_count).T
            regression.add_products(
                products, design, weights, entries.replace_values(block.values, mask)
            )

    def merge(self, first: PartialSums, second: PartialSums) -> PartialSums:
        first.missing_counts.merge(second.missing_counts)
        first.table.merge(second.table)
        first.missing_products.merge(second.missing_products)
        return first
