"""Choose the solver, strategy and precision of a fit, without reading any value."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from importlib import import_module
from typing import TYPE_CHECKING, TypedDict

from streampca.backends.float64 import FLOAT64_PRECISION
from streampca.backends.precision import Precision
from streampca.backends.registry import PRECISIONS
from streampca.basics import DType
from streampca.evaluation.evaluation_pass import EvaluationPass
from streampca.execution.budget import require_plan
from streampca.execution.cost_model import reserve_code_compiler
from streampca.execution.resources import Resources
from streampca.execution.schedule import find_schedule
from streampca.options import SOLVERS, Options
from streampca.preprocessing.pipeline import Preprocessor
from streampca.preprocessing.step_fitting import StepRequirements
from streampca.solvers.data_matrix import has_pass_after_fit
from streampca.solvers.plans import Solver, SolverPlan
from streampca.solvers.problem import Problem, create_component_target
from streampca.tuning import get_tuning

if TYPE_CHECKING:
    from streampca.preprocessing.job import Job

_MAX_BOUND_RATIO = 1.5  # a strategy is skipped if its lower bound is this far above a known plan
_MAX_RELATIVE_SPEED = 5  # of any precision, as a multiple of float64's
_PRODUCT_FRACTION = 0.25  # of a float64 plan's time, which a lower precision could shorten


class _Workload(TypedDict):
    """The arguments of `Precision.is_suitable`."""

    stored: DType
    sparse: bool
    flops: float
    tol: float


@functools.cache
def load_solvers(name: str) -> tuple[Solver, ...]:
    """Return the solver called `name`, or all of them for "auto"."""
    modules = SOLVERS.values() if name == "auto" else [SOLVERS[name]]
    return tuple(import_module(module).SOLVER for module in modules)


def create_problem(
    job: Job, preprocessor: Preprocessor, resources: Resources, *, knows_std: bool
) -> Problem:
    """Return the problem of `job` after `preprocessor`, which may have measured each std."""
    options, steps = job.options, StepRequirements(job.options)
    adds_step = steps.needs_moments or steps.needs_feature_sums
    is_weighted = preprocessor.samples.weights is not None
    return Problem(
        source=job.source,
        resources=resources,
        shape=preprocessor.shape,
        target=create_component_target(options, preprocessor.shape, job.source.source_name),
        copies_blocks=preprocessor.copies_blocks or adds_step or is_weighted,
        keeps_float32=preprocessor.preserves_float32 and (knows_std or not steps.needs_moments),
        accepts_codes=preprocessor.accepts_codes and all(s.accepts_codes for s in steps.steps),
        fill_in=preprocessor.pipeline.fill_in,
        needs_std=options.scale and not knows_std,
        metadata_bytes=preprocessor.reserved_bytes + job.dataset.features.label_bytes,
    )


def find_solver_plan(
    problem: Problem, solvers: Iterable[Solver], precision: Precision
) -> SolverPlan | None:
    """Return the fastest plan of any of `solvers` that fits the budget, or None."""
    forced = get_tuning().forced_strategies
    candidates = [
        (solver.estimate_min_seconds(problem, strategy), strategy, solver)
        for solver in solvers
        for strategy in solver.strategies
        if not forced or strategy in forced
    ]
    plans: list[SolverPlan] = []
    for min_seconds, strategy, solver in sorted(candidates, key=lambda each: each[:2]):
        if any(min_seconds >= _MAX_BOUND_RATIO * plan.seconds for plan in plans):
            break
        is_short = any(plan.seconds < get_tuning().min_iterated_seconds for plan in plans)
        if solver.is_iterative and is_short and not plans[0].solver.is_iterative:
            continue
        if plan := solver.create_plan(problem, strategy, precision):
            plans.append(plan)
    return min(plans, key=lambda plan: plan.ranking_seconds, default=None)


@dataclass(frozen=True, eq=False)
class FitPlan:
    """The plan to execute, and what `fallback.choose_fallback` needs to replace it."""

    problem: Problem
    options: Options
    preprocessor: Preprocessor
    solver_plan: SolverPlan
    float64_plan: SolverPlan
    """The last resort. It fits the budget too, so that a precision check always has a fallback."""
    matrix_precision: Precision
    """Of an exact solver's plan. A formed matrix may be quantized where an iteration is not."""

    @classmethod
    def create(
        cls, problem: Problem, options: Options, preprocessor: Preprocessor, plan: SolverPlan
    ) -> FitPlan:
        """Return the fit that executes a float64 `plan`."""
        return cls(problem, options, preprocessor, plan, plan, FLOAT64_PRECISION)

    def find_plan(self, precision: Precision) -> SolverPlan | None:
        return find_solver_plan(self.problem, load_solvers(self.options.solver), precision)

    def find_exact_plan(self, precision: Precision) -> SolverPlan | None:
        """Return the fastest plan whose cost does not depend on the spectrum, or None."""
        solvers = (each for each in load_solvers(self.options.solver) if not each.is_iterative)
        return find_solver_plan(self.problem, solvers, precision)

    @functools.cached_property
    def alternative(self) -> SolverPlan | None:
        """The exact plan that replaces an iterative `solver_plan` if it converges slowly."""
        is_iterative = self.solver_plan.solver.is_iterative
        return self.find_exact_plan(self.matrix_precision) if is_iterative else None

    def expect_components(self, count: int, solver: str) -> FitPlan:
        """Return a float64 plan by `solver` for a PVE target that needs `count` components."""
        problem = replace(self.problem, target=replace(self.problem.target, expected_count=count))
        options = self.options.replace(solver=solver)
        return require_fit_plan(problem, options, self.preprocessor, allows_low_precision=False)


def _find_float64_plan(
    problem: Problem, options: Options, preprocessor: Preprocessor
) -> FitPlan | None:
    """Return the fastest float64 plan, or None if it or a following evaluation does not fit."""
    source, resources, count = problem.source, problem.resources, problem.target.initial_count
    if resources.whole_process and (options.evaluate or options.scores):
        requirements = EvaluationPass.estimate_requirements(preprocessor, count, FLOAT64_PRECISION)
        if not any(find_schedule(source, resources, each) for each in requirements):
            return None
    plan = find_solver_plan(problem, load_solvers(options.solver), FLOAT64_PRECISION)
    return FitPlan.create(problem, options, preprocessor, plan) if plan else None


def _describe_workload(plan: FitPlan) -> _Workload:
    source = plan.problem.source
    flops = _PRODUCT_FRACTION * plan.float64_plan.seconds * get_tuning().float64_flops
    return _Workload(
        stored=source.stored_dtype, sparse=source.sparse, flops=flops, tol=plan.options.tol
    )


def _lower_precision(plan: FitPlan) -> FitPlan:
    """Return a float64 `plan` in the first suitable precision that also fits the budget."""
    compiler_bytes, workload = plan.problem.resources.compiler_bytes, _describe_workload(plan)
    precisions = [
        precision
        for precision in PRECISIONS
        if precision.fallback
        and precision.compiler_bytes <= compiler_bytes
        and precision.is_suitable(**workload)
    ]
    solver_plan = next(filter(None, map(plan.find_plan, precisions)), plan.float64_plan)
    is_quantized = solver_plan.solver.is_iterative and solver_plan.precision.is_quantized
    if is_quantized and has_pass_after_fit(plan.problem.resources, plan.options):
        # The pass after the fit cannot use quantized panels, and so reads the data again.
        unquantized = plan.find_plan(solver_plan.precision.unquantized)
        max_seconds = solver_plan.seconds + solver_plan.schedule.read_seconds
        if unquantized and unquantized.solver.is_iterative and unquantized.seconds < max_seconds:
            solver_plan = unquantized
    matrix_precision = precisions[0] if solver_plan.precision.fallback else FLOAT64_PRECISION
    return replace(plan, solver_plan=solver_plan, matrix_precision=matrix_precision)


def _could_use_precision(plan: FitPlan, precision: Precision) -> bool:
    """Return True if a float64 `plan` could iterate in `precision`, or lose to a formed matrix."""
    strategy, shape = plan.float64_plan.strategy, plan.problem.shape
    if not plan.float64_plan.solver.is_iterative:
        return True
    if precision.select_for_iteration(shape, strategy.basis_axis).is_quantized:
        return True
    if (exact := plan.alternative) is None:
        return False
    read_seconds = exact.schedule.read_seconds
    min_seconds = read_seconds + (exact.seconds - read_seconds) / _MAX_RELATIVE_SPEED
    return min_seconds < _MAX_BOUND_RATIO * plan.float64_plan.seconds


def _reserve_compiler(problem: Problem, options: Options, preprocessor: Preprocessor) -> Problem:
    """Return `problem` with memory reserved for a compiler, if it could pay off and fits."""
    (n, d), resources = problem.shape, problem.resources
    precision = max(PRECISIONS, key=lambda each: each.compiler_bytes)
    coded = replace(problem, resources=reserve_code_compiler(problem.source, resources))
    if coded.reads_codes and _find_float64_plan(coded, options, preprocessor):
        return coded
    reduced = replace(problem, resources=resources.reserve_compiler(precision.compiler_bytes))
    if reduced.resources is resources or n * d * min(n, d) < get_tuning().min_integer_flops:
        return problem
    plan = _find_float64_plan(reduced, options, preprocessor)
    is_suitable = plan and precision.may_be_suitable(**_describe_workload(plan))
    return reduced if plan and is_suitable and _could_use_precision(plan, precision) else problem


def require_fit_plan(
    problem: Problem,
    options: Options,
    preprocessor: Preprocessor,
    *,
    allows_low_precision: bool = True,
) -> FitPlan:
    """Return the fastest plan for `problem`, or raise a BudgetError with the minimum budget."""
    (n, d), target = problem.shape, problem.target
    description = f"Fitting {n} samples of {d} features"
    if target.expected_count:
        description += f" to a PVE of {target.n_components}, "
        description += f"which takes up to {target.expected_count} components,"
    elif options.solver != "auto":
        description += f" with the {options.solver} solver"
    if allows_low_precision:
        problem = _reserve_compiler(problem, options, preprocessor)

    def find_plan(resources: Resources) -> FitPlan | None:
        plan = _find_float64_plan(replace(problem, resources=resources), options, preprocessor)
        return _lower_precision(plan) if plan and allows_low_precision else plan

    return require_plan(
        find_plan, lambda plan: plan.solver_plan.seconds, problem.resources, description
    )
