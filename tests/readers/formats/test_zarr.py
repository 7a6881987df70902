"""Any array that zarr-python reads is read, and to the same values."""

import gzip
import json
import shutil
from pathlib import Path

import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from zarr import codecs
from zarr.codecs import numcodecs as wrapped

import streampca
from streampca.basics import BufferPool
from tests.conftest import RUN_LONG_TESTS
from tests.readers.reading import assert_reads

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")

X = np.random.default_rng(0).integers(1, 100, (22, 10)).astype(float)
CHUNKS = (8, 4)
DTYPES = ["?", "i1", "u1", "<i2", ">i2", ">u4", "<i8", "<u8", "<f2", "<f4", ">f4", ">f8"]
V2_STEPS = [
    numcodecs.Zlib(), numcodecs.GZip(), numcodecs.Zstd(checksum=True), numcodecs.LZ4(),
    numcodecs.BZ2(), numcodecs.Blosc("zstd", shuffle=2), numcodecs.Fletcher32(), numcodecs.CRC32(),
    numcodecs.CRC32C(), numcodecs.CRC32C(location="start"), numcodecs.Adler32(),
]  # fmt: skip
V3_STEPS = [
    codecs.GzipCodec, codecs.ZstdCodec, codecs.BloscCodec, codecs.Crc32cCodec, wrapped.Zlib,
    wrapped.LZ4, wrapped.Fletcher32, wrapped.CRC32C, lambda: wrapped.CRC32C(location="start"),
]  # fmt: skip
generated = settings(
    max_examples=1000 if RUN_LONG_TESTS else 80,
    deadline=None,
    derandomize=not RUN_LONG_TESTS,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def read(path, **options):
    source = streampca.open(path, **options).source
    with BufferPool() as buffer_pool:
        return np.array(source.read(*(slice(0, size) for size in source.shape), buffer_pool))


def edit_metadata(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def assert_reads_like_zarr(dtype, data, **layout):
    """Some chunks are left unwritten, so the fill value shows."""
    fills = [0, 1, np.nan, -np.inf] if np.dtype(dtype).kind == "f" else [0, 1]
    fill = data.draw(st.sampled_from(fills))
    stored = zarr.create_array(
        "x.zarr", shape=X.shape, dtype=dtype, fill_value=fill, overwrite=True, **layout
    )
    stored[:13, 3:] = X[:13, 3:].astype(dtype)
    np.testing.assert_array_equal(read("x.zarr"), zarr.open_array("x.zarr")[:])


@generated
@given(st.sampled_from(DTYPES), st.lists(st.sampled_from(V2_STEPS), max_size=2), st.data())
def test_v2_array_matches_zarr(dtype, steps, data):
    filters = [[], [numcodecs.Shuffle(2)], [numcodecs.Shuffle(16)], [numcodecs.AsType("f8", dtype)]]
    if np.dtype(dtype).kind in "iu":
        filters.append([numcodecs.Delta(dtype)])
    assert_reads_like_zarr(
        dtype,
        data,
        zarr_format=2,
        chunks=CHUNKS,
        filters=data.draw(st.sampled_from(filters)) + steps[1:] or None,
        compressors=steps[:1] or None,
        order=data.draw(st.sampled_from("CF")),
        chunk_key_encoding={"name": "v2", "separator": data.draw(st.sampled_from("./"))},
    )


@generated
@given(st.sampled_from(DTYPES), st.lists(st.sampled_from(V3_STEPS), max_size=2), st.data())
def test_v3_array_matches_zarr(dtype, steps, data):
    def draw_choice(*choices):
        return data.draw(st.sampled_from(choices))

    def draw_transpose():
        return draw_choice([], [codecs.TransposeCodec(order=(1, 0))])

    serializer = codecs.BytesCodec(endian=draw_choice("little", "big"))
    compressors = [step() for step in steps]
    for size in draw_choice([], [4], [2, 4]):  # shards, and shards within shards
        index = [
            codecs.BytesCodec(endian=draw_choice("little", "big")),
            *draw_choice([], [codecs.Crc32cCodec()]),
        ]
        serializer = codecs.ShardingCodec(
            chunk_shape=(size, size),
            codecs=[*draw_transpose(), serializer, *compressors],
            index_codecs=index,
            index_location=draw_choice("start", "end"),
        )
        compressors = draw_choice([], [], [codecs.GzipCodec()])
    assert_reads_like_zarr(
        dtype,
        data,
        chunks=(8, 8),
        filters=draw_transpose(),
        serializer=serializer,
        compressors=compressors,
        chunk_key_encoding={
            "name": draw_choice("default", "v2"),
            "separator": draw_choice(".", "/"),
        },
    )


@pytest.mark.parametrize("zipped", [False, True])
def test_undecodable_chunk_falls_back_to_zarr(zipped):
    zarr.create_array("x.zarr", data=X, chunks=X.shape, compressors=codecs.GzipCodec())
    members = (gzip.compress(block.tobytes()) for block in (X[:5], X[5:]))
    Path("x.zarr/c/0/0").write_bytes(b"".join(members))
    np.testing.assert_array_equal(zarr.open_array("x.zarr")[:], X)
    name = shutil.make_archive("x", "zip", "x.zarr") if zipped else "x.zarr"
    np.testing.assert_array_equal(read(name), X)


@pytest.mark.parametrize("text", ["NaN", "Infinity", "-9999.0", "AAAAAICHw8A="])
def test_text_fill_value_attribute_is_parsed(text):
    stored = X.copy()
    stored[2, 3] = -9999 if text.endswith("=") else float(text)
    attrs = {"_ARRAY_DIMENSIONS": ["time", "x"], "_FillValue": text}
    zarr.create_array("x.zarr", data=stored, zarr_format=2, fill_value=None, attributes=attrs)
    np.testing.assert_array_equal(read("x.zarr"), np.where(stored == X, X, np.nan))


@pytest.mark.parametrize("flaw", ["ragged", "not JSON"])
def test_unreadable_member_does_not_block_others(flaw):
    group = zarr.open_group("g.zarr", zarr_format=2)
    group["x"], group["markers"] = X, np.zeros(3)
    edit_metadata(
        "g.zarr/markers/.zarray", dtype="|O", filters=[{"id": "vlen-array", "dtype": "<f8"}]
    )
    if flaw == "not JSON":
        Path("g.zarr/markers/.zarray").write_text("{")
    np.testing.assert_array_equal(read("g.zarr"), X)
    with pytest.raises(streampca.InputError, match="markers has Zarr metadata that cannot be read"):
        read("g.zarr", dataset="markers")


def test_array_with_unknown_codec_stays_a_candidate():
    group = zarr.open_group("g.zarr", zarr_format=2)
    group["x"], group["preview"] = X, X[:3]
    edit_metadata("g.zarr/x/.zarray", compressor={"id": "squeeze"})
    with pytest.raises(streampca.InputError, match="several arrays"):
        read("g.zarr")
    with pytest.raises(streampca.InputError, match="squeeze"):
        read("g.zarr", dataset="x")


@pytest.mark.parametrize("version", [2, 3])
def test_stale_consolidated_metadata_and_linked_members(version):
    group = zarr.open_group("g.zarr", zarr_format=version)
    group["x"], group["gone"] = X[:5], X
    zarr.consolidate_metadata("g.zarr")
    group["x"].append(X[5:])
    Path("g.zarr/gone").rename("elsewhere")
    np.testing.assert_array_equal(read("g.zarr"), X)
    Path("g.zarr/linked").symlink_to("../elsewhere")
    np.testing.assert_array_equal(read("g.zarr", dataset="linked"), X)


def test_pickle_codec_is_refused():
    zarr.create_array("x.zarr", data=X, zarr_format=2)
    edit_metadata("x.zarr/.zarray", filters=[{"id": "pickle"}])
    with pytest.raises(streampca.InputError, match="pickle"):
        read("x.zarr")


@pytest.mark.parametrize("is_sharded", [False, True])
def test_rectilinear_chunk_grid_is_read_by_zarr(is_sharded):
    values, edges = np.random.default_rng(0).normal(size=(30, 800)), [[4, 20, 6], [200, 600]]
    layout = {"chunks": (2, 100), "shards": edges} if is_sharded else {"chunks": edges}
    with zarr.config.set({"array.rectilinear_chunks": True}):
        zarr.create_array("x.zarr", shape=values.shape, dtype="f8", **layout)[...] = values
    assert_reads("x.zarr", values)
    assert not zarr.config.get("array.rectilinear_chunks")
