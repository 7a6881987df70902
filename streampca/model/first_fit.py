"""Fit a model to data that the solver can read more than once."""

from dataclasses import replace
from functools import partial

import numpy as np

from streampca.covariance import incremental
from streampca.covariance.incremental import CovarianceState
from streampca.execution.runner import Runner
from streampca.fitting import fit_loop
from streampca.model.evaluating.coloring import require_readable_colors
from streampca.model.model import Model
from streampca.model.new_data import describe_options
from streampca.model.plan import plan_fit
from streampca.model.state.dominant_sample import describe_sample
from streampca.model.state.fit import History
from streampca.model.state.result import build_fit
from streampca.model.state.sample_identity import compute_samples_identity
from streampca.model.updating.input_manifest import (
    Entry,
    build_entries,
    create_digest_pass,
    store_digests,
)
from streampca.options import Options, list_option_names
from streampca.preprocessing.covariates import get_vector_name
from streampca.preprocessing.pipeline import Preprocessor
from streampca.solvers.result import FitResult


def create_history(options: Options, preprocessor: Preprocessor) -> History:
    """Return the history of a fit with `options` on the data that `preprocessor` selects."""
    described_options = describe_options(options, list_option_names("data", "model", "solver"))
    described_options["missing"] = options.missing_policy
    if name := get_vector_name(options.color_by):
        described_options["color_by"] = name
    mask = preprocessor.pipeline.features.mask
    unselected = np.flatnonzero(~mask).tolist() if mask is not None and options.updatable else []
    sample_count, feature_count = preprocessor.shape
    return History(
        described_options,
        samples_offered=sample_count,
        features_offered=feature_count,
        unselected=unselected,
    )


def _fit_updatable(runner: Runner) -> tuple[FitResult, CovarianceState, list[Entry]]:
    """Return the fit, its covariance state, and the manifest entries that `update` needs."""
    job, source_name = runner.job, runner.source.source_name
    multiplier, (entries, undigested) = job.multiplier, build_entries(job)
    digest_pass = create_digest_pass(entries, job.source.shape[1]) if undigested else None
    covariance, digests = incremental.accumulate(
        runner, job.preprocessor, job.options.missing_policy, digest_pass
    )
    store_digests(undigested, digests or {})
    fit_result = incremental.solve_state(
        covariance, job.options, multiplier, job.dataset.features, source_name
    )
    return fit_result, covariance, entries


def fit_model(runner: Runner) -> tuple[Model, Preprocessor]:
    """Fit the job of `runner`. Return the model, and the preprocessor of the fitted samples."""
    dataset, options, preprocessor = runner.job.dataset, runner.job.options, runner.job.preprocessor
    plan = plan_fit(runner.job, runner.resources)  # also validates an updatable fit
    require_readable_colors(runner)
    covariance = None
    if options.updatable:
        fit_result, covariance, entries = _fit_updatable(runner)
    else:
        fit_result, entries = fit_loop.fit(runner, plan), dataset.describe_inputs()
    history = replace(
        create_history(options, preprocessor),
        passes=runner.rounded_pass_count,
        features_not_variable=fit_result.non_variable_feature_count,
        files=entries,
        samples_identity=compute_samples_identity(dataset, preprocessor.samples),
    ).add_observations(runner.observations, fit_result, partial(describe_sample, dataset))
    model = build_fit(
        Model, fit_result, options, dataset.features, runner.job.reading, history, covariance
    )
    return model, replace(
        preprocessor,
        pipeline=fit_result.pipeline,
        samples=fit_result.samples or preprocessor.samples,
    )
