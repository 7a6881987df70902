"""Fit the steps that the options request, in as few passes as they allow. No step is named here.

A fit calls `fit_before_planning`, then takes the next of `iter_fit_stages` whenever a pass meets a
non-finite value, and calls `complete_standardizer` before it executes a plan.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from streampca.backends.float64 import FLOAT64_PRECISION
from streampca.basics import COLUMNS, Array
from streampca.blocks.moments import Mean
from streampca.blocks.subset import Subset
from streampca.errors import OptionError
from streampca.execution.resources import Resources
from streampca.execution.runner import Runner
from streampca.options import Options
from streampca.preprocessing.base import FITTED_RESOLUTION, FittedScaling, SampleScaling
from streampca.preprocessing.centered_pass import CenteredPass
from streampca.preprocessing.fit_state import FitState, create_statistics_pass, get_design
from streampca.preprocessing.job import Job
from streampca.preprocessing.missing_policy import MissingPolicy, iter_stages
from streampca.preprocessing.panels import PanelPreparation
from streampca.preprocessing.pipeline import Pipeline, Preprocessor
from streampca.preprocessing.standardizer import Standardizer
from streampca.preprocessing.statistics_passes import (
    choose_statistics_schedule,
    measure_sample_totals,
    measure_totals,
    schedule_statistics_pass,
)
from streampca.preprocessing.steps import create_steps, list_steps_to_fit


class StepRequirements:
    """What it takes to fit the steps that `options` request, if no value is missing."""

    def __init__(self, options: Options) -> None:
        self._options, self.steps = options, list_steps_to_fit(options)
        self.one_pass_conflict = self.steps[0].find_fit_option(options) if self.steps else None
        """An option that rules out a fit in one pass."""
        self.needs_sample_totals = any(issubclass(step, SampleScaling) for step in self.steps)
        self.needs_feature_sums = any(step.needs_feature_sums for step in self.steps)
        self.needs_moments = any(step.needs_moments for step in self.steps)
        self.reads_before_planning = self.needs_sample_totals or self.needs_feature_sums
        self.provides_std = False
        """Whether the last statistics pass gives each feature's final standard deviation."""
        self._statistics_pass_count = 0
        for step in self.steps:
            if step.needs_feature_sums:
                self._statistics_pass_count += not self.provides_std
                self.provides_std = step.preserves_sums

    def count_passes(self, axis: int) -> int:
        """Return the number of passes before those of a solver that streams `axis`."""
        totals_pass_count = int(self.needs_sample_totals)
        if axis == COLUMNS:
            sample_steps = create_steps(vars(self._options))
            totals_pass_count = any(isinstance(step, SampleScaling) for step in sample_steps)
            totals_pass_count += any(issubclass(step, FittedScaling) for step in self.steps)
        needs_moments_pass = self.needs_moments and not self.provides_std
        return totals_pass_count + self._statistics_pass_count + needs_moments_pass


class FittedPreprocessing(NamedTuple):
    """The preprocessing with which a solver is tried."""

    preprocessor: Preprocessor
    standardizer: Standardizer
    filtered_feature_count: int = 0
    """The number of features that the steps removed."""


def predict_preprocessor(job: Job) -> Preprocessor:
    """Validate the steps of `job`, and return a preprocessor with the fit's expected shape."""
    preprocessor = job.preprocessor
    for step in list_steps_to_fit(job.options):
        preprocessor = step.predict_fit(job, preprocessor)
    return preprocessor


def estimate_peak_bytes(job: Job, resources: Resources) -> int:
    """Return the peak of the statistics pass, or 0. Raise `BudgetError` if it does not fit."""
    requirements, preprocessor = StepRequirements(job.options), job.preprocessor
    if not requirements.needs_feature_sums:
        return 0
    design, steps = get_design(preprocessor), requirements.steps
    estimate_cost = create_statistics_pass(job, preprocessor, design, steps).estimate_cost
    return choose_statistics_schedule(job.source, resources, preprocessor, estimate_cost).peak_bytes


def fit_before_planning(runner: Runner) -> Preprocessor:
    """Return the job's preprocessor, with its sample scaling fitted to the totals if requested."""
    options, preprocessor = runner.job.options, runner.job.preprocessor
    pipeline, scaling = preprocessor.pipeline, preprocessor.pipeline.sample_scaling
    if scaling is None or not scaling.find_fit_option(options):
        return preprocessor
    if options.missing_policy == "drop-samples":
        # The partial totals of samples that will be dropped must not affect the setting.
        unscaled = replace(preprocessor, pipeline=Pipeline(pipeline.features))
        resolved = MissingPolicy("drop-samples", fitting=True).resolve_missing(runner, unscaled)
        preprocessor = replace(preprocessor, samples=resolved.samples)
    preprocessor = measure_sample_totals(runner, preprocessor)
    samples = preprocessor.samples
    assert samples.totals is not None
    fitted = scaling.fit_to_totals(samples.selected.take(samples.totals), samples.weights)
    steps = tuple(fitted if step is scaling else step for step in pipeline.steps)
    return replace(preprocessor, pipeline=replace(pipeline, steps=steps))


def iter_fit_stages(
    runner: Runner, preprocessor: Preprocessor
) -> Iterator[tuple[FittedPreprocessing, bool]]:
    """Return the `iter_stages` of a fit. Its statistics pass also finds the missing values."""
    job, requirements = runner.job, StepRequirements(runner.job.options)
    policy = MissingPolicy(job.options.missing_policy, fitting=True)
    assumptions = (
        () if requirements.needs_feature_sums else policy.iter_assumptions(runner, preprocessor)
    )
    return iter_stages(
        (
            FittedPreprocessing(assumption, _create_standardizer(job, assumption))
            for assumption in assumptions
        ),
        lambda: _fit_steps(runner, preprocessor, requirements),
        runner.source.source_name,
    )


def _create_standardizer(job: Job, preprocessor: Preprocessor) -> Standardizer:
    multiplier = job.multiplier
    if multiplier is not None:  # it may be NaN for features that later prove to be all missing
        multiplier = preprocessor.pipeline.features.take(multiplier).copy()
        multiplier[~np.isfinite(multiplier)] = 0
    return Standardizer(job.options.center, job.options.scale, multiplier)


def check_multiplier(multiplier: Array | None, features: Subset) -> None:
    """Raise `OptionError` unless `multiplier` is finite for the retained `features`."""
    if multiplier is None:
        return
    if (invalid := np.flatnonzero(~np.isfinite(features.take(multiplier)))).size:
        index = features.get_stored_index(int(invalid[0]))
        raise OptionError(
            f"feature_multiplier is {multiplier[index]} for feature {index}. It must be finite."
        )


def _fit_steps(
    runner: Runner, preprocessor: Preprocessor, requirements: StepRequirements
) -> FittedPreprocessing:
    """Resolve the missing values, and fit every step whose statistics are accurate enough."""
    if not requirements.needs_feature_sums:  # the plan assumed that no value is missing
        runner.plan_reads(runner.planned_read_count + 1)
    state = FitState(runner, preprocessor, requirements.steps)
    state.fit_steps(infers_mask=requirements.needs_feature_sums)  # otherwise it has been tried
    preprocessor, pipeline = state.preprocessor, state.preprocessor.pipeline
    if state.allows_float32 and pipeline.fitted_steps and not pipeline.steps:
        preprocessor = replace(preprocessor, pipeline=replace(pipeline, allows_float32=True))
    standardizer = replace(_create_standardizer(runner.job, preprocessor), divisor=state.divisor)
    # If this is skipped, `complete_standardizer` or the solver measures the std about the mean.
    if state.needs_std and state.has_statistics and not state.residuals.is_inexact.any():
        regression = state.residuals.regression
        degrees_of_freedom = preprocessor.samples.sample_count.degrees_of_freedom
        std = np.sqrt(state.residuals.squares.clip(0) / degrees_of_freedom)
        fitted_rms = np.sqrt(regression.explained_squares / degrees_of_freedom)
        std[std <= FITTED_RESOLUTION * fitted_rms] = 0
        mean = Mean(regression.mean, np.zeros_like(std))
        preprocessor, standardizer = _fit_to_moments(
            runner.job.options, preprocessor, standardizer, mean, std
        )
    return FittedPreprocessing(preprocessor, standardizer, state.filtered_feature_count)


def _fit_to_moments(
    options: Options, preprocessor: Preprocessor, standardizer: Standardizer, mean: Mean, std: Array
) -> tuple[Preprocessor, Standardizer]:
    for step in list_steps_to_fit(options):
        preprocessor, standardizer = step.fit_to_moments(
            options, preprocessor, standardizer, mean, std
        )
    return preprocessor, replace(standardizer, std=std)


def complete_standardizer(
    runner: Runner,
    preprocessor: Preprocessor,
    standardizer: Standardizer,
    axis: int,
    *,
    forms_covariance: bool,
) -> tuple[Preprocessor, Standardizer]:
    """Measure the totals and moments that are still needed before a solver streams `axis`.

    A solver that streams columns, or `forms_covariance`, measures the std in its own first pass.
    """
    preprocessor = measure_totals(runner, preprocessor, axis)
    options, resolution = runner.job.options, preprocessor.pipeline.fitted_resolution
    solver_measures_std = (forms_covariance or axis == COLUMNS) and resolution is None
    needs_std = options.scale and not solver_measures_std
    if standardizer.std is not None or not (needs_std or StepRequirements(options).needs_moments):
        return preprocessor, standardizer
    schedule = schedule_statistics_pass(runner, preprocessor)
    preprocessor = measure_totals(runner, preprocessor, schedule.axis)
    sample_count = preprocessor.samples.sample_count
    sums = runner.run(CenteredPass(PanelPreparation(preprocessor, FLOAT64_PRECISION)), schedule)
    moments = sums.assemble_moments(sample_count.weight, preprocessor.shape[1])
    if resolution is None:
        std = moments.compute_std(sample_count.degrees_of_freedom)
    else:
        std = moments.compute_std(sample_count.degrees_of_freedom, resolution)
    return _fit_to_moments(options, preprocessor, standardizer, moments.mean, std)
