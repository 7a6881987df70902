"""A real HTTP server and an S3 server, both on loopback."""

import asyncio
import json
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest
import s3fs
import zarr
from aiohttp import web
from moto.server import ThreadedMotoServer

import streampca
from streampca.cli.commands.dispatch import RUNNERS, Command
from streampca.options import Options
from tests import stores
from tests.reference import assert_matches_svd, make_counts, preprocess
from tests.sources import open_failing

X = make_counts(600, 60)
SOURCE_TYPES = [
    "hdf5",
    "hdf5 gzip",
    "zarr",
    "zarr shards",
    "npy",
    "netcdf3 64-bit",
    "parquet lists",
    "h5ad csr",
    "xarray zarr",
]


@pytest.fixture
def http(tmp_path):
    state = SimpleNamespace(active=0, max_active=0, failures=0, delay=0)

    @web.middleware
    async def track_requests(request, handler):
        state.active += 1
        state.max_active = max(state.max_active, state.active)
        await asyncio.sleep(state.delay)
        state.active -= 1
        if state.failures and "/c/" in request.path:
            state.failures -= 1
            raise web.HTTPServiceUnavailable
        return await handler(request)

    application, loop = web.Application(middlewares=[track_requests]), asyncio.new_event_loop()
    application.router.add_static("/", tmp_path)
    runner = web.AppRunner(application)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    state.host = f"127.0.0.1:{runner.addresses[0][1]}"
    (thread := threading.Thread(target=loop.run_forever)).start()
    yield state
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()


@pytest.fixture(scope="module")
def s3():
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    settings = {
        "ACCESS_KEY_ID": "dummy",
        "SECRET_ACCESS_KEY": "dummy-secret",
        "EC2_METADATA_DISABLED": "true",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (
            settings | {"ENDPOINT_URL": endpoint, "DEFAULT_REGION": "us-east-1"}
        ).items():
            patch.setenv(f"AWS_{name}", value)
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
        (system := s3fs.S3FileSystem()).mkdir("bucket")
        yield system
    server.stop()


def write_source(source_type):
    if (
        source_type == "xarray zarr"
    ):  # a web server cannot list a group, so it needs consolidated metadata
        return stores.save_with(stores.make_data_array(X).to_zarr, "x.zarr", zarr_format=2)
    return stores.SOURCES[source_type](X[:, :20] if source_type.startswith("zarr") else X)


@pytest.mark.parametrize("source_type", [*SOURCE_TYPES, "tiff compressed", "ome-zarr"])
def test_fit_over_http(http, source_type):
    model = streampca.fit(f"http://{http.host}/{write_source(source_type)}", 3)
    assert_matches_svd(model, preprocess(X[:, : model.n_features]))


@pytest.mark.parametrize("source_type", ["hdf5 gzip", "zarr shards", "glob"])
def test_fit_over_s3(s3, source_type, tmp_path):
    name = write_source(source_type)
    s3.put(f"{tmp_path}/", directory := f"bucket/{tmp_path.name}", recursive=True)
    model = streampca.fit(f"s3://{directory}/{name}", 3)
    assert_matches_svd(model, preprocess(X[:, : model.n_features]))
    with pytest.raises(streampca.InputError, match="does not exist"):
        streampca.fit("s3://bucket/absent.zarr")


def test_finished_job_is_skipped_only_with_reliable_versions(http, s3, shell, tmp_path):
    stores.write_zarr_array(X, chunks=(100, 60)), stores.write_hdf5(X)
    s3.put(f"{tmp_path}/", directory := f"bucket/{tmp_path.name}", recursive=True)
    urls = [f"http://{http.host}/x.h5", f"s3://{directory}/x.zarr", f"http://{http.host}/x.zarr"]
    jobs = [
        Command(
            "fit", [url], Options(n_components=2, overwrite=True), out=f"r{n}", skip_finished=True
        )
        for n, url in enumerate(urls)
    ]
    assert not any(RUNNERS[job.name](job).get("skipped") for job in jobs)
    zarr.open_array("x.zarr")[:] = 3 * X
    assert [bool(RUNNERS[job.name](job).get("skipped")) for job in jobs] == [True, True, False]
    assert_matches_svd(streampca.load("r2"), preprocess(3 * X))


def test_http_zarr_rewritten_before_resume_is_reread(http, large_job, caplog):
    url = f"http://{http.host}/{stores.write_zarr_array(X, chunks=(50, 60))}"
    with pytest.raises(KeyboardInterrupt):
        streampca.fit(open_failing(url, 20), 2, checkpoint="saved", solver="covariance", threads=2)
    zarr.open_array("x.zarr")[:] = 3 * X
    assert_matches_svd(
        streampca.fit(url, 2, checkpoint="saved", solver="covariance"), preprocess(3 * X)
    )
    assert "No progress is saved" in caplog.text


@pytest.mark.parametrize("source_type", ["hdf5", "zarr"])
def test_lazy_scores_detect_changed_s3_object(s3, source_type, tmp_path):
    def upload(x):
        name = (
            stores.write_hdf5(x)
            if source_type == "hdf5"
            else stores.write_zarr_array(x, chunks=(100, 60))
        )
        s3.put(f"{tmp_path}/", f"bucket/{tmp_path.name}", recursive=True)
        return f"s3://bucket/{tmp_path.name}/{name}"

    model = streampca.fit(X, 2)
    lazy = model.transform(upload(X))
    np.testing.assert_allclose(lazy, model.transform(X), atol=1e-4)
    shutil.rmtree("x.zarr", ignore_errors=True)
    upload(X[::-1])
    with pytest.raises(streampca.StorageError, match="has changed"):
        lazy.compute()


def test_requests_are_concurrent_and_retried(http, tune):
    tune(retry_seconds=(0, 0, 0))
    url = f"http://{http.host}/{stores.write_zarr_array(X, chunks=(5, 60))}"
    http.delay, http.failures = 0.05, 2
    assert_matches_svd(streampca.fit(url, 3), preprocess(X))
    assert http.max_active >= 16
    http.delay, http.failures = 0, 10**6
    with pytest.raises(streampca.StorageError, match="503"):
        streampca.fit(url, 3)


def test_credentials_are_absent_from_messages_and_outputs(http, shell):
    stores.write_hdf5(X), stores.write_npy(np.ones(600), "w.npy")
    url = f"http://me:hunter2@{http.host}/{{}}?token=hunter2".format
    results = [
        shell(
            "fit",
            url("x.h5"),
            "--sample-weight",
            url("w.npy"),
            "--updatable",
            "--out",
            "run",
            "--json",
        ),
        shell("inspect", url("x.h5")),
        shell("transform", "run", url("x.h5"), "--out", "run/s.h5", "--json"),
        shell("fit", url("absent.h5"), status=2),
        shell("fit", url("x.h5"), "--sample-weight", url("absent.npy"), status=2),
    ]
    assert json.loads(results[0].out)["n_samples"] == 600
    assert "hunter2" not in "".join(result.out + result.err for result in results)
    assert not [
        path
        for path in Path("run").rglob("*")
        if path.is_file() and b"hunter2" in path.read_bytes()
    ]
