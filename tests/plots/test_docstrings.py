"""The examples in the docstrings of `streampca.plots` run."""

import doctest

import pytest

from streampca import plots


@pytest.mark.parametrize("name", plots.__all__)
def test_example_runs(name):
    (example,) = doctest.DocTestFinder().find(getattr(plots, name), globs={})
    result = doctest.DocTestRunner().run(example)
    assert result.attempted and not result.failed
