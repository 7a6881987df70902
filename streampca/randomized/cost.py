"""The memory and time of block Krylov on the data, and the basis size that fits a budget."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from streampca.backends.coded import GROUP_SIZE, LEVEL_BYTES
from streampca.backends.precision import Precision
from streampca.basics import COLUMNS, ROWS, DType, ceil_div
from streampca.execution.cache_cost import (
    choose_disk_cache,
    estimate_cache_bytes,
    estimate_disk_seconds,
)
from streampca.execution.cost import Schedule
from streampca.execution.schedule import find_schedule
from streampca.execution.subsamples import Subsamples
from streampca.randomized.convergence import choose_block_size
from streampca.randomized.krylov import MIN_PASS_COUNT, KrylovLimits
from streampca.randomized.probes import EXTRA_PROBE_COUNT
from streampca.solvers.plans import Solver, SolverPlan, Strategy
from streampca.solvers.problem import Problem
from streampca.solvers.product_pass import estimate_product_cost
from streampca.tuning import get_tuning

_MAX_GROWN_BLOCK_SIZE = 2048
_PVE_GROWTH_FACTOR = 3  # a PVE target is planned for this many times its initial count
_SPARSE_VECTOR_BATCH_SIZE = 32  # of the sparse kernels, above half as many
_LARGE_BASIS_SIZE = 800
_MIN_LARGE_BLOCK_COUNT, _MAX_LARGE_BLOCK_COUNT = 4, 24
_MEDIUM_BLOCK_COUNT, _SMALL_BLOCK_COUNT = 6, 3
_WORKING_BLOCK_COUNT = 5  # besides the basis and its images: Ritz vectors, residuals, probes
_MIN_SIZE_PER_WARM_VECTOR = 8
_WARM_START_COST = 0.7  # the subsample's arithmetic for each vector, relative to a pass's
_LATER_PASS_COUNT = 4  # over which writing a disk cache is amortized
_CACHE_FRACTIONS = (0.5, 0.7)  # of the memory that the basis leaves


@dataclass(frozen=True, kw_only=True)
class KrylovPlan(SolverPlan):
    limits: KrylovLimits
    iteration_count: int
    """The iterations that `seconds` allows for."""
    pass_seconds: float
    """The time of each pass after the first."""
    can_predict: bool
    """Whether a subsample can predict the real iteration count."""

    @property
    def ranking_seconds(self) -> float:
        """Prefer an exact plan of similar cost, which no spectrum can slow down."""
        return self.seconds * get_tuning().iteration_handicap


def estimate_min_seconds(problem: Problem, strategy: Strategy) -> float:
    """Return the time of the fewest passes, each of 4 operations for each value and vector."""
    size, tuning = problem.shape[strategy.basis_axis], get_tuning()
    value_count = problem.source.stored_values or problem.shape[0] * problem.shape[1]
    flops = MIN_PASS_COUNT * 4 * choose_block_size(problem.target.initial_count, size) * value_count
    return tuning.pool_seconds + flops / (2 * tuning.float64_flops * problem.resources.thread_count)


def _estimate_min_cache_bytes(problem: Problem, dtype: DType) -> int:
    """Return the size of all panels in `dtype`, or of the stored blocks if they are smaller."""
    source = problem.source
    if problem.is_coded:
        return problem.shape[1] * (problem.shape[0] // GROUP_SIZE + LEVEL_BYTES)
    is_narrower = not source.sparse and source.dtype.itemsize < dtype.itemsize
    return estimate_cache_bytes(source, source.dtype if is_narrower else dtype)


def _can_subsample(problem: Problem, strategy: Strategy, vector_count: int) -> bool:
    return bool(Subsamples.create(problem.source, strategy.axis).choose_regions(vector_count))


def _choose_block_sizes(
    problem: Problem, strategy: Strategy, precision: Precision
) -> tuple[int, int]:
    """Return the typical block size, and the largest to which a PVE target may grow it."""
    target, size = problem.target, problem.shape[strategy.basis_axis]
    growth = _PVE_GROWTH_FACTOR if target.is_pve_target and not target.expected_count else 1
    block_size = choose_block_size(growth * target.initial_count, size)
    if problem.source.sparse and block_size > _SPARSE_VECTOR_BATCH_SIZE // 2:
        block_size = min(size, block_size + -block_size % _SPARSE_VECTOR_BATCH_SIZE)
    block_size = min(size, block_size + -block_size % precision.vector_batch_size)
    if not target.is_pve_target:
        return block_size, block_size
    # Each vector has a column in a small basis, in each task's sums, and in the components.
    task_bytes = 5 * problem.shape[1 - strategy.axis] * precision.dtype.itemsize
    vector_bytes = 15 * 8 * size + problem.resources.local_thread_count * task_bytes
    vector_bytes += 16 * problem.shape[1]
    max_size = min(_MAX_GROWN_BLOCK_SIZE, problem.resources.available_bytes // (2 * vector_bytes))
    max_size = min(size, max(choose_block_size(target.initial_count, size), max_size))
    return min(block_size, max_size), max_size


def _iter_limits(
    problem: Problem, strategy: Strategy, precision: Precision
) -> Iterator[tuple[KrylovLimits, int]]:
    """Yield the limits to try, fastest first, each with its expected iteration count."""
    tuning, resources, size = get_tuning(), problem.resources, problem.shape[strategy.basis_axis]
    block_size, max_block_size = _choose_block_sizes(problem, strategy, precision)
    count = tuning.expected_iterations + tuning.sparse_extra_iterations * problem.source.sparse
    count -= problem.target.is_pve_target  # its block is wider than a fixed count's
    block_count = min(_MAX_LARGE_BLOCK_COUNT, _LARGE_BASIS_SIZE // max_block_size)
    block_count = max(_MIN_LARGE_BLOCK_COUNT, block_count)
    limits = KrylovLimits(
        max_basis_size=block_count * max_block_size,
        max_block_size=max_block_size,
        min_block_size=0 if problem.target.is_pve_target else block_size,
        planned_block_size=block_size,
    )
    # A warm start trades arithmetic for reads, so it is for data that cannot be cached.
    capacity = (
        resources.worker_available_bytes or resources.available_bytes
    ) * resources.cache_count
    is_in_memory = problem.source.is_view or (
        _estimate_min_cache_bytes(problem, precision.cache_dtype)
        < tuning.max_cached_fraction * capacity
    )
    if strategy.is_basis_resident and not problem.target.is_pve_target and not is_in_memory:
        for warm_size, saved_count in (
            (4 * block_size + EXTRA_PROBE_COUNT, 3),
            (2 * block_size, 2),
        ):
            is_large = size >= _MIN_SIZE_PER_WARM_VECTOR * warm_size
            if is_large and _can_subsample(problem, strategy, warm_size):
                warm_limits = replace(
                    limits,
                    max_basis_size=max(limits.max_basis_size, _MIN_LARGE_BLOCK_COUNT * warm_size),
                    max_block_size=warm_size,
                    warm_start_size=warm_size,
                )
                yield warm_limits, max(MIN_PASS_COUNT, count - saved_count)
    count = min(ceil_div(size, block_size), count)
    for each in (block_count, _MEDIUM_BLOCK_COUNT, _SMALL_BLOCK_COUNT):
        yield replace(limits, max_basis_size=min(size, each * max_block_size)), count


def _find_schedule(
    problem: Problem, strategy: Strategy, precision: Precision, limits: KrylovLimits
) -> Schedule | None:
    """Return the schedule of each pass, or None if it does not fit beside the basis."""
    target, dtype, max_block_size = problem.target, precision.dtype, limits.max_block_size
    size, resident_length = problem.shape[strategy.basis_axis], problem.shape[1 - strategy.axis]
    basis_bytes = 8 * size * (2 * limits.max_basis_size + _WORKING_BLOCK_COUNT * max_block_size)
    can_shrink = limits.max_basis_size > _SMALL_BLOCK_COUNT * max_block_size
    if can_shrink and problem.reserved_bytes + basis_bytes > problem.resources.available_bytes // 2:
        return None  # a smaller basis leaves more for the blocks
    # The time is that of a typical product, and the memory that of the largest.
    largest = estimate_product_cost(
        resident_length, max_block_size, dtype, compact=not strategy.is_basis_resident
    )
    cost = replace(
        estimate_product_cost(resident_length, limits.planned_block_size, dtype),
        operand_bytes=largest.operand_bytes,
        # With quantized panels, a task also holds a padded sum and two packed operands.
        state_bytes=largest.state_bytes * (3 if precision.is_quantized else 1),
        result_bytes=largest.result_bytes,
    )
    step_bytes = 8 * (4 * size * max_block_size + 6 * limits.max_basis_size**2)
    count = max_block_size if target.is_pve_target else target.initial_count
    pieces_bytes = 0
    if strategy.axis == COLUMNS and strategy.is_basis_resident:  # the components, in the last pass
        pieces_bytes = problem.shape[1] * target.initial_count * dtype.itemsize
    schedule = problem.find_schedule(
        strategy.axis,
        cost,
        precision,
        during_pass_bytes=basis_bytes + pieces_bytes,
        between_passes_bytes=max(
            basis_bytes + step_bytes + 2 * cost.operand_bytes,
            problem.estimate_components_bytes(strategy.basis_axis, count, dtype),
        ),
    )
    if schedule is None:
        return None
    # Centering a view again is as fast as fetching a cached panel, but packing it is not.
    if problem.source.is_view and not problem.copies_blocks and not precision.is_quantized:
        return replace(schedule, cache_bytes=0)
    total_bytes = _estimate_min_cache_bytes(problem, precision.cache_dtype)
    schedule = choose_disk_cache(problem.source, schedule, total_bytes, _LATER_PASS_COUNT)
    return schedule if schedule.uses_disk_cache else _enlarge_cache(problem, schedule)


def _enlarge_cache(problem: Problem, schedule: Schedule) -> Schedule:
    """Return `schedule`, or one with smaller blocks if its larger cache saves more time."""
    requirements, resources = schedule.requirements, problem.resources
    total_bytes = _estimate_min_cache_bytes(problem, requirements.precision.cache_dtype)
    if schedule.cache_bytes >= total_bytes or resources.worker_budget_bytes is not None:
        return schedule
    candidates = [schedule]
    for fraction in _CACHE_FRACTIONS:
        free_bytes = resources.available_bytes - requirements.reserved_bytes
        extra_bytes = min(total_bytes, int(fraction * free_bytes))
        enlarged = replace(
            requirements,
            reserved_bytes=requirements.reserved_bytes + extra_bytes,
            between_passes_bytes=requirements.between_passes_bytes + extra_bytes,
        )
        if smaller := find_schedule(problem.source, resources, enlarged):
            candidates.append(
                replace(
                    smaller,
                    requirements=requirements,
                    cache_bytes=smaller.cache_bytes + extra_bytes,
                    peak_bytes=smaller.peak_bytes - extra_bytes,
                )
            )
    return min(candidates, key=lambda each: each.estimate_cached_seconds(total_bytes))


def _count_passes(problem: Problem, strategy: Strategy, iteration_count: int) -> int:
    needs_components = strategy.basis_axis == ROWS
    needs_first_product = not strategy.is_basis_resident
    needs_moments = strategy.axis == ROWS and (problem.needs_std or needs_first_product)
    return iteration_count + needs_components + needs_first_product + needs_moments


def _estimate_plan(
    solver: Solver,
    problem: Problem,
    strategy: Strategy,
    limits: KrylovLimits,
    iteration_count: int,
    schedule: Schedule,
) -> KrylovPlan:
    tuning, precision = get_tuning(), schedule.requirements.precision
    block_size, size = limits.planned_block_size, problem.shape[strategy.basis_axis]
    # A step orthogonalizes a block against the basis, and forms its Ritz vectors and residuals.
    step_flops = (
        size * block_size * 10 * (min(limits.max_basis_size, 5 * block_size) + 3 * block_size)
    )
    step_seconds = step_flops / tuning.float64_flops
    capacity = schedule.cache_count * schedule.cache_bytes
    total_bytes = estimate_cache_bytes(problem.source, precision.cache_dtype)
    if total_bytes > capacity:
        total_bytes = _estimate_min_cache_bytes(problem, precision.cache_dtype)
    saved_seconds = schedule.seconds - schedule.estimate_cached_seconds(total_bytes)
    write_seconds = 0.0
    if schedule.uses_disk_cache:
        write_seconds, disk_seconds = estimate_disk_seconds(schedule, total_bytes)
        saved_seconds = schedule.read_seconds - disk_seconds
    pass_seconds = schedule.seconds - saved_seconds + step_seconds
    pass_count = _count_passes(problem, strategy, iteration_count)
    seconds = schedule.seconds + write_seconds + (pass_count - 1) * pass_seconds
    if strategy.basis_axis == ROWS:  # the last pass has one product, and no quantized panels
        seconds += saved_seconds * precision.is_quantized - pass_seconds / 2
    product_seconds = schedule.seconds - schedule.read_seconds
    seconds += _WARM_START_COST * limits.warm_start_size / block_size * product_seconds
    seconds += min(capacity, total_bytes) * tuning.fresh_byte_seconds / schedule.task_count
    is_cold = strategy.is_basis_resident and not limits.warm_start_size
    return KrylovPlan(
        solver=solver,
        strategy=strategy,
        schedule=schedule,
        pass_count=pass_count,
        seconds=seconds,
        algebra_seconds=max(step_seconds, problem.estimate_components_seconds(strategy.basis_axis)),
        limits=limits,
        iteration_count=iteration_count,
        pass_seconds=pass_seconds,
        can_predict=is_cold and _can_subsample(problem, strategy, block_size),
    )


def plan_iteration(
    solver: Solver, problem: Problem, strategy: Strategy, precision: Precision
) -> KrylovPlan | None:
    """Return the plan with the fastest basis that fits the budget, or None."""
    for limits, iteration_count in _iter_limits(problem, strategy, precision):
        schedule = _find_schedule(problem, strategy, precision, limits)
        if schedule and not (schedule.uses_disk_cache and limits.warm_start_size):
            return _estimate_plan(solver, problem, strategy, limits, iteration_count, schedule)
    return None
