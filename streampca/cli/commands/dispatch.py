"""Run a command, or describe its plan."""

import contextlib
import platform
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import streampca
from streampca.backends.float64 import FLOAT64_PRECISION
from streampca.cli.commands.job_outputs import JobOutputs
from streampca.cli.commands.run_directory import RunDirectory, Summary, SummaryFile
from streampca.covariance import incremental
from streampca.errors import InputError, redact_url
from streampca.evaluation.evaluation_pass import EvaluationPass
from streampca.evaluation.result import Evaluation
from streampca.execution.resources import get_peak_memory
from streampca.execution.runner import Runner
from streampca.execution.session import start_executor
from streampca.model.evaluating import evaluation
from streampca.model.first_fit import fit_model
from streampca.model.job_runner import count_loaded_bytes, list_input_locations, start_runner
from streampca.model.model import Model
from streampca.model.new_data import compute_job_identity, describe_options, open_new_data
from streampca.model.notes import describe_fit
from streampca.model.outputs import component_files, row_files, row_outputs
from streampca.model.plan import estimate_plan
from streampca.model.state.result import apply_options
from streampca.model.storage import store
from streampca.model.updating import updates
from streampca.model.updating.update_options import open_update
from streampca.options import COMMAND_OPTIONS, Options, spelling
from streampca.options.spelling import format_count
from streampca.preprocessing.job import Job
from streampca.preprocessing.pipeline import Preprocessor
from streampca.projection.driver import require_projection_schedule, write_rows
from streampca.projection.score_passes import WritePass

_REPORT_MODULES = ("matplotlib.figure", "matplotlib.backends.backend_svg")
_LIBRARIES = ("numpy", "scipy", "dask", "h5py", "zarr")


@dataclass(frozen=True)
class Command:
    """One invocation of the command `name`, from the shell or a config."""

    name: str
    inputs: Sequence[str]
    options: Options
    model: str = ""
    out: str | None = None
    skip_finished: bool = False
    """Whether an output of the same inputs and options is accepted as this job's."""

    @property
    def outputs(self) -> list[str]:
        """The paths that it writes."""
        main = self.model if self.name == "update" else self.out
        return [path for path in (main, self.options.scores) if path]


class _SummaryBuilder:
    """Builds the summary fields that every command has: options, timings and versions."""

    def __init__(self, command: Command) -> None:
        self._command, self._timings = command, dict[str, float]()

    @contextlib.contextmanager
    def time_step(self, step: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._timings[step] = round(time.perf_counter() - start, 4)

    def build(self, fields: Summary, jobs: list[str], runner: Runner | None = None) -> Summary:
        command, libraries = self._command, [name for name in _LIBRARIES if name in sys.modules]
        options = describe_options(command.options, COMMAND_OPTIONS[command.name])
        if command.name == "update":  # the model's own options still apply
            options = fields["options"] | {k: v for k, v in options.items() if v is not None}
        summary = {"command": command.name, **fields, "options": options, "timings": self._timings}
        if runner:
            summary["memory_budget"] = runner.resources.budget_bytes
            summary["threads"] = runner.resources.thread_count
            summary["resumed_passes"] = round(runner.resumed_pass_count, 3)
        versions = {"streampca": streampca.__version__, "python": platform.python_version()}
        versions |= {name: sys.modules[name].__version__ for name in libraries}
        return summary | {"peak_memory": get_peak_memory(), "versions": versions, "jobs": jobs}


def _load_model(path: str, command: Command) -> Model:
    return store.load_model(Model, path, command.options.storage_options)


def _fit(command: Command) -> Summary:
    builder, job = _SummaryBuilder(command), Job.open(command.inputs, command.options)
    identity = compute_job_identity("fit", job)
    run_directory = None if command.out is None else RunDirectory(command.out, command.options)
    with JobOutputs(run_directory, job, identity).acquire_locks() as outputs:
        if previous := outputs.find_finished_summary(skip=command.skip_finished):
            return outputs.write_missing_scores(
                previous, lambda: _load_model(str(command.out), command)
            )
        with outputs.open_runner("fit") as runner:
            runner.deferred_imports = _REPORT_MODULES if run_directory else ()
            with builder.time_step("fit"):
                model, preprocessor = fit_model(runner)
            scores = outputs.create_scores_pass(runner, model)
            evaluation_result = _evaluate_if_requested(
                builder, runner, model, preprocessor, scores, just_fitted=True
            )
            if scores and not evaluation_result:
                with builder.time_step("scores"):
                    write_rows(runner, scores)
        fields = {
            **model.summary(),
            "evaluation": evaluation_result and evaluation_result.summary(),
        }
        summary = builder.build(
            fields | outputs.publish_scores(builder.time_step), [identity], runner
        )
        if run_directory:
            run_directory.write(model, evaluation_result, summary)
    return summary


def _evaluate_if_requested(
    builder: _SummaryBuilder,
    runner: Runner,
    model: Model,
    preprocessor: Preprocessor,
    scores: WritePass | None = None,
    *,
    just_fitted: bool = False,
) -> Evaluation | None:
    if not runner.job.options.evaluate:
        return None
    with builder.time_step("evaluation"):
        return evaluation.evaluate_model(
            runner, model, preprocessor, scores, just_fitted=just_fitted
        )


def _update(command: Command) -> Summary:
    builder = _SummaryBuilder(command)
    run_directory = RunDirectory(command.model, command.options.replace(overwrite=True))
    if not run_directory.workspace.directory.exists():
        _load_model(command.model, command)  # reports a bad path before anything is created
    with run_directory.acquire_lock():
        previous = run_directory.read_record()
        if not store.is_model(run_directory.path / store.MODEL_NAME):
            raise InputError(
                f"{command.model} is not a finished run directory. Give the out of a fit."
            )
        previous_model = _load_model(command.model, command)
        job = open_update(previous_model, command.inputs, command.options)
        run_directory.require_disjoint_from_inputs(list_input_locations(job))
        run_directory.require_replaceable()
        with start_runner(
            "update", job, previous_model, run_directory, whole_process=True
        ) as runner:
            with builder.time_step("update"):
                model, counted_inputs, notes = updates.update_model(runner, previous_model)
            details = {"command": "update", "already_counted": counted_inputs, "notes": notes}
            if model is previous_model:
                return (previous or model.summary()) | details | {"skipped": True}
            preprocessor = replace(job.preprocessor, pipeline=model.projection.pipeline)
            evaluation_result = _evaluate_if_requested(builder, runner, model, preprocessor)
        fields = {
            **model.summary(),
            "evaluation": evaluation_result and evaluation_result.summary(),
            **details,
        }
        jobs = [
            *(previous["jobs"] if previous else ()),
            compute_job_identity("update", job, previous_model),
        ]
        summary = builder.build(fields, jobs, runner)
        run_directory.write(model, evaluation_result, summary)
    return summary


def _load_requested_model(command: Command) -> Model:
    return apply_options(_load_model(command.model, command), command.options)


def _evaluate(command: Command) -> Summary:
    builder, model = _SummaryBuilder(command), _load_requested_model(command)
    job = open_new_data(model, command.inputs, command.options)
    identity = compute_job_identity("evaluate", job, model)
    summary_file = None if command.out is None else SummaryFile(command.out, command.options)
    with JobOutputs(summary_file, job, identity).acquire_locks() as outputs:
        if previous := outputs.find_finished_summary(skip=command.skip_finished):
            return outputs.write_missing_scores(previous, lambda: model)
        with outputs.open_runner("evaluate", model) as runner, builder.time_step("evaluation"):
            scores = outputs.create_scores_pass(runner, model)
            evaluation_result = evaluation.evaluate_new_data(runner, model, scores)
        fields = model.summary()
        fields |= {
            "n_samples": evaluation_result.n_samples,
            "inputs": job.dataset.describe_inputs(),
            "absent_chunks": runner.observations.absent_chunk_count,
            "notes": list(evaluation_result.notes),
            "left_out": fields["left_out"]
            | {"samples_with_gaps": evaluation_result.samples_left_out},
            "passes": runner.rounded_pass_count,
            "evaluation": evaluation_result.summary(),
        }
        summary = builder.build(
            fields | outputs.publish_scores(builder.time_step), [identity], runner
        )
        if summary_file:
            summary_file.write(summary)
    return summary


def _project_rows(command: Command) -> Summary:
    builder, model = _SummaryBuilder(command), _load_requested_model(command)
    with builder.time_step(command.name):
        _, details, skipped = row_files.write_rows(
            model,
            command.name,
            command.inputs,
            str(command.out),
            command.options,
            whole_process=True,
            skip=command.skip_finished,
        )
    fields = {"out": redact_url(str(command.out)), "n_features": model.n_features}
    names = "n_samples", "n_components", "inputs", "absent_chunks", "notes"
    fields |= {name: details[name] for name in names}
    summary = builder.build(fields, [details["job"]])
    return summary | {"skipped": True} if skipped else summary


def _export(command: Command) -> Summary:
    builder, model = _SummaryBuilder(command), _load_requested_model(command)
    with builder.time_step("export"):
        location = store.locate_model(command.model, command.options.storage_options)
        identity, skipped = component_files.write_components(
            model, str(command.out), location, command.options, skip=command.skip_finished
        )
    fields = {
        "out": redact_url(str(command.out)),
        "n_features": model.n_features,
        "n_components": model.n_components,
        "notes": [note for note in describe_fit(model) if note["warning"]],
    }
    summary = builder.build(fields, [identity])
    return summary | {"skipped": True} if skipped else summary


RUNNERS: dict[str, Callable[[Command], Summary]] = {
    "fit": _fit,
    "evaluate": _evaluate,
    "transform": _project_rows,
    "reconstruct": _project_rows,
    "export": _export,
    "update": _update,
}


def describe_job(command: Command) -> str:
    """Return the plan of `command`. No value is read, and nothing is written."""
    if command.name == "fit":
        job = Job.open(command.inputs, command.options)
        with start_executor(job, whole_process=True) as (_, resources):
            plan = estimate_plan(job, resources)
        return f"{plan.size}. {plan}"
    model = _load_requested_model(command)
    if command.name == "export":
        return f"{format_count(model.n_components, 'component')} to write"
    open_job = open_update if command.name == "update" else open_new_data
    job = open_job(model, command.inputs, command.options)
    loaded_bytes = count_loaded_bytes(command.name, model)
    with start_executor(job, whole_process=True, reserved_bytes=loaded_bytes) as (_, resources):
        if command.name == "update":
            updates.restore_update_state(model)  # raises if the model is not updatable
            schedule = incremental.plan_accumulation(job, job.preprocessor, resources)
        elif command.name == "evaluate":
            evaluation_pass = EvaluationPass(
                model.projection, job.preprocessor, FLOAT64_PRECISION, eigenvalues=None
            )
            schedule = require_projection_schedule(job.source, resources, evaluation_pass)
        else:
            write_pass, _ = row_outputs.build_write_pass(model, command.name, job)
            schedule = require_projection_schedule(job.source, resources, write_pass)
    return (
        f"{format_count(job.preprocessor.shape[0], 'sample')}, "
        f"{format_count(model.n_components, 'component')}. "
        f"Plan: read by {('rows', 'columns')[schedule.axis]}, "
        f"{format_count(schedule.task_count, 'task')} at once"
    )


def describe_accuracy_failure(summary: Summary) -> str | None:
    """Return an error message if the job of `summary` failed the accuracy check."""
    evaluation_result = summary.get("evaluation")
    if not evaluation_result or evaluation_result["within_tol"] is not False:
        return None
    pairs = zip(evaluation_result["residuals"], evaluation_result["allowed_residuals"], strict=True)
    failed = [index for index, (actual, limit) in enumerate(pairs, 1) if not actual <= limit]
    return (
        f"The accuracy check failed for {format_count(len(failed), 'component')}, first for "
        f"PC{failed[0]}. Do not use this model. Fit again, with another "
        f"{spelling.format_option('solver')} or with {spelling.format_option('scale', True)}."
    )


def get_pve(summary: Summary) -> float | None:
    """Return the PVE on the samples of the job of `summary`, if it measured one."""
    if summary["command"] == "evaluate":
        return float(summary["evaluation"]["pve"])
    ratios = summary.get("explained_variance_ratio")
    return None if ratios is None else float(sum(ratios))


def describe_result(summary: Summary) -> str:
    """Return the sample or component count of the job of `summary`, as a phrase."""
    if summary["command"] == "export":
        return f"{format_count(summary['n_components'], 'component')} written"
    samples = format_count(summary["n_samples"], "sample")
    return samples if "explained_variance_ratio" in summary else f"{samples} written"
