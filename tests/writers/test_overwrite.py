"""`overwrite` and `update` remove only what streampca wrote."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray as xr
import zarr

import streampca
from streampca.writers import workspace
from streampca.writers.base import OutputContents
from streampca.writers.formats import hdf5
from tests import stores
from tests.conftest import REPO_ROOT

X = xr.DataArray(
    np.random.default_rng(0).standard_normal((20, 3, 4)),
    dims=("time", "lat", "lon"),
    coords={"time": ("time", np.arange(20), {"units": "days since 2000-01-01"}), "lat": [1, 2, 3]},
)
MODEL = streampca.fit(X, 2)


@pytest.fixture(params=["current", "legacy"])
def record_format(request, monkeypatch):
    """Release 0.1.0's records list neither shapes nor attributes."""
    if request.param == "legacy":
        record = OutputContents.record.fget

        def get_legacy_record(self):
            return {k: v for k, v in record(self).items() if k not in ("shapes", "attributes")}

        monkeypatch.setattr(OutputContents, "record", property(get_legacy_record))
        monkeypatch.setattr(hdf5, "_add_fill_values", lambda contents: contents)  # as in 0.1.0


def read_all_files():
    files = [path for path in Path().rglob("*") if path.is_file()]
    return {path: path.read_bytes() for path in files}


def assert_refused(job, expected_name):
    before = read_all_files()
    with pytest.raises(streampca.OutputError, match=f"did not write there: .*{expected_name}"):
        job()
    assert read_all_files() == before


def write_user_file(path):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("added")


def make_appender(dim):
    def append(path):
        stored = xr.open_zarr(path, decode_times=False).load()
        stored.to_zarr(path, append_dim=dim)

    return append


def make_hdf5_editor(modify_file):
    def edit(path):
        with h5py.File(path, "a") as file:
            modify_file(file)

    return edit


def double_scores(file):
    file["scores"] = np.tile(file.pop("scores"), (2, 1))


def append_array(path):
    with open(path, "ab") as file:
        np.save(file, np.arange(3))


@pytest.mark.parametrize(
    ("out", "add_content", "expected_name"),
    [
        ("s.zarr", lambda path: write_user_file(f"{path}/scores/notes.txt"), "scores/notes.txt"),
        ("s.zarr", lambda path: write_user_file(f"{path}/scores/2024.1"), "scores/2024.1"),
        ("s.zarr", lambda path: write_user_file(f"{path}/time/old/0"), "time/old"),
        ("s.zarr", lambda path: write_user_file(f"{path}/.notes"), ".notes"),
        ("s.zarr", lambda path: zarr.open(path).create_group("added"), "added"),
        ("s.zarr", lambda path: zarr.open(path).attrs.update(by="me"), "attribute by"),
        ("s.zarr", lambda path: zarr.open(f"{path}/scores").attrs.update(units="K"), "units of"),
        ("s.zarr", make_appender("time"), "scores resized to 40×2"),
        ("s.zarr", make_appender("component"), "scores resized to 20×4"),
        ("s.h5", make_hdf5_editor(lambda file: file.create_group("added")), "added"),
        ("s.h5", make_hdf5_editor(lambda file: file.update(link=h5py.SoftLink("/gone"))), "link"),
        ("s.h5", make_hdf5_editor(lambda file: file.attrs.update(by="me")), "attribute by"),
        ("s.nc", make_hdf5_editor(lambda file: file["time"].attrs.update(by="me")), "by of time"),
        ("s.h5", make_hdf5_editor(double_scores), "scores resized to 40×2"),
        ("s.npy", append_array, "more bytes"),
    ],
)
def test_overwrite_names_and_keeps_addition(record_format, out, add_content, expected_name):
    add_content(str(MODEL.transform(X, out=out)))
    assert_refused(lambda: MODEL.transform(X, out=out, overwrite=True), expected_name)


@pytest.mark.parametrize("out", ["r.zarr", "r.nc", "r.npy"])
@pytest.mark.parametrize("command", ["transform", "reconstruct"])
def test_overwrite_replaces_unmodified_output(record_format, command, out):
    options = {"diagnostics": True} if command == "transform" else {}
    getattr(MODEL, command)(X, out=out, select_samples="2:", **options)
    getattr(MODEL, command)(X, out=out, overwrite=True, **options)
    path = MODEL.transform(X[:5], out=out, overwrite=True)
    assert streampca.open(path).shape == (5, 2)


def test_overwrite_detects_label_attribute_and_appended_features():
    zarr.open(MODEL.transform(X, out="s.zarr") / "time").attrs.update(long_name="day")
    assert_refused(lambda: MODEL.transform(X, out="s.zarr", overwrite=True), "long_name of time")
    make_appender("lat")(MODEL.reconstruct(X, out="r.zarr"))
    assert_refused(lambda: MODEL.reconstruct(X, out="r.zarr", overwrite=True), "20×6×4")


def test_overwrite_ignores_system_files():
    write_user_file("s.zarr/.DS_Store")
    MODEL.transform(X, out="s.zarr")
    for name in (".DS_Store", "scores/Thumbs.db", "scores/._0.0", "._scores"):
        write_user_file(f"s.zarr/{name}")
    assert streampca.open(MODEL.transform(X[:5], out="s.zarr", overwrite=True)).shape == (5, 2)
    write_user_file("s.zarr/._added")
    assert_refused(lambda: MODEL.transform(X, out="s.zarr", overwrite=True), "._added")


@pytest.mark.parametrize("name", ["format-1.zarr", "format-1-updatable.zarr"])
def test_overwrite_replaces_released_model_unless_modified(name):
    for copy in ("untouched", "noted", "longer"):
        shutil.copytree(REPO_ROOT / "tests/models" / name, copy)
    assert streampca.load(MODEL.save("untouched", overwrite=True)).n_features == 12
    write_user_file("noted/components/notes.txt")
    assert_refused(lambda: MODEL.save("noted", overwrite=True), "components/notes.txt")
    for array in ("components", "explained_variance"):
        stored = zarr.open(f"longer/{array}")
        stored.append(stored[:1])
    assert_refused(lambda: MODEL.save("longer", overwrite=True), "components resized")


def test_resumed_commit_keeps_later_additions(monkeypatch):
    MODEL.transform(X, out="s.zarr")
    apply_commit = workspace.LocalWorkspace._apply_commit

    def interrupt_commit(self):
        if (self.directory / "ready").exists():
            raise KeyboardInterrupt

    monkeypatch.setattr(workspace.LocalWorkspace, "_apply_commit", interrupt_commit)
    with pytest.raises(KeyboardInterrupt):
        MODEL.transform(X[:5], out="s.zarr", overwrite=True)
    monkeypatch.setattr(workspace.LocalWorkspace, "_apply_commit", apply_commit)
    write_user_file("s.zarr/scores/notes.txt")
    assert_refused(lambda: MODEL.transform(X[:5], out="s.zarr", overwrite=True), "notes.txt")
    Path("s.zarr/scores/notes.txt").unlink()
    assert streampca.open(MODEL.transform(X[:5], out="s.zarr", overwrite=True)).shape == (5, 2)


def test_modified_run_rejects_overwrite_and_update(shell):
    rows = X.values.reshape(20, 12)
    fit = ("fit", stores.write_npy(rows), "-k", 2, "--updatable", "--out", "run", "--overwrite")
    update = ("update", "run", stores.write_npy(rows + 1, "more.npy"))
    shell(*fit)
    summary, report = Path("run/summary.json"), Path("run/report.html")
    page = report.read_bytes()
    edits = [
        (Path("run/model.zarr/mean/notes.txt"), b"added", "mean/notes.txt"),
        (summary, json.dumps({**json.loads(summary.read_bytes()), "by": 1}).encode(), summary.name),
        (report, page.replace(b"<h1>", b"<h1>My "), report.name),
        (report, page + b"<p>Added</p>", report.name),
    ]
    for path, content, expected_name in edits:
        original = path.read_bytes() if path.exists() else None
        path.write_bytes(content)
        before = read_all_files()
        assert all(expected_name in shell(*job, status=2).err for job in (fit, update))
        assert read_all_files() == before
        path.write_bytes(original) if original else path.unlink()
    report.write_bytes(
        page[: page.rindex(b"<!--")] + b"</body></html>\n"
    )  # as the first release wrote it
    shell(*update)
    assert streampca.load("run").n_samples == 40


def test_overwrite_rejects_edited_evaluation(shell):
    shell("fit", stores.write_npy(X.values.reshape(20, 12), "x.npy"), "-k", 2, "--out", "run")
    command = ("evaluate", "run", "x.npy", "--out", "e.json", "--overwrite")
    shell(*command)
    path = Path("e.json")
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True))
    shell(*command)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"notes": "added"}))
    assert "did not write there" in shell(*command, status=2).err
    assert json.loads(path.read_text())["notes"] == "added"


def test_run_inside_input_store_is_rejected_with_external_checkpoint(shell):
    zarr.open_group("in.zarr", mode="w").create_array("x", data=X.values.reshape(20, 12))
    before = read_all_files()
    command = ("fit", "in.zarr", "-k", 2, "--out", "in.zarr/run", "--checkpoint", "saved")
    assert "is in the input" in shell(*command, status=2).err
    assert read_all_files() == before and not Path("in.zarr/run").exists()
