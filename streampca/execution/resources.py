"""The memory and threads that a job may use."""

import contextlib
import functools
import itertools
import os
import re
import resource
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from streampca.basics import ceil_div
from streampca.tuning import get_tuning

MB = 1_000_000
_LLVM_BYTES = 135 * MB  # its peak, for the sparse kernels
_IMPORT_BYTES = 100 * MB  # what a Python call imports
_RSS_GRANULARITY = 32 * MB  # coarse, so that the same command always gets the same plan
_RSS_JITTER = 4 * MB  # between two runs of one command
_MIN_INITIAL_RSS = 3 * _RSS_GRANULARITY  # the interpreter, and the imports of an ordinary reader
# Imports after a job has started, and its report: 37 MB of matplotlib, and the images. The report
# adds to the peak of the passes, because the allocators retain much of what the passes free.
_DEFERRED_BYTES = 69 * MB
_CGROUP_V1_FILES = ("memory.limit_in_bytes",)
_CGROUP_V2_FILES = ("memory.max", "memory.high")  # above memory.high, the kernel throttles a job


def read_cgroup_limits(cgroup_file: Path, mount_point: Path) -> Iterator[int]:
    """Yield the memory limits of the cgroups listed in `cgroup_file`, and of their ancestors.

    SLURM and systemd set the limit on an ancestor, and dask reads only the root.
    """
    for line in cgroup_file.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        file_names = _CGROUP_V1_FILES if controllers else _CGROUP_V2_FILES
        for directory, name in itertools.product((Path(group), *Path(group).parents), file_names):
            with contextlib.suppress(OSError, ValueError):  # the file is absent, or contains "max"
                yield int(Path(f"{mount_point}/{controllers}{directory}", name).read_text())


@functools.cache
def get_memory_limit() -> int:
    """Return the minimum of physical memory, the cgroup limits, RLIMIT_AS and RLIMIT_RSS."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    limits += [resource.getrlimit(name)[0] for name in (resource.RLIMIT_AS, resource.RLIMIT_RSS)]
    with contextlib.suppress(OSError):
        limits += read_cgroup_limits(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    return min(limit for limit in limits if limit > 0)


def estimate_page_cache_bytes() -> int:
    """Return how many bytes of a job's files the page cache could hold."""
    return int(get_tuning().page_cache_fraction * get_memory_limit())


def get_peak_memory() -> int:
    """Return the peak resident set size of this process, in bytes."""
    # VmHWM is preferred because Linux's ru_maxrss includes the parent's size before exec.
    # macOS has no /proc, and gVisor's status file has no VmHWM.
    with contextlib.suppress(OSError):
        if match := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()):
            return 1024 * int(match[1])
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return unit_bytes * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@dataclass(frozen=True)
class Resources:
    budget_bytes: int
    thread_count: int
    """The threads of this process or, on a cluster, of all workers."""
    local_thread_count: int
    library_bytes: int
    """The part of the budget that the interpreter and imported libraries use."""
    whole_process: bool = False
    """Whether the budget limits the process's RSS, as for a command, and not a call's growth."""
    worker_budget_bytes: int | None = None
    worker_thread_count: int = 1
    cache_count: int = 1
    """The number of processes that can cache panels between passes."""
    library_margin_bytes: int = 0
    """How much larger `library_bytes` may be in another run of the same command."""
    compiler_bytes: int = 0
    """Reserved in this process and on each worker, if the precision compiles its kernels."""

    @property
    def available_bytes(self) -> int:
        """The budget that remains for the job's arrays in this process."""
        library_bytes = self.library_bytes
        if not self.whole_process:  # only the first call imports, so a small budget keeps half
            library_bytes = min(library_bytes, self.budget_bytes // 2)
        return self.budget_bytes - library_bytes - self.compiler_bytes

    @property
    def worker_available_bytes(self) -> int | None:
        """The same on each worker, whose budget always limits its whole process."""
        if self.worker_budget_bytes is None:
            return None
        base_bytes = 0 if self.whole_process else _MIN_INITIAL_RSS + _DEFERRED_BYTES - _IMPORT_BYTES
        return self.worker_budget_bytes - self.library_bytes - self.compiler_bytes - base_bytes

    def reserve_compiler(self, byte_count: int, max_fraction: float = 0.45) -> Resources:
        """Return a copy with `compiler_bytes`, or itself if it has them or they do not fit."""
        available_bytes = self.available_bytes
        available_bytes = min(available_bytes, self.worker_available_bytes or available_bytes)
        if self.compiler_bytes or byte_count > max_fraction * available_bytes:
            return self
        return replace(self, compiler_bytes=byte_count)

    def increase_budget(self, min_bytes: int) -> Resources:
        """Return the worst-case resources of another run, with a budget of at least `min_bytes`."""
        worker_budget_bytes = self.worker_budget_bytes and max(min_bytes, self.worker_budget_bytes)
        return replace(
            self,
            budget_bytes=max(min_bytes, self.budget_bytes),
            worker_budget_bytes=worker_budget_bytes,
            library_bytes=self.library_bytes + self.library_margin_bytes,
            library_margin_bytes=0,
        )


def _get_rss() -> int:
    import psutil

    return int(psutil.Process().memory_info().rss)


def _estimate_library_bytes(initial_rss: int) -> int:
    """Return the peak RSS, apart from the job's arrays, of a process with `initial_rss`."""
    rounded_rss = ceil_div(initial_rss, _RSS_GRANULARITY) * _RSS_GRANULARITY
    return max(_MIN_INITIAL_RSS, rounded_rss) + _DEFERRED_BYTES


def detect_local_resources(
    memory: int | None,
    threads: int | None,
    *,
    sparse: bool,
    whole_process: bool,
    reserved_bytes: int = 0,
) -> Resources:
    """Return the resources for the options `memory` and `threads`, with defaults from the host.

    `reserved_bytes` of the current RSS are job data, which the plan accounts for itself.
    """
    from dask.system import CPU_COUNT

    library_bytes, margin_bytes = _IMPORT_BYTES, 0
    if whole_process:
        initial_rss = _get_rss() - reserved_bytes
        library_bytes = _estimate_library_bytes(initial_rss)
        margin_bytes = _estimate_library_bytes(initial_rss + _RSS_JITTER) - library_bytes
    return Resources(
        budget_bytes=memory or get_memory_limit() // 2,
        thread_count=threads or CPU_COUNT,
        local_thread_count=threads or CPU_COUNT,
        library_bytes=library_bytes + (_LLVM_BYTES if sparse else 0),
        whole_process=whole_process,
        library_margin_bytes=margin_bytes,
    )
