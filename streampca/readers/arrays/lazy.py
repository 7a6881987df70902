"""Readers of dask arrays. The engine computes their chunks in its own graph."""

import bisect
import functools
import itertools
import math
import uuid
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from streampca.basics import Array, BufferPool, Matrix, view_read_only
from streampca.readers.arrays.base import (
    Extent,
    Reader,
    Region,
    copy_values,
    count_overlapped_chunks,
    promote_for_nan,
)
from streampca.readers.arrays.chunked import ChunkIntersection, intersect_chunks

if TYPE_CHECKING:
    import dask.array as da


def _get_layer_annotations(array: da.Array) -> dict[str, dict[str, Any]]:
    """Return dask's collection annotations for `array` and its ancestors, by layer name."""
    layers = array.dask.layers.items()
    return {
        name: layer.collection_annotations for name, layer in layers if layer.collection_annotations
    }


def _is_sparse(annotations: dict[str, Any]) -> bool:
    return "sparse" in annotations.get("chunk_type", "")


def _list_dask_arrays(content: object) -> list[da.Array]:
    """Return the dask arrays in a source's `content`."""
    import dask.array as da

    if isinstance(content, list):
        return [array for item in content for array in _list_dask_arrays(item)]
    return [content] if isinstance(content, da.Array) else []


def build_optimized_graph(content: object) -> Mapping[Hashable, object]:
    """Return one graph for the dask arrays in `content`, so that shared tasks appear once."""
    from dask._task_spec import convert_legacy_graph
    from dask.highlevelgraph import HighLevelGraph
    from dask.utils import ensure_dict

    arrays = _list_dask_arrays(content)
    merged = HighLevelGraph.merge(*(array.__dask_graph__() for array in arrays))
    tasks = arrays[0].__dask_optimize__(merged, [array.__dask_keys__() for array in arrays])
    # With fusion switched off, tasks may still be tuples.
    return dict(convert_legacy_graph(ensure_dict(tasks)))


def _resolve_chunk_sizes(array: da.Array) -> da.Array:
    """Return `array` with known chunk sizes. dask's `compute_chunk_sizes` may load all of it."""
    import dask.array as da
    from dask.delayed import Delayed
    from dask.task_spec import List, Task, TaskRef

    from streampca.readers.graphs.stages import split_into_stages

    longest_axis = int(np.argmax(array.numblocks))
    partitions: list[list[Hashable]] = [[] for _ in range(array.numblocks[longest_axis])]
    for index in np.ndindex(array.numblocks):
        partitions[index[longest_axis]].append((array.name, *index))
    graph, block_names = split_into_stages(build_optimized_graph(array), partitions)

    def get_size(axis: int, chunk_index: int) -> Any:
        """Return a chunk's size along `axis` if it is known, or else a task that computes it."""
        if not math.isnan(known := array.chunks[axis][chunk_index]):
            return known
        index = (chunk_index if other == axis else 0 for other in range(array.ndim))
        key = (f"streampca-size-{token}", axis, chunk_index)
        graph[key] = Task(key, np.size, TaskRef(block_names[array.name, *index]), axis)
        return TaskRef(key)

    token = uuid.uuid4().hex
    sizes = [
        List(*(get_size(axis, chunk_index) for chunk_index in range(count)))
        for axis, count in enumerate(array.numblocks)
    ]
    name = f"streampca-chunks-{token}"
    graph[name] = Task(name, list, List(*sizes))
    chunks = tuple(map(tuple, Delayed(name, graph).compute()))
    return da.Array(array.dask, array.name, chunks, meta=array)


def get_declared_chunk_bytes(content: object) -> dict[str, int]:
    """Return the size of the largest chunk of each dense array behind `content`, by name."""
    sizes = {
        name: math.prod(annotations["chunksize"]) * annotations["dtype"].itemsize
        for array in _list_dask_arrays(content)
        for name, annotations in _get_layer_annotations(array).items()
        # A broadcast takes no memory of its own.
        if "chunksize" in annotations and not _is_sparse(annotations) and "broadcast_to" not in name
    }
    return {name: size for name, size in sizes.items() if not math.isnan(size)}


def compute_first_sparse_chunk(array: da.Array) -> Matrix:
    """Compute the first chunk of `array` or, if that depends on a reduction, of its input."""
    from dask.delayed import Delayed

    required_keys = set(array.dask.cull({(array.name, 0, 0)}))
    for name, annotations in _get_layer_annotations(array).items():
        if _is_sparse(annotations) and len(annotations["chunks"]) == 2:
            first_column = [(name, row, 0) for row in range(len(annotations["chunks"][0]))]
            if len(first_column) > 1 and required_keys.issuperset(first_column):
                return Delayed(first_column[0], array.dask, layer=name).compute()
    return array.blocks[0, 0].compute()


class LazyReader(Reader):
    def __init__(self, source_name: str, array: da.Array) -> None:
        if any(math.isnan(size) for size in array.shape):
            array = _resolve_chunk_sizes(array)
        largest = [max(1, *sizes) for sizes in array.chunks]
        masked = isinstance(array._meta, np.ma.MaskedArray)
        dtype = promote_for_nan(array.dtype) if masked else array.dtype
        super().__init__(source_name, array.shape, dtype, largest)
        self.content, self._name = array, array.name
        self._chunk_bytes = math.prod(self.chunks) * self.dtype.itemsize
        self._edges = [[0, *itertools.accumulate(sizes)] for sizes in array.chunks]
        self.graph = functools.cache(functools.partial(build_optimized_graph, array))

    def find_chunk_start(self, axis: int, position: int) -> int:
        return self._edges[axis][bisect.bisect_right(self._edges[axis], position) - 1]

    def list_graph_keys(self, region: Region) -> list[Hashable]:
        return [(self._name, *each.chunk) for each in intersect_chunks(region, self._edges)]

    def iterate_chunks(
        self,
        region: Region,
        buffer_pool: BufferPool,
        convert: Callable[[Matrix], Matrix] = np.asanyarray,
    ) -> Iterator[tuple[ChunkIntersection, Matrix]]:
        for intersection in intersect_chunks(region, self._edges):
            chunk = convert(buffer_pool.dask_blocks[self._name, *intersection.chunk])
            yield intersection, chunk[intersection.within_chunk]

    def get_view(self, region: Region, buffer_pool: BufferPool) -> Array | None:
        (_, values), *others = self.iterate_chunks(region, buffer_pool)
        is_plain = type(values) is np.ndarray and values.dtype == self.dtype
        return view_read_only(values) if is_plain and not others else None

    def read_into(self, region: Region, out: Array, buffer_pool: BufferPool) -> None:
        for intersection, values in self.iterate_chunks(region, buffer_pool):
            copy_values(values, out[intersection.within_region], self.source_name)

    def estimate_read_seconds(self, extent: Extent) -> float:
        return count_overlapped_chunks(extent, self.chunks) * (200e-6 + 1e-9 * self._chunk_bytes)

    def estimate_buffer_bytes(self, extent: Extent) -> int:
        # The chunks, and the same amount for their dependencies.
        return 2 * count_overlapped_chunks(extent, self.chunks) * self._chunk_bytes
