"""The content digest of each input: a 64-bit hash, independent of chunks, dtype and sparsity.

A row's hash is Σⱼ wⱼ·kⱼ modulo 2⁶⁴, where wⱼ holds the bits of value j as a float64 and kⱼ is a
fixed pseudo-random odd number. Zeros add nothing, and every NaN has the bits of NumPy's `nan`. Each
row's hash is mixed with its index, and an input's digest is their sum. It is not cryptographic.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from streampca.basics import ROWS, Array, BufferPool, Matrix, shift_range, split_range
from streampca.blocks import entries
from streampca.blocks.block import Block
from streampca.execution.passes import BlockPass

_TILE_SIZE = 1 << 16  # values; a tile stays in the CPU cache
_MODULUS = 1 << 64


def _mix_bits(values: Array) -> Array:
    """Apply SplitMix64's output function (Steele, Lea and Flood, 2014). Models store the result."""
    words = (values + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(words ^ (words >> np.uint64(31)))


def _convert_to_words(values: Array, buffer_pool: BufferPool) -> Array:
    """Return the float64 bits of `values`, with the high 32 bits XORed into the low 32 bits."""
    floats = buffer_pool.get_array("digest", values.shape, np.float64)
    np.add(values, 0.0, out=floats, dtype=np.float64)  # −0 becomes 0
    if not entries.is_all_finite(values):  # a NaN's sign and payload depend on what made it
        np.putmask(floats, np.isnan(floats), np.nan)
    words = floats.view(np.uint64)
    high_bits = buffer_pool.get_array("digest high", values.shape, np.uint64)
    words ^= np.right_shift(words, np.uint64(32), out=high_bits)
    return words


def _hash_rows(block: Matrix, keys: Array, buffer_pool: BufferPool) -> Array:
    if entries.is_dense(block):
        tiles = split_range(len(block), _TILE_SIZE // len(keys))
        return np.concatenate(
            [np.einsum("ij,j", _convert_to_words(block[tile], buffer_pool), keys) for tile in tiles]
        )
    block = block.tocsr()
    cumulative = np.zeros(len(block.data) + 1, np.uint64)
    np.cumsum(_convert_to_words(block.data, buffer_pool) * keys[block.indices], out=cumulative[1:])
    return np.asarray(np.diff(cumulative[block.indptr]))


def _find_extremes(block: Matrix) -> tuple[float, float]:
    """Return the minimum and maximum of `block`, with NaN counted as zero."""
    values = np.nan_to_num(entries.get_values(block))
    if values.size < block.shape[0] * block.shape[1]:
        return float(values.min(initial=0)), float(values.max(initial=0))
    return float(values.min()), float(values.max())


@dataclass(frozen=True)
class Digest:
    total: int = 0
    min_value: float = np.inf
    max_value: float = -np.inf
    """The extremes of the first nonconstant block. They are equal only if all values are."""

    @property
    def is_constant(self) -> bool:
        return not self.min_value < self.max_value

    def merge(self, other: Digest) -> Digest:
        total = (self.total + other.total) % _MODULUS
        return Digest(
            total,
            min_value=min(self.min_value, other.min_value),
            max_value=max(self.max_value, other.max_value),
        )


@dataclass(frozen=True, eq=False)
class DigestPass(BlockPass[dict[int, Digest]]):
    """Each input's digest, keyed by its first row. A block must contain whole rows."""

    first_rows: Array
    feature_count: int

    label = "checksums"

    @cached_property
    def _keys(self) -> Array:
        return _mix_bits(np.arange(self.feature_count, dtype=np.uint64)) | np.uint64(1)

    def create_state(self) -> dict[int, Digest]:
        return {}

    def add_block(self, state: dict[int, Digest], block: Block, buffer_pool: BufferPool) -> None:
        start, stop, first_rows = block.rows.start, block.rows.stop, self.first_rows
        overlapping = np.unique(
            first_rows[first_rows.searchsorted(start, "right") - 1 : first_rows.searchsorted(stop)]
        )
        for first, end in itertools.pairwise([*overlapping.tolist(), stop]):
            rows = slice(max(first, start), end)
            values = entries.slice_vectors(block.values, ROWS, shift_range(rows, -start))
            row_indices = np.arange(rows.start - first, rows.stop - first, dtype=np.uint64)
            hashes = _mix_bits(_hash_rows(values, self._keys, buffer_pool) + _mix_bits(row_indices))
            previous = state.get(first, Digest())
            min_value, max_value = (
                _find_extremes(values)
                if previous.is_constant
                else (previous.min_value, previous.max_value)
            )
            state[first] = previous.merge(
                Digest(int(hashes.sum()), min_value=min_value, max_value=max_value)
            )

    def merge(self, first: dict[int, Digest], second: dict[int, Digest]) -> dict[int, Digest]:
        for row, digest in second.items():
            first[row] = first.get(row, Digest()).merge(digest)
        return first
