"""Plan every stage of a fit, and summarize its solver, passes, memory and time."""

from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np

from streampca.backends.float64 import FLOAT64_PRECISION
from streampca.basics import format_bytes
from streampca.covariance import incremental
from streampca.covariance.solver import SOLVER as COVARIANCE_SOLVER
from streampca.evaluation.evaluation_pass import EvaluationPass
from streampca.execution.budget import plan_all_stages
from streampca.execution.cache_cost import estimate_cache_bytes
from streampca.execution.resources import Resources
from streampca.fitting.planner import FitPlan, create_problem, require_fit_plan
from streampca.model.evaluating.coloring import require_color_budget
from streampca.model.state.fit import Fit
from streampca.options.spelling import format_count
from streampca.preprocessing import step_fitting
from streampca.preprocessing.job import Job
from streampca.projection.driver import require_projection_schedule
from streampca.solvers.plans import SolverPlan


@dataclass(frozen=True, repr=False)
class Plan:
    """The estimates for a fit, made without reading any value.

    Missing values and the spectrum can change the number of passes.

    Attributes
    ----------
    n_samples, n_features : int
        The shape of the data after selection.
    solver : str
        The solver's name, such as ``"covariance"``.
    precision : str
        The arithmetic of the products: ``"float64"``, ``"float32"`` or ``"int16"``.
    streams : str
        The axis that each pass reads in blocks: ``"rows"`` or ``"columns"``.
    passes : int
        The number of passes over the data.
    bytes : int
        The bytes that all passes decode.
    memory : int
        The peak memory in bytes.
    budget : int
        The memory budget in bytes.
    tasks : int
        The number of concurrent tasks.
    seconds : float
        The solver's time, from fixed rates.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> plan = streampca.plan(np.zeros((1000, 20)), 3)
    >>> plan.solver, plan.passes
    ('covariance', 1)
    """

    n_samples: int
    n_features: int
    solver: str
    precision: str
    streams: str
    passes: int
    bytes: int
    memory: int
    budget: int
    tasks: int
    seconds: float

    @property
    def size(self) -> str:
        """The shape in words, such as ``"1,000 samples of 20 features"``."""
        samples = format_count(self.n_samples, "sample")
        return f"{samples} of {format_count(self.n_features, 'feature')}"

    def summary(self) -> dict[str, Any]:
        """Return the attributes as a dict that JSON can hold."""
        return asdict(self)

    def __repr__(self) -> str:
        return (
            f"Plan: {self.solver} solver in {self.precision}, "
            f"about {format_count(self.passes, 'pass')} by "
            f"{self.streams} ({format_bytes(self.bytes)}), "
            f"{format_count(self.tasks, 'task')} at once, "
            f"at most {format_bytes(self.memory)} of {format_bytes(self.budget)} memory"
        )


def _plan_stages(job: Job, resources: Resources) -> FitPlan:
    options, preprocessor = job.options, step_fitting.predict_preprocessor(job)
    knows_std = step_fitting.StepRequirements(options).provides_std
    problem = create_problem(job, preprocessor, resources, knows_std=knows_std)
    if options.updatable:
        incremental.require_one_pass(options, "updatable")
        schedule = incremental.plan_accumulation(job, preprocessor, resources)
        solver_plan = SolverPlan(
            solver=COVARIANCE_SOLVER,
            strategy=COVARIANCE_SOLVER.strategies[0],
            schedule=schedule,
            pass_count=1,
            seconds=schedule.seconds,
        )
        plan = FitPlan.create(problem, options, preprocessor, solver_plan)
    else:
        plan = require_fit_plan(problem, options, preprocessor)
    step_fitting.estimate_peak_bytes(job, resources)  # it raises if a statistics pass is too large
    require_color_budget(job, resources)
    return plan


def plan_fit(job: Job, resources: Resources) -> FitPlan:
    """Return the plan of a fit, or raise a BudgetError with a minimum that suits every stage."""
    return plan_all_stages(partial(_plan_stages, job), resources)


def _estimate_solver_bytes(job: Job, plan: SolverPlan, resources: Resources) -> int:
    schedules = filter(None, (plan.schedule, plan.components_schedule))
    peak_bytes = max(schedule.peak_bytes for schedule in schedules)
    if not plan.solver.is_iterative or resources.worker_budget_bytes:  # no cache in this process
        return peak_bytes
    data_bytes = estimate_cache_bytes(job.source, plan.precision.cache_dtype)
    return peak_bytes + min(plan.schedule.cache_bytes, data_bytes * 3 // 2)


def estimate_plan(job: Job, resources: Resources) -> Plan:
    """Return the public summary of `plan_fit`."""
    plan = plan_fit(job, resources)
    problem, solver_plan = plan.problem, plan.solver_plan
    # The peak includes the fallback to float64.
    solver_bytes = max(
        _estimate_solver_bytes(job, each, resources) for each in (solver_plan, plan.float64_plan)
    )
    if problem.target.is_pve_target and solver_plan.components_schedule:  # M is not known yet
        components_bytes = (
            16 * problem.target.bound_required_count(np.empty(0), 1.0) * problem.shape[1]
        )
        solver_bytes = min(problem.resources.available_bytes, solver_bytes + components_bytes)
    # Kernels are compiled after the statistics pass.
    compiler_bytes = resources.available_bytes - problem.resources.available_bytes
    peak_bytes = max(
        solver_bytes + compiler_bytes, step_fitting.estimate_peak_bytes(job, resources)
    )
    axis = solver_plan.strategy.axis
    pass_count = solver_plan.pass_count + step_fitting.StepRequirements(job.options).count_passes(
        axis
    )
    return Plan(
        *problem.shape,
        solver=solver_plan.solver.name,
        precision=solver_plan.precision.name,
        streams=("rows", "columns")[axis],
        passes=pass_count,
        bytes=pass_count * job.source.estimate_block_bytes(job.source.shape),
        memory=resources.budget_bytes - resources.available_bytes + peak_bytes,
        budget=resources.budget_bytes,
        tasks=solver_plan.schedule.task_count,
        seconds=solver_plan.seconds,
    )


def require_evaluation_budget(job: Job, fit: Fit, resources: Resources) -> None:
    """Raise a BudgetError whose minimum suits the evaluation pass and `color_by`.

    Call it before the scores are laid out: that step would name its own, smaller minimum.
    """
    evaluation_pass = EvaluationPass(
        fit.projection, job.preprocessor, FLOAT64_PRECISION, eigenvalues=None
    )

    def plan_stages(limits: Resources) -> None:
        require_projection_schedule(job.source, limits, evaluation_pass)
        require_color_budget(job, limits)

    plan_all_stages(plan_stages, resources)
