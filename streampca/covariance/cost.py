"""The memory and time to form a covariance or Gram matrix in one pass, and to decompose it."""

from streampca.backends.precision import Precision
from streampca.covariance.accumulator import CovariancePass
from streampca.randomized.convergence import choose_block_size
from streampca.solvers.plans import Solver, SolverPlan, Strategy
from streampca.solvers.problem import Problem
from streampca.tuning import get_tuning

_TRIDIAGONAL_FLOPS = 2.5  # times size³
_KRYLOV_FLOPS = 60  # times size², for each vector of a block


def _estimate_decomposition_seconds(size: int, count: int) -> float:
    flops = min(_TRIDIAGONAL_FLOPS * size, _KRYLOV_FLOPS * choose_block_size(count, size))
    return size**2 * flops / get_tuning().float64_flops


def estimate_min_seconds(problem: Problem, strategy: Strategy) -> float:
    """Return the time to decompose the matrix, plus that of the products if the data is dense."""
    size = problem.shape[strategy.basis_axis]
    flops = 0 if problem.source.sparse else size**2 * problem.shape[strategy.axis]
    seconds = flops / (2 * get_tuning().float64_flops * problem.resources.thread_count)
    return seconds + _estimate_decomposition_seconds(size, problem.target.initial_count)


def estimate_peak_bytes(problem: Problem, strategy: Strategy, precision: Precision) -> int:
    """Return the peak after the pass: in the decomposition, or while components are formed."""
    size, count = problem.shape[strategy.basis_axis], problem.target.initial_count
    vector_count = size if problem.target.is_pve_target else count
    # The second matrix is a Krylov basis, or the factor of a graded decomposition.
    return max(
        8 * size * (2 * size + vector_count),
        problem.estimate_components_bytes(strategy.basis_axis, count, precision.dtype),
    )


def plan_matrix(
    solver: Solver, problem: Problem, strategy: Strategy, precision: Precision
) -> SolverPlan | None:
    """Return the plan that forms PᵀP and decomposes it, or None if it exceeds the budget."""
    size, count = problem.shape[strategy.basis_axis], problem.target.initial_count
    precision = precision.select_for_matrix(
        size, problem.shape[strategy.axis], count, sparse=problem.source.sparse
    )
    schedule = problem.find_schedule(
        strategy.axis,
        CovariancePass.estimate_cost(size, precision, problem.source.density),
        precision,
        between_passes_bytes=estimate_peak_bytes(problem, strategy, precision),
    )
    if schedule is None:
        return None
    decomposition_seconds = _estimate_decomposition_seconds(size, count)
    components_seconds = problem.estimate_components_seconds(strategy.basis_axis)
    return SolverPlan(
        solver=solver,
        strategy=strategy,
        schedule=schedule,
        pass_count=1,
        seconds=schedule.seconds + decomposition_seconds,
        algebra_seconds=max(decomposition_seconds, components_seconds),
    )
