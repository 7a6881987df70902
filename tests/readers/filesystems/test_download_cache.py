"""A job's local cache of downloaded byte ranges."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streampca.readers.filesystems import cache_file
from streampca.readers.filesystems.base import ByteRange
from streampca.readers.filesystems.downloads import DownloadCache

DATA = os.urandom(60)
RANGES = st.lists(st.tuples(st.integers(0, 40), st.integers(1, 20)), max_size=8)


@given(RANGES, RANGES)
def test_download_cache_has_range_only_if_fully_downloaded(downloaded, requested):
    (cache := DownloadCache()).set_directory("/var/tmp")
    for start, size in downloaded:
        cache.add(ByteRange("x", start, size), memoryview(DATA)[start : start + size])
    offsets = {offset for start, size in downloaded for offset in range(start, start + size)}
    for start, size in requested:
        assert cache.has(byte_range := ByteRange("x", start, size)) == (
            set(range(start, start + size)) <= offsets
        )
        assert not cache.has(byte_range) or cache.read(byte_range) == DATA[start : start + size]
    assert sum(cache.file._end_offsets) == len(offsets) and not cache.has(ByteRange("y", 0, 1))
    cache.close()


@pytest.mark.parametrize("reason", ["disk limit", "memory", "no directory", "disabled"])
def test_download_cache_stores_nothing_without_usable_disk(reason, tune, monkeypatch):
    tune(cache_disk_fraction=-1 if reason == "disk limit" else 0.5)
    monkeypatch.setattr(cache_file, "_is_in_memory", lambda directory: reason == "memory")
    (cache := DownloadCache()).set_directory(
        {"no directory": "absent", "disabled": None}.get(reason, ".")
    )
    cache.add(ByteRange("x"), memoryview(DATA))
    assert not cache.has(ByteRange("x")) and not os.listdir()
