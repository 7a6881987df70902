"""The task graphs of dask arrays: their structure, and the tasks that their chunks share."""
