"""The one declaration of each option.

Python signatures and docstrings, the estimator's parameters, shell flags and config keys are all
derived from the fields of `Options`. To add an option, add a field.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Self

from streampca.errors import OptionError
from streampca.options import values
from streampca.options.credentials import remove_credentials
from streampca.options.read_options import READ_OPTIONS_FORM, parse_read_options
from streampca.options.storage_options import SETTINGS_FORM, StorageOptions, parse_storage_options
from streampca.options.values import ComponentCount, Scheduler, SelectorSpec, VectorLike

DEFAULT_COMPONENT_COUNT = 20
FILLING_POLICIES = ("mean", "least-squares")
SOLVERS = {
    "covariance": "streampca.covariance.solver",
    "gram": "streampca.covariance.gram",
    "randomized": "streampca.randomized.solver",
}
"""The module that defines each solver as its `SOLVER`. It is imported when a fit is planned."""

# Sets of commands, as error messages name them. `streampca.plan` takes the options of inspect.
_FITS = {"fit", "inspect", "streampca.fit"}
_TRAINING = _FITS | {"Accumulator", "PCA"}
_FINISHING = _TRAINING | {"Accumulator.finish"}
_EVALUATIONS = {"evaluate", "Model.evaluate"}
_UPDATES = {"update", "Model.update"}
_PROJECTIONS = {"transform", "reconstruct", "Model.transform", "Model.reconstruct"}
_PREPROCESSING = _TRAINING | _EVALUATIONS | _PROJECTIONS
_RESUMABLE = _FITS | _EVALUATIONS | _UPDATES | _PROJECTIONS
_RUNS = _RESUMABLE | _TRAINING
_COMMANDS_BY_GROUP = {
    "data": _RUNS | {"open"},
    "model": _TRAINING,
    "solver": _FINISHING,
    "stream": {"Accumulator", "streampca.fit"},
    "run": _RUNS,
    "resume": _RESUMABLE,
    "replace": {"fit", "inspect", "export"} | _EVALUATIONS | _PROJECTIONS,
    "output": _PROJECTIONS,
    "return": {"Model.transform", "Model.reconstruct"},
    "scores": {"fit"} | _EVALUATIONS,
    "finish": {"fit", "update"},
}


@dataclasses.dataclass(frozen=True)
class Declaration:
    """Everything that the interfaces need to know about one option."""

    group: str
    parse: Callable[[Any], object]
    form: str
    """The valid values, for help and error messages."""
    help: str
    default: object
    commands: set[str]
    """The commands that take the option."""
    on_repeat: Literal["replace", "append", "join", "error"] = "replace"
    """What a second use of the shell flag does. "join" also splits each value at commas."""
    needs_counts: bool = False
    """Whether the option is a step that must not be applied to normalized counts."""


def _declare(
    group: str, parse: Callable[[Any], object], form: str, help: str, default: object = None,
    commands: set[str] | None = None, **attributes: Any,
) -> Any:  # fmt: skip
    """Return the dataclass field of an option. `commands` defaults to those of `group`."""
    commands = commands or _COMMANDS_BY_GROUP[group]
    declaration = Declaration(group, parse, form, help, default, commands, **attributes)
    return dataclasses.field(default=default, metadata={"declaration": declaration})


def _declare_flag(group: str, help: str, default: bool = False, **attributes: Any) -> Any:
    return _declare(group, values.parse_flag, "true or false", help, default, **attributes)


def _declare_count(group: str, help: str) -> Any:
    return _declare(group, values.parse_count, "a whole number from 1", help)


def _declare_choice(group: str, choices: Sequence[str], help: str, **attributes: Any) -> Any:
    form = (" or " if len(choices) == 2 else ", ").join(choices)
    return _declare(group, values.create_choice_parser(choices), form, help, **attributes)


_VECTOR = "an array, a name in the same file, FILE:NAME, or a text file"
_SELECTION = (
    "a mask, indices, labels, START:STOP, a name in the same file, FILE:NAME, or labels.txt"
)


@dataclasses.dataclass(frozen=True, eq=False)
class DataOptions:
    """The options that define the data matrix. A `Dataset` stores them."""

    # fmt: off
    dataset: str | None = _declare(
        "data", values.parse_array_names, "a name, or several to analyze side by side, as in u,v",
        "the array to read, if the file holds several")
    concat: str | None = _declare_choice(
        "data", ("samples", "features"),
        "the axis along which several inputs are joined (default: samples)")
    read_options: dict[str, Any] | None = _declare(
        "data", parse_read_options, READ_OPTIONS_FORM,
        "settings for the reader of a text table or an xarray backend", on_repeat="append")
    sample_axes: tuple[int | str, ...] | None = _declare(
        "data", values.parse_axes, "axis names or numbers, such as time or 0,1",
        "the axes that index samples; the others index features")
    sample_labels: str | None = _declare(
        "data", values.parse_text, "a column's name", "the table column that labels the samples")
    missing_value: int | float | None = _declare(
        "data", values.parse_stored_number,
        "a number, as it is stored (for a word in a text table, set na_values in read_options)",
        "the number that marks a missing value", on_repeat="error")
    select: dict[str, SelectorSpec] | None = _declare(
        "data", values.parse_selectors,
        "NAME=VALUE, such as lat=-30:30, time=1981:2010, level=500 or obs/type=B,T",
        "select data by label, before any other step", on_repeat="append")
    align: str | None = _declare_choice(
        "data", ("intersect", "union"), "match inputs whose features differ, by their labels")
    select_samples: VectorLike | None = _declare(
        "data", values.parse_vector, _SELECTION, "the samples to use",
        commands=_RESUMABLE | {"open"})
    sample_weight: VectorLike | None = _declare(
        "data", values.parse_vector, _VECTOR, "each sample's weight; 2 counts it twice",
        commands=_RESUMABLE - _PROJECTIONS | {"open"})
    storage_options: StorageOptions | None = _declare(
        "data", parse_storage_options, SETTINGS_FORM,
        "settings for fsspec, which are never recorded",
        commands=_RUNS | {"open", "export"}, on_repeat="append")
    # fmt: on

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def remove_credentials(self) -> Self:
        """Return a copy for a pickle, with no `storage_options` and no credentials in its URLs."""
        changes = {name: remove_credentials(value) for name, value in vars(self).items()}
        return self.replace(**changes | {"storage_options": None})


@dataclasses.dataclass(frozen=True, eq=False)
class Options(DataOptions):
    """The validated options of one call. None means that an option is unset."""

    # fmt: off
    n_components: ComponentCount = _declare(
        "model", values.parse_component_count, "a count, a fraction below 1, elbow or all",
        f"how many components to keep (a fit keeps {DEFAULT_COMPONENT_COUNT} by default)",
        commands=_RUNS | _FINISHING | {"export"})
    center: bool = _declare_flag("model", "subtract each feature's mean", True, commands=_FINISHING)
    scale: bool = _declare_flag("model", "divide by each feature's std", commands=_FINISHING)
    clip: float | None = _declare(
        "model", values.parse_positive, "a positive number",
        "limit centered, scaled values to ± this")
    scale_by: str | None = _declare_choice(
        "model", ("std", "poisson", "binomial"), "what to divide the values by", on_repeat="error")
    center_by: VectorLike | None = _declare(
        "model", values.parse_vector, f"time.month, obs/batch, file, {_VECTOR}",
        "subtract each group's mean", commands=_PREPROCESSING, on_repeat="error")
    regress_out: tuple[VectorLike, ...] | None = _declare(
        "model", values.parse_vectors, f"one or more of: time, {_VECTOR}",
        "subtract the linear effect of numeric vectors", commands=_PREPROCESSING, on_repeat="join")
    highly_variable: int | None = _declare_count(
        "model", "keep this many of the most variable genes")
    whiten: bool = _declare_flag("model", "give scores unit variance", commands=_FINISHING)
    select_features: VectorLike | None = _declare(
        "model", values.parse_vector, _SELECTION, "the features to use")
    feature_multiplier: VectorLike | None = _declare(
        "model", values.parse_vector, f"sqrt-area, sqrt-coslat, {_VECTOR}",
        "a factor for each feature, applied last")
    missing: str | None = _declare_choice(
        "model", ("error", "drop-features", "drop-samples", *FILLING_POLICIES),
        "how to handle missing values (default: error, or what a model was fitted with)",
        commands=_PREPROCESSING)
    normalize_total: float | str | None = _declare(
        "model", values.parse_total, "a positive number or median",
        "scale each sample to this sum", needs_counts=True)
    normalize_l2: bool = _declare_flag("model", "scale each sample to unit length")
    log1p: bool = _declare_flag("model", "take log(1 + x)", needs_counts=True)

    solver: str = _declare_choice(
        "solver", ("auto", *SOLVERS), "the algorithm", default="auto", commands=_TRAINING)
    tol: float = _declare(
        "solver", values.parse_fraction, "a number between 0 and 1",
        "each component's residual bound", 1e-3)
    seed: int = _declare(
        "solver", values.parse_seed, "a whole number from 0", "the random seed", 0,
        commands=_FINISHING - {"PCA"})
    updatable: bool = _declare_flag("solver", "keep the covariance, so that samples can be added")
    sketch: int | None = _declare_count("stream", "the directions that a one-pass sketch keeps")

    memory: int | None = _declare(
        "run", values.parse_size, "a size, such as 512MB or 4GiB",
        "the memory budget (default: half of what the process may use)")
    threads: int | None = _declare_count("run", "threads to use (default: every core)")
    scheduler: Scheduler | None = _declare(
        "run", values.parse_scheduler, "an address, a scheduler file, a Client, or threads",
        "the dask cluster to run on")
    checkpoint: str | None = _declare(
        "resume", values.parse_path, "a directory",
        "where to save progress (default: with the output)")
    overwrite: bool = _declare_flag("replace", "replace an existing output")
    progress: bool = _declare_flag(
        "run", "show progress on standard error", commands=_RUNS - {"PCA"})

    dtype: str | None = _declare(
        "output", values.parse_dtype, "float16, float32 or float64",
        "the output's type (default: float32 for data of 32 bits or less)")
    diagnostics: bool = _declare_flag(
        "output", "add each sample's reconstruction error and Hotelling's T²",
        commands={"transform", "Model.transform"})
    labelled: bool = _declare_flag("return", "return an xarray.DataArray in the samples' own shape")
    scores: str | None = _declare(
        "scores", values.parse_path, "a .parquet, .csv, .h5ad, .nc, .h5, .zarr or .npy path",
        "where the evaluation pass writes each sample's scores")
    plots: bool = _declare_flag("finish", "draw the figures of report.html", True)
    evaluate: bool = _declare_flag("finish", "run the evaluation pass after a fit", True)
    color_by: VectorLike | None = _declare(
        "finish", values.parse_vector, f"obs/type, time.month, file, {_VECTOR}",
        "the vector that colors the report's scatter plot of the scores",
        commands={"fit", "streampca.fit", "Model.evaluate"})
    # fmt: on

    def __post_init__(self) -> None:
        if self.normalize_l2 and self.normalize_total is not None:
            raise OptionError("normalize_l2 and normalize_total both scale each sample. Give one.")
        if self.scale_by == "std":
            vars(self).update(scale=True)  # the dataclass is frozen
        if self.scale and self.scale_by == "binomial":
            raise OptionError("scale and scale_by binomial both scale each feature. Give one.")
        for step, is_set in (
            ("center_by", self.center_by is not None),
            ("regress_out", self.regress_out is not None),
            ("scale_by binomial", self.scale_by == "binomial"),
        ):
            if is_set and not self.center:
                raise OptionError(f"{step} subtracts each feature's mean, so center must stay on.")

    @property
    def missing_policy(self) -> str:
        """The value of `missing` that applies to a fit."""
        return self.missing or "error"

    def to_json(self, names: Iterable[str]) -> dict[str, Any]:
        """Return the options `names` in JSON form. An array or a client becomes "<its type>".

        `storage_options` is omitted, since it may hold credentials.
        """
        public_names = (name for name in names if name != "storage_options")
        return {name: _convert_to_json(name, getattr(self, name)) for name in public_names}


def _convert_to_json(name: str, value: Any) -> object:
    if value is None or isinstance(value, (str, int, float, dict)):
        return value
    if name == "sample_axes":
        return list(value)
    if name == "regress_out":
        return [vector if isinstance(vector, str) else "<array>" for vector in value]
    return f"<{type(value).__name__}>"


FIELDS: dict[str, Declaration] = {
    field.name: field.metadata["declaration"] for field in dataclasses.fields(Options)
}
COUNT_STEPS = tuple(name for name, declaration in FIELDS.items() if declaration.needs_counts)
"""The steps that expect raw counts, and would normalize scanpy's output a second time."""


def list_option_names(*groups: str) -> tuple[str, ...]:
    return tuple(name for name, declaration in FIELDS.items() if declaration.group in groups)
