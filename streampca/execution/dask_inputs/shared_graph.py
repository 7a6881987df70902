"""Compute the intermediate results that the blocks of a dask array share only once.

dask releases every value when a graph ends, and each round of a pass is a separate graph. So each
round of `x - x.mean(0)` would read all of `x`. Given the whole pass as one graph, dask would
hold all of `x` until the mean is known. This module therefore caches two kinds of value.

A *shared reduction*, as `readers/graphs/reductions.py` defines it, is cached for the whole job.
Reductions are computed before the first pass, one dependency level at a time. Their inputs are
released, and recomputed when a pass needs them.

Any other value is computed once in a *traversal*, which is one level or one pass, and is cached
until its reference count in that traversal is zero. That covers the halos of `map_overlap`, the
carry of `cumsum` and the slices of a rechunk. An unrecognized reduction thus only costs space.

A traversal takes its order from `task_order.py`, and submits its tasks to dask in *batches*. One
ends when the chunks that it reads and the values that it loads would exceed a round's memory. An
array declares the size of its chunks but a fused task does not, so sizes are also measured at run
time. Cached values stay in memory up to a limit, and spill to disk beyond it. On a cluster they are
futures, which dask recomputes if their worker is lost. A task that exceeds the budget is rejected.

The array's own tasks run unchanged, so their results are bit-identical. The analysis takes time
linear in the size of the graph.
"""

import itertools
import uuid
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dask.task_spec import List, Task, TaskRef
from dask.utils import key_split

from streampca.basics import format_bytes
from streampca.errors import BudgetError
from streampca.execution.cost import Schedule
from streampca.execution.dask_inputs import spill
from streampca.execution.dask_inputs.task_order import PassOrder, ReductionOrder
from streampca.execution.executor import Executor, Merge
from streampca.execution.progress import Progress
from streampca.execution.resources import MB, Resources
from streampca.options import spelling
from streampca.readers.arrays.lazy import get_declared_chunk_bytes
from streampca.readers.graphs.reductions import find_shared_reductions
from streampca.readers.graphs.structure import Graph, Key, TaskGraph
from streampca.readers.source import Source


def list_block_keys_along(source: Source, axis: int) -> list[list[Key]]:
    """Return the dask keys of the blocks of `source`, for each chunk along `axis`."""
    ranges = source.split_range(axis, slice(0, source.shape[axis]), source.get_chunk_length(axis))
    return [source.list_graph_keys(*source.get_block_slices(axis, each)) for each in ranges]


@dataclass(frozen=True)
class _CacheEntry:
    handle: object
    """The result of `spill.store_value` or, on a cluster, its future."""
    size: int
    is_spilled: bool


class _Batch:
    """Tasks that are submitted to dask as one graph."""

    def __init__(self) -> None:
        self.tasks: set[Key] = set()
        self.cached_inputs: set[Key] = set()
        self.roots: list[Key] = []
        """The tasks that depend on no other task of the batch, and so load new data."""
        self.size = 0


class SharedGraph:
    """Runs the rounds of one job over `source`, with the tasks of its dask graph, if it has one."""

    def __init__(self, source: Source, resources: Resources, executor: Executor) -> None:
        self._source, self._resources, self._executor = source, resources, executor
        self._tasks = TaskGraph(source.graph() if source.graph else {})
        self._prepared_axes: set[int] = set()
        self._cache: dict[Key, _CacheEntry] = {}
        self._reductions: set[Key] = set()
        self._root_sizes: dict[str, int] = {}
        """The largest result so far of a root task, by key prefix."""
        self._large_result_sizes: dict[Key, int] = {}
        """The declared size of each result that is larger than the source's own chunks."""
        self._reference_counts = Counter[Key]()
        self._rounds: Iterator[tuple[list[Key], list[Key]]] | None = None
        self._resident_bytes = self._max_resident_bytes = self._max_batch_bytes = 0

    def start_pass(self, schedule: Schedule, rounds: list[list[Key]], progress: Progress) -> None:
        """Compute the missing reductions, and order the pass. `rounds` has each round's blocks."""
        self._rounds = None
        blocks = [key for keys in rounds for key in set(keys) if key in self._tasks.inputs]
        if not blocks or (not self._tasks.reused and len(blocks) == len(set(blocks))):
            return
        self._apply_memory_limits(schedule)
        if schedule.axis not in self._prepared_axes:
            self._compute_shared_reductions(schedule.axis, progress)
            self._prepared_axes.add(schedule.axis)
        self._rounds = zip(self._start_traversal(rounds, PassOrder), rounds, strict=True)

    def compute_round(self, fold_graph: Graph, result_keys: list[str], merge: Merge) -> Any:
        """Run the next round's `fold_graph`, as `Executor.compute`. A dask array has one result."""
        if not self._source.graph:
            return self._executor.compute(fold_graph, result_keys, merge)
        if self._rounds is None:
            blocks = (key for task in fold_graph.values() for key in task.dependencies)
            graph = fold_graph | self._tasks.extract_subgraph(blocks)
            return self._executor.compute(graph, result_keys, merge)
        keys, block_keys = next(self._rounds)
        batch = _Batch()
        for key in keys:
            batch = self._add_to_batch(batch, key, min_root_bytes=0)
        batch.cached_inputs.update(key for key in block_keys if key in self._cache)
        self._reference_counts.subtract(block_keys)
        return self._run_batch(batch, fold_graph, *result_keys)

    def _compute_shared_reductions(self, axis: int, progress: Progress) -> None:
        """Compute the reductions that blocks share along `axis`, and cache those that they use."""
        tasks = self._tasks
        if not self._prepared_axes:
            self._record_large_results()
            # The barrier of a peer-to-peer rechunk only works in a complete graph, so it runs once.
            if outputs := tasks.find_shuffle_outputs():
                self._compute(tasks.extract_subgraph(outputs), {key: key for key in outputs})
                self._reductions.update(outputs)
        keys_by_chunk = list_block_keys_along(self._source, axis)
        for level in find_shared_reductions(tasks, keys_by_chunk, self._cache):
            self._compute_level(level, progress)
        blocks = list(itertools.chain.from_iterable(keys_by_chunk))
        inputs = (tasks.inputs[key] for key in tasks.iterate_depth_first(blocks, self._cache))
        self._reductions &= set(blocks).union(*inputs)
        self._evict_intermediates()

    def _record_large_results(self) -> None:
        """Record the declared large results, and reject one that cannot fit before any read."""
        tasks, chunk_bytes = self._tasks, self._source.estimate_buffer_bytes((1, 1))
        declared_bytes = get_declared_chunk_bytes(self._source.content)
        for key in tasks.inputs:
            size = declared_bytes.get(key[0], 0) if isinstance(key, tuple) else 0
            if size > chunk_bytes:
                self._large_result_sizes[producer := tasks.find_producer(key)] = size
                if tasks.inputs[producer]:  # a task without inputs may only view an existing array
                    self._require_memory(key, size)

    def _apply_memory_limits(self, schedule: Schedule) -> None:
        """Set the memory limits, evict what an interrupted pass left, and spill the excess."""
        block_shape = self._source.get_block_shape(schedule.axis, schedule.block_length)
        block_bytes = self._source.estimate_buffer_bytes(block_shape)
        round_bytes = schedule.task_count * schedule.ranges_per_task * block_bytes
        self._max_resident_bytes = schedule.spare_bytes // 2
        self._max_batch_bytes = round_bytes + schedule.spare_bytes // 2
        self._evict_intermediates()
        for key, entry in list(self._cache.items()):
            if self._resident_bytes > self._max_resident_bytes and not entry.is_spilled:
                self._evict(key)
                alias = f"streampca-load-{uuid.uuid4().hex}"
                self._compute({alias: Task(alias, spill.load_value, entry.handle)}, {key: alias})

    def _compute_level(self, reductions: list[Key], progress: Progress) -> None:
        (keys,) = self._start_traversal([reductions], ReductionOrder)
        # A task may read a chunk and return only its sum, so a root counts as at least one chunk.
        chunk_bytes = self._source.estimate_buffer_bytes((1, 1))
        source_bytes = self._source.estimate_block_bytes(self._source.shape)
        progress.start("Shared reductions", source_bytes)
        batch, is_complete = _Batch(), False
        try:
            for key in keys:
                batch = self._add_to_batch(batch, key, min_root_bytes=chunk_bytes)
                progress.advance(source_bytes / len(keys))
            self._run_batch(batch)
            self._reductions.update(reductions)
            is_complete = True
        finally:
            progress.finish(complete=is_complete)

    def _start_traversal(self, groups: list[list[Key]], order: type[PassOrder]) -> list[list[Key]]:
        """Return the ordered tasks of each of `groups`, and count the references to each key."""
        ordered = order(self._tasks, groups, self._cache).list_tasks_by_group()
        self._reference_counts = Counter(itertools.chain.from_iterable(groups))
        for key in itertools.chain.from_iterable(ordered):
            self._reference_counts.update(self._tasks.inputs[key])
        return ordered

    def _add_to_batch(self, batch: _Batch, key: Key, *, min_root_bytes: int) -> _Batch:
        """Add the task `key` to `batch` and return it. A full batch is run, and replaced, first."""
        inputs = self._tasks.inputs[key]
        cached_inputs = [each for each in inputs if each not in batch.tasks]
        size = sum(self._cache[k].size for k in cached_inputs if k not in batch.cached_inputs)
        self._require_memory(key, size)
        is_root = len(cached_inputs) == len(inputs)
        if is_root:
            # The first task with a key prefix has an unknown size, so it gets its own batch.
            estimate = self._root_sizes.get(key_split(key), self._max_batch_bytes)
            size += estimate if self._tasks.is_indexing(key) else max(estimate, min_root_bytes)
        size = max(size, self._large_result_sizes.get(key, 0))
        if batch.tasks and size and batch.size + size > self._max_batch_bytes:
            self._run_batch(batch)
            return self._add_to_batch(_Batch(), key, min_root_bytes=min_root_bytes)
        batch.tasks.add(key)
        batch.cached_inputs.update(cached_inputs)
        batch.size += size
        if is_root:
            batch.roots.append(key)
        return batch

    def _require_memory(self, key: Key, size: int) -> None:
        """Raise BudgetError unless the task `key` can hold inputs and a result of `size` each."""
        resources = self._resources
        available_bytes = resources.worker_available_bytes or resources.available_bytes
        if 2 * size > available_bytes:
            budget_bytes = resources.worker_budget_bytes or resources.budget_bytes
            scope = " for each worker" if resources.worker_budget_bytes else ""
            required_bytes = 2 * size + max(resources.library_bytes, budget_bytes - available_bytes)
            option = spelling.format_option("memory", f"{required_bytes // MB + 1}MB")
            raise BudgetError(
                f"{self._source.source_name} has a task, {key_split(key)}, that processes "
                f"{format_bytes(size)} at once, which does not fit in {format_bytes(budget_bytes)}"
                f"{scope}. Use smaller chunks for that operation, with rechunk's block_size_limit "
                f"or a chunked coordinate for polyval, or set {option}.",
                required_bytes,
            )

    def _run_batch(
        self, batch: _Batch, fold_graph: Graph | None = None, result_key: str | None = None
    ) -> object:
        """Compute `batch`, cache the results that are still referenced, and evict unused inputs."""
        # A cluster remembers the task behind each future, so every batch needs new keys.
        token = uuid.uuid4().hex
        aliases: dict[Key, Key] = {
            key: (f"{key_split(key)}-{token}", index)
            for index, key in enumerate(batch.tasks | batch.cached_inputs)
        }
        tasks = {aliases[key]: self._tasks.graph[key] for key in batch.tasks} | (fold_graph or {})
        graph = {alias: task.substitute(aliases, key=alias) for alias, task in tasks.items()}
        literals = {key for task in tasks.values() for key in task.dependencies} - aliases.keys()
        graph |= self._tasks.extract_subgraph(literals)
        for key in batch.cached_inputs:
            graph[aliases[key]] = Task(aliases[key], spill.load_value, self._cache[key].handle)
        for key in batch.tasks:
            self._reference_counts.subtract(self._tasks.inputs[key])
        outputs = {key: aliases[key] for key in batch.tasks if self._reference_counts[key]}
        result = self._compute(
            graph, outputs, {key: aliases[key] for key in batch.roots}, result_key
        )
        for key in batch.cached_inputs:
            if not self._reference_counts[key] and key not in self._reductions:
                self._evict(key)
        return result

    def _compute(
        self,
        graph: Graph,
        outputs: dict[Key, Key],
        roots: dict[Key, Key] | None = None,
        result_key: str | None = None,
    ) -> object:
        """Run `graph`, cache `outputs` and measure `roots`. Both map keys to aliases in `graph`."""
        token, directory_name = uuid.uuid4().hex, self._executor.get_spill_directory()
        max_bytes = (self._max_resident_bytes - self._resident_bytes) // max(1, len(outputs))
        store_keys: dict[Key, Key] = {}
        for index, (key, alias) in enumerate(outputs.items()):
            store_keys[key] = name = (f"streampca-keep-{token}", index)
            graph[name] = Task(name, spill.store_value, TaskRef(alias), max_bytes, directory_name)
        roots = roots or {}
        measure_refs: dict[Key, TaskRef] = {}
        for index, (key, alias) in enumerate((roots | store_keys).items()):
            measure_refs[key] = TaskRef(name := (f"streampca-measure-{token}", index))
            graph[name] = Task(name, spill.measure_value, TaskRef(alias))
        sizes_key = f"streampca-sizes-{token}"
        graph[sizes_key] = Task(sizes_key, list, List(*measure_refs.values()))
        keys = [sizes_key] if result_key is None else [sizes_key, result_key]
        values, handles = self._executor.compute_and_retain(graph, keys, list(store_keys.values()))
        measurements = dict(zip(measure_refs, values[0], strict=True))
        for key in roots:
            prefix = key_split(key)
            self._root_sizes[prefix] = max(self._root_sizes.get(prefix, 0), measurements[key][0])
        for key, handle in zip(store_keys, handles, strict=True):
            self._cache[key] = entry = _CacheEntry(handle, *measurements[key])
            if not entry.is_spilled:
                self._resident_bytes += entry.size
        return None if result_key is None else values[1]

    def _evict_intermediates(self) -> None:
        for key in self._cache.keys() - self._reductions:
            self._evict(key)

    def _evict(self, key: Key) -> None:
        entry = self._cache.pop(key)
        if not entry.is_spilled:
            self._resident_bytes -= entry.size
