"""Run any pass over the data within a memory budget, on threads or on a dask cluster."""
