"""Convert a fit to and from the model format: JSON metadata and named arrays.

Zarr stores and pickles share this encoding. docs/model-format.md defines its keys.
"""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from streampca.basics import Array
from streampca.blocks.moments import Mean, Moments, SampleCount
from streampca.blocks.subset import Subset
from streampca.covariance.incremental import CovarianceState
from streampca.dataset.feature_layout import FeatureLayout
from streampca.dataset.reading import Reading
from streampca.errors import InputError
from streampca.model.state.fit import Fit, History
from streampca.preprocessing.pipeline import Pipeline
from streampca.preprocessing.steps import (
    STEP_NAMES,
    create_steps,
    get_step_settings,
    restore_fitted_steps,
)
from streampca.projection.projection import Projection
from streampca.readers.labels import Axes, Coordinate

FORMAT_VERSION = 3
FEATURE_MASK = "kept_features"
# A step's vectors cannot have these names. The step `Fill` shares "fill" with the model.
_MODEL_ARRAY_NAMES = {
    FEATURE_MASK, "components", "explained_variance", "explained_variance_ratio", "mean",
    "mean_remainder", "std", "factor", "multiplier", "analysed_std", "scatter", "moments",
}  # fmt: skip


class StoredArray(NamedTuple):
    values: Array
    dims: tuple[str, ...] = ()
    per_feature: bool = True
    """True if there is a last axis, after `dims`, over the selected features."""


def require_readable_format(format_version: int, release: str, source_name: str) -> None:
    """Raise `InputError` if `format_version`, which `release` wrote, exceeds `FORMAT_VERSION`."""
    if format_version > FORMAT_VERSION:
        raise InputError(
            f"{source_name} is a model of format {format_version}, from streampca {release}. "
            f"This version reads up to format {FORMAT_VERSION}: upgrade streampca."
        )


def encode_axes(
    axes: Axes, add_labels: Callable[[Axes], Mapping[str, Coordinate]]
) -> dict[str, Any]:
    """Return the metadata of `axes`.

    `add_labels` stores the coordinates of some axes, and returns them under their array names.
    """
    pairs = zip(add_labels(axes).items(), axes.coordinates.items(), strict=True)
    labels = {
        array_name: {"name": name, "dims": coordinate.dims, "attrs": dict(stored.attrs)}
        for (array_name, stored), (name, coordinate) in pairs
    }
    metadata = {"names": axes.names, "shape": axes.shape, "named": axes.named, "labels": labels}
    if isinstance(axes, FeatureLayout):
        variables = [{"name": v.name, **encode_axes(v.axes, add_labels)} for v in axes.variables]
        return metadata | {"variables": variables}
    return metadata


def decode_axes(metadata: Mapping[str, Any], read_labels: Callable[[str], Array]) -> Axes:
    if "variables" in metadata:
        variables = {each["name"]: decode_axes(each, read_labels) for each in metadata["variables"]}
        return FeatureLayout.from_variables(variables)
    labels = {
        label["name"]: Coordinate.from_values(label["dims"], read_labels(name), label["attrs"])
        for name, label in metadata["labels"].items()
    }
    return Axes(tuple(metadata["names"]), tuple(metadata["shape"]), labels, metadata["named"])


def encode_pipeline(pipeline: Pipeline) -> dict[str, Any]:
    """Return the metadata of `pipeline`. Its feature mask and its steps' vectors are arrays."""
    metadata = get_step_settings(pipeline.steps)
    for step in pipeline.fitted_steps:
        metadata |= step.get_stored_metadata()
    return metadata | {
        "applied_steps": [step.get_name() for step in (*pipeline.steps, *pipeline.fitted_steps)],
        "allows_float32": pipeline.allows_float32,
        "had_gaps": pipeline.fill_values is not None,
    }


def _validate_vector_name(name: str) -> str:
    if name in _MODEL_ARRAY_NAMES:
        raise TypeError(f"A step cannot store a vector as {name!r}: the model has that array.")
    return name


def decode_pipeline(metadata: Mapping[str, Any], arrays: Mapping[str, Array]) -> Pipeline:
    if unknown := [name for name in metadata.get("applied_steps", ()) if name not in STEP_NAMES]:
        raise InputError(
            f"The model was fitted with {' and '.join(unknown)}, which this version does not "
            "have: upgrade streampca."
        )
    return Pipeline(
        Subset(len(arrays[FEATURE_MASK]), arrays[FEATURE_MASK]),
        create_steps(metadata),
        restore_fitted_steps(lambda name: arrays.get(_validate_vector_name(name)), metadata),
        metadata["allows_float32"],
    )


def encode_covariance(state: CovarianceState) -> dict[str, StoredArray]:
    return {
        "scatter": StoredArray(state.matrix.T, ("kept_feature", "kept_feature_2"), False),
        "moments": StoredArray(state.moments.to_table(), ("kept_feature", "moment"), False),
    }


def decode_moments(weight: float, table: Array) -> Moments:
    # Contiguous vectors, as after a fit: BLAS sums strided ones in another order.
    return Moments.from_table(weight, np.asfortranarray(table))


def decode_covariance(
    pipeline: Pipeline, metadata: Mapping[str, Any], arrays: Mapping[str, Array]
) -> CovarianceState:
    sample_count = SampleCount(**metadata["tally"])
    # Only a pickle has this key. It differs from the tally's weight by rounding.
    moments = decode_moments(metadata.get("moments_weight", sample_count.weight), arrays["moments"])
    matrix = arrays["scatter"].T
    return CovarianceState(pipeline, sample_count, moments, matrix, metadata["error_bound"])


def encode_metadata(fit: Fit) -> dict[str, Any]:
    """Return the metadata of `fit`, except `features`, which `encode_axes` returns."""
    return {
        "reading": asdict(fit.reading),
        "tally": asdict(fit.sample_count),
        "history": asdict(fit.history),
        "variance_sum": fit.variance_sum,
        "following": fit.trailing_variances.tolist(),
        "scree": fit.scree,
        "floors": fit.projection.floors.tolist(),
        "error_bound": fit.error_bound,
        **encode_pipeline(fit.projection.pipeline),
        "whiten": fit.projection.whiten,
        "missing": fit.projection.missing,
    }


def encode_arrays(fit: Fit) -> dict[str, StoredArray]:
    """Return the arrays of `fit`, except its labels."""
    projection, pipeline = fit.projection, fit.projection.pipeline
    vectors = {
        FEATURE_MASK: np.ones(pipeline.features.size, bool),
        "mean": projection.mean.origin,
        "mean_remainder": projection.mean.offset,
        "std": projection.std,
        "factor": projection.factor,
        "multiplier": fit.multiplier,
        "fill": projection.fill,
        "analysed_std": fit.analyzed_std,
    }
    arrays = {"components": StoredArray(projection.components, ("component",))}
    arrays |= {name: StoredArray(values) for name, values in vectors.items() if values is not None}
    for step in pipeline.fitted_steps:
        for name, vector in step.get_stored_vectors().items():
            arrays[_validate_vector_name(name)] = StoredArray(*vector)
    for name in ("explained_variance", "explained_variance_ratio"):
        arrays[name] = StoredArray(getattr(fit, name), ("component",), False)
    return arrays | (encode_covariance(fit.accumulated) if fit.accumulated else {})


def decode_fit[F: Fit](
    model_class: type[F], metadata: Mapping[str, Any], arrays: Mapping[str, Array], features: Axes
) -> F:
    """Return the fit. `arrays` cover the selected features, except the full `FEATURE_MASK`."""
    pipeline = decode_pipeline(metadata, arrays)
    projection = Projection(
        pipeline=pipeline,
        mean=Mean(arrays["mean"], arrays["mean_remainder"]),
        std=arrays["std"],
        factor=arrays.get("factor"),
        components=arrays["components"],
        variances=arrays["explained_variance"],
        whiten=metadata["whiten"],
        missing=metadata["missing"],
        fill=arrays.get("fill"),
        floors=np.array(metadata["floors"], float),
    )
    return model_class(
        projection=projection,
        features=features,
        reading=Reading.from_json(metadata["reading"]),
        sample_count=SampleCount(**metadata["tally"]),
        variance_sum=metadata["variance_sum"],
        trailing_variances=np.array(metadata["following"], float),
        multiplier=arrays.get("multiplier"),
        history=History(**metadata["history"]),
        error_bound=metadata["error_bound"],
        accumulated=decode_covariance(pipeline, metadata, arrays) if "scatter" in arrays else None,
        analyzed_std=arrays.get("analysed_std"),
        scree=tuple(metadata["scree"]),
    )
