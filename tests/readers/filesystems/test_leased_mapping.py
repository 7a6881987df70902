"""Reads that map the page cache under a read lease."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest

import streampca
from streampca.readers.filesystems import leased_mapping
from streampca.readers.filesystems.leased_mapping import LeasedMapping
from tests import stores
from tests.conftest import SOLVERS, force_large_job
from tests.reference import assert_matches_svd, make_counts, preprocess

CONTENT = np.random.default_rng(0).bytes(100_000)


@pytest.fixture
def descriptor():
    Path("file").write_bytes(CONTENT)
    with open("file", "rb") as file, LeasedMapping() as probe:
        if not (leased_mapping.AVAILABLE and probe.map_range(file.fileno(), 0, 1)):
            pytest.skip("this file system has no leases")
        probe.close()
        yield file.fileno()


def test_truncation_waits_until_the_mapping_is_closed(descriptor):
    with LeasedMapping() as mapping:
        data = mapping.map_range(descriptor, 5000, 90_000)
        (writer := threading.Thread(target=os.truncate, args=["file", 10])).start()
        writer.join(0.1)
        assert writer.is_alive() and data == CONTENT[5000:95_000]
    writer.join(20)
    assert os.path.getsize("file") == 10
    assert mapping.map_range(descriptor, 5000, 90_000) is None


def test_file_that_is_open_for_writing_is_not_mapped(descriptor):
    with open("file", "r+b"), LeasedMapping() as mapping:
        assert mapping.map_range(descriptor, 0, 100) is None


@pytest.mark.parametrize("options", [{}, {"log1p": True, "scale": True}])
@pytest.mark.parametrize("source_type", ["npy", "list", "hdf5", "hdf5 gzip", "zarr", "zarr shards"])
def test_mapped_and_copied_reads_give_equal_bits(
    descriptor, source_type, options, tune, monkeypatch
):
    x, map_range, sizes = make_counts(150, 120), LeasedMapping.map_range, []
    if source_type == "list":
        data = [stores.write_npy(x[:50], "a.npy"), stores.write_npy(x[50:], "b.npy")]
    else:
        data = stores.SOURCES[source_type](x)

    def record_size(*arguments):
        sizes.append(len(view := map_range(*arguments)))
        return view

    def fit_with_each_solver():
        with force_large_job(block_length=41, panel_length=25):
            return [streampca.fit(data, 3, solver=solver, **options) for solver in SOLVERS]

    monkeypatch.setattr(LeasedMapping, "map_range", record_size)
    copied_models = fit_with_each_solver()
    assert not sizes
    tune(min_mapped_bytes=1)
    for model, expected in zip(fit_with_each_solver(), copied_models, strict=True):
        assert_matches_svd(model, preprocess(x, **options))
        np.testing.assert_array_equal(model.components, expected.components)
    assert sizes
