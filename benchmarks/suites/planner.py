"""`solver="auto"` against each solver, on random shapes, spectra and values of M.

Workload names are seeds. For an odd seed, component M is close to the noise level.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import streampca
from benchmarks.harness import Settings, print_header, print_row, run_in_subprocess, time_call
from benchmarks.synthetic import Spectrum, generate_factor_blocks
from streampca.tuning import override_tuning

_SEEDS = range(2000, 2040)
_MAX_PASS_COUNT = 30  # an exact solver is far faster than this many passes


@dataclass(frozen=True)
class Case:
    n: int
    d: int
    n_components: int | float | str
    spectrum: Spectrum


def _draw_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def draw_case(seed: int, settings: Settings) -> Case:
    rng = np.random.default_rng(seed)
    short_length = round(_draw_log_uniform(rng, 500, 8000))
    long_length = max(short_length, round(_draw_log_uniform(rng, 8e7, 2e8) / short_length))
    n, d = settings.scale_shape(
        *((long_length, short_length) if rng.random() < 0.5 else (short_length, long_length))
    )
    count, factors = round(_draw_log_uniform(rng, 4, 100)), round(_draw_log_uniform(rng, 30, 300))
    count, decay = min(count, n - 1, d), rng.uniform(0.5, 2)
    # A factor is detectable above the noise once its variance exceeds √(D/N) times the noise's.
    noise_ratio = _draw_log_uniform(rng, *((0.15, 3) if seed % 2 else (0.003, 0.15)))
    noise = noise_ratio * min(count, factors) ** -decay * math.sqrt(n / d)
    variances = np.arange(1, factors + 1) ** -decay
    explained = variances[:count].sum() + count * noise * (1 + d / n)
    pve = round(min(0.99, explained / (variances.sum() + d * noise)), 4)
    n_components = (count, count, count, pve, "elbow")[rng.integers(5)]
    return Case(n, d, n_components, Spectrum(factors, decay, math.sqrt(noise), seed))


def _write_case(path: Path, case: Case) -> None:
    import h5py

    with h5py.File(path, "w") as file:
        x, start = file.create_dataset("X", (case.n, case.d), "f4"), 0
        for block in generate_factor_blocks(case.n, case.d, spectrum=case.spectrum):
            x[start : (start := start + len(block))] = block


def time_solvers(case: Case, directory: Path, repeat: int) -> tuple[list[float], int, str]:
    """Return the best seconds of each solver, and the component count and method of `auto`."""
    _write_case(path := directory / "planner.h5", case)
    exact_solver = "covariance" if case.n >= case.d else "gram"
    with override_tuning(min_integer_flops=0, min_float32_flops=0):  # imports and compilation
        subset = slice(64)
        streampca.fit(path, 1, solver=exact_solver, select_samples=subset, select_features=subset)
    best_seconds: dict[str, float] = {}
    solvers = (exact_solver, "randomized", "auto")
    try:
        for solver in solvers * repeat:
            if best_seconds.get(solver, 0) > 2 * best_seconds.get("auto", math.inf):
                continue
            with override_tuning(max_pass_count=_MAX_PASS_COUNT):
                try:
                    seconds, model = time_call(
                        streampca.fit, path, case.n_components, solver=solver
                    )
                except streampca.ConvergenceError:
                    seconds = math.inf
            best_seconds[solver] = min(seconds, best_seconds.get(solver, math.inf))
    finally:
        path.unlink()
    method = f"{model.solver}, {model.history.precision}, {model.passes} passes"
    return [best_seconds[solver] for solver in solvers], model.n_components, method


def run_suite(settings: Settings) -> None:
    solvers = "exact", "randomized", "auto"
    print_header("seed", "N×D", "n_components", "M", *solvers, "auto's method", "auto ÷ best")
    settings.data_directory.mkdir(parents=True, exist_ok=True)
    for seed in map(int, settings.names or _SEEDS):
        case = draw_case(seed, settings)
        times, count, method = run_in_subprocess(
            time_solvers, case, settings.data_directory, settings.repeat
        )
        size, ratio = f"{case.n:,}×{case.d:,}", times[-1] / min(times[:-1])
        print_row(seed, size, str(case.n_components), count, *times, method, ratio)
