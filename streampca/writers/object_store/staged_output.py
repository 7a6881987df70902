"""Stage rows in an object store, from tasks that share no disk.

A task uploads each Zarr chunk that it has completely. It uploads other values as fragments, which
are merged after the pass.
"""

import math
import shutil
import threading
import uuid
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from streampca.basics import Array, DType, format_bytes
from streampca.errors import StorageError
from streampca.readers.filesystems.temporary import get_temporary_directory
from streampca.tuning import get_tuning, override_tuning
from streampca.writers.base import Chunk, Chunking, OutputContents, OutputLayout, Writer
from streampca.writers.object_paths import MAX_CONCURRENT_TRANSFERS, ObjectPath, OutputPath
from streampca.writers.object_store.workspace import ObjectWorkspace
from streampca.writers.staged_output import StagedOutput
from streampca.writers.workspace import READY, STAGING_ID_FILE, translate_write_errors


class _Fragment(NamedTuple):
    """The values[start:stop] of a flattened array, within one chunk."""

    start: int
    stop: int
    path: ObjectPath


@dataclass
class _Buffer:
    chunk: Chunk
    start: int
    stop: int
    data: bytearray


@dataclass(frozen=True, eq=False)
class ObjectRowWriter:
    """A `RowWriter` that buffers values until the end of a chunk or of the task."""

    fragment_directory: ObjectPath
    output: ObjectPath
    dtype: DType
    chunking: Chunking
    _buffers: dict[int, _Buffer] = field(default_factory=dict)
    """By thread ID, since a thread runs one task at a time."""

    @property
    def buffer_bytes(self) -> int:
        return self.chunking.chunk_size * self.dtype.itemsize

    def write_rows(self, first_row: int, values: Array) -> None:
        start, thread_id = first_row * math.prod(values.shape[1:]), threading.get_ident()
        remaining = np.ascontiguousarray(values, self.dtype).reshape(-1)
        while len(remaining):
            if thread_id in self._buffers and self._buffers[thread_id].stop != start:
                self._upload_buffer(thread_id)
            if thread_id not in self._buffers:
                chunk = self.chunking.find_chunk(start)
                self._buffers[thread_id] = _Buffer(chunk, start, start, bytearray())
            buffer = self._buffers[thread_id]
            count = min(len(remaining), buffer.chunk.stop - start)
            buffer.data += remaining[:count].view(np.uint8).data
            buffer.stop = start = start + count
            remaining = remaining[count:]
            if buffer.stop == buffer.chunk.stop:
                self._upload_buffer(thread_id)

    def flush(self, row_range: slice, row_size: int) -> None:
        self._upload_buffer(threading.get_ident())

    def _upload_buffer(self, thread_id: int) -> None:
        if (buffer := self._buffers.pop(thread_id, None)) is None:
            return
        chunk = buffer.chunk
        with translate_write_errors(self.fragment_directory):
            if chunk.file and (buffer.start, buffer.stop) == (chunk.start, chunk.stop):
                self.write_chunk(chunk.file, buffer.data)
            else:
                (self.fragment_directory / f"{buffer.start}-{buffer.stop}").write_bytes(buffer.data)

    def write_chunk(self, file: str, data: bytearray) -> None:
        data += bytes(self.buffer_bytes - len(data))  # Edge chunks have the full size too.
        (self.output / file).write_bytes(data)

    def iter_unmerged_chunks(self) -> Iterator[tuple[Chunk, list[_Fragment]]]:
        """Yield each chunk that the output lacks, with its fragments in order."""
        for thread_id in list(self._buffers):  # rows that were written outside a task
            self._upload_buffer(thread_id)
        fragments = defaultdict[int, list[_Fragment]](list)
        for name, info in self.fragment_directory.list_objects().items():
            path = self.fragment_directory.parent / name
            start, stop = map(int, path.name.split("-"))
            if info.size == (stop - start) * self.dtype.itemsize:
                chunk_start = self.chunking.find_chunk(start).start
                fragments[chunk_start].append(_Fragment(start, stop, path))
        uploaded = self.output.list_objects()
        for chunk in self.chunking.iter_chunks():
            chunk_info = uploaded.get(f"{self.output.name}/{chunk.file}")
            if not chunk_info or chunk_info.size != self.buffer_bytes:
                yield chunk, sorted(fragments[chunk.start], key=lambda fragment: fragment[:2])

    def merge_fragments(self, chunk: Chunk, fragments: list[_Fragment]) -> bytearray | None:
        """Return the bytes of `chunk`, or None if some are missing. Retried tasks may overlap."""
        data, index = bytearray(), chunk.start
        for start, stop, path in fragments:
            if start <= index < stop:
                data += memoryview(path.read_bytes())[(index - start) * self.dtype.itemsize :]
                index = stop
        return data if index == chunk.stop else None


def require_temporary_space(output: OutputPath, writer: Writer, value_bytes: int) -> None:
    """Raise StorageError if `output` must be assembled locally, and TMPDIR is too small."""
    if isinstance(output, Path) or writer.has_chunk_files:
        return
    required_bytes = 2 * value_bytes if writer.layout is OutputLayout.TABLE else value_bytes
    with translate_write_errors(directory := get_temporary_directory()):
        free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise StorageError(
            f"{output} is assembled in {directory} before it is uploaded. That requires "
            f"{format_bytes(required_bytes)}, and {format_bytes(free_bytes)} is free. "
            "Write a .zarr, or set TMPDIR to a disk with enough space."
        )


class ObjectStagedOutput(StagedOutput):
    """Rows in the store. `finalize` creates the metadata and labels locally, for upload."""

    def __init__(
        self,
        workspace: ObjectWorkspace,
        identity: str,
        file_name: str,
        writer: Writer,
        contents: OutputContents,
    ) -> None:
        self._workspace, self._file_name = workspace, file_name
        self._writer, self._contents = writer, contents
        self._chunk_bytes = min(get_tuning().zarr_chunk_bytes, get_tuning().object_chunk_bytes)
        self._prefix = prefix = workspace.open_staging_prefix(f"{identity}-{self._chunk_bytes}")
        self._row_writers = {
            name: ObjectRowWriter(
                prefix / "fragments" / str(index),
                prefix / READY / file_name,
                spec.dtype,
                writer.get_chunking(name, contents, self._chunk_bytes),
            )
            for index, (name, spec) in enumerate(contents.arrays.items())
        }
        require_temporary_space(workspace.output, writer, contents.array_bytes)
        if not (staging_id := (prefix / STAGING_ID_FILE).read_if_exists()):
            prefix.remove_tree()
            (prefix / STAGING_ID_FILE).write_bytes(staging_id := uuid.uuid4().hex.encode())
        self.staging_id = staging_id.decode()

    def get_row_writer(self, name: str) -> ObjectRowWriter:
        return self._row_writers[name]

    def _merge_array(self, name: str, local_path: Path) -> None:
        remote = self._row_writers[name]
        local = self._writer.get_row_writer(local_path, name, self._contents)

        def merge_chunk(item: tuple[Chunk, list[_Fragment]]) -> None:
            chunk, fragments = item
            if (data := remote.merge_fragments(chunk, fragments)) is None:
                (self._prefix / STAGING_ID_FILE).unlink()
                raise StorageError(
                    f"Some rows for {self._workspace.output} were removed from the store before it "
                    "was complete. Run the job again."
                )
            if chunk.file:
                remote.write_chunk(chunk.file, data)
            else:
                local.write_rows(chunk.start, np.frombuffer(data, remote.dtype))

        chunks = remote.iter_unmerged_chunks()
        self._prefix.files.map_requests(merge_chunk, chunks, MAX_CONCURRENT_TRANSFERS)

    def finalize(self) -> Path:
        local_path = self._workspace.create_local_directory() / self._file_name
        with (
            translate_write_errors(local_path),
            override_tuning(zarr_chunk_bytes=self._chunk_bytes),
        ):
            self._writer.create_output(local_path, self._contents)
            for name in self._row_writers:
                self._merge_array(name, local_path)
            return self._writer.finalize(local_path, self._contents).parent
