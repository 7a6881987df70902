"""Each benchmark suite runs at toy size. No timing is checked."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from benchmarks.__main__ import SUITES
from tests.conftest import REPO_ROOT

TOY_RUNS = {
    "fit": ("tall --rows 0.001", "| streampca |"),
    "jobs": ("climate --rows 0.08 --columns 0.01", "| streampca |"),
    "apply": ("tall --rows 0.001", "| evaluate |"),
    "cold": ("zarr-zstd --rows 0.0001", "| evaluation |"),
    "grid": ("row-chunks --rows 0.004", "| 1,000×256 |"),
    "planner": ("0 --rows 0.1 --columns 0.1", "| 0 |"),
    "precision": ("gram:100x300", "| gram |"),
    "sparse": ("cells --rows 0.01", "| cells |"),
    "interfaces": ("tall --rows 0.001", "| shell `transform` |"),
    "small": ("1000x20", "| 1,000×20 float32 |"),
    "engine": ("tall --rows 0.002", "| tall |"),
    "cluster": ("speed --rows 0.003 --columns 0.07", "| genes |"),
    "stream": ("--rows 0.2 --columns 0.02", "| IncrementalPCA |"),
}
SLOW_SUITES = {"cluster", "cold", "grid", "interfaces", "jobs", "small"}
HAS_PEERS = find_spec("dask_ml") and Path(sys.executable).with_name("py-spy").exists()


def supports_direct_io(directory):
    try:
        os.close(os.open(directory / "probe", os.O_CREAT | os.O_DIRECT))
    except AttributeError, OSError:
        return False
    return True


@pytest.mark.parametrize(
    "suite",
    [pytest.param(name, marks=pytest.mark.slow if name in SLOW_SUITES else ()) for name in SUITES],
)
def test_suite_prints_its_last_row(suite, tmp_path):
    if suite in ("apply", "engine") and not HAS_PEERS:
        pytest.skip("requires the peers extra")
    if suite == "cold" and not supports_direct_io(tmp_path):
        pytest.skip("requires O_DIRECT")
    arguments, last_row = TOY_RUNS[suite]
    command = [sys.executable, "-m", "benchmarks", suite, *arguments.split(), "--repeat", "1"]
    command += ["--only", "streampca", "--data", str(tmp_path)]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # see conftest.one_blas_thread
    process = subprocess.run(
        command, cwd=REPO_ROOT, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert last_row in process.stdout
