# Fit a PLINK fileset, then project samples that have many missing calls.
jobs:
  - name: cohort
    command: fit
    input: data/cohort.bed
    scale_by: binomial        # autosomes only, unless select names chromosomes
    missing: mean
    n_components: 10
    out: runs/cohort
    scores: runs/cohort.csv

  - name: ancient
    command: transform
    model: runs/cohort
    input: data/ancient.bed
    missing: least-squares    # mean imputation would shrink the scores toward zero
    out: runs/ancient.csv
