"""Every exported name resolves."""

from importlib import import_module

import pytest

from tests.conftest import run_python

PUBLIC_MODULES = ("streampca", "streampca.estimator", "streampca.plots")


@pytest.mark.parametrize("module_name", PUBLIC_MODULES)
def test_every_name_in_all_resolves(module_name):
    module = import_module(module_name)
    assert [name for name in module.__all__ if not hasattr(module, name)] == []


def test_star_import_succeeds_in_a_new_interpreter():
    assert run_python("from streampca import *; print(Plan.__name__)").strip() == "Plan"
