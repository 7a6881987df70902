"""Read a task's blocks from a source, with prefetching and retries."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace

from streampca.backends.coded.matrix import create_coded_matrix, encode_values
from streampca.basics import (
    ROWS,
    BufferPool,
    Matrix,
    ceil_div,
    get_length,
    shift_range,
    split_range,
)
from streampca.blocks import entries
from streampca.blocks.block import Block
from streampca.blocks.observations import get_observations
from streampca.errors import StorageError
from streampca.execution.block_cache import BlockCache
from streampca.execution.cost import Schedule
from streampca.execution.cost_model import choose_coded_length
from streampca.readers.arrays.base import DOSAGE_OF_CODE
from streampca.readers.filesystems import request_errors
from streampca.readers.source import Source
from streampca.tuning import get_tuning

_DENSE_TO_CODED_RATIO = 36  # a bound on the ratio of their panels' memory for each value
_IDLE_PREFETCH_STRIDE = 16  # after a block that needed no prefetch, as in the page cache


def _read_with_retries(
    source: Source, rows: slice, columns: slice, buffer_pool: BufferPool, *, reads_codes: bool
) -> Matrix:
    """Read a region, and retry after a transient OSError, as on a network file system."""
    delays = list(get_tuning().retry_seconds)
    while True:
        buffer_pool.absent_chunk_count = 0
        try:
            if reads_codes and source.has_codes:
                codes = source.read_codes(rows, columns, buffer_pool)
                return create_coded_matrix(codes, DOSAGE_OF_CODE, get_length(columns))
            values = source.read(rows, columns, buffer_pool)
        except OSError as error:
            if isinstance(error, request_errors.PERMANENT_ERRORS) or not delays:
                reason = "it is no longer there" if isinstance(error, FileNotFoundError) else error
                raise StorageError(
                    f"Reading rows {rows.start} to {rows.stop} of {source.source_name} failed: "
                    f"{reason}"
                ) from None
            time.sleep(delays.pop(0))
        else:
            get_observations().absent_chunk_count += buffer_pool.absent_chunk_count
            return values


def _split_block(block: Block, max_length: int) -> Iterator[Block]:
    """Yield `block` in equal sub-blocks of at most `max_length` along its streamed axis."""
    if (length := get_length(block.index_range)) <= max_length:
        yield block
        return
    for offsets in split_range(length, ceil_div(length, ceil_div(length, max_length))):
        index_range = shift_range(offsets, block.index_range.start)
        rows, columns = (
            (index_range, block.columns) if block.axis == ROWS else (block.rows, index_range)
        )
        yield Block(
            entries.slice_vectors(block.values, block.axis, offsets), block.axis, rows, columns
        )


def read_block(
    source: Source,
    schedule: Schedule,
    index_range: slice,
    buffer_pool: BufferPool,
    cache: BlockCache | None,
    directory: str | None,
) -> Block:
    """Read `index_range` from `cache`, or else from `source`. With a `directory`, cache it then."""
    axis, region = schedule.axis, source.get_block_slices(schedule.axis, index_range)
    if cache and (values := cache.read(source, axis, index_range, buffer_pool)) is not None:
        return Block(values, axis, *region)
    values = _read_with_retries(source, *region, buffer_pool, reads_codes=schedule.reads_codes)
    block = Block(values, axis, *region)
    if cache and directory and not buffer_pool.absent_chunk_count:  # each pass counts those again
        cache.add(block, directory)
    return block


def split_into_panels(schedule: Schedule, block: Block) -> Iterator[Block]:
    """Yield a sub-block of `block` for each panel: coded if it can be."""
    if not (schedule.reads_codes and entries.is_dense(block.values)):
        yield from _split_block(block, schedule.panel_length)
        return
    length, is_coded = schedule.panel_length, schedule.is_coded
    dense_length = ceil_div(length, _DENSE_TO_CODED_RATIO) if is_coded else length
    for sub_block in _split_block(block, choose_coded_length(length, is_coded=is_coded)):
        is_large = is_coded or min(sub_block.values.shape) >= get_tuning().min_coded_length
        if is_large and (coded := encode_values(sub_block.values)):
            yield replace(sub_block, values=coded)
        else:
            yield from _split_block(sub_block, dense_length)


def iter_with_prefetch(
    source: Source,
    schedule: Schedule,
    block_ranges: list[slice],
    buffer_pool: BufferPool,
    cache: BlockCache | None,
) -> Iterator[slice]:
    """Yield each of `block_ranges`, after `source` has started to prefetch those that follow."""
    axis, reads_ahead = schedule.axis, schedule.read_ahead_bytes > 0
    block_bytes = source.estimate_block_bytes(source.get_block_shape(axis, schedule.block_length))
    depth, next_index = 1 + schedule.read_ahead_bytes // block_bytes, 0 if reads_ahead else 1
    for index, block_range in enumerate(block_ranges):
        while next_index <= min(index + depth, len(block_ranges) - 1):
            previous_count = buffer_pool.prefetch_count
            region = source.get_block_slices(axis, block_ranges[next_index])
            if not (cache and cache.find_blocks(axis, block_ranges[next_index])):
                with contextlib.suppress(OSError):  # the read itself will retry or report it
                    source.prefetch(*region, buffer_pool)
            is_idle = buffer_pool.prefetch_count == previous_count and not reads_ahead
            next_index += _IDLE_PREFETCH_STRIDE if is_idle else 1
        yield block_range
