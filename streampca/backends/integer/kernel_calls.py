"""Call the integer kernels, and prepare their arguments."""

from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from streampca.backends.integer.packing_kernels import MemoryLayout
from streampca.backends.integer.product_kernels import KernelGenerator
from streampca.basics import Array, BufferPool, allocate_aligned, get_address
from streampca.jit.instruction_sets import InstructionSet
from streampca.jit.ir_builder import CACHE_LINE_BYTES, INT64, Kernel, KernelBuilder
from streampca.jit.kernel_cache import get_compiled_kernel, get_host_kernel

_CALL_WORD_COUNT = 16  # a kernel's address, and up to 15 arguments


def get_kernel(instructions: InstructionSet, generate: KernelGenerator, *options: object) -> Kernel:
    """Return `generate(instructions, *options)`, compiled."""
    return get_compiled_kernel(instructions, generate, instructions, *options)


class BatchArgument(NamedTuple):
    """An argument that differs between the iterations of `run_batch`."""

    values: Array
    base: Array | None = None
    """If given, `values` are byte offsets into it."""

    @classmethod
    def locate_rows(cls, array: Array, indices: Array) -> BatchArgument:
        """Return the addresses of `array[indices]`."""
        return cls(indices * array.strides[0], array)


type KernelCall = tuple[Kernel | BatchArgument | Array | int, ...]
"""A kernel and then its arguments."""


def _convert_to_words(value: Kernel | BatchArgument | Array | int) -> Array | int:
    if isinstance(value, BatchArgument):
        return value.values + (0 if value.base is None else get_address(value.base))
    if isinstance(value, Kernel):
        return value.address
    return get_address(value) if isinstance(value, np.ndarray) else value


def _generate_batch_kernel() -> KernelBuilder:
    """Generate a loop over the rows of a table. Each is a kernel's address and its arguments."""
    ops = KernelBuilder(2)
    table, row_count = ops.function.args
    # The caller removes the arguments in every C calling convention, so extra ones are harmless.
    signature = ir.FunctionType(ir.VoidType(), [INT64] * (_CALL_WORD_COUNT - 1))
    with ops.for_range(0, row_count) as row:
        address, *arguments = (
            ops.load_at(INT64, table, (row, 8 * _CALL_WORD_COUNT), 8 * index)
            for index in range(_CALL_WORD_COUNT)
        )
        ops.call(ops.inttoptr(address, signature.as_pointer()), arguments)
    return ops


def run_batch(shape: tuple[int, ...], *calls: KernelCall) -> None:
    """Run `calls` in turn for each index of `shape`, to which `BatchArgument` arguments broadcast.

    A kernel then finds the previous one's output in the processor's cache, and the GIL is
    released only once.
    """
    table = np.zeros((*shape, len(calls), _CALL_WORD_COUNT), np.int64)
    for index, call in enumerate(calls):
        for position, value in enumerate(call):
            table[..., index, position] = _convert_to_words(value)
    get_host_kernel(_generate_batch_kernel)(table, table.size // _CALL_WORD_COUNT)


def pad_to_tiles(values: Array, tile_size: int, dtype: DTypeLike, *, repeats: bool) -> Array:
    """Pad axis 0 of `values` to a multiple of `tile_size`, as the kernels traverse it.

    The last tile ends at the last entry, and so overlaps the tile before it. The entries of the
    overlap are duplicated if `repeats` is set, and are otherwise zero in the last tile.
    """
    last_start, overlap = len(values) - len(values) % tile_size, -len(values) % tile_size
    if not overlap:
        return np.ascontiguousarray(values, dtype)
    padded = np.concatenate(
        [values[:last_start], values[-tile_size:]], dtype=dtype, casting="unsafe"
    )
    if not repeats:
        padded[last_start : last_start + overlap] = 0
    return padded


def unpad_from_tiles(values: Array, length: int, tile_size: int) -> Array:
    """Invert `pad_to_tiles`, whose input had `length` entries."""
    if len(values) == length:
        return values
    last_start = length - length % tile_size
    return np.concatenate([values[:last_start], values[len(values) - length + last_start :]])


def describe_matrix(values: Array) -> tuple[MemoryLayout, tuple[Array, int, int, int]]:
    """Return the layout of `values`, and the leading arguments of a kernel that reads it."""
    is_column_major = values.strides[1] != values.itemsize
    stride = values.strides[1 if is_column_major else 0]
    return MemoryLayout(values.dtype, is_column_major), (
        values,
        stride,
        len(values),
        values.shape[1],
    )


def allocate_aligned_bytes(buffer_pool: BufferPool | None, name: str, size: int) -> Array:
    """Return at least `size` bytes that start on a cache line: a pooled buffer, or new memory."""
    if buffer_pool is None:
        return allocate_aligned((size,), np.uint8)
    buffer = buffer_pool.get_array(name, (size + CACHE_LINE_BYTES,), np.uint8)
    return buffer[-get_address(buffer) % CACHE_LINE_BYTES :]
