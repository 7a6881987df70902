"""The int16 precision: its kernels, its precision check, and when a fit selects it."""

import platform
from dataclasses import replace

import numpy as np
import pytest

import streampca
from streampca.backends.integer import packing_kernels, product_kernels
from streampca.backends.integer.panel import IntegerPanel
from streampca.backends.integer.precision import INT16_PRECISION
from streampca.basics import COLUMNS, ROWS, BufferPool
from streampca.blocks.block import Block
from streampca.jit import ir_builder
from streampca.jit.instruction_sets import (
    AVX2,
    AVX512,
    INSTRUCTION_SETS,
    VNNI,
    detect_instruction_sets,
)
from streampca.solvers.plans import Strategy
from tests import stores
from tests.conftest import RUN_LONG_TESTS, force_large_job, run_python
from tests.hard_cases import HARD_CASES
from tests.reference import (
    assert_matches_svd,
    center_columns,
    compute_svd_variances,
    make_factor_data,
    preprocess,
)

SUPPORTED = detect_instruction_sets()
# AVX-512's wide tiles also run on AVX2, as two halves.
RUNNABLE = [*SUPPORTED, *([replace(AVX512, features=AVX2.features)] if SUPPORTED else [])]
requires_avx2 = pytest.mark.skipif(not RUNNABLE, reason="the int16 kernels need AVX2")
for_each_instruction_set = pytest.mark.parametrize(
    "instructions", RUNNABLE, ids=lambda each: f"{each.lane_count}-{each.features[-1]}"
)


def create_panel(x, instructions, is_transposed, weights=None, factor=None, start=0):
    """Return the panel of `x`, with the streamed axis as its rows, and the moments of `x`."""
    rows, columns = slice(start, start + len(x)), slice(0, x.shape[1])
    block = Block(x, COLUMNS if is_transposed else ROWS, rows, columns, weights)
    panel, moments = IntegerPanel.center_block(block, instructions, BufferPool())
    panel.scale(None, factor)
    return panel.transpose() if is_transposed else panel, moments


def compute_scatter(
    x, instructions=AVX2, *, is_transposed=False, weights=None, factor=None, start=0
):
    panel, moments = create_panel(x, instructions, is_transposed, weights, factor, start)
    out = np.zeros((panel.shape[1],) * 2, order="F")
    rounding = panel.add_scatter(out)
    return np.tril(out), moments, rounding and rounding.data_steps


@pytest.mark.skipif(platform.machine() != "x86_64", reason="LLVM may lack the target")
@pytest.mark.parametrize("instructions", INSTRUCTION_SETS, ids=lambda each: each.features[-1])
def test_kernels_compile_to_target_instruction_set(instructions):
    register = "zmm" if instructions.lane_count == 16 else "ymm"
    assembly = ir_builder.emit_assembly(
        product_kernels.generate_transposed_product_kernel(instructions), instructions
    )
    name = "vpdpwssd" if instructions is VNNI else "vpmaddwd"
    assert any(name in line and register in line for line in assembly.splitlines())
    assert instructions is not VNNI or "vpmaddwd" not in assembly
    layout = packing_kernels.MemoryLayout(np.dtype("f2"), is_column_major=True)
    for kernel in (
        product_kernels.generate_product_kernel(instructions),
        product_kernels.generate_row_norm_kernel(instructions),
        packing_kernels.generate_moments_kernel(instructions, layout),
        packing_kernels.generate_packing_kernel(instructions, layout, True),
    ):
        assert register in ir_builder.emit_assembly(kernel, instructions)


@for_each_instruction_set
@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "f2", "f4", "f8"])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("is_transposed", [False, True])
def test_scatter_error_is_within_reported_steps(instructions, dtype, order, is_transposed):
    rng = np.random.default_rng(0)
    for n, d in ((32, 32), (1203, 77), (45, 1030)):
        x = 60 + 15 * rng.standard_normal((n + 3, d + 2)).clip(-3, 3)
        x = np.asarray(x > 60 if dtype == "?" else x, dtype, order)[1:-2, 2:]
        weights, factor = rng.uniform(0.5, 2, n), rng.uniform(-2, 2, d)
        actual, moments, steps = compute_scatter(
            x, instructions, is_transposed=is_transposed, weights=weights, factor=factor
        )
        deviations = center_columns(x, weights) * np.sqrt(weights)[:, None]
        np.testing.assert_allclose(moments.squares, np.square(deviations).sum(axis=0), rtol=1e-12)
        a = (deviations * factor).T if is_transposed else deviations * factor
        error_scale = np.outer(steps, np.linalg.norm(a, axis=0))
        assert (np.abs(actual - np.tril(a.T @ a)) <= 2 * (error_scale + error_scale.T)).all()
        assert (steps < 4e-5 * np.linalg.norm(a, axis=0)).all()


@for_each_instruction_set
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("shape", [(32, 32), (1203, 1077), (45, 2048), (1024, 40)])
def test_thin_products_match_float64(instructions, is_transposed, shape):
    rng = np.random.default_rng(0)
    x = (60 + 15 * rng.standard_normal(shape)).astype("f4")
    weights, factor = rng.uniform(0.5, 2, shape[0]), rng.uniform(-2, 2, shape[1])
    a = center_columns(x, weights) * np.sqrt(weights)[:, None] * factor
    a = a.T if is_transposed else a
    panel, _ = create_panel(x, instructions, is_transposed, weights, factor)
    for count in (3, 32, 40):
        operand = np.asfortranarray(rng.standard_normal((a.shape[1], count)), "f4")
        product, out = panel.multiply(operand), np.ones((a.shape[1], count), order="F")
        panel.add_transposed_product(product, out)
        for actual, expected in ((product, a @ operand), (out - 1, a.T @ product)):
            # A full segment is rounded to 2e-4 of its RMS value. A short one is coarser.
            max_rms = 4 * 2e-4 * max(1, 512 / len(a)) ** 0.5 * np.sqrt(np.mean(expected**2))
            assert np.sqrt(np.mean((actual - expected) ** 2)) < max_rms
            assert np.abs(actual - expected).max() < 7 * max_rms


@requires_avx2
@pytest.mark.parametrize("unit", [1, 1e-12, 1e12])
def test_product_error_does_not_depend_on_the_unit(unit):
    rng = np.random.default_rng(0)
    x = (unit * rng.standard_normal((512, 512))).astype("f4")
    operand = (1e-4 * rng.standard_normal((512, 16))).astype("f4")
    operand[5] = 0.5
    expected = center_columns(x) @ operand
    actual = create_panel(x, AVX2, False)[0].multiply(operand)
    assert np.linalg.norm(actual - expected) < 4e-4 * np.linalg.norm(expected)


@requires_avx2
def test_fit_below_the_range_of_float32_falls_back_to_float64_directly():
    x = (1e-12 * make_factor_data(40_000, 32, offset=0)).astype("f4")
    with force_large_job(9000, 4500, integer=True):
        model = streampca.fit(x, 2, solver="covariance")
    assert (model.history.precision, model.passes) == ("float64", 2)
    assert_matches_svd(model, preprocess(x))


@for_each_instruction_set
def test_product_does_not_overflow_with_dominant_row(instructions):
    x = np.zeros((512, 1024), "f4")
    x[7], x[8] = 1, -1
    panel, _ = create_panel(x, instructions, False)
    np.testing.assert_allclose(panel.multiply(np.ones((1024, 32), "f4"))[7], 1024, rtol=2e-3)


@for_each_instruction_set
@pytest.mark.parametrize("dtype", ["?", "i1", "u1"])
def test_scatter_of_8_bit_values_is_exact(instructions, dtype):
    x = np.random.default_rng(0).integers(0, 2 if dtype == "?" else 256, (2051, 50)).astype(dtype)
    actual, _, steps = compute_scatter(x, instructions)
    assert steps is None
    np.testing.assert_allclose(
        actual, np.tril(center_columns(x).T @ center_columns(x)), rtol=1e-12, atol=1e-7
    )


@for_each_instruction_set
def test_scatter_handles_extreme_magnitudes_and_constants(instructions):
    signs = np.resize([1.0, -1.0], 512)
    spike = np.append([1.0, -1.0], np.zeros(510))
    columns = [signs, -signs, spike, 1e-25 * signs, 1e18 * signs, np.full(512, 0.1)]
    x = np.tile(np.stack(columns, axis=1), 6).astype("f4")
    expected = np.tril(center_columns(x).T @ center_columns(x))
    norms = np.sqrt(expected.diagonal())
    assert (
        np.abs(compute_scatter(x, instructions)[0] - expected) <= 2e-4 * np.outer(norms, norms)
    ).all()


@requires_avx2
def test_rounding_is_unbiased_for_repeated_segments():
    x = np.tile((np.random.default_rng(0).random((512, 16)) < 0.3) * np.float32(1.7), (8, 1))
    exact = np.square(center_columns(x)).sum(axis=0)
    errors = np.array(
        [compute_scatter(x, start=4096 * i)[0].diagonal() / exact - 1 for i in range(200)]
    )
    predicted_std = 2 * compute_scatter(x)[2] / np.sqrt(6 * exact)
    assert (errors.std(axis=0) < 1.5 * predicted_std).all()
    assert (np.abs(errors.mean(axis=0)) < 0.5 * predicted_std).all()


def index_rows(z):
    return np.arange(len(z))[:, None]


# Transforms of smooth data z. At this size, the precision check may reject those after "steep".
ADVERSARIAL_CASES = {
    "offset": lambda z, rng: z + 290,
    "drift": lambda z, rng: z + 3 * index_rows(z) / len(z) * rng.standard_normal(z.shape[1]),
    "binary": lambda z, rng: (z > 0.1) * 1.7,
    "constant columns": lambda z, rng: z * (rng.random(z.shape[1]) < 0.5) + 7,
    "copied columns": lambda z, rng: z[:, np.arange(z.shape[1]) % 24].round(1),
    "steep": lambda z, rng: z @ np.linalg.matrix_power(np.cov(z.T), 2),
    "mixed units": lambda z, rng: z * 10 ** rng.uniform(-3, 3, z.shape[1]),
    "one-hot": lambda z, rng: np.eye(z.shape[1])[rng.zipf(1.3, len(z)) % z.shape[1]],
    "heavy tails": lambda z, rng: z * rng.standard_t(2.5, (len(z), 1)),
    "heavy entries": lambda z, rng: z + 0.1 * rng.standard_t(2, z.shape),
    "burst": lambda z, rng: z * np.where(index_rows(z) < len(z) / 100, 30, 1),
    "outlier": lambda z, rng: z + 300 * (index_rows(z) == len(z) // 3),
}
MAY_FALL_BACK = list(ADVERSARIAL_CASES)[list(ADVERSARIAL_CASES).index("steep") + 1 :]


@requires_avx2
@pytest.mark.parametrize("case", ADVERSARIAL_CASES)
@pytest.mark.parametrize("solver", ["covariance", "gram"])
def test_exact_solvers_are_accurate_on_adversarial_data(case, solver):
    precisions = set()
    for seed in range(10 if RUN_LONG_TESTS else 1):
        z = make_factor_data(40_000, 32, seed=seed, offset=0)
        x = ADVERSARIAL_CASES[case](z, np.random.default_rng(seed)).astype("f4")
        x = x if solver == "covariance" else np.ascontiguousarray(x.T)
        for count, options in ((1, {}), (6, {"scale": True}), (15, {})):
            with force_large_job(9000, 4500, integer=True):
                model = streampca.fit(x, count, solver=solver, **options)
            assert_matches_svd(model, preprocess(x, **options))
            precisions.add(model.history.precision)
    assert "int16" in precisions or case in MAY_FALL_BACK


@requires_avx2
@pytest.mark.parametrize("case", ADVERSARIAL_CASES if RUN_LONG_TESTS else ["drift", "heavy tails"])
@pytest.mark.parametrize("is_wide", [False, True])
def test_randomized_solver_is_accurate_on_adversarial_data(case, is_wide):
    precisions = set()
    for seed in range(2 if RUN_LONG_TESTS else 1):
        z = make_factor_data(90_000, 160, seed=seed, offset=0)
        x = ADVERSARIAL_CASES[case](z, np.random.default_rng(seed)).astype("f4")
        x = np.ascontiguousarray(x.T) if is_wide else x
        for count, options in ((1, {}), (6, {"scale": True})):
            with force_large_job(9000, 4500, [Strategy("randomized", int(is_wide))], integer=True):
                model = streampca.fit(x, count, solver="randomized", **options)
            assert_matches_svd(model, preprocess(x, **options))
            precisions.add(model.history.precision)
    assert "int16" in precisions or case in MAY_FALL_BACK


@requires_avx2
@pytest.mark.parametrize("solver", ["covariance", "gram", "randomized"])
@pytest.mark.parametrize("case", HARD_CASES)
def test_fit_is_accurate_on_hard_cases(solver, case):
    with force_large_job(53, 53, integer=True):
        assert_matches_svd(
            streampca.fit(HARD_CASES[case], 8, solver=solver), preprocess(HARD_CASES[case])
        )


@requires_avx2
@pytest.mark.parametrize(("decay", "count"), [(1, "all"), (2, 12)])
def test_fit_keeps_int16_for_all_components_and_steep_spectra(decay, count):
    x = make_factor_data(400_000, 32, np.arange(1.0, 33) ** -decay, noise=0).astype("f4")
    with force_large_job(50_000, 10_000, integer=True):
        model = streampca.fit(x, count)
    assert (model.history.precision, model.passes) == ("int16", 1)
    assert_matches_svd(model, preprocess(x))


@requires_avx2
def test_fit_of_8_bit_values_is_exact():
    x = 128 + 100 * make_factor_data(3000, 64, [1.0], noise=0.004, offset=0)
    x = x.clip(0, 255).astype("u1")
    with force_large_job(700, 700, integer=True):
        model = streampca.fit(x, "all", solver="covariance")
        assert model.history.precision == "int16" and model.evaluate(x).within_tol
        scores = model.transform(x)
    np.testing.assert_allclose(
        model.explained_variance, compute_svd_variances(preprocess(x)), rtol=1e-9
    )
    np.testing.assert_allclose(scores, preprocess(x) @ model.components.T, rtol=2e-7, atol=1e-9)


@requires_avx2
def test_fit_is_reproducible_and_scores_use_unrounded_values():
    path = stores.write_hdf5(x := make_factor_data(60_000, 50).astype("f4"))
    with force_large_job(7000, 3500, integer=True):
        model, repeated_model = (
            streampca.fit(path, 4, solver="covariance", threads=2) for _ in range(2)
        )
        scores, evaluation = model.transform(x), model.evaluate(path)
    assert model.history.precision == "int16"
    assert evaluation.within_tol and evaluation.identity_gap < 1e-6
    np.testing.assert_array_equal(model.components, repeated_model.components)
    np.testing.assert_allclose(scores, preprocess(x) @ model.components.T, atol=3e-6)


@requires_avx2
def test_fit_detects_and_fills_missing_values():
    x = make_factor_data(60_000, 40).astype("f4")
    x[12_345, 7] = np.nan
    with force_large_job(7000, 7000, integer=True):
        with pytest.raises(streampca.InputError, match="row 12345, column 7"):
            streampca.fit(x, 3, solver="covariance")
        model = streampca.fit(x, 3, solver="covariance", missing="mean")
    assert model.history.precision == "int16"
    assert_matches_svd(
        model, preprocess(np.where(np.isnan(x), np.nanmean(x, axis=0, dtype=float), x))
    )


def test_small_fit_imports_no_compiler():
    program = """
import sys, numpy, streampca
streampca.fit(numpy.random.default_rng(0).random((20_000, 200), "f4"), 5)
print([name for name in sys.modules if name.startswith(("llvmlite", "numba"))])
"""
    assert run_python(program).strip() == "[]"


@requires_avx2
def test_randomized_fit_keeps_int16_and_is_reproducible():
    path = stores.write_hdf5(x := make_factor_data(90_000, 160).astype("f4"))
    with force_large_job(9000, 4500, integer=True):
        model, repeated_model = (
            streampca.fit(path, 2, solver="randomized", threads=2) for _ in range(2)
        )
    assert model.history.precision == "int16" and model.evaluate(path).within_tol
    np.testing.assert_array_equal(model.components, repeated_model.components)
    assert_matches_svd(model, preprocess(x))


@requires_avx2
@pytest.mark.parametrize(("row_count", "segment_length"), [(16_000, 256), (11_000, 128)])
def test_randomized_fit_of_fewer_rows_keeps_int16_in_short_segments(
    row_count, segment_length, tune
):
    tune(min_integer_flops=0, forced_strategies=(Strategy("randomized", ROWS),))
    precision = INT16_PRECISION.select_for_iteration((row_count, 3500), COLUMNS)
    assert precision.segment_length == segment_length
    x = make_factor_data(row_count, 3500, 1 / np.arange(1, 30), noise=0.01).astype("f4")
    model = streampca.fit(x, 3, solver="randomized")
    assert model.history.precision == "int16"
    centered = center_columns(x)
    images = centered.T @ (centered @ model.components.T) / (row_count - 1)
    quotients = np.einsum("ij,ji->i", model.components, images)
    np.testing.assert_allclose(model.explained_variance, quotients, rtol=1e-5)
    residuals = np.linalg.norm(images - model.components.T * quotients, axis=0)
    assert (residuals < 1e-3 * quotients).all()


@requires_avx2
def test_subsample_rejects_int16_before_a_full_pass():
    rng = np.random.default_rng(0)
    x = (make_factor_data(90_000, 160, offset=0) * rng.standard_t(2.5, (90_000, 1))).astype("f4")
    fits = []
    for integer in (True, False):
        with force_large_job(700, 700, integer=integer):
            fits.append(streampca.fit(x, 2, solver="randomized"))
    assert fits[0].history.precision == "float32"
    assert fits[0].passes < fits[1].passes + 0.5


@requires_avx2
@pytest.mark.parametrize("solver", ["covariance", "randomized"])
@pytest.mark.parametrize("count", [1, 10])
def test_fit_is_accurate_for_many_tied_eigenvalues(solver, count):
    z = center_columns(np.random.default_rng(0).standard_normal((60_000, 200)))
    x = (z @ np.linalg.inv(np.linalg.cholesky(np.cov(z.T))).T).astype("f4")
    with force_large_job(20_000, 5000, integer=True):
        model = streampca.fit(x, count, solver=solver)
    np.testing.assert_allclose(model.explained_variance, 1, rtol=1e-5)


@requires_avx2
def test_unrounded_gram_matrix_gives_accurate_components():
    x = make_factor_data(5, 4, [1, 1e-2, 1e-4, 1e-6], noise=0, offset=0).astype("f4")
    with force_large_job(9, 5, integer=True):
        assert_matches_svd(streampca.fit(x, 4, solver="gram"), preprocess(x))
