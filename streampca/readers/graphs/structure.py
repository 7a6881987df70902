"""The dependencies among the tasks of a dask array."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping
from typing import Any

from dask.task_spec import Alias, DataNode
from dask.utils import key_split

type Key = Hashable
type Graph = dict[Key, Any]

MAX_NON_BROADCAST_DEPENDENTS = 8
"""The most operations that may depend on a chunk. A task with more dependents is a broadcast."""


def _get_chunk_index(key: Key) -> tuple[int, ...]:
    """Return the index of the chunk `key` in its array."""
    return tuple(item for item in key if isinstance(item, int)) if isinstance(key, tuple) else ()


class TaskGraph:
    """The structure of a dask array's graph."""

    def __init__(self, graph: Mapping[Key, Any]) -> None:
        self.graph = graph
        computed = {key for key, task in graph.items() if not isinstance(task, DataNode)}
        self.inputs = {key: list(graph[key].dependencies & computed) for key in computed}
        """Each task's dependencies, excluding literal data and persisted chunks."""
        uses = Counter(itertools.chain.from_iterable(self.inputs.values()))
        self.reused = {key for key, count in uses.items() if count > 1}

    def _get_function_name(self, key: Key) -> str | None:
        return getattr(getattr(self.graph[key], "func", None), "__name__", None)

    def is_slice(self, key: Key) -> bool:
        """Return True if `key` only slices a chunk. Indexing by a mask does not count."""
        # A rechunk's slice may have been fused with what follows it, and then only its name tells.
        fused = len(self.inputs[key]) == 1 and "rechunk-split" in key_split(key)
        return fused or (self._get_function_name(key) == "getitem" and len(self.inputs[key]) <= 1)

    def is_indexing(self, key: Key) -> bool:
        """Return True if `key` only indexes a chunk, by a slice or by dask's `take`."""
        return self.is_slice(key) or self._get_function_name(key) == "_getitem"

    def find_producer(self, key: Key) -> Key:
        """Return the task that computes `key`. Fusion leaves an alias under the old key."""
        while isinstance(self.graph[key], Alias) and self.inputs[key]:
            (key,) = self.inputs[key]
        return key

    def iterate_depth_first(self, targets: Iterable[Key], done: Container[Key]) -> Iterator[Key]:
        """Yield `targets` and their ancestors topologically, except `done`, which may grow."""
        seen = set()
        stack = [(key, False) for key in reversed(list(targets)) if key in self.inputs]
        while stack:
            key, inputs_done = stack.pop()
            if key in done:
                continue
            if inputs_done:
                yield key
            elif key not in seen:
                seen.add(key)
                stack.append((key, True))
                inputs = sorted(self.inputs[key], key=_get_chunk_index, reverse=True)
                stack += [(dependency, False) for dependency in inputs]

    def find_dependents(self, keys: Iterable[Key]) -> dict[Key, list[Key]]:
        """Return, for each task, its dependents among `keys`."""
        dependents = defaultdict(list)
        for key in keys:
            for dependency in self.inputs[key]:
                dependents[dependency].append(key)
        return dependents

    def extract_subgraph(self, keys: Iterable[Key]) -> Graph:
        """Return the subgraph that computes `keys`. Keys outside the graph are persisted."""
        subgraph: Graph = {}
        stack = list(keys)
        while stack:
            if (key := stack.pop()) in self.graph and key not in subgraph:
                subgraph[key] = self.graph[key]
                stack += subgraph[key].dependencies
        return subgraph

    def find_shuffle_outputs(self) -> set[Key]:
        """Return the outputs of each peer-to-peer rechunk: the dependents of its barrier."""
        barriers = {key for key in self.inputs if self.graph[key].block_fusion}
        return {key for key, inputs in self.inputs.items() if barriers.intersection(inputs)}
