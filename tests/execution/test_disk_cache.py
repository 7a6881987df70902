"""What exceeds the memory cache is read from a temporary file, and never changes a result."""

import errno
import json
import math
import mmap
import os
import pickle
import shlex
from pathlib import Path

import dask
import numpy as np
import psutil
import pytest
import scipy.sparse

import streampca
from streampca.basics import COLUMNS, ROWS
from streampca.execution.disk_cache import write_item
from streampca.readers.filesystems import cache_file
from streampca.solvers.plans import Strategy
from streampca.tuning import override_tuning
from tests import stores
from tests.conftest import STRATEGIES, force_large_job
from tests.local_cluster import start_local_cluster
from tests.reference import assert_matches_svd, make_counts, make_factor_data, preprocess
from tests.sources import count_command_reads, count_passes, open_counting

ITERATIONS = [strategy for strategy in STRATEGIES if strategy.solver == "randomized"]
OVER_ROWS = Strategy("randomized", ROWS)
X = make_factor_data(400, 300).astype("f4")


@pytest.fixture(autouse=True)
def cache_directory(tune, monkeypatch):
    """Leave no memory for the cache, and make the disk faster than any source."""
    tune(cache_fraction=0, cache_write_byte_seconds=1e-15, cache_map_byte_seconds=0)
    monkeypatch.setattr(cache_file, "_is_in_memory", lambda directory: False)
    (directory := Path("cache").resolve()).mkdir()
    with dask.config.set({"temporary-directory": str(directory)}):
        yield directory


def count_open_files(directory):
    links = Path(f"/proc/{psutil.Process().pid}/fd").iterdir()
    return sum(str(directory) in os.path.realpath(link) for link in links)


def fit_counting(path, strategy, *, integer=False, **options):
    dataset, reads = open_counting(path)
    with force_large_job(64, 32, [strategy], integer=integer):
        return streampca.fit(dataset, 3, **options), count_passes(reads, dataset.shape)


@pytest.mark.parametrize("strategy", ITERATIONS, ids=str)
@pytest.mark.parametrize("storage", ["float32", "float64", "bytes", "sparse"])
def test_fit_reads_source_once_and_matches_fit_without_disk(strategy, storage):
    x = {"float32": X, "float64": X.astype("f8")}.get(storage, make_counts(400, 300).astype("u1"))
    path = stores.write_hdf5(x)
    if storage == "sparse":
        scipy.sparse.save_npz(path := "x.npz", scipy.sparse.csr_array(x))
    model, pass_count = fit_counting(path, strategy)
    with override_tuning(cache_write_byte_seconds=math.inf):
        memory_model, memory_pass_count = fit_counting(path, strategy)
    assert pass_count == 1 and memory_pass_count > 1.5
    np.testing.assert_array_equal(model.components, memory_model.components)
    assert_matches_svd(model, preprocess(x))


def test_quantized_panels_are_read_from_disk():
    x = make_factor_data(90_000, 160, offset=0).astype("f4")
    dataset, reads = open_counting(stores.write_hdf5(x))
    with force_large_job(9000, 4500, [OVER_ROWS], integer=True):
        model = streampca.fit(dataset, 1)
    assert model.passes >= 3 and count_passes(reads, x.shape) == 1
    assert_matches_svd(model, preprocess(x))


@pytest.mark.parametrize("axis", [ROWS, COLUMNS])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_command_with_statistics_and_scores_decodes_twice(axis, is_weighted, shell):
    np.save("groups.npy", groups := np.arange(len(X)) % 4)
    np.save("w.npy", weights := 1 + np.arange(len(X)) % 3 * is_weighted)
    options = "-k 3 --center-by groups.npy -o run --scores s.npy --json"
    options += " --sample-weight w.npy" * is_weighted
    with force_large_job(64, 32, [Strategy("randomized", axis)]), count_command_reads() as reads:
        summary = json.loads(shell("fit", stores.write_hdf5(X), *shlex.split(options)).out)
    assert 2 <= count_passes(reads, X.shape) < 2.01  # and one row, to look for a mask
    a = X.astype(float)
    for group in range(4):
        a[groups == group] -= np.average(a[groups == group], 0, weights[groups == group])
    components = streampca.load("run").components
    np.testing.assert_allclose(np.load("s.npy"), a @ components.T, atol=1e-5)
    error = np.average(np.square(a - a @ components.T @ components).sum(axis=1), weights=weights)
    assert summary["evaluation"]["reconstruction_error"] == pytest.approx(error, rel=1e-4)
    assert summary["evaluation"]["within_tol"]


@pytest.mark.parametrize("failure", ["full disk", "short write", "limit", "no directory"])
def test_fit_continues_without_disk(failure, cache_directory, monkeypatch, tune):
    expected, _ = fit_counting(path := stores.write_hdf5(X), OVER_ROWS)
    write, calls = os.pwrite, []

    def write_until_full(descriptor, data, offset):
        calls.append(offset)
        if len(calls) > 30 and failure == "full disk":
            raise OSError(28, "No space left on device")
        return write(descriptor, data[: 1 if len(calls) > 30 else None], offset)

    if failure == "limit":
        tune(cache_disk_fraction=-1)
    elif failure == "no directory":
        cache_directory.rmdir()
    else:
        monkeypatch.setattr(os, "pwrite", write_until_full)
    model, pass_count = fit_counting(path, OVER_ROWS)
    assert pass_count > 1
    np.testing.assert_array_equal(model.components, expected.components)


def test_cache_file_has_no_name_and_is_closed_after_failure(cache_directory, tune):
    tune(max_pass_count=3)
    states = []

    def record_state():
        states.append((count_open_files(cache_directory), list(cache_directory.iterdir())))

    dataset, _ = open_counting(stores.write_hdf5(X), 5, record_state)
    with force_large_job(64, 32, [OVER_ROWS]), pytest.raises(streampca.ConvergenceError) as raised:
        streampca.fit(dataset, 3, tol=1e-12, threads=1)
    assert states == [(1, [])]
    assert raised.tb and count_open_files(cache_directory) == 0


def test_array_in_memory_is_not_written_to_disk(monkeypatch):
    monkeypatch.setattr(os, "pwrite", None)
    with force_large_job(64, 32, [OVER_ROWS]):
        assert_matches_svd(streampca.fit(X, 3), preprocess(X))


def test_workers_read_from_their_own_disk_cache():
    path, expected = stores.write_hdf5(X), preprocess(X)
    with start_local_cluster() as client, force_large_job(64, 32, [OVER_ROWS]):
        assert_matches_svd(streampca.fit(path, 3, scheduler=client), expected)


@pytest.mark.parametrize("axis", [ROWS, COLUMNS])
def test_scores_of_samples_with_tiny_weights_do_not_underflow(axis, shell):
    np.save("w.npy", weights := 10 * np.exp(-0.5 * (np.arange(len(X)) / 16) ** 2))
    options = "-k 3 --sample-weight w.npy -o run --scores s.npy --no-plots"
    with force_large_job(64, 32, [Strategy("randomized", axis)]):
        shell("fit", stores.write_hdf5(X), *options.split())
    expected = (X - np.average(X, 0, weights)) @ streampca.load("run").components.T
    np.testing.assert_allclose(np.load("s.npy"), expected, atol=1e-5)


def test_disk_item_keeps_strided_arrays_out_of_memory(cache_directory):
    table = np.broadcast_to(np.arange(4.0)[:, None], (4, 10_000))
    item = write_item(cache_file.CacheFile(), str(cache_directory), [table, X])
    assert len(pickle.dumps(item._replace(file=None))) < 1000
    np.testing.assert_equal(item.load(), [table, X])


def test_cache_file_is_read_where_it_cannot_be_mapped(monkeypatch):
    expected, _ = fit_counting(path := stores.write_hdf5(X), OVER_ROWS)
    create_mapping = mmap.mmap

    def map_only_memory(descriptor, *arguments, **keywords):
        if descriptor != -1:
            raise OSError(errno.ENODEV, "No such device")
        return create_mapping(descriptor, *arguments, **keywords)

    monkeypatch.setattr(mmap, "mmap", map_only_memory)
    model, pass_count = fit_counting(path, OVER_ROWS)
    assert pass_count == 1
    np.testing.assert_array_equal(model.components, expected.components)
