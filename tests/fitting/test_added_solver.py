"""A solver that is added as docs/architecture.md describes works with no other change."""

import pytest

import streampca
from streampca.fitting.planner import load_solvers
from streampca.options import SOLVERS
from tests import stores
from tests.conftest import force_large_job
from tests.fitting import subspace_solver
from tests.reference import assert_matches_svd, make_factor_data, preprocess
from tests.sources import open_counting


@pytest.fixture(autouse=True)
def register_solver(monkeypatch):
    monkeypatch.setitem(SOLVERS, "subspace", subspace_solver.__name__)
    load_solvers.cache_clear()
    with force_large_job(100, 50, subspace_solver.SOLVER.strategies):
        yield
    load_solvers.cache_clear()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("n_components", [3, 0.9999])
@pytest.mark.parametrize("scale", [False, True])
def test_added_solver_matches_svd(dtype, n_components, scale):
    x = make_factor_data(400, 60).astype(dtype)
    model = streampca.fit(x, n_components, scale=scale)
    assert model.solver == "subspace"
    assert_matches_svd(model, preprocess(x, scale=scale))


def test_added_solver_reads_cached_data_once():
    dataset, reads = open_counting(stores.write_hdf5(make_factor_data(400, 60)))
    assert streampca.fit(dataset, 3).passes > 1
    assert sum(rows.stop - rows.start for rows, _ in reads) == 400
