"""A job decodes a compressed input at most twice, whatever its solver and preprocessing."""

import gc
import json
import math

import numpy as np
import pytest
import scipy.sparse

import streampca
from streampca.basics import COLUMNS, ROWS, BufferPool
from streampca.blocks.block import Block
from streampca.execution import block_cache, resources
from streampca.readers.filesystems import cache_file
from streampca.solvers.plans import Strategy
from streampca.tuning import override_tuning
from tests import stores
from tests.conftest import SOLVERS, STRATEGIES, force_large_job
from tests.local_cluster import start_local_cluster
from tests.reference import assert_matches_svd, make_counts, make_factor_data, preprocess
from tests.sources import count_command_reads, count_passes, open_counting

X = make_factor_data(400, 300).astype("f4")
GRAM = Strategy("gram", COLUMNS)


@pytest.fixture(autouse=True)
def allow_small_caches(tune, monkeypatch):
    tune(cache_setup_seconds=0)
    monkeypatch.setattr(cache_file, "_is_in_memory", lambda directory: False)


def write_gzip(x, chunks=(50, 50)):
    return stores.write_hdf5(x, chunks=chunks, compression="gzip", compression_opts=1)


def run_command(shell, path, a, *options):
    """Fit, evaluate and score `path`, check all three against `a`, and return the decode count."""
    with count_command_reads() as reads:
        outputs = "-o", "run", "--scores", "s.npy", "--no-plots", "--json"
        summary = json.loads(shell("fit", path, "-k", 3, *options, *outputs).out)
    model = streampca.load("run")
    np.testing.assert_allclose(
        scores := np.load("s.npy"),
        a @ model.components.T,
        atol=1e-5 * np.abs(a).max() * a.shape[1] ** 0.5,
    )
    residuals = scores.T @ a / (len(a) - 1) - model.explained_variance[:, None] * model.components
    assert (np.linalg.norm(residuals, axis=1) < 1e-3 * model.explained_variance).all()
    error = np.square(a - scores @ model.components).sum() / len(a)
    assert summary["evaluation"]["reconstruction_error"] == pytest.approx(error, rel=1e-3)
    return count_passes(reads, a.shape)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("preprocessing", ["scale", "groups", "missing"])
def test_command_with_quarter_memory_decodes_at_most_twice(
    solver, preprocessing, shell, monkeypatch, tune
):
    tune(min_float32_flops=0)
    monkeypatch.setattr(resources, "_estimate_library_bytes", lambda initial_rss: 0)
    shape, rng = (400, 30_000) if solver == "gram" else (30_000, 400), np.random.default_rng(0)
    factors = rng.integers(-3, 4, (shape[0], 4)) * [8, 4, 2, 1]
    x = factors.astype("f4") @ rng.integers(-3, 4, (4, shape[1])).astype("f4")
    if preprocessing == "scale":
        a, options = preprocess(x, scale=True), ["--scale"]
    elif preprocessing == "groups":
        np.save("groups.npy", groups := np.arange(len(x)) % 2)
        a = x - np.array([x[0::2].mean(0, float), x[1::2].mean(0, float)])[groups]
        options = ["--center-by", "groups.npy"]
    else:
        x[-1, -1] = np.nan
        a, options = np.nan_to_num(x - np.nanmean(x, 0, float)), ["--missing", "mean"]
    options += ["--solver", solver, "--memory", x.nbytes // 4, "--threads", 2]
    assert run_command(shell, write_gzip(x, (100, 100)), a, *options) < 2.01  # and one row


@pytest.mark.parametrize("strategy", STRATEGIES[:4], ids=str)
def test_quantized_command_with_statistics_decodes_at_most_twice(strategy, shell, tune):
    tune(float64_flops=1e8)  # so that int16 products are worth another read
    x = make_factor_data(2000, 160, offset=0).astype("f4")
    x = x.T if strategy.axis == COLUMNS else x
    with force_large_job(500, 250, [strategy], integer=True):
        options = "--scale", "--clip", 10
        assert run_command(shell, write_gzip(x), preprocess(x, scale=True, clip=10), *options) <= 2


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("strategy", STRATEGIES[:2], ids=str)
def test_cached_blocks_give_the_same_bits(strategy, is_sparse, tune):
    x = make_counts(400, 300)
    if is_sparse:
        layout = scipy.sparse.csr_array if strategy.axis == ROWS else scipy.sparse.csc_array
        scipy.sparse.save_npz(path := "x.npz", layout(x))
    else:
        path = write_gzip(x)
    results = []
    for write_seconds in (0, math.inf):
        dataset, reads = open_counting(path)
        with force_large_job(64, 32, [strategy]):
            tune_cache = override_tuning(cache_write_byte_seconds=write_seconds)
            with tune_cache:
                model = streampca.fit(dataset, 3, normalize_total="median", scale=True, clip=5)
        results.append((model, count_passes(reads, x.shape)))
    (cached, cached_count), (uncached, uncached_count) = results
    assert cached_count <= 2 < uncached_count
    np.testing.assert_array_equal(cached.components, uncached.components)
    assert_matches_svd(cached, preprocess(x, normalize_total="median", scale=True, clip=5))


@pytest.mark.parametrize("order", ["C", "F", "sparse"])
@pytest.mark.parametrize("axis", [ROWS, COLUMNS])
def test_read_assembles_overlapping_blocks(order, axis, tune, monkeypatch):
    tune(cache_run_seconds=0)
    monkeypatch.setattr(block_cache, "_MAX_MAPPED_BYTES", 5000)
    cache, source = block_cache.BlockCache(), streampca.open(write_gzip(X)).source
    convert = {"C": np.ascontiguousarray, "F": np.asfortranarray}.get(order)
    if convert is None:
        convert = scipy.sparse.csr_array if axis == ROWS else scipy.sparse.csc_array
        source.stored_values = X.size

    def add_block(start, stop):
        region = source.get_block_slices(axis, slice(start, stop))
        cache.add(Block(convert(X[region]), axis, *region), ".")

    def read_dense(read_axis, index_range):
        values = cache.read(source, read_axis, index_range, BufferPool())
        return values.toarray() if scipy.sparse.issparse(values) else values

    for bounds in ((20, 21), (150, X.shape[axis]), (0, 100)):
        add_block(*bounds)
    assert read_dense(axis, slice(90, 160)) is read_dense(1 - axis, slice(3, 9)) is None
    add_block(80, 170)
    for read_axis in (axis,) if order == "sparse" else (ROWS, COLUMNS):
        for index_range in (slice(0, 300), slice(19, 22), slice(99, 171)):
            expected = X[source.get_block_slices(read_axis, index_range)]
            np.testing.assert_array_equal(read_dense(read_axis, index_range), expected)


def test_command_continues_without_disk(shell, tune):
    tune(cache_disk_fraction=-1)
    with force_large_job(64, 32, [GRAM]):
        assert run_command(shell, write_gzip(X), preprocess(X)) >= 3


def test_workers_cache_their_own_blocks():
    with start_local_cluster() as client, force_large_job(64, 32, [GRAM]):
        model = streampca.fit(write_gzip(X), 3, scheduler=client, scale=True, clip=2)
    assert_matches_svd(model, preprocess(X, scale=True, clip=2))


def test_failed_fit_closes_the_files_of_workers():
    def list_open_states():
        files = (each.file for each in gc.get_objects() if type(each) is block_cache.BlockCache)
        return [file.is_open for file in files]

    x = X.copy()
    x[-1, -1] = np.inf
    with start_local_cluster() as client, force_large_job(64, 32):
        with pytest.raises(streampca.InputError) as retained_error:
            streampca.fit(
                write_gzip(x), 3, scheduler=client, solver="randomized", clip=2, scale=True
            )
        assert not any(map(any, client.run(list_open_states).values())), retained_error
