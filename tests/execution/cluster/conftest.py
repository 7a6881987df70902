import math

import dask
import pytest

from tests.conftest import force_large_job
from tests.local_cluster import start_local_cluster
from tests.read_recorder import record_reads


@pytest.fixture(scope="module")
def spill_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("spill")


@pytest.fixture(scope="module")
def client(spill_directory):
    with (
        dask.config.set(temporary_directory=str(spill_directory)),
        start_local_cluster(memory_limit="1GB") as client,
    ):
        yield client


@pytest.fixture
def many_rounds(tune):
    """Force short rounds, and disable straggler detection, which machine load would trigger."""
    tune(cluster_round_seconds=-1, min_straggler_seconds=math.inf)
    with force_large_job(25, 25):
        yield


@pytest.fixture
def no_local_reads():
    with record_reads() as reads:
        yield
    assert not reads
