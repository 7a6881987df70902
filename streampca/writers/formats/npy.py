"""NumPy .npy outputs: one unlabeled array, followed by the record as a second array."""

import json
import math
from pathlib import Path

import numpy as np

from streampca.readers.formats.npy import read_header
from streampca.writers.additions import Inventory
from streampca.writers.base import FileRowWriter, OutputContents, OutputLayout, Writer
from streampca.writers.object_paths import OutputPath


class _NpyWriter(Writer):
    layout = OutputLayout.SINGLE_ARRAY

    def create_output(self, path: Path, contents: OutputContents) -> None:
        (spec,) = contents.arrays.values()
        np.lib.format.open_memmap(path, "w+", spec.dtype, spec.shape)
        with path.open("ab") as file:
            np.save(file, np.array(json.dumps(contents.record).encode()))

    def get_row_writer(self, path: Path, name: str, contents: OutputContents) -> FileRowWriter:
        offset = np.lib.format.open_memmap(path, "r").offset
        return FileRowWriter(str(path), contents.arrays[name].dtype, offset)

    def read_inventory(self, path: OutputPath) -> Inventory:
        """The record follows the values, so a resized array has no readable record."""
        with path.open("rb") as file:
            header = read_header(file, str(path))
            file.seek(header.offset + math.prod(header.shape) * header.dtype.itemsize)
            inventory = Inventory(json.loads(np.load(file).item()))
            if extra_bytes := path.stat().st_size - file.tell():
                inventory.additions.append(f"{extra_bytes:,} more bytes at its end")
        return inventory


WRITER = _NpyWriter()
