"""The Gram solver: accumulate AAᵀ over blocks of columns, then decompose it.

A second pass maps its eigenvectors to components. It takes N²·D operations, and the memory of a
few N×N matrices and the D×M components.
"""

from dataclasses import replace

from streampca.backends.precision import Precision
from streampca.basics import COLUMNS
from streampca.covariance import cost
from streampca.covariance.eigensolver import compute_leading_eigenpairs
from streampca.covariance.solver import form_matrix
from streampca.solvers.base import Fallback, FallbackReason, SolverRequest, Spectrum
from streampca.solvers.data_matrix import DataMatrix
from streampca.solvers.plans import Solver, SolverPlan, Strategy
from streampca.solvers.problem import Problem
from streampca.solvers.product_pass import estimate_product_cost


class GramSolver(Solver):
    name = "gram"
    strategies = (Strategy(name, COLUMNS),)

    def estimate_min_seconds(self, problem: Problem, strategy: Strategy) -> float:
        return cost.estimate_min_seconds(problem, strategy)

    def create_plan(
        self, problem: Problem, strategy: Strategy, precision: Precision
    ) -> SolverPlan | None:
        if (plan := cost.plan_matrix(self, problem, strategy, precision)) is None:
            return None
        (n, d), count = problem.shape, problem.target.initial_count
        precision = plan.precision.unquantized
        schedule = problem.find_schedule(
            COLUMNS,
            estimate_product_cost(n, count, precision.dtype, 1),
            precision,
            during_pass_bytes=d * count * precision.dtype.itemsize,
            between_passes_bytes=cost.estimate_peak_bytes(problem, strategy, precision),
        )
        if schedule is None:
            return None
        seconds = plan.seconds + schedule.seconds
        return replace(plan, pass_count=2, seconds=seconds, components_schedule=schedule)

    def solve(self, data: DataMatrix, request: SolverRequest) -> Spectrum | Fallback:
        formed = form_matrix(data, request)
        return compute_leading_eigenpairs(*formed) if formed else Fallback(FallbackReason.PRECISION)


SOLVER = GramSolver()
