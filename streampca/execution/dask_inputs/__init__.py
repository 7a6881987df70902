"""Run the tasks of an input that is a dask array, each at most once in a pass."""
