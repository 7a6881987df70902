"""Errors for damaged files, and the direct readers compared with h5py and zarr."""

import os
import random
import zlib
from pathlib import Path

import h5py
import hdf5plugin
import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from zarr import codecs

import streampca
from streampca.basics import BufferPool
from streampca.readers.arrays.codecs import Decoder
from tests import stores
from tests.conftest import RUN_LONG_TESTS
from tests.property_testing import enter_temporary_directory, limit_examples
from tests.reference import make_counts

X = make_counts(200, 120, depth=2)
FILES = [
    "npy", "hdf5", "hdf5 gzip", "hdf5 small chunks", "hdf5 bitshuffle", "zarr", "zarr raw",
    "zarr v2 fortran", "zarr shards", "zarr zip", "netcdf3", "netcdf4", "parquet columns",
    "parquet lists", "matlab", "h5ad csr", "10x",
]  # fmt: skip


def find_largest_file(name):
    files = [path for path in (Path(name), *Path(name).rglob("*")) if path.is_file()]
    return max(
        (path for path in files if "zarr.json" not in path.name and path.name[0] != "."),
        key=os.path.getsize,
    )


@pytest.mark.parametrize("source_type", FILES)
@pytest.mark.parametrize("fraction", [0, 0.01, 0.6])
def test_truncated_file_error_names_the_file(source_type, fraction, shell):
    path = find_largest_file(name := stores.SOURCES[source_type](X))
    os.truncate(path, int(fraction * path.stat().st_size))
    result = shell("fit", name, "-k", 2, "--out", "run", "--no-progress", status=2)
    assert os.path.basename(name) in result.err and result.err.count("streampca:") == 1
    assert not os.path.exists("run")


@pytest.mark.parametrize(
    "source_type", ["npy", "netcdf3", "parquet lists", "zarr shards", "zarr zip", "hdf5 gzip"]
)
def test_corrupt_byte_gives_result_or_input_error(source_type):
    """Flip bits in the header and the footer. Only a checksum could detect a changed value."""
    name, rng = stores.SOURCES[source_type](X[:40, :16]), random.Random(source_type)
    path = Path(name, "zarr.json") if os.path.isdir(name) else Path(name)
    original, error_count = path.read_bytes(), 0
    for _ in range(1000 if RUN_LONG_TESTS else 40):
        data = bytearray(original)
        data[rng.randrange(-min(400, len(data)), 128)] ^= 1 << rng.randrange(8)
        path.write_bytes(data)
        try:
            streampca.fit(name, 2, memory="200MB")
        except streampca.StreamPCAError:
            error_count += 1
    assert error_count


@pytest.mark.parametrize(
    ("array_name", "index", "value", "message"),
    [
        ("indices", 50, 120, r"indices\[50\] is 120"),
        ("indices", 50, -1, r"indices\[50\] is -1"),
        ("indices", 0, -1, r"indices\[0\] is -1"),  # these two remain in increasing order
        ("indices", -1, 120, r"indices\[\d+\] is 120"),
        ("indptr", 7, 10**6, "indptr is out of order"),
        ("indptr", -1, 10**6, "indptr is out of order"),
        ("shape", 1, 199, "do not describe"),
    ],
)
def test_damaged_sparse_array_is_refused(array_name, index, value, message):
    with h5py.File(stores.write_tenx(X), "r+") as file:
        file["matrix"][array_name][index] = value
    with pytest.raises(streampca.InputError, match=f"x.h5:/matrix is damaged.*{message}"):
        streampca.fit("x.h5", 2)


def test_files_with_different_feature_counts_are_refused():
    with pytest.raises(streampca.InputError, match=r"b.npy has features of shape \(7,\).*a.npy"):
        streampca.fit([stores.write_npy(X, "a.npy"), stores.write_npy(X[:, :7], "b.npy")])


def test_missing_codec_error_names_the_codec():
    with h5py.File("x.h5", "w") as file:
        data = file.create_dataset(
            "x", X.shape, "f4", chunks=X.shape, compression=40000, allow_unknown_filter=True
        )
        data.id.write_direct_chunk((0, 0), X.tobytes())
    with pytest.raises(streampca.InputError, match=r"x.h5:/x .*filter 40000"):
        streampca.fit("x.h5")
    metadata = Path(stores.write_zarr_array(X), "zarr.json")
    metadata.write_text(metadata.read_text().replace("zstd", "squeeze"))
    with pytest.raises(streampca.InputError, match=r"x.zarr .*squeeze"):
        streampca.fit("x.zarr")


HDF5_FILTERS = [
    {}, {"compression": "gzip"}, {"compression": "lzf"}, hdf5plugin.Zstd(), hdf5plugin.LZ4(),
    {"scaleoffset": 0},
]  # fmt: skip
ZARR_CODECS = {
    2: [None, *(getattr(numcodecs, name)() for name in ("Zlib", "GZip", "Blosc", "Zstd", "LZ4"))],
    3: [None, codecs.GzipCodec(), codecs.ZstdCodec(checksum=True), codecs.BloscCodec(),
        [codecs.ZstdCodec(), codecs.Crc32cCodec()], [codecs.Crc32cCodec()]],
}  # fmt: skip


@st.composite
def draw_array(draw):
    shape = draw(st.tuples(st.integers(1, 40), st.integers(1, 30), st.integers(1, 40)))
    chunks = tuple(draw(st.integers(max(1, size // 3), size)) for size in shape)
    dtype = draw(st.sampled_from(["<f4", ">f4", "<f8", "<f2", "u1", "<i2", ">i8"]))
    values = np.random.default_rng(0).integers(0, 20, shape).astype(dtype)
    return values, chunks, draw(st.integers(1, shape[0])), draw(st.sampled_from([0, 7]))


def assert_reads_like(read_with_library, path, data):
    """Assert that `path` reads as in the library, or raises InputError. Return True if read."""
    axis = data.draw(st.integers(0, 2))
    try:
        expected = np.moveaxis(read_with_library(), axis, 0)
    except OSError, ValueError, RuntimeError, EOFError, zlib.error:
        expected = None
    source = streampca.open(path, sample_axes=axis).source
    rows, columns = (slice(0, size) for size in source.shape)
    if expected is not None:
        rows, columns = (slice(data.draw(st.integers(0, size - 1)), size) for size in source.shape)
    try:
        with BufferPool() as buffer_pool:
            actual = source.read(rows, columns, buffer_pool)
    except streampca.InputError as error:
        assert path in str(error)
        return False
    assert expected is not None
    np.testing.assert_array_equal(actual, expected.reshape(source.shape)[rows, columns])
    return True


def corrupt_bytes(path, start, size, data):
    content = bytearray(Path(path).read_bytes())
    content[start + data.draw(st.integers(0, size - 1))] ^= 1 << data.draw(st.integers(0, 7))
    Path(path).write_bytes(content)


@limit_examples(120, 3000)
@given(draw_array(), st.sampled_from(HDF5_FILTERS), st.booleans(), st.booleans(), st.data())
def test_hdf5_reader_matches_h5py(array, filters, shuffle, checksum, data):
    (values, chunks, written, fill), scaled = array, "scaleoffset" in filters
    values = values.astype("i2") if scaled else values
    options = {"shuffle": shuffle, "fletcher32": checksum and not scaled, **filters}

    def read_with_library():
        with h5py.File("x.h5") as file:
            return file["x"][:]

    with enter_temporary_directory():
        with h5py.File("x.h5", "w", userblock_size=data.draw(st.sampled_from([0, 512]))) as file:
            stored = file.create_dataset(
                "x", values.shape, values.dtype, chunks=chunks, fillvalue=fill, **options
            )
            stored[:written] = values[:written]
            file.flush()
            first = stored.id.get_chunk_info(0)
        assert assert_reads_like(read_with_library, "x.h5", data)
        # HDF5's other filters trust their input, and can crash on a damaged chunk.
        if options["fletcher32"] or filters == {"compression": "gzip"}:
            corrupt_bytes("x.h5", first.byte_offset, first.size, data)
            assert_reads_like(read_with_library, "x.h5", data)


@limit_examples(100, 3000)
@given(draw_array(), st.integers(1, 4), st.data())
def test_raw_hdf5_chunks_are_read_in_any_region(array, chunk_divisor, data):
    values, chunks = array[0], tuple(-(-size // chunk_divisor) for size in array[1])
    axis = data.draw(st.integers(0, 2))
    expected = np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)
    rows, columns = (
        slice(start := data.draw(st.integers(0, n - 1)), data.draw(st.integers(start + 1, n)))
        for n in expected.shape
    )
    with enter_temporary_directory(), BufferPool() as buffer_pool:
        source = streampca.open(stores.write_hdf5(values, chunks=chunks), sample_axes=axis).source
        np.testing.assert_array_equal(
            source.read(rows, columns, buffer_pool), expected[rows, columns]
        )


@pytest.mark.parametrize("width", [1, 2, 4, 8])
@pytest.mark.parametrize("size", [1, 7, 1001, 9_000_005])
def test_unshuffle_handles_any_length(width, size):
    unshuffled, aligned_size = (
        np.random.default_rng(0).integers(0, 256, size, "u1"),
        size - size % width,
    )
    shuffled = np.append(unshuffled[:aligned_size].reshape(-1, width).T, unshuffled[aligned_size:])
    for names, stored in ([], shuffled.data), (["zlib"], memoryview(zlib.compress(shuffled, 0))):
        decoder, out = (
            Decoder([f"shuffle{width}", *names], size, BufferPool()),
            np.zeros_like(unshuffled),
        )
        decoder(stored, out.data)
        np.testing.assert_array_equal(out, unshuffled)


@limit_examples(80, 3000)
@given(
    draw_array(),
    st.sampled_from([2, 3]),
    st.integers(0, 5),
    st.booleans(),
    st.booleans(),
    st.data(),
)
def test_zarr_reader_matches_zarr(array, version, codec, is_transposed, sharded, data):
    values, chunks, written, fill = array
    options = {
        "zarr_format": version,
        "compressors": ZARR_CODECS[version][codec],
        "fill_value": fill,
    }
    if version == 2:
        options["order"] = "F" if is_transposed else "C"
    else:
        options["filters"] = [codecs.TransposeCodec(order=(1, 2, 0))] * is_transposed
        options["shards"] = (2 * chunks[0], *chunks[1:]) if sharded else None
    with enter_temporary_directory():
        stored = zarr.create_array(
            "x.zarr",
            shape=values.shape,
            dtype=values.dtype,
            chunks=chunks,
            config={"write_empty_chunks": True},
            **options,
        )
        stored[:written] = values[:written]
        assert assert_reads_like(lambda: stored[:], "x.zarr", data)
        if codec != 3:  # numcodecs' Blosc trusts its header
            size = (path := find_largest_file("x.zarr")).stat().st_size
            if data.draw(st.booleans()):
                corrupt_bytes(path, 0, size, data)
            else:
                path.write_bytes(
                    (2 * path.read_bytes())[: size + data.draw(st.sampled_from([-1, 1]))]
                )
            assert_reads_like(lambda: stored[:], "x.zarr", data)
