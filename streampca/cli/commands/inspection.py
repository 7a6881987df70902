"""The `inspect` command: the arrays of an input, and the plans for fitting it."""

import contextlib
import shlex
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import numpy as np

from streampca.basics import COLUMNS, ROWS, BufferPool
from streampca.blocks.entries import get_values, sum_per_vector
from streampca.dataset.opening import open_catalogs, open_dataset
from streampca.dataset.sample_axes import list_image_choices
from streampca.errors import AmbiguousError, InputError, redact_url
from streampca.execution.session import start_executor
from streampca.model.plan import Plan, estimate_plan
from streampca.model.text import format_table
from streampca.options import COMMAND_OPTIONS, FIELDS, Options, format_selector
from streampca.options.read_options import format_read_options
from streampca.preprocessing.job import Job
from streampca.readers.catalog import format_shape
from streampca.readers.source import Source

_MAX_LISTED_ARRAYS = 40
_MAX_COMMANDS = 12
_INSPECTED_VALUE_COUNT = 1 << 20
_MAX_INSPECTED_BYTES = 200_000_000
_MAX_INSPECTED_SECONDS = 0.5


class _Choice(TypedDict):
    """One reading of the inputs: a command with its plan and notes, or else a `problem`."""

    command: str | None
    plan: dict[str, Any] | None
    notes: list[str]
    problem: str | None


def _format_fit_command(inputs: Sequence[str], options: Options) -> str:
    paths = (f"./{name}" if name.startswith("-") else name for name in inputs)
    arguments = ["streampca", "fit", *map(redact_url, paths)]
    for name, value in options.to_json(COMMAND_OPTIONS["inspect"]).items():
        flag = name.replace("_", "-")
        if value == FIELDS[name].default or name == "progress":
            continue
        if isinstance(value, bool):
            arguments.append(f"--{'' if value else 'no-'}{flag}")
        elif name == "read_options":
            arguments += [
                argument for text in format_read_options(value) for argument in (f"--{flag}", text)
            ]
        elif isinstance(value, dict):
            arguments += [
                argument
                for item in value.items()
                for argument in (f"--{flag}", format_selector(*item))
            ]
        else:
            value = ",".join(map(str, value)) if isinstance(value, list) else str(value)
            arguments += [f"--{flag}={value}"] if value.startswith("-") else [f"--{flag}", value]
    return shlex.join([*arguments, "--out", "run"])


def _probe_missing_values(source: Source) -> bool | None:
    """Return whether `source` needs the `missing` option, or None if its first rows cannot tell."""
    sample_count, feature_count = source.shape
    if source.dtype.kind != "f":
        return False
    row_count = min(sample_count, max(2, _INSPECTED_VALUE_COUNT // feature_count))
    extent = source.get_block_shape(ROWS, row_count)
    size = source.estimate_block_bytes(extent) + source.estimate_buffer_bytes(extent)
    if size > _MAX_INSPECTED_BYTES or source.estimate_read_seconds(extent) > _MAX_INSPECTED_SECONDS:
        return None
    with BufferPool() as buffer_pool:
        block = source.read(slice(0, row_count), slice(0, feature_count), buffer_pool)
        missing_mask = np.isnan(get_values(block))
        by_sample, by_feature = (
            sum_per_vector(block, missing_mask, axis) for axis in (ROWS, COLUMNS)
        )
    # Samples and features that are missing throughout are dropped without any option.
    empty_sample_count = np.count_nonzero(by_sample == feature_count)
    is_partly_missing = (by_feature > empty_sample_count) & (by_feature < row_count)
    return bool(is_partly_missing.any()) or (False if row_count == sample_count else None)


def _plan_fit(inputs: Sequence[str], options: Options) -> _Choice:
    """Return the command that fits `inputs` with `options`, with its plan and notes."""
    job, note = Job.open(inputs, options), None
    with start_executor(job, whole_process=True) as (_, resources):
        plan = estimate_plan(job, resources)
    has_missing = _probe_missing_values(job.source) if options.missing_policy == "error" else False
    if has_missing:
        options = options.replace(missing="drop-samples" if options.updatable else "mean")
        note = "It has missing values. --missing may be mean, drop-samples or drop-features."
    elif has_missing is None:
        note = "If it has missing values, add --missing mean, drop-samples or drop-features."
    notes = [*job.reading.notes, *filter(None, [note])]
    if job.dataset.selected_inputs[0].variable.variant_loci and not (
        options.scale_by or options.scale
    ):
        notes.append("For dosages, add --scale-by binomial to scale each variant as plink2 does.")
    command = _format_fit_command(inputs, options)
    return {"command": command, "plan": plan.summary(), "notes": notes, "problem": None}


def _list_alternatives(
    inputs: Sequence[str], options: Options, error: InputError
) -> Sequence[Mapping[str, object]]:
    """Return the option changes that may avoid `error`."""
    if isinstance(error, AmbiguousError):
        return error.choices
    with contextlib.suppress(InputError):
        if options.sample_axes is None and (dataset := open_dataset(inputs, options)).shape[0] == 1:
            return list_image_choices(dataset.selected_inputs[0].variable)
    return []


def _list_plans(
    inputs: Sequence[str], options: Options, *, is_initial: bool = True
) -> list[_Choice]:
    """Return the plan for `options` or, if they are ambiguous, one for each alternative."""
    try:
        return [_plan_fit(inputs, options)]
    except InputError as error:
        if alternatives := _list_alternatives(inputs, options, error):
            choices = [options.replace(**choice) for choice in alternatives[:_MAX_COMMANDS]]
            return [
                plan for choice in choices for plan in _list_plans(inputs, choice, is_initial=False)
            ]
        if is_initial and (options.dataset is not None or options.sample_axes is not None):
            raise
        return [{"command": None, "plan": None, "notes": [], "problem": str(error)}]


def inspect_inputs(inputs: Sequence[str], options: Options) -> dict[str, Any]:
    """Return the arrays in `inputs` and the commands that fit them, in JSON form."""
    catalogs = open_catalogs(inputs, options)
    arrays = [
        {
            "name": name,
            "shape": list(variable.shape),
            "dtype": str(variable.dtype),
            "dims": variable.dims,
            "layout": variable.layout,
            "candidate": variable.candidate or variable.default,
        }
        for name, variable in catalogs[0].variables.items()
        if not variable.internal
    ]
    choices = _list_plans(inputs, options)
    return {
        "files": [catalog.source_name for catalog in catalogs],
        "arrays": sorted(arrays, key=lambda array: not array["candidate"]),
        "unusable": dict(catalogs[0].unusable),
        "plan": choices[0]["plan"] if len(choices) == 1 else None,
        "choices": choices,
    }


def format_inspection(inspection: dict[str, Any]) -> list[str]:
    files, arrays = inspection["files"], inspection["arrays"]
    rows = [
        [
            array["name"] or "(root)",
            format_shape(array["shape"]),
            array["dtype"],
            ", ".join(array["dims"] or ()),
            array["layout"],
        ]
        for array in arrays[:_MAX_LISTED_ARRAYS]
    ]
    lines = [f"{files[0]} (the first of {len(files):,} files)" if len(files) > 1 else files[0]]
    header = ["array", "shape", "type", "axes", "layout"]
    lines += [f"  {line}" for line in format_table([header, *rows], range(5))]
    if len(arrays) > len(rows):
        lines.append(f"  and {len(arrays) - len(rows):,} more; --json lists them all")
    for choice in inspection["choices"]:
        if choice["problem"]:
            lines += ["", f"Cannot be fitted as it is: {choice['problem']}"]
            continue
        plan = Plan(**choice["plan"])
        lines += ["", f"To fit {plan.size}:", f"  {choice['command']}", f"  {plan}"]
        lines += [f"  {note}" for note in choice["notes"]]
    return lines
