"""An example solver: subspace iteration on AᵀA, with one pass over rows for each iteration."""

import numpy as np

from streampca.basics import ROWS
from streampca.blocks.rounding import RANK_FLOOR
from streampca.errors import ConvergenceError
from streampca.randomized.operators import ResidentOperator
from streampca.solvers.base import Fallback, FallbackReason, select_spectrum
from streampca.solvers.plans import Solver, SolverPlan, Strategy
from streampca.solvers.product_pass import estimate_product_cost

EXPECTED_PASS_COUNT, MAX_PASS_COUNT = 20, 500


def choose_block_size(target, feature_count):
    return min(feature_count, 2 * target.initial_count + 10)


class SubspaceSolver(Solver):
    name = "subspace"
    strategies = (Strategy(name, ROWS),)
    is_iterative = True

    def create_plan(self, problem, strategy, precision):
        # Quantized products would need their rounding steps in the precision check.
        feature_count, precision = problem.shape[1], precision.unquantized
        block_size = choose_block_size(problem.target, feature_count)
        cost = estimate_product_cost(feature_count, block_size, precision.dtype)
        array_bytes = 5 * 8 * feature_count * block_size
        schedule = problem.find_schedule(
            ROWS, cost, precision, during_pass_bytes=array_bytes, between_passes_bytes=array_bytes
        )
        return schedule and SolverPlan(
            solver=self,
            strategy=strategy,
            schedule=schedule,
            pass_count=EXPECTED_PASS_COUNT,
            seconds=EXPECTED_PASS_COUNT * schedule.seconds,
        )

    def solve(self, data, request):
        data.enable_cache()
        feature_count, target, operator = data.shape[1], request.target, ResidentOperator(data)
        block_size = choose_block_size(target, feature_count)
        images = np.random.default_rng(request.seed).normal(size=(feature_count, block_size))
        for _ in range(MAX_PASS_COUNT):
            basis = np.linalg.qr(images)[0]
            images, diagonal = operator.multiply(basis), data.compute_diagonal()
            values, rotation = np.linalg.eigh(basis.T @ images)
            values, rotation = values[::-1].clip(0), rotation[:, ::-1]
            vectors, images, trace = basis @ rotation, images @ rotation, diagonal.sum()
            count, scale = target.count_required(values, trace), values[0] or 1.0
            residuals = np.linalg.norm((images - vectors * values) / scale, axis=0)
            has_converged = residuals <= np.maximum(request.tol * values / scale / 2, RANK_FLOOR)
            if count > target.initial_count and has_converged[: target.initial_count].all():
                bound = target.bound_required_count(values[: target.initial_count], trace)
                return Fallback(FallbackReason.BLOCK_TOO_SMALL, bound)
            if count <= target.initial_count and has_converged[:count].all():
                spectrum = select_spectrum(values, vectors, target, trace)
                if request.can_resolve(spectrum.values, spectrum.vectors, diagonal):
                    return spectrum
                return Fallback(FallbackReason.PRECISION)
        if request.precision.fallback:
            return Fallback(FallbackReason.PRECISION)
        raise ConvergenceError(f"tol={request.tol} was not reached in {MAX_PASS_COUNT} passes.")


SOLVER = SubspaceSolver()
