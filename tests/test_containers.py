"""Jobs under the limits of a container or a batch system."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import anndata
import numpy as np
import scipy.sparse

import streampca
from streampca.execution.resources import read_cgroup_limits

JOB = """
import sys
from streampca.cli.main import main

assert main(["fit", "counts.h5ad", "-k", "2", "--out", "run"]) == 0
assert sys.modules["streampca.backends.sparse_kernels"].__file__.startswith(sys.argv[1])
"""


def test_sparse_fit_and_report_run_without_cache_directory(tmp_path):
    counts = scipy.sparse.random(20000, 300, 0.1, "csr", rng=0)
    anndata.AnnData(counts).write_h5ad(tmp_path / "counts.h5ad")
    site = tmp_path / "site"
    package = Path(streampca.__file__).parent
    shutil.copytree(package, site / "streampca", ignore=shutil.ignore_patterns("__pycache__"))
    # Root ignores permissions, so regular files block the creation of cache directories.
    for module in list(site.rglob("__init__.py")):
        (module.parent / "__pycache__").touch()
    (tmp_path / "home").touch()
    env = {k: v for k, v in os.environ.items() if not k.startswith(("XDG_", "MPL"))}
    env |= {"HOME": str(tmp_path / "home"), "PYTHONPATH": str(site)}
    subprocess.run([sys.executable, "-c", JOB, str(site)], env=env, cwd=tmp_path, check=True)
    expected = np.linalg.eigvalsh(np.cov(counts.toarray().T))[:-3:-1]
    np.testing.assert_allclose(streampca.load(tmp_path / "run").explained_variance, expected, 1e-3)
    assert "<img" in (tmp_path / "run/report.html").read_text()


def test_read_cgroup_limits_includes_parent_cgroups(tmp_path):
    files = {
        "cgroup": "0::/jobs/7\n4:memory:/old\n",
        "jobs/7/memory.max": "max\n",
        "jobs/7/memory.high": "3000\n",
        "jobs/memory.max": "8000\n",
        "jobs/memory.high": "2000\n",
        "jobs/8/memory.high": "1\n",
        "memory/old/memory.limit_in_bytes": "5000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert sorted(read_cgroup_limits(tmp_path / "cgroup", tmp_path)) == [2000, 3000, 5000, 8000]
