"""Randomized SVD by block Krylov iteration, with one pass for each iteration.

It takes three or more passes, each of 4·N·D·b operations for a block of b vectors, slightly more
than M. The basis holds up to a few hundred vectors of length N or D.
"""

import math
from dataclasses import replace

import numpy as np

from streampca.backends.precision import Precision
from streampca.basics import COLUMNS, ROWS, Array
from streampca.blocks.rounding import RoundingSteps
from streampca.execution.subsamples import LARGE_SUBSAMPLE, Subsamples
from streampca.randomized import cost
from streampca.randomized.convergence import estimate_convergence_rate, estimate_product_count
from streampca.randomized.cost import KrylovPlan
from streampca.randomized.krylov import SUBSAMPLE_PASS_COUNT, BlockKrylov, KrylovLimits, RitzPairs
from streampca.randomized.operators import LookAheadOperator, ResidentOperator, SubsampleOperator
from streampca.randomized.probes import EXTRA_PROBE_COUNT
from streampca.solvers.base import Fallback, FallbackReason, SolverRequest, Spectrum
from streampca.solvers.component_count import ComponentTarget
from streampca.solvers.data_matrix import DataMatrix
from streampca.solvers.plans import Solver, SolverPlan, Strategy
from streampca.solvers.problem import Problem
from streampca.tuning import get_tuning

_PREDICTION_STEP_COUNT = 2
_WARM_START_RESIDUAL = 0.2


def _is_resolved(
    request: SolverRequest,
    pairs: RitzPairs,
    count: int,
    diagonal: Array,
    rounding: RoundingSteps | None,
) -> bool:
    """Apply the precision check to the first `count` Ritz pairs."""
    if rounding:
        step_squares = rounding.product_step_squares * pairs.rayleigh_quotients[:count]
        request = replace(request, rounding=replace(rounding, product_step_squares=step_squares))
    return request.can_resolve(pairs.values.clip(0), pairs.vectors[:, :count], diagonal)


def _iterate_on_subsample(
    operator: SubsampleOperator, request: SolverRequest, size: int, block_size: int, step_count: int
) -> RitzPairs | None:
    """Return a subsample's Ritz pairs, or None if they show that the precision is too low."""
    limits = KrylovLimits(max_basis_size=(step_count + 1) * block_size, max_block_size=block_size)
    block_request = replace(request, target=ComponentTarget(block_size, size))
    pairs = BlockKrylov(size, operator, lambda: 0, block_request, limits).run_steps(step_count)
    count = 1 if request.target.is_pve_target else min(block_size, request.target.initial_count)
    diagonal = np.full(size, operator.trace / size)
    if operator.rounding and not _is_resolved(request, pairs, count, diagonal, operator.rounding):
        return None
    return pairs


def _count_break_even_passes(plan: KrylovPlan, request: SolverRequest) -> float:
    """Return the predicted pass count above which the alternative plan is faster."""
    count = plan.iteration_count + (request.alternative_seconds - plan.seconds) / plan.pass_seconds
    # A subsample overstates the noise. If a few real passes cost little, they decide instead.
    return count if count < get_tuning().max_break_even_passes else math.inf


def _predict_fallback(
    operator: SubsampleOperator, plan: KrylovPlan, request: SolverRequest, size: int
) -> Fallback | None:
    """Return a `Fallback` if a subsample shows that the iteration is too slow or too coarse."""
    block_size, step_count = plan.limits.planned_block_size, _PREDICTION_STEP_COUNT
    if size < (step_count + 1) * block_size:
        return None
    if (pairs := _iterate_on_subsample(operator, request, size, block_size, step_count)) is None:
        return Fallback(FallbackReason.PRECISION)
    product_count = estimate_product_count(
        pairs.values, [block_size] * step_count, request.target, operator.trace, request.tol
    )
    is_slow = product_count > _count_break_even_passes(plan, request) * block_size
    return Fallback(FallbackReason.SLOW_CONVERGENCE) if is_slow else None


def _compute_warm_start(
    operator: SubsampleOperator, limits: KrylovLimits, request: SolverRequest, size: int
) -> Array | Fallback:
    """Return the leading eigenvectors of a subsample. They save about half of the passes."""
    block_size, count = limits.warm_start_size - EXTRA_PROBE_COUNT, request.target.initial_count
    pairs = _iterate_on_subsample(operator, request, size, block_size, SUBSAMPLE_PASS_COUNT)
    if pairs is None:
        return Fallback(FallbackReason.PRECISION)
    rate = estimate_convergence_rate(pairs.values, count, block_size)
    log_reduction = np.log(_WARM_START_RESIDUAL / min(request.tol, 0.1))
    is_flat = pairs.values[block_size - 1] > 0.1 * pairs.values[count - 1]
    if is_flat and log_reduction > rate * (limits.alternative_pass_count - 1):
        return Fallback(FallbackReason.SLOW_CONVERGENCE)
    return pairs.vectors


def _enable_cache(data: DataMatrix, plan: KrylovPlan, request: SolverRequest) -> list[slice]:
    """Cache the panels, those of the subsample first. Return its regions, if one is used."""
    source, warm_start_size = data.runner.source, plan.limits.warm_start_size
    is_predicted = plan.can_predict and (
        plan.precision.is_quantized or math.isfinite(_count_break_even_passes(plan, request))
    )
    create = Subsamples.create if warm_start_size or is_predicted else Subsamples.create_empty
    subsamples = create(source, data.axis)
    regions = subsamples.list_regions(LARGE_SUBSAMPLE)
    if warm_start_size:
        regions = subsamples.choose_regions(warm_start_size)
    data.regions = subsamples.list_regions()
    data.enable_cache(regions)
    return regions


class RandomizedSolver(Solver):
    name = "randomized"
    strategies = (
        Strategy(name, ROWS),
        Strategy(name, COLUMNS),
        Strategy(name, ROWS, is_basis_resident=False),
        Strategy(name, COLUMNS, is_basis_resident=False),
    )
    is_iterative = True

    def estimate_min_seconds(self, problem: Problem, strategy: Strategy) -> float:
        return cost.estimate_min_seconds(problem, strategy)

    def create_plan(
        self, problem: Problem, strategy: Strategy, precision: Precision
    ) -> SolverPlan | None:
        precision = precision.select_for_iteration(problem.shape, strategy.basis_axis)
        # Look-ahead recenters panels, which packed ones cannot, and codes need no rounding.
        if not strategy.is_basis_resident or problem.is_coded:
            precision = precision.unquantized
        return cost.plan_iteration(self, problem, strategy, precision)

    def solve(self, data: DataMatrix, request: SolverRequest) -> Spectrum | Fallback:
        plan = data.plan
        assert isinstance(plan, KrylovPlan)
        is_sample_basis, target = plan.strategy.basis_axis == ROWS, request.target
        size = data.shape[plan.strategy.basis_axis]
        if is_sample_basis:
            request = request.tighten_for_sample_basis()
        pass_count = request.alternative_seconds / plan.pass_seconds
        limits = replace(plan.limits, alternative_pass_count=pass_count)
        start: list[Array] = []  # a list, so that the iteration holds the only reference
        if regions := _enable_cache(data, plan, request):
            subsample = SubsampleOperator(data, regions)
            if limits.warm_start_size:
                result: Array | Fallback | None = _compute_warm_start(
                    subsample, limits, request, size
                )
            else:
                result = _predict_fallback(subsample, plan, request, size)
            if isinstance(result, Fallback):
                return result
            start, result = [] if result is None else [result], None
        is_resident = plan.strategy.is_basis_resident
        operator = ResidentOperator(data) if is_resident else LookAheadOperator(data)

        def get_trace() -> float:
            return float(data.compute_diagonal().sum())

        def is_resolved(pairs: RitzPairs) -> bool:
            is_count_known = pairs.residual_ratio <= 1 or target.n_components != "elbow"
            if not request.precision.fallback or not is_count_known:
                return True
            count = len(pairs.to_spectrum(target, get_trace()).values)
            diagonal = (
                np.full(size, get_trace() / size) if is_sample_basis else data.compute_diagonal()
            )
            return _is_resolved(request, pairs, count, diagonal, operator.rounding)

        pairs = BlockKrylov(size, operator, get_trace, request, limits).solve(
            start.pop() if start else None, is_resolved
        )
        if isinstance(pairs, Fallback):
            return pairs
        spectrum = pairs.to_spectrum(target, get_trace())
        spectrum = spectrum.with_scree(pairs.settled_values, request.precision)
        return replace(spectrum, vectors=np.asfortranarray(spectrum.vectors))


SOLVER = RandomizedSolver()
