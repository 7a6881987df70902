"""Outputs and checkpoints in an object store: complete or absent after any failure."""

import itertools
import json
import os
import pickle
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from pathlib import Path
from types import SimpleNamespace

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
import zarr
from distributed import Client, LocalCluster
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import _registry

import streampca
from streampca.errors import OptionError, OutputError, StorageError, StreamPCAError
from streampca.options import parse_option
from streampca.writers import object_paths
from streampca.writers.object_store.lease import Lease
from streampca.writers.output_paths import resolve_output_path
from tests import s3_server, stores
from tests.conftest import build_command, force_large_job
from tests.reference import assert_matches_svd, make_factor_data, preprocess
from tests.s3_server import SECRET
from tests.sources import count_command_reads, open_counting, open_failing

X = make_factor_data(120, 12)
MODEL = streampca.fit(X, 3)
SCORES = (X - X.mean(0, dtype=float)) @ MODEL.components.T


@pytest.fixture(scope="module")
def server():
    with s3_server.run_server() as running_server:
        yield running_server


@pytest.fixture
def s3(server, tune):
    tune(retry_seconds=(0.0,) * 4)
    server.create_bucket()
    return server


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4 * abs(expected).max())


def upload_file(s3, name):
    s3.client.put_file(name, url := f"{s3.url}/{name}")
    return url


def download_prefix(s3, prefix, directory="copy"):
    for name, data in s3.read_objects(prefix).items():
        (path := Path(directory, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return Path(directory, prefix)


def read_zarr_array(s3, name, array="scores"):
    return zarr.open_group(f"{s3.url}/{name}", mode="r", storage_options=s3.get_options("reader"))[
        array
    ][:]


def transform(s3, data, name, machine="first", **options):
    return MODEL.transform(
        data, f"{s3.url}/{name}", storage_options=s3.get_options(machine), **options
    )


def kill_after(s3, should_kill, machine="first"):
    s3.after_write = lambda path: should_kill(path) and s3.denied_machines.add(machine)


def test_fit_reads_and_writes_s3(s3, shell):
    ids = [f"doc-{row}" for row in range(len(X))]
    for start in (0, 60):
        rows = slice(start, start + 60)
        pq.write_table(pa.table({"id": ids[rows], "emb": list(X[rows])}), "part.parquet")
        s3.client.put_file("part.parquet", f"{s3.url}/embeddings/part-{start}.parquet")
    result = shell(
        "fit", f"{s3.url}/embeddings/", "--dataset", "emb", "--sample-labels", "id",
        "--normalize-l2", "-k", 3, "--out", f"{s3.url}/run", "--scores", f"{s3.url}/small.parquet",
        *s3.format_arguments(),
    )  # fmt: skip
    unit = X / np.linalg.norm(X.astype(float), axis=1, keepdims=True)
    model = streampca.load(f"{s3.url}/run", storage_options=s3.get_options())
    assert_matches_svd(model, preprocess(unit))
    table = pd.read_parquet(f"{s3.url}/small.parquet", storage_options=s3.get_options())
    assert table["id"].tolist() == ids
    assert_close(table[["PC1", "PC2", "PC3"]], (unit - unit.mean(0)) @ model.components.T)
    assert f"{s3.url}/run/report.html" in result.out and not s3.list_work_files()
    assert os.listdir() == ["part.parquet"]


@pytest.mark.parametrize("suffix", [".zarr", ".parquet", ".csv", ".nc", ".h5ad", ".npy"])
def test_s3_output_equals_local_output_and_requires_overwrite(s3, suffix, tune):
    tune(zarr_chunk_bytes=600, forced_block_length=25, forced_panel_length=25)
    name, data = f"s{suffix}", stores.write_npy(X)
    assert transform(s3, data, name) == f"{s3.url}/{name}"
    downloaded, local = download_prefix(s3, name), MODEL.transform(data, name)
    for path in filter(Path.is_file, [local, *local.rglob("*")]):
        assert (downloaded / path.relative_to(local)).read_bytes() == path.read_bytes(), path
    with pytest.raises(OutputError, match="overwrite=True"):
        transform(s3, data, name)
    assert not s3.list_work_files()


def test_zarr_reconstruction_uploads_complete_chunks(s3, tune):
    tune(object_chunk_bytes=7 * X[0].nbytes)
    field = stores.make_data_array(X)
    model = streampca.fit(field, "all")
    model.reconstruct(field, url := f"{s3.url}/r.zarr", storage_options=s3.get_options(), threads=1)
    actual = xr.open_zarr(url, storage_options=s3.get_options())["reconstruction"]
    assert_close(actual.values.reshape(X.shape), X)
    assert actual.encoding["chunks"][0] == 7
    assert not any("fragments" in path for path in s3.writes)


def test_batch_runs_commands_and_skips_finished_jobs(s3, shell):
    first, second = (
        upload_file(s3, stores.write_npy(X[:80])),
        upload_file(s3, stores.write_npy(X[80:], "y.npy")),
    )
    keep, run = upload_file(s3, stores.write_npy(np.ones(80, bool), "keep.npy")), f"{s3.url}/run"
    jobs = [
        {"input": first, "out": run, "n_components": 2, "updatable": True, "select_samples": keep},
        {"command": "update", "model": run, "input": second, "select_samples": ":"},
        {"command": "evaluate", "model": run, "input": second, "out": f"{s3.url}/e.json"},
        {"command": "export", "model": run, "out": f"{s3.url}/pcs.csv"},
    ]  # fmt: skip
    config = {"defaults": {"storage_options": s3.get_options()}, "jobs": jobs}
    Path("jobs.yaml").write_text(json.dumps(config))
    result = [shell("run", "jobs.yaml", "--json", *only) for only in ([], ["--job=1", "--job=3"])]
    statuses = [[job["status"] for job in json.loads(each.out)["jobs"]] for each in result]
    assert statuses == [["done"] * 4, ["skipped"] * 2]
    assert_matches_svd(streampca.load(download_prefix(s3, "run")), preprocess(X))
    records = b"".join(s3.read_objects().values()) + repr(result).encode()
    assert b"dummy" not in records and not s3.list_work_files()


def test_overwrite_keeps_foreign_objects(s3, tune):
    tune(zarr_chunk_bytes=600)
    s3.client.pipe_file(f"{s3.url}/foreign.parquet", b"someone's work")
    with pytest.raises(OutputError, match="did not write there"):
        transform(s3, X, "foreign.parquet", overwrite=True)
    transform(s3, X, "s.zarr")
    s3.client.pipe_file(f"{s3.url}/s.zarr.bak", b"a sibling")
    s3.client.pipe_file(note := f"{s3.url}/s.zarr/scores/notes.txt", b"a note")
    before = s3.read_objects()
    with pytest.raises(OutputError, match=r"scores/notes\.txt"):
        transform(s3, X[:5], "s.zarr", overwrite=True)
    assert s3.read_objects() == before
    s3.client.rm_file(note)
    transform(s3, X[:5], "s.zarr", overwrite=True)
    assert_close(read_zarr_array(s3, "s.zarr"), SCORES[:5])
    assert [name for name in s3.read_objects("s.zarr/scores/") if "/." not in name] == [
        "s.zarr/scores/0.0"
    ]
    assert s3.read_objects("s.zarr.bak") and s3.read_objects("foreign")


def test_zarr_store_is_never_partly_visible(s3, tune):
    tune(zarr_chunk_bytes=600)
    transform(s3, X, "s.zarr")
    old, snapshots = s3.read_objects("s.zarr/"), []
    s3.after_write = lambda path: snapshots.append(s3.read_objects())
    transform(s3, -X[:70], "s.zarr", overwrite=True)
    new = s3.read_objects("s.zarr/")

    def select_array_objects(objects, prefix):
        matching = {n: data for n, data in objects.items() if n.startswith(prefix)}
        return {n: data for n, data in matching.items() if n.count("/") > 1}

    for objects in snapshots:
        for marker in (".zgroup", ".zmetadata", ".zattrs", "scores/.zarray"):
            prefix = "s.zarr/" + "scores/" * marker.startswith("scores")
            if f"s.zarr/{marker}" in objects:
                assert select_array_objects(objects, prefix) in (
                    select_array_objects(old, prefix),
                    select_array_objects(new, prefix),
                )
        staged = {name.partition("/ready/")[2]: data for name, data in objects.items()}
        assert any(
            expected.items() <= actual.items()
            for expected, actual in [(old, objects), (new, staged), (new, objects)]
        )
    assert len(snapshots) > 30


@pytest.mark.parametrize("kill_path", ["/fragments/", "/claims/2", "s.zarr/scores/1.0"])
def test_killed_transform_resumes_on_another_machine(s3, kill_path, tune):
    tune(zarr_chunk_bytes=600, forced_block_length=25, forced_panel_length=25)
    data = upload_file(s3, stores.write_npy(X))
    kill_after(s3, lambda path: kill_path in path if kill_path[0] == "/" else kill_path == path)
    with pytest.raises(StreamPCAError):
        transform(s3, data, "s.zarr")
    tune(lease_timeout_seconds=0.1)
    transform(s3, data, "s.zarr", "second")
    assert_close(read_zarr_array(s3, "s.zarr"), SCORES)
    assert not s3.list_work_files()


def test_load_reads_committed_model_after_interrupted_copy(s3, tune):
    url = f"{s3.url}/m.zarr"
    kill_after(s3, lambda path: path == "m.zarr/components/0.0")
    with pytest.raises(StorageError):
        MODEL.save(url, storage_options=s3.get_options())
    options = {"storage_options": s3.get_options("second")}
    assert np.array_equal(streampca.load(url, **options).components, MODEL.components)
    s3.client.pipe_file(f"{url}/.zattrs", b'{"note": "written since"}')
    tune(lease_timeout_seconds=0.1)
    with pytest.raises(OutputError, match=r"did not write there: m\.zarr/\.zattrs"):
        MODEL.save(url, overwrite=True, **options)


def test_resumed_transform_reuses_rows_and_detects_lost_fragments(s3, tune):
    data = stores.write_npy(X)
    with force_large_job(block_length=3):
        with pytest.raises(KeyboardInterrupt):
            transform(s3, open_failing(data, 39), "s.npy", threads=1)
        s3.client.rm_file(f"{s3.url}/{next(n for n in s3.read_objects() if 'fragments' in n)}")
        handle, remaining_reads = open_counting(data)
        with pytest.raises(StorageError, match=r"Some rows .* were removed"):
            transform(s3, handle, "s.npy", threads=1)
        assert len(remaining_reads) < 20 and not s3.read_objects("s.npy")
        transform(s3, data, "s.npy", threads=1)
    assert_close(np.load(download_prefix(s3, "s.npy")), SCORES)


def test_killed_fit_resumes_in_another_process(s3, shell, tune, monkeypatch):
    arguments = ["fit", upload_file(s3, stores.write_npy(X)), "-k", 3, "--out", f"{s3.url}/run"]
    os.mkdir("elsewhere")
    settings = {"cwd": "elsewhere", "env": os.environ | {"TMPDIR": os.path.abspath("elsewhere")}}
    s3.after_write = lambda path: "/ready/" in path and process.kill()
    with subprocess.Popen(build_command(*arguments, *s3.format_arguments()), **settings) as process:
        assert process.wait() == -9
    assert not any(b"dummy" in data for data in s3.read_objects().values())
    with pytest.raises(streampca.InputError, match="has not finished"):
        streampca.load(f"{s3.url}/run", storage_options=s3.get_options())
    names = {
        name.rpartition("/")[2].partition("-")[0] for name in s3.read_objects() if ".pass" in name
    }
    tune(lease_timeout_seconds=0.1, checkpoint_time_fraction=1e9)
    s3.writes.clear()
    shell(*arguments, *s3.format_arguments("second"))
    # Both processes saved their checkpoints under one identity.
    assert {p.rpartition("/")[2].partition("-")[0] for p in s3.writes if ".pass" in p} == names
    assert_matches_svd(streampca.load(download_prefix(s3, "run")), preprocess(X))
    assert len(names) == 1 and not s3.list_work_files()


def test_fit_resumes_from_s3_checkpoint(s3):
    options = {"checkpoint": f"{s3.url}/saved", "storage_options": s3.get_options(), "threads": 1}
    data = stores.write_npy(X)
    with force_large_job(block_length=3):
        handle, all_reads = open_counting(data)
        expected = streampca.fit(handle, 3, solver="covariance", threads=1)
        with pytest.raises(KeyboardInterrupt):
            streampca.fit(open_failing(data, len(all_reads)), 3, solver="covariance", **options)
        handle, remaining_reads = open_counting(data)
        resumed = streampca.fit(handle, 3, solver="covariance", **options)
    assert np.array_equal(resumed.components, expected.components)
    assert len(remaining_reads) < len(all_reads) and not s3.read_objects()


def test_throttled_delayed_and_dropped_requests_are_retried(s3, shell):
    data, request_counter = upload_file(s3, stores.write_npy(X)), itertools.count()
    faults = {3: "SlowDown", 11: "drop reply", 19: "drop request", 27: "delay"}
    pending_paths = {"/claims/1", "/claims/2"}  # these writes succeed, and their replies are lost

    def inject_fault(request):
        ending = request["PATH_INFO"][-len("/claims/1") :]
        if request["REQUEST_METHOD"] == "PUT" and ending in pending_paths:
            pending_paths.remove(ending)
            return "drop reply"
        return faults.get(next(request_counter) % 32)

    s3.fault = inject_fault
    outputs = ["--out", f"{s3.url}/run", "--scores", f"{s3.url}/run/s.zarr"]
    shell("fit", data, "-k", 3, *outputs, *s3.format_arguments())
    assert_matches_svd(streampca.load(download_prefix(s3, "run")), preprocess(X))
    assert_close(zarr.open("copy/run/s.zarr")["scores"][:], SCORES)
    assert not pending_paths and not s3.list_work_files()


def test_one_concurrent_job_acquires_lease(s3):
    directory, barrier = (
        resolve_output_path(f"{s3.url}/.w", s3.get_options()),
        threading.Barrier(4, timeout=20),
    )
    # All have seen that the lease is free before any of them writes it.
    s3.fault = lambda request: request["REQUEST_METHOD"] == "PUT" and barrier.wait() and None
    leases = [Lease(directory) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(copy_context().run, lease.acquire, "it") for lease in leases]
    (winner,) = (lease for lease, future in zip(leases, futures, strict=True) if future.result())
    assert winner.is_held()
    winner.stop_heartbeat()


def test_active_lease_rejects_second_job(s3, tune):
    def run_second_job():
        with pytest.raises(OutputError, match="Another job is writing"):
            transform(s3, -X, "s.npy", "second")

    tune(lease_timeout_seconds=3)
    handle, reads = open_counting(stores.write_npy(X), 1, run_second_job)
    transform(s3, handle, "s.npy")
    assert reads
    assert_close(np.load(download_prefix(s3, "s.npy")), SCORES)


@pytest.mark.parametrize("suspend_path", ["/moves-", "/claims/2"])
def test_job_with_expired_lease_cannot_publish(s3, suspend_path, tune):
    def run_second_job():
        with streampca.tuning.override_tuning(lease_timeout_seconds=0.1):
            transform(s3, X[:5], "s.npy", "second")

    def suspend_during_second_job(request):
        if request["REQUEST_METHOD"] == "PUT" and suspend_path in request["PATH_INFO"]:
            s3.fault = lambda request: None
            run_second_job()

    tune(lease_timeout_seconds=1000)  # no heartbeat during the test
    s3.fault = suspend_during_second_job
    with pytest.raises(StorageError, match="Another job has taken over"):
        transform(s3, X, "s.npy", overwrite=True)
    assert_close(np.load(download_prefix(s3, "s.npy")), SCORES[:5])


def test_publish_without_conditional_writes(s3):
    s3.fault = lambda request: "HTTP_IF_NONE_MATCH" in request and "NotImplemented"
    transform(s3, X, "s.npy")
    assert_close(np.load(download_prefix(s3, "s.npy")), SCORES)


def test_large_file_uses_multipart_upload(s3, monkeypatch):
    monkeypatch.setattr(object_paths, "_PART_BYTES", 5 << 20)
    data = np.tile(X, (4000, 1))
    transform(s3, data, "s.npy", dtype="float32")
    assert_close(np.load(download_prefix(s3, "s.npy"))[-len(X) :], SCORES)
    assert sum(path.endswith("/ready/s.npy") for path in s3.writes) > 3


def test_workers_receive_storage_options(s3, tune):
    tune(zarr_chunk_bytes=600)
    data = upload_file(s3, stores.write_npy(X))
    with (
        LocalCluster(
            n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
        force_large_job(block_length=40),
    ):
        transform(s3, data, "s.zarr", scheduler=client)
    assert_close(read_zarr_array(s3, "s.zarr"), SCORES)


@pytest.mark.parametrize("protocol", ["memory", "dir"])
def test_publish_on_other_file_systems(protocol, tmp_path, shell):
    """fsspec's `dir` stands for those with real directories, such as SFTP."""
    url = f"{protocol}://{tmp_path.name}"
    settings = {"fo": str(tmp_path), "target_protocol": "file"} if protocol == "dir" else {}
    arguments = [f"--storage-options={name}={value}" for name, value in settings.items()]
    for count in (2, 3):
        outputs = ["--out", f"{url}/run", "--scores", f"{url}/s.zarr", "--overwrite"]
        shell("fit", stores.write_npy(X), "-k", count, *outputs, *arguments)
    assert_matches_svd(streampca.load(f"{url}/run", storage_options=settings), preprocess(X))
    system, root = fsspec.url_to_fs(url, **settings)
    assert not [name for name in system.find(root, withdirs=True) if ".streampca" in name]
    system.get(f"{root}/s.zarr", "s.zarr", recursive=True)
    assert_close(zarr.open("s.zarr")["scores"][:], SCORES)


def test_unwritable_url_is_rejected_before_reading(s3):
    options, data = {"storage_options": s3.get_options()}, stores.write_npy(X)
    s3.client.put(stores.write_zarr_array(X, chunks=(60, 12)), f"{s3.url}/x.zarr", recursive=True)
    cases = [
        (data, f"{s3.endpoint}/s.zarr", "can be listed and written"),
        (data, f"simplecache::{s3.url}/s.zarr", "can be listed and written"),
        (data, "s3://no-such-bucket/s.zarr", "no such bucket"),
        (f"{s3.url}/x.zarr", f"{s3.url}/x.zarr/s.npy", "would change the input"),
    ]
    for source, out, message in cases:
        handle, reads = open_counting(source, **options)
        with pytest.raises(OutputError, match=message):
            MODEL.transform(handle, out, **options)
        assert not reads
    s3.fault = lambda request: request["REQUEST_METHOD"] == "PUT" and "AccessDenied"
    handle, observed_reads = open_counting(data)
    with pytest.raises(OutputError, match=r"Cannot write s3://.*AccessDenied"):
        transform(s3, handle, "s.zarr")
    assert not observed_reads


def test_insufficient_temporary_space_is_rejected_before_fit(s3, shell, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda directory: SimpleNamespace(free=2000))
    arguments = (
        "fit",
        stores.write_npy(X),
        "-k",
        3,
        "--scores",
        f"{s3.url}/s.parquet",
        *s3.format_arguments(),
    )
    with count_command_reads() as observed_reads:
        assert "Write a .zarr" in shell(*arguments, status=1).err
    assert not observed_reads and not s3.read_objects()


def test_storage_options_parse_from_shell_arguments():
    typed = ["anon=False", "secret=0123", "key=12", "s3.config_kwargs.read_timeout=5", "x=a=b"]
    assert parse_option("storage_options", typed) == {
        "anon": False,
        "secret": "0123",
        "key": "12",
        "s3": {"config_kwargs": {"read_timeout": 5}},
        "x": "a=b",
    }
    for invalid in (SECRET, [f"a={SECRET}", f"a.b={SECRET}"], 7):
        with pytest.raises(OptionError) as error_info:
            parse_option("storage_options", invalid)
        assert SECRET not in str(error_info.value)


def test_pickles_and_inspect_omit_credentials(s3, shell):
    options = {"storage_options": {"s3": s3.get_options(), "https": {"headers": {"token": SECRET}}}}
    stream = streampca.Accumulator(n_components=2, **options)
    stream.update(data := upload_file(s3, stores.write_npy(X)))
    model = streampca.fit(streampca.open(data, **options), 2)
    assert SECRET.encode() not in pickle.dumps((stream, stream.finish(), model))
    assert SECRET not in shell("inspect", data, "--json", *s3.format_arguments()).out


def test_listed_key_with_glob_characters_is_literal(s3, shell):
    files = {"a1": X, "a[1]": 2 * X, "a?": 3 * X}
    for name, values in files.items():
        s3.client.pipe_file(f"{s3.url}/in/{name}.npy", Path(stores.write_npy(values)).read_bytes())
    job = {"for_each": {"f": f"{s3.url}/in/*.npy"}, "input": "${f}", "out": "${f.stem}"}
    defaults = {"n_components": 2, "plots": False, "storage_options": s3.get_options()}
    Path("jobs.yaml").write_text(json.dumps({"defaults": defaults, "jobs": [job]}))
    shell("run", "jobs.yaml")
    for name, values in files.items():
        assert_matches_svd(streampca.load(name), preprocess(values))
    pattern = streampca.fit(f"{s3.url}/in/a[0-9].npy", 2, storage_options=s3.get_options())
    assert_matches_svd(pattern, preprocess(X))


def test_estimator_uses_and_redacts_storage_options(s3):
    from sklearn.base import clone

    data = upload_file(s3, stores.write_npy(X))
    pca = clone(streampca.PCA(3, updatable=True, storage_options=s3.get_options()))
    assert_close(pca.fit_transform(data), SCORES)
    assert pca.score(data) == pytest.approx(pca.score(X), rel=1e-4)
    assert pca.partial_fit(data).n_samples_seen_ == 2 * len(X)
    assert SECRET not in repr(pca) + pca._repr_html_() and SECRET.encode() not in pickle.dumps(pca)
    assert pca.storage_options == s3.get_options()


@pytest.mark.parametrize("name", ["a//user.parquet", "/a/user.parquet"])
def test_key_with_doubled_slash_is_rejected(s3, name):
    s3.client.pipe_file(f"{s3.url}/a/user.parquet", b"user")
    with pytest.raises(OutputError, match="no doubled /"):
        transform(s3, X, name)
    assert s3.read_objects() == {"a/user.parquet": b"user"}


def test_save_does_not_depend_on_a_pending_azure_copy(monkeypatch):
    class PendingCopyFileSystem(MemoryFileSystem):
        """As with Azure's Copy Blob, the target of a copy is still empty when it returns."""

        protocol = "az"

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("az://"))

        def cp_file(self, source, target, **options):
            self.pipe_file(target, b"")

    monkeypatch.setitem(_registry, "az", PendingCopyFileSystem)
    monkeypatch.setattr(PendingCopyFileSystem, "store", {})
    MODEL.save("az://container/model.zarr")
    loaded = streampca.load("az://container/model.zarr")
    np.testing.assert_array_equal(loaded.components, MODEL.components)
