"""Outer indexing of arrays and of sparse or tabular sources, against NumPy."""

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import streampca
from streampca.basics import BufferPool
from streampca.readers.indexing.axis_indexer import ABSENT
from streampca.readers.indexing.indexed_reader import IndexedReader
from streampca.readers.indexing.indexed_source import IndexedSource


def draw_indices(rng, size, *, may_be_absent):
    if rng.random() < 0.2:
        return np.arange(size)
    indices = rng.permutation(size)[: rng.integers(1, size + 1)]
    indices = np.sort(indices) if rng.random() < 0.6 else indices
    if may_be_absent and rng.random() < 0.3:
        indices = np.insert(indices, rng.integers(0, len(indices) + 1, 3), ABSENT)
    return indices


def replace_whole_axes(indices, shape):
    pairs = zip(indices, shape, strict=True)
    return [None if np.array_equal(each, np.arange(size)) else each for each, size in pairs]


def draw_region(rng, indices):
    return tuple(slice(*sorted(rng.choice(len(each) + 1, 2, replace=False))) for each in indices)


@pytest.mark.parametrize("layout", ["chunked", "contiguous", "fortran"])
def test_indexed_reader_matches_numpy(layout, tune):
    tune(selection_window_bytes=600)
    rng = np.random.default_rng(0)
    values = rng.normal(size=(19, 16, 17))
    if layout == "chunked":
        with h5py.File(path := "x.h5", "w") as file:
            file.create_dataset("x", data=values, chunks=(2, 3, 4))
    else:
        np.save(path := "x.npy", np.asfortranarray(values) if layout == "fortran" else values)
    stored = streampca.open(path, sample_axes=0).source.reader
    padded = np.pad(values, (0, 1), constant_values=np.nan)  # ABSENT is the last index
    for _ in range(40):
        indices = [draw_indices(rng, size, may_be_absent=True) for size in values.shape]
        region = draw_region(rng, indices)
        with BufferPool() as buffer_pool:
            actual = IndexedReader(stored, replace_whole_axes(indices, values.shape)).read_region(
                region, buffer_pool
            )
        np.testing.assert_array_equal(actual, padded[np.ix_(*indices)][region])


@pytest.mark.parametrize("layout", ["csr", "csc", "parquet"])
def test_indexed_source_matches_numpy(layout, tune):
    tune(selection_window_bytes=600)
    rng = np.random.default_rng(0)
    values = rng.poisson(0.7, (30, 20)).astype(float)
    pd.DataFrame(values).add_prefix("c").to_parquet("x.parquet", row_group_size=7)
    data = "x.parquet" if layout == "parquet" else scipy.sparse.coo_array(values).asformat(layout)
    stored = streampca.open(data).source
    padded = np.pad(values, (0, 1), constant_values=0 if stored.sparse else np.nan)
    for _ in range(40):
        rows = draw_indices(rng, 30, may_be_absent=False)
        columns = draw_indices(rng, 20, may_be_absent=True)
        expected, region = padded[np.ix_(rows, columns)], draw_region(rng, (rows, columns))
        is_flipped = None if stored.sparse else rng.random(len(columns)) < 0.3
        if is_flipped is not None:
            expected = np.where(is_flipped, 2 - expected, expected)
        indices = replace_whole_axes((rows, columns), values.shape)
        source = IndexedSource(stored, *indices, is_flipped=is_flipped)
        with BufferPool() as buffer_pool:
            block = source.read(*region, buffer_pool)
            assert block.size <= source.bound_value_count(block.shape)
            np.testing.assert_array_equal(
                block.toarray() if stored.sparse else block, expected[region]
            )
