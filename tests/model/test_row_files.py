"""Scores that a fit or an evaluation writes in its own pass."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import streampca
from streampca.cli.commands.run_directory import RunDirectory
from streampca.execution.runner import Runner
from streampca.jit.instruction_sets import list_usable_instruction_sets
from streampca.projection.score_passes import WritePass
from tests import stores
from tests.conftest import STRATEGIES, force_large_job
from tests.reference import make_counts, make_factor_data
from tests.sources import count_command_reads

X = make_factor_data(103, 12)
RANDOMIZED_BY_ROWS = [
    strategy for strategy in STRATEGIES if (strategy.solver, strategy.axis) == ("randomized", 0)
]


def compute_expected_scores(x, model):
    return (x - model.mean) @ model.components.T


def list_workspaces():
    return [str(path) for path in Path().rglob(".*streampca")]


@pytest.fixture
def reads():
    with count_command_reads() as block_ranges:
        yield block_ranges


def count_values(reads):
    return sum((rows.stop - rows.start) * (columns.stop - columns.start) for rows, columns in reads)


@pytest.mark.parametrize("store", ["npy", "fortran npy"])
def test_scores_need_no_extra_read(store, shell, large_job, reads):
    data = stores.SOURCES[store](X)
    summary = json.loads(shell("fit", data, "-k", 3, "--json").out)
    value_count = count_values(reads)
    result = shell("fit", data, "-k", 3, "--out", "run", "--scores", "run/s.npy", "--json")
    assert count_values(reads) == 2 * value_count > 0
    assert json.loads(result.out)["evaluation"] == summary["evaluation"]
    np.testing.assert_allclose(
        np.load("run/s.npy"), compute_expected_scores(X, streampca.load("run"))
    )
    assert not list_workspaces()


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("missing", ["drop-samples", "mean"])
def test_scores_match_transform(order, missing, shell, large_job, tune):
    tune(forced_projection_axis="CF".index(order))
    x = make_counts(103, 12).astype(float)
    x[20:35] = x[50, 3] = x[-1, 0] = np.nan
    np.save("x.npy", np.array(x, order=order))
    np.save("w.npy", np.arange(103) % 3 * 0.7)
    arguments = f"--missing {missing} --normalize-total 50 --whiten --sample-weight w.npy"
    shell("fit", "x.npy", "-k", 3, *arguments.split(), "--select-samples", "2:", "-o", "run",
          "--scores", "s.npy")  # fmt: skip
    model = streampca.load("run")
    expected = model.transform(x[2:])
    assert np.isnan(expected[:, 0]).sum() == (15 if missing == "mean" else 17)
    np.testing.assert_allclose(np.load("s.npy"), expected, atol=1e-10)
    weights = np.arange(103) % 3 * 0.7
    result = model.evaluate("x.npy", scores="e.npy", select_samples="2:", sample_weight=weights)
    assert result.within_tol
    np.testing.assert_allclose(np.load("e.npy"), expected, atol=1e-10)


def test_fit_writes_scores_without_run_directory_or_evaluation(shell):
    np.save("x.npy", X)
    assert "s.nc" in shell("fit", "x.npy", "-k", 3, "--no-evaluate", "--scores", "s.nc").out
    np.testing.assert_allclose(
        xr.load_dataset("s.nc").scores, compute_expected_scores(X, streampca.fit(X, 3))
    )
    shell("fit", "x.npy", "-k", 2, "--scores", "s.nc", "--overwrite")
    assert xr.load_dataset("s.nc").scores.shape == (103, 2)


def test_invalid_path_is_rejected_before_any_read(shell, reads):
    np.save("x.npy", X), np.save("other.npy", X)
    for path, message in [
        ("s.txt", "End its name"),
        ("x.npy", "would change the input"),
        ("other.npy", "did not write"),
        ("run/model.zarr", "take the place"),
        ("x.npy/s.npy", "input"),
        ("other.npy/s.npy", "Cannot write"),
    ]:
        result = shell("fit", "x.npy", "-o", "run", "--scores", path, "--overwrite", status=2)
        assert message in result.err
    assert not reads and sorted(os.listdir()) == ["other.npy", "x.npy"]


def test_finished_run_writes_missing_scores_in_one_pass(shell, reads):
    np.save("x.npy", X)
    shell(*(arguments := ("fit", "x.npy", "-k", 3, "-o", "run")))
    reads.clear()
    assert "finished already" in shell(*arguments, "--scores", "s.npy").out
    assert count_values(reads) == X.size
    np.testing.assert_allclose(np.load("s.npy"), compute_expected_scores(X, streampca.load("run")))
    assert "--overwrite" in shell(*arguments, "--scores", "s.npy", status=2).err
    Path("jobs.yaml").write_text(
        "jobs:\n- {input: x.npy, n_components: 3, out: run, scores: s.npy}\n"
        "- {command: evaluate, model: run, input: x.npy, out: e.json, scores: e.npy}"
    )

    def run_batch():
        return [
            job["status"] for job in json.loads(shell("run", "jobs.yaml", "--json").out)["jobs"]
        ]

    assert run_batch() == ["skipped", "done"]
    os.remove("s.npy")
    assert run_batch() == ["done", "skipped"]
    np.testing.assert_allclose(np.load("s.npy"), np.load("e.npy"))


def test_scores_resume_and_are_published_before_the_run(shell, large_job, monkeypatch):
    np.save("x.npy", X)
    arguments = ("fit", "x.npy", "-k", 3, "-o", "run", "--scores", "s.npy", "--threads", 1)
    arguments += ("--solver", "covariance")  # so that the evaluation streams rows
    write_rows, written_rows = WritePass.write_rows, []

    def write_or_interrupt(self, first_row, sums, store):
        if first_row > 60 and not any(written_rows):
            written_rows.append(True)
            raise KeyboardInterrupt
        if written_rows:
            written_rows.append(first_row)
        write_rows(self, first_row, sums, store)

    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(WritePass, "write_rows", write_or_interrupt)
    shell(*arguments, status=130)
    assert not Path("s.npy").exists()
    with monkeypatch.context() as patch:
        patch.setattr(RunDirectory, "write", interrupt)
        shell(*arguments, status=130)
    assert min(written_rows[1:]) > 0
    assert Path("s.npy").exists() and not Path("run/summary.json").exists()
    shell(*arguments)
    np.testing.assert_allclose(np.load("s.npy"), compute_expected_scores(X, streampca.load("run")))
    assert not list_workspaces()


@pytest.mark.skipif(not list_usable_instruction_sets(), reason="this processor keeps BLAS")
def test_scores_never_come_from_cached_integers(shell):
    np.save("x.npy", x := make_factor_data(90_000, 160, offset=0).astype("f4"))
    with force_large_job(9000, 4500, RANDOMIZED_BY_ROWS, integer=True):
        shell("fit", "x.npy", "-k", 1, "--solver", "randomized", "-o", "run", "--scores", "s.npy")
    model = streampca.load("run")
    assert model.history.precision == "int16"
    np.testing.assert_allclose(np.load("s.npy"), compute_expected_scores(x, model), atol=3e-6)


@pytest.mark.parametrize("order", "CF")
def test_evaluation_budget_includes_upload_buffer(order, tmp_path, monkeypatch, tune):
    data, model = stores.write_npy(np.asarray(X, order=order)), streampca.fit(X, 3)
    peaks, run = [], Runner.run
    tune(forced_projection_axis="CF".index(order))

    def record_peak(self, work, schedule, *arguments, **keywords):
        peaks.append(schedule.peak_bytes)
        return run(self, work, schedule, *arguments, **keywords)

    monkeypatch.setattr(Runner, "run", record_peak)
    model.evaluate(data, scores="s.zarr", threads=1)
    model.evaluate(data, scores=f"memory://{tmp_path.name}/s.zarr", threads=1)
    assert peaks[-1] - peaks[0] >= X[:, :3].nbytes
