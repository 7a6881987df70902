"""Keep a source's decoded blocks in a temporary file, for passes that prepare different panels."""

import bisect
import threading
from typing import NamedTuple

from streampca.basics import (
    COLUMNS,
    ROWS,
    Array,
    BufferPool,
    Matrix,
    get_length,
    intersect_ranges,
    shift_range,
    split_range,
)
from streampca.blocks import entries
from streampca.blocks.block import Block
from streampca.execution.disk_cache import DiskItem, write_item
from streampca.process_local import ProcessLocal
from streampca.readers.filesystems.cache_file import CacheFile
from streampca.readers.source import Source, orient_pair
from streampca.tuning import MIB, get_tuning

_MAX_BLOCK_COUNT = 8192  # for each axis; each takes up to 1 kB of memory
_MAX_MAPPED_BYTES = 2 * MIB  # mapped pages count as resident


class _CachedBlock(NamedTuple):
    index_range: slice
    item: DiskItem
    is_column_major: bool

    def copy_region(self, rows: slice, columns: slice, out: Array) -> None:
        """Copy a region of its dense values into `out`, with a new mapping for each band."""
        major, minor = (columns, rows) if self.is_column_major else (rows, columns)
        target = out.T if self.is_column_major else out
        vector_bytes = self.item.load().shape[not self.is_column_major] * out.itemsize
        for band in split_range(len(target), _MAX_MAPPED_BYTES // vector_bytes):
            values = self.item.load().T if self.is_column_major else self.item.load()
            target[band] = values[shift_range(band, major.start), minor]


class BlockCache(ProcessLocal):
    """The blocks that one process has decoded. It serves any region that they cover."""

    def __init__(self) -> None:
        super().__init__()
        self.file, self._lock = CacheFile(), threading.Lock()
        self._blocks: dict[int, list[_CachedBlock]] = {ROWS: [], COLUMNS: []}
        """By streamed axis. None contains another, so both starts and stops are sorted."""

    def close(self) -> None:
        self.file.close()

    def _count_starts_before(self, axis: int, index: int) -> int:
        return bisect.bisect_left(self._blocks[axis], index, key=lambda b: b.index_range.start)

    def add(self, block: Block, directory: str) -> None:
        """Write a raw `block` that `read` did not find to the file in `directory`, if it fits."""
        values, index_range, blocks = block.values, block.index_range, self._blocks[block.axis]
        is_dense = entries.is_dense(values)
        is_supported = (
            values.flags.forc if is_dense else entries.get_major_axis(values) == block.axis
        )
        if not is_supported or len(blocks) >= _MAX_BLOCK_COUNT or self.file.is_full:
            return
        if item := write_item(self.file, directory, values):
            cached = _CachedBlock(index_range, item, is_dense and entries.is_column_major(values))
            with self._lock:
                first = self._count_starts_before(block.axis, index_range.start)
                last = bisect.bisect(blocks, index_range.stop, key=lambda b: b.index_range.stop)
                blocks[first:last] = [cached]

    def find_blocks(self, axis: int, index_range: slice) -> list[_CachedBlock]:
        """Return the blocks along `axis` that cover `index_range`, or [] if any part is absent."""
        blocks, position = [], index_range.start
        with self._lock:
            while position < index_range.stop:
                index = self._count_starts_before(axis, position + 1) - 1
                if index < 0 or (block := self._blocks[axis][index]).index_range.stop <= position:
                    return []
                blocks.append(block)
                position = block.index_range.stop
        return blocks

    def read(
        self, source: Source, axis: int, index_range: slice, buffer_pool: BufferPool
    ) -> Matrix | None:
        """Return the block of `source` at `index_range` of `axis`, or None if it is not cached."""
        region = source.get_block_slices(axis, index_range)
        shape = source.get_block_shape(axis, get_length(index_range))
        blocks = self.find_blocks(axis, index_range)
        if not blocks and not source.sparse:  # a little of every block along the other axis
            blocks = self.find_blocks(axis := 1 - axis, region[axis])
            seconds = shape[axis] * get_tuning().cache_run_seconds
            blocks = blocks if blocks and seconds < source.estimate_read_seconds(shape) else []
        if not blocks:
            return None
        overlaps, remaining = [], region[axis]
        for block in blocks:
            overlaps.append((block, overlap := intersect_ranges(block.index_range, remaining)))
            remaining = slice(overlap.stop, remaining.stop)
        if source.sparse:
            import scipy.sparse

            matrices = [
                entries.slice_vectors(b.item.load(), axis, shift_range(each, -b.index_range.start))
                for b, each in overlaps
            ]
            return (scipy.sparse.vstack if axis == ROWS else scipy.sparse.hstack)(matrices)
        fortran = any(block.is_column_major for block in blocks)
        out = buffer_pool.get_array("block", shape, blocks[0].item.load().dtype, fortran=fortran)
        for block, overlap in overlaps:
            within_block = shift_range(overlap, -block.index_range.start)
            within_out = orient_pair(axis, shift_range(overlap, -region[axis].start), slice(None))
            block.copy_region(*orient_pair(axis, within_block, region[1 - axis]), out[within_out])
        return out
