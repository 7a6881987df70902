"""Fits of cached files, with default options."""

from pathlib import Path

from benchmarks.contenders import CONTENDERS
from benchmarks.harness import (
    PEER_TOLERANCE,
    STREAMPCA_TOLERANCE,
    Measurement,
    Settings,
    compute_eigenvalue_error,
    print_header,
    print_row,
    time_call,
    warm_page_cache,
)
from benchmarks.workloads import WORKLOADS, prepare_workload
from streampca.execution.resources import get_peak_memory
from streampca.tuning import override_tuning


def measure_fit(
    contender: str, name: str, directory: Path, overrides: dict[str, object] | None = None
) -> Measurement:
    workload, fit = WORKLOADS[name], CONTENDERS[contender]
    options = {**workload.options, **(overrides or {})} if contender == "streampca" else {}
    # A small warm-up file excludes imports and compilation from every contender's time.
    with override_tuning(min_integer_flops=0, min_float32_flops=0):
        fit(directory / f"warmup{workload.suffix}", workload.k, **options)
    warm_page_cache(path := directory / f"data{workload.suffix}")
    seconds, variances = time_call(fit, path, workload.k, **options)
    return Measurement(seconds, variances, get_peak_memory())


def run_suite(settings: Settings) -> None:
    print_header("workload", "contender", "seconds", "peak MB", "eigenvalue error", "speedup")
    for name in settings.names or WORKLOADS:
        with prepare_workload(name, settings) as directory:
            streampca_seconds, peers = None, WORKLOADS[name].peers
            for contender in filter(settings.includes_contender, ["streampca", *peers]):
                run = settings.measure_fastest(measure_fit, contender, name, directory)
                speedup = f"{run.seconds / streampca_seconds:.1f}×" if streampca_seconds else ""
                error = compute_eigenvalue_error(run.result, directory)
                if error > (PEER_TOLERANCE if contender in peers else STREAMPCA_TOLERANCE):
                    speedup = f"inexact {speedup}"
                streampca_seconds = streampca_seconds if contender in peers else run.seconds
                cells = run.seconds, round(run.peak_bytes / 1e6), f"{error:.0e}"
                print_row(directory.name, contender, *cells, speedup)
