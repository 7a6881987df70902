"""Commands as the shell runs them: their outputs, errors and progress."""

import json
import os
import re
import subprocess
import termios
from pathlib import Path

import h5py
import numpy as np
import pytest

import streampca
from tests import stores
from tests.conftest import build_command
from tests.reference import compute_svd_variances, make_factor_data, preprocess

X = make_factor_data(120, 12)


def test_fit_evaluate_transform_reconstruct(shell):
    stores.write_hdf5(X)
    process = subprocess.run(
        build_command("fit", "x.h5", "-k", 3, "--out", "run", "--json"),
        capture_output=True,
        text=True,
        check=True,
    )
    summary = json.loads(process.stdout)
    assert summary == json.loads(Path("run/summary.json").read_text())
    assert [summary[key] for key in ("n_samples", "n_features", "n_components", "passes")] == [
        120,
        12,
        3,
        1,
    ]
    np.testing.assert_allclose(
        summary["explained_variance"], compute_svd_variances(preprocess(X))[:3]
    )
    assert summary["evaluation"]["pve"] == pytest.approx(sum(summary["explained_variance_ratio"]))
    assert sorted(os.listdir("run")) == ["model.zarr", "report.html", "summary.json"]
    truncated = json.loads(shell("evaluate", "run", "x.h5", "-k", 1, "--json").out)
    assert truncated["evaluation"]["pve"] == pytest.approx(summary["explained_variance_ratio"][0])
    assert (
        "accuracy check" in shell("evaluate", "run/model.zarr", "x.h5", "--out", "check.json").out
    )
    shell("transform", "run", "x.h5", "-k", 2, "--out", "s.npy")
    shell("reconstruct", "run", "--out", "r.npy", "x.h5", "--select-samples", "0,5")
    model = streampca.load("run")
    np.testing.assert_allclose(np.load("s.npy"), model.transform(X)[:, :2])
    np.testing.assert_allclose(np.load("r.npy"), model.reconstruct(X[[0, 5]]))


def test_overwrite_preserves_unrelated_files(shell):
    Path("run").mkdir()
    Path("run/notes.md").write_text("mine")
    arguments = ("fit", stores.write_hdf5(X, "run/x.h5"), "--out", "run", "--no-evaluate")
    shell(*arguments, "-k", 2)
    assert "--overwrite" in shell(*arguments, "-k", 2, status=2).err
    assert json.loads(shell(*arguments, "-k", 3, "--overwrite", "--json").out)["evaluation"] is None
    assert streampca.load("run").n_components == 3
    Path("run/report.html").write_text("my own")
    assert "did not write" in shell(*arguments, "--overwrite", status=2).err
    assert [Path("run", name).read_text() for name in ("notes.md", "report.html")] == [
        "mine",
        "my own",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nothing.h5", "nothing.h5 does not exist"),
        ("nothing.zarr", "does not exist"),
        ("no*.h5", "No file matches"),
        ("x.h5 --dataset goo", "Did you mean good"),
        ("x.h5 --dataset text", "real numbers"),
        ("x.h5 --dataset complex", "real numbers"),
        ("x.h5 --dataset empty", "empty"),
        ("x.h5 --dataset missing", "row 5, column 2"),
        ("x.h5 --dataset infinite", "infinite value at row 5, column 2"),
        ("x.h5 --dataset good -k 13", "at most 12"),
        ("x.h5 --dataset good -k 0", "n_components cannot be"),
        ("x.h5 --dataset good --memory 1MB", r"least that would do is --memory \d+MB"),
        ("x.h5 --dataset good --memory lots", "such as 512MB"),
        ("x.h5 --dataset good --sample_axes 0", "Did you mean --sample-axes"),
        ("notes.md", "not HDF5"),
    ],
)
def test_invalid_input_prints_one_error_and_writes_nothing(shell, arguments, message):
    Path("notes.md").write_text("1,2\n3,4\n")
    with h5py.File("x.h5", "w") as file:
        file.update(good=X, missing=X, infinite=X, empty=X[:0], text=[[b"a"]], complex=X * 1j)
        file["missing"][5, 2], file["infinite"][5, 2] = np.nan, np.inf
    result = shell("fit", *arguments.split(), "--out", "new/run", "--no-progress", status=2)
    assert re.search(message, result.err) and result.err.count("streampca:") == 1 and not result.out
    assert sorted(os.listdir()) == ["notes.md", "x.h5"]


def test_fit_draws_progress_bar_on_terminal():
    primary_fd, terminal_fd = os.openpty()
    termios.tcsetwinsize(terminal_fd, (24, 80))
    subprocess.run(
        build_command("fit", stores.write_hdf5(X)),
        stderr=terminal_fd,
        stdout=subprocess.DEVNULL,
        check=True,
    )
    assert re.search(r"Pass 1 \(covariance\) +0%\|.*left", os.read(primary_fd, 9999).decode())
    os.close(primary_fd), os.close(terminal_fd)
