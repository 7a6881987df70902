# Find the phases in a spectrum image, and denoise it.
defaults:
  input: data/eds.hspy

jobs:
  - name: phases
    command: fit
    scale_by: poisson         # equalize the counting noise
    center: false
    n_components: elbow
    out: runs/eds
    scores: runs/maps.h5      # one map of the scan per component

  - name: denoised            # the reconstruction is in counts
    command: reconstruct
    model: runs/eds
    out: runs/denoised.h5
