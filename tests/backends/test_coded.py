"""Coded matrices and panels equal their dense values in float64, at sizes that leave remainders."""

import pickle

import numpy as np
import pytest

from streampca.backends.coded.matrix import encode_values
from streampca.backends.coded.panel import CodedPanel
from streampca.backends.float32 import FLOAT32_PRECISION
from streampca.backends.float64 import FLOAT64_PRECISION
from streampca.basics import COLUMNS, ROWS, BufferPool
from streampca.blocks import entries
from streampca.blocks.block import Block
from streampca.jit.instruction_sets import detect_instruction_sets
from tests.reference import center_columns

SHAPES = [(1, 1), (3, 5), (37, 16), (130, 67), (4101, 18), (9, 4099)]


def make_levels(shape, levels=(0, 1, 2, 7), dtype="i1"):
    return np.random.default_rng(0).choice(np.array(levels, dtype), shape)


def create_panel(values, precision, weights=None):
    rows, columns = (slice(0, size) for size in values.shape)
    block = Block(encode_values(values), ROWS, rows, columns, weights)
    return CodedPanel.center_block(block, precision)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [*SHAPES, (700, 801)])
@pytest.mark.parametrize(
    ("levels", "dtype"),
    [((0, 1), "?"), ((-128, 127, 3), "i1"), ((5,), ">u2"), ((2, np.nan, 1, 0), "f4")],
)
def test_encoding_preserves_values(levels, dtype, shape, order):
    values = np.asarray(make_levels(shape, levels, dtype), order=order)
    np.testing.assert_array_equal(encode_values(values).toarray(), values)
    np.testing.assert_array_equal(encode_values(values[::2, ::3]).toarray(), values[::2, ::3])


@pytest.mark.parametrize("order", "CF")
def test_encoding_finds_rare_levels_and_refuses_a_fifth(order):
    values = np.zeros((701, 803), "f4", order)
    values[1, 1], values[350, 402], values[-1, -1] = 1, np.nan, 3
    np.testing.assert_array_equal(encode_values(values).toarray(), values)
    values[-1, -2] = 4
    assert encode_values(values) is None
    assert encode_values(make_levels((200, 200), range(100))) is None


@pytest.mark.parametrize("axis", [ROWS, COLUMNS])
def test_selection_matches_dense_selection(axis):
    values = make_levels((41, 39))
    matrix, indices = encode_values(values), np.array([0, 3, 4, 5, 17, 18, 38])
    taken = entries.take(matrix, axis, indices)
    np.testing.assert_array_equal(taken.toarray(), values.take(indices, axis))
    sliced = entries.slice_vectors(matrix, axis, slice(3, 30))
    np.testing.assert_array_equal(sliced.toarray(), values.take(range(3, 30), axis))


def test_stored_values_omit_levels_that_a_column_lacks():
    values = np.array([[0, np.nan], [1, 1], [-5, 1]])
    selected = encode_values(values)[np.array([1, 2])]
    assert [set(levels) for levels in selected.data.T] == [{1, -5}, {1}]


@pytest.mark.parametrize("instructions", [None, *detect_instruction_sets()[-1:]])
@pytest.mark.parametrize("precision", [FLOAT32_PRECISION, FLOAT64_PRECISION])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("shape", SHAPES[1:])
def test_panel_matches_dense_matrix(shape, is_weighted, precision, instructions, tune):
    tune(forced_instructions=instructions)
    rng, values = np.random.default_rng(1), make_levels(shape, dtype="i8") + 10**12
    weights = rng.uniform(0.1, 3, shape[0]) if is_weighted else None
    roots = np.sqrt(weights)[:, None] if is_weighted else 1
    factor, shift = rng.uniform(0.5, 2, (2, shape[1]))
    panel, moments = create_panel(values, precision, weights)
    centered = center_columns(values, weights)
    np.testing.assert_allclose(moments.squares, np.square(roots * centered).sum(axis=0), atol=1e-20)
    panel.scale(None, factor)
    shifted = panel.copy_shifted(shift, BufferPool())
    tolerance = 10 * np.finfo(precision.dtype).eps
    for actual, expected in (
        (panel, roots * centered * factor),
        (shifted, roots * (centered * factor - shift)),
        (shifted.transpose(), (roots * (centered * factor - shift)).T),
    ):
        assert np.linalg.norm(actual.to_dense() - expected) <= tolerance * np.linalg.norm(expected)
        np.testing.assert_allclose(actual.sum_row_squares(), np.square(expected).sum(axis=1))
        for width in (1, 3, 16, 21):
            right = rng.standard_normal((expected.shape[1], width))
            left = rng.standard_normal((expected.shape[0], width))
            bound = tolerance * np.linalg.norm(expected)
            error = (product := actual.multiply(right)) - expected @ right
            assert np.linalg.norm(error) <= bound * np.linalg.norm(right)
            actual.add_transposed_product(left, out := right.copy(order="F"))
            assert np.linalg.norm(out - right - expected.T @ left) <= bound * np.linalg.norm(left)
        residual_squares = np.square(expected - left @ right.T).sum()
        assert actual.sum_residual_squares(left, right, product) == pytest.approx(residual_squares)


@pytest.mark.parametrize("shape", [(400_003, 5), (6, 1_000_001)])
@pytest.mark.parametrize("term", [0.1, 0.7, 1 / 3])
def test_float32_sums_of_equal_terms_do_not_drift(shape, term):
    """A sequential sum of this length would err by 1e-3."""
    values = np.broadcast_to(np.arange(shape[0], dtype="i4")[:, None] % 3 // 2, shape)
    panel, _ = create_panel(values, FLOAT32_PRECISION)
    expected = center_columns(values[:, :1])
    product = panel.multiply(np.full((shape[1], 16), term, "f4"))
    np.testing.assert_allclose(product[:, :1], expected * term * shape[1], rtol=1e-5)
    panel.add_transposed_product(product, out := np.zeros((shape[1], 16), "f4"))
    np.testing.assert_allclose(out[:, 0], expected[:, 0] @ product[:, 0], rtol=4e-5)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_frozen_panel_pickles_its_arrays_out_of_band(is_weighted):
    values = make_levels((1001, 203))
    panel, _ = create_panel(values, FLOAT32_PRECISION, np.full(1001, 2.0) if is_weighted else None)
    panel.freeze()
    buffers = []
    pickled = pickle.dumps(panel, 5, buffer_callback=buffers.append)
    assert len(pickled) < 2000
    assert sum(each.raw().nbytes for each in buffers) == panel.nbytes < 0.4 * values.size
    restored = pickle.loads(pickled, buffers=[bytes(each.raw()) for each in buffers])
    operand = np.ones((203, 4), "f4")
    np.testing.assert_array_equal(restored.multiply(operand), panel.multiply(operand))
