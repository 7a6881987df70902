"""A run directory, whose model.zarr, summary.json and report.html are published together."""

import json
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from streampca.errors import OutputError
from streampca.evaluation.result import Evaluation
from streampca.execution.resources import get_peak_memory
from streampca.model.state.fit import Fit
from streampca.model.storage import store
from streampca.options import Options
from streampca.writers.additions import (
    SUMMARY_CHECKSUM,
    compute_summary_checksum,
    make_additions_error,
)
from streampca.writers.object_paths import OutputPath
from streampca.writers.output_paths import resolve_output_path
from streampca.writers.outputs import Output, Recognizers, get_directory_workspace

SUMMARY, REPORT = "summary.json", "report.html"
Summary = dict[str, Any]
_PAGE_END = b"</body></html>\n"
# A comment at the report's end detects edits to the report and to the summary.
_CHECKSUMS = b"<!-- CRC-32 of the page %08x and of summary.json %08x -->\n"
_CHECKSUMS_PATTERN = re.compile(_CHECKSUMS.replace(b"%08x", b"([0-9a-f]{8})"))


def read_summary(path: OutputPath) -> Summary | None:
    """Return the summary at `path`, or None unless streampca wrote it."""
    try:
        summary: Summary = json.loads(path.read_bytes())
        if not (summary["versions"]["streampca"] and summary["jobs"]):
            return None
        return {key: value for key, value in summary.items() if key != SUMMARY_CHECKSUM}
    except OSError, ValueError, KeyError, TypeError:
        return None


def _write_json(summary: Summary, path: Path) -> None:
    path.write_text(json.dumps(summary, indent=1) + "\n")


def _is_report(path: OutputPath) -> bool:
    try:
        with path.open("rb") as file:
            return b'<meta name="generator" content="streampca">' in file.read(200)
    except OSError:
        return False


def _read_summary_checksum(path: OutputPath) -> int:
    return compute_summary_checksum(read_summary(path))


def _write_report(page: bytes, directory: Path) -> None:
    checksums = _CHECKSUMS % (zlib.crc32(page), _read_summary_checksum(directory / SUMMARY))
    (directory / REPORT).write_bytes(page.removesuffix(_PAGE_END) + checksums + _PAGE_END)


def _require_unedited(directory: OutputPath) -> None:
    """Raise OutputError if the report or the summary in `directory` has been edited."""
    if not _is_report(directory / REPORT):
        return
    page = (directory / REPORT).read_bytes()
    checksums = _CHECKSUMS_PATTERN.search(page)
    if not checksums and page.endswith(_PAGE_END):  # Release 0.1.0 wrote no checksums.
        return
    if not checksums or int(checksums[1], 16) != zlib.crc32(page.replace(checksums[0], b"")):
        raise make_additions_error(directory, [f"edits to {REPORT}"])
    summary = directory / SUMMARY
    if read_summary(summary) and int(checksums[2], 16) != _read_summary_checksum(summary):
        raise make_additions_error(directory, [f"edits to {SUMMARY}"])


_RECOGNIZERS: dict[str, Callable[[OutputPath], object]] = {
    SUMMARY: read_summary,
    store.MODEL_NAME: store.is_model,
    REPORT: _is_report,
}


def _read_run_summary(directory: OutputPath) -> Summary | None:
    has_model = store.is_model(directory / store.MODEL_NAME)
    return read_summary(directory / SUMMARY) if has_model else None


class RunDirectory(Output):
    """The output is the three entries. Other files in the directory are left untouched."""

    def __init__(self, out: str, options: Options) -> None:
        path = resolve_output_path(out, options.storage_options)
        super().__init__(path, _read_run_summary, overwrite=options.overwrite)
        if self.path.exists() and not self.path.is_dir():
            raise OutputError(f"{out} is a file. A run is a directory: choose another out.")
        self._draws_plots = options.plots
        self.workspace = get_directory_workspace(self.path, last=SUMMARY)

    def _get_recognizers(self) -> Recognizers:
        return {self.path / name: is_recognized for name, is_recognized in _RECOGNIZERS.items()}

    def require_replaceable(self) -> None:
        if self.read_record():
            self._require_overwrite(f"{self.path} holds a finished run")
        super().require_replaceable()
        _require_unedited(self.path)

    def write(self, model: Fit, evaluation: Evaluation | None, summary: Summary) -> None:
        """Publish the run. `summary["peak_memory"]` is updated in place to include the report."""
        from streampca.report.page import render_page

        with self.stage_files("run") as directory:
            store.write_model(model, directory / store.MODEL_NAME)
            page = render_page(model, evaluation, summary, include_plots=self._draws_plots)
            summary["peak_memory"] = get_peak_memory()
            _write_json(summary, directory / SUMMARY)
            _write_report(page, directory)


def _read_evaluation_summary(path: OutputPath) -> Summary | None:
    summary = read_summary(path)
    return summary if summary and summary["command"] == "evaluate" else None


class SummaryFile(Output):
    """An evaluation's summary. It has no report, so it contains its own checksum."""

    def __init__(self, out: str, options: Options) -> None:
        path = resolve_output_path(out, options.storage_options)
        super().__init__(path, _read_evaluation_summary, overwrite=options.overwrite)

    def write(self, summary: Summary) -> None:
        checksum = compute_summary_checksum(json.loads(json.dumps(summary)))  # as it is read back
        with self.stage_files("summary") as directory:
            _write_json(summary | {SUMMARY_CHECKSUM: checksum}, directory / self.path.name)
