"""Prepare blocks as panels: the one entry point for fit, evaluation and transform."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import partial

import numpy as np

from streampca.backends.cpu import get_device
from streampca.backends.dense import DensePanel
from streampca.backends.device import Device
from streampca.backends.panel import FitPanel, Panel
from streampca.backends.precision import Precision
from streampca.basics import COLUMNS, ROWS, Array, BufferPool
from streampca.blocks import entries
from streampca.blocks.block import Block
from streampca.blocks.moments import Mean, Moments, compute_scale_factors
from streampca.blocks.observations import get_observations
from streampca.blocks.outliers import Metric, OutlierSearch, find_farthest_rows
from streampca.preprocessing.pipeline import Preprocessor


@dataclass(frozen=True, eq=False, kw_only=True)
class PreparedPanel:
    """The panel P = √w (x − `center`) × `factor` of one preprocessed block x."""

    panel: FitPanel
    axis: int
    rows: slice
    """The block's range of the selected samples."""
    columns: slice
    """The block's range of the selected features."""
    center: Mean
    factor: Array | None
    moments: Moments | None
    """The block's own moments, unless it was centered on a model's mean."""
    is_frozen: bool
    """Whether the panel owns its memory and may be cached. No pass modifies it then."""
    totals: Array | None = None
    """Each sample's total, if a preprocessing step computed it."""
    missing_counts: Array | None = None
    """The number of imputed values in each row, if there are any."""
    search_for_outliers: Callable[[float], None] | None = None
    """A deferred search. Its argument is ‖P‖², which the trace of PᵀP gives at no cost."""

    @property
    def index_range(self) -> slice:
        return self.rows if self.axis == ROWS else self.columns

    @property
    def streamed_panel(self) -> FitPanel:
        """The panel with the streamed axis as its rows."""
        return self.panel if self.axis == ROWS else self.panel.transpose()

    @property
    def is_quantized(self) -> bool:
        return not isinstance(self.panel, Panel)

    @property
    def nbytes(self) -> int:
        """The size of a frozen panel, with four float64 vectors for its moments and factor."""
        return self.panel.nbytes + 4 * 8 * self.panel.shape[1]

    def get_unquantized_panel(self) -> Panel:
        if not isinstance(self.panel, Panel):
            raise TypeError("This pass requires the data's own values, but the panel is quantized.")
        return self.panel

    def compute_shift(self, mean: Mean) -> Array:
        """Return the s for which P − √w sᵀ is centered on `mean`, a vector over all features."""
        shift = Mean(mean.origin[self.columns], mean.offset[self.columns]).subtract(self.center)
        return shift if self.factor is None else shift * self.factor

    def consume(self, mean: Mean, buffer_pool: BufferPool) -> Panel:
        """Return the panel centered on the model's `mean`, for a caller that may overwrite it.

        A frozen panel is copied into `buffer_pool`. Any other cannot be used again.
        """
        panel = self.get_unquantized_panel()
        if self.is_frozen:
            return panel.copy_shifted(self.compute_shift(mean), buffer_pool)
        if self.moments is not None:
            panel.subtract(self.compute_shift(mean))
        return panel


@dataclass(frozen=True, eq=False)
class ModelCenter:
    """The fitted statistics of the selected features, for evaluation and transform."""

    mean: Mean
    std: Array
    impute: Callable[[Block], tuple[Block, Array]] | None = None
    """Return a block with its missing values replaced, and their count in each row."""


@dataclass(frozen=True, eq=False)
class PanelPreparation:
    """The parameters that determine the panels of a pass."""

    preprocessor: Preprocessor
    precision: Precision
    center: bool = True
    """Whether to center each block on its own mean or, if False, on zero."""
    factor: Array | None = None
    scale_columns: bool = False
    """Whether to divide by each feature's std too, which a block of whole columns determines."""
    measures_squares: bool = True
    """If False, `Moments.squares` may be left at zero, unless the panel is frozen."""
    outlier_metric: Metric | None = None
    """If given, blocks of rows are searched for a dominant sample. See `Observations`."""
    model_center: ModelCenter | None = None
    """If given, blocks are centered on it, and their own moments are not computed."""
    device: Device = field(default_factory=get_device)

    def prepare_panel(
        self, raw_block: Block, buffer_pool: BufferPool | None
    ) -> PreparedPanel | None:
        """Preprocess, center, weight and scale `raw_block`, whose values have their stored dtype.

        With a `buffer_pool`, the panel is valid until the next call and may overwrite `raw_block`.
        Without one it is frozen. The result is None if no value of the block is selected.
        """
        model, is_frozen = self.model_center, buffer_pool is None
        impute, missing_counts = model and model.impute, None
        block = self.preprocessor.apply(
            raw_block, self.precision.dtype, buffer_pool, keep_missing=impute is not None
        )
        if 0 in block.values.shape:
            return None
        if impute and not entries.is_all_finite(entries.get_values(block.values)):
            block, missing_counts = impute(block)
        columns, moments, deferred_search = block.columns, None, None
        factor = None if self.factor is None else self.factor[columns]
        panel: FitPanel
        if model:
            center = Mean(model.mean.origin[columns], model.mean.offset[columns])
            origin = center.origin if block.baseline is None else center.origin - block.baseline
            panel = self.device.shift_block(
                block,
                Mean(origin, center.offset),
                model.std[columns],
                factor,
                self.precision.dtype,
                buffer_pool,
            )
        else:
            panel, moments, deferred_search = self._center_block(block, buffer_pool)
            center = moments.mean
            if self.scale_columns and block.axis == COLUMNS:
                std = moments.compute_std(self.preprocessor.samples.sample_count.degrees_of_freedom)
                factor = compute_scale_factors(std, True, factor)
        panel.scale(None, factor)
        if not self.center:
            zeros = Mean.zeros(panel.shape[1])
            panel.subtract(zeros.subtract(center) * (1 if factor is None else factor))
            center = zeros
        if is_frozen:
            panel.freeze()
        return PreparedPanel(
            panel=panel,
            axis=block.axis,
            rows=block.rows,
            columns=columns,
            center=center,
            factor=factor,
            moments=moments,
            is_frozen=is_frozen,
            totals=block.metadata.totals if model else None,
            missing_counts=missing_counts,
            search_for_outliers=deferred_search,
        )

    def _center_block(
        self, block: Block, buffer_pool: BufferPool | None
    ) -> tuple[FitPanel, Moments, Callable[[float], None] | None]:
        """Return `block` centered on its own mean, its moments, and any deferred outlier search."""
        measures_squares = self.measures_squares or buffer_pool is None
        panel, moments = self.device.center_block(
            block, self.precision, buffer_pool, measures_squares=measures_squares
        )
        values_mean = moments.mean
        if block.baseline is not None:
            start = Mean(block.baseline, values_mean.origin).renormalize()
            moments = replace(moments, mean=Mean(start.origin, start.offset + values_mean.offset))
        if metric := self.outlier_metric:
            search = partial(self._search_for_outliers, block, panel, values_mean, moments, metric)
            if not measures_squares and isinstance(panel, DensePanel):
                return panel, moments, search
            search(None)
        return panel, moments, None

    def _search_for_outliers(
        self,
        block: Block,
        panel: FitPanel,
        values_mean: Mean,
        moments: Moments,
        metric: Metric,
        total_squares: float | None,
    ) -> None:
        """Add the rows of `block` that may dominate the variance to the task's observations.

        `values_mean` is the mean of `block.values`, and `moments` include the block's baseline.
        """
        if total_squares is not None:  # the metric needs only the sum over the features
            mean_squares = total_squares / panel.shape[1]
            moments = replace(moments, squares=np.full(panel.shape[1], mean_squares))
        observations = get_observations()
        previous, search = observations.outliers, OutlierSearch(metric, moments)
        observations.outliers = search = previous.merge(search) if previous else search
        if not search.should_search_block(previous):
            return
        if is_weighted := panel.host_values is not None:
            block = replace(block, values=panel.host_values)
            values_mean = Mean.zeros(panel.shape[1])
        rows = find_farthest_rows(search, block, values_mean, moments.mean, is_weighted=is_weighted)
        get_stored_row = self.preprocessor.samples.selected.get_stored_index
        observations.outliers = search.add_candidates(
            tuple(replace(each, row=get_stored_row(block.rows.start + each.row)) for each in rows)
        )

    def has_same_values(self, other: PanelPreparation) -> bool:
        """Return True if the panels of `other` differ from these by their centers at most.

        The precisions must be equal, so a pass gets quantized panels only if it makes them itself.
        """
        pipeline, other_pipeline = self.preprocessor.pipeline, other.preprocessor.pipeline
        if self.factor is None or other.factor is None:
            has_same_factor = self.factor is other.factor
        else:
            has_same_factor = np.array_equal(self.factor, other.factor)
        return (
            self.preprocessor.samples is other.preprocessor.samples
            and all(
                getattr(pipeline, each.name) == getattr(other_pipeline, each.name)
                for each in fields(pipeline)
            )
            and has_same_factor
            and self.scale_columns == other.scale_columns
            and self.precision == other.precision
            and self.device == other.device
        )

    def has_same_panels(self, other: object) -> bool:
        """Return True if `other` is a preparation whose panels are equal to these, bit for bit."""
        return (
            isinstance(other, PanelPreparation)
            and self.center == other.center
            and self.model_center is other.model_center
            and self.has_same_values(other)
        )
