"""The pass count and the bytes that `streampca.plan` predicts."""

import pytest

import streampca
from streampca.basics import get_length
from tests import stores
from tests.reference import make_factor_data
from tests.sources import open_counting


@pytest.mark.parametrize(("solver", "pass_count"), [("covariance", 1), ("gram", 2)])
def test_plan_reads_no_block_and_predicts_the_reads_of_a_fit(solver, pass_count):
    data, reads = open_counting(stores.write_hdf5(x := make_factor_data(300, 200)))
    plan = streampca.plan(data, 5, solver=solver)
    assert not reads
    assert streampca.fit(data, 5, solver=solver).passes == plan.passes == pass_count
    value_count = sum(get_length(rows) * get_length(columns) for rows, columns in reads)
    assert value_count * x.itemsize == plan.bytes
