"""Schedule the passes that precede a solver's or a model's own, and measure the sample totals."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from streampca.backends.float64 import FLOAT64_PRECISION
from streampca.basics import COLUMNS, ROWS
from streampca.execution.budget import require_plan
from streampca.execution.cost import PassCost, PassRequirements, Schedule
from streampca.execution.resources import Resources
from streampca.execution.runner import Runner
from streampca.execution.schedule import find_fastest_schedule
from streampca.preprocessing.count_passes import (
    SampleTotalsPass,
    SelectedTotalsPass,
    estimate_count_pass_cost,
)
from streampca.preprocessing.pipeline import Preprocessor
from streampca.readers.source import Source


def schedule_statistics_pass(
    runner: Runner,
    preprocessor: Preprocessor,
    estimate_cost: Callable[[int], PassCost] | None = None,
) -> Schedule:
    """Return `choose_statistics_schedule` for `runner`. The default cost is a count pass's."""
    estimate_cost = estimate_cost or partial(estimate_count_pass_cost, runner.source.shape)
    return choose_statistics_schedule(runner.source, runner.resources, preprocessor, estimate_cost)


def choose_statistics_schedule(
    source: Source,
    resources: Resources,
    preprocessor: Preprocessor,
    estimate_cost: Callable[[int], PassCost],
) -> Schedule:
    """Return the fastest schedule along either axis, or raise `BudgetError`."""
    candidates = [
        PassRequirements(
            axis=axis,
            cost=estimate_cost(axis),
            precision=FLOAT64_PRECISION,
            copies_blocks=True,
            accepts_codes=preprocessor.accepts_codes,
            fill_in=preprocessor.pipeline.fill_in,
        )
        for axis in (ROWS, COLUMNS)
    ]
    return require_plan(
        lambda limits: find_fastest_schedule(source, limits, candidates),
        lambda schedule: schedule.seconds,
        resources,
        f"The statistics pass over {source.source_name}",
    )


def measure_sample_totals(runner: Runner, preprocessor: Preprocessor) -> Preprocessor:
    """Return `preprocessor` with the totals of its `SampleScaling`, if it has one."""
    scaling, samples = preprocessor.pipeline.sample_scaling, preprocessor.samples
    if scaling is None or samples.totals is not None:
        return preprocessor
    schedule = schedule_statistics_pass(runner, preprocessor)
    totals = runner.run(SampleTotalsPass(samples.selected, scaling), schedule)
    samples = replace(samples, totals=totals.assemble((samples.selected.total,)))
    return replace(preprocessor, samples=samples)


def measure_totals(runner: Runner, preprocessor: Preprocessor, axis: int) -> Preprocessor:
    """Return `preprocessor` with all row totals that its steps need in a pass along `axis`."""
    if axis == ROWS:  # each block holds whole rows
        return preprocessor
    preprocessor = measure_sample_totals(runner, preprocessor)
    pipeline, samples = preprocessor.pipeline, preprocessor.samples
    scaling = pipeline.fitted_scaling
    if scaling is None or samples.metadata.totals is not None:
        return preprocessor
    earlier_steps = pipeline.fitted_steps[: pipeline.fitted_steps.index(scaling)]
    unscaled = replace(preprocessor, pipeline=replace(pipeline, fitted_steps=earlier_steps))
    schedule = schedule_statistics_pass(runner, preprocessor)
    totals = runner.run(SelectedTotalsPass(unscaled, scaling), schedule)
    metadata = replace(samples.metadata, totals=totals.assemble((samples.selected.size,)))
    return replace(preprocessor, samples=replace(samples, metadata=metadata))
