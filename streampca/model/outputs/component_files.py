"""Export a model's components as maps in an array format, or as a table of features."""

import json
import os
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from dask.tokenize import tokenize

import streampca
from streampca.basics import FLOAT64, Array, split_range
from streampca.blocks.subset import Subset
from streampca.dataset.feature_layout import FEATURE, list_variables
from streampca.model.outputs.exports import build_maps
from streampca.model.outputs.output_contents import COMPONENT, build_table_contents
from streampca.model.outputs.row_labels import build_columns, stack_variable_columns
from streampca.model.state.fit import Fit
from streampca.options import Options
from streampca.readers.filesystems.base import Location
from streampca.writers.base import ArraySpec, OutputContents, OutputLayout, read_record_of_kind
from streampca.writers.formats import get_writer
from streampca.writers.output_paths import resolve_output_path
from streampca.writers.outputs import Output
from streampca.writers.workspace import translate_write_errors

_COMMAND = "export"
_BATCH_VALUES = 1 << 20


def _build_table(fit: Fit) -> tuple[OutputContents, Iterable[Array]]:
    loadings = fit.projection.pipeline.features.expand(fit.projection.components, np.nan).T
    arrays = {"components": ArraySpec((FEATURE, COMPONENT), loadings.shape, FLOAT64)}
    tables = {
        name: (build_columns(axes, Subset(axes.size), FEATURE, FEATURE), axes.size)
        for name, axes, _ in list_variables(fit.features)
    }
    return build_table_contents(arrays, stack_variable_columns(tables, FEATURE, "")), [loadings]


def write_components(
    fit: Fit, out: str | os.PathLike[str], model_location: Location, options: Options, *, skip: bool
) -> tuple[str, bool]:
    """Write the export to `out`. Return the job's identity, and True if it was skipped.

    `out` must not overlap `model_location`. With `skip`, an output of the same job is kept.
    """
    path = resolve_output_path(out, options.storage_options)
    writer = get_writer(Path(out).suffix, _COMMAND)
    projection, fit_options = fit.projection, json.dumps(fit.history.options)
    identity = tokenize(
        _COMMAND, streampca.__version__, projection.components, projection.std, fit_options
    )
    metadata = {"version": streampca.__version__, "kind": _COMMAND, "job": identity}
    read_export_record = partial(read_record_of_kind, writer, kinds=(_COMMAND,))
    output = Output(path, read_export_record, overwrite=options.overwrite)
    with output.acquire_lock([model_location]):
        if output.find_finished_record(identity, skip=skip):
            return identity, True
        build = _build_table if writer.layout is OutputLayout.TABLE else build_maps
        contents, arrays = build(fit)
        contents = replace(contents, metadata=metadata)
        directory = output.workspace.create_staging_directory(_COMMAND)
        with translate_write_errors(directory):
            writer.create_output(staged_path := directory / path.name, contents)
            for name, values in zip(contents.arrays, arrays, strict=True):
                row_writer = writer.get_row_writer(staged_path, name, contents)
                for batch in split_range(len(values), _BATCH_VALUES // values[0].size):
                    row_writer.write_rows(batch.start, values[batch])
            finished_path = writer.finalize(staged_path, contents)
        output.publish(finished_path.parent)
    return identity, False
