"""The bytes that an iterative fit, with its evaluation and scores, fetches from an S3 server."""

import json
import subprocess
from pathlib import Path

from dask.utils import parse_bytes

from benchmarks.clusters import LOOPBACK
from benchmarks.harness import (
    Settings,
    compute_eigenvalue_error,
    print_header,
    print_row,
    run_in_subprocess,
    time_call,
)
from benchmarks.s3_server import prepare_zarr_data, serve_s3

SHAPE = (600_000, 512)
BUDGETS = ("4GB", "300MB")


def _print_table(directory: Path) -> None:
    from distributed import LocalCluster

    print_header(
        "scheduler", "data ÷ budget", "passes", "fetched ÷ data", "seconds", "eigenvalue error"
    )
    options = {"threads_per_worker": 1, **LOOPBACK}
    with serve_s3(directory) as server, LocalCluster(n_workers=2, **options) as cluster:
        schedulers = {"two threads": "threads", "two workers": cluster.scheduler_address}
        for label, scheduler in schedulers.items():
            for budget in BUDGETS:
                name, server.sent_bytes = f"{label[4:]}-{budget}", 0
                arguments = "--scheduler", scheduler, "--memory", budget, "--threads", "2"
                seconds, summary = time_call(
                    subprocess.check_output, server.build_fit_command(name, *arguments)
                )
                variances = server.load_model(name).explained_variance
                print_row(
                    label,
                    server.data_bytes / parse_bytes(budget),
                    json.loads(summary)["passes"],
                    f"{server.fetched_ratio:.3f}",
                    seconds,
                    f"{compute_eigenvalue_error(variances, directory):.0e}",
                )


def run_table(settings: Settings) -> None:
    with prepare_zarr_data(settings, *SHAPE) as directory:
        run_in_subprocess(_print_table, directory)
