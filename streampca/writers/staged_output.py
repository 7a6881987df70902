"""An incomplete output that a pass fills, and that a later job can resume."""

import uuid
from abc import ABC, abstractmethod
from pathlib import Path

from streampca.writers.base import OutputContents, RowWriter, Writer
from streampca.writers.workspace import (
    STAGING_ID_FILE,
    LocalWorkspace,
    fsync_path,
    translate_write_errors,
)


class StagedOutput(ABC):
    staging_id: str
    """Unique to one creation of the output, so that a checkpoint applies to no other."""
    shared_directory: Path | None = None
    """The directory that every worker must have access to, if there is one."""

    @abstractmethod
    def get_row_writer(self, name: str) -> RowWriter:
        """Return the row writer for the array `name`."""

    @abstractmethod
    def finalize(self) -> Path:
        """Return the directory to publish. Every row must have been written."""


class LocalStagedOutput(StagedOutput):
    """Files that tasks write into directly. They are created unless an earlier attempt did so."""

    def __init__(
        self,
        workspace: LocalWorkspace,
        identity: str,
        file_name: str,
        writer: Writer,
        contents: OutputContents,
    ) -> None:
        directory = workspace.create_staging_directory(identity, resume=True)
        self.shared_directory = directory
        self._path, self._writer, self._contents = directory / file_name, writer, contents
        id_path = workspace.directory / STAGING_ID_FILE
        with translate_write_errors(directory):
            if not (self._path.exists() and id_path.exists()):
                id_path.write_text(uuid.uuid4().hex)
                fsync_path(id_path)
            self.staging_id = id_path.read_text()
            if not self._path.exists():
                temporary_directory = workspace.create_staging_directory("draft")
                writer.create_output(temporary_directory / file_name, contents)
                temporary_directory.rename(directory)

    def get_row_writer(self, name: str) -> RowWriter:
        with translate_write_errors(self._path):
            return self._writer.get_row_writer(self._path, name, self._contents)

    def finalize(self) -> Path:
        with translate_write_errors(self._path):
            return self._writer.finalize(self._path, self._contents).parent
