"""The classes that a checkpoint file may refer to."""

import io
import pickle
import sys

import numpy as np
import pytest

import streampca.options  # noqa: F401
from streampca.blocks.moments import Mean
from streampca.execution.checkpoint import _RestrictedUnpickler


def load(data):
    return _RestrictedUnpickler(io.BytesIO(data)).load()


def test_unpickler_restores_plain_dataclass_with_arrays():
    mean = load(pickle.dumps(Mean(np.arange(6.0)[::2], np.ones(3)), protocol=5))
    assert (mean.origin + mean.offset).tolist() == [1, 3, 5]


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("builtins", "print"),
        ("numpy", "load"),
        ("streampca.blocks.subset", "Subset"),  # not a dataclass
        ("streampca.options", "Options"),  # has __post_init__
        ("streampca.blocks.moments", "Mean.zeros"),
        ("streampca.blocks.moments", "RenamedClass"),
        ("streampca.__main__", "main"),
    ],
)
def test_unpickler_rejects_other_names_without_importing(module, name):
    loaded_modules = set(sys.modules)
    with pytest.raises(pickle.UnpicklingError, match=name):
        load(f"c{module}\n{name}\n.".encode())
    assert set(sys.modules) == loaded_modules
