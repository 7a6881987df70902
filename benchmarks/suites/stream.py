"""A stream too wide for a covariance matrix: the sketch against scikit-learn's IncrementalPCA."""

from collections.abc import Callable

import numpy as np

import streampca
from benchmarks.harness import Settings, print_header, print_row, run_in_subprocess, time_call
from benchmarks.synthetic import generate_factor_blocks
from streampca.basics import Array

N, D, K, BATCH, SKETCH = 6000, 30_000, 20, 500, 100


def fit_sketch(blocks: list[Array]) -> tuple[Array, str]:
    model = streampca.fit(iter(blocks), K, sketch=SKETCH)
    return (
        model.explained_variance,
        f"{(model.error_bound or 0) / model.explained_variance[-1]:.0e}",
    )


def fit_incremental_pca(blocks: list[Array]) -> tuple[Array, str]:
    from sklearn.decomposition import IncrementalPCA

    pca = IncrementalPCA(K)
    for block in blocks:
        pca.partial_fit(block)
    return pca.explained_variance_, "none"


def measure_stream(
    fit: Callable[[list[Array]], tuple[Array, str]], n: int, d: int
) -> tuple[float, str, str]:
    x = np.concatenate(list(generate_factor_blocks(n, d)))
    fit([x[:100, :200]])
    seconds, (variances, bound) = time_call(fit, np.array_split(x, max(1, n // BATCH)))
    exact = streampca.fit(x, K, tol=1e-4).explained_variance
    return seconds, f"{np.abs(variances / exact - 1).max():.0e}", bound


def run_suite(settings: Settings) -> None:
    n, d = settings.scale_shape(N, D)
    print_header(
        f"{n:,}×{d:,} in blocks of {BATCH}", "seconds", "eigenvalue error", "reported bound"
    )
    print_row(f"streampca, `sketch={SKETCH}`", *run_in_subprocess(measure_stream, fit_sketch, n, d))
    print_row("IncrementalPCA", *run_in_subprocess(measure_stream, fit_incremental_pca, n, d))
