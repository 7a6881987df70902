"""Detection of input files that change during or between jobs."""

import os
import shutil
from unittest.mock import Mock

import anndata
import h5py
import numpy as np
import pytest
import scipy.sparse
import zarr

import streampca
from streampca.dataset import opening
from streampca.model.outputs import row_files
from streampca.options import Options
from streampca.readers import formats
from streampca.readers.filesystems import layout_hashes, local
from tests import stores
from tests.conftest import run_python
from tests.reference import assert_matches_svd, make_factor_data, preprocess
from tests.sources import open_counting

X = make_factor_data(120, 80).astype("f4")
Y = 3 * X[::-1]
MODEL = streampca.fit(X, 3)


def replace_preserving_metadata(path, x):
    """Replace `path` with a file of the same size and modification time."""
    before = os.stat(path)
    np.save("other.npy", x)
    os.utime("other.npy", ns=(before.st_atime_ns, before.st_mtime_ns))
    os.replace("other.npy", path)


def write_hdf5_at_other_offset(x, name="x.h5"):
    with h5py.File(name, "w") as file:
        file["t"], file["x"] = np.arange(1001.0), x


def write_npy(x):
    replace_preserving_metadata("x.npy", x) if os.path.exists("x.npy") else np.save("x.npy", x)
    return "x.npy"


def write_hdf5(x):
    write_hdf5_at_other_offset(x) if os.path.exists("x.h5") else stores.write_hdf5(x)
    return "x.h5"


def write_zarr(x):
    chunks = (7, 80) if os.path.exists("g.zarr") else (10, 40)
    zarr.open_group("g.zarr", mode="w").create_array("x", data=x, chunks=chunks)
    return "g.zarr"


def write_shards(x):
    zarr.create_array("x.zarr", data=x, chunks=(10, 80), shards=(30, 80), overwrite=True)
    return "x.zarr"


def write_zip(x):
    return shutil.make_archive("x", "zip", write_shards(x))


def write_link(x):
    """Write `x` to a new file, and point the link in top.h5 to it."""
    stores.write_hdf5(x, target := f"target{len(os.listdir())}.h5")
    with h5py.File("top.h5", "w") as file:
        file["x"] = h5py.ExternalLink(target, "x")
    return "top.h5"


def write_virtual(x):
    layout = h5py.VirtualLayout(x.shape, x.dtype)
    layout[:] = h5py.VirtualSource(write_link(x), "x", x.shape)
    if not os.path.exists("virtual.h5"):
        with h5py.File("virtual.h5", "w") as file:
            file.create_virtual_dataset("x", layout)
    return "virtual.h5"


def write_external(x):
    x.tofile("x.raw")
    if not os.path.exists("x.h5"):
        with h5py.File("x.h5", "w") as file:
            file.create_dataset("x", x.shape, x.dtype, external=[("x.raw", 0, x.nbytes)])
    return "x.h5"


WRITERS = [write_npy, write_hdf5, write_zarr, write_shards, write_zip]
WRITERS += [write_link, write_virtual, write_external]


@pytest.mark.parametrize("write", WRITERS)
def test_changed_file_is_reread_by_handle_and_fails_lazy_result(write):
    handle = streampca.open(write(X))
    lazy, before = MODEL.transform(handle), handle.fingerprint
    np.testing.assert_allclose(lazy, MODEL.transform(X), atol=1e-4)
    assert streampca.open(handle).fingerprint == before
    write(Y)
    assert streampca.open(handle).fingerprint != before
    assert_matches_svd(streampca.fit(handle, 3), preprocess(Y))
    with pytest.raises(streampca.StorageError, match="has changed"):
        lazy.compute()


@pytest.mark.parametrize("write", [write_npy, write_hdf5, write_zarr, write_zip, write_link])
def test_change_after_metadata_read_raises(write, monkeypatch):
    def open_then_write(*arguments, open_input=opening.open_input_array):
        input_array = open_input(*arguments)
        write(Y)
        return input_array

    name = write(X)
    monkeypatch.setattr(opening, "open_input_array", open_then_write)
    with pytest.raises(streampca.StorageError, match="changed while"):
        streampca.fit(name, 3)


def test_fingerprint_is_independent_of_process_and_path():
    os.symlink(name := write_zarr(X), "link")
    code = "import streampca; print(streampca.open('link').fingerprint)"
    assert run_python(code).strip() == streampca.open(name).fingerprint


@pytest.mark.parametrize("compressors", [None, "auto", "bz2"])
def test_lazy_blocks_check_only_their_own_chunks(compressors, large_job, monkeypatch):
    if compressors == "bz2":  # which zarr itself decodes
        compressors = {"name": "numcodecs.bz2", "configuration": {}}
    zarr.create_array("x.zarr", data=X, chunks=(2, 80), compressors=compressors)
    lazy, checked_paths = MODEL.transform("x.zarr", threads=12), []
    get_version = local._get_version
    monkeypatch.setattr(
        local, "_get_version", lambda path: checked_paths.append(path) or get_version(path)
    )
    np.testing.assert_allclose(lazy, MODEL.transform(X), atol=1e-4)
    assert lazy.numblocks[0] == 12 and len(checked_paths) == 60
    handle, _ = open_counting("x.zarr", 1, lambda: os.remove("x.zarr/c/59/0"))
    lazy = MODEL.transform(handle, threads=12)
    with pytest.raises(streampca.StorageError):
        lazy.compute(scheduler="sync")
    np.testing.assert_allclose(lazy[:10], MODEL.transform(X[:10]), atol=1e-4)


def test_relative_external_file_fails_after_chdir(monkeypatch):
    lazy = MODEL.transform(write_external(X))
    os.mkdir("elsewhere")
    monkeypatch.chdir("elsewhere")
    write_external(Y)
    with pytest.raises(streampca.InputError, match="working directory"):
        lazy.compute()


@pytest.mark.parametrize("file_change", ["left behind", "renamed", "replaced", "removed"])
def test_open_h5py_dataset_ignores_changes_to_its_path(file_change, monkeypatch):
    with h5py.File(stores.write_hdf5(X)) as file:
        handle = streampca.open(file["x"])
        if file_change == "left behind":
            os.mkdir("elsewhere")
            monkeypatch.chdir("elsewhere")
        else:
            os.rename("x.h5", "old.h5") if file_change == "renamed" else os.remove("x.h5")
        if file_change != "removed":
            write_hdf5_at_other_offset(Y)
        for data in (file["x"], file, handle):
            assert_matches_svd(streampca.fit(data, 3), preprocess(X))
    if file_change == "replaced":
        os.link("x.h5", "kept.h5")
        with pytest.raises(streampca.InputError, match="closed"):
            streampca.fit(file, 3)


def test_handle_is_valid_after_h5py_file_is_closed():
    with h5py.File(stores.write_hdf5(X)) as file:
        handle = streampca.open(file["x"])
    assert_matches_svd(streampca.fit(handle, 3), preprocess(X))
    os.replace(stores.write_hdf5(Y, "y.h5"), "x.h5")
    with pytest.raises(streampca.InputError, match="no longer the file"):
        streampca.fit(handle, 3)


def test_datasets_of_file_open_for_writing():
    with h5py.File("x.h5", "w") as file:
        file["a"], file["b"], file["w"] = X[:50], X[50:], np.ones(120)
        handle = streampca.open([file["a"], file["b"]], sample_weight=file["w"])
        lazy = MODEL.transform(file["a"])
        assert_matches_svd(streampca.fit(handle, 3), preprocess(X))
        np.testing.assert_allclose(lazy, MODEL.transform(X[:50]), atol=1e-4)
        file["a"][:], file["b"][:] = Y[:50], Y[50:]
        assert_matches_svd(streampca.fit(handle, 3), preprocess(Y))


@pytest.mark.parametrize("storage", [{}, {"chunks": (40, 80), "compression": "gzip"}])
def test_lazy_result_can_be_stored_in_its_input_file(storage, large_job):
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", data=X, **storage)
    MODEL.transform("x.h5").to_hdf5("x.h5", "/scores")
    with h5py.File("x.h5") as file:
        np.testing.assert_allclose(file["scores"], MODEL.transform(X), atol=1e-4)


def test_backed_anndata_can_store_its_lazy_scores():
    anndata.AnnData(scipy.sparse.csr_matrix(X), layers={"y": Y}).write_h5ad("x.h5ad")
    cells = anndata.read_h5ad("x.h5ad", backed="r+")
    cells.obsm["X_pca"] = MODEL.transform(cells)
    cells.write()
    cells.file.close()
    written = anndata.read_h5ad("x.h5ad")
    np.testing.assert_allclose(written.obsm["X_pca"], MODEL.transform(X), atol=1e-4)
    np.testing.assert_array_equal(written.layers["y"], Y)


@pytest.mark.parametrize("storage", [{}, {"chunks": (40, 80), "compression": "gzip"}])
def test_lazy_result_raises_if_array_moved_in_open_file(storage):
    with h5py.File("x.h5", "w") as file:
        lazy = MODEL.transform(file.create_dataset("x", data=X, **storage))
        file.move("x", "old")
        file.create_dataset("x", data=Y, **storage)
        with pytest.raises(streampca.StorageError, match="has changed"):
            lazy.compute()


def test_lazy_result_raises_after_edit_in_closed_file():
    lazy = MODEL.transform(stores.write_hdf5(X))
    with h5py.File("x.h5", "r+") as file:
        file["x"][:] = Y
    with pytest.raises(streampca.StorageError, match="has changed"):
        lazy.compute()


def test_fingerprint_is_unchanged_by_chmod():
    before = streampca.open(write_npy(X)).fingerprint
    os.chmod("x.npy", 0o444)
    assert streampca.open("x.npy").fingerprint == before


def test_arrays_of_one_store_share_metadata_reads(monkeypatch):
    group = zarr.open_group("g.zarr", mode="w")
    arrays = [group.create_array(f"x{i}", data=x) for i, x in enumerate(np.split(X, 6))]
    handle = streampca.open(arrays)
    monkeypatch.setattr(
        layout_hashes, "_hash_layout", hashed := Mock(wraps=layout_hashes._hash_layout)
    )
    monkeypatch.setattr(formats, "_open_catalog", opened := Mock(wraps=formats._open_catalog))
    for data in (arrays, handle):
        assert_matches_svd(streampca.fit(data, 3), preprocess(X))
    assert (opened.call_count, hashed.call_count) == (2, 4)


def test_backed_sparse_anndata_ignores_replaced_file():
    for name, x in (("x.h5ad", X), ("y.h5ad", Y)):
        anndata.AnnData(scipy.sparse.csr_matrix(x)).write_h5ad(name)
    cells = anndata.read_h5ad("x.h5ad", backed="r")
    os.replace("y.h5ad", "x.h5ad")
    assert_matches_svd(streampca.fit(cells, 3), preprocess(X))


def test_memory_map_ignores_replaced_file():
    handle = streampca.open(mapped := np.load(write_npy(X), mmap_mode="r"))
    assert handle.source.locations
    write_npy(Y)
    for data in (mapped, handle):
        assert_matches_svd(streampca.fit(data, 3), preprocess(X))


def test_open_zarr_array_after_chdir(monkeypatch):
    handle = streampca.open(array := zarr.open_array(write_shards(X)))
    os.mkdir("elsewhere")
    monkeypatch.chdir("elsewhere")
    write_shards(Y[:90])
    assert_matches_svd(streampca.fit(handle, 3), preprocess(X))
    with pytest.raises(streampca.InputError, match="Open the array again"):
        streampca.fit(array, 3)


@pytest.mark.parametrize("command", ["transform", "reconstruct"])
def test_absent_chunks_are_reported(command):
    zarr.create_array("x.zarr", data=X, chunks=(10, 40))
    shutil.rmtree("x.zarr/c/3")
    assert (
        row_files.write_rows(MODEL, command, "x.zarr", "a.npy", Options())[1]["absent_chunks"] == 2
    )
    with pytest.warns(streampca.StreamPCAWarning, match="fill value: 2") as caught:
        getattr(MODEL, command)("x.zarr", "b.npy")
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match=r"x\.zarr has absent chunks"):
        getattr(MODEL, command)("x.zarr").compute()
