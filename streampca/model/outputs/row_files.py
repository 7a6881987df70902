"""Stage, fill and publish a file of scores or reconstructions, in a resumable pass."""

import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import streampca
from streampca.basics import FLOAT32, Array
from streampca.execution.runner import Runner
from streampca.model.job_runner import list_input_locations, require_outside_inputs, start_runner
from streampca.model.new_data import compute_job_identity, open_new_data
from streampca.model.notes import SKIPPED_NOTE, describe_new_data
from streampca.model.outputs.output_contents import build_contents
from streampca.model.outputs.row_outputs import build_write_pass
from streampca.model.state.fit import Fit
from streampca.options import Options, spelling
from streampca.preprocessing.job import Job
from streampca.projection import driver
from streampca.projection.score_passes import WritePass, cast_output
from streampca.writers.base import OutputContents, Record, RowWriter, read_record_of_kind
from streampca.writers.formats import get_writer
from streampca.writers.object_store.staged_output import require_temporary_space
from streampca.writers.output_paths import get_public_path, resolve_output_path
from streampca.writers.outputs import Output
from streampca.writers.staged_output import StagedOutput

_FILE_KINDS = ("transform", "reconstruct")


@dataclass(frozen=True, eq=False)
class _FileStore:
    arrays: list[tuple[RowWriter, slice]]
    """Each array's writer, with its column range in the result."""

    @property
    def buffer_bytes(self) -> int:
        return sum(row_writer.buffer_bytes for row_writer, _ in self.arrays)

    def put(self, first_row: int, values: Array) -> None:
        for row_writer, columns in self.arrays:
            row_writer.write_rows(first_row, cast_output(values[:, columns], row_writer.dtype))

    def flush_rows(self, rows: slice) -> None:
        for row_writer, columns in self.arrays:
            row_writer.flush(rows, columns.stop - columns.start)


class RowFile(Output):
    """The scores or the reconstruction of one job: `create_write_pass`, then `publish_rows`."""

    _contents: OutputContents
    _staged_output: StagedOutput

    def __init__(
        self,
        out: str | os.PathLike[str],
        command: str,
        job: Job,
        identity: str,
        option: str = "out",
    ) -> None:
        """`identity` identifies `job`, and `option` is the name of `out` in error messages."""
        path = resolve_output_path(out, job.options.storage_options)
        self.writer = get_writer(Path(out).suffix, command)
        read_record = partial(read_record_of_kind, self.writer, kinds=_FILE_KINDS)
        super().__init__(path, read_record, overwrite=job.options.overwrite, option=option)
        self._command, self._job, self._identity = command, job, identity
        self.require_disjoint_from_inputs(list_input_locations(job))
        require_outside_inputs(self.workspace.directory, job.dataset)

    def require_available_path(self, *, is_rerun: bool) -> None:
        """Require a replaceable path. With `is_rerun`, the job may replace its own output."""
        if self.find_finished_record(self._identity, skip=is_rerun):
            self._overwrite = True
            self.require_replaceable()

    def create_write_pass(self, runner: Runner, fit: Fit) -> WritePass:
        """Stage the file, or resume an earlier attempt, and return the pass that fills it."""
        job = self._job.without_weights(fit.projection.pipeline)
        write_pass, dtype = build_write_pass(fit, self._command, job)
        driver.require_projection_schedule(
            job.source, runner.resources, write_pass
        )  # Fail before staging.
        metadata: Record = {
            "version": streampca.__version__,
            "kind": self._command,
            "job": self._identity,
            "inputs": job.dataset.describe_inputs(),
            "n_samples": (row_count := job.preprocessor.shape[0]),
            "n_components": fit.n_components,
        }
        contents = build_contents(fit, write_pass, job.dataset, dtype, metadata, self.path)
        self._contents = contents
        # A repeated fit need not be bitwise equal, so the staged output's identity includes it.
        identity = compute_job_identity(self._command, job, fit)
        self._staged_output = staged = self.open_staged_output(identity, self.writer, contents)
        column_ranges = contents.get_column_ranges(row_count)
        arrays = [(staged.get_row_writer(name), columns) for name, columns in column_ranges.items()]
        if staged.shared_directory:
            runner.require_visible_path(str(staged.shared_directory))
        return replace(write_pass, store=_FileStore(arrays), staged_output_id=staged.staging_id)

    def publish_rows(self) -> Record:
        """Publish the file, after its pass has ended and its inputs are verified unchanged."""
        self.publish(self._staged_output.finalize())
        return self._contents.record


def open_scores_file(job: Job, identity: str) -> RowFile:
    """Return the output for the `scores` option of a fit or an evaluation."""
    assert job.options.scores is not None
    option = f"path for {spelling.format_option('scores')}"
    file = RowFile(job.options.scores, "transform", job, identity, option)
    # Fail before the fit, using a lower bound on the size of the scores.
    count = job.options.n_components if isinstance(job.options.n_components, int) else 1
    min_value_count = job.preprocessor.shape[0] * min(count, *job.preprocessor.shape)
    require_temporary_space(file.path, file.writer, min_value_count * FLOAT32.itemsize)
    return file


def fill_row_file(
    file: RowFile, command: str, job: Job, fit: Fit, *, whole_process: bool
) -> Record:
    """Write `file`, which is locked and replaceable, in a separate pass."""
    with start_runner(command, job, fit, file, whole_process=whole_process) as runner:
        driver.write_rows(runner, file.create_write_pass(runner, fit))
    return file.publish_rows() | {
        "absent_chunks": runner.observations.absent_chunk_count,
        "notes": describe_new_data(fit, job, runner.observations),
    }


def write_rows(
    fit: Fit,
    command: str,
    data: object,
    out: str | os.PathLike[str],
    options: Options,
    *,
    whole_process: bool = False,
    skip: bool = False,
) -> tuple[Path | str, Record, bool]:
    """Write `out`. Return its path, its record, and True if `skip` found the job finished.

    The record also has `absent_chunks` and `notes`. The first is None for a skipped job.
    """
    # Validate `out` before opening the inputs, which may be many.
    path = get_public_path(resolve_output_path(out, options.storage_options), out)
    get_writer(Path(out).suffix, command)
    job = open_new_data(fit, data, options, weighted=False)
    file = RowFile(out, command, job, identity := compute_job_identity(command, job, fit))
    with file.acquire_lock():
        if record := file.find_finished_record(identity, skip=skip):
            return path, record | {"absent_chunks": None, "notes": [SKIPPED_NOTE]}, True
        return path, fill_row_file(file, command, job, fit, whole_process=whole_process), False
