"""A saved model is never applied without one of its steps, or with another step's vector."""

import pickle

import pytest

import streampca
from streampca.model.storage import encoding
from streampca.preprocessing.base import StoredVector
from streampca.preprocessing.steps.poisson import Poisson
from tests.reference import make_counts

X = make_counts(60, 12) + 1


@pytest.mark.parametrize(
    ("options", "name"), [({"log1p": True}, "log1p"), ({"scale_by": "poisson"}, "scale_by poisson")]
)
def test_load_rejects_model_with_unknown_step(options, name, monkeypatch):
    model = streampca.fit(X, 2, **options)
    model.save("model.zarr")
    pickled = pickle.dumps(model)
    monkeypatch.setattr(encoding, "STEP_NAMES", encoding.STEP_NAMES - {name})
    for load in (lambda: streampca.load("model.zarr"), lambda: pickle.loads(pickled)):
        with pytest.raises(streampca.InputError, match=f"with {name}, .* upgrade streampca"):
            load()


def test_save_rejects_step_vector_named_like_model_array(monkeypatch):
    model = streampca.fit(X, 2, scale_by="poisson")
    vectors = {"std": StoredVector(model.std)}
    monkeypatch.setattr(Poisson, "get_stored_vectors", lambda _: vectors)
    with pytest.raises(TypeError, match="'std'"):
        model.save("model.zarr")
