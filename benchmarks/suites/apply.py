"""Transform to disk against dask-ml, and evaluation against dask array expressions."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np

import streampca
from benchmarks.contenders import open_dask_array
from benchmarks.harness import (
    Measurement,
    Settings,
    print_header,
    print_row,
    time_call,
    warm_page_cache,
)
from benchmarks.workloads import WORKLOADS, prepare_workload


def transform_streampca(model: streampca.Model, path: Path, out: Path) -> Path:
    model.transform(path, out=out)
    return out / "scores"


def transform_dask_ml(model: streampca.Model, path: Path, out: Path) -> Path:
    from dask_ml.decomposition import PCA

    pca = PCA(model.n_components)
    pca.components_, pca.mean_ = model.components.astype("f4"), model.mean.astype("f4")
    pca.transform(open_dask_array(path)).to_zarr(out)
    return out


def evaluate_streampca(model: streampca.Model, path: Path, out: Path) -> list[float]:
    evaluation = model.evaluate(path)
    return [
        evaluation.total_variance,
        evaluation.projected_variance,
        evaluation.reconstruction_error,
    ]


def evaluate_dask(model: streampca.Model, path: Path, out: Path) -> list[float]:
    import dask

    x, basis = open_dask_array(path) - model.mean.astype("f4"), model.components.T.astype("f4")
    scores = x @ basis
    sums = [(array**2).sum(dtype="f8") / len(x) for array in (x, scores, x - scores @ basis.T)]
    return list(dask.compute(*sums))


OPERATIONS = {
    "transform": (transform_streampca, transform_dask_ml),
    "evaluate": (evaluate_streampca, evaluate_dask),
}


def measure_operation(
    implementation: Callable[..., Path | list[float]], name: str, directory: Path
) -> Measurement:
    import zarr

    workload, out = WORKLOADS[name], directory / "out.zarr"
    for stem in ("warmup", "data"):
        model = streampca.fit(path := directory / f"{stem}{workload.suffix}", workload.k)
        warm_page_cache(path)
        os.sync()
        seconds, result = time_call(implementation, model, path, out)
        values = zarr.open_array(result)[:100] if isinstance(result, Path) else result
        shutil.rmtree(out, ignore_errors=True)
    return Measurement(seconds, np.asarray(values))


def run_suite(settings: Settings) -> None:
    print_header("workload", "command", "streampca, s", "dask, s", "speedup")
    for name in settings.names or ("tall", "gzip", "zarr", "square"):
        with prepare_workload(name, settings) as directory:
            for operation, implementations in OPERATIONS.items():
                actual, expected = (
                    settings.measure_fastest(measure_operation, implementation, name, directory)
                    for implementation in implementations
                )
                np.testing.assert_allclose(actual.result, expected.result, 1e-3, 1e-3)
                ratio = f"{expected.seconds / actual.seconds:.1f}×"
                print_row(name, operation, actual.seconds, expected.seconds, ratio)
