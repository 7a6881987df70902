"""Read opened inputs directly through their `Source`."""

import pickle

import numpy as np

import streampca
from streampca.basics import BufferPool


def assert_reads(data, expected, **options):
    """Assert that an unpickled source reads `expected`, both whole and in an unaligned region."""
    opened = streampca.open(data, **options)
    source, x = pickle.loads(pickle.dumps(opened.source)), expected.reshape(len(expected), -1)
    assert source.shape == x.shape
    with BufferPool() as buffer_pool:
        for region in (np.s_[0 : len(x), 0 : x.shape[1]], np.s_[len(x) // 2 : len(x), 45:700]):
            np.testing.assert_array_equal(source.read(*region, buffer_pool), x[region])
    return opened


def read_matrix(data, **options):
    """Read the matrix in blocks that are not aligned with files or row groups."""
    source = streampca.open(data, **options).source
    rows, width = source.shape
    with BufferPool() as buffer_pool:
        blocks = [slice(start, min(start + 7, rows)) for start in range(0, rows, 7)]
        return np.vstack(
            [source.read(block, slice(0, width), buffer_pool).copy() for block in blocks]
        )
