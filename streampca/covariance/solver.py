"""The covariance solver: accumulate AᵀA over blocks of rows, then decompose it.

It takes one pass, N·D² operations, and the memory of a few D×D matrices.
"""

from dataclasses import replace

import numpy as np

from streampca.backends.blas import mirror_lower_triangle
from streampca.backends.float64 import FLOAT64_PRECISION
from streampca.backends.precision import Precision
from streampca.basics import FLOAT64, ROWS, Array, get_length
from streampca.blocks.block import require_finite
from streampca.blocks.moments import Moments
from streampca.blocks.rounding import RoundingSteps
from streampca.covariance import cost
from streampca.covariance.accumulator import CovariancePass, GramPass
from streampca.covariance.eigensolver import decompose_covariance, is_subsample_resolved
from streampca.execution.subsamples import SMALL_SUBSAMPLE, Subsamples
from streampca.preprocessing.centered_pass import PassSums
from streampca.solvers.base import Fallback, FallbackReason, SolverRequest, Spectrum
from streampca.solvers.data_matrix import DataMatrix, has_pass_after_fit
from streampca.solvers.plans import Solver, SolverPlan, Strategy
from streampca.solvers.problem import Problem
from streampca.tuning import get_tuning

_MIN_SUBSAMPLE_LENGTH_PER_COMPONENT = 8  # a smaller subsample says too little about the precision

type _FormedMatrix = tuple[Array, SolverRequest, Moments | None]


def _finish_matrix(
    data: DataMatrix, data_pass: CovariancePass, sums: PassSums, request: SolverRequest
) -> _FormedMatrix | None:
    """Return PᵀP in the memory of `sums`, `request` with its rounding, and the moments of rows.

    Return None if the squares of a scaled feature may have underflowed.
    """
    rounding, moments = sums.rounding, None
    if data.axis != ROWS:
        matrix = mirror_lower_triangle(np.asarray(sums.resident))
    else:
        scatter, moments = data_pass.get_scatter_and_moments(sums)
        moments = data.zero_constant_features(moments, scatter)
        if data.preparation.measures_squares:
            squares = moments.squares[moments.compute_std(1) > 0]
            if not request.precision.has_range(squares, data.sample_count.count):
                return None
        matrix = data.standardizer.standardize_scatter(scatter, moments, data.sample_count)
        factor = data.standardizer.compute_factor(moments, data.sample_count)
        if rounding and factor is not None:
            rounding = RoundingSteps(rounding.data_steps * abs(factor))
        # Float64 sums of values that were not rounded, such as bytes, need no precision check.
        # A Gram matrix always does, since its components come from a pass in float32.
        if not rounding and request.precision.scatter_dtype == FLOAT64:
            request = replace(request, precision=FLOAT64_PRECISION)
    return matrix, replace(request, rounding=rounding), moments


def _passes_precision_check(
    data: DataMatrix,
    data_pass: CovariancePass,
    sums: PassSums,
    regions: list[slice],
    request: SolverRequest,
) -> bool:
    """Return False if the `sums` over a subsample's `regions` show too coarse a precision."""
    min_length = _MIN_SUBSAMPLE_LENGTH_PER_COMPONENT * request.target.initial_count
    if sums.resident is None or sum(map(get_length, regions)) <= min_length:
        return True
    rounding = sums.rounding and data.extrapolate_rounding(sums.rounding, regions)
    sums = replace(sums, resident=sums.resident.copy(order="F"), rounding=rounding)
    if (formed := _finish_matrix(data, data_pass, sums, request)) is None:
        return False
    matrix, request, _ = formed
    return not request.precision.fallback or is_subsample_resolved(matrix, request)


def form_matrix(data: DataMatrix, request: SolverRequest) -> tuple[Array, SolverRequest] | None:
    """Return PᵀP and the request that checks its eigenpairs, or None if the precision is too low.

    A long pass in low precision starts with a subsample, so that a failure costs no second read.
    """
    runner, plan = data.runner, data.plan
    data_pass = (CovariancePass if data.axis == ROWS else GramPass)(data.preparation)
    is_last = plan.pass_count == 1 and not has_pass_after_fit(runner.resources, runner.job.options)
    is_evaluated = runner.resources.whole_process and runner.job.options.evaluate
    selects_few_features = 2 * data.shape[1] <= runner.source.shape[1]
    if is_evaluated and runner.source.sparse and data.axis == ROWS and selects_few_features:
        data.enable_cache()  # the evaluation then skips reading and selecting
    sums, regions = None, None
    if plan.precision.fallback and plan.schedule.seconds > get_tuning().min_probed_seconds:
        subsamples = Subsamples.create(runner.source, data.axis)
        if sampled := subsamples.list_regions(SMALL_SUBSAMPLE):
            sums = runner.run(data_pass, plan.schedule, sampled, is_last=is_last)
            if not _passes_precision_check(data, data_pass, sums, sampled, request):
                return None
            regions = subsamples.list_complement(SMALL_SUBSAMPLE)
    sums = runner.run(data_pass, plan.schedule, regions, initial_state=sums, is_last=is_last)
    if (formed := _finish_matrix(data, data_pass, sums, request)) is None:
        return None
    matrix, request, data.moments = formed
    require_finite(matrix.diagonal())
    if data.axis != ROWS:
        data.record_largest_sample(matrix.diagonal())
        data.record_moments(sums)
    return matrix, request


class CovarianceSolver(Solver):
    name = "covariance"
    strategies = (Strategy(name, ROWS),)
    forms_covariance = True

    def estimate_min_seconds(self, problem: Problem, strategy: Strategy) -> float:
        return cost.estimate_min_seconds(problem, strategy)

    def create_plan(
        self, problem: Problem, strategy: Strategy, precision: Precision
    ) -> SolverPlan | None:
        return cost.plan_matrix(self, problem, strategy, precision)

    def solve(self, data: DataMatrix, request: SolverRequest) -> Spectrum | Fallback:
        formed = form_matrix(data, request)
        return decompose_covariance(*formed) if formed else Fallback(FallbackReason.PRECISION)


SOLVER = CovarianceSolver()
