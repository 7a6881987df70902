"""The default memory budget, the minimum budget, and the reported peak memory."""

import json
import re
import resource
from pathlib import Path

import numpy as np

from streampca.execution import resources
from streampca.report import page

X = np.random.default_rng(0).normal(size=(50, 6))


def test_memory_limit_includes_rlimit_rss(monkeypatch):
    def get_limit(name):
        return (10**8 if name == resource.RLIMIT_RSS else resource.RLIM_INFINITY,) * 2

    monkeypatch.setattr(resource, "getrlimit", get_limit)
    assert resources.get_memory_limit.__wrapped__() == 10**8


def test_peak_memory_without_vmhwm_uses_getrusage(monkeypatch):
    array = np.ones(10**6)
    monkeypatch.setattr(Path, "read_text", lambda path: "Name:\tpython\nVmRSS:\t1 kB\n")
    assert array.nbytes < resources.get_peak_memory() < 10**12


def test_reported_peak_includes_report(shell, monkeypatch):
    render, read_text, peak_kilobytes = page.render_page, Path.read_text, [100_000]

    def render_with_allocation(*arguments, **options):
        peak_kilobytes.append(250_000)
        return render(*arguments, **options)

    def read_status(path):
        is_status = str(path) == "/proc/self/status"
        return f"VmHWM:\t{peak_kilobytes[-1]} kB\n" if is_status else read_text(path)

    monkeypatch.setattr(page, "render_page", render_with_allocation)
    monkeypatch.setattr(Path, "read_text", read_status)
    np.save("x.npy", X)
    arguments = ("fit", "x.npy", "-k", 2, "--no-plots", "--out", "run", "--overwrite")
    assert "256 MB of memory" in shell(*arguments).out
    peak_kilobytes.append(100_000)
    assert json.loads(shell(*arguments, "--json").out)["peak_memory"] == 256_000_000
    assert json.loads(Path("run/summary.json").read_bytes())["peak_memory"] == 256_000_000


def test_minimum_budget_covers_statistics_pass(shell):
    np.save("x.npy", np.random.default_rng(0).random((6000, 400), "float32"))
    np.save("groups.npy", np.arange(6000) // 2)
    arguments = ("fit", "x.npy", "-k", 2, "--center-by", "groups.npy", "--scores", "s.npy")
    message = shell(*arguments, "--memory", "50MB", status=2).err
    assert "does not fit in 50 MB" in message
    minimum_megabytes = int(re.search(r"--memory (\d+)MB", message)[1])
    shell(*arguments, "--memory", f"{minimum_megabytes - 5}MB", status=2)
    shell(*arguments, "--memory", f"{minimum_megabytes}MB")


def test_minimum_budget_covers_color_by(shell):
    np.savez("x.npz", x=np.ones((2_000_000, 2), "int8"), color=np.ones(2_000_000, "int8"))
    flags = ("fit", "x.npz", "--dataset", "x", "--color-by", "color", "-k", 1, "--memory")
    message = shell(*flags, "50MB", status=2).err
    minimum_megabytes = int(re.search(r"--memory (\d+)MB", message)[1])
    assert minimum_megabytes >= 165 + 64  # the process, and 32 bytes for each sample's color
