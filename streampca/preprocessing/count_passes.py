"""Define the passes that count missing values and sum each sample."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from streampca.basics import COLUMNS, FLOAT64, ROWS, BufferPool
from streampca.blocks.block import Block
from streampca.blocks.entries import is_coded
from streampca.blocks.subset import Subset
from streampca.execution.cost import PassCost
from streampca.execution.passes import BlockPass, PiecewiseRows, RowsPass
from streampca.preprocessing.base import FittedScaling, SampleScaling
from streampca.preprocessing.missing_values import (
    MissingEntries,
    count_missing_codes,
    iter_missing_entries,
)
from streampca.preprocessing.pipeline import Preprocessor, compute_row_totals
from streampca.tuning import get_tuning

_TASK_BYTES_PER_FEATURE = 9 * FLOAT64.itemsize
_RESULT_BYTES_PER_FEATURE = 6 * FLOAT64.itemsize
_BYTES_PER_STREAMED_SAMPLE = 4 * FLOAT64.itemsize
_BYTES_PER_RESIDENT_SAMPLE = 3 * FLOAT64.itemsize
_FLOPS_PER_VALUE = 40


def estimate_count_pass_cost(shape: tuple[int, int], axis: int) -> PassCost:
    """Return the cost of a pass along `axis` that keeps a few numbers per sample and feature."""
    sample_count, feature_count = shape
    result_bytes = _RESULT_BYTES_PER_FEATURE * feature_count
    if axis == ROWS:
        state_bytes = _TASK_BYTES_PER_FEATURE * feature_count
    else:
        state_bytes = _BYTES_PER_RESIDENT_SAMPLE * sample_count
        result_bytes += FLOAT64.itemsize * sample_count
    return PassCost(
        state_bytes=state_bytes,
        result_bytes=result_bytes,
        bytes_per_vector=_BYTES_PER_STREAMED_SAMPLE if axis == ROWS else _TASK_BYTES_PER_FEATURE,
        flops_per_value=_FLOPS_PER_VALUE,
        sparse_seconds=get_tuning().sparse_statistics_seconds,
        coded_seconds=get_tuning().coded_product_seconds,
    )


@dataclass(eq=False)
class MissingCounts:
    """The number of missing values in each sample and in each feature."""

    samples: PiecewiseRows = field(default_factory=PiecewiseRows)
    features: PiecewiseRows = field(default_factory=PiecewiseRows)

    def iter_and_count(self, block: Block) -> Iterator[MissingEntries]:
        """Yield the missing entries of a preprocessed `block`, and add their counts at the end.

        Those of a coded block are only counted.
        """
        by_sample, by_feature = (np.zeros(size, np.intp) for size in block.values.shape)
        if is_coded(block.values):
            by_sample[...] = count_missing_codes(block.values, ROWS)
            by_feature[...] = count_missing_codes(block.values, COLUMNS)
        else:
            for entries in iter_missing_entries(block.values):
                np.add.at(by_sample, entries.rows, 1)
                np.add.at(by_feature, entries.columns, 1)
                yield entries
        if by_sample.any():
            self.samples.add(block.rows, by_sample.astype(np.uint32))
            self.features.add(block.columns, by_feature)

    def merge(self, other: MissingCounts) -> MissingCounts:
        return MissingCounts(self.samples.merge(other.samples), self.features.merge(other.features))


@dataclass(frozen=True, eq=False)
class MissingCountPass(BlockPass[MissingCounts]):
    preprocessor: Preprocessor

    label = "missing values"

    def should_read_range(self, axis: int, index_range: slice) -> bool:
        return self.preprocessor.should_read_range(axis, index_range)

    def create_state(self) -> MissingCounts:
        return MissingCounts()

    def add_block(self, state: MissingCounts, block: Block, buffer_pool: BufferPool) -> None:
        block = self.preprocessor.apply(block, keep_missing=True)
        with self.preprocessor.locate_errors(block):
            for _ in state.iter_and_count(block):
                pass

    def merge(self, first: MissingCounts, second: MissingCounts) -> MissingCounts:
        return first.merge(second)


@dataclass(frozen=True, eq=False)
class SampleTotalsPass(RowsPass):
    """Compute each stored row's total for `scaling`, over all features."""

    selected: Subset
    scaling: SampleScaling

    label = "sample totals"

    def add_block(self, state: PiecewiseRows, block: Block, buffer_pool: BufferPool) -> None:
        state.add(block.rows, compute_row_totals(block, self.selected, self.scaling))


@dataclass(frozen=True, eq=False)
class SelectedTotalsPass(RowsPass):
    """Compute each selected row's total for `scaling`, over the output of `preprocessor`."""

    preprocessor: Preprocessor
    scaling: FittedScaling

    label = "sample totals"

    def should_read_range(self, axis: int, index_range: slice) -> bool:
        return self.preprocessor.should_read_range(axis, index_range)

    def add_block(self, state: PiecewiseRows, block: Block, buffer_pool: BufferPool) -> None:
        block = self.preprocessor.apply(block)
        with self.preprocessor.locate_errors(block):
            state.add(block.rows, self.scaling.compute_totals(block))
