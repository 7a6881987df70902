"""A block's values as 2-bit codes, with the part of SciPy's sparse interface that steps use."""

import copy
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from streampca.backends.coded import GROUP_SIZE, LEVEL_COUNT, SWEEP_GROUP_COUNT
from streampca.basics import (
    FLOAT64,
    Array,
    DType,
    allocate_aligned,
    ceil_div,
    get_length,
    split_range,
    view_read_only,
)
from streampca.blocks.entries import CODED_FORMAT

type _Index = slice | Array | Sequence[int]

MAX_VECTOR_BYTES = 64
"""The kernels multiply this much of each row of a thin matrix at once."""
_BAND_COLUMN_COUNT = 4096  # it bounds the length of a float32 sum, and the size of the terms
_BAND_VALUE_COUNT = 1 << 18  # to stay in a core's cache
_SAMPLED_LENGTH = 16


def _count_lanes(count: int, dtype: DType) -> int:
    """Return the width of the kernel for `count` vectors. Each width is compiled once."""
    max_count = MAX_VECTOR_BYTES // dtype.itemsize
    return next(each for each in (1, max_count // 2, max_count) if each >= count)


def _unpack_columns(codes: Array, columns: Array) -> Array:
    """Return the codes of `columns`, as a row for each column and a byte for each code."""
    unpacked: Array = codes[columns // GROUP_SIZE]
    unpacked >>= (2 * (columns % GROUP_SIZE)).astype(np.uint8)[:, None]
    unpacked &= 3
    return unpacked


def _take_columns(codes: Array, columns: Array) -> Array:
    taken = np.zeros((ceil_div(len(columns), GROUP_SIZE), codes.shape[1]), np.uint8)
    for position in range(GROUP_SIZE):
        unpacked = _unpack_columns(codes, columns[position::GROUP_SIZE])
        unpacked *= 4**position
        taken[: len(unpacked)] |= unpacked
    return taken


class CodedMatrix:
    """The n×d matrix X[i, j] = `data`[code[i, j], j].

    Bits 2p and 2p + 1 of `codes[g, i]` are code[i, 4g + p]. The 4×d `data` takes the place of a
    sparse matrix's stored values, so a step that maps each value by its column applies to it.
    """

    format = CODED_FORMAT
    __array_ufunc__ = None  # so that NumPy defers to __rmatmul__

    def __init__(self, codes: Array, levels: Array) -> None:
        self.codes, self._levels = codes, levels
        self.shape = codes.shape[1], levels.shape[1]

    @cached_property
    def counts(self) -> Array:
        """4×d: the number of rows with each code."""
        return self.sum_by_level(np.ones(self.shape[0]))

    @cached_property
    def data(self) -> Array:
        """The levels. One that a column lacks is replaced, so that no check of values sees it."""
        levels, counts = self._levels, self.counts
        most_frequent = np.take_along_axis(levels, counts.argmax(axis=0)[None], axis=0)
        return view_read_only(np.where(counts > 0, levels, most_frequent))

    def with_data(self, data: Array) -> CodedMatrix:
        matrix = copy.copy(self)
        matrix.data = matrix._levels = data
        return matrix

    def __getitem__(self, key: _Index | tuple[slice, _Index]) -> CodedMatrix:
        """Return a copy of `[rows]` or of `[:, columns]`."""
        if not isinstance(key, tuple):
            codes = self.codes[:, key].copy() if isinstance(key, slice) else self.codes.take(key, 1)
            return CodedMatrix(codes, self._levels)
        columns = np.arange(self.shape[1])[key[1]]
        return CodedMatrix(_take_columns(self.codes, columns), self._levels[:, columns])

    def iter_dense_bands(self) -> Iterator[tuple[slice, Array]]:
        """Yield each band of columns, with a column-major copy of its values."""
        for band in split_range(self.shape[1], _BAND_VALUE_COUNT // self.shape[0]):
            codes = _unpack_columns(self.codes, np.arange(band.start, band.stop))
            yield band, np.take_along_axis(self.data.T[band], codes, axis=1).T

    def toarray(self) -> Array:
        out = np.empty(self.shape, self.data.dtype, order="F")
        for band, values in self.iter_dense_bands():
            out[:, band] = values
        return out

    def nonzero(self) -> tuple[Array, ...]:
        return self.toarray().nonzero()

    def _add_band_product(
        self, band: slice, terms: Array, rows: Array, is_transposed: bool
    ) -> None:
        from streampca.backends.coded.kernels import add_indicator_product

        codes = self.codes[band.start // GROUP_SIZE : ceil_div(band.stop, GROUP_SIZE)]
        add_indicator_product(codes, terms, rows, is_transposed=is_transposed)

    def _iter_zero_terms(self, lane_count: int, dtype: DType) -> Iterator[tuple[slice, Array]]:
        for band in split_range(self.shape[1], _BAND_COLUMN_COUNT):
            length = get_length(band) + -get_length(band) % (SWEEP_GROUP_COUNT * GROUP_SIZE)
            yield band, allocate_aligned((length, LEVEL_COUNT, lane_count), dtype)

    def multiply(self, operand: Array, dtype: DType) -> Array:
        """Return X @ `operand` in `dtype`. A row of `operand` has at most `MAX_VECTOR_BYTES`."""
        count, total = operand.shape[1], None
        for band, terms in self._iter_zero_terms(_count_lanes(count, dtype), dtype):
            factors = (np.ascontiguousarray(each[band], dtype) for each in (self.data.T, operand))
            np.einsum("jc,jk->jck", *factors, out=terms[: get_length(band), :, :count])
            rows = allocate_aligned((self.shape[0], terms.shape[2]), dtype)
            self._add_band_product(band, terms, rows, False)
            total = rows if total is None else np.add(total, rows, out=total)
        assert total is not None
        return total[:, :count]

    def iter_level_sums(self, operand: Array, dtype: DType) -> Iterator[tuple[slice, Array]]:
        """Yield each band of d columns, with the d×4×k sums by code of the n×k `operand`."""
        count = operand.shape[1]
        rows = allocate_aligned((self.shape[0], _count_lanes(count, dtype)), dtype)
        rows[:, :count] = operand
        for band, terms in self._iter_zero_terms(rows.shape[1], dtype):
            self._add_band_product(band, terms, rows, True)
            yield band, terms[: get_length(band), :, :count]

    def sum_by_level(self, weights: Array) -> Array:
        """Return the 4×d sums of the `weights` of the rows with each code."""
        sums = np.empty((LEVEL_COUNT, self.shape[1]))
        for band, band_sums in self.iter_level_sums(weights[:, None], FLOAT64):
            sums[:, band] = band_sums[..., 0].T
        return sums

    def __matmul__(self, vector: Array) -> Array:
        return self.multiply(vector[:, None], FLOAT64)[:, 0]

    def __rmatmul__(self, weights: Array) -> Array:
        sums = self.counts if (weights == 1).all() else self.sum_by_level(weights)
        return np.asarray((sums * self.data).sum(axis=0))


def encode_values(values: Array) -> CodedMatrix | None:
    """Return the dense `values` as codes, or None if over four are distinct. NaN counts as one."""
    if values.dtype == bool:  # the kernel compares bytes, and any nonzero byte is True
        values = values.view(np.uint8) != 0
    row_count, column_count = values.shape
    sample = values[:: 1 + row_count // _SAMPLED_LENGTH, :: 1 + column_count // _SAMPLED_LENGTH]
    levels = np.unique(sample)
    while len(levels) <= LEVEL_COUNT:
        from streampca.backends.coded.encoder import assign_codes

        codes, other_values = assign_codes(values, np.resize(levels, LEVEL_COUNT))
        if len(extended := np.union1d(levels, other_values)) == len(levels):
            return create_coded_matrix(codes, levels, column_count)
        levels = extended
    return None


def create_coded_matrix(codes: Array, levels: ArrayLike, column_count: int) -> CodedMatrix:
    """Return the matrix in which all columns have the same `levels`, of which there are 1 to 4."""
    table = np.resize(np.array(levels, FLOAT64), (LEVEL_COUNT, 1))
    return CodedMatrix(codes, np.broadcast_to(table, (LEVEL_COUNT, column_count)))
