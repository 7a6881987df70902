"""Run a fit: preprocess, solve, and change the plan when a solver returns a reason to."""

import contextlib
import math
from dataclasses import replace

from streampca.backends.blas import limit_blas_threads
from streampca.basics import ROWS
from streampca.blocks.block import NonFiniteError
from streampca.covariance.graded import find_feature_scale_error
from streampca.covariance.scale_errors import translate_feature_scale_error
from streampca.errors import BudgetError, ConvergenceError
from streampca.evaluation.evaluation_pass import EvaluationPass
from streampca.execution.runner import Runner
from streampca.execution.schedule import create_fixed_schedule
from streampca.fitting.fallback import choose_fallback
from streampca.fitting.few_levels import choose_coded_plan
from streampca.fitting.planner import FitPlan, create_problem, require_fit_plan
from streampca.preprocessing import step_fitting
from streampca.solvers.base import Fallback, FallbackReason, SolverRequest, Spectrum
from streampca.solvers.data_matrix import DataMatrix, has_pass_after_fit
from streampca.solvers.result import FitResult
from streampca.tuning import get_tuning


def _create_request(runner: Runner, plan: FitPlan) -> SolverRequest:
    # A resumed fit keeps its thread count, which decides the last bits of the solver's steps.
    thread_count = runner.checkpoint.get_or_store(
        "solver threads", runner.resources.local_thread_count
    )
    is_threaded = plan.solver_plan.algebra_seconds >= get_tuning().min_threaded_seconds
    return SolverRequest(
        target=plan.problem.target,
        tol=plan.options.tol,
        seed=plan.options.seed,
        precision=plan.solver_plan.precision,
        thread_count=thread_count if is_threaded else 1,
        use_idle_core=runner.import_in_background,
        alternative_seconds=plan.alternative.seconds if plan.alternative else math.inf,
    )


def _compute_components(
    data: DataMatrix, plan: FitPlan, request: SolverRequest, spectrum: Spectrum
) -> Spectrum | Fallback:
    """Turn a solver's `spectrum` into checked eigenpairs of AᵀA."""
    solver_plan, solver, precision = data.plan, data.plan.solver, request.precision
    if plan.problem.target.is_pve_target and not solver.is_iterative:
        # M is known only now. This raises if the components or their evaluation exceed the budget.
        larger = plan.expect_components(len(spectrum.values), solver.name)
        solver_plan = larger.find_plan(precision) or larger.float64_plan
    if data.plan.strategy.basis_axis == ROWS:
        if schedule := solver_plan.components_schedule:
            data.plan = replace(data.plan, schedule=schedule)
        spectrum = data.compute_components(spectrum)
        # An iteration on AAᵀ has been checked against the mean of the diagonal only.
        if solver.is_iterative and not request.tighten_for_sample_basis().can_resolve(
            spectrum.values, spectrum.vectors, data.compute_diagonal()
        ):
            return Fallback(FallbackReason.PRECISION)
    is_in_range = precision.has_range(spectrum.values, data.sample_count.count)
    return spectrum if is_in_range else Fallback(FallbackReason.RANGE)


def _can_evaluate_cached_panels(plan: FitPlan) -> bool:
    """Return True if an evaluation fits the budget with the panels of `plan`."""
    problem, schedule = plan.problem, plan.solver_plan.schedule
    requirements = EvaluationPass.estimate_requirements(
        plan.preprocessor, problem.target.initial_count, plan.solver_plan.precision
    )[schedule.axis].with_preparation_of(schedule.requirements)
    lengths = schedule.block_length, schedule.panel_length
    return bool(create_fixed_schedule(problem.source, problem.resources, requirements, *lengths))


def _count_reads(runner: Runner, plan: FitPlan) -> int:
    """Return the passes of the solver and after it that the panel cache does not serve."""
    solver_plan, strategy = plan.solver_plan, plan.solver_plan.strategy
    has_later_pass = has_pass_after_fit(runner.resources, runner.job.options)
    later_count = has_later_pass * (1 if strategy.axis == ROWS else 2)
    if not solver_plan.solver.is_iterative:
        return solver_plan.pass_count + later_count
    if solver_plan.precision.is_quantized:  # only the iteration accepts such panels
        return 1 + (strategy.basis_axis == ROWS) + later_count
    return 1 + later_count if later_count and not _can_evaluate_cached_panels(plan) else 1


def _solve(
    runner: Runner, plan: FitPlan, preprocessing: step_fitting.FittedPreprocessing
) -> FitResult:
    """Execute `plan` and then its fallbacks, until one gives the components."""
    preprocessor, standardizer, filtered_feature_count = preprocessing
    features, source_name = runner.job.dataset.features, runner.source.source_name
    while True:
        solver_plan, solver = plan.solver_plan, plan.solver_plan.solver
        preprocessor, standardizer = step_fitting.complete_standardizer(
            runner,
            preprocessor,
            standardizer,
            solver_plan.strategy.axis,
            forms_covariance=solver.forms_covariance,
        )
        runner.plan_reads(_count_reads(runner, plan))
        data = DataMatrix(runner, solver_plan, preprocessor, standardizer)
        request, error = _create_request(runner, plan), None
        with translate_feature_scale_error(features, preprocessor.pipeline.features, source_name):
            with limit_blas_threads(request.thread_count):
                result = solver.solve(data, request)
                if isinstance(result, Spectrum):
                    result = _compute_components(data, plan, request, result)
            if isinstance(result, Spectrum):
                if not solver.forms_covariance:
                    error = find_feature_scale_error(result, data.compute_diagonal())
                if error is None:
                    break
                result = Fallback(FallbackReason.FEATURE_SCALE)
            if (next_plan := choose_fallback(plan, result)) is None:
                raise error or ConvergenceError(
                    f"The {solver.name} solver failed: {result.reason.value}. "
                    "Choose another solver, or raise memory or tol."
                )
        plan = next_plan
    data.release_cache()
    return FitResult(
        spectrum=result,
        pipeline=preprocessor.pipeline,
        sample_count=data.sample_count,
        standardizer=standardizer,
        moments=data.measure_moments(),
        solver=solver.name,
        precision=solver_plan.precision,
        samples=preprocessor.samples,
        non_variable_feature_count=filtered_feature_count,
        largest_sample=data.largest_sample,
    )


def fit(runner: Runner, plan: FitPlan) -> FitResult:
    """Fit the job of `runner`. `plan` is replaced only if preprocessing changes its problem.

    Passes assume that no value is missing. After each NonFiniteError, the next preprocessing stage
    is tried, and the last one raises an InputError.
    """
    job = runner.job
    if plan.problem.reads_codes:  # so does the statistics pass, if it fits beside the compiler
        with contextlib.suppress(BudgetError):
            step_fitting.estimate_peak_bytes(job, plan.problem.resources)
            runner.resources = plan.problem.resources
            plan = choose_coded_plan(runner, plan)
    solver_plan = plan.solver_plan
    step_count = step_fitting.StepRequirements(job.options).count_passes(solver_plan.strategy.axis)
    if solver_plan.solver.is_iterative and solver_plan.strategy.axis == ROWS:
        step_count += plan.problem.needs_std
    runner.plan_reads(step_count + _count_reads(runner, plan))
    stages = step_fitting.iter_fit_stages(runner, step_fitting.fit_before_planning(runner))
    while True:
        preprocessing, allows_low_precision = next(stages)
        preprocessor, knows_std = (
            preprocessing.preprocessor,
            preprocessing.standardizer.std is not None,
        )
        problem = create_problem(job, preprocessor, runner.resources, knows_std=knows_std)
        problem = replace(problem, has_few_levels=plan.problem.has_few_levels)
        if problem != plan.problem or not allows_low_precision:
            plan = require_fit_plan(
                problem, job.options, preprocessor, allows_low_precision=allows_low_precision
            )
        runner.resources = plan.problem.resources  # a compiler's memory stays reserved
        with contextlib.suppress(NonFiniteError):
            result = _solve(runner, plan, preprocessing)
            break
    step_fitting.check_multiplier(job.multiplier, result.pipeline.features)
    return result
