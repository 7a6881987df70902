"""Whole jobs on a non-default device of array-api-strict, whose arrays do not convert to NumPy."""

import pickle
from dataclasses import dataclass, field
from typing import ClassVar

import array_api_strict as xp
import numpy as np
import pytest
import scipy.sparse

import streampca
from streampca.backends.dense import DensePanel
from streampca.backends.device import Device
from streampca.basics import COLUMNS, get_length
from tests import stores
from tests.conftest import STRATEGIES, force_large_job
from tests.reference import assert_matches_svd, make_factor_data, preprocess
from tests.sources import open_counting

HANDLE = xp.Device("device1")
X = make_factor_data(90, 40)
REPEATS = np.random.default_rng(0).integers(1, 4, len(X))


class RecordingPanel(DensePanel):
    """Records each product, after checking that all of its arrays are on the device."""

    def record(self, name, *arrays):
        assert all(array.device == HANDLE for array in (self.values, *arrays))
        self.device.products.add(name)

    def multiply(self, matrix):
        self.record("multiply", matrix, product := super().multiply(matrix))
        return product

    def add_transposed_product(self, matrix, out):
        self.record("add_transposed_product", matrix, out)
        super().add_transposed_product(matrix, out)

    def add_scatter(self, out):
        self.record("add_scatter", out)
        super().add_scatter(out)

    def sum_residual_squares(self, left, right, product):
        self.record("sum_residual_squares", left, right, product)
        return super().sum_residual_squares(left, right, product)


@dataclass(frozen=True)
class RecordingDevice(Device):
    products: set[str] = field(default_factory=set, compare=False)
    matrix_dtypes: set[object] = field(default_factory=set, compare=False)

    dense_panel_type: ClassVar = RecordingPanel

    def to_device(self, values):
        array = super().to_device(values)
        if values.ndim == 2:
            self.matrix_dtypes.add(array.dtype)
        return array

    def pop_products(self):
        products = set(self.products)
        self.products.clear()
        return products


@pytest.fixture
def device(tune):
    tune(device=(device := RecordingDevice("array_api_strict", HANDLE)))
    return device


def test_device_arrays_reject_implicit_conversion(device):
    array = device.to_device(X)
    with pytest.raises(RuntimeError, match="Can't convert"):
        np.asarray(array)
    np.testing.assert_array_equal(device.to_host(array), X)


def test_device_is_equal_after_pickling():
    device = Device("array_api_strict", HANDLE)
    assert pickle.loads(pickle.dumps(device)) == device


@pytest.mark.parametrize("strategy", STRATEGIES, ids=str)
@pytest.mark.parametrize("dtype", ["f8", "f4"])
@pytest.mark.parametrize(
    ("is_weighted", "options"),
    [(False, {}), (True, {"scale": True}), (True, {"center": False})],
    ids=["plain", "weighted-scaled", "weighted-uncentered"],
)
def test_fit_evaluate_and_transform_match_reference(
    device, tune, strategy, dtype, is_weighted, options
):
    tune(forced_projection_axis=strategy.axis)
    x, repeats = X.astype(dtype), REPEATS if is_weighted else np.ones(len(X), int)
    weights = {"sample_weight": repeats} if is_weighted else {}
    expected = preprocess(x.repeat(repeats, axis=0), **options)
    with force_large_job(strategies=[strategy], integer=True):
        model = streampca.fit(x, 3, **weights, **options)
        is_iterative = strategy.solver == "randomized"
        assert (
            "add_transposed_product" if is_iterative else "add_scatter"
        ) in device.pop_products()
        evaluation = model.evaluate(x, **weights)
        assert device.pop_products() >= {"multiply", "sum_residual_squares"}
        scores = model.transform(stores.write_npy(x)).compute()
        assert device.pop_products() == {"multiply"}
    assert_matches_svd(model, expected)
    expected_scores = expected @ model.components.T
    residuals = expected - expected_scores @ model.components
    assert evaluation.within_tol is True
    assert evaluation.total_variance == pytest.approx(np.square(expected).sum() / len(expected))
    expected_error = np.square(residuals).sum() / len(expected)
    assert evaluation.reconstruction_error == pytest.approx(expected_error, rel=1e-5)
    np.testing.assert_allclose(scores.repeat(repeats, axis=0), expected_scores, atol=2e-5)


def test_evaluate_and_transform_match_reference_for_column_blocks(device, tune):
    model = streampca.fit(X, 3, scale=True)
    data, reads = open_counting(stores.write_hdf5(X, chunks=(len(X), 1), compression="gzip"))
    tune(forced_block_length=10, forced_projection_axis=COLUMNS)
    evaluation = model.evaluate(data)
    scores = np.asarray(model.transform(data, diagnostics=True))
    assert {tuple(map(get_length, read)) for read in reads} == {(len(X), 10)}
    expected = preprocess(X, scale=True)
    expected_scores = expected @ model.components.T
    errors = np.square(expected - expected_scores @ model.components).sum(axis=1)
    assert evaluation.within_tol is True
    assert evaluation.reconstruction_error == pytest.approx(errors.mean())
    np.testing.assert_allclose(scores[:, :4], np.column_stack([expected_scores, errors]))


def test_sketch_matches_reference(device, large_job):
    x = make_factor_data(90, 40, [9, 4, 1], noise=0)
    assert_matches_svd(streampca.fit(x, 3, sketch=8), preprocess(x))
    assert device.matrix_dtypes == {xp.float64}


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [("?", xp.bool), ("u1", xp.uint8), (">i2", xp.int16), ("f2", xp.float32)],
)
def test_blocks_are_transferred_in_their_stored_dtype(device, dtype, expected):
    x = (X > 2 if dtype == "?" else 20 * abs(X)).astype(dtype)
    assert_matches_svd(streampca.fit(x, 3, solver="covariance"), preprocess(x))
    assert device.matrix_dtypes == {expected}


def test_outlier_warning_names_the_dominant_row(device, large_job):
    x = X.copy()
    x[57] *= 1000
    with pytest.warns(streampca.StreamPCAWarning, match="57"):
        streampca.fit(x, 3, solver="covariance", sample_weight=REPEATS)


def test_sparse_blocks_are_rejected(device):
    with pytest.raises(NotImplementedError, match="does not support sparse blocks"):
        streampca.fit(scipy.sparse.csr_array(X), 3)
