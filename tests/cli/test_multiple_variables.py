"""Several variables through the shell and a config."""

from pathlib import Path

import numpy as np
import xarray as xr

import streampca
from tests.dataset.fields import (
    FIELDS,
    MATRIX,
    write_by_period,
    write_by_variable_and_period,
)
from tests.reference import assert_matches_svd, preprocess

CONFIG = """
jobs:
  - {name: fit, input: ut_*.nc, dataset: [u, t], n_components: all, out: run, scores: pcs.nc}
  - {name: maps, command: export, model: run, out: maps.nc}
  - {name: fields, command: reconstruct, model: run, input: ut_*.nc, out: fields.nc}
"""


def test_config_fits_exports_and_reconstructs_each_variable(shell):
    write_by_period()
    Path("jobs.yaml").write_text(CONFIG)
    shell("run", "jobs.yaml")
    model = streampca.load("run")
    assert_matches_svd(model.truncate(3), preprocess(MATRIX))
    scores = xr.load_dataset("pcs.nc").scores
    np.testing.assert_array_equal(scores.time, FIELDS.time)
    np.testing.assert_allclose(scores, preprocess(MATRIX) @ model.components.T, atol=1e-9)
    xr.testing.assert_allclose(xr.load_dataset("fields.nc")[["u", "t"]], FIELDS)
    assert {"lon", "level"} <= xr.load_dataset("maps.nc").sizes.keys()
    page = Path("run/report.html").read_text()
    assert "m/s per standard deviation" in page and ": u</b>" in page and ": t</b>" in page


def test_shell_joins_one_file_per_variable_and_period(shell):
    pattern, _ = write_by_variable_and_period()
    shell("fit", pattern, "--concat", "features", "-k", 3, "--out", "run", "--no-plots")
    shell("transform", "run", pattern, "--out", "pcs.npy")
    model = streampca.load("run")
    assert_matches_svd(model, preprocess(MATRIX))
    np.testing.assert_allclose(
        np.load("pcs.npy"), preprocess(MATRIX) @ model.components.T, atol=1e-9
    )
    assert "passed" in shell("evaluate", "run", pattern).out
