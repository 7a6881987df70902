"""The CPU device: NumPy arrays, with tuned kernels for dense, sparse, coded and int16 panels."""

import copy
from dataclasses import dataclass
from typing import Self

import numpy as np

from streampca.backends import blas, columnwise
from streampca.backends.coded.panel import CodedPanel
from streampca.backends.dense import DensePanel
from streampca.backends.device import Device
from streampca.backends.float64 import FLOAT64_PRECISION
from streampca.backends.integer.precision import Int16Precision
from streampca.backends.panel import FitPanel, Panel
from streampca.backends.precision import Precision
from streampca.basics import FLOAT64, Array, BufferPool, DType, allocate_aligned
from streampca.blocks.block import Block
from streampca.blocks.entries import copy_with_cast, is_coded, is_column_major, is_dense
from streampca.blocks.moments import Mean, Moments
from streampca.tuning import get_tuning


class CpuDensePanel(DensePanel):
    """A dense panel whose kernels work in place, and bound the error of their float32 sums."""

    def __init__(self, device: Device, values: Array, dtype: DType) -> None:
        super().__init__(device, values, dtype)
        self.host_values = values

    @classmethod
    def _load_shifted(
        cls,
        device: Device,
        values: Array,
        shift: Array,
        dtype: DType,
        buffer_pool: BufferPool | None,
    ) -> Self:
        fortran = is_column_major(values)
        if buffer_pool is None:
            out = np.empty(values.shape, dtype, order="F" if fortran else "C")
        elif values.dtype == dtype and values.flags.writeable and values.flags.forc:
            out = values
        else:
            out = buffer_pool.get_array("panel", values.shape, dtype, fortran=fortran)
        is_slow_to_read = values.dtype == np.float16 or not values.flags.forc
        if is_slow_to_read and np.can_cast(values.dtype, dtype):
            copy_with_cast(values, out)
            values = out
        columnwise.subtract_from_rows(values, shift, out)
        return cls(device, out, dtype)

    def _sum_columns(self, weights: Array | None) -> Array:
        if weights is None:
            return columnwise.sum_columns(self.values)
        return columnwise.sum_weighted_columns(self.values, weights)

    def _sum_column_squares(self) -> Array:
        squares = columnwise.sum_column_squares(self.values)
        if self.dtype != FLOAT64 and (columns := np.flatnonzero(squares < 1e-25)).size:
            # These squares may have underflowed, which would make their features look constant.
            columns = columns[np.asarray(self.values.any(axis=0))[columns]]
            squares[columns] = np.square(self.values[:, columns], dtype=float).sum(axis=0)
        return squares

    def subtract(self, vector: Array) -> None:
        if self._row_factors is None:
            columnwise.subtract_from_rows(self.values, vector.astype(self.dtype), self.values)
        else:
            super().subtract(vector)

    def copy_shifted(self, vector: Array, buffer_pool: BufferPool) -> Self:
        panel, fortran = copy.copy(self), is_column_major(self.values)
        out = buffer_pool.get_array("panel", self.shape, self.dtype, fortran=fortran)
        panel.values = panel.host_values = out
        if self._row_factors is None:
            columnwise.subtract_from_rows(self.values, vector.astype(self.dtype), out)
        else:
            out[...] = self.values
            panel.subtract(vector)
        return panel

    def multiply(self, matrix: Array) -> Array:
        return blas.multiply_thin(self.values, matrix)

    def add_transposed_product(self, matrix: Array, out: Array) -> None:
        blas.add_thin_product(out, self.values.T, matrix)

    def add_scatter(self, out: Array) -> None:
        blas.add_scatter(out, self.values)

    def sum_row_squares(self) -> Array:
        return np.asarray(np.einsum("ij,ij->i", self.values, self.values), float)

    def sum_squares(self) -> float:
        """Sum short batches in the panel's dtype, and then the batches in float64."""
        flat = self.values.ravel("K")
        split = flat.size - flat.size % columnwise.SUM_BATCH_SIZE
        batches, tail = flat[:split].reshape(-1, columnwise.SUM_BATCH_SIZE), flat[split:]
        return float(np.vecdot(batches, batches).sum(dtype=float)) + float(tail @ tail)

    def sum_residual_squares(self, left: Array, right: Array, product: Array) -> float:
        blas.add_product(self.values, left, right.T, -1.0)
        return self.sum_squares()


@dataclass(frozen=True)
class CpuDevice(Device):
    """The default device. It imports scipy.sparse and LLVM only when a block needs them."""

    module_name: str = "numpy"
    handle: object = "cpu"

    dense_panel_type = CpuDensePanel
    supports_quantization = True

    def to_device(self, values: Array) -> Array:
        return values

    def to_host(self, values: Array) -> Array:
        return values

    def cast(self, values: Array, dtype: DType) -> Array:
        return values.astype(dtype, copy=False)

    def allocate_zeros(
        self, shape: tuple[int, ...], dtype: DType, *, fortran: bool = False
    ) -> Array:
        return allocate_aligned(shape, dtype, fortran=fortran)

    def subtract_outer(self, out: Array, left: Array, right: Array) -> None:
        blas.subtract_outer(out, left, right)

    def center_block(
        self,
        block: Block,
        precision: Precision,
        buffer_pool: BufferPool | None,
        *,
        measures_squares: bool,
    ) -> tuple[FitPanel, Moments]:
        if is_coded(block.values):
            return CodedPanel.center_block(block, precision)
        if not is_dense(block.values):
            from streampca.backends.sparse import SparsePanel

            return SparsePanel.center_block(
                block, precision.dtype, owns_indices=buffer_pool is None
            )
        if isinstance(precision, Int16Precision):
            from streampca.backends.integer.panel import IntegerPanel

            if min(block.values.shape) >= precision.instructions.tile_width:
                return IntegerPanel.center_block(
                    block, precision.instructions, buffer_pool, precision.segment_length
                )
            precision = FLOAT64_PRECISION  # the block is smaller than one tile
        return super().center_block(
            block, precision, buffer_pool, measures_squares=measures_squares
        )

    def shift_block(
        self,
        block: Block,
        mean: Mean,
        std: Array,
        factor: Array | None,
        dtype: DType,
        buffer_pool: BufferPool | None,
    ) -> Panel:
        if is_dense(block.values):
            return super().shift_block(block, mean, std, factor, dtype, buffer_pool)
        if is_coded(block.values):
            return CodedPanel.shift_block(block, mean, dtype)
        from streampca.backends.sparse import SparsePanel

        return SparsePanel.shift_block(
            block, mean, std, factor, dtype, owns_indices=buffer_pool is None
        )


CPU_DEVICE = CpuDevice()


def get_device() -> Device:
    """Return the device for jobs that start in this context."""
    return get_tuning().device or CPU_DEVICE
