"""Select a block's samples and features, and apply the steps that precede centering."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from streampca.basics import FLOAT64, ROWS, Array, BufferPool, DType, get_length
from streampca.blocks import entries
from streampca.blocks.block import BadValueError, Block, NonFiniteError, SampleMetadata
from streampca.blocks.design import DesignMatrix, FillIn
from streampca.blocks.moments import SampleCount
from streampca.blocks.observations import get_observations
from streampca.blocks.subset import Subset
from streampca.options import COUNT_STEPS
from streampca.preprocessing import elementwise
from streampca.preprocessing.base import (
    FITTED_RESOLUTION,
    INFINITE_VALUE,
    FittedScaling,
    FittedStep,
    InvalidEntriesError,
    SampleScaling,
    SampleStep,
)

_CHECKED_VALUE_COUNT = 1 << 14
_MASK_BYTES = np.dtype(bool).itemsize
_GROUP_INDEX_BYTES = np.dtype(np.int32).itemsize
_COPIED_VALUE_BYTES = 2 * FLOAT64.itemsize  # a value, and its copy when samples are dropped


@dataclass(frozen=True, eq=False)
class Pipeline:
    """The features that a model selects from any data, and the steps that it applies to them."""

    features: Subset
    steps: tuple[SampleStep, ...] = ()
    fitted_steps: tuple[FittedStep, ...] = ()
    allows_float32: bool = False
    """Whether the fit found that the steps are accurate enough in float32."""

    @property
    def changes_values(self) -> bool:
        return bool(self.steps or self.fitted_steps)

    @property
    def preserves_units(self) -> bool:
        """Whether the preprocessed values are in the input's units."""
        return not self.steps and all(step.preserves_units for step in self.fitted_steps)

    @property
    def fitted_resolution(self) -> float | None:
        """The relative std that the steps' rounding can give a constant feature, if any."""
        is_rounded = any(step.rounds_constants for step in self.fitted_steps)
        return FITTED_RESOLUTION if is_rounded else None

    @property
    def fill_values(self) -> Array | None:
        """The value that replaces each feature's missing values, if any were found."""
        candidates = (step.fill_values for step in self.fitted_steps)
        return next((values for values in candidates if values is not None), None)

    @property
    def sample_scaling(self) -> SampleScaling | None:
        """The step that needs each sample's total over all features. Options allow only one."""
        return next((step for step in self.steps if isinstance(step, SampleScaling)), None)

    @property
    def fitted_scaling(self) -> FittedScaling | None:
        """The step that needs each sample's total over the selected features."""
        return next((step for step in self.fitted_steps if isinstance(step, FittedScaling)), None)

    @property
    def needs_totals(self) -> bool:
        """Whether a pass over columns must be preceded by one that sums the rows."""
        return self.sample_scaling is not None or self.fitted_scaling is not None

    @property
    def expects_counts(self) -> bool:
        return set(COUNT_STEPS) <= {step.option for step in self.steps}

    @property
    def fill_in(self) -> FillIn:
        """An upper bound on what the steps add to a sparse block."""
        fill_in = FillIn()
        for step in self.fitted_steps:
            fill_in = step.update_fill_in(fill_in, self.features.size / self.features.total)
        return fill_in

    def get_step[S: FittedStep](self, step_type: type[S]) -> S | None:
        return next((step for step in self.fitted_steps if isinstance(step, step_type)), None)

    def with_step(self, step_type: type[FittedStep], step: FittedStep | None) -> Pipeline:
        """Return a copy with `step` as its only step of `step_type`, or with none for None."""
        steps = [each for each in self.fitted_steps if type(each) is not step_type]
        steps += [] if step is None else [step]
        return replace(self, fitted_steps=tuple(sorted(steps, key=lambda each: each.order)))


@dataclass(frozen=True, eq=False)
class Samples:
    """The rows that one job selects, and their attributes."""

    selected: Subset
    weights: Array | None = None
    """A positive weight for each selected row."""
    totals: Array | None = None
    """Each stored row's total for `Pipeline.sample_scaling`, for blocks without whole rows."""
    metadata: SampleMetadata = SampleMetadata()
    """The metadata of the selected rows."""

    @property
    def design(self) -> DesignMatrix | None:
        return self.metadata.design

    @cached_property
    def sample_count(self) -> SampleCount:
        return SampleCount.from_weights(self.selected.size, self.weights)

    def select(self, mask: Array) -> Samples:
        """Return the samples in `mask`, which has a value for each selected row."""
        weights = None if self.weights is None else self.weights[mask]
        return Samples(self.selected.restrict(mask), weights, self.totals, self.metadata[mask])


def _reject_in_selected_rows(
    block: Block, mask: Array, selected: Subset, reason: tuple[str, str]
) -> None:
    if selected.mask is not None:
        mask = mask & entries.broadcast_to_entries(block.values, ROWS, selected.mask[block.rows])
    if mask.any():
        row, column = entries.find_first_entry(block.values, mask)
        raise BadValueError(block.rows.start + row, block.columns.start + column, *reason)


def compute_row_totals(block: Block, selected: Subset, scaling: SampleScaling) -> Array:
    """Return each row's sum of the terms of `scaling`, over the observed values of a raw `block`.

    Raise `BadValueError` for an invalid value in one of the `selected` rows.
    """
    values = entries.get_values(block.values)
    terms = scaling.compute_terms(values)
    with np.errstate(invalid="ignore", over="ignore"):
        totals = elementwise.sum_rows(block.values, terms)
        if not entries.is_all_finite(totals):
            _reject_in_selected_rows(block, np.isinf(values), selected, INFINITE_VALUE)
            totals = entries.sum_per_vector(
                block.values, np.where(np.isfinite(values), terms, 0), ROWS
            )
    if not scaling.accepts_negatives and not values.min(initial=0) >= 0:  # negative or NaN
        advice = f"{scaling.option} needs counts or other amounts, not centered or scaled values"
        _reject_in_selected_rows(block, values < 0, selected, ("a negative value", advice))
    return totals


def _count_non_integers(values: Array) -> None:
    """Record the non-integers among some of a block's `values`, from evenly spaced rows."""
    if values.dtype.kind == "f":
        checked = values[:: 1 + values.size // _CHECKED_VALUE_COUNT]
        get_observations().non_integer_value_count += int((np.floor(checked) < checked).sum())


def _count_zero_totals(block: Block, totals: Array | None) -> None:
    """Record the rows of `block` whose total is zero, unless their values are missing."""
    if block.metadata.totals is not None:
        totals = block.metadata.totals
    if totals is None or block.columns.start > 0 or totals.all():
        return
    rows = entries.take(block.values, ROWS, np.flatnonzero(totals == 0))
    missing_counts = entries.sum_per_vector(rows, np.isnan(entries.get_values(rows)), ROWS)
    get_observations().zero_total_sample_count += int((missing_counts < rows.shape[1]).sum())


@dataclass(frozen=True, eq=False)
class Preprocessor:
    """A `pipeline` bound to the `samples` of one job."""

    pipeline: Pipeline
    samples: Samples
    assumed_missing: Array | None = None
    """The raw columns that are excluded on the assumption that they are missing in every row."""
    read_features: Subset | None = None
    """The stored features that raw blocks contain, including all selected ones. None means all."""

    @cached_property
    def selected_columns(self) -> Subset:
        """The selected features among the columns of raw blocks."""
        features, read = self.pipeline.features, self.read_features
        if read is None or features.mask is None:
            return features
        return Subset(read.size, read.take(features.mask))

    @property
    def shape(self) -> tuple[int, int]:
        return self.samples.selected.size, self.pipeline.features.size

    @property
    def copies_blocks(self) -> bool:
        selects = self.samples.selected.mask is not None or self.selected_columns.mask is not None
        return selects or self.pipeline.changes_values

    @property
    def accepts_codes(self) -> bool:
        """Whether `apply` can be given a `CodedMatrix`."""
        steps = *self.pipeline.steps, *self.pipeline.fitted_steps
        return self.samples.design is None and all(step.accepts_codes for step in steps)

    @property
    def preserves_float32(self) -> bool:
        """Whether `apply` makes no float64 copy of a dense block for float32 products."""
        return self.pipeline.allows_float32 or not self.pipeline.changes_values

    @property
    def reserved_bytes(self) -> int:
        """The size of the per-sample vectors and their copies, and of a design's coefficients."""
        samples = self.samples
        vectors = (samples.weights, samples.totals, self.pipeline.fitted_scaling)
        row_bytes = _COPIED_VALUE_BYTES * sum(vector is not None for vector in vectors)
        row_bytes += 0 if samples.selected.mask is None else _MASK_BYTES
        if (design := samples.design) is None:
            return samples.selected.total * row_bytes
        row_bytes += _GROUP_INDEX_BYTES + FLOAT64.itemsize * len(design.terms.regress_out)
        coefficient_bytes = FLOAT64.itemsize * design.terms.count * self.shape[1]
        return samples.selected.total * row_bytes + coefficient_bytes

    def with_step(self, step: FittedStep) -> Preprocessor:
        return replace(self, pipeline=self.pipeline.with_step(type(step), step))

    def with_features(self, mask: Array) -> Preprocessor:
        """Retain the selected features in `mask`. The vectors of fitted steps are not changed."""
        features = self.pipeline.features.restrict(mask)
        return replace(self, pipeline=replace(self.pipeline, features=features))

    def with_design(self, design: DesignMatrix) -> Preprocessor:
        metadata = replace(self.samples.metadata, design=design)
        return replace(self, samples=replace(self.samples, metadata=metadata))

    def with_samples(self, mask: Array) -> Preprocessor:
        return self if mask.all() else replace(self, samples=self.samples.select(mask))

    def should_read_range(self, axis: int, index_range: slice) -> bool:
        """Return True if `index_range` along `axis` has a selected or assumed-missing index."""
        if axis == ROWS:
            return get_length(self.samples.selected.map_range(index_range)) > 0
        if self.assumed_missing is not None and self.assumed_missing[index_range].any():
            return True
        return get_length(self.selected_columns.map_range(index_range)) > 0

    def create_value_error(
        self, block: Block, mask: Array, reason: tuple[str, str]
    ) -> BadValueError:
        """Return the error for the first entry in `mask` of a preprocessed `block`."""
        row, column = entries.find_first_entry(block.values, mask)
        row = self.samples.selected.get_stored_index(block.rows.start + row)
        column = self.pipeline.features.get_stored_index(block.columns.start + column)
        return BadValueError(row, column, *reason)

    @contextlib.contextmanager
    def locate_errors(self, block: Block) -> Iterator[None]:
        """Convert an `InvalidEntriesError` about a preprocessed `block` to a `BadValueError`."""
        try:
            yield
        except InvalidEntriesError as error:
            raise self.create_value_error(block, error.mask, error.reason) from None

    def _get_totals(self, raw: Block, row_indices: Array | None) -> Array | None:
        """Return the totals of the rows of `raw` at `row_indices`, if a sample step needs them."""
        if (scaling := self.pipeline.sample_scaling) is None:
            return None
        if self.samples.totals is None:
            totals = compute_row_totals(raw, self.samples.selected, scaling)
        else:
            totals = self.samples.totals[raw.rows]
        return totals if row_indices is None else totals[row_indices]

    def select(self, raw: Block) -> tuple[Block, Array | None]:
        """Return the selected part of `raw`, and its rows' totals if a sample step needs them."""
        samples, features = self.samples, self.selected_columns
        row_indices = samples.selected.find_indices_in_range(raw.rows)
        matrix, assumed_missing = entries.take(raw.values, ROWS, row_indices), self.assumed_missing
        if (
            assumed_missing is not None
            and (
                np.isnan(entries.get_values(matrix)).all(axis=0) < assumed_missing[raw.columns]
            ).any()
        ):
            raise NonFiniteError
        matrix = elementwise.take_columns(matrix, features.find_indices_in_range(raw.columns))
        rows = samples.selected.map_range(raw.rows)
        weights = None if samples.weights is None else samples.weights[rows]
        block = Block(matrix, raw.axis, rows, features.map_range(raw.columns), weights)
        return block, None if 0 in matrix.shape else self._get_totals(raw, row_indices)

    def apply(
        self,
        raw: Block,
        precision: DType = FLOAT64,
        buffer_pool: BufferPool | None = None,
        *,
        keep_missing: bool = False,
    ) -> Block:
        """Select from `raw` and apply the steps. The result's ranges count selected items only.

        `precision` is the dtype of the later products. With a `buffer_pool`, `raw` may be
        overwritten. With `keep_missing`, missing values are not replaced with the fill values.
        """
        pipeline, samples, (block, totals) = self.pipeline, self.samples, self.select(raw)
        matrix, rows = block.values, block.rows
        if not pipeline.changes_values or 0 in matrix.shape:
            return block
        values = entries.get_values(matrix)
        if pipeline.expects_counts:
            _count_non_integers(values)
        allows_float32 = pipeline.allows_float32 and entries.is_dense(matrix)
        dtype = np.promote_types(precision, values.dtype) if allows_float32 else FLOAT64
        is_owned = values.flags.writeable and (matrix is not raw.values or buffer_pool is not None)
        values = values.astype(dtype, copy=not (is_owned and values.flags.forc))
        block = replace(
            block, values=entries.replace_values(matrix, values), metadata=samples.metadata[rows]
        )
        with self.locate_errors(block):
            for step in pipeline.steps:
                step.apply(matrix, values, totals)
        for fitted_step in pipeline.fitted_steps:
            with self.locate_errors(block):
                block = fitted_step.apply(block, keep_missing=keep_missing)
        _count_zero_totals(block, totals)
        return block
