"""Choose the plan that replaces one whose solver returned a `Fallback`."""

from dataclasses import replace

from streampca.backends.float64 import FLOAT64_PRECISION
from streampca.fitting.planner import FitPlan, find_solver_plan, load_solvers
from streampca.solvers.base import Fallback, FallbackReason
from streampca.tuning import get_tuning


def _increase_precision(plan: FitPlan) -> FitPlan:
    failed = plan.solver_plan
    precision = failed.precision.fallback or FLOAT64_PRECISION
    if failed.solver.is_iterative and failed.precision.is_quantized:
        # A formed matrix has no thin operands to quantize, so it may still pass the check.
        candidates = filter(None, (plan.find_plan(precision), plan.alternative))
        fastest = min(candidates, key=lambda each: each.seconds, default=plan.float64_plan)
        return replace(plan, solver_plan=fastest)
    exact = None if failed.solver.is_iterative else plan.find_exact_plan(precision)
    solver_plan = exact or plan.find_plan(precision) or plan.float64_plan
    return replace(plan, solver_plan=solver_plan, matrix_precision=precision)


def choose_fallback(plan: FitPlan, fallback: Fallback) -> FitPlan | None:
    """Return the plan that avoids `fallback.reason`. Return None if there is none."""
    match fallback.reason:
        case FallbackReason.PRECISION:
            return _increase_precision(plan)
        case FallbackReason.RANGE:
            return replace(plan, solver_plan=plan.float64_plan, matrix_precision=FLOAT64_PRECISION)
        case FallbackReason.FEATURE_SCALE:
            if plan.problem.shape[1] > get_tuning().max_graded_features:
                return None
            solvers = (each for each in load_solvers(plan.options.solver) if each.forms_covariance)
            solver_plan = find_solver_plan(plan.problem, solvers, FLOAT64_PRECISION)
        case FallbackReason.BLOCK_TOO_SMALL if plan.alternative is None:
            return plan.expect_components(fallback.component_count, plan.options.solver)
        case FallbackReason.BLOCK_TOO_SMALL | FallbackReason.SLOW_CONVERGENCE:
            solver_plan = plan.alternative
    return replace(plan, solver_plan=solver_plan) if solver_plan else None
