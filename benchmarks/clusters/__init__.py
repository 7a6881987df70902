"""The tables of the `cluster` suite. Each module has a `run_table(settings)`."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

import streampca
from streampca.basics import ROWS, BufferPool, Matrix
from streampca.dataset.dataset import Dataset
from streampca.fitting.planner import load_solvers
from streampca.readers.source import Shape, Source, SourceWrapper
from streampca.tuning import override_tuning

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


class _DelayedSource(SourceWrapper):
    def __init__(self, inner: Source, get_delay: Callable[[], float]) -> None:
        super().__init__(inner, inner.shape)
        self._get_delay = get_delay

    def read(self, rows: slice, columns: slice, buffer_pool: BufferPool) -> Matrix:
        time.sleep(self._get_delay())
        return self._inner.read(rows, columns, buffer_pool)

    def estimate_read_seconds(self, extent: Shape) -> float:
        return self._inner.estimate_read_seconds(extent)

    def estimate_buffer_bytes(self, extent: Shape) -> int:
        return self._inner.estimate_buffer_bytes(extent)


def open_delayed(path: Path, get_delay: Callable[[], float]) -> Dataset:
    """Open `path` so that each block read first sleeps for `get_delay()` seconds."""

    def wrap_source(source: Source) -> Source:
        return source if isinstance(source, _DelayedSource) else _DelayedSource(source, get_delay)

    return replace(streampca.open(path), wrap_source=wrap_source)


def force_row_blocks(solver: str, row_count: int, **changes: float) -> AbstractContextManager[None]:
    """Make `solver` stream blocks of `row_count` rows, with no panel cache."""
    (implementation,) = load_solvers(solver)
    strategies = tuple(strategy for strategy in implementation.strategies if strategy.axis == ROWS)
    return override_tuning(
        None,
        forced_block_length=row_count,
        forced_strategies=strategies,
        cache_fraction=0,
        cache_write_byte_seconds=math.inf,
        **changes,
    )
