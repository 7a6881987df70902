"""Commands reject huge declared shapes and unsafe configs within CPU and memory limits."""

import resource
import subprocess
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr

from tests import stores
from tests.conftest import build_command


def write_empty_hdf5(shape, chunks):
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", shape, "f4", chunks=chunks, compression="gzip")
    return ["fit", "x.h5"]


def write_empty_zarr(shape, chunks):
    zarr.create_array("x.zarr", shape=shape, dtype="f4", chunks=chunks)
    return ["fit", "x.zarr"]


def write_npy_header(shape):
    with open("x.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": shape}
        )
    return ["fit", "x.npy"]


def write_config(text):
    Path("jobs.yaml").write_text(text)
    return ["run", "jobs.yaml"]


OVERSIZED_INPUTS = {
    "values": (lambda: write_empty_hdf5((2**40, 2**20), (64, 64)), "limit"),
    "rows": (lambda: write_empty_zarr((2**62, 4), (1000, 4)), "limit"),
    "rows within the limit on values": (
        lambda: write_empty_zarr((2**45, 4), (1000, 4)),
        "but stores",
    ),
    "features": (lambda: write_empty_zarr((100, 2**36), (1, 2**20)), "--memory|any budget"),
    "zarr chunk": (lambda: write_empty_zarr((10**6, 10**5), (10**6, 10**5)), "--memory"),
    "hdf5 chunk": (lambda: write_empty_hdf5((10**5, 10**4), (10**5, 10**4)), "--memory"),
    "npy header": (lambda: write_npy_header((10**11, 100)), "shorter than its header"),
    "nested yaml": (lambda: write_config("jobs: " + "[" * 100_000), "nested"),
    "expanding yaml": (lambda: write_config(stores.EXPANDING_YAML), "expands"),
    "long yaml": (lambda: write_config("# padding\n" * 200_000), "larger than"),
    "yaml with code": (lambda: write_config("jobs: !!python/object/apply:os.mkdir [ran]"), "tags"),
}


@pytest.mark.parametrize("case", OVERSIZED_INPUTS)
def test_command_rejects_oversized_input(case):
    def limit_resources():
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    write_input, messages = OVERSIZED_INPUTS[case]
    arguments = write_input()
    arguments += ["--memory", "1GB"] * (arguments[0] == "fit")
    process = subprocess.run(
        build_command(*arguments), capture_output=True, text=True, preexec_fn=limit_resources
    )
    assert process.returncode == 2 and any(
        message in process.stderr for message in messages.split("|")
    ), process.stderr
    assert not Path("ran").exists()
