"""The objects whose pickles are stored in tests/models, and the outputs that each must give.

`python tests/model/pickle_cases.py NAME` writes tests/models/pickles-NAME.gz with the streampca
that is on PYTHONPATH. It omits the cases that this release does not support.
"""

import contextlib
import gzip
import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse
import xarray as xr

import streampca

MODEL_DIRECTORY = Path(__file__).parent.parent / "models"
X = 1 + np.arange(360.0).reshape(60, 6) ** 2 % 37 // np.arange(1, 7)
MISSING = np.where(np.arange(360).reshape(60, 6) % 42 == 2, np.nan, X)
FRAME = pd.DataFrame(X, columns=list("abcdeé"))
FIELD = xr.DataArray(
    X.reshape(60, 2, 3),
    {
        "time": xr.date_range("2000-01", periods=60, freq="MS", calendar="360_day"),
        "lat": ("lat", [10.0, 40.0], {"units": "degrees_north"}),
        "lon": [1, 2, 3],
    },
)
SELECTION = {"select_features": np.arange(6) > 0, "feature_multiplier": np.arange(6.0)}
COUNT_STEPS = {"normalize_total": 10, "log1p": True}
MODELS = {
    "sparse": (scipy.sparse.csr_matrix(X), {"center": False}),
    "clip": (X, {"scale": True, "clip": 1.2, "whiten": True}),
    "normalize_l2": (X, {"normalize_l2": True}),
    "poisson": (X, {"scale_by": "poisson"}),
    "fill": (MISSING, {"missing": "mean", "clip": 9}),
    "effects": (FIELD, {"center_by": "time.month", "regress_out": "time"}),
    "weights": (X, {"sample_weight": 0.1 + X[:, 0] / 7, "updatable": True, **SELECTION}),
    "labels": (FRAME, {"updatable": True, **COUNT_STEPS}),
    "dates": (pd.DataFrame(X, columns=pd.date_range("2000", periods=6)), {}),
    "calendar": (FIELD, {"sample_axes": "lat,lon"}),
    "variables": (xr.Dataset({"u": FIELD, "v": FIELD[:, :1] ** 2}), {"dataset": "u,v"}),
    "tables": (
        xr.Dataset({"u": xr.DataArray(FRAME), "v": xr.DataArray(FRAME**2)}),
        {"dataset": "u,v"},
    ),
    "sketch": (X, {"sketch": 4}),
}
ACCUMULATORS = {
    "empty": (X, COUNT_STEPS),
    "buffered": (X, {"scale": True, **SELECTION}),
    "sparse": (scipy.sparse.csr_matrix(X), COUNT_STEPS),
    "labels": (FRAME, {}),
    "sketch": (X, {"sketch": 4}),
}
CASES = [
    *(f"model {name}" for name in MODELS),
    *(f"accumulator {name}" for name in ACCUMULATORS),
    *(f"estimator {name}" for name in ("unfitted", "fit", "edited", "partial_fit")),
]


def create_object(case):
    kind, name = case.split()
    if kind == "model":
        data, options = MODELS[name]
        return streampca.fit(data, 3, **options).truncate(2)
    if kind == "accumulator":
        data, options = ACCUMULATORS[name]
        accumulator = streampca.Accumulator(**options)
        return accumulator if name == "empty" else accumulator.update(data[:20]).update(data[20:40])
    estimator = streampca.PCA(2, whiten=True, log1p=True)
    if name == "partial_fit":
        estimator.partial_fit(FRAME[:20]).partial_fit(FRAME[20:40])
    elif name != "unfitted":
        estimator.fit(FRAME[:40])
    if name == "edited":
        estimator.components_ *= -1
    return estimator


def compute_outputs(case, instance):
    """Return the scores of `instance`, before and after any new samples that it accepts."""
    kind, name = case.split()
    if kind == "model":
        data, options = MODELS[name]
        models = [instance]
        if options.get("updatable"):
            models.append(instance.update(data[:9], sample_weight=np.ones(9)))
        return [np.asarray(model.transform(data)) for model in models]
    if kind == "accumulator":
        data, _ = ACCUMULATORS[name]
        return [np.asarray(instance.update(data[40:]).finish(2).transform(data))]
    scores = [] if name == "unfitted" else [instance.transform(FRAME)]
    return [*scores, instance.partial_fit(FRAME[40:]).transform(FRAME)]


def create_evaluations():
    """Return an evaluation with each kind of score plot."""
    cube = xr.DataArray(X.reshape(10, 6, 6), {"y": np.arange(10.0)}, ("y", "x", "band"))
    return {
        "series": streampca.fit(FIELD, 2).evaluate(FIELD),
        "scan": streampca.fit(cube, 2, sample_axes="y,x").evaluate(cube),
        "scatters": streampca.fit(X, 2).evaluate(X, color_by=np.arange(60) % 3),
    }


def load_fixture(name):
    """Return the pickle and the expected outputs of each case of the fixture `name`."""
    return pickle.loads(gzip.decompress((MODEL_DIRECTORY / f"pickles-{name}.gz").read_bytes()))


if __name__ == "__main__":
    fixture = {}
    for case in CASES:
        with contextlib.suppress(streampca.StreamPCAError, AttributeError):
            instance = create_object(case)
            fixture[case] = pickle.dumps(instance, 4), compute_outputs(case, instance)
    evaluation = streampca.fit(FIELD, 2).evaluate(FIELD)
    fixture["evaluation"] = pickle.dumps(evaluation, 4), evaluation.pve
    if sys.argv[1].startswith("format"):  # a released evaluation loses its score plots
        fixture["score plots"] = pickle.dumps(create_evaluations(), 4)
    path = MODEL_DIRECTORY / f"pickles-{sys.argv[1]}.gz"
    path.write_bytes(gzip.compress(pickle.dumps(fixture, 4), mtime=0))
    print("Omitted:", [case for case in CASES if case not in fixture])
