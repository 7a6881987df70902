"""The evaluation pass: the total variance, the projected variance and the reconstruction error.

Below, X is the centered, weighted and scaled N×D data, B the D×M basis of the components, and
(λ, b) an eigenpair of XᵀX.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from streampca.backends.blas import MIN_BAND_ROWS
from streampca.backends.cpu import get_device
from streampca.backends.device import Device
from streampca.backends.panel import RunningSum
from streampca.backends.precision import Precision
from streampca.basics import ROWS, Array, BufferPool, ceil_div, split_range
from streampca.blocks.block import Block, require_finite
from streampca.evaluation.binning import (
    PLOTTED_COMPONENT_COUNT,
    Binning,
    ScoreBinner,
    estimate_binning_bytes,
)
from streampca.execution.cost import PassRequirements
from streampca.execution.passes import Pass, PiecewiseRows, add_optional
from streampca.preprocessing.panels import PanelPreparation, PreparedPanel
from streampca.preprocessing.pipeline import Preprocessor
from streampca.projection.projection import Projection
from streampca.projection.score_passes import estimate_projection_requirements

MAX_SAMPLED_SCORES = 2000
_BAND_VALUE_COUNT = 1 << 18


@dataclass(eq=False)
class EvaluationSums:
    """Weighted sums over the samples, not yet divided by their total weight."""

    total: float = 0.0
    """‖X‖²."""
    error: float = 0.0
    """‖X − XBBᵀ‖²."""
    projected: Array | float = 0.0
    """‖Xb‖² for each component."""
    scatter_product: Array | None = None
    """XᵀXB, from a pass over rows."""
    residual_squares: Array | float = 0.0
    """‖XᵀXb − λb‖² / λ₁² for each component, from a pass over columns."""
    scores: Array | None = None
    """XB, from a pass over columns that was not given it."""
    sampled_scores: PiecewiseRows = field(default_factory=PiecewiseRows)
    """The weighted scores of every `stride`-th sample."""
    bins: dict[int, Any] = field(default_factory=dict)
    """The bins of each binning, by its index. It is empty until there are scores."""


@dataclass(frozen=True, eq=False)
class EvaluationPass(Pass[EvaluationSums]):
    """The error is summed from the residuals x − BBᵀx, so error = total − projected is a check."""

    projection: Projection
    preprocessor: Preprocessor
    precision: Precision
    eigenvalues: Array | None
    """The eigenvalues of XᵀX. If given, the residual of each component is computed."""
    scores: Array | None = None
    """XB. Without it, a pass over columns computes only that."""
    cached_preparation: PanelPreparation | None = None
    """The preparation of the cached panels that it folds. See `adapt_to_cache`."""
    binnings: tuple[Binning[Any], ...] = ()
    buffer_bytes: int = 0
    """The size of each task's buffer for the scores that are written during the pass."""
    device: Device = field(default_factory=get_device)

    label = "evaluation"
    command = "evaluate"

    @cached_property
    def preparation(self) -> PanelPreparation:
        return self.cached_preparation or self.projection.create_preparation(
            self.preprocessor, self.precision, self.device
        )

    def adapt_to_cache(self, preparation: object) -> Self | None:
        """Accept the panels of a fit in the same precision, which is never a quantized one."""
        if not isinstance(preparation, PanelPreparation):
            return None
        required = self.preparation
        if preparation.factor is None:  # as for a covariance matrix; `fold` then applies the factor
            required = replace(required, factor=None)
        if preparation.model_center or not required.has_same_values(preparation):
            return self if preparation is self.preparation else None
        # The fit has searched these samples for outliers, and no moments are needed.
        preparation = replace(preparation, outlier_metric=None, measures_squares=False)
        return replace(self, cached_preparation=preparation)

    def get_requirements(self) -> tuple[PassRequirements, PassRequirements]:
        rows, columns = self.estimate_requirements(
            self.preprocessor, len(self.projection.components), self.precision
        )
        columns = replace(columns, reserved_bytes=columns.reserved_bytes + self.buffer_bytes)
        return rows.add_state_bytes(self.buffer_bytes), columns

    @staticmethod
    def estimate_requirements(
        preprocessor: Preprocessor, component_count: int, precision: Precision
    ) -> tuple[PassRequirements, PassRequirements]:
        """Return the requirements of a pass over rows and of a pass over columns."""
        sample_count, feature_count = preprocessor.shape
        rows, columns = estimate_projection_requirements(
            preprocessor, component_count, precision, product_count=3
        )
        band_bytes = min(feature_count, MIN_BAND_ROWS) * component_count * precision.dtype.itemsize
        bin_bytes = estimate_binning_bytes(preprocessor.samples.selected.total)
        # The sampled scores exist twice: in pieces, and assembled.
        result_bytes = 2 * 8 * min(sample_count, MAX_SAMPLED_SCORES) * component_count + bin_bytes
        rows = replace(rows.add_state_bytes(band_bytes + bin_bytes), reserved_bytes=result_bytes)
        return rows, replace(columns, reserved_bytes=columns.reserved_bytes + result_bytes)

    @property
    def binned_stds(self) -> Array:
        """The unit of each binned component's scores."""
        stds = np.sqrt(self.projection.variances[:PLOTTED_COMPONENT_COUNT])
        return np.where(stds > 0, stds, stds[0] or 1)

    @property
    def stride(self) -> int:
        return ceil_div(self.preprocessor.shape[0], MAX_SAMPLED_SCORES)

    def should_read_range(self, axis: int, index_range: slice) -> bool:
        return self.preprocessor.should_read_range(axis, index_range)

    def prepare(self, block: Block, buffer_pool: BufferPool | None) -> PreparedPanel | None:
        return self.preparation.prepare_panel(block, buffer_pool)

    def _create_binner(self, sums: EvaluationSums) -> ScoreBinner:
        weights = self.preprocessor.samples.weights
        return ScoreBinner(self.binnings, sums.bins, self.binned_stds, weights)

    def record_all_scores(self, sums: EvaluationSums, scores: Array) -> None:
        """Add the weighted `scores` of all samples to the `sums` of a pass over columns."""
        self._record_scores(sums, binner := self._create_binner(sums), 0, scores)
        binner.flush()

    def _record_scores(
        self, sums: EvaluationSums, binner: ScoreBinner, first_row: int, scores: Array
    ) -> None:
        binner.add(first_row, scores)
        sums.projected += np.einsum("ij,ij->j", scores, scores, dtype=float)
        sampled = scores[-first_row % self.stride :: self.stride].copy()
        start = ceil_div(first_row, self.stride)
        sums.sampled_scores.add(slice(start, start + len(sampled)), sampled)

    @property
    def _residual_unit(self) -> float:
        """λ₁. Squared residuals are fourth powers of the data, and could overflow unscaled."""
        return 1.0 if self.eigenvalues is None else float(self.eigenvalues[0]) or 1.0

    def _sum_residual_squares(self, scatter_product: Array, columns: slice) -> Array:
        """Return the terms of ‖XᵀXb − λb‖² / λ₁² for `columns`, given those rows of XᵀXB."""
        residuals = scatter_product - self.projection.components[:, columns].T * self.eigenvalues
        residuals /= self._residual_unit
        return np.asarray(np.einsum("ij,ij->j", residuals, residuals))

    def fold(
        self,
        items: Iterable[PreparedPanel],
        buffer_pool: BufferPool,
        on_scores: Callable[[Array], object] | None = None,
    ) -> EvaluationSums:
        """Call any `on_scores` with each panel's weighted scores before requesting the next."""
        device, sums, scatter_product = self.device, EvaluationSums(), None
        basis = self.projection.get_basis(self.precision.dtype, device)
        all_scores = None if self.scores is None else device.to_device(self.scores)
        binner = self._create_binner(sums)
        for item in items:
            panel = item.consume(self.projection.mean, buffer_pool)
            if item.factor is None and self.projection.factor is not None:
                panel.scale(None, self.projection.factor[item.columns])
            if item.axis != ROWS and all_scores is None:
                terms = device.to_host(panel.multiply(basis[item.columns, :]))
                sums.scores = add_optional(sums.scores, terms.astype(float))
                continue
            sums.total += panel.sum_squares()
            require_finite(np.asarray(sums.total))
            if item.axis != ROWS and all_scores is not None:
                panel = panel.transpose()
                product = panel.multiply(all_scores)
                if self.eigenvalues is not None:
                    sums.residual_squares += self._sum_residual_squares(
                        device.to_host(product), item.columns
                    )
                sums.error += panel.sum_residual_squares(
                    basis[item.columns, :], all_scores, product
                )
                continue
            scores = panel.multiply(basis)
            self._record_scores(
                sums, binner, item.rows.start, host_scores := device.to_host(scores)
            )
            if self.eigenvalues is not None:
                if scatter_product is None:
                    scatter_product = RunningSum(device, panel, basis.shape[1], compact=True)
                panel.add_transposed_product(scores, scatter_product.get_target(panel.shape[0]))
            sums.error += panel.sum_residual_squares(scores, basis, scores)
            if on_scores:
                on_scores(host_scores)
        binner.flush()
        sums.scatter_product = scatter_product.finalize() if scatter_product else None
        return sums

    def merge(self, first: EvaluationSums, second: EvaluationSums) -> EvaluationSums:
        first.total += second.total
        first.error += second.error
        first.projected += second.projected
        first.residual_squares += second.residual_squares
        first.scatter_product = add_optional(first.scatter_product, second.scatter_product)
        first.scores = add_optional(first.scores, second.scores)
        first.sampled_scores.merge(second.sampled_scores)
        for bins, other_bins in zip(first.bins.values(), second.bins.values(), strict=False):
            bins.merge(other_bins)
        first.bins = first.bins or second.bins
        return first

    def assemble_sampled_scores(self, sums: EvaluationSums) -> tuple[Array, Array]:
        """Return the stored index and the unweighted scores of every `stride`-th sample."""
        samples = self.preprocessor.samples
        indices = np.arange(0, samples.selected.size, self.stride)
        scores = sums.sampled_scores.assemble((len(indices), len(self.projection.components)))
        if samples.weights is not None:
            scores /= np.sqrt(samples.weights[indices])[:, None]
        if samples.selected.mask is None:
            return indices, scores
        return np.array(list(map(samples.selected.get_stored_index, indices.tolist()))), scores

    def compute_residual_norms(self, sums: EvaluationSums) -> Array:
        """Return ‖XᵀXb − λb‖ for each component."""
        squares = sums.residual_squares
        if (product := sums.scatter_product) is not None:
            bands = split_range(len(product), _BAND_VALUE_COUNT // product.shape[1])
            squares = sum(self._sum_residual_squares(product[band], band) for band in bands)
        return np.asarray(np.sqrt(squares) * self._residual_unit)
