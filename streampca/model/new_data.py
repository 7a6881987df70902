"""Open data for a fitted model, and compute a job's identity."""

import uuid
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from dask.tokenize import tokenize

import streampca
from streampca.basics import Array
from streampca.blocks.subset import Subset
from streampca.dataset.alignment import require_aligned
from streampca.dataset.counts import contains_counts, create_double_normalization_error
from streampca.dataset.dataset import Dataset
from streampca.dataset.feature_layout import list_variables
from streampca.dataset.indexing.indexer import ABSENT
from streampca.dataset.quantities import Quantity, require_same_quantity
from streampca.dataset.reading import Reading
from streampca.errors import InputError, redact_url
from streampca.model.state.fit import Fit
from streampca.options import COUNT_STEPS, Options, list_option_names, spelling
from streampca.preprocessing.job import Job
from streampca.preprocessing.pipeline import Pipeline
from streampca.readers.labels import Axes
from streampca.readers.source import Source

_RESOLVED_OPTIONS = ("select_features", "feature_multiplier")
_DISPLAY_OPTIONS = ("plots",)


def require_as_fitted(
    dataset: Dataset, features: Axes, reading: Reading, pipeline: Pipeline, model_name: str
) -> None:
    """Raise `InputError` unless `dataset` has the features and quantity of `model_name`'s data."""
    # A sample's total or norm may include the features that the components exclude.
    is_used = None if pipeline.steps else pipeline.features.mask
    normalizes = any(step.option in COUNT_STEPS for step in pipeline.steps)
    variables = [(dataset, features, reading, is_used)]
    if dataset.variable_datasets:
        triples = zip(dataset.variables, list_variables(features), reading.variables, strict=True)
        variables = [
            (variable, layout.axes, expected, None if is_used is None else is_used[layout.columns])
            for variable, layout, expected in triples
        ]
    advice = (
        f"If that is meant, name it with {spelling.format_option('dataset')}, or rename a "
        "DataArray."
    )
    for variable, axes, expected, mask in variables:
        # An array that `dataset` names is accepted under any name.
        name = expected.quantity if variable.options.dataset is None else ""
        quantity, subject = Quantity(name, expected.units), f"{model_name} was fitted on"
        for input_array in variable.selected_inputs:
            source_name = input_array.source.source_name
            require_aligned(axes, input_array, model_name, source_name, mask)
            require_same_quantity(quantity, input_array.quantity, subject, source_name, advice)
            if normalizes and expected.log_scaled and contains_counts(input_array.stored.source):
                raise create_double_normalization_error(f"The data of {model_name}", source_name)
            if normalizes and not expected.log_scaled and input_array.is_normalized:
                raise create_double_normalization_error(source_name, f"the data of {model_name}")


def find_absent_features(dataset: Dataset, used: Subset) -> Iterator[tuple[Source, Array]]:
    """Yield each input that lacks some of a model's `used` features, with their indices."""
    for variable, layout in zip(dataset.variables, list_variables(dataset.features), strict=True):
        for input_array in variable.selected_inputs:
            if (indexer := input_array.get_indexer(samples=False)).has_absent:
                is_absent = indexer.compute_flat_indices() == ABSENT
                absent = layout.columns.start + np.flatnonzero(is_absent)
                if (absent := absent if used.mask is None else absent[used.mask[absent]]).size:
                    yield input_array.source, absent


def open_new_data(fit: Fit, data: object, options: Options, *, weighted: bool = True) -> Job:
    """Open `data` as the data of `fit` was opened, and check that it matches."""
    job = Job.open(
        data,
        options,
        fit.reading,
        fit.projection.pipeline,
        weighted=weighted,
        features=fit.features,
    )
    require_as_fitted(job.dataset, fit.features, fit.reading, fit.projection.pipeline, "the model")
    features = fit.projection.pipeline.features
    for source, absent in find_absent_features(job.dataset, features):
        if len(absent) == features.size:
            raise InputError(
                f"{source.source_name} has none of the {features.size:,} features that the model "
                f"uses, such as {fit.features.get_item_name(int(absent[0]))}. Give data with those "
                "features."
            )
    return job


def describe_options(options: Options, names: Iterable[str]) -> dict[str, Any]:
    """Return the options `names` as JSON values, without credentials."""

    def redact_value(value: object) -> object:
        if isinstance(value, list):
            return list(map(redact_value, value))
        return redact_url(value) if isinstance(value, str) else value

    return {name: redact_value(value) for name, value in options.to_json(names).items()}


def _list_in_memory_values(dataset: Dataset) -> list[object]:
    """Return the arrays to hash for the inputs that are in no file."""
    contents = (
        each.source.content for each in dataset.selected_inputs if not each.source.locations
    )
    return [
        (np.asarray(values), values.mask) if isinstance(values, np.ma.MaskedArray) else values
        for values in contents
    ]


def compute_job_identity(command: str, job: Job, fit: Fit | None = None) -> str:
    """Return a token of everything that affects the result of `job`, but not of how it is run.

    It is random if the inputs cannot be verified as unchanged.
    """
    dataset, preprocessor, options = job.dataset, job.preprocessor, job.options
    if not dataset.is_verifiable:
        return uuid.uuid4().hex
    samples = preprocessor.samples
    ignored = (*_RESOLVED_OPTIONS, *_DISPLAY_OPTIONS)
    names = [
        n for n in list_option_names("model", "solver", "output", "finish") if n not in ignored
    ]
    model = fit and (
        fit.projection.components,
        fit.projection.mean.origin,
        fit.projection.factor,
        fit.history.options,
    )
    token: str = tokenize(
        (command, streampca.__version__, options.to_json(names), model),
        (dataset.fingerprint, _list_in_memory_values(dataset)),
        [location.path for location in dataset.source.locations],
        (samples.selected.mask, samples.weights, preprocessor.pipeline.features.mask),
        samples.design and (samples.design.groups, samples.design.covariates),
        job.multiplier,
    )
    return token
