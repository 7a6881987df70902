"""Dense panels: the centering that all devices share, and products in terms of the array API."""

import copy
from typing import TYPE_CHECKING, Self

import numpy as np

from streampca.backends.panel import DeviceArray, Panel
from streampca.basics import FLOAT64, Array, BufferPool, DType
from streampca.blocks.block import Block, require_finite
from streampca.blocks.moments import Mean, Moments

if TYPE_CHECKING:
    from streampca.backends.device import Device

_SAMPLED_ROW_COUNT = 16


def _estimate_mean(values: Array, weights: Array | None) -> Array:
    """Return the mean of a few rows, evenly spaced by weight. It is exact for a constant column."""
    origin = values[0 if weights is None else weights.argmax()].astype(float)
    if len(values) <= 4 * _SAMPLED_ROW_COUNT:
        if weights is None:
            return np.asarray(origin)
        return np.asarray(origin + weights @ (values - origin) / weights.sum())
    if weights is None:
        sample = values[:: len(values) // _SAMPLED_ROW_COUNT][:_SAMPLED_ROW_COUNT]
    else:
        cumulative_weights = weights.cumsum()
        quantiles = (np.arange(_SAMPLED_ROW_COUNT) + 0.5) / _SAMPLED_ROW_COUNT
        sample = values[cumulative_weights.searchsorted(quantiles * cumulative_weights[-1])]
    return np.asarray(origin + np.add.reduce(sample - origin) / _SAMPLED_ROW_COUNT)


def _round_shift(shift: Array, block_dtype: DType, dtype: DType) -> Array:
    """Return `shift` in `dtype` if that represents `block_dtype` exactly, and else in float64."""
    return shift.astype(dtype if np.can_cast(block_dtype, dtype) else FLOAT64)


class DensePanel(Panel):
    """P as one array on a device. A subclass may replace any kernel with a tuned one."""

    prefers_column_major = True

    def __init__(self, device: Device, values: DeviceArray, dtype: DType) -> None:
        self.device, self.values, self.dtype = device, values, dtype
        self.shape = (values.shape[0], values.shape[1])
        self._row_factors: DeviceArray | None = None

    @classmethod
    def center_block(
        cls,
        device: Device,
        block: Block,
        dtype: DType,
        buffer_pool: BufferPool | None,
        *,
        measures_squares: bool,
    ) -> tuple[Self, Moments]:
        """Subtract an estimate of the mean, and then the mean of the differences.

        The first subtraction is exact for values near the estimate, so a large mean costs no
        accuracy. See `Device.center_block`.
        """
        values, weights = block.values, block.weights
        weight = float(len(values) if weights is None else weights.sum())
        origin = _round_shift(_estimate_mean(values, weights), values.dtype, dtype)
        panel = cls._load_shifted(device, values, origin, dtype, buffer_pool)
        if weights is None:
            offset = panel._sum_columns(None) / weight
        else:
            offset = panel._sum_columns(weights / weight)
        require_finite(offset)
        panel.subtract(offset)
        panel.scale(None if weights is None else np.sqrt(weights), None)
        squares = np.zeros(len(offset))
        if measures_squares:
            require_finite(squares := panel._sum_column_squares())
        return panel, Moments(weight, Mean(origin.astype(float, copy=False), offset), squares)

    @classmethod
    def shift_block(
        cls,
        device: Device,
        block: Block,
        mean: Mean,
        std: Array,
        dtype: DType,
        buffer_pool: BufferPool | None,
    ) -> Self:
        """Subtract the rounded `mean`, and then its remainder if that matters beside `std`."""
        origin = _round_shift(mean.origin, block.values.dtype, dtype)
        panel = cls._load_shifted(device, block.values, origin, dtype, buffer_pool)
        remainder = (mean.origin - origin) + mean.offset
        if (np.abs(remainder) > std * (1e-15 if dtype == FLOAT64 else 5e-7)).any():
            panel.subtract(remainder)
        panel.scale(None if block.weights is None else np.sqrt(block.weights), None)
        return panel

    @classmethod
    def _load_shifted(
        cls,
        device: Device,
        values: Array,
        shift: Array,
        dtype: DType,
        buffer_pool: BufferPool | None,
    ) -> Self:
        """Return the panel `values` − `shift`, subtracted in at least the dtype of `shift`."""
        differences = device.cast(device.to_device(values), shift.dtype) - device.to_device(shift)
        return cls(device, device.cast(differences, dtype), dtype)

    def _transfer(self, vector: Array) -> DeviceArray:
        return self.device.to_device(vector.astype(self.dtype))

    def _sum_columns(self, weights: Array | None) -> Array:
        """Return each column's sum, weighted by any `weights`, in float64 on the host."""
        xp = self.device.namespace
        terms = self.values if weights is None else self.values * self._transfer(weights)[:, None]
        return self.device.to_host(xp.sum(terms, axis=0, dtype=xp.float64))

    def _sum_squares_along(self, axis: int) -> Array:
        values = self.device.cast(self.values, FLOAT64)
        return self.device.to_host(self.device.namespace.vecdot(values, values, axis=axis))

    def _sum_column_squares(self) -> Array:
        return self._sum_squares_along(-2)

    @property
    def nbytes(self) -> int:
        return self.shape[0] * (self.shape[1] + 1) * self.dtype.itemsize

    def transpose(self) -> Self:
        return type(self)(self.device, self.values.T, self.dtype)

    def subtract(self, vector: Array) -> None:
        if self._row_factors is None:
            self.values -= self._transfer(vector)
        else:
            self.device.subtract_outer(self.values, self._row_factors, self._transfer(vector))

    def scale(self, row_factors: Array | None, column_factors: Array | None) -> None:
        if row_factors is not None:
            self._row_factors = self._transfer(row_factors)
            self.values *= self._row_factors[:, None]
        if column_factors is not None:
            self.values *= self._transfer(column_factors)

    def copy_shifted(self, vector: Array, buffer_pool: BufferPool) -> Self:
        panel = copy.copy(self)
        panel.values = self.device.namespace.asarray(self.values, copy=True)
        panel.subtract(vector)
        return panel

    def to_dense(self) -> DeviceArray:
        return self.values

    def multiply(self, matrix: DeviceArray) -> DeviceArray:
        return self.values @ self.device.cast(matrix, self.dtype)

    def add_transposed_product(self, matrix: DeviceArray, out: DeviceArray) -> None:
        product = self.transpose().multiply(matrix)
        out += self.device.namespace.astype(product, out.dtype, copy=False)

    def add_scatter(self, out: DeviceArray) -> None:
        self.add_transposed_product(self.values, out)

    def sum_row_squares(self) -> Array:
        return self._sum_squares_along(-1)

    def sum_squares(self) -> float:
        return float(self.sum_row_squares().sum())

    def sum_residual_squares(
        self, left: DeviceArray, right: DeviceArray, product: DeviceArray
    ) -> float:
        self.values -= self.device.cast(left @ right.T, self.dtype)
        return self.sum_squares()
