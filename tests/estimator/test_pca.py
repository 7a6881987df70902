"""The estimator's parameters, attributes and methods, compared with scikit-learn's."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn import decomposition
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import (
    check_sample_weight_equivalence_on_dense_data,
    check_sample_weight_equivalence_on_sparse_data,
    parametrize_with_checks,
)
from sklearn.utils.validation import has_fit_parameter

import streampca
from streampca import PCA
from streampca.options import COMMAND_OPTIONS
from tests import stores
from tests.reference import make_factor_data

X = make_factor_data(120, 9)
ATTRIBUTES = (
    "components_",
    "explained_variance_",
    "explained_variance_ratio_",
    "singular_values_",
    "mean_",
    "noise_variance_",
    "n_components_",
    "n_features_in_",
)


def get_expected_failed_checks(estimator):
    if estimator.n_components is not None:
        return {}
    reason = "None keeps min(N, D) components, and repeating rows raises N"
    layouts = ("dense", "sparse")
    return {f"check_sample_weight_equivalence_on_{layout}_data": reason for layout in layouts}


@parametrize_with_checks(
    [PCA(), PCA(1, scale=True)], expected_failed_checks=get_expected_failed_checks
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("n_components", [None, 0, 3, 0.8, "mle"])
def test_attributes_and_methods_match_scikit_learn(n_components):
    pca, reference = (
        estimator_class(n_components, svd_solver="full", random_state=0).fit(X)
        for estimator_class in (PCA, decomposition.PCA)
    )
    for name in (*ATTRIBUTES, "n_samples_"):
        np.testing.assert_allclose(getattr(pca, name), getattr(reference, name), err_msg=name)
    for name in ("transform", "score_samples", "score"):
        np.testing.assert_allclose(getattr(pca, name)(X + 0.1), getattr(reference, name)(X + 0.1))
    np.testing.assert_allclose(pca.get_precision(), reference.get_precision())


def test_zero_components_match_scikit_learn():
    pca, reference = PCA(0).fit(X), decomposition.PCA(0).fit(X)
    for data in (scipy.sparse.csr_array(X), da.from_array(X, 50), stores.write_hdf5(X)):
        assert np.asarray(pca.transform(data)).shape == (120, 0)
        np.testing.assert_allclose(pca.score_samples(data), reference.score_samples(X))
    np.testing.assert_allclose(pca.inverse_transform(np.empty((1, 0))), [X.mean(axis=0)])


@pytest.mark.parametrize("seed", range(12))
def test_mle_count_matches_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    d = rng.integers(2, 25)
    x = rng.normal(size=(rng.integers(d + 2, 200), d)) * (1 + 4 * rng.random(d) ** 6)
    expected = decomposition.PCA("mle").fit(x).n_components_
    assert PCA("mle").fit(x).n_components_ == expected
    assert PCA("mle").partial_fit(x[:1]).partial_fit(x[1:]).n_components_ == expected
    assert PCA("mle").fit(x * 1e-12).n_components_ == expected


def test_mle_finds_rank_and_rejects_too_few_samples():
    assert PCA("mle").fit(np.hstack([X, X[:, :3] * 2])).n_components_ == 9
    with pytest.raises(ValueError, match="at least as many samples"):
        PCA("mle").fit(X[:5])


def test_compatibility_parameters_have_no_effect():
    tuned = PCA(3, n_oversamples=50, power_iteration_normalizer="QR", iterated_power=1)
    np.testing.assert_array_equal(tuned.fit_transform(X), PCA(3).fit_transform(X))
    assert has_fit_parameter(tuned, "sample_weight")


def test_weights_join_frame_by_label_and_array_by_position():
    counts = np.arange(120) % 4
    weights = pd.Series(counts, index=np.arange(120)[::-1])
    frame = pd.DataFrame(X).add_prefix("c")
    expected = decomposition.PCA(3).fit(X.repeat(counts, axis=0)).transform(X)
    np.testing.assert_allclose(PCA(3).fit_transform(X, None, weights), expected)
    shuffled = pd.Series(counts).sample(frac=1, random_state=0)
    np.testing.assert_allclose(PCA(3).fit_transform(frame, None, shuffled), expected)


def flip_signs(pca):
    pca.components_ = -pca.components_


def flip_component_in_place(pca):
    pca.components_[1] *= -1


def mix_components(pca):
    pca.components_ = np.array([[1, 2, 0], [0, 1, 0], [1, 1, 3]]) @ pca.components_


def keep_two_components(pca):
    pca.components_, pca.n_components_ = pca.components_[:2], 2
    pca.explained_variance_ = pca.explained_variance_[:2]


def zero_mean(pca):
    pca.mean_[:] = 0


def increase_variances(pca):
    pca.explained_variance_ += 0.5


def increase_noise_variance(pca):
    pca.noise_variance_ *= 1.5


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize(
    "edit",
    [
        flip_signs,
        flip_component_in_place,
        mix_components,
        keep_two_components,
        zero_mean,
        increase_variances,
        increase_noise_variance,
    ],
)
def test_attribute_edits_match_scikit_learn(edit, whiten, tmp_path):
    pca, reference = PCA(3, whiten=not whiten).fit(X), decomposition.PCA(3).fit(X)
    pca.transform(X)
    for estimator in (pca, reference):
        edit(estimator.set_params(whiten=whiten))
    pca, expected = pickle.loads(pickle.dumps(pca)), reference.transform(X)
    for data in (X, scipy.sparse.csr_array(X), da.from_array(X, 50), stores.write_hdf5(X)):
        np.testing.assert_allclose(pca.transform(data), expected, atol=1e-10)
    saved = streampca.load(pca.model_.save(tmp_path / "model.zarr"))
    np.testing.assert_allclose(saved.transform(X), expected, atol=1e-10)
    np.testing.assert_allclose(
        pca.inverse_transform(expected), reference.inverse_transform(expected)
    )
    assert len(pca.get_feature_names_out()) == expected.shape[1]
    reference.set_params(
        whiten=False
    )  # in scikit-learn, whitening changes the covariance of the data
    np.testing.assert_allclose(pca.get_covariance(), reference.get_covariance())
    np.testing.assert_allclose(pca.score_samples(X), reference.score_samples(X))


def test_edit_affects_float32_transform_but_not_earlier_lazy_result():
    x = make_factor_data(20000, 200).astype("f4")
    pca = PCA(20).fit(x)
    components, before, lazy = pca.components_, pca.transform(x), pca.transform(da.from_array(x))
    components *= -1
    np.testing.assert_allclose(pca.transform(x), -before, atol=1e-3)
    np.testing.assert_allclose(lazy, before, atol=1e-3)


def test_refit_discards_edits():
    pca, expected = PCA(3).fit(X[:40]), PCA(3).fit_transform(X)
    for refit in (lambda: pca.partial_fit(X[40:]), lambda: pca.fit(X)):
        flip_component_in_place(pca)
        zero_mean(pca)
        np.testing.assert_allclose(refit().transform(X), expected)


@pytest.mark.parametrize(
    ("name", "value"),
    [("components_", np.ones((3, 8))), ("mean_", np.full(9, np.nan)), ("explained_variance_", [1])],
)
def test_transform_error_names_invalid_attribute(name, value):
    pca = PCA(3).fit(X)
    setattr(pca, name, value)
    with pytest.raises(ValueError, match=name):
        pca.transform(X)


@pytest.mark.parametrize("n_components", [None, 11])
def test_whiten_gives_zero_scores_for_zero_variance(n_components):
    x = np.hstack([X, X[:, :3]])
    pca = PCA(n_components, whiten=True).fit(x)
    expected = decomposition.PCA(n_components, whiten=True, svd_solver="full").fit_transform(x)
    for data in (x, da.from_array(x, 50)):
        scores = pca.transform(data)
        assert scores.shape == expected.shape and not scores[:, 9:].any()
        np.testing.assert_allclose(abs(scores[:, :9]), abs(expected[:, :9]), atol=1e-9)
        np.testing.assert_allclose(pca.inverse_transform(scores), x, atol=1e-9)


def test_partial_fit_is_exact():
    stream, reference = PCA(3, batch_size=10), decomposition.PCA(3).fit(X)
    for block in np.split(X, [1, 2, 50]):
        stream = pickle.loads(pickle.dumps(stream.partial_fit(block)))
    for pca in (
        stream,
        PCA(3, updatable=True).fit(X[:40]).partial_fit(X[40:]),
        PCA(3).fit(X[:40]).partial_fit(X[40:]),
    ):
        for name in ATTRIBUTES:
            np.testing.assert_allclose(getattr(pca, name), getattr(reference, name))
        assert pca.n_samples_seen_ == 120
    assert stream.partial_fit(X, check_input=False).set_params(n_components=1).n_components_ == 3
    np.testing.assert_allclose(stream.var_, X.var(axis=0))


def test_weights_equal_repeated_rows():
    check_sample_weight_equivalence_on_dense_data("PCA", PCA(3))
    check_sample_weight_equivalence_on_sparse_data("PCA", PCA(3))


def test_partial_fit_after_large_fit_requires_updatable():
    wide = make_factor_data(30, 2000)
    with pytest.raises(ValueError, match="updatable"):
        PCA(2).fit(wide).partial_fit(wide)


def test_estimator_works_in_pipelines_and_on_lazy_inputs():
    frame = pd.DataFrame(X).add_prefix("c")
    scores = PCA(2).set_output(transform="pandas").fit_transform(frame)
    assert scores.columns.tolist() == ["pca0", "pca1"]
    search = GridSearchCV(make_pipeline(PCA(), LogisticRegression()), {"pca__n_components": [1, 4]})
    assert search.fit(frame, scores.pca1 > 0).best_params_ == {"pca__n_components": 4}
    np.testing.assert_allclose(PCA(2).fit_transform(stores.write_hdf5(X)), scores)
    lazy = PCA(2).fit_transform(da.from_array(X, 50))
    assert isinstance(lazy, da.Array)
    np.testing.assert_allclose(lazy, scores)
    np.testing.assert_allclose(PCA(2).fit(iter(np.split(X, 4))).transform(X), scores)


def test_unknown_parameter_raises_type_error():
    with pytest.raises(TypeError, match="unexpected keyword argument 'seed'"):
        PCA(seed=1)


def test_parameters_include_declared_options():
    assert set(COMMAND_OPTIONS["PCA"]) <= PCA().get_params().keys()
    assert clone(PCA(2, log1p=True)).get_params()["log1p"] is True
