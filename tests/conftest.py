import contextlib
import math
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import threadpoolctl

from streampca.cli.main import main
from streampca.execution import resources
from streampca.fitting.planner import load_solvers
from streampca.tuning import override_tuning

REPO_ROOT = Path(__file__).parent.parent
RUN_LONG_TESTS = bool(os.environ.get("STREAMPCA_LONG_TESTS"))
SOLVERS = tuple(solver.name for solver in load_solvers("auto"))
STRATEGIES = [strategy for solver in load_solvers("auto") for strategy in solver.strategies]
# Started first, so that no worker is left with a long file after the others have finished.
LONGEST_FILES = (
    "test_memory_budget",
    "test_executor",
    "test_worker_caches",
    "test_worker_changes",
    "test_object_store",
    "test_suites",
    "test_integer",
)


def pytest_configure():
    # In workers and subprocesses, OpenBLAS's idle threads sleep rather than spin for 0.1 s.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    # Every process plans with the same rates on every host. An empty value selects the host's.
    os.environ.setdefault("STREAMPCA_DISABLE_AVX512", "1")


def pytest_collection_modifyitems(items):
    # Skipped rather than deselected, because pytest-xdist does not report deselected tests.
    skip_slow = pytest.mark.skipif(
        not RUN_LONG_TESTS, reason="marked slow: `make test-long` runs it"
    )
    for item in items:
        if item.get_closest_marker("slow"):
            item.add_marker(skip_slow)
    items.sort(key=lambda item: item.path.stem not in LONGEST_FILES)


@pytest.fixture(scope="session", autouse=True)
def one_blas_thread():
    """References and peers keep to one core. A job sets its own thread counts, so it does not.

    Threads that wait for each other on cores that other tests are using take ten times as long.
    """
    with threadpoolctl.threadpool_limits(1, "blas"):
        yield


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def public_data():
    directory = Path(os.environ.get("STREAMPCA_TEST_DATA", "/nonexistent"))
    if not (directory / "README.md").exists():
        pytest.skip("STREAMPCA_TEST_DATA does not name the public test files")
    return directory


def force_large_job(block_length=10, panel_length=7, strategies=(), *, integer=False):
    """Send small data down a large job's path: many blocks and rounds, and low precision."""
    return override_tuning(
        forced_block_length=block_length,
        forced_panel_length=panel_length,
        forced_strategies=tuple(strategies),
        round_seconds=0,
        round_state_byte_seconds=0,
        max_range_count=40,
        min_float32_flops=0,
        min_integer_flops=0 if integer else math.inf,
        min_integer_size=0,
        min_integer_vector_length=0,
        min_integer_vector_count=0,
    )


@pytest.fixture
def tuning_stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def tune(tuning_stack):
    """Return a function that overrides fields of the tuning until the test ends."""
    return lambda **changes: tuning_stack.enter_context(override_tuning(**changes))


@pytest.fixture
def large_job(tuning_stack):
    tuning_stack.enter_context(force_large_job())


@pytest.fixture
def shell(capsys, monkeypatch):
    """Return a function that runs a command in this process, whose size is not counted."""
    monkeypatch.setattr(resources, "_get_rss", int)

    def run(*arguments, status=0):
        code = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert code == status, err + out
        return SimpleNamespace(out=out, err=err)

    return run


def build_command(*arguments):
    return [sys.executable, "-m", "streampca", *map(str, arguments)]


def run_python(code, **options):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout
