"""Color a scatter plot of scores by the vector that `color_by` names, or else by file."""

import contextlib

import numpy as np

from streampca.basics import Array, ceil_div
from streampca.dataset.dataset import Dataset
from streampca.dataset.named_vectors import as_dates, find_vector
from streampca.dataset.vectors.covariates import FILE, list_input_names, read_groups, read_numbers
from streampca.dataset.vectors.vector_files import split_reference
from streampca.errors import BudgetError, OptionError, redact_url
from streampca.evaluation.score_views import MAX_CATEGORY_COUNT, Coloring
from streampca.execution.resources import MB, Resources
from streampca.execution.runner import Runner
from streampca.model.state.fit import Fit
from streampca.options import spelling
from streampca.preprocessing.covariates import get_vector_name
from streampca.preprocessing.job import Job
from streampca.readers.labels.groups import normalize_label

OPTION = "color_by"
_MAX_LABEL_COUNT = 10_000
_READING_BYTES = 32  # for each sample: the vector as stored, converted, joined and selected
_JOIN_BYTES = 32  # for each sample: the hashes of its label and its key, and their sort order


def _get_date_attrs(dataset: Dataset, value: object) -> dict[str, object] | None:
    if not isinstance(value, str) or split_reference(value):
        return None
    vector = find_vector(dataset.selected_inputs[0].stored, value)
    return dict(time.attrs) if vector and (time := as_dates(vector)) else None


def read_colors(job: Job, value: object, rows: Array) -> Coloring:
    """Return the vector `value` at `rows`, as numbers or categories."""
    dataset, required = job.dataset, job.preprocessor.samples.selected.mask
    name = redact_url(value) if isinstance(value, str) else str(getattr(value, "name", "") or "")
    try:
        numbers = read_numbers(dataset, OPTION, value, required)[rows]
    except OptionError:  # it holds categories, or else `read_groups` raises the real error
        groups = read_groups(dataset, OPTION, value, max_count=_MAX_LABEL_COUNT, required=required)
        return Coloring(name, groups.codes[rows], groups.names)
    is_finite, attrs = np.isfinite(numbers), _get_date_attrs(dataset, value)
    unique_numbers = np.unique(numbers[is_finite])
    if attrs is not None or len(unique_numbers) > MAX_CATEGORY_COUNT or (unique_numbers % 1).any():
        return Coloring(name, np.where(is_finite, numbers, np.nan), date_attrs=attrs)
    codes = np.where(is_finite, np.searchsorted(unique_numbers, numbers), -1)
    return Coloring(name, codes, tuple(map(normalize_label, unique_numbers)))


def require_color_budget(job: Job, resources: Resources) -> None:
    """Raise `BudgetError` if `color_by` cannot be read within the memory budget."""
    if (value := job.options.color_by) is None:
        return
    count = job.dataset.shape[0]
    is_unlabeled = isinstance(value, np.ndarray | list | tuple) or get_vector_name(value)
    required_bytes = (
        resources.library_bytes + (_READING_BYTES + (0 if is_unlabeled else _JOIN_BYTES)) * count
    )
    if required_bytes > resources.budget_bytes:
        min_megabytes = ceil_div(required_bytes + resources.library_margin_bytes, MB)
        raise BudgetError(
            f"{spelling.format_option(OPTION)} is read whole, and that of {count:,} samples does "
            "not fit in memory. Leave it out, or give "
            f"{spelling.format_option('memory', f'{min_megabytes}MB')}.",
            min_megabytes * MB,
        )


def require_readable_colors(runner: Runner) -> None:
    """Raise before any pass if `color_by` cannot be read or joined."""
    job = runner.job
    require_color_budget(job, runner.resources)
    if job.options.color_by is not None:
        read_colors(job, job.options.color_by, np.empty(0, int))


def get_color_by(job: Job, fit: Fit) -> object:
    """Return the call's `color_by`, or else the one that the model was fitted with, if any."""
    value = job.options.color_by
    return fit.history.options.get(OPTION) if value is None else value


def _color_by_file(dataset: Dataset, rows: Array) -> Coloring:
    starts = [entry["first_row"] for entry in dataset.describe_inputs()]
    file_numbers = np.searchsorted(starts, rows, "right")
    if len(starts) > MAX_CATEGORY_COUNT:
        return Coloring("the file's number", file_numbers.astype(float))
    return Coloring(FILE, file_numbers - 1, tuple(list_input_names(dataset)))


def build_coloring(job: Job, fit: Fit, rows: Array) -> Coloring | None:
    """Return the colors of the samples in the stored `rows`, if there are any."""
    dataset, value = job.dataset, get_color_by(job, fit)
    if job.options.color_by is not None:
        return read_colors(job, value, rows)
    if value is not None:
        with contextlib.suppress(OptionError):  # new data need not have a model's vector
            return read_colors(job, value, rows)
    return _color_by_file(dataset, rows) if len(dataset.selected_inputs) > 1 else None
