"""The private APIs of other libraries that streampca uses, because there is no public equivalent.

Each docstring names the modules to update if a new version breaks the test.
"""

import anndata
import dask.array as da
import numpy as np
import pandas as pd
import scipy.linalg.cython_blas
import scipy.sparse
import xarray as xr
from dask.task_spec import Task


def test_dask_convert_legacy_graph_converts_tuple_tasks():
    """Used by readers/arrays/lazy.py."""
    from dask._task_spec import convert_legacy_graph

    task = convert_legacy_graph({"a": (sum, [1, 2])})["a"]
    assert isinstance(task, Task) and task() == 3


def test_dask_meta_has_block_type():
    """Used by readers/objects/arrays.py and readers/arrays/lazy.py."""
    x = da.eye(4, chunks=2)
    assert scipy.sparse.issparse(x.map_blocks(scipy.sparse.csr_matrix)._meta)
    assert isinstance(da.ma.masked_equal(x, 0)._meta, np.ma.MaskedArray)


def test_xarray_in_memory_reflects_loading():
    """Used by readers/objects/xarrays.py and readers/formats/xarray_backends.py."""
    xr.DataArray(np.eye(3)).to_netcdf("x.nc")
    with xr.open_dataarray("x.nc") as x:
        assert not x.variable._in_memory
        assert x.load().variable._in_memory


def test_pandas_nblocks_counts_backing_arrays():
    """Used by readers/objects/frames.py."""
    frame = pd.DataFrame(np.eye(3))
    assert frame._mgr.nblocks == 1
    frame[3] = 1.0
    assert frame._mgr.nblocks == 2


def test_anndata_view_exposes_parent_and_indices():
    """Used by readers/objects/anndata.py."""
    x = np.arange(20.0).reshape(5, 4)
    view = (parent := anndata.AnnData(x))[[3, 1, 4]][1:, 1:3]
    assert view._adata_ref is parent
    np.testing.assert_array_equal(x[view._oidx][:, view._vidx], view.X)


def test_scipy_cython_blas_uses_32_bit_sizes():
    """Used by backends/blas.py."""
    for name in ("sgemm", "dgemm", "ssyrk", "dsyrk", "sger", "dger"):
        assert "int *, int *" in repr(scipy.linalg.cython_blas.__pyx_capi__[name])
