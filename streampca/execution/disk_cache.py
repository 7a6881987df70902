"""The disk tier of the panel cache: items in a temporary file, which each hit maps into memory."""

import itertools
import pickle
from typing import Any, NamedTuple

from streampca.readers.filesystems.cache_file import CacheFile

_ALIGNMENT = 64  # the kernels expect arrays that start on a cache line


class DiskItem(NamedTuple):
    """A pickled item in `file`."""

    file: CacheFile
    offset: int
    extents: list[tuple[int, int]]
    """The start and stop of each array and then of the pickle, from `offset`."""

    def load(self) -> Any:
        """Return the item, with its arrays mapped and not copied."""
        data = self.file.map(self.offset, self.extents[-1][1])
        *buffers, pickled = (data[start:stop] for start, stop in self.extents)
        return pickle.loads(pickled, buffers=buffers)


def write_item(file: CacheFile, directory: str, item: object) -> DiskItem | None:
    """Write `item` to `file` in `directory`. Return None if there is no space for it."""
    buffers: list[memoryview] = []

    def collect_buffer(buffer: pickle.PickleBuffer) -> bool:
        if is_nonempty := buffer.raw().nbytes > 0:
            buffers.append(buffer.raw())
        return not is_nonempty  # True keeps it in the pickle

    pickled = pickle.dumps(item, protocol=5, buffer_callback=collect_buffer)
    buffers.append(memoryview(pickled))
    padded_sizes = (buffer.nbytes + -buffer.nbytes % _ALIGNMENT for buffer in buffers)
    *starts, size = itertools.accumulate(padded_sizes, initial=0)
    pairs = list(zip(starts, buffers, strict=True))
    if (offset := file.append(directory, size, pairs)) is None:
        return None
    return DiskItem(file, offset, [(start, start + each.nbytes) for start, each in pairs])
