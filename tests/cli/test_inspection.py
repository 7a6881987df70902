"""The inspect command."""

import json
import shlex

import h5py

import streampca
from tests.reference import make_factor_data

X = make_factor_data(120, 12)


def test_inspect_prints_runnable_fit_commands(shell):
    with h5py.File(name := "it's $(here).h5", "w") as file:
        file.update({"a b": X, "movie": X.reshape(120, 3, 4)})
    assert "120×3×4" in shell("inspect", name).out
    choices = json.loads(shell("inspect", name, "-k", 2, "--json").out)["choices"]
    assert [choice["plan"]["n_samples"] for choice in choices] == [120, 120, 360, 4, 12, 3]
    for choice in choices[:2]:
        shell(*shlex.split(choice["command"])[1:], "--overwrite")
    assert streampca.load("run").feature_shape == (3, 4)
