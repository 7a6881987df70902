"""The plan predicts the passes that the steps take, and one-pass fits reject them."""

import numpy as np
import pytest

import streampca
from tests.reference import (
    make_counts,
)

COUNTS = make_counts(90, 24, depth=2)
GROUPS = np.arange(90) % 3
FITTED_OPTIONS = [
    ({"normalize_total": "median"}, "normalize_total median"),
    ({"log1p": True, "highly_variable": 9}, "highly_variable"),
    ({"scale_by": "poisson"}, "scale_by poisson"),
    ({"scale_by": "poisson", "clip": 2}, "scale_by poisson"),
    ({"scale_by": "poisson", "center_by": GROUPS, "clip": 2}, "scale_by poisson"),
    ({"center_by": GROUPS, "scale": True}, "center_by"),
    ({"missing": "mean"}, "missing mean"),
    ({"clip": 2}, "clip"),
]

pytestmark = pytest.mark.filterwarnings("ignore::streampca.StreamPCAWarning")


@pytest.mark.parametrize("solver", ["covariance", "gram"])
@pytest.mark.parametrize("options", [options for options, _ in FITTED_OPTIONS], ids="+".join)
def test_plan_counts_the_passes_of_the_fit(options, solver):
    expected = streampca.fit(COUNTS, 3, solver=solver, **options).passes
    assert streampca.plan(COUNTS, 3, solver=solver, **options).passes == expected


@pytest.mark.parametrize(("options", "name"), FITTED_OPTIONS)
def test_updatable_fit_rejects_fitted_steps(options, name):
    with pytest.raises(streampca.OptionError, match=name):
        streampca.fit(COUNTS, 3, updatable=True, **options)
