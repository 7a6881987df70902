"""Shapes, types, layouts, spectra and options, varied one at a time from a base case."""

import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

import streampca
from benchmarks import harness
from benchmarks.synthetic import Spectrum, generate_count_matrix, generate_factor_blocks
from benchmarks.workloads import compute_top_eigenvalues
from streampca.basics import Matrix
from streampca.execution.resources import get_peak_memory
from streampca.randomized.convergence import choose_block_size


@dataclass(frozen=True)
class Case:
    n: int = 250_000
    d: int = 256
    k: int = 16
    dtype: str = "f4"
    chunks: tuple[int, int] | None = None
    codec: str = ""
    decay: float = 1.0
    density: float = 0
    step: str = ""


class _Result(NamedTuple):
    seconds: float
    auto_ratio: float
    memory_ratio: float
    error: float
    flops: float
    solver: str
    precision: str


_ROWS, _SQUARE = Case(chunks=(2048, 256)), Case(10_000, 6400)
CASES = {
    "base": Case(),
    **{
        f"D={d}": Case(64_000_000 // d, d, min(16, d // 2))
        for d in (8, 64, 2048, 6400, 50_000, 10**6)
    },
    **{f"M={k}": Case(31_250, 2048, k) for k in (2, 100, 500)},
    **{np.dtype(dtype).name: Case(dtype=dtype) for dtype in ("u1", "i2", "f2", "f8")},
    "row-chunks": _ROWS,
    "column-chunks": Case(chunks=(250_000, 1)),
    "tile-chunks": Case(chunks=(512, 64)),
    "tiny-chunks": Case(chunks=(8, 32)),
    **{codec: replace(_ROWS, codec=codec) for codec in ("gzip", "lzf", "blosc", "zstd")},
    **{
        name: replace(_SQUARE, decay=decay)
        for name, decay in (("steep", 4), ("slow", 0.3), ("flat", 0))
    },
    "sparse-0.1%": Case(400_000, 10_000, density=0.001),
    "sparse-3%": Case(100_000, 3000, density=0.03),
    "sparse-30%": Case(100_000, 500, density=0.3),
    **{step: Case(step=step) for step in ("scale", "mask", "weights", "missing")},
}


def _build_options(case: Case) -> dict[str, Any]:
    rng = np.random.default_rng(1)
    steps: dict[str, dict[str, Any]] = {
        "scale": {"scale": True},
        "mask": {"select_features": rng.random(case.d) < 0.7},
        "weights": {"sample_weight": rng.integers(1, 3, case.n * (case.step == "weights"))},
        "missing": {"missing": "mean"},
    }
    return steps.get(case.step, {})


def _load_matrix(path: Path, case: Case) -> Matrix:
    """Load and preprocess the whole matrix, as a scikit-learn user would."""
    import anndata
    import h5py
    import hdf5plugin  # noqa: F401

    with h5py.File(path) as file:
        x = anndata.io.read_elem(file["X"]) if case.density else file["X"][:]
    options = _build_options(case)
    if case.step == "missing":
        return np.where(np.isnan(x), np.nanmean(x, axis=0, dtype=float).astype("f4"), x)
    if case.step == "weights":
        return x.repeat(options["sample_weight"], axis=0)
    if case.step == "scale":
        return x / x.std(axis=0, ddof=1, dtype=float).astype("f4")
    return x.compress(options["select_features"], axis=1) if case.step else x


def generate_files(directory: Path, case: Case) -> None:
    import anndata
    import h5py
    import hdf5plugin

    codecs = {"": {}, "blosc": hdf5plugin.Blosc(), "zstd": hdf5plugin.Zstd()}
    with h5py.File(path := directory / "data.h5", "w") as file:
        if case.density:
            copies = max(1, case.n * case.d // 10**8)
            tile = generate_count_matrix(case.n // copies, case.d, case.density)
            rng = np.random.default_rng(0)
            x = scipy.sparse.vstack([tile] * copies, format="csr")
            x.data *= rng.uniform(0.5, 1.5, x.nnz)
            anndata.io.write_elem(file, "X", x)
        else:
            x = np.concatenate(
                list(generate_factor_blocks(case.n, case.d, spectrum=Spectrum(decay=case.decay)))
            )
            x = (x * 80 + 100).clip(0, 255) if case.dtype[0] in "ui" else x
            if case.step == "missing":
                x[np.random.default_rng(0).random(x.shape, "f4") < 0.01] = np.nan
            codec = codecs.get(case.codec, {"compression": case.codec, "shuffle": True})
            file.create_dataset("X", data=x.astype(case.dtype), chunks=case.chunks, **codec)
    np.save(directory / "reference.npy", compute_top_eigenvalues(_load_matrix(path, case), case.k))


def _count_flops(case: Case, model: streampca.Model) -> float:
    values = case.n * case.d * (case.density or 1)
    if model.solver == "randomized":
        return float(4 * values * choose_block_size(case.k, case.d) * model.passes)
    matrix_size = case.d if model.solver == "covariance" else case.n
    return float(
        values * (matrix_size * (case.density or 1) + 2 * case.k * (model.solver == "gram"))
    )


def measure_streampca(directory: Path, case: Case, runs: int) -> _Result:
    """Time `solver="auto"`, and every other solver that is predicted to be competitive."""
    path, options, baseline_bytes = directory / "data.h5", _build_options(case), get_peak_memory()
    plan, model = streampca.plan(path, case.k, **options), streampca.fit(path, case.k, **options)
    memory_ratio = (get_peak_memory() - baseline_bytes) / plan.memory
    times = {}
    for solver in ("auto", *{"covariance", "gram", "randomized"} - {model.solver}):
        try:
            estimate = streampca.plan(path, case.k, solver=solver, **options).seconds
        except streampca.BudgetError:
            continue
        if estimate < 4 * plan.seconds:
            harness.warm_page_cache(path)
            times[solver] = harness.measure_best_time(
                runs, streampca.fit, path, case.k, solver=solver, **options
            )
    return _Result(
        seconds=times["auto"],
        auto_ratio=times["auto"] / min(times.values()),
        memory_ratio=memory_ratio,
        error=harness.compute_eigenvalue_error(model.explained_variance, directory),
        flops=_count_flops(case, model),
        solver=model.solver,
        precision=model.history.precision,
    )


def measure_peer(directory: Path, case: Case) -> tuple[float, float]:
    """Return the CPU seconds of h5py's read, and scikit-learn's fastest accurate fit time."""
    from sklearn.decomposition import PCA

    _load_matrix(path := directory / "data.h5", unprocessed := replace(case, step=""))
    start = time.process_time()
    _load_matrix(path, unprocessed)
    read_seconds = time.process_time() - start
    load_seconds, x = harness.time_call(_load_matrix, path, case)
    solvers = ["covariance_eigh"] * (case.d <= 3000) + ["arpack"] * (case.d > 256 and case.k <= 100)
    for dtype in ("f4", "f8"):
        times = []
        for solver in solvers:
            pca = PCA(case.k, svd_solver=solver)
            cast_seconds, values = harness.time_call(x.astype, dtype, copy=False)
            seconds = harness.time_call(pca.fit, values)[0]
            if (
                harness.compute_eigenvalue_error(pca.explained_variance_, directory)
                < harness.PEER_TOLERANCE
            ):
                times.append(cast_seconds + seconds)
        if times:
            return read_seconds, load_seconds + min(times)
    return read_seconds, np.inf


def run_suite(settings: harness.Settings) -> None:
    rates = {
        dtype: harness.run_in_subprocess(
            harness.measure_blas_flops, dtype, settings.get_run_count(4)
        )
        for dtype in ("float32", "float64")
    }
    harness.print_header(
        "case", "N×D", "solver", "seconds", "error", "efficiency", "peer ÷ streampca",
        "auto ÷ best", "memory ÷ plan",
    )  # fmt: skip
    for name in settings.names or CASES:
        n, d = settings.scale_shape(CASES[name].n, CASES[name].d)
        chunks = CASES[name].chunks
        case = replace(
            CASES[name], n=n, d=d, chunks=chunks and (min(chunks[0], n), min(chunks[1], d))
        )
        with settings.prepare_directory(f"grid-{name}-{n}x{d}", generate_files, case) as directory:
            result = harness.run_in_subprocess(
                measure_streampca, directory, case, settings.get_run_count(2)
            )
            read_seconds, peer_seconds = (
                harness.run_in_subprocess(measure_peer, directory, case)
                if settings.includes_contender("sklearn")
                else (0.0, np.nan)
            )
        ideal_seconds = result.flops / rates[result.precision] + read_seconds / harness.CORE_COUNT
        seconds = result.seconds
        harness.print_row(
            name, f"{case.n:,}×{case.d:,}", result.solver, seconds, f"{result.error:.0e}",
            f"{ideal_seconds / seconds:.0%}", f"{peer_seconds / seconds:.1f}",
            result.auto_ratio, result.memory_ratio,
        )  # fmt: skip
