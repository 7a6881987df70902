"""Run the evaluation: one pass over rows, or a pass for the scores and then one over columns."""

from dataclasses import replace

import numpy as np

from streampca.backends.float64 import FLOAT64_PRECISION
from streampca.basics import COLUMNS, ROWS, Array
from streampca.blocks.block import NonFiniteError, require_finite
from streampca.evaluation.evaluation_pass import EvaluationPass, EvaluationSums
from streampca.evaluation.scored_evaluation import ScoredEvaluationPass, find_evaluated_rows
from streampca.execution.cost import Schedule
from streampca.execution.runner import Runner
from streampca.execution.schedule import find_schedule
from streampca.preprocessing.statistics_passes import measure_totals
from streampca.projection.driver import (
    compute_score_sums,
    find_projection_schedule,
    require_projection_schedule,
    write_score_sums,
)
from streampca.projection.projection import MISSING_COUNT, SCORES
from streampca.projection.score_passes import ScorePass, WritePass

# Scores are weighted scores divided by √w. With a smaller w, float32 could underflow first.
_MIN_FLOAT32_WEIGHT = 1e-20


def _extract_scores(evaluation: EvaluationPass, sums: Array, rows: slice | Array) -> Array:
    """Return the scores in `sums[rows]`. Raise NonFiniteError if a sample must be left out."""
    is_unusable = sums[rows, MISSING_COUNT]
    if evaluation.projection.missing == "mean":  # only a sample with no value at all
        is_unusable = is_unusable == evaluation.preprocessor.shape[1]
    if is_unusable.any():
        raise NonFiniteError
    return np.array(sums[rows, SCORES], order="C")


def _compute_weighted_scores(
    runner: Runner, evaluation: EvaluationPass, schedule: Schedule, output: WritePass | None
) -> Array:
    """Return the N×M weighted scores from a pass over columns, which also fills any `output`."""
    if output is None:
        score_pass = ScorePass(evaluation.projection, evaluation.preprocessor, evaluation.precision)
        sums = compute_score_sums(runner, score_pass, schedule)
        return _extract_scores(evaluation, sums, slice(None))
    samples, preprocessor = evaluation.preprocessor.samples, output.preprocessor
    if (is_evaluated := find_evaluated_rows(evaluation, output)) is None:  # reuse the totals
        preprocessor = replace(preprocessor, samples=replace(samples, weights=None))
    preprocessor = measure_totals(runner, preprocessor, COLUMNS)
    score_pass = replace(output.scores, preprocessor=preprocessor, precision=evaluation.precision)
    sums = compute_score_sums(runner, score_pass, schedule)
    scores = _extract_scores(
        evaluation, sums, slice(None) if is_evaluated is None else is_evaluated
    )
    if samples.weights is not None:
        scores *= np.sqrt(samples.weights)[:, None]
    write_score_sums(replace(output, scores=score_pass), sums)
    return scores


def _compute_cached_scores(
    runner: Runner, evaluation: EvaluationPass, schedule: Schedule, output: WritePass | None
) -> Array:
    """Return the N×M weighted scores from cached panels of columns, and fill any `output`."""
    scores = np.asarray(runner.run(evaluation, schedule).scores)
    require_finite(scores)
    if output:
        weights = evaluation.preprocessor.samples.weights
        sums = np.zeros((len(scores), output.scores.width), evaluation.precision.dtype)
        sums[:, SCORES] = scores if weights is None else scores / np.sqrt(weights)[:, None]
        write_score_sums(output, sums)
    return np.ascontiguousarray(scores, evaluation.precision.dtype)


def _has_other_rows(evaluation: EvaluationPass, output: WritePass | None) -> bool:
    """Return True if `output` has rows that `evaluation` does not select."""
    return output is not None and find_evaluated_rows(evaluation, output) is not None


def _choose_schedule(
    runner: Runner, evaluation: EvaluationPass, output: WritePass | None
) -> Schedule:
    """Return a schedule that the panel cache serves, and otherwise the fastest."""
    source, resources = runner.source, runner.resources
    schedule = require_projection_schedule(source, resources, evaluation)
    has_other_rows = _has_other_rows(evaluation, output)
    if (layout := runner.cache_layout) and not (has_other_rows and layout.schedule.axis == COLUMNS):
        requirements = evaluation.get_requirements()[layout.schedule.axis]
        if layout.preparation and not has_other_rows:
            requirements = requirements.with_preparation_of(layout.schedule.requirements)
        cache_axis_schedule = find_schedule(source, resources, requirements)
        if cache_axis_schedule and runner.find_cached_pass(evaluation, cache_axis_schedule):
            return cache_axis_schedule
    if output and has_other_rows and schedule.axis == COLUMNS:
        evaluation = replace(evaluation, preprocessor=output.preprocessor)
        return require_projection_schedule(source, resources, evaluation)
    return schedule


def run_evaluation_pass(
    runner: Runner, evaluation: EvaluationPass, output: WritePass | None = None
) -> tuple[EvaluationPass, EvaluationSums]:
    """Return `evaluation` as it was run, and its sums. Any `output` is filled in the same read."""
    if output:
        evaluation = replace(evaluation, buffer_bytes=output.store.buffer_bytes)
    weights = evaluation.preprocessor.samples.weights
    if weights is not None and weights.min() < _MIN_FLOAT32_WEIGHT:
        evaluation = replace(evaluation, precision=FLOAT64_PRECISION)
    if evaluation.precision.fallback and not find_projection_schedule(
        runner.source, runner.resources, evaluation.get_requirements()
    ):
        # float64 needs no second copy of the components, and a fit has planned for it.
        evaluation = replace(evaluation, precision=FLOAT64_PRECISION)
    schedule = _choose_schedule(runner, evaluation, output)
    preprocessor = measure_totals(runner, evaluation.preprocessor, schedule.axis)
    evaluation = replace(evaluation, preprocessor=preprocessor)
    if schedule.axis == ROWS:
        data_pass = ScoredEvaluationPass.create(evaluation, output) if output else evaluation
        return evaluation, runner.run(data_pass, schedule, is_last=True)
    layout = runner.cache_layout
    has_same_rows = not _has_other_rows(evaluation, output)
    has_panels = layout and layout.preparation and runner.find_cached_pass(evaluation, schedule)
    compute_scores = (
        _compute_cached_scores if has_panels and has_same_rows else _compute_weighted_scores
    )
    scores = compute_scores(runner, evaluation, schedule, output)
    sums = runner.run(replace(evaluation, scores=scores), schedule, is_last=True)
    evaluation.record_all_scores(sums, scores)
    return evaluation, sums
