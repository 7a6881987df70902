"""Hold what `Step.fit` reads and updates, and run the statistics pass when a step needs sums."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from streampca.basics import Array
from streampca.blocks.block import NonFiniteError
from streampca.blocks.design import DesignMatrix
from streampca.execution.runner import Runner
from streampca.preprocessing.base import FeatureStatistic, FittedStep, Step
from streampca.preprocessing.feature_statistics import FeatureStatisticsPass
from streampca.preprocessing.job import Job
from streampca.preprocessing.missing_policy import (
    MissingPolicy,
    create_overflow_error,
    infer_feature_mask,
)
from streampca.preprocessing.pipeline import Preprocessor
from streampca.preprocessing.regression import Basis, Regression, fit_regression, sum_all_products
from streampca.preprocessing.statistics_passes import measure_totals, schedule_statistics_pass

_MIN_RESIDUAL_FRACTION = 1e-8  # of a sum of squares, that the difference of two gives accurately
# `scale` multiplies a feature by its std's error, which adds that fraction of λ₁ to a residual.
_MIN_SCALED_RESIDUAL_FRACTION = 1e-4
_MAX_FLOAT32_RATIO = 100  # of a subtracted value to the residual std, whose error is then 6e-6


@dataclass(eq=False)
class Residuals:
    """Each feature's regression on the design matrix, which by default is only an intercept."""

    basis: Basis
    regression: Regression
    squares: Array
    """The weighted residual sum of squares."""
    is_cancelled: Array
    """Where the difference that first gave `squares` lost most of its digits."""
    is_inexact: Array
    """Where `squares` is too inaccurate to give the standard deviation."""
    missing_weights: Array | None
    """The total weight of the samples that are to be filled, or None if there are none."""

    def tolerates_float32(self, rounded_squares: Array) -> bool:
        """Return True if float32 can round values whose squares sum to `rounded_squares`."""
        squares = np.where(self.is_cancelled, 0, self.squares)
        # A feature with no residual must not gain enough to matter beside the others.
        min_squares = squares[squares > 0].min(initial=squares.max())
        return bool((rounded_squares <= _MAX_FLOAT32_RATIO**2 * squares.clip(min_squares)).all())


@dataclass(frozen=True, eq=False)
class FeatureSums:
    """The result of a statistics pass, for the samples and features that it retained."""

    basis: Basis
    table: Array
    """See `PartialSums.table`."""
    statistic_columns: dict[type[FeatureStatistic], slice]
    all_products: Array
    missing_products: Array | None
    """The part of `all_products` from each feature's missing samples, if any are to be filled."""

    def _sum_groups(self, rows: Array) -> Array:
        return np.asarray(rows[: len(self.basis.design.terms.groups)].sum(axis=0))

    @property
    def totals(self) -> Array:
        """Each feature's weighted sum."""
        return self._sum_groups(self.table.T)

    @property
    def observed_weights(self) -> Array:
        """The total weight of each feature's observed samples, or one value for all features."""
        missing = 0 if self.missing_products is None else self.missing_products
        return self._sum_groups(self.all_products - missing)

    def get_statistic(self, statistic_type: type[FeatureStatistic]) -> Array:
        """Return the sums (features × `column_count`) of a step's own statistic."""
        return self.table[:, self.statistic_columns[statistic_type]]

    def select_features(self, mask: Array) -> FeatureSums:
        missing = None if self.missing_products is None else self.missing_products[:, mask]
        return replace(self, table=self.table[mask], missing_products=missing)

    def compute_residuals(self, *, scale: bool) -> Residuals:
        design, missing = self.basis.design, self.missing_products
        term_sums = self.table.T[: design.terms.count]
        regression = fit_regression(design, term_sums, self.all_products, missing)
        explained = regression.explained_squares
        squares = self.table[:, design.terms.count] - explained
        is_cancelled = squares < _MIN_RESIDUAL_FRACTION * explained
        is_inexact = squares < _MIN_SCALED_RESIDUAL_FRACTION * explained if scale else is_cancelled
        weights = None if missing is None else self._sum_groups(missing)
        return Residuals(self.basis, regression, squares, is_cancelled, is_inexact, weights)


def get_design(preprocessor: Preprocessor) -> DesignMatrix:
    """Return the design matrix of the selected samples, or else an intercept."""
    return preprocessor.samples.design or DesignMatrix.create_intercept(preprocessor.shape[0])


def create_statistics_pass(
    job: Job, preprocessor: Preprocessor, design: DesignMatrix, steps: Sequence[type[Step]]
) -> FeatureStatisticsPass:
    """Return the pass that computes the sums along `design`, and the statistics of `steps`."""
    return FeatureStatisticsPass(
        preprocessor=preprocessor,
        design=design,
        fills_missing=MissingPolicy(job.options.missing_policy, fitting=True).fills,
        statistics=tuple(filter(None, (step.create_statistic(job) for step in steps))),
        accepts_codes=all(step.accepts_codes for step in steps),
    )


def _drop_empty_groups(preprocessor: Preprocessor) -> Preprocessor:
    if (design := preprocessor.samples.design) is None:
        return preprocessor
    present, groups = np.unique(design.groups, return_inverse=True)
    terms = replace(design.terms, groups=tuple(design.terms.groups[group] for group in present))
    return preprocessor.with_design(replace(design, terms=terms, groups=groups.astype(np.int32)))


def _measure_sums(
    runner: Runner, preprocessor: Preprocessor, steps: Sequence[type[Step]]
) -> tuple[Preprocessor, FeatureSums]:
    """Run the statistics pass for `steps`, and apply the policy for the missing values it finds."""
    job, weights = runner.job, preprocessor.samples.weights
    basis = Basis.from_design(get_design(preprocessor), weights)
    statistics_pass = create_statistics_pass(job, preprocessor, basis.design, steps)
    schedule = schedule_statistics_pass(runner, preprocessor, statistics_pass.estimate_cost)
    preprocessor = measure_totals(runner, preprocessor, schedule.axis)
    statistics_pass = replace(statistics_pass, preprocessor=preprocessor)
    partial_sums, feature_count = runner.run(statistics_pass, schedule), preprocessor.shape[1]
    policy = MissingPolicy(job.options.missing_policy, fitting=True)
    retained = policy.select_retained(runner, preprocessor, partial_sums.missing_counts)
    preprocessor = preprocessor.with_features(retained.features).with_samples(retained.samples)
    design = preprocessor.samples.design
    has_empty_group = design and len(np.unique(design.groups)) < len(design.terms.groups)
    if retained.drops_values or has_empty_group:  # the sums are not those of the retained samples
        del partial_sums
        return _measure_sums(runner, _drop_empty_groups(preprocessor), steps)
    shape = feature_count, statistics_pass.column_count
    table = partial_sums.table.assemble(shape, fortran=True)[retained.features]
    if not np.isfinite(table).all():
        raise create_overflow_error(runner.source.source_name)
    missing_products, design = None, basis.design
    if retained.has_missing:  # an empty sample then counts as missing in every feature
        shape = feature_count, statistics_pass.product_count
        missing_products = partial_sums.missing_products.assemble(shape)[retained.features].T
    elif not retained.samples.all():
        design, weights = design[retained.samples], preprocessor.samples.weights
    columns, all_products = statistics_pass.statistic_columns, sum_all_products(design, weights)
    return preprocessor, FeatureSums(basis, table, columns, all_products, missing_products)


class FitState:
    """The preprocessor so far, and the statistics of its output.

    Steps share one statistics pass, until one that does not preserve the sums is added.
    """

    def __init__(
        self, runner: Runner, preprocessor: Preprocessor, steps: Sequence[type[Step]]
    ) -> None:
        self.job, self.preprocessor = runner.job, preprocessor
        self.needs_std = self.job.options.scale or any(step.needs_moments for step in steps)
        self.has_missing = False
        """Whether the last pass found missing values that are to be filled."""
        self.divisor: Array | None = None
        """A step may set the `Standardizer.divisor` here."""
        self.filtered_feature_count = 0
        self.allows_float32 = True
        self._runner, self._pending_steps = runner, list(steps)
        self._sums: FeatureSums | None = None
        self._residuals: Residuals | None = None

    def fit_steps(self, *, infers_mask: bool) -> None:
        """Run the first pass, and fit each step in turn.

        With `infers_mask`, try the first sample's missing features as a mask for all samples,
        which is faster to verify than to count.
        """
        if infers_mask and (masked := infer_feature_mask(self._runner, self.preprocessor)):
            with contextlib.suppress(NonFiniteError):
                self._measure(masked)
        if self._sums is None:
            self._measure(self.preprocessor)
        while self._pending_steps:
            self._pending_steps[0].fit(self)
            del self._pending_steps[0]

    def _measure(self, preprocessor: Preprocessor) -> FeatureSums:
        preprocessor, self._sums = _measure_sums(self._runner, preprocessor, self._pending_steps)
        self.preprocessor = replace(preprocessor, assumed_missing=None)
        self.has_missing = self._sums.missing_products is not None
        return self._sums

    @property
    def has_statistics(self) -> bool:
        """Whether `residuals` is available without another pass."""
        return self._sums is not None or self._residuals is not None

    @property
    def sums(self) -> FeatureSums:
        """The sums of the output of `preprocessor`. They take a pass if they are not current."""
        return self._sums or self._measure(self.preprocessor)

    @property
    def residuals(self) -> Residuals:
        """The regression that follows from `sums`, which it releases."""
        if self._residuals is None:
            self._residuals = self.sums.compute_residuals(scale=self.job.options.scale)
            self._sums = None  # its tables are not in the budget of a further pass
        return self._residuals

    def measure_residuals(self, step: FittedStep) -> Residuals:
        """Run a pass with `step` applied, and return its residuals. The state is unchanged."""
        _, sums = _measure_sums(self._runner, self.preprocessor.with_step(step), ())
        return sums.compute_residuals(scale=self.job.options.scale)

    def select_features(self, mask: Array) -> None:
        """Retain the features in `mask`. It must precede every `add_step`."""
        self._sums, self._residuals = self.sums.select_features(mask), None
        self.preprocessor = self.preprocessor.with_features(mask)
        self.filtered_feature_count += int(np.count_nonzero(~mask))

    def add_step(self, step: FittedStep, *, allows_float32: bool = False) -> None:
        """Add `step` to the pipeline. `allows_float32` says if it is accurate in that type."""
        self.preprocessor = self.preprocessor.with_step(step)
        self.allows_float32 &= allows_float32
        if not step.preserves_sums:
            self._sums = self._residuals = None
