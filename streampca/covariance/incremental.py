"""Covariance states that outlive their samples: for streams, and for updatable models.

They cannot be checked against a second read, so they are always float64.
"""

from dataclasses import dataclass, replace

import numpy as np
from dask.system import CPU_COUNT

from streampca.backends.blas import add_scatter
from streampca.backends.float64 import FLOAT64_PRECISION
from streampca.basics import ROWS, Array
from streampca.blocks.moments import Mean, Moments, SampleCount
from streampca.blocks.outliers import Metric
from streampca.covariance.accumulator import CovariancePass
from streampca.covariance.eigensolver import decompose_covariance
from streampca.covariance.scale_errors import translate_feature_scale_error
from streampca.covariance.sketch import SketchPass, SketchState, decompose_sketch
from streampca.errors import BudgetError, InputError, OptionError
from streampca.execution.budget import require_plan
from streampca.execution.cost import PassRequirements, Schedule
from streampca.execution.passes import BlockPass, CombinedPass, Pass
from streampca.execution.resources import Resources
from streampca.execution.runner import Runner
from streampca.execution.schedule import find_schedule
from streampca.options import Options
from streampca.preprocessing import step_fitting
from streampca.preprocessing.job import Job
from streampca.preprocessing.missing_policy import MissingPolicy
from streampca.preprocessing.panels import PanelPreparation
from streampca.preprocessing.pipeline import Pipeline, Preprocessor
from streampca.preprocessing.standardizer import Standardizer
from streampca.readers.labels import Axes
from streampca.solvers.base import SolverRequest, Spectrum
from streampca.solvers.data_matrix import has_pass_after_fit
from streampca.solvers.problem import create_component_target
from streampca.solvers.result import FitResult


@dataclass(frozen=True, eq=False)
class CovarianceState:
    pipeline: Pipeline
    sample_count: SampleCount
    moments: Moments
    matrix: Array
    """The lower triangle of Σ w(x − mean)(x − mean)ᵀ or, with an `error_bound`, a sketch's rows."""
    error_bound: float | None = None

    @property
    def feature_mask(self) -> Array:
        features = self.pipeline.features
        return features.expand(np.ones(features.size, bool), False)

    def select_features(self, mask: Array) -> CovarianceState:
        """Return the state of some features. `mask` has a boolean for each selected one."""
        mean = Mean(self.moments.mean.origin[mask], self.moments.mean.offset[mask])
        is_sketch = self.error_bound is not None
        return replace(
            self,
            pipeline=replace(self.pipeline, features=self.pipeline.features.restrict(mask)),
            moments=Moments(self.moments.weight, mean, self.moments.squares[mask]),
            matrix=self.matrix[:, mask] if is_sketch else self.matrix.T[np.ix_(mask, mask)].T,
        )


def find_one_pass_conflict(options: Options) -> str | None:
    """Return the first of `options` that needs a second read of the samples, or None."""
    conflicts = {
        f"solver {options.solver}": options.solver not in ("auto", "covariance"),
        "both scale and sketch": options.scale and options.sketch is not None,
        "both updatable and sketch": options.updatable and options.sketch is not None,
    }
    step_conflict = step_fitting.StepRequirements(options).one_pass_conflict
    return step_conflict or next(filter(conflicts.get, conflicts), None)


def require_one_pass(options: Options, subject: str) -> None:
    if conflict := find_one_pass_conflict(options):
        raise OptionError(
            f"{subject} cannot be used with {conflict}: that takes a second read of every sample."
        )


def plan_accumulation(job: Job, preprocessor: Preprocessor, resources: Resources) -> Schedule:
    """Return the schedule of `accumulate`, or raise a BudgetError."""
    source, feature_count, sketch_size = job.source, preprocessor.shape[1], job.options.sketch
    if sketch_size:
        subject, cost = "A sketch", SketchPass.estimate_cost(feature_count, sketch_size)
    else:
        subject = "The covariance matrix"
        cost = CovariancePass.estimate_cost(feature_count, FLOAT64_PRECISION, source.density)
    # Besides the new state there is the previous one, and later a copy to decompose.
    reserved_bytes = preprocessor.reserved_bytes + job.dataset.features.label_bytes
    requirements = PassRequirements(
        axis=ROWS,
        cost=cost,
        precision=FLOAT64_PRECISION,
        copies_blocks=preprocessor.copies_blocks,
        reserved_bytes=reserved_bytes + cost.result_bytes,
        between_passes_bytes=reserved_bytes + 4 * cost.result_bytes,
    )
    try:
        return require_plan(
            lambda limits: find_schedule(source, limits, requirements),
            lambda schedule: schedule.seconds,
            resources,
            f"{subject} of {feature_count} features",
        )
    except BudgetError as error:
        if sketch_size or job.options.updatable:
            raise
        advice = "A stream that is too wide can be sketched: set sketch, for example to 200."
        raise BudgetError(f"{error} {advice}", error.needed) from None


def accumulate[Side](
    runner: Runner,
    preprocessor: Preprocessor,
    missing: str,
    side_pass: BlockPass[Side] | None = None,
) -> tuple[CovarianceState, Side | None]:
    """Return the state of a job's samples, and that of any `side_pass`, which shares the read.

    `missing` is the missing-value policy, which an update takes from its model.
    """
    options, is_last = (
        runner.job.options,
        not has_pass_after_fit(runner.resources, runner.job.options),
    )

    def attempt(preprocessor: Preprocessor, _: bool) -> tuple[CovarianceState, Side | None]:
        schedule = plan_accumulation(runner.job, preprocessor, runner.resources)

        def run[State](data_pass: Pass[State]) -> tuple[State, Side | None]:
            if side_pass is None:
                return runner.run(data_pass, schedule, is_last=is_last), None
            combined = runner.run(CombinedPass(side_pass, data_pass), schedule, is_last=is_last)
            return combined.main, combined.side

        pipeline, sample_count = preprocessor.pipeline, preprocessor.samples.sample_count
        metric = Metric(is_standardized=options.scale)
        preparation = PanelPreparation(preprocessor, FLOAT64_PRECISION, outlier_metric=metric)
        if options.sketch:
            sketch, side = run(SketchPass(preparation, options.sketch))
            assert sketch is not None
            moments, matrix, error_bound = sketch.moments, sketch.rows, sketch.error_bound
        else:
            data_pass = CovariancePass(replace(preparation, measures_squares=options.scale))
            sums, side = run(data_pass)
            (matrix, moments), error_bound = data_pass.get_scatter_and_moments(sums), None
        return CovarianceState(pipeline, sample_count, moments, matrix, error_bound), side

    return MissingPolicy(missing, fitting=True).run(runner, preprocessor, attempt)


def merge_states(
    previous: CovarianceState,
    update: CovarianceState,
    options: Options,
    features: Axes,
    source_name: str,
) -> CovarianceState | None:
    """Merge two states as one fit over all their samples would. None means that no sample is left.

    `update.matrix` is overwritten, and `previous` is not modified.
    """
    previous_mask, update_mask = previous.feature_mask, update.feature_mask
    if (is_different := previous_mask != update_mask).any():
        if options.missing_policy == "drop-samples":  # drop the state that lacks a feature
            union = previous_mask | update_mask
            states = previous, update
            return next((state for state in states if (state.feature_mask == union).all()), None)
        if options.missing_policy != "drop-features" or not (previous_mask & update_mask).any():
            index = int(is_different.argmax())
            raise InputError(
                f"{source_name} has other missing values than the earlier samples: "
                f"{features.describe_item(index, 'column')} is missing from "
                f"{'it' if previous_mask[index] else 'the earlier samples'}. "
                "Start again with missing drop-features or drop-samples."
            )
        previous = previous.select_features(update_mask[previous_mask])
        update = update.select_features(previous_mask[update_mask])
    sample_count = previous.sample_count.merge(update.sample_count)
    if previous.error_bound is not None and update.error_bound is not None and options.sketch:
        sketch = SketchState(previous.matrix, previous.moments, previous.error_bound).merge(
            SketchState(update.matrix, update.moments, update.error_bound), options.sketch
        )
        return CovarianceState(
            previous.pipeline, sample_count, sketch.moments, sketch.rows, sketch.error_bound
        )
    moments, correction = previous.moments.merge(update.moments)
    matrix = np.add(update.matrix, previous.matrix, out=update.matrix)
    add_scatter(matrix, correction[None])
    return CovarianceState(previous.pipeline, sample_count, moments, matrix)


def solve_state(
    state: CovarianceState,
    options: Options,
    multiplier: Array | None,
    features: Axes,
    source_name: str,
) -> FitResult:
    """Standardize a copy of `state` by `options` and `multiplier`, and decompose it."""
    selected, sample_count, moments = state.pipeline.features, state.sample_count, state.moments
    step_fitting.check_multiplier(multiplier, selected)
    target = create_component_target(options, (sample_count.count, selected.size), source_name)
    multiplier = None if multiplier is None else selected.take(multiplier)
    standardizer = Standardizer(options.center, options.scale, multiplier)
    if (error_bound := state.error_bound) is None:
        matrix = standardizer.standardize_scatter(state.matrix.copy("F"), moments, sample_count)
        thread_count = options.threads or CPU_COUNT
        request = SolverRequest(
            target=target, tol=options.tol, seed=options.seed, thread_count=thread_count
        )
        with translate_feature_scale_error(features, selected, source_name):
            spectrum = decompose_covariance(matrix, request)
        assert isinstance(spectrum, Spectrum)  # float64 has no fallback
    else:
        trace = float(standardizer.compute_diagonal(moments, sample_count).sum())
        rows = standardizer.standardize_sketch(state.matrix, moments)
        spectrum = decompose_sketch(rows, target, trace)
        error_bound *= 1 if multiplier is None else float(np.square(multiplier).max())
    return FitResult(
        spectrum=spectrum,
        pipeline=state.pipeline,
        sample_count=sample_count,
        standardizer=standardizer,
        moments=moments,
        solver="covariance" if error_bound is None else "sketch",
        precision=FLOAT64_PRECISION,
        error_bound=error_bound,
    )
