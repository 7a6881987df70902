"""Complete jobs, from raw files to a model and scores, against each field's standard tools.

Each time covers a whole process, with its imports and compilation.
"""

import contextlib
import resource
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import streampca
from benchmarks import job_peers, raw_files
from benchmarks.harness import (
    PEER_TOLERANCE,
    Measurement,
    Settings,
    print_header,
    print_row,
    time_python,
    warm_page_cache,
)

_SELECTION = "selection"
_FINISHED = "finished"


@dataclass(frozen=True)
class Job:
    shape: tuple[int, int]
    k: int
    write: Callable[[Path, int, int], None]
    inputs: str
    options: str
    scores: str
    peers: tuple[str, ...]


JOBS = {
    "climate": Job(
        shape=(15 * raw_files.DAYS_IN_YEAR, 180 * 360),
        k=20,
        write=raw_files.write_sst,
        inputs="sst_*.nc",
        options="--center-by time.month --regress-out time --feature-multiplier sqrt-coslat",
        scores="pcs.nc",
        peers=("xeofs",),
    ),
    "cells": Job(
        shape=(150_000, 20_000),
        k=50,
        write=raw_files.write_cells,
        inputs="cells.h5ad",
        options="--normalize-total 1e4 --log1p --highly-variable 2000 --scale --clip 10",
        scores="pca.h5ad",
        peers=("scanpy", "crest-sc"),
    ),
    "genotypes": Job(
        shape=(8_000, 120_000),
        k=10,
        write=raw_files.write_cohort,
        inputs="cohort.bed",
        options="--scale-by binomial --missing mean",
        scores="pcs.csv",
        peers=("plink2",),
    ),
}


def _generate_files(directory: Path, job: Job, shape: tuple[int, int]) -> None:
    (directory / "data").mkdir()
    job.write(directory / "data", *shape)
    (directory / _FINISHED).touch()


def prepare_job_files(name: str, settings: Settings) -> contextlib.AbstractContextManager[Path]:
    n, d = settings.scale_shape(*JOBS[name].shape)
    return settings.prepare_directory(
        f"job-{name}-{n}x{d}", _generate_files, JOBS[name], (n, d), last_file=_FINISHED
    )


def _list_fit_arguments(job: Job, directory: Path) -> list[object]:
    inputs = directory / "data" / job.inputs
    return ["-m", "streampca", "fit", inputs, "-k", job.k, "--memory", "1GB"]


def measure_job(contender: str, job: Job, directory: Path) -> Measurement:
    """Run `contender` as the only child of this process, whose peak memory is then known."""
    warm_page_cache(directory / "data")
    with tempfile.TemporaryDirectory(dir=directory) as out:
        if contender in job.peers:
            arguments = contender, job.k, directory / "data", out
            seconds = time_python("-m", job_peers.__name__, *arguments)
            variances = np.load(Path(out, job_peers.VARIANCES_FILE))
        else:
            outputs = "--out", Path(out, "run"), "--scores", Path(out, job.scores)
            fit = _list_fit_arguments(job, directory)
            seconds = time_python(*fit, *job.options.split(), *outputs)
            variances = streampca.load(Path(out, "run")).explained_variance
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    return Measurement(seconds, variances, peak_bytes)


def _compare_with_peers(job: Job, directory: Path, settings: Settings) -> None:
    """Time streampca, then each peer with its difference from streampca and the speedup over it."""
    baseline = None
    for contender in filter(settings.includes_contender, ["streampca", *job.peers]):
        run = settings.measure_fastest(measure_job, contender, job, directory)
        difference = speedup = ""
        if contender not in job.peers:
            baseline = run
        elif baseline:
            error = np.abs(baseline.result / run.result - 1).max()
            difference = f"{error:.0e}" if error <= PEER_TOLERANCE else f"{error:.0e}, too large"
            speedup = f"{run.seconds / baseline.seconds:.1f}×"
        cells = run.seconds, round(run.peak_bytes / 1e6), difference
        print_row(directory.name, contender, *cells, speedup)


def _time_first_days(day_count: int, directory: Path) -> float:
    """Time a fit of the first `day_count` days without preprocessing. Each day is one chunk."""
    import cftime

    last_date = cftime.num2date(day_count - 1, f"days since {raw_files.FIRST_YEAR}-01-01", "noleap")
    options = "--no-evaluate", "--select", f"time=:{last_date:%Y-%m-%d}"
    return time_python(*_list_fit_arguments(JOBS["climate"], directory), *options)


def _time_selection(settings: Settings) -> None:
    days, _ = settings.scale_shape(*JOBS["climate"].shape)
    with prepare_job_files("climate", settings) as directory:
        warm_page_cache(directory / "data")
        full_seconds, tenth_seconds = (
            min(_time_first_days(count, directory) for _ in range(settings.repeat))
            for count in (days, days // 10)
        )
    print_header("files", "all chunks, s", "10% of chunks, s", "ratio")
    print_row(directory.name, full_seconds, tenth_seconds, f"{tenth_seconds / full_seconds:.0%}")


def run_suite(settings: Settings) -> None:
    names = settings.names or [*JOBS, _SELECTION]
    if jobs := [name for name in names if name != _SELECTION]:
        print_header("job", "contender", "seconds", "peak MB", "eigenvalue difference", "speedup")
    for name in jobs:
        with prepare_job_files(name, settings) as directory:
            _compare_with_peers(JOBS[name], directory, settings)
    if _SELECTION in names:
        _time_selection(settings)
