"""Estimate the memory and time of a pass, for given block and panel lengths."""

from typing import TYPE_CHECKING

from streampca.backends.coded import GROUP_SIZE
from streampca.backends.integer.precision import INT16_PRECISION
from streampca.basics import FLOAT32, ROWS, ceil_div
from streampca.execution.cost import PassRequirements
from streampca.execution.resources import Resources
from streampca.tuning import MIB, get_tuning

if TYPE_CHECKING:
    from streampca.readers.source import Source

_RANGE_BYTES = 100  # one entry of the list of index ranges, with its copies
_MASK_BYTES = 2  # two boolean masks of each panel
_SPARSE_VALUE_BYTES = 44  # indices, and the copies that centering and transposing make
_COPIED_VALUE_BYTES = 18  # float64 values and factors, and masks
_EFFECT_COPY_COUNT = 6  # of a low-rank term, while a panel is prepared and multiplied
_MAX_BLAS_BUFFER_BYTES = 32 * MIB
_READ_AHEAD_BLOCK_COUNT = 4  # the ring buffer holds a range of under a third of it in one piece
_MAX_READ_AHEAD_FRACTION = 1 / 6  # of the available memory
_MERGE_STATE_COUNT = 4  # the states that a merge holds on a worker
_CODED_VALUE_BYTES = 1.5  # the codes, and the copies that selecting them makes
_CODED_VECTOR_BYTES = 400  # a column's copies of its levels and counts, or a row's padded operands
_CODED_TABLE_BYTES = 4 * MIB
_MAX_REPLACED_PANEL_COUNT = 4  # a dense panel's memory holds a coded one that is this much longer
_MAX_SPECULATIVE_FRACTION = 0.05  # of the memory, for a compiler that the data may not need
_MAX_DOSAGE_FRACTION = 0.75  # the same if every panel is coded, and so needs little memory


def may_have_few_levels(source: Source) -> bool:
    """Return True if `source` has dense integers, and enough of them to be read as codes."""
    tuning, (row_count, column_count) = get_tuning(), source.shape
    return (
        source.stored_dtype.kind in "iub"
        and not source.sparse
        and row_count * column_count >= tuning.min_coded_values
        and min(source.shape) >= tuning.min_coded_length
        and (tuning.device is None or tuning.device.supports_quantization)
    )


def reserve_code_compiler(source: Source, resources: Resources) -> Resources:
    """Return `resources` with the compiler that codes need, if `source` may benefit from it."""
    if not may_have_few_levels(source):
        return resources
    byte_count = INT16_PRECISION.compiler_bytes
    if source.has_dosages:
        return resources.reserve_compiler(byte_count, _MAX_DOSAGE_FRACTION)
    if source.stored_dtype.itemsize == 1:
        return resources.reserve_compiler(byte_count)
    return resources.reserve_compiler(byte_count, _MAX_SPECULATIVE_FRACTION)


def can_read_codes(source: Source, resources: Resources) -> bool:
    return resources.compiler_bytes > 0 and may_have_few_levels(source)


def choose_coded_length(panel_length: int, *, is_coded: bool) -> int:
    """Return the length of a coded panel. If the plan is for dense ones, it replaces several."""
    if is_coded:
        return panel_length
    max_length = max(panel_length, get_tuning().target_panel_length)
    return min(_MAX_REPLACED_PANEL_COUNT * panel_length, max_length)


class CostModel:
    """The cost of a pass with `requirements` over `source`, on `resources`."""

    def __init__(self, source: Source, resources: Resources, requirements: PassRequirements):
        self.source, self.resources, self.requirements = source, resources, requirements
        self.tuning, self.axis = get_tuning(), requirements.axis
        self.streamed_length = source.shape[self.axis]
        self.resident_length = source.shape[1 - self.axis]
        self.is_remote = resources.worker_budget_bytes is not None
        self.host_thread_count = (
            resources.worker_thread_count if self.is_remote else resources.thread_count
        )
        """The threads that share one machine's memory and disk."""
        accepts_codes = requirements.accepts_codes and requirements.cost.coded_seconds is not None
        self.reads_codes = accepts_codes and can_read_codes(source, resources)
        self.is_coded = self.reads_codes and (source.has_dosages or requirements.has_few_levels)
        """Whether every panel is expected to be coded. Otherwise the plan is for dense ones."""
        self.values_per_vector = float(self.resident_length)
        if source.stored_values is not None:
            self.values_per_vector = max(1.0, source.stored_values / self.streamed_length)
            added_count = requirements.fill_in.count_values(source.shape)
            self.values_per_vector += added_count / self.streamed_length

    def choose_read_ahead_bytes(self, block_length: int) -> int:
        """Return the bytes that each task reads ahead. Only direct I/O needs any."""
        source, resources, tuning = self.source, self.resources, self.tuning
        if not source.reads_directly:
            return 0
        block_bytes = source.estimate_block_bytes(source.get_block_shape(self.axis, block_length))
        requested = max(
            _READ_AHEAD_BLOCK_COUNT * block_bytes, tuning.disk_queue_bytes // self.host_thread_count
        )
        available = resources.worker_available_bytes or resources.available_bytes
        limit = int(_MAX_READ_AHEAD_FRACTION * available / self.host_thread_count)
        byte_count = max(min(requested, limit), tuning.min_read_ahead_bytes)
        return min(byte_count, tuning.max_read_ahead_bytes)

    def count_blocks_per_range(self, block_length: int) -> int:
        """Return the blocks in an index range. A compressed stream stays in one range if it can."""
        if self.source.graph:
            return 1
        sequential_length = min(
            self.source.get_sequential_length(self.axis),
            self.streamed_length // self.resources.thread_count,
        )
        min_length = ceil_div(self.streamed_length, self.tuning.max_range_count)
        return ceil_div(max(sequential_length, min_length), block_length)

    def _estimate_block_bytes(self, block_length: int) -> int:
        source = self.source
        if self.reads_codes and source.has_codes:  # concatenation and alignment each copy them
            return 3 * block_length * ceil_div(self.resident_length, GROUP_SIZE)
        block_shape = source.get_block_shape(self.axis, block_length)
        return 0 if source.is_view else source.estimate_block_bytes(block_shape)

    def _estimate_task_bytes(self, block_length: int, panel_length: int) -> int:
        """Return the sum of the buffers that one task holds."""
        source, requirements = self.source, self.requirements
        dtype, fill_in = requirements.precision.dtype, requirements.fill_in
        block_shape = source.get_block_shape(self.axis, block_length)
        panel_shape = source.get_block_shape(self.axis, panel_length)
        value_count, effect_bytes = source.bound_value_count(panel_shape), 0
        value_bytes, resident_length = dtype.itemsize, self.resident_length
        if requirements.copies_blocks:
            is_float32 = requirements.keeps_float32 and dtype == FLOAT32 and not source.sparse
            value_bytes += 2 * source.dtype.itemsize + (0 if is_float32 else _COPIED_VALUE_BYTES)
            row_count, column_count = requirements.selected_shape or source.shape
            # Rows are selected first. If all are, only the selected columns are ever copied.
            if is_float32 and self.axis == ROWS and row_count == self.streamed_length:
                resident_length = column_count
        if source.sparse:
            value_bytes += _SPARSE_VALUE_BYTES
            value_count += fill_in.count_values(panel_shape)
            effect_bytes = _EFFECT_COPY_COUNT * fill_in.estimate_effect_bytes(panel_shape)
        copied_count = value_count * resident_length // self.resident_length
        buffers = {
            "block": self._estimate_block_bytes(block_length),
            "decoder": source.estimate_buffer_bytes(block_shape),
            "read ahead": self.choose_read_ahead_bytes(block_length),
            "panel": copied_count * value_bytes + value_count * _MASK_BYTES + effect_bytes,
            "means and sampled rows": resident_length * 8 * min(12 + panel_length // 2, 44),
            "BLAS": min(copied_count * dtype.itemsize, _MAX_BLAS_BUFFER_BYTES),
            "products": panel_length * requirements.cost.bytes_per_vector,
            "state": requirements.cost.state_bytes,
        }
        if self.is_coded:
            buffers["panel"] = int(value_count * _CODED_VALUE_BYTES) + _CODED_TABLE_BYTES
            buffers["means and sampled rows"] = sum(panel_shape) * _CODED_VECTOR_BYTES
            buffers["BLAS"] = 0
        return sum(buffers.values())

    def estimate_peak_bytes(
        self, task_count: int, block_length: int, panel_length: int
    ) -> tuple[int, int]:
        """Return the peak memory of this process, and that of each worker (0 on threads)."""
        requirements, cost = self.requirements, self.requirements.cost
        block_count = ceil_div(self.streamed_length, block_length)
        range_count = ceil_div(block_count, self.count_blocks_per_range(block_length))
        shared_bytes = cost.operand_bytes + _RANGE_BYTES * range_count
        task_bytes = self._estimate_task_bytes(block_length, panel_length)
        local_bytes, worker_bytes = requirements.reserved_bytes + shared_bytes, 0
        if self.is_remote:
            local_bytes += 3 * cost.result_bytes  # the total, a round's state, and its pickle
            worker_bytes = shared_bytes + _MERGE_STATE_COUNT * cost.result_bytes
            worker_bytes += min(task_count, self.host_thread_count) * task_bytes
        else:
            local_bytes += cost.result_bytes + task_count * task_bytes
        return max(local_bytes, requirements.between_passes_bytes), worker_bytes

    def count_blas_threads(self, task_count: int, panel_length: int) -> int:
        """Return the BLAS threads of each task: 1, unless threads are idle and panels are large."""
        requirements = self.requirements
        flops = panel_length * self.values_per_vector * requirements.cost.flops_per_value
        is_threaded = flops > self.tuning.min_threaded_flops and not self.is_remote
        if is_threaded and requirements.precision.uses_blas_threads and not self.is_coded:
            return self.resources.thread_count // task_count
        return 1

    def _estimate_value_seconds(self, task_count: int, panel_length: int) -> tuple[float, float]:
        """Return the time to prepare one value, and the time to multiply it."""
        tuning, requirements = self.tuning, self.requirements
        precision, cost = requirements.precision, requirements.cost
        if self.source.sparse:
            copy_seconds = tuning.sparse_copy_seconds * requirements.copies_blocks
            return tuning.sparse_value_seconds + copy_seconds, cost.sparse_seconds
        if self.is_coded and cost.coded_seconds is not None:
            row_count = self.source.get_block_shape(self.axis, panel_length)[ROWS]
            slowdown = 1 + tuning.coded_table_length / row_count
            return tuning.coded_prepare_seconds * slowdown, cost.coded_seconds * slowdown
        prepare_seconds = tuning.dense_byte_seconds * precision.dtype.itemsize
        prepare_seconds += tuning.dense_copy_seconds * requirements.copies_blocks
        extra_thread_count = self.count_blas_threads(task_count, panel_length) - 1
        speed = precision.relative_speed * (1 + tuning.blas_thread_gain * extra_thread_count)
        multiply_seconds = cost.flops_per_value / (tuning.float64_flops * speed)
        panel_bytes = panel_length * self.resident_length * precision.dtype.itemsize
        if panel_bytes > 1.5 * tuning.max_panel_bytes:  # far larger than the processor's cache
            prepare_seconds *= tuning.uncached_sweep_slowdown
            multiply_seconds *= tuning.uncached_product_slowdown
        return prepare_seconds, multiply_seconds

    def estimate_seconds(
        self, task_count: int, block_length: int, panel_length: int
    ) -> tuple[float, float]:
        """Return the time of the pass, and the part of it that reads and prepares panels."""
        tuning, source, cost = self.tuning, self.source, self.requirements.cost
        block_shape = source.get_block_shape(self.axis, block_length)
        value_count = block_length * self.values_per_vector
        prepare_seconds, multiply_seconds = self._estimate_value_seconds(task_count, panel_length)
        panel_seconds = (
            tuning.panel_seconds
            + tuning.panel_sweep_byte_seconds * cost.panel_bytes
            + tuning.panel_column_seconds * self.resident_length
        )
        read_seconds = source.estimate_read_seconds(block_shape) + value_count * prepare_seconds
        product_seconds = value_count * multiply_seconds
        product_seconds += ceil_div(block_length, panel_length) * panel_seconds
        is_uneven = ceil_div(self.streamed_length, block_length) % task_count > 0
        blocks_per_task = max(1, self.streamed_length / block_length / task_count + is_uneven / 2)
        seconds = blocks_per_task * (read_seconds + product_seconds)
        seconds += task_count * tuning.merge_byte_seconds * cost.state_bytes
        seconds += tuning.pool_seconds * (task_count > 1)
        seconds += task_count * tuning.cluster_task_seconds * self.is_remote
        # A large buffer is allocated again in every round, and a longer pass has more rounds.
        faulted_bytes = max(
            0, self._estimate_block_bytes(block_length) - 2 * tuning.min_panel_bytes
        )
        seconds += faulted_bytes * tuning.fresh_byte_seconds * (1 + seconds / 4)
        return seconds, blocks_per_task * read_seconds
