"""Report a job's remaining work to an adaptive cluster, so that it scales up.

A round has one task for each existing thread, so the scheduler would see no demand for more. It
does count unrunnable tasks, so placeholders that need a nonexistent resource represent the rest.
"""

import math
import uuid
from typing import TYPE_CHECKING

import dask.config
from dask.utils import parse_timedelta

if TYPE_CHECKING:
    from distributed import Client, Future

_DEFAULT_TASK_SECONDS = 0.5  # dask's estimate for a task that it has never run
_MAX_TASK_COUNT = 4000


class Backlog:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._futures: list[Future] = []

    def _truncate(self, task_count: int) -> None:
        for future in self._futures[task_count:]:
            future.release()
        del self._futures[task_count:]

    def clear(self) -> None:
        self._truncate(0)

    def update(self, thread_seconds: float, thread_count: int) -> None:
        """Resize the backlog to `thread_seconds` of work, given `thread_count` threads."""
        task_count = min(_MAX_TASK_COUNT, math.ceil(thread_seconds / _DEFAULT_TASK_SECONDS))
        # dask adds threads until each has no more than this much work.
        target_seconds = parse_timedelta(dask.config.get("distributed.adaptive.target-duration"))
        if thread_seconds <= thread_count * target_seconds:
            task_count = 1  # with 0, dask would retire the last worker while the client is busy
        self._truncate(task_count)
        if task_count > 2 * len(self._futures):
            self._futures += self._client.map(
                int,
                range(task_count - len(self._futures)),
                key=f"streampca-backlog-{uuid.uuid4().hex}",
                resources={"streampca-backlog": 1},
            )
