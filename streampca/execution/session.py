"""Start a job's executor and runner, and translate the errors of its passes into messages."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from streampca.blocks.block import BadValueError, NonFiniteError
from streampca.dataset.value_locator import ValueLocator
from streampca.errors import InputError
from streampca.execution.checkpoint import Checkpoint
from streampca.execution.cluster.executor import ClusterExecutor, get_active_client
from streampca.execution.executor import Executor
from streampca.execution.limits import require_supported_size
from streampca.execution.progress import create_progress
from streampca.execution.resources import (
    Resources,
    detect_local_resources,
    estimate_page_cache_bytes,
)
from streampca.execution.runner import Runner
from streampca.readers.filesystems.layout_hashes import create_changed_error
from streampca.readers.formats import translate_read_errors
from streampca.readers.source import Source
from streampca.tuning import get_tuning

if TYPE_CHECKING:
    from streampca.preprocessing.job import Job


def _needs_compiler(source: Source) -> bool:
    if source.stored_values is None:
        return False
    # Centering can triple the stored values, and a dask array's count is only an estimate.
    return 3 * source.stored_values >= get_tuning().min_compiled_values or source.graph is not None


@contextlib.contextmanager
def locate_bad_values(locator: ValueLocator) -> Iterator[None]:
    """Raise an InputError that names the file and location of an invalid value."""
    try:
        yield
    except BadValueError as error:
        row, column, problem, advice = error.args
        source_name, location = locator.locate(row, column)
        raise InputError(f"{source_name} has {problem} at {location}. {advice}.") from None
    except NonFiniteError:
        raise InputError(
            f"The scores of {locator.inputs[0][0]} overflow. "
            "Look for a fill value that is not marked as one."
        ) from None


def get_job_resources(
    job: Job, *, whole_process: bool = False, reserved_bytes: int = 0
) -> Resources:
    """Return the memory and threads of `job` in this process. See `detect_local_resources`."""
    memory, threads, sparse = job.options.memory, job.options.threads, _needs_compiler(job.source)
    return detect_local_resources(
        memory, threads, sparse=sparse, whole_process=whole_process, reserved_bytes=reserved_bytes
    )


@contextlib.contextmanager
def start_executor(
    job: Job, *, whole_process: bool, reserved_bytes: int = 0
) -> Iterator[tuple[Executor, Resources]]:
    """Yield the executor that `job.options.scheduler` selects, with its resources."""
    options, source = job.options, job.source
    require_supported_size(source)
    with translate_read_errors(source.source_name):
        source.bypass_cache_above(estimate_page_cache_bytes())
    resources = get_job_resources(job, whole_process=whole_process, reserved_bytes=reserved_bytes)
    scheduler = options.scheduler
    if scheduler is None and not source.in_memory:  # data in memory is not sent to a cluster
        scheduler = get_active_client()
    executor = (
        Executor(resources.thread_count)
        if scheduler in (None, "threads")
        else ClusterExecutor(scheduler, source.shape)
    )
    try:
        if isinstance(executor, ClusterExecutor):
            resources = executor.detect_resources(resources, options.memory)
            executor.require_visible_source(source)
        yield executor, resources
    finally:
        executor.close()


@contextlib.contextmanager
def start_session(
    job: Job,
    checkpoint: Checkpoint | None = None,
    *,
    whole_process: bool = False,
    reserved_bytes: int = 0,
) -> Iterator[Runner]:
    """Yield the runner of `job`. On exit, raise an error if an input changed while it was read."""
    dataset = job.dataset
    with (
        start_executor(job, whole_process=whole_process, reserved_bytes=reserved_bytes) as (
            executor,
            resources,
        ),
        locate_bad_values(dataset.create_value_locator()),
    ):
        _ = dataset.fingerprints  # taken before the first read
        progress = create_progress(job.options.progress)
        checkpoint = checkpoint or Checkpoint()
        with (
            job.source.cache_downloads(),
            contextlib.closing(Runner(job, resources, executor, checkpoint, progress)) as runner,
        ):
            yield runner
        if changed_input := dataset.find_changed_input():
            checkpoint.clear()  # it may mix two versions
            raise create_changed_error(changed_input.source.source_name)
