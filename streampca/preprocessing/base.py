"""Define the base classes of preprocessing steps.

To add a step, declare its option in `streampca.options` and subclass one of these in a new module
of `streampca.preprocessing.steps`, where it is found automatically:

- `SampleStep` transforms each sample independently of the others (steps/log1p.py).
- `FittedStep` transforms each feature with vectors that the fit measures (steps/poisson.py).
- `Step` only takes part in the fit, to select or scale features (steps/binomial.py).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

import numpy as np

from streampca.basics import ROWS, Array, JsonValue, Matrix
from streampca.blocks import entries
from streampca.blocks.block import Block, SampleMetadata
from streampca.blocks.design import FillIn
from streampca.blocks.moments import Mean
from streampca.options import Options

if TYPE_CHECKING:
    from streampca.preprocessing.fit_state import FitState
    from streampca.preprocessing.job import Job
    from streampca.preprocessing.pipeline import Preprocessor
    from streampca.preprocessing.standardizer import Standardizer

FITTED_RESOLUTION = 1e-13
"""The relative rounding error of a fitted value. A smaller standard deviation counts as 0."""
INFINITE_VALUE = (
    "an infinite value",
    "Replace it, or exclude it with select_samples or select_features",
)

type VectorReader = Callable[[str], Array | None]
"""Return a stored model's array by name, or None if it has none."""


class InvalidEntriesError(Exception):
    """The block's entries in `mask` are invalid. `Preprocessor.locate_errors` adds the location."""

    def __init__(self, mask: Array, description: str, advice: str) -> None:
        super().__init__(mask, description, advice)
        self.mask, self.reason = mask, (description, advice)


class StoredVector(NamedTuple):
    """An array that a model stores for a step. Its last axis has the selected features."""

    values: Array
    dims: tuple[str, ...] = ()
    """The names of any other axes."""


@dataclass(frozen=True)
class FeatureStatistic(ABC):
    """Further sums for each feature, which a step adds to the statistics pass.

    Its fields are pickled for workers, and are part of the key of a checkpoint.
    """

    column_count: ClassVar[int] = 0

    @property
    def precedes_last_step(self) -> bool:
        """Whether it takes the values before the last `SampleStep`, instead of after."""
        return False

    @abstractmethod
    def add_block(self, out: Array, matrix: Matrix, weights: Array) -> None:
        """Add the sums of `matrix` (n × d, 0 where missing) to `out` (d × `column_count`).

        It must not modify `matrix`, and may raise `InvalidEntriesError`.
        """

    def compute_fused_sums(
        self, preprocessor: Preprocessor, raw: Block
    ) -> tuple[slice, Array] | None:
        """Optionally preprocess and sum `raw` in one kernel. None selects the general path.

        Return the range of its d selected features, and d rows of Σ w x, Σ w x² and its own sums.
        """
        return None


class Step:
    """The hooks through which a step is fitted. They are called if one of `fit_options` is set."""

    order: ClassVar[int]
    """Unique. Steps are fitted and applied in ascending order, with every `SampleStep` first."""
    description: ClassVar[str | None] = None
    """Its phrase in a report. `str.format` gives it the option's value, as in "clipped at {:g}"."""
    fit_options: ClassVar[tuple[str, ...]] = ()
    """The options that request the fit, each as "name" or "name value". A one-pass fit has none."""
    needs_feature_sums: ClassVar[bool] = True
    """Whether the statistics pass must run for `fit`, even if no value is missing."""
    preserves_sums: ClassVar[bool] = True
    """Whether later steps can use the same sums. Otherwise they take another pass."""
    needs_moments: ClassVar[bool] = False
    """Whether it implements `fit_to_moments`."""
    accepts_codes: ClassVar[bool] = False
    """Whether it and its statistic map each value by its column alone, as `CodedMatrix` needs."""

    @classmethod
    def get_name(cls) -> str:
        """Return the option that requests the step. It identifies the step in a saved model."""
        return cls.fit_options[0] if cls.fit_options else cls.__name__

    @classmethod
    def find_fit_option(cls, options: Options) -> str | None:
        """Return the first of `fit_options` that is set in `options`."""
        for fit_option in cls.fit_options:
            name, _, choice = fit_option.partition(" ")
            value = getattr(options, name)
            if (value == choice) if choice else (value is not None and value is not False):
                return fit_option
        return None

    @classmethod
    def predict_fit(cls, job: Job, preprocessor: Preprocessor) -> Preprocessor:
        """Validate `job` before any pass, and return `preprocessor` with its shape after `fit`."""
        return preprocessor

    @classmethod
    def list_notes(cls, job: Job) -> list[str]:
        """Return notes on how the step interprets the input of `job`."""
        return []

    @classmethod
    def create_statistic(cls, job: Job) -> FeatureStatistic | None:
        """Return what the statistics pass must compute for `fit`, beside its usual sums."""
        return None

    @classmethod
    def fit(cls, state: FitState) -> None:
        """Fit the step to `state.sums` or `state.residuals`, and record the result in `state`."""

    @classmethod
    def fit_to_moments(
        cls,
        options: Options,
        preprocessor: Preprocessor,
        standardizer: Standardizer,
        mean: Mean,
        std: Array,
    ) -> tuple[Preprocessor, Standardizer]:
        """Fit the step to each feature's `mean` and `std` after the other steps."""
        return preprocessor, standardizer


@dataclass(frozen=True)
class SampleStep(Step, ABC):
    """A transformation of each sample. It maps 0 to 0, so sparse data stays sparse."""

    option: ClassVar[str]
    """The option that requests the step, which is also its key in a stored model."""
    disabled_setting: ClassVar[JsonValue] = False
    """The option's value if the step is not requested."""
    needs_feature_sums = False

    setting: JsonValue
    """The option's value."""

    @classmethod
    def get_name(cls) -> str:
        return cls.option

    @abstractmethod
    def apply(self, matrix: Matrix, values: Array, totals: Array | None) -> None:
        """Transform `values`, a float64 copy of the stored entries of `matrix`, in place.

        `totals` has each row's sum of `SampleScaling.compute_terms` over all features.
        """

    @abstractmethod
    def invert(self, values: Array) -> None:
        """Invert the step in place on dense rows. If it cannot, reconstructions include it."""


class SampleScaling(SampleStep):
    """A step that multiplies each sample by a function of one sum over all its features."""

    accepts_negatives: ClassVar[bool] = True

    @abstractmethod
    def compute_terms(self, values: Array) -> Array:
        """Return what each of `values` adds to its sample's total."""

    @abstractmethod
    def compute_factors(self, totals: Array) -> Array:
        """Return each sample's factor, or NaN where it is outside the range of float64."""

    def fit_to_totals(self, totals: Array, weights: Array | None) -> Self:
        """Return the step with its `setting` fitted to the selected samples' `totals`."""
        return self

    def apply(self, matrix: Matrix, values: Array, totals: Array | None) -> None:
        assert totals is not None
        factors = self.compute_factors(totals)
        if not entries.is_all_finite(factors):
            mask = entries.broadcast_to_entries(matrix, ROWS, ~np.isfinite(factors)) & (values != 0)
            if mask.any():
                description = "a sample whose values are too large or too small for float64"
                raise InvalidEntriesError(mask, description, f"Rescale it before {self.option}")
            factors = np.where(np.isfinite(factors), factors, 1)
        values *= entries.broadcast_to_entries(matrix, ROWS, factors)

    def invert(self, values: Array) -> None:
        """Scores do not determine a sample's total, so reconstructions stay scaled."""


@dataclass(frozen=True, eq=False)
class FittedStep(Step, ABC):
    """A transformation by vectors that the fit measured, with a value for each selected feature."""

    preserves_sums = False
    preserves_units: ClassVar[bool] = False
    """Whether its result is in the units of its input."""
    rounds_constants: ClassVar[bool] = False
    """Whether a constant feature can vary by `FITTED_RESOLUTION` afterwards."""
    inverse_requirement: ClassVar[str | None] = None
    """A phrase for the sample metadata that `invert` needs, if any."""

    @property
    def nonlinear_option(self) -> str | None:
        """The option that requested the step, or None if scores stay an affine map of the data."""
        return self.fit_options[0]

    @property
    def fill_values(self) -> Array | None:
        """The value that replaces each feature's missing values, if the step has one."""
        return None

    @abstractmethod
    def apply(self, block: Block, *, keep_missing: bool) -> Block:
        """Transform a floating-point `block` of selected samples and features, possibly in place.

        With `keep_missing`, the caller handles missing values, so `fill_values` are not inserted.
        """

    @abstractmethod
    def invert(self, values: Array, metadata: SampleMetadata) -> None:
        """Invert the step in place on dense rows. If it cannot, reconstructions include it."""

    def update_fill_in(self, fill_in: FillIn, selected_fraction: float) -> FillIn:
        """Add what the step stores in a sparse block to `fill_in`, that of the earlier steps."""
        return fill_in

    @abstractmethod
    def get_stored_vectors(self) -> dict[str, StoredVector]:
        """Return the arrays that a saved model stores for the step, under names of its own."""

    def get_stored_metadata(self) -> dict[str, JsonValue]:
        """Return the step's entries in a saved model's metadata."""
        return {}

    @classmethod
    @abstractmethod
    def restore(cls, read_vector: VectorReader, metadata: Mapping[str, JsonValue]) -> Self | None:
        """Return the step of a saved model, or None if the model does not have it."""


class FittedScaling(FittedStep):
    """A fitted step that needs each sample's total over the selected features.

    The totals are in `block.metadata.totals` if blocks do not hold whole rows.
    """

    inverse_requirement = "each sample's total"

    @abstractmethod
    def compute_totals(self, block: Block) -> Array:
        """Return each row's total over the columns of `block`."""
