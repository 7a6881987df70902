# streampca run demo.yaml
# Paths are relative to this file. write_patches in examples/demo.py generates the input.
defaults:
  memory: 1GB

jobs:
  - name: patches
    command: fit
    input: data/patches.h5
    sample_axes: 0          # the features are the other three axes: y, x and color
    n_components: 24
    out: runs/patches

  - name: smooth            # reconstruct the patches from the first 8 components
    command: reconstruct
    model: runs/patches
    input: data/patches.h5
    n_components: 8
    out: runs/smooth.h5
