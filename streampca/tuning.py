"""The constants by which a job is planned, in one value.

They are fixed, not measured at run time, so that the same job always gets the same plan and the
same bits on one kind of processor. Each group names the benchmark suite that set it, on two cores
of an AMD EPYC or an Intel Xeon.
"""

import contextlib
import functools
import os
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from streampca.backends.device import Device
    from streampca.jit.instruction_sets import InstructionSet
    from streampca.solvers.plans import Strategy

MIB = 1 << 20
_AVX512_SPEEDUP = 1.7


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """Times are in seconds on one core."""

    # Arithmetic: the `grid` suite.
    float64_flops: float = 40e9
    """With AVX2."""
    blas_thread_gain: float = 0.7
    """What each further BLAS thread adds to a product's rate."""
    min_threaded_flops: float = 4e8
    """A panel with less work does not wake BLAS's threads."""
    min_threaded_seconds: float = 0.1
    """Nor does a shorter solver step. Once woken, they spin this long on a pass's cores."""
    min_float32_flops: float = 1.3e8
    """A smaller job gains nothing from float32."""
    min_integer_flops: float = 1e10
    """A smaller job would not amortize the compilation of the integer kernels."""
    min_integer_size: int = 48
    """For a smaller matrix, packing takes longer than multiplying."""
    min_integer_vector_length: int = 1024
    min_integer_vector_count: int = 20_000
    """An iteration is quantized from this resident length and this streamed length on."""
    min_coded_values: int = 1 << 25
    """A smaller job would not amortize the compilation of the kernels for 2-bit codes."""
    min_coded_length: int = 128
    """Along either axis. In a shorter block, the tables cost more than the look-ups save."""
    coded_product_seconds: float = 0.22e-9
    """For one value, and a thin matrix of up to 64 bytes in each row."""
    coded_table_length: int = 512
    """The tables of a product take as long as this many more rows."""
    coded_prepare_seconds: float = 0.2e-9
    sparse_product_seconds: float = 1e-9
    """The fixed cost of one stored value in a thin product."""
    sparse_operand_bytes: float = 55
    """A thin product reads this much of its dense operand in the same time."""
    min_compiled_values: int = 1 << 16
    """Sparse panels with fewer values use SciPy, so that a small job never waits for LLVM."""
    sparse_scatter_seconds: float = 10e-9
    sparse_pair_seconds: float = 1.1e-9
    sparse_statistics_seconds: float = 8e-9
    sparse_sketch_seconds: float = 1e-6

    # Reading and preparing values: the `grid` and `small` suites.
    dense_byte_seconds: float = 0.1e-9
    dense_copy_seconds: float = 2e-9
    """Added for each value that preprocessing copies."""
    sparse_value_seconds: float = 2e-9
    sparse_copy_seconds: float = 8e-9
    fresh_byte_seconds: float = 0.4e-9
    """The cost of page faults."""
    panel_seconds: float = 150e-6
    panel_sweep_byte_seconds: float = 0.08e-9
    panel_column_seconds: float = 20e-9
    merge_byte_seconds: float = 0.3e-9
    pool_seconds: float = 1e-3
    """The cost of using more than one task."""
    uncached_product_slowdown: float = 1.1
    """This and the next apply to a panel that is far larger than the processor's cache."""
    uncached_sweep_slowdown: float = 2.0

    # Panels: the `fit` and `engine` suites.
    min_panel_bytes: int = 4 * MIB
    target_panel_bytes: int = 16 * MIB
    max_panel_bytes: int = 32 * MIB
    sparse_panel_values: int = 1 << 21
    low_memory_thread_bytes: int = 512 * MIB
    """With less for each thread, preprocessed sparse panels are halved, to leave room to cache."""
    coded_panel_values: int = 12 << 20
    min_panel_length: int = 256
    """A shorter panel slows BLAS."""
    target_panel_length: int = 2048
    """Beyond it, staying in the processor's cache matters more than length."""
    panels_per_task: int = 16
    compute_bound_flops: float = 400
    """With more work for each value, a larger panel costs nothing."""
    many_threads: int = 12
    """From this thread count on, panels exceed the cache to reduce contention for the GIL."""

    # Reading ahead, and caches: the `cold` and `engine` suites.
    page_cache_fraction: float = 0.9
    """Files larger than this fraction of memory are read with direct I/O."""
    min_read_ahead_bytes: int = 4 * MIB
    max_read_ahead_bytes: int = 128 * MIB
    disk_queue_bytes: int = 96 * MIB
    """What all of a machine's tasks must have in flight to saturate its disk."""
    cache_fraction: float = 0.9
    """The panel cache's fraction of the memory that a pass leaves."""
    cache_disk_fraction: float = 0.5
    """The fraction of a disk's free space in which panels or downloads are cached."""
    cache_write_byte_seconds: float = 0.7e-9
    cache_map_byte_seconds: float = 0.1e-9
    """For a cache file that is in the page cache."""
    disk_byte_seconds: float = 1e-9
    """For one that is not. Threads do not reduce it."""
    cache_run_seconds: float = 5e-6
    """For each row or column, if cached blocks are read along their other axis."""
    cache_setup_seconds: float = 0.05
    """Decoded blocks are not cached to save less than this."""

    # Rounds and checkpoints: the `engine` and `cluster` suites.
    round_seconds: float = 2.0
    cluster_round_seconds: float = 10.0
    cluster_round_task_seconds: float = 0.03
    """A round on a cluster grows by this for each task."""
    max_round_seconds: float = 45
    round_state_byte_seconds: float = 50e-9
    """A round lasts at least this long for each byte of state, to amortize the merge."""
    cluster_task_seconds: float = 2e-3
    """The scheduler's serial time for each task."""
    min_straggler_seconds: float = 0.25
    """With the next, how long after the median task a round is stopped."""
    max_straggler_ratio: float = 1.3
    max_speed_ratio: float = 1.6
    """A worker's speed counts as the median within this factor."""
    max_partition_ratio: float = 1.15
    """A worker keeps up to this multiple of an even partition, since moving data costs a read."""
    max_range_count: int = 1 << 16
    max_lazy_blocks: int = 8
    checkpoint_time_fraction: float = 0.02
    max_unsaved_seconds: float = 30

    # Solvers: the `planner` and `grid` suites.
    expected_iterations: int = 6
    """The passes that block Krylov takes on variances of 1/i."""
    sparse_extra_iterations: int = 2
    """Counts have flatter spectra."""
    iteration_handicap: float = 1.1
    """An exact solver is preferred within this factor, since its cost is known."""
    min_iterated_seconds: float = 5e-3
    """If an exact solver takes less, an iteration is not planned: that alone would cost more."""
    max_break_even_passes: float = 12
    """A subsample predicts the iterations if an exact solver costs fewer passes than this."""
    max_cached_fraction: float = 0.7
    """Data that would fill more of the memory gets a warm start from a subsample."""
    min_probed_seconds: float = 0.2
    """A longer pass in low precision starts with a precision check on a subsample."""
    max_pass_count: int = 1000
    max_graded_features: int = 12_000
    """Decomposing a larger covariance would take `auto` many minutes."""

    # Storage and labels: no suite sets these.
    retry_seconds: tuple[float, ...] = (0.1, 0.5, 2.0, 4.0)
    """The delay before each retry of a failed request."""
    min_prefetch_bytes: int = 1 << 16
    """For less of a local file, prefetching costs as much as it saves."""
    min_direct_bytes: int = 1 << 18
    """Shorter reads gain from the system's own read-ahead."""
    min_mapped_bytes: int = 6 * MIB
    """A shorter range of the page cache is faster to copy than to map."""
    parsed_character_count: int = 2 * MIB
    """How much of a CSV file is parsed at once. That takes up to 25 times as many bytes."""
    min_seek_point_spacing: int = 4 * MIB
    """The bytes between the offsets from which a deflate stream can be resumed."""
    max_reinflated_bytes: int = 16 * MIB
    """This much of a deflate stream may be inflated again for every block."""
    selection_window_bytes: int = 8 * MIB
    """Selected rows or columns are gathered from reads of this size."""
    min_compiled_selection_values: int = 1_000_000
    zarr_chunk_bytes: int = 16 * MIB
    """The maximum chunk of an output."""
    object_chunk_bytes: int = 4 * MIB
    """The same in an object store, where each task buffers a chunk in memory."""
    lease_timeout_seconds: float = 30.0
    """After this long without a heartbeat, another job may take over an output in a store."""
    max_batch_label_count: int = 1 << 14
    sampled_label_count: int = 64
    """This many labels are read to estimate the size of the others."""

    # For tests, which send small data down a large job's path.
    forced_block_length: int | None = None
    """If set, the length of every block. Every thread then has a task."""
    forced_panel_length: int | None = None
    forced_instructions: InstructionSet | None = None
    """If set, it replaces the best that the host has."""
    forced_strategies: tuple[Strategy, ...] = ()
    """If any are given, no other is planned."""
    forced_projection_axis: int | None = None
    """If set, the axis that evaluation and transform stream, wherever they can."""
    device: Device | None = None
    """If set, it multiplies the panels in place of the CPU."""


_current = ContextVar[Tuning | None]("tuning", default=None)


def is_avx512_disabled() -> bool:
    """Return True if STREAMPCA_DISABLE_AVX512 is set to a non-empty value.

    The planner then uses AVX2 rates, and the integer precision uses AVX2 kernels. The tests set it
    so that plans, in subprocesses too, do not depend on the host.
    """
    return bool(os.environ.get("STREAMPCA_DISABLE_AVX512"))


@functools.cache
def _detect_processor_tuning() -> Tuning:
    import numpy as np

    tuning, extensions = Tuning(), np.show_config("dicts")["SIMD Extensions"]
    has_avx512 = "X86_V4" in (*extensions.get("baseline", ()), *extensions.get("found", ()))
    if not has_avx512 or is_avx512_disabled():
        return tuning
    return replace(tuning, float64_flops=_AVX512_SPEEDUP * tuning.float64_flops)


def get_tuning() -> Tuning:
    """Return the tuning of jobs that start in this context."""
    return _current.get() or _detect_processor_tuning()


@contextlib.contextmanager
def override_tuning(base: Tuning | None = None, **changes: Any) -> Iterator[None]:
    """Run jobs that start in this context with another tuning, or with some constants changed."""
    tuning = base or get_tuning()
    with _current.set(replace(tuning, **changes) if changes else tuning):
        yield
