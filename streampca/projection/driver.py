"""Schedule the passes that apply a model, and run the one that writes scores or reconstructions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from streampca.backends.float32 import FLOAT32_PRECISION
from streampca.backends.float64 import FLOAT64_PRECISION
from streampca.backends.precision import Precision
from streampca.basics import COLUMNS, ROWS, Array, split_range
from streampca.blocks.observations import collect_observations
from streampca.execution.budget import require_plan
from streampca.execution.cost import PassRequirements, Schedule
from streampca.execution.cost_model import reserve_code_compiler
from streampca.execution.resources import Resources
from streampca.execution.runner import Runner
from streampca.execution.schedule import find_schedule
from streampca.preprocessing.pipeline import Preprocessor
from streampca.preprocessing.statistics_passes import measure_totals
from streampca.preprocessing.steps.completion import Completion
from streampca.projection.score_passes import ScorePass, WritePass
from streampca.readers.source import Source
from streampca.tuning import get_tuning

_WRITE_BATCH_SIZE = 1 << 14  # rows
_MAX_SHORT_PASS_SECONDS = 0.01  # such a pass over rows is not worth comparing with one over columns


class ProjectionPass(Protocol):
    """A pass that multiplies the data by a model's components."""

    @property
    def command(self) -> str: ...

    @property
    def preprocessor(self) -> Preprocessor: ...

    def get_requirements(self) -> tuple[PassRequirements, PassRequirements]:
        """Return its requirements over rows and over columns."""


def choose_precision(source: Source, component_count: int, *, allows_float32: bool) -> Precision:
    """Return float32 if `allows_float32` and the job is large enough to gain from it."""
    flops = component_count * (source.stored_values or source.shape[0] * source.shape[1])
    is_suitable = FLOAT32_PRECISION.is_suitable(
        source.stored_dtype, sparse=source.sparse, flops=flops, tol=1
    )
    return FLOAT32_PRECISION if allows_float32 and is_suitable else FLOAT64_PRECISION


def _estimate_total_seconds(schedule: Schedule) -> float:
    """Include the second step that columns need: another read, or writing the summed scores."""
    return schedule.seconds + (schedule.read_seconds if schedule.axis == COLUMNS else 0)


def find_projection_schedule(
    source: Source, resources: Resources, alternatives: Sequence[PassRequirements]
) -> Schedule | None:
    """Return the fastest schedule that fits, or None. The first alternative streams rows."""
    if (forced_axis := get_tuning().forced_projection_axis) is not None:
        alternatives = [each for each in alternatives if each.axis == forced_axis] or alternatives
    first = find_schedule(source, resources, alternatives[0])
    if first and first.seconds < _MAX_SHORT_PASS_SECONDS:
        return first
    others = (find_schedule(source, resources, each) for each in alternatives[1:])
    return min(filter(None, [first, *others]), key=_estimate_total_seconds, default=None)


def require_projection_schedule(
    source: Source, resources: Resources, data_pass: ProjectionPass, *, rows_only: bool = False
) -> Schedule:
    """Return the schedule of `data_pass`, or raise a BudgetError."""
    (n, d), (rows, columns) = data_pass.preprocessor.shape, data_pass.get_requirements()
    if completion := data_pass.preprocessor.pipeline.get_step(Completion):  # it needs whole rows
        rows, rows_only = rows.add_state_bytes(completion.working_bytes), True
    alternatives = [rows] if rows_only else [rows, columns]
    if rows.accepts_codes and (reduced := reserve_code_compiler(source, resources)) != resources:
        schedule = find_projection_schedule(source, reduced, alternatives)
        if schedule:
            return schedule
    return require_plan(
        lambda limits: find_projection_schedule(source, limits, alternatives),
        _estimate_total_seconds,
        resources,
        f"The {data_pass.command} pass over {n} samples of {d} features",
    )


def compute_score_sums(
    runner: Runner, score_pass: ScorePass, schedule: Schedule, *, is_last: bool = False
) -> Array:
    """Return every selected sample's sums, in memory."""
    shape = score_pass.preprocessor.shape[0], score_pass.width
    sums = runner.run(score_pass, schedule, is_last=is_last)
    return sums.assemble(shape, score_pass.precision.dtype)


def write_score_sums(write_pass: WritePass, sums: Array) -> None:
    for rows in split_range(len(sums), _WRITE_BATCH_SIZE):
        write_pass.write_rows(rows.start, sums[rows], write_pass.store)


def write_rows(runner: Runner, write_pass: WritePass) -> None:
    """Write the scores or the reconstruction of every selected sample to `write_pass.store`."""
    schedule = require_projection_schedule(runner.source, runner.resources, write_pass)
    preprocessor = measure_totals(runner, write_pass.preprocessor, schedule.axis)
    write_pass = replace(write_pass, scores=replace(write_pass.scores, preprocessor=preprocessor))
    if schedule.axis == ROWS:
        runner.run(write_pass, schedule, is_last=True)
        return
    sums = compute_score_sums(runner, write_pass.scores, schedule, is_last=True)
    with collect_observations() as observations:
        write_score_sums(write_pass, sums)
    runner.add_observations(observations)
