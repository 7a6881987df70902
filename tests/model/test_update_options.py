"""An update chooses and weights its samples as the fit did, or raises OptionError."""

import numpy as np
import pandas as pd
import pytest

import streampca
from streampca.model.evaluating.evaluation import allows_float32
from tests.reference import make_factor_data, preprocess

VALUES = make_factor_data(60, 4)
WEIGHTS = np.random.default_rng(0).integers(1, 9, 60)
TABLE = pd.DataFrame(VALUES, columns=list("wxyz")).assign(weight=WEIGHTS, keep=WEIGHTS > 3)


def assert_variances(model, weights):
    expected = np.linalg.eigvalsh(np.cov(VALUES.T, fweights=weights))[::-1][:2]
    np.testing.assert_allclose(model.explained_variance, expected)


def fit_first_half(table=TABLE, **options):
    table[:30].to_csv("first.csv", index=False)
    table[30:].to_csv("second.csv", index=False)
    return streampca.fit("first.csv", 2, updatable=True, **options)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"sample_weight": "weight", "select_features": list("wxyz")}, WEIGHTS),
        ({"sample_weight": "weight", "select_samples": "keep"}, WEIGHTS * (WEIGHTS > 3)),
        ({"select": {"weight": "4:"}, "select_features": list("wxyz")}, 1 * (WEIGHTS > 3)),
    ],
)
def test_update_reapplies_named_vectors(options, weights, shell):
    model = fit_first_half(**options)
    assert_variances(model.update("second.csv"), weights)
    assert_variances(model.update(["first.csv", "second.csv"]), weights)
    flags = [
        f"--{name.replace('_', '-')}={text}"
        for name, value in options.items()
        for text in ["weight=4:" if name == "select" else ",".join(np.atleast_1d(value))]
    ]
    shell("fit", "first.csv", "-k", 2, "--updatable", "--no-plots", "--out", "run", *flags)
    shell("update", "run", "second.csv", "--no-plots")
    assert_variances(streampca.load("run"), weights)


@pytest.mark.parametrize("reference", [WEIGHTS[:30], "weights.npy"])
def test_update_requires_weights_that_were_outside_the_data(reference):
    np.save("weights.npy", WEIGHTS[:30])
    model = streampca.fit(VALUES[:30], 2, updatable=True, sample_weight=reference)
    with pytest.raises(streampca.OptionError, match="Give sample_weight for the new samples"):
        model.update(VALUES[30:])
    assert_variances(model.update(VALUES[30:], sample_weight=WEIGHTS[30:]), WEIGHTS)
    assert_variances(model.update(streampca.open(VALUES[30:], sample_weight=WEIGHTS[30:])), WEIGHTS)


def test_update_rejects_data_without_the_named_vector():
    model = fit_first_half(TABLE.drop(columns="keep"), sample_weight="weight")
    with pytest.raises(streampca.OptionError, match="cannot be reapplied"):
        model.update(TABLE[30:][list("wxyz")])


def test_update_does_not_reapply_positions():
    model = streampca.fit(
        VALUES[:30], 2, updatable=True, select_samples="10:", select="sample=0:20"
    )
    assert model.update(VALUES[30:]).n_samples == 40


def test_override_applies_to_one_update_only():
    model = fit_first_half(select_samples="keep", select_features=list("wxyz"))
    TABLE[30:40].to_csv("middle.csv", index=False)
    TABLE[40:].to_csv("last.csv", index=False)
    model = model.update("middle.csv", select_samples=":").update("last.csv")
    assert_variances(model, 1 * (TABLE.keep | TABLE.index.isin(range(30, 40))))


def test_accumulator_model_reapplies_the_vectors_of_its_handle():
    fit_first_half(TABLE.drop(columns="weight"))
    handle = streampca.open("first.csv", select_samples="keep")
    model = streampca.Accumulator().update(handle).finish(2, updatable=True)
    assert_variances(model.update("second.csv"), 1 * (WEIGHTS > 3))


def test_update_requires_a_mask_that_was_labeled():
    values = TABLE[list("wxyz")]
    model = streampca.fit(values[:30], 2, updatable=True, select_samples=TABLE.keep)
    with pytest.raises(streampca.OptionError, match="Give select_samples for the new samples"):
        model.update(values[30:])
    assert_variances(model.update(values[30:], select_samples=TABLE.keep), 1 * (WEIGHTS > 3))


@pytest.mark.parametrize(
    ("tol", "feature_scale", "is_float32"), [(1e-3, 0, True), (1e-9, 0, False), (1e-3, 1e4, False)]
)
def test_updatable_model_is_applied_in_float32_if_that_resolves_it(
    tol, feature_scale, is_float32, tune
):
    tune(min_float32_flops=0)
    common_factor = np.random.default_rng(0).normal(size=(500, 1))
    x = (make_factor_data(500, 40) + feature_scale * common_factor).astype("f4")
    model = streampca.fit(x, 3, updatable=True, tol=tol)
    expected = preprocess(x) @ model.components.T
    scores = np.load(model.transform(x, out="scores.npy"))
    assert allows_float32(model) == is_float32
    assert (abs(scores - expected).max(axis=0) < 1e-5 * expected.std(axis=0)).all()
    assert model.evaluate(x).within_tol
