"""Tables, for the models that earlier releases fitted on them and stored in tests/models.

Run in an empty directory as `table_models.py ARCHIVE`, this module writes that archive.
`tables` is from the release with model format 1, and `unnamed_columns` from commit 3389238.
"""

import shutil
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

X = np.random.default_rng(0).standard_normal((30, 3))
ROWS = np.arange(30)
WITH_ID = np.column_stack([X, ROWS])


def create_frame(**extra_columns):
    return pd.DataFrame(X, columns=list("abc")).assign(**extra_columns)


def write_parquet(**columns):
    pq.write_table(pa.table(columns), "t.parquet")
    return "t.parquet"


def create_tensors():
    return pa.FixedShapeTensorArray.from_numpy_ndarray(X[:, :2] + 9)


# Each function returns a table, and the features that the release read from it.
TABLES = {
    "frame with id": lambda: (create_frame(id=ROWS), WITH_ID),
    "frame with embedding": lambda: (create_frame(emb=list(X + 9)), X),
    "frame with id and embedding": lambda: (
        pd.DataFrame({"a": X[:, 0], "id": ROWS, "emb": list(X[:, :2] + 9)}),
        WITH_ID[:, [0, 3]],
    ),
    "arrow with index": lambda: (
        pa.Table.from_pandas(create_frame(), preserve_index=True),
        WITH_ID,
    ),
    "parquet with id": lambda: (write_parquet(**create_frame(id=ROWS)), WITH_ID),
    "parquet with tensors": lambda: (
        write_parquet(a=X[:, 0], id=ROWS, emb=create_tensors()),
        WITH_ID[:, [0, 3]],
    ),
}
UNNAMED_COLUMN_TABLES = {
    "frame with unnamed column": lambda: (create_frame(**{"Unnamed: 0": ROWS}), WITH_ID),
    "frame with unnamed column and id": lambda: (
        create_frame(**{"Unnamed: 0": ROWS, "user_id": ROWS}),
        WITH_ID,
    ),
    "parquet with unnamed column": lambda: (
        write_parquet(**create_frame(**{"Unnamed: 0": ROWS})),
        WITH_ID,
    ),
}
ARCHIVES = {"tables": TABLES, "unnamed_columns": UNNAMED_COLUMN_TABLES}

if __name__ == "__main__":
    import streampca

    for name, create_table in ARCHIVES[sys.argv[1]].items():
        streampca.fit(create_table()[0], 2).save(f"models/{name}.zarr")
    shutil.make_archive(sys.argv[1], "zip", "models")
