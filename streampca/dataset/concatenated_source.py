"""Several sources as one matrix, concatenated along either axis."""

import bisect
import functools
import hashlib
import itertools
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from streampca.basics import (
    ROWS,
    Array,
    BufferPool,
    Matrix,
    ceil_div,
    get_length,
    intersect_ranges,
    shift_range,
)
from streampca.errors import InputError
from streampca.readers.arrays.lazy import build_optimized_graph
from streampca.readers.source import DenseSource, Shape, Source, orient_pair

_SOURCE_SECONDS = 3e-5
_MAX_REPRESENTATIVE_COUNT = 8

type _BlockIndex = tuple[slice, slice]


class ConcatenatedSource(DenseSource):
    """`sources` one after another along `axis`. They must be all dense or all sparse."""

    def __init__(self, sources: Sequence[Source], axis: int) -> None:
        first = sources[0]
        if other := next((source for source in sources if source.sparse != first.sparse), None):
            raise InputError(
                f"{first.source_name} and {other.source_name} cannot be stacked: one is sparse and "
                "the other dense. Store them in the same way."
            )
        self.sources, self.axis = sources, axis
        self._offsets = [0, *itertools.accumulate(source.shape[axis] for source in sources)]
        self.source_name = f"{first.source_name} (and {len(sources) - 1} more)"
        self.shape = orient_pair(axis, self._offsets[-1], first.shape[1 - axis])
        self.dtype = np.result_type(*{source.dtype for source in sources})
        self.stored_dtype = np.result_type(*{source.stored_dtype for source in sources})
        self.has_dosages = all(source.has_dosages for source in sources)
        self.has_codes = all(source.has_codes for source in sources)
        self.depth = 1 + max(source.depth for source in sources)
        self.fortran = all(getattr(source, "fortran", False) for source in sources)
        self.locations = [location for source in sources for location in source.locations]
        self.content = [source.content for source in sources if source.content is not None] or None
        if any(selections := [source.selection for source in sources]):
            self.selection = hashlib.sha256(repr(selections).encode()).hexdigest()
            self.view_region = None if axis == ROWS else first.view_region
        if first.sparse:
            self.stored_values = sum(source.stored_values or 0 for source in sources)
        if any(source.graph for source in sources):
            self.graph = functools.cache(functools.partial(build_optimized_graph, self.content))
        # Planning uses the largest source of each layout, since there may be thousands.
        by_layout = {
            (type(each), each.dtype, each.get_chunk_length(0), each.get_chunk_length(1)): each
            for each in sorted(sources, key=lambda each: (each.density, each.shape[axis]))
        }
        self._representatives = list(by_layout.values())[-_MAX_REPRESENTATIVE_COUNT:]

    def _split_block(
        self, rows: slice, columns: slice
    ) -> Iterator[tuple[Source, _BlockIndex, _BlockIndex]]:
        """Yield each source that a block overlaps, with the overlap's index in each of the two."""
        along, across = orient_pair(self.axis, rows, columns)
        first = bisect.bisect_right(self._offsets, along.start) - 1
        for index in range(first, bisect.bisect_left(self._offsets, along.stop)):
            shared = intersect_ranges(along, slice(*self._offsets[index : index + 2]))
            if get_length(shared):
                yield (
                    self.sources[index],
                    orient_pair(self.axis, shift_range(shared, -self._offsets[index]), across),
                    orient_pair(self.axis, shift_range(shared, -along.start), slice(None)),
                )

    def _get_view(self, rows: slice, columns: slice, buffer_pool: BufferPool) -> Array | None:
        match list(self._split_block(rows, columns)):
            case [(DenseSource() as source, index, _)] if source.dtype == self.dtype:
                return source.get_view(*index, buffer_pool)
        return None

    def read(self, rows: slice, columns: slice, buffer_pool: BufferPool) -> Matrix:
        if not self.sparse:
            if (view := self._get_view(rows, columns, buffer_pool)) is not None:
                return view
            shape, buffer_name = (
                (get_length(rows), get_length(columns)),
                ("concatenated", self.depth),
            )
            out = buffer_pool.get_array(buffer_name, shape, self.dtype, fortran=self.fortran)
            self.read_into(rows, columns, out, buffer_pool)
            return out
        import scipy.sparse

        blocks = [
            source.read(*index, buffer_pool).astype(self.dtype, copy=True)
            for source, index, _ in self._split_block(rows, columns)
        ]
        stack = scipy.sparse.vstack if self.axis == ROWS else scipy.sparse.hstack
        return blocks[0] if len(blocks) == 1 else stack(blocks, format="csr")

    def read_codes(self, rows: slice, columns: slice, buffer_pool: BufferPool) -> Array:
        out = np.zeros((ceil_div(get_length(columns), 4), get_length(rows)), np.uint8)
        for source, index, (target_rows, target_columns) in self._split_block(rows, columns):
            codes = source.read_codes(*index, buffer_pool)
            group, position = divmod(target_columns.start or 0, 4)
            target = out[group:, target_rows][: len(codes) + 1]
            target[: len(codes)] |= codes * 4**position  # it is faster than a shift
            if position:  # the codes that overflow belong to the next group
                target[1:] |= codes[: len(target) - 1] >> 8 - 2 * position
        return out

    def read_into(self, rows: slice, columns: slice, out: Array, buffer_pool: BufferPool) -> None:
        for source, index, target in self._split_block(rows, columns):
            if isinstance(source, DenseSource):
                source.read_into(*index, out[target], buffer_pool)
            else:
                out[target] = source.read(*index, buffer_pool)

    def prefetch(self, rows: slice, columns: slice, buffer_pool: BufferPool) -> None:
        for source, index, _ in self._split_block(rows, columns):
            source.prefetch(*index, buffer_pool)

    def list_graph_keys(self, rows: slice, columns: slice) -> list[Hashable]:
        blocks = self._split_block(rows, columns)
        return [key for source, index, _ in blocks for key in source.list_graph_keys(*index)]

    def _split_extent(self, extent: Shape) -> Iterator[tuple[Source, Shape, int]]:
        """Yield each representative, a block's extent in it, and how many like it a block spans."""
        along, across = orient_pair(self.axis, *extent)
        for source in self._representatives:
            size = max(1, min(along, source.shape[self.axis]))
            count = min(len(self.sources), ceil_div(along, size))
            yield source, orient_pair(self.axis, size, across), count

    def estimate_read_seconds(self, extent: Shape) -> float:
        return max(
            count * (_SOURCE_SECONDS + source.estimate_read_seconds(member_extent))
            for source, member_extent, count in self._split_extent(extent)
        )

    def estimate_buffer_bytes(self, extent: Shape) -> int:
        holds_all = any(location.files.remote for location in self.locations[:1]) or self.graph
        read_bytes = 0
        for source, member_extent, count in self._split_extent(extent):
            size = source.estimate_buffer_bytes(member_extent) * (count if holds_all else 1)
            if not (self.sparse or isinstance(source, DenseSource)):  # its block is copied
                size += source.estimate_block_bytes(member_extent)
            read_bytes = max(read_bytes, size)
        return read_bytes + (2 * self.estimate_block_bytes(extent) if self.sparse else 0)

    def bound_value_count(self, extent: Shape) -> int:
        if not self.sparse:
            return super().bound_value_count(extent)
        if self.axis == ROWS:
            blocks = self._split_extent(extent)
            bound = max(
                each.bound_value_count(shape) * (count + 1) for each, shape, count in blocks
            )
        else:  # any source may hold the longest rows
            rows, columns = extent
            bound = sum(s.bound_value_count((rows, min(columns, s.shape[1]))) for s in self.sources)
        return min(bound, super().bound_value_count(extent), self.stored_values or 0)

    def get_chunk_length(self, axis: int) -> int:
        return max(source.get_chunk_length(axis) for source in self._representatives)

    def get_sequential_length(self, axis: int) -> int:
        return max(source.get_sequential_length(axis) for source in self._representatives)

    def find_chunk_start(self, axis: int, position: int) -> int:
        if axis != self.axis:
            return self.sources[0].find_chunk_start(axis, position)
        index = min(bisect.bisect_right(self._offsets, position), len(self.sources)) - 1
        offset = self._offsets[index]
        return offset + self.sources[index].find_chunk_start(axis, position - offset)
