"""Order the tasks of a dask graph topologically, so that few intermediate values are live at once.

The order is depth-first, except that all slices of a chunk are taken as soon as the chunk exists.
The chunk can then be released, and only the slices wait for their dependents.
"""

import itertools
from collections import deque
from collections.abc import Container, Iterator

from streampca.readers.graphs.structure import MAX_NON_BROADCAST_DEPENDENTS, Key, TaskGraph


class PassOrder:
    """Orders the tasks that `groups` of target keys depend on. `cached` keys need not run."""

    def __init__(self, tasks: TaskGraph, groups: list[list[Key]], cached: Container[Key]) -> None:
        self._tasks, self._groups = tasks, groups
        required = list(tasks.iterate_depth_first(itertools.chain.from_iterable(groups), cached))
        self._dependents = tasks.find_dependents(required)
        self._done = {key for key in itertools.chain(self._dependents, *groups) if key in cached}
        self._missing_inputs = {key: set(tasks.inputs[key]) - self._done for key in required}

    def list_tasks_by_group(self) -> list[list[Key]]:
        """Return the tasks that each group needs, without those of earlier groups."""
        return [list(self._order_tasks(group)) for group in self._groups]

    def _order_tasks(self, targets: list[Key]) -> Iterator[Key]:
        for key in self._tasks.iterate_depth_first(targets, self._done):
            yield from self._order_eagerly(key)

    def _order_eagerly(self, first_key: Key) -> Iterator[Key]:
        """Yield `first_key`, and then each task that becomes ready and should run eagerly."""
        ready = [first_key]
        while ready:
            key = ready.pop()
            self._done.add(key)
            yield key
            for dependent in self._dependents[key]:
                self._missing_inputs[dependent].remove(key)
                if self._missing_inputs[dependent]:
                    self._record_waiting_task(dependent, key)
                elif self._should_run_eagerly(dependent, key):
                    ready.append(dependent)

    def _should_run_eagerly(self, key: Key, last_input: Key) -> bool:
        """Return True if `key`, which `last_input` made ready, runs before a target needs it."""
        return self._tasks.is_indexing(key)

    def _record_waiting_task(self, key: Key, new_input: Key) -> None:
        """Handle a task that has received `new_input`, and still lacks other inputs."""


class ReductionOrder(PassOrder):
    """Interleaves all the reductions of a level, such as the means of twelve months.

    Finishing one month before starting the next would hold the other months' slices of every chunk.
    """

    def __init__(self, tasks: TaskGraph, groups: list[list[Key]], cached: Container[Key]) -> None:
        super().__init__(tasks, groups, cached)
        self._waiting_tasks = deque[Key]()
        """Tasks that hold some of their input slices. Their other inputs are computed next."""

    def _order_tasks(self, targets: list[Key]) -> Iterator[Key]:
        for key in self._tasks.iterate_depth_first(targets, self._done):
            yield from self._order_eagerly(key)
            while self._waiting_tasks:
                yield from super()._order_tasks([self._waiting_tasks.popleft()])

    def _should_run_eagerly(self, key: Key, last_input: Key) -> bool:
        # The dependents of a broadcast value would all start at once.
        is_broadcast = len(self._dependents[last_input]) > MAX_NON_BROADCAST_DEPENDENTS
        return not is_broadcast or self._tasks.is_indexing(key)

    def _record_waiting_task(self, key: Key, new_input: Key) -> None:
        if self._tasks.is_indexing(new_input):
            self._waiting_tasks.append(key)
