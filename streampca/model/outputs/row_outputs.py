"""Compute scores and reconstructions as NumPy, dask or xarray objects."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from streampca.backends.float64 import FLOAT64_PRECISION
from streampca.basics import FLOAT32, FLOAT64, ROWS, Array, DType
from streampca.blocks.block import Block, SampleMetadata
from streampca.blocks.observations import Observations, collect_observations
from streampca.blocks.subset import Subset
from streampca.dataset.dataset import Dataset
from streampca.dataset.value_locator import ValueLocator
from streampca.errors import InputError, OptionError
from streampca.execution.session import get_job_resources, locate_bad_values, start_session
from streampca.model import notes
from streampca.model.evaluating.evaluation import allows_float32
from streampca.model.new_data import open_new_data
from streampca.model.outputs.output_contents import (
    build_reconstruction_contents,
    build_score_contents,
)
from streampca.model.state.fit import Fit
from streampca.options import Options
from streampca.preprocessing.job import Job
from streampca.preprocessing.pipeline import Preprocessor, Samples
from streampca.preprocessing.steps.effects import Effects
from streampca.projection import driver
from streampca.projection.projection import Projection
from streampca.projection.score_passes import ArrayStore, ScorePass, WritePass, cast_output
from streampca.readers.labels import Axes
from streampca.readers.labels.times import decode_to_variable
from streampca.writers.base import OutputContents

if TYPE_CHECKING:
    import dask.array
    import xarray

SMALL_ARRAY_SIZE = 1 << 17
"""The size up to which an array is projected in float64 without an execution plan."""


def _choose_result_dtype(input_dtype: DType, requested_dtype: str | None = None) -> DType:
    if requested_dtype:
        return np.dtype(requested_dtype)
    return FLOAT32 if input_dtype.itemsize <= 2 or input_dtype == FLOAT32 else FLOAT64


def build_write_pass(fit: Fit, command: str, job: Job) -> tuple[WritePass, DType]:
    """Return the pass for `command`, "transform" or "reconstruct", and its result's dtype."""
    dtype = _choose_result_dtype(job.source.dtype, job.options.dtype)
    diagnostics = job.options.diagnostics
    # A sample's error is a small difference of large sums, which float32 would lose.
    use_float32 = allows_float32(fit) and dtype != FLOAT64 and not diagnostics
    precision = driver.choose_precision(job.source, fit.n_components, allows_float32=use_float32)
    scores = ScorePass(fit.projection, job.preprocessor, precision, diagnostics)
    return WritePass(scores, reconstructs=command == "reconstruct"), dtype


def transform_small_array(fit: Fit, data: object) -> Array | None:
    """Return the scores if `data` is a NumPy array too small to need a plan, else None."""
    if type(data) is not np.ndarray or not 0 < data.size <= max(SMALL_ARRAY_SIZE, fit.n_features):
        return None
    shape = fit.features.shape
    if (
        data.dtype.kind not in "fiub"
        or fit.reading.sample_axes != (0,)
        or fit.projection.pipeline.get_step(Effects)
        or fit.reading.missing_value is not None
        or shape not in (data.shape, data.shape[1:])
    ):
        return None
    rows, projection = data.reshape(-1, fit.n_features), fit.projection
    preprocessor = Preprocessor(projection.pipeline, Samples(Subset(len(rows))))
    block = Block(rows, ROWS, slice(0, len(rows)), slice(0, rows.shape[1]))
    samples = Axes(("sample",), (len(rows),), named=False)
    locator = ValueLocator([("The array", samples)], fit.features)
    with (
        locate_bad_values(locator),
        np.errstate(all="ignore"),
        collect_observations() as observations,
    ):
        write_pass = ScorePass(projection, preprocessor, FLOAT64_PRECISION)
        scores = write_pass.finalize_scores(0, write_pass.compute_partial_sums(block, None)[1])
    notes.issue_warnings(notes.describe_scores(projection, observations, len(rows), "The array"))
    scores = np.ascontiguousarray(cast_output(scores, _choose_result_dtype(data.dtype)))
    return scores[0] if data.shape == shape else scores


def build_xarray_dataset(contents: OutputContents, arrays: Iterable[Array]) -> xarray.Dataset:
    """Return a Dataset with decoded dates. `arrays` are the values of `contents.arrays`."""
    import xarray

    sizes, coordinates = contents.sizes, {}
    for name, coordinate in contents.labels.items():
        values = coordinate.values.reshape([sizes[dim] for dim in coordinate.dims])
        coordinates[name] = decode_to_variable(coordinate.dims, values, coordinate.attrs)
    variables = {
        name: (spec.dims, values.reshape(spec.shape), dict(spec.attrs))
        for (name, spec), values in zip(contents.arrays.items(), arrays, strict=True)
    }
    return xarray.Dataset(variables, coordinates)


def _label_rows(
    fit: Fit, write_pass: WritePass, dataset: Dataset, rows: Array | dask.array.Array
) -> xarray.DataArray | xarray.Dataset:
    """Return NumPy or dask `rows` as a DataArray, or as a Dataset if they hold several variables.

    The sample axis is dropped if the input is a single map.
    """
    arguments = fit, write_pass, dataset, rows.dtype
    if write_pass.reconstructs:
        contents = build_reconstruction_contents(*arguments, copy_bounds=False)
    else:
        contents = build_score_contents(*arguments, split_diagnostics=False)
    arrays = [rows[:, columns] for columns in contents.get_column_ranges(len(rows)).values()]
    result = build_xarray_dataset(contents, arrays)
    name, spec = next(iter(contents.arrays.items()))
    if _is_single_map(dataset):
        result = result.isel({spec.dims[0]: 0})
    return result[name] if len(arrays) == 1 else result


def _is_single_map(dataset: Dataset) -> bool:
    """Return True if `dataset` is one input that has no sample axis."""
    return len(dataset.selected_inputs) == 1 and not dataset.selected_inputs[0].sample_axes


def compute_rows(
    fit: Fit, command: str, data: object, options: Options, *, eager: bool = False
) -> Any:
    """Return one row for each sample: in NumPy if `eager` or `data` is in memory, else in dask."""
    job = open_new_data(fit, data, options, weighted=False)
    write_pass, dtype = build_write_pass(fit, command, job)
    for name in ("checkpoint", "overwrite"):
        if getattr(options, name):
            raise OptionError(f"{name} is for a result that is written to a file. Give out too.")
    rows = _compute_rows(fit, job, write_pass, dtype, eager=eager or isinstance(data, np.ndarray))
    if options.labelled:
        return _label_rows(fit, write_pass, job.dataset, rows)
    if write_pass.reconstructs:
        rows = rows.reshape(-1, *fit.feature_shape)
    return rows[0] if _is_single_map(job.dataset) else rows


@dataclass(frozen=True, eq=False)
class _ChunkWarnings:
    """Issues the warnings of a lazy result as its chunks are computed, each code once."""

    projection: Projection
    source_name: str
    issued_codes: set[str] = field(default_factory=set)

    def __call__(self, observations: Observations, sample_count: int) -> None:
        chunk_notes = notes.describe_scores(
            self.projection, observations, sample_count, self.source_name
        )
        for note in chunk_notes:
            if note["warning"] and note["code"] not in self.issued_codes:
                self.issued_codes.add(note["code"])
                message = f"In a chunk of {sample_count:,} samples: {note['message']}"
                notes.issue_warnings([{**note, "message": message}])


def _compute_rows(
    fit: Fit, job: Job, write_pass: WritePass, dtype: DType, *, eager: bool
) -> Array | dask.array.Array:
    source = job.source
    if eager or source.in_memory:
        store = ArrayStore(np.empty((job.preprocessor.shape[0], write_pass.width), dtype))
        with start_session(
            replace(job, options=job.options.replace(scheduler="threads"))
        ) as runner:
            driver.write_rows(runner, replace(write_pass, store=store))
        notes.issue_warnings(notes.describe_new_data(fit, job, runner.observations))
        return store.values
    from streampca.projection.lazy import create_lazy_rows

    needs_whole_rows = job.preprocessor.pipeline.needs_totals
    schedule = driver.require_projection_schedule(
        source, get_job_resources(job), write_pass, rows_only=needs_whole_rows
    )
    notes.issue_warnings(notes.describe_new_input(fit, job))
    issue_warnings = _ChunkWarnings(fit.projection, source.source_name)
    return create_lazy_rows(job.dataset, write_pass, schedule, dtype, issue_warnings)


def invert_scores(fit: Fit, scores: Any) -> Array | dask.array.Array:
    """Return the features for `scores`, whose last axis is the components."""
    for step in fit.projection.pipeline.fitted_steps:
        if step.inverse_requirement:
            raise OptionError(
                f"To undo {step.nonlinear_option} takes {step.inverse_requirement}, which scores "
                "do not have. Give the data to reconstruct instead."
            )
    is_lazy = hasattr(scores, "map_blocks") and not hasattr(scores, "dims")
    scores = scores if is_lazy else np.asarray(scores)
    if scores.dtype.kind not in "fiu" or scores.shape[-1:] != (fit.n_components,):
        raise InputError(
            f"Expected an array of scores with {fit.n_components} columns, "
            f"not {scores.dtype} values of "
            f"shape {scores.shape}. Use truncate for fewer columns, and reconstruct for a file."
        )
    dtype, projection = _choose_result_dtype(scores.dtype), fit.projection
    component_count, feature_shape = fit.n_components, fit.feature_shape  # tasks omit `fit`

    def restore_block(block: Array) -> Array:
        samples = block.reshape(math.prod(block.shape[:-1]), component_count)  # M may be 0
        values = cast_output(projection.reconstruct(samples, FLOAT64, SampleMetadata()), dtype)
        return values.reshape(*block.shape[:-1], *feature_shape)

    if not is_lazy:
        return restore_block(scores)
    chunk_rows = max(1, (32 << 20) // (8 * fit.n_features))
    if max(scores.chunks[0]) > chunk_rows:
        scores = scores.rechunk({0: chunk_rows})
    scores = scores.rechunk({-1: -1})
    new_axes = range(scores.ndim, scores.ndim + len(fit.feature_shape) - 1)
    chunks = (*scores.chunks[:-1], *fit.feature_shape)
    return scores.map_blocks(
        restore_block, chunks=chunks, new_axis=new_axes, meta=np.empty((0,) * len(chunks), dtype)
    )
