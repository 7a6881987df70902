"""The public functions."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeGuard, Unpack

from streampca.dataset.dataset import Dataset
from streampca.dataset.opening import open_dataset
from streampca.errors import OptionError
from streampca.execution.session import start_executor
from streampca.model.accumulator import Accumulator
from streampca.model.first_fit import fit_model
from streampca.model.job_runner import start_runner
from streampca.model.keywords import (
    ComponentCount,
    FitKeywords,
    OpenKeywords,
    PlanKeywords,
    expand_keywords,
)
from streampca.model.model import Model
from streampca.model.notes import describe_fit, issue_warnings
from streampca.model.plan import Plan, estimate_plan
from streampca.model.storage import store
from streampca.options import explain_unsupported_option, parse_options
from streampca.preprocessing.covariates import get_vector_name
from streampca.preprocessing.job import Job


@expand_keywords
def open(data: object, **options: Unpack[OpenKeywords]) -> Dataset:
    """Open `data` as a reusable handle that stores the options that define its matrix.

    Each job reads the handle's files as they are when that job starts.

    Parameters
    ----------
    data : path, glob, URL, array, frame, xarray or AnnData object, or a list of them
        The input. Several inputs are joined into one matrix.

    Returns
    -------
    Dataset
        A handle that `fit`, `plan` and a model's methods accept as their data.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> streampca.open(np.ones((10, 4, 3)), sample_axes=0).shape
    (10, 12)
    """
    return open_dataset(data, parse_options("open", options))


@expand_keywords
def fit(data: object, n_components: ComponentCount = None, **options: Unpack[FitKeywords]) -> Model:
    """Fit a PCA to `data`, within a memory budget.

    It runs no separate evaluation pass. `Model.evaluate` does that.

    Parameters
    ----------
    data : path, glob, URL, array, frame, xarray or AnnData object, Dataset, list or iterator
        The input. Several inputs are joined into one matrix. An iterator of blocks is read once.
    n_components : int, float, {"elbow", "all"} or None, default None
        A number of components, a fraction of the variance below 1, or a rule that chooses the
        number. None keeps 20, or as many as the data has.

    Returns
    -------
    Model
        The components, their variances, and the preprocessing that new data receives.

    Raises
    ------
    InputError
        If the data or an option is invalid, or the fit needs more than `memory`.
    ConvergenceError
        If the solver cannot reach `tol`.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> X = np.random.default_rng(0).normal(size=(100, 5))
    >>> model = streampca.fit(X, 2, scale=True)
    >>> model.components.shape, model.transform(X).shape
    ((2, 5), (100, 2))
    """
    values = {"n_components": n_components, **options}
    parsed = parse_options("streampca.fit", values)
    if parsed.color_by is not None and not get_vector_name(parsed.color_by):
        raise OptionError(
            "A model keeps color_by only as a name in its own data. "
            "Give an array or a separate file to evaluate."
        )
    if is_stream(data):
        items = iter(data)
        if not isinstance(first_item := next(items, None), str | os.PathLike):
            return _fit_stream(first_item, items, values)
        from natsort import natsorted

        data = natsorted([first_item, *items], key=os.fspath)  # Path.glob has no fixed order
    if parsed.sketch:
        return _fit_stream(data, iter(()), values)
    with start_runner("fit", Job.open(data, parsed)) as runner:
        model = fit_model(runner)[0]
    issue_warnings(describe_fit(model))
    return model


def is_stream(data: object) -> TypeGuard[Iterable[Any]]:
    """Return True if `data` is an iterable of blocks, not an array, a mapping, a path or a list."""
    return (
        isinstance(data, Iterable)
        and not isinstance(data, str | bytes | list | tuple)
        and not any(hasattr(data, name) for name in ("shape", "keys", "__array__", "__fspath__"))
    )


def _fit_stream(first_block: object, blocks: Iterator[object], options: dict[str, Any]) -> Model:
    for name in ("select_samples", "sample_weight", "checkpoint"):
        if options.pop(name, None) is not None:
            hint = (
                explain_unsupported_option(name)
                if name == "checkpoint"
                else "Feed an Accumulator instead."
            )
            raise OptionError(f"{name} cannot be used with a stream or a sketch. {hint}")
    accumulator = Accumulator(**options)
    if first_block is not None:
        accumulator.update(first_block)
    for block in blocks:
        accumulator.update(block)
    return accumulator.finish()


@expand_keywords
def plan(
    data: object, n_components: ComponentCount = None, **options: Unpack[PlanKeywords]
) -> Plan:
    """Estimate the solver, passes, bytes and memory of a fit, without reading any value.

    Parameters
    ----------
    data : path, glob, URL, array, frame, xarray or AnnData object, Dataset or list
        The input, as for `fit`.
    n_components : int, float, {"elbow", "all"} or None, default None
        The components to keep, as for `fit`.

    Returns
    -------
    Plan
        The estimates.

    Raises
    ------
    BudgetError
        If the fit needs more than `memory`.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> plan = streampca.plan(np.ones((1000, 20)), 5)
    >>> plan.solver, plan.passes
    ('covariance', 1)
    """
    job = Job.open(data, parse_options("inspect", {"n_components": n_components, **options}))
    with start_executor(job, whole_process=False) as (_, resources):
        return estimate_plan(job, resources)


def load(
    path: str | os.PathLike[str], *, storage_options: Mapping[str, object] | None = None
) -> Model:
    """Load a saved model.

    Parameters
    ----------
    path : str or path-like
        The path or URL of a model that `Model.save` wrote, or of a run directory.
    storage_options : mapping, optional
        Settings for fsspec, if `path` is a URL.

    Returns
    -------
    Model
        The model.

    Examples
    --------
    >>> import tempfile, numpy as np, streampca
    >>> model = streampca.fit(np.random.default_rng(0).normal(size=(100, 5)), 2)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     streampca.load(model.save(f"{directory}/model.zarr")).n_components
    2
    """
    parsed = parse_options("open", {"storage_options": storage_options})
    return store.load_model(Model, os.fspath(path), parsed.storage_options)
