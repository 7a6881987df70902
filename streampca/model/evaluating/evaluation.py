"""Evaluate a model on samples, and check the accuracy of its eigenpairs."""

import math
from dataclasses import replace

import numpy as np

from streampca.backends.float32 import FLOAT32_PRECISION, MIN_FLOAT32_TOL
from streampca.backends.integer.precision import INT16_PRECISION
from streampca.evaluation.driver import run_evaluation_pass
from streampca.evaluation.evaluation_pass import EvaluationPass
from streampca.evaluation.result import Evaluation, compute_allowed_residuals
from streampca.execution.runner import Runner
from streampca.model.evaluating.coloring import require_readable_colors
from streampca.model.evaluating.score_view_builder import ScoreViewBuilder
from streampca.model.notes import describe_new_data
from streampca.model.state.fit import Fit
from streampca.model.state.sample_identity import are_fitted_samples
from streampca.preprocessing.missing_policy import MissingPolicy
from streampca.preprocessing.pipeline import Preprocessor
from streampca.projection.driver import choose_precision
from streampca.projection.score_passes import WritePass

_MAX_FLOAT32_SPREAD = 100  # Σⱼ Sⱼⱼ vⱼ² / λ, up to which a score's rounding stays near 1e-6
_TOTAL_TOLERANCE = 1e-5  # above the rounding of float32 products


def allows_float32(fit: Fit) -> bool:
    """Return True if float32 products resolve the scores along the components of `fit`.

    A float32 fit has passed the precision check. Integer products can be exact, so an integer fit
    is no evidence, and its components are tested instead. So are those of an updatable fit, which
    is float64 whatever its data, unless its `tol` excludes float32.
    """
    projection, precision = fit.projection, fit.history.precision
    options = fit.history.options
    is_float64_for_updates = options.get("updatable") and options.get("tol", 0) >= MIN_FLOAT32_TOL
    if precision != INT16_PRECISION.name and not is_float64_for_updates:
        return precision == FLOAT32_PRECISION.name
    squares = (projection.std * (1 if projection.factor is None else projection.factor)) ** 2
    squared_scales = np.einsum("j,ij,ij->i", squares, projection.components, projection.components)
    return bool((squared_scales < _MAX_FLOAT32_SPREAD * projection.variances).all())


def _run_evaluation(
    runner: Runner,
    fit: Fit,
    preprocessor: Preprocessor,
    input_sample_count: int,
    output: WritePass | None,
    *,
    use_float32: bool,
) -> tuple[EvaluationPass, Evaluation]:
    projection, fitted_samples = fit.projection, fit.sample_count
    use_float32 = use_float32 and allows_float32(fit)
    if output and not output.scores.precision.fallback:  # its scores are requested in float64
        use_float32 = False
    precision = choose_precision(runner.source, fit.n_components, allows_float32=use_float32)
    # Residuals cost an extra product, and are meaningful only on the fitted samples.
    is_checkable = preprocessor.shape[0] == fitted_samples.count and fit.error_bound is None
    is_checkable &= projection.missing == fit.history.options["missing"]
    eigenvalues = projection.variances * fitted_samples.degrees_of_freedom if is_checkable else None
    view_builder = ScoreViewBuilder(runner.job, fit, preprocessor.samples.selected)
    evaluation_pass = EvaluationPass(
        projection, preprocessor, precision, eigenvalues, binnings=view_builder.binnings
    )
    evaluation_pass, sums = run_evaluation_pass(runner, evaluation_pass, output)
    sample_count, projected = preprocessor.samples.sample_count, np.asarray(sums.projected)
    allowed = compute_allowed_residuals(
        projection.variances,
        projected / fitted_samples.degrees_of_freedom,
        projection.floors,
        fit.history.options["tol"],
    )
    rows, scores = evaluation_pass.assemble_sampled_scores(sums)
    residual_norms = evaluation_pass.compute_residual_norms(sums) if is_checkable else None
    return evaluation_pass, Evaluation(
        n_samples=sample_count.count,
        total_variance=sums.total / sample_count.weight,
        reconstruction_error=max(0.0, sums.error / sample_count.weight),
        component_variance=projected / sample_count.weight,
        residuals=None if residual_norms is None else residual_norms / fitted_samples.weight,
        allowed_residuals=allowed * (fitted_samples.degrees_of_freedom / fitted_samples.weight),
        samples_left_out=input_sample_count - sample_count.count,
        sample_rows=rows,
        sample_scores=scores,
        views=view_builder.create_views(sums.bins, evaluation_pass.binned_stds),
        model_variances=tuple(projection.variances.tolist()),
    )


def evaluate_model(
    runner: Runner,
    fit: Fit,
    preprocessor: Preprocessor,
    output: WritePass | None = None,
    *,
    just_fitted: bool = False,
) -> Evaluation:
    """Measure `fit` on the samples of `preprocessor`, with residuals if it was fitted on them.

    `output` receives their scores in the same pass.
    """
    if not just_fitted:
        require_readable_colors(runner)
    policy = MissingPolicy(fit.projection.missing, fitting=False, fill=fit.projection.fill)

    def measure(attempted: Preprocessor, use_float32: bool) -> tuple[EvaluationPass, Evaluation]:
        return _run_evaluation(
            runner, fit, attempted, preprocessor.shape[0], output, use_float32=use_float32
        )

    evaluation_pass, result = policy.run(runner, preprocessor, measure)
    if result.within_tol is False:
        total = result.total_variance * evaluation_pass.preprocessor.samples.sample_count.weight
        fitted_total = fit.variance_sum * fit.sample_count.degrees_of_freedom
        same_total = math.isclose(total, fitted_total, rel_tol=_TOTAL_TOLERANCE)
        if not just_fitted and not are_fitted_samples(
            fit.history, runner.job.dataset, preprocessor.samples, same_total=same_total
        ):
            result = replace(result, residuals=None)
        elif evaluation_pass.precision.fallback:  # the check's own rounding must not fail a model
            _, result = _run_evaluation(
                runner,
                fit,
                evaluation_pass.preprocessor,
                preprocessor.shape[0],
                None,
                use_float32=False,
            )
    return result


def evaluate_new_data(runner: Runner, fit: Fit, output: WritePass | None = None) -> Evaluation:
    """Evaluate `fit` on the runner's samples, with notes on what was done to them."""
    result = evaluate_model(runner, fit, runner.job.preprocessor, output)
    # The notes use the evaluation's weighted scores instead of those of `output`.
    observations = replace(
        runner.observations,
        unscored_sample_count=result.samples_left_out,
        scored_sample_count=result.n_samples,
        score_squares=result.component_variance * result.n_samples,
    )
    return replace(result, notes=tuple(describe_new_data(fit, runner.job, observations)))
