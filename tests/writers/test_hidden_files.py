"""A sidecar or a workspace never replaces a user's file, on a disk or in an object store."""

import json

import fsspec
import numpy as np
import pytest

import streampca
from tests import s3_server

X = np.random.default_rng(0).normal(size=(30, 4))
USER_CONTENT = json.dumps({"version": 1, "note": "written by the user"}).encode()


@pytest.fixture(scope="module")
def server():
    with s3_server.run_server() as running_server:
        yield running_server


@pytest.fixture(params=["disk", "s3"])
def store(request, tmp_path):
    """Return a file system, an empty directory's URL, and the shell's flags to access it."""
    np.save("x.npy", X)
    streampca.fit(X, 2).save("model.zarr")
    if request.param == "disk":
        return fsspec.filesystem("file", auto_mkdir=True), f"{tmp_path}/outputs", []
    server = request.getfixturevalue("server")
    server.create_bucket()
    return server.client, server.url, server.format_arguments()


@pytest.mark.parametrize(
    ("arguments", "user_file"),
    [
        ("transform model.zarr x.npy --out {}/s.csv", ".s.csv.json"),
        ("transform model.zarr x.npy --out {}/s.csv", ".s.csv.json/notes.json"),
        ("export model.zarr --out {}/s.csv", ".s.csv.json"),
        ("fit x.npy -k 2 --scores {}/s.csv", ".s.csv.json"),
        ("transform model.zarr x.npy --out {}/s.npy", ".s.npy.streampca/notes.json"),
        ("fit x.npy -k 2 --out {}/run", "run/.streampca/notes.json"),
        ("fit x.npy -k 2 --out run --checkpoint {}/state", "state/.streampca/notes.json"),
    ],
)
def test_user_file_at_hidden_name_is_not_replaced(shell, store, arguments, user_file):
    system, directory, flags = store
    system.pipe_file(path := f"{directory}/{user_file}", USER_CONTENT)
    result = shell(*arguments.format(directory).split(), "--overwrite", *flags, status=2)
    assert "streampca did not write there" in result.err
    assert list(system.cat(system.find(directory)).values()) == [USER_CONTENT]
    assert system.cat_file(path) == USER_CONTENT


def test_sidecar_of_deleted_table_is_replaced_without_overwrite(shell, store):
    system, directory, flags = store
    arguments = ("transform", "model.zarr", "x.npy", "--out", f"{directory}/s.csv", *flags)
    shell(*arguments)
    system.rm_file(f"{directory}/s.csv")
    shell(*arguments)
    shell(*arguments, "--overwrite")
