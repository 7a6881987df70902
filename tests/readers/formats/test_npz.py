"""NumPy's .npz files, stored and compressed."""

import os
import pickle
import shutil
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import streampca
from streampca.basics import BufferPool, split_range
from streampca.readers.filesystems.local import LocalFiles
from streampca.readers.filesystems.locations import locate
from streampca.readers.formats.npz import NpzContainer
from tests import stores
from tests.reference import assert_matches_svd, make_counts, make_factor_data, preprocess

X = make_factor_data(203, 31)
parametrize_save = pytest.mark.parametrize("save", [np.savez, np.savez_compressed])


@parametrize_save
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(203, 30), (25, 210), (60, 5, 7)])
def test_npz_reads_every_shape_and_memory_order(save, order, shape, large_job):
    x = (
        make_factor_data(shape[0], int(np.prod(shape[1:])))
        .reshape(shape)
        .astype(">f8", order=order)
    )
    save("x.npz", x)
    model = streampca.fit("x.npz", 3, sample_axes=[0], threads=2)
    assert_matches_svd(model, a := preprocess(x))
    scores = np.load(model.transform("x.npz", out="scores.npy"))
    np.testing.assert_allclose(scores, a @ model.components.T, atol=1e-5)


@parametrize_save
def test_other_members_as_weights_and_masks(save):
    weights, selected = np.arange(203) % 3 + 1, np.arange(203) % 4 > 0
    save("x.npz", other=X[:, :5], x=X, weights=weights, kept=selected, title="text")
    with pytest.raises(streampca.InputError, match="several arrays"):
        streampca.fit("x.npz", 3)
    assert_matches_svd(
        streampca.fit("x.npz", 3, dataset="x", select_samples="kept"), preprocess(X[selected])
    )
    model = streampca.fit("x.npz", 3, dataset="x", sample_weight="weights")
    expected = np.linalg.eigvalsh(np.cov(X.T, fweights=weights))[::-1]
    np.testing.assert_allclose(model.explained_variance_ratio, expected[:3] / expected.sum())


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("matrix_class", [scipy.sparse.csr_array, scipy.sparse.csc_matrix])
def test_npz_sparse_matrix_is_read(matrix_class, compressed, large_job):
    scipy.sparse.save_npz("x.npz", matrix_class(x := make_counts(200, 60)), compressed)
    assert_matches_svd(streampca.fit("x.npz", 3), preprocess(x))
    with pytest.raises(streampca.InputError, match="single array"):
        streampca.fit("x.npz", 1, dataset="data")


@pytest.mark.parametrize("sparse_format", ["coo", "bsr", "dia"])
def test_other_sparse_formats_are_refused(sparse_format):
    scipy.sparse.save_npz(
        "x.npz", scipy.sparse.csr_array(make_counts(20, 6)).asformat(sparse_format)
    )
    with pytest.raises(streampca.InputError, match=f"{sparse_format.upper()} format.*tocsr"):
        streampca.fit("x.npz", 2)


class PickleSideEffect:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@parametrize_save
def test_objects_are_never_unpickled(save):
    objects = np.array([PickleSideEffect()] * 203)
    save("x.npz", x=X, format=np.array(PickleSideEffect()), shape=objects, data=objects)
    assert_matches_svd(streampca.fit("x.npz", 3), preprocess(X))
    for option in ("dataset", "sample_weight"):
        with pytest.raises(streampca.StreamPCAError, match="object values"):
            streampca.fit("x.npz", 3, **{option: "data"})
    assert not os.path.exists("unpickled")


@parametrize_save
@pytest.mark.parametrize("size", [10, 40, 20_000])
def test_truncated_file_raises(save, size):
    save("x.npz", X)
    os.truncate("x.npz", size)
    with pytest.raises(streampca.InputError, match=r"x\.npz is a damaged zip"):
        streampca.fit("x.npz", 3)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_truncated_member_raises(compression):
    contents = Path(stores.write_npy(X)).read_bytes()
    with zipfile.ZipFile("x.npz", "w", compression) as archive:
        archive.writestr("x.npy", contents[:-80])
        archive.writestr("y.npy", contents)
    with pytest.raises(streampca.InputError, match="shorter than its header"):
        streampca.fit("x.npz", 3, dataset="x")


def test_corrupt_compressed_byte_raises(large_job):
    np.savez_compressed("x.npz", X)
    data = bytearray(Path("x.npz").read_bytes())
    data[len(data) // 2] ^= 1
    Path("x.npz").write_bytes(data)
    with pytest.raises(streampca.InputError, match="is damaged"):
        streampca.fit("x.npz", 3)


def test_zipped_zarr_store_with_leading_npy_member():
    shutil.make_archive("x", "zip", stores.write_zarr_array(X))
    with zipfile.ZipFile("x.zip") as store, zipfile.ZipFile("both.zip", "w") as both:
        both.write(stores.write_npy(X[:9]))
        for name in store.namelist():
            both.writestr(name, store.read(name))
    assert_matches_svd(streampca.fit("both.zip", 3), preprocess(X))


def test_sequential_tasks_inflate_once_in_bounded_memory(monkeypatch):
    """Each block is a task of its own with a new copy of the reader, as on a cluster."""
    x = np.random.default_rng(0).integers(0, 256, (4000, 4000), "u1")
    np.savez_compressed("x.npz", x=x)
    reader, fetched, read = NpzContainer(locate("x.npz")).open_reader("x"), [], LocalFiles.read
    monkeypatch.setattr(
        LocalFiles,
        "read",
        lambda files, byte_range: fetched.append(byte_range.size) or read(files, byte_range),
    )
    tracemalloc.start()
    try:
        for rows in split_range(4000, 125):
            with BufferPool() as buffer_pool:
                block = pickle.loads(pickle.dumps(reader)).read_region(
                    (rows, slice(0, 4000)), buffer_pool
                )
            assert np.array_equal(block, x[rows])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert x.nbytes < sum(fetched) < 1.5 * x.nbytes
    assert peak < x.nbytes / 3


def test_npz_random_access_reads_match_array(tune):
    tune(min_seek_point_spacing=1000)
    np.savez_compressed("x.npz", x=(x := make_counts(900, 200)))
    reader, rng = NpzContainer(locate("x.npz")).open_reader("x"), np.random.default_rng(0)
    with BufferPool() as buffer_pool:
        for _ in range(100):
            region = tuple(slice(*sorted(rng.choice(n + 1, 2, replace=False))) for n in x.shape)
            np.testing.assert_array_equal(reader.read_region(region, buffer_pool), x[region])


def test_narrow_blocks_across_stored_order_raise(large_job, tune):
    tune(max_reinflated_bytes=1000)
    np.savez_compressed("x.npz", np.asfortranarray(make_factor_data(20_000, 4)))
    with pytest.raises(streampca.InputError, match=r"across its stored order.*numpy\.savez"):
        streampca.fit("x.npz", 2, solver="covariance")


def test_loaded_npz_object_error_suggests_path():
    np.savez("loaded.npz", np.eye(4))
    with np.load("loaded.npz") as archive, pytest.raises(streampca.InputError, match="path"):
        streampca.fit(archive, 2)
