"""A source that counts, delays or fails the reads of each worker process."""

import os
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

from distributed import get_worker

import streampca
from streampca.errors import RequestError
from tests.sources import CountingSource


class WorkerSource(CountingSource):
    """Appends the worker's address to a log file at each read.

    `delays` maps an address to the seconds per read, and `failures` to the first and last read
    numbers that fail. All reads are slow until `slow_below_worker_count` workers have read.
    """

    def __init__(self, inner, log_path, delays=(), failures=(), slow_below_worker_count=0):
        super().__init__(inner, [])
        self._log_path, self._delays, self._failures = log_path, dict(delays), dict(failures)
        self._slow_below_worker_count = slow_below_worker_count

    def read(self, rows, columns, buffer_pool):
        address = get_worker().address
        with self._log_path.open("a") as log:
            log.write(f"{address}\n")
        counts = _count_lines(self._log_path)
        first, last = self._failures.get(address, (0, 0))
        if first <= counts[address] <= last:
            raise RequestError("Cannot read x: no route to host.")
        default_delay = 0.1 if len(counts) < self._slow_below_worker_count else 0
        time.sleep(self._delays.get(address, default_delay))
        return self._inner.read(rows, columns, buffer_pool)


def _count_lines(path):
    return Counter(path.read_text().splitlines())


def open_on_workers(data, **behavior):
    """Return a dataset read through a `WorkerSource`, and a function that counts its reads."""
    log_path = Path(tempfile.mkdtemp(dir=os.getcwd()), "reads.log")
    log_path.touch()

    def wrap_source(source):
        is_wrapped = isinstance(source, WorkerSource)
        return source if is_wrapped else WorkerSource(source, log_path, **behavior)

    return replace(streampca.open(data), wrap_source=wrap_source), lambda: _count_lines(log_path)
