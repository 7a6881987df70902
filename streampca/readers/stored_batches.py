"""Read and write batches of labels, in arrays that support slicing."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from streampca.basics import Array, ceil_div, get_length
from streampca.readers.array_source import split_into_regions
from streampca.readers.arrays.base import Region
from streampca.readers.labels.batches import (
    BATCH_BYTES,
    TEXT,
    estimate_batch_length,
    rebatch,
    split_batches,
)
from streampca.tuning import get_tuning

if TYPE_CHECKING:
    import h5py

_STRING_OVERHEAD_BYTES = 64
# The size of a variable-length string is unknown until it is read, and later ones can be longer.
_MAX_STRINGS_PER_READ = 4096


def read_batches(
    shape: Sequence[int], read: Callable[[Region], ArrayLike], chunk_length: int = 1
) -> Iterator[Array]:
    """Yield an array's values in batches. The size of each read is estimated from the previous.

    `chunk_length` is the storage chunk's length along the first axis. Reads end on its multiples,
    so that no chunk is decoded twice.
    """
    total_count, start, label_count = math.prod(shape), 0, get_tuning().sampled_label_count
    step = chunk_length * math.prod(shape[1:]) if chunk_length > 1 else 1
    while start < total_count:
        stop = min(total_count, start + ceil_div(label_count, step) * step)
        for region in split_into_regions(shape, slice(start, stop)):
            values = np.asarray(read(region)).reshape(-1)
            label_count = estimate_batch_length(values)
            if values.dtype.kind in "OT":
                label_count = min(label_count, _MAX_STRINGS_PER_READ)
            yield from split_batches(values)
            del values  # it may be a large chunk, which should not overlap with the next
        start = stop


def _measure_text_bytes(texts: Array) -> Array:
    """Return each string's approximate size. A non-ASCII character is undercounted by up to 4×."""
    return np.fromiter(map(len, texts), np.int64, len(texts)) + _STRING_OVERHEAD_BYTES


def split_by_bytes(batches: Iterable[Array]) -> Iterator[Array]:
    """Split batches of text so that each has at most BATCH_BYTES after its first label.

    A reader sizes its batches from a sample of the labels, which can miss the long ones. Writers
    copy a whole batch, so they measure every label.
    """
    for batch in batches:
        if batch.dtype != TEXT:
            yield batch
            continue
        batch_indices = np.cumsum(_measure_text_bytes(batch)) // BATCH_BYTES
        yield from np.split(batch, np.flatnonzero(np.diff(batch_indices)) + 1)


def choose_text_chunk_length(text_batches: Iterable[Array]) -> int:
    """Return a label count for which every regular chunk has at most about BATCH_BYTES.

    Unaligned chunks can have twice that, and a chunk holds at least one label of any size.
    """
    chunk_length = get_tuning().max_batch_label_count
    for sizes in rebatch(map(_measure_text_bytes, text_batches), chunk_length):
        while chunk_length > 1:
            chunk_bytes = np.add.reduceat(sizes, np.arange(0, len(sizes), chunk_length))
            if chunk_bytes.max() <= BATCH_BYTES:
                break
            chunk_length //= 2
    return chunk_length


def write_batches(array: h5py.Dataset, batches: Iterable[Array]) -> None:
    """Write `batches` to `array`, in C order."""
    start = 0
    for batch in batches:
        for region in split_into_regions(array.shape, slice(start, start + len(batch))):
            extent = [get_length(index_range) for index_range in region]
            label_count = math.prod(extent)
            array[region] = batch[:label_count].reshape(extent)
            start, batch = start + label_count, batch[label_count:]
