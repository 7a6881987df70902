"""A job that receives SIGKILL at random points must end with an uninterrupted job's output."""

import multiprocessing
import os
import random
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import zarr

import streampca
from streampca.cli.main import main
from streampca.tuning import override_tuning
from tests import stores
from tests.conftest import RUN_LONG_TESTS, force_large_job
from tests.reference import make_factor_data

KILL_COUNT = 60 if RUN_LONG_TESTS else 5
X = make_factor_data(500, 120).astype("f4")
JOBS = {
    "fit": "fit a.h5 -k 4 --solver randomized --out out",
    "overwrite": "fit a.h5 -k 4 --out out --overwrite",
    "update": "update out b.h5",
    "transform": "transform old a.h5 b.h5 --out out.zarr",
}
FORK_CONTEXT = multiprocessing.get_context("forkserver")
FORK_CONTEXT.set_forkserver_preload(
    [__name__, "streampca.cli.commands.dispatch", "streampca.report.page"]
)


def run_until_killed(directory, job, seconds, kill_at_change):
    """Run `job`, killing it after `seconds` or before file system change `kill_at_change`."""
    os.chdir(directory)
    events = []

    def kill_process():
        os.kill(os.getpid(), signal.SIGKILL)

    def count_change(event, arguments):
        if event in ("os.rename", "os.remove", "os.rmdir") and "pass" not in str(arguments[0]):
            events.append(event)
            if len(events) == kill_at_change:
                kill_process()

    sys.addaudithook(count_change)
    if seconds is not None:
        threading.Timer(seconds, kill_process).start()
    with force_large_job(), override_tuning(max_unsaved_seconds=0):
        status = main([*job.split(), "--no-progress", "--threads", "2"])
    Path("changes").write_text(str(len(events)))
    os._exit(status)


def run_in_subprocess(job, seconds=None, kill_at_change=None):
    process = FORK_CONTEXT.Process(
        target=run_until_killed, args=(os.getcwd(), job, seconds, kill_at_change)
    )
    process.start()
    process.join()
    return process.exitcode


def read_result():
    """Return the bytes of the published result, or None if no output appears complete."""
    if os.path.exists("out.zarr"):
        return zarr.open_array("out.zarr/scores", mode="r")[:].tobytes()
    if os.path.exists("out/summary.json"):
        assert Path("out/report.html").read_text().endswith("</html>\n")
    elif not os.path.exists("out/model.zarr") and not os.path.exists("out/.streampca/ready"):
        return None
    model = streampca.load("out")
    return np.append(model.components, model.n_samples).tobytes()


@pytest.mark.parametrize("name", JOBS)
def test_killed_job_resumes_to_identical_output(name, shell):
    stores.write_hdf5(X[:300], "a.h5"), stores.write_hdf5(X[300:], "b.h5")
    shell("fit", "a.h5", "-k", 3, "--updatable", "--out", "old")
    job, rng = JOBS[name], random.Random(name)

    def reset_outputs():
        for out in ("out", "out.zarr"):
            shutil.rmtree(out, ignore_errors=True)
        if name in ("overwrite", "update"):
            shutil.copytree("old", "out")

    assert run_in_subprocess("inspect a.h5") == 0
    reset_outputs()
    before, start = read_result(), time.monotonic()
    assert run_in_subprocess(job) == 0
    seconds, expected = time.monotonic() - start, read_result()
    change_count, kill_count = int(Path("changes").read_text()), 0
    assert expected not in (before, None)
    while kill_count < KILL_COUNT:
        reset_outputs()
        # The last changes are those that publish the outputs.
        kill_points = [
            (rng.uniform(0, seconds), None),
            (None, change_count - rng.randrange(min(change_count, 70))),
        ]
        for kill_point in rng.sample(kill_points, rng.choice([1, 2])):
            kill_count += run_in_subprocess(job, *kill_point) == -signal.SIGKILL
            assert read_result() in (before, expected)
        was_done = read_result() == expected and not list(Path().rglob("*.streampca"))
        assert was_done or run_in_subprocess(job) == 0
        assert read_result() == expected and not list(Path().rglob("*.streampca"))
