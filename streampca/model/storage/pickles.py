"""Encode the state of a pickle in the model format, as built-in types and NumPy arrays.

A pickle names only `streampca.create_instance`, so internal classes can be renamed and moved.
The state has the encoded fields under `_STATE_KEY`, and any other attribute under its own name.
"""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields
from functools import wraps
from typing import Any

import numpy as np

import streampca
from streampca.basics import Array, Matrix
from streampca.blocks.entries import is_dense
from streampca.blocks.moments import Mean
from streampca.blocks.observations import Observations
from streampca.blocks.outliers import Candidate, Metric, OutlierSearch
from streampca.covariance.incremental import CovarianceState
from streampca.dataset.reading import Reading
from streampca.model.state.fit import Fit, History
from streampca.model.storage import encoding
from streampca.model.storage.encoding import FEATURE_MASK
from streampca.preprocessing.pipeline import Pipeline
from streampca.projection.projection import Projection
from streampca.readers.labels import Axes, Coordinate

_STATE_KEY = "streampca.state"  # not an identifier, so it cannot collide with an attribute
_FIT_FIELDS = {field.name for field in fields(Fit)}


@dataclass(frozen=True, eq=False)
class StreamSchema:
    """The features and preprocessing that the first block of a stream determines."""

    features: Axes
    reading: Reading
    pipeline: Pipeline
    multiplier: Array | None
    history: History


class Picklable:
    """The pickle hooks of `Model` and `Accumulator`, which a subclass may override."""

    __reduce__ = streampca.reduce_instance

    @staticmethod
    def _decode_state(state: dict[str, Any]) -> dict[str, Any]:
        """Return the instance attributes for `state`, which may already be such attributes."""
        raise NotImplementedError

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(self._decode_state(state))

    def __init_subclass__(cls, **keywords: object) -> None:
        """Decode the state for an overriding `__setstate__`, which may not call this class's."""
        super().__init_subclass__(**keywords)
        override: Callable[[Any, Any], None] = cls.__setstate__
        if override is Picklable.__setstate__:
            return

        @wraps(override)
        def set_state(self: Picklable, state: object) -> None:
            override(self, self._decode_state(state) if isinstance(state, dict) else state)

        cls.__setstate__ = set_state  # type: ignore[method-assign]


def join_state(encoded: dict[str, Any], attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the state of an instance with the `encoded` fields and other `attributes`."""
    header = {"format": encoding.FORMAT_VERSION, "version": streampca.__version__}
    return attributes | {_STATE_KEY: header | encoded}


def split_state(state: dict[str, Any]) -> tuple[dict[str, Any] | None, dict[str, Any]]:
    """Return the encoded fields of `state`, or None if it has none, and its other attributes."""
    attributes = dict(state)
    if encoded := attributes.pop(_STATE_KEY, None):
        encoding.require_readable_format(encoded["format"], encoded["version"], "The pickle")
    return encoded, attributes


def _encode_features(features: Axes, arrays: dict[str, Array]) -> dict[str, Any]:
    """Return the metadata of `features`, and add their labels to `arrays` with dtypes unchanged."""

    def add_labels(axes: Axes) -> dict[str, Coordinate]:
        labels = {f"labels_{i}": c for i, c in enumerate(axes.coordinates.values(), len(arrays))}
        arrays.update({name: coordinate.load() for name, coordinate in labels.items()})
        return labels

    return encoding.encode_axes(features, add_labels)


def encode_model(fit: Fit) -> dict[str, Any]:
    arrays = {name: stored.values for name, stored in encoding.encode_arrays(fit).items()}
    arrays[FEATURE_MASK] = fit.kept_features
    metadata = encoding.encode_metadata(fit) | {"features": _encode_features(fit.features, arrays)}
    if fit.accumulated:
        metadata["moments_weight"] = fit.accumulated.moments.weight
    attributes = {name: value for name, value in vars(fit).items() if name not in _FIT_FIELDS}
    attributes.pop("components", None)  # cached
    return join_state({"model": metadata, "arrays": arrays}, attributes)


def decode_model(state: dict[str, Any]) -> dict[str, Any]:
    """Return a model's attributes, from `encode_model`, a released `state` or `vars(model)`."""
    encoded, attributes = split_state(state)
    has_released_fields = {"projection", "variance_sum", "following"} <= state.keys()
    if has_released_fields and not isinstance(state["projection"], Projection):
        from streampca.model.migrations import migrate_model_state

        encoded, attributes = migrate_model_state(state)
    if "projection" in state:
        attributes.pop("components", None)  # cached, and no longer read-only
    if encoded is None:
        return attributes
    metadata, arrays = encoded["model"], encoded["arrays"]
    features = encoding.decode_axes(metadata["features"], arrays.__getitem__)
    return attributes | vars(encoding.decode_fit(Fit, metadata, arrays, features))


def encode_schema(schema: StreamSchema) -> dict[str, Any]:
    selected = schema.pipeline.features
    arrays = {FEATURE_MASK: selected.expand(np.ones(selected.size, bool), False)}
    return encoding.encode_pipeline(schema.pipeline) | {
        "features": _encode_features(schema.features, arrays),
        "reading": asdict(schema.reading),
        "history": asdict(schema.history),
        "multiplier": schema.multiplier,
        "arrays": arrays,
    }


def decode_schema(state: Mapping[str, Any]) -> StreamSchema:
    return StreamSchema(
        encoding.decode_axes(state["features"], state["arrays"].__getitem__),
        Reading.from_json(state["reading"]),
        encoding.decode_pipeline(state, state["arrays"]),
        state["multiplier"],
        History(**state["history"]),
    )


def encode_covariance(covariance: CovarianceState) -> dict[str, Any]:
    arrays = {name: each.values for name, each in encoding.encode_covariance(covariance).items()}
    return encoding.encode_pipeline(covariance.pipeline) | {
        "tally": asdict(covariance.sample_count),
        "moments_weight": covariance.moments.weight,
        "error_bound": covariance.error_bound,
        "arrays": arrays | {FEATURE_MASK: covariance.feature_mask},
    }


def decode_covariance(state: Mapping[str, Any]) -> CovarianceState:
    arrays = state["arrays"]
    return encoding.decode_covariance(encoding.decode_pipeline(state, arrays), state, arrays)


def encode_observations(observations: Observations) -> dict[str, Any]:
    """Return those `observations` that an accumulation makes."""
    search = observations.outliers
    return {
        "absent_chunks": observations.absent_chunk_count,
        "zero_totals": observations.zero_total_sample_count,
        "non_integers": observations.non_integer_value_count,
        "outliers": search
        and {
            "is_standardized": search.metric.is_standardized,
            "weight": search.moments.weight,
            "moments": search.moments.to_table(),
            "candidates": [
                (each.row, each.weight, each.values.origin, each.values.offset)
                for each in search.candidates
            ],
        },
    }


def decode_observations(state: Mapping[str, Any]) -> Observations:
    search = state["outliers"] and OutlierSearch(
        Metric(is_standardized=state["outliers"]["is_standardized"]),
        encoding.decode_moments(state["outliers"]["weight"], state["outliers"]["moments"]),
        tuple(
            Candidate(row, weight, Mean(origin, offset))
            for row, weight, origin, offset in state["outliers"]["candidates"]
        ),
    )
    return Observations(
        absent_chunk_count=state["absent_chunks"],
        zero_total_sample_count=state["zero_totals"],
        non_integer_value_count=state["non_integers"],
        outliers=search,
    )


def encode_block(block: Matrix) -> object:
    """Return a dense `block` itself, or a CSR one as (data, indices, indptr, shape)."""
    return block if is_dense(block) else (block.data, block.indices, block.indptr, block.shape)


def decode_block(state: object) -> Matrix:
    if not isinstance(state, tuple):
        return state
    import scipy.sparse

    return scipy.sparse.csr_array(state[:3], shape=state[3])
