"""Sources that record or fail their reads, and handles that pass them to the public API."""

import contextlib
import math
import threading
from dataclasses import replace

import pytest

import streampca
from streampca.dataset import opening
from streampca.readers.source import SourceWrapper

_LOCK = threading.Lock()  # not an attribute, because sources are pickled


class CountingSource(SourceWrapper):
    """Appends each block's (rows, columns) to `reads`, and calls `action()` before read `at`.

    `at` counts from 1. Reads in another process are appended to that process's copy of `reads`.
    """

    def __init__(self, inner, reads, at=None, action=None):
        super().__init__(inner, inner.shape)
        self.is_view, self.reads, self.at, self.action = inner.is_view, reads, at, action

    def read(self, rows, columns, buffer_pool):
        with _LOCK:
            self.reads.append((rows, columns))
            read_count = len(self.reads)
        if read_count == self.at:
            self.action()
        return self._inner.read(rows, columns, buffer_pool)

    def prefetch(self, rows, columns, buffer_pool):
        self._inner.prefetch(rows, columns, buffer_pool)

    def list_graph_keys(self, rows, columns):
        return self._inner.list_graph_keys(rows, columns)

    def estimate_read_seconds(self, extent):
        return self._inner.estimate_read_seconds(extent)

    def estimate_buffer_bytes(self, extent):
        return self._inner.estimate_buffer_bytes(extent)

    def bound_value_count(self, extent):
        return self._inner.bound_value_count(extent)

    def get_chunk_length(self, axis):
        return self._inner.get_chunk_length(axis)

    def get_sequential_length(self, axis):
        return self._inner.get_sequential_length(axis)

    def find_chunk_start(self, axis, position):
        return self._inner.find_chunk_start(axis, position)


class FailingSource(CountingSource):
    """Raises `error` at read number `at`. All other reads succeed."""

    def __init__(self, inner, reads, at, error):
        def raise_error():
            raise error

        super().__init__(inner, reads, at, raise_error)


def count_passes(reads, shape):
    """Return the total size of `reads`, as a multiple of a matrix of `shape`."""
    sizes = ((rows.stop - rows.start) * (columns.stop - columns.start) for rows, columns in reads)
    return sum(sizes) / math.prod(shape)


def _open_wrapped(data, options, source_type, *arguments):
    def wrap_source(source):
        # A reopened handle keeps its source if its inputs are unchanged.
        return source if isinstance(source, source_type) else source_type(source, *arguments)

    return replace(streampca.open(data, **options), wrap_source=wrap_source)


def open_counting(data, at=None, action=None, **options):
    """Return `streampca.open(data, **options)`, and the list of blocks that its jobs read."""
    reads = []
    return _open_wrapped(data, options, CountingSource, reads, at, action), reads


def open_failing(data, at, error=KeyboardInterrupt, **options):
    """Return `streampca.open(data, **options)`, whose read number `at` raises `error`."""
    return _open_wrapped(data, options, FailingSource, [], at, error)


@contextlib.contextmanager
def count_command_reads(at=None, action=None):
    """Yield the list of blocks read from any path that is opened in the context.

    It patches `opening`, so use it only for a command, which cannot be given a handle.
    """
    reads, build_dataset = [], opening._build_dataset

    def build_counting_dataset(*arguments, **keywords):
        dataset = build_dataset(*arguments, **keywords)
        return replace(dataset, source=CountingSource(dataset.source, reads, at, action))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(opening, "_build_dataset", build_counting_dataset)
        yield reads
