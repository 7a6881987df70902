"""Rewrite a graph that dask runs whole, so that it rereads the source instead of retaining it.

In `x - x.mean(0)` each chunk of `x` has two dependents, and dask retains it until the second, which
waits for the mean. So each level of shared reductions, and then the output chunks, become a *stage*
with its own copy of its dependencies. A stage starts when the previous one has ended; otherwise
idle threads would read its chunks early and retain them.
"""

import itertools
import uuid
from collections.abc import Mapping
from typing import Any

from dask.task_spec import Task, TaskRef
from dask.utils import key_split

from streampca.readers.graphs.reductions import find_shared_reductions
from streampca.readers.graphs.structure import Graph, Key, TaskGraph


def _wait_for(*reductions: object) -> None:
    """Depend on `reductions` without returning them."""


def _return_after[T](previous_stage: None, value: T) -> T:
    return value


def split_into_stages(
    graph: Mapping[Key, Any], partitions: list[list[Key]]
) -> tuple[Graph, dict[Key, Key]]:
    """Return a staged graph for the chunks in `partitions`, and each chunk's key in it.

    Every changed task has a new key, since the result may be computed along with the original.
    """
    tasks = TaskGraph(graph)
    blocks = list(itertools.chain.from_iterable(partitions))
    # A peer-to-peer rechunk finds its own tasks by their keys, so it cannot be copied.
    results: dict[Key, Key] = {key: key for key in tasks.find_shuffle_outputs()}
    levels = find_shared_reductions(tasks, partitions, results) if tasks.reused else []
    if not levels:
        return dict(graph), {key: key for key in blocks}

    staged = dict(graph)
    previous_stage: str | None = None
    for targets in [*levels, blocks]:
        token = uuid.uuid4().hex
        names: dict[Key, Key] = {
            key: (f"{key_split(key)}-{token}", index)
            for index, key in enumerate(tasks.iterate_depth_first(targets, results))
        }
        for key, name in names.items():
            inputs = {each: names.get(each) or results[each] for each in tasks.inputs[key]}
            task = graph[key].substitute(inputs, key=name)
            if previous_stage and names.keys().isdisjoint(inputs):
                task = Task(name, _return_after, TaskRef(previous_stage), task)
            staged[name] = task
        results |= {key: names[key] for key in targets if key in names}
        if targets is not blocks:
            previous_stage = f"streampca-stage-{token}"
            reductions = (TaskRef(results[key]) for key in targets)
            staged[previous_stage] = Task(previous_stage, _wait_for, *reductions)
    block_names = {key: results.get(key, key) for key in blocks}
    return TaskGraph(staged).extract_subgraph(block_names.values()), block_names
