"""HDF5 values are h5py's: with every chunk index, through links, and while they are written."""

import contextlib
import io
import os
import subprocess
import sys
from pathlib import Path

import fsspec
import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streampca
from streampca.basics import BufferPool
from streampca.readers.formats.hdf5.datasets import _build_chunk_index
from tests import stores
from tests.property_testing import enter_temporary_directory, limit_examples
from tests.reference import make_factor_data

X = make_factor_data(30, 8)


def read_values(data, **options):
    source = streampca.open(data, **options).source
    with BufferPool() as buffer_pool:
        return np.array(
            source.read(slice(0, source.shape[0]), slice(0, source.shape[1]), buffer_pool)
        )


def read_with_h5py(path, name="x"):
    with h5py.File(path) as file:
        return file[name][()]


# With a recent libver, the unlimited axes choose the index: none a fixed array, one an extensible
# array, more a version 2 B-tree. One chunk, or early allocation with no filter, needs no index.
UNLIMITED_AXES = [(), (0,), (1,), (2,), (0, 1), (1, 2), (0, 1, 2)]


@pytest.mark.parametrize("libver", ["earliest", "v110", "latest"])
@pytest.mark.parametrize("unlimited", UNLIMITED_AXES, ids=str)
@limit_examples(12, 300)
@given(data=st.data())
def test_every_chunk_index_matches_h5py(libver, unlimited, data):
    def draw_per_axis(*choices):
        return data.draw(st.tuples(*[st.sampled_from(choices)] * 3))

    chunks = data.draw(st.sampled_from([(8, 12, 12), (3, 4, 5), (1, 36, 36)]))
    shape = tuple(
        int(n * size) or 1 for n, size in zip(draw_per_axis(2.5, 2, 1), chunks, strict=True)
    )
    maxshape = tuple(
        None if axis in unlimited else size * factor
        for axis, (size, factor) in enumerate(zip(shape, draw_per_axis(1, 2), strict=True))
    )
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    if data.draw(st.booleans()):
        settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    options = {"compression": data.draw(st.sampled_from([None, "gzip"])), "dcpl": settings}
    written = tuple(
        slice(int(fraction * size) or 1)
        for fraction, size in zip(draw_per_axis(1, 1, 0.4), shape, strict=True)
    )
    with enter_temporary_directory():
        with h5py.File("x.h5", "w", libver=libver) as file:
            stored = file.create_dataset(
                "x", shape, "f8", chunks=chunks, maxshape=maxshape, fillvalue=7, **options
            )
            stored[written] = np.random.default_rng(0).normal(size=shape)[written]
            if data.draw(st.booleans()):
                stored.resize([max(1, size * 3 // 4) for size in shape])
        expected = read_with_h5py("x.h5")
        actual = read_values("x.h5", sample_axes=0)
    np.testing.assert_array_equal(actual, expected.reshape(len(expected), -1))


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("chunks", [(80, 120), (40, 40)])
@pytest.mark.parametrize("maxshape", [(80, 120), (200, 400), (None, 120), (80, None), (None, None)])
def test_chunk_offsets_match_hdf5(libver, early, chunks, maxshape):
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY if early else h5py.h5d.ALLOC_TIME_INCR)
    x, options = (
        make_factor_data(80, 120),
        {"chunks": chunks, "maxshape": maxshape, "dcpl": settings},
    )
    path = stores.write_hdf5(x, file_options={"libver": libver}, **options)
    np.testing.assert_array_equal(read_values(path), x)
    if libver == "earliest" or maxshape[0] is None:
        with h5py.File(path) as file:
            assert _build_chunk_index(file["x"]) is not None  # these keep the fast reader


def write_virtual(path, source, name="x"):
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    layout[:] = h5py.VirtualSource(source, name, X.shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout)
    return path


def write_link(path, source, name="x"):
    with h5py.File(path, "w") as file:
        file["x"] = h5py.ExternalLink(source, name)
    return path


LINKS = [write_virtual, write_link]
DIRECTORIES = ["real", "links", "work", "first", "second", "elsewhere"]


@pytest.mark.parametrize("write", LINKS)
@limit_examples(60, 1000)
@given(
    name=st.sampled_from(["s.h5", "raw/s.h5", "../elsewhere/s.h5", "{root}/elsewhere/s.h5"]),
    copies=st.sets(
        st.tuples(st.sampled_from(DIRECTORIES), st.sampled_from(["", "raw"])), max_size=4
    ),
    path=st.sampled_from(["../real/v.h5", "../links/v.h5", "directory link/v.h5"]),
    prefixed=st.booleans(),
)
def test_linked_file_search_matches_hdf5(write, name, copies, path, prefixed):
    with enter_temporary_directory(), pytest.MonkeyPatch.context() as patch:
        root = Path.cwd()
        for directory in DIRECTORIES:
            (root / directory / "raw").mkdir(parents=True)
        sources = [root.joinpath(*parts, "s.h5") for parts in sorted(copies)]
        for index, source in enumerate(sources, 1):
            stores.write_hdf5(np.full(X.shape, index, X.dtype), source)
        write("real/v.h5", name.format(root=root))
        (root / "links/v.h5").symlink_to(root / "real/v.h5")
        (root / "work/directory link").symlink_to(root / "real")
        for variable in ("HDF5_VDS_PREFIX", "HDF5_EXT_PREFIX") if prefixed else ():
            patch.setenv(variable, f"{root}/first{os.pathsep}../second")
        with contextlib.chdir("work"):
            try:
                expected = read_with_h5py(path)
            except KeyError:
                expected = np.zeros(X.shape)
            if not expected.any():
                with pytest.raises(streampca.InputError, match="missing"):
                    read_values(path)
                return
            np.testing.assert_array_equal(read_values(path), expected)
            watched_paths = [location.path for location in streampca.open(path).source.locations]
            assert any(map(sources[int(expected[0, 0]) - 1].samefile, watched_paths))


def test_origin_prefix_is_relative_to_virtual_file():
    os.makedirs("data/raw")
    stores.write_hdf5(X, "data/raw/s.h5")
    write_virtual("data/v.h5", "s.h5")
    code = "import numpy, streampca; numpy.save('mean', streampca.fit('data/v.h5', 1).mean)"
    environment = os.environ | {"HDF5_VDS_PREFIX": "${ORIGIN}/raw"}  # HDF5 reads it as it loads
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    np.testing.assert_allclose(np.load("mean.npy"), X.mean(axis=0))


def test_prefix_unset_after_opening_is_refused(monkeypatch):
    os.mkdir("raw")
    stores.write_hdf5(X, "raw/s.h5")
    monkeypatch.setenv("HDF5_VDS_PREFIX", os.path.abspath("raw"))
    data = streampca.open(write_virtual("v.h5", "s.h5"))
    monkeypatch.delenv("HDF5_VDS_PREFIX")
    with pytest.raises(streampca.InputError, match="HDF5_VDS_PREFIX"):
        streampca.fit(data, 2)


def test_missing_source_error_names_a_searched_path():
    with pytest.raises(streampca.InputError, match="Put that file at") as error_info:
        read_values(write_virtual("v.h5", "raw/s.h5"))
    os.mkdir("raw")
    stores.write_hdf5(X, str(error_info.value).rpartition(" at ")[2].removesuffix("."))
    np.testing.assert_array_equal(read_values("v.h5"), X)


def test_numbered_source_series_is_read():
    for index, block in enumerate(np.split(X, 3)):
        stores.write_hdf5(block, f"100%-{index}.h5")
    space = h5py.h5s.create_simple((0, 8), (h5py.h5s.UNLIMITED, 8))
    space.select_hyperslab((0, 0), (h5py.h5s.UNLIMITED, 1), (10, 1), (10, 8))
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_virtual(space, b"100%%-%b.h5", b"x", h5py.h5s.create_simple((10, 8)))
    with h5py.File("v.h5", "w") as file:
        h5py.h5d.create(file.id, b"x", h5py.h5t.NATIVE_DOUBLE, space, dcpl=settings)
    np.testing.assert_array_equal(read_values("v.h5"), X)
    assert len(streampca.open("v.h5").source.locations) == 4


@pytest.mark.parametrize("write", LINKS)
def test_file_object_with_linked_file_is_refused(write):
    with h5py.File(write("v.h5", stores.write_hdf5(X, "s.h5", "y"), "y"), "a") as file:
        file["y"] = -X
    content = Path("v.h5").read_bytes()
    fsspec.filesystem("memory").pipe(url := f"memory://{write.__name__}.h5", content)
    with h5py.File(io.BytesIO(content)) as file:
        for data in (file, url):
            with pytest.raises(streampca.InputError, match=r"s\.h5.*missing"):
                read_values(data, dataset="x")


WRITER = """
import sys, h5py, numpy
with h5py.File("s.h5", "w", libver="latest") as file:
    file.create_dataset("x", data=numpy.load("x.npy"), chunks=(30, 64), maxshape=(None, None))
    if sys.argv[1] == "swmr":
        file.swmr_mode = True
    file.flush()
    print(flush=True)
    sys.stdin.read()
"""


@contextlib.contextmanager
def hold_open_for_writing(mode):
    stores.write_npy(X)
    command = [sys.executable, "-c", WRITER, mode]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        yield writer


def test_file_with_swmr_writer_is_read():
    paths = ["s.h5", write_virtual("v.h5", "s.h5"), write_link("l.h5", "s.h5")]
    paths += [write_virtual("vl.h5", "l.h5"), write_virtual("vv.h5", "v.h5")]
    with hold_open_for_writing("swmr"):
        for path in paths:
            np.testing.assert_allclose(streampca.fit(path, 2).mean, X.mean(axis=0))
        with h5py.File("s.h5", swmr=True) as file:
            np.testing.assert_array_equal(read_values(file["x"]), X)


def test_file_with_other_writer_is_not_reported_damaged():
    with hold_open_for_writing("plain") as writer:
        with pytest.raises(streampca.InputError, match=r"Another program is writing s\.h5"):
            read_values("s.h5")
        writer.kill()
    with pytest.raises(streampca.InputError, match=r"s\.h5 is marked as open.*h5clear -s"):
        read_values("s.h5")
