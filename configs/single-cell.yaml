# PCA of raw counts, from one file per donor. The matrix stays sparse.
jobs:
  - name: reference
    command: fit
    input: data/donor_*.h5ad
    align: intersect          # keep the genes that every file has
    select:
      obs/n_genes: "200:"     # a quality filter
    normalize_total: 1e4      # over all genes, before gene selection
    log1p: true
    highly_variable: 2000
    scale: true
    clip: 10
    n_components: 50
    out: runs/cells
    scores: runs/cells.h5ad

  - name: query               # the query may have different genes
    command: transform
    model: runs/cells
    input: data/query.h5ad
    diagnostics: true         # each cell's reconstruction error and T², to find outliers
    out: runs/query.parquet
