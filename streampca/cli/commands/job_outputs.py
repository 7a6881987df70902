"""The outputs of a fit or an evaluation: the main one, and scores, which are published first."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Self

from streampca.cli.commands.run_directory import Summary
from streampca.errors import OutputError, redact_url
from streampca.execution.runner import Runner
from streampca.model.job_runner import list_input_locations, start_runner
from streampca.model.outputs import row_files
from streampca.model.state.fit import Fit
from streampca.options import spelling
from streampca.preprocessing.job import Job
from streampca.projection.score_passes import WritePass
from streampca.writers.outputs import Output
from streampca.writers.workspace import LocalWorkspace, is_absent_or_empty

type Timer = Callable[[str], contextlib.AbstractContextManager[None]]


class JobOutputs:
    def __init__(self, main_output: Output | None, job: Job, identity: str) -> None:
        self._main_output, self._job, self._identity = main_output, job, identity
        self._scores = (
            None if job.options.scores is None else row_files.open_scores_file(job, identity)
        )
        self._outputs = [output for output in (main_output, self._scores) if output]
        if main_output and self._scores and main_output.overlaps(self._scores.path):
            raise OutputError(
                f"{job.options.scores} would take the place of part of {main_output.path}. "
                f"Choose another path for {spelling.format_option('scores')}."
            )

    @contextlib.contextmanager
    def acquire_locks(self) -> Iterator[Self]:
        with contextlib.ExitStack() as stack:
            for output in self._outputs:
                stack.enter_context(output.acquire_lock(list_input_locations(self._job)))
            yield self

    def find_finished_summary(self, *, skip: bool) -> Summary | None:
        """Return the summary of this job if it has finished, except perhaps for its scores."""
        main, scores = self._main_output, self._scores
        lacks_scores = scores is not None and is_absent_or_empty(scores.path)
        may_skip = skip or (lacks_scores and not self._job.options.overwrite)
        if main and (summary := main.find_finished_record(self._identity, skip=may_skip)):
            return summary
        if scores:
            scores.require_available_path(
                is_rerun=skip or bool(main and main.workspace.is_inherited)
            )
        return None

    def write_missing_scores(
        self, previous_summary: Summary, load_model: Callable[[], Fit]
    ) -> Summary:
        """Write the scores of a finished job if they are missing, and return its summary."""
        scores = self._scores
        if not scores or scores.find_finished_record(self._identity, skip=True):
            return previous_summary | {"skipped": True}
        row_files.fill_row_file(scores, "transform", self._job, load_model(), whole_process=True)
        scores_name = redact_url(str(self._job.options.scores))
        return previous_summary | {"scores": scores_name, "only_scores": True}

    @contextlib.contextmanager
    def open_runner(self, command: str, fit: Fit | None = None) -> Iterator[Runner]:
        """Yield the job's runner, whose checkpoint is in the first output's workspace."""
        first_output = next(iter(self._outputs), None)
        with start_runner(command, self._job, fit, first_output, whole_process=True) as runner:
            if self._scores and isinstance(self._scores.workspace, LocalWorkspace):
                runner.require_visible_path(str(self._scores.workspace.directory))
            yield runner

    def create_scores_pass(self, runner: Runner, fit: Fit) -> WritePass | None:
        return self._scores.create_write_pass(runner, fit) if self._scores else None

    def publish_scores(self, timer: Timer) -> Summary:
        """Publish the scores, if any, and return their entry for the summary."""
        if not self._scores:
            return {}
        with timer("publishing scores"):
            self._scores.publish_rows()
        return {"scores": redact_url(str(self._job.options.scores))}
