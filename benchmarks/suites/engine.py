"""Execution overheads: small budgets, checkpoints, the GIL and serial sections."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import streampca
from benchmarks.harness import (
    Settings,
    print_header,
    print_row,
    run_in_subprocess,
    time_call,
    warm_page_cache,
)
from benchmarks.suites.fit import measure_fit
from benchmarks.workloads import WORKLOADS, prepare_workload
from streampca.execution import checkpoint, executor, resources, runner
from streampca.execution.dask_inputs.shared_graph import SharedGraph
from streampca.tuning import override_tuning

_SAMPLES_PER_SECOND = 200
_SAMPLED_SECONDS = 30


def _record_durations(owner: object, name: str) -> list[float]:
    """Patch `owner.name`, and return a list that receives the seconds of each call."""
    durations, function = list[float](), getattr(owner, name)

    def timed_function(*arguments: object, **options: object) -> object:
        seconds, result = time_call(function, *arguments, **options)
        durations.append(seconds)
        return result

    setattr(owner, name, timed_function)
    return durations


@override_tuning(many_threads=1)  # the panels of a large machine
def measure_overheads(name: str, directory: Path, sampled_seconds: float) -> tuple[float, ...]:
    """Return a fit's seconds, and its fractions in the GIL, between rounds and in checkpoints."""
    workload, profile = WORKLOADS[name], directory / "gil.txt"
    streampca.fit(directory / f"warmup{workload.suffix}", workload.k, **workload.options)
    warm_page_cache(path := directory / f"data{workload.suffix}")
    passes = _record_durations(runner.Runner, "run")
    rounds = _record_durations(SharedGraph, "compute_round")
    tasks = _record_durations(executor, "fold_ranges")
    saves = _record_durations(checkpoint.DirectoryCheckpoint, "_save")
    seconds, _ = time_call(
        streampca.fit, path, workload.k, checkpoint=directory, **workload.options
    )
    checkpoint_fraction = sum(saves) / seconds
    serial_fraction = (sum(passes) - sum(rounds) - sum(saves)) / sum(tasks)
    command = [str(Path(sys.executable).with_name("py-spy")), "record", "--gil", "--nonblocking"]
    command += ["--format", "raw", "--rate", str(_SAMPLES_PER_SECOND), "--output", str(profile)]
    command += ["--pid", str(os.getpid())]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as sampler:
        time.sleep(0.5)
        tasks.clear()
        while sum(tasks) < sampled_seconds:
            seconds = min(
                seconds, time_call(streampca.fit, path, workload.k, **workload.options)[0]
            )
        sampler.send_signal(signal.SIGINT)
    lines = [line for line in profile.read_text().splitlines() if "fold_ranges" in line]
    gil_fraction = (
        sum(int(line.rpartition(" ")[2]) for line in lines) / _SAMPLES_PER_SECOND / sum(tasks)
    )
    return seconds, gil_fraction, serial_fraction, checkpoint_fraction


def run_suite(settings: Settings) -> None:
    quarter_budget = resources.get_memory_limit() // 8
    print_header(
        *("workload", "default, s", "quarter budget, s", "512 MB, s", "large panels, s"),
        *("GIL", "serial", "checkpoints"),
    )
    for name in settings.names or ("tall", "gzip", "zarr", "wide", "cells", "square", "genes"):
        with prepare_workload(name, settings) as directory:
            times = [
                settings.measure_fastest(
                    measure_fit, "streampca", name, directory, {"memory": memory}
                ).seconds
                for memory in (None, quarter_budget, "512MB")
            ]
            large_panel_seconds, *fractions = run_in_subprocess(
                measure_overheads, name, directory, _SAMPLED_SECONDS * min(1, settings.rows)
            )
            print_row(
                name, *times, large_panel_seconds, *(f"{fraction:.1%}" for fraction in fractions)
            )
