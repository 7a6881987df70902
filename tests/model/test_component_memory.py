"""A fit with many components stays within the minimum budget that its error message states."""

import re
import subprocess

import numpy as np
import pytest

from tests import stores
from tests.conftest import build_command
from tests.peak_memory import measure_command
from tests.reference import compute_svd_variances, preprocess


def get_min_budget(*arguments):
    process = subprocess.run(build_command(*arguments), capture_output=True, text=True)
    assert process.returncode == 2, process.stderr
    return int(re.search(r"--memory (\d+)MB", process.stderr)[1]), process.stderr


def make_noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, "f4")


def test_all_components_fit_in_the_min_budget():
    arguments = ("fit", stores.write_npy(make_noise(2100, 2000)), "-k", "all", "--out", "run")
    min_megabytes, message = get_min_budget(*arguments, "--memory", "200MB")
    assert "Pass" not in message
    summary, peak = measure_command(*arguments, "--memory", f"{min_megabytes}MB")
    assert peak < min_megabytes * 1e6 and summary["evaluation"]["within_tol"]


@pytest.mark.parametrize("solver", ["auto", "randomized"])
def test_pve_target_above_planned_count_fits_in_the_min_budget(solver):
    x = make_noise(200, 60_000)
    arguments = ("fit", stores.write_npy(x), "-k", 0.9, "--solver", solver, "--out", "run")
    min_megabytes, message = get_min_budget(*arguments, "--memory", "270MB")
    assert "to a PVE of 0.9" in message and "(components)" not in message
    summary, peak = measure_command(*arguments, "--memory", f"{min_megabytes}MB")
    pve_curve = (values := compute_svd_variances(preprocess(x))).cumsum() / values.sum()
    assert peak < min_megabytes * 1e6 and summary["n_components"] == 1 + np.argmax(pve_curve >= 0.9)
