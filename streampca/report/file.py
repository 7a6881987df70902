"""Write a standalone report, outside any run directory."""

import os
import re
import zlib
from pathlib import Path

import numpy as np

from streampca.errors import OptionError, OutputError
from streampca.evaluation.result import Evaluation
from streampca.model import text
from streampca.model.state.fit import Fit
from streampca.options.spelling import format_count
from streampca.options.storage_options import StorageOptions
from streampca.report.page import render_page
from streampca.writers.base import Record
from streampca.writers.object_paths import OutputPath
from streampca.writers.output_paths import get_public_path, resolve_output_path
from streampca.writers.outputs import Output

_SUFFIXES = (".html", ".htm")
_CHECKSUM_TEMPLATE = b"<!-- streampca: CRC-32 of all that is above %08x -->\n"
_CHECKSUMMED_PAGE = re.compile(
    b"(.*)" + _CHECKSUM_TEMPLATE.replace(b"%08x", b"([0-9a-f]{8})"), re.DOTALL
)


def _read_record(path: OutputPath) -> Record | None:
    """Return a record if `path` is a standalone report with a valid checksum, or else None."""
    try:
        match = _CHECKSUMMED_PAGE.fullmatch(path.read_bytes())
    except OSError:
        return None
    return {"kind": "report"} if match and zlib.crc32(match[1]) == int(match[2], 16) else None


def write_report(
    model: Fit,
    out: str | os.PathLike[str],
    evaluation: Evaluation | None,
    storage_options: StorageOptions | None,
    *,
    overwrite: bool,
) -> Path | str:
    path = resolve_output_path(out, storage_options)
    if path.suffix.lower() not in _SUFFIXES:
        raise OutputError(f"A report's path must end in .html or .htm, but it is {path.name}.")
    if not isinstance(evaluation, Evaluation | None):
        raise OptionError(
            f"evaluation is a {type(evaluation).__name__}. Pass the result of model.evaluate(data)."
        )
    if evaluation and (count := len(evaluation.component_variance)) != model.n_components:
        raise OptionError(
            f"The evaluation is of {format_count(count, 'component')}, but the model has "
            f"{model.n_components}. Evaluate this model, or truncate it to match."
        )
    if evaluation and not np.array_equal(evaluation.model_variances, model.projection.variances):
        raise OptionError("The evaluation is of another model. Pass model.evaluate(data).")
    summary = text.build_summary(model) | {"evaluation": evaluation and evaluation.summary()}
    with Output(path, _read_record, overwrite=overwrite, option="path").acquire_lock() as output:
        output.require_replaceable()
        page = render_page(model, evaluation, summary)
        with output.stage_files("report") as directory:
            (directory / path.name).write_bytes(page + _CHECKSUM_TEMPLATE % zlib.crc32(page))
    return get_public_path(path, out)
