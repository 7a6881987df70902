"""Each command through each interface. Each time covers a whole process, imports included."""

import json
import os
import shutil
from pathlib import Path

import numpy as np

import streampca
from benchmarks.clusters import LOOPBACK
from benchmarks.harness import Settings, print_header, print_row, time_python, warm_page_cache
from benchmarks.workloads import WORKLOADS, open_array, prepare_workload

_OPEN_ARRAY = "import h5py; x = h5py.File(path)['X'];"
PROGRAMS = {
    "Python `fit`": "streampca.fit(path, k)",
    "estimator `fit`": "streampca.PCA(k).fit(path)",
    "dask array `fit`": f"{_OPEN_ARRAY} import dask.array as da;"
    "streampca.fit(da.from_array(x, ('auto', -1)), k)",
    "`Accumulator` `update`": f"{_OPEN_ARRAY} a = streampca.Accumulator();"
    "[a.update(x[i : i + 20000]) for i in range(0, len(x), 20000)]; a.finish(k)",
    "Python `update`": "streampca.load(run).update(path)",
    "Python `evaluate`": "streampca.load(run).evaluate(path)",
    "Python `transform`": "streampca.load(run).transform(path, out=out)",
    "Python `reconstruct`": "streampca.load(run).reconstruct(path, out=out)",
}


def build_commands(path: Path, k: int, scheduler: str) -> dict[str, list[object]]:
    """Return the arguments of Python for each title. They use the run and output beside `path`."""
    run, out = (str(path.parent / "outputs" / name) for name in ("run", "out.zarr"))
    prelude = f"import streampca; path, k, run, out = {(str(path), k, run, out)!r};"
    commands: dict[str, list[object]] = {
        title: ["-c", prelude + program] for title, program in PROGRAMS.items()
    }
    jobs: dict[str, tuple[list[object], dict[str, object]]] = {
        "fit": ([path, "-k", k, "--out", f"{run}2"], {"n_components": k, "out": f"{run}2"}),
        "update": ([run, path], {"model": run}),
        "evaluate": ([run, path], {"model": run}),
        "transform": ([run, path, "--out", out], {"model": run, "out": out}),
        "reconstruct": ([run, path, "--out", out], {"model": run, "out": out}),
    }
    for name, (arguments, keys) in jobs.items():
        config = path.with_name(f"{name}.yaml")
        config.write_text(json.dumps({"jobs": [{"command": name, "input": str(path), **keys}]}))
        commands[f"YAML `{name}`"] = ["-m", "streampca", "run", config]
        commands[f"shell `{name}`"] = shell = ["-m", "streampca", name, *arguments]
        commands[f"cluster `{name}`"] = [*shell, "--scheduler", scheduler]
    return commands


def time_command(path: Path, arguments: list[object]) -> float:
    """Return the seconds of Python with `arguments`, on a new copy of the first run."""
    shutil.copytree(path.with_name("first-run"), path.parent / "outputs" / "run")
    warm_page_cache(path)
    try:
        return time_python(*arguments)
    finally:
        shutil.rmtree(path.parent / "outputs")


def time_workload(name: str, settings: Settings, scheduler: str) -> dict[str, float]:
    with prepare_workload(name, settings) as directory:
        path, k = directory / f"data{WORKLOADS[name].suffix}", WORKLOADS[name].k
        np.save(first := directory / "first.npy", open_array(path)[:1000][::-1])
        flags = "-k", k, "--updatable", "--out", directory / "first-run", "--overwrite"
        time_python("-m", "streampca", "fit", first, *flags)
        return {
            title: min(time_command(path, arguments) for _ in range(settings.repeat))
            for title, arguments in build_commands(path, k, scheduler).items()
            if not settings.only or any(word in title for word in settings.only)
        }


def run_suite(settings: Settings) -> None:
    from distributed import Client, LocalCluster

    names, environment = settings.names or ["tall", "gzip"], dict(os.environ)
    with LocalCluster(n_workers=2, threads_per_worker=1, **LOOPBACK) as cluster:
        os.environ.clear()  # LocalCluster sets thread limits in this process's environment
        os.environ.update(environment)
        with Client(cluster) as client:  # so that the workers have imported streampca
            streampca.fit(np.random.default_rng(0).random((100, 4)), 2, scheduler=client)
        times = [time_workload(name, settings, cluster.scheduler_address) for name in names]
    print_header("interface", *(f"{name}, s" for name in names))
    for title in sorted(times[0], key=lambda title: title.split()[::-1]):
        print_row(title, *(each[title] for each in times))
