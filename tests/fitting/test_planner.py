"""The planner's choices, on shapes that are declared and never read."""

import h5py
import pytest

import streampca
from streampca.backends.float32 import FLOAT32_PRECISION
from streampca.backends.float64 import FLOAT64_PRECISION
from streampca.basics import COLUMNS, ROWS
from streampca.execution.session import get_job_resources
from streampca.fitting.fallback import choose_fallback
from streampca.fitting.planner import load_solvers
from streampca.jit.instruction_sets import list_usable_instruction_sets
from streampca.model.plan import plan_fit
from streampca.options import parse_options
from streampca.preprocessing.job import Job
from streampca.solvers.base import Fallback, FallbackReason
from tests import stores
from tests.reference import make_factor_data


def create_plan(shape, n_components=10, dtype="f4", **options):
    with h5py.File("declared.h5", "w") as file:
        file.create_dataset("X", shape, dtype, fill_time="never")[0, 0] = 1
    values = {"n_components": n_components, "memory": "8GB", "threads": 2, **options}
    job = Job.open("declared.h5", parse_options("inspect", values))
    return plan_fit(job, get_job_resources(job))


@pytest.mark.parametrize(
    ("shape", "solver", "axis"),
    [
        ((1_000_000, 100), "covariance", ROWS),
        ((100, 1_000_000), "gram", COLUMNS),
        ((40_000, 20_000), "randomized", ROWS),
    ],
)
def test_auto_chooses_solver_by_shape(shape, solver, axis):
    strategy = create_plan(shape).solver_plan.strategy
    assert (strategy.solver, strategy.axis) == (solver, axis)


@pytest.mark.skipif(not list_usable_instruction_sets(), reason="this processor keeps BLAS")
@pytest.mark.parametrize("has_scores", [False, True])
def test_slow_source_is_not_quantized_if_scores_would_decode_it_again(has_scores):
    with h5py.File("declared.h5", "w") as file:
        file.create_dataset("X", (30_000, 30_000), "f4", chunks=(8, 30_000), compression="gzip")
    options = parse_options("inspect", {"n_components": 10, "memory": "8GB", "threads": 2})
    options = options.replace(solver="randomized")
    job = Job.open("declared.h5", options.replace(scores="s.npy" if has_scores else None))
    plan = plan_fit(job, get_job_resources(job))
    assert plan.solver_plan.precision.is_quantized != has_scores


def test_auto_iterates_if_covariance_exceeds_budget():
    assert create_plan((100_000, 4000), 1000).solver_plan.solver.name == "covariance"
    assert create_plan((100_000, 4000), 100, memory="400MB").solver_plan.solver.name == "randomized"


@pytest.mark.parametrize(
    ("shape", "dtype", "tol", "is_float64"),
    [
        ((1_000_000, 100), "f4", 1e-3, False),
        ((1_000_000, 100), "f8", 1e-3, True),
        ((1_000_000, 100), "f4", 1e-7, True),
        ((200, 20), "f4", 1e-3, True),
    ],
)
def test_low_precision_needs_narrow_values_loose_tol_and_large_job(shape, dtype, tol, is_float64):
    plan = create_plan(shape, dtype=dtype, tol=tol)
    assert (plan.solver_plan.precision is FLOAT64_PRECISION) == is_float64
    assert plan.float64_plan.precision is FLOAT64_PRECISION


@pytest.mark.parametrize("solver", [each.name for each in load_solvers("auto")])
@pytest.mark.parametrize("memory", ["500MB", "8GB"])
def test_plan_and_float64_fallback_fit_budget(solver, memory):
    plan = create_plan((3000, 2500), solver=solver, memory=memory)
    for each in (plan.solver_plan, plan.float64_plan):
        assert each.solver.name == solver
        total_bytes = each.schedule.peak_bytes + each.schedule.cache_bytes
        assert total_bytes <= plan.problem.resources.available_bytes


def test_refusal_names_minimum_budget():
    with pytest.raises(streampca.BudgetError) as raised:
        create_plan((50_000, 6000), solver="covariance", memory="300MB")
    assert create_plan((50_000, 6000), solver="covariance", memory=raised.value.needed)
    with pytest.raises(streampca.BudgetError):
        create_plan((50_000, 6000), solver="covariance", memory=int(0.95 * raised.value.needed))


def test_precision_fallbacks_end_in_float64():
    plan = create_plan((1_000_000, 300))
    precisions = [plan.solver_plan.precision]
    while precisions[-1].fallback:
        plan = choose_fallback(plan, Fallback(FallbackReason.PRECISION))
        precisions.append(plan.solver_plan.precision)
    assert precisions[-2:] == [FLOAT32_PRECISION, FLOAT64_PRECISION]


def test_slow_convergence_falls_back_to_exact_solver():
    plan = create_plan((20_000, 10_000))
    assert plan.solver_plan.solver.is_iterative
    fallback_plan = choose_fallback(plan, Fallback(FallbackReason.SLOW_CONVERGENCE))
    assert fallback_plan.solver_plan.solver.name == "covariance"


def test_forced_iteration_has_no_alternative():
    assert create_plan((20_000, 10_000), solver="randomized").alternative is None


@pytest.mark.parametrize(("solver", "expected"), [("auto", "covariance"), ("randomized", None)])
def test_feature_scale_falls_back_to_float64_covariance_if_allowed(solver, expected):
    plan = create_plan((20_000, 10_000), solver=solver)
    plan = choose_fallback(plan, Fallback(FallbackReason.FEATURE_SCALE))
    assert (plan and plan.solver_plan.solver.name) == expected
    assert not plan or plan.solver_plan.precision is FLOAT64_PRECISION


def test_small_block_is_replanned_for_required_components():
    plan = create_plan((20_000, 10_000), 0.9, solver="randomized", memory="2GB")
    count = plan.solver_plan.limits.max_block_size + 50
    plan = choose_fallback(plan, Fallback(FallbackReason.BLOCK_TOO_SMALL, count))
    assert plan.solver_plan.limits.max_block_size >= count


def test_command_plans_once(shell, monkeypatch):
    solver_type, plans = type(load_solvers("covariance")[0]), []
    create_solver_plan = solver_type.create_plan

    def record_plan(*arguments):
        plans.append(create_solver_plan(*arguments))
        return plans[-1]

    monkeypatch.setattr(solver_type, "create_plan", record_plan)
    shell("fit", stores.write_hdf5(make_factor_data(200, 20)), "-k", 3)
    assert len(plans) == 1
