"""Time streampca and its peers side by side, each in a fresh process."""

import argparse
import os
from importlib import import_module
from pathlib import Path

SUITES = (
    "fit",
    "jobs",
    "apply",
    "cold",
    "grid",
    "planner",
    "precision",
    "sparse",
    "interfaces",
    "small",
    "engine",
    "cluster",
    "stream",
)
ROOT_SUITES = ("hosts",)
"""These need root, so `all` excludes them."""


def main() -> None:
    # These pin OpenBLAS to an older, slower kernel on some machines.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    from benchmarks.harness import Settings

    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    suites = (*SUITES, "all", *ROOT_SUITES)
    parser.add_argument("suite", nargs="?", default="fit", choices=suites, help="hosts needs root")
    parser.add_argument("names", nargs="*", help="the suite's workloads to run (default: all)")
    parser.add_argument("--only", nargs="+", default=[], help="contenders to run")
    parser.add_argument("--rows", type=float, default=1, help="multiply N by this")
    parser.add_argument("--columns", type=float, default=1, help="multiply D by this")
    parser.add_argument("--repeat", type=int, default=3, help="keep the best of this many runs")
    default_directory = Path(__file__).parent / "data"
    parser.add_argument("--data", dest="data_directory", type=Path, default=default_directory)
    parser.add_argument("--keep", action="store_true", help="keep the files for the next run")
    arguments = vars(parser.parse_args())
    suite = arguments.pop("suite")
    for name in SUITES if suite == "all" else [suite]:
        import_module(f"benchmarks.suites.{name}").run_suite(Settings(**arguments))


if __name__ == "__main__":
    main()
