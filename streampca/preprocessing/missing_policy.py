"""Apply the `missing` option. Passes assume that no value is missing, and count only on failure."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from streampca.basics import ROWS, Array
from streampca.blocks.block import NonFiniteError
from streampca.errors import InputError
from streampca.execution.runner import Runner
from streampca.options import FILLING_POLICIES
from streampca.options.spelling import format_option
from streampca.preprocessing.count_passes import MissingCountPass, MissingCounts
from streampca.preprocessing.pipeline import Preprocessor
from streampca.preprocessing.statistics_passes import measure_totals, schedule_statistics_pass
from streampca.preprocessing.steps.fill import Fill

# One row is read to infer a mask if that is below either limit.
_MAX_ROW_READ_SECONDS = 0.05
_MAX_ROW_READ_FRACTION = 0.2  # of the time for the whole source


class NoSamplesError(InputError):
    """Every sample was dropped for its missing values. In one block of a stream, that is valid."""


def create_overflow_error(source_name: str) -> InputError:
    return InputError(
        f"The squares of the values in {source_name} overflow float64. "
        "Look for a fill value that is not marked as one, or rescale the data."
    )


def _find_missing_in_row(runner: Runner, preprocessor: Preprocessor, row: int) -> Array:
    """Return a mask of the selected features that are missing in the stored `row`."""
    schedule = schedule_statistics_pass(runner, preprocessor)
    schedule = replace(schedule, axis=ROWS, block_length=1, blocks_per_range=1, task_count=1)
    counts = runner.run(MissingCountPass(preprocessor), schedule, [slice(row, row + 1)])
    return np.asarray(counts.features.assemble((preprocessor.shape[1],)) > 0)


def infer_feature_mask(runner: Runner, preprocessor: Preprocessor) -> Preprocessor | None:
    """Return `preprocessor` without the features that are NaN in the first selected row, if any.

    That finds a land mask. A pass raises `NonFiniteError` if another row has one of the features.
    """
    source = runner.source
    total_seconds = source.estimate_read_seconds(source.shape)
    max_seconds = max(_MAX_ROW_READ_SECONDS, _MAX_ROW_READ_FRACTION * total_seconds)
    if source.sparse or source.estimate_read_seconds((1, source.shape[1])) >= max_seconds:
        return None
    row = preprocessor.samples.selected.get_stored_index(0)
    is_missing = _find_missing_in_row(runner, preprocessor, row)
    if is_missing.all() or not is_missing.any():
        return None
    assumed_missing = preprocessor.selected_columns.expand(is_missing, False)
    return replace(preprocessor.with_features(~is_missing), assumed_missing=assumed_missing)


def iter_stages[T](
    assumptions: Iterable[T], resolve: Callable[[], T], source_name: str
) -> Iterator[tuple[T, bool]]:
    """Yield what to try next, each time that a pass raises `NonFiniteError`.

    The `assumptions` come first, then the result of `resolve`, which finds the missing values. Each
    is paired with whether a precision below float64 is allowed, since that can overflow by itself.
    """
    for assumption in assumptions:
        yield assumption, True
    resolved = resolve()
    yield resolved, True
    yield resolved, False
    raise create_overflow_error(source_name)


@dataclass(frozen=True, eq=False)
class RetainedItems:
    """Masks of the selected samples and features that a policy retains."""

    samples: Array
    features: Array
    has_missing: bool
    """Whether they have missing values, which are to be filled."""
    drops_values: bool
    """Whether a dropped sample has an observed value."""


@dataclass(frozen=True)
class MissingPolicy:
    missing: str
    fitting: bool
    """Whether features may be dropped. Those of a fitted model are fixed."""
    fill: Array | None = None
    """A fitted model's fill values."""

    @property
    def fills(self) -> bool:
        return self.missing in FILLING_POLICIES

    def _create_missing_error(
        self, runner: Runner, preprocessor: Preprocessor, sample_mask: Array, feature_mask: Array
    ) -> InputError:
        row = preprocessor.samples.selected.get_stored_index(int(sample_mask.argmax()))
        column = int((_find_missing_in_row(runner, preprocessor, row) & feature_mask).argmax())
        source_name, location = runner.job.dataset.create_value_locator().locate(
            row, preprocessor.pipeline.features.get_stored_index(column)
        )
        count = int(feature_mask.sum())
        noun = "features" if count > 1 else "feature"
        if self.fitting:
            policies = format_option("missing", "drop-features", "drop-samples", "mean")
            advice = f"Choose how to treat them: {policies}."
        else:
            policies = format_option("missing", "drop-samples", "mean", "least-squares")
            advice = f"Exclude those samples, or give {policies}."
        return InputError(
            f"{source_name} has {count} {noun} with missing values (NaN; first at {location})."
            f"\n{advice}"
        )

    def select_retained(
        self, runner: Runner, preprocessor: Preprocessor, counts: MissingCounts
    ) -> RetainedItems:
        """Apply the policy to `counts`. A sample or feature with no value is always dropped."""
        sample_count, feature_count = preprocessor.shape
        by_sample = counts.samples.assemble((sample_count,), np.uint32)
        by_feature = counts.features.assemble((feature_count,))
        dropped_samples = by_sample == feature_count
        dropped_features = (by_feature == sample_count) & self.fitting
        incomplete_samples = ~dropped_samples & (by_sample > dropped_features.sum())
        incomplete_features = ~dropped_features & (by_feature > dropped_samples.sum())
        has_missing, drops_samples = bool(incomplete_samples.any()), self.missing == "drop-samples"
        if drops_samples:
            dropped_samples |= incomplete_samples
        elif self.missing == "drop-features" and self.fitting:
            dropped_features |= incomplete_features
        elif not self.fills and has_missing:
            raise self._create_missing_error(
                runner, preprocessor, incomplete_samples, incomplete_features
            )
        problem = f"of {runner.source.source_name} has missing values, so none is left."
        if dropped_samples.all():
            raise NoSamplesError(f"Every sample {problem}")
        if dropped_features.all():
            raise InputError(f"Every feature {problem}")
        return RetainedItems(
            samples=~dropped_samples,
            features=~dropped_features,
            has_missing=has_missing and self.fills,
            drops_values=has_missing and drops_samples,
        )

    def resolve_missing(self, runner: Runner, preprocessor: Preprocessor) -> Preprocessor:
        """Count the missing values in a pass, and return `preprocessor` with the policy applied."""
        schedule = schedule_statistics_pass(runner, preprocessor)
        preprocessor = measure_totals(runner, preprocessor, schedule.axis)
        counts = runner.run(MissingCountPass(preprocessor), schedule)
        retained = self.select_retained(runner, preprocessor, counts)
        preprocessor = preprocessor.with_features(retained.features).with_samples(retained.samples)
        return preprocessor if self.fill is None else preprocessor.with_step(Fill(self.fill))

    def iter_assumptions(
        self, runner: Runner, preprocessor: Preprocessor
    ) -> Iterator[Preprocessor]:
        """Yield `preprocessor`, which assumes no missing value, then any `infer_feature_mask`."""
        yield preprocessor
        if self.fitting and (masked := infer_feature_mask(runner, preprocessor)):
            yield masked

    def run[T](
        self, runner: Runner, preprocessor: Preprocessor, attempt: Callable[[Preprocessor, bool], T]
    ) -> T:
        """Return the result of `attempt` for the first of `iter_stages` with only finite values."""
        stages = iter_stages(
            self.iter_assumptions(runner, preprocessor),
            lambda: self.resolve_missing(runner, preprocessor),
            runner.source.source_name,
        )
        while True:
            stage = next(stages)
            with contextlib.suppress(NonFiniteError):
                return attempt(*stage)
