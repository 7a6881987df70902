"""Build scores or reconstructions as a dask array, from the tasks that every other pass runs."""

import bisect
import itertools
import math
import uuid
from collections.abc import Callable, Hashable

import dask.array as da
from dask.task_spec import DataNode, Task, TaskRef

from streampca.basics import ROWS, Array, DType, ceil_div, get_length, split_range
from streampca.blocks.observations import Observations, collect_observations
from streampca.dataset.dataset import Dataset
from streampca.dataset.value_locator import ValueLocator
from streampca.errors import StorageError
from streampca.execution.cost import Schedule
from streampca.execution.dask_inputs.shared_graph import list_block_keys_along
from streampca.execution.session import locate_bad_values
from streampca.execution.tasks import (
    Assignment,
    TaskResult,
    fold_ranges,
    list_block_keys,
    list_ranges,
    merge_results,
)
from streampca.preprocessing.job import narrow_source
from streampca.projection.score_passes import WritePass
from streampca.readers.graphs.stages import split_into_stages
from streampca.readers.graphs.structure import Graph, Key
from streampca.readers.source import Source

_MAX_CHUNK_BYTES = 32 << 20
_TARGET_CHUNK_SECONDS = 0.25

type ChunkCallback = Callable[[Observations, int], None]
"""Receives the observations and the sample count of each computed chunk."""


class _InputVersions:
    """The fingerprints that the input files had when the lazy array was created."""

    def __init__(self, dataset: Dataset) -> None:
        self._fingerprints = dataset.fingerprints
        row_counts = (each.source.shape[0] for each in dataset.selected_inputs)
        self._row_stops = list(itertools.accumulate(row_counts))

    def find_changed_input(self, rows: slice, paths_read: set[str]) -> str | None:
        """Return the name of an input of `rows` that has changed, judging by `paths_read`."""
        first = bisect.bisect_right(self._row_stops, rows.start)
        last = bisect.bisect_left(self._row_stops, rows.stop)
        files = itertools.chain.from_iterable(self._fingerprints[first : last + 1])
        return next((f.location.name for f in files if not f.matches_paths(paths_read)), None)


def _enclose_ranges(ranges: Array) -> slice:
    return slice(int(ranges[0, 0]), int(ranges[-1, 1]))


def _fold_and_verify(
    versions: _InputVersions,
    source: Source,
    assignment: Assignment,
    group: slice,
    block_keys: tuple[Hashable, ...],
    *blocks: object,
) -> TaskResult:
    """Fold `assignment.ranges[group]`, and then verify the files, to detect a concurrent change."""
    paths_read: set[str] = set()
    result = fold_ranges(
        source, assignment, group, None, None, block_keys, *blocks, paths_read=paths_read
    )
    index_range = _enclose_ranges(assignment.ranges[group])
    rows, _ = source.get_block_slices(assignment.schedule.axis, index_range)
    if name := versions.find_changed_input(rows, paths_read):
        message = f"{name} has changed since this array was created."
        return TaskResult(error=StorageError(f"{message} Call transform or reconstruct again."))
    return result


def _assemble_chunk(
    write_pass: WritePass,
    locator: ValueLocator,
    callback: ChunkCallback,
    rows: slice,
    dtype: DType,
    result: TaskResult,
) -> Array:
    with locate_bad_values(locator), collect_observations() as observations:
        if result.error:
            raise result.error
        score_pass = write_pass.scores
        sums = result.state.assemble_range(rows, score_pass.width, score_pass.precision.dtype)
        chunk = write_pass.compute_rows(rows.start, sums, dtype)
    callback(observations.merge_disjoint(result.observations), get_length(rows))
    return chunk


def create_lazy_rows(
    dataset: Dataset,
    write_pass: WritePass,
    schedule: Schedule,
    dtype: DType,
    callback: ChunkCallback,
) -> da.Array:
    """Return the output of `write_pass` as a dask array, with a row for each selected sample."""
    score_pass = write_pass.scores
    source = narrow_source(dataset, score_pass.preprocessor)
    assignment = Assignment(score_pass, schedule, list_ranges(source, score_pass, schedule))
    name = (
        f"streampca-{'reconstruct' if write_pass.reconstructs else 'transform'}-{uuid.uuid4().hex}"
    )
    graph: Graph = {}
    block_aliases: dict[Key, Key] = {}
    if source.graph:
        keys_by_chunk = list_block_keys_along(source, schedule.axis)
        graph, block_aliases = split_into_stages(source.graph(), keys_by_chunk)

    def add_constants(**values: object) -> list[TaskRef]:
        """Store each value in the graph once, so that it is not serialized with every task."""
        nodes = {f"{k}-{name}": DataNode(f"{k}-{name}", value) for k, value in values.items()}
        graph.update(nodes)
        return list(map(TaskRef, nodes))

    versions, locator = _InputVersions(dataset), dataset.create_value_locator()
    *input_refs, assignment_ref = add_constants(versions=versions, source=source, ranges=assignment)
    output_refs = add_constants(write_pass=write_pass, locator=locator, callback=callback)

    def create_fold_task(key: str | None, group: slice) -> Task:
        block_keys = list_block_keys(source, schedule.axis, assignment.ranges[group])
        blocks = (TaskRef(block_aliases[block_key]) for block_key in block_keys)
        return Task(key, _fold_and_verify, *input_refs, assignment_ref, group, block_keys, *blocks)

    range_count, samples = len(assignment.ranges), score_pass.preprocessor.samples.selected
    row_bytes = write_pass.width * dtype.itemsize
    if schedule.axis == ROWS:
        chunk_count = math.ceil(schedule.seconds / _TARGET_CHUNK_SECONDS) * schedule.task_count
        group_size = 1 if source.graph else ceil_div(range_count, chunk_count)
        range_bytes = schedule.block_length * schedule.blocks_per_range * row_bytes
        groups = list(split_range(range_count, min(group_size, _MAX_CHUNK_BYTES // range_bytes)))
        chunks = [samples.map_range(_enclose_ranges(assignment.ranges[group])) for group in groups]
        results = [create_fold_task(None, group) for group in groups]
    else:  # every column contributes to every score
        groups = list(split_range(range_count, ceil_div(range_count, schedule.task_count)))
        keys, merge_key = [f"fold-{name}-{group.start}" for group in groups], f"merge-{name}"
        graph |= {k: create_fold_task(k, group) for k, group in zip(keys, groups, strict=True)}
        graph[merge_key] = Task(merge_key, merge_results, assignment_ref, True, *map(TaskRef, keys))
        chunks = list(split_range(samples.size, _MAX_CHUNK_BYTES // row_bytes))
        results = [TaskRef(merge_key)] * len(chunks)
    for index, (rows, result) in enumerate(zip(chunks, results, strict=True)):
        key = name, index, 0
        graph[key] = Task(key, _assemble_chunk, *output_refs, rows, dtype, result)
    return da.Array(graph, name, (tuple(map(get_length, chunks)), (write_pass.width,)), dtype=dtype)
