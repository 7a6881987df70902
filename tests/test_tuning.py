"""The planner's rates can be made independent of the host."""

import os

import pytest

from streampca.jit import instruction_sets
from streampca.jit.instruction_sets import AVX2, AVX512, VNNI
from tests.conftest import run_python


def test_disabling_avx512_selects_the_default_rates():
    code = "from streampca.tuning import Tuning, get_tuning; assert get_tuning() == Tuning()"
    run_python(code, env=os.environ | {"STREAMPCA_DISABLE_AVX512": "1"})


@pytest.mark.parametrize("supported", [(VNNI, AVX512, AVX2), (AVX512, AVX2), (AVX2,), ()])
def test_disabling_avx512_leaves_only_the_avx2_kernels(supported, monkeypatch):
    monkeypatch.setattr(instruction_sets, "detect_instruction_sets", lambda: supported)
    monkeypatch.setenv("STREAMPCA_DISABLE_AVX512", "1")
    assert instruction_sets.list_usable_instruction_sets() == supported[-1:]
    monkeypatch.setenv("STREAMPCA_DISABLE_AVX512", "")
    assert instruction_sets.list_usable_instruction_sets() == supported
