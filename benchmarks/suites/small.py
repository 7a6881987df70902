"""Small jobs against scikit-learn as whole processes, and the latency of repeated calls."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import streampca
from benchmarks.harness import (
    PEER_TOLERANCE,
    Settings,
    measure_best_time,
    print_header,
    print_row,
    run_in_subprocess,
    time_python,
)
from benchmarks.synthetic import generate_factor_blocks
from streampca.basics import Array

SHAPES = [(1000, 20), (10_000, 50), (100_000, 100), (2000, 500), (200, 5000), (5000, 2000)]
_SWEEP_JOBS = 1000
_SWEEP = """
jobs:
  - for_each: {file: "*.npy"}
    input: ${file}
    n_components: 5
    progress: false
    out: runs/${file.stem}
"""
_SWEEP_LOOP = """
import pathlib, sys, streampca
for path in pathlib.Path(sys.argv[1]).glob("*.npy"):
    (model := streampca.fit(path, 5)).evaluate(path)
    model.save(path.with_suffix(".zarr"))
"""
_FIT_AND_PLOT = """
import sys, h5py, matplotlib.pyplot as plt
from sklearn.decomposition import PCA
scores = PCA(10).fit_transform(h5py.File(sys.argv[1])["x"][:])
plt.scatter(scores[:, 0], scores[:, 1])
plt.savefig(sys.argv[2])
"""


def time_alternately(commands: Sequence[Sequence[object]], settings: Settings) -> list[float]:
    """Return the best time of a Python process with each of the argument lists `commands`."""
    runs = [[time_python(*each) for each in commands] for _ in range(settings.get_run_count(5))]
    return list(map(min, zip(*runs, strict=True)))


def time_array_scripts(x: Array, k: int, solver: str, settings: Settings) -> list[float]:
    """Time two processes that load and fit `x`, with streampca and with scikit-learn's `solver`."""
    with tempfile.TemporaryDirectory() as directory:
        np.save(path := Path(directory, "x.npy"), x)
        load = f"import numpy; x = numpy.load({str(path)!r})"
        programs = (
            f"import streampca; streampca.fit(x, {k})",
            f"from sklearn.decomposition import PCA; PCA({k}, svd_solver={solver!r}).fit(x)",
        )
        return time_alternately([["-c", f"{load}; {each}"] for each in programs], settings)


def time_repeated_fits(x: Array, k: int, settings: Settings) -> tuple[float, float, str]:
    """Return the best times of streampca and of scikit-learn's fastest accurate solver, by name."""
    from sklearn.decomposition import PCA

    n, d = x.shape
    exact = np.linalg.svd(x - x.mean(axis=0, dtype=float), compute_uv=False)[:k] ** 2 / (n - 1)
    seconds = measure_best_time(settings.get_run_count(9), streampca.fit, x, k)
    peers = list[tuple[float, str]]()
    for solver in ["auto", "arpack"] + ["covariance_eigh"] * (d <= 2000):
        pca = PCA(k, svd_solver=solver, random_state=0)
        if np.abs(pca.fit(x).explained_variance_ / exact - 1).max() < PEER_TOLERANCE:
            peers.append((measure_best_time(settings.get_run_count(5), pca.fit, x), solver))
    return seconds, min(peers)[0], min(peers)[1]


def time_single_row() -> float:
    x = np.concatenate(list(generate_factor_blocks(2000, 384)))
    return measure_best_time(2000, streampca.fit(x, 32).transform, x[:1])


def time_sweep(count: int) -> tuple[float, float]:
    """Return the seconds per file in a Python loop and in a batch config, for `count` files."""
    with tempfile.TemporaryDirectory() as directory:
        for index in range(count):
            x = np.random.default_rng(index).standard_normal((2000, 50))
            np.save(Path(directory, f"{index}.npy"), x)
        (config := Path(directory, "jobs.yaml")).write_text(_SWEEP)
        loop_seconds = time_python("-c", _SWEEP_LOOP, directory)
        return loop_seconds / count, time_python("-m", "streampca", "run", config) / count


def run_suite(settings: Settings) -> None:
    import h5py

    print_header("step", "measured")
    with tempfile.TemporaryDirectory() as directory:
        with h5py.File(path := Path(directory, "x.h5"), "w") as file:
            file["x"] = np.concatenate(list(generate_factor_blocks(5000, 100)))
        fit = ["fit", path, "-k", 10, "--out", Path(directory, "run"), "--overwrite"]
        script = ["-c", _FIT_AND_PLOT, path, Path(directory, "scores.png")]
        commands: dict[str, Sequence[object]] = {
            "`import streampca`": ["-c", "import streampca"],
            "`streampca --help`": ["-m", "streampca", "--help"],
            "`streampca fit` of 5,000×100, with its report": ["-m", "streampca", *fit],
            "a script that fits scikit-learn's PCA and saves one plot": script,
        }
        times = time_alternately(list(commands.values()), settings)
        for name, seconds in zip(commands, times, strict=True):
            print_row(name, f"{seconds:.2f} s")
    print_row(
        "`transform` of one row, 384 to 32", f"{run_in_subprocess(time_single_row) * 1e6:.0f} µs"
    )
    if not settings.names or "sweep" in settings.names:
        loop_seconds, batch_seconds = time_sweep(count := math.ceil(_SWEEP_JOBS * settings.rows))
        print_row(
            f"each of {count:,} files of 2,000×50, in a `for_each`", f"{batch_seconds * 1e3:.0f} ms"
        )
        print_row(
            "the same in a Python loop that fits, evaluates and saves",
            f"{loop_seconds * 1e3:.0f} ms",
        )
    print_header(
        "array",
        *("streampca, process s", "scikit-learn, process s"),
        *("streampca, repeated ms", "scikit-learn, repeated ms", "its fastest accurate solver"),
    )
    shapes = [(n, d) for n, d in SHAPES if not settings.names or f"{n}x{d}" in settings.names]
    for n, d in (settings.scale_shape(*shape) for shape in shapes):
        for dtype in ("float64", "float32"):
            x = np.concatenate(list(generate_factor_blocks(n, d))).astype(dtype)
            k = min(10, min(n, d) // 2)
            seconds, peer_seconds, solver = run_in_subprocess(time_repeated_fits, x, k, settings)
            print_row(
                f"{n:,}×{d:,} {dtype}",
                *time_array_scripts(x, k, solver, settings),
                *(f"{seconds * 1e3:.1f}", f"{peer_seconds * 1e3:.1f}", solver),
            )
