"""A device: where panels are stored and multiplied."""

import importlib
from dataclasses import dataclass
from types import ModuleType
from typing import ClassVar

import numpy as np

from streampca.backends.dense import DensePanel
from streampca.backends.panel import DeviceArray, FitPanel, Panel
from streampca.backends.precision import Precision
from streampca.basics import FLOAT32, FLOAT64, Array, BufferPool, DType
from streampca.blocks.block import Block
from streampca.blocks.entries import is_dense
from streampca.blocks.moments import Mean, Moments


@dataclass(frozen=True)
class Device:
    """A device of any library that implements the array API standard with mutable arrays.

    It supports dense blocks, with the standard's functions only. A subclass adds tuned kernels and
    other panel types, as `CpuDevice` does. Devices are pickled with the passes that use them.
    """

    module_name: str
    """The name of the library's array namespace."""
    handle: object
    """The value of that library's `device` argument."""

    dense_panel_type: ClassVar[type[DensePanel]] = DensePanel
    supports_quantization: ClassVar[bool] = False

    @property
    def namespace(self) -> ModuleType:
        return importlib.import_module(self.module_name)

    def to_device(self, values: Array) -> DeviceArray:
        """Transfer `values` in their own dtype, or in the nearest one that the library has.

        The result may share their memory.
        """
        dtype = values.dtype.newbyteorder("=")
        if not hasattr(self.namespace, dtype.name):
            dtype = FLOAT32 if np.can_cast(dtype, FLOAT32) else FLOAT64
        result: DeviceArray = self.namespace.asarray(np.asarray(values, dtype), device=self.handle)
        return result

    def to_host(self, values: DeviceArray) -> Array:
        """Return `values` as a NumPy array, which may share their memory."""
        return np.from_dlpack(values, device="cpu")

    def cast(self, values: DeviceArray, dtype: DType) -> DeviceArray:
        """Return `values` in `dtype`, without a copy if they have it already."""
        xp = self.namespace
        result: DeviceArray = xp.astype(values, getattr(xp, dtype.name), copy=False)
        return result

    def allocate_zeros(
        self, shape: tuple[int, ...], dtype: DType, *, fortran: bool = False
    ) -> DeviceArray:
        """Return an array of zeros. `fortran` is a hint, since the standard has no memory order."""
        xp = self.namespace
        result: DeviceArray = xp.zeros(shape, dtype=getattr(xp, dtype.name), device=self.handle)
        return result

    def subtract_outer(self, out: DeviceArray, left: DeviceArray, right: DeviceArray) -> None:
        """Subtract the outer product of the vectors `left` and `right` from `out`."""
        out -= self.namespace.astype(left[:, None] * right, out.dtype, copy=False)

    def create_dense_panel(self, values: Array) -> DensePanel:
        """Return the float32 or float64 `values` as a panel, which may share their memory."""
        return self.dense_panel_type(self, self.to_device(values), values.dtype)

    def _require_dense(self, block: Block) -> None:
        if not is_dense(block.values):
            raise NotImplementedError(f"{self} does not support sparse blocks.")

    def center_block(
        self,
        block: Block,
        precision: Precision,
        buffer_pool: BufferPool | None,
        *,
        measures_squares: bool,
    ) -> tuple[FitPanel, Moments]:
        """Return the panel √w (x − m) and the moments of `block`, whose weighted mean is m.

        With a `buffer_pool`, the panel may use its buffers or overwrite `block`. Unless
        `measures_squares`, the `Moments.squares` of a `DensePanel` are zero.
        """
        self._require_dense(block)
        return self.dense_panel_type.center_block(
            self, block, precision.dtype, buffer_pool, measures_squares=measures_squares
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
        """Return the panel √w (x − `mean`), with `buffer_pool` as in `center_block`.

        The columns' `std` and `factor` are not applied. They determine the accuracy required.
        """
        self._require_dense(block)
        return self.dense_panel_type.shift_block(self, block, mean, std, dtype, buffer_pool)
