"""Start the runner of a command, with the checkpoint that lets it resume."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from dask.tokenize import tokenize

from streampca.dataset.dataset import Dataset
from streampca.dataset.vectors.vector_files import get_vector_locations
from streampca.errors import OutputError
from streampca.execution.checkpoint import Checkpoint, DirectoryCheckpoint
from streampca.execution.runner import Runner
from streampca.execution.session import start_session
from streampca.model.new_data import compute_job_identity
from streampca.model.plan import require_evaluation_budget
from streampca.model.state.fit import Fit
from streampca.preprocessing.job import Job
from streampca.readers.filesystems.base import ZARR_MARKERS, Location
from streampca.writers.object_paths import OutputPath, is_within
from streampca.writers.output_paths import resolve_location, resolve_output_path
from streampca.writers.outputs import Output, get_directory_workspace
from streampca.writers.workspace import Workspace


def list_input_locations(job: Job) -> list[Location]:
    """Return every file that `job` reads as data or as a vector. No output may change one."""
    return [*job.source.locations, *get_vector_locations(job.options)]


def require_outside_inputs(directory: OutputPath, dataset: Dataset) -> None:
    """Raise if `directory` is inside an input's Zarr store, or inside a group that contains it."""
    is_local = isinstance(directory, Path)
    for location in dataset.source.locations:
        files, path, _ = location
        if files.remote == is_local or not files.listable or not files.is_store(path):
            continue
        store = resolve_location(location)
        while store.parent.name and any((store.parent / name).exists() for name in ZARR_MARKERS):
            store = store.parent
        if is_within(directory, store):
            raise OutputError(
                f"Cannot write in {directory.parent}: that is in the input {store}, which is only "
                "read. Put the checkpoint and the output outside it."
            )


@contextlib.contextmanager
def _open_checkpoint(
    command: str, job: Job, fit: Fit | None, output_workspace: Workspace | None
) -> Iterator[Checkpoint]:
    """Yield a checkpoint in `options.checkpoint`, else in `output_workspace`, else a no-op one."""
    dataset, options, explicit_workspace = job.dataset, job.options, None
    if options.checkpoint is not None:
        directory = resolve_output_path(options.checkpoint, options.storage_options)
        explicit_workspace = get_directory_workspace(directory)
    if (workspace := explicit_workspace or output_workspace) is None:
        yield Checkpoint()
        return
    require_outside_inputs(workspace.directory, dataset)
    if output_workspace and output_workspace.directory == workspace.directory:
        workspace = output_workspace
    elif output_workspace:
        require_outside_inputs(output_workspace.directory, dataset)
    if not dataset.is_verifiable:
        if explicit_workspace:
            logging.getLogger("streampca").warning(
                "No progress is saved for this input (%s): a later job could not tell whether it "
                "had changed. To resume, give a path on a disk or in an object store.",
                dataset.source.source_name,
            )
        yield Checkpoint()
        return
    digests = [fingerprint.strict_digest for fingerprint in dataset.fingerprints]
    identity = tokenize(compute_job_identity(command, job, fit), digests)
    with contextlib.nullcontext() if workspace is output_workspace else workspace:
        yield DirectoryCheckpoint(workspace, identity)


def count_loaded_bytes(command: str, fit: Fit | None) -> int:
    """Return the loaded bytes of `fit` that the plan of `command` also counts."""
    if fit is None:
        return 0
    if command == "update" and fit.accumulated:
        return fit.accumulated.matrix.nbytes
    return fit.projection.components.nbytes


@contextlib.contextmanager
def start_runner(
    command: str,
    job: Job,
    fit: Fit | None = None,
    output: Output | None = None,
    *,
    whole_process: bool = False,
) -> Iterator[Runner]:
    """Yield the runner of `job`, for Python, the shell or a config.

    The caller must hold the lease on `output`. With `whole_process`, the memory budget limits the
    whole process, as in the shell.
    """
    workspace, loaded_bytes = output.workspace if output else None, count_loaded_bytes(command, fit)
    with (
        _open_checkpoint(command, job, fit, workspace) as checkpoint,
        start_session(
            job, checkpoint, whole_process=whole_process, reserved_bytes=loaded_bytes
        ) as runner,
    ):
        has_stages = job.options.scores or job.options.color_by is not None
        if command == "evaluate" and fit and has_stages:
            require_evaluation_budget(job, fit, runner.resources)
        yield runner
