"""A pickle contains the model format, and names no internal class."""

import copy
import pickle
import pickletools
from dataclasses import asdict

import numpy as np
import pytest

import streampca
from tests.conftest import run_python
from tests.model import subclass_cases
from tests.model.pickle_cases import (
    CASES,
    X,
    compute_outputs,
    create_evaluations,
    create_object,
    load_fixture,
)

pytestmark = pytest.mark.filterwarnings("ignore::streampca.StreamPCAWarning")


class NamedAccumulator(streampca.Accumulator):
    def __init__(self, name):
        super().__init__()
        self.name = name


def list_globals(instance):
    """Return "module name" for each global. Protocol 3 has both in the opcode's argument."""
    operations = pickletools.genops(pickle.dumps(instance, 3))
    return {argument for opcode, argument, _ in operations if "GLOBAL" in opcode.name}


@pytest.mark.parametrize("case", CASES)
def test_pickle_names_only_create_instance_and_numpy(case):
    names = list_globals(create_object(case))
    assert {name for name in names if not name.startswith("numpy")} == {"streampca create_instance"}


@pytest.mark.parametrize("case", CASES)
def test_round_trip_gives_identical_outputs(case):
    original = create_object(case)
    copies = [pickle.loads(pickle.dumps(original, protocol)) for protocol in (0, 5)]
    copies.append(copy.deepcopy(original))
    assert {repr(each) for each in copies} == {repr(original)}
    expected = compute_outputs(case, original)
    for each in copies:
        np.testing.assert_equal(compute_outputs(case, each), expected)


@pytest.mark.parametrize("case", ["model labels", "model dates"])
def test_round_trip_keeps_label_dtype(case):
    original = create_object(case)
    actual = pickle.loads(pickle.dumps(original)).feature_names
    np.testing.assert_array_equal(actual, original.feature_names, strict=True)


def test_stored_pickles_give_stored_outputs():
    fixture = load_fixture("format-3")
    for case in CASES:
        data, expected = fixture[case]
        actual = compute_outputs(case, pickle.loads(data))
        np.testing.assert_allclose(actual, expected, atol=1e-9, err_msg=case)


def test_round_trip_keeps_subclass_and_attributes():
    accumulator = pickle.loads(pickle.dumps(NamedAccumulator("first").update(X)))
    assert (type(accumulator), accumulator.name) == (NamedAccumulator, "first")
    model = accumulator.finish(2)
    model.name = "second"
    assert pickle.loads(pickle.dumps(model)).name == "second"


@pytest.mark.parametrize("case", subclass_cases.CASES)
@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "current"])
def test_pickle_keeps_user_attributes_and_runs_subclass_hooks(release, case):
    if release == "current":
        instance = pickle.loads(pickle.dumps(subclass_cases.create_object(case)))
    else:
        instance = pickle.loads(load_fixture(f"subclasses-{release}")[case])
    assert type(instance).__name__ == case
    assert subclass_cases.get_attributes(case).items() <= vars(instance).items()
    assert hasattr(instance, "lock") == case.startswith(("VarsHooks", "SuperHooks"))
    updated = instance.update(X[40:])
    model = updated if case.endswith("Model") else updated.finish(2)
    np.testing.assert_allclose(model.explained_variance, streampca.fit(X, 2).explained_variance)


def test_state_from_vars_keeps_components_read_only():
    model = subclass_cases.create_object("LockAttributeModel")
    assert not model.components.flags.writeable
    assert not copy.deepcopy(model).components.flags.writeable


@pytest.mark.parametrize("view", ["series", "scan", "scatters"])
def test_evaluation_pickle_keeps_score_plots_and_names_no_internal_class(view):
    original = create_evaluations()[view]
    names = list_globals(original)
    assert {name for name in names if not name.startswith("numpy")} == {"streampca create_instance"}
    restored = pickle.loads(pickle.dumps(original))
    np.testing.assert_equal(asdict(restored), asdict(original))
    stored = pickle.loads(load_fixture("format-3")["score plots"])[view]
    for each in (restored, stored):
        assert getattr(each.views, view)
        assert each.pve == pytest.approx(original.pve)
        streampca.plots.scores(each)


def test_newer_format_is_rejected():
    state = streampca.fit(X, 2).__getstate__()
    state["streampca.state"] |= {"format": 99, "version": "9.0"}
    with pytest.raises(streampca.InputError, match=r"format 99, from streampca 9\.0"):
        streampca.create_instance("Model").__setstate__(state)


def test_round_trip_imports_neither_zarr_nor_migrations():
    run_python(
        "import pickle, sys, numpy, streampca\n"
        "accumulator = streampca.Accumulator().update(numpy.eye(4))\n"
        "pickle.loads(pickle.dumps([accumulator, accumulator.finish(2)]))\n"
        "assert not {'zarr', 'streampca.model.migrations'} & sys.modules.keys()"
    )
