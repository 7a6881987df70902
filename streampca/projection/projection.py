"""The fitted parameters that map samples to scores, and scores back to features."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from streampca.backends.columnwise import subtract_from_rows
from streampca.backends.cpu import CPU_DEVICE
from streampca.backends.device import Device
from streampca.backends.panel import DeviceArray
from streampca.backends.precision import Precision
from streampca.basics import ROWS, Array, DType, shift_range
from streampca.blocks import entries
from streampca.blocks.block import BadValueError, Block, SampleMetadata
from streampca.blocks.moments import Mean
from streampca.blocks.rounding import is_resolved
from streampca.options import FILLING_POLICIES
from streampca.preprocessing.missing_values import fill_missing
from streampca.preprocessing.panels import ModelCenter, PanelPreparation
from streampca.preprocessing.pipeline import Pipeline, Preprocessor
from streampca.preprocessing.steps.clip import Clip
from streampca.preprocessing.steps.completion import Completion
from streampca.preprocessing.steps.fill import Fill
from streampca.preprocessing.steps.poisson import Poisson

# A worker may raise this, and cannot know whether to spell the option for Python or the shell.
_MISSING_VALUE_ERROR = (
    "a missing value (NaN)",
    "Fill it, leave the sample out, or set the option missing to drop-samples, mean or "
    "least-squares",
)
SCORES, TOTAL, SQUARES, MISSING_COUNT = slice(-3), -3, -2, -1
"""The columns of a sample's sums. `compute_scores` replaces SQUARES with the error."""
T_SQUARED = MISSING_COUNT


@dataclass(frozen=True, eq=False)
class Projection:
    """The map z = Bᵀ ((x − mean) × factor) for a preprocessed sample x of D selected features.

    `components` is the M×D matrix Bᵀ. The other vectors have length D, or M for the components.
    """

    pipeline: Pipeline
    mean: Mean
    std: Array
    factor: Array | None
    components: Array
    variances: Array
    whiten: bool
    missing: str
    fill: Array | None
    """Each feature's mean before clipping, which replaces missing values if `missing` is mean."""
    floors: Array
    """The rounding error of each variance."""
    _bases: dict[tuple[DType, Device], DeviceArray] = field(default_factory=dict, init=False)

    def get_basis(self, dtype: DType, device: Device = CPU_DEVICE) -> DeviceArray:
        """Return the D×M basis B in `dtype` on `device`. It is cached."""
        if (key := (dtype, device)) not in self._bases:
            self._bases[key] = device.to_device(self.components.T.astype(dtype, copy=False))
        return self._bases[key]

    @property
    def sums_width(self) -> int:
        return len(self.components) - TOTAL

    @cached_property
    def rank(self) -> int:
        """The number of components whose variance is distinguishable from 0."""
        return int(np.count_nonzero(is_resolved(self.variances, self.floors)))

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_bases": {}}

    @cached_property
    def _clipped_fill(self) -> Array:
        """The fill values for a preprocessed block, to which `Clip` has been applied already."""
        if self.fill is None:
            return self.mean.origin
        clip = self.pipeline.get_step(Clip)
        return self.fill if clip is None else clip.clip_vector(self.fill)

    @property
    def _rejects_missing(self) -> bool:
        """Whether it is an error for a sample to lack some, but not all, of its values."""
        return self.missing in ("error", "drop-features")

    def create_preparation(
        self,
        preprocessor: Preprocessor,
        precision: Precision,
        device: Device,
        *,
        imputes: bool = False,
    ) -> PanelPreparation:
        """Return the preparation of the panels √w (x − mean) × factor.

        With `imputes`, it counts missing values and replaces them, for `compute_scores`.
        """
        impute = partial(self._impute, preprocessor) if imputes else None
        center = ModelCenter(self.mean, self.std, impute)
        return PanelPreparation(
            preprocessor, precision, factor=self.factor, model_center=center, device=device
        )

    def _impute(self, preprocessor: Preprocessor, block: Block) -> tuple[Block, Array]:
        """Return `block` with its missing values replaced, and their count in each row."""
        matrix, values = block.values, entries.get_values(block.values)
        rejects = self._rejects_missing and block.axis == ROWS
        # The error below needs the original values, and without steps they are the reader's.
        if rejects or not preprocessor.pipeline.changes_values:
            block = replace(block, values=entries.replace_values(matrix, values.astype(float)))
        with preprocessor.locate_errors(block):
            counts = fill_missing(block, self._clipped_fill[block.columns])
        if rejects and (is_incomplete := (counts > 0) & (counts < matrix.shape[1])).any():
            rows = shift_range(slice(0, 1), int(is_incomplete.argmax()))
            row = entries.slice_vectors(matrix, ROWS, rows)
            block = replace(block, values=row, rows=shift_range(rows, block.rows.start))
            mask = np.isnan(entries.get_values(row))
            raise preprocessor.create_value_error(block, mask, _MISSING_VALUE_ERROR)
        return block, counts

    def compute_scores(
        self, preprocessor: Preprocessor, first_row: int, sums: Array, *, diagnostics: bool
    ) -> Array:
        """Convert the complete `sums` of the samples from `first_row` to N×M scores, in place.

        With `diagnostics`, two columns follow: the error ‖x‖² − ‖z‖², and Hotelling's T² = Σ z²/λ.
        """
        missing_counts, scores = sums[:, MISSING_COUNT], sums[:, SCORES]
        if missing_counts.any():
            has_missing = missing_counts > 0
            is_empty = missing_counts == self.pipeline.features.size
            if self._rejects_missing and (is_incomplete := has_missing & ~is_empty).any():
                row = first_row + int(is_incomplete.argmax())
                stored_row = preprocessor.samples.selected.get_stored_index(row)
                raise BadValueError(stored_row, None, *_MISSING_VALUE_ERROR)
            sums[is_empty if self.missing in FILLING_POLICIES else has_missing] = np.nan
        if diagnostics:
            squares, rank = np.square(scores), self.rank
            sums[:, SQUARES] = (sums[:, SQUARES] - squares.sum(axis=1)).clip(0)
            sums[:, T_SQUARED] = squares[:, :rank] @ (1 / self.variances[:rank])
            sums[np.isnan(sums[:, SQUARES]), T_SQUARED] = np.nan  # at rank 0 the product gives 0
        if self.whiten:
            scores /= np.sqrt(self.variances).astype(sums.dtype)
        return np.delete(sums, TOTAL, axis=1) if diagnostics else scores

    def replace_missing_policy(self, missing: str) -> Projection:
        """Return this projection with the policy `missing` in place of the fitted one."""
        pipeline, fill = self.pipeline.with_step(Fill, None), None
        if missing == "mean":
            # The model is centered, so its clip limits are centered on the unclipped means.
            clip = pipeline.get_step(Clip)
            fill = self.mean.origin if clip is None else clip.center
        elif missing == "least-squares":
            completion = Completion(self.mean.origin, self.factor, self.components)
            pipeline = pipeline.with_step(Completion, completion)
            if poisson := pipeline.get_step(Poisson):
                pipeline = pipeline.with_step(Poisson, replace(poisson, completes_totals=True))
        return replace(self, pipeline=pipeline, missing=missing, fill=fill)

    def reconstruct(self, scores: Array, dtype: DType, metadata: SampleMetadata) -> Array:
        """Return mean + B z / factor for each row z of `scores`, with the preprocessing inverted.

        Features that are not selected are NaN. Clipping is not inverted, nor is the scaling of each
        sample to a total or a norm.
        """
        if self.whiten:
            scores = scores * np.sqrt(self.variances)
        values = scores.astype(dtype, copy=False) @ self.get_basis(dtype).T
        if self.factor is not None:
            values *= np.divide(
                1, self.factor, np.zeros_like(self.factor), where=self.factor != 0
            ).astype(dtype)
        subtract_from_rows(values, -self.mean.origin.astype(dtype), values)
        for fitted_step in reversed(self.pipeline.fitted_steps):
            fitted_step.invert(values, metadata)
        for step in reversed(self.pipeline.steps):
            step.invert(values)
        return self.pipeline.features.expand(values, np.nan)
