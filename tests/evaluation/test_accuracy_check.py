"""The accuracy check fails an inaccurate model, and applies only to the fitted samples."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import streampca
from streampca.covariance import solver
from tests import stores
from tests.reference import make_factor_data

X = make_factor_data(300, 20)


def scale_variances(model, factor, start=0):
    variances = model.explained_variance.copy()
    variances[start:] *= factor
    return replace(model, projection=replace(model.projection, variances=variances))


@pytest.mark.parametrize("factor", [1.005, 1.05, 0.5, 100])
@pytest.mark.parametrize(
    "make_input", [np.array, scipy.sparse.csr_array, pd.DataFrame, da.from_array, stores.write_hdf5]
)
def test_check_fails_for_perturbed_variances(make_input, factor):
    model = streampca.fit(data := make_input(X), 3)
    assert model.evaluate(data).within_tol is True
    perturbed = streampca.load(scale_variances(model, factor).save("m.zarr"))
    assert perturbed.evaluate(data).within_tol is False


def test_check_fails_for_small_eigenpairs_beside_a_large_feature():
    x = X * np.r_[1e15, np.ones(19)]
    assert scale_variances(streampca.fit(x, 4), 1.05, start=1).evaluate(x).within_tol is False


def test_check_is_skipped_for_other_samples():
    model = streampca.fit(stores.write_npy(X), 3, select_samples="0:150")
    assert model.evaluate("x.npy", select_samples="150:300").within_tol is None
    weighted = {"select_samples": "0:150", "sample_weight": np.arange(1, 301)}
    assert model.evaluate("x.npy", **weighted).within_tol is None
    assert streampca.fit(X, 3).evaluate(X * 1.003).within_tol is None
    shutil.copy("x.npy", "copy.npy")
    assert model.evaluate("copy.npy", select_samples="0:150").within_tol is True


def test_check_is_skipped_for_a_large_array_with_one_changed_value():
    x = make_factor_data(60_000, 9)
    model, edited = streampca.fit(x, 3), x.copy()
    edited[1, 1] = 1e3
    assert model.evaluate(edited).within_tol is None
    assert scale_variances(model, 1.05).evaluate(x.copy()).within_tol is False


def test_check_applies_to_copied_inputs_and_format_1_models():
    perturbed = scale_variances(streampca.fit(stores.write_npy(X), 3), 1.05)
    Path("copy").mkdir()
    assert perturbed.evaluate(shutil.copy("x.npy", "copy")).within_tol is False
    format_1_model = replace(perturbed, history=replace(perturbed.history, samples_identity=None))
    assert format_1_model.evaluate("x.npy").within_tol is False
    assert format_1_model.evaluate(stores.write_npy(X * 2)).within_tol is None


def test_check_of_an_updated_model_applies_to_its_files_in_any_order():
    np.save("a.npy", X[:100])
    np.save("b.npy", X[100:])
    perturbed = scale_variances(streampca.fit("a.npy", 3, updatable=True).update("?.npy"), 1.05)
    assert perturbed.evaluate(["b.npy", "a.npy"]).within_tol is False
    assert perturbed.evaluate("b.npy").within_tol is None


def test_commands_exit_with_status_1_if_the_check_fails(shell, monkeypatch):
    decompose = solver.decompose_covariance

    def decompose_inaccurately(matrix, request):
        spectrum = decompose(matrix, request)
        return replace(spectrum, values=spectrum.values * [1, 0.95, 1])

    # No input makes a correct solver fail the check, so the error has to be injected.
    monkeypatch.setattr(solver, "decompose_covariance", decompose_inaccurately)
    fit = shell("fit", stores.write_npy(X), "-k", 3, "--out", "run", status=1)
    assert "FAILED" in fit.out and "first for PC2" in fit.err
    evaluation = shell("evaluate", "run", "x.npy", "--json", status=1)
    assert json.loads(evaluation.out)["evaluation"]["within_tol"] is False
    Path("jobs.yaml").write_text(
        "jobs:\n- {name: a, input: x.npy, n_components: 3, out: r}\n"
        "- {name: b, command: transform, model: r, input: x.npy, out: s.npy}"
    )
    for _ in range(2):  # the second run reuses the first's result
        assert "accuracy check failed" in shell("run", "jobs.yaml", status=1).err
    assert not Path("s.npy").exists()
