"""Test a few blocks of integer data for at most four levels, so that the plan can assume codes."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace

from streampca.backends.coded.matrix import encode_values
from streampca.basics import BufferPool
from streampca.blocks.block import Block
from streampca.errors import BudgetError
from streampca.execution.cost import PassCost
from streampca.execution.passes import Pass
from streampca.execution.runner import Runner
from streampca.fitting.planner import FitPlan, require_fit_plan
from streampca.preprocessing.statistics_passes import schedule_statistics_pass

_TESTED_BLOCK_COUNT = 4
_PREFERRED_BLOCK_COUNT = 64
_MIN_BLOCK_COUNT = 16  # with fewer, the test would cost much of a pass


class _LevelTestPass(Pass[bool]):
    """Its state is True if every block has at most four distinct values."""

    label = "levels"

    def fold(self, items: Iterable[Block], buffer_pool: BufferPool) -> bool:
        return all(encode_values(block.values) for block in items)

    def merge(self, first: bool, second: bool) -> bool:
        return first and second


def _has_few_levels(runner: Runner, plan: FitPlan) -> bool:
    source = runner.source
    schedule = schedule_statistics_pass(runner, plan.preprocessor, lambda axis: PassCost())
    length, chunk_length = source.shape[schedule.axis], source.get_chunk_length(schedule.axis)
    step = min(schedule.block_length, max(chunk_length, length // _PREFERRED_BLOCK_COUNT))
    if (block_count := length // step) < _MIN_BLOCK_COUNT:
        return False
    indices = (
        i * (block_count - 1) // (_TESTED_BLOCK_COUNT - 1) for i in range(_TESTED_BLOCK_COUNT)
    )
    regions = [slice(index * step, (index + 1) * step) for index in indices]
    return runner.run(_LevelTestPass(), replace(schedule, task_count=1), regions)


def choose_coded_plan(runner: Runner, plan: FitPlan) -> FitPlan:
    """Return a plan that assumes codes if it is faster and the test passes, or else `plan`."""
    if plan.problem.reads_codes and not plan.problem.is_coded:
        problem = replace(plan.problem, has_few_levels=True)
        with contextlib.suppress(BudgetError):
            coded_plan = require_fit_plan(problem, plan.options, plan.preprocessor)
            coded, dense = coded_plan.solver_plan, plan.solver_plan
            # A dense plan that reads codes would multiply them too, but in shorter panels.
            is_faster = coded.seconds < dense.seconds or dense.schedule.reads_codes
            if is_faster and coded.schedule.is_coded and _has_few_levels(runner, plan):
                return coded_plan
    return plan
