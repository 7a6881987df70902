"""Select highly variable genes, as scanpy does with `flavor="seurat"` and `n_top_genes`.

The method is that of Satija et al. (2015), Nature Biotechnology 33, 495-502.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from streampca.basics import Array, Matrix
from streampca.blocks import entries
from streampca.blocks.block import Block
from streampca.errors import InputError, OptionError
from streampca.options.spelling import format_option
from streampca.preprocessing.base import FeatureStatistic, Step
from streampca.preprocessing.elementwise import should_compile, sum_columns
from streampca.preprocessing.steps.log1p import Log1p

if TYPE_CHECKING:
    from streampca.preprocessing.fit_state import FitState
    from streampca.preprocessing.job import Job
    from streampca.preprocessing.pipeline import Preprocessor

_BIN_COUNT = 20
_MIN_MEAN = 1e-12  # replaces a mean of zero
_VARIANCE_RESOLUTION = 1e-13  # of the mean square; a smaller one-pass variance is rounding error


def _compute_normalized_dispersions(means: Array, variances: Array) -> Array:
    """Return each gene's log(variance / mean), as a z-score within its bin of log(1 + mean)."""
    means = np.where(means == 0, _MIN_MEAN, means)
    with np.errstate(all="ignore"):
        dispersions = np.log(np.where(variances > 0, variances / means, np.nan))
        log_means, scores = np.log1p(means), np.full(len(means), np.nan)
        if not (is_valid := ~np.isnan(dispersions)).any():
            return scores
        # The bins of `pandas.cut`, which takes longer to import than this step takes to fit.
        edges = np.linspace(np.nanmin(log_means), np.nanmax(log_means), _BIN_COUNT + 1)
        bins = np.digitize(log_means, edges[1:-1], right=True)
        for index in np.unique(bins[is_valid]):
            values = dispersions[mask := is_valid & (bins == index)]
            if len(values) == 1:  # the only gene in a bin scores 1
                scores[mask] = values / values
            else:  # the shift makes equal dispersions exactly 0
                values = values - values[0]
                scores[mask] = (values - values.mean()) / values.std(ddof=1)
    return scores


def _select_variable_genes(means: Array, variances: Array, count: int) -> Array:
    """Return a mask of the `count` most variable genes, and any that tie with the last.

    `means` and `variances` are of the values before the logarithm. A constant gene is not selected.
    """
    scores = _compute_normalized_dispersions(means, variances)
    ranked = np.sort(scores[~np.isnan(scores)])[::-1][:count]
    return np.asarray(scores >= ranked[-1]) if ranked.size else np.zeros(len(scores), bool)


def _get_log_base(job: Job) -> float | None:
    """Return the base of the logarithms that the inputs of `job` store, or None for e."""
    if job.options.log1p:
        return None
    variables = [each.variable for each in job.dataset.selected_inputs]
    if len(bases := {variable.log_base or math.e for variable in variables}) > 1:
        raise InputError(
            f"The inputs have different values of uns/log1p/base ({min(bases):g} and "
            f"{max(bases):g}), so their values are not comparable. Give counts throughout, such "
            f"as {format_option('dataset', 'layers/counts')}."
        )
    return variables[0].log_base


@dataclass(frozen=True)
class _CountMoments(FeatureStatistic):
    """The weighted sums of c and c², where the preprocessed values are log(1 + c)."""

    column_count = 2
    log_base: float | None
    is_log_last_step: bool
    """If so, c is taken before that step, which saves an exponential of every value."""

    @property
    def precedes_last_step(self) -> bool:
        return self.is_log_last_step

    def add_block(self, out: Array, matrix: Matrix, weights: Array) -> None:
        if not self.is_log_last_step:
            scale = 1.0 if self.log_base is None else np.log(self.log_base)
            exponents = entries.get_values(matrix) * scale
            matrix = entries.replace_values(matrix, np.expm1(exponents, out=exponents))
        out += np.transpose(sum_columns(matrix, weights))

    def compute_fused_sums(
        self, preprocessor: Preprocessor, raw: Block
    ) -> tuple[slice, Array] | None:
        scaling, steps = preprocessor.pipeline.sample_scaling, preprocessor.pipeline.steps
        has_other_steps = any(step is not scaling for step in steps[:-1])
        if not self.is_log_last_step or has_other_steps or not should_compile(raw.values):
            return None
        from streampca.backends.csr_kernels import compute_log1p_sums

        block, totals = preprocessor.select(raw)
        ones = np.ones(block.values.shape[0])
        factors = scaling.compute_factors(totals) if scaling and totals is not None else ones
        weights = ones if block.weights is None else block.weights
        sums = compute_log1p_sums(block.values, factors, weights)
        # The general path counts missing values, and reports invalid ones.
        return (block.columns, sums) if sums.size and np.isfinite(sums).all() else None


class HighlyVariable(Step):
    order = 30
    fit_options = ("highly_variable",)

    @classmethod
    def predict_fit(cls, job: Job, preprocessor: Preprocessor) -> Preprocessor:
        options = job.options
        assert options.highly_variable is not None
        if not options.log1p and (options.normalize_total or job.contains_counts()):
            raise OptionError(
                f"{format_option('highly_variable')} needs log-normalized counts, but "
                f"{job.source.source_name} would have no logarithm taken. Give "
                f"{format_option('normalize_total', 10000)} and {format_option('log1p', True)}."
            )
        indices = np.arange(preprocessor.shape[1])
        return preprocessor.with_features(indices < options.highly_variable)

    @classmethod
    def list_notes(cls, job: Job) -> list[str]:
        if (base := _get_log_base(job)) is None:
            return []
        return [f"highly_variable reads the values as logarithms of base {base:g}."]

    @classmethod
    def create_statistic(cls, job: Job) -> FeatureStatistic:
        steps = job.preprocessor.pipeline.steps
        return _CountMoments(_get_log_base(job), bool(steps) and isinstance(steps[-1], Log1p))

    @classmethod
    def fit(cls, state: FitState) -> None:
        sums, count = state.sums, state.job.options.highly_variable
        assert count is not None
        means, mean_squares = sums.get_statistic(_CountMoments).T / sums.observed_weights
        variances = mean_squares - means**2
        variances[variances <= _VARIANCE_RESOLUTION * mean_squares] = 0
        sample_count = state.preprocessor.samples.sample_count
        variances *= sample_count.weight / sample_count.degrees_of_freedom
        if not (mask := _select_variable_genes(means, variances, count)).any():
            raise InputError(
                f"No feature of {state.job.source.source_name} both varies and has a positive "
                f"mean, so {format_option('highly_variable')} cannot select any. Give counts, not "
                "centered or scaled values."
            )
        state.select_features(mask)
