"""Refuse a job that exceeds `memory`, and report the minimum budget in which it fits."""

from collections.abc import Callable

from streampca.basics import ceil_div, format_bytes
from streampca.errors import BudgetError
from streampca.execution.resources import MB, Resources
from streampca.options import spelling

_ALWAYS_ACCEPTED_SECONDS = 60
_MAX_SLOWDOWN = 100  # a plan that rereads the data thousands of times does not count as fitting
_UNLIMITED_BYTES = 1 << 50


def _format_memory_option(budget_bytes: int) -> str:
    return spelling.format_option("memory", f"{ceil_div(budget_bytes, MB)}MB")


def _find_min_budget(insufficient_bytes: int, is_sufficient: Callable[[int], bool]) -> int:
    """Return the minimum sufficient budget in bytes, to within 1%, by geometric bisection."""
    low, high = insufficient_bytes // MB, _UNLIMITED_BYTES // MB
    while high > low + max(1, low // 100):
        middle = max(low + 1, int((max(low, 1) * high) ** 0.5))
        low, high = (low, middle) if is_sufficient(middle * MB) else (middle, high)
    return high * MB


def require_plan[T](
    find_plan: Callable[[Resources], T | None],
    get_seconds: Callable[[T], float],
    resources: Resources,
    description: str,
) -> T:
    """Return `find_plan(resources)`, or raise a BudgetError that names the minimum budget.

    `description` is the subject of the error's message.
    """
    plan = find_plan(resources)
    if plan and get_seconds(plan) < _ALWAYS_ACCEPTED_SECONDS:
        return plan
    unlimited_plan = find_plan(resources.increase_budget(_UNLIMITED_BYTES))
    if unlimited_plan is None:
        raise BudgetError(f"{description} is too large for any budget.")
    max_seconds = max(_ALWAYS_ACCEPTED_SECONDS, _MAX_SLOWDOWN * get_seconds(unlimited_plan))
    if plan and get_seconds(plan) < max_seconds:
        return plan

    def is_sufficient(budget_bytes: int) -> bool:
        candidate = find_plan(resources.increase_budget(budget_bytes))
        return candidate is not None and get_seconds(candidate) < max_seconds

    worker_bytes = resources.worker_budget_bytes
    budget_bytes = min(resources.budget_bytes, worker_bytes or resources.budget_bytes)
    min_bytes = _find_min_budget(budget_bytes, is_sufficient)
    scope = " for each worker" if budget_bytes == worker_bytes else ""
    raise BudgetError(
        f"{description} does not fit in {format_bytes(budget_bytes)}{scope}. "
        f"The least that would do is {_format_memory_option(min_bytes)}.",
        min_bytes,
    )


def plan_all_stages[T](plan_stages: Callable[[Resources], T], resources: Resources) -> T:
    """Return `plan_stages(resources)`, or raise a BudgetError whose minimum suits every stage.

    `plan_stages` raises at the first stage that does not fit, with that stage's minimum. It is
    called again with each minimum until all stages accept one.
    """
    try:
        return plan_stages(resources)
    except BudgetError as error:
        message, first_minimum = str(error), error.needed
    minimum = first_minimum
    while minimum:  # 0 means that no budget is enough
        try:
            plan_stages(resources.increase_budget(minimum))
            break
        except BudgetError as error:
            if error.needed <= minimum:
                raise
            minimum = error.needed
    message = message.replace(_format_memory_option(first_minimum), _format_memory_option(minimum))
    raise BudgetError(message, minimum)
