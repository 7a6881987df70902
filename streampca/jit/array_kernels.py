"""Define a kernel over NumPy arrays, which is compiled for the host and for each set of dtypes.

A kernel compiles in about 10 ms, so nothing is cached on disk. Import this module lazily.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np
from llvmlite import ir

from streampca.basics import Array, DType
from streampca.jit.ir_builder import (
    DOUBLE,
    FLOAT,
    INT64,
    KernelBuilder,
    Term,
)
from streampca.jit.kernel_cache import get_host_kernel


@dataclass(frozen=True)
class ArrayArgument:
    """Emits the loads and stores of a flat array. Indexing widens an integer to 64 bits."""

    builder: KernelBuilder
    address: ir.Value
    dtype: DType

    @property
    def item_type(self) -> ir.Type:
        if self.dtype.kind == "f":
            return {4: FLOAT, 8: DOUBLE}[self.dtype.itemsize]
        return ir.IntType(8 * self.dtype.itemsize)

    def get_address(self, *index: Term) -> ir.Value:
        offset = self.builder.sum_terms(*index), self.dtype.itemsize
        return self.builder.sum_terms(self.address, offset)

    def load_vector(self, lane_count: int, *index: Term) -> ir.Value:
        vector_type = ir.VectorType(self.item_type, lane_count)
        return self.builder.load_at(vector_type, self.get_address(*index))

    def load_doubles(self, lane_count: int, *index: Term) -> ir.Value:
        """Load `lane_count` values as a float64 vector."""
        builder = self.builder
        convert = {"f": builder.fpext, "i": builder.sitofp, "u": builder.uitofp}[self.dtype.kind]
        return convert(self.load_vector(lane_count, *index), ir.VectorType(DOUBLE, lane_count))

    def accumulate(self, term: ir.Value, *index: Term) -> None:
        """Add the floating-point scalar or vector `term` to the values from `index` on."""
        builder, address = self.builder, self.get_address(*index)
        total = builder.fadd(builder.load_at(term.type, address), term, flags=["contract"])
        builder.store_at(total, address)

    def __getitem__(self, index: Term) -> ir.Value:
        value = self.builder.load_at(self.item_type, self.get_address(index))
        if self.dtype.kind == "f":
            return value
        return (self.builder.sext if self.dtype.kind == "i" else self.builder.zext)(value, INT64)

    def __setitem__(self, index: Term, value: ir.Value) -> None:
        if self.dtype.kind != "f":
            value = self.builder.trunc(value, self.item_type)
        self.builder.store_at(value, self.get_address(index))

    def get_range(self, major: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Return the start and stop of the entries of `major`, if this array is an `indptr`."""
        return self[major], self[self.builder.sum_terms(major, 1)]


def split_for_unrolling(
    builder: KernelBuilder, start: ir.Value, stop: ir.Value, step: int
) -> list[tuple[ir.Value, ir.Value, int]]:
    """Return the `for_range` arguments of a loop with `step`, and of one over the remainder."""
    middle = builder.sub(stop, builder.urem(builder.sub(stop, start), INT64(step)))
    return [(start, middle, step), (middle, stop, 1)]


def define_kernel(emit: Callable[..., None]) -> Callable[..., None]:
    """Turn `emit(builder, *arguments, **constants)` into `kernel(*arguments, **constants)`.

    An argument is an integer or a C-contiguous array, which `emit` gets as an `ArrayArgument`.
    The `constants` are known at compile time.
    """

    def generate(dtypes: tuple[DType | None, ...], *constants: tuple[str, object]) -> KernelBuilder:
        builder = KernelBuilder(len(dtypes))
        arguments = (
            value if dtype is None else ArrayArgument(builder, value, dtype)
            for value, dtype in zip(builder.function.args, dtypes, strict=True)
        )
        emit(builder, *arguments, **dict(constants))
        return builder

    def run_kernel(*arguments: Array | int, **constants: Hashable) -> None:
        arrays = (value for value in arguments if isinstance(value, np.ndarray))
        if not all(array.flags.c_contiguous and array.dtype.isnative for array in arrays):
            raise ValueError(f"{emit.__name__} needs C-contiguous arrays of native byte order.")
        dtypes = tuple(each.dtype if isinstance(each, np.ndarray) else None for each in arguments)
        get_host_kernel(generate, dtypes, *constants.items())(*arguments)

    return run_kernel
