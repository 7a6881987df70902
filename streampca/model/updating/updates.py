"""Add new samples to an updatable model, counting no file twice."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from streampca.basics import Array
from streampca.blocks.observations import Observations
from streampca.blocks.subset import Subset
from streampca.covariance import incremental
from streampca.covariance.incremental import CovarianceState
from streampca.errors import InputError, OptionError
from streampca.execution.runner import Runner
from streampca.model.notes import Note, describe_distance, describe_fit, describe_new_input
from streampca.model.state.dominant_sample import describe_sample
from streampca.model.state.fit import Fit
from streampca.model.state.result import build_fit
from streampca.model.state.sample_identity import compute_samples_identity
from streampca.model.updating.input_manifest import InputManifest, build_row_mask, list_file_names
from streampca.options import COMMAND_OPTIONS, Options, spelling
from streampca.preprocessing.pipeline import Pipeline, Preprocessor
from streampca.preprocessing.steps import STEP_OPTIONS
from streampca.projection.projection import Projection

FINISH_OPTIONS = COMMAND_OPTIONS["Accumulator.finish"]
"""The options that apply after the samples have been accumulated."""
_REAPPLIED_OPTIONS = (*FINISH_OPTIONS, "missing", *STEP_OPTIONS)


def restore_update_state(fit: Fit) -> tuple[CovarianceState, Pipeline, Array | None]:
    """Return the covariance state of `fit`, and its pipeline and feature multiplier."""
    if fit.accumulated is None:
        raise OptionError(
            "The model cannot be updated: it keeps no covariance. "
            f"Fit it with {spelling.format_option('updatable', True)}."
        )
    # Features that were always missing so far are reconsidered, as a refit would.
    selected, pipeline = np.ones(fit.n_features, bool), fit.accumulated.pipeline
    selected[fit.history.unselected] = False
    multiplier = (
        None if fit.multiplier is None else pipeline.features.expand(fit.multiplier, np.nan)
    )
    return fit.accumulated, replace(pipeline, features=Subset(fit.n_features, selected)), multiplier


def get_reapplied_options(fit: Fit) -> dict[str, Any]:
    """Return the options of `fit` that also apply to new samples."""
    options = fit.history.options
    return {name: value for name, value in options.items() if name in _REAPPLIED_OPTIONS}


def _compute_mean_squared_scores(projection: Projection, update: CovarianceState) -> Array:
    """Return each component's mean squared score on the samples of `update`, from their scatter."""
    from scipy.linalg.blas import dsymm

    basis = projection.components * (1 if projection.factor is None else projection.factor)
    basis, origin = (
        update.pipeline.features.take(projection.pipeline.features.expand(values, 0))
        for values in (basis, projection.mean.origin)
    )
    offsets = basis @ ((update.moments.mean.origin - origin) + update.moments.mean.offset)
    # Only the lower triangle of the scatter is valid.
    squares = np.vecdot(basis, dsymm(1.0, update.matrix, basis.T, lower=True).T)
    return np.asarray(squares / update.sample_count.weight + offsets**2)


def update_model[F: Fit](runner: Runner, fit: F) -> tuple[F, list[str], list[Note]]:
    """Return the updated model, the files that `fit` already covered, and the update's notes."""
    previous, pipeline, multiplier = restore_update_state(fit)
    history, dataset, all_samples = fit.history, runner.job.dataset, runner.job.preprocessor.samples
    if any("signature" in entry for entry in history.files):
        from streampca.model.migrations import Format1Manifest

        manifest: InputManifest = Format1Manifest(fit, pipeline, runner)
    else:
        manifest = InputManifest(history.files, runner)
    duplicates = manifest.add_inputs()
    skipped_files = [name for entry in duplicates for name in list_file_names(entry)]
    is_new = ~build_row_mask(duplicates, dataset.shape[0])
    samples = all_samples.select(all_samples.selected.take(is_new))
    if not samples.selected.size:
        return fit, skipped_files, []
    n_components = runner.job.options.n_components or history.options["n_components"]
    overrides: dict[str, Any] = {"n_components": n_components}
    options = Options(**get_reapplied_options(fit) | overrides)
    source_name = dataset.source.source_name
    runner.observations = Observations()  # discard those of the files that are skipped
    update, _ = incremental.accumulate(
        runner, Preprocessor(pipeline, samples), options.missing_policy
    )
    mean_squares = _compute_mean_squared_scores(fit.projection, update)
    notes = describe_new_input(fit, runner.job)
    notes += describe_distance(fit.projection, mean_squares, update.sample_count.count)
    if history.options.get("select_samples") and runner.job.options.select_samples is None:
        message = "The fit's select_samples lists positions or labels, so it was not reapplied."
        notes.append({"code": "reading", "message": message, "warning": False})
    merged = incremental.merge_states(previous, update, options, fit.features, source_name)
    if merged is None:
        raise InputError(
            f"With {source_name}, every sample has missing values, so all are dropped."
        )
    fit_result = incremental.solve_state(merged, options, multiplier, fit.features, source_name)
    observations = runner.observations.select_features(update.feature_mask, merged.feature_mask)
    history = replace(
        history,
        options=history.options | overrides,
        files=manifest.entries,
        passes=runner.rounded_pass_count,
        samples_offered=history.samples_offered + samples.selected.size,
        samples_identity=compute_samples_identity(dataset, samples, history.samples_identity),
    ).add_observations(observations, fit_result, partial(describe_sample, dataset))
    model = build_fit(type(fit), fit_result, options, fit.features, fit.reading, history, merged)
    model_notes = describe_fit(model)
    return model, skipped_files, [note for note in notes if note not in model_notes] + model_notes
