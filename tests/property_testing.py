"""Helpers for Hypothesis tests."""

import contextlib
import os
import tempfile

from hypothesis import HealthCheck, settings

from tests.conftest import RUN_LONG_TESTS


def limit_examples(default_count, long_count):
    """Return deterministic settings with `long_count` examples under `make test-long`."""
    return settings(
        max_examples=long_count if RUN_LONG_TESTS else default_count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


@contextlib.contextmanager
def enter_temporary_directory():
    """Give one example its own working directory, because `tmp_path` is shared by all of them."""
    with tempfile.TemporaryDirectory(dir=os.getcwd()) as directory, contextlib.chdir(directory):
        yield
