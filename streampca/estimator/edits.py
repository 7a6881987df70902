"""Apply a caller's changes to the fitted estimator's attributes to its model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from streampca.basics import Array
from streampca.blocks.moments import Mean
from streampca.errors import InputError
from streampca.model.model import Model


def _copy_if_changed(attributes: Mapping[str, ArrayLike], name: str, fitted: Array) -> Array | None:
    """Return attribute `name` if it differs from `fitted`, copied so lazy results stay fixed."""
    if name not in attributes or np.array_equal(attributes[name], fitted):
        return None
    values = np.array(attributes[name], float, order="C")
    if values.ndim != fitted.ndim or not np.isfinite(values).all():
        raise InputError(f"{name} must be a {fitted.ndim}-D array of finite numbers.")
    return values


def _take_kept_features(model: Model, name: str, values: Array) -> Array:
    if values.shape[-1] != model.n_features:
        raise InputError(
            f"{name} has {values.shape[-1]} features, but {model.n_features} were fitted."
        )
    return model.projection.pipeline.features.take(values)


def apply_attribute_edits(model: Model, attributes: Mapping[str, ArrayLike]) -> Model:
    """Return `model` with the `components_`, `mean_` and `explained_variance_` of `attributes`."""
    changes: dict[str, Any] = {}
    if (mean := _copy_if_changed(attributes, "mean_", model.mean)) is not None:
        origin = _take_kept_features(model, "mean_", mean)
        changes["mean"] = Mean(origin, np.zeros_like(origin))
    count = model.n_components
    components = None
    if "components_" in attributes:  # `model.components` may have to be built
        components = _copy_if_changed(attributes, "components_", model.components)
    if components is not None:
        changes["components"] = _take_kept_features(model, "components_", components)
        count = len(components)
    variances = _copy_if_changed(attributes, "explained_variance_", model.explained_variance)
    if variances is not None or count != model.n_components:
        variances = model.explained_variance if variances is None else variances
        if len(variances) < count or (variances < 0).any():
            raise InputError(
                f"explained_variance_ must have a variance of 0 or more for each of the {count} "
                "rows of components_."
            )
        changes |= {"variances": variances[:count], "floors": np.zeros(count)}
    return replace(model, projection=replace(model.projection, **changes)) if changes else model


def truncate_model(model: Model, count: int) -> Model:
    """Return `model` with its first `count` components. Unlike in `Model.truncate`, 0 is valid."""
    if count > 0:
        return model.truncate(count)
    projection = model.projection
    empty = replace(
        projection,
        components=projection.components[:0],
        variances=projection.variances[:0],
        floors=projection.floors[:0],
    )
    return replace(model, projection=empty)


def whiten_model(model: Model) -> Model:
    """Return a model whose scores have unit variance, without components of zero variance."""
    rank = int(np.count_nonzero(model.explained_variance))
    if not model.explained_variance[:rank].all():
        raise InputError("whiten needs every zero in explained_variance_ to come last.")
    if rank < model.n_components:
        model = truncate_model(model, rank)
    return replace(
        model,
        projection=replace(model.projection, whiten=True),
        history=replace(model.history, options=model.history.options | {"whiten": True}),
    )
