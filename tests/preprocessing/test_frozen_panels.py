"""Frozen panels, which a cache keeps between passes, and the passes that accept them."""

import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse

import streampca
from streampca.backends.device import Device
from streampca.backends.float32 import FLOAT32_PRECISION
from streampca.backends.float64 import FLOAT64_PRECISION
from streampca.backends.integer.precision import INT16_PRECISION
from streampca.basics import ROWS, BufferPool, split_range
from streampca.blocks.block import Block
from streampca.blocks.subset import Subset
from streampca.covariance.accumulator import CovariancePass
from streampca.evaluation.evaluation_pass import EvaluationPass
from streampca.jit.instruction_sets import list_usable_instruction_sets
from streampca.preprocessing.centered_pass import CenteredPass
from streampca.preprocessing.panels import PanelPreparation
from streampca.preprocessing.pipeline import Preprocessor, Samples
from streampca.randomized.product_pass import PowerIterationPass
from streampca.solvers.product_pass import ProductPass
from tests.reference import make_counts

X = make_counts(192, 64) + np.float32(5) * (np.arange(64) == 3)
WEIGHTS = np.random.default_rng(0).uniform(0.5, 2, len(X))
THIN = np.random.default_rng(1).standard_normal((64, 4)).astype("f4")
requires_int16 = pytest.mark.skipif(
    not list_usable_instruction_sets(), reason="no integer kernels for this processor"
)


def create_passes(weights=None, precision=FLOAT32_PRECISION):
    """Return a fit's preparation, and one pass of each type that may fold its panels."""
    projection = streampca.fit(X, 4, scale=True, sample_weight=weights).projection
    preprocessor = Preprocessor(projection.pipeline, Samples(Subset(len(X)), weights))
    preparation = PanelPreparation(preprocessor, precision, factor=projection.factor)
    unquantized = replace(preparation, precision=precision.unquantized)
    return preparation, {
        "covariance": CovariancePass(preparation),
        "iteration": PowerIterationPass(preparation, THIN),
        "product": ProductPass(unquantized, projection.mean, THIN, np.ones((len(X), 4), "f4")),
        "evaluation": EvaluationPass(
            projection, preprocessor, precision.unquantized, projection.variances
        ),
    }


def generate_blocks(matrix_type=np.array):
    for rows in split_range(len(X), 64):
        yield Block(matrix_type(X[rows]), ROWS, rows, slice(0, X.shape[1]))


def freeze_panels(preparation, matrix_type=np.array):
    return [preparation.prepare_panel(block, None) for block in generate_blocks(matrix_type)]


def assert_cache_is_transparent(data_pass, preparation, matrix_type=np.array):
    """Assert that cached panels are not modified, and give the same bits as uncached ones."""
    items, buffer_pool = freeze_panels(preparation, matrix_type), BufferPool()
    original = pickle.dumps(items)
    data_pass = data_pass.adapt_to_cache(preparation)
    uncached = (data_pass.prepare(block, buffer_pool) for block in generate_blocks(matrix_type))
    expected, actual = data_pass.fold(uncached, buffer_pool), data_pass.fold(items, buffer_pool)
    assert pickle.dumps(items) == original
    for name in ("resident", "total", "error", "projected", "scatter_product"):
        np.testing.assert_array_equal(getattr(actual, name, None), getattr(expected, name, None))


@pytest.mark.parametrize("name", ["covariance", "iteration", "product", "evaluation"])
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["unweighted", "weighted"])
@pytest.mark.parametrize("matrix_type", [np.array, np.asfortranarray, scipy.sparse.csr_array])
def test_pass_does_not_modify_or_depend_on_cached_panels(name, weights, matrix_type):
    preparation, passes = create_passes(weights)
    assert_cache_is_transparent(passes[name], preparation, matrix_type)


@requires_int16
def test_quantized_panels_serve_only_the_iteration():
    preparation, passes = create_passes(precision=INT16_PRECISION)
    assert_cache_is_transparent(passes.pop("iteration"), preparation)
    assert not any(each.adapt_to_cache(preparation) for each in passes.values())
    items = freeze_panels(preparation)
    assert all(item.is_quantized for item in items)
    with pytest.raises(TypeError, match="quantized"):
        passes["evaluation"].fold(items, BufferPool())


def test_adapt_to_cache_rejects_panels_with_other_values():
    preparation, passes = create_passes()
    preprocessor = preparation.preprocessor
    for changes in (
        {"factor": 2 * preparation.factor},
        {"scale_columns": True},
        {"precision": FLOAT64_PRECISION},
        {"device": Device("numpy", "cpu")},
        {"preprocessor": preprocessor.with_samples(np.arange(len(X)) > 0)},
        {"preprocessor": preprocessor.with_features(np.arange(X.shape[1]) > 0)},
    ):
        other = replace(preparation, **changes)
        assert not any(each.adapt_to_cache(other) for each in passes.values()), changes


def test_only_the_evaluation_accepts_panels_with_another_center():
    preparation, passes = create_passes()
    uncentered, evaluation = replace(preparation, center=False), passes.pop("evaluation")
    assert_cache_is_transparent(evaluation, uncentered)
    for other in (uncentered, evaluation.preparation):
        assert not any(each.adapt_to_cache(other) for each in passes.values())


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["unweighted", "weighted"])
@pytest.mark.parametrize("matrix_type", [np.array, scipy.sparse.csr_array])
def test_only_the_evaluation_accepts_unscaled_panels(matrix_type, weights):
    preparation, passes = create_passes(weights)
    unscaled, evaluation = replace(preparation, factor=None), passes.pop("evaluation")
    assert not any(each.adapt_to_cache(unscaled) for each in passes.values())
    assert_cache_is_transparent(evaluation, unscaled, matrix_type)
    actual, expected = (
        evaluation.fold(freeze_panels(each, matrix_type), BufferPool())
        for each in (unscaled, preparation)
    )
    np.testing.assert_allclose(actual.projected, expected.projected, rtol=1e-5)


def test_frozen_panels_measure_squares_for_later_passes():
    preparation, _ = create_passes()
    items = freeze_panels(replace(preparation, measures_squares=False))
    moments = CenteredPass(preparation).fold(items, BufferPool()).row_moments
    np.testing.assert_allclose(moments.squares, len(X) * X.var(axis=0, dtype=float), rtol=1e-5)


@pytest.mark.parametrize(
    ("matrix_type", "precision"),
    [
        (np.array, FLOAT64_PRECISION),
        (scipy.sparse.csr_array, FLOAT32_PRECISION),
        pytest.param(np.array, INT16_PRECISION, marks=requires_int16),
    ],
)
def test_nbytes_matches_the_arrays_that_a_frozen_panel_holds(matrix_type, precision):
    preparation, _ = create_passes(precision=precision)
    item, buffers = freeze_panels(preparation, matrix_type)[0], []
    pickle.dumps(item, protocol=5, buffer_callback=buffers.append)
    assert math.isclose(item.nbytes, sum(each.raw().nbytes for each in buffers), rel_tol=0.05)
