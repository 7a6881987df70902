"""Outputs that must not or cannot be written leave existing files intact."""

import ctypes
import os
import resource
import subprocess
from pathlib import Path

import pytest
import zarr

import streampca
from tests import stores
from tests.conftest import build_command
from tests.reference import assert_matches_svd, make_factor_data, preprocess
from tests.sources import count_command_reads

X = make_factor_data(300, 200).astype("f4")


@pytest.fixture(autouse=True)
def checkpoint_every_round(tune):
    tune(max_unsaved_seconds=0)


@pytest.mark.parametrize("data", ["g.zarr", "g.zarr/x"])
@pytest.mark.parametrize("directory", ["g.zarr", "g.zarr/saved", "g.zarr/x/saved", "link/saved"])
def test_paths_inside_an_input_are_rejected(data, directory):
    zarr.open_group("g.zarr").create_array("x", data=X)
    os.symlink("g.zarr", "link")
    before = sorted(Path("g.zarr").rglob("*"))
    with pytest.raises(streampca.OutputError, match="only read"):
        streampca.fit(data, 2, checkpoint=directory)
    with pytest.raises(streampca.OutputError, match="input"):
        streampca.fit(X, 2).transform(data, f"{directory}/scores.npy")
    assert sorted(Path("g.zarr").rglob("*")) == before


def test_second_job_cannot_write_locked_directory(shell):
    fit, processes = ("fit", stores.write_hdf5(X), "-k", 2, "--out", "run"), []

    def run_second_job():
        processes.append(subprocess.run(build_command(*fit), capture_output=True))

    with count_command_reads(1, run_second_job):
        shell(*fit)
    assert processes[0].returncode == 2 and b"Another job is writing" in processes[0].stderr
    assert_matches_svd(streampca.load("run"), preprocess(X))


@pytest.mark.parametrize("out", ["run", "r.zarr", "r.h5", "r.npy"])
def test_full_disk_preserves_previous_output(out, shell):
    model = streampca.fit(stores.write_hdf5(X), 30)
    arguments = (
        ("fit", "x.h5") if out == "run" else ("reconstruct", model.save("model.zarr"), "x.h5")
    )
    shell(*arguments, "--out", out, "-k", 2)

    def read_output_files():
        paths = [Path(out), *Path(out).rglob("*")]
        return {p: p.read_bytes() for p in paths if p.is_file() and ".streampca" not in p.parts}

    before = read_output_files()
    overwrite_arguments = (*arguments, "--out", out, "-k", 30, "--overwrite", "--no-progress")
    process = subprocess.run(
        build_command(*overwrite_arguments),
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000)),
    )
    assert process.returncode == 1 and process.stderr.startswith("streampca: Writing to"), (
        process.stderr
    )
    assert len(process.stderr.splitlines()) == 1 and read_output_files() == before
    shell(*overwrite_arguments)
    assert read_output_files() != before


def test_read_only_directory_is_rejected_before_reading():
    Path("archive").mkdir(0o555)

    def drop_permission_override():  # root drops CAP_DAC_OVERRIDE
        if os.geteuid() == 0:
            ctypes.CDLL(None).prctl(24, 1)

    fit = build_command("fit", stores.write_hdf5(X), "--out", "archive/run")
    process = subprocess.run(
        fit, capture_output=True, text=True, preexec_fn=drop_permission_override
    )
    assert (
        process.returncode == 2
        and "Cannot write in" in process.stderr
        and "Pass" not in process.stderr
    )
