"""The examples in the docstrings of the public classes give the output that they show."""

import doctest

import pytest

import streampca


@pytest.mark.parametrize("name", ["Model", "Accumulator", "Evaluation"])
def test_examples_run(name):
    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(getattr(streampca, name), globs={}):
        runner.run(test)
    assert runner.tries and not runner.failures
