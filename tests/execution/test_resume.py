"""Interrupted jobs resume from valid checkpoints, and ignore stale ones."""

import json
import math
import os
import shutil
import signal
import subprocess
import sys
import zlib
from pathlib import Path

import dask.array as da
import h5py
import numpy as np
import pytest
import xarray as xr

import streampca
from tests import stores
from tests.conftest import SOLVERS
from tests.reference import assert_matches_svd, make_factor_data, preprocess
from tests.sources import count_command_reads, open_counting, open_failing

X = make_factor_data(300, 200).astype("f4")


@pytest.fixture(autouse=True)
def checkpoint_every_round(tune):
    tune(max_unsaved_seconds=0)


def interrupt_fit(data, at=19, **options):
    """Start a checkpointed fit, and raise KeyboardInterrupt in its read number `at`."""
    with pytest.raises(KeyboardInterrupt):
        streampca.fit(open_failing(data, at), 4, checkpoint="saved", **{"threads": 2} | options)


def resume_fit(data, **options):
    """Return the model and the blocks that were read."""
    dataset, reads = open_counting(data)
    return streampca.fit(dataset, 4, checkpoint="saved", **options), reads


@pytest.mark.parametrize("solver", SOLVERS)
def test_resumed_fit_is_bitwise_identical(solver, large_job, tune):
    tune(cache_fraction=0, cache_write_byte_seconds=math.inf)
    dataset, all_reads = open_counting(stores.write_hdf5(X))
    expected = streampca.fit(dataset, 4, solver=solver, threads=2)
    interrupt_fit("x.h5", len(all_reads) - 3, solver=solver)
    model, reads = resume_fit("x.h5", solver=solver, threads=2)
    assert len(reads) <= 12
    np.testing.assert_array_equal(model.components, expected.components)
    assert not os.listdir("saved")


def test_fit_resumes_with_another_thread_count(large_job):
    interrupt_fit(stores.write_hdf5(X), solver="covariance")
    model, reads = resume_fit("x.h5", solver="covariance", threads=3)
    assert len(reads) < 20
    assert_matches_svd(model, preprocess(X))


@pytest.mark.parametrize("change", ["input", "option", "truncated", "flipped bit", "code"])
def test_stale_or_corrupt_checkpoint_is_ignored(change, large_job):
    x, options = X, {"solver": "covariance"}
    interrupt_fit(stores.write_hdf5(X), **options)
    if change == "input":
        with h5py.File("x.h5", "r+") as file:
            file["x"][:5] = 9
            x = file["x"][:]
    elif change == "option":
        options["log1p"] = True
    for path in Path("saved").rglob("*.pass"):
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 64
        malicious_pickle = b"cos\nmkdir\n(Vran\ntR."
        damaged = {
            "truncated": data[:40],
            "flipped bit": data,
            "code": zlib.crc32(malicious_pickle).to_bytes(4) + malicious_pickle,
        }
        path.write_bytes(damaged.get(change, path.read_bytes()))
    assert_matches_svd(resume_fit("x.h5", **options)[0], preprocess(x, **options))
    assert not os.path.exists("ran")


@pytest.mark.parametrize("source_type", ["dask", "xarray", "array", "mask", "memmap view"])
def test_checkpoint_is_ignored_for_object_with_other_values(source_type, large_job):
    def make_version(version):
        x = (X, X[::-1] * np.float32(3))[version]
        if source_type in ("dask", "xarray"):
            xr.DataArray(x, name="x").to_zarr("x.zarr", mode="w", zarr_format=2)
            lazy = xr.open_zarr("x.zarr", chunks=None).x
            return (
                da.from_array(lazy.variable, 10, name="x") if source_type == "dask" else lazy
            ), x
        if source_type == "mask":
            mask = np.zeros(X.shape, bool)
            mask[version] = True
            return np.ma.array(X, mask=mask), np.delete(X, version, 0)
        if source_type == "memmap view":
            return np.load("both.npy", mmap_mode="r")[300 * version :][:300], x
        return x, x

    np.save("both.npy", np.vstack([X, X[::-1] * np.float32(3)]))
    options = {"solver": "covariance", "missing": "drop-samples"}
    interrupt_fit(make_version(0)[0], threads=1, **options)
    data, x = make_version(1)
    assert_matches_svd(resume_fit(data, **options)[0], preprocess(x))


def test_fit_resumes_on_equal_in_memory_array(large_job):
    interrupt_fit(X, solver="covariance")
    model, reads = resume_fit(X.copy(), solver="covariance", threads=2)
    assert len(reads) < 20
    assert_matches_svd(model, preprocess(X))


@pytest.mark.parametrize("difference", ["output", "layout"])
def test_transform_ignores_rows_written_to_another_output(difference, large_job):
    model = streampca.fit(stores.write_hdf5(X), 3)

    def interrupt_transform(at, out, directory):
        with pytest.raises(KeyboardInterrupt):
            model.transform(open_failing("x.h5", at), out, checkpoint=directory, threads=1)

    if difference == "output":
        interrupt_transform(6, "a.npy", "saved")
        interrupt_transform(20, "b.h5", "saved")
    else:
        interrupt_transform(20, "a.npy", "saved")
        shutil.rmtree(".a.npy.streampca")
        interrupt_transform(6, "a.npy", "second")
    dataset, reads = open_counting("x.h5")
    model.transform(dataset, "a.npy", checkpoint="saved", threads=1)
    assert 20 < len(reads) < 30 if difference == "output" else len(reads) == 30
    np.testing.assert_allclose(np.load("a.npy"), model.transform(X), atol=1e-4)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_signal_saves_checkpoint_and_exits(signal_number, shell):
    noise = np.random.default_rng(0).standard_normal((3000, 1500))
    fit = ("fit", stores.write_npy(noise), "-k", 5, "--solver", "randomized", "--out", "run")
    # A background process inherits an ignored SIGINT.
    previous_handler = signal.signal(signal_number, signal.default_int_handler)
    code = "import streampca.cli.main as m, streampca.execution.progress as p;"
    code += "p._MIN_LOGGED_PASS_SECONDS = 0; m.run()"
    command = [sys.executable, "-c", code, *map(str, fit), "--json"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        signal.signal(signal_number, previous_handler)
        next(line for line in process.stderr if "Pass 4" in line)
        process.send_signal(signal_number)
        message = process.stderr.read()
    assert process.returncode == 128 + signal_number and "Traceback" not in message
    with pytest.raises(streampca.InputError, match="has not finished"):
        streampca.load("run")
    assert json.loads(shell(*fit, "--json").out)["resumed_passes"] >= 1
    assert_matches_svd(streampca.load("run"), preprocess(noise))


@pytest.mark.parametrize("source_type", ["hdf5", "zarr", "glob"])
@pytest.mark.parametrize("fault", ["changed", "removed"])
def test_command_fails_if_input_changes_during_job(source_type, fault, shell, large_job):
    name = stores.SOURCES[source_type](X[:, :20])
    path = Path({"glob": "part11.npy"}.get(source_type, name))

    def inject_fault():
        if fault == "removed":
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        else:
            file = path / "c/0/0" if path.is_dir() else path
            os.utime(file, (0, 0))

    with count_command_reads(2, inject_fault):
        message = shell("fit", name, "-k", 2, "--out", "run", status=1).err
    assert ("no longer there" if fault == "removed" else "changed while") in message
    assert not os.path.exists("run/summary.json")
