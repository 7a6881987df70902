"""Find the file behind a memory map."""

import mmap
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from streampca.basics import Array, get_address
from streampca.readers.filesystems.base import FileVersion, Location
from streampca.readers.filesystems.layout_hashes import record_layout
from streampca.readers.filesystems.local import LocalFiles


class _MappedFiles(LocalFiles):
    """Two views of one file hold different data, so the view's layout is part of its version."""

    def __init__(self, view: object) -> None:
        super().__init__()
        self._view = view

    def iterate_versions(self, path: str) -> Iterator[FileVersion]:
        yield FileVersion("view", self._view)
        yield from super().iterate_versions(path)


def _is_mapped_from(start: int, path: str) -> bool:
    """Return True if address `start` maps the file that is now at `path`. Linux only."""
    with open("/proc/self/maps", errors="surrogateescape") as table:
        for line in table:
            address_range, _, _, _, inode, *name = line.rstrip("\n").split(maxsplit=5)
            low, high = (int(bound, 16) for bound in address_range.split("-"))
            if low <= start < high:
                # An overlay file system shows the inode of the layer below, but the right name.
                return int(inode) == os.stat(path).st_ino or name == [os.path.realpath(path)]
    return False


def find_mapped_file(values: Array) -> tuple[Location, int] | None:
    """Return the file and offset that `values` maps, or None if that file was replaced."""
    owner: Any = values
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    is_mapped = isinstance(owner, np.memmap) and isinstance(owner.base, mmap.mmap)
    if not is_mapped or owner.mode == "c" or not owner.filename:
        return None
    if owner.mode != "r":
        owner.flush()  # writing to a page that is already dirty leaves the file's times alone
    path, offset = (
        os.path.abspath(owner.filename),
        owner.offset + get_address(values) - get_address(owner),
    )
    files = _MappedFiles((offset, values.strides, values.dtype.str))
    try:
        location = record_layout(Location(files, path, path))
        return (location, offset) if _is_mapped_from(get_address(owner), path) else None
    except OSError:
        return None
