"""Retries and redaction, against a loopback HTTP server that injects failures."""

import errno
import itertools
import re
import shutil
import traceback
from pathlib import Path
from unittest import mock

import fsspec
import numcodecs
import numpy as np
import pytest
import zarr
from fsspec.implementations.memory import MemoryFileSystem

import streampca
from streampca.cli.main import main
from streampca.errors import redact, redact_url
from tests import http_server, stores
from tests.reference import assert_matches_svd, make_counts, preprocess

X = make_counts(40, 12)
LARGE = make_counts(3000, 60)
server = http_server.server  # a fixture


def write_source(source_type, x=X):
    if source_type == "zarr lz4":  # only zarr decodes it
        zarr.create_array(
            "x.zarr", data=x, chunks=(20, 12), zarr_format=2, compressors=numcodecs.LZ4()
        )
        return "x.zarr"
    if source_type == "zarr group":
        zarr.open_group("x.zarr", zarr_format=2)["inner/x"] = x
        zarr.consolidate_metadata("x.zarr")
        return "x.zarr"
    if source_type == "zarr shards":
        zarr.create_array("x.zarr", data=x, chunks=(10, x.shape[1]), shards=(len(x), x.shape[1]))
        return "x.zarr"
    return stores.SOURCES[source_type](x)


SOURCE_TYPES = ["npy", "hdf5 bitshuffle", "parquet lists", "zarr shards", "zarr lz4", "zarr group"]


@pytest.mark.parametrize("failure", [503, 429, "dropped", "truncated"])
@pytest.mark.parametrize("source_type", SOURCE_TYPES)
def test_transient_failures_are_retried(server, source_type, failure):
    server.fail_all_but_each_third_attempt(failure)
    assert_matches_svd(
        streampca.fit(server.url(write_source(source_type)), 3, threads=1), preprocess(X)
    )


@pytest.mark.parametrize("status", [503, 403])
@pytest.mark.parametrize("source_type", SOURCE_TYPES[:-1])
def test_persistent_failure_reports_http_status(server, source_type, status, tune):
    tune(retry_seconds=(0,))
    url = server.url(write_source(source_type))
    streampca.fit(url, 3)
    for success_count in range(0, server.request_count, 2):
        server.request_count = 0
        server.choose_failure = lambda request, n=success_count: (
            status if server.request_count > n else None
        )
        with pytest.raises(streampca.StreamPCAError, match=f"answered {status}") as caught:
            streampca.fit(url, 3)
        assert not re.search("damaged|changed", str(caught.value))
        assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("status", [403, 500])
def test_file_is_read_when_marker_requests_fail(server, status):
    server.not_found_status = status
    assert_matches_svd(streampca.fit(server.url(stores.write_npy(X)), 3), preprocess(X))


@pytest.mark.parametrize("cache", ["filecache", "simplecache", "blockcache"])
@pytest.mark.parametrize("source_type", ["hdf5 gzip", "zarr lz4"])
def test_cached_url_is_read(server, cache, source_type):
    assert_matches_svd(
        streampca.fit(f"{cache}::{server.url(write_source(source_type))}", 3), preprocess(X)
    )


@pytest.mark.parametrize("cache", ["filecache", "simplecache"])
def test_cache_discards_partial_and_stale_downloads(server, cache):
    server.fail_all_but_each_third_attempt("truncated")
    for x in (X, 3 * X):
        assert_matches_svd(
            streampca.fit(f"{cache}::{server.url(stores.write_npy(x))}", 3), preprocess(x)
        )


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("source_type", ["hdf5 gzip", "zarr shards", "zarr lz4", "zarr group"])
def test_archive_member_is_read(server, source_type, remote):
    name = write_source(source_type)
    if source_type == "zarr group":  # at the archive's root
        archive, name = shutil.make_archive("a", "zip", name), ""
    else:
        archive = shutil.make_archive("a", "zip", base_dir=name)
    server.choose_failure = lambda request: 503 if server.request_count in (1, 2, 5) else None
    url = f"zip://{name}::{server.url('a.zip') if remote else archive}"
    assert_matches_svd(streampca.fit(url, 3), preprocess(X))


@pytest.mark.parametrize("source_type", ["npy", "hdf5 gzip", "parquet lists", "zarr shards"])
def test_server_without_range_requests_requires_cache_for_large_files(server, source_type):
    server.supports_ranges = False
    assert_matches_svd(streampca.fit(server.url(write_source(source_type)), 3), preprocess(X))
    shutil.rmtree("x.zarr", ignore_errors=True)
    large = LARGE + np.random.default_rng(0).random(LARGE.shape)
    url = server.url(write_source(source_type, large))
    with pytest.raises(streampca.StreamPCAError, match=r"not serve byte ranges.*simplecache::"):
        streampca.fit(url, 3)
    assert_matches_svd(streampca.fit(f"simplecache::{url}", 3), preprocess(large))


def test_http_group_ignores_stale_consolidated_shapes(server):
    group = zarr.open_group("x.zarr", zarr_format=2)
    group["x"] = X[:10]
    with pytest.raises(streampca.InputError, match="consolidate_metadata"):
        streampca.fit(server.url("x.zarr"), 3)
    zarr.consolidate_metadata("x.zarr")
    group["x"].append(X[10:])
    assert_matches_svd(streampca.fit(server.url("x.zarr"), 3), preprocess(X))


def test_load_model_from_signed_url(server):
    (model := streampca.fit(X, 3)).save("model.zarr")
    server.fail_all_but_each_third_attempt(503)
    loaded = streampca.load(server.url("model.zarr"))
    np.testing.assert_array_equal(loaded.components, model.components)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("At https://me:pw@host/x?a=1&b=2.5: no.", "At https://host/x: no."),
        ("url='http://host/x?token'", "url='http://host/x'"),
        ("zip://x.npy::https://me:pw@host/a.zip?a=1.", "zip://x.npy::https://host/a.zip."),
        ("az://box/x?sig=1 and s3://box/x?.h5", "az://box/x and s3://box/x?.h5"),
        ("At https://host/my data.h5?sig=1: why? No.", "At https://host/my data.h5: why? No."),
        ("'az://box/o'brien.h5?name=o'b&sig=1'.", "'az://box/o'brien.h5'."),
    ],
)
def test_redact_removes_credentials_from_text(text, expected):
    assert redact(text) == str(streampca.InputError(text)) == expected


def test_redact_url_removes_all_credentials():
    assert (
        redact_url("zip://x?.h5::https://me:p w@host/a b?n=a b&s=1")
        == "zip://x?.h5::https://host/a b"
    )
    assert redact_url("my@data?a=1.h5") == "my@data?a=1.h5"


@pytest.mark.parametrize("name", ["my data", "o'brien"])
def test_outputs_omit_signature_of_url_with_special_characters(server, name):
    data, weights = server.url(f"{name}.npy"), server.url(f"{name} weights.npy")
    with pytest.raises(streampca.InputError, match=f"{name}.npy") as caught:
        streampca.fit(data, 2)
    assert "hunter2" not in str(caught.value)
    np.save(f"{name}.npy", X)
    np.save(f"{name} weights.npy", np.ones(len(X)))
    main(["fit", data, "-k", "2", "--sample-weight", weights, "--updatable", "--out", "run"])
    contents = [path.read_bytes() for path in Path("run").rglob("*") if path.is_file()]
    assert any(b"weights.npy" in content for content in contents)
    assert not any(b"hunter2" in content for content in contents)


def test_retry_warnings_contain_no_credentials(server, caplog):
    server.fail_all_but_each_third_attempt(503)
    url = server.url(stores.write_npy(X)).replace("://", "://me:hunter2@")
    streampca.fit(url, 3, storage_options={"headers": {"X-Api-Key": "hunter2"}})
    assert "answered 503" in caplog.text
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize("method_name", ["info", "cat_file", "pipe_file"])
def test_dropped_connection_is_retried_for_store_without_retries(method_name, tmp_path, tune):
    tune(retry_seconds=(0,) * 4)
    url = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").put_file(stores.write_npy(X), f"{url}/x.npy")
    method, calls = getattr(MemoryFileSystem, method_name), itertools.count()

    def fail_first_calls(*arguments, **keywords):
        if next(calls) < 4:
            raise ConnectionResetError(errno.ECONNRESET, "Connection reset by peer")
        return method(*arguments, **keywords)

    with mock.patch.object(MemoryFileSystem, method_name, fail_first_calls):
        streampca.fit(f"{url}/x.npy", 3, threads=1).save(f"{url}/model.zarr")
    assert next(calls) > 4
    assert_matches_svd(streampca.load(f"{url}/model.zarr"), preprocess(X))
