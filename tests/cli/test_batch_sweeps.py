"""${NAME} and for_each in configs."""

import json
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest

import streampca
from streampca.cli.batch.config import read_config
from tests.reference import assert_matches_svd, compute_svd_variances, make_factor_data, preprocess

X = make_factor_data(40, 6)
NAMES = ["a 10", "a 2", "b [x] ${HOME}"]


@pytest.fixture
def write_config(monkeypatch):
    (directory := Path("my [project]")).joinpath("data").mkdir(parents=True)
    for number, name in enumerate(NAMES, 1):
        np.save(directory / f"data/{name}.npy", number * X)
    monkeypatch.setenv("RUN", "runs"), monkeypatch.setenv("EMPTY", "")
    monkeypatch.delenv("UNSET", raising=False)

    def write(text):
        (directory / "jobs.yaml").write_text(text)
        return str(directory / "jobs.yaml")

    return write


def test_for_each_creates_a_job_per_file_and_count(write_config, shell):
    path = write_config("""
        defaults:
          input: ${file}
        jobs:
        - name: each
          for_each: {file: data/*.npy, k: [1, 3]}
          n_components: ${k}
          out: ${RUN}/${file.stem}-${k}
        - {command: export, model: runs/a 2-3, out: a.csv}
    """)
    assert len(json.loads(shell("run", path, "--job", "each", "--json").out)["jobs"]) == 6
    *fits, export = json.loads(shell("run", path, "--json").out)["jobs"]
    assert [job["name"] for job in fits[:2]] == [f"each[file=data/a 2.npy,k={k}]" for k in (1, 3)]
    assert {job["status"] for job in fits} == {"skipped"} and export["pve"] is None
    expected_pve = (
        compute_svd_variances(preprocess(X)).cumsum() / compute_svd_variances(preprocess(X)).sum()
    )
    for job in fits:
        assert (
            job["pve"] == pytest.approx(expected_pve[job["n_components"] - 1])
            and job["seconds"] > 0
        )
    for number, name in enumerate(NAMES, 1):
        assert_matches_svd(streampca.load(f"my [project]/runs/{name}-3"), preprocess(number * X))
    table = shell("run", path).out.splitlines()
    assert table[0].split()[3:6] == ["M", "PVE", "time"] and f"3  {expected_pve[2]:.2%}" in table[2]


@pytest.mark.parametrize("value", ["10:20", "null", "a: b # c", "${RUN}", "[1, 2]", "$(id)", "\\1"])
def test_substituted_value_is_not_parsed(write_config, monkeypatch, value):
    monkeypatch.setenv("VALUE", value)
    jobs = "jobs:\n- dataset: ${VALUE}\n  sample_labels: x${VALUE}$${RUN}$$\n  input: a\n  out: b"
    (job,) = read_config(write_config(jobs)).jobs.values()
    assert (job.options.dataset, job.options.sample_labels) == (value, f"x{value}${{RUN}}$$")


def test_for_each_accepts_lists_mappings_and_null(write_config):
    jobs = read_config(
        write_config("""
        jobs:
        - for_each:
            case: [{id: a, rows: [1, 2], clip: 3}, {id: b, rows: "0:9", clip: null}]
          name: case-${case.id}
          select_samples: ${case.rows}
          clip: ${case.clip}
          input: x
          out: ${case.id}
    """)
    ).jobs
    actual = {name: (job.options.select_samples, job.options.clip) for name, job in jobs.items()}
    assert actual == {"case-a": ([1, 2], 3), "case-b": ("0:9", None)}


HUNDRED_ITEMS = str(list(range(100)))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("out: ${UNSET}/b", "line 3, job 1: ${UNSET} is not set"),
        ("out: ${EMPTY}/b", "${EMPTY} is empty"),
        ("out: ${RUN/b", "lacks its }"),
        ("out: ${RUN:-x}", "names no variable"),
        ("out: a|for_each: {k: [1, 2]}", "has the same out. Put each key"),
        ("out: ${f.stm}|for_each: {f: data/*}", "Did you mean stem?"),
        ("out: ${f}|for_each: {f: none*}", "No file matches"),
        ("out: ${k}|for_each: {k: 5}", "must be a list, such as [5]"),
        ("out: ${k}|for_each: [1, 2]", "needs a name"),
        ("out: x${k}|for_each: {k: [[1]]}", "a whole value by itself"),
        ("out: [${RUN}]", "put a value that holds ${NAME} in quotes"),
        ("out: a|missing: least-squares", "line 2, job 1: missing least-squares"),
        (
            f"out: a|for_each: {{a: {HUNDRED_ITEMS}, b: {HUNDRED_ITEMS}, c: {HUNDRED_ITEMS}}}",
            "limit is 10,000",
        ),
        (f"out: {'${a}' * 1000}|for_each: {{a: [{'x' * 100_000}]}}", "50,000,000 characters"),
    ],
    ids=lambda value: value[:24],
)
def test_invalid_config_is_rejected_before_any_job_runs(write_config, shell, lines, message):
    path = write_config("jobs:\n- input: data/a 2.npy\n  " + lines.replace("|", "\n  "))
    assert message in shell("run", path, status=2).err
    assert sorted(os.listdir("my [project]")) == ["data", "jobs.yaml"]


def test_large_sweep_disables_plots_by_default(write_config, shell):
    jobs = "jobs:\n- {name: s, input: data/a 2.npy, out: '${n}', for_each: {n: LIST}}"
    jobs = jobs.replace("LIST", str(list(range(101))))
    shell("run", write_config(jobs), "--job", "s[n=0]")
    page = Path("my [project]/0/report.html").read_text()
    assert "<img" not in page and "total variance" in page
    assert (
        read_config(write_config("defaults: {plots: true}\n" + jobs)).jobs["s[n=0]"].options.plots
    )
    smaller_path = write_config(jobs.replace(", 100]", "]"))
    assert read_config(smaller_path).jobs["s[n=0]"].options.plots
    assert "skipped" in shell("run", smaller_path, "--job", "s[n=0]").out


def test_for_each_expands_archive_members(write_config, shell):
    with zipfile.ZipFile("all.zip", "w") as archive:
        for number, name in enumerate(NAMES, 1):
            archive.write(f"my [project]/data/{name}.npy", f"{number}.npy")
    job = "{for_each: {f: 'zip://*.npy::all.zip'}, input: '${f}', out: '${f.stem}', plots: false}"
    shell("run", write_config(f"defaults: {{n_components: 2}}\njobs: [{job}]"))
    for number in (1, 2, 3):
        assert_matches_svd(streampca.load(f"my [project]/{number}"), preprocess(number * X))


def test_for_each_substitutes_storage_options(write_config):
    job = "{for_each: {p: [a, b]}, storage_options: {profile: '${p}'}, input: x, out: '${p}'}"
    jobs = read_config(write_config(f"jobs: [{job}]")).jobs.values()
    assert [job.options.storage_options for job in jobs] == [{"profile": "a"}, {"profile": "b"}]


@pytest.mark.parametrize(
    ("name", "expected_name"), [("s", "s[1]"), ("${u}", "http://127.0.0.1/a.npy")]
)
def test_job_name_omits_credentials(write_config, monkeypatch, name, expected_name):
    monkeypatch.setenv("SECRET", "hush")
    urls = "['http://me:${SECRET}@127.0.0.1/a.npy?sig=${SECRET}']"
    job = f"{{name: '{name}', for_each: {{u: {urls}}}, input: '${{u}}', out: a}}"
    ((actual, job),) = read_config(write_config(f"jobs: [{job}]")).jobs.items()
    assert actual == expected_name
    assert job.inputs == ["http://me:hush@127.0.0.1/a.npy?sig=hush"]


@pytest.mark.parametrize(
    "input_options", ["input: s-*.npy", "input: x.npy, regress_out: s-bad.npy"]
)
def test_job_depends_on_outputs_read_by_pattern_or_as_vector(shell, input_options):
    np.save("x.npy", X), np.save("bad.npy", X * np.nan)
    Path("jobs.yaml").write_text(f"""
        defaults: {{n_components: 1, plots: false}}
        jobs:
        - name: ${{n}}
          for_each: {{n: [x, bad]}}
          input: ${{n}}.npy
          out: run-${{n}}
          scores: s-${{n}}.npy
        - {{{input_options}, out: all}}
    """)
    assert "is planned once job" in shell("run", "jobs.yaml", "--dry-run").out
    assert "did not run, because job bad failed" in shell("run", "jobs.yaml", status=1).err
    assert os.path.exists("s-x.npy") and not os.path.exists("all")
