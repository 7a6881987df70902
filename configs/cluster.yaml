# Start local workers. To connect to a running cluster, replace the three cluster settings with
#   scheduler: scheduler.json       or an address, such as tcp://head-node:8786
cluster:
  workers: 2
  threads_per_worker: 1
  memory_limit: 2GB         # per worker

defaults:
  input: data/frames.zarr   # must have the same path on every worker
  sample_axes: 0

jobs:
  - name: frames
    command: fit
    select_samples: 0:300
    n_components: elbow
    out: runs/frames

  - name: held-out
    command: evaluate
    model: runs/frames
    select_samples: "300:"
    out: runs/held-out.json
