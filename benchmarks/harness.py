"""Subprocesses, timers and Markdown tables for the suites."""

import contextlib
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from streampca.basics import Array

CORE_COUNT = os.cpu_count() or 1
PEER_TOLERANCE, STREAMPCA_TOLERANCE = 1e-4, 1e-5


class Measurement(NamedTuple):
    seconds: float
    result: Array
    peak_bytes: int = 0


@dataclass(frozen=True)
class Settings:
    names: list[str]
    only: list[str]
    rows: float
    columns: float
    repeat: int
    data_directory: Path
    keep: bool

    def includes_contender(self, contender: str) -> bool:
        return not self.only or contender in self.only

    def get_run_count(self, default_count: int) -> int:
        """Return how often to time a short step: `default_count`, or 1 with `--repeat 1`."""
        return 1 if self.repeat == 1 else default_count

    def scale_shape(self, n: int, d: int) -> tuple[int, int]:
        """Return `n` and `d` multiplied by `--rows` and `--columns`."""
        return max(2, round(n * self.rows)), max(2, round(d * self.columns))

    @contextlib.contextmanager
    def prepare_directory(
        self,
        name: str,
        generate: Callable[..., object],
        *arguments: object,
        last_file: str = "reference.npy",
    ) -> Iterator[Path]:
        """Yield a data directory, and delete it afterward unless `--keep` is set.

        `generate(directory, *arguments)` fills it, unless `last_file`, its last output, exists.
        """
        directory = self.data_directory / name
        if not (directory / last_file).exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir(parents=True)
            run_in_subprocess(generate, directory, *arguments)
            for file_path in list_files(directory):  # avoid writeback during a timed run
                with file_path.open("rb") as file:
                    os.fsync(file)
        try:
            yield directory
        finally:
            if not self.keep:
                shutil.rmtree(directory)

    def measure_fastest(
        self, measure: Callable[..., Measurement], *arguments: object
    ) -> Measurement:
        """Return the fastest of up to `repeat` runs in subprocesses, stopping after 20 s."""
        runs: list[Measurement] = []
        while len(runs) < self.repeat and sum(run.seconds for run in runs) < 20:
            runs.append(run_in_subprocess(measure, *arguments))
        return min(runs, key=lambda run: run.seconds)


def run_in_subprocess[T](function: Callable[..., T], *arguments: object) -> T:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, warnings.simplefilter, ("ignore",)) as pool:
        return pool.submit(function, *arguments).result()


def time_call[T](
    function: Callable[..., T], *arguments: object, **options: object
) -> tuple[float, T]:
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result


def time_python(*arguments: object) -> float:
    """Return the seconds of a whole Python process with `arguments`."""
    command = [sys.executable, *map(str, arguments)]
    seconds, process = time_call(subprocess.run, command, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"{command} exited with {process.returncode}:\n{process.stderr}")
    return seconds


def measure_best_time(
    repeat: int, function: Callable[..., object], *args: object, **options: object
) -> float:
    return min(time_call(function, *args, **options)[0] for _ in range(repeat))


def list_files(path: Path) -> list[Path]:
    return [file_path for file_path in (path, *sorted(path.rglob("*"))) if file_path.is_file()]


def warm_page_cache(path: Path) -> None:
    """Read every file at or under `path` into the page cache."""
    buffer = bytearray(1 << 22)
    for file_path in list_files(path):
        with file_path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def compute_eigenvalue_error(variances: Array, directory: Path) -> float:
    return float(np.abs(variances / np.load(directory / "reference.npy") - 1).max())


def measure_blas_flops(dtype: str, runs: int) -> float:
    """Return the flop/s of a large matrix product on all cores."""
    matrix = np.random.default_rng(0).random((3000, 3000)).astype(dtype)
    out = np.empty_like(matrix)
    return 2 * 3000**3 / measure_best_time(runs, np.matmul, matrix, matrix.copy(), out)


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print_row(*["---"] * len(names))


def print_row(*cells: object) -> None:
    formatted = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(formatted)} |", flush=True)
