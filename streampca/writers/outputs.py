"""Replace an output: lock it, skip the job or check the path, stage the result and publish it."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Self

from streampca.errors import OutputError
from streampca.options import spelling
from streampca.readers.filesystems.base import Location
from streampca.writers.additions import RECORD_READ_ERRORS, require_no_additions
from streampca.writers.base import OutputContents, Record, Writer
from streampca.writers.formats import OUTPUT_FORMATS
from streampca.writers.object_paths import OutputPath, is_within
from streampca.writers.object_store.staged_output import ObjectStagedOutput
from streampca.writers.object_store.workspace import ObjectWorkspace
from streampca.writers.output_paths import require_disjoint_from_inputs
from streampca.writers.staged_output import LocalStagedOutput, StagedOutput
from streampca.writers.workspace import (
    WORKSPACE,
    LocalWorkspace,
    Workspace,
    is_absent_or_empty,
    translate_write_errors,
)

_MAX_RECORD_BYTES = 32 << 20
type RecordReader = Callable[[OutputPath], Record | None]
"""Returns the record at a path, or None if the path is not an output of the expected kind."""
type Recognizers = dict[OutputPath, Callable[[OutputPath], object]]
"""Maps each path to a function whose result is true if streampca wrote that path."""


def get_directory_workspace(
    directory: OutputPath, name: str = WORKSPACE, last: str | None = None
) -> Workspace:
    """Return the workspace `name`, which publishes into `directory`. See `Workspace` for `last`."""
    workspace_class = LocalWorkspace if isinstance(directory, Path) else ObjectWorkspace
    return workspace_class(directory / name, last)


def get_file_workspace(path: OutputPath) -> Workspace:
    """Return the workspace of the single output `path`."""
    return get_directory_workspace(path.parent, f".{path.name}{WORKSPACE}")


def _is_record_file(path: OutputPath) -> bool:
    try:
        if not path.is_file() or path.stat().st_size > _MAX_RECORD_BYTES:
            return False
        record = json.loads(path.read_bytes())
        return all(record[key] for key in ("version", "kind", "job", "arrays"))
    except RECORD_READ_ERRORS:
        return False


class Output:
    """A file or a Zarr store that is published atomically."""

    def __init__(
        self, path: OutputPath, read_record: RecordReader, *, overwrite: bool, option: str = "out"
    ) -> None:
        """`option` is the name of `path` in error messages."""
        self._option = option
        self.path, self._read_record, self._overwrite = path, read_record, overwrite
        self.workspace = get_file_workspace(path)

    def _get_recognizers(self) -> Recognizers:
        """Return a recognizer for each path that `publish` replaces."""
        return {self.path: self._read_record}

    def read_record(self) -> Record | None:
        return self._read_record(self.path)

    def overlaps(self, path: OutputPath) -> bool:
        """Return True if `path` contains, or is inside, one of this output's paths."""
        paths = (*self._get_recognizers(), self.workspace.directory)
        return any(is_within(path, each) or is_within(each, path) for each in paths)

    def require_disjoint_from_inputs(self, inputs: Iterable[Location]) -> None:
        """Raise OutputError if publishing would modify one of the `inputs`."""
        for path in self._get_recognizers():
            require_disjoint_from_inputs(path, inputs)

    @contextlib.contextmanager
    def acquire_lock(self, inputs: Iterable[Location] = ()) -> Iterator[Self]:
        """Check that the output is disjoint from `inputs`, and lock out other jobs."""
        self.require_disjoint_from_inputs(inputs)
        with self.workspace:
            yield self

    def find_finished_record(self, identity: str, *, skip: bool) -> Record | None:
        """Return the record if job `identity` has finished. Otherwise, require a replaceable path.

        A job has finished if it wrote the output and was interrupted before removing its
        workspace. With `skip`, it suffices that the record lists it, even before later updates.
        """
        if record := self.read_record():
            # A run summary lists several jobs, and any other record has one.
            jobs = record["jobs"] if "jobs" in record else [record["job"]]
            if (skip and identity in jobs) or (self.workspace.is_inherited and jobs == [identity]):
                return record
        self.require_replaceable()
        return None

    def _make_foreign_file_error(self, path: OutputPath) -> OutputError:
        return OutputError(
            f"{path} exists, and has content that streampca did not write there. "
            f"Move it, or choose another {self._option}."
        )

    def require_replaceable(self) -> None:
        """Raise OutputError unless each path is empty, or an unmodified output to `overwrite`."""
        # An earlier sidecar needs no `overwrite`, because it can outlive a deleted output.
        output_format = OUTPUT_FORMATS.get(self.path.suffix.lower())
        sidecar = output_format and output_format.import_writer().get_sidecar_path(self.path)
        if sidecar and not is_absent_or_empty(sidecar) and not _is_record_file(sidecar):
            raise self._make_foreign_file_error(sidecar)
        for path, is_recognized in self._get_recognizers().items():
            if is_absent_or_empty(path):
                continue
            if not is_recognized(path):
                raise self._make_foreign_file_error(path)
            require_no_additions(path)
            self._require_overwrite(f"{path} exists")

    def _require_overwrite(self, reason: str) -> None:
        if not self._overwrite:
            flag = spelling.format_option("overwrite", True)
            raise OutputError(
                f"{reason}. Give {flag} to replace it, or choose another {self._option}."
            )

    def open_staged_output(
        self, identity: str, writer: Writer, contents: OutputContents
    ) -> StagedOutput:
        """Return the output that a pass fills, with any rows that job `identity` wrote earlier."""
        if isinstance(self.workspace, ObjectWorkspace):
            return ObjectStagedOutput(self.workspace, identity, self.path.name, writer, contents)
        assert isinstance(self.workspace, LocalWorkspace)
        return LocalStagedOutput(self.workspace, identity, self.path.name, writer, contents)

    @contextlib.contextmanager
    def stage_files(self, name: str) -> Iterator[Path]:
        """Yield an empty local directory, and publish its entries unless an error occurs."""
        with translate_write_errors(directory := self.workspace.create_staging_directory(name)):
            yield directory
        self.publish(directory)

    def publish(self, staging_directory: Path) -> None:
        """Check the path again, since it may have changed during the job, and publish."""
        self.require_replaceable()
        self.workspace.publish(staging_directory)
