# EOFs of monthly anomalies, from one NetCDF file per year. Land is excluded automatically.
jobs:
  - name: tropics
    command: fit
    input: data/sst_*.nc              # sorted naturally, and concatenated along time
    select:
      lat: -30:30
      time: 1981:2010
    center_by: time.month             # subtract each month's mean
    regress_out: time                 # remove the linear trend
    feature_multiplier: sqrt-area     # weight each cell by its area
    n_components: 10
    memory: 4GB
    out: runs/sst
    scores: runs/sst-pcs.nc           # the principal component time series

  - name: maps
    command: export
    model: runs/sst
    out: runs/sst-eofs.nc
