"""The counting and failing sources observe a job without changing its result."""

import numpy as np
import pytest

import streampca
from tests import stores
from tests.reference import make_factor_data
from tests.sources import count_command_reads, open_counting, open_failing

X = make_factor_data(300, 20).astype("f4")


def count_rows(reads):
    return sum(rows.stop - rows.start for rows, _ in reads)


@pytest.mark.parametrize("source_type", ["array", "hdf5", "zarr", "glob", "csr", "dask"])
def test_counting_source_records_each_read_once(source_type, large_job):
    data, options = stores.SOURCES[source_type](X), {"solver": "covariance", "threads": 1}
    handle, reads = open_counting(data)
    model = streampca.fit(streampca.open(handle), 3, **options)
    assert count_rows(reads) == model.passes * len(X)
    np.testing.assert_array_equal(model.components, streampca.fit(data, 3, **options).components)


def test_failing_source_interrupts_resumable_fit(large_job, tune):
    tune(max_unsaved_seconds=0)
    path, options = stores.write_hdf5(X), {"solver": "covariance", "checkpoint": "saved"}
    with pytest.raises(KeyboardInterrupt):
        streampca.fit(open_failing(path, 19), 3, threads=1, **options)
    handle, reads = open_counting(path)
    streampca.fit(handle, 3, threads=1, **options)
    assert 0 < count_rows(reads) < len(X)


def test_count_command_reads_records_reads_of_paths(shell):
    with count_command_reads() as reads:
        shell("fit", stores.write_hdf5(X), "-k", 2, "--out", "run")
    assert count_rows(reads) >= len(X)
