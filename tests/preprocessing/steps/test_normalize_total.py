"""`normalize_total` fits its median to the retained samples."""

import numpy as np
import pytest

import streampca
from tests.reference import assert_matches_svd, preprocess

pytestmark = pytest.mark.filterwarnings("ignore::streampca.StreamPCAWarning")


def test_median_total_excludes_dropped_samples():
    values = np.random.default_rng(0).gamma(2, 3, (50, 6))
    values[:20, :3] = np.nan
    model = streampca.fit(values, 2, normalize_total="median", missing="drop-samples")
    assert_matches_svd(model, preprocess(values[20:], normalize_total="median"))
