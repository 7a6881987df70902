"""Project samples onto a model's components, and return or write the result."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, Protocol

import numpy as np

from streampca.backends.cpu import get_device
from streampca.backends.device import Device
from streampca.backends.precision import Precision
from streampca.basics import (
    COLUMNS,
    FLOAT64,
    ROWS,
    Array,
    BufferPool,
    DType,
    get_length,
    shift_range,
    split_range,
)
from streampca.blocks.block import Block, require_finite
from streampca.blocks.entries import is_dense
from streampca.blocks.observations import get_observations
from streampca.errors import OptionError
from streampca.execution.cost import PassRequirements
from streampca.execution.passes import Pass, PiecewiseRows, RowsPass
from streampca.preprocessing.panels import PanelPreparation
from streampca.preprocessing.pipeline import Preprocessor
from streampca.projection.projection import MISSING_COUNT, SCORES, SQUARES, TOTAL, Projection
from streampca.solvers.product_pass import estimate_product_cost

_RECONSTRUCTED_BATCH_VALUES = 1 << 20
_BYTES_PER_FEATURE = 80  # a model's mean, std, factor and clip limits


def estimate_projection_requirements(
    preprocessor: Preprocessor, component_count: int, precision: Precision, product_count: int
) -> tuple[PassRequirements, PassRequirements]:
    """Return the requirements of `product_count` products with the basis, by rows and by columns.

    A pass over columns holds the scores of all samples in memory.
    """
    (sample_count, feature_count), dtype = preprocessor.shape, precision.dtype
    loading_bytes = 8 if dtype == FLOAT64 else 8 + dtype.itemsize  # with the float32 copy
    model_bytes = feature_count * (component_count * loading_bytes + _BYTES_PER_FEATURE)
    model_bytes += preprocessor.reserved_bytes
    row_cost = estimate_product_cost(
        feature_count, component_count, dtype, product_count, compact=True
    )
    column_cost = estimate_product_cost(sample_count, component_count - TOTAL, dtype, product_count)
    rows = PassRequirements(
        axis=ROWS,
        cost=replace(row_cost, operand_bytes=model_bytes),
        precision=precision,
        copies_blocks=preprocessor.copies_blocks or preprocessor.samples.weights is not None,
        accepts_codes=preprocessor.accepts_codes,
        fill_in=preprocessor.pipeline.fill_in,
    )
    return rows, replace(
        rows,
        axis=COLUMNS,
        cost=replace(column_cost, operand_bytes=model_bytes + column_cost.operand_bytes),
        reserved_bytes=8 * sample_count * component_count,
    )


@dataclass(frozen=True, eq=False)
class ScorePass(RowsPass):
    """The sums for `Projection.compute_scores`, from blocks of rows or of columns."""

    projection: Projection
    preprocessor: Preprocessor
    precision: Precision
    diagnostics: bool = False
    device: Device = field(default_factory=get_device)

    label = "scores"

    @property
    def width(self) -> int:
        return self.projection.sums_width

    @cached_property
    def _preparation(self) -> PanelPreparation:
        return self.projection.create_preparation(
            self.preprocessor, self.precision, self.device, imputes=True
        )

    def should_read_range(self, axis: int, index_range: slice) -> bool:
        return self.preprocessor.should_read_range(axis, index_range)

    def compute_partial_sums(
        self, block: Block, buffer_pool: BufferPool | None
    ) -> tuple[slice, Array]:
        """Return the selected rows of `block`, and its terms of their sums.

        The columns of the sums are SCORES, TOTAL, SQUARES and MISSING_COUNT.
        """
        item, dtype = self._preparation.prepare_panel(block, buffer_pool), self.precision.dtype
        rows = item.rows if item else self.preprocessor.samples.selected.map_range(block.rows)
        order: Literal["C", "F"] = "F" if is_dense(block.values) else "C"
        sums = np.zeros((get_length(rows), self.width), dtype, order=order)
        if item is None:
            return rows, sums
        panel, basis = item.get_unquantized_panel(), self.projection.get_basis(dtype, self.device)
        sums[:, SCORES] = self.device.to_host(panel.multiply(basis[item.columns, :]))
        if item.totals is not None and item.columns.start == 0:  # once for each sample
            sums[:, TOTAL] = item.totals
        if self.diagnostics:
            sums[:, SQUARES] = panel.sum_row_squares()
        if item.missing_counts is not None:
            sums[:, MISSING_COUNT] = item.missing_counts
        require_finite(sums)
        return rows, sums

    def finalize_scores(self, first_row: int, sums: Array) -> Array:
        """Convert complete `sums` to scores, and add those to the task's observations."""
        projection, observations = self.projection, get_observations()
        if projection.missing == "mean":
            counts = sums[:, MISSING_COUNT]
            is_filled = counts < projection.pipeline.features.size
            observations.filled_value_count += int(counts.sum(where=is_filled, dtype=float))
        scores = projection.compute_scores(
            self.preprocessor, first_row, sums, diagnostics=self.diagnostics
        )
        variances = projection.variances
        observations.add_scores(scores[:, : len(variances)], variances if projection.whiten else 1)
        return scores

    def add_block(self, state: PiecewiseRows, block: Block, buffer_pool: BufferPool) -> None:
        state.add(*self.compute_partial_sums(block, buffer_pool))


class RowStore(Protocol):
    """A destination for result rows. Writing a row twice must be harmless."""

    @property
    def buffer_bytes(self) -> int:
        """The maximum that one task buffers in memory."""

    def put(self, first_row: int, values: Array) -> None: ...

    def flush_rows(self, rows: slice) -> None:
        """Flush any written `rows`, which a checkpoint may then record as done."""


@dataclass(frozen=True, eq=False)
class ArrayStore:
    values: Array
    first_row: int = 0

    buffer_bytes = 0

    def put(self, first_row: int, values: Array) -> None:
        start = first_row - self.first_row
        self.values[start : start + len(values)] = cast_output(values, self.values.dtype)

    def flush_rows(self, rows: slice) -> None:
        """Do nothing, since no row is buffered."""


def cast_output(values: Array, dtype: DType) -> Array:
    """Return `values` in `dtype`. Raise OptionError if that overflows."""
    with np.errstate(over="ignore"):
        converted = values.astype(dtype, copy=False)
    if converted.itemsize < values.itemsize and np.isinf(converted).any():
        raise OptionError(
            f"The results reach {np.nanmax(abs(values)):.3g}, past the range of {dtype}. "
            "Choose a wider dtype."
        )
    return converted


@dataclass(frozen=True, eq=False)
class WritePass(Pass[int]):
    """A pass that writes each row's scores or reconstruction to `store`, and counts the rows."""

    scores: ScorePass
    reconstructs: bool
    store: RowStore = field(default=ArrayStore(np.empty(0)), compare=False)
    staged_output_id: str = ""
    """Identifies the staged output behind `store`, so that a checkpoint applies only to it."""

    label = "writing"

    @property
    def command(self) -> str:
        return "reconstruct" if self.reconstructs else "transform"

    @property
    def preprocessor(self) -> Preprocessor:
        return self.scores.preprocessor

    @property
    def width(self) -> int:
        if self.reconstructs:
            return self.scores.projection.pipeline.features.total
        return len(self.scores.projection.components) + (2 if self.scores.diagnostics else 0)

    def should_read_range(self, axis: int, index_range: slice) -> bool:
        return self.scores.should_read_range(axis, index_range)

    def write_rows(self, first_row: int, sums: Array, store: RowStore) -> None:
        """Write the results for the complete `sums` of the samples from `first_row` to `store`."""
        scores, projection = self.scores.finalize_scores(first_row, sums), self.scores.projection
        if not self.reconstructs:
            store.put(first_row, scores)
            return
        dtype = self.scores.precision.dtype
        for batch in split_range(len(scores), max(8, _RECONSTRUCTED_BATCH_VALUES // self.width)):
            rows = shift_range(batch, first_row)
            metadata = replace(self.preprocessor.samples.metadata[rows], totals=sums[batch, TOTAL])
            store.put(rows.start, projection.reconstruct(scores[batch], dtype, metadata))

    def flush_rows(self, written_ranges: list[slice]) -> None:
        if written_ranges:
            self.store.flush_rows(slice(written_ranges[0].start, written_ranges[-1].stop))

    def compute_rows(self, first_row: int, sums: Array, dtype: DType) -> Array:
        store = ArrayStore(np.empty((len(sums), self.width), dtype), first_row)
        self.write_rows(first_row, sums, store)
        return store.values

    def fold(self, items: Iterable[Block], buffer_pool: BufferPool) -> int:
        written_ranges = []
        for block in items:
            rows, sums = self.scores.compute_partial_sums(block, buffer_pool)
            if len(sums):
                self.write_rows(rows.start, sums, self.store)
                written_ranges.append(rows)
        self.flush_rows(written_ranges)
        return sum(map(get_length, written_ranges))

    def merge(self, first: int, second: int) -> int:
        return first + second

    def get_requirements(self) -> tuple[PassRequirements, PassRequirements]:
        """Return the requirements of a pass over rows, which holds no result, and over columns."""
        scores, task_bytes = self.scores, self.store.buffer_bytes
        rows, columns = estimate_projection_requirements(
            scores.preprocessor,
            len(scores.projection.components),
            scores.precision,
            product_count=2 if self.reconstructs else 1,
        )
        if self.reconstructs:
            task_bytes += 3 * 8 * max(8 * self.width, _RECONSTRUCTED_BATCH_VALUES)
        rows = replace(rows, cost=replace(rows.cost, state_bytes=task_bytes, result_bytes=0))
        return rows, replace(columns, reserved_bytes=columns.reserved_bytes + task_bytes)
