"""The run command, which runs the jobs of a YAML config."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import streampca
from tests import raw_files, stores
from tests.conftest import REPO_ROOT
from tests.reference import assert_matches_svd, make_factor_data, preprocess

X = make_factor_data(60, 8)
JOBS = """\
defaults: {n_components: 3, tol: 1e-4, evaluate: no}
jobs:
  - {name: first, command: fit, input: data/a.h5, out: runs/a, updatable: yes}
  - {name: broken, command: fit, input: data/absent.h5, out: runs/b}
  - {name: orphan, command: evaluate, model: runs/b, input: data/a.h5}
  - name: scores
    command: transform
    model: runs/a
    input: [data/a.h5, data/b.h5]
    select_samples: 10:20
    out: runs/scores.npy
"""


@pytest.fixture
def project():
    (directory := Path("my [project]")).joinpath("data").mkdir(parents=True)
    (
        stores.write_hdf5(X[:40], directory / "data/a.h5"),
        stores.write_hdf5(X[40:], directory / "data/b.h5"),
    )
    return directory


def run_and_get_statuses(shell, *arguments, status=0):
    return [
        job["status"]
        for job in json.loads(shell("run", *arguments, "--json", status=status).out)["jobs"]
    ]


def test_run_isolates_failures_and_skips_unchanged_jobs(shell, project):
    (config := project / "jobs.yaml").write_text(JOBS)
    assert "covariance solver" in shell("run", config, "--dry-run", status=1).out
    assert not (project / "runs").exists()
    assert run_and_get_statuses(shell, config, status=1) == ["done", "failed", "failed", "done"]
    np.testing.assert_allclose(
        np.load(project / "runs/scores.npy"), streampca.fit(X[:40], 3).transform(X[10:20])
    )
    summary = json.loads((project / "runs/a/summary.json").read_text())
    assert (summary["options"]["tol"], summary["evaluation"]) == (1e-4, None)
    assert (
        summary["versions"]["streampca"] == streampca.__version__ and summary["timings"]["fit"] > 0
    )
    assert run_and_get_statuses(shell, config, "--job", "first", "--job", "scores") == [
        "skipped",
        "skipped",
    ]
    config.write_text(JOBS.replace("n_components: 3", "n_components: 2"))
    assert "overwrite: true" in shell("run", config, "--job", "first", status=1).err
    config.write_text(JOBS.replace("n_components: 3", "n_components: 2, overwrite: true"))
    assert run_and_get_statuses(shell, config, status=1) == ["done", "failed", "failed", "done"]
    assert np.load(project / "runs/scores.npy").shape == (10, 2)
    assert "Did you mean scores" in shell("run", config, "--job", "score", status=2).err


def test_second_run_skips_finished_commands(shell, project):
    (config := project / "jobs.yaml").write_text("""
        defaults: {input: data/*.h5, model: run}
        jobs:
        - {command: fit, input: data/a.h5, out: run, updatable: true, select_features: [0, 2, 5]}
        - {command: update}
        - {command: evaluate, out: check.json}
        - {command: reconstruct, out: smooth.h5, n-components: 1}
    """)
    assert run_and_get_statuses(shell, config) == ["done"] * 4
    assert run_and_get_statuses(shell, config) == ["skipped"] * 4
    assert_matches_svd(
        streampca.load(project / "run"), preprocess(X, select_features=np.isin(range(8), [0, 2, 5]))
    )


VALID_CONFIG = """jobs:
  - name: 010
    input: data/a.h5  # café
    n_components: 2
    scale: true
    out: run
"""


@pytest.mark.parametrize(
    "content",
    [
        VALID_CONFIG.encode("utf-8-sig"),
        VALID_CONFIG.encode("utf-16"),
        VALID_CONFIG.replace("\n", "  \r\n").encode(),
        f"%YAML 1.1\n---\n{VALID_CONFIG}...\n".encode(),
        VALID_CONFIG.replace("2", '"2"').replace("true", "Yes").strip().encode(),
        VALID_CONFIG.replace("    scale: true", "    <<: &shared {scale: on, clip: }").encode(),
    ],
)
def test_config_accepts_encodings_and_yaml_variants(shell, project, content):
    (project / "jobs.yaml").write_bytes(content)
    shell("run", project / "jobs.yaml", "--job", "010")
    assert_matches_svd(streampca.load(project / "run"), preprocess(X[:40], scale=True))


@pytest.mark.parametrize(
    ("appended_text", "message"),
    [
        (
            "  - {name: b, input: x, out: b, n_component: 2}",
            "line 7, job b: unknown key n_component. Did you mean n_components?",
        ),
        (
            "  - {name: b, input: x, out: b, scale: true, scale: false}",
            "job b: scale is given twice",
        ),
        ("  - {name: b, input: x, out: b, memory: much}", "job b: memory cannot be 'much'"),
        ("  - {name: b, command: fitt}", "Did you mean fit?"),
        ("  - {name: b, command: transform, input: x, out: s.npy}", "transform needs model"),
        (
            "  - {name: b, command: evaluate, input: x, model: m, scale: true}",
            "when the model is fitted",
        ),
        ("  - {name: b, input: x, out: ./run}", "job 010 has the same out"),
        ("  - {name: 010, input: x, out: b}", "another job has that name"),
        ("cluster: {workers: none}", "workers cannot be"),
        ("defaults:\n  memory:\xa01GB", "no-break spaces"),
        ("default: {}", "Did you mean defaults?"),
        ("\tmemory: 1GB", "not tabs"),
        ("...\n%YAML 1.3\n---\njobs: []", "%YAML line"),
        ("  - {input: *.h5}", "in quotes"),
        ("x: !!python/object/apply:os.mkdir [made]", "not supported"),
        ("x: " + "[" * 5000 + "]" * 5000, "nested"),
        (stores.EXPANDING_YAML, "expands"),
    ],
    ids=lambda text: text[:30],
)
def test_invalid_config_runs_no_job(shell, project, appended_text, message):
    (project / "jobs.yaml").write_text(VALID_CONFIG + appended_text)
    assert message in shell("run", project / "jobs.yaml", status=2).err
    assert sorted(os.listdir(project)) == ["data", "jobs.yaml"] and not Path("made").exists()


@pytest.mark.parametrize(
    "config", sorted((REPO_ROOT / "configs").glob("*.yaml")), ids=lambda path: path.stem
)
def test_example_configs_run(shell, config):
    Path("data").mkdir()
    raw_files.write_examples(Path("data"))
    assert set(run_and_get_statuses(shell, shutil.copy(config, "."))) == {"done"}
