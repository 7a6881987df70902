"""Zarr outputs, in format 2 with xarray's conventions, which every Zarr reader opens."""

import itertools
import json
import math
import os
import re
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from streampca.basics import Array, ceil_div
from streampca.readers.labels.batches import TEXT
from streampca.readers.stored_batches import choose_text_chunk_length
from streampca.tuning import get_tuning
from streampca.writers.additions import (
    RECORD,
    RECORD_READ_ERRORS,
    Inventory,
    StoredArray,
    is_system_file,
)
from streampca.writers.base import (
    ArraySpec,
    Chunk,
    Chunking,
    FileRowWriter,
    OutputContents,
    Record,
    Writer,
)
from streampca.writers.object_paths import OutputPath

_GROUP_FILES = (".zattrs", ".zgroup", ".zmetadata")
_ARRAY_FILES = (".zarray", ".zattrs")
_encode_length = struct.Struct("<I").pack
_encode_json = partial(json.dumps, default=lambda value: value.tolist())  # for NumPy attributes


def _choose_chunks(spec: ArraySpec, max_values: int | None = None) -> tuple[int, tuple[int, ...]]:
    """Return the split axis and the shape of C-contiguous chunks of at most `max_values`."""
    shape, max_values = (
        spec.shape,
        max_values or get_tuning().zarr_chunk_bytes // spec.dtype.itemsize,
    )
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= max_values)
    chunk_count = ceil_div(shape[axis], max_values // math.prod(shape[axis + 1 :]))
    return axis, (*[1] * axis, ceil_div(shape[axis], chunk_count), *shape[axis + 1 :])


@dataclass(frozen=True, kw_only=True)
class _ChunkFileWriter(FileRowWriter):
    """Writes into uncompressed chunk files in place, so that several tasks can share a chunk."""

    shape: tuple[int, ...]
    split_axis: int
    chunks: tuple[int, ...]

    @classmethod
    def from_spec(
        cls, path: str, spec: ArraySpec, max_values: int | None = None
    ) -> _ChunkFileWriter:
        axis, chunks = _choose_chunks(spec, max_values)
        return cls(path, spec.dtype, shape=spec.shape, split_axis=axis, chunks=chunks)

    def iter_extents(self, start: int, stop: int) -> Iterator[tuple[str, int, int]]:
        axis, shape = self.split_axis, self.shape
        inner_size, chunk_size = math.prod(shape[axis:]), math.prod(self.chunks)
        while start < stop:
            outer_index, inner_index = divmod(start, inner_size)
            chunk_index, offset = divmod(inner_index, chunk_size)
            key = [*np.unravel_index(outer_index, shape[:axis]), chunk_index]
            name = ".".join(map(str, key + [0] * (len(shape) - axis - 1)))
            count = min(stop - start, chunk_size - offset, inner_size - inner_index)
            yield os.path.join(self.path, name), offset * self.dtype.itemsize, count
            start += count

    def open_file(self, path: str) -> int:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        try:  # Edge chunks have the full size too.
            os.ftruncate(descriptor, math.prod(self.chunks) * self.dtype.itemsize)
        except OSError:
            os.close(descriptor)
            raise
        return descriptor


@dataclass(frozen=True)
class _ZarrChunking(Chunking):
    files: _ChunkFileWriter

    def find_chunk(self, index: int) -> Chunk:
        file, offset, count = next(self.files.iter_extents(index, self.value_count))
        return Chunk(index - offset // self.files.dtype.itemsize, index + count, file)


class _MetadataWriter:
    """Writes a group's metadata. For 12 arrays it takes 2 ms, where zarr-python takes 47 ms."""

    def __init__(self, path: Path, attrs: Mapping[str, object]) -> None:
        self._path, self._documents = path, dict[str, object]()
        path.mkdir(parents=True)
        self._write_document(".zgroup", {"zarr_format": 2})
        self._write_document(".zattrs", dict(attrs))

    def _write_document(self, name: str, document: Mapping[str, object]) -> None:
        self._documents[name] = document
        (self._path / name).write_text(_encode_json(document, indent=2))

    def add_array(
        self, name: str, spec: ArraySpec, attrs: Mapping[str, object], max_values: int | None = None
    ) -> None:
        """Declare the array `name`. Text is stored as variable-length strings."""
        is_text = spec.dtype == TEXT
        document = {
            "shape": spec.shape,
            "chunks": _choose_chunks(spec, max_values)[1] if spec.shape else (),
            "dtype": "|O" if is_text else spec.dtype.str,
            "fill_value": None,
            "order": "C",
            "filters": [{"id": "vlen-utf8"}] if is_text else None,
            "dimension_separator": ".",
            "compressor": None,
            "zarr_format": 2,
        }
        (self._path / name).mkdir()
        self._write_document(f"{name}/.zarray", document)
        self._write_document(f"{name}/.zattrs", {"_ARRAY_DIMENSIONS": spec.dims, **attrs})

    def write_consolidated(self) -> None:
        document = {"metadata": self._documents, "zarr_consolidated_format": 1}
        (self._path / ".zmetadata").write_text(_encode_json(document))


def _write_text_chunks(
    path: Path, spec: ArraySpec, batches: Iterator[Array], max_values: int
) -> None:
    """Write `vlen-utf8` chunks. Importing zarr-python would take longer than a small fit."""
    files = _ChunkFileWriter.from_spec(
        str(path), spec._replace(shape=spec.shape or (1,)), max_values
    )
    chunk_size, texts = math.prod(files.chunks), itertools.chain.from_iterable(batches)
    for chunk_path, _, count in files.iter_extents(0, math.prod(spec.shape)):
        padded = itertools.chain(itertools.islice(texts, count), [""] * (chunk_size - count))
        with open(chunk_path, "wb") as file:
            file.write(_encode_length(chunk_size))
            file.writelines(_encode_length(len(each)) + each for each in map(str.encode, padded))


def _write_labels(
    path: Path, metadata: _MetadataWriter, name: str, contents: OutputContents
) -> None:
    (spec, batches), attrs = contents.read_labels(name), contents.labels[name].attrs
    if spec.dtype == TEXT:  # A text chunk is encoded whole, so the labels are measured first.
        metadata.add_array(name, spec, attrs, max_values := choose_text_chunk_length(batches))
        _write_text_chunks(path / name, *contents.read_labels(name), max_values)
        return
    metadata.add_array(name, spec, attrs)
    if not spec.shape:
        (path / name / "0").write_bytes(next(batches).tobytes())
        return
    row_writer, start = _ChunkFileWriter.from_spec(str(path / name), spec), 0
    for batch in batches:
        row_writer.write_rows(start, batch)
        start += len(batch)


def _is_chunk_name(name: str, array: StoredArray) -> bool:
    if not array.shape:
        return name == "0"
    if not re.fullmatch(r"(0|[1-9][0-9]*)(\.(0|[1-9][0-9]*))*", name):
        return False
    indices = list(map(int, name.split(".")))
    return len(indices) == len(array.shape) and all(
        index * chunk < size
        for index, chunk, size in zip(indices, array.chunks, array.shape, strict=True)
    )


def _read_json(path: OutputPath) -> Any:
    return json.loads(path.read_bytes())


def _read_array_metadata(directory: OutputPath) -> StoredArray | None:
    """Return the array in `directory`, or None if its metadata is unreadable."""
    try:
        document = _read_json(directory / ".zarray")
        attrs = _read_json(directory / ".zattrs") if (directory / ".zattrs").exists() else {}
        return StoredArray(tuple(document["shape"]), list(attrs), tuple(document["chunks"]))
    except RECORD_READ_ERRORS:
        return None


class _ZarrWriter(Writer):
    has_chunk_files = True

    def create_output(self, path: Path, contents: OutputContents) -> None:
        metadata = _MetadataWriter(path, contents.root_attrs)
        for name, spec in contents.arrays.items():
            metadata.add_array(name, spec, contents.get_array_attrs(name))
        for name in contents.labels:
            _write_labels(path, metadata, name, contents)
        metadata.write_consolidated()

    def get_row_writer(self, path: Path, name: str, contents: OutputContents) -> FileRowWriter:
        return _ChunkFileWriter.from_spec(str(path / name), contents.arrays[name])

    def get_chunking(self, name: str, contents: OutputContents, max_bytes: int) -> Chunking:
        spec = contents.arrays[name]
        files = _ChunkFileWriter.from_spec(name, spec, max_bytes // spec.dtype.itemsize)
        return _ZarrChunking(math.prod(spec.shape), math.prod(files.chunks), files)

    def read_record(self, path: OutputPath) -> Record:
        return dict(json.loads(_read_json(path / ".zattrs")[RECORD]))

    def read_inventory(self, path: OutputPath) -> Inventory:
        inventory = Inventory(self.read_record(path), list(_read_json(path / ".zattrs")))
        for child in path.iterdir():
            if child.name in _GROUP_FILES or is_system_file(child):
                continue
            is_listed = child.name in inventory.record["arrays"]
            if (array := _read_array_metadata(child) if is_listed else None) is None:
                inventory.additions.append(child.name)
                continue
            inventory.arrays[child.name] = array
            for entry in child.iterdir():
                is_expected = entry.name in _ARRAY_FILES or _is_chunk_name(entry.name, array)
                if not (is_expected and entry.info.is_file()) and not is_system_file(entry):
                    inventory.additions.append(f"{child.name}/{entry.name}")
        inventory.additions.sort()
        return inventory


WRITER = _ZarrWriter()
