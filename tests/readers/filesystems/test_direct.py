"""Direct reads of files that are larger than the page cache."""

import errno
import os
import random
import sys
from pathlib import Path

import numpy as np
import pytest

import streampca
from streampca.basics import BufferPool
from streampca.execution import resources
from streampca.readers.filesystems import direct, local
from streampca.readers.filesystems.base import ByteRange
from tests import stores
from tests.conftest import SOLVERS, force_large_job
from tests.reference import assert_matches_svd, make_counts, make_factor_data, preprocess

pytestmark = [
    pytest.mark.skipif(not direct.AVAILABLE, reason="this system has no direct reads"),
    pytest.mark.filterwarnings("ignore::UserWarning:anndata", "ignore::UserWarning:zarr"),
]
X = make_counts(150, 120)


@pytest.fixture
def direct_read_sizes(monkeypatch, tune):
    """Use direct reads for every file, and return the list of their sizes."""
    try:
        os.close(os.open("probe", os.O_CREAT | os.O_DIRECT))
    except OSError:
        pytest.skip("this file system has no direct reads")
    tune(page_cache_fraction=0, min_direct_bytes=0, min_prefetch_bytes=0)
    sizes, take = [], direct.ReadAhead.take

    def record_size(*arguments):
        if data := take(*arguments):
            sizes.append(len(data))
        return data

    monkeypatch.setattr(direct.ReadAhead, "take", record_size)
    return sizes


@pytest.mark.parametrize(
    "source_type",
    [
        "npy", "fortran npy", "glob", "mixed list", "hdf5", "hdf5 small chunks", "hdf5 frames",
        "hdf5 gzip", "zarr", "zarr raw", "zarr shards", "netcdf3", "h5ad csc", "anndata zarr",
    ],
)  # fmt: skip
def test_direct_reads_match_reference(source_type, direct_read_sizes):
    x = make_counts(40, 2100) if source_type == "hdf5 frames" else X
    data = stores.write_hdf5(x, chunks=(1, 2100)) if x is not X else stores.SOURCES[source_type](x)
    with force_large_job(block_length=41, panel_length=25):
        for solver in SOLVERS[x is not X :]:
            assert_matches_svd(model := streampca.fit(data, 3, solver=solver), preprocess(x))
        assert model.evaluate(data).within_tol
    assert direct_read_sizes


def test_each_byte_is_read_directly_once(direct_read_sizes, large_job):
    streampca.fit(stores.write_npy(X), 3, solver="covariance")
    assert sum(direct_read_sizes) == X.nbytes


def test_file_smaller_than_page_cache_uses_buffered_reads(direct_read_sizes, large_job, tune):
    tune(page_cache_fraction=2 * X.nbytes / resources.get_memory_limit())
    streampca.fit(stores.write_npy(X), 3)
    assert not direct_read_sizes
    streampca.fit(["x.npy"] * 3, 3)
    assert direct_read_sizes


def test_unsupported_o_direct_falls_back_to_buffered_reads(
    direct_read_sizes, large_job, monkeypatch
):
    def reject_direct_open(path, flags, *others, opener=os.open, **options):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return opener(path, flags, *others, **options)

    monkeypatch.setattr(os, "open", reject_direct_open)
    assert_matches_svd(streampca.fit(stores.write_npy(X), 3), preprocess(X))
    assert not direct_read_sizes


def test_truncated_file_is_named_in_error(direct_read_sizes, large_job):
    data = streampca.open(stores.write_npy(X))
    os.truncate("x.npy", X.nbytes // 2)
    with pytest.raises(streampca.InputError, match=r"x\.npy is shorter"):
        streampca.fit(data, 3)


@pytest.mark.parametrize("byte_range", [(0, 2**62), (2**64 - 2, 5)])
def test_range_past_end_of_file_raises(direct_read_sizes, byte_range):
    files, byte_ranges = local.LocalFiles(), [ByteRange(stores.write_npy(X), *byte_range)]
    files.bypass_cache(True)
    with BufferPool(1 << 20) as buffer_pool, pytest.raises(streampca.InputError, match="shorter"):
        files.prefetch(byte_ranges, buffer_pool)
        next(files.fetch(byte_ranges, buffer_pool))


def test_ring_buffer_returns_requested_bytes(direct_read_sizes):
    rng, content = random.Random(0), np.random.default_rng(0).bytes(1_000_003)
    Path("file").write_bytes(content)
    starts = rng.sample(range(len(content)), 400)
    ranges = [(start, min(rng.choice([1, 5000, 70_000]), len(content) - start)) for start in starts]
    ring = direct.ReadAhead(150_000)
    for index, (start, size) in enumerate(ranges):
        if index % 50 == 0:
            for next_range in ranges[index : index + 50]:
                ring.add("file", *next_range)
        while size and index % 7:  # some are never asked for
            data = ring.take("file", start, size)
            assert data == content[start : start + len(data)]
            start, size = start + len(data), size - len(data)
    assert ring.take("other", 0, 10) is None
    ring.close()


def test_only_uncached_ranges_are_prefetched(monkeypatch, large_job, tune):
    tune(min_prefetch_bytes=0)
    advised = []
    monkeypatch.setattr(os, "posix_fadvise", lambda _, start, size, __: advised.append(size))
    for cached in (True, False):
        monkeypatch.setattr(local, "_is_cached", lambda *_, cached=cached: cached)
        streampca.fit(stores.write_npy(make_factor_data(400, 8)), 3, solver="covariance")
        assert bool(advised) != cached


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can tell")
def test_is_cached_detects_newly_written_file():
    with open(stores.write_npy(np.eye(100)), "rb") as file:
        assert local._is_cached(file.fileno(), 5000)
        assert not local._is_cached(file.fileno(), 1 << 30)


def test_file_that_is_listed_twice_is_read_unmodified(direct_read_sizes):
    x = make_factor_data(2048, 256, offset=100)
    y = 1.1 * x[::-1]
    np.save("x.npy", x)
    np.save("y.npy", y)
    model = streampca.fit(["x.npy", "x.npy", "y.npy", "y.npy"], 3, threads=1)
    assert direct_read_sizes
    assert_matches_svd(model, preprocess(np.vstack([x, x, y, y])))
