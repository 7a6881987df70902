"""The pickles and models of earlier releases load, and keep their results.

models/release-VERSION.pickle is the result of `create_pickles()` under that release.
"""

import copy
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import streampca
from tests.conftest import run_python
from tests.model.pickle_cases import CASES, MODEL_DIRECTORY, compute_outputs, load_fixture
from tests.reference import assert_matches_svd, preprocess

PICKLES = {version: MODEL_DIRECTORY / f"release-{version}.pickle" for version in ("0.1.0", "0.2.0")}
X = 1 + np.arange(300.0).reshape(60, 5) ** 2 % 17
FRAME = pd.DataFrame(X, columns=list("abcde"))
STEPS = {"normalize_total": 10, "log1p": True}
RELEASES = ("0.1.0", "0.2.0")
READINGS_ARCHIVE = MODEL_DIRECTORY / "readings-0.2.0.zip"
READING_CASES = {
    "means.nc": {"center_by": "time.month"},
    "curvilinear.nc": {"feature_multiplier": "sqrt-coslat"},
    "x.bed": {"scale_by": "binomial", "missing": "mean"},
    "scene.tif": {"sample_axes": "image,y,x"},
    "cells.h5ad": {"highly_variable": 50},
}


def create_pickles():
    """Return a separate pickle of each object, fitted on the first 40 samples."""
    instances = {
        "model": streampca.fit(FRAME[:40], 3, updatable=True, **STEPS),
        "clipped": streampca.fit(X[:40], 3, scale=True, clip=1.2, whiten=True),
        "accumulator": streampca.Accumulator(**STEPS).update(X[:20]).update(X[20:40]),
        "estimator": streampca.PCA(3, **STEPS).fit(FRAME[:40]),
        "incremental": streampca.PCA(3, **STEPS).partial_fit(X[:40]),
    }
    return {name: pickle.dumps(value, 4) for name, value in instances.items()}


@pytest.fixture(params=[*PICKLES, "current"])
def unpickled(request):
    path = PICKLES.get(request.param)
    pickles = pickle.loads(path.read_bytes()) if path else create_pickles()
    return {name: pickle.loads(value) for name, value in pickles.items()}


def test_unpickled_model_transforms_updates_and_saves(unpickled):
    model, first_samples = unpickled["model"], preprocess(X[:40], **STEPS)
    assert_matches_svd(model, first_samples)
    np.testing.assert_allclose(
        model.transform(FRAME[:40]), first_samples @ model.components.T, atol=1e-12
    )
    assert model.evaluate(FRAME).n_samples == 60
    assert not copy.deepcopy(model).components.flags.writeable
    model.save("model.zarr")
    for each in (model, streampca.load("model.zarr")):
        assert list(each.feature_names) == list("abcde")
        assert_matches_svd(each.update(FRAME[40:]), preprocess(X, **STEPS))
    clipped = unpickled["clipped"]
    assert_matches_svd(clipped, preprocess(X[:40], scale=True, clip=1.2))
    np.testing.assert_allclose(clipped.transform(X[:40]).std(axis=0, ddof=1), 1)


def test_unpickled_stream_accepts_more_samples(unpickled):
    assert_matches_svd(unpickled["incremental"].model_, preprocess(X[:40], **STEPS))
    expected = preprocess(X, **STEPS)
    assert_matches_svd(unpickled["accumulator"].update(X[40:]).finish(3), expected)
    assert_matches_svd(unpickled["incremental"].partial_fit(X[40:]).model_, expected)


def test_unpickled_estimator_transforms_and_refits(unpickled):
    pca = unpickled["estimator"]
    expected = preprocess(X[:40], **STEPS) @ pca.components_.T
    np.testing.assert_allclose(pca.transform(FRAME[:40]), expected, atol=1e-12)
    assert "log1p=True" in repr(pca)
    assert_matches_svd(pca.fit(FRAME).model_, preprocess(X, **STEPS))


@pytest.mark.parametrize("name", ["model", "accumulator", "estimator"])
@pytest.mark.parametrize("path", PICKLES.values(), ids=PICKLES)
def test_pickle_loads_before_streampca_is_imported(name, path):
    program = f"import pickle; pickle.loads(pickle.load(open({str(path)!r}, 'rb'))[{name!r}])"
    run_python(program)


@pytest.mark.filterwarnings("ignore::streampca.StreamPCAWarning")
@pytest.mark.parametrize("release", RELEASES)
def test_released_pickles_give_released_outputs(release):
    fixture = load_fixture(release)
    for case in fixture.keys() & CASES:
        data, expected = fixture[case]
        actual = compute_outputs(case, pickle.loads(data))
        np.testing.assert_allclose(actual, expected, atol=1e-9, err_msg=case)


@pytest.mark.parametrize("release", RELEASES)
def test_released_evaluation_keeps_its_measurements(release):
    data, expected_pve = load_fixture(release)["evaluation"]
    evaluation = pickle.loads(data)
    assert isinstance(evaluation, streampca.Evaluation)
    assert evaluation.summary()["pve"] == expected_pve
    assert evaluation.views.series is None


@pytest.mark.parametrize("path", READING_CASES)
def test_released_model_gives_released_scores(path):
    """The archive has inputs that are now read differently, with 0.2.0's models and scores."""
    shutil.unpack_archive(READINGS_ARCHIVE)
    unpickled = pickle.loads(Path(f"{path}.pickle").read_bytes())
    saved_again = streampca.load(unpickled.save("saved_again.zarr"))
    expected = np.load(f"{path}.scores.npy")
    for model in (streampca.load(f"{path}.zarr"), unpickled, saved_again):
        for data in (
            path,
            streampca.open(path, sample_axes=READING_CASES[path].get("sample_axes")),
        ):
            actual = model.transform(data)
            np.testing.assert_allclose(actual, expected, atol=1e-5 * abs(expected).max())


def test_released_positional_select_on_geotiff_gives_released_scores():
    """The release read no GeoTIFF coordinates, so its `select x=2:7` counted pixels."""
    shutil.unpack_archive(READINGS_ARCHIVE.with_name("positional-select-0.2.0.zip"))
    loaded, expected = streampca.load("model.zarr"), np.load("scores.npy")
    saved_again = streampca.load(loaded.save("saved_again.zarr"))
    for model in (loaded, pickle.loads(pickle.dumps(loaded)), saved_again):
        actual = model.transform("scene.tif")
        np.testing.assert_allclose(actual, expected, atol=1e-5 * abs(expected).max())
