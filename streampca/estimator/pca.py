"""The estimator's parameters, methods and fitted attributes."""

import contextlib
import copy
import numbers
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Self, Unpack

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, metadata_routing
from sklearn.utils.validation import check_is_fitted

from streampca import api, reduce_instance
from streampca.basics import FLOAT32, Array
from streampca.covariance.incremental import find_one_pass_conflict
from streampca.errors import InputError, OptionError
from streampca.estimator import edits, inputs
from streampca.model.accumulator import Accumulator
from streampca.model.keywords import ComponentCount, EstimatorKeywords, expand_keywords
from streampca.model.model import Model
from streampca.model.outputs import row_outputs
from streampca.model.state import likelihood
from streampca.model.state.fit import Fit
from streampca.options import (
    COMMAND_OPTIONS,
    FIELDS,
    list_option_names,
    parse_option,
    parse_options,
)
from streampca.options.credentials import mask_credentials, remove_credentials
from streampca.options.storage_options import mask_storage_options
from streampca.readers.labels import Axes, Coordinate
from streampca.readers.objects.arrays import is_from_package
from streampca.readers.tables import ALL_COLUMNS, SAMPLE

_SVD_SOLVERS = ("auto", "full", "covariance_eigh", "arpack", "randomized", "tsqr")
_FEATURE_ATTRIBUTES = ("n_features_in_", "feature_names_in_")
_MAX_CHEAP_FEATURE_COUNT, _MAX_CHEAP_FLOPS = 256, 2e8


def _convert_component_count(n_components: ComponentCount) -> Any:
    """Return the engine's `n_components`, which lacks scikit-learn's None, "mle" and 0."""
    if n_components in (None, "mle"):
        return "all"
    return 1 if n_components == 0 else parse_option("n_components", n_components)


def _select_components(model: Model, n_components: ComponentCount) -> Model:
    """Return `model` truncated for the values of `n_components` that the engine lacks."""
    if n_components == "mle":
        return model.truncate(likelihood.choose_mle_count(model))
    return edits.truncate_model(model, 0) if n_components == 0 else model


def _attach_column_names(model: Model, names: Array | None) -> Model:
    """Return `model` with a frame's column `names`, so that it rejects a file with others."""
    if names is None or model.features.coordinates:
        return model
    labels = {"column": Coordinate.from_values(["column"], names)}
    return replace(model, features=Axes(("column",), (len(names),), labels))


def _is_update_state_cheap(data: Any, options: dict[str, Any], *, is_transposed: bool) -> bool:
    """Return True for a small array, whose float64 covariance the fit computes in any case."""
    if not inputs.is_in_memory(data) or find_one_pass_conflict(parse_options("fit", options)):
        return False
    sample_count, feature_count = data.shape[::-1] if is_transposed else data.shape
    is_narrow = feature_count <= min(_MAX_CHEAP_FEATURE_COUNT, max(sample_count, 32))
    return bool(is_narrow and sample_count * feature_count**2 <= _MAX_CHEAP_FLOPS)


def _create_attribute(get_value: Callable[[Model], object]) -> Any:
    """Return a fitted attribute that is computed on first access and may then be modified."""
    return cached_property(lambda estimator: get_value(estimator._get_fitted_model()))


@expand_keywords
class PCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """A replacement for the PCA and IncrementalPCA of scikit-learn and dask-ml.

    It accepts every input of `streampca.fit`, and the options under Other Parameters. That
    function's `seed` is `random_state` here, and its `sample_weight` and `select_samples` are
    arguments of `fit`. Its `checkpoint`, `color_by`, `progress` and `sketch` are not parameters.

    Parameters
    ----------
    n_components : int, float, {"mle", "elbow", "all"} or None, default None
        A number of components, a fraction of the variance below 1, or a rule that chooses the
        number. None keeps every component.
    missing : {"error", "drop-features", "drop-samples", "mean"}, default "error"
        How to handle missing values.
    random_state : int or None, default None
        The random seed. Any value other than an integer selects seed 0.
    copy, svd_solver, iterated_power, n_oversamples, power_iteration_normalizer, batch_size
        Accepted for compatibility with the other libraries. They have no effect.

    Attributes
    ----------
    model_ : Model
        The fitted model, with `whiten` and any edits to the attributes below applied.
    components_ : ndarray of shape (n_components_, n_features_in_)
        The principal axes, in order of decreasing variance.
    explained_variance_, explained_variance_ratio_, singular_values_ : ndarray
        One value per component, as in scikit-learn.
    mean_, var_ : ndarray of shape (n_features_in_,)
        The mean and the population variance of each feature.
    noise_variance_ : float
        The noise variance of probabilistic PCA.
    n_components_, n_samples_, n_samples_seen_, n_features_in_ : int
        The dimensions of the fit.

    Examples
    --------
    >>> import numpy as np
    >>> from streampca import PCA
    >>> X = np.random.default_rng(0).normal(size=(100, 5))
    >>> PCA(2, scale=True).fit_transform(X).shape
    (100, 2)
    >>> PCA(2).partial_fit(X[:60]).partial_fit(X[60:]).n_samples_seen_
    100
    """

    __metadata_request__partial_fit: ClassVar = {"check_input": metadata_routing.UNUSED}
    _engine_read_table = False
    """Whether the engine selected the features from the columns of a table."""

    def __init__(
        self,
        n_components: ComponentCount = None,
        *,
        missing: str = "error",
        random_state: object = None,
        copy: bool = True,
        svd_solver: str = "auto",
        iterated_power: int | str = "auto",
        n_oversamples: int = 10,
        power_iteration_normalizer: str = "auto",
        batch_size: int | None = None,
        **options: Unpack[EstimatorKeywords],
    ) -> None:
        parameters = {
            name: value for name, value in locals().items() if name not in ("self", "options")
        }
        defaults = {name: FIELDS[name].default for name in COMMAND_OPTIONS["PCA"]}
        if unknown_names := options.keys() - defaults:
            raise TypeError(f"PCA() got an unexpected keyword argument {min(unknown_names)!r}")
        for name, value in (defaults | parameters | options).items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: object) -> None:
        """Mask credentials in the values, since a Pipeline's repr does not call this class's."""
        if name == "storage_options":
            value = mask_storage_options(value)
        elif name in FIELDS:
            value = mask_credentials(value)
        super().__setattr__(name, value)

    def __copy__(self) -> Self:
        """Keep the credentials, which the default would remove through `__getstate__`."""
        result = object.__new__(type(self))
        result.__dict__.update(vars(self))
        return result

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        result = memo[id(self)] = object.__new__(type(self))
        result.__dict__.update(copy.deepcopy(vars(self), memo))
        return result

    def __getstate__(self) -> dict[str, Any]:
        """Return the state for a pickle, without credentials."""
        state = super().__getstate__()
        options = {name: remove_credentials(state[name]) for name in state.keys() & FIELDS}
        return {**state, **options, "storage_options": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore `state`, with defaults for the parameters that were added since it was saved."""
        if state.get("_stream") is not None and "_stream_components" not in state:
            from streampca.model.migrations import migrate_estimator_state

            state = migrate_estimator_state(state)
        super().__setstate__({**vars(PCA()), **state})

    __reduce__ = reduce_instance

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse, tags.input_tags.allow_nan = True, self.missing != "error"
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _get_options(self, *groups: str) -> dict[str, Any]:
        """Return the options in `groups`, and `storage_options`, which every job takes."""
        if self.svd_solver not in _SVD_SOLVERS:
            raise OptionError(f"svd_solver cannot be {self.svd_solver!r}. Omit it.")
        names = (*list_option_names(*groups), "storage_options")
        return {name: getattr(self, name) for name in names if name in COMMAND_OPTIONS["PCA"]}

    def _get_fit_options(self, first_block: object) -> dict[str, Any]:
        """Return the options of a new fit, given its validated `first_block`."""
        parse_option("whiten", self.whiten)
        options = self._get_options("data", "model", "solver", "run")
        if inputs.is_unlabeled_matrix(first_block):  # validation has selected a frame's columns
            options["dataset"] = None if self.dataset == ALL_COLUMNS else self.dataset
            options["sample_labels"] = None
        return options | {
            "n_components": _convert_component_count(self.n_components),
            "whiten": False,  # `model_` applies it, since it may be set after the fit
            "tol": self.tol or None,
            "seed": self.random_state if isinstance(self.random_state, numbers.Integral) else 0,
        }

    def _validate_for_fit(self, X: object, min_samples: int = 1) -> tuple[Any, Any]:
        """Validate `X` for a new fit. Return its first block, and all of it."""
        for name in _FEATURE_ATTRIBUTES:
            self.__dict__.pop(name, None)
        data = inputs.validate_input(self, X, reset=True, min_samples=min_samples)
        return inputs.peek_stream(data) if isinstance(data, Iterator) else (data, data)

    @contextlib.contextmanager
    def _restore_features_on_error(self) -> Iterator[None]:
        """Restore the feature attributes if a fit fails, since the previous model remains."""
        previous = {name: vars(self)[name] for name in _FEATURE_ATTRIBUTES if name in vars(self)}
        try:
            yield
        except BaseException:
            for name in _FEATURE_ATTRIBUTES:
                self.__dict__.pop(name, None)
            self.__dict__.update(previous)
            raise

    def _record_features(self, features: Axes) -> None:
        """Set the feature attributes for data that bypassed scikit-learn's validation."""
        self.__dict__.setdefault("n_features_in_", features.size)  # an array's, before any `select`
        if (names := features.load_item_labels()) is not None and names.dtype.kind in "UO":
            self.feature_names_in_ = names.astype(object)

    def _clear_attributes(self) -> None:
        for name, member in vars(PCA).items():
            if isinstance(member, cached_property):
                self.__dict__.pop(name, None)

    def _fit_model(self, X: object, sample_weight: object, sample_options: dict[str, Any]) -> Model:
        first_block, data = self._validate_for_fit(X, min_samples=2)
        options = self._get_fit_options(first_block) | sample_options
        options["sample_weight"] = inputs.align_weights(self, X, sample_weight)
        is_transposed = inputs.has_samples_in_columns(self)
        options["updatable"] = self.updatable or _is_update_state_cheap(
            first_block, options, is_transposed=is_transposed
        )
        names = getattr(self, "feature_names_in_", None)
        is_unlabeled = inputs.is_unlabeled_matrix(first_block)
        selects_by_label = (
            sample_options.get("select_samples") is not None
            and is_unlabeled
            and inputs.are_frames(X)
        )
        # A wide frame is slow to open, so it is only built for options that may name its labels.
        if (
            selects_by_label
            or self.select_features is not None
            or self.feature_multiplier is not None
        ):
            data = inputs.restore_column_names(data, names)
        if selects_by_label:
            data = inputs.restore_sample_labels(data, X, self.sample_labels)
            options["sample_labels"] = self.sample_labels
        model = _attach_column_names(
            _select_components(api.fit(data, **options), self.n_components), names
        )
        self._engine_read_table = not is_unlabeled and model.reading.sample_names == (SAMPLE,)
        return model

    def fit(
        self, X: object, y: object = None, sample_weight: object = None, **sample_options: object
    ) -> Self:
        """Fit `X`, which may be any input of `streampca.fit`. It also takes `select_samples`."""
        with self._restore_features_on_error():
            model = self._fit_model(X, sample_weight, sample_options)
        self._model: Model | None = model
        self._stream: Accumulator | None = None
        self._clear_attributes()
        self._record_features(model.features)
        return self

    def fit_transform(
        self, X: object, y: object = None, sample_weight: object = None, **sample_options: object
    ) -> Any:
        """Fit `X`, then read it again and return its scores."""
        if isinstance(X, Iterator):
            raise InputError(
                "fit_transform reads its data twice, and an iterator can be read only once. "
                "Give a list, or call fit and then transform with a new iterator."
            )
        self.fit(X, y, sample_weight, **sample_options)
        return self._transform(X, center_by=self.center_by, regress_out=self.regress_out)

    def _create_accumulator(self, first_block: object) -> Accumulator:
        options = self._get_fit_options(first_block)
        if (
            inputs.is_table(first_block)
            or not inputs.is_in_memory(first_block)
            or inputs.has_samples_in_columns(self)
        ):
            data_options = {name: options.get(name) for name in list_option_names("data")}
            dataset = api.open(first_block, **data_options)
            self._record_features(dataset.features)
            self._engine_read_table = dataset.describe_reading().sample_names == (SAMPLE,)
        return Accumulator(**options)

    def partial_fit(
        self, X: object, y: object = None, sample_weight: object = None, *, check_input: bool = True
    ) -> Self:
        """Add the samples of `X` exactly. After a large `fit`, this needs `updatable=True`.

        `X` is validated regardless of `check_input`.
        """
        if self.__sklearn_is_fitted__():
            data = inputs.validate_input(self, X, reset=False)
            stream = self._stream or Accumulator.from_model(
                self._get_fitted_model(), **self._get_options("run")
            )
        else:
            first_block, data = self._validate_for_fit(X)
            stream = self._create_accumulator(first_block)
            data = inputs.restore_column_names(data, getattr(self, "feature_names_in_", None))
        if isinstance(data, Iterator) and sample_weight is not None:
            raise OptionError("sample_weight cannot be used with a stream. Give a block at a time.")
        for block in data if isinstance(data, Iterator) else [data]:
            stream.update(block, inputs.align_weights(self, X, sample_weight))
            self._stream, self._model, self._stream_components = stream, None, self.n_components
            self._clear_attributes()
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    def _get_fitted_model(self) -> Model:
        """Return the model before edits and whitening. A stream is decomposed on first use."""
        check_is_fitted(self)
        if self._model is None:
            assert self._stream is not None
            model = self._stream.finish(_convert_component_count(self._stream_components))
            self._model = _select_components(model, self._stream_components)
        return self._model

    def _get_edited_model(self) -> Model:
        return edits.apply_attribute_edits(self._get_fitted_model(), vars(self))

    @property
    def model_(self) -> Model:
        """The Model that `transform` applies, with the current `whiten` and attributes."""
        model = self._get_edited_model()
        return edits.whiten_model(model) if parse_option("whiten", self.whiten) else model

    components_ = _create_attribute(lambda model: model.components.copy())
    explained_variance_ = _create_attribute(lambda model: model.explained_variance.copy())
    explained_variance_ratio_ = _create_attribute(lambda model: model.explained_variance_ratio)
    singular_values_ = _create_attribute(lambda model: model.singular_values)
    mean_ = _create_attribute(lambda model: model.mean.copy())
    var_ = _create_attribute(
        lambda model: (
            model.std**2 * model.sample_count.degrees_of_freedom / model.sample_count.weight
        )
    )
    noise_variance_ = _create_attribute(likelihood.compute_noise_variance)
    n_components_ = _create_attribute(lambda model: model.n_components)
    n_samples_ = _create_attribute(lambda model: model.n_samples)
    n_samples_seen_ = _create_attribute(lambda model: model.n_samples)

    @property
    def _n_features_out(self) -> int:
        components = vars(self).get("components_")
        return self._get_fitted_model().n_components if components is None else len(components)

    def _map_blocks(self, X: object, compute_rows: Callable[[object], Any]) -> Any:
        """Return `compute_rows` of validated `X`, concatenated over the blocks of a stream."""
        data = inputs.validate_input(self, X, reset=False)
        if not isinstance(data, Iterator):
            return compute_rows(data)
        blocks = (block for block in data if getattr(block, "shape", ())[:1] != (0,))
        return np.concatenate(
            [np.asarray(compute_rows(block)) for block in inputs.peek_stream(blocks)[1]]
        )

    def _compute_scores(self, model: Model, data: Any, vectors: dict[str, object]) -> Any:
        # As in scikit-learn, only float32 gives float32. A file's type is left to the engine.
        first_input = data[0] if isinstance(data, list) else data
        needs_float64 = getattr(first_input, "dtype", FLOAT32) != FLOAT32
        is_small = type(data) is np.ndarray and data.size <= row_outputs.SMALL_ARRAY_SIZE
        if is_small and not inputs.has_samples_in_columns(self):
            data = data.astype(float, copy=False) if needs_float64 else data
            if (scores := row_outputs.transform_small_array(model, data)) is not None:
                return scores
        options = parse_options("transform", self._get_options("run") | vectors)
        options = options.replace(dtype="float64" if needs_float64 else None)
        is_lazy = is_from_package(data, "dask") and model.n_components > 0
        return row_outputs.compute_rows(model, "transform", data, options, eager=not is_lazy)

    def transform(self, X: object) -> Any:
        """Return the scores of `X`: a dask array for a dask array or frame, else a NumPy array."""
        return self._transform(X)

    def _transform(self, X: object, **vectors: object) -> Any:
        """Return the scores of `X`. `vectors` are the groups and covariates that `X` lacks."""
        model = self.model_
        scores = self._map_blocks(X, lambda data: self._compute_scores(model, data, vectors))
        if zero_variance_count := self._n_features_out - model.n_components:
            return np.pad(scores, [(0, 0)] * (scores.ndim - 1) + [(0, zero_variance_count)])
        return scores

    def inverse_transform(self, X: Any) -> Any:
        """Return the feature values that the scores `X` represent."""
        model = self.model_
        if np.ma.is_masked(X):
            X = np.where(X.mask, np.nan, X.data)
        scores = X if is_from_package(X, "dask.array") else np.asarray(X)
        if scores.shape[-1:] == (self._n_features_out,):
            scores = scores[..., : model.n_components]
        return model.inverse_transform(scores)

    def _get_noise_variance(self) -> float:
        fitted_noise = likelihood.compute_noise_variance(self._get_fitted_model())
        return float(vars(self).get("noise_variance_", fitted_noise))

    def score_samples(self, X: object) -> Array:
        """Return each preprocessed sample's log-likelihood under probabilistic PCA."""
        fit: Fit = self._get_edited_model()
        noise = self._get_noise_variance()
        if fit is not self._get_fitted_model() or noise != likelihood.compute_noise_variance(fit):
            fit = likelihood.rotate_to_principal_axes(fit, noise)
        options = parse_options("transform", self._get_options("run"))
        options = options.replace(diagnostics=True, dtype="float64")
        rows = self._map_blocks(
            X, lambda data: row_outputs.compute_rows(fit, "transform", data, options, eager=True)
        )
        return likelihood.compute_log_likelihood(fit, noise, rows)

    def score(self, X: object, y: object = None) -> float:
        """Return the mean of `score_samples`."""
        return float(np.nanmean(self.score_samples(X)))

    def get_covariance(self) -> Array:
        """Return the D×D covariance under probabilistic PCA."""
        return likelihood.compute_covariance(self._get_edited_model(), self._get_noise_variance())

    def get_precision(self) -> Array:
        """Return the inverse of `get_covariance`."""
        return np.linalg.inv(self.get_covariance())
