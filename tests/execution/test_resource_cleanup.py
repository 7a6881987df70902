"""A job releases the process-wide resources that it acquires."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import threadpoolctl

import streampca
from tests import stores
from tests.conftest import SOLVERS, force_large_job
from tests.reference import assert_matches_svd, make_factor_data, preprocess

X = make_factor_data(150, 30).astype("f4")


def test_concurrent_fits_restore_descriptors_threads_and_blas_limits(large_job):
    with_nan = X.copy()
    with_nan[140, 3] = np.nan
    paths = [
        stores.write_hdf5(X),
        stores.SOURCES["parquet lists"](X),
        stores.write_npy(with_nan),
        stores.write_zarr_array(X),
    ]

    def fit(index):
        try:
            return streampca.fit(paths[index % 4], 3, solver=SOLVERS[index % 3], threads=2)
        except streampca.InputError as error:
            return error

    def get_process_state():
        limits = [library["num_threads"] for library in threadpoolctl.threadpool_info()]
        threads = {t.name for t in threading.enumerate() if not t.name.startswith("asyncio")}
        return psutil.Process().num_fds(), threads, limits

    list(map(fit, range(4)))  # libraries start their own threads once
    gc.collect()
    with threadpoolctl.threadpool_limits(3):
        before = get_process_state()
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(force_large_job()(fit), range(24)))
        assert get_process_state() == before
    for index, result in enumerate(results):
        if index % 4 == 2:
            assert "row 140, column 3" in str(result)
        else:
            assert_matches_svd(result, preprocess(X))
