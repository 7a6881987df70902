"""Run a config's jobs in order. A failure stops only the jobs that read its output."""

import contextlib
import glob
import logging
import os
import re
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NotRequired, TypedDict

from streampca.cli.batch.config import ClusterConfig, read_config
from streampca.cli.commands.dispatch import (
    RUNNERS,
    Command,
    describe_accuracy_failure,
    describe_job,
    describe_result,
    get_pve,
)
from streampca.cli.commands.run_directory import Summary
from streampca.dataset.vectors.vector_files import list_vector_paths
from streampca.errors import OptionError, StreamPCAError, redact
from streampca.evaluation.result import format_notes
from streampca.model.text import format_table
from streampca.options import format_suggestion
from streampca.options.values import Scheduler
from streampca.readers.copies import cache_copies
from streampca.readers.labels import format_names
from streampca.writers.output_paths import resolve_output_path


class _JobResult(TypedDict):
    """One job's entry in the JSON output."""

    name: str
    command: str
    n_components: int | None
    pve: float | None
    status: str
    result: str
    summary: NotRequired[Summary]
    seconds: NotRequired[float]


@contextlib.contextmanager
def _open_scheduler(cluster: ClusterConfig | None) -> Iterator[Scheduler | None]:
    """Yield the scheduler that `cluster` names, or the client of the local cluster it describes."""
    if cluster is None or "scheduler" in cluster:
        yield cluster["scheduler"] if cluster else None
        return
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=cluster.get("workers"),
            threads_per_worker=cluster.get("threads_per_worker"),
            memory_limit=cluster.get("memory_limit", "auto"),
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",  # its HTTP server starts even with no dashboard
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.ERROR,
        ) as local,
        Client(local, set_as_default=False) as client,
    ):
        yield client


def _find_dependency(job: Command, outputs: dict[str, str]) -> str | None:
    """Return the name of a job whose output `job` reads. `outputs` maps paths to job names."""
    if not outputs:
        return None
    for pattern in filter(glob.has_magic, job.inputs):
        is_match = re.compile(glob.translate(os.path.realpath(pattern), recursive=True)).match
        if output := next(filter(is_match, outputs), None):
            return outputs[output]
    paths = (job.model, *job.inputs, *list_vector_paths(job.options))
    real_paths = (Path(os.path.realpath(path)) for path in paths if path)
    ancestors = (str(ancestor) for path in real_paths for ancestor in (path, *path.parents))
    return next(filter(None, map(outputs.get, ancestors)), None)


def _output_exists(output: str, job: Command) -> bool:
    try:
        return resolve_output_path(output, job.options.storage_options).exists()
    except StreamPCAError, OSError:  # a job that reads it will report the cause
        return False


def _run_job(name: str, job: Command, pending: dict[str, str], *, dry: bool) -> _JobResult:
    """Run `job`, or plan it if `dry`. An exception becomes a result with the status "failed"."""
    result = _JobResult(
        name=name, command=job.name, n_components=None, pve=None, status="failed", result=""
    )
    if dependency := _find_dependency(job, pending):
        if not dry:
            return result | {"result": f"It did not run, because job {dependency} failed."}
        message = f"It is planned once job {dependency} has run."
        return result | {"status": "planned", "result": message}
    try:
        if dry:
            return result | {"status": "planned", "result": describe_job(job)}
        if job.options.progress:
            print(f"Job {name}", file=sys.stderr, flush=True)
        summary = RUNNERS[job.name](job)
    except StreamPCAError as error:
        return result | {"result": str(error)}
    except Exception as error:
        return result | {"result": redact(f"{type(error).__name__}: {error}")}
    if failure := describe_accuracy_failure(summary):
        return result | {"result": failure, "summary": summary}
    result["n_components"], result["pve"] = summary["n_components"], get_pve(summary)
    status = "skipped" if summary.get("skipped") else "done"
    return result | {"status": status, "result": describe_result(summary), "summary": summary}


def _format_results(results: list[_JobResult]) -> list[str]:
    rows = [
        [
            result["name"],
            result["command"],
            result["status"],
            "" if result["n_components"] is None else str(result["n_components"]),
            "" if result["pve"] is None else f"{result['pve']:.2%}",
            f"{result['seconds']:.2f} s",
            "" if result["status"] == "failed" else result["result"],
        ]
        for result in results
    ]
    return format_table(
        [["job", "command", "status", "M", "PVE", "time", "result"], *rows], (0, 1, 2, 6)
    )


def _format_job_notes(results: list[_JobResult]) -> list[str]:
    """Return a line for each distinct note, with the names of the jobs that have it."""
    job_names: dict[str, list[str]] = {}
    for result in results:
        for line in format_notes(result.get("summary", {}).get("notes", ())):
            job_names.setdefault(line, []).append(result["name"])
    lines = [f"{format_names(names)}: {line}" for line, names in job_names.items()]
    return ["", *lines] if lines else []


def run_config(
    path: str, job_names: list[str] | None, *, dry: bool
) -> tuple[object, list[str], int]:
    """Run the jobs `job_names` of the config at `path`, or all of its jobs.

    Return the results in JSON form and as lines of text, and the exit status.
    """
    config = read_config(path)
    valid_names = dict.fromkeys([*config.entry_names.values(), *config.jobs])
    for name in job_names or ():
        if name not in valid_names:
            hint = format_suggestion(name, valid_names)
            raise OptionError(f"{path} has no job named {name}. {hint}")
    results: list[_JobResult] = []
    pending: dict[str, str] = {}  # the outputs of jobs that failed, or that are only planned
    with _open_scheduler(None if dry else config.cluster) as scheduler, cache_copies():
        for name, job in config.jobs.items():
            if job_names and name not in job_names and config.entry_names[name] not in job_names:
                continue
            options = job.options.replace(scheduler=job.options.scheduler or scheduler)
            start = time.perf_counter()
            result = _run_job(name, replace(job, options=options), pending, dry=dry)
            results.append(result | {"seconds": time.perf_counter() - start})
            for output in job.outputs:
                if not _output_exists(output, job) if dry else result["status"] == "failed":
                    pending[os.path.realpath(output)] = name
    failures = [result for result in results if result["status"] == "failed"]
    for result in failures:
        print(f"streampca: job {result['name']}: {result['result']}", file=sys.stderr)
    lines = _format_results(results) + _format_job_notes(results)
    return {"jobs": results}, lines, 1 if failures else 0
