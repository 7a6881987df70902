"""Run passes on a dask.distributed cluster."""
