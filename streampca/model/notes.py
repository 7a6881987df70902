"""Build the notes that describe what a command did to its data. docs/notes.md lists them.

The shell prints them, the JSON and the report contain them, and Python issues a `StreamPCAWarning`
for each one that is a warning.
"""

import math
import os
import warnings
from collections.abc import Iterable, Iterator
from typing import TypedDict

import numpy as np

from streampca.basics import Array
from streampca.blocks.observations import Observations
from streampca.dataset.reading import Reading
from streampca.errors import StreamPCAWarning
from streampca.model.new_data import find_absent_features
from streampca.model.state.fit import Fit
from streampca.options import COUNT_STEPS, spelling
from streampca.options.spelling import format_count
from streampca.preprocessing.job import Job
from streampca.preprocessing.steps.effects import Effects
from streampca.projection.projection import Projection
from streampca.readers.labels import format_names
from streampca.solvers.component_count import TIE_TOLERANCE

_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MAX_LISTED_FEATURES = 5
_MAX_LISTED_TIES = 8
_DOMINANT_FEATURE_FRACTION = 0.99
_MIN_FEATURE_COUNT = 3  # of fewer features, one is often dominant
_WARNING_FRACTION = 0.05  # of the values that are filled, or of the samples that are unscored
_MAX_RMS_SCORE = 4.0
_MAX_RMS_SCORE_MARGIN = 6.0  # divided by √N, so that a few samples may lie farther out


class Note(TypedDict):
    code: str
    message: str
    warning: bool
    """True if the result may be wrong or misleading."""


def _create_note(code: str, message: str, *, warning: bool = False) -> Note:
    return {"code": code, "message": message, "warning": warning}


SKIPPED_NOTE = _create_note(
    "skipped", "The output was written by an earlier run, whose notes are not repeated here."
)


def issue_warnings(notes: Iterable[Note]) -> None:
    """Issue a `StreamPCAWarning`, at the user's call, for each note that is a warning."""
    for note in notes:
        if note["warning"]:
            message = note["message"]
            warnings.warn(message, StreamPCAWarning, skip_file_prefixes=(_PACKAGE_DIRECTORY,))


def _describe_reading(reading: Reading) -> Iterator[Note]:
    return (
        _create_note("reading", note, warning=note in reading.warnings) for note in reading.notes
    )


def _describe_values(
    observations: Observations, value_count: int, missing: str, source_name: str
) -> Iterator[Note]:
    """Yield the notes on `value_count` values, which were read with the policy `missing`."""
    if count := observations.absent_chunk_count:
        message = f"{source_name} has absent chunks, read as the fill value: {count:,}."
        yield _create_note("absent_chunks", message, warning=True)
    if count := observations.filled_value_count:
        fraction = count / value_count
        method = "by least squares" if missing == "least-squares" else "with the mean"
        message = (
            f"Filled {format_count(count, 'missing value')} {method}: {100 * fraction:.3g}% "
            "of the values."
        )
        is_biased = missing != "least-squares" and fraction >= _WARNING_FRACTION
        if is_biased:
            message += " That shrinks scores and variances toward zero."
        yield _create_note("filled_values", message, warning=is_biased)
    if count := observations.zero_total_sample_count:
        message = (
            f"Samples with a total of zero: {count:,}. They cannot be normalized and stay zero, "
            f"far from the others. Leave them out with {spelling.format_option('select_samples')}."
        )
        yield _create_note("zero_total_samples", message, warning=True)
    if observations.non_integer_value_count:
        steps = " with ".join(map(spelling.format_option, COUNT_STEPS))
        message = (
            f"{steps} expects counts, but {source_name} has values that are not integers. "
            "If they are log-normalized already, they were normalized twice: give the raw counts."
        )
        yield _create_note("not_counts", message, warning=True)


def describe_distance(
    projection: Projection, mean_squares: Array, sample_count: int
) -> Iterator[Note]:
    """Yield a note if `sample_count` new samples lie far from the fitted data.

    `mean_squares` holds each component's mean squared score, before whitening. A weak component
    matters only if it is whitened, so it is otherwise judged by the components' mean variance.
    """
    variances = projection.variances
    if not variances.any():
        return
    references = variances if projection.whiten else variances.clip(variances.mean())
    references = np.where(references > 0, references, np.inf)
    component = int((mean_squares / references).argmax())
    limit = _MAX_RMS_SCORE + _MAX_RMS_SCORE_MARGIN / math.sqrt(sample_count)
    if mean_squares[component] > limit**2 * references[component]:
        message = (
            f"The data lies far from the fitted data's mean: its PC{component + 1} scores have a "
            f"root mean square of {math.sqrt(mean_squares[component]):.3g}, and the fitted "
            f"samples' of {math.sqrt(variances[component]):.3g}. Check that it has the same units "
            "and preprocessing, and is not counts in place of logarithms, or anomalies already."
        )
        if projection.whiten:
            message += " Whitening also amplifies rounding in a weak component: keep fewer."
        yield _create_note("far_from_fit", message, warning=True)


def describe_scores(
    projection: Projection, observations: Observations, sample_count: int, source_name: str
) -> list[Note]:
    """Return the notes on what a pass observed in `sample_count` samples that it projected."""
    value_count = sample_count * projection.pipeline.features.size
    notes = list(_describe_values(observations, value_count, projection.missing, source_name))
    if count := observations.unscored_sample_count:
        message = f"No result, because of missing values: {count:,} of {sample_count:,} samples."
        is_frequent = count >= _WARNING_FRACTION * sample_count
        is_warning = is_frequent and projection.missing != "drop-samples"
        notes.append(_create_note("unscored_samples", message, warning=is_warning))
    if scored_count := observations.scored_sample_count:
        mean_squares = np.asarray(observations.score_squares) / scored_count
        notes += describe_distance(projection, mean_squares, scored_count)
    return notes


def describe_new_input(fit: Fit, job: Job) -> list[Note]:
    """Return the notes on how a job's input was read for `fit`, which need no pass."""
    notes, features = list(_describe_reading(job.reading)), fit.projection.pipeline.features
    absent_features = find_absent_features(job.dataset, features)
    if most_incomplete := max(absent_features, key=lambda pair: len(pair[1]), default=None):
        source, absent = most_incomplete
        names = list(map(fit.features.get_item_name, absent[:_MAX_LISTED_FEATURES].tolist()))
        message = (
            f"{source.source_name} has only {features.size - len(absent):,} of the model's "
            f"{features.size:,} used features. The absent ones count as "
            f"{'zeros' if source.sparse else 'missing values'}: {format_names(names, len(absent))}."
        )
        notes.append(_create_note("absent_features", message, warning=True))
    return notes


def describe_new_data(fit: Fit, job: Job, observations: Observations) -> list[Note]:
    """Return the notes of a job that applied `fit` to its samples."""
    sample_count, source_name = job.preprocessor.shape[0], job.source.source_name
    score_notes = describe_scores(fit.projection, observations, sample_count, source_name)
    return describe_new_input(fit, job) + score_notes


def find_dominant_feature(fit: Fit) -> dict[str, str | float] | None:
    """Return the feature that has nearly all of the variance, as an ID column does, or None."""
    components, features = fit.projection.components, fit.projection.pipeline.features
    largest = int(np.abs(components[0]).argmax())
    fraction = fit.explained_variance_ratio @ np.square(components[:, largest])
    if features.size < _MIN_FEATURE_COUNT or fraction <= _DOMINANT_FEATURE_FRACTION:
        return None
    name = fit.features.get_item_name(features.get_stored_index(largest))
    return {"name": name, "share": float(fraction)}


def list_subtracted_effects(fit: Fit) -> list[str]:
    """Return a phrase for `center_by` and one for `regress_out`, if the fit had them."""
    if (effects := fit.projection.pipeline.get_step(Effects)) is None:
        return []
    terms, phrases = effects.terms, []
    if terms.center_by is not None:
        source = f" of {terms.center_by}" if terms.center_by else ""
        phrases.append(f"the means of {format_count(len(terms.groups), 'group')}{source}")
    if terms.regress_out:
        names = (name or "a vector" for name in terms.regress_out)
        phrases.append(f"the linear effect of {', '.join(names)}")
    return phrases


def count_excluded(fit: Fit) -> dict[str, int]:
    history, used_count = fit.history, fit.projection.pipeline.features.size
    return {
        "samples_with_gaps": history.samples_offered - fit.n_samples,
        "features_with_gaps": history.features_offered - history.features_not_variable - used_count,
        "features_not_variable": history.features_not_variable,
        "features_not_selected": fit.n_features - history.features_offered,
    }


def list_constant_features(fit: Fit, max_count: int) -> list[str | int]:
    indices = fit.constant_features[:max_count]
    names = fit.feature_names if indices.size else None
    return list((indices if names is None else names[indices]).tolist())


def _describe_left_out(fit: Fit) -> Iterator[Note]:
    counts = count_excluded(fit)
    for code, noun, title in (
        ("samples_with_gaps", "sample", "Left out for missing values"),
        ("features_with_gaps", "feature", "Left out for missing values"),
        ("features_not_selected", "feature", "Not selected"),
        ("features_not_variable", "feature", "Not highly variable"),
    ):
        if counts[code]:
            yield _create_note(code, f"{title}: {format_count(counts[code], noun)}.")
    if count := len(fit.constant_features):
        names = ", ".join(map(str, list_constant_features(fit, _MAX_LISTED_FEATURES)))
        names += ", …" if count > _MAX_LISTED_FEATURES else ""
        yield _create_note(
            "constant_features", f"Constant: {format_count(count, 'feature')} ({names})."
        )


def _describe_dominance(fit: Fit) -> Iterator[Note]:
    if feature := find_dominant_feature(fit):
        message = (
            f"One feature, {feature['name']}, holds {feature['share']:.2%} of the variance. "
            f"If that is only its units, give {spelling.format_option('scale', True)} or leave it "
            f"out with {spelling.format_option('select_features')}."
        )
        yield _create_note("dominant_feature", message, warning=True)
    if sample := fit.history.dominant_sample:
        message = (
            f"One sample, {sample['name']}, holds {sample['fraction']:.2%} of the variance. If it "
            f"is a header, a total or a fill value, leave it out with "
            f"{spelling.format_option('select_samples')}."
        )
        yield _create_note("dominant_sample", message, warning=True)


def _describe_spectrum(fit: Fit) -> Iterator[Note]:
    if count := int(np.count_nonzero(fit.explained_variance == 0)):
        message = (
            "Cannot be told from zero in float64, and so given a variance of 0: the last "
            f"{format_count(count, 'component')}."
        )
        yield _create_note("zero_variances", message)
    if groups := fit.near_ties:
        ranges = [f"PC{group[0] + 1}–{group[-1] + 1}" for group in groups]
        if len(ranges) > _MAX_LISTED_TIES:
            ranges[_MAX_LISTED_TIES - 1 : -1] = ["…"]
        count = fit.n_components
        discarded = f", of which PC{count + 1} was not kept" if groups[-1][-1] == count else ""
        message = (
            f"Numerically near-tied: {', '.join(ranges)}{discarded}. Neighbors in a run have "
            f"variances within {TIE_TOLERANCE:.0%}, so another solver may mix them. That is a "
            "matter of arithmetic, and says nothing of sampling error."
        )
        yield _create_note("near_ties", message)
    if fit.error_bound is not None:
        message = f"From a sketch: each variance may be too low by up to {fit.error_bound:.3g}."
        yield _create_note("sketch", message)


def describe_fit(fit: Fit) -> list[Note]:
    """Return the notes on a model and the data that it was fitted on."""
    history, notes = fit.history, list(_describe_reading(fit.reading))
    if effects := list_subtracted_effects(fit):
        notes.append(_create_note("subtracted", f"Subtracted {' and '.join(effects)}."))
    observations = Observations(
        absent_chunk_count=history.absent_chunks,
        filled_value_count=history.filled_value_count,
        zero_total_sample_count=history.zero_total_sample_count,
        non_integer_value_count=history.has_non_integer_counts or fit.reading.log_scaled,
    )
    value_count = fit.n_samples * fit.projection.pipeline.features.size
    return [
        *notes,
        *_describe_left_out(fit),
        *_describe_values(observations, value_count, "mean", "The input"),
        *_describe_dominance(fit),
        *_describe_spectrum(fit),
    ]
