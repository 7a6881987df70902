"""A dask.distributed cluster on the loopback interface."""

import contextlib
import os
import time

import dask
from distributed import Client, LocalCluster


@contextlib.contextmanager
def start_local_cluster(host="127.0.0.1", **cluster_options):
    """Yield a non-default client of two single-threaded workers."""
    environment = dict(os.environ)  # LocalCluster sets thread limits in this process's environment
    with (
        dask.config.set({"distributed.worker.profile.enabled": False}),  # it samples every 10 ms
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host=host,
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            **cluster_options,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        os.environ.clear()
        os.environ.update(environment)
        yield client


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"The condition was still false after {timeout} s."
        time.sleep(0.01)
