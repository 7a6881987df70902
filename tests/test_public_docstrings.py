"""The examples in the docstrings of the public functions, the estimator and the errors."""

import doctest

import pytest

from streampca import api, errors
from streampca.estimator import pca


@pytest.mark.parametrize("module", [api, errors, pca], ids=lambda module: module.__name__)
def test_docstring_examples_run(module):
    result = doctest.testmod(module)
    assert result.attempted and not result.failed
