# Reduce embeddings to 128 dimensions, and update the model with new shards.
jobs:
  - name: initial-fit
    command: fit
    input: data/embeddings_2001.npy
    normalize_l2: true      # unit length, as for cosine similarity
    n_components: 128
    updatable: true         # save the covariance for later updates
    out: runs/embeddings

  - name: add-shards        # skips shards that the model has already counted
    command: update
    model: runs/embeddings
    input: data/embeddings_*.npy

  - name: reduce
    command: transform
    model: runs/embeddings
    input: data/embeddings_*.npy
    dtype: float16
    overwrite: true         # rewritten only if the model or the shards have changed
    out: runs/embeddings-128.npy
