"""Tests for the manual's examples, links and coverage, and for installing the package."""

import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import streampca
from streampca.options import FIELDS
from tests import raw_files, stores
from tests.conftest import REPO_ROOT
from tests.reference import assert_matches_svd, make_factor_data, preprocess

PAGES = [REPO_ROOT / "README.md", *sorted((REPO_ROOT / "docs").glob("*.md"))]
# A code block that directly follows an HTML comment is skipped. The comment gives the reason.
EXAMPLE_PATTERN = re.compile(r"(?<!-->\n)^```(sh|python|yaml)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def get_heading_anchors(page):
    """Return the anchors that GitHub generates for the headings of the Markdown file `page`."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def run_command(*arguments):
    subprocess.run(list(map(str, arguments)), check=True, stdout=subprocess.DEVNULL)


@pytest.mark.parametrize(
    "page",
    ["README.md", "docs/recipes.md", "docs/scikit-learn.md", "docs/batch.md", "docs/report.md"],
)
def test_page_examples_run_and_write_report(page, shell):
    raw_files.write_examples(Path())
    namespace = {}
    examples = EXAMPLE_PATTERN.findall((REPO_ROOT / page).read_text())
    for language, code in examples:
        if language == "python":
            exec(code, namespace)
        elif language == "yaml":
            Path("jobs.yaml").write_text(code)
        else:
            for arguments in re.findall(r"^streampca (.*)", code.replace("\\\n", ""), re.MULTILINE):
                shell(*shlex.split(arguments, comments=True))
    assert len(examples) > 1 and list(Path().rglob("report.html"))


def test_options_page_lists_every_option():
    text = (REPO_ROOT / "docs/options.md").read_text()
    assert not [name for name in FIELDS if f"| `{name}` |" not in text]


def test_api_page_lists_every_public_name():
    text = (REPO_ROOT / "docs/api.md").read_text()
    documented_names = re.findall(r"^\.\. auto\w+:: (?:streampca\.)?(\w+)", text, re.MULTILINE)
    assert sorted(documented_names) == sorted(streampca.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_and_anchors_exist(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in get_heading_anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("distribution", ["wheel", "git"])
def test_installed_package_runs_fit_command(distribution, tmp_path):
    shutil.copytree(
        REPO_ROOT / "streampca", "project/streampca", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(REPO_ROOT / name, "project")
    if distribution == "git":
        for arguments in (
            "init -q",
            "add .",
            "-c user.name=t -c user.email=t@localhost commit -qm all",
        ):
            run_command("git", "-C", "project", *arguments.split())
        package = f"git+{(tmp_path / 'project').as_uri()}"
    else:
        run_command(sys.executable, "-m", "build", "--wheel", "--no-isolation", "project")
        package = next(Path("project/dist").glob("*.whl"))
    # The .pth file exposes this environment's dependencies, but not its editable streampca.
    run_command(sys.executable, "-m", "venv", "--without-pip", "env")
    site_packages = next(Path("env/lib").glob("*/site-packages"))
    (site_packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    pip = ("env/bin/python", "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation")
    run_command(*pip, "--ignore-installed", "--no-index", package)
    shutil.rmtree("project")
    run_command("env/bin/python", "-c", "import streampca; assert '/env/' in streampca.__file__")
    x = make_factor_data(100, 9)
    run_command("env/bin/streampca", "fit", stores.write_hdf5(x), "-k", 3, "--out", "run")
    assert_matches_svd(streampca.load("run"), preprocess(x))
