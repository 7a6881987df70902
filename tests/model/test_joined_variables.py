"""Models of several variables: on a cluster, in accumulators and in AnnData."""

from pathlib import Path

import anndata
import numpy as np
import pytest

import streampca
from tests.dataset.fields import (
    FIELDS,
    MATRIX,
    write_by_variable_and_period,
)
from tests.local_cluster import start_local_cluster
from tests.reference import assert_matches_svd, preprocess


@pytest.mark.usefixtures("large_job")
def test_cluster_fits_and_projects_joined_variables():
    pattern, options = write_by_variable_and_period()
    pattern = str(Path(pattern).absolute())
    with start_local_cluster() as client:
        for solver in ("covariance", "gram", "randomized"):
            model = streampca.fit(pattern, 3, solver=solver, scheduler=client, **options)
            assert_matches_svd(model, preprocess(MATRIX))
        model.transform(pattern, out="pcs.npy", scheduler=client)
    np.testing.assert_allclose(
        np.load("pcs.npy"), preprocess(MATRIX) @ model.components.T, atol=1e-9
    )


@pytest.mark.parametrize("difference", [None, "order", "units", "labels", "count"])
def test_accumulator_merge_compares_each_variable(difference):
    first, second = FIELDS.isel(time=slice(9)), FIELDS.isel(time=slice(9, None)).copy(deep=True)
    if difference == "units":
        second["t"].attrs["units"] = "Pa"
    if difference == "labels":
        second = second.isel(lon=slice(None, None, -1))
    names = {"order": "t,u", "count": "u"}.get(difference, "u,t")
    accumulator = streampca.Accumulator(dataset="u,t").update(first)
    other = streampca.Accumulator(dataset=names).update(second)
    if difference is None:
        assert_matches_svd(accumulator.merge(other).finish(3), preprocess(MATRIX))
    else:
        with pytest.raises(streampca.InputError, match="The other accumulator"):
            accumulator.merge(other)


def test_to_anndata_rejects_variables_that_share_genes():
    spliced, unspliced = np.random.default_rng(0).normal(size=(2, 30, 6))
    cells = anndata.AnnData(spliced, layers={"s": spliced, "u": unspliced})
    model = streampca.fit(cells, 2, dataset="layers/s,layers/u")
    with pytest.raises(streampca.InputError, match="loadings for the same gene"):
        model.to_anndata(cells)
    assert not cells.obsm and not cells.varm
